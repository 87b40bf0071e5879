"""`initialize`, and the saving and loading of the loss scalers."""

import weakref
from collections import OrderedDict
from collections.abc import Mapping, MutableMapping
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from apex.amp import _options
from apex.amp._amp_state import _amp_state, master_params, maybe_print, stash_of, warn_or_err
from apex.amp._stash import AmpOptimizerState
from apex.amp.amp import start_casts
from apex.amp.scaler import LossScaler, Scalers
from apexjit.precision import HALF_DTYPES, casts, distributed
from apexjit.precision.masters import COPIED_PAIRS
from apexjit.precision.models import CastingForward, cast_network, device_types, save_in_float32


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | bool | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
    *,
    half_dtype: torch.dtype = torch.float16,
) -> Any:
    """Set up models and optimizers for mixed precision, in place.

    Returns `models` if no optimizers are given, and otherwise `(models, optimizers)`.

    Args:
        models: A module or a list of them, in float32 and not yet wrapped for data parallelism.
        optimizers: An optimizer or a list of them.
        enabled: If false, amp does nothing, here or in `scale_loss`.
        opt_level: "O0" for float32; "O1" to cast operator by operator; "O2" for a 16-bit model with
            float32 master weights; "O3" for a 16-bit model alone. The next five arguments override
            what the level implies.
        cast_model_type: The dtype for the model's weights and inputs.
        patch_torch_functions: Whether O1 casts.
        keep_batchnorm_fp32: Whether batch norms stay in float32.
        master_weights: Whether the optimizer updates float32 copies of 16-bit weights.
        loss_scale: A number, or "dynamic".
        cast_model_outputs: The dtype for the model's outputs.
        num_losses: How many independent loss scalers to make.
        verbosity: 0 silences the summary and the notices of overflow.
        min_loss_scale: The least that a dynamic scale may fall to.
        max_loss_scale: The most that a dynamic scale may rise to.
        half_dtype: The 16-bit dtype. With bfloat16 the default loss scale is 1.
    """
    result = models if optimizers is None else (models, optimizers)
    if not enabled:
        _amp_state.verbosity, _amp_state.opt_properties = verbosity, _options.disabled()
        casts.turn_off()
        return result

    options = _options.resolve(
        opt_level,
        half_dtype,
        cast_model_type=cast_model_type,
        patch_torch_functions=patch_torch_functions,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
        master_weights=master_weights,
        loss_scale=loss_scale,
    )
    _options.check_dtype("cast_model_outputs", cast_model_outputs)
    if not torch.backends.cudnn.enabled:
        raise RuntimeError("amp needs cuDNN. Set torch.backends.cudnn.enabled = True.")
    if num_losses < 1:
        raise ValueError(f"num_losses must be at least 1, but is {num_losses}.")
    models, optimizers = _checked_models(models), _checked_optimizers(optimizers)
    if not any(COPIED_PAIRS in vars(optimizer) for optimizer in optimizers):
        _check_not_cast(models)
    if options.master_weights:
        _check_replaceable(optimizers)
    scalers = Scalers(
        LossScaler(options.loss_scale, min_loss_scale=min_loss_scale, max_loss_scale=max_loss_scale)
        for _ in range(num_losses)
    )

    _amp_state.verbosity, _amp_state.opt_properties = verbosity, options
    _amp_state.min_loss_scale, _amp_state.max_loss_scale = min_loss_scale, max_loss_scale
    summary = ", ".join(f"{name}={value}" for name, value in options.options.items())
    maybe_print(f"amp: {summary}", rank0=True)

    # Masters start from the unrounded weights, which may have come from a checkpoint.
    params = [param for optimizer in optimizers for param in master_params(optimizer)]
    originals = {id(param): param.data for param in params if options.master_weights}
    autocast = half_dtype if options.patch_torch_functions else None
    for model in models:
        _prepare_model(model, options, autocast, cast_model_outputs)
    stashes = [_prepare_optimizer(each, options, scalers, originals) for each in optimizers]
    distributed.watch_wrappers()
    if params:
        for scaler in scalers:
            scaler.flag = scaler.flag.to(params[0].device)
            if scaler.dynamic and all(stash.skips_on_device for stash in stashes):
                scaler.keep_on_device(params[0].device)
    # A later call for a model alone, such as a teacher, leaves training as it is.
    if optimizers or not _calls():
        _publish(scalers)
    if (entries := _amp_state.early_checkpoint) is not None:
        _restore(entries)
        if optimizers and len(_saved_scalers()) >= len(entries):  # or another call is to come
            _amp_state.early_checkpoint = None
    if autocast:
        start_casts(autocast, [kind for model in models for kind in device_types(model)], False)
    else:
        casts.turn_off()
    return result


