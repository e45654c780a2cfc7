"""Decoders with past keys and values: which inputs those are, and how the lengths follow from one another."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gputune.core.errors import InputError
from gputune.core.ranges import Range, lowest
from gputune.core.shapes import Shape
from gputune.core.symbols import Dim, Limit
from gputune.frontend.input_sizes import InputSizes
from gputune.graph.operators import Dims, replaced

Symbols = Mapping[str, Sequence[str]]  # of each axis of the inputs and outputs; "" where it has none
TOKENS = -2  # a cache's axis of them
FIRST_TOTAL = 64  # the tokens that the first plan for a growing past serves


def caches_of(graph: Any, symbols: Symbols) -> dict[str, str]:
    """The inputs whose data only goes into a Concat that gives an output with more tokens; and those outputs."""
    readers: dict[str, list[Any]] = {value.name: [] for value in graph.input}
    for node in graph.node:
        for name in node.input if node.op_type != "Shape" else ():
            readers.get(name, []).append(node)
    outputs, found = {value.name for value in graph.output}, {}
    for name, nodes in readers.items():
        if len(nodes) != 1 or len(axes := symbols[name]) < 3 or not axes[TOKENS] or name in outputs:
            continue
        node, along = nodes[0], [attribute.i % len(axes) for attribute in nodes[0].attribute]
        is_extended = (node.op_type, node.input[:-1], along) == ("Concat", [name], [len(axes) + TOKENS])
        if is_extended and node.output[0] in outputs:
            found[name] = node.output[0]
    return found


class Decoder(NamedTuple):
    caches: Mapping[str, str]
    tokens: str  # the input whose first two axes are the batch and the new tokens
    masks: Sequence[str]  # the inputs whose last axis spans the past and the new tokens

    @classmethod
    def found(cls, caches: Mapping[str, str], inputs: Sequence[str], symbols: Symbols) -> "Decoder | None":
        """A mask has the symbol of the outputs' length, or one such as "past + 1", whatever it adds."""
        if len(pasts := {symbols[name][TOKENS] for name in caches}) != 1:
            return None
        [past], totals = pasts, {symbol for name in caches.values() for symbol in symbols[name][TOKENS:-1] if symbol}
        lasts = {name: symbols[name][-1] for name in inputs if name not in caches and len(symbols[name]) > 1}
        masks = [name for name, last in lasts.items() if last != past and (last in totals or past in last)]
        others = [name for name in lasts if name not in masks]
        return cls(caches, others[0], masks) if masks and others else None

    def past(self, shapes: Mapping[str, Dims]) -> Dim:
        return shapes[self.masks[0]][-1] - shapes[self.tokens][1]

    def widened(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        """With a Range of pasts around that of these shapes, so that one plan serves many tokens."""
        past, new = shapes[min(self.caches)][TOKENS], shapes[self.tokens][1]
        if wrong := [name for name in self.masks if shapes[name][-1] != past + new]:
            raise InputError(f"{wrong[0]!r} must span the {past} past and {new} new tokens, not {shapes[wrong[0]][-1]}")
        most = max(FIRST_TOTAL, 1 << (past + new - 1).bit_length())
        span = Range(max(1, most // 2 + 1 - new) if most > FIRST_TOTAL else 1, most - new) if past else 0
        wide = {name: shape for name, shape in shapes.items() if name not in self.masks}
        return wide | {name: replaced(shapes[name], TOKENS, span) for name in self.caches}


class DecoderSizes(InputSizes):
    """With a `cache_length`, the caches are the last inputs and have that length, and the past is the last size."""

    def __init__(
        self, decoder: Decoder, shapes: Mapping[str, Shape], symbols: Symbols, cache_length: int | None
    ) -> None:
        self.decoder, self.cache_length = decoder, cache_length
        settled = {name: replaced(shapes[name], -1, 1) for name in decoder.masks}
        if not cache_length:
            super().__init__({**shapes, **settled}, symbols)
            return
        if int(new := shapes[decoder.tokens][1]) > cache_length:
            raise InputError(f"{decoder.tokens!r} has up to {int(new)} tokens, but cache_length is {cache_length}")
        settled |= {name: replaced(shapes[name], TOKENS, cache_length) for name in decoder.caches}
        super().__init__({name: shapes[name] for name in shapes if name not in decoder.caches} | settled, symbols)
        if (axis := self._axes.get((decoder.tokens, 1))) is not None:
            self.limit = Limit(axis, len(self.bounds), cache_length)
        self.labels.append(symbols[min(decoder.caches)][TOKENS])
        self.bounds += ((0, cache_length - lowest(new)),)

    def shapes(self, sizes: Sequence[Any]) -> dict[str, Dims]:
        shapes, decoder = super().shapes(sizes), self.decoder
        past = sizes[-1] if self.cache_length else shapes[min(decoder.caches)][TOKENS]
        return shapes | {name: replaced(shapes[name], -1, past + shapes[decoder.tokens][1]) for name in decoder.masks}
