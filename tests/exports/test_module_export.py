"""A PyTorch module as an export."""

import sys

import numpy as np
import pytest

import gputune as gt
from gputune.exports.folder import read_folder

torch = pytest.importorskip("torch")
from torch_models import Function, UNet  # noqa: E402

nn = torch.nn


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    gt.tune(gt.Dense((1, 4), (3, 4)), path := tmp_path_factory.mktemp("records") / "r.h5", 1, runner="offline")
    return path


@pytest.fixture
def export(records, tmp_path, monkeypatch):
    def run(module, inputs, shapes=None):
        with monkeypatch.context() as patches:
            patches.setitem(sys.modules, "onnx", None)
            gt.export(records, tmp_path / "out", model=module, example_inputs=inputs, shapes=shapes)
        return gt.load(tmp_path / "out", "offline").model()

    return run


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "layout"), [(torch.float32, "NCHW"), (torch.float16, "NHWC")])
def test_the_export_has_the_modules_workloads(dtype, layout, export, tmp_path):
    tail = nn.Flatten(2), nn.Conv1d(2, 3, 3, 2), nn.GELU(), nn.ConvTranspose1d(3, 2, 3, 2)
    module, x = nn.Sequential(UNet((4,)), *tail), torch.randn(1, 3, 8, 8, dtype=dtype)
    module.to(dtype, memory_format=torch.channels_last if layout == "NHWC" else torch.contiguous_format)
    [got], tasks = export(module, x).run({"input": x.numpy()}), gt.load_tasks(module, example_inputs=x)
    names = {name for name in read_folder(tmp_path / "out").plan.kernels if not name.startswith("generated")}
    assert module.training and names == {task.workload.name for task in tasks} and tasks[0].workload.layout == layout
    np.testing.assert_allclose(got, module.eval()(x).detach(), atol=1e-5 if dtype == torch.float32 else 1e-2)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x, scale, mask=None, unused=None):
        y = self.linear(x) * mask[..., None] * scale
        return {"states": (y, y[:, ::2].sum(1)), "cache": object(), "mask": mask + 1, "loss": None}


@pytest.mark.long
def test_inputs_and_outputs_are_named_and_equal_ranges_vary_together(export, tmp_path):
    module, examples = Masked(), {"mask": torch.ones(1, 1), "x": torch.randn(1, 1, 4), "scale": 2.0}
    model = export(module, examples, {"x": (2, gt.Range(1, 4), 4), "mask": (2, gt.Range(1, 4))})
    assert (model.input_names, model.output_names) == (["mask", "x"], ["states_0", "states_1", "output_mask"])
    assert read_folder(tmp_path / "out").plan.sizes == (("mask_1", 1, 4),)
    for size in (1, 3, 4):
        x, mask = torch.randn(2, size, 4), torch.randn(2, size)
        got = model.run({"x": x.numpy(), "mask": mask.numpy()})[1]
        np.testing.assert_allclose(got, module(x, 2.0, mask)["states"][1].detach(), atol=1e-5)


def test_each_path_through_the_modules_code_is_traced(export):
    module = Function(lambda x: x + 1 if x.shape[0] == 1 else 2 * x if x.shape[1] > 4 else -x)
    model = export(module, torch.randn(2, 3), {"args_0": (gt.Range(1, 8), gt.Range(2, 8))})
    for x in (torch.randn(1, 3), torch.randn(5, 4), torch.randn(2, 5)):
        np.testing.assert_array_equal(model.run({"args_0": x.numpy()})[0], module(x))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return x + self.total.add_(1)


@pytest.mark.long
@pytest.mark.parametrize(
    ("module", "shapes", "cause"),
    [
        (Counting(), None, "changes 'total'"),
        (Counting(), {"y": (2, 3)}, r"was given \['x'\]"),
        (Counting(), {"x": (2,)}, "does not fit"),
        (nn.Linear(5, 2), None, "cannot export"),
        (Function(lambda x: None), None, "returns no tensor"),
        (Function(lambda x: x.sort().values), None, "sort is not supported"),
        (Function(lambda x: x if x.sum() > 0 else -x), None, "data-dependent"),
        (Function(lambda x: x + 1 if len(x) % 2 else -x), {"args_0": (gt.Range(2, 80), 3)}, "whether .*args_0_0"),
    ],
)
def test_what_cannot_be_exported_is_named(module, shapes, cause, export, capfd):
    with pytest.raises(gt.Error, match=cause):
        export(module, torch.randn(2, 3), shapes)
    assert capfd.readouterr() == ("", "")
