"""The collectives that the package needs, and checks that all ranks hold the same tensors."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Group = Any  # a process group, or None for the default one

_BROADCAST_BYTES = 2**28
_PORTABLE = torch.float16, torch.bfloat16, torch.float32, torch.float64  # others travel as bytes


def or_world(group: Group) -> Group:
    return dist.group.WORLD if group is None else group


def require_process_group(user: str) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            f"{user} needs a process group. Start the script with `torchrun` and call "
            "`torch.distributed.init_process_group()` first."
        )


def describe(tensors: Iterable[Tensor]) -> list[object]:
    return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]


def require_same(what: str, entries: Sequence[object], device: torch.device, group: Group) -> None:
    """Raise on every rank unless all have the same entries, going by their `repr`."""
    ours = torch.tensor([len(entries), zlib.crc32(repr(entries).encode())], device=device)
    theirs = [torch.empty_like(ours) for _ in range(dist.get_world_size(group))]
    dist.all_gather(theirs, ours, group)
    counts, checksums = torch.stack(theirs).T.tolist()
    if others := [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]:
        raise RuntimeError(
            f"The {what} of rank {others[0]} ({counts[others[0]]} of them) differ from those of "
            f"rank 0 ({counts[0]}) in number, order, shape, dtype or memory format. Build, convert "
            "and freeze the model in the same way on every rank."
        )


def broadcast_parameters(params: Iterable[Tensor], group: Group = None) -> None:
    """Give every rank the values of the group's first."""
    if tensors := [param.detach() for param in params]:
        require_same("parameters", describe(tensors), tensors[0].device, group)
        sent = [t if t.dtype in _PORTABLE else t.unsqueeze(-1).view(torch.uint8) for t in tensors]
        dist._broadcast_coalesced(or_world(group), sent, _BROADCAST_BYTES, 0)


def first_ranks(numbers: Sequence[int], device: torch.device, group: Group) -> list[int]:
    """The numbers that the group's first rank passed. All must pass equally many."""
    tensor = torch.tensor(numbers, dtype=torch.int64, device=device)
    dist.broadcast(tensor, dist.get_global_rank(or_world(group), 0), group)
    return tensor.tolist()


def start_all_gather(whole: Tensor, shard: Tensor, group: Group) -> Any:
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed
    return gather(whole, shard, group=group, async_op=True)


def start_reduce_scatter(shard: Tensor, whole: Tensor, group: Group) -> Any:
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return scatter(shard, whole, group=group, async_op=True)
