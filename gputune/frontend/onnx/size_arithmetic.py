"""Follows the small tensors in which an ONNX model computes shapes, as arrays of symbolic sizes."""

import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from gputune.core.shapes import MAX_RANK
from gputune.core.symbols import Dim, divides, ends, varies
from gputune.graph import constants
from gputune.graph.ir import Node, Value
from gputune.graph.operators import ON_SIZES

# The whole numbers that each type holds exactly lie below these.
EXACT = {"bool": 2, "int32": 2**31, "int64": 2**63, "float32": 2**24, "float64": 2**53}
FINEST = 1024  # the largest denominator of a size's factor


def _quotient(a: Dim, b: Dim) -> Dim:
    """Rounded towards zero."""
    return a // b if a * b >= 0 else -(-a // b)


ELEMENTWISE = ON_SIZES | {"Div": _quotient, "Mod": operator.mod, "Floor": ON_SIZES["Cast"], "Ceil": ON_SIZES["Cast"]}
MOVES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Expand", "Gather", "Slice", "Transpose")


def computed(node: Node, result: Value, inputs: Sequence[Any]) -> Any:
    """None for what sizes cannot stand for exactly, such as a root. That is computed on each run, like any data."""
    if result.shape is None or varies(*result.shape) or math.prod(result.shape) > MAX_RANK or result.dtype not in EXACT:
        return None
    data = inputs if node.op == "Concat" or node.op in ELEMENTWISE else inputs[:1]
    if any(each.size > MAX_RANK or not all(map(_is_whole, each.flat)) for each in data):
        return None
    whole = [np.frompyfunc(lambda x: x if varies(x) else int(x), 1, 1)(each) for each in data]
    whole = [np.array(each, object) for each in whole]
    if node.op in MOVES and not any(each is not None and each.dtype == object for each in inputs[len(data) :]):
        sizes = constants.MOVES[node.op](node.attributes, result.shape, *whole, *inputs[len(data) :])
    elif node.op == "ReduceProd" and math.prod(result.shape) == 1:
        sizes = math.prod(whole[0].flat)
    elif node.op in ELEMENTWISE and not node.attributes.get("fmod"):
        rows = [tuple(row) for row in zip(*(each.flat for each in np.broadcast_arrays(*whole)), strict=True)]
        is_inexact = node.op == "Div" and "float" in result.dtype
        if node.op in ("Div", "Mod") and any(b == 0 or (is_inexact and not divides(b, a)) for a, b in rows):
            return None
        sizes = [ELEMENTWISE[node.op](*row) for row in rows]
    else:
        return None
    flat = [bool(size) if result.dtype == "bool" else size for size in np.array(sizes, object).flat]
    is_exact = all(abs(end) < EXACT[result.dtype] for size in flat for end in ends(size))
    return np.array(flat, object).reshape(result.shape) if is_exact else None


class Scaled(NamedTuple):
    """Sizes times or over constants, in floats, as in `int(height * 0.5)`. Once rounded, they are sizes again."""

    divides: bool
    sizes: Any
    factors: Any

    @classmethod
    def of(cls, node: Node, result: Value, inputs: Sequence[Any]) -> "Scaled | None":
        if node.op not in ("Mul", "Div") or result.dtype not in ("float32", "float64"):
            return None
        sizes, factors = inputs[::-1] if node.op == "Mul" and inputs[0].dtype != object else inputs
        if sizes.dtype != object or factors.dtype == object or max(sizes.size, factors.size) > MAX_RANK:
            return None
        is_usual = ((factors > 1 / FINEST) & (factors < FINEST)).all()
        return cls(node.op == "Div", *np.broadcast_arrays(sizes, factors)) if is_usual else None

    def rounded(self, up: bool) -> Any:
        """None unless a fraction gives what the floats do, at every size."""
        results = []
        for size, factor in zip(self.sizes.flat, self.factors.flat, strict=True):
            (low, high), ratio = ends(size), Fraction(float(factor)).limit_denominator(FINEST)
            top, bottom = ratio.as_integer_ratio()[:: -1 if self.divides else 1]
            if low < 0 or max(high, high * top // bottom) >= EXACT["float32"]:
                return None
            every, extra = np.arange(low, high + 1), (bottom - 1) * up
            floats = (np.divide if self.divides else np.multiply)(every.astype(factor.dtype), factor)
            if not np.array_equal(np.ceil(floats) if up else np.floor(floats), (every * top + extra) // bottom):
                return None
            results.append((size * top + extra) // bottom)
        return np.array(results, object).reshape(self.sizes.shape)


def _is_whole(number: Any) -> bool:
    return varies(number) or (
        isinstance(number, int | np.integer | np.bool_ | np.floating) and float(number).is_integer()
    )
