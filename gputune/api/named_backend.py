"""torch.compile(module, backend="gputune", options=...), which PyTorch finds through an entry point."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gputune.api.library import Library, load
from gputune.core.errors import one_of
from gputune.integrations.backend import OPTIONS
from gputune.store.file import path_list

LOAD_OPTIONS = ("records", "runner", "target", "strict", "compile")


def backend(
    module: Any, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    given = {one_of("an option", name, LOAD_OPTIONS + OPTIONS): value for name, value in (options or {}).items()}
    paths = tuple(path_list("records", given.pop("records", None) or ()))
    keywords = tuple((name, given.pop(name)) for name in LOAD_OPTIONS if name in given)
    versions = tuple(path.stat().st_mtime_ns for path in paths if path.exists())
    return _library(paths, versions, keywords).backend(module, inputs, given, mode)


@functools.lru_cache(8)
def _library(paths: tuple[Path, ...], versions: tuple[int, ...], keywords: tuple[tuple[str, Any], ...]) -> Library:
    """A module's graphs share one, until its files change."""
    return load(paths, **dict(keywords))
