"""Turns one run's outcomes into records, and saves them."""

import math
import secrets
import socket
import time
from dataclasses import replace
from datetime import UTC, datetime

from gputune.core.files import PathLike
from gputune.core.space import Config, config_key
from gputune.core.trial import Failure, Outcome
from gputune.store.file import RecordFile
from gputune.store.record import BLOCKED, MAX_MESSAGE, Record, to_json
from gputune.store.table import Table

MOST_UNSAVED = 8
SAVE_SECONDS = 0.05  # quick trials share a write to the disk


class RunLog:
    """With no destination, it keeps nothing."""

    def __init__(self, destination: PathLike | None) -> None:
        self._file = None if destination is None else RecordFile(destination)
        self.keeps_records = destination is not None
        self.earlier = self._file.open() if self._file else Table.of([])
        self._run = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}-{secrets.token_hex(3)}"
        self._last_time = float(self.earlier.columns["time"].max(initial=0))
        self._unsaved: list[Record] = []
        self._saved_at = time.monotonic()

    def add(self, base: Record, kind: str, config: Config | None, outcome: Outcome) -> None:
        """`base` has the columns that are the same for all of a task's records."""
        # The latest record stands, so order must survive a clock that steps back.
        self._last_time = max(time.time(), math.nextafter(self._last_time, math.inf))
        host, gpu_uuid, driver = outcome.gpu or (socket.gethostname(), "", "")
        record = replace(
            base,
            kind=BLOCKED if outcome.failure == Failure.BUSY else kind,
            config="" if config is None else config_key(config),
            seconds=_or_nan(outcome.seconds),
            spread=_or_nan(outcome.spread),
            samples=outcome.samples,
            repack_seconds=_or_nan(outcome.repack_seconds),
            failure=str(outcome.failure or ""),
            message=outcome.message[:MAX_MESSAGE],
            check=outcome.check,
            kernel=to_json(outcome.kernel.to_dict()) if outcome.kernel else "",
            host=host,
            gpu_uuid=gpu_uuid,
            driver=driver,
            run=self._run,
            time=self._last_time,
            id=secrets.randbits(63),
        )
        self._unsaved.append(record)
        if len(self._unsaved) >= MOST_UNSAVED or time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.save()

    def adopt(self, records: Table) -> None:
        """Adds records that count as earlier ones."""
        if self._file:
            self._file.publish(records)
        self.earlier.absorb(records)

    def save(self) -> None:
        if self._file and self._unsaved:
            self._file.append(self._unsaved)
        self._unsaved = []
        self._saved_at = time.monotonic()

    def close(self) -> None:
        self.save()
        if self._file:
            self._file.publish()


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value
