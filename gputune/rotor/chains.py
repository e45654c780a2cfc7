"""Stages for the checkpoint planner, from a CSV file or from tuned workloads."""

import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from decimal import Decimal
from pathlib import Path

from gputune.core.errors import InputError, positive_number
from gputune.core.files import PathLike
from gputune.core.trial import ESTIMATED
from gputune.core.workload import Workload
from gputune.frontend.spreadsheet import number, read_rows
from gputune.rotor.plan import Stage
from gputune.store.file import read_records
from gputune.store.series import all_series, best_series, on_one_device
from gputune.tuner.task import Task

BYTE_UNITS = {"": 1, "b": 1} | {
    f"{letter}{unit}": base**power
    for power, letter in enumerate("kmgt", 1)
    for unit, base in (("b", 1000), ("ib", 1024))
}
TIME_UNITS: dict[str, int | Decimal] = {
    "": 1,
    "s": 1,
    "ms": Decimal("1e-3"),
    "us": Decimal("1e-6"),
    "µs": Decimal("1e-6"),
    "μs": Decimal("1e-6"),
}


def quantity(text: str, units: Mapping[str, int | Decimal]) -> Decimal:
    """A number with an optional unit, such as 14GiB."""
    amount, unit = re.fullmatch(r"(.*?)\s*([^\W\d_]*)", text.strip(), re.S).groups()  # type: ignore[union-attr]
    if unit.lower() not in units:
        raise ValueError(f"{text!r} is not a number with one of the units {', '.join(filter(None, units))}")
    value = number(amount) * units[unit.lower()]
    if value < 0:
        raise ValueError(f"{text!r} is negative")
    return value


def parse_bytes(text: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text.strip()):
        raise ValueError(f"{text!r} could be thousands or a fraction; write it without the point")
    return math.ceil(quantity(text, BYTE_UNITS))


def read_chain(path: Path) -> tuple[list[Stage], list[str]]:
    """The stages and their names."""
    required = ("forward", "backward", "output_bytes", "saved_bytes")
    stages = []
    names: list[str] = []
    for row in read_rows(path, required, ("forward_temp_bytes", "backward_temp_bytes", "name")):
        values = {}
        for column in dict.fromkeys(name for name in (*required, *row.cells) if name != "name"):
            parse: Callable[[str], float] = (
                parse_bytes if column.endswith("_bytes") else lambda text: float(quantity(text, TIME_UNITS))
            )
            values[column] = row.get(column, parse)
        try:
            stages.append(Stage(**values))
        except InputError as error:
            raise row.error(None, error) from error
        names.append(row.cells.get("name", str(len(names))))
    return stages, names


def stages_from_records(
    workloads: Iterable[Workload | Task],
    records: PathLike,
    *,
    backward: Sequence[float] | None = None,
    backward_factor: float = 2.0,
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
