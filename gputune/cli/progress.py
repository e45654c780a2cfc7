"""Progress on standard error: a bar on a terminal, and plain timestamped lines elsewhere."""

import logging
import sys
import time
from datetime import datetime
from typing import Any

from gputune.core.wording import printable
from gputune.tuner.result import Event, TuneResult

LINE_SECONDS = 10


def note(text: str) -> None:
    stamp = "" if sys.stderr.isatty() else f"{datetime.now().astimezone().isoformat(timespec='seconds')} "
    print(stamp + printable(text), file=sys.stderr, flush=True)


class LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


class ProgressDisplay:
    """A callback for `tune`, which also keeps the result of a run that is interrupted."""

    def __init__(self) -> None:
        self.result: TuneResult | None = None
        self._failed = 0
        self._bar: Any = None
        self._last_line = time.monotonic()

    def __call__(self, event: Event) -> None:
        self._failed += event.kind == "trial" and event.seconds is None
        count = f"{event.trials}{'' if event.budget is None else f'/{event.budget}'} trials"
        count += f", {self._failed} failed" if self._failed else ""
        if event.kind == "finish":
            self.result = event.result
            self.close()
            note(f"{count}; stopped: {event.reason.replace('_', ' ')}")
        elif sys.stderr.isatty():
            self._show(event, printable(f"{count}  {event.task or ''}"[:70]))
        elif event.kind == "start" or (event.kind == "trial" and time.monotonic() - self._last_line >= LINE_SECONDS):
            self._last_line = time.monotonic()
            note(f"{count}; {f'now {event.task}' if event.task else 'starting'}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _show(self, event: Event, text: str) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        if self._bar is None:
            columns = (BarColumn(24), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._bar.add_task(text, total=event.budget)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=event.trials, description=text)
