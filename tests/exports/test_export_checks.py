"""Exports check themselves on a model of GPU that they have not passed on, from Python and from C."""

import json

import numpy as np
import pytest
from c_model import CModel
from faulty_gpu import MULTIPLIES, REPLACED, faulty, launches, new_model, one_layer
from onnx_models import Builder, onnx_runtime
from support import ADD, ROOT, assert_close, built_in, random_inputs, to_device

import gputune as gt
from gputune.templates.built_in import BuiltInKernel

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning", "error::gputune.CheckWarning")

LOADING = """
#include <stdio.h>
#include "gputune.h"
#include "mock_gpu.h"

int main(int argc, char** argv) {
    CUcontext context;
    gputune_library* library;
    cuDevicePrimaryCtxRetain(&context, 0), cuCtxSetCurrent(context);
    const CUresult result = gputune_load(argv[1], &library);
    printf("%d %d %ld", result, library != NULL, mock_allocations() - 1 - 2 * gputune_kernel_count());
    return gputune_unload(library);
}
"""


def exported(folder, model, target="v100", **options):
    gt.tune(ADD, folder / "r.h5", 1, runner="offline", target=target)
    gt.export(folder / "r.h5", folder / "k", model=model, **options)
    return folder / "k"


def loader(folder, work, faults=()):
    """Runs gputune_load, and gives its result, whether it loaded, its allocations for checks, and what it said."""
    (work / "main.c").write_text(LOADING)
    program = CModel(folder, work, main=work / "main.c", faults=faults)

    def load(**settings):
        done = program.start(folder, expected=[()], **settings)
        assert done.returncode == 0, done.stderr
        return (*map(int, done.stdout.split()), done.stderr)

    return load


@pytest.mark.long
@pytest.mark.parametrize("multiply", MULTIPLIES)
def test_a_faulty_multiply_never_reaches_the_caller(multiply, standin, tmp_path):
    layer, (target, _, *fault) = faulty(standin, multiply), MULTIPLIES[multiply]
    inputs = random_inputs(layer)
    folder = exported(tmp_path, one_layer(tmp_path / "net.onnx", layer, inputs), target)
    standin(exports=[str(folder)])
    with pytest.raises(gt.Error, match=f"no kernel is left for {layer.name}.*compile=False"):
        gt.load(folder, "cuda", compile=False).dense(*(to_device("cuda", inputs[name]) for name in "xw"))
    with pytest.raises(gt.Error, match=f"no kernel is left for {layer.name}"):
        gt.load(folder, "cuda", compile=multiply not in REPLACED).model()
    if multiply in REPLACED:
        with pytest.warns(gt.CheckWarning, match=layer.name):
            [got] = gt.load(folder, "cuda").model().run({"x": inputs["x"]})
        assert_close(got, inputs["x"].astype(np.float64) @ inputs["w"].astype(np.float64).T)

    example = CModel(folder, tmp_path, faults=[fault])
    done = example.start(folder, *example.write_inputs(inputs, tmp_path), "--out", tmp_path, expected=[()])
    assert done.returncode == 1 and f"{layer.name} gives wrong values on Mock GPU" in done.stderr
    assert not (tmp_path / "output0.bin").exists()
    result, loaded, _, said = loader(folder, tmp_path, [fault])()
    assert (result, loaded) == (710, 0) and layer.name in said and "doctor --kernels" in said


