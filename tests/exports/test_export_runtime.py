"""A model's files and its C runtime, on a Plan that is written by hand to reach every case."""

import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from c_model import DATA, CModel, cuda_include, emulator, serve
from safetensors.numpy import load_file

import gputune as gt
from gputune.backend import nvrtc
from gputune.core.kernel import ARRIVALS
from gputune.core.target import TARGETS
from gputune.exports.c.launcher import launcher_files
from gputune.exports.folder import kernel_files, read_folder
from gputune.exports.model_files import WEIGHTS, model_files, read_plan
from gputune.exports.replacing import write_folder
from gputune.library.entry import Entry
from gputune.plan.plan import Call, Place, Plan, Port, Route

ODD = 'a "%s"??/ */ \\ é prefix'
TABLE, BIAS = np.random.default_rng(0).standard_normal((2, 10, 8), np.float32)
N = "size0"
SOURCE = """
#define KERNEL extern "C" __global__ void
#define I (blockIdx.x * 8 + threadIdx.x)
KERNEL twice(const float* w, float* packed) { packed[I] = 2 * w[I]; }
KERNEL look_up(const long long* ids, const float* packed, int* fault, float* y, long long n) {
    const long long id = ids[blockIdx.x];
    if (id < 0 || id >= 10 || gridDim.x != n) *fault = 1;
    else y[I] = packed[id * 8 + threadIdx.x];
}
KERNEL spoil(int* counter) { *counter = 99; }
KERNEL add(const float* x, const float* bias, float* y, long long n) { y[I] = x[I] + bias[I] + n; }
KERNEL finish(const float* x, const int* counter, float* y) { y[I] = 3 * x[I] + *counter; }
"""


def kernel(name, buffers, launches, low, high):
    buffers = [gt.Buffer(each, "uint8", (1,), "output" if each == "y" else "input") for each in buffers.split()]
    return gt.Kernel(f"{SOURCE}KERNEL {name}() {{}}", buffers, launches, ranges=(("n", low, high),))


def launch(entry, args):
    return gt.Launch(entry, (8,), (8,), args.split(), scalars=(("n", 8),), grid_formula=("n", 1, 1))


def make_plan():
    """Its second step has two launches up to 3 rows, and then one. Past 5, a table is repacked in each run."""
    lookup = [gt.Launch("twice", (10,), (8,), ("w", "packed"), once=True), launch("look_up", "ids packed fault y")]
    two = [gt.Launch("spoil", (1,), (1,), (ARRIVALS,)), launch("add", "x bias sum")]
    two += [gt.Launch("finish", (3,), (8,), ("sum", ARRIVALS, "y"))]
    kernels = {
        "lookup": kernel("lookup", "ids w packed fault y", lookup, 1, 8),
        "few": kernel("few", f"x bias sum {ARRIVALS} y", two, 1, 3),
        "many": kernel("many", "x bias y", [replace(launch("add", "x bias y"), shared_bytes=50_000)], 1, 8),
    }
    ids, y, rows, other = (
        Place("input", 0, 64),
        Place("output", 0, 256),
        Place("arena", 0, 256),
        Place("arena", 256, 320),
    )
    table, bias, packed = Place("weight", 0, 320), Place("weight", 1, 320), Place("packed", 0, 320)
    fault, counter = Place("zeroed", 16, 16), Place("zeroed", 32, 16)
    last = (Call("few", (rows, bias, other, counter, y), (N,)), Call("many", (rows, bias, y), (N,)))
    shapes = ((N,), (N, 8), (0, ("+", ("floor", ("*", ("*", N, N), 4), 2), -1)))
    return Plan(
        sizes=((ODD, 0, 8),),
        inputs=(Port(ODD, "int64", 64),),
        outputs=(Port("y", "float32", 256), Port("nothing", "bfloat16", 0)),
        routes=(
            Route(((0, 0),), (*shapes[:2], (0, 0)), (), 0),
            Route(((1, 5),), shapes, ((Call("lookup", (ids, None, packed, fault, rows), (N,)),), last), 576),
            Route(((6, 8),), shapes, ((Call("lookup", (ids, bias, other, fault, rows), (N,), True),), last), 576),
        ),
        kernels=kernels,
        weights=(TABLE, BIAS, np.arange(5 << 20, dtype=np.int64).astype(np.uint8)[3:]),
        packed=(320,),
        setup=(Call("lookup", (None, table, packed, None, None)),),
        zeroed_bytes=48,
        checks=("never", f"an index of {ODD} is outside its table"),
    )


