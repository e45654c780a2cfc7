"""The vendor's times, and how a patched module uses them. Over the stand-in, PyTorch's CPU kernels play cuDNN's."""

import gc
import json
from dataclasses import replace

import pytest
from support import built_in, column

import gputune as gt
from gputune.backend import nvrtc
from gputune.core.trial import Outcome
from gputune.runner import jobs, vendor
from gputune.runner.torch_cuda import STOCK, Precision
from gputune.store.file import read_records
from gputune.store.log import RunLog
from gputune.store.series import all_series

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")

A100 = ["NVIDIA A100-SXM4-40GB", 80]
CONV = gt.Conv2d((1, 4, 6, 6), (4, 4, 3, 3), bias=True)
FUSED = gt.Dense((2, 3, 8), (5, 8), bias=True, activation="relu")


@pytest.fixture(autouse=True)
def default_settings():
    yield
    torch.backends.cudnn.benchmark = False
    STOCK.apply(torch)


@pytest.fixture
def side_by_side(standin_torch, monkeypatch):
    """The worker's job, in this process. Returns the vendor's two outcomes."""
    monkeypatch.setattr(jobs, "_claim", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    time_undisturbed = vendor.time_undisturbed
    monkeypatch.setattr(vendor, "time_undisturbed", lambda *args: (gc.collect(), time_undisturbed(*args))[1])

    def run(workload):
        jobs.claim_gpu(0)
        operator = built_in(workload, jobs.claimed().gpu.info.target)
        kernel = operator.render(operator.default())
        candidate = jobs.Candidate(operator.default(), kernel, nvrtc.build(kernel, jobs.claimed().gpu.info.target))
        return vendor.side_by_side(operator, [candidate], jobs.Policy(10))[1:]

    return run


@pytest.mark.long
@pytest.mark.parametrize(
    ("workload", "labels"),
    [
        (
            gt.Conv2d((2, 5, 5, 4), (3, 2, 2, 6), 2, (1, 0, 2, 1), 1, 2, "NHWC", "float32", True, True, "relu"),
            {"conv2d NCHW", "conv2d NHWC"},
        ),
        (gt.Conv2d((1, 3, 6, 6), (4, 3, 3, 3), padding=1, activation="relu6"), {"conv2d NCHW", "conv2d NHWC"}),
        (FUSED, {"linear", "fused addmm and relu"}),
        (gt.Dense((3, 8), (5, 8), "float16", residual=True, activation="gelu"), {"linear", "addmm"}),
        (gt.Dense((3, 64), (5, 64), "bfloat16", residual=True, activation="gelu"), {"linear", "addmm"}),
        (gt.Conv2d((1, 8, 6, 6), (4, 8, 3, 3), dtype="bfloat16", bias=True), {"conv2d NCHW", "conv2d NHWC"}),
        (gt.BroadcastAdd((3, 1), (4,), activation="silu"), {"add"}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_each_call_passes_the_check_and_is_timed_on_live_tensors(workload, labels, side_by_side, monkeypatch):
    fastest, timed = vendor._fastest, []
    monkeypatch.setattr(vendor, "_fastest", lambda times, *rest: timed.append(set(times)) or fastest(times, *rest))
    assert all(outcome.seconds >= 0.099 for outcome in side_by_side(workload)) and timed == [labels] * 2


def test_tf32_is_set_against_tf32_and_against_the_defaults(side_by_side, standin):
    standin(gpus=[A100], tf32_share=0.1)
    for precision, expected in ((None, (0.1, 0.01)), ("tf32", (0.01, 0.01))):
        outcomes = side_by_side(replace(CONV, precision=precision))
        assert [outcome.seconds for outcome in outcomes] == pytest.approx(expected)


def test_a_failed_capture_spoils_no_other_time(side_by_side, standin):
    standin(uncapturable=["relu_"])
    for outcome in side_by_side(FUSED):
        assert (outcome.message, outcome.seconds) == ("fused addmm and relu", pytest.approx(0.1))


def test_a_time_under_the_roofline_is_refused(side_by_side, standin):
    standin(torch_seconds=1e-6)  # 2 MB take a V100 twice that
    for outcome in side_by_side(gt.BroadcastAdd((2**18,), (1,))):
        assert outcome.seconds is None and "under the roofline" in outcome.message


def layers(library, module, x, **options):
    patched = library.patch(module, x, **options)
    torch.testing.assert_close(patched(x), module(x), rtol=1e-2, atol=1e-2)
    return [(layer.taken, layer.reason.partition(":")[0]) for layer in patched.layers]


@pytest.mark.long
def test_bench_records_both_times_and_patch_uses_the_callers(standin_torch, cli, tmp_path, monkeypatch):
    standin_torch(gpus=[A100], tf32_share=0.1)
    path, source = tmp_path / "r.h5", tmp_path / "net.csv"
    source.write_text("op,input,weight,bias\nconv2d,1x4x6x6,4x4x3x3,yes")
    gt.tune(CONV, path, 1, runner="cuda")
    [row] = json.loads(cli("bench", source, "--records", path, "--runner", "cuda", "--json")[1])["tasks"]
    assert (row["vendor"], row["stock"]) == pytest.approx((0.1, 0.01)) and column(path, "kind")[-2:] == [
        "vendor",
        "stock",
    ]
    gt.export(path, tmp_path / "kernels")

    monkeypatch.setattr("gputune.integrations.comparison.faster_in_pytorch", None)
    for source in (path, tmp_path / "kernels"):
        standin_torch(exports=[str(tmp_path / "kernels")])
        x, patched = torch.randn(CONV.input), gt.load(source, "cuda").patch(nn.Conv2d(4, 4, 3))
        for tf32 in (True, False):
            torch.backends.cudnn.allow_tf32 = tf32
            patched(x)
            assert [layer.taken for layer in patched.layers] == [not tf32]


@pytest.mark.long
def test_a_layer_with_no_time_for_the_callers_settings_is_timed_once(standin_torch, tmp_path, monkeypatch):
    standin_torch(gpus=[A100], tf32_share=0.1, torch=False)
    path, module, x = tmp_path / "r.h5", nn.Conv2d(4, 4, 3), torch.randn(CONV.input)
    gt.tune(CONV, path, 1, runner="cuda")
    log = RunLog(path)
    log.add(all_series(read_records(path))[0].latest, "vendor", None, Outcome(0.1))
    log.close()
    library, random_state = gt.load(path, "cuda"), torch.get_rng_state()
    assert layers(library, module, x, compare=False) == [(True, "exact")]
    assert layers(library, module, x) == [(False, "PyTorch's own call is faster")]
    monkeypatch.setattr("gputune.integrations.comparison.faster_in_pytorch", None)
    assert layers(library, module, x) == [(False, "PyTorch's own call is faster")]
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        # Ours take 0.02 to 0.04, and PyTorch's first layer is three operators.
        ({"torch_seconds": 0.015}, [(True, "default"), (False, "PyTorch's own call is faster")]),
        ({"uncapturable": ["relu"]}, [(False, "it could not be timed against PyTorch's own call"), (True, "default")]),
        ({"torch_seconds": 0.001, "missing_operators": ["convolution"]}, [(True, "default")] * 2),
    ],
)
def test_an_untuned_layer_is_timed_against_all_that_it_replaces(standin_torch, settings, expected):
    standin_torch(**settings)
    module = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1)).eval()
    assert layers(gt.load(None, "cuda"), module, torch.randn(CONV.input), freeze=True) == expected


