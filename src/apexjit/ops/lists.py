"""Scaling, weighted sums and norms over lists of tensors, with checks for overflow.

Tensors may have any float dtype, layout and device, and inputs may also be targets. `found_inf`
is a one-element tensor that is set to 1 and never cleared. Nothing here waits for the GPU.
"""

from collections.abc import Sequence
from math import isfinite
from typing import Literal

import torch
from torch import Tensor

from apexjit.runtime.batches import Batch
from apexjit.runtime.lazy import LazyModule
from apexjit.runtime.walker import Flag, ListOp

Tensors = Sequence[Tensor]
Scalar = float | Tensor

_kernels = LazyModule("apexjit.kernels.lists")
_FEW = 16  # so few entries in a batch are long, and then a CPU's dot product beats its norm


def as_scalar(value: Scalar | None) -> Scalar | None:
    """Turn ints and NumPy's numbers into floats, so that no value selects another kernel."""
    return value if value is None or isinstance(value, Tensor) else float(value)


def scale(
    sources: Tensors, targets: Tensors, factor: Scalar, *, found_inf: Tensor | None = None
) -> None:
    """target = source * factor. The flag is raised by a source that is not finite."""
    _SCALE((sources, targets), as_scalar(factor), Flag(found_inf))


def axpby(
    xs: Tensors,
    ys: Tensors,
    targets: Tensors,
    a: Scalar,
    b: Scalar,
    *,
    found_inf: Tensor | None = None,
    check: Literal["both", "x", "y"] = "both",
) -> None:
    """target = a * x + b * y. The flag is raised by a checked input that is not finite."""
    scalars = as_scalar(a), as_scalar(b), Flag(found_inf)
    _AXPBY((xs, ys, targets), *scalars, CHECK_X=check != "y", CHECK_Y=check != "x")


def squared_norms(
    tensors: Tensors,
    *,
    factor: Scalar | None = None,
    found_inf: Tensor | None = None,
    skip: Tensor | None = None,
) -> Tensor:
    """The sum of squares of each tensor, times `factor` first. Zeros if `skip` is set."""
    return _SQUARES((tensors,), as_scalar(factor), Flag(found_inf), skip=skip, MAX=False)[0]


def max_norms(tensors: Tensors, *, found_inf: Tensor | None = None) -> Tensor:
    """The largest magnitude in each tensor; 0 for an empty one."""
    return _MAXIMA((tensors,), None, Flag(found_inf), MAX=True)[0]


def norms(tensors: Tensors, *, found_inf: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The L2 norm of all the tensors together, 0-dimensional, and that of each."""
    squares = squared_norms(tensors, found_inf=found_inf)
    return squares.sum().sqrt(), squares.sqrt()


def clip(tensors: Tensors, norm: Tensor, max_norm: Scalar) -> None:
    """Multiply by `clip_factor`. Where that is 1, a kernel neither reads nor writes."""
    _CLIP((tensors,), norm, as_scalar(max_norm))


def clip_factor(norm: Tensor, max_norm: Scalar) -> Tensor:
    """What `torch.nn.utils.clip_grad_norm_` multiplies by."""
    return (max_norm / (norm + 1e-6)).clamp_(max=1)


def _raise_flag(flag: Tensor | None, tensors: Tensors) -> None:
    if flag is not None:
        extremes = torch.stack([extreme for tensor in tensors for extreme in tensor.aminmax()])
        flag.masked_fill_(~extremes.isfinite().all(), 1)


def _scale_twin(
    batch: Batch,
    sources: list[Tensor],
    targets: list[Tensor],
    factor: Scalar,
    found_inf: Tensor | None,
) -> None:
    if not targets[0].is_cpu or targets[0].dtype is torch.float64:
        _raise_flag(found_inf, sources)
        for source, target in zip(sources, targets, strict=True):
            torch.mul(source, factor, out=target)
        return
    # GradScaler's operator checks and multiplies in one native loop, in float32.
    if targets is not sources:
        torch._foreach_copy_(targets, sources)
    found, factor = (targets[0].new_full((), float(n), dtype=torch.float32) for n in (0, factor))
    torch._amp_foreach_non_finite_check_and_unscale_(targets, found, factor)
    if found_inf is not None and found.item():
        found_inf.fill_(1)


def _axpby_twin(
    batch: Batch,
    xs: list[Tensor],
    ys: list[Tensor],
    targets: Tensors,
    a: Scalar,
    b: Scalar,
    found_inf: Tensor | None,
    CHECK_X: bool,
    CHECK_Y: bool,
) -> None:
    _raise_flag(found_inf, xs * CHECK_X + ys * CHECK_Y)
    for x, y, target in zip(xs, ys, targets, strict=True):
        torch.add(x * a, y * b, out=target)


def _clip_twin(batch: Batch, tensors: list[Tensor], norm: Tensor, max_norm: Scalar) -> None:
    factor = clip_factor(norm, max_norm)
    if not factor.is_cpu or factor.item() != 1:
        torch._foreach_mul_(tensors, factor)


def sums_of_squares(tensors: Tensors) -> Tensor:
    """For twins: a vector with each entry's share of a squared norm."""
    if len(tensors) <= _FEW and tensors[0].is_cpu:
        return torch.stack([flat.dot(flat) for flat in map(Tensor.ravel, tensors)])
    return torch.stack(torch._foreach_norm(list(tensors))).square_()


def _magnitudes_twin(
    batch: Batch, tensors: list[Tensor], factor: Scalar | None, found_inf: Tensor | None, MAX: bool
) -> list[Tensor]:
    if factor is not None:
        tensors = [tensor * factor for tensor in tensors]
    if MAX:
        shares = torch.stack(torch._foreach_norm(tensors, torch.inf))
    elif batch.joined is None:
        shares = sums_of_squares(tensors)
    else:  # this adds one term after another, which float32 would not do accurately
        squares = tensors[0].double().square()
        shares = torch.segment_reduce(squares, "sum", lengths=batch.joined).to(tensors[0].dtype)
    if found_inf is not None and not (shares.is_cpu and isfinite(shares.max().item())):
        _raise_flag(found_inf, [shares])
    return [shares]


_SCALE = ListOp(lambda: _kernels.scale, _scale_twin, writes=[1], one_pass=True)
_AXPBY = ListOp(lambda: _kernels.axpby, _axpby_twin, writes=[2])
_CLIP = ListOp(lambda: _kernels.clip, _clip_twin, writes=[0], one_pass=True)
_SQUARES = ListOp(lambda: _kernels.magnitudes, _magnitudes_twin, reductions=1, joins=True)
_MAXIMA = ListOp(lambda: _kernels.magnitudes, _magnitudes_twin, reductions=1, combine="amax")
