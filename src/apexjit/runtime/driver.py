"""The few calls to the CUDA driver that load and launch a kernel, through ctypes."""

import ctypes
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache
from typing import Any

import torch

from apexjit.runtime.backend import KernelError

# From cuda.h.
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
_STREAM_NON_BLOCKING = 1
_CAPTURE_MODE_RELAXED = 2
_PARAM_END, _PARAM_BUFFER_POINTER, _PARAM_BUFFER_SIZE = 0, 1, 2
_STATIC_SHARED_LIMIT = 48 * 1024

# One buffer holds a whole launch, so that one `pack_into` fills it: a CUlaunchConfig (grid,
# block, shared bytes, stream, no attributes), the size of the arguments, then the arguments.
_CONFIG = "7IP16x"
_SIZE_OFFSET = struct.calcsize(_CONFIG)
_ARGUMENTS_OFFSET = _SIZE_OFFSET + struct.calcsize("N")
_MAX_ARGUMENT_BYTES = 4096


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if hasattr(ctypes, "WinDLL") else "libcuda.so.1")


def _describe(call: str, status: int) -> str:
    text = c_char_p()
    _library().cuGetErrorString(status, byref(text))
    return f"{call} failed with CUDA error {status}: {(text.value or b'unknown').decode()}"


def _call(name: str, *args: object) -> None:
    if status := getattr(_library(), name)(*args):
        raise KernelError(_describe(name, status))


@cache
def _primary_context(device: int) -> c_void_p:
    """The context that torch uses on this device."""
    handle, context = c_int(), c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(handle), device)
    _call("cuDevicePrimaryCtxRetain", byref(context), handle)
    return context


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """Make the device's context current on this thread, for a block."""
    _call("cuCtxPushCurrent_v2", _primary_context(device))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Allow this thread the calls that would otherwise abort a CUDA graph capture."""
    mode = c_int(_CAPTURE_MODE_RELAXED)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))


@cache
def shared_memory_bytes(device: int) -> int:
    """What the programs on one multiprocessor can use between them."""
    handle, size = c_int(), c_int()
    _call("cuDeviceGet", byref(handle), device)
    _call("cuDeviceGetAttribute", byref(size), _MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, handle)
    return size.value


def is_capturing(stream: int) -> bool:
    status = c_int()
    _call("cuStreamIsCapturing", c_void_p(stream), byref(status))
    return status.value != 0


@cache
def _private_stream(device: int) -> torch.cuda.Stream:
    """A stream that is never captured. Those of torch's pool are shared, so any of them may be."""
    stream = c_void_p()
    with on_device(device):
        _call("cuStreamCreate", byref(stream), _STREAM_NON_BLOCKING)
    return torch.cuda.ExternalStream(stream.value, device)


@contextmanager
def aside(device: int) -> Iterator[None]:
    """Run a block's GPU work at once and wait for it, apart from the user's streams and graphs."""
    with relaxed_capture():
        stream = _private_stream(device)
        with torch.cuda.stream(stream):
            yield
        _call("cuStreamSynchronize", c_void_p(stream.cuda_stream))


class _Staging(threading.local):
    """A thread's launch buffer. The driver has copied it by the time a launch returns."""

    def __init__(self) -> None:
        buffer = ctypes.create_string_buffer(_ARGUMENTS_OFFSET + _MAX_ARGUMENT_BYTES)
        start = ctypes.addressof(buffer)
        extra = (c_void_p * 5)(
            *(_PARAM_BUFFER_POINTER, start + _ARGUMENTS_OFFSET),
            *(_PARAM_BUFFER_SIZE, start + _SIZE_OFFSET),
            _PARAM_END,
        )
        self.parts = buffer, extra
        self.context = (c_void_p * 1)()
        self.log: list[Launch | None] | None = None


Grid = tuple[int, int, int]
Launch = tuple["Launchable", Grid, Sequence[Any]]

_staging = _Staging()


@contextmanager
def recording() -> Iterator[list[Launch | None]]:
    """Collect this thread's launches in a block, with None for any that cannot be repeated."""
    outer = _staging.log
    log = _staging.log = []
    try:
        yield log
    finally:
        _staging.log = outer
        if outer is not None:
            outer += log


def note_foreign_launch() -> None:
    if _staging.log is not None:
        _staging.log.append(None)


class Launchable:
    """Work for one device. `layout` gives its arguments as `struct` format codes."""

    def __init__(self, device: int, layout: str) -> None:
        self.layout = layout
        self._device, self._context = device, _primary_context(device).value
        self._get_context = _library().cuCtxGetCurrent

    def send(self, stream: int, grid: Grid, values: Sequence[Any]) -> None:
        """Queue the work. The device's context is current."""
        raise NotImplementedError

    def launch(self, grid: Sequence[int], values: Sequence[Any]) -> None:
        """Queue the work on torch's current stream for its device."""
        full: Any = (*grid, 1, 1)[:3]
        if (stream := self.direct_stream()) is not None:
            self.send(stream, full, values)
            return
        # A new thread, such as autograd's, has no context until torch happens to need one.
        if _staging.context[0] is None and torch.cuda.current_device() == self._device:
            _call("cuCtxSetCurrent", _primary_context(self._device))
        with on_device(self._device):
            self.send(torch._C._cuda_getCurrentRawStream(self._device), full, values)
        if _staging.log is not None:
            _staging.log.append((self, full, values))

    def direct_stream(self) -> int | None:
        """The stream for `send`, unless another context is current or a recording is under way."""
        self._get_context(context := _staging.context)
        if context[0] == self._context and _staging.log is None:
            return torch._C._cuda_getCurrentRawStream(self._device)
        return None


class Function(Launchable):
    """A loaded kernel."""

    def __init__(
        self, device: int, cubin: bytes, name: str, threads: int, shared_bytes: int, layout: str
    ) -> None:
        super().__init__(device, layout)
        module, self._handle = c_void_p(), c_void_p()
        with on_device(device), relaxed_capture():
            _call("cuModuleLoadData", byref(module), cubin)
            _call("cuModuleGetFunction", byref(self._handle), module, name.encode())
            if shared_bytes > _STATIC_SHARED_LIMIT:
                attribute = _MAX_DYNAMIC_SHARED_SIZE_BYTES
                _call("cuFuncSetAttribute", self._handle, attribute, shared_bytes)
        self._threads, self._shared_bytes = threads, shared_bytes
        self._pack = struct.Struct(f"{_CONFIG}N{layout}").pack_into
        self._argument_bytes = struct.calcsize(layout)
        self._launch = _library().cuLaunchKernelEx

    def send(self, stream: int, grid: Grid, values: Sequence[Any]) -> None:
        buffer, extra = _staging.parts
        self._pack(
            buffer, 0, *grid, self._threads, 1, 1, self._shared_bytes, stream,
            self._argument_bytes, *values,
        )  # fmt: skip
        if status := self._launch(buffer, self._handle, None, extra):
            raise RuntimeError(_describe("cuLaunchKernelEx", status))
