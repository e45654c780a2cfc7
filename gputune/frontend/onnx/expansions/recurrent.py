"""LSTM, GRU and RNN: one dense layer over all the steps' inputs, and then the recurrence."""

from gputune.core.symbols import same
from gputune.frontend.onnx.expansions.call import Call, Unsupported, expansion
from gputune.graph.operators import GATES

USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}  # activations
MOST_HIDDEN = 2048  # a block keeps the state and the gates in 48 KiB


@expansion(*GATES)
def _recurrent(c: Call, x: str, w: str, r: str, *optional: str) -> list[str]:
    to, cell, (bias, lengths, *states, peepholes) = c.to, c.node.op, [*optional, *[""] * 5][:5]
    x, *states = (name and to.transposed(name, [1, 0, 2]) if c.get("layout") else name for name in (x, *states))
    (steps, batch, depth), hidden = to.graph.shape(x), int(to.graph.shape(r)[-1])
    ways, width = 1 + (c.get("direction") == "bidirectional"), GATES[cell] * hidden
    shapes = [(ways, width, depth), (ways, width, hidden), (ways, 2 * width), (batch,), *[(ways, batch, hidden)] * 2]
    for name, shape in zip((w, r, bias, lengths, *states, peepholes), (*shapes, (ways, 3 * hidden)), strict=True):
        if name and not same(to.graph.shape(name), shape):
            raise ValueError(f"an input has the shape {list(to.graph.shape(name))}, not {list(shape)}")
    if hidden > MOST_HIDDEN:
        raise Unsupported(f"its hidden size is past the limit of {MOST_HIDDEN}")
    settings = {"cell": cell, "activations": _activations(c, ways), "reversed": c.get("direction") == "reverse"}

    gates = to.emit("Dense", x, to.reshaped(w, (ways * width, depth)))
    if bias:
        gates = to.emit("Add", gates, to.reshaped(to.sliced(bias, 1, 0, width), (ways * width,)))
    if lengths:
        lengths = to.cast(lengths, "int64")
        lengths = to.required(lengths, to.within(lengths, to.scalar(steps + 1)), "got a length outside its sequences")
    others = (to.swapped(r), bias and to.sliced(bias, 1, width, 2 * width), *states, peepholes)
    operands = (name and to.cast(name, "float32") for name in (gates, *others))
    rows = to.emit("Recurrence", *operands, lengths, resets_last=bool(c.get("linear_before_reset")), **settings)

    rows = to.cast(rows, c.dtype)
    last = [to.reshaped(to.sliced(rows, 2, at, at + 1), (batch, ways, hidden)) for at in (0, 1)]
    orders = ([0, 2, 1, 3], [0, 1, 2]) if c.get("layout") else ([2, 1, 0, 3], [1, 0, 2])
    return [to.transposed(to.sliced(rows, 2, 2, steps + 2), orders[0]), *(to.transposed(h, orders[1]) for h in last)]


def _activations(c: Call, ways: int) -> list[str]:
    usual = USUAL[c.node.op]
    names = [name.decode().capitalize() for name in c.get("activations", ())] or usual * ways
    if c.get("clip") is not None or c.get("input_forget"):
        raise Unsupported("clip and input_forget are not supported")
    if not {"Sigmoid", "Tanh", "Relu"}.issuperset(names) or names[: len(usual) * ways] != names[: len(usual)] * ways:
        raise Unsupported("its activations must be Sigmoid, Tanh or Relu, and the same in both directions")
    return names[: len(usual)]
