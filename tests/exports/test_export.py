"""Exports, the lookup, and the C launcher."""

import json
import os
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from c_model import as_checked, cuda_include
from support import ADD, DENSE, ROOT, assert_close, built_in, column, random_inputs, run_python, to_device

import gputune as gt
from gputune.backend import cache, gpu, nvrtc
from gputune.backend.host.device import HostDevice, HostModule
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.ops import workload_from_dict

CONV = gt.Conv2d((1, 16, 6, 6), (16, 16, 3, 3), padding=1, bias=True, residual=True, activation="gelu")
ODD_NAME = 'a "layer"??/ */ \\ é\n'
TASKS = [gt.Task(DENSE, name="fc"), gt.Task(ADD, name=ODD_NAME), gt.Task(CONV, name="conv")]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """Estimates for the V100, with Winograd as the convolution's winner, for its packed and scratch buffers."""
    path = tmp_path_factory.mktemp("records") / "v100.h5"
    gt.tune(TASKS[:2], path, 6, runner="offline")
    config = built_in(CONV).plainest() | {"variant": "winograd4"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BuiltInKernel, "default", lambda self: config)
        gt.tune(TASKS[2:], path, 1, runner="offline")
    return path


@pytest.fixture
def folder(records, tmp_path):
    gt.export(records, tmp_path / "kernels")
    return tmp_path / "kernels"


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_runs_from_manifest(folder):
    for entry in manifest(folder)["kernels"]:
        workload = workload_from_dict(entry["workload"])
        inputs = random_inputs(workload)
        arrays = {b["name"]: HostDevice().empty(tuple(b["shape"]), b["dtype"]) for b in entry["buffers"]}
        for name, array in arrays.items():
            array[...] = inputs.get(name, np.nan)
        text = (folder / entry["source"]).read_text()
        module = HostModule(text, [launch["entry"] for launch in entry["launches"]])
        for launch in entry["launches"]:
            module.launch(gt.Launch(**launch), [arrays[name] for name in launch["args"]])
        assert_close(arrays["y"], workload.reference(inputs))
        assert "#include" not in text and (folder / entry["cubin"]).read_bytes()[:4] == b"\x7fELF"


@pytest.mark.long
def test_each_kernel_runs_from_the_manifest_and_source_alone(folder, caplog):
    assert_runs_from_manifest(folder)
    written = manifest(folder)
    assert (written["format"], written["target"], written["arch"]) == (3, "v100", "sm_70")
    assert {k["name"]: k["layers"] for k in written["kernels"]} == {t.workload.name: [t.name] for t in TASKS}
    assert all(k["evidence"] == "estimated" and "-ftz=true" in k["flags"] for k in written["kernels"])
    [old] = {tuple(k["launches"][0]) for k in manifest(ROOT / "tests/data/format1/export")["kernels"]}
    assert all("ranges" not in k and {tuple(launch) for launch in k["launches"]} == {old} for k in written["kernels"])
    assert len(column(folder / "records.h5", "id")) == 3 and "estimated" in caplog.get_records("setup")[-1].message


@pytest.mark.filterwarnings("error")
def test_format_1_opens_whole():
    old = ROOT / "tests/data/format1/export"
    assert_runs_from_manifest(old)
    inputs = random_inputs(ADD)
    assert_close(gt.load(old, "offline", strict=True).broadcast_add(*inputs.values()), ADD.reference(inputs))


def test_the_same_records_give_the_same_bytes(records, folder, tmp_path, monkeypatch):
    first = contents(folder)
    monkeypatch.setenv("GPUTUNE_CACHE", str(tmp_path / "another cache"))
    gt.export(records, folder)
    assert contents(folder) == first and {path.name for path in tmp_path.iterdir()} == {"kernels", "another cache"}


def test_an_export_never_destroys_anything(records, folder, monkeypatch):
    before = contents(folder)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: (_ for _ in ()).throw(OSError(28, "No space left on device")))
        with pytest.raises(gt.Error, match="No space left"):
            gt.export(records, folder, prefix="other")
    assert contents(folder) == before and list(folder.parent.iterdir()) == [folder]
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(gt.Error, match=r"notes\.txt"):
        gt.export(records, folder)
    with pytest.raises(gt.Error, match="estimated"):
        gt.export(records, folder.parent / "new", measured_only=True)


