"""ONNX models for tests and benchmarks."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from gputune.core.symbols import Scope
from gputune.frontend.onnx.model import OnnxModel

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


class Builder:
    """`net.Relu(x)` adds a node and returns its output's name. Arrays among the inputs become weights."""

    def __init__(self, opset=17, **inputs):
        self.opset, self.inputs, self.nodes, self.weights = opset, inputs, [], []
        self.rng = np.random.default_rng(0)

    def random(self, *shape, low=-0.4, high=0.4):
        return self.rng.uniform(low, high, shape).astype(np.float32)

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = []
            for value in inputs:
                if not isinstance(value, str):
                    array = np.asarray(value, np.float32 if isinstance(value, float) else None)
                    self.weights.append(numpy_helper.from_array(array, f"weight{len(self.weights)}"))
                names.append(value if isinstance(value, str) else self.weights[-1].name)
            made = [f"{op}{len(self.nodes)}_{index}" for index in range(outputs)]
            self.nodes.append(helper.make_node(op, names, made, **attributes))
            return made[0] if outputs == 1 else made

        return add

    def norm(self, x, channels):
        positive = (self.random(channels, low=0.5, high=1.5) for _ in "gv")
        return self.BatchNormalization(x, next(positive), self.random(channels), self.random(channels), next(positive))

    def save(self, path, *outputs, elements=onnx.TensorProto.FLOAT, **types):
        """`types` has the NumPy dtypes of inputs that differ from the others."""
        own = {name: helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for name, dtype in types.items()}
        inputs = [
            helper.make_tensor_value_info(name, own.get(name, elements), shape) for name, shape in self.inputs.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", inputs, results, self.weights)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10), path)
        return path


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def random_step(net, rng, x, shape, earlier):
    """A further value and its shape. None has a jump, so rounding moves no result by much."""
    rank, ones = len(shape), np.ones(shape, bool)
    axis, order = rng.randrange(rank), rng.sample(range(rank), rank)
    size = shape[axis]

    def resized(length):
        return (*shape[:axis], length, *shape[axis + 1 :])

    twin = rng.choice([name for name, other in earlier if other == shape])
    start, step = rng.randrange(size), rng.choice([1, 2, -1])
    pads = [rng.randrange(size) * (at % rank == axis) for at in range(2 * rank)]
    picks = [rng.randrange(-size, size) for _ in range(3)]
    return rng.choice(
        [
            lambda: (getattr(net, rng.choice(["Tanh", "Sigmoid", "Abs", "Softplus", "Erf"]))(x), shape),
            lambda: (getattr(net, rng.choice(["Add", "Mul", "Max", "Sub"]))(x, twin), shape),
            lambda: (net.Mul(x, net.random(*resized(1)[rng.randrange(rank) :], low=0.5, high=2)), shape),
            lambda: (net.Where(net.random(*shape) > 0, x, twin), shape),
            lambda: (net.Transpose(x, perm=order), ones.transpose(order).shape),
            lambda: (net.Reshape(x, [shape[at] for at in order]), ones.transpose(order).shape),
            lambda: (
                net.Slice(x, [start], [99 * step], [axis], [step]),
                resized(len(range(size)[start::step])),
            ),
            lambda: (net.Concat(x, twin, axis=axis), resized(2 * size)),
            lambda: (
                net.Pad(x, pads, mode=rng.choice(["constant", "reflect", "edge"])),
                resized(size + sum(pads)),
            ),
            lambda: (net.Gather(x, picks, axis=axis), resized(3)),
            lambda: (getattr(net, rng.choice(["ReduceMean", "ReduceMax"]))(x, axes=[axis]), resized(1)),
            lambda: (net.Sub(x, net.ReduceMean(x, axes=sorted(order[:2]))), shape),
            lambda: (net.LogSoftmax(x, axis=axis), shape),
            lambda: (net.CumSum(x, np.int64(axis), reverse=step < 0, exclusive=step == 2), shape),
            lambda: (net.Cast(net.Cast(x, to=code_of("float64")), to=code_of("float32")), shape),
        ]
    )()


def with_random_weights(name, path):
    """One of the onnx package's light models, whose constant weights would hide indexing faults, and its logits."""
    model, rng = onnx.load(LIGHT / f"light_{name}.onnx"), np.random.default_rng(0)
    graph = model.graph
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    positive = {name for node in graph.node if node.op_type == "BatchNormalization" for name in node.input[1::3]}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = tuple(shapes[node.input[0]])
        values = rng.standard_normal(shape) * (np.sqrt(2 / np.prod(shape[1:])) if len(shape) > 1 else 0.1)
        values = rng.uniform(0.4, 0.8, shape) if node.output[0] in positive else values
        graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), node.output[0]))
        graph.node.remove(node)
    logits = next(node.input[0] for node in graph.node if node.op_type == "Softmax")
    graph.output.append(helper.make_tensor_value_info(logits, onnx.TensorProto.FLOAT, None))
    model.ir_version = max(4, model.ir_version)
    onnx.save(model, path)
    return path


def onnx_runtime(path, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run(None, inputs)


def bert_layer(net, x, mask, width, heads, inner):
    """All spelt out, as at opset 11. `mask` is added to the scores."""

    def dense(x, depth, features):
        return net.Add(net.random(features), net.MatMul(x, net.random(depth, features)))

    def split(order):
        return net.Transpose(net.Reshape(dense(x, width, width), [0, 0, heads, width // heads]), perm=order)

    def norm(x):
        centred = net.Sub(x, net.ReduceMean(x, axes=[-1]))
        spread = net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), axes=[-1]), 1e-12))
        return net.Add(net.Mul(net.Div(centred, spread), net.random(width, low=0.5, high=1.5)), net.random(width))

    scores = net.Div(net.MatMul(split([0, 2, 1, 3]), split([0, 2, 3, 1])), (width // heads) ** 0.5)
    mixed = net.MatMul(net.Softmax(net.Add(scores, mask), axis=3), split([0, 2, 1, 3]))
    x = norm(net.Add(dense(net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, width]), width, width), x))
    wide = dense(x, width, inner)
    wide = net.Mul(net.Mul(wide, net.Add(net.Erf(net.Div(wide, 2**0.5)), 1.0)), 0.5)
    return norm(net.Add(dense(wide, inner, width), x))


def most_live_bytes(plan, sizes=()):
    """In the arena, as the launches show it: a buffer lives from the call that writes it to the last that reads it."""
    lives, latest = [], {}
    for step, (call, _) in enumerate(plan.launches(sizes)):
        for buffer, place in zip(plan.kernels[call.kernel].buffers, call.places, strict=True):
            if place and place.pool == "arena":
                if buffer.role != "input" and (place not in latest or latest[place][3] is not call):
                    latest[place] = [place.nbytes, step, step, call]
                    lives.append(latest[place])
                latest[place][2] = step
    return max(sum(size for size, first, last, _ in lives if first <= step <= last) for _, step, _, _ in lives)


def read_graph(path, **shapes):
    model = OnnxModel(path)
    return model.graph(model.input_shapes(shapes), Scope())
