"""Chains of operators that lie between the layers of common networks, at real sizes, as ONNX files."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx_models import Builder

import gputune as gt
from gputune.core.kernel import Kernel
from gputune.core.target import Target
from gputune.graph.layer import Layer
from gputune.library.planning import OnnxNetwork, Options
from gputune.plan.plan import Plan
from gputune.templates.built_in import BuiltInKernel

LAST, FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
Chain = Callable[[Any, Callable[..., Any]], str]  # of a Builder, and a function that gives a weight of a shape


def group_norm(net: Any, w: Any, x: str, shape: list[int]) -> str:
    groups = net.InstanceNormalization(net.Reshape(x, [0, 32, -1]), 1 + 0 * w(32), 0 * w(32))
    y = net.Add(net.Mul(net.Reshape(groups, shape), w(shape[1], 1, 1)), w(shape[1], 1, 1))
    return net.Mul(y, net.Sigmoid(y))


def unet_block(net: Any, w: Any) -> str:
    """A skip connection, a residual block with its time step, and the way into and out of a transformer."""
    x = net.Concat("x", "y", axis=1)
    h = net.Conv(group_norm(net, w, x, [2, 640, 64, 64]), w(320, 640, 3, 3), pads=[1] * 4)
    h = group_norm(net, w, net.Add(h, w(2, 320, 1, 1)), [2, 320, 64, 64])
    h = net.Add(net.Conv(h, w(320, 320, 3, 3), pads=[1] * 4), net.Conv(x, w(320, 640, 1, 1)))
    a, b = net.Split(
        net.MatMul(net.Reshape(net.Transpose(h, perm=LAST), [2, -1, 320]), w(320, 2560)), axis=2, outputs=2
    )
    rows = net.MatMul(net.Mul(a, net.Mul(b, net.Add(net.Erf(b), w(1)))), w(1280, 320))
    return net.Add(net.Transpose(net.Reshape(rows, [2, 64, 64, 320]), perm=FIRST), h)


def windows(net: Any, w: Any) -> str:
    rolled = net.Concat(net.Slice("x", [3], [56], [2]), net.Slice("x", [0], [3], [2]), axis=2)
    return net.Transpose(net.Reshape(rolled, [8, 8, 7, 8, 7, 96]), perm=[0, 1, 3, 2, 4, 5])


def rotary(net: Any, w: Any) -> str:
    turned = net.Concat(net.Neg(net.Slice("x", [64], [128], [3])), net.Slice("x", [0], [64], [3]), axis=3)
    return net.Add(net.Mul("x", w(1024, 128)), net.Mul(turned, w(1024, 128)))


def heads(net: Any, w: Any) -> str:
    return net.Transpose("x", perm=[0, 2, 1, 3])


def to_last(net: Any, w: Any) -> str:
    return net.Transpose(net.Tanh("x"), perm=LAST)


def scaled(net: Any, w: Any) -> str:
    return net.HardSwish(net.Mul("x", w(64, 1, 1)))


SIDES = gt.Range(32, 256), gt.Range(32, 250)
# The shape of the inputs x and y, and the chain.
CHAINS: dict[str, tuple[tuple[int, ...], Chain]] = {
    "U-Net block": ((2, 320, 64, 64), unet_block),
    "to NHWC": ((1, 256, 128, 128), to_last),
    "to NHWC, small": ((1, 96, 56, 56), to_last),
    "to NHWC, sizes vary": ((1, 64, *SIDES), to_last),
    "scaled channels, sizes vary": ((1, 64, *SIDES), scaled),
    "heads of 64": ((8, 512, 12, 64), heads),
    "shifted windows": ((8, 56, 56, 96), windows),
    "depth to space": ((1, 256, 128, 128), lambda net, w: net.DepthToSpace("x", blocksize=2, mode="CRD")),
    "one long sum": ((1, 2**23), lambda net, w: net.ReduceL2("x", axes=[1])),
    "columns": ((8192, 768), lambda net, w: net.ReduceMean("x", axes=[0])),
    "channels last norm": (
        (1, 128, 128, 256),
        lambda net, w: net.ReduceL2(net.Transpose("x", perm=FIRST), axes=[2, 3]),
    ),
    # Nothing was designed for the rest.
    "heads of 40": ((2, 4096, 8, 40), heads),
    "rotary": ((1, 32, 1024, 128), rotary),
    "nearest ×2": ((2, 640, 32, 32), lambda net, w: net.Resize("x", "", np.float32([1, 1, 2, 2]))),
    "reflecting pad": ((1, 64, 256, 256), lambda net, w: net.Pad("x", [0, 0, 1, 1] * 2, mode="reflect")),
    "7×7 to NHWC": ((32, 2048, 7, 7), to_last),
    "RGB to NCHW": ((1, 1080, 1920, 3), lambda net, w: net.Transpose(net.Mul("x", w(3)), perm=FIRST)),
    "detector's head": ((8, 3, 85, 6400), lambda net, w: net.Sigmoid(net.Transpose("x", perm=[0, 1, 3, 2]))),
    "softmax over classes": ((1, 21, 512, 512), lambda net, w: net.Softmax("x", axis=1)),
    "every other pixel": ((1, 64, 320, 320), lambda net, w: net.Slice("x", [0, 0], [320, 320], [2, 3], [2, 2])),
    "short rows": ((65536, 96), lambda net, w: net.ReduceL2("x", axes=[1])),
}


class Defaults:
    """Gives each layer its default kernel, and compiles nothing."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def kernels(self, graph: Any, steps: Any) -> dict[Layer, dict[str, Kernel]]:
        layers = {step: BuiltInKernel(step.workload(graph), self.target) for step in steps if isinstance(step, Layer)}
        return {step: {own.workload.name: own.render(own.default())} for step, own in layers.items()}


def planned(name: str, dtype: str, folder: Path, target: Target) -> Plan:
    shape, chain = CHAINS[name]
    dims = [f"size{at}" if isinstance(size, gt.Range) else size for at, size in enumerate(shape)]
    net = Builder(x=dims, y=dims)
    output = chain(net, lambda *sizes: net.random(*sizes).astype(dtype))
    path = net.save(folder / "chain.onnx", output, x=dtype, y=dtype)
    return OnnxNetwork(path, Options.checked(None, None, None)).plan({"x": shape, "y": shape}, Defaults(target))


def generated_kernels(plan: Plan) -> Iterator[Kernel]:
    """At the highest sizes."""
    for call, _ in plan.launches([high for _, _, high in plan.sizes]):
        if call.kernel in plan.signatures:
            yield plan.kernels[call.kernel]
