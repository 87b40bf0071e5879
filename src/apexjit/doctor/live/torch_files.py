"""Learn about an installed torch from its files, since importing it is slow and may crash."""

import re
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from apexjit.doctor import releases
from apexjit.doctor.live.interpreter import Python
from apexjit.doctor.live.programs import read
from apexjit.doctor.releases import Family


@dataclass(frozen=True)
class Torch:
    folder: Path
    version: Version
    #: The series of CUDA that it was built with; None for a CPU or ROCm build.
    cuda: Version | None
    hip: str | None
    cxx11_abi: bool | None
    #: The sm numbers that it accepts in TORCH_CUDA_ARCH_LIST; empty if that is unknown.
    known_archs: tuple[int, ...]
    #: The newest compiler that its own check accepts, by family and CUDA series.
    newest_compiler: dict[tuple[Family, Version], int]


def find_torch(python: Python) -> Torch | None:
    if "torch" not in python.modules:
        return None
    folder = python.modules["torch"].parent
    assignments = r"""^(\w+)(?: *:[^=\n]+)? *= *['"]([^'"\n]*)['"]"""
    stated = dict(re.findall(assignments, read(folder / "version.py"), re.MULTILINE))
    version = releases.parse(stated.get("__version__")) or python.version_of("torch")
    if version is None:
        return None
    cuda = releases.parse(stated.get("cuda"))
    build_code = read(folder / "utils" / "cpp_extension.py")
    return Torch(
        folder=folder,
        version=version,
        cuda=releases.series(cuda) if cuda else None,
        hip=stated.get("hip"),
        cxx11_abi=_cxx11_abi(folder),
        known_archs=_known_archs(build_code),
        newest_compiler=_newest_compilers(build_code),
    )


def _cxx11_abi(folder: Path) -> bool | None:
    """Whether the functions that libc10 exports take the C++11 form of std::string."""
    try:
        library = (folder / "lib" / "libc10.so").read_bytes()
    except OSError:
        return None
    return re.search(rb"_ZN3c10\w*St7__cxx1112basic_string", library) is not None


def _known_archs(build_code: str) -> tuple[int, ...]:
    listing = re.search(r"supported_arches = \[(.*?)\]", build_code, re.DOTALL)
    pairs = re.findall(r"(\d+)\.(\d)", listing[1]) if listing else []
    return tuple(sorted({int(major + minor) for major, minor in pairs}))


def _newest_compilers(build_code: str) -> dict[tuple[Family, Version], int]:
    limits: dict[tuple[Family, Version], int] = {}
    families: tuple[Family, ...] = ("gcc", "clang")
    for family in families:
        table = re.search(rf"^CUDA_{family.upper()}_VERSIONS\b[^{{]*{{([^}}]*)}}", build_code, re.M)
        rows = re.findall(r"'(\d+\.\d+)':.*\((\d+), (\d+)[^()]*\)\)", table[1]) if table else []
        # Early tables hold the last version accepted, later ones the first refused.
        exclusive = "exclusive" in build_code[: table.start() if table else 0]
        for cuda, major, minor in rows:
            limits[family, Version(cuda)] = int(major) - (exclusive and minor == "0")
    return limits
