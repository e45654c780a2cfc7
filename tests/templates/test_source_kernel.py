"""gt.SourceKernel: its arguments, and how it is checked and timed."""

import runpy
import shutil
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from own_kernels import SAXPY, X, Y, checked, saxpy, tuned, written
from support import ROOT, Scale, assert_close, to_device, to_host

import gputune as gt
from gputune.backend import gpu, nvrtc
from gputune.core.trial import TrialError
from gputune.runner import jobs, timing
from gputune.runner.cases import CaseStore
from gputune.tuner.task import tunable_of

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")
EXAMPLES = ROOT / "examples/kernels"
FAULTS = {
    "reduction": ("warp.cuh", "offset > 0", "offset > 1"),
    "stencil": ("stencil.cu", "x >= width - 1", "x >= width - 2"),
    "histogram": ("histogram.cu", "i < n;", "i < n - 1;"),
    "haxpy": ("haxpy.cu", "i < n / 2", "i < n / 2 - 1"),
}


@pytest.mark.long
@pytest.mark.parametrize("name", FAULTS)
def test_an_example_tunes_and_a_planted_fault_is_caught(name, runner, tmp_path):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    script = tmp_path / f"{name}.py"
    assert len(script.read_text().splitlines()) <= 20
    right = runpy.run_path(script)["kernel"]
    file, before, after = FAULTS[name]
    written(tmp_path, (tmp_path / file).read_text().replace(before, after), file)
    wrong = runpy.run_path(script)["kernel"]
    wrong.name = "planted"
    good, bad = gt.tune([right, wrong], trials=2, runner=runner).tasks
    assert good.check == ("cpu, whole" if runner == "offline" else "gpu, whole") and good.gbps > 0
    assert bad.config is None and "1 wrong" in bad.failure


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"a": np.float64(2)}, "argument a is float64, but parameter 3 of saxpy is float32"),
        ({"a": np.int32(2)}, "argument a is int32, but parameter 3 of saxpy is float32"),
        ({"n": np.int64(300)}, "argument n is int64, but parameter 4 of saxpy is int32"),
        ({"x": X.astype("d")}, "x is an array of float64, but parameter 2 of saxpy is a pointer to float32"),
        ({"x": np.float32(1)}, "argument x is float32, but parameter 2 of saxpy is a pointer"),
        ({"a": np.ones(1, "f")}, "a is an array of float32, but parameter 3 of saxpy is float32"),
        ({"extra": np.int32(1)}, "saxpy has 4 parameters, but gets 5 arguments"),
    ],
)
def test_arguments_are_checked_against_the_parameters(arguments, message, tmp_path):
    with pytest.raises(TrialError, match=message):
        checked(saxpy(tmp_path, 'extern "C" ' + SAXPY, arguments=arguments))


@pytest.mark.parametrize("wrong", [32, 256])
def test_offline_a_wrong_config_is_caught_whether_or_not_it_leads(wrong, tmp_path):
    source = SAXPY.replace("i < n", f"i < n - (BLOCK == {wrong})")
    tuned(saxpy(tmp_path, source, blocks=(32, 256)), tmp_path / "r.h5")
    trials = gt.load_trials(tmp_path / "r.h5")
    assert {trial["BLOCK"]: trial["failure"] for trial in trials} == {32: None, 256: None} | {wrong: "wrong"}


def test_such_a_mistake_stops_a_run_before_any_trial(tmp_path):
    with pytest.raises(gt.Error, match="a is float64"):
        tuned(saxpy(tmp_path, arguments={"a": np.float64(2)}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arguments": {"n": 300}}, r"n must be a NumPy array or scalar, such as np.int32"),
        ({"arguments": {"x": np.ones(0)}}, "x is empty"),
        ({"reference": lambda v: v["x"]}, "must give a dict"),
        ({"reference": lambda v: {"z": v["x"]}}, r"some of \['y', 'x'\], not \['z'\]"),
        ({"reference": lambda v: {"y": v["x"][1:]}}, r"shape \[299\] for y, whose shape is \[300\]"),
        ({"reference": lambda v: v["typo"]}, "raised KeyError"),
        ({"include": ["nowhere"]}, "include folder nowhere does not exist"),
        ({"default": {"BLOCK": 7}}, "default"),
        ({"blocks": ()}, "no config"),
        ({"entry": "saxpy(); int x"}, "as C.. spells it"),
        ({"reference": lambda v: {"y": [[1], [1, 2]]}}, "gives no array for y"),
        ({"reference": lambda v: {"y": v["y"] * np.nan}}, "nothing but NaN"),
        ({"flags": ["--pre-include=a.h"]}, "write an #include"),
        ({"flags": [3]}, "as text"),
        ({"rtol": -1}, "rtol must be"),
        ({"source": b"\0\1\2\0\0\0\xff"}, "is not text"),
    ],
)
def test_bad_arguments_are_named(options, message, tmp_path):
    with pytest.raises(gt.Error, match=message):
        saxpy(tmp_path, **options)


