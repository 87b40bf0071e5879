"""Find the host compilers, and the versions that a toolkit and a torch both accept."""

import os
import re
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from apexjit.doctor import releases
from apexjit.doctor.live.programs import Environ, ask, matching, search_path
from apexjit.doctor.live.toolkits import Toolkit
from apexjit.doctor.live.torch_files import Torch
from apexjit.doctor.releases import Family

#: Red Hat's toolsets, which are not on PATH until they are enabled.
SYSTEM_PLACES = ((Path("/opt/rh"), "*/root/usr/bin"),)

_CXX_NAME = re.compile(r"(\w+-conda\w*-linux-gnu-)?(g|clang)\+\+(-?[\d.]+)?")
_C_NAMES = {"clang++": "clang", "g++": "gcc", "c++": "cc"}
_LAUNCHERS = ("ccache", "sccache", "distcc")
_OLDEST_CLANG = 7
_NO_LIMIT = 1000


@dataclass(frozen=True)
class Compiler:
    path: Path
    family: Family
    version: Version
    #: False for a gcc whose C++ part, cc1plus, is not installed.
    compiles_cxx: bool = True

    @property
    def c_compiler(self) -> Path:
        """The value for CC that goes with this one as CXX."""
        name = re.sub(r"(clang|g|c)\+\+", lambda match: _C_NAMES[match[0]], self.path.name)
        twin = self.path.with_name(name)
        return twin if os.path.isfile(twin) else self.path


def inspect_compiler(command: str | Path, environ: Environ) -> Compiler | None:
    """Identify a path, or a value of CC or CXX. None unless it is a gcc or clang that runs."""
    path = locate(command, environ)
    if path is None:
        return None
    banner = ask([path, "--version"], environ).output
    # The vendor's own version stands in parentheses, before the real one.
    stated = re.search(r"(?<!\S)(\d+\.\d+(?:\.\d+)?)", re.sub(r"\(.*?\)", "", banner))
    if stated is None or not re.search(r"clang|Free Software|GCC|gcc|g\+\+|c\+\+", banner):
        return None
    trial = ask([path, "-x", "c++", "-E", "-"], environ)
    return Compiler(
        path=path,
        family="clang" if "clang" in banner else "gcc",
        version=Version(stated[1]),
        compiles_cxx=trial.status == 0 or "cc1plus" not in trial.output,
    )


def locate(command: str | Path, environ: Environ) -> Path | None:
    """The program in a value such as "ccache g++ -pthread"."""
    try:
        words = [str(command)] if os.path.isfile(command) else shlex.split(str(command))
    except ValueError:
        return None
    program = next((word for word in words if Path(word).name not in _LAUNCHERS), "")
    found = shutil.which(program, path=environ.get("PATH", "")) if program else None
    return Path(found) if found else None


def cxx_command(environ: Environ) -> str:
    """What torch compiles .cpp files with."""
    return environ.get("CXX") or "c++"


def nvcc_host_command(environ: Environ) -> str:
    """What nvcc compiles host code with: torch hands it CC, not CXX."""
    return environ.get("CC") or environ.get("NVCC_CCBIN") or "gcc"


def find_compilers(environ: Environ) -> list[Compiler]:
    """Every working C++ compiler, once each, and the one that torch will use first."""
    folders = search_path(environ)
    folders += [each for folder, pattern in SYSTEM_PLACES for each in matching(folder, pattern)]
    paths = [locate(cxx_command(environ), environ)] + [
        path
        for folder in folders
        for path in matching(folder, "*++*")
        if _CXX_NAME.fullmatch(path.name)
    ]
    distinct: dict[str, Path] = {}
    for path in filter(None, paths):
        distinct.setdefault(os.path.realpath(path), path)
    with ThreadPoolExecutor() as pool:
        found = pool.map(lambda path: inspect_compiler(path, environ), distinct.values())
        return [compiler for compiler in found if compiler and compiler.compiles_cxx]


def accepted_majors(family: Family, torch: Torch, toolkit: Toolkit | Version) -> range:
    """The major versions that torch and a toolkit (or a CUDA series not yet installed) accept."""
    if isinstance(toolkit, Toolkit):
        cuda, by_nvcc = toolkit.version, toolkit.newest_compiler.get(family)
    else:
        cuda, by_nvcc = toolkit, releases.newest_compiler(toolkit, family)
    newest = min(by_nvcc or _NO_LIMIT, torch.newest_compiler.get((family, cuda), _NO_LIMIT))
    oldest = releases.oldest_gcc(torch.version) if family == "gcc" else _OLDEST_CLANG
    return range(oldest, newest + 1)
