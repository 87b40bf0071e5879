"""Apex's compiled functions over lists of tensors, with their positional arguments.

`chunk_size` is ignored. `noop_flag` is a one-element tensor that a function may set to 1 and never
clears. Every tensor may have its own float dtype, layout and device.
"""

from collections.abc import Sequence

from torch import Tensor

from apexjit.ops import lists
from apexjit.ops.hysteresis import update_scale
from apexjit.ops.lists import Scalar, Tensors
from apexjit.ops.optimizers import adagrad, adam, lamb, novograd, sgd
from apexjit.ops.optimizers.updates import Decay, Moments, Step, Weights

_Lists = Sequence[Tensors]
_Norms = tuple[Tensor, Tensor]

# fmt: off


def _named(tensor_lists: _Lists, names: str, optional: str = "") -> Sequence[Tensors]:
    """The lists, once it is clear that there is one for each name."""
    least = names.count(",") + 1
    if not least <= len(tensor_lists) <= least + bool(optional):
        expected = f"{least} tensor lists ({names})" + (optional and f", then perhaps {optional}")
        raise RuntimeError(f"Expected {expected}, but got {len(tensor_lists)}.")
    return tensor_lists


def _weights(params: Tensors, copies: Tensors | None = None) -> Weights:
    return Weights(params) if copies is None else Weights(copies, masters=params)


def _norms(squares: Tensor, flag: Tensor, per_tensor: bool | None) -> _Norms:
    if not len(squares):
        squares = flag.new_empty(0, dtype=squares.dtype)  # nothing else names a device
    total = squares.sum(0, keepdim=True).sqrt_()
    return total, squares.sqrt() if per_tensor else squares.new_empty(0)


def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, scale: Scalar
) -> None:
    sources, targets = _named(tensor_lists, "inputs, outputs")
    lists.scale(sources, targets, scale, found_inf=noop_flag)


def multi_tensor_axpby(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, a: Scalar, b: Scalar,
    arg_to_check: int,
) -> None:
    xs, ys, targets = _named(tensor_lists, "x, y, outputs")
    flag = noop_flag if arg_to_check in (-1, 0, 1) else None
    if arg_to_check == -1:
        lists.axpby(xs, ys, targets, a, b, found_inf=flag)
    else:
        lists.axpby(xs, ys, targets, a, b, found_inf=flag, check="y" if arg_to_check else "x")


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, per_tensor_python: bool | None = None
) -> _Norms:
    (tensors,) = _named(tensor_lists, "inputs")
    return _norms(lists.squared_norms(tensors, found_inf=noop_flag), noop_flag, per_tensor_python)


def multi_tensor_l2norm_mp(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, per_tensor_python: bool | None = None
) -> _Norms:
    (tensors,) = _named(tensor_lists, "inputs")
    # The flag as it was on entry decides, not the flag that this very launch may raise.
    squares = lists.squared_norms(tensors, found_inf=noop_flag, skip=noop_flag.clone())
    return _norms(squares, noop_flag, per_tensor_python)


def multi_tensor_unscale_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, inv_scale: Scalar,
    per_tensor_python: bool | None = None,
) -> _Norms:
    (tensors,) = _named(tensor_lists, "inputs")
    squares = lists.squared_norms(tensors, factor=inv_scale, found_inf=noop_flag)
    return _norms(squares, noop_flag, per_tensor_python)


def multi_tensor_l2norm_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, scale: Scalar,
    per_tensor_python: bool | None = None,
) -> _Norms:
    sources, targets = _named(tensor_lists, "inputs, outputs")
    squares = lists.squared_norms(sources, found_inf=noop_flag)
    lists.scale(sources, targets, scale)
    return _norms(squares, noop_flag, per_tensor_python)


def multi_tensor_adam(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, lr: Scalar, beta1: Scalar,
    beta2: Scalar, epsilon: Scalar, step: Step, mode: int, bias_correction: int,
    weight_decay: Scalar,
) -> None:
    grads, params, *state = _named(tensor_lists, "grads, params, exp_avgs, exp_avg_sqs")
    adam.adam(
        grads, Weights(params), *state, lr=lr, decay=Decay.of(weight_decay, decoupled=mode),
        moments=Moments.of(step, (beta1, beta2), epsilon, bias_correction=bias_correction),
    )


def multi_tensor_adam_capturable(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, lr: Scalar, beta1: Scalar,
    beta2: Scalar, epsilon: Scalar, step: Step, mode: int, bias_correction: int,
    weight_decay: Scalar, inv_scale: Scalar,
) -> None:
    names = "grads, params, exp_avgs, exp_avg_sqs"
    grads, params, exp_avgs, exp_avg_sqs, *masters = _named(tensor_lists, names, "masters")
    adam.adam(
        grads, Weights(params, masters[0] if masters else None), exp_avgs, exp_avg_sqs,
        lr=lr, decay=Decay.of(weight_decay, decoupled=mode),
        moments=Moments.of(step, (beta1, beta2), epsilon, bias_correction=bias_correction),
        grad_scale=inv_scale, store_grads=True, skip=noop_flag,
    )


multi_tensor_adam_capturable_master = multi_tensor_adam_capturable  # given a fifth list