PARTICLE = np.dtype([("place", "f4", 2), ("kind", "i4")])
EVERY_TYPE = """
#include <cuda_bf16.h>
#include <cstdint>
struct Particle { float place[2]; int kind; };
namespace demo {
__global__ void all(int64_t* big, double2* wave, Particle* moved, __nv_bfloat16* coarse, bool* odd, const int8_t* small,
                    Particle step, double2 turn, __nv_bfloat16 half, uint8_t byte) {
    const int i = threadIdx.x;
    big[i] += small[i] + byte + SLIP;
    wave[i] = {wave[i].x * turn.x - wave[i].y * turn.y, wave[i].x * turn.y + wave[i].y * turn.x};
    moved[i].place[1] += step.place[1], moved[i].kind = step.kind;
    coarse[i] *= half;
    odd[i] = small[i] % 2;
}
}
"""


@pytest.mark.long
def test_every_kind_of_dtype_is_passed_checked_and_called(runner, tmp_path):
    rng = np.random.default_rng(0)
    particles = np.array([((at, at / 3), at) for at in range(5)], PARTICLE)
    arguments = {
        "big": 2**62 + np.arange(5),
        "wave": rng.random(5) + 1j * rng.random(5),
        "moved": particles,
        "coarse": rng.random(5).astype(ml_dtypes.bfloat16),
        "odd": np.zeros(5, bool),
        "small": np.int8([-128, 3, 0, 7, 127]),
        "step": particles[2],
        "turn": np.complex128(0.6 + 0.8j),
        "half": ml_dtypes.bfloat16(0.5),
        "byte": np.uint8(200),
    }

    def reference(v):
        v["moved"]["place"][:, 1] += v["step"]["place"][1] * (1 + 1e-6)
        v["moved"]["kind"] = v["step"]["kind"]
        big, odd = v["big"] + v["small"] + 200, v["small"] % 2
        return {"big": big, "wave": v["wave"] * v["turn"], "moved": v["moved"], "coarse": v["coarse"] / 2, "odd": odd}

    path, records = written(tmp_path, EVERY_TYPE), tmp_path / "r.h5"
    kernel = gt.SourceKernel(
        path, "demo::all", {"SLIP": [0, 1]}, arguments, default={"SLIP": 1}, grid=1, block=5, reference=reference
    )
    assert tuned(kernel, records, runner).config == {"SLIP": 0}
    assert any(f"big[0] is {2**62 + 73}, not {2**62 + 72}" == row["message"] for row in gt.load_trials(records))
    arguments["moved"] = particles.view(np.uint8).reshape(5, 12)
    given = [to_device(runner, each.copy()) for each in list(arguments.values())[:6]]
    big, wave, *_ = gt.load(records, runner).bind(kernel)(*given, turn=1j, byte=1)
    assert big is given[0] and to_host(big)[1] == 2**62 + 5 and np.allclose(to_host(wave), 1j * arguments["wave"])


@pytest.mark.long
@pytest.mark.parametrize("statement", ["y[i] += a * x[i]", "y[i] = x[i]", "y[i] *= a"])
@pytest.mark.parametrize("dtype", ["float", "double", "__half", "int"])
def test_a_missing_test_of_the_bounds_is_caught(statement, dtype, tmp_path):
    source = "#include <cuda_fp16.h>\n" + SAXPY.replace("if (i < n) y[i] += a * x[i]", statement)
    kind = {"float": np.float32, "double": np.float64, "__half": np.float16, "int": np.int32}[dtype]
    arguments = {"y": kind(9 * Y), "x": kind(9 * X), "a": kind(2)}
    with pytest.raises(TrialError, match="wrote after buffer y"):
        checked(saxpy(tmp_path, source.replace("float", dtype), arguments=arguments))


@pytest.mark.long
def test_so_is_an_index_outside_a_shared_array(tmp_path):
    source = SAXPY.replace(
        "if (i", "__shared__ volatile float tile[32], other[64]; other[0] = tile[threadIdx.x] = 0; if (i"
    )
    assert tuned(saxpy(tmp_path, source, blocks=[32])).config
    assert "outside a declared array" in tuned(saxpy(tmp_path, source, blocks=[64])).failure


