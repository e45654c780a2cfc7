"""Built-in layer lists, with batch normalisation folded into the convolutions. Images are 224 × 224."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from gputune.core.errors import one_of, whole_number
from gputune.core.shapes import LAYOUTS, filter_shape, image_shape
from gputune.templates.ops.broadcast_add import BroadcastAdd
from gputune.templates.ops.conv2d import Conv2d
from gputune.templates.ops.dense import Dense
from gputune.tuner.task import Task, TaskList


class Settings(NamedTuple):
    batch: int
    dtype: str
    layout: str
    sequence: int

    def conv(
        self,
        name: str,
        size: int,
        channels: int,
        filters: int,
        window: int,
        stride: int = 1,
        activation: str | None = None,
        residual: bool = False,
        groups: int = 1,
    ) -> Task:
        x = image_shape(self.layout, self.batch, channels, (size, size))
        w = filter_shape(self.layout, filters, channels // groups, (window, window))
        conv = Conv2d(x, w, stride, window // 2, 1, groups, self.layout, self.dtype, True, residual, activation)
        return Task(conv, name=name)

    def classifier(self, name: str, depth: int) -> Task:
        return Task(Dense((self.batch, depth), (1000, depth), self.dtype, bias=True), name=name)


def _resnet(net: Settings, blocks: tuple[int, ...], bottleneck: bool) -> Iterator[Task]:
    yield net.conv("conv1", 224, 3, 64, 7, 2, "relu")
    size, channels = 56, 64
    for stage, repeats in enumerate(blocks):
        width = 64 * 2**stage
        filters = 4 * width if bottleneck else width
        for block in range(repeats):
            name, stride = f"layer{stage + 1}.{block}", 2 if stage and not block else 1
            if bottleneck:
                yield net.conv(f"{name}.conv1", size, channels, width, 1, 1, "relu")
                yield net.conv(f"{name}.conv2", size, width, width, 3, stride, "relu")
                yield net.conv(f"{name}.conv3", size // stride, width, filters, 1, 1, "relu", residual=True)
            else:
                yield net.conv(f"{name}.conv1", size, channels, width, 3, stride, "relu")
                yield net.conv(f"{name}.conv2", size // stride, width, filters, 3, 1, "relu", residual=True)
            if channels != filters:
                yield net.conv(f"{name}.downsample", size, channels, filters, 1, stride)
            size, channels = size // stride, filters
    yield net.classifier("fc", channels)


def _mobilenet_v2(net: Settings) -> Iterator[Task]:
    yield net.conv("features.0", 224, 3, 32, 3, 2, "relu6")
    size, channels, index = 112, 32, 1
    stages = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
    for expansion, filters, repeats, first_stride in stages:
        for block in range(repeats):
            name, stride, wide = f"features.{index}", 1 if block else first_stride, channels * expansion
            if expansion > 1:
                yield net.conv(f"{name}.expand", size, channels, wide, 1, 1, "relu6")
            yield net.conv(f"{name}.depthwise", size, wide, wide, 3, stride, "relu6", groups=wide)
            yield net.conv(f"{name}.project", size // stride, wide, filters, 1, residual=block > 0)
            size, channels, index = size // stride, filters, index + 1
    yield net.conv("features.18", size, channels, 1280, 1, 1, "relu6")
    yield net.classifier("classifier", 1280)


def _bert_base(net: Settings) -> Iterator[Task]:
    def dense(name: str, depth: int, features: int, residual: bool = False, activation: str | None = None) -> Task:
        return Task(
            Dense((net.batch, net.sequence, depth), (features, depth), net.dtype, True, residual, activation), name=name
        )

    hidden = (net.batch, net.sequence, 768)
    yield Task(BroadcastAdd(hidden, hidden, net.dtype), name="embeddings.token_type")
    yield Task(BroadcastAdd(hidden, (1, *hidden[1:]), net.dtype), name="embeddings.position")
    for layer in range(12):
        for projection in ("query", "key", "value"):
            yield dense(f"layer.{layer}.{projection}", 768, 768)
        yield dense(f"layer.{layer}.attention_output", 768, 768, residual=True)
        yield dense(f"layer.{layer}.intermediate", 768, 3072, activation="gelu")
        yield dense(f"layer.{layer}.output", 3072, 768, residual=True)
    yield Task(Dense((net.batch, 768), (768, 768), net.dtype, bias=True), name="pooler")


class Network(NamedTuple):
    layers: Callable[[Settings], Iterator[Task]]
    option: str  # what it takes besides batch and dtype
    untuned: tuple[str, ...]


_RESNET_REST = ("max pooling", "global average pooling")
NETWORKS = {
    "resnet18": Network(lambda net: _resnet(net, (2, 2, 2, 2), bottleneck=False), "layout", _RESNET_REST),
    "resnet50": Network(lambda net: _resnet(net, (3, 4, 6, 3), bottleneck=True), "layout", _RESNET_REST),
    "mobilenet_v2": Network(_mobilenet_v2, "layout", ("global average pooling",)),
    "bert_base": Network(
        _bert_base,
        "sequence",
        (
            "the attention products and their masks",
            "softmax",
            "layer normalisation",
            "embedding look-ups",
            "the pooler's tanh",
        ),
    ),
}


def network_tasks(
    name: str, batch: int = 1, dtype: str = "float32", layout: str = "NCHW", sequence: int = 128
) -> TaskList:
    settings = Settings(
        whole_number("batch", batch, 1), dtype, one_of("layout", layout, LAYOUTS), whole_number("sequence", sequence, 1)
    )
    return TaskList(NETWORKS[name].layers(settings), NETWORKS[name].untuned)
