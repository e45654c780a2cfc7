"""Spaces: the configs that a task may be tried with."""

import itertools
import json
import math
import random
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from gputune.core.errors import InputError

Config = dict[str, Any]
Point = tuple[int, ...]  # for each knob, the position of its value; ABSENT where a config lacks the knob

ABSENT = -1
LISTING_LIMIT = 200_000


def config_key(config: Mapping[str, Any]) -> str:
    """The canonical text of a config, as records store it."""
    return json.dumps(config, sort_keys=True, separators=(",", ":"))


def config_from_key(key: str) -> Config:
    return {name: _plain(name, value) for name, value in json.loads(key).items()}


def _plain(knob: str, value: Any) -> Any:
    """`value` in a form that is hashable and survives JSON."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list | tuple):
        return tuple(_plain(knob, item) for item in value)
    raise InputError(
        f"knob {knob!r} has the value {value!r}; records can hold finite numbers, text, None and tuples of these"
    )


def _knob_values(knob: Any, values: Any) -> tuple[Any, ...]:
    if not isinstance(knob, str):
        raise InputError(f"a knob's name must be text, not {knob!r}")
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"knob {knob!r} needs a list of values, not {values!r}")
    distinct = list(dict.fromkeys(_plain(knob, value) for value in values))
    if all(isinstance(value, int | float) for value in distinct):
        distinct.sort()
    elif isinstance(values, set | frozenset):
        distinct.sort(key=repr)  # a set's own order changes from one process to the next
    return tuple(distinct)


class Space:
    """Every combination of the knobs' values that passes all the constraints."""

    def __init__(self, knobs: Mapping[str, Iterable[Any]], constraints: Iterable[Callable[[Config], Any]] = ()) -> None:
        if not isinstance(knobs, Mapping):
            raise InputError(f"a space needs a dict of each knob's values, not {knobs!r}")
        self._constraints = list(constraints) if isinstance(constraints, Iterable) else [constraints]
        if not all(map(callable, self._constraints)):
            raise InputError(f"constraints must be functions of a config, not {constraints!r}")
        self.knobs = {knob: _knob_values(knob, values) for knob, values in knobs.items()}
        self._positions = {knob: {value: i for i, value in enumerate(values)} for knob, values in self.knobs.items()}
        self._members: dict[Point, None] | None = None

    @classmethod
    def from_configs(cls, configs: Iterable[Mapping[str, Any]]) -> "Space":
        """Exactly these configs. They need not all have the same knobs."""
        if isinstance(configs, str | Mapping) or not isinstance(configs, Iterable):
            raise InputError(f"from_configs needs a list of dicts, not {configs!r}")
        plain = []
        knobs: dict[str, dict[Any, None]] = {}
        for config in configs:
            if not isinstance(config, Mapping):
                raise InputError(f"a config must be a dict, not {config!r}")
            plain.append({knob: v if type(v) is int else _plain(knob, v) for knob, v in config.items()})
            for knob, value in plain[-1].items():
                knobs.setdefault(knob, {})[value] = None
        space = cls({knob: list(values) for knob, values in knobs.items()})
        space._members = dict.fromkeys(point for config in plain if (point := space._encode(config)) is not None)
        return space

    def __contains__(self, config: Mapping[str, Any]) -> bool:
        point = self._encode(config)
        return point is not None and self._holds(point)

    def sample(self, rng: random.Random, attempts: int = 1000) -> Config | None:
        """A uniformly drawn config, or None if the space is empty or that many draws all break a constraint."""
        if self._listing is not None:
            return self._decode(rng.choice(self._listing)) if self._listing else None
        for _ in range(attempts):
            point = tuple(rng.randrange(len(values)) for values in self.knobs.values())
            if self._holds(point):
                return self._decode(point)
        return None

    def configs(self) -> list[Config] | None:
        """Every config, or None where there are too many combinations to list."""
        return None if self._listing is None else [self._decode(point) for point in self._listing]

    @cached_property
    def _listing(self) -> list[Point] | None:
        if self._members is not None:
            return list(self._members)
        sizes = [len(values) for values in self.knobs.values()]
        if math.prod(sizes) > LISTING_LIMIT:
            return None
        return [point for point in itertools.product(*map(range, sizes)) if self._holds(point)]

    def _encode(self, config: Mapping[str, Any]) -> Point | None:
        """None if the config has a knob or a value that the space lacks."""
        try:
            point = tuple([at[config[knob]] if knob in config else ABSENT for knob, at in self._positions.items()])
        except (KeyError, TypeError):
            return None
        return point if len(point) - point.count(ABSENT) == len(config) else None

    def _decode(self, point: Point) -> Config:
        return {knob: values[i] for (knob, values), i in zip(self.knobs.items(), point, strict=True) if i != ABSENT}

    def _holds(self, point: Point) -> bool:
        if self._members is not None:
            return point in self._members
        if ABSENT in point:
            return False
        config = self._decode(point)
        try:
            return all(constraint(config) for constraint in self._constraints)
        except Exception as error:
            raise InputError(f"a constraint raised {type(error).__name__}: {error} for {config}") from error
