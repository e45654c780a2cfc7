"""Turns the masks that a network applies to attention scores into the one that a kernel takes."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from gputune.core.shapes import Shape
from gputune.core.symbols import varies
from gputune.core.workload import Array
from gputune.graph.constants import converted
from gputune.graph.ir import Graph, Node
from gputune.graph.operand import Operand
from gputune.graph.passes.triangles import triangle
from gputune.graph.views import View, origins

# To outweigh such a number, scores would have to be so large that their dtype rounds them to multiples of 32 or more.
NEGLIGIBLE = {"float16": -65504.0, "bfloat16": -65504.0, "float32": -(2.0**29)}
ABSORBING = -1e30  # adding an ordinary score to it changes nothing in float32


class Masking(NamedTuple):
    """The value is added to the scores; or, with `fill`, it is boolean and picks those that become that number."""

    value: str
    fill: float | None = None
    true_hides: bool = False


class Mask(NamedTuple):
    causal: bool
    operand: Operand | None = None
    kind: str = "boolean"


def one_mask(
    graph: Graph, maskings: Sequence[Masking], causal: bool, scores: Shape, dtype: str, barred: Collection[Node]
) -> Mask | None:
    """None where no kernel's mask is the same.

    A row that a finite number hides wholly gives the mean of the values, and a kernel's boolean mask gives zeros.
    """
    rest, finite_causal = [], False
    for masking in (_as_boolean(graph, masking) for masking in maskings):
        # At sizes that vary, 2 × 2 entries stand for all those below the diagonal and all those above.
        is_symbolic = varies(*scores[2:]) or varies(*graph.shape(masking.value))
        numbers = triangle(graph, masking.value, *scores[2:]) if is_symbolic else graph.known(masking.value)
        allowed, finite = _allowed(numbers, masking, NEGLIGIBLE.get(dtype, -math.inf))
        size = (2, 2) if is_symbolic else scores[2:]
        if allowed is not None and allowed.all():
            continue
        if allowed is not None and allowed.shape[-2:] == size and (allowed == np.tri(*size, dtype=np.bool_)).all():
            causal, finite_causal = True, finite_causal or finite
        else:
            rest.append((masking, None if is_symbolic else allowed))
    if not rest:
        return Mask(causal)
    (value, fill, true_hides), allowed = rest[0]
    if len(rest) > 1 or finite_causal:
        return None
    operand = _unexpanded(graph, value, barred)
    if fill is None:
        return _added(causal, operand, dtype) if operand.value.dtype in (dtype, "float32") else None
    if operand.value.dtype != "bool" or (causal and fill != -math.inf):
        return None
    if fill == -math.inf or (allowed is not None and np.atleast_1d(allowed).any(-1).all()):
        return Mask(causal, operand.then("Not", operand.shape) if true_hides else operand)
    if fill <= ABSORBING:
        hidden = operand if true_hides else operand.then("Not", operand.shape)
        fits = np.isfinite(converted(fill, dtype))
        return _added(causal, hidden.then("Fill", operand.shape, fill, dtype if fits else "float32"), dtype)
    return None


def _added(causal: bool, operand: Operand, dtype: str) -> Mask:
    return Mask(causal, operand, "added" if operand.value.dtype == dtype else "added_float32")


def _as_boolean(graph: Graph, masking: Masking) -> Masking:
    """Exporters write a boolean mask as the addition of 0 or -inf."""
    where = graph.producer(masking.value, "Where") if masking.fill is None else None
    if where and (numbers := [graph.scalar(name) for name in where.inputs[1:]]) in ([0, -math.inf], [-math.inf, 0]):
        return Masking(where.inputs[0], -math.inf, true_hides=numbers[1] == 0)
    return masking


def _allowed(numbers: Array | None, masking: Masking, negligible: float) -> tuple[Array | None, bool]:
    """Which scores count, if that is known and is all that the mask does; and whether the others stay finite."""
    if numbers is None:
        return None, False
    if masking.fill is None:
        hidden = numbers[numbers != 0]
        return numbers == 0 if (hidden <= negligible).all() else None, bool(np.isfinite(hidden).any())
    return (numbers != 0) != masking.true_hides if masking.fill <= negligible else None, masking.fill != -math.inf


def _unexpanded(graph: Graph, value: str, barred: Collection[Node]) -> Operand:
    """The kernel broadcasts by itself. Going back to the furthest value also lets layers share it."""
    for root, view, _ in reversed(origins(graph, value, barred)):
        small = View(tuple(() if all(not step for _, step in axis) else axis for axis in view.axes), view.offset)
        is_whole = small == View.whole(small.shape) and math.prod(small.shape) == math.prod(graph.shape(root))
        if is_whole:
            return Operand.of(graph, root).reshaped(small.shape)
    return Operand.of(graph, value)
