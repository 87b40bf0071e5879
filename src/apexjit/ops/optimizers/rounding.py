"""Stochastic rounding to bfloat16. Twins draw the same bits as kernels.

They are a hash of a tensor's key, the step and the element's place in memory. No generator is
involved, so replicas agree and a resumed run repeats an unbroken one.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from apexjit.ops.optimizers.updates import Step
from apexjit.runtime.tables import address_cache, address_table, current_queue


def rounding_keys(seed: int, places: Iterable[int], device: torch.device) -> Tensor:
    """A key for each tensor, given its place among its optimizer's parameters."""
    keys = tuple(map(((int(seed) * 0x9E3779B1) % 2**32).__add__, places))
    queue = current_queue(device)
    if (table := address_cache.get((queue, keys))) is None:
        table = address_cache.add((queue, keys), address_table(keys, torch.int64, queue), len(keys))
    return table.pointers


def scramble(bits: Tensor) -> Tensor:
    """MurmurHash3's finalizer, on int32."""
    bits = (bits >> 16).bitwise_and_(0xFFFF).bitwise_xor_(bits).mul_(-2048144789)
    bits = (bits >> 13).bitwise_and_(0x7FFFF).bitwise_xor_(bits).mul_(-1028477387)
    return (bits >> 16).bitwise_and_(0xFFFF).bitwise_xor_(bits)


def random_bits(keys: Tensor, step: Step, starts: list[int], like: list[Tensor]) -> list[Tensor]:
    """32 bits for each element of each entry of a batch."""
    salts = scramble(scramble(keys.int()) + (step.int() if isinstance(step, Tensor) else step))
    places = (
        torch.arange(start, start + entry.numel(), device=entry.device).int().view(entry.shape)
        for start, entry in zip(starts, like, strict=True)
    )
    return [
        scramble(at.mul_(-1640531535).add_(salt)) for at, salt in zip(places, salts, strict=True)
    ]


def round_(values: Tensor, bits: Tensor) -> None:
    """Round to a value that bfloat16 holds, up or down as the low 16 bits decide."""
    word = (values.float().view(torch.int32) + (bits & 0xFFFF)).bitwise_and_(-0x10000)
    torch.where(values.isnan(), values, word.view(torch.float32), out=values)
