"""What can be fetched without root, and where in the cache it goes."""

import importlib.util
import logging
import platform
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from packaging.version import Version

from apexjit.doctor import releases
from apexjit.doctor.live.programs import matching
from apexjit.doctor.report import Fix
from apexjit.toolkit import cache
from apexjit.toolkit.errors import FetchError
from apexjit.toolkit.installer import Installer
from apexjit.toolkit.processes import run_visibly, without_credentials

# Each extra pins one part. Any that is left out floats to another release than nvcc's.
_WHEEL_EXTRAS = "nvcc,cccl,crt,nvvm,cudart,profiler"
# pip tells no size before it downloads. This is that of CUDA 13.0.
_WHEELS_MB = 105
# `cuda-nvcc` would bring a gcc along, and torch already has the 900 MB of maths libraries.
_CONDA_PACKAGES = ("cuda-nvcc-impl", "cuda-cudart-dev", "cuda-driver-dev", "cuda-profiler-api")
# What is built against this glibc loads wherever torch's own wheels do.
_SYSROOT = Version("2.28")
_EXTRA = {"rattler": "py-rattler", "yaml": "pyyaml"}
_MACHINE = platform.machine()
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Download:
    title: str
    source: Literal["PyPI", "conda-forge"]
    specs: tuple[str, ...]
    entry: Path
    #: The program that it is fetched for, inside `entry`.
    program: Path

    @property
    def home(self) -> Path:
        return self.program.parent.parent

    def fetch(self, installer: Installer) -> None:
        """pip, uv and rattler each check what they download against the index's hashes."""
        with cache.creating(self.entry) as staged:
            if self.source == "PyPI":
                _logger.info("Fetching %s from PyPI: about %d MB", self.title, _WHEELS_MB)
                install_wheels(installer, staged, *self.specs)
            else:
                from apexjit.toolkit import conda

                conda.install(self.title, self.specs, staged, self.entry, installer.environ())
            if not (staged / self.program.relative_to(self.entry)).is_file():
                raise FetchError(f"the packages hold no {self.program.name}")


@dataclass
class Supply:
    """Which downloads are to be had."""

    #: What to tell the user if this command may not download.
    refusal: Fix | None = None
    #: Why each download that was tried has failed.
    failures: dict[Download, str] = field(default_factory=dict)

    def obstacle(self, download: Download) -> Fix | None:
        """What stands in the way of a download that is needed, if anything."""
        if download.source == "conda-forge" and not all(map(importlib.util.find_spec, _EXTRA)):
            return Fix(
                f"apexjit can fetch {download.title} without root once it has its `conda` extra.",
                shlex.join([sys.executable, "-m", "pip", "install", *_EXTRA.values()]),
            )
        if download in self.failures:
            reason = without_credentials(self.failures[download]).rstrip(".")
            return Fix(f"Fetching {download.title} from {download.source} failed: {reason}.")
        return self.refusal


def install_wheels(installer: Installer, folder: Path, *requirements: str) -> None:
    environ = {**installer.environ(), "PIP_REQUIRE_VIRTUALENV": "0"}
    if not run_visibly(installer.install_aside(folder, *requirements), environ):
        raise FetchError("the installer's own message is above")


def cuda(version: Version) -> Download | None:
    """None before CUDA 12, for which neither source has a compiler."""
    title, entry = f"CUDA {version}", _folder() / f"cuda-{version}"
    if version.major >= 13:
        wheels = (f"cuda-toolkit[{_WHEEL_EXTRAS}]=={version}.*",)
        return Download(title, "PyPI", wheels, entry, entry / f"nvidia/cu{version.major}/bin/nvcc")
    if version.major == 12:
        packages = (f"cuda-version={version}", *_CONDA_PACKAGES)
        return Download(title, "conda-forge", packages, entry, entry / "bin/nvcc")
    return None


def gcc(major: int, glibc: Version | None) -> Download:
    subdir = "linux-64" if _MACHINE == "x86_64" else f"linux-{_MACHINE}"
    sysroot = min(glibc or _SYSROOT, _SYSROOT)
    packages = (f"gxx_impl_{subdir}={major}", f"sysroot_{subdir}<={sysroot}")
    entry = _folder() / f"gcc-{major}-glibc-{sysroot}"
    program = entry / f"bin/{_MACHINE}-conda-linux-gnu-g++"
    return Download(f"gcc {major}", "conda-forge", packages, entry, program)


def fetched_toolkits(major: int) -> list[Path]:
    """The folders of the toolkits in the cache, for one major version of CUDA."""
    names = (entry.name for entry in matching(_folder(), f"cuda-{major}.*"))
    versions = filter(None, (releases.parse(name.removeprefix("cuda-")) for name in names))
    return [download.home for download in map(cuda, versions) if download]


def _folder() -> Path:
    # Clusters share one home folder between machines of several kinds.
    return cache.root() / f"linux-{_MACHINE}"
