"""Masks that keep at most two of every four weights, which sparse tensor cores can exploit."""

from collections.abc import Callable
from functools import cache
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCKS_AT_ONCE = 2**16  # bounds the memory for scoring every pattern on every block


def mask_for(tensor: Tensor, pattern: str) -> Tensor:
    """Which elements to keep. Groups run along dimension 1, and blocks over dimensions 0 and 1."""
    if pattern not in _PATTERNS:
        raise ValueError(f"The pattern is {pattern!r}; use one of {', '.join(_PATTERNS)}.")
    if not tensor.numel():
        return torch.ones_like(tensor, dtype=torch.bool)
    wide = torch.promote_types(tensor.dtype, torch.float32)
    matrices = torch.atleast_2d(tensor.detach()).abs().to(wide).movedim((0, 1), (-2, -1))
    rows, columns = matrices.shape[-2:]
    padded = pad(matrices, (0, -columns % 4, 0, -rows % 4))
    blocks = padded.unfold(-2, 4, 4).unfold(-2, 4, 4)
    kept = torch.cat(list(map(_PATTERNS[pattern], blocks.reshape(-1, 4, 4).split(_BLOCKS_AT_ONCE))))
    kept = kept.view(blocks.shape).transpose(-3, -2).reshape(padded.shape)[..., :rows, :columns]
    return kept.movedim((-2, -1), (0, 1)).reshape(tensor.shape).contiguous()


def _largest_in_rows(blocks: Tensor) -> Tensor:
    order = blocks.argsort(dim=-1, descending=True, stable=True)  # so padding loses every tie
    return torch.zeros_like(blocks, dtype=torch.bool).scatter_(-1, order[..., :2], True)


def _largest_sum(blocks: Tensor) -> Tensor:
    patterns = _full_patterns().to(blocks.device)
    with torch.autocast(blocks.device.type, enabled=False):
        sums = blocks.flatten(1) @ patterns.flatten(1).T.to(blocks.dtype)
    return patterns[sums.argmax(1)]


@cache
def _full_patterns() -> Tensor:
    """Every block with at most two in each row and column, and no room for more. Fullest first."""
    rows = [row for row in product([0, 1], repeat=4) if sum(row) <= 2]
    blocks = torch.tensor(list(product(rows, repeat=4)), dtype=torch.bool, device="cpu")
    in_row, in_column = blocks.sum(2, keepdim=True), blocks.sum(1, keepdim=True)
    spoiled = (in_column > 2) | (~blocks & (in_row < 2) & (in_column < 2))
    full = blocks[~spoiled.flatten(1).any(1)]
    return full[full.sum((1, 2)).argsort(dim=0, descending=True, stable=True)]


def _largest_first(blocks: Tensor) -> Tensor:
    kept = torch.zeros_like(blocks, dtype=torch.bool)
    block = torch.arange(len(blocks), device=blocks.device)
    for place in blocks.flatten(1).argsort(dim=1, descending=True, stable=True).T:
        row, column = place // 4, place % 4
        has_room = (kept[block, row].sum(1) < 2) & (kept[block, :, column].sum(1) < 2)
        kept[block, row, column] = has_room
    return kept


_PATTERNS: dict[str, Callable[[Tensor], Tensor]] = {
    "m4n2_1d": _largest_in_rows,
    "m4n2_2d_best": _largest_sum,
    "m4n2_2d_greedy": _largest_first,
}
