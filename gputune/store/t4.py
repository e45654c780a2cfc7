"""A series as T4, the Open Autotuning Results Schema."""

from datetime import UTC, datetime
from typing import Any

from gputune.core.space import config_from_key
from gputune.core.trial import ESTIMATED, Failure
from gputune.store.record import Record
from gputune.store.series import Series

ESTIMATED_TIME = "estimated_time"  # other tools would take "time" for a measurement
FAILURES = {  # for each of T4's kinds of invalidity
    "compile": Failure.COMPILE,
    "constraints": Failure.LAUNCH,
    "correctness": Failure.WRONG,
    "runtime": Failure.FAULT,
    "timeout": Failure.TIMEOUT,
}
INVALIDITIES = {str(failure): name for name, failure in FAILURES.items()}
INVALIDITIES |= {"": "correct", Failure.UNWRITTEN: "correctness"}


def t4_results(series: Series) -> dict[str, Any]:
    """With each config's latest timing."""
    metadata = {"autotuner": "gputune", "kernel_name": series.name, "device": series.latest.device}
    return {
        "schema_version": "1.0.0",
        "metadata": metadata | {"evidence": series.latest.evidence, "timeunit": "milliseconds"},
        "results": [_result(series.table.record(row)) for row in series.standing],
    }


def _result(record: Record) -> dict[str, Any]:
    objective = ESTIMATED_TIME if record.evidence == ESTIMATED else "time"
    times = [] if record.failure else [record.seconds * 1e3]
    return {
        "timestamp": datetime.fromtimestamp(record.time, UTC).isoformat(" "),
        "configuration": config_from_key(record.config),
        "times": {"runtimes": [] if record.evidence == ESTIMATED else times},
        "invalidity": INVALIDITIES.get(record.failure, "runtime"),
        "correctness": int(not record.failure),
        "check": record.check,
        "measurements": [{"name": objective, "value": each, "unit": "ms"} for each in times],
        "objectives": [objective],
    }
