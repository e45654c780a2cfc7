"""ATen's operators in the graph's terms. A translation raises ValueError for a form that it does not cover."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from gputune.core.activation import ACTIVATIONS, activation_spelt
from gputune.core.symbols import Dim, same, varies
from gputune.graph.builder import Builder
from gputune.graph.constants import NARROW
from gputune.graph.ir import Value
from gputune.graph.operators import Dims, broadcast


class Call(SimpleNamespace):
    """An operator's arguments by name, with `x` for the first. One that its overload lacks is None."""

    op: str
    to: Builder
    results: list[Value]
    given: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        return next(iter(self.given.values())) if name == "x" else self.given.get(name)

    @property
    def shape(self) -> Dims:
        return self.results[0].shape or ()

    @property
    def type(self) -> str:
        return self.results[0].dtype or ""

    def shape_of(self, name: str) -> Dims:
        return self.to.graph.shape(name)

    def operand(self, value: Any, dtype: str | None = None, is_exact: bool = False) -> str:
        """In the result's dtype, or another. In arithmetic on 16-bit floats, a number keeps float32's precision."""
        dtype = dtype or self.type
        if isinstance(value, str):
            return self.to.cast(value, dtype)
        dtype = "float32" if is_exact and dtype in NARROW else dtype
        if varies(value):
            return self.to.cast(self.to.sizes(value, "int64"), dtype)
        with np.errstate(over="ignore"):
            return self.to.constant(np.array(value, dtype))

    def apply(self, op: str, *values: Any, **attributes: Any) -> str:
        return self.to.emit(
            op, *(self.operand(value, is_exact=True) for value in values), dtype=self.type, **attributes
        )

    def test(self, op: str, a: Any, b: Any) -> str:
        samples = (_sample(*self.to.graph.values[x]) if isinstance(x, str) else 0 if varies(x) else x for x in (a, b))
        dtype = dtype_of(torch.result_type(*samples))
        return self.to.emit(op, self.operand(a, dtype), self.operand(b, dtype), dtype="bool")

    def sliced(self, x: str, axis: int, start: Dim, end: Dim, step: Dim = 1) -> str:
        return self.to.emit("Slice", x, starts=[start], ends=[end], axes=[axis], steps=[step])


RECENT = 64  # nodes, among which a repeat is looked for
Translation = Callable[[Call], Any]
TRANSLATIONS: dict[str, Translation] = {}


