"""Scaled dot-product attention."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from gputune.core.dtype import FLOAT32
from gputune.core.errors import InputError, one_of, shown
from gputune.core.sampling import Sampler
from gputune.core.shapes import Shape, format_shape, whole_numbers
from gputune.core.target import Target
from gputune.core.workload import Array, CheckInputs, CheckValues, Tolerance, VendorCall, Workload
from gputune.templates.ops.attention import checks
from gputune.templates.ops.attention.mma import Mma
from gputune.templates.ops.attention.simt import Simt
from gputune.templates.ops.attention.split import MOST_QUERIES, Split
from gputune.templates.ops.attention.volta import Volta
from gputune.templates.shrink import smaller_size
from gputune.templates.variant import Variant

LAYOUTS = ("heads", "rows", "joined")
MASK_KINDS = ("boolean", "added", "added_float32")
MAX_HEAD_SIZE = 256
REFERENCE_SCORES = 2**22  # how many the reference holds at a time


@dataclass(frozen=True)
class Attention(Workload):
    """softmax(q · kᵀ × scale + mask) · v. `query` and `key` are (batch, heads, length, size), whatever the layout.

    With the layout "heads", q, k and v have those shapes; with "rows", each is (batch, length, heads × size); and with
    "joined", the one input `qkv` has those three side by side. `merged` writes (batch, length, heads × size).
    With `reads_length`, k and v are a cache, of which only as many keys count as the input `length` says.
    """

    op = "attention"
    where_ranges = "only for its batch and its lengths"
    query: Shape
    key: Shape
    causal: bool = False
    mask: Shape | None = None
    dtype: str = "float32"
    _: KW_ONLY
    mask_kind: str = "boolean"
    scale: float | None = None
    layout: str = "heads"
    merged: bool = False
    reads_length: bool = False

    def _check(self) -> None:
        one_of("mask_kind", self.mask_kind, MASK_KINDS)
        one_of("layout", self.layout, LAYOUTS)
        for name in ("causal", "merged", "reads_length"):
            if not isinstance(value := getattr(self, name), bool | np.bool_):
                raise InputError(f"{name} must be True or False, not {shown(value)}")
            self._set(**{name: bool(value)})
        self._check_shapes()
        self._check_mask()
        self._check_scale()
        if self.reads_length and (not self.mask or self.layout == "joined"):
            raise InputError("attention that reads a length needs a mask, and its keys apart from its queries")

    def _check_shapes(self) -> None:
        query = whole_numbers("the query's shape", self.query, 1, ranges=True)
        key = whole_numbers("the key's shape", self.key, 1, ranges=True)
        joined = self.layout == "joined"
        if len(query) != 4 or len(key) != 4:
            need = "shapes of 4 axes, (batch, heads, length, size)"
        elif query[0] != key[0]:
            need = "one batch size, or one range of them, for queries and keys"
        elif query[3] != key[3]:
            need = "one head size for queries and keys"
        elif query[3] > MAX_HEAD_SIZE:
            need = f"a head size of at most {MAX_HEAD_SIZE}"
        elif query[1] % key[1]:
            need = "a number of key heads that divides the number of query heads"
        elif joined and query[2] != key[2]:
            need = "as many keys as queries in the joined layout"
        else:
            # A range that an input has once is one object, by which `fitted` finds it.
            self._set(query=query, key=(query[0], key[1], query[2] if joined else key[2], key[3]))
            return
        raise InputError(f"attention needs {need}, not {shown(list(query))} and {shown(list(key))}")

    def _check_mask(self) -> None:
        if self.mask is None:
            self._set(mask_kind="boolean")
            return
        given, scores = whole_numbers("the mask's shape", self.mask, 1, ranges=True), (*self.query[:3], self.keys)
        mask = (1,) * (4 - len(given)) + given
        if len(mask) > 4 or any(own not in (1, size) for own, size in zip(mask, scores, strict=True)):
            raise InputError(
                f"the mask {shown(list(given))} does not broadcast to (batch, heads, queries, keys), {list(scores)}"
            )
        self._set(mask=mask)
        if self.dtype_of("mask") == self.dtype:
            self._set(mask_kind="added")

    def _check_scale(self) -> None:
        """It is kept as a float32, and the usual one is None, also where a graph has rounded it to the dtype."""
        scale: Any = self.scale
        if scale is None:
            return
        if isinstance(scale, np.generic):
            scale = scale.item()
        largest = float(np.finfo(np.float32).max)
        if isinstance(scale, bool) or not isinstance(scale, int | float) or not abs(scale) <= largest:
            raise InputError(f"scale must be None or a number that is finite in float32, not {shown(scale)}")
        scale, usual = float(np.float32(scale)) + 0.0, self.size**-0.5
        is_usual = math.isclose(scale, usual, rel_tol=1e-6) or scale == float(np.asarray(usual, self.dtype))
        self._set(scale=None if is_usual else scale)

    @property
    def batch(self) -> int:
        return self.query[0]

    @property
    def heads(self) -> int:
        return self.query[1]

    @property
    def queries(self) -> int:
        return self.query[2]

    @property
    def size(self) -> int:
        return self.query[3]

    @property
    def key_heads(self) -> int:
        return self.key[1]

    @property
    def keys(self) -> int:
        return self.key[2]

    @property
    def factor(self) -> float:
        """The scale, spelt out."""
        return self.size**-0.5 if self.scale is None else self.scale

    @property
    def seen_keys(self) -> int:
        """How many any query sees."""
        return int(min(self.keys, self.queries) if self.causal else self.keys)

    @property
    def pairs(self) -> int:
        """Of a query and a key that it sees, in one head."""
        seen = self.seen_keys
        return int(self.queries) * seen - (seen * (seen - 1) // 2 if self.causal else 0)

    @property
    def mask_itemsize(self) -> int:
        return np.dtype(self.dtype_of("mask")).itemsize

    @property
    def input_shapes(self) -> dict[str, Shape]:
        (batch, heads, queries, size), (_, key_heads, keys, _) = self.query, self.key
        rows = (batch, keys, key_heads * size)
        layouts: dict[str, dict[str, Shape]] = {
            "heads": {"q": self.query, "k": self.key, "v": self.key},
            "rows": {"q": (batch, queries, heads * size), "k": rows, "v": rows},
            "joined": {"qkv": (batch, queries, (heads + 2 * key_heads) * size)},
        }
        masks = {"mask": self.mask} if self.mask else {}
        return layouts[self.layout] | masks | ({"length": (1,)} if self.reads_length else {})

    @property
    def output(self) -> Shape:
        batch, heads, queries, size = self.query
        return (batch, queries, heads * size) if self.merged else self.query

    @property
    def operand_shapes(self) -> list[Shape]:
        return [self.query, self.key]

    def dtype_of(self, buffer: str) -> str:
        mask = {"boolean": "bool", "added": self.dtype, "added_float32": "float32"}[self.mask_kind]
        return {"mask": mask, "length": "int32"}.get(buffer, self.dtype)

    @property
    def flops(self) -> int:
        return int(4 * self.batch * self.heads * self.pairs * self.size)

    def elements_read(self) -> int:
        keys = self.batch * self.key_heads * self.seen_keys * self.size
        return math.prod(self.query) + 2 * keys + self._mask_elements()

    def bytes_read(self) -> int:
        return self.elements_read() * self.itemsize - self._mask_elements() * (self.itemsize - self.mask_itemsize)

    def _mask_elements(self) -> int:
        if self.mask is None:
            return 0
        batch, heads, queries, keys = map(int, self.mask)
        return batch * heads * (self.pairs if queries > 1 and keys > 1 else queries * min(keys, self.seen_keys))

    def sizes(self) -> tuple[int, ...]:
        return int(self.batch * self.heads), int(self.queries), int(self.keys), self.size

    def settings(self) -> list[str]:
        return [
            *(["causal"] if self.causal else []),
            *([f"{self.mask_kind} mask {format_shape(self.mask)}"] if self.mask else []),
            *([] if self.scale is None else [f"scale {self.scale:.7g}"]),
            *([] if self.layout == "heads" else [self.layout]),
            *(["merged"] if self.merged else []),
            *(["reads length"] if self.reads_length else []),
            *super().settings(),
        ]

    def free_sizes(self) -> dict[str, int]:
        keys = {} if self.layout == "joined" else {"keys": self.key[2]}
        return {"queries": self.query[2], **keys, "batch": self.query[0]}

    def with_sizes(self, sizes: Mapping[str, int]) -> "Attention":
        batch, queries = sizes["batch"], sizes["queries"]
        keys = sizes.get("keys", queries)
        full = (batch, self.query[1], queries, keys)
        return replace(
            self,
            query=(batch, self.query[1], queries, self.query[3]),
            key=(batch, self.key[1], keys, self.key[3]),
            mask=self.mask and tuple(1 if own == 1 else size for own, size in zip(self.mask, full, strict=True)),
        )

    def smaller(self) -> "Attention":
        key_heads = min(self.key_heads, 2)
        queries = smaller_size(self.queries, 128)
        keys = smaller_size(self.keys, 128 if self.queries > MOST_QUERIES else 2048)
        query = (min(int(self.batch), 2), key_heads * smaller_size(self.heads // self.key_heads, 4), queries, self.size)
        scores = (*query[:3], keys)
        mask = self.mask and tuple(1 if own == 1 else size for own, size in zip(self.mask, scores, strict=True))
        return replace(self, query=query, key=(query[0], key_heads, keys, self.size), mask=mask)

    def variants(self, target: Target) -> Sequence[Variant]:
        return [variant(self, target) for variant in (Split, Volta, Mma, Simt)]

    def by_heads(self, inputs: Mapping[str, Any]) -> list[Any]:
        """q, k and v as (batch, heads, length, size), from arrays or tensors in its layout."""
        if self.layout == "joined":
            edge, width = self.heads * self.size, self.key_heads * self.size
            qkv = inputs["qkv"]
            parts = [qkv[..., :edge], qkv[..., edge : edge + width], qkv[..., edge + width :]]
        else:
            parts = [inputs[name] for name in "qkv"]
        if self.layout == "heads":
            return parts
        return [part.reshape(*part.shape[:2], -1, self.size).swapaxes(1, 2) for part in parts]

    def in_layout(self, y: Any) -> Any:
        return y.swapaxes(1, 2).reshape(y.shape[0], y.shape[2], -1) if self.merged else y

    def reference(self, inputs: Mapping[str, Array]) -> Array:
        q, k, v = self.by_heads(inputs)
        queries, keys, group = q.shape[2], k.shape[2], self.heads // self.key_heads
        mask = np.broadcast_to(self._whole_mask(inputs), (*q.shape[:3], keys)) if self.mask else None
        y, step = np.empty(q.shape, q.dtype), max(1, REFERENCE_SCORES // keys)
        for batch, head in np.ndindex(q.shape[:2]):
            for first in range(0, queries, step):
                rows = np.arange(first, min(first + step, queries))
                seen = min(keys, rows[-1] + 1) if self.causal else keys
                scores = q[batch, head, rows] @ k[batch, head // group, :seen].T * self.factor
                if mask is not None:
                    own = mask[batch, head, rows, :seen]
                    scores = scores + own if self.mask_kind != "boolean" else np.where(own, scores, -np.inf)
                if self.causal:
                    scores[np.arange(seen) > rows[:, None]] = -np.inf
                highest = scores.max(1, keepdims=True)
                weights = np.exp(scores - np.where(highest == -np.inf, 0, highest))
                total = weights.sum(1, keepdims=True)
                y[batch, head, rows] = weights @ v[batch, head // group, :seen] / np.where(total == 0, 1, total)
        return np.asarray(self.in_layout(y))

    def reference_steps(self) -> int:
        return int(self.batch * self.heads) * math.ceil(self.queries / max(1, REFERENCE_SCORES // self.keys))

    def check_inputs(self, rng: np.random.Generator) -> Iterator[CheckInputs]:
        lengths = itertools.chain([self.keys * 2 // 3 + 1], itertools.repeat(self.keys))
        for (arrays, integers), length in zip(checks.check_inputs(self, rng), lengths, strict=False):
            yield CheckInputs({**arrays, "length": np.array([length])} if self.reads_length else arrays, integers)

    def check_values(self, rng: np.random.Generator) -> CheckValues:
        return checks.check_values(self, rng)

    def sample(self, sampler: Sampler) -> tuple[Array, Array]:
        return checks.sample(self, sampler)

    def tolerance(self, integers: bool, gain: float) -> Tolerance:
        """With exact sums, only the division and the result are rounded. Otherwise each weight may be too."""
        relative = self.element.epsilon + 2 * FLOAT32.epsilon
        if integers:
            return relative, 2.0**-24  # float16's smallest step
        scores, values = (self.summation_error(terms, self.element) for terms in (self.size, self.seen_keys))
        return relative, gain * (self.element.epsilon + 4 * scores + values)

    def vendor_inputs(self, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        """PyTorch takes a mask or `is_causal`, so the mask has to say all."""
        if not self.mask:
            return inputs
        mask = self._whole_mask(inputs)
        mask = self._hiding(mask, np.tri(self.queries, self.keys, dtype=bool)) if self.causal else mask
        return {name: array for name, array in inputs.items() if name != "length"} | {"mask": mask}

    def _whole_mask(self, inputs: Mapping[str, Array]) -> Array:
        mask = inputs["mask"]
        return self._hiding(mask, np.arange(self.keys) < inputs["length"]) if self.reads_length else mask

    def _hiding(self, mask: Array, seen: Array) -> Array:
        return np.where(seen, mask, np.asarray(-np.inf if self.mask_kind != "boolean" else False, mask.dtype))

    def vendor_calls(self, torch: Any) -> Iterator[VendorCall]:
        group = self.heads // self.key_heads

        def call(backend: str | None, repeat: bool, /, **inputs: Any) -> Any:
            q, k, v = self.by_heads(inputs)
            if repeat:
                k, v = (each.repeat_interleave(group, 1) for each in (k, v))
            options = {"is_causal": self.causal and not self.mask, "scale": self.scale}
            if self.factor <= 0:  # PyTorch's fused kernels scale the causal mask's infinities too
                q, options["scale"] = q * self.factor, 1.0
            options |= {"enable_gqa": True} if group > 1 and not repeat else {}
            backends = torch.nn.attention
            mask = inputs["mask"].to(q.dtype) if self.mask_kind == "added_float32" else inputs.get("mask")
            with backends.sdpa_kernel(getattr(backends.SDPBackend, backend)) if backend else contextlib.nullcontext():
                y = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)
            return self.in_layout(y)

        yield "sdpa", functools.partial(call, None, False)
        yield "sdpa math", functools.partial(call, "MATH", False)
        if torch.cuda.is_available():
            # The memory-efficient back end takes no groups.
            yield "sdpa efficient", functools.partial(call, "EFFICIENT_ATTENTION", group > 1)
            if self.element.is_narrow:
                yield "sdpa cudnn", functools.partial(call, "CUDNN_ATTENTION", False)
                if not self.mask:
                    yield "sdpa flash", functools.partial(call, "FLASH_ATTENTION", False)
