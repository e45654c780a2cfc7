"""Numbers that follow a network's input sizes, as polynomials, and how they are found from samples."""

import functools
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gputune.plan.plan import Terms, value_of

Bounds = tuple[tuple[int, int], ...]  # each size's lowest and highest
Point = tuple[int, ...]
Dim = Any  # an int, or a Poly

MOST_FACTORS = 3
MOST_TERMS = 3
INNER_SAMPLES = 6
MOST_CORNERS = 16


class Mismatch(Exception):
    """No one description holds at all the sizes."""


@dataclass(frozen=True)
class Poly:
    """It stands in for an int. An order comparison raises Mismatch unless it has one answer within the bounds."""

    terms: Terms
    bounds: Bounds

    def __add__(self, other: Dim) -> Dim:
        return polynomial([*self.terms, *terms_of(other)], self.bounds)

    def __mul__(self, other: Dim) -> Dim:
        pairs = itertools.product(self.terms, terms_of(other))
        return polynomial([(a * b, (*these, *those)) for (a, these), (b, those) in pairs], self.bounds)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __lt__(self, other: Dim) -> bool:
        low, high = ends(self - other)
        if low < 0 <= high:
            raise Mismatch(f"it depends on whether {self} is less than {other}")
        return high < 0

    def __gt__(self, other: Dim) -> bool:
        return bool(-self < -other)

    def __le__(self, other: Dim) -> bool:
        return not self > other

    def __ge__(self, other: Dim) -> bool:
        return not self < other

    def __index__(self) -> int:
        raise Mismatch("a size varies that has to be fixed")

    def __str__(self) -> str:
        """In C, over the variables size0, size1 and so on."""
        products = (" * ".join([str(factor), *(f"size{at}" for at in indices)]) for factor, indices in self.terms)
        return f"({' + '.join(product.removeprefix('1 * ') for product in products)})"


def polynomial(terms: Sequence[tuple[int, tuple[int, ...]]], bounds: Bounds) -> Dim:
    total = Counter[tuple[int, ...]]()
    for factor, indices in terms:
        total[tuple(sorted(indices))] += factor
    kept = tuple((factor, indices) for indices, factor in sorted(total.items()) if factor)
    return Poly(kept, bounds) if any(indices for _, indices in kept) else total[()]


def terms_of(size: Dim) -> Terms:
    return size.terms if isinstance(size, Poly) else ((int(size), ()),) if size else ()


def ends(size: Dim) -> tuple[int, int]:
    """Its lowest and highest. With a square in it, they may lie further out than any value."""
    if not isinstance(size, Poly):
        return size, size
    if all(len(set(indices)) == len(indices) for _, indices in size.terms):
        values = [value_of(size.terms, corner) for corner in itertools.product(*map(set, size.bounds))]
        return min(values), max(values)
    spans = [sorted(value_of((term,), corner) for corner in zip(*size.bounds, strict=True)) for term in size.terms]
    return sum(low for low, _ in spans), sum(high for _, high in spans)


def most_elements(shape: Sequence[Dim]) -> int:
    return math.prod(ends(size)[1] for size in shape)


def point_count(bounds: Bounds) -> int:
    return math.prod(high - low + 1 for low, high in bounds)


def every_point(bounds: Bounds) -> list[Point]:
    return list(itertools.product(*(range(high, low - 1, -1) for low, high in bounds)))


def sample_points(bounds: Bounds) -> list[Point]:
    """The highest first. A limit shows at the corners, and a remainder between neighbours."""
    corners = list(dict.fromkeys(itertools.product(*((high, low) for low, high in bounds))))
    if point_count(bounds) <= len(corners) + INNER_SAMPLES:
        return every_point(bounds)
    rng, points = random.Random(0), dict.fromkeys([*corners[: MOST_CORNERS - 1], corners[-1]])
    wanted = len(points) + INNER_SAMPLES
    while len(points) < wanted:
        # Mostly small, as those are quick to read.
        point = tuple(min(high, low + int((high - low + 2) ** rng.random()) - 1) for low, high in bounds)
        after = tuple(min(high, size + 1) for size, (_, high) in zip(point, bounds, strict=True))
        points |= dict.fromkeys((point, after))
    return list(points)


def merged(samples: Sequence[Any], fit: Callable[[tuple[int, ...]], Any]) -> Any:
    """One description for samples that differ only in whole numbers, within tuples, lists and dicts."""
    first = samples[0]
    if all(sample == first for sample in samples):
        return first
    if all(type(sample) is int for sample in samples):
        return fit(tuple(samples))
    if all(isinstance(sample, Mapping) and sample.keys() == first.keys() for sample in samples):
        return {key: merged([sample[key] for sample in samples], fit) for key in first}
    if all(isinstance(sample, tuple | list) and len(sample) == len(first) for sample in samples):
        return getattr(first, "_make", tuple)(merged(column, fit) for column in zip(*samples, strict=True))
    raise Mismatch("its form changes with the sizes")


def fitter(points: Sequence[Point], bounds: Bounds) -> Callable[[tuple[int, ...]], Dim]:
    """Gives the polynomial with the fewest terms that has these values at the points."""
    varying = [at for at, (low, high) in enumerate(bounds) if low < high]
    products = [
        indices
        for count in range(MOST_FACTORS + 1)
        for indices in itertools.combinations_with_replacement(varying, count)
    ]
    columns = np.array([[value_of(((1, indices),), point) for indices in products] for point in points], np.float64)

    @functools.cache
    def fit(values: tuple[int, ...]) -> Dim:
        for count in range(1, MOST_TERMS + 1):
            for chosen in map(list, itertools.combinations(range(len(products)), count)):
                factors = np.linalg.lstsq(columns[:, chosen], np.array(values, np.float64))[0]
                terms = tuple((round(factor), products[at]) for factor, at in zip(factors, chosen, strict=True))
                if all(value_of(terms, point) == value for point, value in zip(points, values, strict=True)):
                    return polynomial(terms, bounds)
        raise Mismatch("one of its sizes is no sum of products of the inputs' sizes")

    return fit
