"""Calls a user's `verify`, and tells a wrong kernel from a mistake in that function."""

import contextlib
import inspect
import linecache
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gputune.core.errors import InputError, shown
from gputune.core.space import Config
from gputune.core.trial import Failure, TrialError
from gputune.core.workload import Array
from gputune.templates.expected import widened


def takes_config(verify: Any) -> bool:
    """A third parameter that has a default may only be there to capture a value, as in `lambda o, a, n=n`."""
    with contextlib.suppress(TypeError, ValueError):
        signature = inspect.signature(verify)
        if list(signature.parameters)[2:3] != ["config"]:
            with contextlib.suppress(TypeError):
                signature.bind("outputs", "arguments")
                return False
        signature.bind("outputs", "arguments", "config")
        return True
    raise InputError(
        f"verify must be a function of (outputs, arguments) or of (outputs, arguments, config), not {shown(verify)}"
    )


def run_verify(
    verify: Callable[..., Any], arguments: Mapping[str, Any], config: Config, stored: Mapping[str, Array]
) -> None:
    """Raises TrialError unless it accepts the buffers `stored`.

    An exception fails only this trial, as a wrong output may have caused it. It is no verdict on the config.
    """
    outputs = {name: widened(_as_given(array, arguments.get(name, array))) for name, array in stored.items()}
    given = outputs, {name: widened(value) for name, value in arguments.items()}, dict(config)
    try:
        verdict = verify(*given[: 2 + takes_config(verify)])
    except AssertionError as error:
        raise TrialError(Failure.WRONG, f"an assertion of verify failed {_described(error)}") from None
    except Exception as error:
        known = f" (the outputs are {', '.join(stored)})" * isinstance(error, KeyError)
        message = f"verify raised {type(error).__name__} {_described(error)}{known}"
        raise TrialError(Failure.EXCEPTION, message) from None
    if not (passed := _booleans(verdict)).all():
        wrong = np.argwhere(~passed)
        places = f" for {len(wrong)} of {passed.size} elements, first at {wrong[0].tolist()}" * (passed.size > 1)
        raise TrialError(Failure.WRONG, f"verify gave False{places}")


def _as_given(stored: Array, given: Array) -> Array:
    """The buffer for an array of structs has a last axis of bytes."""
    return stored.reshape(-1).view(given.dtype).reshape(given.shape)


def _booleans(verdict: Any) -> Array:
    with contextlib.suppress(TypeError, ValueError):
        if (passed := np.asarray(verdict)).dtype == bool and passed.size:
            return passed
    hint = "; if it only asserts, end it with `return True`" * (verdict is None)
    raise InputError(f"verify must return True, False or an array of them, not {shown(verdict)}{hint}")


def _described(error: Exception) -> str:
    """With the line of `verify` itself, whose frame follows that of its caller."""
    frame, line = list(traceback.walk_tb(error.__traceback__))[:2][-1]
    file = frame.f_globals.get("__file__") or frame.f_code.co_filename  # pickling renames the code's own
    text = " ".join(str(error).split())[:400] or linecache.getline(file, line).strip()
    return f"at {Path(file).name}:{line}" + f": {text}" * bool(text)
