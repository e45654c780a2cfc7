"""What the settings of ONNX's Resize come to: the result's shape, and for each axis the entries that an output reads.

Scales and coordinates are float32, as in ONNX Runtime: 0.7 × 640 has to come to 448, and 4 / 0.8 to 5.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from gputune.core.shapes import Shape
from gputune.core.symbols import Dim, ends, varies

SETTINGS = ("first", "scales", "sizes")  # the inputs after the image, which count as attributes here
LONGEST_TABLE = 2**24
TIE = 1e-6  # so near to the middle between two pixels, a coordinate counts as on it
NEAREST: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5 - TIE),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5 + TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
# Where an output lies among the inputs, as `_places` has it, in C.
PLACES = {
    "align_corners": "{at} * ({old} - 1) / ({new} - 1 + ({new} == 1))",
    "half_pixel": "({at} + 0.5f) / {scale} - 0.5f",
    "pytorch_half_pixel": "(({at} + 0.5f) / {scale} - 0.5f) * ({new} > 1)",
    "tf_half_pixel_for_nn": "({at} + 0.5f) / {scale}",
    "asymmetric": "{at} / {scale}",
}


class Pass(NamedTuple):
    """Each table has a row for each output along the axis."""

    axis: int
    entries: Any
    weights: Any  # None where the one entry is copied
    outside: Any  # where a crop reaches beyond the input; None without a crop


class Computed(NamedTuple):
    """A pass whose sizes vary, so that its kernel has to work out the entries."""

    axis: int
    old: Dim
    new: Dim
    scale: float | None  # None for new / old
    mapping: str
    mode: str
    rule: str  # for the nearest


def resized_shape(settings: Mapping[str, Any], shape: Shape) -> Shape:
    """ONNX's own inference multiplies in float64."""
    sizes, axes = list(shape), _axes(settings, len(shape))
    if scales := _given_scales(settings):
        pairs = zip(scales, (shape[axis] for axis in axes), strict=True)
        new: list[Any] = [_scaled(size, scale) for scale, size in pairs]
    elif (scale := _common_scale(settings, shape)) is not None:
        new = [float(scale * np.float32(int(shape[axis]))) + 0.5 for axis in axes]
    else:
        new = settings["sizes"]
    for axis, size in zip(axes, new, strict=True):
        sizes[axis] = size if varies(size) else int(size)
    return tuple(sizes)


def _scaled(size: Dim, scale: float) -> Dim:
    """A size that varies stays a formula, if a fraction gives what float32 does for all its values."""
    (low, high), ratio = ends(size), Fraction(float(scale)).limit_denominator(1000)
    if varies(size) and scale != 1 and high <= LONGEST_TABLE:
        every = np.arange(low, high + 1)
        if np.array_equal(
            np.floor(np.float32(scale) * np.float32(every)), every * ratio.numerator // ratio.denominator
        ):
            return size * ratio.numerator // ratio.denominator
    return size if scale == 1 else np.float32(scale) * np.float32(int(size))


def passes(settings: Mapping[str, Any], before: Sequence[Dim], after: Sequence[Dim]) -> Iterator[Pass | Computed]:
    """One for each axis that changes."""
    get, axes, is_old = settings.get, _axes(settings, len(before)), settings["opset"] < 11
    mapping = "asymmetric" if is_old else get("coordinate_transformation_mode", "half_pixel")
    scales, crops = _given_scales(settings), mapping == "tf_crop_and_resize"
    if not scales and (common := _common_scale(settings, before)) is not None:
        scales = [common] * len(axes)
    for at, axis in enumerate(axes):
        span = tuple(settings["first"][at :: len(axes)]) if crops and get("first") else (0, 1)
        # Where no size changes, runtimes copy the input whatever the scales.
        if before[axis] == after[axis] and span == (0, 1) and (not scales or scales[at] == 1 or before == after):
            continue
        mode, is_plain = get("mode", "nearest"), not (crops or get("antialias") or get("exclude_outside"))
        if varies(before[axis], after[axis]) and is_plain and mapping in PLACES and mode in TAPS:
            old, new = before[axis], after[axis]
            is_shrunk = is_old and mode == "nearest" and (scales[at] < 1 if scales else new < old)
            rule = ("ceil" if is_shrunk else "floor") if is_old else get("nearest_mode", "round_prefer_floor")
            yield Computed(axis, old, new, scales[at] if scales else None, mapping, mode, rule)
            continue
        old, new = int(before[axis]), int(after[axis])
        if min(old, new) < 1 or max(old, new) > LONGEST_TABLE // 8:
            raise ValueError("an axis that it changes must have between 1 and 2^21 entries")
        scale = np.float32(scales[at] if scales else new / old)
        places = _places(mapping, old, new, scale, span).astype(np.float64)
        outside = (places < 0) | (places > old - 1) if crops else None
        if get("mode", "nearest") == "nearest":
            rule = ("floor" if scale >= 1 else "ceil") if is_old else get("nearest_mode", "round_prefer_floor")
            if rule not in NEAREST:
                raise ValueError(f"it has no nearest_mode {rule!r}")
            yield Pass(axis, NEAREST[rule](places).clip(0, old - 1)[:, None].astype(np.int32), None, outside)
        else:
            yield Pass(axis, *_taps(settings, places, old, float(scale)), outside)


