"""Find every CUDA toolkit, see what each one lacks, and say which one torch will pick."""

import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from apexjit.doctor import releases
from apexjit.doctor.live.interpreter import Python
from apexjit.doctor.live.programs import Environ, ask, matching, read, search_path
from apexjit.doctor.releases import Family

#: Where torch looks last.
DEFAULT_HOME = Path("/usr/local/cuda")
SYSTEM_PLACES = (
    (Path("/usr/local"), "cuda*"),
    (Path("/usr/lib"), "cuda*"),
    (Path("/opt"), "cuda*"),
    (Path("/opt/nvidia/hpc_sdk"), "*/*/cuda/*"),
    (Path("C:/Program Files/NVIDIA GPU Computing Toolkit/CUDA"), "v*"),
)
#: Where compilers look without being told; Debian's toolkit and cuBLAS 10 live here.
SYSTEM_PREFIXES = (Path("/usr"), Path("/usr/local"))

_USER = getattr(os, "getuid", lambda: 0)()
# torch's CUDAContext.h includes the maths headers even if the extension calls none of them.
_HEADERS = ("cuda_runtime_api.h", "crt/host_config.h", "cublas_v2.h", "cusparse.h", "cusolverDn.h")


@dataclass(frozen=True)
class Toolkit:
    home: Path
    #: nvcc's series, such as 12.8.
    version: Version
    #: Where it was found, in a few words.
    source: str
    #: The files that a build with this CUDA_HOME would not find.
    missing: tuple[str, ...]
    #: The parts that come from another release than nvcc.
    foreign_parts: dict[str, Version]
    archs: tuple[int, ...]
    #: The newest major version of each compiler family that nvcc accepts, where known.
    newest_compiler: dict[Family, int]

    @property
    def complete(self) -> bool:
        return not self.missing and not self.foreign_parts


@dataclass(frozen=True)
class Pick:
    """The folder that torch will take for CUDA_HOME, whether or not a toolkit is in it."""

    home: Path
    #: "CUDA_HOME", "CUDA_PATH", "PATH" or "default".
    source: str


def torch_pick(environ: Environ) -> Pick | None:
    """Follows `_find_cuda_home` in torch.utils.cpp_extension."""
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if environ.get(variable):
            return Pick(Path(environ[variable]), variable)
    if nvcc := shutil.which("nvcc", path=environ.get("PATH", "")):
        return Pick(Path(nvcc).parent.parent, "PATH")
    return Pick(DEFAULT_HOME, "default") if os.path.exists(DEFAULT_HOME) else None


def find_toolkits(python: Python, environ: Environ) -> list[Toolkit]:
    """Every folder with a working bin/nvcc, once each, and torch's pick first."""
    homes: dict[str, tuple[Path, str]] = {}
    for home, source in _candidates(python, environ):
        if _program(home, "nvcc"):
            homes.setdefault(os.path.realpath(home), (home, source))
    with ThreadPoolExecutor() as pool:
        found = pool.map(lambda place: inspect_toolkit(place[0], place[1], environ), homes.values())
        return [toolkit for toolkit in found if toolkit]


def inspect_toolkit(home: Path, source: str, environ: Environ) -> Toolkit | None:
    """What a build with this CUDA_HOME would get; None if no nvcc answers there."""
    nvcc = _program(home, "nvcc")
    version = _release(nvcc, environ)
    if nvcc is None or version is None:
        return None
    includes = _include_folders(home, environ)
    headers = {name: _first_file(includes, name) for name in _HEADERS}
    # nvcc adds the folders under `targets` itself, but the host compiler does not.
    nvcc_includes = [*includes, *matching(home, "targets/*/include")]
    missing = [name for name, file in headers.items() if not file]
    if version.major >= 12 and not _first_file(nvcc_includes, "nv/target", "cccl/nv/target"):
        missing.append("nv/target")
    if not _first_file(_library_folders(home, environ), "libcudart.so", "x64/cudart.lib"):
        missing.append("libcudart.so")
    # nvcc finds its other programs through the profile beside the path that it was run by.
    if nvcc.is_symlink() and not os.path.exists(nvcc.with_name("nvcc.profile")):
        missing.append("bin/nvcc.profile")
    parts = _part_versions(home, headers["cuda_runtime_api.h"], environ)
    listed = re.findall(r"^compute_(\d+)$", ask([nvcc, "--list-gpu-arch"], environ).output, re.M)
    return Toolkit(
        home=home,
        version=version,
        source=source,
        missing=tuple(missing),
        foreign_parts={name: part for name, part in parts.items() if part and part != version},
        archs=tuple(sorted(map(int, listed))) or releases.archs_of(version),
        newest_compiler=_newest_compilers(version, _first_file(nvcc_includes, "crt/host_config.h")),
    )


def clashes_with_glibc(toolkit: Toolkit, glibc: Version | None) -> bool:
    """glibc 2.41 declares sinpi as noexcept. CUDA 13 does too, as do users' patched headers."""
    if glibc is None or glibc < Version("2.41"):
        return False
    header = read(toolkit.home / "include/crt/math_functions.h")
    return re.search(r"double\s+sinpi\(double x\);", header) is not None


