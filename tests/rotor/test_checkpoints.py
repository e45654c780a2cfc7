"""The rotor solver, against an independent simulator and an exhaustive search."""

import json
import math
import random
import re

import numpy as np
import pytest
from support import ADD, DENSE, ROOT, run_python

import gputune as gt
from gputune.rotor import plan, tables


def draw_chain(rng, most):
    def size():
        return 0 if rng.random() < 0.35 else rng.randint(1, 6)

    outputs = [size() for _ in range(rng.randint(1, most))]
    # Small whole times make many ties.
    return [
        gt.Stage(rng.randint(0, 3), rng.randint(0, 3), output, output + size(), size(), size()) for output in outputs
    ], size()


def simulate(stages, input_bytes, steps):
    """Returns the time and the peak. A step whose inputs are missing raises."""
    memory, seconds, peak = {("input", 0): input_bytes}, 0, 0
    for action, index in steps:
        stage = stages[index]
        assert ("input", index) in memory or ("saved", index - 1) in memory
        if action == "backward":
            if index == len(stages) - 1:
                memory["gradient", index + 1] = stage.output_bytes
            memory["gradient", index] = stages[index - 1].output_bytes if index else input_bytes
            peak, seconds = max(peak, sum(memory.values()) + stage.backward_temp_bytes), seconds + stage.backward
            del memory["saved", index], memory["gradient", index + 1]
            memory.pop(("input", index), None)
            continue
        made = ("saved", index) if action == "forward_all" else ("input", index + 1)
        assert made not in memory
        memory[made] = stage.saved_bytes if action == "forward_all" else stage.output_bytes
        peak, seconds = max(peak, sum(memory.values()) + stage.forward_temp_bytes), seconds + stage.forward
        if action == "forward_drop":
            del memory["input", index]
    assert list(memory) == [("gradient", 0)]
    return seconds, peak


def schedules(first, last):
    for rest in schedules(first + 1, last) if first < last else [[]]:
        yield [("forward_all", first), *rest, ("backward", first)]
    for split in range(first + 1, last + 1):
        ahead = [("forward_keep", first), *(("forward_drop", stage) for stage in range(first + 1, split))]
        yield from ([*ahead, *right, *left] for right in schedules(split, last) for left in schedules(first, split - 1))


def test_the_two_solvers_fill_equal_tables():
    rng = random.Random(0)
    for _ in range(300):
        stages, held = draw_chain(rng, 8)
        if rng.random() < 0.5:
            stages = [gt.Stage(rng.random(), rng.random(), *list(vars(stage).values())[2:]) for stage in stages]
        slots = rng.randint(1, 40)
        chain = plan._in_slots(stages, held, held + rng.randint(0, 60), slots)
        python, c = tables.solve_python(chain, slots), tables.solve_c(chain, slots)
        assert np.array_equal(python.cost, c.cost) and np.array_equal(python.choice, c.choice)
        assert list(np.isfinite(c.cost[0, -1])) == [m >= plan._fewest_slots(chain) for m in range(slots + 1)]


@pytest.mark.parametrize("solver", ["c", "python"])
def test_short_chains_equal_an_exhaustive_search(solver):
    rng = random.Random(1)
    for _ in range(60):
        stages, held = draw_chain(rng, 5)
        everything = [simulate(stages, held, steps) for steps in schedules(0, len(stages) - 1)]
        least = min(peak for _, peak in everything)
        for budget in range(max(held + 1, least - 2), least + 12):
            best = min((seconds for seconds, peak in everything if peak <= budget), default=None)
            try:
                found = gt.plan_checkpoints(
                    stages, held, budget, solver, slots=budget - held
                ).seconds  # a slot is a byte
            except gt.Error:
                found = None
            assert found == best


def test_plans_replay_within_the_budget_and_the_smallest_budget_is_exact():
    rng = random.Random(2)
    for _ in range(60):
        stages, held = draw_chain(rng, 14)
        stages = [
            gt.Stage(s.forward, s.backward, *(1009 * size for size in list(vars(s).values())[2:])) for s in stages
        ]
        held = 1009 * held + 1
        with pytest.raises(gt.Error, match="the smallest that works") as caught:
            gt.plan_checkpoints(stages, input_bytes=held, budget_bytes=0)
        smallest = int(re.search(r"works is (\d+) bytes", str(caught.value))[1])
        with pytest.raises(gt.Error):
            gt.plan_checkpoints(stages, held, smallest - 1)
        for budget in (smallest, smallest * 1.3, smallest * 30):
            found = gt.plan_checkpoints(stages, held, budget)
            assert (
                simulate(stages, held, found.steps) == (found.seconds, found.peak_bytes) and found.peak_bytes <= budget
            )
            assert found.trade_off[-1][1] == found.seconds
        assert found.seconds == sum(stage.forward + stage.backward for stage in stages)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"forward": -1}, "forward must"),
        ({"backward": math.nan}, "backward must"),
        ({"output_bytes": None}, "output_bytes is missing"),
        ({"saved_bytes": 1}, "includes the output"),
    ],
)
def test_bad_values_are_named(changes, message):
    with pytest.raises(gt.Error, match=message):
        gt.Stage(**{"forward": 1, "backward": 2, "output_bytes": 4, "saved_bytes": 8} | changes)


