"""`load_trials`: a record file as rows for a table."""

from datetime import UTC, datetime
from typing import Any

from gputune.core.files import PathLike
from gputune.core.space import config_from_key
from gputune.store.file import read_records
from gputune.store.record import IMPORTED, TRIAL, optional
from gputune.store.series import Series, all_series, best_series, imported_series
from gputune.tuner.result import billions_a_second

TEXTS = ("failure", "message", "check", "device", "evidence", "cache", "template", "run")
COLUMNS = ("task", "seconds", "gflops", "gbps", "is_winner", "workload", *TEXTS, "time")


def load_trials(records: PathLike) -> list[dict[str, Any]]:
    """A dict for each trial, with a key for each knob, ready for `pandas.DataFrame`."""
    table = read_records(records)
    return trial_rows(all_series(table) + imported_series(table))


def trial_rows(series: list[Series]) -> list[dict[str, Any]]:
    """A knob that has a column's name is written knob_NAME."""
    winners = {one.key: one.winner.config for one in best_series(series) if one.winner}
    found = []
    for one in series:
        table, name, latest = one.table, one.name, one.latest
        for row in one.of_kind(TRIAL, IMPORTED):
            config, seconds = table.text("config", row), optional(table.columns["seconds"][row])
            knobs = {f"knob_{knob}" if knob in COLUMNS else knob: v for knob, v in config_from_key(config).items()}
            found.append(
                {"task": name, **knobs, "seconds": seconds}
                | {"gflops": billions_a_second(latest.flops, seconds), "gbps": billions_a_second(latest.bytes, seconds)}
                | {"is_winner": winners.get(one.key) == config and seconds is not None, "workload": latest.workload}
                | {column: table.text(column, row) or None for column in TEXTS}
                | {"time": datetime.fromtimestamp(table.columns["time"][row], UTC).isoformat(timespec="milliseconds")}
            )
    return found
