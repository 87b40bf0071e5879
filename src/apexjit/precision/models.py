"""Casts a model's weights, and makes its forward and state dict speak float32."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import WRAPPER_ASSIGNMENTS
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from apexjit.precision import HALF_DTYPES, casts, containers, masters

_METHOD_ATTRIBUTES = ("__wrapped__", "__code__", *WRAPPER_ASSIGNMENTS)
_ASSIGN = "assign_to_params_buffers"


def is_affine_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) and module.affine


def cast_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast a module's own floating parameters, gradients and buffers. All keep their identity."""
    for _, tensor in _own_tensors(module):
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
            if tensor.is_leaf and tensor.grad is not None:
                tensor.grad.data = tensor.grad.data.to(dtype)


def cast_network(network: nn.Module, dtype: torch.dtype, *, keep_batch_norm: bool) -> None:
    for module in network.modules():
        if not (keep_batch_norm and is_affine_batch_norm(module)):
            cast_module(module, dtype)
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def save_in_float32(network: nn.Module) -> None:
    """Make the state dict of each submodule carry the masters' values, out and back in."""
    _hook_submodules(network)
    if _hook_submodules not in network._state_dict_pre_hooks.values():  # for those added later
        nn.Module.register_state_dict_pre_hook(network, _hook_submodules)
        nn.Module._register_load_state_dict_pre_hook(network, _hook_submodules, with_module=True)


def _hook_submodules(network: nn.Module, *_: object) -> None:
    for module in network.modules():
        if _widen_entries not in module._state_dict_hooks.values():
            # Through the base class, because scripted modules refuse these calls yet run the hooks.
            nn.Module._register_state_dict_hook(module, _widen_entries)
            nn.Module._register_load_state_dict_pre_hook(module, _load_masters, with_module=True)


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    entries = chain(module._parameters.items(), module._buffers.items())
    return ((name, tensor) for name, tensor in entries if tensor is not None)


def _widen_entries(
    module: nn.Module, state: MutableMapping[str, Any], prefix: str, metadata: object
) -> None:
    for name, tensor in _own_tensors(module):
        entry = state.get(prefix + name)
        # With `keep_vars` the entry is the tensor itself, which tracing and export rely on.
        if isinstance(entry, Tensor) and entry.dtype in HALF_DTYPES and entry is not tensor:
            state[prefix + name] = masters.full_precision(tensor, entry)


def _load_masters(
    module: nn.Module,
    state: MutableMapping[str, Any],
    prefix: str,
    metadata: MutableMapping[str, Any],
    *_: Any,
) -> None:
    if assigns := metadata.get(_ASSIGN):
        _refuse_to_replace_masters(module, state, prefix, metadata)
    for name, tensor in _own_tensors(module):
        entry = state.get(prefix + name)
        if (
            tensor.dtype in HALF_DTYPES
            and isinstance(entry, Tensor)
            and entry.shape == tensor.shape
        ):
            if assigns:
                state[prefix + name] = entry.to(tensor.dtype)
            else:
                masters.set_masters(tensor, entry)


def _refuse_to_replace_masters(
    module: nn.Module, state: Mapping[str, Any], prefix: str, metadata: MutableMapping[str, Any]
) -> None:
    """Looks at the submodules too, so that it raises before any of them has been loaded."""
    for name, param in module.named_parameters(prefix[:-1], remove_duplicate=False):
        if name in state and masters.has_master(param):
            for each in metadata, *getattr(state, "_metadata", {}).values():
                each.pop(_ASSIGN, None)
            raise RuntimeError(
                f"assign=True would replace {name!r}, which its optimizer would then no longer "
                "train. It was passed now, or torch kept it in this state dict from an earlier "
                "load. Load again without it, or before building the optimizer."
            )


class CastingForward:
    """Stands in a model's `forward` attribute.

    Unlike a hook, it also serves `model.forward(x)`. Unlike a closure, it can be pickled, and a
    deep copy of the model gets one that runs the copy.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        inputs: torch.dtype | None,
        outputs: torch.dtype | None,
        autocast: torch.dtype | None,
    ) -> None:
        self._model, self._inputs, self._outputs = model, inputs, outputs
        self._autocast = autocast
        self._other_device = next((kind for kind in device_types(model) if kind != "cuda"), None)
        own = vars(model).get("forward")
        self._own: Callable[..., Any] | None = own._own if isinstance(own, CastingForward) else own

    def install(self) -> None:
        vars(self._model).update(self._attributes())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outputs = self._outputs
        if self._inputs is not None:
            args, kwargs = containers.cast((args, kwargs), self._inputs)
        if self._autocast is not None and casts.wanted_by_models():
            with casts.entered(self._autocast, self._other_device):
                result = self._run(args, kwargs)
            if outputs is None and not casts.are_on():  # nothing would cast for the loss
                outputs = torch.float32
        else:
            result = self._run(args, kwargs)
        return result if outputs is None else containers.cast(result, outputs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._own is not None:
            return self._own(*args, **kwargs)
        return type(self._model).forward(self._model, *args, **kwargs)

    def _attributes(self) -> dict[str, object]:
        return {
            "forward": self,
            "_replicate_for_data_parallel": self._replicate,
            "__prepare_scriptable__": self._without_casts,
        }

    def _without_casts(self) -> nn.Module:
        """TorchScript can compile only the model's own method."""
        bare = copy.copy(self._model)
        for name in self._attributes():
            del vars(bare)[name]
        return bare

    def _replicate(self) -> nn.Module:
        """DataParallel copies `__dict__`, which would leave each replica this very object."""
        twin = copy.copy(self)
        twin._model = type(self._model)._replicate_for_data_parallel(self._model)
        twin.install()
        return twin._model

    def __getattr__(self, name: str) -> Any:
        """Look like the model's own method to `inspect`."""
        if name not in _METHOD_ATTRIBUTES:
            raise AttributeError(name)
        method = self._own or type(self._model).forward.__get__(self._model)
        return method if name == "__wrapped__" else getattr(method, name)


def device_types(model: nn.Module) -> list[str]:
    tensors = chain(model.parameters(), model.buffers())
    return sorted({t.device.type for t in tensors if t.is_floating_point()} - {"meta"})
