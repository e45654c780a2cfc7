"""Conv2d, and its variants that are an implicit GEMM on the main loop."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gputune.core.analytic import Work
from gputune.core.dtype import FLOAT32
from gputune.core.errors import InputError, whole_number
from gputune.core.kernel import Buffer, Kernel
from gputune.core.sampling import Sampler, positions
from gputune.core.shapes import Shape, filter_shape, image_shape
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.core.workload import Array, VendorCall
from gputune.templates.cores import CORES
from gputune.templates.cores.core import Core
from gputune.templates.cores.extents import Lines
from gputune.templates.cores.gemm import Gemm
from gputune.templates.cores.product import Operand, Product
from gputune.templates.cores.tensor import MMA, VOLTA
from gputune.templates.cores.tiling import Tiling
from gputune.templates.ops.conv2d.depthwise import Depthwise
from gputune.templates.ops.conv2d.first_layer import FirstLayer
from gputune.templates.ops.conv2d.stem import Stem
from gputune.templates.ops.conv2d.winograd import Winograd
from gputune.templates.ops.conv2d.winograd_fused import FusedWinograd
from gputune.templates.shrink import smaller_size
from gputune.templates.source import flat_launch, flat_work, spilled_to_memory
from gputune.templates.variant import Rule, Variant, widest
from gputune.templates.weighted import Weighted
from gputune.templates.windows import Windowed, build_window_kernel

SIDES = ("height", "width")


@dataclass(frozen=True, init=False)
class Conv2d(Windowed, Weighted):
    """Cross-correlation. NCHW goes with OIHW weights, and NHWC with HWIO.

    `padding` is p, (ph, pw) or (top, left, bottom, right).
    """

    op = "conv2d"
    vendor_library = "cudnn"
    where_ranges = "only for its batch, and in NHWC for its height and width"
    input: Shape
    weight: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    layout: str
    dtype: str
    bias: bool
    residual: bool
    activation: str | None
    precision: str | None = None

    def __init__(
        self,
        input: Iterable[int],
        weight: Iterable[int],
        stride: int | Iterable[int] = 1,
        padding: int | Iterable[int] = 0,
        dilation: int | Iterable[int] = 1,
        groups: int = 1,
        layout: str = "NCHW",
        dtype: str = "float32",
        bias: bool = False,
        residual: bool = False,
        activation: str | None = None,
        precision: str | None = None,
    ) -> None:
        self._set_geometry(stride, padding, dilation, layout)
        self._set(groups=whole_number("groups", groups, 1))
        self._set(input=input, weight=weight, dtype=dtype, bias=bias, residual=residual, activation=activation)
        self._set(precision=precision)
        self.__post_init__()

    def _check(self) -> None:
        weight_layout = "HWIO" if self.channels_last else "OIHW"
        given = f"input {list(self.input)} ({self.layout}) and weight {list(self.weight)} ({weight_layout})"
        if len(self.input) != 4 or len(self.weight) != 4:
            raise InputError(f"conv2d needs two shapes of 4 axes, not {given}")
        if self.channels != self.group_channels * self.groups:
            raise InputError(
                f"conv2d of {given}: the input has {self.channels} channels, "
                f"but the weight takes {self.group_channels} in each of {self.groups} groups"
            )
        if self.filters % self.groups:
            raise InputError(f"conv2d of {given}: {self.filters} filters do not divide into {self.groups} groups")
        self._check_geometry(given)

    @property
    def group_channels(self) -> int:
        return self.weight[2 if self.channels_last else 1]

    @property
    def filters(self) -> int:
        return self.weight[3 if self.channels_last else 0]

    @property
    def window(self) -> Shape:
        return self.weight[:2] if self.channels_last else self.weight[2:]

    @property
    def depth(self) -> int:
        return self.group_channels * math.prod(self.window)

    @property
    def depth_axes(self) -> tuple[int, int]:
        return (3, 2) if self.channels_last else (1, 1)

    @property
    def scaled_rows(self) -> int:
        return self.batch

    @property
    def may_spread_nan(self) -> bool:
        return self.element is FLOAT32  # as Winograd does

    def free_sizes(self) -> dict[str, int]:
        """In NHWC, wide accesses run along the channels, so they suit any image."""
        return super().free_sizes() | dict(zip(SIDES if self.channels_last else (), self.input_size, strict=False))

    def least_sizes(self) -> dict[str, int]:
        spans = [(taps - 1) * gap + 1 for taps, gap in zip(self.window, self.dilation, strict=True)]
        least = {name: max(1, spans[at] - sum(self.padding[at::2])) for at, name in enumerate(SIDES)}
        return {name: least.get(name, 1) for name in self.free_sizes()}

    def with_sizes(self, sizes: Mapping[str, int]) -> "Conv2d":
        image = tuple(sizes.get(name, size) for name, size in zip(SIDES, self.input_size, strict=True))
        return replace(self, input=image_shape(self.layout, sizes["batch"], self.channels, image))

    def variants(self, target: Target) -> Sequence[Variant]:
        if self.image_varies:  # a scaled product's scan has the image's size compiled in
            plain = [ImplicitGemm(self, target, core) for core in CORES if not core.scales(self.operand_type)]
            return [Depthwise(self, target), *plain]
        gemms = [gemm(self, target, core) for gemm in (ImplicitGemm, RepackedGemm) for core in CORES]
        turned = [TurnedGemm(self, target, core) for core in (VOLTA, MMA)]
        winograds = [kind(self, target, tile) for kind in (Winograd, FusedWinograd) for tile in (2, 4)]
        stems = [Stem(self, target, core) for core in (VOLTA, MMA)]
        return [Depthwise(self, target), *stems, *gemms, *turned, FirstLayer(self, target), *winograds]

    def operate(self, x: Array, w: Array) -> Array:
        x, w = x.transpose(self.pytorch_axes("x")), w.transpose(self.pytorch_axes("w"))
        w, pixels = w.reshape(self.groups, -1, self.group_channels, math.prod(self.window)), math.prod(self.output_size)
        result = np.zeros((self.batch, self.groups, w.shape[1], pixels), x.dtype)
        for tap, seen in enumerate(self.taps(x)):
            result += np.ascontiguousarray(w[..., tap]) @ seen.reshape(self.batch, self.groups, -1, pixels)
        images = result.reshape(self.batch, self.filters, *self.output_size)
        return images.transpose(0, 2, 3, 1) if self.channels_last else images

    def sample(self, sampler: Sampler) -> tuple[Array, Array]:
        groups, each = sampler.choose(self.groups, 16 * self.depth), self.filters // self.groups
        filters = positions((self.groups, each), groups, sampler.choose(each, len(groups) * self.depth)).reshape(-1)
        channels = positions((self.groups, self.group_channels), groups).reshape(-1)
        outputs, x, inside = self.sampled_windows(sampler, channels, filters)
        taps = np.ix_(filters, *map(np.arange, (self.group_channels, *self.window)))
        places = {"w": self.places("w", *taps), "bias": filters, "residual": outputs}
        inputs = {name: sampler.read(name, at) for name, at in places.items() if name in self.input_shapes}
        geometry: dict[str, Any] = {"stride": 1, "padding": 0, "dilation": 1, "groups": len(groups), "layout": "NCHW"}
        small = replace(self, input=x.shape, weight=inputs["w"].shape, **geometry)
        return outputs, small.reference(inputs | {"x": x * inside})

    def smaller(self) -> "Conv2d":
        groups = smaller_size(self.groups, 32)
        channels, filters = smaller_size(self.group_channels, 64), smaller_size(self.filters // self.groups)
        weight = filter_shape(self.layout, groups * filters, channels, self.window)
        return replace(self, input=self.smaller_input(groups * channels), weight=weight, groups=groups)

    def own_settings(self) -> list[str]:
        return [f"g{self.groups}"] if self.groups > 1 else []

    def pytorch_axes(self, buffer: str) -> Shape | None:
        if buffer == "w" and self.channels_last:
            return (3, 2, 0, 1)
        return None if buffer == "bias" else super().pytorch_axes(buffer)

    def vendor_calls(self, torch: Any) -> Iterator[VendorCall]:
        top, left, bottom, right = self.padding
        even, functional = (top, left) == (bottom, right), torch.nn.functional
        settings = (self.stride, (top, left) if even else (0, 0), self.dilation, self.groups)

        def padded(x: Any) -> Any:
            return x if even else functional.pad(x, (left, right, top, bottom))

        def plain(x: Any, w: Any, bias: Any = None, residual: Any = None) -> Any:
            return self.finish(torch, functional.conv2d(padded(x), w, bias, *settings), residual)

        def fused(x: Any, w: Any, bias: Any = None, residual: Any = None) -> Any:
            if residual is None:
                return torch.cudnn_convolution_relu(padded(x), w, bias, *settings)
            return torch.cudnn_convolution_add_relu(padded(x), w, residual, 1.0, bias, *settings)

        yield "conv2d", plain
        if self.activation == "relu":
            yield "fused cudnn_convolution", fused


class ImplicitGemm(Gemm):
    workload: Conv2d
    repacks = turns = False

    @cached_property
    def product(self) -> Product:
        conv = self.workload
        filters, image = conv.filters // conv.groups, math.prod(conv.output_size)
        one_tap = conv.window == (1, 1)
        pointwise = one_tap and conv.stride == (1, 1) and not any(conv.padding)
        hwio = conv.channels_last or self.repacks
        weights = Operand(not hwio, filters if hwio else conv.depth, math.prod(conv.weight))
        index_cost = 0 if pointwise else 2 if one_tap or (hwio and conv.group_channels % 8 == 0) else 14
        windows = Operand(True, conv.group_channels, conv.touched_inputs(), index_cost)
        if conv.channels_last:
            return self.product_of(conv.groups, conv.pixels, filters, conv.depth, windows, weights, filters)
        if not self.turns:
            windows = windows._replace(
                k_major=False, run=image if pointwise else 1, sector_use=1 / min(conv.stride[1], 8)
            )
        return self.product_of(
            conv.groups, filters, conv.pixels, conv.depth, weights, windows, image, rows_follow=conv.groups == 1
        )

    def lines(self) -> tuple[Lines, Lines]:
        """A window takes in many pixels, so a whole image has one scale."""
        conv = self.workload
        images = Lines("x", conv.batch, math.prod(conv.input[1:]))
        if conv.channels_last:
            return images, Lines("w", 1, conv.depth, conv.filters, is_weight=True)
        return Lines("w", conv.filters, conv.depth, is_weight=True), images

    @property
    def turned_run(self) -> int:
        return widest(self.workload.channels, 32 // self.workload.itemsize)

    @property
    def turning_threads(self) -> int:
        conv = self.workload
        return conv.batch * (conv.channels // self.turned_run * math.prod(conv.input_size))

    def render(self, config: Config) -> Kernel:
        conv, loop = self.workload, Tiling(self.product, config)
        x, w = "turned" if self.turns else "x", "packed" if self.repacks else "w"
        launches, buffers = self.launches(loop, (x, w) if conv.channels_last else (w, x))
        if self.turns:
            launches.insert(0, flat_launch(f"{conv.name}_turn", self.turning_threads, ("x", x)))
            buffers.append(Buffer(x, conv.dtype, conv.input, "scratch"))
        if self.repacks:
            launches.insert(0, flat_launch(f"{conv.name}_repack", math.prod(conv.weight), ("w", "packed"), once=True))
            buffers.append(Buffer("packed", conv.dtype, (conv.depth, conv.filters), "packed"))
        switches = self.macros(loop) | {"repack": self.repacks, "turns": self.turns}
        knobs = loop.constants() | {"turned_run": self.turned_run}
        return build_window_kernel(
            conv, "ops/conv2d/gemm.cu", launches, knobs, self.sizes(loop), switches, buffers, self.core.header
        )


class RepackedGemm(ImplicitGemm):
    """Turns OIHW weights into HWIO once, so that a tile lies within one tap and needs no transposing."""

    repacks = True

    @property
    def name(self) -> str:
        return f"{self.core.name}_repacked"

    def applies(self) -> bool:
        return super().applies() and not self.workload.channels_last

    def default(self) -> None:
        return None


class TurnedGemm(RepackedGemm):
    """Turns an NCHW input into NHWC on each call, where the main loop would load it element by element."""

    turns = True

    def __init__(self, workload: Conv2d, target: Target, core: Core) -> None:
        super().__init__(workload, target, core)
        self.repacks = workload.window != (1, 1)

    @property
    def name(self) -> str:
        return f"{self.core.name}_turned"

    def pruning(self) -> list[Rule]:
        plain = ImplicitGemm(self.workload, self.target, self.core).product
        return [lambda block_m: plain.b.run % 4 > 0 and self.workload.group_channels % 8 == 0, *super().pruning()]

    def work(self, config: Config) -> list[Work]:
        conv, run = self.workload, self.turned_run
        nbytes = math.prod(conv.input) * conv.itemsize
        moved = nbytes + spilled_to_memory(nbytes, self.target)
        return [
            flat_work(int(self.turning_threads), 2 * run, conv.itemsize, moved, 30 + 3 * run),
            *super().work(config),
        ]
