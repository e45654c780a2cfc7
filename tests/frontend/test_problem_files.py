"""T1 problem files."""

import json
import pickle
import re

import cloudpickle
import h5py
import numpy as np
import pytest

import gputune as gt
from gputune.core.target import find_target
from gputune.frontend.kernel_tuner.expression import MANY_STEPS, Expression
from gputune.tuner.task import tunable_of

SOURCE = """
#include "factor.h"
__constant__ float offset[1];
__global__ void scale(float* y, const float* x, const float* unused, int n) {
    for (int item = 0; item < items - (items == 3); ++item) {
        const int i = (blockIdx.x * items + item) * block_size_x + threadIdx.x;
        if (i < n) y[i] = FACTOR * x[i] + offset[0] + SHIFT * block_size_y;
    }
}
"""
VECTOR = {"Type": "float", "MemoryType": "Vector", "Size": "ProblemSize[0]"}
ARGUMENTS = [
    VECTOR | {"Name": "y", "FillType": "Constant", "FillValue": 0, "AccessType": "WriteOnly"},
    VECTOR | {"Name": "x", "FillType": "Generator", "DataSource": "i % 7", "AccessType": "ReadOnly"},
    VECTOR | {"Name": "offset", "Size": "min(items)", "FillType": "Constant", "FillValue": 4, "MemType": "Constant"},
    {"Name": "n", "Type": "int32", "MemoryType": "Scalar", "FillValue": 300},
]
REFERENCE = {"Name": "right", "TargetName": "y", "FillType": "Generator", "DataSource": "2 * (i % 7) + 5"}
NEAR = REFERENCE | {"DataSource": "2 * (i % 7) + 5.01", "ValidationThreshold": 0.1}


@pytest.fixture
def problem(tmp_path):
    (tmp_path / "headers").mkdir()
    (tmp_path / "headers" / "factor.h").write_text("#define FACTOR 2\n")
    (tmp_path / "scale.cu").write_text(SOURCE)

    def write(condition="block_size_x * items <= 128 and (block_size_x == 32 or items == 1)", **changes):
        parameters = [
            {"Name": "block_size_x", "Type": "int", "Values": "[2**i for i in range(5, 7)]", "Default": 32},
            {"Name": "items", "Type": "int", "Values": "list(range(1, 3+1))", "Default": 3},
        ]
        kernel = {"Language": "CUDA", "KernelName": "scale", "KernelFile": "scale.cu", "ProblemSize": [300]}
        kernel |= {"CompilerOptions": ["-std=c++11", "-O3", "-Iheaders", "-DSHIFT=1"]}
        kernel |= {"GlobalSize": {"X": "1"}, "LocalSize": {"X": "block_size_x"}, "GridDivX": ["block_size_x", "items"]}
        kernel |= {"Arguments": ARGUMENTS, "ReferenceArguments": [REFERENCE]}
        space = {"TuningParameters": parameters, "Conditions": [{"Expression": condition, "Parameters": []}]}
        path = tmp_path / "problem.json"
        path.write_text(json.dumps({"ConfigurationSpace": space, "KernelSpecification": kernel | changes}))
        return path

    return write


def kernel_of(path):
    [task] = gt.load_tasks(path)
    return task.workload


def with_x(**changes):
    return {"Arguments": [ARGUMENTS[0], ARGUMENTS[1] | changes]}


@pytest.mark.long
def test_a_problem_is_tuned(problem, tmp_path, cli):
    path = problem("block_size_x * items == 64", ReferenceArguments=[NEAR])
    [task] = gt.tune(str(path), tmp_path / "r.h5", runner="offline").tasks
    assert (task.name, task.trials) == ("scale", 2) and task.check.startswith("cpu")
    status, printed, _ = cli("show", tmp_path / "r.h5", "--t4")
    results = json.loads(printed)["results"]
    assert status == 0 and {each["name"] for one in results for each in one["measurements"]} == {"estimated_time"}


@pytest.mark.long
def test_a_gpu_run_tries_a_caches_best_and_checks_it(problem, tmp_path, standin, cli):
    entries = {str(items): {"block_size_x": 32, "items": items, "time": 1e-9 / items} for items in (1, 2, 3)}
    cache = {"kernel_name": "scale", "tune_params_keys": ["block_size_x", "items"], "cache": entries}
    (tmp_path / "cache.json").write_text(json.dumps(cache | {"device_name": "Tesla V100-SXM2-32GB"}))
    records = tmp_path / "r.h5"
    assert cli("merge", tmp_path / "cache.json", "-o", records)[0] == 0
    assert cli("tune", problem(), "--records", records, "--runner", "cuda", "--trials", 2)[0] == 0
    ours = {row["items"]: row["failure"] for row in gt.load_trials(records) if row["evidence"] == "measured"}
    assert ours == {3: "wrong", 2: None}
    [shown] = json.loads(cli("show", records, "--json")[1])["tasks"]
    assert shown["config"]["items"] != 3 and shown["seconds"] > 1e-9
    assert cli("export", records, "-o", tmp_path / "out")[0] == 0


@pytest.mark.parametrize(
    ("changes", "grid"),
    [
        ({}, (5, 1, 1)),
        ({"GridDivX": [], "GridDivY": ["unused"]}, (10, 1, 1)),
        ({"ProblemSize": [300, "items * 3"], "GridDivY": ["2  # rows"]}, (5, 3, 1)),
        ({"ProblemSize": None, "GlobalSize": {"X": "640 / block_size_x", "Z": "items"}}, (20, 1, 2)),
        ({"ProblemSize": None, "GlobalSize": {"X": "300"}, "GlobalSizeType": "OpenCL"}, (10, 1, 1)),
    ],
)
def test_the_grid(problem, changes, grid):
    kernel = kernel_of(problem(Arguments=[ARGUMENTS[0] | {"Size": 300}], **changes))
    [launch] = pickle.loads(cloudpickle.dumps(kernel)).render({"block_size_x": 32, "items": 2}).launches
    assert (launch.grid, launch.block) == (grid, (32, 1, 1))


