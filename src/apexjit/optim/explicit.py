"""The older form of `step`, to which the caller hands gradients and tensors for the results."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from apexjit.ops import lists
from apexjit.ops.sharing import gradients
from apexjit.optim.cohort import Group
from apexjit.runtime.operands import operands
from apexjit.runtime.plan import plan_for

PerGroup = Iterable[Any] | None  # a list for each group, or just the list if there is one group


def _by_group(given: Iterable[Any], groups: list[Group], name: str) -> list[list[Any]]:
    entries = list(given)
    flat = all(entry is None or isinstance(entry, Tensor) for entry in entries)
    nested = [entries] if flat else [list(entry) for entry in entries]
    found, wanted = list(map(len, nested)), [len(group["params"]) for group in groups]
    if found != wanted:
        raise ValueError(f"{name} needs a list for each group, of lengths {wanted}, not {found}.")
    return nested


@contextmanager
def explicit_step(
    groups: list[Group], grads: PerGroup, output_params: PerGroup
) -> Iterator[list[list[Any]]]:
    """Yield each group's gradients; afterwards, copy the updated parameters to their outputs."""
    if grads is None:
        by_group = [gradients(group["params"]) for group in groups]
    else:
        by_group = _by_group(grads, groups, "grads")
    sources, targets = [], []
    if output_params is not None:
        outputs = _by_group(output_params, groups, "output_params")
        for group, own_grads, own_outputs in zip(groups, by_group, outputs, strict=True):
            for param, grad, output in zip(group["params"], own_grads, own_outputs, strict=True):
                if grad is None or output is None or output is param:
                    continue
                if output.numel() != param.numel():
                    shapes = f"{list(output.shape)} for a parameter of {list(param.shape)}"
                    raise ValueError(f"output_params has a tensor of {shapes}.")
                sources.append(param)
                targets.append(output)
    plan_for(operands([sources, targets]), writes=[1])  # raises now what the copy would
    yield by_group
    lists.scale(sources, targets, 1)
