"""An operator's arguments, as the profiler records them with `record_shapes`."""

import json
from dataclasses import dataclass
from itertools import zip_longest
from math import prod
from typing import Any

import torch

from apexjit.profiling.trace import Event

# The profiler uses the C++ compiler's names.
_DTYPES = {
    **dict.fromkeys(["long int", "long", "long long", "__int64"], torch.int64),
    **dict.fromkeys(["short int", "short"], torch.int16),
    "int": torch.int32,
    "signed char": torch.int8,
    "unsigned char": torch.uint8,
    "bool": torch.bool,
    "double": torch.float64,
    "float": torch.float32,
    "c10::Half": torch.float16,
    "c10::BFloat16": torch.bfloat16,
    "c10::Float8_e4m3fn": torch.float8_e4m3fn,
    "c10::Float8_e5m2": torch.float8_e5m2,
    "c10::complex<float>": torch.complex64,
    "c10::complex<double>": torch.complex128,
}


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] = ()

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        """What reading it takes: an expanded dimension counts once."""
        dimensions = zip_longest(self.shape, self.strides)
        return self.dtype.itemsize * prod(size for size, stride in dimensions if stride != 0)


def arguments_of(operator: Event) -> list[Any]:
    """Each is a `TensorSpec`, a number, a list of numbers, or None if it was not recorded."""
    keys = "Input type", "Input Dims", "Input Strides", "Concrete Inputs"
    return [
        TensorSpec(tuple(map(int, shape)), _DTYPES[kind], tuple(map(int, strides)))
        if kind in _DTYPES
        else _value(text)
        for kind, shape, strides, text in zip_longest(
            *(operator.args.get(key, ()) for key in keys), fillvalue=""
        )
    ]


def _value(text: str) -> object:
    """From C++'s spelling, such as "[True, False]" or "1."; what is no number stays text."""
    try:
        return json.loads(text.lower() + "0" * text.endswith("."))
    except ValueError:
        return text or None
