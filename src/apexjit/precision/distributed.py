"""What mixed precision must know about data parallelism."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

_wrappers: "WeakSet[Any]" = WeakSet()
_hooks: list[object] = []


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def watch(wrapper: object) -> None:
    """Notice anything else that has `require_backward_grad_sync` and `parameters()`."""
    _wrappers.add(wrapper)


def watch_wrappers() -> None:
    """Notice each DistributedDataParallel made from now on: a model holds no link to its own."""
    if not _hooks:
        _hooks.append(nn.modules.module.register_module_module_registration_hook(_notice))


def reduction_is_postponed(params: Iterable[Tensor]) -> bool:
    """Whether any of these parameters is inside a `no_sync` block."""
    paused = [w for w in _wrappers if not getattr(w, "require_backward_grad_sync", True)]
    if not paused:
        return False
    own = set(params)
    return any(param in own for wrapper in paused for param in wrapper.parameters())


def _notice(module: nn.Module, name: str, submodule: nn.Module | None) -> None:
    if isinstance(module, DistributedDataParallel):
        _wrappers.add(module)
