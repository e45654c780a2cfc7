"""The element types of generated kernels: how each is stored, computed with, and converted to."""

import math
from typing import Any, NamedTuple

import numpy as np


class Element(NamedTuple):
    kind: str  # "float", "int" or "bool"; or "stored" for one that can only be moved and cast
    computed: str  # the C type of a value
    stored: str
    codec: str = ""  # a struct of generated.cuh, where those two differ


def _small_float(*layout: object) -> Element:
    return Element("stored", "float", "unsigned char", f"SmallFloat<{', '.join(map(str, layout))}>")


_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
ELEMENTS = {
    "bool": Element("bool", "bool", "bool"),
    "float64": Element("float", "double", "double"),
    "float32": Element("float", "float", "float"),
    "float16": Element("float", "float", "unsigned short", "Half"),
    "bfloat16": Element("float", "float", "unsigned short", "Bfloat"),
    **{f"int{bits}": Element("int", f"signed {name}", f"signed {name}") for bits, name in _INTEGERS.items()},
    **{f"uint{bits}": Element("int", f"unsigned {name}", f"unsigned {name}") for bits, name in _INTEGERS.items()},
    # As in ml_dtypes, each of these takes a whole byte.
    **{f"int{bits}": Element("stored", "int", "unsigned char", f"SmallInt<{bits}, true>") for bits in (2, 4)},
    **{f"uint{bits}": Element("stored", "int", "unsigned char", f"SmallInt<{bits}, false>") for bits in (2, 4)},
    "float8_e4m3fn": _small_float(4, 3, 7, "NAN_ON_TOP"),
    "float8_e4m3fnuz": _small_float(4, 3, 8, "NAN_FOR_MINUS_ZERO"),
    "float8_e5m2": _small_float(5, 2, 15, "IEEE"),
    "float8_e5m2fnuz": _small_float(5, 2, 16, "NAN_FOR_MINUS_ZERO"),
    "float4_e2m1fn": _small_float(2, 1, 1, "ALL_FINITE"),
    "float8_e8m0fnu": Element("stored", "float", "unsigned char", "PowerOfTwo"),
}


def element_of(dtype: str | None) -> Element:
    if dtype not in ELEMENTS:
        raise ValueError(f"it does not take {dtype or 'values of an unknown type'}")
    return ELEMENTS[dtype]


def wide(dtype: str) -> str:
    """The dtype that sums of it have."""
    return "float32" if element_of(dtype).computed == "float" else dtype


def literal(value: Any, dtype: str) -> str:
    """Exactly, as the type that `dtype` is computed with."""
    computed = element_of(dtype).computed
    if computed not in ("float", "double"):
        return (
            f"static_cast<{computed}>({int(value) % 2**64}ull)"
            if not 0 <= value < 2**31
            else f"({computed}){int(value)}"
        )
    with np.errstate(over="ignore"):
        number = float(np.float32(value) if computed == "float" else value)
    if math.isfinite(number):
        return f"{computed}({number!r})"
    return f"{computed}({'NOT_A_NUMBER' if math.isnan(number) else 'INFINITE' if number > 0 else '-INFINITE'})"


def converted(value: str, source: str, dtype: str, saturates: bool = True) -> str:
    """A C expression of `source`'s computed type, rounded to a value of `dtype`."""
    old, new = element_of(source), element_of(dtype)
    if new.kind == "bool":
        return f"({value}) != 0"
    # A float saturates at 64 bits, as on a GPU, and a narrower integer then wraps: on every device alike.
    if old.computed in ("float", "double") and dtype == "uint64":
        value = f"{value} >= 0x1p64f ? ~0ull : {value} > 0 ? (unsigned long long)({value}) : 0"
    elif old.computed in ("float", "double") and new.computed not in ("float", "double"):
        value = f"{value} >= 0x1p63f ? {2**63 - 1}ll : {value} > -0x1p63f ? (long long)({value}) : -{2**63 - 1}ll - 1"
        if new.codec:
            value = f"{new.codec}::or_zero({value})"
    if not new.codec:
        return f"({new.computed})({value})"
    if new.computed == "float" and old.computed != "float":
        value = f"odd_float(double({value}))"
    if saturates and new.codec.startswith("SmallFloat"):
        value = f"{new.codec}::saturated({value})"
    return f"{new.codec}::value({new.codec}::bits({value}))"
