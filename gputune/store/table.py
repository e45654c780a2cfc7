"""Records in memory, as columns. A text column holds positions in its list of distinct labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gputune.store.record import COLUMNS, TEXT_COLUMNS, Record

Rows = NDArray[np.intp]
DTYPES = {str: np.int32, int: np.int64, float: np.float64}


def _encode(text: str) -> bytes:
    # Fixed-length HDF5 strings end at a NUL.
    return text.replace("\0", "\\0").encode("utf-8", "backslashreplace")


@dataclass(frozen=True)
class Table:
    """Rows are in order of time, and no two have one id."""

    columns: dict[str, NDArray[Any]]
    labels: dict[str, NDArray[np.bytes_]]

    @classmethod
    def of(cls, records: Sequence[Record]) -> "Table":
        records = sorted({record.id: record for record in records}.values(), key=lambda record: record.time)
        columns, labels = {}, {}
        for name, kind in COLUMNS.items():
            values = [getattr(record, name) for record in records]
            if kind is str:
                codes: dict[str, int] = {}
                values = [codes.setdefault(value, len(codes)) for value in values]
                labels[name] = np.array([_encode(label) for label in codes], np.bytes_)
            columns[name] = np.array(values, DTYPES[kind])
        return cls(columns, labels)

    def __len__(self) -> int:
        return len(self.columns["id"])

    def text(self, name: str, row: int) -> str:
        label: bytes = self.labels[name][self.columns[name][row]]
        return label.decode("utf-8", "replace")

    def record(self, row: int) -> Record:
        values: dict[str, Any] = {
            name: self.text(name, row) if kind is str else self.columns[name][row].item()
            for name, kind in COLUMNS.items()
        }
        return Record(**values)

    def equals(self, name: str, *texts: str, rows: Rows | None = None) -> NDArray[np.bool_]:
        """For each of `rows`, or else every row, whether its text column is one of `texts`."""
        wanted = np.zeros(len(self.labels[name]), bool)
        for text in texts:
            wanted |= self.labels[name] == _encode(text)
        return wanted.take(self.columns[name] if rows is None else self.columns[name][rows])

    def take(self, rows: Rows) -> "Table":
        """These rows, with only the labels that they use."""
        columns = {name: column[rows] for name, column in self.columns.items()}
        labels = {}
        for name in TEXT_COLUMNS:
            used, codes = np.unique(columns[name], return_inverse=True)
            columns[name], labels[name] = codes.astype(np.int32), self.labels[name][used]
        return Table(columns, labels)

    def absorb(self, other: "Table") -> None:
        """Add those rows of `other` that this table lacks; in place, so that it is never in memory twice."""
        if not len(other):
            return
        ids = self.columns["id"]
        new = np.flatnonzero(~np.isin(other.columns["id"], ids[_among(ids, other.columns["id"])]))
        if not len(new):
            return
        other = other.take(new)
        for name, column in other.columns.items():
            if name in TEXT_COLUMNS:
                codes = _positions(self.labels[name], other.labels[name])
                added = codes < 0
                codes[added] = len(self.labels[name]) + np.arange(added.sum())
                self.labels[name] = _extended(self.labels[name], other.labels[name][added])
                column = codes[column]
            self.columns[name] = _extended(self.columns[name], column)
        if (np.diff(self.columns["time"]) < 0).any():
            order = np.argsort(self.columns["time"], kind="stable")
            for name, column in self.columns.items():
                self.columns[name] = column[order]


def _among(many: NDArray[np.int64], few: NDArray[np.int64]) -> NDArray[np.bool_]:
    """As np.isin, which would sort `many` too."""
    few = np.sort(few)
    found: NDArray[np.bool_] = few.take(np.searchsorted(few, many), mode="clip") == many
    return found


def _positions(old: NDArray[np.bytes_], new: NDArray[np.bytes_]) -> NDArray[np.int32]:
    """Where each of the labels `new` lies in `old`, or -1."""
    wanted = {label: index for index, label in enumerate(new.tolist())}
    codes = np.full(len(new), -1, np.int32)
    for start in range(0, len(old), 4096):  # a slice at a time, as a million bytes objects would double the memory
        for position, label in enumerate(old[start : start + 4096].tolist(), start):
            if label in wanted:
                codes[wanted[label]] = position
    return codes


def with_room(length: int, dtype: str, spare: int) -> NDArray[Any]:
    """An empty column or list of labels, which can absorb `spare` more without being copied."""
    return np.empty(length + spare, dtype)[:length]


def _extended(array: NDArray[Any], more: NDArray[Any]) -> NDArray[Any]:
    if not len(more):
        return array
    room, end = array.base, len(array) + len(more)
    if room is None or len(room) < end or more.itemsize > array.itemsize:
        return np.concatenate([array, more])
    room[len(array) : end] = more
    return room[:end]
