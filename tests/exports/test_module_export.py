"""A module as an ONNX file, on its way to an export."""

import sys

import numpy as np
import pytest

import gputune as gt
from gputune.core.errors import InputError
from gputune.frontend.onnx.model import OnnxModel

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")
from onnx_models import onnx_runtime  # noqa: E402
from torch_models import Function, UNet  # noqa: E402

from gputune.frontend.torch.exported import module_to_onnx  # noqa: E402

nn = torch.nn


def workloads(tasks):
    return {task.workload: task.count for task in tasks}


@pytest.mark.parametrize(("dtype", "layout"), [(torch.float32, "NCHW"), (torch.float16, "NHWC")])
def test_the_file_has_the_modules_workloads(dtype, layout, tmp_path, capfd):
    module = nn.Sequential(
        UNet((4, 6)), nn.Flatten(2), nn.Conv1d(2, 3, 3, 2), nn.GELU(), nn.ConvTranspose1d(3, 2, 3, 2)
    )
    nn.init.zeros_(module[0].head.bias)
    module.to(dtype, memory_format=torch.channels_last if layout == "NHWC" else torch.contiguous_format)
    x = torch.randn(1, 3, 8, 8, dtype=dtype)
    path, shapes = module_to_onnx(module, x, None, tmp_path)
    assert capfd.readouterr() == ("", "") and module.training
    tasks = gt.load_tasks(module, example_inputs=x)
    assert workloads(gt.load_tasks(path, shapes=shapes)) == workloads(tasks) and tasks[0].workload.layout == layout


def test_a_boolean_mask_stays_one(tmp_path):
    module = Function(nn.functional.scaled_dot_product_attention)
    inputs = (*torch.randn(3, 1, 2, 5, 8), torch.ones(1, 1, 5, 5, dtype=torch.bool).tril(-1))
    path, _ = module_to_onnx(module, inputs, None, tmp_path)
    assert workloads(gt.load_tasks(path)) == workloads(gt.load_tasks(module, example_inputs=inputs))
    got = onnx_runtime(path, {f"args_{at}": x.numpy() for at, x in enumerate(inputs)})[0]
    np.testing.assert_allclose(got, module(*inputs), atol=1e-5)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x, scale, mask=None, unused=None):
        y = self.linear(x) * mask[..., None] * scale
        return {"states": (y, y.sum(1)), "cache": object(), "mask": mask + 1, "loss": None}


def test_inputs_and_outputs_are_named_and_equal_ranges_vary_together(tmp_path):
    module, length = Masked(), gt.Range(1, 9)
    examples = {"mask": torch.ones(1, 1), "x": torch.randn(1, 1, 4), "scale": 2.0}
    given = {"x": (2, length, 4), "mask": (2, length)}
    path, shapes = module_to_onnx(module, examples, given, tmp_path)
    model, first = OnnxModel(path), path.read_bytes()
    assert model.input_shapes({"x": given["x"]}) == shapes == given
    assert model.output_names == ["states_0", "states_1", "output_mask"]
    for size in (1, 9):
        x, mask = torch.randn(2, size, 4), torch.randn(2, size)
        got = onnx_runtime(path, {"x": x.numpy(), "mask": mask.numpy()})[1]
        np.testing.assert_allclose(got, module(x, 2.0, mask)["states"][1].detach(), atol=1e-5)
    assert module_to_onnx(module, examples, given, tmp_path)[0].read_bytes() == first and b".py" not in first


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return x + self.total.add_(1)


@pytest.mark.parametrize(
    ("module", "shapes", "cause"),
    [
        (Counting(), None, "changes its buffer 'total'"),
        (Counting(), {"y": (2, 3)}, r"was given \['x'\]"),
        (Counting(), {"x": (2,)}, "does not fit"),
        (nn.Linear(5, 2), None, "cannot export"),
        (Function(lambda x: None), None, "returns no tensor"),
        (Function(lambda x: x if x.sum() > 0 else -x), None, "data-dependent"),
        (Function(lambda x: x + 1 if len(x) > 4 else -x), {"args_0": (gt.Range(2, 8), 3)}, "size0"),
        (Function(lambda x: x + 1 if x.shape[0] == 1 else -x), {"args_0": (gt.Range(1, 8), 3)}, "size is 1"),
    ],
)
def test_what_cannot_be_exported_is_named(module, shapes, cause, tmp_path, capfd):
    with pytest.raises(InputError, match=cause):
        module_to_onnx(module, torch.randn(2, 3), shapes, tmp_path)
    assert capfd.readouterr() == ("", "")


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(gt.Error, match="pip install onnxscript"):
        module_to_onnx(nn.ReLU(), torch.ones(1), None, tmp_path)


def test_two_axes_of_one_input_vary_apart_and_are_named_after_it(tmp_path):
    path, _ = module_to_onnx(nn.Tanh(), torch.randn(4, 5), {"input": (gt.Range(1, 9), gt.Range(1, 9))}, tmp_path)
    assert [dim.dim_param for dim in OnnxModel(path).inputs["input"].tensor_type.shape.dim] == ["input_0", "input_1"]
