"""A SourceKernel's arguments and constants: arrays, scalars, and functions of the config that give one."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from gputune.core.errors import InputError, shown
from gputune.core.kernel import Buffer, Scalar
from gputune.core.space import Config
from gputune.templates.expected import as_buffer


class Arguments:
    def __init__(self, arguments: Mapping[str, Any], constants: Mapping[str, Any]) -> None:
        if not isinstance(arguments, Mapping) or not isinstance(constants, Mapping) or arguments.keys() & constants:
            raise InputError(
                'arguments and constants must be dicts with distinct names, such as {"x": x, "n": np.int32(n)}'
            )
        given = {**arguments, **constants}
        self.passed, self.constants = tuple(arguments), tuple(constants)
        self.functions = {name: value for name, value in given.items() if callable(value)}
        self.fixed = {name: self._copied(name, value) for name, value in given.items() if not callable(value)}
        self._declared: dict[tuple[str, tuple[str, ...]], dict[str, Buffer | Scalar]] = {}  # by the knobs that it read

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_declared": {}}

    def at(self, config: Config) -> dict[str, Any]:
        """Each one's value, in the kernel's order."""
        return {
            name: self.fixed[name] if name in self.fixed else self._copied(name, self.made(name, config))
            for name in (*self.passed, *self.constants)
        }

    def made(self, name: str, config: Mapping[str, Any]) -> Any:
        try:
            return self.functions[name](MappingProxyType(config))
        except Exception as error:
            raise InputError(f"the function for argument {name} raised {type(error).__name__}: {error}") from error

    def declared(self, name: str, config: Config) -> Buffer | Scalar:
        """For a function. A search renders thousands of configs, so it is called only for new values of its knobs."""
        for (whose, knobs), known in list(self._declared.items()):
            if whose == name and (found := known.get(repr([config.get(knob) for knob in knobs]))):
                return found
        watched = _Watched(config)
        found = declaration(name, self._copied(name, self.made(name, watched)))
        knobs = tuple(sorted(watched.read))
        self._declared.setdefault((name, knobs), {})[repr([config.get(knob) for knob in knobs])] = found
        return found

    def _copied(self, name: str, value: Any) -> Any:
        if not isinstance(value, np.ndarray) and not (name in self.constants and isinstance(value, np.generic)):
            if name in self.constants:
                raise InputError(f"the constant {name} must be a NumPy array or scalar, not {shown(value)}")
            Scalar.of(name, value)
            return value
        if value.dtype.hasobject or not value.nbytes:
            raise InputError(f"argument {name} is empty, or holds Python objects")
        return np.array(value, value.dtype.newbyteorder("="), order="C")


class _Watched(Mapping[str, Any]):
    """A config that notes which of its knobs are read."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.read: set[str] = set()

    def __getitem__(self, knob: str) -> Any:
        self.read.add(knob)
        return self._config[knob]

    def __iter__(self) -> Iterator[str]:
        return iter(self._config)

    def __len__(self) -> int:
        return len(self._config)


def declaration(name: str, value: Any) -> Buffer | Scalar:
    if not isinstance(value, np.ndarray):
        return Scalar.of(name, value)
    stored = as_buffer(value)
    return Buffer(name, stored.dtype.name, stored.shape)


def require_apart(arrays: Mapping[str, Any], written: Collection[str]) -> None:
    """The check gives each array its own memory, so it could not show what a write to one does to another."""
    for first, second in itertools.combinations(arrays, 2):
        if (first in written or second in written) and np.shares_memory(arrays[first], arrays[second]):
            raise InputError(
                f"arguments {first} and {second} share memory, and the kernel may write one of them; "
                "pass a copy, or give the kernel a single parameter for both"
            )
