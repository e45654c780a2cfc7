"""Kills a run 200 times at random moments, and checks the records after each."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py

from gputune.store.file import read_records
from gputune.store.series import all_series

KILLS, BUDGET = 200, 12_000
# The .h5 is rewritten as often as possible, so that many kills land in the middle of that.
RUN = f"""
import time, gputune as gt, gputune.store.file as store
store.PUBLISH_SECONDS, store.PUBLISH_SHARE = 0.02, 1
def measure(config):
    print(config["a"], flush=True)
    time.sleep(0.001)
    return 1.0 + config["a"]
task = gt.FunctionTask("t", gt.Space({{"a": range(20_000)}}), measure, retime=False)
gt.tune(task, "r.h5", {BUDGET}, strategy="replay-func")
"""


def main() -> None:
    rng, kept, most_redone, killed = random.Random(0), [], 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "r.h5")
        for turn in range(KILLS + 1):
            run = subprocess.Popen([sys.executable, "-c", RUN], cwd=scratch, stdout=subprocess.PIPE, text=True)
            assert run.stdout is not None
            output = run.stdout.readline()
            if turn < KILLS:
                time.sleep(rng.uniform(0, 0.12))
                run.kill()
            tried = set(map(int, (output + run.stdout.read()).split()))
            killed += run.wait() < 0
            saved = [config["a"] for series in all_series(read_records(path)) for config, _ in series.trials()]
            assert saved[: len(kept)] == kept, "a saved trial was lost"
            assert tried.isdisjoint(kept), "a saved trial was tried again"
            with h5py.File(path) as file:
                published = len(file["records/seconds"][:])
            kept, most_redone = saved, max(most_redone, len(tried.difference(saved)))
    assert published == len(kept) == BUDGET
    print(
        f"{killed} kills: nothing saved was lost or tried again, at most {most_redone} trials were redone, "
        f"and the total is {published}"
    )


if __name__ == "__main__":
    main()
