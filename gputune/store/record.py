"""One row of a record file. docs/records.md describes each column."""

import json
import math
import secrets
from dataclasses import dataclass, field, fields
from typing import Any

TRIAL = "trial"
RETIME = "retime"  # a leader, timed again
BLOCKED = "blocked"  # the GPU had no room for a trial or a retiming; a later run may try it again
VENDOR = "vendor"  # cuDNN's or cuBLAS's time, at our precision
STOCK = "stock"  # the same, with PyTorch's default settings
DROP = "drop"  # the task was dropped; the message says why
NAMES = "names"  # a task came with other layers or networks than its records have, or has no other record in a run
RENDERED = "rendered"  # the message is a hash of a user's kernel as it was in that config's trial
PLACE = "place"  # the message is a hash of the folder of a SourceKernel's file
REMOVED = "removed"  # a config has left its space, so its times do not count
RESTORED = "restored"  # it has come back
ACCEPT = "accept"  # someone accepted a regression; the message names its run, and its network if it is one's
IMPORTED = "imported"  # another tuner's result; such a row has this as its evidence too

MAX_MESSAGE = 400


@dataclass(frozen=True)
class Record:
    workload: str
    device: str
    evidence: str
    template: str = ""
    cache: str = ""
    kind: str = TRIAL
    config: str = ""
    seconds: float = math.nan
    spread: float = math.nan
    samples: int = 0
    repack_seconds: float = math.nan
    failure: str = ""
    message: str = ""
    check: str = ""
    kernel: str = ""
    layers: str = "[]"
    count: int = 1
    networks: str = "{}"
    roofline: float = math.nan
    flops: float = math.nan
    bytes: float = math.nan
    default_config: str = ""
    target: str = ""
    hardware: str = ""
    compiler: str = ""
    driver: str = ""
    host: str = ""
    gpu_uuid: str = ""
    run: str = ""
    time: float = 0.0
    id: int = field(default_factory=lambda: secrets.randbits(63))


COLUMNS: dict[str, Any] = {column.name: column.type for column in fields(Record)}
TEXT_COLUMNS = tuple(name for name, kind in COLUMNS.items() if kind is str)
# Times compare only within one value of these.
SERIES_COLUMNS = ("workload", "device", "evidence", "template", "cache")


def to_json(value: Any) -> str:
    """One spelling for each value, so that equal values are equal text."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def optional(seconds: float) -> float | None:
    return None if math.isnan(seconds) else float(seconds)
