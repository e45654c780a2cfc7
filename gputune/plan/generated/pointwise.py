"""Operators whose result at each place follows from their operands at that place."""

import functools
import re
from typing import Any

from gputune.core.activation import find_activation
from gputune.plan.generated.code import Tensor
from gputune.plan.generated.moves import required
from gputune.plan.generated.operator import Call, cast, mapped, operator, require_kind, reshaped
from gputune.plan.generated.types import element_of

_IN_C = (
    *("Ceil", "Erf", "Exp", "Expm1", "Floor", "Log", "Log1p", "Sqrt", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
    *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
)
_SOFTPLUS = "({0} > 0 ? {0} + log1p{f}(exp{f}(-{0})) : log1p{f}(exp{f}({0})))"
_UNIT = "smaller(larger({formula}, decltype(+{{0}})(0)), decltype(+{{0}})(1))"
# Each one's formula, and the attributes that follow its operands there, with their defaults.
FLOATS: dict[str, tuple[str, dict[str, float]]] = {
    **{op: (op.lower() + "{f}({0})", {}) for op in _IN_C},
    "Elu": ("{0} < 0 ? {1} * expm1{f}({0}) : {0}", {"alpha": 1.0}),
    "HardSigmoid": (_UNIT.format(formula="{1} * {0} + {2}"), {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": ("{0} * " + _UNIT.format(formula="{0} / 6 + 0.5f"), {}),
    "LeakyRelu": ("{0} < 0 ? {1} * {0} : {0}", {"alpha": 0.01}),
    "Mish": ("{0} * tanh{f}" + _SOFTPLUS, {}),
    "Reciprocal": ("1 / {0}", {}),
    "Round": ("rint{f}({0})", {}),
    "Rsqrt": ("1 / sqrt{f}({0})", {}),
    "Selu": ("{2} * ({0} > 0 ? {0} : {1} * expm1{f}({0}))", {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323}),
    "Sigmoid": ("1 / (1 + exp{f}(-{0}))", {}),
    "Softplus": (_SOFTPLUS, {}),
    "Softsign": ("{0} / (1 + fabs{f}({0}))", {}),
    "Swish": ("{0} / (1 + exp{f}(-{1} * {0}))", {"alpha": 1.0}),
}
NUMBERS = {
    **{"Add": "{0} + {1}", "Sub": "{0} - {1}", "Mul": "{0} * {1}", "Neg": "-{0}"},
    **{"Abs": "{0} <= 0 ? 0 - {0} : {0}", "Sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}"},
    **{"Relu": "{0} < 0 ? 0 : {0}", "PRelu": "{0} < 0 ? {1} * {0} : {0}"},
    **{"BitwiseAnd": "{0} & {1}", "BitwiseOr": "{0} | {1}", "BitwiseXor": "{0} ^ {1}", "BitwiseNot": "~{0}"},
}
TESTS = {
    **{"Equal": "{0} == {1}", "Greater": "{0} > {1}", "GreaterOrEqual": "{0} >= {1}", "IsNaN": "{0} != {0}"},
    **{"Less": "{0} < {1}", "LessOrEqual": "{0} <= {1}"},
    **{"And": "{0} && {1}", "Or": "{0} || {1}", "Xor": "{0} != {1}", "Not": "!{0}"},
}
FOLDED = {"Max": "larger({0}, {1})", "Min": "smaller({0}, {1})", "Sum": "{0} + {1}"}
# The table of activations is for floats.
IN_FLOAT64 = {
    "gelu": "{0} / 2 * (1 + erf({0} * 0.7071067811865476))",
    "gelu_tanh": "{0} / 2 * (1 + tanh(0.7978845608028654 * {0} * (1 + 0.044715 * {0} * {0})))",
    "silu": "{0} / (1 + exp(-{0}))",
}


def _of_floats(formula: str, defaults: dict[str, float], call: Call, x: Tensor) -> Tensor:
    require_kind(x, "float", "int")
    real = x if element_of(x.dtype).kind == "float" else cast(x, "float64")
    return mapped(formula, real, *(call.get(name, default) for name, default in defaults.items()))


def _of_numbers(formula: str, call: Call, *xs: Tensor) -> Tensor:
    require_kind(xs[0], "float", "int")
    return mapped(formula, *xs)


def _test(formula: str, call: Call, *xs: Tensor) -> Tensor:
    return mapped(formula, *xs, dtype="bool")


def _folded(formula: str, call: Call, *xs: Tensor) -> Tensor:
    require_kind(xs[0], "float", "int")
    if len(xs) == 1:
        return xs[0]
    return mapped(formula, _folded(formula, call, *xs[: len(xs) // 2]), _folded(formula, call, *xs[len(xs) // 2 :]))


for _op, _row in FLOATS.items():
    operator(_op)(functools.partial(_of_floats, *_row))
for _rows, _build in ((NUMBERS, _of_numbers), (TESTS, _test), (FOLDED, _folded)):
    for _op, _formula in _rows.items():
        operator(_op)(functools.partial(_build, _formula))


@operator("Activation")
def _activation(call: Call, x: Tensor) -> Tensor:
    row = find_activation(call.get("function"))
    require_kind(x, "float", *(["int"] if row.exact else []))
    if x.c_type == "float":
        return mapped(re.sub(r"\bv\b", "{0}", row.cuda), x)
    if not row.exact and row.name not in IN_FLOAT64:
        raise ValueError(f"it does not take {x.dtype}")
    return mapped(IN_FLOAT64.get(str(row.name)) or re.sub(r"\bv\b", "{0}", row.cuda).replace(".0f", ""), x)


@operator("Gelu")
def _gelu(call: Call, x: Tensor) -> Any:
    function = "gelu_tanh" if call.get("approximate") == "tanh" else "gelu"
    return _activation(Call(call.name, {"function": function}, call.shapes, call.dtype), x)


@operator("Cast", "CastLike")
def _cast(call: Call, x: Tensor) -> Tensor:
    if call.dtype == "float8_e8m0fnu" != x.dtype:
        raise ValueError(f"it does not round to {call.dtype}")
    return cast(x, call.dtype, bool(call.get("saturate", 1)))


@operator("Clip")
def _clip(call: Call, x: Tensor, *given: Tensor | None) -> Tensor:
    require_kind(x, "float", "int")
    for formula, bound in zip(("larger", "smaller"), given or (call.get("min"), call.get("max")), strict=False):
        if bound is not None:
            x = mapped(formula + "({0}, {1})", x, reshaped(bound, ()) if isinstance(bound, Tensor) else bound)
    return x


def _divisor(call: Call, x: Tensor) -> Tensor:
    """An integer is checked, as it has no infinity to show a division by zero."""
    if element_of(x.dtype).kind != "int" or x.number:
        return x
    return required(x, mapped("{0} != 0", x, dtype="bool"), f"node {call.name!r} divides an integer by zero")


@operator("Div")
def _divide(call: Call, a: Tensor, b: Tensor) -> Tensor:
    require_kind(a, "float", "int")
    return mapped("divided({0}, {1})" if element_of(a.dtype).kind == "int" else "{0} / {1}", a, _divisor(call, b))


@operator("Mod")
def _modulo(call: Call, a: Tensor, b: Tensor) -> Tensor:
    require_kind(a, "float", "int")
    rest = "left_over({0}, {1})" if element_of(a.dtype).kind == "int" else "fmod{f}({0}, {1})"
    return mapped(rest if call.get("fmod") else f"signed_like({rest}, {{1}})", a, _divisor(call, b))


@operator("Pow")
def _power(call: Call, base: Tensor, exponent: Tensor) -> Tensor:
    for operand in (base, exponent):
        require_kind(operand, "float", "int")
    if element_of(base.dtype).kind == element_of(exponent.dtype).kind == "int":
        return mapped("whole_power({0}, {1})", base, exponent)
    dtype = "float32" if base.c_type == exponent.c_type == "float" else "float64"
    return mapped("{1} == 2 ? {0} * {0} : pow{f}({0}, {1})", cast(base, dtype), cast(exponent, dtype))


@operator("BitShift")
def _shift(call: Call, x: Tensor, by: Tensor) -> Tensor:
    """A shift that is negative, or as wide as the type, leaves only what a right shift fills in."""
    require_kind(x, "int")
    is_left = call.get("direction") == "LEFT"
    shifted, beyond = ("(unsigned long long){0} << {1}", "0") if is_left else ("{0} >> {1}", "{0} < 0 ? -1 : 0")
    return mapped(f"(unsigned long long){{1}} < 8 * sizeof {{0}} ? {shifted} : {beyond}", x, by)


@operator("IsInf")
def _is_infinite(call: Call, x: Tensor) -> Tensor:
    signs = [sign for sign, name in (("", "positive"), ("-", "negative")) if call.get(f"detect_{name}", 1)]
    return mapped(" || ".join(f"{{0}} == {sign}INFINITE" for sign in signs) or "false", x, dtype="bool")


@operator("Where")
def _where(call: Call, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return mapped("{0} ? {1} : {2}", condition, a, b, dtype=a.dtype)
