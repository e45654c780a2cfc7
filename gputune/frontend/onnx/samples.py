"""Runs a float32 model on sample inputs, to find what would overflow a narrow dtype and how much rounding costs.

ONNX Runtime does that on the CPU, so tuning and exporting come to the same layers, on any machine.
"""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from gputune.core.dtype import DTYPES, FLOAT32, dtype_name
from gputune.core.errors import Error, InputError, shown
from gputune.core.symbols import around
from gputune.core.workload import Array
from gputune.frontend.onnx.decoder import TOKENS
from gputune.frontend.onnx.file import blaming, import_onnx
from gputune.frontend.onnx.lowering import SMALL
from gputune.frontend.onnx.model import OnnxModel
from gputune.graph.ir import Graph, Node
from gputune.graph.narrowing import Narrowing
from gputune.graph.passes.fusion import fuse
from gputune.graph.passes.magnitudes import PRODUCTS, peak_of
from gputune.graph.schedule import schedule, writes

Sample = Mapping[str, Array]
MULTIPLYING = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "Attention")

log = logging.getLogger("gputune")


def narrowing_of(model: OnnxModel, dtype: Any, samples: Sequence[Sample] | None) -> Narrowing | None:
    """It logs what the samples show."""
    narrowing = None if dtype is None else Narrowing(dtype_name(dtype))
    if samples is None:
        return narrowing
    if narrowing is None or narrowing.dtype == FLOAT32.name:
        raise InputError("samples are for running a float32 model in 16 bits; give dtype float16 too")
    if not isinstance(samples, Sequence) or not samples or not all(isinstance(each, Mapping) for each in samples):
        raise InputError(f"samples must be a list of one or more dicts of arrays by input, not {shown(samples)}")
    feeds = [_checked(model, sample, f"sample {number}") for number, sample in enumerate(samples, 1)]
    sizes = model.sizes({name: feeds[0][name].shape for name in model.input_names})
    lowest = [low for low, _ in sizes.bounds]
    graph = around(sizes.labels, sizes.bounds, lowest, lambda scope: model.graph(sizes.shapes(scope.sizes), scope))[1]
    if narrowing.applied(graph) is graph:
        raise InputError(f"samples are for a float32 model, and {model.path} is in {narrowing.dtype} already")
    expected, peaks = _measured(model, graph, feeds)
    narrowing = narrowing._replace(peaks=peaks)
    _report(model, narrowing.applied(graph), narrowing.dtype, feeds, expected)
    return narrowing


def _checked(model: OnnxModel, sample: Sample, label: str) -> dict[str, Array]:
    """With an empty past, where the model keeps that itself."""
    if set(sample) != set(model.input_names):
        raise InputError(f"{label} must have the inputs {model.input_names}, not {shown(list(sample))}")
    helper, feed = import_onnx().helper, dict(sample)
    for name, port in model.inputs.items():
        dtype = helper.tensor_dtype_to_np_dtype(port.tensor_type.elem_type)
        if name not in sample:
            feed[name] = zero_past(model, name, sample, 0)
        elif not isinstance(array := sample[name], np.ndarray | np.generic) or array.dtype != dtype:
            found = array.dtype if isinstance(array, np.ndarray | np.generic) else f"a {type(array).__name__}"
            raise InputError(f"{label}: input {name!r} must be a NumPy array of {dtype}, not {found}")
        elif dtype.kind == "f" and np.isnan(array).any():
            raise InputError(f"{label}: input {name!r} holds a NaN")
        else:
            feed[name] = np.asarray(array)
            with blaming(label):
                model.input_shapes({each: np.shape(sample[each]) for each in model.input_names})
    return feed


def zero_past(model: OnnxModel, name: str, sample: Sample, tokens: int) -> Array:
    """For an input that is a decoder's cache."""
    assert model.decoder
    tensor = model.inputs[name].tensor_type
    shape = [dim.dim_value or len(sample[model.decoder.tokens]) for dim in tensor.shape.dim]
    dtype = import_onnx().helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return np.zeros((*shape[:TOKENS], tokens, shape[-1]), dtype)


def _label(node: Any) -> str:
    return str(node.name or node.output[0])


def _measured(model: OnnxModel, graph: Graph, feeds: Sequence[Sample]) -> tuple[list[list[Array]], dict[str, float]]:
    """Each sample's outputs, and the largest finite number that each input and node has."""
    floats = {node.name for node in graph.nodes if graph.values[node.outputs[0]].dtype == FLOAT32.name}
    copy, watched = ModelCopy(model), []
    for node in model.proto.graph.node:
        copy.nodes.append(node)
        for name in filter(None, node.output if _label(node) in floats else ()):
            size = copy.add("Abs", copy.add("Cast", name, to=copy.onnx.TensorProto.FLOAT))
            finite = copy.add("Where", copy.add("Less", size, copy.number(math.inf)), size, copy.number(0))
            watched.append((_label(node), copy.add("ReduceMax", finite)))
    results, count = copy.run([*model.output_names, *(name for _, name in watched)], feeds), len(model.output_names)
    peaks: dict[str, float] = {}
    for feed, arrays in zip(feeds, results, strict=True):
        for label, array in (*feed.items(), *zip((label for label, _ in watched), arrays[count:], strict=True)):
            if array.dtype == np.float32:
                peaks[label] = max(peaks.get(label, 0), peak_of(array))
    return [arrays[:count] for arrays in results], peaks


