"""Exports whose kernels read their sizes at launch."""

import math
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from c_model import as_checked
from support import ROOT, assert_close, built_in, random_inputs
from test_export import cuda_include, manifest

import gputune as gt
from gputune.backend.host.device import HostDevice, HostModule
from gputune.templates.ops import workload_from_dict

FROZEN = ROOT / "tests/data/format2/export"
NORM = gt.Norm((gt.Range(3, 8), 40), "rms")  # in the pieces 3..4 and 5..8
ADD = gt.BroadcastAdd((gt.Range(2, 30), gt.Range(65, 100), 4), (gt.Range(65, 100), 1))
TASKS = [gt.Task(NORM, name="norm"), gt.Task(ADD, name="add")]
WARNINGS = ["-O2", "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror"]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "v100.h5"
    gt.tune(TASKS, path, 3, runner="offline")
    return path


def value(formula, sizes):
    """As docs/deployment.md describes a grid's formula."""
    if not isinstance(formula, list):
        return sizes.get(formula, formula)
    a, b = value(formula[1], sizes), value(formula[2], sizes)
    return {"*": a * b, "ceil": math.ceil(a / b)}[formula[0]]


def assert_runs_from_manifest(folder):
    assert manifest(folder)["format"] == (2 if folder == FROZEN else 3)
    for kernel in manifest(folder)["kernels"]:
        sizes = {name: low for name, low, _ in kernel["ranges"]}
        workload = workload_from_dict(kernel["workload"]).within(sizes)
        inputs = random_inputs(workload)
        arrays = {name: HostDevice().empty(shape, workload.dtype) for name, shape in workload.shapes.items()}
        for name, array in arrays.items():
            array[...] = inputs.get(name, np.nan)
        [at] = kernel["launches"]
        grid, scalars = [value(axis, sizes) for axis in at["grid_formula"]], [sizes[name] for name, _ in at["scalars"]]
        HostModule((folder / kernel["source"]).read_text(), [at["entry"]]).launch(
            gt.Launch(at["entry"], grid, at["block"], at["args"], at["shared_bytes"]),
            [*(arrays[name] for name in at["args"]), *map(np.int64, scalars)],
        )
        assert_close(arrays["y"], workload.reference(inputs))


def test_each_piece_runs_from_the_manifest_and_source_alone(records, tmp_path, caplog):
    gt.export(records, tmp_path / "k")
    assert_runs_from_manifest(tmp_path / "k")
    assert [(k["layers"], k["ranges"]) for k in manifest(tmp_path / "k")["kernels"]] == [
        (["add [65..100]", "add"], [["axis1", 65, 100], ["axis0", 2, 30]]),
        (["norm [3..4]", "norm"], [["rows", 3, 4]]),
        (["norm [5..8]", "norm"], [["rows", 5, 8]]),
    ]
    assert "several workloads" not in caplog.text


@pytest.mark.filterwarnings("error")
def test_format_2_opens_whole():
    assert_runs_from_manifest(FROZEN)
    add = ADD.within({"axis0": 7, "axis1": 67})
    inputs = random_inputs(add)
    assert_close(gt.load(FROZEN, "offline", strict=True).broadcast_add(*inputs.values()), add.reference(inputs))


def exported(records, folder, name, *workloads):
    """The evidence and the ranges of each kernel that the name finds."""
    gt.export(records, folder, for_tasks=[gt.Task(workload, name=name) for workload in workloads])
    kernels = manifest(folder)["kernels"]
    assert sum(k["evidence"] == "default" and name not in k["layers"] + k["shared_layers"] for k in kernels) == 0
    return sorted((k["evidence"], *(tuple(r[1:]) for r in k.get("ranges", ()))) for k in kernels if name in k["layers"])


def test_for_adds_defaults_only_where_no_winner_serves(records, tmp_path):
    def found(*inputs):
        return exported(records, tmp_path / "k", "new", *(replace(NORM, input=(*rows, 40)) for rows in inputs))

    assert found([gt.Range(4, 11)]) == [("default", (9, 11)), ("estimated", (3, 4)), ("estimated", (5, 8))]
    assert found([2, 3]) == [("estimated", (5, 8))]
    assert found([9]) == [("default",)]
    assert found([6], [9]) == []  # one kernel takes a size and the other does not


def test_all_kernels_of_a_layer_take_the_same_sizes(records, tmp_path):
    def found(length):
        return exported(records, tmp_path / "k", "new", gt.BroadcastAdd((5, length, 4), (length, 1)))

    assert found(gt.Range(70, 90)) == [("estimated", (65, 100), (2, 30))]
    assert found(gt.Range(60, 90)) == [("default", (60, 64)), ("default", (65, 90))]


