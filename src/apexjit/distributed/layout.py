"""Which tensors share a flat buffer, and where each lies in it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from apexjit.runtime.plan import VECTOR


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def cut_into_buckets(
    tensors: Iterable[Tensor],
    size: float,
    kind_of: Callable[[Tensor], object] = lambda _: None,
    triggers: Collection[int] = (),
) -> Iterator[list[Tensor]]:
    """Lists of one kind each, which close at `size` elements or at an id among `triggers`."""
    filling: dict[object, list[Tensor]] = {}
    sizes: dict[object, int] = {}
    for tensor in tensors:
        kind = kind_of(tensor)
        filling.setdefault(kind, []).append(tensor)
        sizes[kind] = sizes.get(kind, 0) + tensor.numel()
        if sizes[kind] >= size or id(tensor) in triggers:
            del sizes[kind]
            yield filling.pop(kind)
    yield from filling.values()


def copy_all(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    """One fused copy for each pair of dtypes, which is as much as torch fuses."""
    batches: dict[object, list[tuple[Tensor, Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        batches.setdefault((target.dtype, source.dtype), []).append((target, source))
    for pairs in batches.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


class Layout:
    """Each tensor keeps its memory format, so that copies to and from the buffer are linear."""

    def __init__(self, tensors: Sequence[Tensor], alignment: int = VECTOR) -> None:
        self.shapes = [tensor.shape for tensor in tensors]
        self.strides = [torch.empty_like(tensor, device="meta").stride() for tensor in tensors]
        edges = [0, *accumulate(round_up(tensor.numel(), alignment) for tensor in tensors)]
        self.spans = list(pairwise(edges))  # padding included
        self.size = edges[-1]

    def views(self, flat: Tensor) -> list[Tensor]:
        origin = flat.storage_offset()
        starts = [origin + start for start, _ in self.spans]
        return list(map(flat.as_strided, self.shapes, self.strides, starts))

    def flatten(self, tensor: Tensor, index: int) -> Tensor:
        """The elements of a tensor of any strides, in the order that the buffer has them."""
        order = sorted(range(tensor.dim()), key=self.strides[index].__getitem__, reverse=True)
        return tensor.detach().permute(order).reshape(-1)
