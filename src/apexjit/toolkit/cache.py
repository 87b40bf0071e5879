"""The user's cache. An entry appears whole or not at all, and never changes afterwards."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_STAGING_PREFIX = ".partial-"
_ABANDONED_AFTER_S = 24 * 3600


def root() -> Path:
    if chosen := os.environ.get("APEXJIT_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "apexjit"


def keyed(kind: str, label: str, contents: object) -> Path:
    """Name an entry after what goes into it, so that other contents get another entry."""
    digest = hashlib.sha256(repr(contents).encode()).hexdigest()
    return root() / kind / f"{label}-{digest[:12]}"


@contextmanager
def creating(entry: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `entry` if the block ends well.

    Its parent is scratch space on the same file system. One rename publishes the folder, so
    there is no lock to go stale: of two runs that race, the first wins and both use its work.
    """
    entry.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(entry.parent)
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=entry.parent) as scratch:
        staged = Path(scratch, entry.name)
        staged.mkdir()
        yield staged
        try:
            staged.rename(entry)
        except OSError:
            if not entry.is_dir():
                raise


def _remove_abandoned(folder: Path) -> None:
    """Clear up after runs that were killed outright."""
    for scratch in folder.glob(f"{_STAGING_PREFIX}*"):
        with suppress(OSError):
            if time.time() - scratch.stat().st_mtime > _ABANDONED_AFTER_S:
                shutil.rmtree(scratch)
