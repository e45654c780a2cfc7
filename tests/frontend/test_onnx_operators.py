"""The operators that become several nodes or kernels of their own, against ONNX Runtime."""

import numpy as np
import pytest

import gputune as gt

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
from c_model import CModel  # noqa: E402
from onnx_models import Builder, onnx_runtime, read_graph  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def assert_same(got, wanted):
    assert [(each.shape, each.dtype) for each in got] == [(each.shape, each.dtype) for each in wanted]
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4 * (a.dtype.kind == "f"), atol=1e-5)


def check(path, *runs, runner="offline", shapes=None):
    model = gt.load(None, runner).model(path, shapes)
    for inputs in runs:
        assert_same(model.run(inputs), onnx_runtime(path, inputs))
    return model


def flat(net, *values):
    """As one output, so that few kernels compute them."""
    return net.Concat(*(net.Reshape(value, [-1]) for value in values), axis=0)


def branch(*nodes):
    return onnx.helper.make_graph(nodes, "branch", [], [onnx.helper.make_empty_tensor_value_info(nodes[-1].output[0])])


@pytest.mark.long
def test_top_k_of_a_long_axis_keeps_ties_in_order(cuda, tmp_path):
    net = Builder(x=["n", 2])
    path = net.save(tmp_path / "m.onnx", *net.TopK("x", [300], axis=0, outputs=2))
    runs = ({"x": np.round(normal(n, 2) * 20)} for n in (5000, 301))
    check(path, *runs, runner="cuda", shapes={"x": (gt.Range(301, 5000), 2)})


@pytest.mark.long
def test_top_k_of_64_bits_and_with_k_from_the_data(tmp_path):
    net = Builder(x=[40], k=[1])
    path = net.save(tmp_path / "m.onnx", *net.TopK("x", "k", largest=0, outputs=2), elements=onnx.TensorProto.INT64)
    x = rng.integers(-3, 3, 40) * 2**32 + rng.integers(-2, 2, 40)
    model = check(path, {"x": x, "k": np.int64([33])}, {"x": x, "k": np.int64([0])})
    with pytest.raises(gt.Error, match="more entries than there are"):
        model.run({"x": x, "k": np.int64([41])})


@pytest.mark.long
def test_a_scatter_adds_in_the_order_of_its_updates(cuda, tmp_path):
    net = Builder(18, x=[7, 3], at=[2500, 1], u=[2500, 3])
    added = net.ScatterND("x", "at", "u", reduction="add")
    fixed = net.ScatterElements("x", np.int64([[-1, 0], [2, 1]]), net.random(2, 2), axis=1)
    path = net.save(tmp_path / "m.onnx", added, fixed, at="int64")
    inputs = {"x": normal(7, 3), "at": rng.integers(-6, 0, (2500, 1)), "u": normal(2500, 3)}
    model, wanted = gt.load(None, "cuda").model(path), inputs["x"].copy()
    np.add.at(wanted, inputs["at"][:, 0], inputs["u"])
    got = model.run(inputs)
    assert np.array_equal(got[0], wanted) and np.array_equal(got[1], onnx_runtime(path, inputs)[1])
    with pytest.raises(gt.Error, match="index outside"):
        model.run(inputs | {"at": inputs["at"] + 8})


@pytest.mark.long
@pytest.mark.parametrize(("cell", "gates", "settings"), [("LSTM", 4, {}), ("GRU", 3, {"linear_before_reset": 1})])
def test_a_recurrence_runs_both_ways_at_any_length(cell, gates, settings, cuda, tmp_path):
    net, hidden = Builder(x=["steps", 3, 8], lengths=[3], h=[2, 3, 20]), 20
    weights = (
        net.random(2, gates * hidden, 8),
        net.random(2, gates * hidden, hidden),
        net.random(2, gates * hidden * 2),
    )
    settings = {"direction": "bidirectional", "hidden_size": hidden, "outputs": gates - 1, **settings}
    path = net.save(
        tmp_path / "m.onnx", flat(net, *getattr(net, cell)("x", *weights, "lengths", "h", **settings)), lengths="int32"
    )
    runs = [{"x": normal(n, 3, 8), "lengths": np.int32([n, 0, 3]), "h": normal(2, 3, hidden)} for n in (10, 7)]
    model = check(path, *runs, runner="cuda", shapes={"x": (gt.Range(7, 10), 3, 8)})
    with pytest.raises(gt.Error, match="length outside"):
        model.run(runs[1] | {"lengths": np.int32([8, 1, 1])})