def multi_tensor_sgd(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, wd: Scalar, momentum: Scalar,
    dampening: Scalar, lr: Scalar, nesterov: bool, first_run: bool, wd_after_momentum: bool,
    scale: Scalar,
) -> None:
    grads, params, buffers, *copies = _named(tensor_lists, "grads, params, buffers", "copies")
    sgd.sgd(
        grads, _weights(params, *copies), buffers, lr=lr, momentum=momentum, dampening=dampening,
        nesterov=nesterov, decay=Decay.of(wd, decoupled=wd_after_momentum), first_run=first_run,
        grad_scale=scale, skip=noop_flag,
    )


def multi_tensor_adagrad(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, lr: Scalar, epsilon: Scalar,
    mode: int, weight_decay: Scalar,
) -> None:
    grads, params, sums = _named(tensor_lists, "grads, params, sums")
    decay = Decay.of(weight_decay, decoupled=mode)
    adagrad.adagrad(grads, Weights(params), sums, lr=lr, eps=epsilon, decay=decay)


def multi_tensor_novograd(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, grad_norms: Tensor, lr: Scalar,
    beta1: Scalar, beta2: Scalar, epsilon: Scalar, step: Step, bias_correction: int,
    weight_decay: Scalar, grad_averaging: int, mode: int, norm_type: int,
) -> None:
    grads, params, exp_avgs = _named(tensor_lists, "grads, params, exp_avgs")
    moments = Moments.of(
        step, (beta1, beta2), epsilon, bias_correction=bias_correction,
        grad_averaging=grad_averaging,
    )
    novograd.novograd(
        grads, Weights(params), exp_avgs, grad_norms, lr=lr, moments=moments,
        weight_decay=weight_decay, decay_inside_moment=mode == 0, max_norm=norm_type == 0,
        found_inf=noop_flag,
    )


def multi_tensor_lamb(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, lr: Scalar, beta1: Scalar,
    beta2: Scalar, epsilon: Scalar, step: Step, bias_correction: int, weight_decay: Scalar,
    grad_averaging: int, mode: int, global_grad_norm: Scalar, max_grad_norm: Scalar | None,
    use_nvlamb_python: bool | None = None,
) -> None:
    grads, params, *state = _named(tensor_lists, "grads, params, exp_avgs, exp_avg_sqs")
    moments = Moments.of(
        step, (beta1, beta2), epsilon, bias_correction=bias_correction,
        grad_averaging=grad_averaging,
    )
    lamb.lamb(
        grads, Weights(params), *state, lr=lr, moments=moments,
        decay=Decay.of(weight_decay, decoupled=mode), grad_norm=global_grad_norm,
        max_grad_norm=max_grad_norm, always_adapt=use_nvlamb_python, found_inf=noop_flag,
    )


def multi_tensor_lamb_mp(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, lr: Scalar, beta1: Scalar,
    beta2: Scalar, epsilon: Scalar, step: Step, bias_correction: int, weight_decay: Scalar,
    grad_averaging: int, mode: int, global_grad_norm: Scalar, max_grad_norm: Scalar | None,
    use_nvlamb_python: bool | None, found_inf: Tensor | None, inv_scale: Scalar,
) -> None:
    names = "grads, params, exp_avgs, exp_avg_sqs"
    grads, params, exp_avgs, exp_avg_sqs, *copies = _named(tensor_lists, names, "copies")
    moments = Moments.of(
        step, (beta1, beta2), epsilon, bias_correction=bias_correction,
        grad_averaging=grad_averaging,
    )
    lists.squared_norms(params, found_inf=noop_flag)  # such weights must stop the moments too
    lamb.lamb(
        grads, _weights(params, *copies), exp_avgs, exp_avg_sqs, lr=lr, moments=moments,
        decay=Decay.of(weight_decay, decoupled=mode), grad_norm=global_grad_norm,
        max_grad_norm=max_grad_norm, always_adapt=use_nvlamb_python, grad_scale=inv_scale,
        found_inf=noop_flag, skip=noop_flag,
    )


def multi_tensor_lamb_stage1_cuda(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, per_tensor_decay: Tensor, step: Step,
    beta1: Scalar, beta2: Scalar, epsilon: Scalar, global_grad_norm: Scalar,
    max_global_grad_norm: Scalar | None,
) -> None:
    grads, params, *written = _named(tensor_lists, "grads, params, exp_avgs, exp_avg_sqs, updates")
    lamb.propose(
        grads, Weights(params), *written, moments=Moments.of(step + 1, (beta1, beta2), epsilon),
        decay=per_tensor_decay, grad_norm=global_grad_norm, max_grad_norm=max_global_grad_norm,
    )


def multi_tensor_lamb_stage2_cuda(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, per_tensor_param_norm: Tensor,
    per_tensor_update_norm: Tensor, lr: Scalar, weight_decay: Scalar,
    use_nvlamb_python: bool | None = None,
) -> None:
    params, updates = _named(tensor_lists, "params, updates")
    lamb.apply(
        updates, Weights(params), per_tensor_param_norm, per_tensor_update_norm, lr=lr,
        adaptive=bool(use_nvlamb_python or weight_decay),
    )


def update_scale_hysteresis(
    current_scale: Tensor, growth_tracker: Tensor, hysteresis_tracker: Tensor, found_inf: Tensor,
    growth_factor: float, backoff_factor: float, growth_interval: int, hysteresis: int,
) -> Tensor:
    update_scale(
        current_scale, growth_tracker, hysteresis_tracker, found_inf, growth_factor=growth_factor,
        backoff_factor=backoff_factor, growth_interval=growth_interval, hysteresis=hysteresis,
    )
    return current_scale
