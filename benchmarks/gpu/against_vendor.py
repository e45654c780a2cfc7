"""On a GPU: tunes each row of the speed targets, and sets it against PyTorch's call or a device copy.

Prints a line of JSON for each layer as soon as it is timed, and then one with the row's seconds.
"""

import argparse
import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

import gputune as gt
from gputune.backend.gpu import Gpu, count_gpus
from gputune.core.dtype import TF32
from gputune.core.shapes import image_shape
from gputune.runner.options import RunnerOptions
from gputune.tools.bench import bench, totals

DEAREST = 5
SMALL_FLOPS = 5e7


def rows() -> dict[str, list[gt.Task]]:
    """Those that start with "copy" are set against a copy's bandwidth, and "4-bit" against its second task."""
    types: dict[str, dict[str, Any]] = {dtype: {"dtype": dtype} for dtype in ("float32", "float16", "bfloat16")}
    types["tf32"] = {"precision": "tf32"}
    found = {f"dense-{name}": [gt.Task(gt.Dense((4096, 4096), (4096, 4096), **types[name]))] for name in types}
    found["dense-split"] = [gt.Task(gt.Dense((4096, 4096), (4096, 4096), precision="split"))]
    found["copy-4-bit"] = [gt.Task(gt.Dense((m, 4096), (14336, 4096), "float16", weight_bits=4)) for m in (1, 8, 16)]
    found["attention-bfloat16"] = [gt.Task(gt.Attention((1, 32, 1024, 128), (1, 8, 1024, 128), True, dtype="bfloat16"))]
    found["copy-dense"] = [gt.Task(gt.Dense((m, 8192), (8192, 8192))) for m in (1, 4, 16)]
    found["copy-add"] = [gt.Task(gt.BroadcastAdd((2**16, 1024), (1024,)))]
    found["pooling"] = [
        gt.Task(gt.Pool2d((32, 64, 112, 112), 3, 2, 1)),
        gt.Task(gt.Pool2d((32, 2048, 7, 7), kind="average")),
    ]
    shapes = [(1, 12, length, 64) for length in (128, 512, 1024, 4096)]
    for name, causal in (("attention", False), ("attention-causal", True)):
        found[name] = [gt.Task(gt.Attention(shape, shape, causal, dtype="float16")) for shape in shapes]
    found["copy-decode"] = [gt.Task(gt.Attention((1, 32, 1, 128), (1, 32, 4096, 128), dtype="float16"))]
    found["copy-norms"] = [gt.Task(gt.Norm((8192, 4096), kind, "float16")) for kind in ("layer", "rms", "softmax")]
    found["group-norm"] = [
        gt.Task(
            gt.GroupNorm(
                image_shape(layout, 1, channels, (side, side)), 32, "float16", activation="silu", layout=layout
            )
        )
        for channels, side in ((320, 64), (128, 512))
        for layout in ("NCHW", "NHWC")
    ]
    found["4-bit"] = [gt.Task(gt.Dense((1, 4096), (4096, 4096), "float16", weight_bits=bits)) for bits in (4, None)]
    for batch in (1, 32):
        for network in ("resnet50", "mobilenet_v2"):
            for name, keywords in types.items():
                layout = "NHWC" if name.endswith("16") else "NCHW"
                found[f"{network}-{batch}-{name}"] = gt.load_tasks(network, batch=batch, layout=layout, **keywords)
        for name in ("float32", "float16"):
            by_work = sorted(found[f"resnet50-{batch}-{name}"], key=lambda task: -task.count * task.workload.flops)
            found[f"dearest-{batch}-{name}"] = by_work[:DEAREST]
    return found


def small(task: gt.Task) -> gt.Task:
    workload = task.workload.smaller()
    share = min(1, SMALL_FLOPS / workload.flops)
    sizes = {name: math.ceil(share * size) for name, size in workload.free_sizes().items()}
    return replace(task, workload=workload.with_sizes(sizes))


def copy_bandwidth() -> float:
    """Bytes read and written in a second."""
    gpu = Gpu()
    source, destination = (gpu.put(np.random.default_rng(0).random(2**26, np.float32)) for _ in "ab")

    def copy() -> None:
        destination.data.copy_from_device_async(source.data, source.nbytes)

    return 2 * source.nbytes / min(gpu.elapsed(copy, lead_in=copy) for _ in range(20))


def main() -> None:
    every_row = rows()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=600, help="of tuning for each row, at most")
    parser.add_argument("--trials", type=int, help="for each layer, on average")
    parser.add_argument("--rows", nargs="+", choices=every_row, default=list(every_row))
    parser.add_argument("--small", action="store_true", help="with sizes that the stand-in can run")
    arguments = parser.parse_args()
    count_gpus()
    for name in arguments.rows:
        tasks = [small(task) if arguments.small else task for task in every_row[name]]
        if name.endswith(TF32.name) and not TF32.on_tensor_cores((info := Gpu().info).target.capability):
            print(json.dumps({"row": name, "device": info.name, "absent": "this GPU has no TF32"}), flush=True)
            continue
        trials = arguments.trials and arguments.trials * len(tasks)
        gt.tune(tasks, arguments.records, trials, time_limit=arguments.seconds, runner="cuda")
        compared = []
        for layer in bench(tasks, arguments.records, RunnerOptions("cuda")):
            compared.append(layer)
            print(json.dumps(asdict(layer)), flush=True)
        result = {"row": name, "device": compared[0].device, "total": totals(compared)}
        result["untuned"] = sum(layer.tuned is None for layer in compared)
        if name.startswith("copy"):
            moved = sum(t.workload.bytes_read() + t.workload.itemsize * math.prod(t.workload.output) for t in tasks)
            result["baseline"] = moved / copy_bandwidth()
        if name == "4-bit":
            result |= {"total": totals(compared[:1]), "baseline": compared[1].tuned}
        if name.startswith("attention"):
            result["each"] = [row.vendor and row.tuned and round(row.vendor / row.tuned, 2) for row in compared]
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
