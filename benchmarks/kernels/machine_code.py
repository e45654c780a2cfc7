"""Offline winners' main loops, and the share of each space that compiles and can launch. Needs nvdisasm 12."""

import random
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gputune as gt
from gputune.backend import nvrtc
from gputune.core.target import TARGETS
from gputune.core.trial import TrialError
from gputune.templates.built_in import BuiltInKernel
from gputune.tools.inspection import inspect_kernel

WORKLOADS = {
    "dense 4096³ float32": (gt.Dense((4096, 4096), (4096, 4096)), "FFMA", "v100"),
    "conv2d 32×128×28×28, 128 filters 3×3": (gt.Conv2d((32, 128, 28, 28), (128, 128, 3, 3), padding=1), "FFMA", "v100"),
    "dense 4096³ float16": (gt.Dense((4096, 4096), (4096, 4096), "float16"), "HMMA", "v100"),
    "dense 4096³ TF32, on an A100": (gt.Dense((4096, 4096), (4096, 4096), precision="tf32"), "HMMA", "a100"),
}
SAMPLES = 240
BLOCK_KNOBS = ("block_m", "block_n", "block_tiles", "block_filters", "block_k")


def main_loops() -> None:
    print("| workload | winner | share | spills | bank conflicts | warps on an SM | loop | load to store |")
    print("| --- " * 8 + "|")
    for label, (workload, opcode, target) in WORKLOADS.items():
        config = gt.tune(workload, runner="offline", target=target).tasks[0].config
        assert config is not None
        launches = inspect_kernel(BuiltInKernel(workload, TARGETS[target]).render(config), TARGETS[target])
        main = next(launch for launch in launches if launch["entry"] == workload.name)
        if (loop := main["main_loop"]) is None:
            raise SystemExit("; ".join(main["notes"]))
        cells = [
            f"{config['variant']} {'×'.join(str(config[knob]) for knob in BLOCK_KNOBS if knob in config)}, "
            f"{main['registers']} registers",
            f"{loop['mix'][opcode] / loop['length']:.1%} {opcode}",
            sum(launch["spill_bytes"] for launch in launches),
            sum(launch["traffic"]["bank_conflicts"] for launch in launches),
            *(main["resident_warps"], loop["length"], loop["prefetch_distance"] or "-"),
        ]
        print(f"| {label} | " + " | ".join(map(str, cells)) + " |")


def build_sample(seed: int) -> tuple[bool, bool, int]:
    """Whether a random config of a random layer builds, whether it spills, and the size of its space."""
    rng = random.Random(seed)
    options: dict[str, Any] = {"batch": rng.choice((1, 32)), "dtype": rng.choice(("float32", "float16", "bfloat16"))}
    network = rng.choice(("resnet50", "mobilenet_v2", "bert_base"))
    options |= {} if network == "bert_base" else {"layout": rng.choice(("NCHW", "NHWC"))}
    workload, target = rng.choice(gt.load_tasks(network, **options)).workload, rng.choice(list(TARGETS.values()))
    operator = BuiltInKernel(workload, target)
    configs = operator.space().configs() or []
    try:
        usage = nvrtc.build(operator.render(rng.choice(configs)), target).usage
    except TrialError as error:
        print(operator.name, error)
        return False, False, len(configs)
    return True, any(entry.spill_bytes for entry in usage.values()), len(configs)


if __name__ == "__main__":
    main_loops()
    with ThreadPoolExecutor(2) as threads:
        built, spilled, sizes = zip(*threads.map(build_sample, range(SAMPLES)), strict=True)
    print(f"\n{sum(built)} of {SAMPLES} sampled configs compile and pass the launch validator; {sum(spilled)} spill.")
    print(f"Their spaces hold {min(sizes)} to {max(sizes)} configs, with a median of {sorted(sizes)[SAMPLES // 2]}.")
