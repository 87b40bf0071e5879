"""Apex's way of passing an MLP, translated for `dense`.

Apex gives a bias flag, an activation's number and `(x, *weights, *biases)`.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from apexjit.ops import dense
from apexjit.ops.dense_layer import Activation

T = TypeVar("T")

ACTIVATIONS: tuple[Activation, ...] = ("none", "relu", "sigmoid")


def as_chain(
    bias: int, activation: int, inputs: Sequence[Any]
) -> tuple[list[Any], dense.Activations]:
    if activation not in (0, 1, 2):
        raise RuntimeError(f"activation is {activation!r}; use 0 (none), 1 (relu) or 2 (sigmoid).")
    if len(inputs) < 2 or (bias and len(inputs) % 2 == 0):
        expected = "its weights and as many biases" if bias else "its weights"
        raise RuntimeError(f"An MLP takes its input, {expected}, but got {len(inputs)} tensors.")
    tensors = by_layer(bias, inputs)
    return tensors, (ACTIVATIONS[activation],) * (len(tensors) // 2)


def by_layer(bias: int, items: Sequence[Any]) -> list[Any]:
    """From Apex's order to that of `dense`, with None for absent biases."""
    layers = len(items) // 2 if bias else len(items) - 1
    ordered = [items[0]] + [None] * (2 * layers)
    ordered[1::2] = items[1 : layers + 1]
    if bias:
        ordered[2::2] = items[layers + 1 :]
    return ordered


def by_kind(bias: int, items: list[T]) -> list[T]:
    """From the order of `dense` back to Apex's."""
    return items[:1] + items[1::2] + (items[2::2] if bias else [])