def translates(names: str) -> Callable[[Translation], Translation]:
    def register(function: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def op_name(node: Any) -> str:
    """Outside ATen it has its namespace, as another library's operator may have the name of one of ATen's."""
    if node.op != "call_function":
        return ""
    name, namespace = (
        getattr(node.target, "overloadpacket", node.target).__name__,
        getattr(node.target, "namespace", ""),
    )
    return str(name if namespace == "aten" or name == "getitem" else f"{namespace or 'python'}::{name}")


def dtype_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def require(holds: Any, form: str) -> None:
    if not holds:
        raise ValueError(f"it is supported only {form}")


def _sample(shape: Any, dtype: Any) -> Any:
    return torch.empty([1] * bool(shape), dtype=getattr(torch, dtype), device="meta")


# Pointwise operators.

for (
    _op
) in "Abs Atan Ceil Cos Erf Exp Expm1 Floor Log Log1p Mish Neg Reciprocal Rsqrt Sigmoid Sin Sqrt Tan Tanh".split():  # noqa: SIM905
    translates(_op.lower())(functools.partial(lambda op, c: c.apply(op, c.x), _op))
for _name, _op in {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}.items():
    translates(_name)(functools.partial(lambda op, c: c.test(op, c.x, c.other), _op))

translates("ne")(lambda c: c.apply("Not", c.test("Equal", c.x, c.other)))
translates("isnan")(lambda c: c.to.emit("IsNaN", c.x, dtype="bool"))
translates("isinf")(lambda c: c.to.emit("IsInf", c.to.cast(c.x, "float64"), dtype="bool"))
translates("sign sgn")(lambda c: c.apply("Sub", c.test("Greater", c.x, 0), c.test("Less", c.x, 0)))
translates("hardswish")(lambda c: c.apply("HardSwish", c.x))
translates("hardsigmoid")(lambda c: c.apply("HardSigmoid", c.x, alpha=1 / 6))
translates("leaky_relu")(lambda c: c.apply("LeakyRelu", c.x, alpha=c.negative_slope))
translates("mul")(lambda c: c.apply("And" if c.type == "bool" else "Mul", c.x, c.other))
translates("pow")(lambda c: c.apply("Pow", c.x, c.exponent))
translates("remainder fmod")(lambda c: c.apply("Mod", c.x, c.other, fmod=c.op == "fmod"))
translates("maximum minimum")(lambda c: c.apply(c.op[:3].title(), c.x, c.other))
translates("_to_copy to type_as prims::convert_element_type")(lambda c: c.operand(c.x))
translates("copy")(lambda c: c.to.expanded(c.operand(c.src), c.shape))
translates("masked_fill")(lambda c: c.to.emit("Where", c.mask, c.operand(c.value), c.x, dtype=c.type))
translates("where")(lambda c: c.to.emit("Where", c.x, c.operand(c.self), c.operand(c.other), dtype=c.type))


@translates("round")
def _round(c: Call) -> str:
    require(not c.decimals, "to whole numbers")
    return c.apply("Round", c.x)


@translates("add sub rsub")
def _add(c: Call) -> str:
    a, b = (c.other, c.x) if c.op == "rsub" else (c.x, c.other)
    op = "Or" if c.type == "bool" else "Add" if c.op == "add" else "Sub"
    if c.alpha in (1, None):
        return c.apply(op, a, b)
    wide = "float32" if c.type in NARROW else c.type  # so that only the result is rounded
    scaled = c.to.emit("Mul", c.operand(b, wide), c.operand(c.alpha, wide))
    return c.operand(c.to.emit(op, c.operand(a, wide), scaled))


@translates("div true_divide floor_divide")
def _divide(c: Call) -> str:
    mode = "floor" if c.op == "floor_divide" else c.rounding_mode
    require(not mode or "int" in c.type, "with no rounding, on floats")
    if mode != "floor":
        return c.apply("Div", c.x, c.other)
    is_floor = c.to.emit("Equal", *(c.apply("Mod", c.x, c.other, fmod=kind) for kind in (0, 1)), dtype="bool")
    return c.apply("Sub", c.apply("Div", c.x, c.other), c.to.emit("Not", is_floor))


@translates(" ".join(f"{kind}_{op}" for kind in ("logical", "bitwise") for op in ("and", "or", "xor", "not")))
@translates("__and__ __or__ __xor__")
def _logic(c: Call) -> str:
    require(c.type == "bool", "on booleans")
    return c.apply(c.op.strip("_").rpartition("_")[2].title(), *c.given.values())


@translates(" ".join(op for row in ACTIVATIONS.values() for op in row.aten) + " clip clamp_min clamp_max")
def _activation(c: Call) -> str:
    if function := activation_spelt(lambda row: row.aten, c.op, c.given):
        return c.apply("Activation", c.x, function=function)
    x = c.operand(c.x)
    for op, bound in (("Max", c.given.get("min", c.min_val)), ("Min", c.given.get("max", c.max_val))):
        x = x if bound is None else c.to.emit(op, x, c.operand(bound))
    return x


# Moves.

translates("view _unsafe_view reshape flatten unflatten squeeze unsqueeze view_as reshape_as")(
    lambda c: c.to.reshaped(c.x, c.shape)
)
translates("alias detach clone contiguous lift_fresh_copy")(lambda c: c.x)
translates("expand expand_as broadcast_to")(lambda c: c.to.expanded(c.x, c.shape))
translates("permute")(lambda c: c.to.emit("Transpose", c.x, perm=[axis % len(c.shape) for axis in c.dims]))
translates("narrow")(lambda c: c.sliced(c.x, c.dim, c.start, c.start + c.length or c.shape_of(c.x)[c.dim]))
translates("embedding")(lambda c: c.to.emit("Gather", c.weight, c.indices, wraps=False))
translates("gather")(lambda c: c.to.emit("GatherElements", c.x, c.index, axis=c.dim, wraps=False))
translates("tril triu")(lambda c: c.to.emit("Trilu", c.x, c.operand(c.diagonal, "int64"), upper=c.op == "triu"))


@translates("dropout feature_dropout")
def _dropout(c: Call) -> Any:
    require(not c.train, "in evaluation mode")
    return c.x


@translates("transpose t mT")
def _transpose(c: Call) -> Any:
    if len(order := list(range(len(c.shape)))) < 2:
        return c.x
    a, b = c.given.get("dim0", -2), c.given.get("dim1", -1)
    order[a], order[b] = order[b], order[a]
    return c.to.emit("Transpose", c.x, perm=order)


@translates("slice")
def _slice(c: Call) -> Any:
    size = c.shape_of(c.x)[c.dim]
    return (
        c.x if c.shape[c.dim] == size else c.sliced(c.x, c.dim, c.start or 0, size if c.end is None else c.end, c.step)
    )


@translates("select")
def _select(c: Call) -> str:
    return c.to.reshaped(c.sliced(c.x, c.dim, c.index, c.index + 1 or c.shape_of(c.x)[c.dim]), c.shape)


@translates("flip")
def _flip(c: Call) -> Any:
    return functools.reduce(lambda x, axis: c.sliced(x, axis, -1, -1 - c.shape[axis], -1), c.dims, c.x)


@translates("split split_with_sizes chunk unbind")
def _pieces(c: Call) -> list[str]:
    shapes = [value.shape or () for value in c.results]
    edges = itertools.accumulate((1 if c.op == "unbind" else shape[c.dim] for shape in shapes), initial=0)
    cut = (c.sliced(c.x, c.dim, *ends) for ends in itertools.pairwise(edges))
    return list(map(c.to.reshaped, cut, shapes))


@translates("cat concat concatenate")
def _concatenate(c: Call, parts: Sequence[str] = ()) -> str:
    names = [c.operand(name) for name in parts or c.x if 0 not in c.shape_of(name)]
    return c.to.emit("Concat", *names, axis=c.dim) if names[1:] else names[0]


@translates("slice_scatter select_scatter")
def _overwrite(c: Call) -> str:
    require(c.step in (1, None), "with a step of 1")
    size, source, start = c.shape[c.dim], c.src, c.given.get("index", c.start or 0)
    if c.op == "select_scatter":
        source = c.to.emit("Unsqueeze", source, axes=[c.dim])
    before = c.sliced(c.x, c.dim, 0, start)
    after = c.sliced(c.x, c.dim, c.shape_of(before)[c.dim] + c.shape_of(source)[c.dim], size)
    return _concatenate(c, [before, source, after])  # type: ignore[call-arg,no-any-return]


@translates("repeat")
def _repeat(c: Call) -> str:
    own = c.shape_of(c.x)
    return c.to.emit("Tile", c.to.reshaped(c.x, [1] * (len(c.repeats) - len(own)) + list(own)), repeats=c.repeats)


@translates("pad constant_pad_nd")
def _pad(c: Call) -> str:
    mode = {"replicate": "edge", "circular": "wrap"}.get(c.mode, c.mode or "constant")
    axes = [-1 - at for at in range(len(c.pad) // 2)]
    return c.to.emit("Pad", c.x, c.operand(c.value or 0), pads=[*c.pad[::2], *c.pad[1::2]], axes=axes, mode=mode)


@translates("index_select")
def _index_select(c: Call) -> str:
    """Layers that reorder one input alike share the result, and so can be joined."""
    inputs, settings = [c.x, c.index], {"axis": c.dim, "wraps": False}
    for node in c.to.graph.nodes[-RECENT:]:
        if (node.op, node.inputs) == ("Gather", inputs) and settings.items() <= node.attributes.items():
            return c.to.reshaped(node.outputs[0], c.shape)
    return c.to.reshaped(c.to.emit("Gather", *inputs, **settings), c.shape)


@translates("index _unsafe_index")
def _index(c: Call) -> str:
    to, axes = c.to, [axis for axis, index in enumerate(c.indices) if index is not None]
    require(all(to.graph.values[c.indices[axis]].dtype in ("int32", "int64") for axis in axes), "with integers")
    if not axes[1:]:
        return to.emit("Gather", c.x, c.indices[axes[0]], axis=axes[0])
    shape = broadcast(*(c.shape_of(c.indices[axis]) for axis in axes))
    columns = (to.reshaped(to.expanded(to.cast(c.indices[axis], "int64"), shape), (*shape, 1)) for axis in axes)
    first = to.emit("Transpose", c.x, perm=[*axes, *(at for at in range(len(c.shape_of(c.x))) if at not in axes)])
    taken = to.emit("GatherND", first, to.emit("Concat", *columns, axis=-1))
    # Indices side by side put their axes in the place of those that they index.
    rest, skipped = range(len(shape), len(c.shape)), axes[0] * (axes[-1] - axes[0] < len(axes))
    return to.emit("Transpose", taken, perm=[*rest[:skipped], *range(len(shape)), *rest[skipped:]])


@translates("zeros ones full scalar_tensor zeros_like ones_like full_like new_zeros new_ones new_full fill")
def _fill(c: Call) -> str:
    value = 0 if "zeros" in c.op else 1 if "ones" in c.op else c.given.get("fill_value", c.given.get("value", c.x))
    return c.to.expanded(c.operand(value), c.shape)


@translates("arange")
def _count(c: Call) -> str:
    counted = c.to.emit("Range", dtype="int64", start=0, limit=c.shape[0], delta=1)
    dtype = "float64" if any(isinstance(each, float) for each in (c.start, c.step)) else "int64"
    counted = c.to.cast(counted, dtype)
    for op, value, neutral in (("Mul", c.step, 1), ("Add", c.start, 0)):
        counted = counted if value in (neutral, None) else c.to.emit(op, counted, c.operand(value, dtype))
    return c.operand(counted)


# Reductions and norms.

REDUCTIONS = {"sum": "Sum", "mean": "Mean", "prod": "Prod", "amax": "Max", "amin": "Min", "logsumexp": "LogSumExp"}
REDUCTIONS |= {"any": "Max", "all": "Min"}


def _axes(c: Call) -> list[int]:
    return [c.dim] if isinstance(c.dim, int) else list(c.dim or range(len(c.shape_of(c.x))))


@translates(" ".join(REDUCTIONS))
def _reduce(c: Call) -> str:
    x = c.to.cast(c.x, "bool" if c.op in ("any", "all") else c.type)
    return c.operand(c.to.emit(f"Reduce{REDUCTIONS[c.op]}", x, axes=_axes(c), keepdims=bool(c.keepdim)))


@translates("max min argmax argmin")
def _extreme(c: Call) -> Any:
    kind = c.op[-3:].title()
    if c.other is not None:
        return c.apply(kind, c.x, c.other)
    x = c.x if c.dim is not None else c.to.reshaped(c.x, [math.prod(c.shape_of(c.x))])
    values = c.to.reshaped(c.to.emit(f"Reduce{kind}", x, axes=[c.dim or 0]), c.shape)
    places = c.to.reshaped(c.to.emit(f"Arg{kind}", x, axis=c.dim or 0, dtype="int64"), c.shape)
    return places if c.op.startswith("arg") else [values, places] if c.results[1:] else values


@translates("var var_mean")
def _variance(c: Call) -> Any:
    to, x, axes = c.to, c.to.cast(c.x, "float32" if c.type in NARROW else c.type), _axes(c)
    correction = c.given.get("unbiased", 1 if c.correction is None else c.correction)
    require(correction == int(correction), "with a whole correction")
    count = max(0, math.prod(c.shape_of(x)[axis] for axis in axes) - int(correction))
    mean = to.emit("ReduceMean", x, axes=axes)
    squares = to.emit("ReduceSumSquare", to.emit("Sub", x, mean), axes=axes)
    variance = to.emit("Div", squares, c.operand(count, to.graph.values[x].dtype))
    results = [to.reshaped(c.operand(each), c.shape) for each in (variance, mean)]
    return results if c.op == "var_mean" else results[0]


translates("cumsum")(lambda c: c.apply("CumSum", c.x, axis=c.dim))
translates("softmax _softmax")(lambda c: c.apply("Softmax", c.x, axis=c.dim))
translates("log_softmax _log_softmax")(lambda c: c.apply("LogSoftmax", c.x, axis=c.dim))


@translates("layer_norm rms_norm")
def _norm(c: Call) -> str:
    require(c.eps is not None or c.type == "float32", "with an eps")  # elsewhere, whose epsilon it is has changed
    settings = {"axis": -len(c.normalized_shape), "epsilon": torch.finfo(torch.float32).eps if c.eps is None else c.eps}
    if c.op == "rms_norm":
        return c.to.emit("RMSNormalization", c.x, c.weight or "", dtype=c.type, **settings)
    return c.to.emit("LayerNormalization", c.x, c.weight or "", c.bias or "", dtype=c.type, **settings)


@translates("group_norm instance_norm")
def _group_norm(c: Call) -> str:
    require(not c.running_mean, "with no running statistics")
    is_mixed = any(name and c.to.graph.values[name].dtype != c.type for name in (c.weight, c.bias))
    groups, wide = c.num_groups or c.shape[1], "float32" if is_mixed and c.type in NARROW else c.type
    x = c.to.reshaped(c.to.cast(c.x, wide), (c.shape[0], groups, math.prod(c.shape[1:]) // groups))
    x = c.to.reshaped(c.to.emit("InstanceNormalization", x, epsilon=c.eps), c.shape)
    for op, name in (("Mul", c.weight), ("Add", c.bias)):
        x = c.to.emit(op, x, c.to.reshaped(c.to.cast(name, wide), (c.shape[1], *[1] * len(c.shape[2:])))) if name else x
    return c.operand(x)


@translates("batch_norm _native_batch_norm_legit_no_training")
def _batch_norm(c: Call) -> Any:
    require(not c.training, "in evaluation mode")
    gain, offset = (
        name or c.to.constant(np.full(c.shape[1], n, "float32")) for name, n in ((c.weight, 1), (c.bias, 0))
    )
    result = c.to.emit("BatchNormalization", c.x, gain, offset, c.running_mean, c.running_var, epsilon=c.eps)
    return [result] if c.results[1:] else result


# Products and windows.

translates("linear")(lambda c: c.to.emit("Dense", c.x, c.weight, c.bias or ""))


@translates("matmul mm bmm addmm")
def _product(c: Call) -> str:
    require(c.alpha in (1, None) and c.beta in (1, None), "with no alpha or beta")
    graph, a, b = c.to.graph, c.mat1 or c.x, c.other or c.mat2
    is_dense, added = graph.is_weight(b) and len(c.shape_of(b)) == 2, c.x if c.op == "addmm" else ""
    if is_dense and (not added or (graph.is_weight(added) and same(c.shape_of(added), c.shape[-1:]))):
        return c.to.emit("Dense", a, c.to.swapped(b), added)
    require(not added or c.type != "float16", "with a weight and a bias, in float16")  # the product alone may overflow
    product = c.to.emit("Dense", a, c.to.swapped(b)) if is_dense else c.to.emit("MatMul", a, b)
    return c.to.emit("Add", product, added) if added else product


@translates("scaled_dot_product_attention")
def _attention(c: Call) -> str:
    require(not c.dropout_p, "with no dropout")
    q, k, v = (c.to.reshaped(x, (1, 1, *c.shape_of(x))[-max(4, len(c.shape)) :]) for x in (c.x, c.key, c.value))
    return c.to.reshaped(c.to.emit("Attention", q, k, v, c.attn_mask or "", causal=c.is_causal, scale=c.scale), c.shape)


def _window(c: Call, rank: int) -> dict[str, Any]:
    def each(setting: Any) -> list[int]:
        return (list(setting) * rank)[:rank]

    settings = {"strides": each(c.stride or c.kernel_size), "dilations": each(c.dilation or [1])}
    if isinstance(c.padding, str):
        return settings | {"auto_pad": "SAME_UPPER" if c.padding == "same" else "VALID"}
    return settings | {"pads": each(c.padding) * 2, "output_padding": each(c.output_padding or [0])}


@translates("conv1d conv2d conv_transpose1d conv_transpose2d")
def _convolution(c: Call) -> str:
    require(len(c.shape) == int(c.op[-2]) + 2, "on batches")
    op = "ConvTranspose" if "transpose" in c.op else "Conv"
    result = c.to.emit(op, c.x, c.weight, c.bias or "", group=c.groups, **_window(c, len(c.shape) - 2))
    if result not in c.to.graph.constants:
        c.to.convolution(node := c.to.graph.nodes.pop())
        c.to.graph.nodes.append(node)  # after those that rearrange its weight
    return result


@translates("max_pool2d max_pool2d_with_indices avg_pool2d")
def _pooling(c: Call) -> Any:
    require(len(c.shape) == 4 and c.divisor_override is None, "on batches, with the usual divisor")
    settings = {"kernel_shape": (c.kernel_size * 2)[:2], "ceil_mode": c.ceil_mode, **_window(c, 2)}
    result = c.to.emit(
        "MaxPool" if "max" in c.op else "AveragePool", c.x, count_include_pad=c.count_include_pad, **settings
    )
    return [result] if c.results[1:] else result


@translates("adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d")
def _adaptive_pooling(c: Call) -> Any:
    require(len(c.shape) == 4, "on batches")
    op = "MaxPool" if "max" in c.op else "AveragePool"
    if c.shape[2:] == (1, 1):
        result = c.to.emit(f"Global{op}", c.x)
    else:
        sizes = list(zip(c.shape_of(c.x)[2:], c.shape[2:], strict=True))
        require(not any(size % count for size, count in sizes), "with windows of one size")
        window = [int(size // count) for size, count in sizes]
        result = c.to.emit(op, c.x, kernel_shape=window, strides=window)
    return [result] if c.results[1:] else result