def expected(ids):
    n = len(ids)
    return (2 * (TABLE if n <= 5 else BIAS)[ids] + BIAS[:n] + n) * (3 if n <= 3 else 1)


def export(plan, folder, prefix="gputune"):
    target = TARGETS["v100"]
    entries = [
        Entry({"op": "generated", "name": name}, [], "v100", target, "default", {}, one, "")
        for name, one in plan.kernels.items()
    ]
    entries = [replace(entry, cubin=nvrtc.build(entry.kernel, target).cubin) for entry in entries]
    files = model_files(plan) | kernel_files(entries, "v100", target, "nvrtc", has_model=True)
    write_folder(folder, files | launcher_files(entries, prefix, plan, files[WEIGHTS]))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return export(make_plan(), tmp_path_factory.mktemp("model") / "export")


@pytest.fixture(scope="module")
def example(folder, tmp_path_factory):
    return CModel(folder, tmp_path_factory.mktemp("example"), sanitize=True)


def classify(example, ids, *arguments, folder=None, **settings):
    files = example.write_inputs({ODD: ids}, example.work)
    return example.start(folder or example.folder, *files, *arguments, expected=[(2,), (4,)], **settings)


def test_a_plan_comes_back_from_its_files(folder):
    plan, read = make_plan(), read_folder(folder).plan
    assert replace(read, weights=()) == replace(plan, weights=())
    assert all(np.array_equal(a, b) for a, b in zip(read.weights, plan.weights, strict=True))
    np.testing.assert_array_equal(load_file(folder / WEIGHTS)["weight1"], BIAS)


def test_weights_of_any_type_and_shape_keep_their_bytes():
    dtypes = ("bool", "bfloat16", "float8_e4m3fn", "int4", "float64", "uint16")
    weights = [
        np.arange(np.prod(shape)).reshape(shape).astype(name).T for name in dtypes for shape in ((), (0, 2), (2, 3))
    ]
    plan = replace(make_plan(), weights=tuple(weights))
    read = read_plan(model_files(plan), plan.kernels)
    assert [(w.dtype, w.shape, w.tobytes()) for w in read.weights] == [(w.dtype, w.shape, w.tobytes()) for w in weights]
    assert model_files(read) == model_files(plan)


def test_the_example_infers_the_size_classifies_and_times(example):
    ids = np.array([7, 1])
    lines = classify(example, ids, "--runs", 4).stdout.splitlines()
    assert (lines[0], lines[3]) == ("output 0: float32 [2, 8] y", "output 1: bfloat16 [0, 7] nothing")
    for line, row in zip(lines[1:3], expected(ids), strict=True):
        assert list(map(int, re.findall(r"(\d) \(", line))) == list(np.argsort(-row)[:5])
    assert lines[4] == "3.0000 ms a run, the mean of 4"  # the mock's clock counts launches


@pytest.mark.parametrize(
    ("ids", "arguments", "settings", "message"),
    [
        ([1, 2], [], {"MOCK_CAPABILITY": 80}, "error 3: the model was exported for sm_70, and this GPU is sm_80"),
        ([1, 2], [], {"MOCK_SHARED_BYTES": 49152}, "error 3: the model needs 50000 bytes of shared memory"),
        ([1, 2], [], {"MOCK_FAIL_ALLOCATION": 9}, "error 5: too little memory on the GPU for the weights: 1024 bytes"),
        ([1, 2], [f"{ODD}=9"], {}, f"error 4: {ODD} is 9, outside its range 0..8"),
        ([1, 10], [], {}, f"error 6: an index of {ODD} is outside its table"),
        ([1, 2], [f"{ODD}=4"], {}, "should have 32 bytes"),
        ([1] * 9, [], {}, f"fits no {ODD} in its range 0..8"),
        ([1, 2], ["another.bin"], {}, "the folder and 1 input file are needed"),
    ],
)
def test_each_failure_names_its_cause_and_leaks_nothing(example, ids, arguments, settings, message):
    done = classify(example, ids, *arguments, **settings)
    assert done.returncode == 1 and message in done.stderr.splitlines()[-1]


def test_a_later_gpu_of_the_same_generation_serves(example):
    assert classify(example, [1, 2], "--runs", 0, MOCK_CAPABILITY=75).returncode == 0


