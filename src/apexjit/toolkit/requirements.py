"""Supply what a project needs to build and to run, without ever changing torch."""

import importlib.metadata
import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from apexjit.doctor import releases
from apexjit.doctor.data import tomllib
from apexjit.doctor.live.interpreter import Python
from apexjit.doctor.live.programs import Environ, matching, read
from apexjit.doctor.live.torch_files import Torch
from apexjit.toolkit import cache
from apexjit.toolkit.downloads import install_wheels
from apexjit.toolkit.errors import FetchError
from apexjit.toolkit.installer import Installer

# Only these are replaced if their version does not suit. For the rest, such as numpy, the
# extension must be built against what it will run with.
_BUILD_ONLY = ("setuptools", "wheel")
# The first setuptools that does without the `wheel` package.
_BUILDS_WHEELS = Version("70.1")
_TORCH_AND_ITS_PARTS = ("torch", "triton", "pytorch_triton", "nvidia_*")
_logger = logging.getLogger(__name__)


def for_building(
    python: Python, torch: Torch, environ: Environ, projects: Iterable[Path]
) -> list[str]:
    """The build tools that the environment lacks, of the usual ones and those declared."""
    # Before 2.2, torch imports a name that setuptools 70 removed.
    is_old = "from pkg_resources import packaging" in read(torch.folder / "utils/cpp_extension.py")
    usual = ["setuptools<70" if is_old else "setuptools", "packaging", "ninja"]
    setuptools = python.version_of("setuptools")
    if is_old or python.version < Version("3.8") or (setuptools and setuptools < _BUILDS_WHEELS):
        usual.append("wheel")
    declared = [each for project in projects for each in _declared(project)]
    has_ninja = shutil.which("ninja", path=environ.get("PATH"))
    return sorted(
        {
            _without_marker(each)
            for each in _applicable([*usual, *declared], python)
            if not (has_ninja and each.name == "ninja") and _build_lacks(each, python)
        }
    )


def build_tools(python: Python, requirements: list[str], installer: Installer) -> Path | None:
    """Return a folder for PYTHONPATH that holds `requirements`, apart from the environment."""
    entry = cache.keyed("tools", f"python-{python.version}", (python.prefix, requirements))
    if not entry.is_dir():
        _logger.info("Fetching build tools into the cache: %s", ", ".join(requirements))
        try:
            with cache.creating(entry) as staged:
                _install_with_needs(requirements, staged, python, installer)
        except FetchError:
            _logger.warning("They could not be fetched. Trying the build without them.")
            return None
    return entry


def for_running(declared: Iterable[str], extras: Iterable[str], python: Python) -> list[str]:
    """A wheel's dependencies, or none if the environment satisfies them all.

    Those that are satisfied go along with the others, or one of the others could replace them.
    """
    needs, satisfied = [], True
    for each in _applicable(declared, python, extras):
        installed = python.version_of(canonicalize_name(each.name))
        if installed and each.specifier.contains(installed, prereleases=True) and not each.extras:
            each.url = None  # pip would fetch it again.
        else:
            satisfied = False
        needs.append(_without_marker(each))
    return [] if satisfied else needs


def torch_pins(python: Python) -> str:
    """A constraints file that holds torch and its CUDA libraries where they are."""
    pins: dict[str, str] = {}
    for folder in python.path:
        for pattern in _TORCH_AND_ITS_PARTS:
            for metadata in matching(folder, f"{pattern}-*-info"):
                name, version, *_ = metadata.stem.split("-")
                pins.setdefault(name, f"{name}=={version}\n")
    # Nightly builds and NVIDIA's images bring the same folder under another name. No release
    # meets this pin, so that a dependency cannot install `triton` over it.
    if "pytorch_triton" in pins:
        pins.setdefault("triton", "triton==0\n")
    return "".join(pins.values())


def _install_with_needs(
    requirements: list[str], folder: Path, python: Python, installer: Installer
) -> None:
    """Follow dependencies ourselves: `--target` would fetch them all anew, torch included."""
    while requirements:
        step = folder.with_name("step")
        install_wheels(installer, step, "--no-deps", *requirements)
        shutil.copytree(step, folder, dirs_exist_ok=True)
        shutil.rmtree(step)
        present = list(importlib.metadata.distributions(path=[str(folder)]))
        names = {canonicalize_name(each.name) for each in present}
        needs = _applicable((need for each in present for need in each.requires or ()), python)
        requirements = [
            _without_marker(each)
            for each in needs
            if canonicalize_name(each.name) not in names and _build_lacks(each, python)
        ]


def _declared(project: Path) -> list[str]:
    # pip reports a broken file better than we could.
    with suppress(tomllib.TOMLDecodeError, KeyError, TypeError):
        settings = tomllib.loads(read(project / "pyproject.toml"))
        return list(map(str, settings["build-system"]["requires"]))
    return []


def _applicable(
    lines: Iterable[str], python: Python, extras: Iterable[str] = ()
) -> Iterator[Requirement]:
    """The requirements that apply to this interpreter. torch and its Triton never do: they stay."""
    staying = {"torch", "triton"} & python.modules.keys()
    target = {
        "python_version": str(releases.series(python.version)),
        "python_full_version": str(python.version),
    }
    environments = [{**target, "extra": extra} for extra in ("", *extras)]
    for line in lines:
        with suppress(InvalidRequirement):
            requirement = Requirement(line)
            applies = not requirement.marker or any(map(requirement.marker.evaluate, environments))
            if applies and canonicalize_name(requirement.name) not in staying:
                yield requirement


def _build_lacks(requirement: Requirement, python: Python) -> bool:
    name = canonicalize_name(requirement.name)
    installed = python.version_of(name)
    return not installed or (name in _BUILD_ONLY and installed not in requirement.specifier)


def _without_marker(requirement: Requirement) -> str:
    requirement.marker = None
    return str(requirement)
