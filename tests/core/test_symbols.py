import ctypes
import itertools
import operator
import random
import shutil

import pytest

from gputune.backend.cache import load_library
from gputune.core.ranges import evaluate
from gputune.core.symbols import Limit, Scope, TooManyParts, around, ends, formula, same, throughout

BOUNDS = ((1, 9), (2, 14))
POINTS = list(itertools.product(*(range(low, high + 1) for low, high in BOUNDS)))
OPERATIONS = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max)


def program(seed, operations=OPERATIONS):
    """Arithmetic on two sizes, which runs on numbers and on symbols alike."""

    def run(a, b):
        rng, values = random.Random(seed), [a, b]
        for _ in range(4):
            operation = rng.choice(operations)
            divisors = (a, b, 3, -4) if operation in (operator.floordiv, operator.mod) else (*values, 5, -2)
            values.append(operation(values[-1], rng.choice(divisors)))
        return values[-1]

    return run


def at(size, point):
    return evaluate(formula(size), {"size0": point[0], "size1": point[1]})


@pytest.mark.parametrize("seed", range(40))
def test_a_result_is_right_wherever_its_guards_hold(seed):
    run, hint = program(seed), random.Random(seed).choice(POINTS)
    scope, size = around("ab", BOUNDS, hint, lambda scope: run(*scope.sizes))
    held = [point for point in POINTS if scope.holds(point)]
    assert hint in held and [at(size, point) for point in held] == [run(*point) for point in held]
    assert all(ends(size)[0] <= at(size, point) <= ends(size)[1] for point in held)


def test_c_evaluates_the_same_expressions():
    runs, sizes = [program(seed, OPERATIONS[:5]) for seed in range(40)], Scope("ab", BOUNDS).sizes
    cases = "".join(f"case {number}: return {run(*sizes)};" for number, run in enumerate(runs))
    source = f"int value(int number, int size0, int size1) {{ switch (number) {{ {cases} }} return 0; }}"
    value = load_library([shutil.which("gcc")], source, ".c").value
    value.restype = ctypes.c_int
    assert all(value(number, *point) == run(*point) for number, run in enumerate(runs) for point in POINTS)


def test_the_parts_cover_a_range_once_and_need_no_guards():
    def work(scope):
        return scope.box, min(scope.sizes[1], 6) * (2 if same(scope.sizes[0], 4) else 3)

    parts = throughout("ab", BOUNDS, work)
    for point in POINTS:
        [size] = [size for box, size in parts if Scope("ab", box).holds(point)]
        assert at(size, point) == min(point[1], 6) * (2 if point[0] == 4 else 3)


@pytest.mark.parametrize(
    ("work", "cause"), [(int, "one value of n"), (lambda n: n % 2 == 0, r"whether .*floor\(n/2\)")]
)
def test_a_range_that_falls_into_too_many_parts_is_refused_with_the_cause(work, cause):
    assert len(throughout("n", ((2, 17),), lambda scope: work(*scope.sizes))) == 16
    with pytest.raises(TooManyParts, match=cause):
        throughout("n", ((2, 99),), lambda scope: work(*scope.sizes))


@pytest.mark.parametrize("seed", range(20))
def test_the_parts_under_a_limit_are_right_wherever_it_holds(seed):
    def work(scope):
        assert sum(scope.hint.values()) <= 14 and sum(scope.sizes) <= 14
        return scope.box, run(*scope.sizes) + min(scope.sizes[1], 6)

    run = program(seed, OPERATIONS[:4])
    parts = throughout("ab", BOUNDS, work, Limit(0, 1, 14))
    for point in (point for point in POINTS if sum(point) <= 14):
        [size] = [size for box, size in parts if Scope("ab", box).holds(point)]
        assert ends(size)[0] <= at(size, point) == run(*point) + min(point[1], 6) <= ends(size)[1]
