"""Attributes that follow a cast rule under O1. They are replaced only once O1 is in use."""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from apexjit.precision import casts

_INHERITED = object()


@dataclass
class _Entry:
    owner: Any
    name: str
    rule: casts.Rule
    undo: Callable[[], None] | None = None

    def apply(self) -> None:
        if self.undo:
            return
        owner, name = self.owner, self.name
        own = getattr(owner, "__dict__", {}).get(name, _INHERITED)
        function = getattr(owner, name)
        wrapper: Any = casts.with_rule(function, self.rule)
        if builtin := torch.jit._builtins._find_builtin(function):
            torch.jit._builtins._register_builtin(wrapper, builtin)  # keeps scripts compiling
            # The table is keyed by id, which a later function could inherit.
            weakref.finalize(wrapper, torch.jit._builtins._get_builtin_table().pop, id(wrapper))
        found = inspect.getattr_static(owner, name, None)
        if isinstance(owner, type) and isinstance(found, staticmethod | classmethod):
            wrapper = staticmethod(wrapper)
        setattr(owner, name, wrapper)
        self.undo = lambda: delattr(owner, name) if own is _INHERITED else setattr(owner, name, own)

    def withdraw(self) -> None:
        if self.undo:
            self.undo()
            self.undo = None


_entries: dict[tuple[int, str], _Entry] = {}


def register(owner: object, name: str, rule: casts.Rule) -> None:
    if not callable(getattr(owner, name, None)):
        raise ValueError(f"{getattr(owner, '__name__', owner)} has no function named {name!r}.")
    if earlier := _entries.get((id(owner), name)):
        earlier.withdraw()
    _entries[id(owner), name] = _Entry(owner, name, rule)
    if casts.are_on():
        apply_all()


def apply_all() -> None:
    for entry in _entries.values():
        entry.apply()


def withdraw_all() -> None:
    for entry in _entries.values():
        entry.withdraw()


def clear() -> None:
    withdraw_all()
    _entries.clear()
