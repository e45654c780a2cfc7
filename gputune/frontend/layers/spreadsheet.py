"""Reads a table as people and spreadsheets save it."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import ne
from pathlib import Path
from typing import TypeVar

from gputune.core.errors import InputError
from gputune.core.text import decoded, read_limited
from gputune.frontend.layers.cells import BLANKS, ERROR_CELL
from gputune.frontend.layers.headings import Headings, heading, resembles

T = TypeVar("T")

MAX_FILE_BYTES = 16 * 2**20
MAX_ROWS = 20_000
MAX_LINES = 100_000  # with the empty ones, up to the last that is not
MAX_CELLS = 2_000_000  # likewise
MAX_COLUMNS = 1000  # that are filled in one row
MAX_VALUE_LENGTH = 1000
MAX_TITLE_ROWS = 50
DELIMITERS = ",;\t|"
TOTAL = re.compile(r"(sub_?|grand_)?total[se]?|totaal|sum(me|a)?|somme|gesamt")


@dataclass(frozen=True)
class Row:
    path: Path
    number: int  # as a spreadsheet counts
    cells: dict[str, str]  # by column; blank ones are left out
    header: Mapping[str, str]  # each column's heading, as it was typed
    total: str = ""  # its first cell, if that is a word such as Total

    def error(self, column: str | None, cause: object) -> InputError:
        return InputError(f"{self.path}, row {self.number}{f', column {column}' if column else ''}: {cause}")

    def refuse_error_cell(self, column: str, cell: str) -> None:
        if ERROR_CELL.fullmatch(cell):
            raise self.error(column, f"{cell!r} is a spreadsheet's error; mend the formula, or type the value")

    def get(self, column: str, parse: Callable[[str], T]) -> T:
        if column not in self.cells:
            raise self.error(
                column, "the value is missing" if column in self.header else "the header lacks this column"
            )
        if len(self.cells[column]) > MAX_VALUE_LENGTH:
            raise self.error(column, f"the value is longer than the limit of {MAX_VALUE_LENGTH} characters")
        try:
            return parse(self.cells[column])
        except ValueError as error:
            raise self.error(column, error) from error


@dataclass(frozen=True)
class Table:
    header: Row  # its cells are the headings that name no column, by position
    rows: list[Row]

    def refuse_misspellings(self, columns: Collection[str]) -> None:
        """No heading may nearly name one of these columns, if the table lacks it."""
        absent = [column for column in columns if column not in self.header.header]
        for position, cell in self.header.cells.items():
            if meant := next((column for column in absent if resembles(cell, column)), None):
                raise self.header.error(
                    position, f"{cell!r} looks like a misspelling of {meant!r}; correct it, or rename it"
                )


def read_table(path: Path, headings: Headings, required: Mapping[str, Callable[[str], object]]) -> Table:
    """The rows under the header, without comments and notes. The `required` parsers tell a row from a title."""
    text = _filled_part(path, _read_text(path))
    header_number, delimiter = _find_header(path, text, headings, required)
    records = _records(path, text, delimiter, strict=True)
    titles = []
    while (record := next(records))[0] < header_number:
        titles.append(record)
    typed = record[1]
    columns = headings.columns(typed)
    table = Table(_header(path, header_number, typed, headings), [])
    table.refuse_misspellings(required)
    if absent := [column for column in required if column not in columns]:
        raise table.header.error(absent[0], f"the header lacks this column; it needs {', '.join(required)}")

    def row_of(number: int, cells: Sequence[str]) -> Row:
        filled = {name: cell for name, cell in zip(columns, cells, strict=False) if name and cell.lower() not in BLANKS}
        label = next(filter(None, cells))
        return Row(path, number, filled, table.header.header, label if TOTAL.fullmatch(heading(label)) else "")

    for title in itertools.starmap(row_of, titles):
        if _parses(title, required):
            raise title.error(None, f"it is above the header, which is row {header_number}; move it below")
    first = next(at for at, cell in enumerate(typed) if cell)  # what comes before is an index, as pandas writes one
    for number, cells in records:
        row = row_of(number, cells)
        for column, cell in row.cells.items():
            row.refuse_error_cell(column, cell)
        if cells[0].startswith("#") and set(row.cells) <= {columns[0]}:
            continue  # a comment
        if all(heading(row.cells.get(column, "")) == heading(row.header[column]) for column in required):
            if any(itertools.starmap(ne, itertools.zip_longest(headings.columns(cells), columns))):
                raise row.error(None, f"this header differs from that in row {header_number}; join the two tables")
            continue
        for at, cell in enumerate(cells[first:], first):
            if cell.lower() not in BLANKS and not (at < len(typed) and typed[at]):
                raise row.error(
                    str(at + 1), f"{cell[:40]!r} has no heading; add one, or quote any cell that holds {delimiter!r}"
                )
        if row.cells:
            table.rows.append(row)
        if len(table.rows) > MAX_ROWS:
            raise InputError(f"{path} has more than the limit of {MAX_ROWS} rows")
    return table


def _find_header(path: Path, text: str, headings: Headings, required: Collection[str]) -> tuple[int, str]:
    """The number and delimiter of the first row that names the required columns, or else of the one that names most."""
    rows = [
        (number, delimiter, cells)
        for delimiter in DELIMITERS
        for number, cells in itertools.islice(_records(path, text, delimiter, strict=False), MAX_TITLE_ROWS)
    ]
    best, found = 0, None
    for number, delimiter, cells in sorted(rows, key=lambda row: row[0]):
        named = set(headings.columns(cells)) - {None}
        if named >= set(required):
            return number, delimiter
        if len(named) > best:
            best, found = len(named), (number, delimiter)
    if not found:
        raise InputError(f"{path} has no header row with the columns {', '.join(required)}")
    return found


def _header(path: Path, number: int, typed: Sequence[str], headings: Headings) -> Row:
    pairs = list(zip(headings.columns(typed), typed, strict=True))
    others = {str(at): cell for at, (column, cell) in enumerate(pairs, 1) if cell and not column}
    named: dict[str, str] = {}
    row = Row(path, number, others, named)
    for column, cell in pairs:
        if column in named:
            raise row.error(column, f"it appears twice, as {named[column]!r} and {cell!r}")
        if column:
            named[column] = cell
    for position, cell in others.items():
        row.refuse_error_cell(position, cell)
        if whole := headings.whole_of(cell):
            raise row.error(position, f"{cell!r} looks like a part or a copy of {whole!r}, which takes one column")
    return row


def _parses(row: Row, parsers: Mapping[str, Callable[[str], object]]) -> bool:
    try:
        for column, parse in parsers.items():
            row.get(column, parse)
    except InputError:
        return False
    return True


def _read_text(path: Path) -> str:
    data = read_limited(path, MAX_FILE_BYTES)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive; save it as CSV")
    return decoded(path, data)


def _filled_part(path: Path, text: str) -> str:
    """Without the empty rows at the end, of which a spreadsheet may save a million."""
    end = len(text.rstrip(DELIMITERS + " \r\n"))
    text = text[:end] + re.split(r"[\r\n]", text[end:], maxsplit=1)[0]
    if max(map(text.count, "\r\n")) >= MAX_LINES:
        raise InputError(f"{path} has more than the limit of {MAX_LINES} lines; delete the empty rows")
    if max(map(text.count, DELIMITERS)) >= MAX_CELLS:
        raise InputError(f"{path} has more than the limit of {MAX_CELLS} cells; delete the empty rows and columns")
    return text


def _records(path: Path, text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Rows that are not blank, with their numbers."""
    number = 0
    ended = False

    def lines() -> Iterator[str]:
        nonlocal ended
        yield from io.StringIO(text, newline="")
        ended = True

    try:
        for number, cells in enumerate(csv.reader(lines(), delimiter=delimiter, skipinitialspace=True), 1):
            if ended and strict:
                raise InputError(f"{path}, row {number}: a quote is never closed")
            if len(cells) - cells.count("") > MAX_COLUMNS:
                if strict:
                    raise InputError(f"{path}, row {number}: it fills more than the limit of {MAX_COLUMNS} columns")
                del cells[MAX_COLUMNS:]  # the rest is enough to tell a header by
            if delimiter == "," and re.search(r"[(\[]", "".join(cells)):
                cells = _rejoined(cells)
            if any(cells) and any(cells := [cell and cell.replace("\u200b", "").strip() for cell in cells]):
                yield number, cells
    except csv.Error as error:
        if strict:
            raise InputError(f"{path}, row {number + 1}: {error}") from error


def _rejoined(cells: list[str]) -> list[str]:
    """Puts `(1, 3, 8, 8)` back together where it was typed without quotes."""
    joined: list[str] = []
    for cell in cells:
        if (
            joined
            and joined[-1].lstrip().startswith(("(", "["))
            and re.fullmatch(r"\s*[(\[][\d\s.,]{1,1000}", joined[-1])
            and re.fullmatch(r"[\d\s.]*+[)\]]?\s*", cell)
        ):
            joined[-1] += "," + cell
        else:
            joined.append(cell)
    return joined