@pytest.mark.parametrize("name", [WEIGHTS, "many.cubin"])
@pytest.mark.parametrize(
    "damage",
    [None, lambda b: b[:-1], lambda b: b + b"\0", lambda b: b[:9] + b"?" + b[10:], lambda b: b[:-1] + b"?"],
    ids=["missing", "shorter", "longer", "header", "end"],
)
def test_a_damaged_file_is_named(example, folder, tmp_path, name, damage):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / name).unlink()
    if damage:
        (copy / name).write_bytes(damage((folder / name).read_bytes()))
    done = classify(example, [1, 2], folder=copy)
    assert done.returncode == 1 and done.stderr.count("\n") == 1
    assert done.stderr.startswith(f"error 2: {name} {'does not match its checksum' if damage else 'cannot be opened'}")
    with pytest.raises(gt.Error, match=name):
        read_folder(copy)


def test_two_threads_serve_any_sizes_without_allocating(folder, tmp_path):
    # The second thread starts from the end, at the size that its graph had before an update failed.
    requests = [np.arange(9, 9 - n, -1) for n in (2, 6, 0, 3, 8, 1, 4, 4, 5)]
    requests[6] = np.array([0, -1, 3, 1 << 40])
    figures, answers = serve(folder, tmp_path, [{ODD: ids} for ids in requests])
    assert answers.pop(6) == [f"6 an index of {ODD} is outside its table"] * 2
    for ids, both in zip(requests[:6] + requests[7:], answers, strict=True):
        for outputs in both:
            np.testing.assert_allclose(outputs[0], expected(ids), rtol=1e-6)
    assert figures.pop("failures") > 20
    # Only the bias and the packed table stay on the GPU.
    assert figures == {"model_bytes": 1024, "updates_for_the_same_sizes": 0, "allocations_in_requests": 0}


@pytest.mark.long
def test_contexts_run_on_the_callers_buffers(folder, tmp_path):
    program = CModel(folder, tmp_path, sanitize=True, main=DATA / "bound_buffers.c")
    done = program.start(folder, expected=[(2,), (4,), (6,)])
    assert (done.returncode, done.stderr) == (0, "")
    held, *lines = done.stdout.splitlines()
    assert held == f"{576 + 48} {576 + 48 + 64 + 256 + 1}"  # the arena and the counters; and the ports, but no weights
    for first, (rows, line) in enumerate(zip((2, 4, 2, 4, 6, 0), lines, strict=True)):
        ids = np.array([*range(first, first + 4), 9, 0][:rows], int)
        np.testing.assert_allclose(np.array(line.split(), float), expected(ids).ravel(), rtol=1e-6)


@pytest.mark.parametrize("compiler", [["gcc", "-std=c99"], ["g++", "-std=c++17", "-x", "c++"]], ids=["C99", "C++17"])
def test_the_runtime_compiles_without_warnings(folder, tmp_path, compiler):
    nothing = Plan((), (), (Port("y", "bool", 0),), (Route((), ((),), (), 0),), {}, (), (), (), 0, ())
    empty = export(nothing, tmp_path / "empty", "model")
    options = ["-O2", "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror", "-isystem", cuda_include(), "-c"]
    files = [folder / "gputune.c", folder / "model_example.c", empty / "model.c"]
    done = subprocess.run([*compiler, *options, *files], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not installed")
def test_cmake_builds_the_example(tmp_path):
    folder, driver = export(make_plan(), tmp_path / "export", "acme"), tmp_path / "libmock.so"
    include = cuda_include()
    subprocess.run(
        ["gcc", "-shared", "-fPIC", f"-I{include}", DATA / "mock_gpu.c", emulator(), "-o", driver], check=True
    )
    options = [f"-DCUDA_INCLUDE_DIR={include}", f"-DCUDA_DRIVER_LIBRARY={driver}"]
    subprocess.run(["cmake", "-S", folder, "-B", tmp_path / "build", *options], check=True)
    subprocess.run(["cmake", "--build", tmp_path / "build", "--target", "acme_model_example"], check=True)
    example, ids = CModel(folder, tmp_path), np.array([4, 0, 4, 9])
    example.program = tmp_path / "build/acme_model_example"
    np.testing.assert_allclose(example.run({ODD: ids})[0], expected(ids), rtol=1e-6)
