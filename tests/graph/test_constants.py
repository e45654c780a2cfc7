"""An operator gives the same value on constants, which NumPy computes ahead, as on inputs, which a kernel reads."""

import ml_dtypes
import numpy as np
import pytest

import gputune as gt
from gputune.plan.generated import OPERATORS

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
from onnx_models import Builder, read_graph  # noqa: E402

from gputune.frontend.onnx.lowering import LOWERED  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")

NEWEST = onnx.defs.onnx_opset_version()
EDGES = [0, -0.0, 0.5, -1.5, 2.5, 1e-3, -1e-4, 7, -9, 20, 100, -100, 300, 6e4, -6e4, np.inf, -np.inf, np.nan]
UNARY = """Abs Atan Ceil Cos Dropout Elu Erf Exp Expm1 Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN
LeakyRelu Log Log1p Mish Neg Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Swish Tan Tanh
Shape Size Acos Acosh Asin Asinh Atanh Cosh Sinh"""
BINARY = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul Pow PRelu Sub"
REDUCING = "L1 L2 LogSumExp Max Mean Min Prod Sum SumSquare"


def code_of(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def float_cases(net, given, dtype):
    """`given` makes an operand: an input in one model, and a constant in the other."""
    rng = np.random.default_rng(0)

    def data(values):
        return given(np.array(values, np.float64).astype(dtype))

    def random(*shape, low=-2, high=2):
        return data(rng.uniform(low, high, shape))

    def axes(op, x, chosen, since=18):
        reduce = getattr(net, op)
        return reduce(x, chosen) if net.opset >= since else reduce(x, axes=chosen)

    row, column, image = data(EDGES), data(np.reshape(EDGES, (-1, 1))), random(2, 4, 5, 6)
    square, truth = data(np.resize(EDGES, (18, 18))), given(np.array([[True], [False]]))
    tall, large = random(4096, 2, low=0.999, high=1.001), random(2, 4, 5, 6, low=200, high=900)
    channels, pairs = [random(4, low=0.5) for _ in range(4)], data(np.reshape(EDGES, (9, 2)))
    yield from (getattr(net, op)(row) for op in UNARY.split() if onnx.defs.has(op, net.opset))
    yield from (getattr(net, op)(square, column) for op in BINARY.split())
    yield from (getattr(net, op)(truth, net.Transpose(truth)) for op in ("And", "Or", "Xor"))
    for op in (f"Reduce{name}" for name in REDUCING.split()):
        yield from (axes(op, x, [at], 13 if op == "ReduceSum" else 18) for x, at in ((tall, 0), (pairs, -1)))
    for op in ("ArgMax", "ArgMin"):
        yield from (getattr(net, op)(pairs, axis=1, select_last_index=last) for last in (0, 1))
    for op in ("Softmax", "LogSoftmax"):
        yield from (getattr(net, op)(x, axis=at) for x, at in ((large, 1), (tall, 0), (pairs, 1)))
    yield from (net.Not(truth), net.Where(truth, row, net.Neg(row)), net.Mod(square, column, fmod=1))
    yield from (net.Clip(row, data(-1), data(7)), net.Elu(row, alpha=0.3), net.HardSigmoid(row, alpha=1e-3, beta=0.3))
    yield net.Sum(row, row, net.Neg(row), data(0.5))
    yield from (net.Cast(row, to=code_of(to)) for to in ("int8", "int32", "uint8", "bool", "float16", "bfloat16"))
    yield net.CumSum(tall, np.int64(0), reverse=1)
    yield net.CumSum(pairs, np.int64(-1), exclusive=1)

    yield net.BatchNormalization(large, *channels, momentum=0.9, epsilon=0.01)
    yield net.InstanceNormalization(large, *channels[:2])
    yield from (net.LRN(large, size=size, alpha=0.01) for size in (3, 4))
    yield from (net.GlobalAveragePool(large), net.GlobalMaxPool(image), net.GlobalMaxPool(random(2, 3, 5)))
    for settings in ({"auto_pad": "SAME_LOWER"}, {"pads": [1, 1], "ceil_mode": 1}):
        line, window = data([[[6e4, 6e4, -3, -1, np.nan, 2, -5, -np.inf]]]), {"kernel_shape": [3], "strides": [2]}
        yield net.MaxPool(line, **window, **settings)
        yield from (net.AveragePool(line, count_include_pad=each, **window, **settings) for each in (0, 1))
    for mode in ("nearest", "linear", "cubic"):
        yield net.Resize(image, "", np.float32([1, 1, 1.4, 0.7]), mode=mode)
    cropped = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    yield net.Resize(image, np.float32([0, 0, 0.2, -0.3, 1, 1, 1.3, 0.9]), "", [2, 4, 3, 7], mode="linear", **cropped)

    yield from (net.Reshape(image, [0, -1]), net.Flatten(image, axis=-1), net.Squeeze(column, [1]))
    yield from (net.Unsqueeze(row, [-1, 0]), net.Transpose(image), net.Concat(row, row, axis=-1))
    yield from (net.Slice(image, [-1], [-99], [3], [-2]), net.Tile(pairs, [2, 3]), net.Expand(column, [2, 1, 3]))
    yield from net.Split(row, [5, 13], outputs=2)
    yield from (net.Gather(image, given(np.int64([[-1, 2]])), axis=2), net.GatherND(image, given(np.int64([[1, -2]]))))
    yield net.GatherElements(square, given(np.int64([[-1, 3], [0, 17]])), axis=1)
    yield net.Pad(pairs, [-2, 1, 3, 0], data(7))
    yield from (net.Pad(pairs, [3, 1, 2, 0], mode=mode) for mode in ("reflect", "edge"))
    yield from (net.DepthToSpace(image, blocksize=2, mode=mode) for mode in ("DCR", "CRD"))
    yield net.ConstantOfShape([2], value=onnx.numpy_helper.from_array(np.array([0.1], dtype)))
    yield net.Range(*np.float32([1000, 1001, 0.01]))
    if net.opset < NEWEST:
        return
    yield from (net.CastLike(row, given(np.int16(0))), net.Trilu(square, given(np.int64(-1)), upper=0))
    yield from (
        net.Gelu(row, approximate="tanh"),
        net.Swish(row, alpha=0.3),
        net.Pad(pairs, [3, 1], "", [-1], mode="wrap"),
    )
    bits, shifts = given(np.int16([-7, 5, 300])), given(np.int16([[1], [9], [16]]))
    yield from (getattr(net, f"Bitwise{name}")(bits, shifts) for name in ("And", "Or", "Xor"))
    yield from (net.BitwiseNot(bits), *(net.BitShift(bits, shifts, direction=way) for way in ("LEFT", "RIGHT")))
    yield net.GridSample(image, random(2, 3, 2, 2))
    yield net.RoiAlign(random(2, 4, 5, 6, low=1), data([[0, 1, 4, 3]]), given(np.int64([1])), output_width=2)
    yield net.LayerNormalization(large, random(5, 6), random(5, 6), axis=2)
    yield net.RMSNormalization(large, random(5, 6), axis=-2)
    # Each of these is a kernel of its own.
    yield net.Conv(
        image, random(6, 2, 2, 3), random(6), group=2, strides=[2, 1], dilations=[2, 1], auto_pad="SAME_LOWER"
    )
    yield net.ConvTranspose(image, random(4, 3, 3, 2), random(6), group=2, strides=[2, 3], pads=[1, 0, 0, 1])
    yield net.MatMul(net.Transpose(tall), tall)
    yield net.Gemm(tall, tall, random(2), transA=1, alpha=30.0, beta=-6e4)
    mask = given(np.arange(25).reshape(5, 5) % 4 * np.arange(5)[:, None] > 0)
    yield net.Attention(image, random(2, 2, 5, 6), random(2, 2, 5, 6), mask, is_causal=1, scale=0.7)


def integer_cases(net, given, dtype):
    limits = np.iinfo(dtype)
    values = np.array([1, -1, 2, -3, 7, -7, limits.min, limits.max]).astype(dtype)
    values = values[values != 0]
    row, column, square = given(values), given(values[:, None]), given(np.resize(values, (5, 3)))
    yield from (getattr(net, op)(row, column) for op in ("Add", "Sub", "Mul", "Div", "Mod", "Max", "Less"))
    yield from (net.Mod(row, column, fmod=1), net.Abs(row), net.Sign(row), net.Clip(row, given(dtype(2))))
    yield from (net.Pow(column, given(exponents)) for exponents in (np.int64([0, 3, 41, -1, -2]), np.float32([0.5, 2])))
    yield from (getattr(net, f"Reduce{name}")(square, [1]) for name in REDUCING.split() if name != "LogSumExp")
    yield from (net.CumSum(square, np.int64(0)), net.ArgMin(square), net.Cast(row, to=code_of("int8")))


def model_of(cases, dtype, opset, path, constant):
    """Its inputs, and its cases' names. It also joins their results, so that few kernels compute them."""
    net, inputs = Builder(opset), {}

    def given(array):
        if constant:
            return net.Identity(array)
        inputs[name := f"x{len(inputs)}"] = np.asarray(array)
        net.inputs[name] = list(array.shape)
        return name

    names = list(cases(net, given, dtype))
    carrier = code_of("int64" if cases is integer_cases else "float32")
    joined = net.Concat(*(net.Reshape(net.Cast(name, to=carrier), [-1]) for name in names), axis=0)
    net.save(path, *(names if constant else [joined]), **{name: each.dtype for name, each in inputs.items()})
    return inputs, names


def test_each_operator_has_a_case(tmp_path):
    _, names = model_of(float_cases, np.float32, NEWEST, tmp_path / "m.onnx", True)
    supported = {op for op in (*OPERATORS, *LOWERED, "Shape", "Size") if onnx.defs.has(op)}
    assert {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node if node.output[0] in names} == supported


@pytest.mark.long
@pytest.mark.parametrize(
    ("cases", "dtype", "opset"),
    [
        *((float_cases, dtype, NEWEST) for dtype in (np.float32, np.float16, ml_dtypes.bfloat16)),
        (float_cases, np.float32, 13),
        *((integer_cases, dtype, NEWEST) for dtype in (np.int32, np.int64)),
    ],
)
def test_constants_and_inputs_give_the_same(cases, dtype, opset, tmp_path):
    model_of(cases, dtype, opset, tmp_path / "constants.onnx", True)
    inputs, names = model_of(cases, dtype, opset, tmp_path / "inputs.onnx", False)
    graph = read_graph(tmp_path / "constants.onnx")
    types = read_graph(tmp_path / "inputs.onnx")
    [rest] = gt.load(None, "offline").model(tmp_path / "inputs.onnx").run(inputs)
    wrong = []
    for name, output in zip(names, graph.outputs, strict=True):
        folded = graph.constants[output]
        ran, rest = np.split(rest, [folded.size])
        rtol = max(2e-5, float(ml_dtypes.finfo(dtype).eps)) if "float" in folded.dtype.name else 0
        scale = np.median(np.abs(ran[np.isfinite(ran)])) if rtol and np.isfinite(ran).any() else 0
        got = folded.astype(ran.dtype).reshape(-1)
        same = np.isclose(got, ran, rtol, rtol * scale, equal_nan=True) if rtol else got == ran
        if not same.all() or (name in types.values and types.values[name] != graph.values[output]):
            wrong.append((name, got[~same][:4], ran[~same][:4]))
    assert not wrong and not rest.size


def test_reading_tasks_needs_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    model_of(float_cases, np.float16, NEWEST, tmp_path / "m.onnx", True)
    assert not gt.load_tasks(tmp_path / "m.onnx")
