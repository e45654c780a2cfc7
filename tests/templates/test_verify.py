"""`verify`, tolerances for each output, and arguments that depend on the config."""

import functools
import importlib
import pickle
import sys
import threading

import cloudpickle
import numpy as np
import pytest
from own_kernels import SAXPY, X, Y, checked, saxpy, tuned, written
from support import Scale, to_device, to_host

import gputune as gt
from gputune.backend import gpu, nvrtc
from gputune.core.target import TARGETS
from gputune.core.trial import TrialError
from gputune.runner import jobs, timing
from gputune.runner.cases import CaseStore
from gputune.runner.user_checks import are_alike
from gputune.templates.verify import run_verify
from gputune.tuner.task import tunable_of

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")

# With blocks of 64, it leaves an element out.
SUMS = """\
__global__ void sums(float* sums, const float* x, int n) {
    if (threadIdx.x > 0) return;
    const int first = blockIdx.x * BLOCK;
    for (int i = first + (BLOCK == 64); i < n && i < first + BLOCK; ++i) sums[blockIdx.x] += x[i];
}
"""


def blocks_for(config):
    return -(-300 // config["BLOCK"])


def has_the_total(outputs, arguments):
    return np.isclose(outputs["sums"].sum(), arguments["x"].sum(), atol=1e-3)


def sums(folder, blocks=(64, 32), x=X, **options):
    arguments = {"sums": lambda c: np.zeros(blocks_for(c), "f"), "x": x, "n": np.int32(300)}
    settings = {"grid": blocks_for, "block": lambda c: c["BLOCK"], "verify": has_the_total} | options
    return gt.SourceKernel(written(folder, SUMS, "sums.cu"), "sums", {"BLOCK": blocks}, arguments, **settings)


def tunable(kernel):
    return tunable_of(kernel, TARGETS["v100"])


def judged(kernel, **outputs):
    """By its verify alone, which needs no compiler."""
    tunable(kernel).cases()[0].at(kernel.default).verify(outputs)


@pytest.fixture
def measured(standin, monkeypatch):
    """Checks and times a config as a GPU's worker does."""
    standin(launch_seconds=1e-3)
    device = gpu.Gpu.claim(0)
    monkeypatch.setattr(jobs, "_claim", jobs.Claim(device, CaseStore(device, 2**30)))

    def measure(kernel, block):
        subject, config = tunable(kernel), {"BLOCK": block}
        binary = nvrtc.build(rendered := subject.render(config), subject.target)
        candidate = jobs.Candidate(config, binary.linked(rendered), binary)
        return jobs.measure(subject, [candidate], jobs.Policy(60, cold=False), timing.SAMPLES, None)[0]

    return measure


@pytest.mark.long
def test_partial_sums_are_tuned_called_and_exported(cuda, tmp_path):
    large = np.pad(X, (0, 2**18))  # so a GPU's worker is sent the kernel only once
    kernel, records = sums(tmp_path, [64, 32], large), tmp_path / "r.h5"
    task = tuned(kernel, records, "cuda")
    assert task.check == "gpu, whole, with verify"
    failed = {row["BLOCK"]: row["message"] for row in gt.load_trials(records) if row["failure"]}
    assert failed == {64: "verify gave False"}
    gt.export(records, tmp_path / "out")
    x, count = to_device("cuda", np.ones_like(large)), blocks_for(task.config)
    for call in (gt.load(records, "cuda").bind(kernel), gt.load(tmp_path / "out", "cuda").bind(kernel.name)):
        assert to_host(call(to_device("cuda", np.zeros(count, "f")), x)[0]).sum() == 300
        with pytest.raises(gt.Error, match=f"sums.*{count}"):
            call(to_device("cuda", np.zeros(99, "f")), x)


@pytest.mark.long
def test_verify_is_part_of_the_check_on_first_use(standin, tmp_path):
    with pytest.raises(gt.Error, match=r"no kernel is left.*verify gave False"):
        gt.load(None, "cuda").bind(sums(tmp_path, [64]))
    assert gt.load(None, "cuda").bind(sums(tmp_path, [32]))
    for _ in range(2):  # it leaves no verdict behind
        with pytest.raises(gt.Error, match="could not be checked: verify raised KeyError"):
            gt.load(None, "cuda").bind(sums(tmp_path, [32], verify=lambda outputs, _: outputs["typo"]))


def test_a_failed_assertion_names_its_line_in_a_worker_too():
    def verify(outputs, arguments):
        raise AssertionError

    with pytest.raises(TrialError, match=r"at test_verify.py:\d+: raise AssertionError"):
        run_verify(cloudpickle.loads(cloudpickle.dumps(verify)), {}, {}, {})


@pytest.mark.long
def test_verify_is_asked_again_after_the_timing(measured, tmp_path):
    source = "__device__ int calls;\n" + SAXPY.replace("a * x[i]", "a * x[i] + (i == 0 && calls++ > 0)")
    kernel = saxpy(tmp_path, source, [32], reference=None, verify=lambda o, v: np.isclose(o["y"], v["y"] + 2 * v["x"]))
    with pytest.raises(TrialError, match=r"for 1 of 300 elements, first at \[0\]"):
        measured(kernel, 32)


@pytest.mark.long
def test_a_mistake_in_verify_is_no_verdict_on_the_kernel(tmp_path):
    records = tmp_path / "r.h5"
    assert "verify raised KeyError" in tuned(sums(tmp_path, [32], verify=lambda o, _: o["typo"]), records).failure
    assert {row["failure"] for row in gt.load_trials(records)} == {"exception"}


def asserts(outputs, arguments):
    np.testing.assert_allclose(outputs["y"], arguments["x"])


@pytest.mark.parametrize(
    ("verify", "kind", "message"),
    [
        (lambda o, v: False, TrialError, "wrong: verify gave False$"),
        (lambda o, v: np.arange(6).reshape(2, 3) < 4, TrialError, r"for 2 of 6 elements, first at \[1, 1\]"),
        (lambda o, v: [True, False], TrialError, "for 1 of 2"),
        (asserts, TrialError, r"wrong: an assertion of verify failed at test_verify.py:\d+: Not equal"),
        (lambda o, v: o["z"], TrialError, r"exception: verify raised KeyError at .*'z' \(the outputs are y\)"),
        (lambda o, v: None, gt.Error, "not None; if it only asserts"),
        (lambda o, v: 0.3, gt.Error, "not 0.3"),
        (lambda o, v: o["y"][:0] > 0, gt.Error, "must return True, False"),
        (lambda o, v: [o["y"] > 0, True], gt.Error, "must return True, False"),
    ],
)
def test_only_truth_passes(verify, kind, message, tmp_path):
    with pytest.raises(kind, match=message):
        judged(saxpy(tmp_path, verify=verify), y=Y)


@pytest.mark.parametrize(
    "verify",
    [
        lambda o, v, c: c == {"BLOCK": 32},
        lambda o, v, config=None: config == {"BLOCK": 32},
        lambda o, v, n=7: n == 7,
        lambda o, v: o["y"].dtype == v["x"].dtype == v["a"].dtype == np.float64 and v["n"] == 300,
        lambda o, v: o["pairs"]["b"] == v["pairs"]["b"],
    ],
)
def test_what_verify_is_given(verify, tmp_path):
    pairs = np.array([(1, 2), (3, 4)], [("a", "f4"), ("b", "i4")])
    judged(saxpy(tmp_path, arguments={"pairs": pairs}, verify=verify), y=Y, pairs=pairs.view("u1").reshape(2, 8))


@pytest.mark.long
@pytest.mark.parametrize(
    ("before", "after", "options", "message"),
    [
        ("i < n", "i < 0", {"reference": None}, "unwritten: it changes no array"),
        ("i < n", "true", {"reference": None}, "wrote after buffer y"),
        ("+=", "-=", {}, r"y\[0\] is"),
        ("+=", "-=", {"reference": lambda v: {"y": None}, "verify": lambda o, v: list(o) != ["y"]}, "gave False"),
        ("y[i] +=", "y[i] = ((float*)x)[i] =", {"reference": lambda v: {"y": None}}, "changed its input x"),
    ],
)
def test_the_other_checks_still_hold(before, after, options, message, tmp_path):
    with pytest.raises(TrialError, match=message):
        checked(saxpy(tmp_path, SAXPY.replace(before, after), **{"verify": lambda o, v: True} | options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"verify": True}, "verify must be a function of"),
        ({"verify": lambda outputs: True}, "verify must be a function of"),
        ({"rtol": {"x": 0.1}}, "a key of rtol must be one of 'y', not 'x'"),
        ({"atol": {"y": -1}}, "atol must be a finite number"),
        ({"arguments": {"x": lambda c: c["typo"]}}, "the function for argument x raised KeyError"),
        ({"arguments": {"n": lambda c: 300}}, "n must be a NumPy array or scalar"),
        ({"arguments": {"x": lambda c: Y}}, "y and x share memory"),
        ({"arguments": {"x": Y}, "reference": None, "verify": lambda o, v: True}, "y and x share memory"),
        ({"arguments": {"x": lambda c: X, "y": lambda c: Y}, "reference": None}, "needs a reference or verify"),
    ],
)
def test_bad_arguments_are_named(options, message, tmp_path):
    with pytest.raises(gt.Error, match=message):
        saxpy(tmp_path, **options)


