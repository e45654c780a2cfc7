"""Inputs on which a wrong attention kernel shows, however many keys there are to hide among."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from gputune.core.sampling import VALUES, Sampler, broadcast_positions, normal_values, positions
from gputune.core.workload import Array, CheckInputs, CheckValues

if TYPE_CHECKING:
    from gputune.templates.ops.attention.operator import Attention


def check_inputs(layer: "Attention", rng: np.random.Generator) -> Iterator[CheckInputs]:
    """The last is ordinary, as it is timed and also given to PyTorch."""
    yield CheckInputs(_equal_weights(layer, rng), integers=True)
    yield CheckInputs(_aimed_queries(layer, rng))
    q, k = (_amplitude(layer) * rng.standard_normal(shape, np.float32) for shape in (layer.query, layer.key))
    v, mask = _values(layer, rng), _mild_mask(layer, rng, kept=0)
    if layer.element.is_scalable:
        yield CheckInputs(_arranged(layer, *_out_of_range(layer, q, k), v, mask))
    yield CheckInputs(_arranged(layer, q, k, v, mask))


def check_values(layer: "Attention", rng: np.random.Generator) -> CheckValues:
    """The scores spread so widely that a few keys decide each output. One buffer may hold the values too."""
    largest, half = 3 * _amplitude(layer), rng.random(VALUES // 2)
    mask = rng.random(VALUES) < 0.8 if layer.mask_kind == "boolean" else normal_values(rng)
    arrays = {name: mask if name == "mask" else largest * np.concatenate([half, -half]) for name in layer.input_shapes}
    return CheckValues(arrays | {"length": np.full(VALUES, layer.keys * 2 // 3 + 1)}, largest)


def sample(layer: "Attention", sampler: Sampler) -> tuple[Array, Array]:
    """A few queries of a few heads, as a small layer with one mask for all that hides a key."""
    batch, heads = (sampler.choose(size, 2 * layer.keys * layer.size, 3) for size in (layer.batch, layer.heads))
    queries, keys = sampler.choose(layer.queries, len(batch) * len(heads) * layer.keys), np.arange(layer.keys)

    def places(shape: tuple[int, ...], by_rows: bool, heads: Array, rows: Array) -> Array:
        if by_rows:
            return positions((*shape[:2], shape[2] // layer.size, layer.size), batch, rows, heads).swapaxes(1, 2)
        return positions(shape, batch, heads, rows)

    def read(name: str, joined_at: int, heads: Array, rows: Array) -> Array:
        name, heads = ("qkv", joined_at + heads) if layer.layout == "joined" else (name, heads)
        return sampler.read(name, places(layer.shapes[name], layer.layout != "heads", heads, rows))

    key_heads = heads // (layer.heads // layer.key_heads)
    q = read("q", 0, heads, queries)
    k, v = (read(name, layer.heads + at * layer.key_heads, key_heads, keys) for at, name in enumerate("kv"))
    mask = np.where(layer.causal & (keys > queries[:, None]), -np.inf, 0)
    if layer.mask:
        scores = (*layer.query[:3], layer.keys)
        given = sampler.read("mask", broadcast_positions(layer.mask, scores, positions(scores, batch, heads, queries)))
        mask = mask + (given if layer.mask_kind != "boolean" else np.where(given, 0, -np.inf))
    if layer.reads_length:
        mask = mask + np.where(keys < sampler.read("length", np.arange(1)), 0, -np.inf)
    plain = replace(layer, causal=False, mask=None, reads_length=False, layout="heads", merged=False)
    small = replace(plain, query=q.shape, key=k.shape, mask=mask.shape, mask_kind="added")
    return places(layer.output, layer.merged, heads, queries), small.reference({"q": q, "k": k, "v": v, "mask": mask})


def _equal_weights(layer: "Attention", rng: np.random.Generator) -> dict[str, Array]:
    """Every weight is 0 or 1, so sums are exact. The values cancel in turn, so one key more or less stands out."""
    totals = 16 * rng.integers(1, 4, layer.key, np.int8).astype(np.float32)
    totals[:, :, 1::2] *= -1
    v, mask = np.diff(totals, axis=2, prepend=np.float32(0)), None
    if layer.mask:
        mask = rng.random(layer.mask, np.float32) < 0.7
        rows = mask.reshape(-1, mask.shape[3])
        rows[0, -1] = True
        rows[2::5] = False
        rows[3::5, : rows.shape[1] // 2] = False  # whole tiles come before the first key that counts
        if layer.mask_kind != "boolean":
            lowest = np.float32(ml_dtypes.finfo(layer.dtype_of("mask")).min)  # type: ignore[no-untyped-call]
            mask = np.where(mask, np.float32(0), np.where(rng.random(layer.mask) < 0.5, lowest, np.float32(-np.inf)))
            mask.reshape(rows.shape)[2::10] = -np.inf
    return _arranged(layer, np.zeros(layer.query, np.float32), rng.standard_normal(layer.key, np.float32), v, mask)


def _aimed_queries(layer: "Attention", rng: np.random.Generator) -> dict[str, Array]:
    """Each query gives one key more weight than all others: the last that it sees, the one after that, or any."""
    k = rng.integers(0, 2, layer.key, np.int8).astype(np.float32) * 2 - 1
    last = np.arange(layer.queries) if layer.causal else layer.keys - 1
    kinds = np.arange(math.prod(layer.query[:3])).reshape(layer.query[:3]) % 5
    aims = np.where(kinds < 2, last + kinds, rng.random(kinds.shape) * (last + 1)).astype(np.intp)
    aims = np.minimum(aims, layer.keys - 1).reshape(layer.batch, layer.key_heads, -1, 1)
    strength = math.copysign(math.log(layer.keys) + 2, layer.factor) / math.sqrt(layer.size)
    q = (
        strength * np.take_along_axis(k, aims, 2).reshape(layer.query)
        + rng.standard_normal(layer.query, np.float32) / 4
    )
    amplitude = _amplitude(layer)
    return _arranged(layer, amplitude * q, amplitude * k, _values(layer, rng), _mild_mask(layer, rng, kept=-1))


def _out_of_range(layer: "Attention", q: Array, k: Array) -> tuple[Array, Array]:
    """Far outside float16's range, with the same scores. One head spans more than it has, and another holds a NaN."""
    q, k = q * np.float32(2.0**20), k * np.float32(2.0**-20)
    q[-1, -1, 0, 0], k[-1, -1, :, 0] = 2.0**70, 0
    if layer.batch * layer.heads > 1:
        q[0, 0, -1, -1] = np.nan
    return q, k


