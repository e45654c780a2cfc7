"""Models whose height, width or length varies, in one plan."""

import numpy as np
import pytest
from c_model import CModel
from onnx_models import onnx_runtime

import gputune as gt
from gputune import Range
from gputune.exports.folder import read_folder

onnx = pytest.importorskip("onnx")
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def saved(folder, nodes, shape, **weights):
    axes = [f"size{at}" if isinstance(size, Range) else size for at, size in enumerate(shape)]
    ports = [[make_tensor_value_info(name, onnx.TensorProto.FLOAT, own)] for name, own in (("x", axes), ("y", None))]
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
    model = make_model(make_graph(nodes, "", *ports, tensors), opset_imports=[make_opsetid("", 18)], ir_version=9)
    onnx.save(model, folder / "net.onnx")
    return folder / "net.onnx"


def agrees(path, shape, sizes, plans):
    model = gt.load(None, "offline").model(path, {"x": shape})
    for x in (normal(*shape[:2], *each) for each in sizes):
        np.testing.assert_allclose(*model.run({"x": x}), *onnx_runtime(path, {"x": x}), rtol=1e-4, atol=1e-4)
    [plan] = plans
    return plan


IMAGE, SIZES = (1, 4, Range(9, 16), Range(10, 15)), [(9, 15), (16, 10), (13, 12)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("op", "weight", "settings"),
    [
        ("Conv", (8, 4, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 3], "dilations": [2, 1]}),
        ("Conv", (4, 1, 3, 3), {"pads": [1] * 4, "strides": [1, 2], "group": 4}),
        ("Conv", (6, 2, 3, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 2], "group": 2}),
        ("ConvTranspose", (4, 12, 3, 4), {"strides": [2, 3], "pads": [1, 2, 0, 1], "output_padding": [1, 0]}),
        ("MaxPool", None, {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1}),
        ("AveragePool", None, {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    ],
)
def test_windows_follow_the_image(op, weight, settings, tmp_path, plans):
    weights = {"w": normal(*weight)} if weight else {}
    path = saved(tmp_path, [make_node(op, ["x", *weights], ["y"], **settings)], IMAGE, **weights)
    assert len(agrees(path, IMAGE, SIZES, plans).routes) == 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("settings", "given"),
    [
        ({"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}, np.float32([1, 1, 2, 3])),
        ({}, np.float32([1, 1, 0.7, 1.5])),
        ({"mode": "linear", "coordinate_transformation_mode": "align_corners"}, np.float32([1, 1, 2, 0.5])),
        ({"mode": "linear"}, np.int64([1, 4, 11, 23])),
        ({"mode": "cubic", "coordinate_transformation_mode": "pytorch_half_pixel"}, np.int64([1, 4, 7, 20])),
    ],
)
def test_a_resize_works_out_its_entries_at_each_size(settings, given, tmp_path, plans):
    inputs = ["x", "", *[""] * (given.dtype == np.int64), "given"]
    path = saved(tmp_path, [make_node("Resize", inputs, ["y"], **settings)], IMAGE, given=given)
    assert len(list(agrees(path, IMAGE, SIZES, plans).launches((9, 10)))) <= 2


@pytest.mark.long
def test_one_dimensional_convolutions_keep_their_layout_between_them(tmp_path, plans):
    nodes = [make_node("Conv", ["x", "v"], ["c"], strides=[2]), make_node("Conv", ["c", "w"], ["y"], pads=[1, 1])]
    path = saved(tmp_path, nodes, shape := (1, 1, Range(40, 64)), v=normal(8, 1, 5), w=normal(8, 8, 3))
    plan = agrees(path, shape, [(40,), (51,)], plans)
    assert [call.kernel[:4] for call, _ in plan.launches((40,))] == ["conv", "conv", "gene"]


@pytest.mark.long
def test_a_u_net_is_exported_for_the_sizes_at_which_its_parts_join(tmp_path):
    nodes = [
        make_node("MaxPool", ["x"], ["small"], kernel_shape=[4, 2], strides=[4, 2]),
        make_node("ConvTranspose", ["small", "w"], ["large"], strides=[4, 2]),
        make_node("Concat", ["x", "large"], ["y"], axis=1),
    ]
    path = saved(tmp_path, nodes, shape := (1, 2, Range(19, 32), Range(6, 400)), w=normal(2, 3, 4, 2))
    tasks = gt.load_tasks(path, shapes={"x": shape})
    gt.tune(tasks, tmp_path / "r.h5", trials=1, runner="offline")
    gt.export(tmp_path / "r.h5", folder := tmp_path / "net", model=path, shapes={"x": shape})
    assert read_folder(folder).plan.multiples == (4, 2)
    model, in_c = gt.load(folder, "offline", strict=True).model(), CModel(folder, tmp_path)
    inputs = {"x": normal(1, 2, 28, 10)}
    for results in (model.run(inputs), in_c.run(inputs)):
        np.testing.assert_allclose(*results, *onnx_runtime(path, inputs), rtol=1e-4, atol=1e-4)
    with pytest.raises(gt.Error, match=r"size2=19\.\.32 in multiples of 4"):
        model.run({"x": normal(1, 2, 30, 10)})
    done = in_c.start(folder, *in_c.write_inputs(inputs, tmp_path), "size2=30", "size3=10")
    assert done.returncode and "size2 is 30, but the model takes only multiples of 4" in done.stderr


@pytest.mark.long
def test_a_file_that_is_run_at_another_size_names_the_multiple(tmp_path):
    nodes = [make_node("MaxPool", ["x"], ["small"], kernel_shape=[4], strides=[4])]
    nodes += [make_node("Resize", ["small", "", "scales"], ["large"]), make_node("Add", ["x", "large"], ["y"])]
    path = saved(tmp_path, nodes, shape := (1, 2, Range(8, 400)), scales=np.float32([1, 1, 4]))
    with pytest.raises(gt.Error, match="in multiples of 4"):
        gt.load(None, "offline").model(path, {"x": shape}).run({"x": normal(1, 2, 30)})


@pytest.mark.long
@pytest.mark.parametrize(
    ("op", "factor", "rounding"), [("Mul", 1.5, "Floor"), ("Div", 3, "Ceil"), ("Mul", 0.7, "Identity")]
)
def test_sizes_may_be_scaled_in_floats_and_rounded(op, factor, rounding, tmp_path, plans):
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Cast", ["shape"], ["floats"], to=onnx.TensorProto.FLOAT),
        make_node(op, ["floats", "factors"], ["scaled"]),
        make_node("Cast", ["scaled"], ["again"], to=onnx.TensorProto.FLOAT),
        make_node(rounding, ["again"], ["whole"]),
        make_node("Cast", ["whole"], ["sizes"], to=onnx.TensorProto.INT64),
        make_node("Resize", ["x", "", "", "sizes"], ["y"], mode="linear"),
    ]
    agrees(saved(tmp_path, nodes, IMAGE, factors=np.float32([1, 1, factor, factor])), IMAGE, SIZES, plans)
