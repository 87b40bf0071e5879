"""Look into a built wheel before anything is installed."""

import filecmp
import importlib.metadata
import os
import re
import shutil
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from apexjit.doctor.elf import Module, machine_of, read_module
from apexjit.doctor.live.interpreter import Python
from apexjit.doctor.live.torch_files import Torch

_LIBRARY = re.compile(r"\.so(\.\d+)*$")


@dataclass(frozen=True)
class Contents:
    """A wheel, unpacked as it would lie in site-packages."""

    folder: Path
    distribution: importlib.metadata.Distribution
    compiled: list[Module]

    @property
    def modules(self) -> list[str]:
        """The compiled files that Python loads, as opposed to the libraries that those need."""
        needed = {name for module in self.compiled for name in module.needed}
        paths = (each.path for each in self.compiled if each.path.name not in needed)
        return [str(path.relative_to(self.folder)) for path in paths]

    def overwrites(self, python: Python) -> dict[str, list[Path]]:
        """The files that installing would change, by the other distribution that owns them."""
        changed = {
            os.path.realpath(destination)
            for file, destination in self._destinations(python)
            # The parts of a namespace package all bring the same __init__.py.
            if destination.is_file()
            and not (file and filecmp.cmp(file, destination, shallow=False))
        }
        names = {os.path.basename(path) for path in changed}
        owned: dict[str, list[Path]] = {}
        others = importlib.metadata.distributions(path=list(map(str, python.path)))
        for other in others if changed else ():
            if canonicalize_name(other.name or "") == canonicalize_name(self.distribution.name):
                continue
            for file in other.files or ():
                if file.name in names and (path := os.path.realpath(file.locate())) in changed:
                    owned.setdefault(other.name, []).append(Path(path))
        return owned

    def _destinations(self, python: Python) -> Iterator[tuple[Path | None, Path]]:
        schemes = {"scripts": python.scripts, "data": python.prefix}
        for file in filter(Path.is_file, self.folder.rglob("*")):
            match file.relative_to(self.folder).parts:
                case (top, scheme, *rest) if top.endswith(".data"):
                    if scheme in schemes:
                        yield file, schemes[scheme].joinpath(*rest)
                case parts:
                    yield file, python.site_packages.joinpath(*parts)
        for entry in self.distribution.entry_points:
            if entry.group in ("console_scripts", "gui_scripts"):
                yield None, python.scripts / entry.name


def unpack(wheel: Path, folder: Path) -> Contents:
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    for library in list(folder.glob("*.data/p*lib")):
        shutil.copytree(library, folder, dirs_exist_ok=True)
        shutil.rmtree(library)
    libraries = sorted(each for each in folder.rglob("*.so*") if _LIBRARY.search(each.name))
    return Contents(
        folder,
        importlib.metadata.Distribution.at(next(folder.glob("*.dist-info"))),
        [read_module(each) for each in libraries if each.is_file() and machine_of(each)],
    )


def labelled_name(wheel: Path, torch: Torch) -> str:
    """The wheel's name with torch's and CUDA's versions as its build tag.

    A local version would do too, but then the project's own version would no longer be true.
    """
    name, version, *_, python, abi, platform = wheel.name.split("-")
    cuda = str(torch.cuda).replace(".", "")
    return "-".join(
        [name, version, f"0_torch{torch.version.public}_cu{cuda}", python, abi, platform]
    )