def _axes(settings: Mapping[str, Any], rank: int) -> list[int]:
    return [range(rank)[axis] for axis in settings.get("axes", range(rank))]


def _given_scales(settings: Mapping[str, Any]) -> Any:
    """Before opset 11 they come first, as there is no region."""
    return settings.get("first" if settings["opset"] < 11 else "scales")


def _common_scale(settings: Mapping[str, Any], shape: Sequence[Dim]) -> Any:
    """Where the given sizes are only bounds, and the aspect ratio stays."""
    if (policy := settings.get("keep_aspect_ratio_policy", "stretch")) == "stretch":
        return None
    sizes = zip(settings["sizes"], _axes(settings, len(shape)), strict=True)
    return np.float32((min if policy == "not_larger" else max)(int(size) / int(shape[axis]) for size, axis in sizes))


def _places(mapping: str, old: int, new: int, scale: Any, span: Sequence[float]) -> Any:
    """Where each output lies among the inputs."""
    steps, (first, last) = np.arange(new, dtype=np.float32), map(np.float32, span)
    centred, offset = (steps + 0.5) / scale - 0.5, old / 2 * (1 - new / (scale * old))
    if mapping == "tf_crop_and_resize":
        if new == 1:
            return steps + (first + last) / 2 * (old - 1)
        return first * (old - 1) + steps * (last - first) * (old - 1) / (new - 1)
    known = {
        "align_corners": steps * (old - 1) / max(new - 1, 1),
        "half_pixel": centred,
        "half_pixel_symmetric": np.float32(offset + (steps.astype(np.float64) + 0.5) / scale - 0.5),
        "pytorch_half_pixel": centred * (new > 1),
        "tf_half_pixel_for_nn": (steps + 0.5) / scale,
        "asymmetric": steps / scale,
    }
    if mapping not in known:
        raise ValueError(f"it has no coordinate_transformation_mode {mapping!r}")
    return known[mapping]


def _taps(settings: Mapping[str, Any], places: Any, old: int, scale: float) -> tuple[Any, Any]:
    """The entries that each output reads, and their weights."""
    if (mode := settings.get("mode")) not in ("linear", "cubic"):
        raise ValueError(f"it has no mode {mode!r}")
    shrink = min(scale, 1) if settings.get("antialias") else 1
    reach = int(np.ceil((2 if mode == "cubic" else 1) / shrink))
    if 2 * reach * len(places) > LONGEST_TABLE:
        raise ValueError("its table of weights is past the limit of 2^24 entries")
    entries = np.floor(places)[:, None] + np.arange(1 - reach, reach + 1)
    gap, a = np.abs(entries - places[:, None]) * shrink, settings.get("cubic_coeff_a", -0.75)
    if mode == "linear":
        weights = np.maximum(1 - gap, 0)
    else:
        near, far = ((a + 2) * gap - (a + 3)) * gap**2 + 1, a * (gap - 1) * (gap - 2) ** 2
        weights = np.where(gap <= 1, near, np.where(gap < 2, far, 0))
    if settings.get("exclude_outside"):
        weights *= (entries >= 0) & (entries < old)
    total = weights.sum(1, keepdims=True)
    return entries.clip(0, old - 1).astype(np.int32), weights / np.where(total == 0, 1, total)
