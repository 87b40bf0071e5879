"""Casts the floating tensors inside whatever a function takes or returns."""

import copy
import dataclasses
from collections import UserDict, UserList, deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_ATOMS = (type(None), bool, int, float, str, bytes, type)


def cast(value: Any, dtype: torch.dtype, only: Callable[[Tensor], bool] | None = None) -> Any:
    """`value` with its floating tensors, or those for which `only` holds, in `dtype`."""

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf.to(dtype) if only is None and callable(getattr(leaf, "to", None)) else leaf
        return leaf.to(dtype) if leaf.is_floating_point() and (not only or only(leaf)) else leaf

    return map_leaves(convert, value)


def map_leaves(convert: Callable[[Any], Any], value: Any) -> Any:
    """Containers keep their types, and are copied only if something in them changes."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, _ATOMS):
        return value
    if isinstance(value, Mapping):
        changes = _changes(convert, value)
        return _with_items(value, changes) if changes else value
    if isinstance(value, (tuple, list, set, frozenset, deque, UserList)):
        items = dict(enumerate(value))
        changes = _changes(convert, items)
        return _with_members(value, list({**items, **changes}.values())) if changes else value
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        changes = _changes(convert, {name: getattr(value, name, None) for name in names})
        return _with_fields(value, changes) if changes else value
    return convert(value)


def _changes(convert: Callable[[Any], Any], items: Mapping[Any, Any]) -> dict[Any, Any]:
    converted = [(key, old, map_leaves(convert, old)) for key, old in items.items()]
    return {key: new for key, old, new in converted if new is not old}


def _with_items(mapping: Any, changes: dict[Any, Any]) -> Any:
    if type(mapping) is dict:
        return {**mapping, **changes}
    if isinstance(mapping, (dict, UserDict)):
        changed = copy.copy(mapping)
        for key, item in changes.items():
            changed[key] = item
        return changed
    try:
        return type(mapping)({**mapping, **changes})
    except TypeError:  # its constructor wants something else
        return {**mapping, **changes}


def _with_members(collection: Any, members: list[Any]) -> Any:
    if hasattr(collection, "_make"):
        return collection._make(members)
    if type(collection) is list or isinstance(collection, (tuple, set, frozenset)):
        return type(collection)(members)
    changed = copy.copy(collection)
    changed.clear()
    changed.extend(members)
    return changed


def _with_fields(instance: Any, changes: dict[str, Any]) -> Any:
    changed = copy.copy(instance)
    for name, item in changes.items():
        object.__setattr__(changed, name, item)  # it may be frozen
    return changed
