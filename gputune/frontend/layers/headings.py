"""Which column a table's heading names, or nearly names."""

import difflib
import re
from collections.abc import Mapping, Sequence

from gputune.frontend.layers.cells import word


class Headings:
    """Each column, with its other names. Its `stand_ins` are vaguer, and name it only if no other heading does."""

    def __init__(self, other_names: Mapping[str, str], stand_ins: Mapping[str, str]) -> None:
        self._named = {key(name): column for column, names in other_names.items() for name in (column, *names.split())}
        self._stand_ins = {column: list(map(key, names.split())) for column, names in stand_ins.items()}

    def columns(self, cells: Sequence[str]) -> list[str | None]:
        """What each heading names."""
        headings = list(map(key, cells))
        columns = list(map(self._named.get, headings))
        for column, names in self._stand_ins.items():
            if column not in columns and (name := next((name for name in names if name in headings), None)):
                columns[headings.index(name)] = column
        return columns

    def whole_of(self, cell: str) -> str | None:
        """The column of which stride_w, pad_h or stride.1 is a part. One with stand-ins may have such notes."""
        part = re.fullmatch(r"(.+?)(?:[._]?\d|_(?:[hwxy]|height|width))", heading(cell))
        column = self._named.get(key(part[1])) if part else None
        return None if column in self._stand_ins else column


def heading(cell: str) -> str:
    return cell and word(re.sub(r"[()\[\]#:*?/]", " ", cell[:100]))


def key(cell: str) -> str:
    """The same for weight_bits, Weight bits and weightBits."""
    return heading(cell).replace("_", "")


def resembles(cell: str, column: str) -> bool:
    """Whether the heading shortens or qualifies the column's name, or has at most one slip in each five letters."""
    typed = heading(cell)
    words, wanted = typed.split("_"), column.split("_")
    if (len(typed) >= 3 and column.startswith(typed)) or re.fullmatch(rf"(._)?{column}.{{,4}}", typed):
        return True
    if column in words:
        return column != "count"  # "parameter count" is a note
    # Shared words earn no slips: weight_bytes is not weight_bits.
    typed, name = "_".join(w for w in words if w not in wanted), "_".join(w for w in wanted if w not in words)
    edits = difflib.SequenceMatcher(None, typed, name).get_opcodes()
    slips = sum(max(b - a, d - c) for edit, a, b, c, d in edits if edit != "equal")
    return not name or (1 if sorted(typed) == sorted(name) else slips) <= max(1, len(name) // 5)
