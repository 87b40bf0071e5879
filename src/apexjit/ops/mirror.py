"""Keeps 16-bit weights and their float32 masters in step, whichever of the two a script edits.

A write through `.data` leaves no trace in torch. So each chunk of a 16-bit weight has a checksum,
taken when it was last known to agree with its master. If the two disagree and the checksum still
holds, it is the master that was edited.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from apexjit.runtime.batches import Batch
from apexjit.runtime.lazy import LazyModule
from apexjit.runtime.plan import CHUNK
from apexjit.runtime.walker import ListOp, PerTensor

_kernels = LazyModule("apexjit.kernels.mirror")


class Mirror:
    """Pairs of a 16-bit tensor and its float32 master, all on one device.

    A master that disagrees with its partner at construction takes the partner's values.
    """

    def __init__(self, halves: Sequence[Tensor], masters: Sequence[Tensor]) -> None:
        self.halves, self.masters, self.device = halves, masters, halves[0].device
        self._bounds = [0, *accumulate(_chunks_in(half) for half in halves)]
        self._checksums = torch.zeros(self._bounds[-1] + 1, dtype=torch.int32, device=self.device)
        self._starts = torch.tensor(self._bounds[:-1], device=self.device)
        # The walker hands a one-element tensor on as an address, so the first stands for all.
        self._records = self._checksums[:1], PerTensor(self._starts)
        self.adopt()

    def adopt(self) -> None:
        """Copy whatever was written to the 16-bit tensors into their masters."""
        _ADOPT((self.halves, self.masters), *self._records)

    def publish(self) -> None:
        """Round the masters into the 16-bit tensors."""
        _PUBLISH((self.halves, self.masters), *self._records)

    def read(self, index: int) -> Tensor:
        """A copy of one master as `adopt` would leave it."""
        values = self.masters[index].detach().clone()
        checksums = self._checksums[self._bounds[index] : self._bounds[index + 1] + 1].clone()
        _ADOPT(([self.halves[index]], [values]), checksums[:1], PerTensor(self._starts[:1]))
        return values

    def write(self, index: int, values: Tensor) -> None:
        """Set both tensors of one pair."""
        self.masters[index].detach().copy_(values)
        start = PerTensor(self._starts[index : index + 1])
        _PUBLISH(([self.halves[index]], [self.masters[index]]), self._records[0], start)


def reconciled(half: Tensor, master: Tensor) -> Tensor:
    """The master wherever it rounds to `half`, and `half` elsewhere."""
    agrees = master.to(half.dtype).view(torch.int16) == half.view(torch.int16)
    return torch.where(agrees, master, half)


def _chunks_in(tensor: Tensor) -> int:
    return -(-tensor.numel() // CHUNK)


def _checksums(halves: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Those of each entry's chunks, by the kernels' formula, in a few launches for all entries."""
    zeros = halves[0].new_zeros(CHUNK)
    padded = [part for half in halves for part in (_flat(half), zeros[: -half.numel() % CHUNK])]
    mixed = torch.cat(padded).view(torch.int16).view(-1, CHUNK).int()
    lane = torch.arange(CHUNK, dtype=torch.int32, device=mixed.device)
    mixed.add_(lane << 16).mul_(0x2C1B3C6D)
    mixed.bitwise_xor_(mixed >> 15).mul_(2 * lane + 1)
    return mixed.sum(1, dtype=torch.int32).split([_chunks_in(half) for half in halves])


def _flat(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))


def _records(
    batch: Batch, halves: Sequence[Tensor], checksums: Tensor, starts: Tensor
) -> Iterator[Tensor]:
    for half, first, offset in zip(halves, starts.tolist(), batch.starts, strict=True):
        yield checksums.as_strided((_chunks_in(half),), (1,), first + offset // CHUNK)


def _publish_twin(
    batch: Batch, halves: list[Tensor], masters: list[Tensor], checksums: Tensor, starts: Tensor
) -> None:
    torch._foreach_copy_(halves, masters)
    torch._foreach_copy_(list(_records(batch, halves, checksums, starts)), _checksums(halves))


def _adopt_twin(
    batch: Batch, halves: list[Tensor], masters: list[Tensor], checksums: Tensor, starts: Tensor
) -> None:
    records, current = list(_records(batch, halves, checksums, starts)), _checksums(halves)
    if torch.equal(torch.cat(records), torch.cat(current)):
        return
    for half, master, old, new in zip(halves, masters, records, current, strict=True):
        half, master = _flat(half), _flat(master)
        written = (old != new).repeat_interleave(CHUNK)[: len(half)]
        master.copy_(torch.where(written, reconciled(half, master), master))
        old.copy_(new)


_PUBLISH = ListOp(lambda: _kernels.publish, _publish_twin, writes=[0], raw=[0])
_ADOPT = ListOp(lambda: _kernels.adopt, _adopt_twin, writes=[1], raw=[0])