def _amplitude(layer: "Attention") -> float:
    """Of queries and keys whose scores have unit variance, as far as the number formats allow."""
    gain = abs(layer.factor) * math.sqrt(layer.size)
    return 0 if gain > 2**90 else 1 / math.sqrt(max(gain, 2**-16))


def _values(layer: "Attention", rng: np.random.Generator) -> Array:
    """They lie within ±1, which the tolerance counts on."""
    return 2 * rng.random(layer.key, np.float32) - 1


def _mild_mask(layer: "Attention", rng: np.random.Generator, kept: int) -> Array | None:
    if layer.mask is None:
        return None
    if layer.mask_kind != "boolean":
        return rng.standard_normal(layer.mask, np.float32)
    mask = rng.random(layer.mask, np.float32) < 0.8
    mask[..., kept] = True
    return mask


def _arranged(layer: "Attention", q: Array, k: Array, v: Array, mask: Array | None) -> dict[str, Array]:
    arrays = {"q": q, "k": k, "v": v}
    if layer.layout != "heads":
        arrays = {name: array.swapaxes(1, 2).reshape(layer.batch, array.shape[2], -1) for name, array in arrays.items()}
    if layer.layout == "joined":
        arrays = {"qkv": np.concatenate(list(arrays.values()), axis=2)}
    return arrays if mask is None else arrays | {"mask": mask}
