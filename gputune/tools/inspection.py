"""What can be learned about a kernel without a GPU."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

from gputune.backend import nvrtc, sass
from gputune.backend.host.device import HostDevice, HostModule, Traffic
from gputune.core.analytic import Work
from gputune.core.errors import Error
from gputune.core.kernel import Kernel, Launch, resident_blocks
from gputune.core.target import Target
from gputune.core.trial import TrialError

T = TypeVar("T")
MOST_INSTRUCTIONS = 1e9  # of the block that runs on the CPU, where no signal can stop it
UNCOUNTED = "bank conflicts of WMMA's own accesses; on a V100, loading an A whose depth is contiguous takes two passes"


def inspect_kernel(
    kernel: Kernel, target: Target, work: Sequence[Work] = (), is_ours: bool = True
) -> list[dict[str, Any]]:
    """For each launch: resources, occupancy, memory access patterns and its main loop's instructions.

    `is_ours` says that today's templates wrote it, and not a file. No other source runs on the CPU.
    """
    try:
        binary = nvrtc.build(kernel, target)
    except TrialError as error:
        raise Error(f"the kernel does not build for {target.name}: {error}") from error
    listing, no_listing = _attempt(sass.disassemble, binary.file(kernel))
    module, no_module = None, "access patterns, which are only counted in today's built-in kernels"
    if kernel.is_built_in and is_ours:
        entries = [launch.entry for launch in kernel.launches]
        module, no_module = _attempt(HostModule, kernel.source, entries, kernel.flags, True)
    if any((one.fmas + one.tensor_fmas / 8 + one.instructions) * one.threads > MOST_INSTRUCTIONS for one in work):
        module, no_module = None, "access patterns, as one block is past the CPU's limit of 10^9 instructions"
    uncounted = UNCOUNTED if "wmma.load" in kernel.source else ""
    figures = []
    for launch in kernel.launches:
        usage = binary.usage[launch.entry]
        shared = launch.shared_bytes + usage.static_shared_bytes
        blocks = resident_blocks(target, launch.threads, usage.registers, shared)
        warps = blocks * math.ceil(launch.threads / 32)
        traffic, no_traffic = _attempt(_traffic, module, kernel, launch) if module else (None, no_module)
        loop = sass.main_loop(listing, binary.linked(kernel).symbol(launch.entry)) if listing else None
        figures.append(
            asdict(launch)
            | {
                "registers": usage.registers,
                "spill_bytes": usage.spill_bytes,
                "shared_bytes": shared,
                "resident_blocks": blocks,
                "resident_warps": warps,
                "occupancy": warps * 32 / target.threads_per_sm,
                "waves": math.prod(launch.grid) / (blocks * target.sms),
                "traffic": traffic,
                "main_loop": loop and asdict(loop) | {"length": loop.length},
                "notes": [note for note in (no_listing, no_traffic, uncounted) if note],
            }
        )
    return figures


def _traffic(module: HostModule, kernel: Kernel, launch: Launch) -> dict[str, int]:
    """Of one block from the middle of the grid. Addresses do not depend on the data, so the buffers stay unfilled."""
    arrays = {buffer.name: HostDevice().empty(buffer.shape, buffer.dtype) for buffer in kernel.buffers}
    middle = math.prod(launch.grid) // 2
    counts = module.launch(launch, [arrays[name] for name in launch.args], blocks=range(middle, middle + 1))
    return {field[0]: getattr(counts, field[0]) for field in Traffic._fields_}


def _attempt(function: Callable[..., T], *args: Any) -> tuple[T | None, str]:
    """The result, or why there is none: a missing tool leaves the other figures standing."""
    try:
        return function(*args), ""
    except (Error, TrialError, MemoryError) as error:
        return None, str(error)
