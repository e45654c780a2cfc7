"""Which of a graph's constants follow its input sizes, such as positions and masks. They are computed on each run."""

from collections.abc import Callable, Sequence

import numpy as np

from gputune.core.shapes import MAX_RANK
from gputune.graph.ir import Graph, Node
from gputune.graph.sizes import Dim, Mismatch
from gputune.graph.views import RESHAPES
from gputune.plan.generated import OPERATORS

PICKING = (*RESHAPES, "Gather", "Slice", "Split", "Concat", "Cast")
HOLDING_SIZES = ("int32", "int64", "float32", "float64")
# What these give may rise and fall along a range, so neither its ends nor a few sizes inside tell all.
IRREGULAR = ("Mod", "And", "Or", "Xor", "Sin", "Cos", "Tan", "Equal", "Gather")

Fit = Callable[[tuple[int, ...]], Dim]


def varying_constants(graphs: Sequence[Graph], fit: Fit) -> set[str]:
    """The graphs are samples. Raises Mismatch if a shape or a setting could differ between them unseen."""
    graph, found, sizes, irregular = graphs[0], set[str](), set[str](), set[str]()
    for node in graph.folded if len(graphs) > 1 else ():
        if node.op not in ("Shape", "Size") and not found.intersection(node.inputs):
            continue
        made = set(filter(None, node.outputs))
        if node.op in ("Shape", "Size") or _picks_sizes(graph, node, found, sizes):
            # One that is the same in all samples has picked only sizes that are fixed.
            made = {n for n in made if not all(np.array_equal(g.constants[n], graph.constants[n]) for g in graphs)}
            sizes |= made
        elif irregular.intersection(node.inputs) or _is_irregular(graph, node, found, sizes):
            irregular |= made
        irregular |= {name for name in made - irregular if not _is_polynomial(graphs, name, fit)}
        found |= made
    for node in graph.nodes + graph.folded:
        settings = OPERATORS[node.op].settings if node.op in OPERATORS else ()
        if any(name in irregular for at, name in enumerate(node.inputs) if at in settings):
            raise Mismatch(f"node {node.name!r}: its settings come from a test, a quotient or a remainder of the sizes")
    return found


def _is_polynomial(graphs: Sequence[Graph], name: str, fit: Fit) -> bool:
    """One bend, as by Abs, Min or Div, shows at a range's ends. Two may hide each other, so each step has to fit."""
    samples = [np.asarray(graph.constants[name]) for graph in graphs]
    if any(each.shape != samples[0].shape or each.size > MAX_RANK or each.dtype.kind not in "iubf" for each in samples):
        return False
    try:
        for values in zip(*(each.reshape(-1).tolist() for each in samples), strict=True):
            if len(set(values)) > 1:
                if not all(float(value).is_integer() for value in values):
                    return False
                fit(tuple(map(int, values)))
    except Mismatch:
        return False
    return True


def _picks_sizes(graph: Graph, node: Node, varying: set[str], sizes: set[str]) -> bool:
    data = set(node.inputs if node.op == "Concat" else node.inputs[:1])
    keeps_them = node.op in PICKING and graph.values[node.outputs[0]].dtype in HOLDING_SIZES
    return keeps_them and varying.intersection(node.inputs) <= data & sizes


def _is_irregular(graph: Graph, node: Node, varying: set[str], sizes: set[str]) -> bool:
    if node.op == "Gather":
        return node.inputs[1] in varying
    if node.op == "Equal" and sizes.intersection(node.inputs):  # exporters test sizes for -1 and 1, and none passes 1
        fixed = [graph.constants[name] for name in node.inputs if name not in varying]
        return not fixed or bool((fixed[0] > 1).any())
    return node.op in IRREGULAR