def test_exporting_again_saves_each_edit_beside_the_folder(records, folder, caplog):
    fresh = contents(folder)
    for number, names in ((1, ["example.cpp", "gputune.h"]), (2, ["example.cpp"])):
        for name in names:
            (folder / name).write_text(f"edit {number}")
        gt.export(records, folder)
        assert f"kernels.edited-{number}: {', '.join(names)}" in caplog.messages[-1] and contents(folder) == fresh
    gt.export(records, folder, prefix="other")  # which changes files that nobody edited
    assert {path.name: contents(path) for path in folder.parent.iterdir() if path != folder} == {
        "kernels.edited-1": {"example.cpp": b"edit 1", "gputune.h": b"edit 1"},
        "kernels.edited-2": {"example.cpp": b"edit 2"},
    }


@pytest.mark.parametrize("name", ["example.cpp", "manifest.json", "written.json", "mine.txt"])
def test_an_edit_is_saved_though_the_checksums_were_written_anew(name, records, folder):
    fresh = contents(folder)
    (folder / name).write_text("my work")
    subprocess.run(
        "rm SHA256SUMS && sha256sum * > ../sums && mv ../sums SHA256SUMS", shell=True, cwd=folder, check=True
    )
    gt.export(records, folder)
    assert contents(folder) == fresh and contents(folder.with_name("kernels.edited-1")) == {name: b"my work"}


def test_of_an_older_export_all_that_differs_is_kept(records, tmp_path):
    older = contents(folder := shutil.copytree(ROOT / "tests/data/format1/export", tmp_path / "old"))
    gt.export(records, folder)
    kept = contents(tmp_path / "old.edited-1")
    assert [name for name, data in older.items() if data not in (kept.get(name), contents(folder).get(name))] == [
        "SHA256SUMS"
    ]


def test_a_folder_in_a_files_place_is_not_lost(records, folder):
    (folder / "example.cpp").unlink()
    (folder / "example.cpp").mkdir()
    with pytest.raises(gt.Error, match=r"example\.cpp, which is not part"):
        gt.export(records, folder)


@pytest.mark.parametrize("pattern", ["dense*.cu", "dense*.cubin", "manifest.json"])
def test_an_edited_export_is_refused(folder, pattern):
    [path] = folder.glob(pattern)
    path.write_bytes(path.read_bytes() + b" ")
    with pytest.raises(gt.Error, match="checksum"):
        gt.load(folder, "offline")


def test_a_moved_export_works_in_a_fresh_process_without_the_search(folder, tmp_path):
    moved = folder.rename(tmp_path / "moved here")
    code = """
import sys, numpy as np, gputune as gt
y = gt.load(sys.argv[1], "offline", strict=True).broadcast_add(np.ones((3, 5, 8), "f"), np.ones(8, "f"))
print(y.sum(), [name for name in ("sklearn", "scipy", "cupy", "torch", "gputune.search") if name in sys.modules])
"""
    assert run_python(code, moved) == "240.0 []\n"


def test_the_four_outcomes_of_a_lookup(records):
    lib, elsewhere = gt.load(records, "offline"), gt.load(records, "offline", "a100")
    similar, unlike = replace(DENSE, input=(25, 40)), replace(DENSE, dtype="float16")
    matches = [lib.lookup(DENSE), lib.lookup(similar), elsewhere.lookup(DENSE), lib.lookup(unlike)]
    assert [(m.found, m.evidence) for m in matches] == [
        ("exact", "estimated"),
        ("nearest", None),
        ("other_device", None),
        ("default", "default"),
    ]
    assert matches[0].config == matches[1].config == matches[2].config
    inputs = random_inputs(similar)
    with pytest.warns(gt.UntunedWarning, match="config of fc on v100"):
        assert_close(lib.dense(**inputs, activation="relu"), similar.reference(inputs))
    for workload, target in ((similar, None), (DENSE, "a100"), (unlike, None)):
        with pytest.raises(gt.Error, match="strict"):
            gt.load(records, "offline", target, strict=True).prepare([workload])


