"""Choose the interpreter to examine, and learn its layout without importing anything there."""

import importlib.util
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from apexjit.doctor import releases
from apexjit.doctor.live import probes
from apexjit.doctor.live.programs import Environ, matching, search_path
from apexjit.doctor.report import InputError

_MODULES = ("torch", "triton", "apex", "apexjit", "setuptools", "pkg_resources", "pip", "wheel")


@dataclass(frozen=True)
class Distribution:
    name: str
    version: Version | None
    #: The .dist-info or .egg-info folder.
    metadata: Path


@dataclass(frozen=True)
class Python:
    executable: Path
    version: Version
    prefix: Path
    #: sys.path, without the working directory.
    path: tuple[Path, ...]
    include: Path
    scripts: Path
    site_packages: Path
    extension_suffix: str
    glibc: Version | None
    #: The file that each of a few modules would be imported from; absent if there is none.
    modules: dict[str, Path]

    def distributions(self, name: str) -> list[Distribution]:
        """Every installed distribution of this name, in import order."""
        found = []
        for folder in self.path:
            for metadata in matching(folder, "*-info"):
                project, _, rest = metadata.stem.partition("-")
                if canonicalize_name(project) == name:
                    found.append(Distribution(name, releases.parse(rest.split("-")[0]), metadata))
        return found

    def version_of(self, *names: str) -> Version | None:
        """The version of the first of these distributions that is installed."""
        return next((each.version for name in names for each in self.distributions(name)), None)


def inspect(python: str | Path | None = None, environ: Environ = os.environ) -> Python:
    """Examine `python` (a program or an environment's folder), or else the default one."""
    executable = _resolve(python, environ) if python else _default(environ)
    layout, answer = probes.run("layout", executable, environ, *_MODULES)
    if not layout:
        reason = answer.output.rpartition("\n")[2][:200] or "it printed nothing"
        raise InputError(f"{executable} is not a working Python 3.6 or later: {reason}")
    return Python(
        executable=executable,
        version=Version(layout["version"]),
        prefix=Path(layout["prefix"]),
        path=tuple(map(Path, dict.fromkeys(layout["path"]))),
        include=Path(layout["include"]),
        scripts=Path(layout["scripts"]),
        site_packages=Path(layout["site_packages"]),
        extension_suffix=layout["extension_suffix"],
        glibc=releases.parse((layout["libc"] or "").removeprefix("glibc ")),
        modules={name: Path(file) for name, file in layout["modules"].items() if file},
    )


def _resolve(python: str | Path, environ: Environ) -> Path:
    name = os.path.expanduser(python)
    found = shutil.which(name, path=environ.get("PATH", "")) or _interpreter_in(Path(name))
    if not found:
        raise InputError(f"There is no Python at {python}. Give an interpreter or its environment.")
    # Not resolve(): a virtual environment's interpreter is a link that must not be followed.
    return Path(found).absolute()


def _interpreter_in(prefix: Path) -> Path | None:
    names = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe")
    return next((prefix / name for name in names if os.path.isfile(prefix / name)), None)


def _default(environ: Environ) -> Path:
    """Our own interpreter if it has torch, else the active environment's."""
    own = Path(sys.executable)
    if importlib.util.find_spec("torch"):
        return own
    prefixes = [Path(environ[name]) for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if name in environ]
    candidates = [_interpreter_in(prefix) for prefix in prefixes] + [
        shutil.which(name, path=folder)
        for folder in search_path(environ)
        for name in ("python3", "python")
    ]
    # uvx and pipx put their own throwaway environment first on PATH.
    others = (Path(each) for each in candidates if each and Path(each).parent != own.parent)
    return next(others, own)
