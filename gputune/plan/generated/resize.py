"""Resize, one axis at a time. Which entries an output reads, and their weights, are tables made ahead."""

from typing import Any

from gputune.graph import resizing
from gputune.plan.generated.code import Code, Position, Tensor
from gputune.plan.generated.operator import Call, mapped, operator, require_kind, reshaped, table
from gputune.plan.generated.types import wide


@operator("Resize")
def _resize(call: Call, x: Tensor) -> Tensor:
    hidden = []
    for axis, entries, weights, outside in resizing.passes(call.attributes, x.shape, call.shape):
        x = _along(x, axis, entries, weights)
        if outside is not None:
            hidden.append(reshaped(table(outside, "bool"), (len(outside), *[1] * (len(x.shape) - axis - 1))))
    for where in hidden:
        x = mapped("{1} ? {2} : {0}", x, where, call.get("extrapolation_value", 0.0))
    return x


def _along(x: Tensor, axis: int, entries: Any, weights: Any) -> Tensor:
    if weights is not None:
        require_kind(x, "float")
    chosen, factors = table(entries, "int32"), None if weights is None else table(weights, wide(x.dtype))

    def element(code: Code, position: Position) -> str:
        at = code.coordinates(position)

        def seen(tap: str) -> str:
            return code.value(x, (*at[:axis], code.value(chosen, (at[axis], tap)), *at[axis + 1 :]))

        def term(tap: str) -> str:
            assert factors
            factor = code.value(factors, (at[axis], tap))
            return f"{factor} == 0 ? 0 : {factor} * {seen(tap)}"  # an infinity with no weight stays out

        return code.fold(x.c_type, "plus", "0", entries.shape[1], term) if factors else seen("0")

    shape = (*x.shape[:axis], len(entries), *x.shape[axis + 1 :])
    if factors is None:
        return Tensor(shape, x.dtype, element, (x, chosen))
    return Tensor(shape, wide(x.dtype), element, (x, chosen, factors), 2 * entries.shape[1], rereads=True)
