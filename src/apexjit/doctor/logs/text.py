"""Reduce a log, however it was captured or pasted, to the one form that patterns are matched on.

That form is flat: no colour codes, line prefixes, boxes or quotation marks, and one space for
each run of white space, line breaks included. So a log that was wrapped, or that lost its line
breaks, reads exactly like the original. The log is handled in blocks of UTF-8, to bound memory.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import BinaryIO

import webencodings

from apexjit.doctor.report import Evidence, InputError

LIMIT = 256 << 20
_BLOCK = 1 << 20
#: How much of its neighbours a block can see.
_MARGIN = 8 << 10
_LONGEST_QUOTE = 400

_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|\(B)")
# What is left of a colour code after a paste has lost or replaced the escape character.
_ORPHAN_ESCAPE = re.compile(rb"\[(?:(?:\d{1,3};)*\d{1,3}m(?:\[K)?|m\[K)")
_NOT_TEXT = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
_INVISIBLE = bytes([0, 7, 8, 27, 127]) + _NOT_TEXT
_PREFIXES = re.compile(
    rb"""\n[ \t]{0,80}(?![ \t])(?:(?:
        \[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.,\d]*Z?\]?  # pip --log, GitHub Actions, docker logs
      | \[?\d\d:\d\d:\d\d[.,\d]*\]?                       # Jenkins
      | \#\d+[ ]\d+\.\d+(?=\s)                            # BuildKit
      | (?:\d\.\d{3}|\d\d\.\d\d|\d{3,}\.\d)(?=\s)         # BuildKit's summary, but no CUDA version
      | \[[\w .:-]{1,30}\]:                               # torchrun
      | \(\w+[ ]pid=\d+[^)\n]{0,30}\)                     # Ray
      | (?:ERROR|INFO)[ ][-\d]{5}[ ][:\d]{8}[ ]\[[\w./:]+\]  # vLLM
      | [\w.-]{1,40}[ ]+\|(?=[ ])                         # docker compose
      | \#\#\[\w+\] | remote: | [>|] | \d{1,3}:(?=[ ]) | E(?=[ ]{2})
    )[ \t]*)+""",
    re.VERBOSE,
)
_QUOTES = b"'\"`"
# The last few are curly quotes and boxes as a console with the wrong code page shows them.
_DECORATION = ["â€˜", "â€™", "ΓÇÿ", "ΓÇÖ", "Γöé", "â”‚", *"‘’“”«»„│┃\ufffd\ufeff\u200b"]  # noqa: RUF001
_MARKUP = ["**", "&quot;", "&#39;"]
_REWRITES = [
    *((each.encode(), b"") for each in _DECORATION + _MARKUP),
    ("\xa0".encode(), b" "),
    (b"\\_", b"_"),
]


@dataclass
class Block:
    #: Whole lines where possible, without colour codes.
    raw: bytes
    first_line: int
    #: `raw` in flat form, from `start` to `end`, between the edges of its neighbours.
    flat: bytes
    start: int
    end: int

    def quote(self, offset: int) -> Evidence:
        """The line that holds this offset of `flat`; for a long one, the part around it."""
        lines, starts = self._lines
        index = min(bisect_right(starts, offset), len(lines)) - 1
        line = lines[index]
        if len(line) > _LONGEST_QUOTE:
            # Flattening only removes text, so the word is at its flat column or later.
            column = offset - starts[index]
            word = self.flat[offset : offset + 6].partition(b" ")[0]
            left = max(line.find(word, column), column) - _LONGEST_QUOTE // 3
            left = min(max(left, 0), len(line) - _LONGEST_QUOTE)
            right = left + _LONGEST_QUOTE
            line = b"..." * (left > 0) + line[left:right] + b"..." * (right < len(line))
        text = _PREFIXES.sub(b"", b"\n" + line).decode(errors="ignore").strip()
        return Evidence(self.first_line + index, text)

    @cached_property
    def _lines(self) -> tuple[list[bytes], list[int]]:
        lengths = (len(b" ".join(line.split())) for line in _undecorated(self.raw).split(b"\n"))
        steps = (length + (length > 0) for length in lengths)
        return self.raw.split(b"\n"), list(accumulate(steps, initial=self.start))


def blocks(log: str | BinaryIO) -> Iterator[Block]:
    pieces = chain(_pieces(_decoded(log)), [b""])
    before, first_line, blank = b"", 1, True
    for raw, following in pairwise(pieces):
        body = _flatten(raw)
        blank = blank and not body
        start = len(before) + 1
        flat = b" ".join([before, body, _flatten(following[:_MARGIN])])
        yield Block(raw, first_line, flat, start, start + len(body))
        before = body[-_MARGIN:]
        first_line += raw.count(b"\n")
    if blank:
        raise InputError("The log is empty. Pipe both streams: `pip install -v . 2>&1 | ...`")


def _decoded(log: str | BinaryIO) -> Iterable[str]:
    if isinstance(log, str):
        return (log[start : start + _BLOCK] for start in range(0, len(log), _BLOCK))
    return webencodings.iter_decode(_within_limit(log), "utf-8")[0]


def _within_limit(stream: BinaryIO) -> Iterator[bytes]:
    size = 0
    while chunk := stream.read(_BLOCK):
        size += len(chunk)
        if size > LIMIT:
            raise InputError(f"The log is over the limit of {LIMIT >> 20} MiB; give a part of it.")
        yield chunk


def _pieces(chunks: Iterable[str]) -> Iterator[bytes]:
    """Cut at a line's end, or in a very long line at a word's."""
    rest = b""
    for index, chunk in enumerate(chunks):
        rest += chunk.encode(errors="replace")
        if index == 0:
            _require_text(rest)
        if len(rest) >= _BLOCK:
            tail = len(rest) - _BLOCK // 2
            cut = rest.rfind(b"\n", tail) + 1 or rest.rfind(b" ", tail) + 1 or len(rest)
            yield _visible(rest[:cut])
            rest = rest[cut:]
    yield _visible(rest)


def _require_text(head: bytes) -> None:
    controls = len(head) - len(head.translate(None, _NOT_TEXT))
    if controls > 2 + (len(head) - head.count(0)) // 50:
        raise InputError(
            "The input is neither text nor an ELF file. Unpack it if it is an archive."
        )


def _visible(piece: bytes) -> bytes:
    piece = _ESCAPE.sub(b"", piece.translate(None, b"\0")).translate(None, _INVISIBLE)
    piece = _ORPHAN_ESCAPE.sub(b"", piece)
    return re.sub(rb"\r\r?\n?", b"\n", piece) if b"\r" in piece else piece


def _undecorated(raw: bytes) -> bytes:
    """The same lines, without what a terminal, a CI system or an editor put around them."""
    for old, new in _REWRITES:
        # Looking for a single byte is many times faster than looking for several.
        if all(byte in raw for byte in old):
            raw = raw.replace(old, new)
    return _PREFIXES.sub(b"\n", b"\n" + raw)[1:].translate(None, _QUOTES)


def _flatten(raw: bytes) -> bytes:
    return b" ".join(_undecorated(raw).split())
