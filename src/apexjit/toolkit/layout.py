"""Folders of links that make separately installed parts look like one whole installation.

Neither NVIDIA's wheels nor conda's packages work as CUDA_HOME unchanged, and both leave out the
maths libraries, which torch has brought along in wheels of their own.
"""

import os
import platform
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from apexjit.doctor.live.interpreter import Python
from apexjit.doctor.live.programs import ask, matching
from apexjit.doctor.live.toolkits import Toolkit
from apexjit.toolkit import cache

_KIND = "links"
_ORIGIN = "origin"
_TARGET = "sbsa-linux" if platform.machine() == "aarch64" else f"{platform.machine()}-linux"
# Not all of `bin`, which in a conda environment also holds that environment's Python.
_PROGRAMS = (
    "ptxas",
    "fatbinary",
    "nvlink",
    "bin2c",
    "cuobjdump",
    "nvdisasm",
    "nvprune",
    "cu++filt",
)


@dataclass(frozen=True)
class LinkFolder:
    entry: Path
    #: What each path inside `folder` points to, or holds as a script.
    links: dict[str, Path]
    scripts: dict[str, str] = field(default_factory=dict)

    @property
    def folder(self) -> Path:
        # One level down, as the siblings of CUDA_HOME are searched for toolkits.
        return self.entry / "root"

    def create(self) -> None:
        if self.entry.is_dir():
            return
        with cache.creating(self.entry) as staged:
            folder = staged / self.folder.name
            for name in (*self.links, *self.scripts):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            for name, target in self.links.items():
                (folder / name).symlink_to(target)
            for name, script in self.scripts.items():
                (folder / name).write_text(script, encoding="utf-8", errors="surrogateescape")
                (folder / name).chmod(0o755)


def cuda_home(toolkit: Toolkit, python: Python, poses_as: Version | None = None) -> LinkFolder:
    """Complete `toolkit` from torch's packages. With `poses_as`, nvcc reports that version."""
    home = toolkit.home.resolve()
    own = list(_files(headers_and_libraries(home)))
    lent = list(_lent_by(python, toolkit.version))
    # Reversed, so that the first file of each name wins.
    links = dict(reversed([*own, *lent]))
    for name in ("nvvm", *(f"bin/{program}" for program in _PROGRAMS)):
        if (home / name).exists():
            links[name] = home / name
    # A fetched toolkit never changes, and so the name is known before it is fetched.
    changeable = [] if home.is_relative_to(cache.root().resolve()) else own
    entry = cache.keyed(_KIND, f"cuda-{toolkit.version}", (home, poses_as, changeable, lent))
    nvcc = _nvcc_script(home / "bin" / "nvcc", toolkit.version, poses_as)
    return LinkFolder(entry, {**links, _ORIGIN: home}, {"bin/nvcc": nvcc})


def headers_and_libraries(home: Path) -> Path:
    """The folder with a toolkit's own `include` and `lib`. A conda prefix shares its top ones."""
    target = home / "targets" / _TARGET
    return target if target.is_dir() else home


def still_missing(toolkit: Toolkit, python: Python) -> list[str]:
    """Those of the toolkit's missing files that its link folder would not supply either."""
    links = cuda_home(toolkit, python).links if toolkit.missing else {}

    def is_supplied(name: str) -> bool:
        first, _, rest = name.partition("/")
        target = links.get(f"include/{first}") or links.get(f"lib64/{first}")
        return target is not None and (target / rest).exists()

    return [name for name in toolkit.missing if not is_supplied(name)]


def origin(home: Path) -> Path | None:
    """The toolkit behind `home`, if that is one of our link folders."""
    link = Path(os.path.realpath(home), _ORIGIN)
    is_ours = link.parent.parent.parent.name == _KIND and os.path.islink(link)
    return link.readlink() if is_ours else None


def multiarch_headers(python: Python) -> LinkFolder | None:
    """Debian keeps pyconfig.h in a system folder that conda's gcc does not search."""
    system = python.include.parent
    found = matching(system, f"*-linux-*/{python.include.name}")
    links = {str(folder.relative_to(system)): folder for folder in found}
    return LinkFolder(cache.keyed(_KIND, "python-headers", links), links) if links else None


def _lent_by(python: Python, cuda: Version) -> Iterator[tuple[str, Path]]:
    """The CUDA files that came with torch, as wheels or as conda packages."""
    wheels = [each for folder in python.path for each in matching(folder / "nvidia", "*")]
    # From CUDA 13 on most wheels share one folder, beside which another CUDA's may lie.
    shared = [each for each in wheels if each.name == f"cu{cuda.major}"]
    for wheel in shared + [each for each in wheels if not re.fullmatch(r"cu\d+", each.name)]:
        yield from _files(wheel)
    if (python.prefix / "conda-meta").is_dir():
        yield from _files(python.prefix / "targets" / _TARGET)
        yield from _files(python.prefix, "cu*")


def _files(prefix: Path, pattern: str = "*") -> Iterator[tuple[str, Path]]:
    for header in matching(prefix / "include", pattern):
        yield f"include/{header.name}", header
    folder = prefix / "lib64" if (prefix / "lib64").is_dir() else prefix / "lib"
    libraries = [*matching(folder, f"lib{pattern}"), *matching(folder, "stubs")]
    for library in libraries:
        yield f"lib64/{library.name}", library
    # Wheels cannot hold links, so they lack the unversioned name that the linker asks for.
    for library in libraries:
        if versioned := re.fullmatch(r"(.+\.so)\.[\d.]+", library.name):
            yield f"lib64/{versioned[1]}", library


def _nvcc_script(nvcc: Path, version: Version, poses_as: Version | None) -> str:
    """A script and not a link, as nvcc looks for its parts beside the path that it was run by."""
    lines = ["#!/bin/sh"]
    if poses_as:
        banner = ask([nvcc, "--version"], os.environ).output.replace(str(version), str(poses_as))
        lines.append(f"case $1 in -V|--version) printf %s {shlex.quote(banner)}; exit;; esac")
    return "\n".join([*lines, f'exec {shlex.quote(str(nvcc))} "$@"\n'])
