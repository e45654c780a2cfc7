"""Inputs of any size that a seed describes, and the places at which a large layer is checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

VALUES = 64  # that an input is drawn from
PERIODS = (65521, 65519, 65497, 65479, 65449)  # primes, so that neither rows nor products of two inputs repeat
MOST_READ = 2**20  # elements, for the indices that are chosen along one axis


@dataclass(frozen=True, eq=False)
class Seeded:
    """An endless array: `period` rows of `values`, drawn by a hash, over and over. c/check.c makes the same."""

    values: Array
    seed: int
    period: int

    @cached_property
    def block(self) -> Array:
        """One period."""
        mixed = (np.arange(self.period, dtype=np.uint32) + np.uint32(self.seed)) * np.uint32(2654435761)
        mixed = (mixed ^ mixed >> 16) * np.uint32(2246822519)
        return np.asarray(self.values[(mixed ^ mixed >> 13) % len(self.values)].reshape(-1))


def seeded(values: Mapping[str, Array]) -> dict[str, Seeded]:
    return {
        name: Seeded(each.reshape(len(each), -1), (number + 1) << 20, PERIODS[number % len(PERIODS)])
        for number, (name, each) in enumerate(values.items())
    }


def normal_values(rng: np.random.Generator) -> Array:
    """With a mean of exactly 0, so that long sums stay small, and a variance of 1."""
    half = rng.standard_normal(VALUES // 2)
    return np.asarray(np.concatenate([half, -half]) / np.sqrt(np.mean(half**2)), np.float32)


def positions(shape: tuple[int, ...], *chosen: Array) -> Array:
    """In a flat array, of the elements with these indices along the first axes, and any along the others."""
    indices = (*chosen, *map(np.arange, shape[len(chosen) :]))
    return np.asarray(np.ravel_multi_index(np.ix_(*indices), shape))


def broadcast_positions(shape: tuple[int, ...], whole: tuple[int, ...], places: Array) -> Array:
    """Of the elements of an array that broadcast to these places of the whole."""
    padded = (1,) * (1 + len(whole) - len(shape)) + shape
    return np.asarray(np.ravel_multi_index(np.unravel_index(places, (1, *whole)), padded, mode="clip"))


class Sampler:
    """What an operator needs to compute a few of its outputs."""

    def __init__(self, inputs: Mapping[str, Seeded], rng: np.random.Generator) -> None:
        self._blocks = {name: each.block.astype(np.float64) for name, each in inputs.items()}
        self._rng = rng

    def read(self, name: str, places: Array) -> Array:
        return np.asarray(self._blocks[name][places % self._blocks[name].size])

    def whole(self, name: str, shape: tuple[int, ...]) -> Array:
        return np.resize(self._blocks[name], math.prod(shape)).reshape(shape)

    def choose(self, size: int, cost: int = 1, most: int = 256) -> Array:
        """Indices along an axis, with the first and the last. Each has `cost` elements read."""
        count = max(2, min(most, MOST_READ // cost))
        if size <= count:
            return np.arange(size)
        return np.sort([0, size - 1, *(1 + self._rng.choice(size - 2, count - 2, replace=False))])
