"""The operators that combine neighbouring elements, on constants: poolings, convolutions, LRN and Resize."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gputune.core.shapes import Shape
from gputune.graph import resizing
from gputune.graph.convolutions import cropping
from gputune.graph.windows import window_padding


def _taps(settings: Any, window: Sequence[int], pads: Sequence[int], dense: Shape, spaced: Shape) -> Iterator[Any]:
    """Each tap that touches the `spaced` image, with the parts of both images that it connects."""
    steps, gaps = (settings.get(name, [1] * len(window)) for name in ("strides", "dilations"))
    for tap in np.ndindex(*window):
        parts = []
        for own, step, gap, pad, count, size in zip(tap, steps, gaps, pads[: len(tap)], dense, spaced, strict=True):
            shift = own * gap - pad
            first, end = max(0, -(shift // step)), min(count, -((shift - size) // step))
            parts.append((slice(first, end), slice(first * step + shift, (end - 1) * step + shift + 1, step)))
        if all(part.start < part.stop for part, _ in parts):
            yield ((..., *index) for index in (tap, *zip(*parts, strict=True)))


def _pooled(settings: Any, shape: Shape, x: Any, pads: Sequence[int], combine: Any, start: Any) -> Any:
    y = np.full(shape, start, x.dtype)
    for _, there, here in _taps(settings, settings["kernel_shape"], pads, shape[2:], x.shape[2:]):
        y[there] = combine(y[there], x[here])
    return y


def _max_pool(settings: Any, shape: Shape, x: Any) -> Any:
    pads = window_padding(settings, x.shape[2:], settings["kernel_shape"])
    return _pooled(settings, shape, x, pads, np.maximum, -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min)


def _average_pool(settings: Any, shape: Shape, x: Any) -> Any:
    sizes = x.shape[2:]
    pads = before = window_padding(settings, sizes, settings["kernel_shape"])
    if settings.get("count_include_pad"):  # but not what ceil_mode reaches beyond the padding
        sizes, before = [n + pads[at] + pads[at + len(sizes)] for at, n in enumerate(sizes)], [0] * len(sizes)
    counts = _pooled(settings, (1, 1, *shape[2:]), np.broadcast_to(1, (1, 1, *sizes)), before, np.add, 0)
    return _pooled(settings, shape, x, pads, np.add, 0) / counts


def _local_response(settings: Any, shape: Shape, x: Any) -> Any:
    size, rest = settings["size"], x.ndim - 2
    window, pads = {"kernel_shape": [size, *[1] * rest]}, [(size - 1) // 2, *[0] * rest]
    total = _pooled(window, (1, *shape), (x * x)[None], pads, np.add, 0)[0]
    return x / (settings.get("bias", 1.0) + settings.get("alpha", 1e-4) / size * total) ** settings.get("beta", 0.75)


def _convolved(is_transposed: bool, settings: Any, shape: Shape, x: Any, w: Any, bias: Any = None) -> Any:
    groups, window = settings.get("group", 1), w.shape[2:]
    taps: Iterator[Any]
    if is_transposed:
        shape, pads = cropping(settings, x.shape, w.shape)
        taps = ((tap, y, x) for tap, x, y in _taps(settings, window, pads, x.shape[2:], shape[2:]))
    else:
        taps = _taps(settings, window, window_padding(settings, x.shape[2:], window), shape[2:], x.shape[2:])
    y = np.zeros((shape[0], groups, shape[1] // groups, *shape[2:]), x.dtype)
    x, w = x.reshape(len(x), groups, -1, *x.shape[2:]), w.reshape(groups, -1, *w.shape[1:])
    for tap, there, here in taps:
        y[there] += np.einsum("ngc...,gcf->ngf..." if is_transposed else "ngc...,gfc->ngf...", x[here], w[tap])
    return y.reshape(shape) + (0 if bias is None else bias.reshape(-1, *[1] * len(window)))


def _resize(settings: Any, shape: Shape, x: Any, *given: Any) -> Any:
    lists = {key: each.tolist() for key, each in zip(resizing.SETTINGS, given, strict=False) if each is not None}
    y, hidden = x, np.False_
    for each in resizing.passes(settings | lists, x.shape, shape):
        assert isinstance(each, resizing.Pass)
        axis, entries, weights, outside = each
        y, inner = np.take(y, entries, axis), (..., *[None] * (x.ndim - axis - 1))
        y = y.squeeze(axis + 1) if weights is None else (y * weights[inner]).sum(axis + 1, where=weights[inner] != 0)
        hidden = hidden if outside is None else hidden | outside[inner]
    if x.dtype.kind in "iu" and y.dtype.kind == "f":
        y = np.rint(y).clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return np.where(hidden, settings.get("extrapolation_value", 0.0), y) if hidden.any() else y


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "AveragePool": _average_pool,
    "Conv": functools.partial(_convolved, False),
    "ConvTranspose": functools.partial(_convolved, True),
    "LRN": _local_response,
    "MaxPool": _max_pool,
    "Resize": _resize,
}
