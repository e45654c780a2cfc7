"""The PyTorch operators that attention and norms are made of, in the graph's terms."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

PIECES = ("split", "split_with_sizes", "chunk", "unbind")
UNARY = {"sqrt": "Sqrt", "rsqrt": "Rsqrt", "reciprocal": "Reciprocal", "tanh": "Tanh", "isnan": "IsNaN"}
UNARY |= {"expand": "Expand", "expand_as": "Expand", "clone": "Identity", "alias": "Identity", "detach": "Identity"}


class Described(NamedTuple):
    op: str
    operands: tuple[Any, ...]  # nodes, numbers, or None for one that is left out
    attributes: Mapping[str, Any] = {}


def op_name(node: Any) -> str:
    return str(getattr(node.target, "overloadpacket", node.target).__name__) if node.op == "call_function" else ""


def arguments(node: Any) -> dict[str, Any]:
    """By name, with the defaults filled in."""
    parameters = node.target._schema.arguments if hasattr(node.target, "_schema") else []
    given = dict(zip((parameter.name for parameter in parameters), node.args, strict=False))
    return {parameter.name: parameter.default_value for parameter in parameters} | given | dict(node.kwargs)


def is_taken_apart(node: Any) -> bool:
    """Each of its pieces is described as a slice of its input."""
    pieces = node.meta.get("val")
    if op_name(node) not in PIECES or not all(user.target is operator.getitem for user in node.users):
        return False
    return all(isinstance(size, int) for piece in pieces for size in piece.shape)


def describe(node: Any) -> Described | None:
    op, given, result = op_name(node), arguments(node), node.meta.get("val")
    if not isinstance(result, torch.Tensor):
        return None
    if op == "getitem":
        return _piece(node.args[0], node.args[1]) if is_taken_apart(node.args[0]) else None
    x = node.args[0] if node.args else None
    if not isinstance(x, torch.fx.Node) or not isinstance(before := x.meta.get("val"), torch.Tensor):
        return None
    if op in UNARY:
        return Described(UNARY[op], (x,))
    if op in ("_to_copy", "to", "type_as") and before.device == result.device and before.layout == result.layout:
        return Described("Cast", (x,))
    return _moving(op, x, before.ndim, given) or (_computing(op, x, given) if result.is_floating_point() else None)


def _piece(whole: Any, index: int) -> Described:
    axis, pieces = arguments(whole)["dim"], whole.meta["val"]
    sizes = [1 if op_name(whole) == "unbind" else piece.shape[axis] for piece in pieces]
    return _slice(whole.args[0], axis, sum(sizes[:index]), sum(sizes[:index]) + sizes[index])


def _slice(x: Any, axis: int, start: Any, end: Any) -> Described:
    return Described("Slice", (x,), {"starts": [start or 0], "ends": [end], "axes": [axis]})


def _moving(op: str, x: Any, rank: int, given: Mapping[str, Any]) -> Described | None:
    if not rank or sum(isinstance(leaf, torch.fx.Node) for leaf in torch.utils._pytree.tree_leaves(dict(given))) > 1:
        return None  # a size or an index that depends on the data
    if op == "permute":
        return Described("Transpose", (x,), {"perm": [axis % rank for axis in given["dims"]]})
    if op == "transpose" or (op in ("t", "mT") and rank > 1):
        order, a, b = list(range(rank)), given.get("dim0", -2), given.get("dim1", -1)
        order[a], order[b] = order[b], order[a]
        return Described("Transpose", (x,), {"perm": order})
    if op == "select":
        return _slice(x, given["dim"], given["index"], given["index"] + 1 or None)
    if op == "slice" and given["step"] == 1:
        return _slice(x, given["dim"], given["start"], given["end"])
    if op == "repeat_interleave" and isinstance(given["repeats"], int) and given.get("dim") is not None:
        return Described("Repeat", (x,), {"axis": given["dim"]})
    return None


def _computing(op: str, x: Any, given: Mapping[str, Any]) -> Described | None:
    if op in ("matmul", "mm", "bmm"):
        return Described("MatMul", (x, given.get("other", given.get("mat2"))))
    if op == "scaled_dot_product_attention" and not given["dropout_p"]:
        operands = (x, given["key"], given["value"], given["attn_mask"])
        return Described("Attention", operands, {"causal": given["is_causal"], "scale": given["scale"]})
    if op in ("softmax", "_softmax"):
        return Described("Softmax", (x,), {"axis": given["dim"]})
    if op in ("layer_norm", "rms_norm"):
        if given["eps"] is None and x.meta["val"].dtype != torch.float32:
            return None  # the default is some type's epsilon, and only here is there no doubt which
        eps = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
        attributes = {"axis": -len(given["normalized_shape"]), "epsilon": eps}
        if op == "rms_norm":
            return Described("RMSNormalization", (x, given["weight"]), attributes)
        return Described("LayerNormalization", (x, given["weight"], given["bias"]), attributes)
    if op == "mean" and given.get("keepdim") and len(given["dim"] or ()) == 1:
        return Described("ReduceMean", (x,), {"axes": given["dim"]})
    if op in ("pow", "square"):
        return Described("Pow", (x, given.get("exponent", 2)))
    if op == "sub" and given["alpha"] == 1:
        return Described("Sub", (x, given["other"]))
    if op == "where":
        return Described("Where", (x, given["self"], given["other"]))
    if op == "masked_fill":
        return Described("Where", (given["mask"], given["value"], x))
    return None
