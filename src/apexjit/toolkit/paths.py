"""Keep the user's paths out of a build's shell commands.

torch writes nvcc's and the compiler's paths into ninja files unquoted, and nvcc hands the paths
of sources and headers to a shell in double quotes. A space breaks the first, and a `$(...)` in
the second would be run.
"""

import hashlib
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from apexjit.doctor.report import InputError

_SPECIAL = re.compile(r"[^\w/.+@=~-]")
_LIVE_IN_DOUBLE_QUOTES = re.compile(r'[$`"\\]')


def plain_name(text: str) -> str:
    """`text` if a shell takes it literally, or else a name that stands for it alone."""
    if not _SPECIAL.search(text):
        return text
    digest = hashlib.sha256(os.fsencode(text)).hexdigest()
    return f"{_SPECIAL.sub('_', Path(text).name)[:40]}-{digest[:12]}"


def temporary_folder() -> Path:
    """The user's, unless its own path is not plain. A link would not do: builds resolve it."""
    chosen = os.path.realpath(tempfile.gettempdir())
    return Path("/tmp" if _SPECIAL.search(chosen) else chosen)


def require_safe_for_nvcc(*folders: Path) -> None:
    """For the folders whose real paths reach nvcc, whatever links lead there."""
    for folder in folders:
        if found := _LIVE_IN_DOUBLE_QUOTES.search(str(folder)):
            raise InputError(
                f"nvcc would let a shell interpret the {found[0]} in {folder}. "
                "Move that folder to a path without one."
            )


@dataclass
class Aliases:
    """Links with plain paths, to folders that have none."""

    targets: dict[Path, Path] = field(default_factory=dict)

    def of(self, folder: Path) -> Path:
        if not _SPECIAL.search(str(folder)):
            return folder
        # One level down, as the siblings of CUDA_HOME are searched for toolkits.
        link = _private_folder() / plain_name(str(folder)) / "to"
        self.targets[link] = folder
        return link

    def create(self) -> None:
        for link, target in self.targets.items():
            private = _private_folder()
            private.mkdir(mode=0o700, exist_ok=True)
            if private.lstat().st_uid != os.getuid():
                raise InputError(f"{private} is another user's. Set TMPDIR to a folder of yours.")
            link.parent.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                link.symlink_to(target)


def _private_folder() -> Path:
    return temporary_folder() / f"apexjit-links-{os.getuid()}"
