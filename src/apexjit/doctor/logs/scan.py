"""Find every pattern of the data files in one pass over a log."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from ahocorasick_rs import BytesAhoCorasick, Implementation

from apexjit.doctor import data
from apexjit.doctor.logs.text import Block
from apexjit.doctor.report import Evidence

# Regular expressions see only a window around a literal, so none can run away on a long line.
_BEFORE, _AFTER, _CLOSE, _NEAR = 400, 1200, 200, 2500
#: A pattern that repeats says nothing new: it is tried this often in a block, and kept this often.
_MOST_TRIES, _MOST_HITS = 500, 60


@dataclass(frozen=True, eq=False)
class Pattern:
    """One row of errors.toml or context.toml, which describe the fields."""

    says: list[str]
    then: str = ""
    before: str | None = None
    near: str | None = None
    unless: str | None = None
    cause: str | None = None
    judge: str | None = None
    mark: str | None = None
    level: Literal["error", "guess", "if-failed", "warning", "unless-warned"] = "error"
    needs: str | None = None
    without: str | None = None
    values: dict[str, Any] = field(default_factory=dict)
    trust: int = 2
    source: str = ""
    example: str | None = None
    examples: list[list[str]] = field(default_factory=list)


@dataclass(frozen=True)
class Hit:
    pattern: Pattern
    #: Orders hits; counted in the flat text.
    position: int
    captures: dict[str, str]
    evidence: Evidence
    #: The phrase that matched, and the flat text just before it.
    said: str
    lead: str


@cache
def patterns() -> list[Pattern]:
    context = data.load("context")
    rows = [*data.load("errors")["error"], *context["fact"], *context["mark"]]
    return [Pattern(**row) for row in rows]


def scan(blocks: Iterable[Block]) -> list[Hit]:
    """The hits, in the order of the log."""
    literals = [(pattern, said.encode().lower()) for pattern in patterns() for said in pattern.says]
    kept: dict[Pattern, list[Hit]] = defaultdict(list)
    searcher, position = None, 0
    for block in blocks:
        # A DFA is slower to build and faster to run, so only a long log gets one.
        if searcher is None:
            kind = Implementation.DFA if len(block.flat) > 100_000 else None
            searcher = BytesAhoCorasick([said for _, said in literals], implementation=kind)
        tries = Counter[Pattern]()
        for index, start, end in searcher.find_matches_as_indexes(block.flat.lower(), True):
            pattern = literals[index][0]
            hits = kept[pattern]
            if tries[pattern] > _MOST_TRIES or len(hits) >= _MOST_HITS:
                continue
            if not block.start <= start < block.end:
                continue
            if following := _regex(pattern.then).match(block.flat, end, end + _AFTER):
                tries[pattern] += 1
                captures = _in_context(pattern, block.flat, start, following)
                if captures is not None and not _repeats(pattern, captures, hits):
                    lead = block.flat[max(start - _BEFORE, 0) : start].decode(errors="ignore")
                    said, evidence = block.flat[start:end].decode(), block.quote(start)
                    hits.append(Hit(pattern, position + start, captures, evidence, said, lead))
        position += len(block.flat)
    return sorted((hit for hits in kept.values() for hit in hits), key=lambda hit: hit.position)


def _in_context(
    pattern: Pattern, flat: bytes, start: int, following: re.Match[bytes]
) -> dict[str, str] | None:
    """The captures, if the text around a match is as the pattern demands."""

    def search(regex: str, reach: int) -> re.Match[bytes] | None:
        return _regex(regex).search(flat, max(start - reach, 0), following.end() + reach)

    matches: list[re.Match[bytes] | None] = [following]
    if pattern.before:
        matches.append(
            _regex(f"(?:{pattern.before})$").search(flat, max(start - _BEFORE, 0), start)
        )
    if pattern.near and all(matches):
        matches.append(search(pattern.near, _NEAR))
    if not all(matches) or (pattern.unless and search(pattern.unless, _CLOSE)):
        return None
    groups = (group for match in filter(None, matches) for group in match.groupdict().items())
    return {name: value.decode(errors="ignore") for name, value in groups if value}


def _repeats(pattern: Pattern, captures: dict[str, str], hits: list[Hit]) -> bool:
    # The same words may be a warning in one place and an error in the next.
    return pattern.level != "unless-warned" and bool(hits) and hits[-1].captures == captures


@cache
def _regex(source: str) -> re.Pattern[bytes]:
    macros = data.load("context")["macros"]
    expanded = re.sub(r"<<(\w+)>>", lambda name: f"(?:{macros[name[1]]})", source)
    return re.compile(expanded.encode(), re.IGNORECASE)
