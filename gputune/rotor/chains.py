"""Stages for the checkpoint planner, from tuned workloads."""

import logging
import math
from collections.abc import Iterable, Sequence, Sized

from gputune.core.errors import InputError, positive_number
from gputune.core.files import PathLike
from gputune.core.trial import ESTIMATED
from gputune.core.workload import Workload
from gputune.rotor.plan import Stage
from gputune.store.file import read_records
from gputune.store.series import all_series, best_series, on_one_device
from gputune.tuner.task import Task

BACKWARD_FACTOR = 2.0


def stages_from_records(
    workloads: Iterable[Workload | Task],
    records: PathLike,
    *,
    backward: Sequence[float] | None = None,
    backward_factor: float = BACKWARD_FACTOR,
    device: str | None = None,
    target: str | None = None,
) -> list[Stage]:
    """A stage for each workload, with its best recorded time as `forward`.

    Backward times are `backward`, in seconds, or else `backward_factor` times the forward ones.
    """
    given = list(workloads)
    if any(isinstance(item, Task) and item.count > 1 for item in given):
        raise InputError("a task with a count stands for several layers; list the workloads in the order they run")
    listed = [item.workload if isinstance(item, Task) else item for item in given]
    factor = positive_number("backward_factor", backward_factor)
    if backward is not None and factor != BACKWARD_FACTOR:
        raise InputError("give backward or backward_factor, not both")
    if backward is not None and (not isinstance(backward, Sized) or len(backward) != len(listed)):
        raise InputError(f"backward must be a list with a time for each of the {len(listed)} workloads")
    kernels = [series for series in all_series(read_records(records)) if series.is_kernel]
    tuned = [
        series for series in best_series(on_one_device(kernels, device, target), by=("workload",)) if series.winner
    ]
    stages, evidence = [], set()
    for index, workload in enumerate(listed):
        series = next((s for s in tuned if isinstance(workload, Workload) and s.workload == workload.to_dict()), None)
        if not isinstance(workload, Workload) or series is None or series.winner is None:
            raise InputError(f"{records} has no time for workload {index}, {workload}")
        evidence.add(series.winner.evidence)
        forward, output = series.winner.seconds, math.prod(workload.output) * workload.itemsize
        saved = workload.saved_elements() * workload.itemsize
        scratch = sum(buffer.nbytes for buffer in series.kernel().buffers if buffer.role == "scratch")
        stages.append(Stage(forward, factor * forward if backward is None else backward[index], output, saved, scratch))
    if ESTIMATED in evidence:
        logging.getLogger("gputune").warning("Some of these stages' times are estimates, not measurements.")
    return stages
