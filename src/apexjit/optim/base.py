"""The base of every fused optimizer."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim.optimizer import Optimizer, ParamsT

from apexjit.ops.lists import Scalar, clip_factor
from apexjit.ops.optimizers.updates import Moments
from apexjit.ops.sharing import gradients, separate
from apexjit.optim.clipping import total_norm
from apexjit.optim.cohort import HALF, MASTER, Cohort, Group, State, attach_states
from apexjit.optim.options import check_group, options_of, refuse_foreign_options
from apexjit.runtime.operands import operands, share_memory
from apexjit.runtime.tables import current_queue, keep_for_graphs, upload

Closure = Callable[[], Any] | None


class Scaling(NamedTuple):
    """What a step knows about all its gradients together."""

    factor: Scalar | None = None  # unscales them, and clips them to the optimizer's limit
    unscales: bool = False  # whether a GradScaler expects to find them unscaled afterwards
    norm: Tensor | None = None  # after unscaling, if anything called for it
    overflow: Tensor | None = None  # if not zero, the step must change nothing


class _Uncast:
    """Carries a tensor past torch's loader, which would cast it to its parameter's dtype."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class FusedOptimizer(Optimizer):
    """Groups, state, master weights, loss scaling, clipping, loading and copying.

    A subclass names its state and implements `_update`. Its keyword `settings` become attributes,
    which copies and pickles keep and `state_dict` leaves out.
    """

    _STATE: ClassVar[tuple[str, ...]]  # keys of the state that is shaped like its parameter
    _OTHER_STATE: ClassVar[tuple[str, ...]] = ()  # keys of any other tensors in it
    _WIDE_STATE: ClassVar[bool] = True  # float32 even for a 16-bit parameter without a master
    _COUNTS_STEPS: ClassVar[bool] = True  # in group["step"]
    _MERGES_GROUPS: ClassVar[bool] = True  # `_update` only reads a group's options
    _WRITES_GRADS: ClassVar[bool] = False
    _SKIPS_OVERFLOW: ClassVar[bool] = False  # even without a GradScaler

    capturable = False  # whether learning rates and step counts are tensors on the device
    master_weights = False
    set_grad_none = True
    max_grad_norm: float | None = None  # a limit on the gradients' norm, whatever their group

    def __init__(self, params: ParamsT, defaults: Group, **settings: object) -> None:
        vars(self).update(settings)
        self._settings = [*settings, "_settings"]
        if self.capturable:
            self._step_supports_amp_scaling = True
            self._settings.append("_step_supports_amp_scaling")
        super().__init__(params, defaults)

    def _update(self, cohort: Cohort, scaling: Scaling) -> None:
        raise NotImplementedError

    # Stepping

    def step(self, closure: Closure = None) -> Any:
        """Update every parameter that has a gradient. Returns what the closure returns."""
        loss = self._evaluate(closure)
        self._step()
        return loss

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Drop the gradients or zero them; by default, as `set_grad_none` says."""
        params = [param for group in self.param_groups for param in group["params"]]
        if self.set_grad_none if set_to_none is None else set_to_none:
            for param in params:
                param.grad = None
        elif grads := [grad for grad in gradients(params) if grad is not None]:
            for grad in grads:
                if grad.requires_grad:
                    grad.detach_()
            torch._foreach_zero_(grads)

    @staticmethod
    def _evaluate(closure: Closure) -> Any:
        return None if closure is None else torch.enable_grad()(closure)()

    @torch._disable_dynamo
    def _step(
        self,
        grad_scaler: GradScaler | None = None,
        grads: Sequence[list[Any]] | None = None,
        grad_scale: Scalar | None = None,
    ) -> None:
        """`grads`, with a list for each group, stands in for `.grad`."""
        cohorts = self._gather(grads)
        scaling = self._scaling(cohorts, grad_scaler, grad_scale)
        if scaling.overflow is not None and not self.capturable:
            if scaling.overflow.item():
                return
            scaling = scaling._replace(overflow=None)
        writes_grads = self._WRITES_GRADS or scaling.unscales
        if writes_grads and share_memory(operands([cohort.grads for cohort in cohorts])):
            separate([param for cohort in cohorts for param in cohort.params])
            cohorts = self._gather(grads)
        self._read_state(cohorts, writes_grads)
        if self._COUNTS_STEPS:
            self._count_step(self.param_groups, scaling.overflow)
        for cohort in cohorts:
            self._update(cohort, scaling)

    def _gather(self, grads: Sequence[list[Any]] | None) -> list[Cohort]:
        """Groups with equal options become one cohort: many scripts make a group a parameter."""
        merges = self._MERGES_GROUPS and not self.capturable
        alike: dict[object, Cohort] = {}
        start = 0
        for i, group in enumerate(self.param_groups):
            params = group["params"]
            # An empty group may be left uncounted, so it must not speak for others.
            key = options_of(group, self.defaults) if merges and params else i
            if (cohort := alike.get(key)) is None:
                check_group(group, self.defaults)
                cohort = alike[key] = Cohort(group)
            cohort.runs.append(range(start, start := start + len(params)))
            cohort.params += params
            cohort.grads += grads[i] if grads else gradients(params)
        cohorts = [cohort.with_gradients() for cohort in alike.values()]
        return [cohort for cohort in cohorts if cohort.params]

    def _needs_norm(self) -> bool:
        return bool(self.max_grad_norm)

    def _scaling(
        self, cohorts: list[Cohort], grad_scaler: GradScaler | None, factor: Scalar | None
    ) -> Scaling:
        # A GradScaler either passes itself, or sets these two attributes for the length of a step.
        loss_scale, overflow = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        unchecked = None
        if grad_scaler is not None and grad_scaler.is_enabled():
            record = grad_scaler._per_optimizer_states[id(self)]
            if record["stage"] is OptState.READY:
                loss_scale, unchecked = grad_scaler._get_scale_async(), record
            elif flags := list(record["found_inf_per_device"].values()):
                overflow = sum(flag.to(flags[0].device) for flag in flags)
        if loss_scale is not None:
            factor = loss_scale.reciprocal() if factor is None else factor / loss_scale
        norm = None
        if unchecked or self._SKIPS_OVERFLOW or self._needs_norm():
            norm = total_norm([cohort.grads for cohort in cohorts], factor)
            if unchecked or self._SKIPS_OVERFLOW:
                found = norm.isfinite().logical_not_().float()
                overflow = found if overflow is None else found + overflow
            if unchecked:
                unchecked["found_inf_per_device"] = {norm.device: overflow}
            if self.max_grad_norm:
                clip = clip_factor(norm, self.max_grad_norm)
                factor = clip if factor is None else clip * factor
        return Scaling(factor, loss_scale is not None, norm, overflow)

    def _count_step(self, groups: list[Group], overflow: Tensor | None) -> None:
        if not self.capturable:
            if any(group["bias_correction"] for group in groups):
                self._refuse_capture("counts steps on the host; use capturable=True if it has it")
            for group in groups:
                group["step"] = int(group.get("step", 0)) + 1
            return
        applied = None if overflow is None else (overflow == 0).reshape(())
        for group in groups:
            step = self._put_on_device(group, "step", torch.int32, (1,))
            step.add_(1 if applied is None else applied.to(step.device))
            if current_queue(step.device).capturing:
                # A plain number would be fixed in the graph, and may yet take this tensor's place.
                keep_for_graphs(step, self._put_on_device(group, "lr", torch.float32, ()))

    @staticmethod
    def _moments(group: Group, grad_averaging: object = True) -> Moments:
        return Moments.of(
            *(group["step"], group["betas"], group["eps"]),
            bias_correction=group["bias_correction"],
            grad_averaging=grad_averaging,
        )

    # State

    def _read_state(self, cohorts: list[Cohort], writes_grads: bool) -> None:
        """Checks come first, so that after a refused step a first step is still the first."""
        attach_states(cohorts, self.state)
        incomplete = [c for c in cohorts if not c.read_state(self._STATE, self.master_weights)]
        for cohort in cohorts:
            cohort.check(writes_grads)
        for cohort in incomplete:
            self._refuse_capture("has state still to create; take one step before capturing")
            cohort.fresh = [self._STATE[0] not in state for state in cohort.states]
            for param, state in zip(cohort.params, cohort.states, strict=True):
                self._complete_state(param, state)
            cohort.read_state(self._STATE, self.master_weights)
            cohort.check(writes_grads)

    def _complete_state(self, param: Tensor, state: State) -> State:
        for key in self._STATE:
            if key not in state:
                state[key] = torch.zeros_like(param, dtype=self._state_dtype(param))
        if self._has_master(param) and MASTER not in state:
            state[MASTER] = param.detach().float()
        return state

    def _state_dtype(self, param: Tensor) -> torch.dtype:
        wide = self._WIDE_STATE or self.master_weights
        return _widened(param.dtype) if wide else param.dtype

    def _has_master(self, param: Tensor) -> bool:
        return self.master_weights and param.dtype in HALF

    def _master_groups(self, otherwise: Callable[[Tensor], Tensor | None]) -> list[Group]:
        def master(param: Tensor) -> Tensor | None:
            if self._has_master(param):
                return self._complete_state(param, self.state[param])[MASTER]
            return otherwise(param)

        return [{"params": list(map(master, group["params"]))} for group in self.param_groups]

    # Groups and devices

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._settle_group(self.param_groups[-1])
        except Exception:
            self.param_groups.pop()
            raise

    def _settle_group(self, group: Group) -> None:
        """Check a group that is new or newly loaded, and give its numbers their proper form."""
        check_group(group, self.defaults)
        if self.capturable:
            self._put_on_device(group, "lr", torch.float32, ())
            if "step" in group:
                self._put_on_device(group, "step", torch.int32, (1,))
        elif isinstance(group.get("step"), Tensor):
            group["step"] = int(group["step"])

    def _put_on_device(
        self, group: Group, key: str, dtype: torch.dtype, shape: tuple[int, ...]
    ) -> Tensor:
        value, device = (
            group.get(key, 0),
            self._device([group] if group["params"] else self.param_groups),
        )
        if not isinstance(value, Tensor) or (value.device, value.dtype) != (device, dtype):
            on_host = torch.as_tensor(value, dtype=dtype, device="cpu").reshape(shape)
            group[key] = upload(on_host, current_queue(device)).to(device)
        return group[key]

    @staticmethod
    def _device(groups: list[Group]) -> torch.device:
        first = (group["params"][0].device for group in groups if group["params"])
        return next(first, None) or torch.device("cpu")

    def _refuse_capture(self, reason: str) -> None:
        if current_queue(self._device(self.param_groups)).capturing:
            name = type(self).__name__
            raise RuntimeError(f"A CUDA graph cannot replay this step: {name} {reason}.")

    @cached_property
    def _dummy_overflow_buf(self) -> Tensor:
        """A flag for subclasses that call `amp_C` themselves."""
        return torch.zeros(1, dtype=torch.int32, device=self._device(self.param_groups))

    # Loading and copying

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of the state, at the precision that it was saved in.

        Checkpoints of NVIDIA's Apex load too, and those of the matching torch optimizer.
        """
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._prepare_load(saved)):
            super().load_state_dict(state_dict)

    def _prepare_load(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Runs after the user's own hooks, and before anything has changed."""
        groups = [self.defaults | group for group in saved["param_groups"]]
        states = {index: copy(state) for index, state in saved["state"].items()}
        for group in groups:
            check_group(group, self.defaults)
            refuse_foreign_options(group, self.defaults)
            own = [states[index] for index in group["params"] if index in states]
            if self._COUNTS_STEPS and (steps := [int(s.pop("step")) for s in own if "step" in s]):
                group["step"] = group.get("step") or max(steps)  # torch counts for each parameter
            for state in own:
                for key in state.keys() & {*self._STATE, *self._OTHER_STATE, MASTER}:
                    if (tensor := state.pop(key)) is not None:
                        state[key] = _Uncast(tensor)
        return saved | {"param_groups": groups, "state": states}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """torch calls this to finish `load_state_dict`, as well as for copies."""
        super().__setstate__(state)
        self.defaults.pop("differentiable")  # which torch has just added
        for group in self.param_groups:
            self._settle_group(group)
            for param in group["params"]:
                self._restore(param, self.state.get(param, {}))

    def _restore(self, param: Tensor, state: State) -> None:
        if not self.master_weights:
            state.pop(MASTER, None)
        for key, value in state.items():
            if isinstance(value, _Uncast):
                dtype = self._state_dtype(param) if key in self._STATE else _widened(param.dtype)
                layout = param if param.shape == value.tensor.shape else value.tensor
                own = torch.empty_like(layout, dtype=dtype, device=param.device)
                state[key] = own.copy_(value.tensor.detach())
