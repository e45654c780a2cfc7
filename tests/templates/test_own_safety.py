"""Users' kernels with no reference, with arguments that share memory, with constants, and after edits."""

import json

import numpy as np
import pytest
from own_kernels import SAXPY, X, Y, saxpy, tuned, written
from support import BODIES, Scale, assert_close, to_device

import gputune as gt
from gputune.backend import gpu

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")
WRONG_AT_32 = SAXPY.replace("a * x[i]", "(BLOCK == 32 ? 1 : a) * x[i]")


def unreferenced(folder, blocks=(32, 64, 96), source=WRONG_AT_32, **options):
    return saxpy(folder, source, blocks, reference=None, **options)


class Unreferenced(Scale):
    reference = gt.Template.reference


@pytest.mark.long
@pytest.mark.parametrize("default", [32, 64])
def test_the_majority_is_right_whichever_config_is_the_default(default, runner, tmp_path, caplog):
    task = tuned(unreferenced(tmp_path, default={"BLOCK": default}), tmp_path / "r.h5", runner)
    other = 64 + 96 - task.config["BLOCK"]
    assert task.check.endswith(f'whole, against the output of {{"BLOCK":{other}}}') and "disagree" in caplog.text
    failures = {row["BLOCK"]: row["failure"] for row in gt.load_trials(tmp_path / "r.h5")}
    assert failures == {32: "wrong", 64: None, 96: None}


@pytest.mark.long
def test_so_it_is_for_a_template_and_a_config_that_fails_has_no_vote(runner):
    assert "right" in tuned(Unreferenced("wrong", "compile", "right", "also right"), runner=runner).config["body"]
    assert tuned(Unreferenced("unwritten", "right"), runner=runner).check.endswith("no other config to compare")


@pytest.mark.long
def test_a_later_vote_overturns_the_records_and_a_tie_has_no_winner(runner, tmp_path, cli):
    records = tmp_path / "r.h5"

    def winner(*blocks):
        task = tuned(unreferenced(tmp_path, blocks), records, runner)
        assert [each["config"] for each in json.loads(cli("show", records, "--json")[1])["tasks"]] == [task.config]
        return task.dropped or task.config["BLOCK"]

    assert winner(32) == 32
    assert 'no output has a majority: {"BLOCK":32}; against {"BLOCK":64}' in winner(32, 64)
    assert winner(32, 64, 96) in (64, 96)
    assert gt.tune(unreferenced(tmp_path), records, runner=runner).new_trials == 0


@pytest.mark.parametrize(
    ("before", "after", "message"), [("a * x[i]", "NAN", "nothing but NaN"), ("i < n", "i < 0", "it changes no array")]
)
def test_configs_that_agree_on_nothing_useful_do_not_win(before, after, message, tmp_path):
    assert message in tuned(unreferenced(tmp_path, [32], SAXPY.replace(before, after))).dropped


@pytest.mark.long
@pytest.mark.filterwarnings("error::gputune.CheckWarning")
def test_the_check_on_first_use_holds_no_winner_to_a_wrong_default(standin, tmp_path):
    tuned(kernel := unreferenced(tmp_path), tmp_path / "r.h5")
    call = gt.load(tmp_path / "r.h5", "cuda").bind(kernel)
    assert_close(call(to_device("cuda", Y), to_device("cuda", X))[0], Y + 2 * X)


def test_nor_does_a_wrong_default_take_the_place_of_a_winner_that_fails_there(standin, tmp_path):
    kernel = unreferenced(tmp_path, (32, 64, 96, 128), WRONG_AT_32 + "// on a faulty GPU\n")
    winner = tuned(kernel, tmp_path / "r.h5").config["BLOCK"]
    standin(faults=[[f"#define BLOCK {winner}\n", "#define BLOCK 1\n"]])
    with pytest.warns(gt.CheckWarning, match="is wrong on"):
        call = gt.load(tmp_path / "r.h5", "cuda").bind(kernel)
    assert_close(call(to_device("cuda", Y), to_device("cuda", X))[0], Y + 2 * X)


def test_arguments_that_share_memory_are_refused_if_one_is_written(tmp_path):
    both = np.concatenate([X, Y])
    for y, x in ((X, X), (both[:300], both[299:599]), (X[::-1], X)):
        with pytest.raises(gt.Error, match="y and x share memory"):
            saxpy(tmp_path, arguments={"y": y, "x": x})
    saxpy(tmp_path, arguments={"y": both[::2], "x": both[1::2]})
    saxpy(tmp_path, arguments={"also_read": X})


def test_a_call_on_arrays_that_overlap_gives_the_checked_result(runner, tmp_path):
    source = SAXPY.replace("y[i] += a * x[i]", "y[i] = 0, y[i] += a * x[i]")
    call = gt.load(None, runner).bind(saxpy(tmp_path, source, reference=lambda v: {"y": 2 * v["x"]}))
    values = np.concatenate([X, Y])
    for start in (0, 4, 296):
        both = to_device(runner, values.copy())
        assert_close(call(both[start : start + 300], both[:300]), 2 * X)


