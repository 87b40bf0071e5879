"""Matrix products, sent straight to the cuBLASLt that torch has loaded.

torch describes a product to cuBLAS and has an algorithm chosen at every call, which takes the host
longer than a small product takes the GPU. Here that is done once for a shape, and the product
joins a `replayed` script like any kernel.
"""

import ctypes
import struct
import threading
import weakref
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_size_t, c_uint64, c_void_p, sizeof
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from apexjit.runtime import driver
from apexjit.runtime.backend import KernelError, has_own_memory

# From cublasLt.h and library_types.h.
_DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_32F, _COMPUTE_32F_FAST_TF32 = 68, 77
_TRANSA, _TRANSB, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_EPILOGUES = {"none": 0, "relu": 2, "gelu": 32}
_EPILOGUE_DEFAULT, _EPILOGUE_BIAS = 1, 4
_MAX_WORKSPACE_BYTES, _REDUCTION_SCHEME_MASK, _MIN_ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_REDUCTION_IN_COMPUTE_TYPE = 2  # partial sums stay float32, and are added in a fixed order

_ALIGNMENT = 16
_WORKSPACE_BYTES = 32 * 2**20
_ADDRESSES = struct.Struct("6P")  # those of a launch, and its stream
_ONE, _ZERO = byref(c_float(1)), byref(c_float(0))