@pytest.mark.gpu
def test_on_a_gpu_every_layer_gets_a_verdict_and_bench_both_times(cli, tmp_path):
    module = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Linear(4, 4)).eval().cuda()
    for taken, reason in layers(gt.load(None, "cuda"), module, torch.randn(CONV.input).cuda()):
        assert taken or reason == "PyTorch's own call is faster"
    (tmp_path / "net.csv").write_text("op,input,weight,activation\nconv2d,1x64x56x56,64x64x3x3,relu")
    gt.tune(CONV, tmp_path / "r.h5", 1, runner="cuda")
    [row] = json.loads(cli("bench", tmp_path / "net.csv", "--records", tmp_path / "r.h5", "--json")[1])["tasks"]
    assert row["vendor"] and row["stock"], row["note"]


@pytest.mark.long
def test_a_recorded_loss_to_a_fused_call_does_not_settle_a_layer_that_pytorch_runs_unfused(standin_torch, tmp_path):
    standin_torch(torch=False)
    path, module, x = tmp_path / "r.h5", nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU()), torch.randn(CONV.input)
    gt.tune(gt.load_tasks(module, example_inputs=x), path, 1, runner="cuda")
    log = RunLog(path)
    log.add(all_series(read_records(path))[0].latest, "vendor", None, Outcome(0.001))
    log.close()
    assert layers(gt.load(path, "cuda"), module, x) == [(True, "exact")]
    assert layers(gt.load(path, "cuda"), module, x, compare=False) == [(False, "the vendor's kernel is faster")]


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="from PyTorch 2.9")
def test_the_newer_precision_settings_are_read_and_kept():
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    assert layers(gt.load(None, "offline"), nn.Conv2d(4, 4, 3), torch.randn(CONV.input)) == [(True, "default")]
    assert not Precision.current(torch).conv_tf32 and torch.backends.cudnn.rnn.fp32_precision == "tf32"
