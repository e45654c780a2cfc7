"""Record files with one flipped bit each: every one must be refused, or read as it was written."""

import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import gputune as gt
from gputune.store.file import read_records
from gputune.store.table import Table

FILES = 2000


def same(a: Table, b: Table) -> bool:
    pairs = [(a.columns, b.columns), (a.labels, b.labels)]
    return all(np.array_equal(x[name].view("u1"), y[name].view("u1")) for x, y in pairs for name in x)


def main() -> int:
    rng, verdicts = random.Random(0), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "r.h5")
        task = gt.FunctionTask("f", gt.Space({"a": range(64)}), lambda config: 1 + abs(config["a"] - 20) / 7)
        gt.tune(task, path, 64, strategy="replay-func")
        data, good = path.read_bytes(), read_records(path)
        for bit in rng.sample(range(8 * len(data)), FILES):
            spoilt = bytearray(data)
            spoilt[bit // 8] ^= 1 << bit % 8
            path.write_bytes(spoilt)
            try:
                verdicts["read right" if same(read_records(path), good) else "misread"] += 1
            except gt.Error:
                verdicts["refused"] += 1
    print(", ".join(f"{verdicts[verdict]} {verdict}" for verdict in ("refused", "read right", "misread")))
    return verdicts["misread"] > 0


if __name__ == "__main__":
    sys.exit(main())
