"""A dense layer in a decoder's step, with the small operators around it that would each cost a launch."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from gputune.core.dtype import DTYPES
from gputune.core.errors import InputError, one_of
from gputune.core.sampling import VALUES, Sampler, normal_values, positions
from gputune.core.shapes import Shape, format_shape, whole_numbers
from gputune.core.target import Target
from gputune.core.workload import OUTPUT, Array, CheckInputs, CheckValues, Tolerance, VendorCall
from gputune.templates.ops.dense.few_rows import MOST_ROWS
from gputune.templates.ops.dense.gemv import Gemv
from gputune.templates.ops.dense.operator import Dense
from gputune.templates.ops.dense.tensor_gemv import TensorGemv
from gputune.templates.ops.norm import checked_eps
from gputune.templates.shrink import smaller_size
from gputune.templates.variant import Variant

OF_EACH_PART = ("w", "scales", "bias")
CACHES = ("k_cache", "v_cache")
STAGED_BYTES = 2**15  # of normalised inputs, which each block holds

Read = Callable[[str, Array], Array]  # some rows of an input


def most_rows(dtype: str, depth: int, is_normed: bool) -> int:
    row_bytes = depth * DTYPES[dtype].itemsize
    return (0 if row_bytes % 16 else min(MOST_ROWS, STAGED_BYTES // row_bytes)) if is_normed else MOST_ROWS


def _reading(inputs: Mapping[str, Array]) -> Read:
    return lambda name, rows: inputs[name] if len(rows) == len(inputs[name]) else inputs[name][rows]


def _of_no_part(by_buffer: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in by_buffer.items() if not name[-1].isdigit()}


@dataclass(frozen=True)
class Projection(Dense):
    """Dense for a few rows, whose weight is one tensor for each of `weight_parts`: w0, w1 and w2.

    With `eps`, x first goes through an RMS norm with the weight `gain`.
    With `cache_shape`, (heads, length, size), the parts give the queries, keys and values of one token for each row.
    The output is the queries, and the others go into `k_cache` and `v_cache` at `position`, if that lies within them.
    `rotates` first turns the two halves of each query's and key's head by `cos` and `sin`.
    """

    op = "projection"
    where_ranges = "only for its rows and its cache's length"
    header = "ops/dense/projection.cuh"

    _: KW_ONLY
    weight_parts: Shape | None = None
    eps: float | None = None
    cache_shape: Shape | None = None
    rotates: bool = False

    def _check(self) -> None:
        super()._check()
        parts = whole_numbers("weight_parts", self.weight_parts or self.weight[:1], 1)
        cache = self.cache_shape and whole_numbers("cache_shape", self.cache_shape, 1, ranges=True)
        self._set(weight_parts=parts, cache_shape=cache, eps=None if self.eps is None else checked_eps(self.eps))
        self._set(rotates=bool(one_of("rotates", self.rotates, (False, True))))
        if len(self.input) != 2 or self.rows > self.size_limits()["rows"] or self.precision:
            need = f"an input of two axes with at most {self.size_limits()['rows']} rows, and no precision"
        elif len(parts) > 3 or sum(parts) != self.weight[0]:
            need = "up to three parts that add up to its weight's rows"
        elif cache and (len(cache) != 3 or parts[1:] != (cache[0] * cache[2],) * 2 or parts[0] % cache[2]):
            need = "parts for whole heads of queries, and for its cache's keys and values"
        elif cache and (self.gated or self.activation or self.residual):
            need = "no activation or residual beside a cache"
        elif self.rotates and (not cache or cache[2] % 2):
            need = "a cache with an even head size in order to rotate"
        else:
            return
        raise InputError(f"a projection needs {need}")

    @property
    def parts(self) -> Shape:
        return self.weight_parts or ()

    @property
    def head_size(self) -> int:
        return self.cache_shape[2] if self.cache_shape else 1

    @cached_property
    def dense(self) -> Dense:
        """The product alone, on its parts stacked."""
        return Dense(**{field.name: getattr(self, field.name) for field in fields(Dense)})

    @property
    def depth_axes(self) -> None:
        return None

    @property
    def output(self) -> Shape:
        return self.input[0], self.parts[0] if self.cache_shape else self.features

    @property
    def input_shapes(self) -> dict[str, Shape]:
        stacked, rows = self.dense.input_shapes, self.input[0]
        shapes = {"x": self.input}
        for number, part in enumerate(self.parts):
            shapes |= {f"{key}{number}": (part, *stacked[key][1:]) for key in OF_EACH_PART if key in stacked}
        shapes |= {} if self.eps is None else {"gain": (self.depth,)}
        shapes |= {"residual": self.output} if self.residual else {}
        shapes |= dict.fromkeys(("cos", "sin") * self.rotates, (rows, self.head_size))
        if self.cache_shape:
            shapes |= {"position": (1,), **dict.fromkeys(CACHES, (rows, *self.cache_shape))}
        return shapes

    @property
    def in_place(self) -> tuple[str, ...]:
        return CACHES if self.cache_shape else ()

    def dtype_of(self, buffer: str) -> str:
        return "int32" if buffer == "position" else super().dtype_of(buffer.rstrip("012"))

    def elements_read(self) -> int:
        return sum(math.prod(shape) for name, shape in self.input_shapes.items() if name not in CACHES)

    def free_sizes(self) -> dict[str, int]:
        return {"rows": self.input[0]} | ({"keys": self.cache_shape[1]} if self.cache_shape else {})

    def size_limits(self) -> dict[str, int]:
        return {"rows": most_rows(self.dtype, self.depth, self.eps is not None)}

    def with_sizes(self, sizes: Mapping[str, int]) -> "Projection":
        cache = self.cache_shape and (self.cache_shape[0], sizes["keys"], self.head_size)
        return replace(self, input=(sizes["rows"], self.depth), cache_shape=cache)

    def variants(self, target: Target) -> Sequence[Variant]:
        return [TensorGemv(self, target), Gemv(self, target)]

    def reference(self, inputs: Mapping[str, Array]) -> Array:
        return self._columns(_reading(inputs), np.arange(self.weight[0]))[:, : self.output[1]]

    def changes(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        found = {name: inputs[name].copy() for name in self.in_place}
        if found:
            written = self._written(_reading(inputs), np.arange(self.parts[0], self.weight[0]))
            for name, cache in found.items():
                np.put(cache, *written[name])
        return found

    def sample(self, sampler: Sampler) -> tuple[Array, Array]:
        return self.samples(sampler)[OUTPUT]

    def samples(self, sampler: Sampler) -> dict[str, tuple[Array, Array]]:
        def read(name: str, rows: Array) -> Array:
            return sampler.read(name, positions(self.input_shapes[name], rows))

        chosen = sampler.choose(self.features, 2 * self.depth)
        if self.cache_shape:
            lines = np.union1d(chosen, [self.parts[0] - 1, self.parts[0]])
            return self._written(read, np.union1d(lines, self._partners(lines)))
        lines = np.concatenate([chosen, self.features + chosen]) if self.gated else chosen
        return {OUTPUT: (positions(self.output, np.arange(self.rows), chosen), self._columns(read, lines))}

    def _partners(self, lines: Array) -> Array:
        """In the other half of their heads."""
        size = self.head_size
        return np.asarray(lines // size * size + (lines + size // 2) % size)

    def _by_part(self, lines: Array) -> Iterator[tuple[Array, Array]]:
        """For each part: which of these rows of the stacked weight it has, and their numbers in it."""
        for start, end in itertools.pairwise([0, *itertools.accumulate(self.parts)]):
            own = (start <= lines) & (lines < end)
            yield own, lines[own] - start

    def _columns(self, read: Read, lines: Array) -> Array:
        """The results of these rows of the stacked weight, which ascend, and come in whole pairs."""
        rows = np.arange(self.rows)
        inputs = {"x": (x := read("x", rows))}
        if self.eps is not None:
            x = x / np.sqrt((x**2).mean(1, keepdims=True) + self.eps) * read("gain", np.arange(self.depth))
            inputs["x"] = x.astype(self.dtype).astype(x.dtype)
        for key in self.dense.input_shapes.keys() & OF_EACH_PART:
            parts = [read(f"{key}{number}", own) for number, (_, own) in enumerate(self._by_part(lines))]
            inputs[key] = np.concatenate(parts) if parts[1:] else parts[0]
        sums = self.dense.reference(inputs | ({"residual": read("residual", rows)[:, lines]} if self.residual else {}))
        if not self.rotates:
            return sums
        cos, sin = (read(name, rows)[:, lines % self.head_size] for name in ("cos", "sin"))
        others = sums[:, np.searchsorted(lines, partners := self._partners(lines))] * np.sign(lines - partners)
        return np.where(lines < sum(self.parts[:2]), sums * cos + others * sin, sums)

    def _written(self, read: Read, lines: Array) -> dict[str, tuple[Array, Array]]:
        """For the output and the caches: where those results go in the flat buffer, and their values."""
        columns, rows, found = self._columns(read, lines), np.arange(self.rows)[:, None], {}
        position = int(read("position", np.arange(1))[0])
        for name, (own, features) in zip((OUTPUT, *CACHES), self._by_part(lines), strict=True):
            heads, elements = np.divmod(features, self.head_size)
            at: Any = (rows, features) if name == OUTPUT else (rows, heads, position, elements)
            found[name] = np.asarray(np.ravel_multi_index(at, self.shapes[name])), columns[:, own]
        return found

    def check_inputs(self, rng: np.random.Generator) -> Iterator[CheckInputs]:
        """Before a norm, the first has a row so small that `eps` counts, and the second a large one."""
        *_, (stacked, _) = self.dense.check_inputs(rng)
        for number in (1, 2):
            arrays = {name: rng.uniform(-1, 1, shape) for name, shape in _of_no_part(self.input_shapes).items()}
            arrays["x"] = rng.standard_normal(self.input, np.float32)
            for key in stacked.keys() & OF_EACH_PART:
                parts = np.split(stacked[key], np.cumsum(self.parts)[:-1])
                arrays |= {f"{key}{at}": part for at, part in enumerate(parts)}
            if self.eps is not None:
                arrays["x"][-1] *= 2**10 if number == 2 else np.clip(math.sqrt(self.eps), 2**-10, 1)
            if self.cache_shape:
                arrays["position"] = np.array([(self.cache_shape[1] - 1) // number])
            yield CheckInputs(arrays)

    def check_values(self, rng: np.random.Generator) -> CheckValues:
        stacked, arrays = self.dense.check_values(rng).arrays, {}
        for name in self.input_shapes:
            arrays[name] = stacked.get(name.rstrip("012"), np.tanh(normal_values(rng)))
        last = {"position": np.full(VALUES, self.cache_shape[1] - 1)} if self.cache_shape else {}
        return CheckValues(arrays | last)

    def tolerance(self, integers: bool, gain: float) -> Tolerance:
        """A normalised input may round the other way than the reference's."""
        relative, absolute = super().tolerance(False, gain)
        flips = (self.eps is not None) * 16 * self.element.epsilon / math.sqrt(self.depth) * (4 if self.gated else 1)
        return relative, (absolute + flips) * (1 + self.rotates)

    def settings(self) -> list[str]:
        words = [f"parts {format_shape(self.parts)}" * (len(self.parts) > 1), "normed" * (self.eps is not None)]
        words += ["rotates" * self.rotates, f"cache {format_shape(self.cache_shape)}" if self.cache_shape else ""]
        return [*super().settings(), *filter(None, words)]

    def macros(self) -> dict[str, str | bool]:
        numbers, ends = range(len(self.parts)), [*itertools.accumulate(self.parts), self.weight[0]]
        return super().macros() | {
            "projection": True,
            "part_params": " ".join(f"PARAMS_OF({number})" for number in numbers),
            "each_part(a, b, c)": f"parts_of({', '.join('ABC'[: len(numbers)])})",
            "second": f"index_t({ends[0]})",
            "third": f"index_t({ends[1]})",
            "head_size": f"index_t({self.head_size})",
            "normed": self.eps is not None,
            "eps": f"{self.eps or 0:.9e}f",
            "cached": bool(self.cache_shape),
            "rotates": self.rotates,
        }

    @property
    def is_paired(self) -> bool:
        return self.gated or self.rotates

    @property
    def staged_bytes(self) -> int:
        return 0 if self.eps is None else int(self.rows) * (self.depth * self.itemsize + 64)

    def smaller(self) -> "Projection":
        depth = min(self.depth, 512 + self.depth % 512)
        if cache := self.cache_shape:
            cache = min(cache[0], 2), smaller_size(cache[1]), cache[2]
            parts = (min(self.parts[0], 3 * cache[2]), *[cache[0] * cache[2]] * 2)
        else:
            parts = tuple(map(smaller_size, self.parts))
        return replace(
            self, input=(self.rows, depth), weight=(sum(parts), depth), weight_parts=parts, cache_shape=cache
        )

    def vendor_inputs(self, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        """With one weight, to the vendor's advantage."""
        keys = self.dense.input_shapes.keys() & OF_EACH_PART
        stacked = {key: np.concatenate([inputs[f"{key}{at}"] for at in range(len(self.parts))]) for key in keys}
        return _of_no_part(inputs) | {**self.dense.vendor_inputs(stacked)}

    def vendor_calls(self, torch: Any) -> Iterator[VendorCall]:
        _, product = next(self.dense.vendor_calls(torch))

        def call(x: Any, gain: Any = None, cos: Any = None, sin: Any = None, position: Any = None, **rest: Any) -> Any:
            caches = [rest.pop(name) for name in self.in_place]
            y = product(x if gain is None else torch.nn.functional.rms_norm(x, gain.shape, gain, self.eps), **rest)
            if not caches:
                return y
            q, k, v = (part.view(len(x), -1, 1, self.head_size) for part in y.split(self.parts, 1))
            if self.rotates:
                cos, sin, half = cos[:, None, None], sin[:, None, None], self.head_size // 2
                q, k = (each * cos + torch.cat([-each[..., half:], each[..., :half]], -1) * sin for each in (q, k))
            for cache, rows in zip(caches, (k, v), strict=True):
                cache.index_copy_(2, position.long(), rows)
            return q.flatten(1)

        yield "linear, with the operators around it", call