def state_dict(destination: MutableMapping[str, Any] | None = None) -> MutableMapping[str, Any]:
    """The state of the loss scalers. Save it with the model's and the optimizer's."""
    destination = OrderedDict() if destination is None else destination
    for index, scaler in enumerate(_saved_scalers()):
        state = {"loss_scale": scaler.loss_scale(), "unskipped": scaler._unskipped}
        destination[f"loss_scaler{index}"] = state
    return destination


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Restore the loss scalers, in order. It may be called before `initialize`."""
    entries = {key: entry for key, entry in state_dict.items() if "loss_scaler" in key}
    if not hasattr(_amp_state, "opt_properties"):
        _amp_state.early_checkpoint = entries
    elif scalers := _saved_scalers():
        if len(entries) != len(scalers):
            print(f"Warning: loading {len(entries)} loss scalers, but amp has {len(scalers)}.")
        _restore(entries)
    else:
        return
    if unexpected := [key for key in state_dict if key not in entries]:
        raise RuntimeError(f"Unexpected keys in amp's state dict: {unexpected}.")


def _checked_models(models: Any) -> list[nn.Module]:
    listed = [models] if isinstance(models, nn.Module) else models
    if not isinstance(listed, list) or not all(isinstance(model, nn.Module) for model in listed):
        raise TypeError(f"models must be a module or a list of modules, not {_describe(models)}.")
    for model in listed:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise RuntimeError(
                f"The model is already wrapped in {type(model).__name__}. Call amp.initialize "
                "first, and wrap the model that it returns."
            )
    return list(dict.fromkeys(listed))


def _check_not_cast(models: list[nn.Module]) -> None:
    for model in models:
        tensors = chain(model.named_parameters(), model.named_buffers())
        half = next((name for name, tensor in tensors if tensor.dtype is torch.float16), None)
        if half and not _amp_state.allow_incoming_model_not_fp32:
            warn_or_err(
                f"The model's {half!r} is already float16. Pass amp.initialize a float32 model, "
                "once, and leave the casts to it."
            )


def _checked_optimizers(optimizers: Any) -> list[Optimizer]:
    if optimizers is None:
        return []
    listed = optimizers if isinstance(optimizers, list) else [optimizers]
    for index, optimizer in enumerate(listed):
        if any(kind.__name__ == "FP16_Optimizer" for kind in type(optimizer).__mro__):
            raise RuntimeError(
                "FP16_Optimizer does amp's job itself. Pass amp.initialize the optimizer inside it."
            )
        # Scripts carry their own copies of LARC, which is no Optimizer.
        if not isinstance(getattr(optimizer, "optim", optimizer), Optimizer):
            raise TypeError(
                f"optimizers must be an optimizer or a list of them, not {_describe(optimizers)}."
            )
        if stash_of(optimizer) or optimizer in listed[:index]:
            raise RuntimeError(
                f"This {type(optimizer).__name__} was already passed to amp.initialize. Pass each "
                "optimizer once."
            )
    return listed


def _check_replaceable(optimizers: list[Optimizer]) -> None:
    for optimizer in optimizers:
        if any(map(nn.parameter.is_lazy, master_params(optimizer))):
            raise RuntimeError(
                "A lazy module's parameters cannot be given master weights until they have shapes. "
                "Run the model once before amp.initialize."
            )
        # Masters would never be updated by an inner optimizer with lists of its own.
        lists = {id(group["params"]) for group in optimizer.param_groups}
        inner = getattr(optimizer, "optim", optimizer)
        if any(id(group["params"]) not in lists for group in inner.param_groups):
            raise RuntimeError(
                f"{type(optimizer).__name__} cannot be given master weights, because it does not "
                "update what is in its param_groups. Use opt_level='O1', or DistributedFusedAdam."
            )


def _describe(value: object) -> str:
    if isinstance(value, list):
        return f"a list of {', '.join(sorted({type(item).__name__ for item in value}))}"
    return f"a {type(value).__name__}"


def _prepare_model(
    model: nn.Module,
    options: _options.Properties,
    autocast: torch.dtype | None,
    outputs: torch.dtype | None,
) -> None:
    dtype = options.cast_model_type or None
    if dtype:
        cast_network(model, dtype, keep_batch_norm=bool(options.keep_batchnorm_fp32))
        outputs = outputs or torch.float32
    if dtype in HALF_DTYPES:
        save_in_float32(model)
    CastingForward(model, inputs=dtype, outputs=outputs, autocast=autocast).install()


def _prepare_optimizer(
    optimizer: Optimizer,
    options: _options.Properties,
    scalers: Scalers,
    originals: dict[int, torch.Tensor],
) -> AmpOptimizerState:
    stash = AmpOptimizerState(optimizer, scalers, bool(options.master_weights), originals)
    if options.cast_model_type and not options.master_weights and optimizer.state:
        # Loading casts the state as the optimizer likes. From torch 2.16 that must be asked for.
        with getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)(False):
            optimizer.load_state_dict(optimizer.state_dict())
    return stash


def _calls() -> list[Scalers]:
    return [scalers for reference in _amp_state.all_scalers if (scalers := reference())]


def _publish(scalers: Scalers) -> None:
    earlier = _calls()
    for each in earlier:
        each.retired = each.used
    _amp_state.loss_scalers = scalers
    _amp_state.all_scalers = list(map(weakref.ref, [scalers, *earlier]))


def _saved_scalers() -> list[LossScaler]:
    options = getattr(_amp_state, "opt_properties", None)
    calls = _calls() if options and options.enabled else []
    while calls and calls[-1].retired:  # from the end alone, so that the others keep their places
        calls.pop()
    return list(chain.from_iterable(calls))


def _restore(entries: Mapping[str, Any]) -> None:
    saved = [(entry["loss_scale"], entry["unskipped"]) for entry in entries.values()]
    places = [(scalers, scaler) for scalers in _calls() for scaler in scalers]
    for (scalers, scaler), state in zip(places, saved, strict=False):
        scaler.restore(*state)
        scalers.restored = True
