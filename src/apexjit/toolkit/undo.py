"""Take back the dependencies that were installed for a wheel which then did not go in."""

import importlib.metadata
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from apexjit.doctor.live.interpreter import Python
from apexjit.toolkit.installer import Installer
from apexjit.toolkit.processes import Log, uninterrupted

_logger = logging.getLogger(__name__)


@contextmanager
def on_failure(needs: list[str], python: Python, installer: Installer, log: Log) -> Iterator[None]:
    """If the block fails, put `needs` and whatever they brought along back as they were."""
    before = {name: each.version for name, each in _installed(python).items()} if needs else {}
    try:
        yield
    except BaseException:
        with uninterrupted():
            # Not all that has changed: somebody else may be installing here too.
            brought = _with_their_needs(needs, _installed(python))
            changed = sorted(name for name in brought if brought[name] != before.get(name))
            added = [name for name in changed if name not in before]
            replaced = [f"{name}=={before[name]}" for name in changed if name in before]
            commands = [installer.uninstall(*added)] if added else []
            commands += [installer.install("--no-deps", each) for each in replaced]
            if failed := [each for each in commands if not log.run(each, installer.environ())]:
                left = ", ".join(each[-1] for each in failed)
                _logger.warning("Not all could be put back as it was (%s); see the log.", left)
        raise


def _installed(python: Python) -> dict[str, importlib.metadata.Distribution]:
    importlib.metadata.MetadataPathFinder().invalidate_caches()
    found = list(importlib.metadata.distributions(path=list(map(str, python.path))))
    # Reversed, so that the one that Python imports wins.
    return {canonicalize_name(each.name or ""): each for each in reversed(found)}


def _with_their_needs(
    requirements: Iterable[str], installed: dict[str, importlib.metadata.Distribution]
) -> dict[str, str]:
    """The installed version of everything that these requirements can lead to."""
    versions, pending = dict[str, str](), list(requirements)
    while pending:
        with suppress(InvalidRequirement):
            name = canonicalize_name(Requirement(pending.pop()).name)
            if name in installed and name not in versions:
                versions[name] = installed[name].version
                pending += installed[name].requires or ()
    return versions