def test_a_table_past_the_limit_is_refused_and_auto_needs_no_compiler(monkeypatch):
    stage = gt.Stage(1, 2, 4, 8)
    with pytest.raises(gt.Error, match="2 GiB"):
        gt.plan_checkpoints([stage] * 900, 0, 10**6)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert gt.plan_checkpoints([stage] * 3, 0, 1000).seconds == 9
    with pytest.raises(gt.Error, match="C compiler"):
        gt.plan_checkpoints([stage], 0, 1000, "c")


def test_the_command(cli, tmp_path):
    chain = ROOT / "examples/chain.csv"
    status, output, _ = cli("plan-checkpoints", chain, "--budget", "14GiB")
    assert status == 0 and "Time against memory" in output and "forward from a checkpoint: stem" in output
    assert (
        10 * 2**30
        < json.loads(cli("plan-checkpoints", chain, "--budget", "14 GiB", "--json")[1])["peak_bytes"]
        <= 14 * 2**30
    )
    assert "smallest that works" in cli("plan-checkpoints", chain, "--budget", "1GB")[2]
    (tmp_path / "c.csv").write_text("Forward;Backward;Output bytes;Saved bytes\n1,5 ms;3 ms;1 MiB;2 MiB\n")
    assert json.loads(cli("plan-checkpoints", tmp_path / "c.csv", "--budget", "1GB", "--json")[1])[
        "seconds"
    ] == pytest.approx(0.0045)
    for bad in ("-1", "nan", ""):
        (tmp_path / "c.csv").write_text(f"forward,backward,output_bytes,saved_bytes\n1,{bad},1,2\n")
        status, _, errors = cli("plan-checkpoints", tmp_path / "c.csv", "--budget", "1GB")
        assert status == 2 and "row 2, column backward" in errors


@pytest.mark.parametrize("row", ["1,2,1,2,#N/A", "#REF!,,,,", "1,Err:502,1,2,0"])
def test_an_error_cell_in_a_chain_names_its_row(cli, tmp_path, row):
    (tmp_path / "c.csv").write_text(f"forward,backward,output_bytes,saved_bytes,forward_temp_bytes\n1,2,1,2,0\n{row}\n")
    status, _, errors = cli("plan-checkpoints", tmp_path / "c.csv", "--budget", "1GB")
    assert status == 2 and "row 3" in errors and "spreadsheet's error" in errors


def test_stages_from_records(tmp_path):
    dense, add = gt.tune([DENSE, ADD], tmp_path / "r.h5", 2, runner="offline").tasks
    stages = gt.stages_from_records([DENSE, ADD], tmp_path / "r.h5")
    assert stages == [
        gt.Stage(task.seconds, 2 * task.seconds, size, size) for task, size in ((dense, 3456), (add, 480))
    ]
    assert gt.stages_from_records([ADD], tmp_path / "r.h5", backward=[5.0])[0].backward == 5
    assert gt.stages_from_records([gt.Task(DENSE), ADD], tmp_path / "r.h5") == stages
    with pytest.raises(gt.Error, match="not both"):
        gt.stages_from_records([ADD], tmp_path / "r.h5", backward=[5.0], backward_factor=3)
    with pytest.raises(gt.Error, match="must be a list"):
        gt.stages_from_records([ADD], tmp_path / "r.h5", backward=5.0)
    with pytest.raises(gt.Error, match="no time for workload 1"):
        gt.stages_from_records([ADD, gt.Dense((1, 1), (1, 1))], tmp_path / "r.h5")


@pytest.mark.long
def test_the_pytorch_example_gets_the_same_gradients_from_less_memory():
    pytest.importorskip("torch")
    output = run_python(
        "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')",
        ROOT / "examples/checkpoint_sequential.py",
    )
    without, with_plan, planned = map(int, re.findall(r"\d+", output))
    assert "same gradients: True" in output and with_plan <= planned <= without / 3


def test_rounding_to_slots_never_causes_recomputation_when_everything_fits():
    stages = [gt.Stage(1, 2, 1000, 1000)] * 40
    for slots in (3, 50):
        found = gt.plan_checkpoints(stages, 1000, 45_000, slots=slots)
        assert simulate(stages, 1000, found.steps) == (120, found.peak_bytes) == found.trade_off[-1][::-1]
