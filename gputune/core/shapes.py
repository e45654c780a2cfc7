"""Shapes, as users give them and as the layouts order them."""

import itertools
from collections.abc import Iterable
from typing import Any

from gputune.core.errors import InputError, shown, whole_number
from gputune.core.ranges import Range
from gputune.core.symbols import Sym

Shape = tuple[int, ...]

LAYOUTS = ("NCHW", "NHWC")
MAX_RANK = 64
WINDOW_LIMIT = 2**20


def format_shape(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def whole_numbers(name: str, values: Any, minimum: int, ranges: bool = False) -> Shape:
    """With `ranges`, each may also be a Range, the dict that stands for one in a file, or a graph's symbolic size."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a sequence of whole numbers, not {shown(values)}")
    values = list(itertools.islice(values, MAX_RANK + 1))
    if len(values) > MAX_RANK:
        raise InputError(f"{name} {shown(values)} is past the limit of {MAX_RANK} axes")
    if all(type(value) is int and minimum <= value < 2**63 for value in values):  # as on every call of a kernel
        return tuple(values)
    each = f"each number of {name} {shown(values)}"
    return tuple((ranges and _range(value)) or whole_number(each, value, minimum) for value in values)


def _range(value: Any) -> Any:
    if isinstance(value, Sym):
        return value
    if isinstance(value, Range):
        return value.named(str(value.formula))  # a copy, so that each axis has its own
    ends = value.get("range") if isinstance(value, dict) and len(value) == 1 else None
    return Range(*ends) if isinstance(ends, list) and len(ends) == 2 else None


def repeated(name: str, value: Any, lengths: Shape, minimum: int) -> Shape:
    """One number, or one of `lengths` numbers, repeated up to the longest length."""
    values = (
        whole_numbers(name, value, minimum) if isinstance(value, Iterable) else (whole_number(name, value, minimum),)
    )
    if len(values) not in (1, *lengths):
        raise InputError(f"{name} takes 1 or {' or '.join(map(str, lengths))} numbers, not {list(values)}")
    return values * (max(lengths) // len(values))


def image_shape(layout: str, batch: int, channels: int, size: Shape) -> Shape:
    return (batch, *size, channels) if layout == "NHWC" else (batch, channels, *size)


def filter_shape(layout: str, filters: int, channels: int, window: Shape) -> Shape:
    return (*window, channels, filters) if layout == "NHWC" else (filters, channels, *window)


def aligned_shapes(first: Shape, second: Shape) -> tuple[Shape, Shape]:
    """Both shapes at the larger rank."""
    extra = len(first) - len(second)
    return (1,) * -extra + first, (1,) * extra + second


def broadcast_shape(first: Shape, second: Shape) -> Shape:
    pairs = list(zip(*aligned_shapes(first, second), strict=True))
    for axis, (a, b) in enumerate(pairs):
        if a != b and 1 not in (a, b):
            raise InputError(
                f"shapes {list(first)} and {list(second)} cannot broadcast: "
                f"axis {axis} has sizes {a} and {b}, and neither is 1"
            )
    return tuple(b if a == 1 else a for a, b in pairs)
