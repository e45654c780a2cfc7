"""All that gputune knows of old records. The readers apply it, so other code sees only today's format.

Format 1 lacks a checksum and four columns. Release 0.1.0 also wrote one hash for all of an operator's source into
`template`, where today each variant has its own; such rows may since have been merged into a file of any format.
"""

import functools
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gputune.core.digest import digest_of
from gputune.core.errors import InputError
from gputune.core.target import TARGETS, Target
from gputune.core.workload import Workload
from gputune.store.record import COLUMNS, TEXT_COLUMNS, Record
from gputune.store.table import Table
from gputune.templates.ops import workload_from_dict
from gputune.templates.ops.broadcast_add import BroadcastAdd

SINCE_FORMAT_2 = ("samples", "networks", "flops", "bytes")
OLD_TEMPLATE = re.compile(r"[0-9a-f]{16}")
# The variants that are still 0.1.0's. Its hash cannot be worked out again, so each has the `spread_fingerprint` that it
# had while its machine code was the release's. Take one again only if the golden test shows that it still is.
FINGERPRINTS = {("broadcast_add", "elementwise"): "da2a62a71238"}
ACTIVATION_HASHES = {0x6B643B84, 0xE339B471, 0x6C7AA4D1, 0xB32BBB8B, 0x16D4DEF9}  # of their expressions in 0.1.0


def has_checksum(version: int) -> bool:
    return version != 1


def stored_columns(version: int) -> list[str]:
    return [name for name in COLUMNS if version != 1 or name not in SINCE_FORMAT_2]


def add_missing_columns(columns: dict[str, Any], labels: dict[str, Any]) -> None:
    """With their defaults."""
    defaults = Table.of([Record("", "", "")])
    for name in [name for name in COLUMNS if name not in columns]:
        columns[name] = defaults.columns[name].repeat(len(columns["id"]))
        if name in TEXT_COLUMNS:
            labels[name] = defaults.labels[name]


def current_table(table: Table) -> Table:
    """With `current_record` of each row."""
    templates = (label.decode("utf-8", "replace") for label in table.labels["template"])
    if not (old := list(filter(OLD_TEMPLATE.fullmatch, templates))):
        return table
    rows = np.flatnonzero(table.equals("template", *old))
    kernels = np.stack([table.columns[name][rows] for name in ("workload", "hardware", "template")], 1)
    _, first, kernel_of_row = np.unique(kernels, axis=0, return_index=True, return_inverse=True)
    samples = list(map(table.record, rows[first]))
    changes = np.array([current_record(sample).template != sample.template for sample in samples], bool)
    if not len(rows := rows[changes[kernel_of_row]]):
        return table
    current = table.take(np.setdiff1d(np.arange(len(table)), rows))
    current.absorb(Table.of([current_record(table.record(row)) for row in rows]))
    return current


def current_record(record: Record) -> Record:
    if not OLD_TEMPLATE.fullmatch(record.template):
        return record
    return replace(record, template=_stored_template(record.workload, record.hardware, record.template))


@functools.cache
def _stored_template(workload: str, hardware: str, template: str) -> str:
    try:
        return current_template(dict(json.loads(workload)), Target(**json.loads(hardware)), template)
    except (InputError, ValueError, TypeError):  # damage is reported where the column is used
        return template


def current_template(identity: Mapping[str, Any], target: Target, template: str) -> str:
    """A record's or a manifest's `template`, as it is written today.

    An old hash of a kernel that has changed since stays as it is, and so matches no fingerprint.
    """
    if not OLD_TEMPLATE.fullmatch(template) or identity.get("op") not in [op for op, _ in FINGERPRINTS]:
        return template
    workload = workload_from_dict(identity)
    unchanged = [one for one in workload.variants(target) if one.applies() and _is_as_released(workload, one.name)]
    return " ".join(sorted(f"{one.name}={one.fingerprint}" for one in unchanged)) or template


def _is_as_released(workload: Workload, variant: str) -> bool:
    same_activation = zlib.crc32(str(workload.macros().get("activation")).encode()) in ACTIVATION_HASHES
    return same_activation and FINGERPRINTS.get((workload.op, variant)) == spread_fingerprint(workload.op, variant)


@functools.cache
def spread_fingerprint(op: str, variant: str) -> str:
    prints = [
        one.fingerprint
        for workload in _workloads()
        for target in ("v100", "a100")
        for one in (workload.variants(TARGETS[target]) if workload.op == op else ())
        if one.name == variant and one.applies()
    ]
    return digest_of(prints)


def _workloads() -> Iterator[Workload]:
    for dtype in ("float32", "float16"):
        for index, (rows, depth) in enumerate([(1, 2048), (16, 1000), (131, 67), (512, 768), (4096, 4096)]):
            yield BroadcastAdd((rows, 7, depth), (7, 1) if index % 2 else (depth,), dtype)
