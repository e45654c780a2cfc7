"""Runs a probe on a GPU. It only copies and launches, so it needs no compiler."""

import numpy as np

from gputune.backend.device import run_launches
from gputune.backend.gpu import Gpu
from gputune.core.kernel import DeviceArray, Kernel, Launcher
from gputune.core.trial import Failure, TrialError
from gputune.core.workload import Array
from gputune.library.checks.probe import Probe

GUARD_BYTES = 4096
POISON = np.full(2**16, 0xFF, np.uint8)  # a NaN in every floating-point type
PIECE = 2**22  # the most outputs that come back at a time


def run_probe(gpu: Gpu, kernel: Kernel, launcher: Launcher, probe: Probe) -> None:
    """Raises TrialError unless the kernel passes."""
    guarded = {
        buffer.name: gpu.empty((probe.nbytes.get(buffer.name, buffer.nbytes) + 2 * GUARD_BYTES,), "uint8")
        for buffer in kernel.buffers
    }
    arrays = {name: whole[GUARD_BYTES:-GUARD_BYTES] for name, whole in guarded.items()}
    for name, whole in guarded.items():
        _fill(gpu, whole, POISON)
        if name in probe.inputs:
            _fill(gpu, arrays[name], probe.inputs[name].block.view("uint8"))
    output, runs = arrays[probe.output], [sorted(kernel.launches, key=lambda launch: not launch.once)]
    if any(launch.clears for launch in kernel.launches):
        runs.append(kernel.computing)  # later calls count on what the first leaves in its counters
    for launches in runs:
        _fill(gpu, output, POISON)
        run_launches([launch.at(probe.sizes) for launch in launches], launcher, arrays)
        gpu.synchronize()
        _compare(gpu, output, probe)
    for name, whole in guarded.items():
        if any((gpu.download(guard) != POISON[0]).any() for guard in (whole[:GUARD_BYTES], whole[-GUARD_BYTES:])):
            raise TrialError(Failure.WRONG, f"it wrote outside its buffer {name}")


def _fill(gpu: Gpu, array: DeviceArray, block: Array) -> None:
    """With repeats of the block."""
    done = min(block.size, array.size)
    gpu.upload(array[:done], block[:done])
    while done < array.size:
        gpu.copy_bytes(array[done:], array, min(done, array.size - done))
        done *= 2


def _compare(gpu: Gpu, output: DeviceArray, probe: Probe) -> None:
    got, width, pieces = np.empty_like(probe.low), probe.low.itemsize, probe.places // PIECE
    for piece in np.unique(pieces):
        places = probe.places[pieces == piece]
        first, end = int(places.min()), int(places.max()) + 1
        got[pieces == piece] = gpu.download(output[first * width : end * width]).view(got.dtype)[places - first]
    with np.errstate(invalid="ignore"):
        wrong = np.flatnonzero(~((probe.low <= got) & (got <= probe.high)))
    if wrong.size:
        at = wrong[0]
        raise TrialError(
            Failure.WRONG,
            f"{wrong.size} of {got.size} checked outputs are wrong; number {probe.places[at]} is {got[at]}, "
            f"and should lie between {probe.low[at]} and {probe.high[at]}",
        )
