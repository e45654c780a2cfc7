"""Writes tasks as a layer list."""

import csv
import io
from dataclasses import fields
from typing import Any

from gputune.core.errors import InputError, shown
from gputune.core.files import PathLike, replace_file, typed_path, user_path
from gputune.core.shapes import format_shape
from gputune.core.workload import Workload
from gputune.frontend.layers.cells import text_cell
from gputune.frontend.layers.columns import KEYWORDS
from gputune.frontend.layers.reader import OPERANDS
from gputune.frontend.layers.spreadsheet import MAX_FILE_BYTES, MAX_ROWS
from gputune.tuner.task import FunctionTask, Task, TaskList, task_list

COLUMNS = ("op", "input", "weight", "count", "name", *KEYWORDS)
MAX_NAME_LENGTH = 32_767  # what a spreadsheet's cell holds


def save_tasks(tasks: Any, path: PathLike) -> None:
    """Writes tasks or workloads as a .csv layer list, from which `load_tasks` gives their workloads, counts and names.

    Equal workloads share a row, under the first one's name.
    """
    typed = typed_path("the layer list", path)
    if typed.suffix.lower() != ".csv":
        raise InputError(f"save_tasks writes a layer list, whose name must end in .csv, not {str(typed)!r}")
    rows = [_row(task) for task in TaskList(map(_built_in, task_list(tasks)))]
    if not 0 < len(rows) <= MAX_ROWS:
        raise InputError(f"a layer list has 1 to {MAX_ROWS} rows, but there are {len(rows)} tasks to save")
    used = dict.fromkeys(column for row in rows for column in row)
    text = io.StringIO()
    writer = csv.DictWriter(text, list({column: None for column in COLUMNS if column in used} | used))
    writer.writeheader()
    writer.writerows(rows)
    # Without the mark, Excel takes UTF-8 for Windows-1252.
    data = text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig")
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{typed} would be larger than a layer list's limit of {MAX_FILE_BYTES // 2**20} MiB")
    try:
        replace_file(user_path("the layer list", path), data)
    except OSError as error:
        raise InputError(f"cannot write {typed}: {error.strerror}") from error


def _built_in(task: Task | FunctionTask) -> Task:
    if not isinstance(task, Task) or not isinstance(task.workload, Workload):
        kind = type(task.workload if isinstance(task, Task) else task).__name__
        raise InputError(f"a layer list holds only built-in operators, not {shown(task.name)} ({kind})")
    return task


def _row(task: Task) -> dict[str, str]:
    workload = task.workload
    assert isinstance(workload, Workload)
    row = {"op": workload.op, "count": str(task.count)}
    if task.name != workload.name:  # that one follows the workload, also once the row is edited
        row["name"] = text_cell(task.name)
        if len(row["name"]) > MAX_NAME_LENGTH:
            raise InputError(f"the name {shown(task.name)} is longer than the limit of {MAX_NAME_LENGTH} characters")
    columns = {field: column for column, field in OPERANDS.get(workload.op, {}).items()}
    described = workload.to_dict()
    for field in fields(workload):  # type: ignore[arg-type]
        if described.get(field.name) is not None:
            row[columns.get(field.name, field.name)] = _cell(getattr(workload, field.name))
    return row


def _cell(value: object) -> str:
    if isinstance(value, tuple):
        return format_shape(value)
    return str(value).lower() if isinstance(value, bool) else str(value)
