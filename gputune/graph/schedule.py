"""What has to run for a graph's outputs: its layers, and the nodes that they leave, in order."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from gputune.core.dtype import DTYPES
from gputune.core.workload import Array
from gputune.graph.ir import Graph, Node
from gputune.graph.layer import Layer
from gputune.graph.operand import Operand
from gputune.graph.projection_layer import ProjectionLayer
from gputune.templates.ops.dense import Dense
from gputune.templates.ops.matmul import Matmul

Step = Layer | Node
FAINT = 2**-5  # so far below the normal range, a float16 is rounded by about 1%


def reads(graph: Graph, step: Step) -> list[str]:
    if isinstance(step, Node):
        return list(filter(None, step.inputs))
    return [operand.name for operand in step.operands(graph).values()]


def writes(step: Step) -> list[str]:
    return list(filter(None, step.outputs)) if isinstance(step, Node) else [step.output, *step.derived, *step.updates]


def schedule(graph: Graph, layers: Sequence[Layer], given: Collection[str] = ()) -> list[Step]:
    """It leaves out what only leads to constants, or to values that are `given`."""
    places = {layer.nodes[-1]: layer for layer in layers}
    covered = {node for layer in layers for node in layer.covered}
    made = {layer.made for layer in layers}
    waiting: list[Step] = [places.get(node, node) for node in graph.nodes if node in places or node not in covered]
    steps, needed = [], {*graph.outputs, *(node.outputs[0] for node in graph.cache_writes if not given)}
    while waiting:
        step = waiting.pop()
        wanted = [name for name in writes(step) if name in needed and name not in given and not graph.is_constant(name)]
        # A foreign node that nothing reads is there for its effect.
        if wanted or (isinstance(step, Node) and step.note and not given and not any(map(graph.is_read, step.outputs))):
            steps.append(step)
            needed.update(names := reads(graph, step))
            waiting += [node for name in names if name not in made for node in graph.recipes.get(name, ())]
    return steps[::-1]


def runnable(graph: Graph, layer: Layer) -> list[Layer]:
    """The layer itself, or else its bare products, which read their weights where those lie.

    That is where it would need a copy of weights that may change, or one that their dtype cannot hold. Weights that
    come quantized are not copied, nor those that a decoder's other steps read one by one.
    """
    is_constant = all(map(graph.is_constant, layer.weight_names(graph)))
    if isinstance(layer, ProjectionLayer):
        runs = all(runnable(graph, part) == [part] for part in layer.parts)
    elif layer.parts and (layer.format or graph.cache_writes):
        runs = False
    else:
        runs = _fits(graph, layer) if is_constant else not layer.needs_copies(graph) and not _as_matmul(graph, layer)
    if runs:
        return [layer]
    if layer.parts:
        parts = [each for part in layer.parts for each in runnable(graph, part)]
    else:
        bare = Layer([layer.head])
        parts = [bare if is_constant else _as_matmul(graph, bare) or bare]
    return [replace(part, whole=layer, precision=layer.precision) for part in parts]


def _as_matmul(graph: Graph, layer: Layer) -> Layer | None:
    """For a dense layer whose weight lies as depth × features, as GPT-2's do."""
    turning = graph.producer(layer.head.inputs[1], "Transpose") if layer.head.op == "Dense" else None
    if turning is None or layer.bias or layer.format or graph.producer(turning.inputs[0], "Transpose"):
        return None
    dense = Layer([layer.head]).workload(graph)
    assert isinstance(dense, Dense)
    x = Operand.of(graph, layer.head.inputs[0]).reshaped((dense.rows, dense.depth))
    w = Operand.of(graph, turning.inputs[0])
    return Layer([layer.head], given=Matmul(x.shape, w.shape, dense.dtype), sources={"x": x, "w": w})


def _fits(graph: Graph, layer: Layer) -> bool:
    """Whether its folded parameters stay within a narrow dtype's normal range."""
    dtype = graph.values[layer.output].dtype or ""
    if layer.parts or not layer.folded or not DTYPES[dtype].is_narrow:
        return all(_fits(graph, part) for part in layer.parts)
    folded = layer.exact_parameters(graph)
    bias_fits = np.abs(folded.get("bias", 0)).max() <= float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
    return bool(bias_fits) and survives_rounding(graph.numbers(layer.head.inputs[1]), folded["w"], dtype)


def survives_rounding(weight: Array, scaled: Array, dtype: str) -> bool:
    """Whether the dtype holds the scaled weight: nothing overflows, and neither it nor a channel of it fades away."""
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    before, after = (np.abs(np.atleast_1d(each)) for each in (weight, scaled))
    fits = after.max() <= float(limits.max)
    before, after = (each.reshape(len(each), -1).mean(1) for each in (before, after))
    # Training leaves some channels with next to no weights, and those have nothing to lose.
    faded = (before > before.mean() * FAINT) & (after > 0) & (after < float(limits.tiny) * FAINT)
    return bool(fits and not 0 < after.mean() < float(limits.tiny) and not faded.any())
