"""Compiles a kernel to a cubin without a C compiler or a GPU.

All use of Triton's internals is here. Triton keeps the result in its own cache on disk, whose
writes are atomic, so any number of ranks may compile at once.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
_OPTIONS = ("num_warps", "num_stages", "maxnreg", "debug")
# Triton 3.9 warns unless told whether to fuse multiplies and adds, and 3.10 is to stop doing so.
COMMON_OPTIONS = {"enable_fp_fusion": True}
_STRUCT_CODES = {"i32": "i", "i64": "q", "fp32": "f"}  # anything else is a pointer


class Argument(NamedTuple):
    type: str  # as Triton spells it: "*fp16", "i32"
    multiple_of: int = 1


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    name: str
    threads: int
    shared_bytes: int
    layout: str  # the arguments as `struct` codes, ending in null scratch pointers


def compile_kernel(
    function: Any, arguments: Mapping[str, Argument], constants: Mapping[str, object], arch: int
) -> Binary:
    """`constants` holds the constexprs, absent (None) arguments and options like `num_warps`."""
    options = {name: value for name, value in constants.items() if name in _OPTIONS}
    constexprs = {name: value for name, value in constants.items() if name not in _OPTIONS}
    source = _source(function, arguments, constexprs)
    compiled = triton.compile(source, GPUTarget("cuda", arch, 32), options | COMMON_OPTIONS)
    metadata = compiled.metadata
    if any(getattr(metadata, f"{use}_scratch_size", 0) for use in ("global", "profile")):
        raise NotImplementedError("the kernel needs scratch memory")

    # Triton appends scratch pointers to a kernel's arguments; how many depends on its version.
    declaration = re.split(r"\.entry\s", compiled.asm["ptx"])[1].partition("{")[0]
    hidden = declaration.count(".param ") - len(arguments)
    layout = "".join(_STRUCT_CODES.get(argument.type, "P") for argument in arguments.values())
    layout += f"0P{8 * hidden}x" if hidden else ""
    threads = 32 * metadata.num_warps
    return Binary(compiled.asm["cubin"], metadata.name, threads, metadata.shared, layout)


def _source(
    function: Any, arguments: Mapping[str, Argument], constexprs: Mapping[str, object]
) -> ASTSource:
    index = function.arg_names.index
    multiples = {index(name): argument.multiple_of for name, argument in arguments.items()}
    types = {name: argument.type for name, argument in arguments.items()}
    if _VERSION >= (3, 3):
        signature = {name: types.get(name, "constexpr") for name in function.arg_names}
        hints = {(i,): [["tt.divisibility", n]] for i, n in multiples.items() if n > 1}
        return ASTSource(function, signature, constexprs, hints)
    if _VERSION == (3, 2):
        descriptor = triton.backends.compiler.AttrsDescriptor
        sixteens = {i: n for i, n in multiples.items() if n == 16}  # a 1 would mean "equals 1"
        return ASTSource(function, types, constexprs, descriptor.from_hints(sixteens))
    return ASTSource(
        function,
        {index(name): type_ for name, type_ in types.items()},
        {index(name): value for name, value in constexprs.items()},
        triton.compiler.AttrsDescriptor({i for i, n in multiples.items() if n == 16}),
    )
