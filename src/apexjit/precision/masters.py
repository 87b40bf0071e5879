"""Float32 masters that stand in an optimizer for a model's 16-bit parameters."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from operator import attrgetter, is_
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from apexjit.ops.mirror import Mirror, reconciled
from apexjit.precision import HALF_DTYPES

_requires_grad = attrgetter("requires_grad")
_in_use: "WeakKeyDictionary[MasterWeights, None]" = WeakKeyDictionary()  # oldest first

# The attribute in which a copied or unpickled optimizer has its halves and their masters.
COPIED_PAIRS = "_amp_halves_and_masters"


class MasterWeights:
    """Puts a master in `param_groups` in place of each trainable 16-bit parameter.

    `originals` has, by `id`, the values that parameters had before they were rounded. If not
    `enabled`, it only keeps the list of the optimizer's parameters.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        enabled: bool = True,
        originals: Mapping[int, Tensor] | None = None,
    ) -> None:
        self.optimizer, self.enabled = optimizer, enabled
        self.halves: list[Tensor] = []
        self.masters: list[Tensor] = []  # aligned with `halves`
        self.direct: list[Tensor] = []  # those that the optimizer updates as they are
        self.model_groups: list[list[Tensor]] = []  # `param_groups` as the model knows them
        self._frozen: set[Tensor] = set()  # 16-bit, with no master yet
        self.mirrors: list[Mirror] = []
        self._places: dict[int, tuple[Mirror, int]] = {}
        if pairs := vars(optimizer).pop(COPIED_PAIRS, None):
            self.enabled, (self.halves, self.masters) = True, pairs
        self._regroup(originals or {})
        _in_use[self] = None

    @torch._disable_dynamo
    def refresh(self) -> None:
        """Follow parameters that were added, removed, thawed, moved or laid out anew."""
        if self._addresses != (addresses := list(map(Tensor.data_ptr, self.halves))):
            self._follow_moves()
            self._addresses: list[int] = addresses
        if not self._has_same_members() or any(map(_requires_grad, self._frozen)):
            self._reconsider()

    def expect(self, state_dict: Mapping[str, Any]) -> None:
        """Before a load: torch would round the state of a frozen parameter to its 16 bits."""
        self.refresh()
        if self._frozen and {"state", "param_groups"} <= state_dict.keys():
            for saved, params in zip(state_dict["param_groups"], self.model_groups, strict=False):
                for index, param in zip(saved["params"], params, strict=False):
                    if param in self._frozen and index in state_dict["state"]:
                        self.optimizer.state.setdefault(param, {})
            self._reconsider()

    def adopt(self) -> None:
        """Let whatever was written to the model's weights replace their masters."""
        for mirror in self.mirrors:
            mirror.adopt()

    def publish(self) -> None:
        """Round the masters into the model's weights."""
        for mirror in self.mirrors:
            mirror.publish()

    def round(self) -> None:
        """Drop the precision that the model's weights lack."""
        self.adopt()
        for half, master in zip(self.halves, self.masters, strict=True):
            master.detach().copy_(master.detach().to(half.dtype))

    def drop_gradients(self) -> None:
        for master in self.masters:
            master.grad = None

    def by_group(self) -> tuple[list[list[Tensor]], list[list[Tensor]], list[list[Tensor]]]:
        """The halves, their masters and the other parameters, each as a list for every group."""
        rows = [
            list(zip(sources, group["params"], strict=True))
            for sources, group in zip(self.model_groups, self.optimizer.param_groups, strict=True)
        ]
        return (
            [[source for source, p in row if source is not p] for row in rows],
            [[p for source, p in row if source is not p] for row in rows],
            [[p for source, p in row if source is p] for row in rows],
        )

    def check_new(self, params: Iterable[Tensor]) -> None:
        """torch's test for a parameter in two groups cannot see one that a master has replaced."""
        if any(id(param) in self._places for param in params):
            raise ValueError("some parameters appear in more than one parameter group")

    def _has_same_members(self) -> bool:
        groups = [group["params"] for group in self.optimizer.param_groups]
        return list(map(len, groups)) == list(map(len, self.model_groups)) and all(
            map(is_, chain(*groups), self._members)
        )

    def _reconsider(self) -> None:
        self.adopt()
        self.publish()
        self._regroup({})

    def _regroup(self, originals: Mapping[int, Tensor]) -> None:
        master_of = dict(zip(map(id, self.halves), self.masters, strict=True))
        half_of = dict(zip(map(id, self.masters), self.halves, strict=True))
        pairs: dict[Tensor, Tensor] = {}
        direct: dict[Tensor, None] = {}
        self.model_groups = []
        for group in self.optimizer.param_groups:
            self.model_groups.append([half_of.get(id(p), p) for p in group["params"]])
            for i, param in enumerate(self.model_groups[-1]):
                if (
                    id(param) not in master_of
                    and self._lacks_precision(param)
                    and (param.requires_grad or param in self.optimizer.state)
                ):
                    master_of[id(param)] = self._new_master(param, originals.get(id(param)))
                if id(param) in master_of:
                    group["params"][i] = pairs[param] = master_of[id(param)]
                else:
                    direct[param] = None
        self.halves, self.masters, self.direct = list(pairs), list(pairs.values()), list(direct)
        self._frozen = set(filter(self._lacks_precision, direct))
        self._members = [p for group in self.optimizer.param_groups for p in group["params"]]
        self._build_mirrors()

    def _lacks_precision(self, param: Tensor) -> bool:
        return self.enabled and param.dtype in HALF_DTYPES

    def _new_master(self, half: Tensor, original: Tensor | None) -> Tensor:
        master = Parameter(_like(half, half if original is None else original))
        if half in self.optimizer.state:
            state = self.optimizer.state.pop(half)
            self.optimizer.state[master] = {key: _widened(value) for key, value in state.items()}
        return master

    def _follow_moves(self) -> None:
        moved = False
        for half, master in zip(self.halves, self.masters, strict=True):
            if half.dtype not in HALF_DTYPES:
                raise RuntimeError(
                    f"A parameter of shape {list(half.shape)} became {half.dtype} after it was "
                    "given a master weight. Cast a copy of the model instead, or cast it back."
                )
            if not _fits(half, master) or half.stride() != master.stride():
                values = master if half.shape == master.shape else half
                master.grad, master.data, moved = None, _like(half, values), True
        if moved:
            self._build_mirrors()

    def _build_mirrors(self) -> None:
        by_device = defaultdict(list)
        for pair in zip(self.halves, self.masters, strict=True):
            by_device[pair[0].device].append(pair)
        self.mirrors = [Mirror(*zip(*pairs, strict=True)) for pairs in by_device.values()]
        self._places = {
            id(half): (mirror, i) for mirror in self.mirrors for i, half in enumerate(mirror.halves)
        }
        self._addresses = list(map(Tensor.data_ptr, self.halves))


