"""The journal beside a record file: records that are safe on disk, and not yet in the .h5.

Each line is a CRC-32 in hexadecimal, a space, and a JSON object with `format` and `records`.
"""

import json
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from gputune.core.errors import InputError
from gputune.core.files import open_like, sync_folder
from gputune.store.hdf5 import FORMAT
from gputune.store.migration import current_record
from gputune.store.record import Record


def append(path: Path, records: Sequence[Record], published: Path) -> int:
    """Returns the journal's size. The caller holds the lock."""
    payload = json.dumps({"format": FORMAT, "records": [vars(record) for record in records]}).encode()
    line = b"%08x %s\n" % (zlib.crc32(payload), payload)
    with open_like(path, "ab+", published, buffering=0) as file:
        size = _whole_lines(file)
        file.truncate(size)
        try:
            rest = memoryview(line)
            while rest:
                rest = rest[file.write(rest) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size)
            raise
    if not size:
        sync_folder(path.parent)
    return size + len(line)


def read(path: Path) -> list[Record]:
    try:
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    records = []
    # What follows the last newline was being written when its run was killed.
    for number, line in enumerate(data.split(b"\n")[:-1], 1):
        checksum, _, payload = line.partition(b" ")
        if checksum != b"%08x" % zlib.crc32(payload):
            raise InputError(f"journal {path} is damaged in line {number}; delete that line to keep the rest")
        entry = json.loads(payload)
        if entry["format"] > FORMAT:
            raise InputError(f"{path} has record format {entry['format']}, newer than this gputune's; upgrade gputune")
        records += [current_record(Record(**values)) for values in entry["records"]]
    return records


def _whole_lines(file: IO[bytes]) -> int:
    """The size of the file without a torn last line."""
    end = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(0, end - 4096))
        newline = file.read(end - start).rfind(b"\n")
        if newline >= 0:
            return start + newline + 1
        end = start
    return 0
