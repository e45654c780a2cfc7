"""A text that changes when a user's Python function does, or one that it calls."""

import dis
import functools
import linecache
import numbers
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np

INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def text_of(value: Any, seen: set[int] | None = None, shapes: bool = False) -> str:
    """With the numbers that it captures. Arrays may be drawn anew in each run, so at most their `shapes` count."""
    seen = set() if seen is None else seen
    if isinstance(value, numbers.Number | str):
        return str(value)
    if shapes and isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape}"
    if isinstance(value, tuple):
        return repr([text_of(each, seen, shapes) for each in value])
    if isinstance(value, functools.partial):
        return text_of((value.func, value.args, tuple(value.keywords.items())), seen, shapes)
    function = getattr(value, "__func__", value)
    if not isinstance(function, FunctionType) or id(function) in seen:
        return ""
    if seen and function.__code__.co_filename.startswith(INSTALLED):
        return function.__qualname__
    seen.add(id(function))
    named = [function.__globals__.get(name) for name in dict.fromkeys(_names(function.__code__))]
    captured = [cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell)]
    return _body(function.__code__) + text_of((*named, *captured, function.__defaults__), seen, shapes)


def text_of_call(function: Any, shapes: bool = False) -> str:
    """Also for an object with `__call__`, and the numbers among its members."""
    members = tuple(getattr(function, "__dict__", {}).values())
    return text_of(function, shapes=shapes) or text_of((type(function).__call__, members), shapes=shapes)


def _is_filled(cell: Any) -> bool:
    try:
        return cell.cell_contents is not None
    except ValueError:
        return False


def _names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _body(code: CodeType) -> str:
    """Just that, as a lambda shares its line with other arguments. Failing a file, its bytecode."""
    linecache.checkcache(code.co_filename)
    lines = [line.encode() for line in linecache.getlines(code.co_filename)]
    spans = [((a - 1, b), (c - 1, d)) for a, c, b, d in code.co_positions() if a and c and b is not None and d]
    if not lines or not spans:
        return repr((code.co_code, code.co_names, [each for each in code.co_consts if not isinstance(each, CodeType)]))
    (first, start), (last, end) = min(span[0] for span in spans), max(span[1] for span in spans)
    return b"".join([*lines[first:last], b"".join(lines[last : last + 1])[:end]])[start:].decode(errors="replace")