def test_a_common_filler_does_not_widen_the_tolerance(tmp_path):
    mostly_huge = np.where(np.arange(300) < 20, Y, np.finfo("f").max / 2)
    with pytest.raises(TrialError, match=r"wrong: y\[0\] is"):
        checked(saxpy(tmp_path, SAXPY.replace("+=", "-="), arguments={"y": mostly_huge}))


@pytest.mark.parametrize(("dtype", "factor"), [("float", 1e-30), ("float", 1e30), ("__half", 2e-4), ("__half", 6e4)])
def test_a_result_may_underflow_or_overflow(dtype, factor, tmp_path):
    kind = np.float32 if dtype == "float" else np.float16
    source = "#include <cuda_fp16.h>\n" + SAXPY.replace("+=", "=").replace("float", dtype)
    arguments = {"y": kind(Y), "x": kind(X * min(factor, 1e20 if dtype == "float" else 9)), "a": kind(factor)}
    assert checked(saxpy(tmp_path, source, arguments=arguments, reference=lambda v: {"y": v["a"] * v["x"]}))


def test_small_results_are_checked_too(tmp_path):
    tiny = {"x": X * 1e-9, "y": Y * 1e-9}
    with pytest.raises(TrialError, match=r"wrong: y\[0\] is"):
        checked(saxpy(tmp_path, SAXPY.replace("+=", "="), arguments=tiny))


def test_an_array_that_the_reference_leaves_out_must_stay_unless_it_is_none(tmp_path):
    source = SAXPY.replace("const float* x", "float* x").replace("a * x[i]", "a * x[i], x[i] = 0")
    with pytest.raises(TrialError, match="changed its input x"):
        checked(saxpy(tmp_path, source))
    assert checked(saxpy(tmp_path, source, reference=lambda v: {"y": 2 * v["x"] + v["y"], "x": None})) == "cpu, whole"


@pytest.mark.parametrize("cold", [True, False])
def test_what_is_changed_in_place_does_not_drift_while_it_is_timed(cold, standin, tmp_path, monkeypatch):
    standin(launch_seconds=1e-4)
    device = gpu.Gpu.claim(0)
    monkeypatch.setattr(jobs, "_claim", jobs.Claim(device, CaseStore(device, 2**30)))
    kernel = saxpy(tmp_path, SAXPY.replace("+= a * x[i]", "*= 1e30f"), reference=lambda v: {"y": v["y"] * 1e30})
    tunable = tunable_of(kernel, device.info.target)
    binary = nvrtc.build(rendered := kernel.render(kernel.default), tunable.target)
    candidate = jobs.Candidate(kernel.default, binary.linked(rendered), binary)
    [outcome] = jobs.measure(tunable, [candidate], jobs.Policy(10, cold), timing.SAMPLES, None)
    # It has been checked again after the timing, whose time leaves out the copies.
    assert outcome.check == "gpu, whole" and 1e-4 <= outcome.seconds < 2e-4
    assert device.cupy.counts["saxpy"] > 5


@pytest.mark.long
def test_large_arrays_go_to_a_worker_once(standin, tmp_path, monkeypatch):
    from gputune.runner import pool

    sizes, pack = [], pool.pack
    monkeypatch.setattr(pool, "pack", lambda *job: sizes.append(len(packed := pack(*job))) or packed)
    arrays = {"x": np.ones(2**19, "f"), "y": np.ones(300, "f")}
    kernel = saxpy(tmp_path, blocks=(32, 64, 96, 128), arguments=arrays, reference=lambda v: {"y": v["y"] + 2})
    assert tuned(kernel, runner="cuda").trials == 4
    assert sum(size > 2**20 for size in sizes) == 1


def test_inline_ptx_is_compiled_and_ranked_but_said_to_be_unchecked(tmp_path, cli, caplog):
    source = SAXPY.replace("y[i] += a * x[i]", 'asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(y[i]) : "f"(a), "f"(x[i]))')
    task = tuned(saxpy(tmp_path, source), tmp_path / "r.h5")
    assert task.seconds and task.check == "unchecked: the CPU cannot run inline PTX" and task.check in caplog.text
    shown = cli("show", tmp_path / "r.h5")[1]
    assert task.check in shown and "were checked" not in shown
    assert "Unchecked" in cli("export", tmp_path / "r.h5", "-o", tmp_path / "out")[2]


@pytest.mark.parametrize("header", ["mma.h", "cub/block/block_reduce.cuh"])
def test_so_is_a_header_that_the_cpu_lacks(header, standin, tmp_path):
    assert f"({header})" in checked(saxpy(tmp_path, f"#include <{header}>\n{SAXPY}"))


