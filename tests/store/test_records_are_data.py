"""Text from a records file never runs on the host, and never becomes a path or C code."""

import json
from dataclasses import replace

import numpy as np
import pytest
from onnx_models import Builder
from support import ADD, DENSE, Scale, assert_close, built_in, random_inputs

import gputune as gt
from gputune.backend.nvrtc import WRITING_FLAG
from gputune.store import hdf5
from gputune.store.file import read_records
from gputune.store.table import Table


def rewritten(path, task, change=dict, **columns):
    """Records as another machine might send them."""
    gt.tune(task, path, 1, runner="offline")
    table = read_records(path)
    rows = (table.record(row) for row in range(len(table)))
    rows = [replace(r, kernel=r.kernel and json.dumps(change(json.loads(r.kernel))), **columns) for r in rows]
    path.write_bytes(hdf5.encode(Table.of(rows)))
    return path


@pytest.fixture
def marking(tmp_path):
    """Adds host code to a kernel's source. The test fails if it runs."""
    mark = tmp_path / "ran"
    code = f'extern "C" int creat(const char*, int);\nstatic int mark = creat("{mark}", 0600);'
    yield lambda kernel: kernel | {"source": f"{kernel['source']}\n#ifndef __CUDACC_RTC__\n{code}\n#endif\n"}
    assert not mark.exists()


@pytest.mark.long
def test_a_built_in_kernel_runs_from_our_templates(marking, tmp_path, cli):
    net = Builder(x=[24, 40])
    model = net.save(tmp_path / "n.onnx", net.Relu(net.Gemm("x", net.random(36, 40), net.random(36), transB=1)))
    records, inputs = rewritten(tmp_path / "r.h5", DENSE, marking), random_inputs(DENSE)
    gt.export(records, tmp_path / "k", model=model)
    assert "creat" in (tmp_path / f"k/{DENSE.name}.cu").read_text()
    for source in (records, tmp_path / "k"):
        lib = gt.load(source, "offline", strict=True)
        assert_close(lib.bind(DENSE)(**inputs), DENSE.reference(inputs))
    assert np.array_equal(*(each.run({"x": inputs["x"]})[0] for each in (lib.model(), lib.model(model))))
    status, output, _ = cli("inspect", model, "--records", records)
    assert status == 0 and "only counted in today's built-in kernels" in output
    assert gt.tune(DENSE, records, 2, runner="offline").tasks[0].config


def test_a_users_kernel_runs_from_its_object_and_not_by_name(marking, tmp_path):
    lib = gt.load(rewritten(tmp_path / "r.h5", Scale("right"), marking), "offline")
    with pytest.raises(gt.Error, match="pass the SourceKernel or the Template itself"):
        lib.bind("scale")
    with pytest.warns(gt.UntunedWarning):
        assert lib.bind(Scale("right"))(np.ones(100, np.float32)).tolist() == [2] * 100


def test_a_stored_kernel_cannot_pass_for_a_generated_one(marking, tmp_path, plans):
    net = Builder(x=[4])
    model = net.save(tmp_path / "n.onnx", net.Tanh("x"))
    gt.load(None, "offline").model(model)
    workload = json.dumps({"op": "custom", "name": next(iter(plans[0].kernels))})
    with pytest.raises(gt.Error, match="two kernels have the name generated_"):
        gt.export(rewritten(tmp_path / "r.h5", ADD, marking, workload=workload), tmp_path / "k", model=model)


def test_a_config_cannot_carry_code():
    operator = built_in(ADD)
    with pytest.raises(gt.Error, match="a knob must be a C identifier"):
        operator.render(operator.default() | {"A = 1; int B": 1})


@pytest.mark.long
@pytest.mark.parametrize("op", ["custom", "generated", "later"])
@pytest.mark.parametrize("name", ["../outside", "/outside", "a/b", "", None])
def test_a_name_never_becomes_a_path(op, name, tmp_path):
    records = rewritten(tmp_path / "r.h5", ADD, workload=json.dumps({"op": op, "name": name}))
    with pytest.raises(gt.Error, match="must be a C identifier"):
        gt.export(records, tmp_path / "k")
    assert {path.name for path in tmp_path.iterdir()} == {"r.h5", "r.h5.lock"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda kernel: {"flags": ["-I/home"]}, "tuned with -I/home"),
        (lambda kernel: {"buffers": [each | {"alignment": "f()"} for each in kernel["buffers"]]}, "the alignment"),
        (lambda kernel: {"ranges": [["rows", 1, "f()"]]}, "rows must be a whole number"),
    ],
)
def test_flags_and_numbers_stay_what_they_are(change, cause, tmp_path):
    with pytest.raises(gt.Error, match=cause):
        gt.export(rewritten(tmp_path / "r.h5", ADD, lambda kernel: kernel | change(kernel)), tmp_path / "k")


def test_only_flags_that_write_are_left_out(tmp_path):
    flags = ["--std=c++17", f"--time={tmp_path}/outside"]
    gt.export(rewritten(tmp_path / "r.h5", ADD, lambda kernel: kernel | {"flags": flags}), tmp_path / "k")
    assert not list(tmp_path.glob("outside*"))
    usual = ["--use_fast_math", "-DTIME=pch", "-Xptxas=-O3,-dlcm=ca", "--ptxas-options=-v", "--no-source-include", "-G"]
    with_files = ["--pch", "--create-pch=x", "-Xptxas=-v,-o,x", "--fdevice-time-trace=x"]
    assert [flag for flag in usual + with_files if WRITING_FLAG.match(flag)] == with_files
