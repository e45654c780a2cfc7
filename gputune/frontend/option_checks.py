"""Refuses an option that the loaded layers do not follow."""

from collections.abc import Iterable, Mapping
from typing import Any

from gputune.core.dtype import FLOAT32, PRECISIONS, TF32, dtype_name
from gputune.core.errors import InputError, one_of
from gputune.core.shapes import LAYOUTS
from gputune.core.workload import Workload
from gputune.templates.ops.attention import Attention
from gputune.templates.ops.dense import Dense
from gputune.tuner.task import Task, at_precision

WHAT_TAKES = {"precision": "float32 product that is not quantized", "weight_bits": "dense layer with a constant weight"}


def _shown_by(workload: Workload) -> dict[str, Any]:
    """The value of each option that can be read off the layer."""
    shown: dict[str, Any] = {"dtype": workload.dtype}
    if first := workload.query if isinstance(workload, Attention) else workload.operand_shapes[0]:
        shown["batch"] = first[0]
    if isinstance(workload, Attention):
        shown["sequence"] = workload.query[2]
    if (layout := getattr(workload, "layout", None)) in LAYOUTS:
        shown["layout"] = layout
    if isinstance(workload, Dense):
        shown["weight_bits"] = workload.weight_bits
    if getattr(at_precision(workload, TF32.name), "precision", None):
        shown["precision"] = getattr(workload, "precision", None)
    return shown


def _values(tasks: Iterable[Task], option: str) -> list[Any]:
    layers = (
        _shown_by(task.workload) for task in tasks if isinstance(task, Task) and isinstance(task.workload, Workload)
    )
    return list(dict.fromkeys(shown[option] for shown in layers if option in shown))


def require_float32(precision: str | None, dtype: Any) -> None:
    if one_of("precision", precision, PRECISIONS) and dtype is not None and dtype_name(dtype) != FLOAT32.name:
        raise InputError(f"precision {precision!r} is for float32, not {dtype_name(dtype)}")


def refuse_idle(source: str, tasks: Iterable[Task], options: Mapping[str, Any]) -> None:
    """An option that changes some kinds of layer needs one of them."""
    for option, kind in WHAT_TAKES.items():
        if option in options and options[option] not in _values(tasks, option):
            raise InputError(f"{option} would change nothing: there is no {kind} in {source}")


def refuse_contrary(source: str, tasks: Iterable[Task], flags: Mapping[str, Any]) -> None:
    """Beside other sources, one may pass over these flags, unless all its layers then differ from what they ask."""
    for option, asked in flags.items():
        found = _values(tasks, option)
        if found and not any(value in found for value in (asked if isinstance(asked, list) else [asked])):
            raise InputError(
                f"--{option.replace('_', '-')} cannot change {source}, whose layers have {option} {found[0]}; "
                "give that source a command of its own, or list all the tasks in a .py file"
            )