def test_a_struct_is_no_vector_and_a_const_takes_no_copy(tmp_path):
    source = "struct P { int x; float w; };\n" + SAXPY.replace("const float* x", "const P* x").replace("x[i]", "x[i].w")
    options = {"arguments": {"x": np.stack([Y, X], 1)}, "reference": lambda v: {"y": v["y"] + 2 * v["x"][:, 1]}}
    assert checked(saxpy(tmp_path, source, **options)) == "cpu, whole"
    for vector in ("int2", "__half2"):
        with pytest.raises(TrialError, match="x is an array of float32, but"):
            checked(
                saxpy(tmp_path, f"#include <cuda_fp16.h>\n__global__ void saxpy(float*, {vector}*, float, int) {{}}")
            )
    with pytest.raises(TrialError, match="declared const"):
        checked(saxpy(tmp_path, "__constant__ const float c[2] = {1, 2};\n" + SAXPY, constants={"c": X[:2]}))


def test_a_call_works_in_place_and_takes_other_scalars_and_constants(runner, tmp_path):
    source = "static __constant__ float shift[4];\n" + SAXPY.replace("a * x[i]", "a * x[i] + shift[1]")
    kernel = saxpy(tmp_path, source, constants={"shift": np.float32([0, 0])})
    lib = gt.load(None, runner)
    calls = [lib.bind(kernel, x=to_device(runner, X), shift=to_device(runner, np.float32([0, by]))) for by in (1, 5)]
    wide = to_device(runner, np.stack([Y, Y], 1))
    y = wide[:, 0]
    assert calls[0](y) is y and calls[1](y, -1, n=299) is y
    assert_close(y[:299], (Y + X + 6)[:299])
    assert np.array_equal(to_host(wide)[:, 1], Y)
    for arguments, message in (
        ((y, 1, 2.5), "n must be a scalar that int32 holds"),
        ((y, 1, 2**31), "int32"),
        ((), "y, a, n"),
    ):
        with pytest.raises(gt.Error, match=message):
            calls[0](*arguments)
    for constant, message in (
        (np.ones(5, "f"), "20 bytes, but the kernel declares 16"),
        (np.ones(2), "declares it float32"),
    ):
        with pytest.raises(TrialError, match=message):
            checked(saxpy(tmp_path, source, constants={"shift": constant}))


class Split(gt.Template):
    """With every freedom that a SourceKernel has."""

    name, space, default = "split", gt.Space({"SHIFT": [4, 3]}), {"SHIFT": 4}

    def render(self, config):
        source = """#include "nibbles.h"
        template <int SHIFT> __global__ void split(const uint8_t* x, uint8_t* high, uint8_t* low, int* sum, int times) {
            const int i = threadIdx.x;
            high[i] = x[i] >> SHIFT, low[i] = low_nibble(x[i]), atomicAdd(sum, x[i] * times);
        }"""
        buffers = [
            gt.Buffer(name, np.uint8, 40, role)
            for name, role in zip(("x", "high", "low"), ("input", "output", "output"), strict=True)
        ]
        launch = gt.Launch(f"split<{config['SHIFT']}>", 1, 40, ("x", "high", "low", "sum", "times"))
        return gt.Kernel(
            source, [*buffers, gt.Buffer("sum", "int32", 1, "inout")], [launch], values={"times": np.int32(3)}
        )

    def reference(self, v):
        return {"high": v["x"] >> 4, "low": v["x"] & 15, "sum": v["sum"] + v["times"] * v["x"].sum(dtype=int)}


@pytest.mark.long
def test_a_template_has_the_same_freedoms(runner, tmp_path):
    template, x = Split(), np.arange(200, 240, dtype=np.uint8)
    template.include = {written(tmp_path, "#include <stdint.h>\n#define low_nibble(x) (x & 15)", "nibbles.h").parent}
    assert tuned(template, tmp_path / "r.h5", runner).config == {"SHIFT": 4}
    call = gt.load(tmp_path / "r.h5", runner, strict=True).bind(template)
    high, low, total = map(to_host, call(to_device(runner, x), sum=to_device(runner, np.int32([1]))))
    assert np.array_equal(16 * high + low, x) and total == 1 + 3 * x.sum()


@pytest.mark.long
def test_a_template_may_use_our_names_for_its_own_ends():
    class Unaware(Scale):
        include = True

        def bytes_moved(self):
            return 1

        def render(self, config):
            kernel = super().render(config)
            return replace(kernel, source=f"typedef short __half;\n#define of 1\n#define report 2\n{kernel.source}")

    task = tuned(Unaware("right"), trials=1)
    assert task.check == "cpu, whole" and task.gbps
