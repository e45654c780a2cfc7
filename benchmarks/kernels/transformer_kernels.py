"""The machine code of the offline winners for a transformer's operators. Needs nvdisasm 12, and no GPU."""

from functools import cache

import gputune as gt
from gputune.backend import nvrtc
from gputune.core.kernel import Kernel
from gputune.core.space import Config
from gputune.core.target import TARGETS
from gputune.core.workload import Workload
from gputune.templates.built_in import BuiltInKernel
from gputune.tools.inspection import inspect_kernel


def heads_of_64(length: int, causal: bool = False) -> Workload:
    return gt.Attention((1, 12, length, 64), (1, 12, length, 64), causal, dtype="float16")


# Each with the opcode whose share of the V100's main loop is wanted.
LOOPS: list[tuple[Workload, str]] = [
    (heads_of_64(length, causal), "HMMA") for length in (128, 1024, 4096) for causal in (False, True)
]
# Those whose winners are compiled for every target.
WINNERS: list[Workload] = [
    heads_of_64(1024, causal=True),
    gt.Attention((8, 12, 128, 64), (8, 12, 128, 64), mask=(8, 1, 1, 128), layout="joined", merged=True),
    gt.Attention((1, 32, 2048, 128), (1, 8, 2048, 128), True, dtype="bfloat16"),
    gt.Attention((2, 8, 777, 256), (2, 8, 777, 256), mask=(777, 777), dtype="float16", mask_kind="added"),
    gt.Attention((1, 32, 1, 128), (1, 8, 4096, 128), dtype="float16"),
    gt.Matmul((8, 12, 128, 64), (8, 12, 64, 128), "float16"),
    gt.Norm((128, 768), dtype="float16", residual=True),
    gt.Dense((1, 4096), (4096, 4096), "float16", weight_bits=4),
    gt.Dense((gt.Range(257, 512), 2048), (11264, 2048), "bfloat16", activation="silu", gated=True, weight_bits=8),
]


@cache
def winner(workload: Workload, target: str) -> tuple[Config, Kernel]:
    config = gt.tune(workload, runner="offline", target=target).tasks[0].config
    assert config is not None
    return config, BuiltInKernel(workload, TARGETS[target]).render(config)


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*names: str) -> None:
    row(*names)
    row(*["---"] * len(names))


def main_loops() -> None:
    header("workload", "V100 winner", "share of the loop", "bank conflicts", "registers", "spills", "warps on an SM")
    for workload, opcode in LOOPS:
        config, kernel = winner(workload, "v100")
        launches = inspect_kernel(kernel, TARGETS["v100"])
        main = next(launch for launch in launches if launch["entry"] == workload.name)
        if main["notes"] and main["main_loop"] is None:
            raise SystemExit("; ".join(main["notes"]))
        loop = main["main_loop"]
        count = loop["mix"].get(opcode) if loop else None
        row(
            workload.describe(),
            " ".join(f"{knob}={value}" for knob, value in config.items()),
            f"{count / loop['length']:.1%} {opcode}" if count else "one step, so no loop",
            sum(launch["traffic"]["bank_conflicts"] for launch in launches),
            main["registers"],
            sum(launch["spill_bytes"] for launch in launches),
            main["resident_warps"],
        )


def spills() -> None:
    print("\nEach winner's variant, registers and spilled bytes:\n")
    header("workload", *TARGETS)
    for workload in WINNERS:
        cells = []
        for name, target in TARGETS.items():
            config, kernel = winner(workload, name)
            usage = nvrtc.build(kernel, target).usage.values()
            registers, spilled = max(each.registers for each in usage), sum(each.spill_bytes for each in usage)
            cells.append(f"{config['variant']}, {registers}, {spilled}")
        row(workload.describe(), *cells)


if __name__ == "__main__":
    main_loops()
    spills()
