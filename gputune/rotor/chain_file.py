"""Checkpoint chains: a CSV file with one stage in each row."""

import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path

from gputune.core.errors import InputError
from gputune.frontend.layers.cells import integer, number
from gputune.frontend.layers.headings import Headings, heading, key
from gputune.frontend.layers.spreadsheet import Row, read_table
from gputune.rotor.plan import Stage

BYTE_UNITS = dict.fromkeys(("b", "byte", "bytes"), 1) | {
    f"{letter}{unit}": base**power
    for power, letter in enumerate("kmgt", 1)
    for unit, base in (("b", 1000), ("ib", 1024))
}
TIME_UNITS = {
    unit: Decimal(10) ** power
    for power, units in ((0, "s sec secs seconds"), (-3, "ms msec milliseconds"), (-6, "us µs μs usec"), (-9, "ns"))
    for unit in units.split()
}
TEMPORARIES = ("temp", "tmp", "temporary", "scratch", "workspace")
# Each column's names, without a unit.
STEMS = {
    "forward": "forward fwd fw forward_time fwd_time",
    "backward": "backward bwd bw backward_time bwd_time",
    "output_bytes": "output_bytes output out output_size",
    "saved_bytes": "saved_bytes saved saved_size",
    **{
        f"{way}_temp_bytes": " ".join(
            f"{short}_{temp}{size} {temp}_{short}{size}"
            for short in shorts
            for temp in TEMPORARIES
            for size in ("", "_bytes", "_size")
        )
        for way, shorts in (("forward", ("forward", "fwd", "fw")), ("backward", ("backward", "bwd", "bw")))
    },
}
REQUIRED = tuple(STEMS)[:4]
TOTAL_TOLERANCE = 0.02  # for cells that were saved rounded


def _units(column: str) -> Mapping[str, int | Decimal]:
    return BYTE_UNITS if column.endswith("_bytes") else TIME_UNITS


# Each column's headings that end in a unit, such as "forward (ms)".
UNIT_HEADINGS = {
    column: {
        key(f"{stem}{joint}{unit}"): unit for stem in stems.split() for joint in ("", "in") for unit in _units(column)
    }
    for column, stems in STEMS.items()
}
HEADINGS = Headings(
    {"name": "", "count": "repeat repeats repetitions"}
    # A bare "output" may head shapes.
    | {c: " ".join([*UNIT_HEADINGS[c], "" if c in REQUIRED[2:] else stems]) for c, stems in STEMS.items()},
    stand_ins={"name": "stage_name layer_name stage layer", "output_bytes": "output_size", "saved_bytes": "saved_size"},
)


def quantity(text: str, units: Mapping[str, int | Decimal], default: str) -> Decimal:
    """A number with an optional unit, such as 14GiB."""
    amount, unit = re.fullmatch(r"(.*?)\s*([^\W\d_]*)", text.strip(), re.S).groups()  # type: ignore[union-attr]
    if (unit := unit.lower() or default) not in units:
        raise ValueError(f"{text!r} is not a number with one of the units {', '.join(units)}")
    value = number(amount) * units[unit]
    if value < 0:
        raise ValueError(f"{text!r} is negative")
    return value


def parse_bytes(text: str, unit: str = "b") -> int:
    if BYTE_UNITS[unit] == 1 and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}\s*(b|bytes?)?", text.strip().lower()):
        raise ValueError(f"{text!r} could be thousands or a fraction; write it without the point")
    return math.ceil(quantity(text, BYTE_UNITS, unit))


def _seconds(text: str, unit: str = "s") -> float:
    return float(quantity(text, TIME_UNITS, unit))


PARSERS = {column: parse_bytes if column.endswith("_bytes") else _seconds for column in STEMS}


def _value(row: Row, column: str) -> float:
    """A cell with no unit has its heading's."""
    unit = UNIT_HEADINGS[column].get(key(row.header[column]))
    return row.get(column, lambda text: PARSERS[column](text, unit) if unit else PARSERS[column](text))


def _is_total(row: Row, stages: Sequence[Stage], named: bool) -> bool:
    """A total's numbers could pass for a stage's, so one that has both times must add up those above it."""
    if not row.total and ("name" in row.cells or not named):
        return False
    if any(row.cells.get(column, row.total) == row.total for column in REQUIRED[:2]):
        return bool(row.total)
    forward, backward, summed = _value(row, "forward"), _value(row, "backward"), 0.0
    for count, stage in enumerate(reversed(stages), 1):  # a subtotal reaches only part of the way up
        summed += stage.forward + stage.backward
        is_whole = count == len(stages) and (count > 1 or bool(row.total))
        if (is_whole or "total" in row.total.lower()) and math.isclose(
            summed, forward + backward, rel_tol=TOTAL_TOLERANCE
        ):
            return True
    if "total" in row.total.lower():
        raise row.error(
            "forward", f"{row.total!r} is not the sum of the rows above; delete the row, or rename the stage"
        )
    return False


def read_chain(path: Path) -> tuple[list[Stage], list[str]]:
    """The stages and their names."""
    table = read_table(path, HEADINGS, {column: PARSERS[column] for column in REQUIRED})
    table.refuse_misspellings(STEMS)
    for position, cell in table.header.cells.items():
        if set(STEMS) - set(table.header.header) and set(TEMPORARIES) & set(heading(cell).split("_")):
            raise table.header.error(
                position, f"{cell!r} could be forward_temp_bytes or backward_temp_bytes; rename it"
            )
    stages: list[Stage] = []
    names: list[str] = []
    for row in table.rows:
        if _is_total(row, stages, named="name" in table.rows[0].cells):
            continue
        if "count" in row.cells and row.get("count", integer) != 1:
            raise row.error("count", "a chain has no counts; give each stage a row, in the order they run")
        values = {column: _value(row, column) for column in STEMS if column in REQUIRED or column in row.cells}
        try:
            stages.append(Stage(**values))
        except InputError as error:
            raise row.error(None, error) from error
        names.append(row.cells.get("name", str(len(names))))
    if not stages:
        raise InputError(f"{path} has no stages under its header")
    return stages, names
