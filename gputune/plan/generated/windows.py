"""Operators that combine the elements under a window: the poolings that no tuned kernel serves, and LRN."""

import math
from collections.abc import Callable, Sequence

from gputune.core.shapes import WINDOW_LIMIT
from gputune.graph.operators import Dims
from gputune.graph.windows import window_padding
from gputune.plan.generated.code import Code, Position, Tensor
from gputune.plan.generated.kernel import CHEAP
from gputune.plan.generated.operator import Call, mapped, operator, require_kind, reshaped
from gputune.plan.generated.reductions import neutral
from gputune.plan.generated.types import wide


def _windowed(
    x: Tensor, shape: Dims, window: Sequence[int], places: Sequence[tuple[int, int, int]], combine: str
) -> Tensor:
    """`places` has the stride, dilation and padding before of each of the last axes. Taps outside x are left out."""
    require_kind(x, "float", "int")
    if max([math.prod(window), *(abs(number) for axis in places for number in axis)]) >= WINDOW_LIMIT:
        raise ValueError("its window's area, stride, dilation and padding must be below 2^20")
    kept, dtype = len(shape) - len(window), wide(x.dtype)
    start = neutral(combine, dtype)

    def element(code: Code, position: Position) -> str:
        at = code.coordinates(position)

        def tap(step: str) -> str:
            axes = zip(at[kept:], code.coordinates(Position(tuple(window), step)), places, strict=True)
            seen = [code.index(f"{own} * {stride} + {tap} * {gap} - {pad}") for own, tap, (stride, gap, pad) in axes]
            inside = " && ".join(f"within({own}, {size})" for own, size in zip(seen, x.shape[kept:], strict=True))
            return code.choice(x.c_type, inside, lambda: code.value(x, (*at[:kept], *seen)), lambda: start)

        return code.fold(x.c_type, combine, start, math.prod(window), tap)

    return Tensor(shape, dtype, element, (x,), CHEAP + 1, rereads=True)


def _pooling(call: Call, x: Tensor) -> tuple[list[int], Callable[[Tensor, Dims, Sequence[int], str], Tensor]]:
    window = call.get("kernel_shape")
    strides, gaps = (call.get(name, [1] * len(window)) for name in ("strides", "dilations"))
    pads = window_padding(call.attributes, x.shape[2:], window)
    return pads, lambda x, shape, before, combine: _windowed(
        x, shape, window, list(zip(strides, gaps, before[: len(window)], strict=True)), combine
    )


@operator("MaxPool")
def _max_pool(call: Call, x: Tensor) -> Tensor:
    pads, pool = _pooling(call, x)
    return pool(x, call.shape, pads, "larger")


@operator("AveragePool")
def _average_pool(call: Call, x: Tensor) -> Tensor:
    (pads, pool), sizes = _pooling(call, x), x.shape[2:]
    before = pads
    if call.get("count_include_pad"):  # but not what ceil_mode reaches beyond the padding
        sizes, before = tuple(n + pads[at] + pads[at + len(sizes)] for at, n in enumerate(sizes)), [0] * len(sizes)
        window, strides, gaps = (call.get(name, [1] * len(sizes)) for name in ("kernel_shape", "strides", "dilations"))
        axes = zip(sizes, call.shape[2:], window, strides, gaps, strict=True)
        if any(gap > 1 and (count - 1) * step + (taps - 1) * gap >= size for size, count, taps, step, gap in axes):
            raise ValueError("ONNX and ONNX Runtime disagree on what a dilated window counts beyond the padding")
    counts = pool(Tensor(sizes, "int32", lambda code, at: "1"), call.shape[2:], before, "plus")
    counts.work = 1  # it reads nothing, so it is not worth a launch
    return mapped("{0} / {1}", pool(x, call.shape, pads, "plus"), counts)


@operator("LRN")
def _local_response(call: Call, x: Tensor) -> Tensor:
    require_kind(x, "float")
    size, flat = call.get("size"), reshaped(x, (*x.shape[:2], math.prod(x.shape[2:])))
    if size < 1:
        raise ValueError("its size must be at least 1")
    total = _windowed(mapped("{0} * {0}", flat), flat.shape, [size, 1], [(1, 1, (size - 1) // 2), (1, 1, 0)], "plus")
    settings = call.get("bias", 1.0), call.get("alpha", 1e-4) / size, call.get("beta", 0.75)
    return mapped("{0} / pow{f}({2} + {3} * {1}, {4})", x, reshaped(total, x.shape), *settings)