def test_c_goes_by_a_failure_that_python_found(generated, standin, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUTUNE_CACHE", str(tmp_path / "cache"))  # the C program's too
    standin(gpus=[["Mock GPU", 70]], faults=[("tanhf(", "atanf(")], exports=[str(generated)])
    with pytest.raises(gt.Error, match="no kernel is left"):
        gt.load(generated, "cuda").model()
    assert loader(generated, tmp_path)()[0] == 710


@pytest.mark.long
def test_a_tf32_kernel_is_held_to_its_own_reference(standin, tmp_path):
    layer = gt.Dense((48, 64), (40, 64))
    folder = exported(tmp_path, one_layer(tmp_path / "n.onnx", layer, random_inputs(layer)), "a100", precision="tf32")
    gt.tune(layer, tmp_path / "full.h5", 1, runner="offline", target="a100")
    new_model(standin, "a100")
    standin(exports=[str(folder)])
    gt.load([folder, tmp_path / "full.h5"], "cuda").model()
    assert launches() == 1


@pytest.mark.long
def test_a_plain_kernel_takes_the_place_of_one_that_repacks(standin, tmp_path):
    net = Builder(x=[1, 8, 8, 8])
    path = net.save(tmp_path / "net.onnx", *(net.Conv("x", net.random(8, 8, 3, 3), pads=[1] * 4) for _ in "ab"))
    [task] = gt.load_tasks(path)
    config, default = built_in(task.workload).plainest() | {"variant": "winograd4"}, BuiltInKernel.default
    with pytest.MonkeyPatch.context() as patch:
        config = {
            knob: config[knob]
            for knob in ("variant", *built_in(task.workload).variants["winograd4"].knobs())
            if knob in config
        }
        patch.setattr(BuiltInKernel, "default", lambda self: config if self.workload.op == "conv2d" else default(self))
        folder = exported(tmp_path, path)
    assert len(json.loads((folder / "model.json").read_text())["setup"]) == 2
    new_model(standin)
    standin(exports=[str(folder)], idle_kernels=[built_in(task.workload).render(config).repacking[0].entry])
    inputs = {"x": net.random(1, 8, 8, 8)}
    with pytest.warns(gt.CheckWarning, match="winograd4"):
        outputs = gt.load(folder, "cuda").model().run(inputs)
    for got, expected in zip(outputs, onnx_runtime(path, inputs), strict=True):
        assert_close(got, expected)


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    net, folder = Builder(x=[4, 8]), tmp_path_factory.mktemp("generated")
    return exported(folder, net.save(folder / "net.onnx", net.Tanh(net.Log("x"))))


def test_a_generated_kernel_carries_its_check(generated, standin, tmp_path, monkeypatch):
    fault = ("tanhf(", "atanf(")
    new_model(standin, "v100", fault)
    standin(exports=[str(generated)])
    with pytest.raises(gt.Error, match="no kernel is left for generated_"):
        gt.load(generated, "cuda", compile=False).model()
    result, _, _, said = loader(generated, tmp_path, [fault])()
    assert result == 710 and "generated_" in said


def test_a_later_load_checks_nothing(generated, standin, tmp_path):
    new_model(standin)
    standin(exports=[str(generated)])
    for _ in range(2):
        gt.load(generated, "cuda", compile=False).model()
        assert launches() == 1
    load = loader(generated, tmp_path)
    first = load()
    assert first[:2] == (0, 1) and first[2] > 0 and load() == (0, 1, 0, "")


@pytest.mark.long
def test_the_gpu_that_it_was_tuned_on_checks_nothing(standin, tmp_path):
    name, net = new_model(standin), Builder(x=[48, 64])
    path = net.save(tmp_path / "net.onnx", net.Gemm("x", net.random(40, 64), transB=1))
    standin(replay_once=True, exports=[str(tmp_path / "k")])
    gt.tune(gt.load_tasks(path), tmp_path / "r.h5", 1, runner="cuda")
    gt.export(tmp_path / "r.h5", tmp_path / "k", model=path)
    gt.load(tmp_path / "k", "cuda", compile=False).model()
    load = loader(tmp_path / "k", tmp_path)
    assert launches() == load(MOCK_NAME=name)[2] == 0
    # With no cache to write to, each load checks.
    assert load(GPUTUNE_CACHE="")[2] == load(GPUTUNE_CACHE=tmp_path / "r.h5/cache")[2] > 0
    assert [load(GPUTUNE_CACHE="", HOME=tmp_path / "home")[2] > 0 for _ in "ab"] == [True, False]


def test_an_older_export_has_its_layers_checked(standin):
    folder = ROOT / "tests/data/format2/model/export"
    new_model(standin, "v100", MULTIPLIES["simt"][2:], ("+= inputs.get(i)", "-= inputs.get(i)"))
    standin(exports=[str(folder)])
    with pytest.raises(gt.Error, match="no kernel is left for dense_"), pytest.warns(gt.CheckWarning, match="again"):
        gt.load(folder, "cuda", compile=False).model()


@pytest.mark.gpu
def test_an_offline_export_passes_on_the_gpu(tmp_path, monkeypatch):
    from test_export_model import small_cnn

    from gputune.backend.gpu import Gpu

    monkeypatch.setenv("GPUTUNE_CACHE", str(tmp_path / "cache"))
    path, inputs = small_cnn(tmp_path / "net.onnx"), {"image": np.ones((1, 3, 8, 8), np.float32)}
    folder = exported(tmp_path, path, Gpu().info.target.name)
    assert_close(gt.load(folder, "cuda", compile=False).model().run(inputs)[0], onnx_runtime(path, inputs)[0])
    assert len(list((tmp_path / "cache").glob("*.passed"))) >= 3