def test_each_output_has_its_own_tolerance(tmp_path):
    kernel = saxpy(tmp_path, reference=lambda v: {"y": v["y"], "x": v["x"]}, rtol={"y": 0.5}, atol={"x": 3})
    expected = tunable(kernel).cases()[0].expected
    assert expected["y"].tolerance[0] == 0.5 and expected["x"].tolerance == (1e-4, 3)
    template = Scale("right")
    template.rtol, template.atol = {template.render(template.default).output.name: 0.5}, {}
    assert [each.tolerance for each in tunable(template).cases()[0].expected.values()] == [(0.5, 1e-4)]


def shifted(folder, **options):
    """With blocks of 32, it reads the padding."""
    source = SAXPY.replace("i < n", "i < 300").replace("x[i]", "x[i + n - (BLOCK == 32)]")
    padded = {"x": lambda c: np.pad(X, (c["BLOCK"], 0)), "n": lambda c: np.int32(c["BLOCK"])}
    return saxpy(folder, source, (32, 64, 128), arguments=padded, **options)


@pytest.mark.long
def test_the_reference_gets_each_configs_own_arguments(measured, tmp_path):
    kernel = shifted(tmp_path, reference=lambda v: {"y": v["y"] + 2 * v["x"][v["n"] :]})
    assert measured(kernel, 64).check == "gpu, whole"
    with pytest.raises(TrialError, match=r"y\[0\] is"):
        checked(kernel)


