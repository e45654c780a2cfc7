"""Einsum, as products of two operands at a time, which run on the tuned kernels."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gputune.core.dtype import DTYPES
from gputune.core.symbols import Dim, same
from gputune.frontend.onnx.expansions.call import Call, expansion
from gputune.graph.builder import Builder


class _Term(NamedTuple):
    name: str
    letters: list[str]  # of its axes. Those of an ellipsis are negative numbers.


@expansion("Einsum")
def _einsum(c: Call, *xs: str) -> str:
    to, sizes = c.to, dict[str, Dim]()
    given, result = _parsed(c.get("equation"), [len(to.graph.shape(x)) for x in xs])
    for x, letters in zip(xs, given, strict=True):
        for letter, size in zip(letters, to.graph.shape(x), strict=True):
            if sizes.setdefault(letter, size) == 1:
                sizes[letter] = size
            elif size != 1 and not same(size, sizes[letter]):
                raise ValueError(f"its axis {letter!r} has the sizes {sizes[letter]!r} and {size!r}")
    term, *rest = (_distinct(to, _Term(*each), sizes) for each in zip(xs, given, strict=True))
    while rest:
        other = rest.pop(0)
        later = {*result, *(letter for each in rest for letter in each.letters)}
        a, b = _summed(to, term, later | {*other.letters}), _summed(to, other, later | {*term.letters})
        term = _product(to, *((b, a) if to.graph.is_weight(a.name) else (a, b)), later, sizes)
    return _arranged(to, _summed(to, term, set(result)), [[letter] for letter in result], sizes)


def _parsed(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    def letters(text: str, hidden: int) -> list[str]:
        before, dots, after = text.partition("...")
        return [*before, *map(str, range(-hidden if dots else 0, 0)), *after]

    term = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
    if not (match := re.fullmatch(rf"({term}(?:,{term})*)(?:->({term}))?", equation.replace(" ", ""))):
        raise ValueError(f"it cannot read the equation {equation!r}")
    texts = match[1].split(",")
    hidden = [rank - len(text.replace("...", "")) for text, rank in zip(texts, ranks, strict=True)]
    once = "".join(sorted(letter for letter in match[1] if letter.isalpha() and match[1].count(letter) == 1))
    return list(map(letters, texts, hidden)), letters("..." + once if match[2] is None else match[2], max(hidden))


def _distinct(to: Builder, term: _Term, sizes: Mapping[str, Dim]) -> _Term:
    """Without the axes that broadcast, and with the diagonal of those that share a letter."""
    letters = [letter for letter, size in zip(term.letters, to.graph.shape(term.name), strict=True) if size != 1]
    name = to.reshaped(term.name, [sizes[letter] for letter in letters])
    while twice := next((letter for letter in letters if letters.count(letter) > 1), None):
        pair, size = [at for at, letter in enumerate(letters) if letter == twice][:2], sizes[twice]
        others = [at for at in range(len(letters)) if at not in pair]
        letters = [letters[at] for at in others]
        flat = to.reshaped(to.transposed(name, others + pair), [*(sizes[letter] for letter in letters), size * size])
        name = to.emit("Slice", flat, starts=[0], ends=[size * size], axes=[-1], steps=[size + 1])
        letters.append(twice)
    return _Term(name, letters)


def _summed(to: Builder, term: _Term, kept: set[str]) -> _Term:
    axes = [at for at, letter in enumerate(term.letters) if letter not in kept]
    name = to.emit("ReduceSum", term.name, axes=axes, keepdims=0) if axes else term.name
    return _Term(name, [letter for letter in term.letters if letter in kept])


def _arranged(to: Builder, term: _Term, groups: Sequence[Sequence[str]], sizes: Mapping[str, Dim]) -> str:
    """With an axis for each group of letters."""
    own = [[letter for letter in group if letter in term.letters] for group in groups]
    turned = to.transposed(term.name, [term.letters.index(letter) for group in own for letter in group])
    return to.reshaped(turned, [math.prod(sizes[letter] for letter in group) for group in own])


def _product(to: Builder, a: _Term, b: _Term, kept: set[str], sizes: Mapping[str, Dim]) -> _Term:
    batch, depth = ([x for x in a.letters if x in b.letters and (x in kept) == keeps] for keeps in (True, False))
    rows, columns = [x for x in a.letters if x not in b.letters], [x for x in b.letters if x not in a.letters]
    letters, outer = [*batch, *rows, *columns], [[letter] for letter in batch]
    if not depth or to.graph.values[a.name].dtype not in DTYPES:
        apart = [[letter] for letter in letters + depth]
        terms = to.emit("Mul", _arranged(to, a, apart, sizes), _arranged(to, b, apart, sizes))
        return _summed(to, _Term(terms, letters + depth), kept)
    x = _arranged(to, a, [*outer, rows, depth], sizes)
    if not batch and to.graph.is_weight(b.name):
        result = to.emit("Dense", x, _arranged(to, b, [columns, depth], sizes))
    else:
        result = to.emit("MatMul", x, _arranged(to, b, [*outer, depth, columns], sizes))
    return _Term(to.reshaped(result, [sizes[letter] for letter in letters]), letters)
