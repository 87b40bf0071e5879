"""Find every pattern of the data files in one pass over a log."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

from apexjit.doctor import data
from apexjit.doctor.logs.text import Block
from apexjit.doctor.report import Evidence

if TYPE_CHECKING:
    from ahocorasick_rs import BytesAhoCorasick

# Regular expressions see only a window around a phrase, so none can run away on a long line.
_BEFORE, _AFTER, _CLOSE, _NEAR = 400, 1200, 200, 2500
# What repeats says nothing new. In one block, a phrase is looked at in so many places, its context
# in fewer, and fewer still count as matches. A pattern keeps only so many hits in all.
_MOST_PLACES, _MOST_TRIES, _MOST_MATCHES, _MOST_HITS = 5000, 300, 40, 60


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
    without: str = ""
    values: dict[str, Any] = field(default_factory=dict)
    trust: int = 2
    source: str = ""
    example: str | None = None
    examples: list[list[str]] = field(default_factory=list)


@dataclass
class Hit:
    pattern: Pattern
    captures: dict[str, str]
    evidence: Evidence
    #: The phrase that matched, and the flat text just before it.
    said: str
    lead: str
    #: Where it first and last stands in the flat text.
    position: int
    last_position: int


@cache
def patterns() -> list[Pattern]:
    context = data.load("context")
    rows = [*data.load("errors")["error"], *context["fact"], *context["mark"]]
    return [Pattern(**row) for row in rows]


def scan(blocks: Iterable[Block]) -> list[Hit]:
    """The hits, in the order of the log."""
    kept: dict[Pattern, list[Hit]] = defaultdict(list)
    offset = 0
    for block in blocks:
        for pattern, start, end, captures in sorted(_matches(block), key=lambda match: match[1]):
            hits, position = kept[pattern], offset + start
            # The same words may be a warning in one place and an error in the next.
            if hits and hits[-1].captures == captures and pattern.level != "unless-warned":
                hits[-1].last_position = position
            elif len(hits) < _MOST_HITS:
                said = block.flat[start:end].decode()
                lead = block.flat[max(start - _BEFORE, 0) : start].decode(errors="ignore")
                quote = block.quote(start)
                hits.append(Hit(pattern, captures, quote, said, lead, position, position))
        offset += len(block.flat)
    return sorted((hit for hits in kept.values() for hit in hits), key=lambda hit: hit.position)


@cache
def _searcher(for_long_log: bool) -> tuple["BytesAhoCorasick", list[list[Pattern]]]:
    """One automaton for all phrases, and the patterns that each phrase starts."""
    # Late, because the conda package comes without it.
    from ahocorasick_rs import BytesAhoCorasick, Implementation

    owners = defaultdict(list)
    for pattern in patterns():
        for said in pattern.says:
            owners[said.encode().lower()].append(pattern)
    # A DFA is slower to build and faster to run.
    kind = Implementation.DFA if for_long_log else Implementation.ContiguousNFA
    return BytesAhoCorasick(list(owners), implementation=kind), list(owners.values())


def _matches(block: Block) -> Iterator[tuple[Pattern, int, int, dict[str, str]]]:
    flat = block.flat
    searcher, owners = _searcher(len(flat) > 100_000)
    spans = defaultdict(list)
    for index, start, end in searcher.find_matches_as_indexes(flat.lower(), overlapping=True):
        if block.start <= start < block.end:
            spans[index].append((start, end))
    for index, places in spans.items():
        for pattern in owners[index]:
            yield from islice(_matches_at(pattern, flat, places[:_MOST_PLACES]), _MOST_MATCHES)


def _matches_at(
    pattern: Pattern, flat: bytes, places: list[tuple[int, int]]
) -> Iterator[tuple[Pattern, int, int, dict[str, str]]]:
    then = _regex(pattern.then).match
    started = ((start, end, m) for start, end in places if (m := then(flat, end, end + _AFTER)))
    for start, end, following in islice(started, _MOST_TRIES):
        if (captures := _in_context(pattern, flat, start, following)) is not None:
            yield pattern, start, end, captures


def _in_context(
    pattern: Pattern, flat: bytes, start: int, following: re.Match[bytes]
) -> dict[str, str] | None:
    """The captures, if the text around a match is as the pattern demands."""

    def search(regex: str, reach: int) -> re.Match[bytes] | None:
        return _regex(regex).search(flat, max(start - reach, 0), following.end() + reach)

    matches: list[re.Match[bytes] | None] = [following]
    if pattern.before:
        before = _regex(f"(?:{pattern.before})$")
        matches.append(before.search(flat, max(start - _BEFORE, 0), start))
    if pattern.near and all(matches):
        matches.append(search(pattern.near, _NEAR))
    if not all(matches) or (pattern.unless and search(pattern.unless, _CLOSE)):
        return None
    groups = (group for match in filter(None, matches) for group in match.groupdict().items())
    return {name: value.decode(errors="ignore") for name, value in groups if value}


@cache
def _regex(source: str) -> re.Pattern[bytes]:
    macros = data.load("context")["macros"]
    expanded = re.sub(r"<<(\w+)>>", lambda name: f"(?:{macros[name[1]]})", source)
    return re.compile(expanded.encode(), re.IGNORECASE)
