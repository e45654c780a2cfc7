"""`doctor --kernels`."""

import getpass
import json
import socket
from dataclasses import replace

import pytest
from draws import VARIANTS

import gputune as gt
from gputune.core.space import config_key
from gputune.core.target import TARGETS
from gputune.core.trial import Failure, TrialError
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.cores.gemm import Gemm
from gputune.templates.ops import OPERATORS
from gputune.templates.variant import Variant
from gputune.tools import survey
from gputune.tools.survey_plan import specimens

POOLING = ("doctor", "--kernels", "pool2d", "float32")
FIRST, *OTHERS = specimens(TARGETS["v100"], POOLING[2:])
RIGHT, ALL = len(OTHERS), len(OTHERS) + 1


@pytest.fixture(scope="module")
def planned():
    return {name: specimens(TARGETS[name]) for name in ("v100", "t4", "h100")}


def variant_of(specimen):
    return specimen.operator.variants[specimen.config["variant"]]


def subclasses(kind):
    return {each for child in kind.__subclasses__() for each in (child, *subclasses(child))}


@pytest.mark.long
def test_it_reaches_every_variant(planned):
    every = [specimen for found in planned.values() for specimen in found]
    workloads = {specimen.operator.workload for specimen in every if not specimen.operator.workload.ranges}
    declared = {(workload.op, variant.name) for workload in workloads for variant in workload.variants(TARGETS["v100"])}
    assert {specimen.labels[:2] for specimen in every} == declared == set(VARIANTS)
    assert {op for op, _ in declared} == set(OPERATORS)
    kinds = {kind for kind in subclasses(Variant) if kind.__module__.startswith("gputune")}
    assert kinds <= {kind for specimen in every for kind in type(variant_of(specimen)).__mro__}
    assert [s.config for s in every if s.operator.problem(s.config)] == []


@pytest.mark.long
@pytest.mark.parametrize("target", ["v100", "t4", "h100"])
def test_each_variant_runs_in_each_type_with_its_ranges_forms_splits_and_pipelines(planned, target):
    groups = {}
    for specimen in planned[target]:
        groups.setdefault(specimen.labels, []).append(specimen)
    for (op, name, dtype), group in groups.items():
        variant, workloads = variant_of(group[0]), [specimen.operator.workload for specimen in group]
        assert any(workload.ranges for workload in workloads) == variant.takes_ranges, (op, name, dtype)
        if op == "dense":
            assert any(workload.gated for workload in workloads)
            is_plain = dtype in ("tf32", "split") or (name, dtype) == ("volta", "bfloat16")
            bits = {None} if is_plain else {4, 8} if name == "tensor_gemv" else {None, 4, 8}
            assert {workload.weight_bits for workload in workloads} == bits
        if isinstance(variant, Gemm):
            assert {
                (op, name, each.name) for each in variant.core.dtypes if variant.core.serves(each, variant.target)
            } <= set(groups)
            copies = target == "h100" and (name.partition("_")[0], dtype) not in (
                ("simt", "bfloat16"),
                ("mma", "split"),
            )
            values = {knob: {(variant.usual | s.config)[knob] for s in group} for knob in variant.knobs()}
            assert values["stages"] == ({1, 2, 3, 4} if copies else {1, 2}), (op, name, dtype)
            assert values["ahead"] == {1, 2} and values["split_k"] > {1} and values["split_warps"] == {1, 2, 4, 8}
            assert op != "dense" or values["tail"] == {0, 1}, (name, dtype)
    for op in OPERATORS:
        assert {dtype for each, _, dtype in groups if each == op} >= {"float32", "float16", "bfloat16"}


@pytest.mark.long
def test_the_table_says_what_ran_and_nothing_private(cli, standin, tmp_path):
    status, output, _ = cli(*POOLING)
    assert status == 0 and output.endswith(f"\n{ALL} of {ALL} kernels are right.\n")
    assert ["pool2d", "teams", f"{ALL}/{ALL}", *"----"] in [line.split() for line in output.splitlines()]
    assert all(word in output for word in ("(sm_", "CUDA 1", "NVRTC 1", gt.__version__))
    assert not any(word in output for word in (socket.gethostname(), getpass.getuser(), "GPU-", str(tmp_path)))


@pytest.mark.long
@pytest.mark.parametrize(
    ("planted", "failure"),
    [
        ("y[0] = 1234.f; return;", "unwritten"),
        ("y[0] = x[1ll << 44];", "fault"),
        ("for (volatile float* p = y; *p != 1234.5f;) {}", "timeout"),
        ("const_cast<float*>(x)[0] = 1234.f;", "wrong: on random inputs, output"),
        ("this is not CUDA", "compile"),
    ],
)
def test_a_fault_costs_one_kernel(cli, standin, monkeypatch, planted, failure):
    render = BuiltInKernel.render

    def spoilt(operator, config):
        kernel = render(operator, config)
        if (operator.name, config) != (FIRST.operator.name, FIRST.config):
            return kernel
        body = kernel.source.index("{", kernel.source.rindex("__global__")) + 1
        return replace(kernel, source=kernel.source[:body] + planted + kernel.source[body:])

    monkeypatch.setattr(BuiltInKernel, "render", spoilt)
    monkeypatch.setattr("gputune.cli.survey.HANG_SECONDS", 10 if failure == "timeout" else 60)
    status, output, _ = cli(*POOLING)
    assert (
        status == 1 and f"FAILED {RIGHT}/{ALL}" in output and output.endswith(f"{RIGHT} of {ALL} kernels are right.\n")
    )
    assert f"FAILED {FIRST.operator.workload.describe()}, with {config_key(FIRST.config)}: {failure}" in output


@pytest.mark.long
def test_an_interrupted_run_prints_what_it_has(cli, standin, monkeypatch):
    def interrupted(runner, chosen):
        yield from survey.survey(runner, chosen[:1])
        raise KeyboardInterrupt

    monkeypatch.setattr("gputune.cli.survey.survey", interrupted)
    status, output, _ = cli(*POOLING, "--json")
    report = json.loads(output)
    assert (status, report["ok"], report["right"], report["planned"]) == (1, False, 1, ALL)
    assert [(kernel["variant"], kernel["failure"]) for kernel in report["kernels"]] == [("teams", None)]


def test_a_failures_message_names_no_folder(cli, standin, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", home := str(tmp_path / "Jo Doe"))

    def fails(*arguments):
        raise TrialError(Failure.COMPILE, f"cannot open {home}/a/b.h\n  File /opt/jo/x.py\nOSError: '/opt/jo/x.so' 1/2")

    monkeypatch.setattr(BuiltInKernel, "render", fails)
    assert "compile: cannot open b.h OSError: 'x.so' 1/2\n" in cli(*POOLING)[1]


@pytest.mark.long
def test_it_says_when_there_is_nothing_to_run(cli, standin, monkeypatch):
    status, _, errors = cli("doctor", "--kernels", "dense", "mma")
    assert status == 2 and "no kernel for Tesla V100-SXM2-32GB matches 'dense mma'" in errors
    standin(gpus=[])
    for has_device, message in ((False, "this machine has none"), (True, "Check nvidia-smi")):
        monkeypatch.setattr("gputune.backend.gpu.has_nvidia_device", lambda found=has_device: found)
        status, output, errors = cli("doctor", "--kernels")
        assert status == 1 and not output and message in errors