def full_precision(half: Tensor, saved: Tensor) -> Tensor:
    """What a module `saved` for a 16-bit tensor, in float32 and with any master's extra bits."""
    for mirror, i in _places_of(half):
        master = mirror.masters[i].detach()
        if not saved.is_set_to(half) or half.shape != master.shape:
            break
        if half.device == master.device:
            return mirror.read(i)
        return reconciled(saved, master.to(half.device))  # as after `model.cpu()`
    return saved.float()


def set_masters(half: Tensor, values: Tensor) -> None:
    """Give any masters of a 16-bit tensor the values that are being loaded into it."""
    for weights in _in_use if half.requires_grad else ():
        if half in weights._frozen:
            weights.refresh()
    for mirror, i in _places_of(half):
        master = mirror.masters[i].detach()
        if _fits(half, master):
            mirror.write(i, values.detach())
        elif half.shape == master.shape:
            master.copy_(values.detach())


def has_master(half: Tensor) -> bool:
    return bool(_places_of(half))


def _places_of(half: Tensor) -> list[tuple[Mirror, int]]:
    """The newest first: an optimizer that has been replaced may linger, with stale masters."""
    return [
        place for weights in reversed(list(_in_use)) if (place := weights._places.get(id(half)))
    ]


def _fits(half: Tensor, master: Tensor) -> bool:
    return half.device == master.device and half.shape == master.shape


def _like(half: Tensor, values: Tensor) -> Tensor:
    return torch.empty_like(half, dtype=torch.float32).copy_(values.detach())


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF_DTYPES else value
