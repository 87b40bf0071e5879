"""Which releases of torch, CUDA, gcc and the driver go together."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

from packaging.version import InvalidVersion, Version

from apexjit.doctor import data

Family = Literal["gcc", "clang"]


@dataclass(frozen=True)
class TorchRelease:
    cuda_builds: tuple[Version, ...]
    cxx_standard: int


@dataclass(frozen=True)
class CudaRelease:
    #: The newest major version of each compiler family that nvcc accepts.
    newest_compiler: dict[Family, int]
    driver: Version


@dataclass(frozen=True)
class ArchSupport:
    since: Version
    dropped: Version | None


def parse(text: str | None) -> Version | None:
    """`text` as a version, or None if it is not one."""
    try:
        return Version(text) if text else None
    except (InvalidVersion, ValueError):
        return None


def series(version: Version) -> Version:
    """The first two numbers: 11.1 for 11.1.105, 1.9 for 1.9.0+cu111."""
    return Version(f"{version.major}.{version.minor}")


def capability(arch: int) -> str:
    """An sm number as torch spells it: "8.6" for 86."""
    return f"{arch // 10}.{arch % 10}"


@cache
def torch_releases() -> dict[Version, TorchRelease]:
    """By series, oldest first."""
    return {
        Version(name): TorchRelease(tuple(map(Version, row["cuda"])), row["std"])
        for name, row in data.load("releases")["torch"].items()
    }


@cache
def cuda_releases() -> dict[Version, CudaRelease]:
    """By series, oldest first."""
    families: tuple[Family, ...] = ("gcc", "clang")
    return {
        Version(name): CudaRelease(
            {family: row[family] for family in families if family in row}, Version(row["driver"])
        )
        for name, row in data.load("releases")["cuda"].items()
    }


@cache
def architectures() -> dict[int, ArchSupport]:
    """By sm number, oldest first."""
    return {
        int(arch): ArchSupport(Version(row["since"]), parse(row.get("dropped")))
        for arch, row in data.load("releases")["arch"].items()
    }


def archs_of(cuda: Version) -> tuple[int, ...]:
    return tuple(
        arch
        for arch, support in architectures().items()
        if support.since <= cuda and (support.dropped is None or cuda < support.dropped)
    )


def torches_built_for(cuda: Version) -> list[Version]:
    """The torch series that have a build for this CUDA, oldest first."""
    return [name for name, row in torch_releases().items() if series(cuda) in row.cuda_builds]


def has_wheel_for(torch: Version, python: Version | None) -> bool:
    """False only if this torch is known to have no wheel for this Python."""
    rows = data.load("releases")["python"]
    # A Python that is newer than the table needs at least what the newest in it does.
    row = rows.get(python and str(min(series(python), max(map(Version, rows)))), {})
    return Version(row.get("first", "0")) <= series(torch) <= Version(row.get("last", "999"))


def newest_compiler(cuda: Version, family: Family) -> int | None:
    row = cuda_releases().get(series(cuda))
    return row.newest_compiler.get(family) if row else None


def oldest_gcc(torch: Version) -> int:
    """The oldest gcc that compiles this torch's headers."""
    known = torch_releases()
    release = known.get(min(series(torch), max(known)))
    if release and release.cxx_standard >= 20:
        return 10  # The first to know -std=c++20.
    if torch >= Version("2.2.2"):
        return 9  # c10/util/C++17.h refuses older ones.
    return 7 if torch.major >= 2 else 5


def cuda_of_driver(driver: Version) -> Version | None:
    """The newest CUDA that a driver supports, as far as the table knows."""
    rows = cuda_releases().items()
    return max((name for name, row in rows if row.driver.major <= driver.major), default=None)
