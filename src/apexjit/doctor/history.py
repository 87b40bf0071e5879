"""Which torch releases have a symbol or a name. The tables come from scripts/torch_history.py."""

import gzip
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from itertools import groupby

from packaging.version import Version

from apexjit.doctor import data, releases


@dataclass(frozen=True)
class Export:
    symbol: str
    library: str
    releases: frozenset[Version]


class _Table:
    """Sorted lines of tab-separated fields, searched as one string: parsing them all is slow."""

    def __init__(self, name: str) -> None:
        self.text = gzip.decompress((data.FOLDER / f"torch_{name}.tsv.gz").read_bytes()).decode()
        heading = self.text[: self.text.index("\n")]
        self.series = [releases.series(Version(release)) for release in heading.split()]
        self.lowered = self.text.lower()

    def rows(self, prefix: str) -> list[list[str]]:
        """The rows that start with `prefix`, in any case."""
        rows = []
        end = 0
        while start := self.lowered.find(f"\n{prefix.lower()}", end) + 1:
            end = self.text.index("\n", start)
            rows.append(self.text[start:end].split("\t"))
        return rows

    def having(self, bits: str) -> frozenset[Version]:
        mask = int(bits, 16)
        return frozenset(each for index, each in enumerate(self.series) if mask >> index & 1)


_table = cache(_Table)


def known_series() -> list[Version]:
    """The torch series that were examined, oldest first."""
    return _table("symbols").series


def exports_starting(prefix: str) -> list[Export]:
    table = _table("symbols")
    return [Export(name, library, table.having(bits)) for name, bits, library in table.rows(prefix)]


def releases_with(name: str) -> frozenset[Version] | None:
    """For a `<header>`, a C++ name or a dotted Python name; None if all or none have it."""
    table = _table("names")
    return next(
        (table.having(bits) for each, bits in table.rows(f"{name}\t") if each == name), None
    )


def describe(series: Collection[Version]) -> str:
    """Such as "1.13 to 2.1" or "1.4, 2.7 and later"."""
    known = known_series()
    runs = [list(run) for present, run in groupby(known, series.__contains__) if present]
    return ", ".join(
        f"{run[0]} and later"
        if run[-1] == known[-1]
        else f"{run[0]} to {run[-1]}"
        if len(run) > 1
        else f"{run[0]}"
        for run in runs
    )