def _candidates(python: Python, environ: Environ) -> Iterator[tuple[Path, str]]:
    named = [
        (Path(environ[name]), name) for name in ("CUDA_HOME", "CUDA_PATH") if environ.get(name)
    ]
    # A CUDA_HOME that was written like a PATH still tells where toolkits are.
    named += [(home, "CUDA_HOME") for home in search_path(environ, "CUDA_HOME")]
    named += [(folder.parent, "PATH") for folder in search_path(environ) if folder.name == "bin"]
    yield from named
    yield DEFAULT_HOME, "system"
    for folder, pattern in SYSTEM_PLACES:
        yield from ((home, "system") for home in matching(folder, pattern))
    for home, source in named:
        if nvcc := _program(home, "nvcc"):
            yield nvcc.resolve().parent.parent, f"linked from {source}"
        # Also beside a folder that does not exist, as its name may be a slip for a sibling's.
        if nvcc or source != "PATH" or "cuda" in str(home).lower():
            nearby = (*matching(home.parent, "*"), *home.parents[:2])
            # Finding a toolkit runs it, and beside a folder in /home or /tmp lie other people's.
            trusted = {0, _USER, _owner(home), _owner(home.parent)} - {None}
            yield from ((each, f"near {source}") for each in nearby if _owner(each) in trusted)
    user = Path(environ.get("HOME") or environ.get("USERPROFILE") or "/")
    yield from ((home, "home folder") for home in matching(user, "cuda*"))
    prefixes = [python.prefix, *search_path(environ, "CONDA_PREFIX")]
    prefixes += [each for prefix in prefixes for each in _conda_neighbours(prefix)]
    prefixes += map(Path, read(user / ".conda" / "environments.txt").splitlines())
    yield from ((prefix, "conda") for prefix in prefixes)
    for folder in python.path:
        yield from ((home, "wheel") for home in matching(folder / "nvidia", "cu*"))


def _owner(path: Path) -> int | None:
    try:
        return path.lstat().st_uid
    except OSError:
        return None


def _conda_neighbours(prefix: Path) -> list[Path]:
    base = prefix.parent.parent if prefix.parent.name == "envs" else prefix
    return [base, *matching(base / "envs", "*")]


def _program(home: Path, name: str) -> Path | None:
    return _first_file([home / "bin"], name, f"{name}.exe")


def _first_file(folders: list[Path], *names: str) -> Path | None:
    paths = (folder / name for folder in folders for name in names)
    return next(filter(os.path.isfile, paths), None)


def _release(program: Path | None, environ: Environ) -> Version | None:
    match = program and re.search(
        r"release (\d+\.\d+)", ask([program, "--version"], environ).output
    )
    return Version(match[1]) if match else None


def _flag_folders(flag: str, environ: Environ, *variables: str) -> list[Path]:
    flags = " ".join(environ.get(variable, "") for variable in variables)
    return [Path(folder) for folder in re.findall(rf"(?:^|\s)(?:{flag})\s*(\S+)", flags)]


def _include_folders(home: Path, environ: Environ) -> list[Path]:
    variables = ("CUDA_INC_PATH", "CPATH", "CPLUS_INCLUDE_PATH")
    return [
        home / "include",
        *(folder for variable in variables for folder in search_path(environ, variable)),
        *_flag_folders("-I|-isystem", environ, "CFLAGS", "CXXFLAGS", "CPPFLAGS"),
        *(prefix / "include" for prefix in SYSTEM_PREFIXES),
    ]


def _library_folders(home: Path, environ: Environ) -> list[Path]:
    return [
        *(prefix / name for prefix in (home, *SYSTEM_PREFIXES) for name in ("lib64", "lib")),
        *search_path(environ, "LIBRARY_PATH"),
        *_flag_folders("-L", environ, "LDFLAGS"),
        *(folder for prefix in SYSTEM_PREFIXES for folder in matching(prefix, "lib/*-linux-gnu")),
    ]


def _part_versions(
    home: Path, runtime_header: Path | None, environ: Environ
) -> dict[str, Version | None]:
    parts = {"ptxas": _release(_program(home, "ptxas"), environ)}
    # A header that was found elsewhere is no part of this toolkit.
    if runtime_header and runtime_header.is_relative_to(home):
        stated = re.search(r"#define\s+CUDART_VERSION\s+(\d+)(\d\d)\d\b", read(runtime_header))
        parts["the runtime"] = Version(f"{stated[1]}.{stated[2]}") if stated else None
    # cicc has no --version, but a wheel's metadata has one.
    for metadata in matching(home.parent.parent, "nvidia_nvvm-*.dist-info"):
        nvvm = releases.parse(metadata.stem.partition("-")[2])
        parts["NVVM"] = releases.series(nvvm) if nvvm else None
    return parts


def _newest_compilers(version: Version, host_config: Path | None) -> dict[Family, int]:
    known = releases.cuda_releases().get(version)
    limits = dict(known.newest_compiler) if known else {}
    header = read(host_config) if host_config else ""
    if gcc := re.search(r"#if __GNUC__ > (\d+)", header):
        limits["gcc"] = int(gcc[1])
    if clang := re.search(r"#if \(__clang_major__ >= +(\d+)", header):
        limits["clang"] = int(clang[1]) - 1
    return limits
