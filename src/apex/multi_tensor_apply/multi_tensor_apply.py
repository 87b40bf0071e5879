from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

_Result = TypeVar("_Result")


class MultiTensorApply:
    """Calls a function of `amp_C`, or any like it, with a chunk size as its first argument."""

    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def check_avail(self) -> None:
        """Never raises: there is no compiled part that could be missing."""

    def __call__(
        self,
        op: Callable[..., _Result],
        noop_flag_buffer: Tensor,
        tensor_lists: Sequence[Sequence[Tensor]],
        *args: Any,
    ) -> _Result:
        return op(self.chunk_size, noop_flag_buffer, tensor_lists, *args)
