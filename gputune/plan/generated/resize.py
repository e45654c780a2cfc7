"""Resize, one axis at a time. At fixed sizes, the entries that an output reads and their weights are tables."""

from typing import Any

from gputune.graph import resizing
from gputune.graph.operators import replaced
from gputune.plan.generated.code import Code, Position, Tensor
from gputune.plan.generated.moves import counting, size_of
from gputune.plan.generated.operator import Call, cast, mapped, operator, require_kind, reshaped, scalar, table
from gputune.plan.generated.types import wide

NEAREST = {
    "round_prefer_floor": f"ceil(double({{0}}) - 0.5 - {resizing.TIE})",
    "round_prefer_ceil": f"floor(double({{0}}) + 0.5 + {resizing.TIE})",
    "floor": "floorf({0})",
    "ceil": "ceilf({0})",
}
# Of the distance to an entry, and the cubic's coefficient.
WEIGHTS = {
    "linear": "1 - {0}",
    "cubic": "{0} <= 1 ? (({1} + 2) * {0} - ({1} + 3)) * {0} * {0} + 1 : {1} * ({0} - 1) * ({0} - 2) * ({0} - 2)",
}


@operator("Resize")
def _resize(call: Call, x: Tensor) -> Tensor:
    hidden = []
    for each in resizing.passes(call.attributes, x.shape, call.shape):
        if isinstance(each, resizing.Computed):
            x = _along(x, each.axis, *_computed(call, each))
            continue
        axis, entries, weights, outside = each
        x = _along(x, axis, table(entries, "int32"), None if weights is None else table(weights, wide(x.dtype)))
        if outside is not None:
            hidden.append(reshaped(table(outside, "bool"), (len(outside), *[1] * (len(x.shape) - axis - 1))))
    for where in hidden:
        x = mapped("{1} ? {2} : {0}", x, where, call.get("extrapolation_value", 0.0))
    return x


def _computed(call: Call, each: resizing.Computed) -> tuple[Tensor, Tensor | None]:
    """As the tables would be."""
    shape: Any = each.new, resizing.TAPS[each.mode]
    old, new, at = (cast(x, "float32") for x in (size_of(each.old), size_of(each.new), counting(shape, 0)))
    scale = mapped("{0} / {1}", new, old) if each.scale is None else scalar(each.scale, "float32")
    formula = resizing.PLACES[each.mapping].format(at="{0}", old="{1}", new="{2}", scale="{3}")
    place, weights = mapped(formula, at, old, new, scale), None
    if each.mode != "nearest":
        entry = mapped(f"floorf({{0}}) + ({{1}} + 1 - {shape[1] // 2})", place, counting(shape, 1))
        weights = mapped(WEIGHTS[each.mode], mapped("fabsf({0} - {1})", entry, place), call.get("cubic_coeff_a", -0.75))
    elif each.rule in NEAREST:
        entry = mapped(NEAREST[each.rule], place)
    else:
        raise ValueError(f"it has no nearest_mode {each.rule!r}")
    entries = mapped("int(smaller(larger({0}, 0.0f), {1} - 1))", entry, old, dtype="int32")
    # They read no memory, so no part of them is worth storing.
    return Tensor(shape, "int32", entries.element), weights and Tensor(shape, "float32", weights.element)


def _along(x: Tensor, axis: int, chosen: Tensor, factors: Tensor | None) -> Tensor:
    if factors:
        require_kind(x, "float")

    def element(code: Code, position: Position) -> str:
        at = code.coordinates(position)

        def seen(tap: str) -> str:
            return code.value(x, replaced(at, axis, code.value(chosen, (at[axis], tap))))

        def term(tap: str) -> str:
            assert factors
            factor = code.value(factors, (at[axis], tap))
            return f"{factor} == 0 ? 0 : {factor} * {seen(tap)}"  # an infinity with no weight stays out

        return code.fold(x.c_type, "plus", "0", chosen.shape[1], term) if factors else seen("0")

    shape = replaced(x.shape, axis, chosen.shape[0])
    if factors is None:
        return Tensor(shape, x.dtype, element, (x, chosen))
    return Tensor(shape, wide(x.dtype), element, (x, chosen, factors), 2 * chosen.shape[1], rereads=True)