def _report(model: OnnxModel, graph: Graph, dtype: str, feeds: Sequence[Sample], expected: Sequence[Any]) -> None:
    steps = schedule(graph, layers := fuse(graph))
    if kept := [layer.head.name for layer in layers if graph.values[layer.output].dtype == FLOAT32.name]:
        log.warning("%d of %d layers stay in float32: %s.", len(kept), len(layers), ", ".join(kept))
    narrow = {name: node for node in graph.nodes for name in node.outputs if name and graph.values[name].dtype == dtype}
    stored = {name: narrow[name] for step in steps for name in writes(step) if name in narrow}
    products = {node.name for node in narrow.values() if node.op in (*PRODUCTS, "Attention")}
    results = _rounding(model, dtype, stored, products).run(model.output_names, feeds)
    for at, name in enumerate(model.output_names):
        pairs = [(got[at], wanted[at]) for got, wanted in zip(results, expected, strict=True)]
        log.warning("Estimated error of %r in %s: %s.", name, dtype, _error(pairs))


def _rounding(model: OnnxModel, dtype: str, stored: Mapping[str, Node], products: Collection[str]) -> "ModelCopy":
    """The model, rounding the products' operands and the values that kernels store."""
    copy = ModelCopy(model)
    named = {name for node in model.proto.graph.node for name in node.output}
    unnamed = {node.name for name, node in stored.items() if name not in named}
    for given in model.proto.graph.node:
        (node := copy.onnx.NodeProto()).CopyFrom(given)
        if node.op_type in MULTIPLYING and _label(node) in products:
            node.input[:2] = [copy.rounded(name, dtype) for name in node.input[:2]]
        copy.nodes.append(node)
        if given.output[0] in stored or (given.op_type in MULTIPLYING and _label(given) in unnamed):
            node.output[0] = f"{given.output[0]} before rounding"
            copy.rounded(node.output[0], dtype)
            copy.nodes[-1].output[0] = given.output[0]
    return copy


def _error(pairs: Sequence[tuple[Array, Array]]) -> str:
    if any(got.shape != wanted.shape for got, wanted in pairs):
        return "its shape differs"
    got, wanted = (np.concatenate([each.ravel() for each in side]) for side in zip(*pairs, strict=True))
    differs = (got != wanted) & ((got == got) | (wanted == wanted))
    if wanted.dtype.kind != "f":
        return f"{differs.sum()} of {differs.size} elements differ"
    error = np.abs(got[differs].astype(np.float64) - wanted[differs]).max(initial=0)
    return f"up to {error:.2g}, where its float32 values reach {peak_of(wanted):.3g}"


class ModelCopy:
    """Of a model, with other nodes. Its weights are passed like inputs, as a serialised model ends at 2 GiB."""

    def __init__(self, model: OnnxModel) -> None:
        self.onnx, self._model = import_onnx(), model
        self.nodes: list[Any] = []

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(self.onnx.helper.make_node(op, inputs, [name := f"gputune {len(self.nodes)}"], **attributes))
        return name

    def number(self, value: float) -> str:
        return self.add("Constant", value=self.onnx.numpy_helper.from_array(np.array(value, np.float32)))

    def rounded(self, name: str, dtype: str) -> str:
        """To the dtype's digits, by Veltkamp's splitting. What does not fit its range has stayed in float32."""
        spread = self.add("Mul", name, self.number(DTYPES[dtype].epsilon / FLOAT32.epsilon + 1))
        short = self.add("Sub", spread, self.add("Sub", spread, name))
        return self.add("Where", self.add("IsNaN", short), name, short)

    def run(self, outputs: Sequence[str], feeds: Sequence[Sample]) -> list[list[Array]]:
        try:
            import onnxruntime
        except ImportError as error:
            raise Error("samples and --compare need ONNX Runtime: pip install onnxruntime") from error
        helper, proto = self.onnx.helper, self._model.proto
        large = {each.name: each for each in proto.graph.initializer if math.prod(each.dims) > SMALL}
        small = [each for each in proto.graph.initializer if each.name not in large]
        inputs = [helper.make_value_info(*port) for port in self._model.inputs.items()]
        inputs += [helper.make_tensor_value_info(name, each.data_type, each.dims) for name, each in large.items()]
        graph = helper.make_graph(self.nodes, "copy", inputs, map(helper.make_empty_tensor_value_info, outputs), small)
        made = helper.make_model(graph, opset_imports=proto.opset_import, ir_version=min(max(proto.ir_version, 4), 10))
        weights = {name: self.onnx.numpy_helper.to_array(each) for name, each in large.items()}
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # its errors are raised too
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        with blaming(f"ONNX Runtime cannot run {self._model.path} on the samples"):
            session = onnxruntime.InferenceSession(made.SerializeToString(), options, ["CPUExecutionProvider"])
            return [session.run(outputs, {**feed, **weights}) for feed in feeds]