def test_fill_types_and_data_files(problem, tmp_path):
    values = np.arange(600, dtype=np.float16)
    values.tofile(tmp_path / "x.bin")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"], file["other"] = values.reshape(2, -1), 0

    def filled(**changes):
        return tunable_of(kernel_of(problem(**with_x(**changes))), find_target(None)).cases()[0].inputs["x"]

    for fill, source in (("BinaryRaw", "x.bin"), ("BinaryHDF", "x.h5"), ("Generator", "i if i < 600 else 0")):
        got = filled(Type="half2", FillType=fill, DataSource=source)
        assert got.dtype == np.float16 and np.array_equal(got, values)
    assert filled(Type="custom", TypeSize=4, FillType="BinaryRaw", DataSource="x.bin").tobytes() == values.tobytes()
    drawn = filled(Type="uint8", FillType="Random", FillValue=5)
    assert set(drawn) == set(range(5)) and np.array_equal(drawn, filled(Type="uint8", FillType="Random", FillValue=5))
    assert not np.array_equal(drawn, filled(Type="uint8", FillType="Random", FillValue=5, RandomSeed=9))
    with pytest.raises(gt.Error, match="has 1,200 bytes, but 300 of float64 take 2,400"):
        filled(Type="double", FillType="BinaryRaw", DataSource="x.bin")


@pytest.mark.long
def test_a_threshold_may_be_for_the_sum_of_the_errors(problem):
    near = NEAR | {"ValidationMethod": "AbsoluteDifference"}
    [task] = gt.tune(problem("block_size_x == 64 and items == 1", ReferenceArguments=[near]), runner="offline").tasks
    assert "wrong" in task.failure


def test_records_follow_the_grid_and_the_reference(problem):
    changes = [{}, {"GridDivX": ["32"]}, {"ReferenceArguments": [REFERENCE | {"DataSource": "i"}]}, {}]
    prints = [tunable_of(kernel_of(problem(**each)), find_target(None)).fingerprint for each in changes]
    assert len(set(prints)) == 3 and prints[0] == prints[-1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Language": "OpenCL"}, "tunes only CUDA"),
        ({"Language": "HIP"}, "tunes only CUDA"),
        ({"KernelName": None}, "KernelSpecification.KernelName is missing"),
        ({"KernelFile": "absent.cu"}, "absent.cu"),
        ({"LocalSize": {"X": "threads"}}, "LocalSize.X, 'threads': the name threads is unknown"),
        ({"Arguments": [3]}, "Arguments[0] must be an object"),
        ({"condition": "items > 9"}, "no config"),
        ({"condition": "items or open('x')"}, "Conditions[0].Expression"),
        (with_x(Name="y"), "two arguments are named 'y'"),
        (with_x(FillType="Script"), "Arguments[1].FillType must be one of"),
        (with_x(MemoryType="Local"), "Arguments[1].MemoryType must be one of"),
        (with_x(Size="10**12"), "limit of 2^30 elements"),
        (with_x(Size="items"), "Size must be a whole number"),
        (with_x(Type="int8", DataSource="i"), "gives 128.0, which int8 cannot hold"),
        (with_x(FillType="BinaryRaw", DataSource="absent.bin"), "absent.bin: No such file"),
        ({"ReferenceArguments": [REFERENCE | {"TargetName": "n"}]}, "TargetName must be one of"),
    ],
)
def test_what_is_not_supported_is_named(problem, changes, message):
    with pytest.raises(gt.Error, match=r"problem\.json: .*" + re.escape(message)):
        gt.load_tasks(problem(**changes))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[1, 2] + list(range(32, 96+1, 32))", [1, 2, 32, 64, 96]),
        ("[a * b for a in range(1, 3) for b in (a, 5) if b != 2]", [1, 5, 10]),
        ("sizes[0] * max(sizes) - 1", 31),
        ("32 <= n * 8 <= 64 and not n % 2", True),
        ("1 < n < 3 < 9", False),
        ("n == 4 or 1 / 0", True),
        ("'a' if n in [1, 2] else 'float'", "float"),
        (" math.ceil(n / 3) << 2", 8),
    ],
)
def test_expressions(text, value):
    names = {"n": 4, "sizes": [4, 8]}
    assert Expression("it", text, names)(names) == value


@pytest.mark.parametrize(
    "text",
    [
        *("print(1)", "(1).real", "lambda: 1", "f'{1}'", "{1: 2}", "(x := 1)", "max(*[1])", "max([1], key=abs)", "1 +"),
        *("9**9**9", "1 << 10**9", "(2**200)**2", "[0] * 10**9", "'a' * 10**9", "'%999999999d' % 1", "(-1)**0.5"),
        *("range(10**30)", "sum(range(10**12))", "[[1, 2]]", "1 / 0", "[1][3]", "1 is 1"),
        pytest.param("[1 for a in range(9999) for b in range(9999) if 0]", marks=pytest.mark.long),
        pytest.param("-" * 50_000 + "1", id="deep"),
        pytest.param("+".join("1" * 20_000), id="long"),
    ],
)
def test_anything_but_bounded_arithmetic_is_refused(text):
    with pytest.raises(gt.Error, match="cannot work out it, "):
        Expression("it", text, (), MANY_STEPS)({})
