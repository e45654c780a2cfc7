"""Reading, appending to and merging record files."""

import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py

from gputune.core.errors import Error, InputError
from gputune.core.files import PathLike, copy_access, most_private, replace_file, user_path
from gputune.core.json_file import is_json
from gputune.store import hdf5, journal, lock
from gputune.store.imported import read_imported
from gputune.store.record import Record
from gputune.store.table import Table

PUBLISH_SECONDS = 60
PUBLISH_SHARE = 0.02  # of a run's time, at most, goes into rewriting the .h5
JOURNAL_LIMIT = 32 * 2**20


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def read_records(source: PathLike) -> Table:
    """Everything saved so far. Takes no lock."""
    path = user_path("records", source)
    # The journal first: a writer empties it only after the .h5 has its records.
    recent = journal.read(_beside(path, ".journal"))
    table = hdf5.read(path, len(recent))
    table.absorb(Table.of(recent))
    return table


def read_results(path: Path) -> Table:
    """A record file, or another tuner's results."""
    return read_imported(path) if is_json(path) and not h5py.is_hdf5(path) else read_records(path)


class RecordFile:
    """A record file that is open for appending, by this process and perhaps by others."""

    def __init__(self, destination: PathLike) -> None:
        self.path = user_path("records", destination)
        self._journal = _beside(self.path, ".journal")
        self._next_publish = time.monotonic() + PUBLISH_SECONDS

    def open(self) -> Table:
        """What the file holds. Creates it if need be, so that a bad path fails before any work is done."""
        if not os.path.exists(self.path):  # noqa: PTH110 (Path.exists raises for a folder that cannot be entered)
            self.publish()
        table = read_records(self.path)
        for what, place in (("file", self.path), ("folder", self.path.parent)):
            if not os.access(place, os.W_OK):
                raise Error(f"cannot write records {self.path}: the {what} is read-only")
        return table

    def append(self, records: Sequence[Record]) -> None:
        with self._locked():
            size = journal.append(self._journal, records, self.path)
        if size > JOURNAL_LIMIT or time.monotonic() > self._next_publish:
            self.publish()

    def publish(self, more: Table | None = None) -> None:
        """Move the journal's records, and `more`, into the .h5."""
        started = time.monotonic()
        with self._locked() as require_ours:
            exists = self.path.exists()
            if exists and more is None and not self._journal.exists():
                return
            table = hdf5.read(self.path) if exists else Table.of([])
            published = len(table)
            table.absorb(Table.of(journal.read(self._journal)))
            if more is not None:
                table.absorb(more)
            if len(table) > published or not exists:
                data = hdf5.encode(table)
                require_ours()
                replace_file(self.path, data, _beside(self.path, ".tmp"))
            require_ours()
            self._journal.unlink(missing_ok=True)
        self._next_publish = time.monotonic() + max(PUBLISH_SECONDS, (time.monotonic() - started) / PUBLISH_SHARE)

    @contextmanager
    def _locked(self) -> Iterator[Callable[[], None]]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with lock.writing(self.path) as require_ours:
                yield require_ours
        except OSError as error:
            raise Error(f"cannot write records {self.path}: {error.strerror}; what was saved before is kept") from error


def merge(sources: Iterable[PathLike], output: PathLike) -> None:
    """Add the records of `sources` to `output`, which is created if need be. Merging again changes nothing."""
    merged, paths, file = Table.of([]), path_list("sources", sources, at_least=1), RecordFile(output)
    for source in paths:
        merged.absorb(read_results(source))
    is_new = not os.path.exists(file.path)  # noqa: PTH110
    file.open()
    if is_new:  # while it is empty, it gets the readers of the most private source
        with suppress(OSError):  # the file system has no modes
            copy_access(most_private(paths), file.path)
            file.path.chmod(file.path.stat().st_mode | stat.S_IWUSR)
    file.publish(merged)


def path_list(name: str, paths: Iterable[PathLike] | PathLike, at_least: int = 0) -> list[Path]:
    """One path stands for a list of it."""
    listed = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if len(listed) < at_least:
        raise InputError(f"{name} must name at least one record file")
    return [user_path(name, path) for path in listed]