def test_two_written_arrays_may_interleave_but_not_overlap(runner, tmp_path):
    call, both = gt.load(None, runner).bind(unreferenced(tmp_path, [64])), to_device(runner, np.stack([Y, X], 1))
    flat = both.reshape(-1)
    for y, x in ((flat[:300], flat[4:304]), (both[:, 0], both[:, 0]), (both[:, 1], flat[:300])):
        with pytest.raises(gt.Error, match="y and x share memory"):
            call(y, x)
    assert_close(call(both[:, 0], both[:, 1])[0], Y + 2 * X)


def test_each_stream_has_its_own_constants(standin, tmp_path):
    source = "__constant__ float shift;\n" + SAXPY.replace("a * x[i]", "a * x[i] + shift")
    call = gt.load(None, "cuda").bind(saxpy(tmp_path, source, constants={"shift": np.float32(0)}))
    cupy = gpu.import_cupy()
    streams = {shift: cupy.cuda.Stream() for shift in (5, 7)}
    for shift, stream in streams.items():
        with stream:
            y = call(to_device("cuda", Y), to_device("cuda", X), shift=to_device("cuda", np.array(shift, "f")))
            assert_close(y, Y + 2 * X + shift)
    assert {5, 7} <= {module["shift"].view("f")[0] for module in cupy._constants.values() if "shift" in module}


@pytest.mark.long
def test_files_that_are_named_alike_do_not_outdate_each_other(tmp_path, cli):
    records, shorter = tmp_path / "r.h5", {"x": X[:200], "y": Y[:200], "n": np.int32(200)}
    written(tmp_path / "a", "", ".git")
    kernels = saxpy(tmp_path / "a", blocks=[32]), saxpy(tmp_path / "b", SAXPY + "// b\n", [32], arguments=shorter)
    for kernel in kernels:
        tuned(kernel, records)
    assert all(gt.load(records, "offline").lookup(kernel).found == "exact" for kernel in kernels)
    written(tmp_path / "checkout", "", ".git")
    tuned(
        saxpy(tmp_path / "checkout", SAXPY + "// edited\n", [32], arguments={"x": X[None]}),
        records,
    )
    assert [gt.load(records, "offline").lookup(kernel).found for kernel in kernels] == ["default", "exact"]


@pytest.mark.long
def test_records_follow_an_edit_to_a_config_that_never_led(tmp_path):
    class Mended(Scale):
        def render(self, config):
            return super().render({"body": config["body"].replace("compile", "also right")})

    kinds = Scale, Scale, Mended, Mended
    results = [gt.tune(kind("right", "compile"), tmp_path / "r.h5", runner="offline") for kind in kinds]
    assert [result.new_trials for result in results] == [2, 0, 2, 0]


@pytest.mark.long
def test_an_export_does_not_serve_a_template_that_was_edited_since(standin, tmp_path, monkeypatch):
    gt.tune(Scale("right"), tmp_path / "r.h5", 1, runner="cuda")
    gt.export(tmp_path / "r.h5", tmp_path / "k")
    standin(exports=[str(tmp_path / "k")])
    gt.load(tmp_path / "k", "cuda", compile=False).bind(Scale("right"))
    monkeypatch.setitem(BODIES, "right", "if (i < 100) y[i] = 3 * x[i];")
    with pytest.raises(gt.Error, match="no loaded export has a kernel"):
        gt.load(tmp_path / "k", "cuda", compile=False).bind(Scale("right"))


def wrong_at_32(folder, blocks, **options):
    source = "__global__ void k(float* y, const float* x) { int i = blockIdx.x * BLOCK + threadIdx.x; "
    (folder / "k.cu").write_text(source + "y[i] = BLOCK == 32 ? x[i] : 2 * x[i]; }")
    arguments = {"y": np.zeros(256, "f"), "x": np.arange(1, 257, dtype="f")}
    sizes = {"grid": lambda c: max(1, 256 // c["BLOCK"]), "block": lambda c: c["BLOCK"]}
    return gt.SourceKernel(folder / "k.cu", "k", {"BLOCK": blocks}, arguments, **sizes, **options)


@pytest.mark.long
@pytest.mark.parametrize("default", [32, 1100])
def test_configs_that_cannot_run_take_no_seat_in_the_vote(default, tmp_path):
    kernel = wrong_at_32(tmp_path, [32, 64, 128, 256, *range(1100, 1140)], default={"BLOCK": default})
    assert gt.tune(kernel, trials=44, runner="offline").tasks[0].config["BLOCK"] in (64, 128, 256)


@pytest.mark.long
def test_a_default_that_was_outvoted_is_neither_run_nor_exported(tmp_path):
    kernel, records = wrong_at_32(tmp_path, [32, 64, 128]), tmp_path / "r.h5"
    gt.tune(gt.BroadcastAdd((8,), (8,)), records, 1, runner="offline")
    assert gt.tune(kernel, records, 1, runner="offline").tasks[0].config is None
    with pytest.raises(gt.Error, match="no kernel is left"):
        gt.load(records, "offline").bind(kernel)
    gt.export(records, tmp_path / "k", for_tasks=[kernel])
    assert not list((tmp_path / "k").glob(f"{kernel.name}.*"))
