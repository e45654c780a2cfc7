"""The errors that users can cause, and the value checks that raise them."""

import math
import numbers
from collections.abc import Collection
from typing import Any, TypeVar

T = TypeVar("T")


class Error(Exception):
    """Anything that stops gputune for a reason that the user can mend."""


class InputError(Error, ValueError):
    """A bad value, shape or file."""


def whole_number(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a finite number above 0, not {value!r}")
    return float(value)


def one_of(name: str, value: T, choices: Collection[Any]) -> T:
    if getattr(value, "ndim", 0) or value not in list(choices):  # an array has no single answer to ==
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value