class _Choice(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t."""

    _fields_ = (("algorithm", c_uint64 * 8), ("workspace_bytes", c_size_t), ("rest", c_int * 6))


def allows_tf32() -> bool:
    """What the user has told torch about float32 products."""
    if hasattr(torch._C, "_get_fp32_precision_getter"):  # from 2.9, where the older call may raise
        return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"
    return torch._C._get_cublas_allow_tf32()


def product(
    a: Tensor, b: Tensor, bias: Tensor | None, activation: str, tf32: bool
) -> Tensor | None:
    """`activation(a @ b + bias)`, or None if that must be left to torch, to run or to refuse."""
    device, (rows, depth), columns = a.get_device(), a.shape, b.shape[-1]
    for tensor, shape in (a, a.shape), (b, (depth, columns)), (bias, (columns,)):
        if tensor is not None and not (
            tensor.shape == shape and tensor.dtype is a.dtype and _is_plain(tensor, device)
        ):
            return None
    transposed = not a.is_contiguous(), not b.is_contiguous()
    epilogue = _EPILOGUES[activation] | (bias is not None and _EPILOGUE_BIAS)
    if not (plan := _plan(device, a.dtype, rows, depth, columns, transposed, epilogue, tf32)):
        return None
    out, size = a.new_empty(rows, columns), plan.workspace_bytes
    workspace = a.new_empty(size, dtype=torch.uint8) if size else None
    plan.launch((1,), [0 if t is None else t.data_ptr() for t in (a, b, bias, out, workspace)])
    return out


def _is_plain(tensor: Tensor, device: int) -> bool:
    """Whether it is a dense and aligned block of memory on this GPU, in either order."""
    if not has_own_memory(tensor) or tensor.get_device() != device or tensor.is_neg():
        return False
    address = tensor.data_ptr()
    dense = tensor.is_contiguous() or tensor.t().is_contiguous()
    return dense and tensor.numel() > 0 and address != 0 and address % _ALIGNMENT == 0


@lru_cache(maxsize=1024)
def _plan(device: int, *description: Any) -> "_Product | None":
    try:
        with driver.on_device(device), driver.relaxed_capture():
            return _Product(device, *description)
    except (OSError, KernelError):  # no such library, or no algorithm
        return None


@cache
def _library() -> ctypes.CDLL:
    major = str(torch.version.cuda).partition(".")[0]
    windows = hasattr(ctypes, "WinDLL")
    return ctypes.CDLL(f"cublasLt64_{major}.dll" if windows else f"libcublasLt.so.{major}")


def _call(name: str, *args: object) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*args):
        raise KernelError(f"cublasLt{name} failed with status {status}")


@cache
def _handle(device: int) -> c_void_p:
    _call("Create", byref(handle := c_void_p()))
    return handle


class _Product(driver.Launchable):
    """Takes the addresses of `a`, `b`, the bias, the output and the workspace.

    cuBLAS reads by columns, so it is asked for the transposed result, `b.T @ a.T`.
    """

    def __init__(
        self,
        device: int,
        dtype: torch.dtype,
        rows: int,
        depth: int,
        columns: int,
        transposed: tuple[bool, bool],
        epilogue: int,
        tf32: bool,
    ) -> None:
        super().__init__(device, "PPPPP")
        self._handle = _handle(device)
        compute = _COMPUTE_32F_FAST_TF32 if tf32 and dtype is torch.float32 else _COMPUTE_32F
        self._operation = self._create(
            "MatmulDesc",
            (compute, _DATA_TYPES[torch.float32]),
            {
                _TRANSA: c_int(transposed[1]),
                _TRANSB: c_int(transposed[0]),
                _EPILOGUE: c_int(epilogue or _EPILOGUE_DEFAULT),
                _BIAS_POINTER: c_void_p(_ALIGNMENT if epilogue & _EPILOGUE_BIAS else None),
            },
        )
        self._a = self._matrix(dtype, *((depth, rows) if transposed[0] else (rows, depth)))
        self._b = self._matrix(dtype, *((columns, depth) if transposed[1] else (depth, columns)))
        self._out = self._matrix(dtype, rows, columns)
        choice = self._choose()
        self.workspace_bytes: int = choice.workspace_bytes

        # Making ctypes objects at each launch would be slow, so these are views of one buffer.
        self._addresses = ctypes.create_string_buffer(_ADDRESSES.size)
        a, b, bias, out, workspace, stream = (
            c_void_p.from_buffer(self._addresses, offset)
            for offset in range(0, _ADDRESSES.size, sizeof(c_void_p))
        )
        self._multiply = partial(
            _library().cublasLtMatmul, self._handle, self._operation,
            _ONE, b, self._b, a, self._a, _ZERO, out, self._out, out, self._out,
            byref(choice), workspace, c_size_t(self.workspace_bytes), stream,
        )  # fmt: skip
        self._set_bias = partial(
            _library().cublasLtMatmulDescSetAttribute,
            *(self._operation, _BIAS_POINTER, byref(bias), c_size_t(sizeof(bias))),
        )
        self._lock = threading.Lock()  # threads share that buffer, and the operation's bias

    def _create(self, kind: str, args: Sequence[object], attributes: dict[int, Any]) -> c_void_p:
        _call(f"{kind}Create", byref(created := c_void_p()), *args)
        weakref.finalize(self, _call, f"{kind}Destroy", created).atexit = False
        for name, value in attributes.items():
            _call(f"{kind}SetAttribute", created, name, byref(value), c_size_t(sizeof(value)))
        return created

    def _matrix(self, dtype: torch.dtype, height: int, width: int) -> c_void_p:
        sizes = map(c_uint64, (width, height, width))
        return self._create("MatrixLayout", (_DATA_TYPES[dtype], *sizes), {})

    def _choose(self) -> _Choice:
        wishes: dict[int, Any] = {name: c_int(_ALIGNMENT) for name in _MIN_ALIGNMENTS}
        wishes[_MAX_WORKSPACE_BYTES] = c_uint64(_WORKSPACE_BYTES)
        wishes[_REDUCTION_SCHEME_MASK] = c_int(_REDUCTION_IN_COMPUTE_TYPE)
        choice, found = _Choice(), c_int()
        _call(
            "MatmulAlgoGetHeuristic", self._handle, self._operation,
            self._b, self._a, self._out, self._out, self._create("MatmulPreference", (), wishes),
            1, byref(choice), byref(found),
        )  # fmt: skip
        if not found:
            raise KernelError("cuBLASLt has no algorithm for this product")
        return choice

    def send(self, stream: int, grid: driver.Grid, values: Sequence[Any]) -> None:
        with self._lock:
            _ADDRESSES.pack_into(self._addresses, 0, *values, stream)
            status = (values[2] and self._set_bias()) or self._multiply()
        if status:
            raise RuntimeError(f"cublasLtMatmul failed with status {status}")
