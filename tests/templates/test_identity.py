"""What renames a kernel or restarts a budget, and what does not. Files of the first release keep serving."""

import shutil
from dataclasses import dataclass, replace

import numpy as np
import pytest
from support import ADD, DENSE, ROOT, Scale, assert_close, built_in, column, random_inputs

import gputune as gt
from gputune.core.target import TARGETS
from gputune.templates import source
from gputune.templates.cores.simt import SimtCore
from gputune.templates.ops.dense.gemv import Gemv
from gputune.templates.user import UserKernel

RELEASED = ROOT / "tests/data/format1"
CONV = gt.Conv2d((1, 4, 8, 8), (4, 4, 3, 3), bias=True, activation="relu")
CLASSIFIER = gt.Dense((1, 4), (3, 4), bias=True)


def forget():
    source.expand.cache_clear()


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Edits a copy of the CUDA files, which this process then renders from."""
    folder = shutil.copytree(source.CUDA_FOLDER, tmp_path / "templates")
    monkeypatch.setattr(source, "CUDA_FOLDER", folder)

    def change(file, old, new):
        text = (folder / file).read_text()
        assert old in text
        (folder / file).write_text(text.replace(old, new))
        forget()

    forget()
    yield change
    forget()


@pytest.fixture
def records(tmp_path):
    """Eight trials each of CONV and CLASSIFIER."""
    for workload in (CONV, CLASSIFIER):
        gt.tune(workload, tmp_path / "records.h5", 8, strategy="replay-func", runner="offline")
    return tmp_path / "records.h5"


def prints(workload, target="a100"):
    return {name: variant.fingerprint for name, variant in built_in(workload, target).variants.items()}


def counted(records, workload):
    return gt.tune(workload, records, 0, runner="offline").tasks[0].trials


def test_a_new_field_renames_nothing_while_it_has_its_default():
    @dataclass(frozen=True)
    class Later(gt.Dense):
        sparsity: str | None = None

    later = Later(DENSE.input, DENSE.weight, bias=True, activation="relu")
    assert (later.name, prints(later)) == (DENSE.name, prints(DENSE)) and later.name == "dense_24x40_36x40_566187bf7a"
    assert replace(later, sparsity="2:4").name != DENSE.name


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        ("cores/common.cuh", "#define UNROLL", "// a remark\n\n/* and\nanother */ #define   UNROLL", set()),
        (
            "cores/hardware_mma.cuh",
            "ldmatrix.sync",
            "ldmatrix .sync",
            {"mma", "mma_repacked", "mma_turned", "mma_stem"},
        ),
        ("cores/float32.cuh", "float;", "float; using other_t = int;", set()),
        (
            "ops/conv2d/gemm.cu",
            "index >= K * FILTERS",
            "index > K * FILTERS",
            {"wmma_repacked", "mma_repacked", "mma_turned"},
        ),
        ("ops/conv2d/first_layer.cu", "i += THREADS", "i += 1", {"first_layer"}),
        (
            "cores/split.cuh",
            "+= sums.get(v)",
            "-= sums.get(v)",
            {"wmma", "mma", "wmma_repacked", "mma_repacked", "mma_turned"},
        ),
    ],
)
def test_an_edit_changes_just_the_variants_that_it_reaches(edit, file, old, new, changed):
    before = prints(half := replace(CONV, dtype="float16"))
    edit(file, old, new)
    assert {name for name, after in prints(half).items() if after != before[name]} == changed


def test_a_new_default_or_value_of_a_knob_changes_nothing(monkeypatch):
    before, knobs = prints(CLASSIFIER), Gemv.knobs
    monkeypatch.setattr(Gemv, "knobs", lambda self: knobs(self) | {"threads": (32, 64, 128, 256, 512)})
    monkeypatch.setattr(SimtCore, "default_tiles", None)
    assert prints(CLASSIFIER) == before


@pytest.mark.long
def test_a_changed_grid_restarts_its_variant_and_no_other(records, monkeypatch):
    kept = sum('"simt"' in config for config in column(records, "config")[-8:])
    assert counted(records, CLASSIFIER) == 8 > kept > 0
    blocks = Gemv._blocks
    monkeypatch.setattr(Gemv, "_blocks", lambda self, config: blocks(self, config) + 1)
    forget()
    try:
        assert (counted(records, CLASSIFIER), counted(records, CONV)) == (kept, 8)
        assert gt.tune(CLASSIFIER, records, 0, runner="offline").tasks[0].config["variant"] == "simt"
        assert gt.tune(CLASSIFIER, records, kept + 2, runner="offline").new_trials == 2
    finally:
        monkeypatch.undo()
        forget()
    assert counted(records, CLASSIFIER) >= 8


@pytest.mark.long
def test_a_comment_restarts_nothing_and_an_edit_leaves_what_was_tuned(records, edit, tmp_path):
    gt.export(records, tmp_path / "before")
    edit("cores/epilogue.cuh", "struct Epilogue", "// edited\nstruct Epilogue")
    assert counted(shutil.copy(records, tmp_path / "copy.h5"), CONV) == 8
    assert not gt.load(records, "offline").lookup(CONV).template_changed

    edit("cores/epilogue.cuh", "struct Epilogue", "using edited_t = int;\nstruct Epilogue")
    gt.export(records, tmp_path / "after")
    before, after = ({path.name: path.read_bytes() for path in (tmp_path / at).iterdir()} for at in ("before", "after"))
    lib = gt.load(records, "offline")
    match, other = lib.lookup(CONV), lib.lookup(replace(CONV, bias=False))
    assert before == after and match.template_changed and "edited_t" not in match._kernel.source
    assert "edited_t" in other._kernel.source and other.evidence is other.seconds is None
    result = gt.tune(CONV, records, 2, runner="offline")
    assert result.new_trials == 2 and result.tasks[0].config == match.config


def test_a_users_template_keeps_its_released_fingerprint():
    assert UserKernel(Scale("right"), TARGETS["v100"]).fingerprint == "956858bda056f784"


@pytest.mark.filterwarnings("error")
def test_the_released_samples_export_and_run_as_they_were_tuned(tmp_path):
    gt.export(RELEASED / "records.h5", tmp_path / "kernels")
    for old in (RELEASED / "export").glob("*.cu"):
        assert (tmp_path / "kernels" / old.name).read_bytes() == old.read_bytes()
    for loaded in (RELEASED / "export", RELEASED / "records.h5", tmp_path / "kernels"):
        lib = gt.load(loaded, "offline", strict=True)
        for workload in (ADD, DENSE):
            match, inputs = lib.lookup(workload), random_inputs(workload)
            assert (match.found, match.template_changed) == ("exact", workload is DENSE)
            assert_close(lib.bind(workload)(*inputs.values()), workload.reference(inputs))


@pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")
def test_an_onnx_model_gets_defaults_for_the_layers_that_a_released_export_lacks(runner, tmp_path, request):
    pytest.importorskip("onnxruntime")
    from onnx_models import Builder, onnx_runtime

    if request.node.get_closest_marker("gpu"):
        pytest.skip("the export is a V100's")
    net = Builder(x=[1, 4, 8, 8])
    x = net.MaxPool(net.Relu(net.Conv("x", net.random(4, 4, 3, 3), net.random(4))), kernel_shape=[2, 2], strides=[2, 2])
    path = net.save(
        tmp_path / "m.onnx", net.Gemm(net.Flatten(net.GlobalAveragePool(x)), net.random(3, 4), net.random(3), transB=1)
    )
    if runner == "cuda":
        request.getfixturevalue("standin")(exports=[str(RELEASED / "network")])
    with pytest.raises(gt.Error, match=r"strict=True.*Pool2d"):
        gt.load(RELEASED / "network", runner, strict=True).prepare(gt.load_tasks(path))
    lib, inputs = gt.load(RELEASED / "network", runner), {"x": net.random(1, 4, 8, 8)}
    assert [lib.lookup(task).found for task in gt.load_tasks(path)] == ["exact", "default", "default", "exact"]
    assert_close(lib.model(path).run(inputs)[0], onnx_runtime(path, inputs)[0])


@pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")
def test_a_module_that_ran_on_a_released_export_still_does(standin_torch):
    import torch
    from torch import nn

    layers = [nn.Conv2d(4, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)]
    module, x = nn.Sequential(*layers), torch.from_numpy(np.random.default_rng(0).random(CONV.input, "f"))
    standin_torch(exports=[str(RELEASED / "network")])
    for runner in ("offline", "cuda"):
        patched = gt.load(RELEASED / "network", runner).patch(module, compare=False)
        torch.testing.assert_close(patched(x), module(x))
        assert [layer.workload for layer in patched.layers if layer.reason == "exact"] == [CONV, CLASSIFIER]
