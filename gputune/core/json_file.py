"""JSON files that other programs wrote, plain or gzipped."""

import gzip
import json
import zlib
from pathlib import Path
from typing import Any

from gputune.core.errors import InputError, shown
from gputune.core.text import decoded

SUFFIXES = (".json", ".json.gz")
MOST_BYTES = 2**30
NUMBER = (int, float)
KINDS = {dict: "an object", list: "a list", str: "text", int: "a whole number", float: "a number"}


def is_json(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def read_text(path: Path) -> str:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if len(data) > MOST_BYTES:
        raise InputError(f"{path} is larger than the limit of 1 GiB")
    return decoded(path, data)


def parsed(path: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error


class Fields:
    """A JSON object, whose errors say where in the file it lies. A null counts as absent."""

    def __init__(self, values: Any, place: str = "") -> None:
        if not isinstance(values, dict):
            raise InputError(f"{place or 'its content'} must be an object, not {shown(values)}")
        self.values: dict[str, Any] = values
        self._prefix = f"{place}." if place else ""

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def place(self, key: str) -> str:
        return self._prefix + key

    def get(self, key: str, *kinds: type, default: Any = ...) -> Any:
        if key not in self:
            if default is ...:
                raise InputError(f"{self.place(key)} is missing")
            return default
        if not isinstance(value := self.values[key], kinds):
            wanted = " or ".join(KINDS[kind] for kind in kinds if kind is not int or float not in kinds)
            raise InputError(f"{self.place(key)} must be {wanted}, not {shown(value)}")
        return value

    def part(self, key: str, default: Any = ...) -> "Fields":
        return Fields(self.get(key, dict, default=default), self.place(key))

    def parts(self, key: str, default: Any = ...) -> list["Fields"]:
        listed = self.get(key, list, default=default)
        return [Fields(each, f"{self.place(key)}[{index}]") for index, each in enumerate(listed)]
