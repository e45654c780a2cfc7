"""Operators that interpolate an image at places which the data gives: GridSample and RoiAlign."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gputune.core.symbols import Dim, same
from gputune.plan.generated.code import Code, Position, Tensor
from gputune.plan.generated.kernel import CHEAP
from gputune.plan.generated.moves import PADDED_PLACES, Lookup, required
from gputune.plan.generated.operator import Call, mapped, operator, require_kind
from gputune.plan.generated.types import wide

MODES = {"bilinear": "linear", "bicubic": "cubic"}  # their names before opset 20
_NEAR, _FAR = "(1.25f * {0} - 2.25f) * {0} * {0} + 1", "((-0.75f * {0} + 3.75f) * {0} - 6) * {0} + 3"
# For each entry that a mode reads, its offset, and its weight as a formula in its distance.
TAPS = {
    "nearest": {0: "1"},
    "linear": {0: "1 - {0}", 1: "1 - {0}"},
    "cubic": {-1: _FAR, 0: _NEAR, 1: _NEAR, 2: _FAR},
}
MIRRORED = "smaller(wrapped({at}, 2 * {size}), wrapped(-1 - {at}, 2 * {size}))"  # about the pixels' outer edges
LARGEST_REGION = 2**16  # in pixels


class _Tap(NamedTuple):
    place: str  # always inside the axis
    weight: str
    counts: str = "true"


def _taps(code: Code, c_type: str, mode: str, at: str, size: Dim, placing: str | None) -> list[_Tap]:
    """Along one axis. `placing` brings an entry inside it; with none, those outside count as zeros."""
    suffix, found = "f" * (c_type == "float"), []
    base = code.let(c_type, f"{'rint' if mode == 'nearest' else 'floor'}{suffix}({at})")
    first = code.index(f"index_t({base} > 1e9f ? 1e9f : {base} > -1e9f ? {base} : -1e9f)")
    for offset, weight in TAPS[mode].items():
        own, distance = code.index(f"{first} + {offset}"), code.let(c_type, f"fabs{suffix}({at} - {base} - ({offset}))")
        place = code.index((placing or PADDED_PLACES["edge"]).format(at=own, size=size))
        found.append(_Tap(place, code.let(c_type, weight.format(distance)), "true" if placing else f"{own} == {place}"))
    return found


def _weighted(code: Code, c_type: str, axes: Sequence[list[_Tap]], read: Callable[..., str], *at: str) -> str:
    if not axes:
        return read(*at)
    values = ((tap, _weighted(code, c_type, axes[1:], read, *at, tap.place)) for tap in axes[0])
    return code.let(c_type, " + ".join(f"({tap.counts} ? {tap.weight} * {value} : 0)" for tap, value in values))


@operator("GridSample")
def _grid_sample(call: Call, x: Tensor, grid: Tensor) -> Tensor:
    require_kind(x, "float")
    mode, sizes, aligns = (
        MODES.get(call.get("mode"), call.get("mode", "linear")),
        x.shape[2:],
        call.get("align_corners"),
    )
    reflecting = PADDED_PLACES["reflect"] if aligns else MIRRORED
    placings = {"zeros": None, "border": PADDED_PLACES["edge"], "reflection": reflecting}
    if mode not in TAPS or (padding := call.get("padding_mode", "zeros")) not in placings:
        raise ValueError("it has no such mode")
    if len(sizes) > 3 or 0 in sizes or not same((grid.shape[0], grid.shape[-1]), (x.shape[0], len(sizes))):
        raise ValueError(f"it cannot sample {list(x.shape)} on a grid of shape {list(grid.shape)}")
    formula = "({0} + 1) / 2 * ({1} - 1)" if aligns else "(({0} + 1) * {1} - 1) / 2"

    def element(code: Code, position: Position) -> str:
        (image, channel, *pixel), axes = code.coordinates(position), []
        for axis, size in enumerate(sizes):
            given = code.value(grid, (image, *pixel, str(len(sizes) - 1 - axis)))
            axes.append(
                _taps(code, x.c_type, mode, code.let(x.c_type, formula.format(given, size)), size, placings[padding])
            )
        return _weighted(code, x.c_type, axes, lambda *at: code.value(x, (image, channel, *at)))

    return Tensor(call.shape, wide(x.dtype), element, (x, grid), CHEAP + 1, rereads=True)


@operator("RoiAlign")
def _roi_align(call: Call, x: Tensor, regions: Tensor, images: Tensor) -> Tensor:
    require_kind(x, "float")
    if call.get("mode", "avg") != "avg":
        raise ValueError("only the mode 'avg' is supported")
    if 0 in x.shape or not same(regions.shape, (*images.shape, 4)):
        raise ValueError(f"it cannot take regions of shape {list(regions.shape)} from {list(x.shape)}")
    usual = "half_pixel" if call.get("opset") >= 16 else "output_half_pixel"
    is_shifted = call.get("coordinate_transformation_mode", usual) == "half_pixel"
    regions = mapped("{0} * {1} - {2}", regions, call.get("spatial_scale", 1.0), 0.5 * is_shifted)
    ratio, real, lookup = call.get("sampling_ratio", 0), x.c_type, Lookup(call, images, x.shape[:1])
    if ratio <= 0:  # the samples follow the region's size
        fits = mapped(f"!(fabs{{f}}({{0}}) > {LARGEST_REGION})", regions, dtype="bool")
        regions = required(regions, fits, f"node {call.name!r} got a region beyond {LARGEST_REGION} pixels")
        regions = mapped("{1} && {0} == {0} ? {0} : 0", regions, fits)

    def element(code: Code, position: Position) -> str:
        (region, channel, *bins), starts, steps, counts = code.coordinates(position), [], [], []
        image = lookup.read(code, [region], x.shape[0])
        for axis, own in enumerate(bins):
            low, high = (code.value(regions, (region, str(side - axis))) for side in (1, 3))
            extent = f"({high} - {low})" if is_shifted else f"larger<{real}>({high} - {low}, 1)"
            size = code.let(real, f"{extent} / {call.shape[2 + axis]}")
            counts.append(code.index(ratio if ratio > 0 else f"larger<index_t>(index_t(ceil(double({size}))), 0)"))
            starts.append(code.let(real, f"{low} + {own} * {size}"))
            steps.append(size)

        def summed(axes: list[list[_Tap]]) -> str:
            if (axis := len(axes)) == 2:
                return _weighted(code, real, axes, lambda *at: code.value(x, (image, channel, *at)))

            def sample(step: str) -> str:
                size = x.shape[2 + axis]
                at = code.let(real, f"{starts[axis]} + ({step} + 0.5f) * {steps[axis]} / {counts[axis]}")
                taps = _taps(code, real, "linear", at, size, PADDED_PLACES["edge"])
                return f"{at} < -1 || {at} > {size} ? 0 : {summed([*axes, taps])}"

            return code.fold(real, "plus", "0", counts[axis], sample)

        return f"{summed([])} / larger<{real}>({real}({counts[0]}) * {counts[1]}, 1)"

    return Tensor(call.shape, wide(x.dtype), element, (x, regions, *lookup.sources), CHEAP + 1, rereads=True)
