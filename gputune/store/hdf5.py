"""The .h5 format."""

import io
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gputune.core.errors import InputError
from gputune.store import migration
from gputune.store.record import COLUMNS, TEXT_COLUMNS
from gputune.store.table import DTYPES, Table, with_room

APPLICATION = "gputune"
FORMAT = 2
CHUNK_BYTES = 2**20


def encode(table: Table) -> bytes:
    """Built in memory: h5py can crash when the disk fills under it."""
    buffer = io.BytesIO()
    # From this version on, HDF5 checks its own structures too, and does not follow a damaged one.
    with h5py.File(buffer, "w", libver=("v110", "v110")) as file:
        file.attrs["application"] = np.bytes_(APPLICATION)
        file.attrs["format"] = FORMAT
        file.attrs["checksum"] = _checksum(table.columns, table.labels)
        for name, column in table.columns.items():
            _write(file, f"records/{name}", column)
        for name, labels in table.labels.items():
            _write(file, f"labels/{name}", labels.view(h5py.string_dtype("utf-8", labels.itemsize)))
    return buffer.getvalue()


def _checksum(columns: Mapping[str, Any], labels: Mapping[str, Any]) -> int:
    """Of the values: a chunk's own checksum says nothing of how the chunk is found and unpacked."""
    checksum = 0
    for group in (columns, labels):
        for name in sorted(group):
            checksum = zlib.crc32(np.ascontiguousarray(group[name]).view(np.uint8).data, checksum)
    return checksum


def _write(file: Any, name: str, values: Any) -> None:
    if not len(values):
        file.create_dataset(name, data=values, track_times=False)
        return
    file.create_dataset(
        name,
        data=values,
        chunks=(min(len(values), max(1, CHUNK_BYTES // values.itemsize)),),
        shuffle=values.dtype.kind != "S",
        compression="gzip",
        compression_opts=3,
        fletcher32=True,  # without it, damage is read back silently
        track_times=False,
    )


def read(path: Path, spare: int = 0) -> Table:
    """`spare` is how many more rows the table is about to absorb."""
    try:
        # Through a Python file, HDF5 takes no lock and shares no state with a notebook's open copy.
        with path.open("rb") as raw:
            if raw.read(8) != b"\x89HDF\r\n\x1a\n":
                raise InputError(f"{path} is not a gputune record file: it is {'not HDF5' if raw.tell() else 'empty'}")
            with h5py.File(raw, "r") as file:
                version = _format(path, file.attrs)
                names = migration.stored_columns(version)
                columns = {name: _read(file, f"records/{name}", spare) for name in names}
                labels = {name: _read(file, f"labels/{name}", spare) for name in TEXT_COLUMNS if name in names}
                if migration.has_checksum(version) and file.attrs["checksum"] != _checksum(columns, labels):
                    raise ValueError("its values do not match its checksum")
        migration.add_missing_columns(columns, labels)
        _check_columns(columns, labels)
    except InputError:
        raise
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"cannot read records {path}: {error.strerror}") from error
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError, MemoryError) as error:
        raise InputError(f"record file {path} is damaged: {error}") from error
    return migration.current_table(Table(columns, labels))


def _format(path: Path, attributes: Any) -> int:
    if attributes.get("application") not in (APPLICATION, APPLICATION.encode()):
        raise InputError(f"{path} is not a gputune record file: it is HDF5 from another program")
    if int(attributes["format"]) > FORMAT:
        raise InputError(
            f"{path} has record format {attributes['format']}, newer than this gputune's {FORMAT}; upgrade gputune"
        )
    return int(attributes["format"])


def _read(file: Any, name: str, spare: int) -> Any:
    dataset = file[name]
    if not isinstance(dataset, h5py.Dataset) or dataset.ndim != 1 or dataset.external or dataset.is_virtual:
        raise ValueError(f"{name} is not a plain column")
    if dataset.dtype.kind not in "ifS":
        raise ValueError(f"{name} holds neither numbers nor text")
    # HDF5 reads a chunk that its index has lost as zeros.
    if len(dataset) and dataset.chunks and dataset.id.get_num_chunks() != -(-len(dataset) // dataset.chunks[0]):
        raise ValueError(f"{name} lacks part of its data")
    values = with_room(len(dataset), dataset.dtype.str, spare)  # without h5py's note of the encoding
    if len(values):
        dataset.read_direct(values.view(dataset.dtype))
    return values


def _check_columns(columns: dict[str, Any], labels: dict[str, Any]) -> None:
    for name, column in columns.items():
        if column.dtype != DTYPES[COLUMNS[name]] or len(column) != len(columns["id"]):
            raise ValueError(f"column {name} has the wrong type or length")
        if name in labels and labels[name].dtype.kind != "S":
            raise ValueError(f"the labels of {name} are not text")
        if name in labels and len(column) and not 0 <= column.min() <= column.max() < len(labels[name]):
            raise ValueError(f"column {name} points outside its labels")