def build(folder, *sources, compiler=("g++", "-std=c++17", "-x", "c++")):
    include, driver = ["-isystem", cuda_include(), "-I", folder], folder.parent / "mock.o"
    subprocess.run(["gcc", *include, "-c", ROOT / "tests/data/mock_driver.c", "-o", driver], check=True)
    program = folder.parent / "program"
    command = [*compiler, *WARNINGS, *include, folder / "gputune.c", *sources, "-x", "none", driver, "-o", program]
    subprocess.run(command, check=True)
    return program


def test_the_launcher_follows_the_sizes(records, tmp_path):
    conv = gt.Conv2d((gt.Range(5, 8), 8, 9, 9), (8, 8, 3, 3), padding=1)
    with pytest.MonkeyPatch.context() as patch:  # for a repack, and several launches
        config = built_in(conv).plainest() | {"variant": "winograd4"}
        patch.setattr(type(built_in(conv)), "default", lambda self: config)
        gt.export(records, tmp_path / "k", for_tasks=[gt.Task(conv, name="conv")])
    example, kernels = build(tmp_path / "k", tmp_path / "k/example.cpp"), manifest(tmp_path / "k")["kernels"]
    counts = {at["entry"]: f"{len(at['args'])} {len(at.get('scalars', ()))}" for k in kernels for at in k["launches"]}
    counts |= as_checked(tmp_path / "k", tmp_path / "cache")
    for kernel in kernels:
        sizes = {name: low + 1 for name, low, _ in kernel["ranges"]}
        for name, array in random_inputs(workload_from_dict(kernel["workload"]).within(sizes)).items():
            array.tofile(tmp_path / f"{name}.bin")
        command = [example, tmp_path / "k", kernel["layers"][0], tmp_path, *map(str, sizes.values())]
        lines = subprocess.check_output(command, env=counts, text=True).splitlines()
        names, expected = [buffer["name"] for buffer in kernel["buffers"]], []
        for at in kernel["launches"]:
            grid = [value(axis, sizes) for axis in at.get("grid_formula", at["grid"])]
            args = [*map(names.index, at["args"]), *(f"={sizes[name]}" for name, _ in at.get("scalars", ()))]
            expected.append(list(map(str, ["launch", at["entry"], *grid, *at["block"], at["shared_bytes"], 77, *args])))
        assert [line.split() for line in lines if line.startswith("launch")] == expected


REFUSALS = r"""
#include <stdio.h>
#include "gputune.h"

int main(int argc, char** argv) {
    gputune_library* library;
    const CUdeviceptr pointers[] = {256, 512, 1024};
    int count;
    if (argc != 2 || gputune_load(argv[1], &library)) return 1;
    for (long long rows = 2; rows <= 12; ++rows) {
        const gputune_size* size = gputune_sizes(gputune_find_sized("norm", &rows, 1), &count);
        if (count) printf("> %lld %s %lld %lld\n", rows, size->name, size->lowest, size->highest);
    }
    const long long sizes[] = {4, 5, 9};
    const int kernel = gputune_find_sized("norm", sizes + 1, 1);
    printf("> %d %d %d\n", gputune_find("norm"), gputune_find(gputune_kernel_name(kernel)) == kernel,
           gputune_find_sized("norm", sizes, 2));
    printf("> %d %d %d %d %d\n", gputune_launch(library, kernel, pointers, 0),
           gputune_launch_sized(library, kernel, pointers, sizes, 1, 0),
           gputune_launch_sized(library, kernel, pointers, sizes + 2, 1, 0),
           gputune_launch_sized(library, kernel, pointers, sizes + 1, 2, 0),
           gputune_launch_sized(library, kernel, pointers, NULL, 1, 0));
    return gputune_unload(library);
}
"""


def test_the_launcher_finds_the_piece_and_refuses_other_sizes(records, tmp_path):
    wider = gt.Task(replace(NORM, input=(gt.Range(6, 10), 40)), name="norm")
    gt.export(records, tmp_path / "k", for_tasks=[wider])
    (tmp_path / "main.c").write_text(REFUSALS)
    program = build(tmp_path / "k", tmp_path / "main.c", compiler=("gcc", "-std=c99"))
    output = subprocess.check_output([program, tmp_path / "k"], env=as_checked(tmp_path / "k", tmp_path), text=True)
    pieces = [f"{rows} rows {low} {high}" for low, high in ((3, 4), (5, 8), (9, 10)) for rows in range(low, high + 1)]
    assert [line[2:] for line in output.splitlines() if line[0] == ">"] == [*pieces, "-1 1 -1", "1 1 1 1 1"]
    assert "launch" not in output
