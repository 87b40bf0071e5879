"""The text to learn from. Imports no torch, so that a bad file is reported at once."""

import re
import unicodedata
from functools import partial
from pathlib import Path

import webencodings

_MOST_CHARACTERS = 2**24  # several times what the demo gets through
_BLOCK = 2**20


class UnusableText(Exception):
    """The message is one line."""


def python_reference() -> str:
    """The Python language reference, which the standard library carries for `help`."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UnusableText("This Python has no pydoc_data. Name a text file instead.") from None
    # A small model that enters the padding or the rules of a table never finds its way out.
    return re.sub(r"([ *=-])\1{2,}", r"\1", "\n".join(dict.fromkeys(topics.values())))


def read(path: Path) -> str:
    """The start of a file in UTF-8, or in UTF-16 with a byte order mark."""
    text = ""
    try:
        with path.open("rb") as file:
            blocks = iter(partial(file.read, _BLOCK), b"")
            for piece in webencodings.iter_decode(blocks, "utf-8", errors="strict")[0]:
                text += piece
                if len(text) >= _MOST_CHARACTERS:
                    break
    except OSError as error:
        raise UnusableText(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise UnusableText(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise UnusableText(f"{path} is not UTF-8 text: it holds null bytes. Save it as UTF-8.")
    if not text.strip():
        raise UnusableText(f"{path} is empty. Name a file with some text, or none at all.")
    lines = unicodedata.normalize("NFKC", text).strip().splitlines()
    return "\n".join(line.rstrip() for line in lines)
