"""Batch norm and group norm: sums over each channel's positions, and maps with per-channel factors.

Memory is [samples, outer, channels, inner], and a channel's positions are its (outer, inner)
pairs. A tile is [positions, channels]. Triton lays threads along whichever is contiguous.

A reduction sweeps memory from start to end and leaves one row of partial results per program,
which a small kernel merges in a fixed order. The map that follows sweeps from end to start, to
meet what is still in the L2 cache.
"""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from apexjit.runtime.kernel import ceil_div, kernel, multiprocessors, power_of_two_above
from apexjit.runtime.memory import from_the_end, read

_SWEEP_COUNTERS = ["outer", "blocks", "splits"]

# Measured on an H200. Three stages of loads in flight took a tenth off the time of one.
_TILE, _STAGES = 2048, 3
_MOST_CHANNELS_LAST = 64  # wider tiles leave more partial rows to merge
_SHORT_RUN = 256  # for planes that fit long runs or vectors badly: up to twice as fast on an H100
_REDUCTIONS_PER_SM = 4  # all resident at once, so that together they sweep memory in order
_BLOCKS_PER_MAP = 4  # to repay loading the per-channel factors


@triton.jit
def _share(program, channels, splits, CHANNELS: tl.constexpr, WIDE: tl.constexpr):
    """A program's sample, its split of the positions, and its channels as a row."""
    if WIDE:
        program = program.to(tl.int64)
    tiles = tl.cdiv(channels, CHANNELS)
    channel = program % tiles * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return program // tiles // splits, program // tiles % splits, channel


@triton.jit
def _tile(
    sample, block, channel, outer, channels, inner, POSITIONS: tl.constexpr, ODD: tl.constexpr
):
    """The offsets and the mask of a block of positions. `inner` is None for channels last."""
    row = block * POSITIONS + tl.arange(0, POSITIONS)[:, None]
    if inner is None:
        at = (sample * outer + row) * channels + channel
    else:
        row, column = row // inner, row % inner
        at = ((sample * outer + row) * channels + channel) * inner + column
        if ODD:  # lays the threads along the positions; the odd offsets still keep loads narrow
            at = tl.max_contiguous(at, [2, 1])
    return at, (row < outer) & (channel < channels)


@triton.jit
def _of_group(table_ptr, sample, channel, channels, groups, ROW: tl.constexpr, ROWS: tl.constexpr):
    """Each channel's entry in a table [samples, ROWS, groups]. `groups` is None for batch norm."""
    if groups is None:
        at = (sample * ROWS + ROW) * channels + channel
    else:
        at = (sample * ROWS + ROW) * groups + channel // (channels // groups)
    return read(table_ptr, at, channel < channels)


@triton.jit
def _factors(statistics_ptr, weight_ptr, bias_ptr, sample, channel, channels, groups):
    """The mean and invstd, and the gain and shift in y = (x - mean) * gain + shift."""
    mean = _of_group(statistics_ptr, sample, channel, channels, groups, 0, 3)
    invstd = _of_group(statistics_ptr, sample, channel, channels, groups, 1, 3)
    gain, shift = invstd, 0.0
    if weight_ptr is not None:
        gain *= read(weight_ptr, channel, channel < channels)
    if bias_ptr is not None:
        shift = read(bias_ptr, channel, channel < channels)
    return mean, invstd, gain, shift


@triton.jit
def _before_activation(dy, y, ACTIVATION: tl.constexpr):
    """The gradient of `y`, from that of its activation."""
    if ACTIVATION == "relu":
        dy = tl.where(y <= 0, 0.0, dy)
    elif ACTIVATION == "silu":
        sigmoid = tl.sigmoid(y)
        dy *= sigmoid * (1 + y * (1 - sigmoid))
    return dy


@triton.jit
def _pool(count, mean, squares, total):
    """Merge the moments down each column of a tile, whose counts add up to `total`."""
    centre = tl.sum(count * mean, 0)[None, :] / tl.maximum(total, 1)
    return centre, tl.sum(squares + count * (mean - centre) * (mean - centre), 0)[None, :]