@pytest.mark.long
def test_records_of_two_devices_and_a_service_that_loads_both(standin, records, tmp_path, cli, monkeypatch):
    path, gpus = (
        shutil.copy(records, tmp_path),
        {"v100": ["Tesla V100-SXM2-32GB", 70], "h100": ["NVIDIA H100 PCIe", 90]},
    )
    for described in gpus.values():
        standin(gpus=[described])
        gt.tune(ADD, path, 2, runner="cuda")
    status, _, errors = cli("export", path, "-o", tmp_path / "x")
    assert status == 2 and "Tesla V100-SXM2-32GB" in errors and "NVIDIA H100 PCIe" in errors
    assert cli("export", path, "-o", tmp_path / "v100", "--target", "V100")[0] == 0
    assert cli("export", path, "-o", tmp_path / "h100", "--device", "NVIDIA H100 PCIe", "--measured-only")[0] == 0
    # The stand-in's times are far above any estimate, and still outrank them.
    assert [kernel["evidence"] for kernel in manifest(tmp_path / "v100")["kernels"]] == [
        "measured",
        "estimated",
        "estimated",
    ]

    folders = [tmp_path / name for name in gpus]
    standin(exports=list(map(str, folders)))
    monkeypatch.setattr(nvrtc, "_library", None)
    inputs = random_inputs(ADD)
    for described in gpus.values():
        standin(gpus=[described])
        gpu.describe_gpu.cache_clear()
        lib = gt.load(folders, "cuda", compile=False, strict=True)
        assert lib.lookup(ADD).origin.endswith(described[0])
        assert_close(lib.broadcast_add(*(to_device("cuda", array) for array in inputs.values())), ADD.reference(inputs))
    with pytest.raises(gt.Error, match="compile=False"):
        lib.prepare([DENSE])


def test_after_prepare_no_call_compiles(folder, monkeypatch):
    lib = gt.load(folder, "offline")
    lib.prepare(TASKS)
    monkeypatch.setattr(cache, "cache_path", None)
    inputs = random_inputs(CONV)
    assert_close(lib.conv2d(**inputs, padding=1, activation="gelu"), CONV.reference(inputs))
    with pytest.raises(gt.Error, match="compile=False"):
        gt.load(folder, "offline", compile=False).prepare(TASKS)


def test_for_adds_defaults_for_a_networks_other_layers(records, tmp_path, cli):
    (tmp_path / "net.csv").write_text("op,input,weight,name\nbroadcast_add,3x5x8,8,old\ndense,3x7,5x7,new\n")
    assert cli("export", records, "-o", tmp_path / "k", "--for", tmp_path / "net.csv")[0] == 0
    added = [kernel for kernel in manifest(tmp_path / "k")["kernels"] if kernel["evidence"] == "default"]
    assert [(kernel["layers"], kernel["seconds"]) for kernel in added] == [(["new"], None)]
    assert gt.load(tmp_path / "k", "offline").lookup(gt.Dense((3, 7), (5, 7))).evidence != "estimated"


def adds(**sizes):
    return [gt.Task(gt.BroadcastAdd((size,), (size,)), name=name) for name, size in sizes.items()]


# Each network's "two" has the shape of another layer of the other.
NETWORKS = {"a": adds(one=8, two=4), "b": adds(head=4, two=8), "untuned": adds(one=16, two=8)}


