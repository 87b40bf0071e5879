"""Casts the floating tensors inside whatever a function takes or returns."""

import copy
import dataclasses
from collections import UserDict, UserList, deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_ATOMS = (type(None), bool, int, float, str, bytes, type)
_COLLECTIONS = (tuple, list, set, frozenset, deque, UserList)


def cast(value: Any, dtype: torch.dtype, only: Callable[[Tensor], bool] | None = None) -> Any:
    """`value` with its floating tensors, or those for which `only` holds, in `dtype`."""

    def needs_cast(leaf: Any) -> bool:
        if isinstance(leaf, Tensor):
            return leaf.is_floating_point() and leaf.dtype != dtype and (only is None or only(leaf))
        return only is None and not isinstance(leaf, _ATOMS) and callable(getattr(leaf, "to", None))

    return _replace(value, needs_cast, lambda leaf: leaf.to(dtype))


def map_tensors(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    return _replace(value, lambda leaf: isinstance(leaf, Tensor), convert)


def leaves(value: Any) -> list[Any]:
    items = _items(value)
    return [value] if items is None else [leaf for _, item in items for leaf in leaves(item)]


def outline(value: Any, describe: Callable[[Any], object]) -> object:
    """The keys of nested containers, in order, with a description in place of each leaf."""
    items = _items(value)
    if items is None:
        return describe(value)
    return [(key, outline(item, describe)) for key, item in items]


def _items(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, (Tensor, *_ATOMS)):
        return None
    if isinstance(value, _COLLECTIONS):
        return list(enumerate(value))
    if isinstance(value, (dict, Mapping)):
        return list(value.items())
    if hasattr(value, "__dataclass_fields__"):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return None


def _replace(value: Any, chosen: Callable[[Any], bool], convert: Callable[[Any], Any]) -> Any:
    """Containers keep their types, and are copied only if something in them changes."""
    items = _items(value)
    if items is None:
        return convert(value) if chosen(value) else value
    changes = {
        key: _replace(item, chosen, convert)
        for key, item in items
        if [leaf for leaf in leaves(item) if chosen(leaf)]
    }
    if not changes:
        return value
    if isinstance(value, _COLLECTIONS):
        return _with_members(value, [changes.get(index, item) for index, item in items])
    if isinstance(value, (dict, Mapping)):
        return _with_items(value, changes)
    return _with_fields(value, changes)


def _with_items(mapping: Any, changes: dict[Any, Any]) -> Any:
    if type(mapping) is dict:
        return {**mapping, **changes}
    if isinstance(mapping, (dict, UserDict)):
        try:
            changed: Any = copy.copy(mapping)
            if getattr(mapping, "__dict__", None) is mapping:  # its keys double as attributes
                changed.__dict__ = changed
            for key, item in changes.items():
                changed[key] = item
            return changed
        except (KeyError, TypeError):  # it is read-only, or its `__getattr__` defeats `copy`
            pass
    try:
        return type(mapping)({**mapping, **changes})
    except TypeError:  # its constructor wants something else
        return {**mapping, **changes}


def _with_members(collection: Any, members: list[Any]) -> Any:
    if type(collection) in (tuple, list):
        return tuple(members) if isinstance(collection, tuple) else members
    if hasattr(collection, "_make"):
        return type(collection)._make(members)
    if isinstance(collection, (tuple, set, frozenset)):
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
