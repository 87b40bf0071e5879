"""The user's cache. An entry appears whole or not at all, and never changes afterwards."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_STAGING_PREFIX = ".partial-"
_DAY_S = 24 * 3600
_BUILDS_KEPT_DAYS = 30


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
    # What runs that were killed outright have left.
    _remove_older(entry.parent.glob(f"{_STAGING_PREFIX}*"), days=1)
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=entry.parent) as scratch:
        staged = Path(scratch, entry.name)
        staged.mkdir()
        yield staged
        try:
            staged.rename(entry)
        except OSError:
            if not entry.is_dir():
                raise


def new_build_log(label: str) -> Path:
    """Where a build writes its log, in a folder of its own. Those of old builds are removed."""
    builds = root() / "builds"
    builds.mkdir(parents=True, exist_ok=True)
    # Only what we named: the user may have put the cache in a folder with other builds.
    ours = builds.glob(f"{'[0-9]' * 8}-{'[0-9]' * 6}-*/build.log")
    _remove_older((log.parent for log in ours), days=_BUILDS_KEPT_DAYS)
    prefix = f"{time.strftime('%Y%m%d-%H%M%S')}-{label}-"
    return Path(tempfile.mkdtemp(prefix=prefix, dir=builds), "build.log")


def _remove_older(folders: Iterable[Path], days: int) -> None:
    with suppress(OSError):
        for folder in list(folders):
            if time.time() - folder.stat().st_mtime > days * _DAY_S:
                shutil.rmtree(folder, ignore_errors=True)
