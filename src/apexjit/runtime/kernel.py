"""`@kernel`: a Triton function that compiles on first use and launches through the driver."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any, overload

import torch
import triton

from apexjit.runtime import driver
from apexjit.runtime.backend import PLAIN_TENSORS, KernelError, has_own_memory, route
from apexjit.runtime.compiler import COMMON_OPTIONS, Argument, Binary, compile_kernel

_POINTER_TYPES = {
    torch.float64: "*fp64",
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.int16: "*i16",
    torch.int8: "*i8",
    torch.uint8: "*u8",
    torch.bool: "*i1",
}


class Kernel:
    """Call as `kernel(grid, *arguments, **constants)`.

    Arguments are tensors on one device (the first must be one), ints, floats or None. Constants
    are the constexprs and options such as `num_warps`. A variant is compiled for each set of
    constants, dtypes and alignments: whether an address is a multiple of 16, and which power of
    two up to 16 divides an int. Ints named in `counters` have no alignment, so that a new row
    count or step never compiles.
    """

    def __init__(self, function: Callable[..., None], counters: Collection[str]) -> None:
        self.name = function.__name__
        self._names = list(inspect.signature(function).parameters)
        self._jit = triton.jit(function, do_not_specialize=[self._names.index(c) for c in counters])
        self._alignment_caps = [1 if name in counters else 16 for name in self._names]
        self._variants: dict[tuple[object, ...], driver.Function] = {}
        self._refused: dict[tuple[object, ...], str] = {}

    def __call__(self, grid: Sequence[int], *args: Any, **constants: object) -> None:
        if 0 in grid:
            return
        device = args[0].get_device()
        # This loop is most of a launch's host time. It mirrors `_describe`, without the names.
        traits: list[object] = [device, *constants.items()]
        values = []
        for arg, cap in zip(args, self._alignment_caps, strict=False):
            kind = type(arg)
            if kind in PLAIN_TENSORS or (arg is not None and kind is not int and kind is not float):
                if kind not in PLAIN_TENSORS or arg.get_device() != device:
                    self._check_tensor(arg, args[0].device)
                address = arg.data_ptr()
                if not address and arg._is_zerotensor():
                    self(grid, *map(_with_memory, args), **constants)
                    return
                values.append(address)
                traits.append((arg.dtype,) if address & 15 else arg.dtype)
            elif kind is int:
                values.append(arg)
                alignment = (arg | cap) & -(arg | cap)
                traits.append(alignment if -(2**31) <= arg < 2**31 else -alignment)
            else:
                if arg is not None:
                    values.append(arg)
                traits.append(kind)
        key = tuple(traits)
        if (variant := self._variants.get(key)) is not None:
            variant.launch(grid, values)
        elif device < 0 or route(device).path == "triton":
            self.launch_through_triton(grid, args, constants)
        else:
            self._load_variant(key, args, constants).launch(grid, values)

    def compile(self, arch: int, args: Sequence[Any], constants: Mapping[str, object]) -> Binary:
        """Compile the variant for these arguments, wherever they live, for `sm_<arch>`."""
        given = list(zip(self._names, args, self._alignment_caps, strict=False))
        arguments = {name: _describe(arg, cap) for name, arg, cap in given if arg is not None}
        absent = {name: None for name, arg, _ in given if arg is None}
        return compile_kernel(self._jit, arguments, {**absent, **constants}, arch)

    def load(self, args: Sequence[Any], constants: Mapping[str, object]) -> driver.Function:
        device = args[0].get_device()
        major, minor = torch.cuda.get_device_capability(device)
        return driver.Function(device, **vars(self.compile(10 * major + minor, args, constants)))

    def launch_through_triton(
        self, grid: Sequence[int], args: Sequence[Any], constants: Mapping[str, object]
    ) -> None:
        """Triton's public launch: slower, and it needs a C compiler. Also its interpreter."""
        driver.note_foreign_launch()
        with torch.cuda.device_of(args[0]):
            self._jit[tuple(grid)](*args, **constants, **COMMON_OPTIONS)

    def _load_variant(
        self, key: tuple[object, ...], args: Sequence[Any], constants: Mapping[str, object]
    ) -> driver.Function:
        if key in self._refused:
            raise KernelError(self._refused[key])
        try:
            variant = self._variants[key] = self.load(args, constants)
        except Exception as error:
            self._refused[key] = f"kernel {self.name} cannot be built: {last_line(error)}"
            raise KernelError(self._refused[key]) from error
        return variant

    def _check_tensor(self, arg: object, device: torch.device) -> None:
        if not isinstance(arg, torch.Tensor) or not has_own_memory(arg):
            raise TypeError(f"{self.name} takes plain tensors and numbers, not {type(arg)}.")
        if arg.device != device:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found {device} and "
                f"{arg.device}. Move them together with `.to(device)`."
            )


def _with_memory(arg: Any) -> Any:
    """Some of torch's backward passes, such as that of `sgn`, give zeros that have no memory."""
    if isinstance(arg, torch.Tensor) and arg._is_zerotensor():
        return arg.new_empty_strided(arg.shape, arg.stride()).zero_()
    return arg


def _describe(arg: torch.Tensor | float, alignment_cap: int) -> Argument:
    if isinstance(arg, torch.Tensor):
        return Argument(_POINTER_TYPES[arg.dtype], 1 if arg.data_ptr() & 15 else 16)
    if isinstance(arg, int):
        alignment = (arg | alignment_cap) & -(arg | alignment_cap)
        return Argument("i32" if -(2**31) <= arg < 2**31 else "i64", alignment)
    return Argument("fp32")


def last_line(error: Exception) -> str:
    """Triton's errors quote source code first and give the cause last."""
    return f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(*, counters: Collection[str]) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Callable[..., None] | None = None, /, *, counters: Collection[str] = ()
) -> Any:
    """Use in place of `triton.jit` on a function that the host launches."""
    return Kernel(function, counters) if function else partial(Kernel, counters=counters)


@cache
def multiprocessors(device: torch.device) -> int:
    """For sizing persistent grids. The interpreter gets few, so that their loops are tested."""
    if device.type != "cuda":
        return 2
    return torch.cuda.get_device_properties(device).multi_processor_count


def shared_memory(device: torch.device) -> int:
    """The bytes that a multiprocessor has for pipelining loads. Without a GPU, an A100's."""
    return driver.shared_memory_bytes(device.index) if device.type == "cuda" else 163 * 1024


# Triton's own `cdiv` and `next_power_of_2` cost microseconds a call on the host.
def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two_above(number: int) -> int:
    """The smallest power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()