@pytest.fixture(scope="module")
def shared_records(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "shared.h5"
    gt.tune(NETWORKS["a"], path, 2, runner="offline")
    gt.tune(NETWORKS["b"][1:], path, 3, runner="offline")
    return path


@pytest.mark.long
@pytest.mark.parametrize(
    ("networks", "sizes"),
    [
        ([], {"one": 8}),
        (["a"], {"one": 8, "two": 4}),
        (["b"], {"one": 8, "head": 4, "two": 8}),
        (["untuned"], {"one": 16, "two": 8}),
        (["a", "b"], {"one": 8, "head": 4}),
        (["b", "untuned"], {"one": 16, "head": 4, "two": 8}),
    ],
)
def test_a_layer_name_finds_its_own_kernel_or_none(shared_records, tmp_path, caplog, networks, sizes):
    gt.export(shared_records, tmp_path / "k", for_tasks=[task for name in networks for task in NETWORKS[name]])
    kernels, names = manifest(tmp_path / "k")["kernels"], ["one", "two", "head"]
    listed = [(name, k["workload"]["input"][0]) for k in kernels for name in k["layers"] if name in names]
    assert sorted(listed) == sorted(sizes.items())
    assert ("find no kernel: two." in caplog.text) == ("two" not in sizes)
    assert sum("two" in k["shared_layers"] for k in kernels) == 2 - ("two" in sizes)

    (tmp_path / "main.c").write_text(
        '#include "k/gputune.c"\nint main(int n, char** v) { while (*++v) printf("%d ", gputune_find(*v)); }'
    )
    command = ["gcc", "-I", cuda_include(), "main.c", "-ffunction-sections", "-Wl,--gc-sections"]
    subprocess.run(command, cwd=tmp_path, check=True)
    found = map(int, subprocess.check_output([tmp_path / "a.out", *names]).split())
    assert {
        name: kernels[at]["workload"]["input"][0] for name, at in zip(names, found, strict=True) if at >= 0
    } == sizes


def test_a_tf32_layers_name_finds_the_twin_that_serves_it(records, tmp_path):
    gt.export(records, tmp_path / "k", for_tasks=[gt.Task(replace(DENSE, precision="tf32"), name="fast")])
    assert {k["name"]: k["layers"] for k in manifest(tmp_path / "k")["kernels"]}[DENSE.name] == ["fc", "fast"]


def build_example(folder, build, *options):
    subprocess.run(["cmake", "-S", folder, "-B", build, f"-DCUDA_INCLUDE_DIR={cuda_include()}", *options], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    return build / "acme_example"


@pytest.mark.parametrize("compiler", [["gcc", "-std=c99"], ["g++", "-std=c++17", "-x", "c++"]], ids=["C99", "C++17"])
def test_the_launcher_compiles_without_warnings(folder, tmp_path, compiler):
    options = [
        "-O2",
        "-Wall",
        "-Wextra",
        "-Wpedantic",
        "-Wshadow",
        "-Werror",
        "-isystem",
        cuda_include(),
        "-c",
        "-o",
        tmp_path / "o",
    ]
    for file in ["gputune.c", "example.cpp"][: 1 + (compiler[0] == "g++")]:
        done = subprocess.run([*compiler, *options, folder / file], capture_output=True, text=True, check=False)
        assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not installed")
def test_the_launcher_makes_the_manifests_launches(records, tmp_path):
    folder, driver = tmp_path / "kernels", tmp_path / "libmock.so"
    gt.export(records, folder, prefix="acme")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", f"-I{cuda_include()}", ROOT / "tests/data/mock_driver.c", "-o", driver], check=True
    )
    example = build_example(folder, tmp_path / "build", f"-DCUDA_DRIVER_LIBRARY={driver}")
    for kernel in manifest(folder)["kernels"]:
        for name, array in random_inputs(workload_from_dict(kernel["workload"])).items():
            array.tofile(tmp_path / f"{name}.bin")
        counts = {launch["entry"]: str(len(launch["args"])) for launch in kernel["launches"]}
        counts |= as_checked(folder, tmp_path / "cache")
        command = [example, folder, kernel["layers"][0], tmp_path]
        lines = subprocess.run(command, env=counts, capture_output=True, text=True, check=True).stdout.splitlines()
        names = [buffer["name"] for buffer in kernel["buffers"]]
        expected = [
            " ".join(
                map(
                    str,
                    [
                        "launch",
                        at["entry"],
                        *at["grid"],
                        *at["block"],
                        at["shared_bytes"],
                        77,
                        *map(names.index, at["args"]),
                    ],
                )
            )
            for at in kernel["launches"]
        ]
        assert [line for line in lines if line.startswith("launch")] == expected
        assert [line for line in lines if line.startswith("alloc")] == [
            f"alloc {gt.Buffer(**b).nbytes}" for b in kernel["buffers"]
        ]
        assert all(
            f"limit {at['entry']} {at['shared_bytes']}" in lines for at in kernel["launches"] if at["shared_bytes"]
        )
        assert lines.count("load") == lines.count("unload") == 3
    (folder / kernel["cubin"]).write_bytes((folder / kernel["cubin"]).read_bytes()[:-1] + b"?")
    done = subprocess.run(command, env=counts, capture_output=True, text=True, check=False)
    assert (
        "CUresult 200" in done.stderr and done.stdout.split().count("unload") == done.stdout.split().count("load") == 2
    )


@pytest.mark.gpu
def test_the_launcher_runs_on_the_gpu(tmp_path, monkeypatch):
    config = built_in(CONV).plainest() | {"variant": "winograd4"}
    monkeypatch.setattr(BuiltInKernel, "default", lambda self: config)
    gt.tune(TASKS[2:], tmp_path / "r.h5", 1, runner="cuda", devices=[0])
    gt.export(tmp_path / "r.h5", tmp_path / "kernels", prefix="acme")
    inputs = random_inputs(CONV)
    for name, array in inputs.items():
        array.tofile(tmp_path / f"{name}.bin")
    subprocess.run(
        [build_example(tmp_path / "kernels", tmp_path / "build"), tmp_path / "kernels", "conv", tmp_path], check=True
    )
    assert_close(np.fromfile(tmp_path / "y.bin", "float32").reshape(CONV.output), CONV.reference(inputs))
