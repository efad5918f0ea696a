"""Turns what a caller passed into plain values, or says what is malformed.

`what` is always the argument's name, for the message. The shorthands build a `PoolConfig` on each
call, so the functions that it uses first let a value through that is plain already.
"""

from __future__ import annotations

import difflib
import math
import numbers
import operator
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from qpool._core.errors import InputTypeError, InputValueError
from qpool._core.floats import in_standard_floats

Array = NDArray[Any]
T = TypeVar("T")

_COMMON_DTYPES = {np.dtype(code).name: np.dtype(code) for code in "Bbhiefd"}
# Arm Compute Library's names.
_DTYPE_ALIASES = {
    **{"qasymm8": "uint8", "qasymm8_signed": "int8", "qsymm16": "int16", "s16": "int16"},
    **{"s32": "int32", "u32": "uint32", "f16": "float16", "f32": "float32", "f64": "float64"},
}
# NumPy's type codes, such as "b" and "<B", are this long at most, and their letter case matters.
_LONGEST_TYPE_CODE = 3


def is_sequence(value: object) -> bool:
    """Whether `value` holds several values, as a list or an array does and a string does not."""
    return isinstance(value, (tuple, list, range)) or getattr(value, "ndim", 0) > 0


def as_int(value: Any, what: str) -> int:
    """`value` as an int. Neither a float nor a bool is taken for one."""
    if type(value) is int:
        return value
    if not isinstance(value, bool | np.bool_):
        with suppress(TypeError):
            return operator.index(value)
    raise InputTypeError(f"{what} must be an integer, not {value!r}")


@in_standard_floats
def as_float(value: Any, what: str) -> float:
    """`value` as a float, which is infinite for an integer past the range of floats."""
    if type(value) is float:
        return value
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputTypeError(f"{what} must be a real number, not {value!r}")
    try:
        return float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf


def as_bool(value: object, what: str) -> bool:
    """`value` as a bool. 0 and 1 are taken too, since model files hold their flags so."""
    if type(value) is bool:
        return value
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise InputTypeError(f"{what} must be True or False, not {value!r}")


def as_name(value: object, names: Collection[str], what: str) -> str:
    """The one of `names` that `value` spells, in any letter case."""
    if type(value) is str and value in names:
        return value
    if not isinstance(value, str):
        raise InputTypeError(f"{what} must be one of {', '.join(names)}, not {value!r}")
    forms = {name.lower(): name for name in names}
    if value.lower() in forms:
        return forms[value.lower()]
    close = difflib.get_close_matches(value.lower(), forms, n=1)
    guess = f" Did you mean {forms[close[0]]!r}?" if close else ""
    raise InputValueError(f"unknown {what} {value!r}: choose from {', '.join(names)}.{guess}")


def as_dtype(value: DTypeLike) -> np.dtype[Any]:
    """The native-order dtype that `value` names."""
    if type(value) is str and value in _COMMON_DTYPES:
        return _COMMON_DTYPES[value]
    if isinstance(value, np.dtype) and value.isbuiltin == 1:
        return value
    if isinstance(value, str):
        if value.lower() in _DTYPE_ALIASES:
            value = _DTYPE_ALIASES[value.lower()]
        elif len(value) > _LONGEST_TYPE_CODE:
            value = value.lower()
    if value is not None:  # NumPy reads None as float64
        with suppress(TypeError, ValueError, SyntaxError):
            return np.dtype(value).newbyteorder("=")
    raise InputTypeError(
        f"unknown dtype {value!r}: use a NumPy dtype, or {', '.join(_DTYPE_ALIASES)}"
    )


def as_instance(value: object, kind: type[T], what: str) -> T:
    """`value` itself, once it is known to be a `kind`."""
    if not isinstance(value, kind):
        raise InputTypeError(f"{what} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def as_array(value: Any, what: str = "x") -> Array:
    """`value` as an array, sharing its memory where it has any."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise InputTypeError(
            f"{what} is a masked array, whose mask would be lost: pass {what}.filled()"
        )
    if isinstance(value, Mapping):
        raise several_parts(value, what)
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        if is_loader_batch(value):
            raise several_parts(value, what) from error
        raise InputTypeError(
            f"{what} cannot be read as an array in main memory: {_advice(value) or error}"
        ) from error


def as_real_array(value: Any, what: str = "x") -> Array:
    """`as_array`, with bfloat16 widened to float32, which holds each of its values."""
    if _is_tensor(value) and str(value.dtype) == "torch.bfloat16":
        value = value.float()
    array = as_array(value, what)
    return array.astype(np.float32) if array.dtype.type.__name__ == "bfloat16" else array


def is_loader_batch(value: object) -> bool:
    """Whether `value` holds a batch's parts, such as `[x, label]`, and not one array's rows."""
    if not isinstance(value, list | tuple) or len(value) < 2 or getattr(value[0], "ndim", 0) == 0:
        return False
    if any(not hasattr(part, "dtype") for part in value):
        return _is_tensor(value[0])  # with labels that are text, or a list for each sample
    if len(value) == 2 and all(_is_tensor(part) for part in value):
        return True  # even of one shape and dtype, as an image and its target are
    return len({(part.shape, "float" in str(part.dtype)) for part in value}) > 1


def several_parts(value: Any, what: str) -> InputTypeError:
    """The error for a DataLoader's whole batch, where one array is wanted."""
    key = next(iter(value), "x") if isinstance(value, Mapping) else 0
    return InputTypeError(
        f"{what} is a {type(value).__name__} of several parts, as a DataLoader gives, and not one "
        f"array: pass one part, such as batch[{key!r}], or stack the parts if they are samples. "
        "For the inputs of a model's pools, give the loader to qpool.torch.capture"
    )


def _is_tensor(value: object) -> bool:
    """Whether `value` is PyTorch's, which is told without importing it."""
    return hasattr(value, "is_quantized")


def _advice(value: Any) -> str | None:
    """What to do with a PyTorch tensor that NumPy cannot read."""
    if not _is_tensor(value) or not value.is_cpu:
        return None
    if value.is_quantized:
        return (
            "it is a quantized tensor. Pool it with qpool.torch.pool, or pass its "
            ".dequantize() for real values, or its .int_repr() for the stored integers"
        )
    if value.requires_grad:
        return "it requires grad. Pool it with qpool.torch.pool, or pass its .detach()"
    if str(value.dtype) == "torch.bfloat16":
        return "it is bfloat16. Pool it with qpool.torch.pool, or pass its .float()"
    return None
