"""Read what a compiled module needs and holds, without loading it."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.elffile import ELFFile

from apexjit.doctor.report import InputError

# A fat binary is a header (magic, version, header size, size of the entries) and its entries,
# each a header (kind, version, header size, payload size, ..., sm number) and a payload.
_FATBIN = struct.Struct("<IHHQ")
_FATBIN_MAGIC = 0xBA55ED50
_ENTRY = struct.Struct("<HHIQ12xI")
_PTX, _MACHINE_CODE = 1, 2


@dataclass(frozen=True)
class Module:
    path: Path
    machine: str
    #: The libraries that it names, and the folders that it says to look for them in.
    needed: tuple[str, ...]
    search_path: tuple[Path, ...]
    #: The symbols that the loader must find elsewhere.
    undefined: tuple[str, ...]
    #: The symbol versions that it needs from each library, such as GLIBCXX_3.4.29.
    needed_versions: dict[str, tuple[str, ...]]
    #: The sm numbers that it holds machine code and PTX for.
    archs: tuple[int, ...]
    ptx_archs: tuple[int, ...]
    has_gpu_code: bool


@dataclass(frozen=True)
class Library:
    """What a library offers to the module that asked, and what it loads in turn."""

    needed: tuple[str, ...]
    search_path: tuple[Path, ...]
    provides: frozenset[str]
    versions: frozenset[str]


def read_module(path: Path) -> Module:
    with _opened(path) as elf:
        code = set(_gpu_code(elf))
        needed, search_path = _dependencies(elf, path)
        return Module(
            path=path,
            machine=elf.get_machine_arch(),
            needed=needed,
            search_path=search_path,
            undefined=tuple(
                symbol.name
                for table in elf.iter_sections("SHT_DYNSYM")
                for symbol in table.iter_symbols()
                if symbol["st_shndx"] == "SHN_UNDEF" and symbol["st_info"]["bind"] == "STB_GLOBAL"
            ),
            needed_versions={
                library.name: tuple(version.name for version in versions)
                for library, versions in _versions(elf, "SHT_GNU_verneed", "vn_next")
            },
            archs=tuple(sorted(arch for kind, arch in code if kind == _MACHINE_CODE)),
            ptx_archs=tuple(sorted(arch for kind, arch in code if kind == _PTX)),
            has_gpu_code=elf.get_section_by_name(".nv_fatbin") is not None,
        )


def read_library(path: Path, wanted: set[str]) -> Library:
    """Symbols are looked up by hash, as the loader does: listing torch's would take seconds."""
    with _opened(path) as elf:
        tables = [*elf.iter_sections("SHT_GNU_HASH")] or [*_old_hash_tables(elf)]
        found = (table.get_symbol(name) for table in tables for name in wanted)
        return Library(
            *_dependencies(elf, path),
            provides=frozenset(
                each.name for each in found if each and each["st_shndx"] != "SHN_UNDEF"
            ),
            versions=frozenset(
                next(names).name for _, names in _versions(elf, "SHT_GNU_verdef", "vd_next")
            ),
        )


def machine_of(path: Path) -> str | None:
    """The processor that a file is for; None if it is no ELF file."""
    try:
        with _opened(path) as elf:
            return elf.get_machine_arch()
    except InputError:
        return None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as stream:
            yield ELFFile(stream)
    # pyelftools trusts the offsets and counts in the file, so damage surfaces in many ways.
    except (ELFError, ConstructError, struct.error, OSError, ValueError, ArithmeticError,
            AssertionError, AttributeError, LookupError, TypeError, MemoryError,
            RuntimeError) as error:  # fmt: skip
        raise InputError(f"{path} is damaged or cut short: it cannot be read as ELF.") from error


def _versions(elf: Any, kind: str, link: str) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Up to the entry with no successor: given a wrong count, pyelftools would repeat that one."""
    for table in elf.iter_sections(kind):
        for entry, names in table.iter_versions():
            yield entry, names
            if not entry[link]:
                break


def _old_hash_tables(elf: Any) -> Iterator[Any]:
    for table in elf.iter_sections("SHT_HASH"):
        links = list(filter(None, [*table.params["buckets"], *table.params["chains"]]))
        if len(set(links)) < len(links):
            raise ELFError("a lookup could run in a circle")
        yield table


def _dependencies(elf: Any, path: Path) -> tuple[tuple[str, ...], tuple[Path, ...]]:
    tags = [tag for table in elf.iter_sections("SHT_DYNAMIC") for tag in table.iter_tags()]
    listings = (getattr(tag, "runpath", None) or getattr(tag, "rpath", "") for tag in tags)
    origin = str(path.absolute().parent)
    return tuple(tag.needed for tag in tags if tag.entry.d_tag == "DT_NEEDED"), tuple(
        Path(folder.replace("${ORIGIN}", origin).replace("$ORIGIN", origin))
        for listing in listings
        for folder in listing.split(":")
        if folder
    )


def _gpu_code(elf: Any) -> Iterator[tuple[int, int]]:
    """The kind and sm number of each entry. Only headers are read: payloads can be gigabytes."""
    section = elf.get_section_by_name(".nv_fatbin")
    if section is None:
        return

    def header(layout: struct.Struct, offset: int) -> tuple[int, ...]:
        elf.stream.seek(offset)
        return layout.unpack(elf.stream.read(layout.size))

    offset = section["sh_offset"]
    while offset + _FATBIN.size <= section["sh_offset"] + section["sh_size"]:
        magic, _, header_size, size = header(_FATBIN, offset)
        if magic != _FATBIN_MAGIC:
            offset += 8  # Padding between the fat binaries of two object files.
            continue
        offset += max(header_size, _FATBIN.size)
        end = offset + size
        while offset < end:
            kind, _, header_size, size, arch = header(_ENTRY, offset)
            yield kind, arch
            offset += max(header_size, _ENTRY.size) + size
        offset = end
