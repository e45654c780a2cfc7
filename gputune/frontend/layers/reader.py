"""Layer lists: a CSV file with one layer in each row."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from gputune.core.errors import InputError
from gputune.core.quantization import checked_format
from gputune.frontend.layers import columns
from gputune.frontend.layers.cells import cell_text, word
from gputune.frontend.layers.columns import HEADINGS, KEYWORDS, NEUTRAL, OWN_PARSERS, SAME, Settings
from gputune.frontend.layers.spreadsheet import Row, read_table
from gputune.templates.ops import OPERATORS
from gputune.tuner.task import Task, TaskList

# The fields that the columns input and weight stand for, where those have other names.
OPERANDS = {"attention": {"input": "query", "weight": "key"}}


def read_layer_list(path: Path) -> TaskList:
    table = read_table(path, HEADINGS, {"op": columns.operator, "input": columns.shape})
    if not (rows := [row for row in table.rows if not _is_total(row)]):
        raise InputError(f"{path} has no layers under its header")
    taken = {keyword for row in rows for keyword in _keywords_of(row.get("op", columns.operator)["op"])}
    # Only what could change one of these layers is worth a suspicion.
    taken -= set() if "weight_bits" in rows[0].header else {"group"}
    table.refuse_misspellings(["weight", "count", *(column for column in KEYWORDS if column in taken)])
    _refuse_crosses(rows)
    return TaskList(map(_task, rows))


def _keywords_of(op: str) -> set[str]:
    return {field.name for field in fields(OPERATORS[op])}  # type: ignore[arg-type]


def _is_total(row: Row) -> bool:
    """With an op of its own, it is a layer named so. A total has no shapes, and nothing but numbers."""
    if not row.total or row.cells.get("op", row.total) != row.total:
        return False
    for column, cell in row.cells.items():
        if cell != row.total and (column in ("input", "weight") or not re.fullmatch(r"[\d\s.,'eE+-]+", cell)):
            raise row.error(column, f"{cell!r} is in a row of totals; if it is a layer, give it an op")
    return True


def _refuse_crosses(rows: list[Row]) -> None:
    """An x ticks a box, but among ticks it may cross one out."""
    ticked = {column for row in rows for column, cell in row.cells.items() if cell in columns.TICKS.split()}
    for row in rows:
        for column in ticked & set(KEYWORDS):
            if word(row.cells.get(column, "")) == "x":
                raise row.error(column, "among ticks, 'x' could be yes or no; write one of those")


class _Said:
    """What a row's cells say of each keyword. They must agree."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.choices: dict[str, frozenset[Any]] = {}
        self.columns: dict[str, str] = {}  # where each keyword was last narrowed

    def add(self, column: str, settings: Settings) -> None:
        for keyword, value in settings.items():
            choices = value if isinstance(value, frozenset) else frozenset([value])
            if not (common := self.choices.get(keyword, choices) & choices):
                other = self.columns[keyword]
                raise self.error(column, f"contradicts the {other} {self.row.cells[other]!r}")
            if common != self.choices.get(keyword):
                self.choices[keyword], self.columns[keyword] = common, column

    def settled(self) -> Settings:
        if len(dtypes := self.choices.get("dtype", ())) > 1:
            raise self.error(self.columns["dtype"], f"could be {' or '.join(sorted(dtypes))}; say which under dtype")
        return {keyword: min(choices) for keyword, choices in self.choices.items()}  # a bare geglu has plain gelu

    def error(self, column: str, cause: str) -> InputError:
        return self.row.error(column, f"{self.row.cells[column]!r} {cause}")


def _settings(row: Row) -> tuple[str, Settings]:
    """The operator and its keywords, apart from the operands."""
    said, implied = _Said(row), dict(row.get("op", columns.operator))
    op = implied.pop("op")
    accepted = _keywords_of(op)
    said.add("op", implied)
    for column, parse in KEYWORDS.items():
        if column not in row.cells:
            continue
        try:
            value = row.get(column, OWN_PARSERS.get((op, column), parse))
        except InputError:
            if word(row.cells[column]) == "none":  # a blank, as Python prints one
                continue
            if column in accepted or column in NEUTRAL:
                raise
            value = row.cells[column]  # refused below, whatever it says
        is_groups = (
            column == "group" and isinstance(value, int) and ("groups" in accepted or value == 1)
        )  # as ONNX calls them
        said.add(column, value if isinstance(value, dict) else {"groups" if is_groups else column: value})
    settings = said.settled()
    if op == "conv2d" and settings.get("window") and len(weight := row.get("weight", columns.shape)) == 4:
        said.add("weight", {"window": _window(weight, settings)})
        del settings["window"]
    for keyword, value in settings.items():
        if keyword not in accepted and value not in NEUTRAL.get(keyword, ()):
            raise row.error(
                said.columns[keyword], f"{op} takes no {keyword}; leave it empty, or rename a column of notes"
            )
    for keyword, needed in (("group", "weight_bits"), ("mask_kind", "mask")):
        if keyword in settings and settings.get(needed) is None:
            raise said.error(said.columns[keyword], f"means nothing without a value under {needed}")
    if "group" in settings:
        row.get(said.columns["group"], lambda _: checked_format(settings["weight_bits"], settings["group"]))
    if "window" in accepted and "window" not in settings:  # a blank must not pass for global
        row.get("window", str)
        raise said.error("window", "could be a blank or the whole image; write a size, or global")
    return op, {keyword: value for keyword, value in settings.items() if keyword in accepted}


def _window(weight: tuple[int, ...], settings: Settings) -> tuple[int, ...]:
    return weight[:2] if settings.get("layout") == "NHWC" else weight[2:]


def _same_padding(keywords: Settings) -> Settings:
    """As TensorFlow and ONNX have it: the output is the input over the stride, rounded up, and no average counts it."""
    image = keywords["input"][1:3] if keywords.get("layout") == "NHWC" else keywords["input"][2:]
    pools = "window" in keywords
    window = (keywords["window"] or image) if pools else _window(keywords["weight"], keywords)
    stride = keywords.get("stride") or (window if pools else (1, 1))
    dilation = keywords.get("dilation", (1, 1))
    totals = [
        max(0, (taps - 1) * gap - (size - 1) % step)
        for size, taps, step, gap in zip(image, window, stride, dilation, strict=False)
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    padding = (*less, *more) if keywords["padding"] == SAME[0] else (*more, *less)
    return ({"count_include_pad": False} if pools else {}) | keywords | {"padding": padding if len(padding) == 4 else 0}


def _task(row: Row) -> Task:
    op, keywords = _settings(row)
    accepted = _keywords_of(op)
    operands = OPERANDS.get(op) or {name: name for name in ("input", "weight") if name in accepted}
    keywords |= {field: row.get(column, columns.shape) for column, field in operands.items()}
    if "weight" not in operands and word(row.cells.get("weight", "none")) != "none":
        raise row.error("weight", f"{op} takes no weight; leave it empty")
    try:
        workload = OPERATORS[op](**(_same_padding(keywords) if keywords.get("padding") in SAME else keywords))
    except InputError as error:
        raise row.error("input or weight" if "weight" in accepted else None, error) from error
    count = row.get("count", columns.count) if "count" in row.cells else 1
    try:
        return Task(workload, count, cell_text(row.cells.get("name", "")))
    except InputError as error:
        raise row.error("count", error) from error
