"""Gathers the tensors for a step.

Nothing is remembered between steps, so a replaced parameter, gradient or state always counts. With
a thousand small tensors this is much of a step's time, hence `map` in place of comprehensions.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, repeat
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch
from torch import Tensor

from apexjit.ops.optimizers.updates import Weights
from apexjit.ops.sharing import are_tensors
from apexjit.runtime.operands import Operand, operands
from apexjit.runtime.plan import plan_for

Group = dict[str, Any]
State = dict[str, Any]

MASTER = "master_param"
HALF = frozenset([torch.float16, torch.bfloat16])

_dtype = attrgetter("dtype")


@dataclass
class Cohort:
    """Parameters that share their options, and what belongs to each of them."""

    group: Group
    runs: list[Sequence[int]] = field(default_factory=list)  # of `places`
    params: list[Tensor] = field(default_factory=list)
    grads: list[Tensor] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    fresh: list[bool] = field(default_factory=list)  # whose state is new; empty if nobody's is
    buffers: list[list[Tensor]] = field(default_factory=list)  # a list for each key of the state
    masters: list[Tensor] | None = None

    def with_gradients(self) -> "Cohort":
        """Leave out the parameters that have none, and check the rest."""
        cohort = (
            self if all(are_tensors(self.grads)) else self.select(list(are_tensors(self.grads)))
        )
        cohort.grads = Operand(cohort.grads, "the gradients")
        cohort.params = Operand(cohort.params, "the parameters")
        return cohort

    @property
    def places(self) -> Iterable[int]:
        """The index of each parameter among all those of its optimizer."""
        return chain(*self.runs)

    @property
    def weights(self) -> Weights:
        return Weights(self.params, self.masters, adopt=self.masters is not None)

    def read_state(self, keys: Sequence[str], master_weights: bool) -> bool:
        """Fill `buffers` and `masters`, unless some parameter's state is incomplete."""
        try:
            self.buffers = [Operand(map(itemgetter(key), self.states), key) for key in keys]
        except KeyError:
            return False
        if not master_weights:
            return True
        # A parameter that needs no master stands in for its own.
        masters = list(map(dict.get, self.states, repeat(MASTER), self.params))
        alone = list(compress(self.params, map(is_, masters, self.params)))
        self.masters = Operand(masters, MASTER) if len(alone) < len(masters) else None
        return HALF.isdisjoint(map(_dtype, alone))

    def check(self, writes_grads: bool) -> None:
        """Raise now whatever the update would raise about these tensors."""
        lists = operands([self.grads, self.params, self.masters, *self.buffers])
        plan_for(lists, writes=range(0 if writes_grads else 1, len(lists)))

    def are_half(self) -> list[bool]:
        return list(map(HALF.__contains__, map(_dtype, self.params)))

    def select(self, chosen: Sequence[object]) -> "Cohort":
        def pick(values: Iterable[Any]) -> list[Any]:
            return list(compress(values, chosen))

        return Cohort(
            self.group,
            [pick(self.places)],
            pick(self.params),
            pick(self.grads),
            pick(self.states),
            pick(self.fresh),
            list(map(pick, self.buffers)),
            None if self.masters is None else pick(self.masters),
        )

    def split(self, labels: Sequence[Hashable]) -> dict[Any, "Cohort"]:
        """A cohort for each distinct label, given one label for each parameter."""
        distinct = dict.fromkeys(labels)
        if len(distinct) == 1:
            return {labels[0]: self}
        return {label: self.select([label == own for own in labels]) for label in distinct}


def attach_states(cohorts: Sequence[Cohort], state: dict[Tensor, State]) -> None:
    """Hashing a tensor runs Python code, so first try the usual case: state in parameter order."""
    params = [cohort.params for cohort in cohorts]
    if len(state) == sum(map(len, params)) and all(map(is_, state, chain(*params))):
        states = list(state.values())
    else:
        states = list(map(state.setdefault, chain(*params), iter(dict, None)))
    start = 0
    for cohort in cohorts:
        cohort.states = states[start : (start := start + len(cohort.params))]
