"""The public `tune`, which also takes the name of a source in place of its tasks."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, cast

from gputune.frontend import load_tasks
from gputune.tuner import tune as tuner
from gputune.tuner.result import TuneResult

P = ParamSpec("P")


def _taking_sources(run: Callable[Concatenate[Any, P], TuneResult]) -> Callable[Concatenate[Any, P], TuneResult]:
    @functools.wraps(run)
    def wrapper(tasks: Any, *args: P.args, **kwargs: P.kwargs) -> TuneResult:
        given = tasks if isinstance(tasks, Iterable) and not isinstance(tasks, str | bytes) else [tasks]
        lists = (load_tasks(each) if isinstance(each, str | os.PathLike) else [each] for each in given)
        return run((task for listed in lists for task in listed), *args, **kwargs)

    wrapper.__module__ = __name__  # where pickle looks for it
    return cast(Callable[Concatenate[Any, P], TuneResult], wrapper)


tune = _taking_sources(tuner.tune)