@pytest.mark.long
def test_configs_vote_with_their_own_inputs_but_not_on_their_own_outputs(tmp_path):
    subject = tunable(shifted(tmp_path, reference=None))
    wrong, right, other = (jobs.outputs_on_host(subject, {"BLOCK": block}, 60) for block in (32, 64, 128))
    assert are_alike(right, other) and not are_alike(wrong, right)
    subject.witnesses = [{"BLOCK": 128}]
    assert "against the output of" in jobs.check_on_host(subject, {"BLOCK": 64}, 60)
    with pytest.raises(TrialError, match="writes sums, which depends on the config, so it needs a reference or verify"):
        checked(sums(tmp_path, [32], verify=None))


def test_a_dtype_that_follows_the_config_brings_its_own_tolerance(tmp_path):
    kernel = saxpy(tmp_path, arguments={"y": lambda c: Y.astype(f"float{c['BLOCK']}")})
    [case] = tunable(kernel).cases()
    assert [case.at({"BLOCK": bits}).expected["y"].tolerance[0] for bits in (32, 64)] == [1e-4, 1e-9]
    assert kernel.render({"BLOCK": 64}).output.dtype == "float64"


def test_a_search_makes_an_array_once_for_the_knobs_that_it_depends_on(tmp_path):
    calls = []
    kernel = saxpy(tmp_path, arguments={"x": lambda c: calls.append(0) or np.resize(X, 268 + c["BLOCK"])})
    before = len(calls)
    shapes = [kernel.render({"BLOCK": block, "OTHER": other}).buffers[1].shape for block in (64, 96) for other in "ab"]
    assert shapes == [(332,), (332,), (364,), (364,)] and len(calls) == before + 2


