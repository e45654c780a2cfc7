"""Makes one description for all sizes out of a few at sample sizes, where each number is a product of lengths."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gputune.graph.sizes import Mismatch as Mismatch
from gputune.graph.sizes import merged

MOST_FACTORS = 3

Lengths = tuple[int, ...]


@dataclass(frozen=True)
class Product:
    factor: int
    indices: tuple[int, ...]  # of the lengths


def fit(samples: Sequence[Any], lengths: Sequence[Lengths]) -> Any:
    """Through tuples, lists and dicts."""
    return merged(samples, lambda numbers: _product(numbers, lengths))


def fill(fitted: Any, lengths: Lengths | Mapping[int, int]) -> Any:
    if isinstance(fitted, Product):
        return fitted.factor * math.prod(lengths[index] for index in fitted.indices)
    if isinstance(fitted, dict):
        return {key: fill(value, lengths) for key, value in fitted.items()}
    return tuple(fill(value, lengths) for value in fitted) if isinstance(fitted, tuple | list) else fitted


def lengths_in(fitted: Any) -> set[int]:
    """The indices of those that it depends on."""
    if isinstance(fitted, Product):
        return set(fitted.indices)
    parts = fitted.values() if isinstance(fitted, dict) else fitted if isinstance(fitted, tuple | list) else ()
    return set().union(*map(lengths_in, parts))


def _product(numbers: Sequence[int], lengths: Sequence[Lengths]) -> Product:
    for count in range(1, MOST_FACTORS + 1):
        for indices in itertools.combinations_with_replacement(range(len(lengths[0])), count):
            found = Product(numbers[0] // (math.prod(lengths[0][index] for index in indices) or 1), indices)
            if all(fill(found, own) == number for own, number in zip(lengths, numbers, strict=True)):
                return found
    raise Mismatch
