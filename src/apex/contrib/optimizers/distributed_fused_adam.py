"""Adam with its state sharded over ranks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim.optimizer import ParamsT

from apexjit.distributed import checkpoints
from apexjit.distributed.collectives import broadcast_parameters, or_world, require_process_group
from apexjit.distributed.layout import copy_all
from apexjit.distributed.scattering import Scatterer, Traffic
from apexjit.distributed.sharded_adam import ShardedState, Storage
from apexjit.distributed.sharding import Dtypes, Ranks
from apexjit.ops import lists
from apexjit.ops.optimizers.updates import Decay
from apexjit.optim.base import Closure, FusedOptimizer
from apexjit.optim.options import check_group, refuse_amsgrad
from apexjit.precision.distributed import watch
from apexjit.runtime.shards import is_sharded

_Dtype = torch.dtype | None
_Params = Tensor | Iterable[Tensor]


class DistributedFusedAdam(FusedOptimizer):
    """Adam or AdamW that takes the place of DistributedDataParallel. Each rank keeps 1/N of the
    state and of the gradients, updates its part of the parameters, and gathers the rest.

    Backward moves gradients out of `.grad`. They add up until this optimizer's `zero_grad()`, and
    a parameter without one is updated as if it were zero. All ranks must make the same calls.

    Args:
        dtype: Of the state. `grad_sync_dtype` and `param_sync_dtype`, on the wire, default to it.
        device: The state lives with the parameters; naming the CPU for others is an error.
        process_group: All the ranks that train these parameters.
        distributed_process_group: Those that share one copy of the state; by default, all.
        redundant_process_group: Those that hold the same shard as this rank.
        store_params: Keep master weights in `dtype`. Weights that are loaded later replace them.
        store_param_remainders: Keep only the 16 bits that bfloat16 parameters lack of float32.
        with_scaled_states: Give 16-bit state a float32 scale for each parameter.
        capturable: Keep the learning rate and step count on the device, and never wait for it.
        overlap_param_sync: No effect, like `nccl_ub`: parameters are current when `step` returns.
    """

    _STATE = ()
    _COUNTS_STEPS = False  # not in the groups, that is
    _step_supports_amp_scaling = True

    adam_w_mode: bool
    state: Any

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        dtype: torch.dtype = torch.float32,
        grad_sync_dtype: _Dtype = None,
        param_sync_dtype: _Dtype = None,
        device: torch.device | str = "cuda",
        process_group: Any = None,
        distributed_process_group: Any = None,
        redundant_process_group: Any = None,
        average_grad_sync: bool = True,
        overlap_grad_sync: bool = True,
        overlap_param_sync: bool = False,
        bucket_cap_mb: float = 100.0,
        pipeline_size: int = 2,
        contiguous_param_buffer: bool = False,
        contiguous_grad_buffer: bool = False,
        store_params: bool = True,
        store_param_remainders: bool = False,
        with_scaled_states: bool = False,
        nccl_ub: bool = False,
        capturable: bool = False,
    ) -> None:
        refuse_amsgrad(amsgrad, "DistributedFusedAdam")
        require_process_group("DistributedFusedAdam")
        dtypes = Dtypes.checked(dtype, grad_sync_dtype or dtype, param_sync_dtype or dtype)
        ranks = Ranks.checked(process_group, distributed_process_group, redundant_process_group)
        storage = Storage(store_params, store_param_remainders, with_scaled_states)
        storage.check(dtypes, capturable)
        self.dtype, self.grad_sync_dtype, self.param_sync_dtype = dtypes
        self.redundant_process_group = ranks.replicas
        self.distributed_rank = dist.get_rank(ranks.sharers)
        self.distributed_size = dist.get_world_size(ranks.sharers)
        self.average_grad_sync, self.overlap_grad_sync = average_grad_sync, overlap_grad_sync
        self.overlap_param_sync = overlap_param_sync
        self.contiguous_param_buffer = contiguous_param_buffer
        self.contiguous_grad_buffer = contiguous_grad_buffer
        self.store_params, self.store_param_remainders, self.with_scaled_states = storage
        self._shards = ShardedState(storage, contiguous_grad_buffer)
        traffic = Traffic(
            *(dtypes, ranks, average_grad_sync, overlap_grad_sync),
            bucket_bytes=bucket_cap_mb * 2**20,
            depth=pipeline_size,
        )
        self._grads = Scatterer(traffic, self._shards.add)
        self._factor: Tensor | None = None  # unscales and clips the gradients within `step`
        self._unscaled = False
        self._loss_scale = 1.0  # that apex.amp has put on the gradients
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults, adam_w_mode=adam_w_mode, capturable=capturable)
        if torch.device(device or "cuda").type not in ("cuda", self.device.type):
            raise RuntimeError(f"device is {device}, but the parameters are on {self.device}.")
        self.state.update(step=0, buckets=self._shards.buckets)
        if capturable:
            self.state["step"] = torch.zeros(1, dtype=torch.int32, device=self.device)
        watch(self)

    @property
    def process_group(self) -> Any:
        return or_world(self._grads.traffic.ranks.world)

    @property
    def distributed_process_group(self) -> Any:
        return or_world(self._grads.traffic.ranks.sharers)

    # Parameters

    @property
    def device(self) -> torch.device:
        return self._device(self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Its parameters take the values that the first rank has."""
        super().add_param_group(param_group)
        if objection := _objection_to(list(self.parameters())):
            self.param_groups.pop()
            raise RuntimeError(objection)
        broadcast_parameters(self.param_groups[-1]["params"], self._grads.traffic.ranks.world)
        self._grads.follow(self.parameters())

    def parameters(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def parameter(self, *args: Any) -> Tensor:
        """The parameter of a fragment, or that at `(group index, index in the group)`."""
        return args[0].param if len(args) == 1 else self.param_groups[args[0]]["params"][args[1]]

    def _own(self, params: _Params) -> list[Tensor]:
        params = [params] if isinstance(params, Tensor) else list(params)
        known = set(map(id, self.parameters()))
        if strangers := [list(param.shape) for param in params if id(param) not in known]:
            raise RuntimeError(f"A tensor of shape {strangers[0]} is not in this optimizer.")
        return params

    def init_params(
        self,
        params: _Params | None = None,
        dtype: _Dtype = None,
        grad_sync_dtype: _Dtype = None,
        param_sync_dtype: _Dtype = None,
    ) -> None:
        """Make state now, in new buckets, for those that have none. List them in backward order."""
        dtypes = Dtypes.checked(
            dtype or self.dtype,
            grad_sync_dtype or self.grad_sync_dtype,
            param_sync_dtype or self.param_sync_dtype,
        )
        self._grads.place(self._grads.params[::-1] if params is None else self._own(params), dtypes)

    def init_params_bucket(
        self,
        params: _Params,
        dtype: _Dtype = None,
        grad_sync_dtype: _Dtype = None,
        param_sync_dtype: _Dtype = None,
    ) -> None:
        """As `init_params`, which never shares a bucket between calls either."""
        self.init_params(params, dtype, grad_sync_dtype, param_sync_dtype)

    def init_param_buffer(self) -> None:
        """Make the parameters that have their `param_sync_dtype` views of one buffer."""
        self.contiguous_param_buffer = True
        self.init_params()
        self._shards.join_params()

    def param_sync(self) -> None:
        """There is never anything to wait for: `step` leaves every parameter current."""

    # Gradients

    def zero_grad(self, set_to_none: bool | None = False) -> None:
        """Forget the gradients, and any unscaling or clipping that was to be applied to them."""
        self._grads.clear()
        self._factor, self._unscaled, self._loss_scale = None, False, 1.0
        if self.contiguous_grad_buffer and not set_to_none:
            self.init_params()
            for param in self.parameters():
                if (view := self.grad_buffer_view(param)).dtype is param.dtype:
                    param.grad = view

    def grad_buffer_view(self, param: Tensor) -> Tensor:
        """Where this rank's gradient waits to be reduced. Needs `contiguous_grad_buffer`."""
        if not self.contiguous_grad_buffer:
            raise RuntimeError("grad_buffer_view needs contiguous_grad_buffer=True.")
        if id(param) not in self._grads.places:
            self._own(param)
            self.init_params()
        bucket, place = self._grads.places[id(param)]
        return bucket.grad_view(place)

    def no_sync(self, greedy_grad_copy: bool = False) -> AbstractContextManager[None]:
        """Reduce nothing in this block. Gradients stay in `.grad` unless `greedy_grad_copy`."""
        return self._grads.paused(keep_taking=greedy_grad_copy)

    @property
    def require_backward_grad_sync(self) -> bool:
        return not self._grads.is_paused

    def grad_sync(self) -> None:
        """Reduce whatever has not been."""
        self._grads.sync()

    def grad_norm(
        self, parameters: _Params | None = None, norm_type: float = 2.0, force: bool = False
    ) -> Tensor:
        """The L2 norm of the gradients as `step` would use them now."""
        if float(norm_type) != 2:
            raise RuntimeError(f"norm_type is {norm_type}, but only the L2 norm is supported.")
        norm = self._grads.norm(None if parameters is None else self._own(parameters), force)
        return norm if self._factor is None else norm * self._factor

    def clip_grad_norm(
        self, max_norm: float, parameters: _Params | None = None, norm_type: float = 2.0
    ) -> Tensor:
        """Have `step` scale all gradients until these have at most this norm. Returns theirs."""
        norm = self.grad_norm(parameters, norm_type)
        self._multiply_factor(lists.clip_factor(norm, max_norm))
        return norm

    def unscale_grads(
        self, *args: Any, inv_scale: Tensor | None = None, grad_scaler: GradScaler | None = None
    ) -> dict[torch.device, Tensor]:
        """Have `step` undo a loss scale. Returns `{device: found_inf}`, the same on all ranks.

        Positional arguments are those of `GradScaler._unscale_grads_`, which this can replace.
        """
        record = None
        if grad_scaler is not None and grad_scaler.is_enabled():
            record = grad_scaler._per_optimizer_states[id(self)]
            if record["stage"] is not OptState.READY:
                raise RuntimeError(
                    "The gradients have been unscaled, or stepped with, since the last update(). "
                    "In place of `scaler.unscale_(optimizer)`, which cannot reach sharded "
                    "gradients, call `optimizer.unscale_grads(grad_scaler=scaler)` once."
                )
            inv_scale = grad_scaler._get_scale_async().double().reciprocal()  # type: ignore[union-attr]
        elif len(args) > 1:
            inv_scale = args[1]
        elif inv_scale is None and grad_scaler is None:
            raise RuntimeError("unscale_grads needs either inv_scale or grad_scaler.")
        if inv_scale is not None:
            self._multiply_factor(torch.as_tensor(inv_scale))
        self._unscaled = True
        found = {self.device: self.grad_norm().isfinite().logical_not_().float()}
        if record is not None:
            record.update(found_inf_per_device=found, stage=OptState.UNSCALED)
        return found

    def _multiply_factor(self, factor: Tensor) -> None:
        factor = factor.detach().to(self.device, torch.float32, copy=True).reshape(())
        self._factor = factor if self._factor is None else self._factor * factor

    def _rescale_gradients(self, loss_scale: float, found_inf: Tensor | None = None) -> None:
        """For apex.amp: the gradients so far, and those to come, are to carry this scale."""
        if loss_scale < self._loss_scale:
            self._grads.sync()  # small numbers should not travel in 16 bits
        if loss_scale != self._loss_scale:
            self._grads.multiply(loss_scale / self._loss_scale)
            self._loss_scale = loss_scale
        if found_inf is not None:
            found_inf.masked_fill_(~self._grads.norm().isfinite(), 1)

    # Stepping

    def step(self, closure: Closure = None, *, grad_scaler: GradScaler | None = None) -> Any:
        """Returns what the closure returns, or None if `grad_scaler` finds an overflow."""
        loss = self._evaluate(closure)
        return loss if self._sharded_step(grad_scaler) else None

    @torch._disable_dynamo
    @torch.no_grad()
    def _sharded_step(self, grad_scaler: GradScaler | None) -> bool:
        for group in self.param_groups:
            check_group(group, self.defaults)
        self._grads.sync()
        overflow = getattr(self, "found_inf", None)  # as apex.amp sets it
        if grad_scaler is not None and grad_scaler.is_enabled():
            if not self._unscaled:
                self.unscale_grads(grad_scaler=grad_scaler)
            overflow = self._grads.norm().isfinite().logical_not_().float()
            record = grad_scaler._per_optimizer_states[id(self)]
            record["found_inf_per_device"] = {self.device: overflow}
        if self.capturable:
            self.state["step"].add_(1 if overflow is None else overflow == 0)
        elif overflow is not None and overflow.item():
            return False
        else:
            self._refuse_capture("counts steps on the host; use capturable=True")
            self.state["step"], overflow = self.state["step"] + 1, None
        settings: dict[int, dict[str, Any]] = {}
        for group in self.param_groups:
            self._settle_group(group)
            own = {
                "lr": group["lr"],
                "moments": self._moments(group | {"step": self.state["step"]}),
                "decay": Decay.of(group["weight_decay"], decoupled=self.adam_w_mode),
                "grad_scale": self._factor,
            }
            settings |= dict.fromkeys(map(id, group["params"]), own)
        if self.contiguous_param_buffer:
            self._shards.join_params()
        self._shards.step(settings, overflow, self._grads.traffic.depth)
        return True

    # Checkpoints

    def state_dict(  # type: ignore[override]
        self, *, state_dict_format: int | None = None, gather_on_root: bool | None = None
    ) -> dict[str, Any] | None:
        """The whole state on the CPU, the same on all ranks and for any number of them. Collective.

        Format 1 is the same content as bytes, which only the first rank gets if `gather_on_root`.
        """
        if state_dict_format not in (None, 1, 2):
            raise ValueError(f"state_dict_format is {state_dict_format!r}; use 1 or 2.")
        self.init_params()
        self._grads.agree()
        states = self._shards.export()
        saved = super().state_dict()
        numbers = checkpoints.numbers_in(saved)
        by_number = {i: states[id(p)] for i, p in zip(numbers, self.parameters(), strict=True)}
        saved |= {"state": {"step": int(self.state["step"])} | by_number, "format": 2}
        if state_dict_format != 1:
            return saved
        groups = checkpoints.plain_groups(saved["param_groups"])  # which may raise, on every rank
        if gather_on_root is not False and self.distributed_rank != 0:
            return None
        parts = checkpoints.pack(saved | {"param_groups": groups}, self.distributed_size)
        return {"gathered_states": parts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the optimizer, and not the model, from a checkpoint of any number of ranks."""
        if state_dict is None:
            raise ValueError("Every rank needs the checkpoint. Load the first rank's on all.")
        if "gathered_states" in state_dict:
            state_dict = checkpoints.unpack(state_dict["gathered_states"])
        states = checkpoints.match(state_dict, list(self.parameters()))
        own = dict(self.state)
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        self.state.update(own)
        self.init_params()
        self._shards.load(states)
        step = int(state_dict["state"]["step"])
        self.state["step"] = own["step"].fill_(step) if self.capturable else step

    def __getstate__(self) -> NoReturn:
        raise TypeError("A DistributedFusedAdam is tied to its ranks. Save its `state_dict()`.")


def _objection_to(params: Sequence[Tensor]) -> str | None:
    if any(map(is_sharded, params)):
        return "The parameters are DTensors, and so are sharded already. Use FusedAdam for them."
    if dtypes := {param.dtype for param in params if not param.is_floating_point()}:
        return f"A parameter is {dtypes.pop()}. Give this optimizer only real floating-point ones."
    if len(devices := {str(param.device) for param in params}) > 1:
        return f"The parameters must be on one device, not on {sorted(devices)}."
    return None


def _disable_pre_forward_hook(param: Tensor) -> AbstractContextManager[None]:
    """Using a parameter never starts a collective here, so there is nothing to disable."""
    return nullcontext()


@torch.no_grad()
def _multi_tensor_copy(
    buffers_in: Sequence[Tensor], buffers_out: Sequence[Tensor], dummy_overflow_buf: object = None
) -> None:
    """Copy each input to its output, whatever their dtypes and devices."""
    if len(buffers_in) != len(buffers_out):
        raise ValueError(f"There are {len(buffers_in)} inputs, but {len(buffers_out)} outputs.")
    copy_all(buffers_out, buffers_in)