@kernel(counters=_SWEEP_COUNTERS)
def _partial_moments(
    x_ptr, partials_ptr, outer, channels, inner, blocks, splits,
    CHANNELS: tl.constexpr, POSITIONS: tl.constexpr, WIDE: tl.constexpr,
    ODD: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Welford's update, in every lane of the tile."""
    sample, split, channel = _share(tl.program_id(0), channels, splits, CHANNELS, WIDE)
    mean = tl.zeros([POSITIONS, CHANNELS], tl.float32)
    squares = tl.zeros([POSITIONS, CHANNELS], tl.float32)
    steps = tl.cdiv(blocks - split, splits)
    for step in tl.range(0, steps, num_stages=STAGES):
        at, mask = _tile(
            sample, split + step * splits, channel, outer, channels, inner, POSITIONS, ODD
        )
        x = read(x_ptr, at, mask)
        delta = tl.where(mask, x - mean, 0.0)
        mean += delta * (1.0 / (step + 1))
        squares += delta * (x - mean)
    last = split + (steps - 1) * splits
    _, mask = _tile(sample, last, channel, outer, channels, inner, POSITIONS, ODD)
    # Summing the lanes' counts would give them a layout of their own, which is very slow.
    length = outer if inner is None else outer.to(last.dtype) * inner
    count = ((steps - 1) * POSITIONS + tl.minimum(length - last * POSITIONS, POSITIONS)).to(
        tl.float32
    )
    mean, squares = _pool(tl.where(mask, steps, steps - 1).to(tl.float32), mean, squares, count)
    partials_ptr += (sample * splits + split).to(tl.int64) * 3 * channels + channel
    tl.store(partials_ptr, count, channel < channels)
    tl.store(partials_ptr + channels, mean, channel < channels)
    tl.store(partials_ptr + 2 * channels, squares, channel < channels)


@triton.jit
def _blend(running_ptr, value, momentum, mask):
    running = tl.load(running_ptr, mask).to(value.dtype)
    tl.store(running_ptr, (running * (1 - momentum) + value * momentum).to(tl.float32), mask)


@kernel(counters=["rows"])
def _merge_moments(
    partials_ptr, moments_ptr, statistics_ptr, running_mean_ptr, running_var_ptr, momentum_ptr,
    rows, channels, groups, eps, momentum, GROUPS: tl.constexpr, ITEMS: tl.constexpr,
):  # fmt: skip
    """Merge a sample's rows and a group's channels. What goes between ranks is float64."""
    sample, _, group = _share(tl.program_id(0), groups, 1, GROUPS, True)
    members = 1 if GROUPS > 1 else channels // groups
    count = tl.zeros([ITEMS, GROUPS], partials_ptr.dtype.element_ty)
    if moments_ptr is not None:
        count = count.to(tl.float64)
    mean, squares = tl.zeros_like(count), tl.zeros_like(count)
    for start in range(0, rows * members, ITEMS):
        item = start + tl.arange(0, ITEMS)[:, None]
        at = (sample * rows + item // members) * 3 * channels + group * members + item % members
        mask = (item < rows * members) & (group < groups)
        added = tl.load(partials_ptr + at, mask, other=0.0)
        delta = tl.load(partials_ptr + at + channels, mask, other=0.0) - mean
        step = delta * (added / tl.maximum(count + added, 1))
        squares += tl.load(partials_ptr + at + 2 * channels, mask, other=0.0) + count * step * delta
        mean += step
        count += added
    lanes, count = count, tl.sum(count, 0)[None, :]
    mean, squares = _pool(lanes, mean, squares, count)
    at, mask = sample * 3 * groups + group, group < groups
    if moments_ptr is not None:
        tl.store(moments_ptr + at, count, mask)
        tl.store(moments_ptr + at + groups, mean, mask)
        tl.store(moments_ptr + at + 2 * groups, squares, mask)
    else:
        share = 1 / tl.maximum(count, 1)
        tl.store(statistics_ptr + at, mean, mask)
        tl.store(
            statistics_ptr + at + groups, tl.rsqrt((squares * share + eps).to(tl.float32)), mask
        )
        tl.store(statistics_ptr + at + 2 * groups, share, mask)
    if running_mean_ptr is not None:
        if momentum_ptr is not None:
            momentum = tl.load(momentum_ptr)
        _blend(running_mean_ptr + group, mean, momentum, mask & (count > 0))
        _blend(running_var_ptr + group, squares / (count - 1), momentum, mask & (count > 1))


@kernel(counters=_SWEEP_COUNTERS)
def _apply(
    x_ptr, residual_ptr, statistics_ptr, weight_ptr, bias_ptr, y_ptr, groups,
    outer, channels, inner, blocks, splits,
    ACTIVATION: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr, WIDE: tl.constexpr,
    ODD: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    sample, split, channel = _share(from_the_end(), channels, splits, CHANNELS, WIDE)
    mean, _, gain, shift = _factors(
        statistics_ptr, weight_ptr, bias_ptr, sample, channel, channels, groups
    )
    steps = tl.cdiv(blocks, splits)
    for step in tl.range(0, tl.minimum(steps, blocks - split * steps), num_stages=STAGES):
        at, mask = _tile(
            sample, split * steps + step, channel, outer, channels, inner, POSITIONS, ODD
        )
        y = (read(x_ptr, at, mask) - mean) * gain + shift
        if residual_ptr is not None:
            y += read(residual_ptr, at, mask)
        if ACTIVATION == "relu":
            y = tl.where(y < 0, 0.0, y)  # `maximum` would hide a NaN
        elif ACTIVATION == "silu":
            y *= tl.sigmoid(y)
        tl.store(y_ptr + at, y, mask)


@kernel(counters=_SWEEP_COUNTERS)
def _partial_sums(
    dy_ptr, x_ptr, residual_ptr, statistics_ptr, weight_ptr, bias_ptr, dresidual_ptr, partials_ptr,
    groups, outer, channels, inner, blocks, splits,
    ACTIVATION: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr, WIDE: tl.constexpr,
    ODD: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Sum the gradient, and the gradient times the normalized input."""
    sample, split, channel = _share(tl.program_id(0), channels, splits, CHANNELS, WIDE)
    mean, invstd, gain, shift = _factors(
        statistics_ptr, weight_ptr, bias_ptr, sample, channel, channels, groups
    )
    total = tl.zeros([POSITIONS, CHANNELS], tl.float32)
    along = tl.zeros([POSITIONS, CHANNELS], tl.float32)
    for step in tl.range(0, tl.cdiv(blocks - split, splits), num_stages=STAGES):
        at, mask = _tile(
            sample, split + step * splits, channel, outer, channels, inner, POSITIONS, ODD
        )
        centred = read(x_ptr, at, mask) - mean
        y = centred * gain + shift
        if residual_ptr is not None:
            y += read(residual_ptr, at, mask)
        dy = _before_activation(read(dy_ptr, at, mask), y, ACTIVATION)
        if dresidual_ptr is not None:
            tl.store(dresidual_ptr + at, dy, mask)
        total += dy
        along += dy * centred
    partials_ptr += (sample * splits + split).to(tl.int64) * 2 * channels + channel
    tl.store(partials_ptr, tl.sum(total, 0)[None, :], channel < channels)
    tl.store(partials_ptr + channels, tl.sum(along, 0)[None, :] * invstd, channel < channels)


@triton.jit
def _add_rows(
    partials_ptr, weight_ptr, first_row, rows, group, channels, members,
    GROUPS: tl.constexpr, ITEMS: tl.constexpr,
):  # fmt: skip
    """Both weighted sums, over some rows and each group's channels."""
    total, along = tl.zeros([ITEMS, GROUPS], tl.float32), tl.zeros([ITEMS, GROUPS], tl.float32)
    for start in range(0, rows * members, ITEMS):
        item = start + tl.arange(0, ITEMS)[:, None]
        channel = group * members + item % members
        at = (first_row + item // members).to(tl.int64) * 2 * channels + channel
        mask = (item < rows * members) & (channel < channels)
        weight = 1.0 if weight_ptr is None else read(weight_ptr, channel, mask)
        total += weight * read(partials_ptr, at, mask)
        along += weight * read(partials_ptr, at + channels, mask)
    return tl.sum(total, 0)[None, :], tl.sum(along, 0)[None, :]


@kernel(counters=["samples", "rows"])
def _merge_sums(
    partials_ptr, statistics_ptr, weight_ptr, means_ptr, dweight_ptr, dbias_ptr,
    samples, rows, channels, groups, GROUPS: tl.constexpr, ITEMS: tl.constexpr,
):  # fmt: skip
    """The first programs sum 8 channels over all samples; the rest, groups within one sample."""
    program, first_for_groups = tl.program_id(0), tl.cdiv(channels, 8)
    if program < first_for_groups:
        channel = program * 8 + tl.arange(0, 8)[None, :]
        dbias, dweight = _add_rows(
            partials_ptr, None, 0, samples * rows, channel, channels, 1, 8, 128
        )
        if dweight_ptr is not None:
            tl.store(dweight_ptr + channel, dweight, channel < channels)
        if dbias_ptr is not None:
            tl.store(dbias_ptr + channel, dbias, channel < channels)
    else:
        sample, _, group = _share(program - first_for_groups, groups, 1, GROUPS, True)
        members = 1 if GROUPS > 1 else channels // groups
        total, along = _add_rows(
            partials_ptr, weight_ptr, sample * rows, rows, group, channels, members, GROUPS, ITEMS
        )
        share = _of_group(statistics_ptr, sample, group, groups, None, 2, 3)
        tl.store(means_ptr + sample * 2 * groups + group, total * share, group < groups)
        tl.store(means_ptr + (sample * 2 + 1) * groups + group, along * share, group < groups)


@kernel(counters=_SWEEP_COUNTERS)
def _input_gradient(
    dy_ptr, x_ptr, statistics_ptr, weight_ptr, bias_ptr, means_ptr, dx_ptr, groups,
    outer, channels, inner, blocks, splits,
    ACTIVATION: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr, WIDE: tl.constexpr,
    ODD: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    sample, split, channel = _share(from_the_end(), channels, splits, CHANNELS, WIDE)
    mean, invstd, gain, shift = _factors(
        statistics_ptr, weight_ptr, bias_ptr, sample, channel, channels, groups
    )
    if means_ptr is not None:
        offset = _of_group(means_ptr, sample, channel, channels, groups, 0, 2) * invstd
        slope = _of_group(means_ptr, sample, channel, channels, groups, 1, 2) * invstd * invstd
    steps = tl.cdiv(blocks, splits)
    for step in tl.range(0, tl.minimum(steps, blocks - split * steps), num_stages=STAGES):
        at, mask = _tile(
            sample, split * steps + step, channel, outer, channels, inner, POSITIONS, ODD
        )
        centred = read(x_ptr, at, mask) - mean
        dx = _before_activation(read(dy_ptr, at, mask), centred * gain + shift, ACTIVATION) * gain
        if means_ptr is not None:
            dx -= centred * slope + offset
        tl.store(dx_ptr + at, dx, mask)


Sizes = tuple[int, int, int, int]  # samples, outer, channels, inner


def _positions_in_a_tile(channels: int, inner: int) -> int:
    if inner == 1:
        return _TILE // min(power_of_two_above(channels), _MOST_CHANNELS_LAST)
    longest = min(max(power_of_two_above(inner), 32), _TILE)
    idle_lanes = -inner % longest
    if inner % 8 == 0 and idle_lanes <= inner // 8:
        return longest
    return min(longest, max(_SHORT_RUN, _TILE // power_of_two_above(channels)))


@lru_cache(4096)
def _sweep(
    sizes: Sizes, device: torch.device, reduces: bool
) -> tuple[tuple[int], tuple[Any, ...], dict[str, Any]]:
    """The grid, the trailing arguments and the constants of a kernel that visits every element."""
    samples, outer, channels, inner = sizes
    positions = _positions_in_a_tile(channels, inner)
    columns = samples * ceil_div(channels, _TILE // positions)
    blocks = ceil_div(outer * inner, positions)
    if reduces:
        splits = min(blocks, max(1, multiprocessors(device) * _REDUCTIONS_PER_SM // columns))
    else:
        splits = ceil_div(blocks, _BLOCKS_PER_MAP)
    constants = {
        "CHANNELS": _TILE // positions,
        "POSITIONS": positions,
        "WIDE": samples * outer * channels * inner > 2**29,
        "ODD": inner % 2 == 1,
        "STAGES": _STAGES,
    }
    arguments = outer, channels, None if inner == 1 else inner, blocks, splits
    return (columns * splits,), arguments, constants


def _grouping(sizes: Sizes, groups: int) -> int | None:
    return None if groups == sizes[2] else groups


def _merge_tile(channels: int, groups: int) -> tuple[int, int]:
    """A tile has several groups only if each is one channel."""
    return (8, 128) if channels == groups else (1, 512)


def partial_moments(x: Tensor, sizes: Sizes) -> Tensor:
    """[samples, rows, 3, channels]: the counts, means and summed squared deviations of parts."""
    grid, arguments, constants = _sweep(sizes, x.device, reduces=True)
    partials = x.new_empty((sizes[0], arguments[-1], 3, sizes[2]), dtype=torch.float32)
    _partial_moments(grid, x, partials, *arguments, **constants)
    return partials


def merge_moments(
    partials: Tensor,
    moments: Tensor | None,
    statistics: Tensor | None,
    groups: int,
    eps: float = 0.0,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    momentum: Tensor | float = 0.0,
) -> None:
    """Fill either `moments` or `statistics`, and update the running statistics if given."""
    samples, rows, _, channels = partials.shape
    on_device, on_host = (None, momentum) if isinstance(momentum, float) else (momentum, 0.0)
    tile, items = _merge_tile(channels, groups)
    _merge_moments(
        (samples * ceil_div(groups, tile),), partials, moments, statistics,
        running_mean, running_var, on_device, rows, channels, groups, eps, on_host,
        GROUPS=tile, ITEMS=items,
    )  # fmt: skip


def apply(
    x: Tensor,
    residual: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    y: Tensor,
    sizes: Sizes,
    groups: int,
    activation: str,
) -> None:
    grid, arguments, constants = _sweep(sizes, x.device, reduces=False)
    tensors = x, residual, statistics, weight, bias, y
    _apply(grid, *tensors, _grouping(sizes, groups), *arguments, ACTIVATION=activation, **constants)


def gradient_sums(
    dy: Tensor,
    x: Tensor,
    residual: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    means: Tensor,
    dresidual: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
    sizes: Sizes,
    groups: int,
    activation: str,
) -> None:
    grid, arguments, constants = _sweep(sizes, x.device, reduces=True)
    (samples, _, channels, _), rows = sizes, arguments[-1]
    partials = statistics.new_empty((samples, rows, 2, channels))
    tensors = dy, x, residual, statistics, weight, bias, dresidual, partials
    _partial_sums(
        grid, *tensors, _grouping(sizes, groups), *arguments, ACTIVATION=activation, **constants
    )
    tile, items = _merge_tile(channels, groups)
    _merge_sums(
        (ceil_div(channels, 8) + samples * ceil_div(groups, tile),),
        partials, statistics, weight, means, dweight, dbias, samples, rows, channels, groups,
        GROUPS=tile, ITEMS=items,
    )  # fmt: skip


def input_gradient(
    dy: Tensor,
    x: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    means: Tensor | None,
    dx: Tensor,
    sizes: Sizes,
    groups: int,
    activation: str,
) -> None:
    grid, arguments, constants = _sweep(sizes, x.device, reduces=False)
    tensors = dy, x, statistics, weight, bias, means, dx
    _input_gradient(
        grid, *tensors, _grouping(sizes, groups), *arguments, ACTIVATION=activation, **constants
    )
