"""A file of a million made-up records, each with a config of its own: size, opening, and saving a round."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gputune as gt
from gputune.core.space import config_key
from gputune.core.target import TARGETS
from gputune.store import hdf5
from gputune.store.file import RecordFile
from gputune.store.record import Record, to_json
from gputune.store.table import Table
from gputune.templates.built_in import BuiltInKernel

SHOW = """
import contextlib, io, json, re, sys, time
start = time.perf_counter()
from gputune.cli import main
with contextlib.redirect_stdout(io.StringIO()) as shown:
    main(["show", sys.argv[1], "--json"])
best = [task for task in json.loads(shown.getvalue())["tasks"] if task["seconds"]]
peak = int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
print(f"{time.perf_counter() - start:.2f} s and {peak:.0f} MiB to import, open and find the best of {len(best)} tasks")
"""


def made_up(count: int) -> list[Record]:
    rng = random.Random(count)
    knobs = BuiltInKernel(gt.Dense((64, 64), (64, 64)), TARGETS["v100"]).variants["simt"].knobs()
    operators = [
        BuiltInKernel(task.workload, TARGETS["v100"])
        for task in (*gt.load_tasks("resnet50"), *gt.load_tasks("mobilenet_v2"))
    ]
    tasks = [
        (to_json(op.identity), json.dumps([op.name]), to_json(op.render(op.default()).to_dict())) for op in operators
    ]
    records = []
    for index in range(count):
        workload, layers, kernel = tasks[index // 8 % len(tasks)]
        config = {knob: rng.choice(values) for knob, values in knobs.items()} | {"variant": f"v{index % 997}"}
        timing = {"seconds": rng.uniform(1e-5, 1e-3), "spread": rng.uniform(0, 1e-6), "time": time.time()}
        source = kernel if index < 8 * len(tasks) else ""
        records.append(
            Record(
                workload,
                "made up",
                "measured",
                config=config_key(config),
                layers=layers,
                kernel=source,
                run=str(index // 10**4),
                **timing,
            )
        )
    return records


def round_cost(path: Path) -> float:
    file, rounds, costs = RecordFile(path), made_up(2400)[-400:], []
    file.open()
    for start in range(0, len(rounds), 8):
        before = time.perf_counter()
        file.append(rounds[start : start + 8])
        costs.append(time.perf_counter() - before)
    return statistics.median(costs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        large = Path(scratch, "large.h5")
        large.write_bytes(hdf5.encode(Table.of(made_up(10**6))))
        print(f"{large.stat().st_size / 10**6:.0f} bytes a record", flush=True)
        subprocess.run([sys.executable, "-c", SHOW, large], check=True)
        print(
            f"saving a round: {round_cost(Path(scratch, 'new.h5')) * 1e3:.1f} ms in a new file, "
            f"{round_cost(large) * 1e3:.1f} ms in this one"
        )
        print("with a journal beside it: ", end="", flush=True)
        subprocess.run([sys.executable, "-c", SHOW, large], check=True)
        start = time.perf_counter()
        RecordFile(large).publish()
        print(f"publishing: {time.perf_counter() - start:.1f} s")
