"""The offline V100 winners' times by the cycle model, and ResNet-50's launches. Needs nvdisasm 12, and no GPU."""

import argparse
from typing import Any

import gputune as gt
from benchmarks.cycles.model import USUAL, V100, machine_of, programs, simulate, walk_blocks
from gputune.backend import nvrtc
from gputune.core.analytic import LAUNCH_SECONDS
from gputune.core.workload import Workload
from gputune.templates.built_in import BuiltInKernel

TRIALS = 16
RELU: dict[str, Any] = {"dtype": "float16", "bias": True, "activation": "relu"}
SQUARE = (4096, 4096)
LAYERS: list[Workload] = [
    gt.Dense(SQUARE, SQUARE, "float16"),
    gt.Dense(SQUARE, SQUARE, "bfloat16"),
    gt.Dense(SQUARE, SQUARE, precision="split"),
    gt.Dense(SQUARE, SQUARE),
    gt.Dense((128, 768), (3072, 768), "float16", bias=True),
    *(gt.Conv2d((n, 14, 14, 256), (3, 3, 256, 256), padding=1, layout="NHWC", **RELU) for n in (32, 1)),
    gt.Conv2d((32, 512, 7, 7), (2048, 512, 1, 1), residual=True, **RELU),
    *(gt.Dense((rows, 4096), (14336, 4096), "float16", weight_bits=4) for rows in (1, 8)),
    # Neither the kernels nor the estimates were fitted to the rest.
    gt.Dense((1536, 5120), (5120, 5120), "float16"),
    gt.Dense((384, 2048), (5632, 2048), "bfloat16"),
    gt.Conv2d((16, 96, 35, 35), (192, 96, 3, 3), padding=1, **RELU),
    gt.Conv2d((16, 28, 28, 512), (1, 1, 512, 256), layout="NHWC", bias=True, precision="split"),
    gt.Dense((12, 5120), (13824, 5120), "float16", weight_bits=8),
    gt.Attention((1, 32, 1024, 128), (1, 8, 1024, 128), True, dtype="bfloat16"),
]
# Each changes some of the model's guesses.
OTHER_MACHINES = (
    "policy=1",
    "policy=2",
    "barrier_latency=40,tensor_latency=18,special_latency=30,queue_depth=4",
    "wide_loads=1,l2_burst=200,branch_latency=12,block_latency=400",
)


def print_layer(workload: Workload) -> None:
    operator = BuiltInKernel(workload, V100)
    config = gt.tune(workload, trials=TRIALS, runner="offline", target="v100").tasks[0].config
    assert config is not None
    built = nvrtc.build(kernel := operator.render(config), V100)
    walks = [walk_blocks(program) for program in programs(kernel, built.cubin)]
    usual, *others = (
        [1e6 * simulate(*each, machine).seconds for each in walks]
        for machine in (USUAL, *map(machine_of, OTHER_MACHINES))
    )
    estimate = operator.estimate(config, built.usage) - LAUNCH_SECONDS * len(kernel.computing)
    blocks = [block for each, _ in walks for block in each]
    doubts = set().union(
        *(block.unknown | {one.op for one in block.code if one.op in ("LDL", "STL")} for block in blocks)
    )
    cells = (
        workload.describe(),
        " + ".join(f"{time:,.1f}" for time in usual),
        ", ".join(f"{sum(times):,.1f}" for times in others),
        f"{1e6 * estimate:,.1f}",
        ", ".join(sorted(doubts)),
        " ".join(f"{knob}={value}" for knob, value in config.items()),
    )
    print("| " + " | ".join(cells) + " |", flush=True)


def print_launches(dtype: str) -> None:
    tasks = [task for task in gt.load_tasks("resnet50", dtype=dtype) if task.workload.op != "pool2d"]
    result = gt.tune(tasks, trials=TRIALS * len(tasks), scheduler="round-robin", runner="offline", target="v100")
    launches = 0
    for task, tuned in zip(tasks, result.tasks, strict=True):
        assert tuned.config is not None
        launches += task.count * len(BuiltInKernel(task.workload, V100).render(tuned.config).computing)
    layers = sum(task.count for task in tasks)
    print(f"ResNet-50 in {dtype} at batch 1: {launches:g} launches for {layers:g} layers, without the clear")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, help="of the table, from 0; by default all, and then ResNet-50")
    chosen = parser.parse_args().rows
    print("| layer | µs for each launch | with other guesses | estimate | spills, or not modelled | winner |")
    print("| --- " * 6 + "|")
    for row in chosen or range(len(LAYERS)):
        print_layer(LAYERS[row])
    for element in () if chosen else ("float32", "float16"):
        print_launches(element)