@pytest.mark.long
def test_a_detectors_head_reports_its_real_length_from_python_and_c(cuda, tmp_path):
    net = Builder(boxes=[600, 4], scores=[600, 2])
    rows = net.Squeeze(net.NonZero(net.Greater(net.ReduceMax("scores", axes=[1], keepdims=0), 0.0)), [0])
    boxes, scores = net.Gather("boxes", rows), net.Unsqueeze(net.Transpose(net.Gather("scores", rows)), [0])
    kept = net.NonMaxSuppression(net.Unsqueeze(boxes, [0]), scores, [400], np.float32([0.3]), np.float32([-0.5]))
    found = net.Gather(boxes, net.Gather(kept, np.int64(2), axis=1))
    path = net.save(tmp_path / "m.onnx", net.Concat(found, net.Cast(kept, to=onnx.TensorProto.FLOAT), axis=1))
    corners = normal(600, 2) * 4
    inputs = {"boxes": np.hstack([corners, corners + 1 + normal(600, 2)]), "scores": normal(600, 2)}
    check(path, inputs, inputs | {"scores": -np.abs(inputs["scores"])}, runner="cuda")
    gt.tune(gt.BroadcastAdd((3, 5, 8), (8,)), tmp_path / "r.h5", 1, runner="offline")
    gt.export(tmp_path / "r.h5", tmp_path / "export", model=path)
    assert_same(CModel(tmp_path / "export", tmp_path).run(inputs), onnx_runtime(path, inputs))


@pytest.mark.long
def test_padding_stays_out_of_real_results(tmp_path):
    net = Builder(x=[9, 4])
    places = net.Transpose(net.NonZero(net.Greater(net.Gather("x", np.int64(0), axis=1), 0.0)))
    rows = net.GatherND("x", places)
    ones = net.ConstantOfShape(net.Shape(rows), value=onnx.numpy_helper.from_array(np.float32([1])))
    whole = net.ReduceSum(ones), net.ReduceMin(rows, axes=[0]), net.ScatterND("x", places, net.Softmax(rows))
    count = net.Shape(rows, end=1)
    whole += (
        net.Mul(net.Slice("x", [0], count), rows),
        net.Cast(net.Range(np.int64(0), net.Squeeze(count), np.int64(1)), to=1),
    )
    joined = net.Concat(net.Reshape(net.Slice(rows, [1], [3], [0]), [-1]), flat(net, *whole), axis=0)
    path = net.save(tmp_path / "m.onnx", joined, net.Div(np.int64(60), net.Add(places, np.int64(-8))))
    x = normal(9, 4)
    check(path, *({"x": np.where(np.arange(9)[:, None] % 8 % step == 1, np.abs(x), -np.abs(x))} for step in (2, 7, 1)))


@pytest.mark.parametrize(
    "mixing",
    [
        lambda net, rows: net.ReduceMean(rows, axes=[0]),
        lambda net, rows: net.Softmax(rows, axis=0),
        lambda net, rows: net.MatMul(net.Transpose(rows), rows),
        lambda net, rows: net.MatMul(rows, net.Transpose(rows)),
        lambda net, rows: net.Reshape(net.Transpose(rows), [-1]),
        lambda net, rows: net.Slice(rows, [-2], [99], [0]),
        lambda net, rows: net.Add(rows, "x"),
        lambda net, rows: net.CumSum(rows, np.int64(0)),
        lambda net, rows: net.Squeeze(rows),
        lambda net, rows: net.Size(rows),
        lambda net, rows: net.Shape(net.Relu(net.Tile(rows, [2, 1]))),
        lambda net, rows: net.CumSum(net.ConstantOfShape(net.Shape(rows)), np.int64(0), reverse=1),
    ],
)
def test_what_would_mix_padding_in_is_refused(mixing, tmp_path):
    net = Builder(x=[9, 4], mask=[9])
    path = net.save(tmp_path / "m.onnx", mixing(net, net.Compress("x", "mask", axis=0)), mask="bool")
    with pytest.raises(gt.Error, match=r"cannot run node .* the data"):
        gt.load(None, "offline").model(path)


