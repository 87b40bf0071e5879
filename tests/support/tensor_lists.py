"""Hypothesis strategies for awkward lists of tensors."""

import torch
from hypothesis import strategies as st

from support.numerics import FLOATS

SHAPES = [(), (0,), (1,), (7,), (8,), (3, 0), (17, 9), (2048,), (2049,), (40, 104), (2, 8, 3, 5)]
LAYOUTS = ["contiguous", "contiguous", "permuted", "offset", "gaps"]


def laid_out(values, layout):
    """A tensor with these values and another arrangement in memory."""
    if layout == "permuted":
        order = list(reversed(range(values.dim())))
        return values.permute(order).contiguous().permute(order)
    if layout == "offset":
        return values.new_empty(values.numel() + 1)[1:].view(values.shape).copy_(values)
    if layout == "gaps":
        return values.new_empty(*values.shape, 2)[..., 0].copy_(values)
    return values


@st.composite
def tensor_lists(draw, count, device, dtypes=tuple(FLOATS)):
    """`count` lists of equal shapes. Each tensor has its own dtype and layout."""
    shapes = draw(st.lists(st.sampled_from(SHAPES), max_size=4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))

    def tensor(shape):
        values = torch.randn(shape, generator=generator).to(device, draw(st.sampled_from(dtypes)))
        return laid_out(values, draw(st.sampled_from(LAYOUTS)))

    return [[tensor(shape) for shape in shapes] for _ in range(count)]


def doubles(tensors):
    return [tensor.detach().double().clone() for tensor in tensors]


@st.composite
def tensor_rows(draw, device, mixes):
    """Lists of equal shapes, where each position takes its dtypes from one of the `mixes`.

    On a GPU every mix is a kernel to compile, so all of them would be too many for long rows.
    """
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    lists = [[] for _ in mixes[0]]
    for shape in draw(st.lists(st.sampled_from(SHAPES), max_size=4)):
        for tensors, dtype in zip(lists, draw(st.sampled_from(mixes)), strict=True):
            values = torch.randn(shape, generator=generator).to(device, dtype)
            tensors.append(laid_out(values, draw(st.sampled_from(LAYOUTS))))
    return lists