class Within:
    def __init__(self, most):
        self.most = most

    def __call__(self, outputs, arguments):
        return abs(outputs["sums"].sum() - arguments["x"].sum()) < self.most


def test_records_follow_the_check_but_not_the_space(tmp_path):
    first, other_space = (tunable(sums(tmp_path, blocks)) for blocks in ([32, 64], [128]))
    assert (first.name, first.fingerprint) == (other_space.name, other_space.fingerprint)
    checks = [lambda o, v: True, Within(1), Within(2), functools.partial(has_the_total), None]
    edited = [tunable(sums(tmp_path, verify=verify)) for verify in checks]
    assert {each.name for each in edited} == {first.name} and len({each.fingerprint for each in edited}) == len(checks)
    assert len({tunable(saxpy(tmp_path, rtol={"y": most})).fingerprint for most in (0.1, 0.2)}) == 2

    def padded(x):
        return saxpy(tmp_path, arguments={"x": lambda c: np.pad(x, c["BLOCK"])}, reference=None).name

    assert padded(X) == padded(Y) != padded(X[1:])


def test_a_kernel_that_uses_none_of_it_keeps_its_identity(tmp_path):
    kernel = tunable(saxpy(tmp_path, rtol=0.5))
    assert (kernel.name, kernel.fingerprint) == ("saxpy_f6b94d2723", "8a72d3770572:e2b5e72dbebb:a7eec31589ee")


def test_a_worker_needs_none_of_the_users_modules(tmp_path, monkeypatch):
    written(tmp_path, "def never(outputs, arguments):\n    return False\n", "my_checks.py")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        sent = pickle.dumps(tunable(saxpy(tmp_path, verify=importlib.import_module("my_checks").never)))
    del sys.modules["my_checks"]
    with pytest.raises(TrialError, match="verify gave False"):
        judged(pickle.loads(sent).template, y=Y)
    lock = threading.Lock()
    with pytest.raises(gt.Error, match="cannot be pickled"):
        tunable(saxpy(tmp_path, verify=lambda o, v: lock.locked())).without_data()


class PartialSums(gt.Template):
    """With blocks of 128, it writes nothing."""

    name, space, default = "partial_sums", gt.Space({"BLOCK": [32, 64, 128]}), {"BLOCK": 128}

    def render(self, config):
        block, count = config["BLOCK"], blocks_for(config)
        source = SUMS.replace("return;", "return; if (BLOCK == 128) return; sums[blockIdx.x] = 0;")
        buffers = [gt.Buffer("x", "float32", 300), gt.Buffer("sums", "float32", count, "output")]
        launch = gt.Launch("sums", count, block, ("sums", "x", "n"))
        return gt.Kernel(f"#define BLOCK {block}\n{source}", buffers, [launch], values={"n": np.int32(300)})

    def verify(self, outputs, arguments, config):
        return np.isclose(outputs["sums"][0], arguments["x"][: config["BLOCK"]].sum(), atol=1e-3)


@pytest.mark.long
def test_a_template_has_verify_too(measured):
    assert measured(PartialSums(), 32).check == "gpu, whole, with verify"
    for block, message in ((64, "wrong: verify gave False"), (128, "unwritten: it changes no array")):
        with pytest.raises(TrialError, match=message):
            measured(PartialSums(), block)
