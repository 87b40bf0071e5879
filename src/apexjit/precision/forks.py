"""Keeps a forked data loader from freeing CUDA objects, which would abort it.

A discarded optimizer is garbage with cycles. If the parent has not collected it by the time it
forks, the child will.
"""

import os
from weakref import WeakSet

_owners: "WeakSet[object]" = WeakSet()
_held: list[list[object]] = []


def never_free_in_children(owner: object) -> None:
    """For an object that holds CUDA events, graphs or pinned memory."""
    _owners.add(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _held.append(list(_owners)), after_in_parent=_held.pop)
