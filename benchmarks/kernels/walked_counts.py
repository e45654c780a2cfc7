"""What a warp meets in the machine code of offline V100 winners, and the launches of ResNet-50's layers.

    python -m benchmarks.kernels.walked_counts PATH/TO/sasswalk.py

The walker runs the integer instructions of one warp. It is not part of gputune, and needs nvdisasm 12.
"""

import argparse
import runpy
import tempfile
from pathlib import Path
from typing import Any

import gputune as gt
from gputune.core.target import TARGETS
from gputune.templates.built_in import BuiltInKernel

TRIALS = 16
FUSED: dict[str, Any] = {"bias": True, "residual": True, "activation": "relu"}
NHWC: dict[str, Any] = {"padding": 1, "layout": "NHWC", "dtype": "float16", "bias": True, "activation": "relu"}
LAYERS = [
    (gt.Dense((4096, 4096), (4096, 4096), "float16"), "lsu"),
    (gt.Conv2d((32, 14, 14, 256), (3, 3, 256, 256), **NHWC), "lsu"),
    (gt.Dense((1, 4096), (4096, 4096)), "trips"),
    (gt.Conv2d((1, 256, 14, 14), (1024, 256, 1, 1), **FUSED), "trips"),
    (gt.Conv2d((32, 512, 7, 7), (2048, 512, 1, 1), dtype="float16", **FUSED), "store_use"),
]


def print_layer(walker: dict[str, Any], workload: gt.Conv2d | gt.Dense, count: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        records, folder = Path(scratch, "records.h5"), Path(scratch, "kernels")
        config = gt.tune(workload, records, TRIALS, runner="offline", target="v100").tasks[0].config
        gt.export(records, folder)
        values, doubts = [], set()
        for _, launch, capability, rows, unmodelled in walker["walks"](folder):
            if not launch.entry.endswith("_clear"):
                counted = walker["phases"](rows)["loop"] if count == "lsu" else rows
                values.append(getattr(walker["summary"](counted, capability), count))
                doubts |= unmodelled
    figure = " + ".join(f"{value:.3g}" for value in values if value is not None)
    print(f"| {workload.name} | {count} | {figure} | {config} | {' '.join(sorted(doubts))} |", flush=True)


def print_launches(dtype: str) -> None:
    tasks = [task for task in gt.load_tasks("resnet50", dtype=dtype) if task.workload.op != "pool2d"]
    result = gt.tune(tasks, trials=TRIALS * len(tasks), scheduler="round-robin", runner="offline", target="v100")
    launches = 0
    for task, tuned in zip(tasks, result.tasks, strict=True):
        assert tuned.config is not None
        launches += task.count * len(BuiltInKernel(task.workload, TARGETS["v100"]).render(tuned.config).computing)
    layers = sum(task.count for task in tasks)
    print(
        f"ResNet-50 in {dtype} at batch 1: {launches:g} launches for {layers:g} layers, without the clear", flush=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("walker")
    functions = runpy.run_path(parser.parse_args().walker)
    print("| layer | count | value | winner | opcodes not modelled |\n" + "| --- " * 5 + "|")
    for layer in LAYERS:
        print_layer(functions, *layer)
    for element in ("float32", "float16"):
        print_launches(element)
