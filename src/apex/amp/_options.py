"""The four opt levels, and the keywords that override them."""

from typing import Any

import torch

from apex.amp._amp_state import warn_or_err
from apexjit.precision import HALF_DTYPES
from apexjit.precision.scaling import positive


class Properties:
    """The options in force, as attributes and in the `options` dict."""

    options: dict[str, Any]

    def __init__(self, **options: Any) -> None:
        vars(self)["options"] = options

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["options"][name]
        except KeyError:
            raise AttributeError(f"amp has no option named {name!r}.") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self.options[name] = value


_COLUMNS = (
    "cast_model_type",
    "patch_torch_functions",
    "keep_batchnorm_fp32",
    "master_weights",
    "loss_scale",
)


def disabled() -> Properties:
    values = (None, False, None, None, 1.0)
    return Properties(enabled=False, opt_level=None, **dict(zip(_COLUMNS, values, strict=True)))


def resolve(opt_level: str, half_dtype: torch.dtype, **overrides: Any) -> Properties:
    if half_dtype not in HALF_DTYPES:
        raise ValueError(f"half_dtype must be torch.float16 or torch.bfloat16, not {half_dtype!r}.")
    scale = "dynamic" if half_dtype is torch.float16 else 1.0
    levels = {
        "O0": (torch.float32, False, None, False, 1.0),
        "O1": (None, True, None, None, scale),
        "O2": (half_dtype, False, True, True, scale),
        "O3": (half_dtype, False, False, False, 1.0),
    }
    if not isinstance(opt_level, str) or opt_level not in levels:
        raise RuntimeError(
            f"Unknown opt_level {opt_level!r}. Use 'O0', 'O1', 'O2' or 'O3', which start with the "
            "letter O, not with a zero."
        )
    given = {name: _parsed(name, value) for name, value in overrides.items() if value is not None}
    for name, value in given.items():
        if _conflicts(opt_level, name, value):
            better = "O2" if opt_level == "O1" else "O1"
            warn_or_err(
                f"{name}={value} does not go with opt_level={opt_level!r}. Leave it out, or use "
                f"{better!r}."
            )
    options = dict(zip(_COLUMNS, levels[opt_level], strict=True)) | given
    return Properties(enabled=True, opt_level=opt_level, **options)


def check_dtype(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, torch.dtype) and value.is_floating_point):
        raise TypeError(f"{name} must be a floating dtype such as torch.float16, not {value!r}.")


def _parsed(name: str, value: Any) -> Any:
    if name == "loss_scale" and value != "dynamic":
        return positive("loss_scale, unless it is 'dynamic',", value)
    if name == "keep_batchnorm_fp32":
        if value not in (True, False, "True", "False"):
            raise AssertionError(f"{name} must be a bool, 'True' or 'False', not {value!r}.")
        return value in (True, "True")
    if name == "cast_model_type" and value is not False:
        check_dtype(name, value)
    return value


def _conflicts(opt_level: str, name: str, value: Any) -> bool:
    if opt_level != "O1":
        return name == "patch_torch_functions" and bool(value)
    if name == "cast_model_type":
        return value not in (False, torch.float32)
    return name in ("keep_batchnorm_fp32", "master_weights")
