"""Small valid ONNX models, and seeded ways to damage them."""

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor
from onnx import helper
from onnx_models import Builder

NUMBERS = (0, 1, 2, 3, 5, 7, 8, 10, 16, -1, -2, -100, 99, 2**20, 2**31 - 1, 2**40, 2**63 - 1, -(2**63))


def originals(folder):
    net = Builder(x=[1, 2, 6, 6])
    x = net.Conv("x", net.random(2, 2, 3, 3), net.random(2), pads=[1] * 4, strides=[1, 1], dilations=[1, 1], group=1)
    x = net.Clip(net.Sum(net.Mul(net.norm(x, 2), net.random(2, 1, 1)), "x"), 0.0, 6.0)
    x = net.AveragePool(net.MaxPool(x, kernel_shape=[2, 2], auto_pad="SAME_UPPER"), kernel_shape=[2, 2], ceil_mode=1)
    x = net.Flatten(net.ReduceMean(net.LRN(x, size=3), axes=[2, 3]), axis=1)
    images = net.save(folder / "images.onnx", net.Gemm(x, net.random(3, 2), net.random(3), transB=1, alpha=0.5))

    net = Builder(x=[2, 3, 4])
    x = net.MatMul("x", net.Tile(net.ConstantOfShape([2, 2]), [2, 2]))
    x = net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5)
    x = net.Add(net.Reshape(x, net.Shape(x)), net.Cast(net.Range(0, 4, 1), to=1))
    a, b = net.Split(net.Dropout(net.LayerNormalization(x, net.random(4), axis=-1)), outputs=2, axis=2)
    x = net.Softmax(net.MatMul(a, net.Transpose(b, perm=[0, 2, 1])), axis=-1)
    x = net.Gather(net.Pad(net.Concat(x, net.Slice(x, [0], [1], [1]), axis=1), [0, 0, 1, 0, 0, 1]), [0, 1], axis=1)
    model = onnx.load(net.save(folder / "tokens.onnx", net.Relu(net.Expand(x, [2, 2, 2, 5]))))
    body = [helper.make_node("Relu", ["a"], ["b"])]
    model.functions.append(helper.make_function("local", "Relu", ["a"], ["b"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("local", 1))
    model.graph.node[-1].domain = "local"
    return [onnx.load(images), model]


def mutant(model, rng):
    """The bytes of the model with a few of its fields, or of its bytes, changed."""
    data = bytearray(model.SerializeToString())
    if rng.random() < 0.2:
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        return bytes(data)
    model = onnx.load_model_from_string(bytes(data))
    words = ["", "?", *(word for node in model.graph.node for word in (node.op_type, *node.output))]
    for _ in range(rng.randint(1, 3)):
        _change(*rng.choice(list(_fields(model))), words, rng)
    return model.SerializeToString()


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            for inner in value if field.is_repeated else [value]:
                yield from _fields(inner)


def _change(message, field, words, rng):
    def draw():
        if field.type == FieldDescriptor.TYPE_STRING:
            return rng.choice(words)
        if field.type == FieldDescriptor.TYPE_BYTES:
            return np.array([rng.choice(NUMBERS) for _ in range(len(value) // 8 or 1)]).tobytes()
        if field.type == FieldDescriptor.TYPE_ENUM:
            return rng.choice(field.enum_type.values).number
        return rng.choice([n for n in NUMBERS if field.type != FieldDescriptor.TYPE_INT32 or abs(n) < 2**31])

    value, nested, choice = getattr(message, field.name), field.type == FieldDescriptor.TYPE_MESSAGE, rng.random()
    if choice < 0.15 or (nested and not field.is_repeated):
        message.ClearField(field.name)
    elif not field.is_repeated:
        setattr(message, field.name, draw())
    elif choice < 0.35:
        del value[rng.randrange(len(value))]
    elif choice < 0.55 or nested:
        value.append(rng.choice(value))
    else:
        value[rng.randrange(len(value))] = draw()
