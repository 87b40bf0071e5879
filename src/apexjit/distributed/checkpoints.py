"""DistributedFusedAdam's checkpoints. Format 2 is a dictionary, and format 1 that one as bytes."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from apexjit.distributed.sharded_adam import KEYS

Checkpoint = dict[str, Any]


def numbers_in(saved: Checkpoint) -> list[int]:
    return [number for group in saved["param_groups"] for number in group["params"]]


def match(saved: Checkpoint, params: Sequence[Tensor]) -> dict[int, dict[str, Tensor]]:
    """Each parameter's saved state, by its id, once it is clear that all of it fits."""
    if saved.get("format") != 2:
        raise ValueError("This is not a DistributedFusedAdam checkpoint in format 2.")
    if len(numbers := numbers_in(saved)) != len(params):
        raise ValueError(f"The checkpoint has {len(numbers)} parameters, not {len(params)}.")
    for number, param in zip(numbers, params, strict=True):
        for key in KEYS:
            tensor = saved["state"].get(number, {}).get(key)
            if tensor is None or tensor.shape != param.shape:
                found = "missing" if tensor is None else f"of shape {list(tensor.shape)}"
                raise ValueError(
                    f"Parameter {number} has shape {list(param.shape)}, but its {key!r} in the "
                    f"checkpoint is {found}."
                )
    return {id(p): saved["state"][number] for number, p in zip(numbers, params, strict=True)}


def plain_groups(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The groups in a form that `unpack` will accept. Schedules often leave NumPy numbers there."""
    groups = tree_map(lambda v: v.tolist() if type(v).__module__ == "numpy" else v, groups)
    torch.save(groups, buffer := io.BytesIO())
    try:
        _load(buffer.getvalue())
    except pickle.UnpicklingError as error:
        raise ValueError(
            "Format 1 cannot hold the objects in `param_groups`. Use `state_dict_format=2`."
        ) from error
    return groups


def pack(saved: Checkpoint, parts: int) -> list[Tensor]:
    torch.save(saved, buffer := io.BytesIO())
    packed = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
    return [part.clone() for part in packed.chunk(parts)]


def unpack(parts: Sequence[Tensor]) -> Checkpoint:
    packed = torch.frombuffer(data := bytearray(sum(map(len, parts))), dtype=torch.uint8)
    torch.cat([part.cpu() for part in parts], out=packed)
    try:
        return _load(data)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise ValueError(
            "This format 1 checkpoint is damaged, or holds objects of NVIDIA's Apex. If it is "
            "Apex's, load it there and save it again with `state_dict(state_dict_format=2)`."
        ) from error


def _load(data: bytes | bytearray) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