@pytest.mark.long
def test_einsum_is_a_tuned_product_where_it_can_be(tmp_path):
    net = Builder(a=[2, 5, 8], b=[2, 6, 8], c=[5, 5, 1])
    results = [
        net.Einsum("a", "b", equation="...id,...jd->j...i"),
        net.Einsum(net.random(8, 3), "a", equation="dk,bid"),
    ]
    results += [net.Einsum("c", "a", net.random(2), equation="iid, bid, b -> dbi"), net.Einsum("c", equation="iij->")]
    path = net.save(tmp_path / "m.onnx", flat(net, *results))
    assert [task.workload.op for task in gt.load_tasks(path)] == ["matmul", "dense"]
    check(path, {"a": normal(2, 5, 8), "b": normal(2, 6, 8), "c": normal(5, 5, 1)})


@pytest.mark.long
def test_sampling_at_places_inside_and_outside_the_image(cuda, tmp_path):
    net = Builder(20, x=[2, 2, 5, 7], grid=[2, 4, 6, 2], regions=[3, 4])
    modes = [("linear", "zeros", 0), ("nearest", "reflection", 1), ("cubic", "reflection", 0), ("linear", "border", 1)]
    results = [net.GridSample("x", "grid", mode=a, padding_mode=b, align_corners=c) for a, b, c in modes]
    results += [net.RoiAlign("x", "regions", [1, 0, 1], output_height=2, output_width=3, spatial_scale=0.5)]
    regions = np.float32([[0, 1, 13, 9], [-5, -4, 6, 30], [3, 3, 3.5, 4]])
    path = net.save(tmp_path / "m.onnx", flat(net, *results))
    check(path, {"x": normal(2, 2, 5, 7), "grid": normal(2, 4, 6, 2), "regions": regions}, runner="cuda")


def test_quantized_weights_become_constants(tmp_path):
    net, zeros = Builder(13, x=[3, 16]), rng.integers(-5, 5, 8, np.int8)
    weight, scales = net.random(16, 8), net.random(8, low=0.001, high=0.01)
    made = net.DequantizeLinear(net.QuantizeLinear(weight, scales, zeros), scales, zeros)
    graph = read_graph(net.save(tmp_path / "m.onnx", net.MatMul("x", made)))
    [dense] = graph.nodes
    wanted = ((np.rint(weight / scales) + zeros).clip(-128, 127) - zeros) * scales
    assert dense.op == "Dense" and np.array_equal(graph.constants[dense.inputs[1]], wanted.T)


@pytest.mark.long
def test_shapes_decide_an_if_in_each_part_of_a_range(tmp_path):
    net, node = Builder(x=["n", 6]), onnx.helper.make_node
    is_one = net.Equal(net.Shape("x", end=1), [1])
    inner = node(
        "If",
        [is_one],
        ["z"],
        then_branch=branch(node("Neg", ["y"], ["w"])),
        else_branch=branch(node("Det", ["y"], ["w"])),
    )
    chosen = net.If(
        is_one, then_branch=branch(node("Exp", ["x"], ["y"]), inner), else_branch=branch(node("Celu", ["x"], ["y"]))
    )
    path = net.save(tmp_path / "m.onnx", chosen)
    check(path, {"x": normal(1, 6)}, {"x": normal(4, 6)}, shapes={"x": (gt.Range(1, 5), 6)})


def test_one_message_names_all_that_is_missing(tmp_path):
    net = Builder(x=["n", 3, 4, 4, 4], pads=[10])
    volume = net.Conv("x", net.random(4, 3, 1, 1, 1), name="volume")
    refused = [volume, net.Relu(net.Pad("x", "pads", name="padding"))]
    nodes = r"cannot run node 'volume' \(Conv\)[^;]*; nor node 'padding' \(Pad\)[^;]*$"
    lib, shapes = gt.load(None, "offline"), {"x": (1, 3, 4, 4, 4)}
    with pytest.raises(gt.Error, match=nodes):
        lib.model(net.save(tmp_path / "m.onnx", *refused, pads="int64"), shapes)
    with pytest.raises(gt.Error, match=f"cannot run: Det, Unique. It also {nodes}"):
        lib.model(net.save(tmp_path / "m.onnx", net.Det(volume), net.Unique("x"), *refused, pads="int64"), shapes)
