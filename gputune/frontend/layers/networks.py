"""Built-in layer lists, with batch normalisation folded into the convolutions. Images are 224 × 224."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gputune.core.errors import InputError, one_of, whole_number
from gputune.core.ranges import Range
from gputune.core.shapes import LAYOUTS, filter_shape, image_shape
from gputune.core.workload import Workload
from gputune.templates.ops.attention import Attention
from gputune.templates.ops.broadcast_add import BroadcastAdd
from gputune.templates.ops.conv2d import Conv2d
from gputune.templates.ops.dense import Dense
from gputune.templates.ops.norm import Norm
from gputune.templates.ops.pool2d import Pool2d
from gputune.tuner.task import Task, TaskList


class Settings(NamedTuple):
    batch: int
    dtype: str
    layout: str
    sequence: int
    fused: bool = False

    def dense(self, name: str, depth: int, features: int, **epilogue: Any) -> Task:
        return Task(Dense((self.batch, self.sequence, depth), (features, depth), self.dtype, **epilogue), name=name)

    def norm(self, name: str, width: int, kind: str, eps: float) -> Task:
        return Task(Norm((self.batch, self.sequence, width), kind, self.dtype, eps=eps), name=name)

    def attention(self, name: str, heads: int, key_heads: int, size: int, causal: bool, layout: str) -> Task:
        query, key = ((self.batch, count, self.sequence, size) for count in (heads, key_heads))
        return Task(Attention(query, key, causal, dtype=self.dtype, layout=layout, merged=True), name=name)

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

    def pool(self, name: str, size: int, channels: int, **settings: Any) -> Task:
        x = image_shape(self.layout, self.batch, channels, (size, size))
        return Task(Pool2d(x, layout=self.layout, dtype=self.dtype, **settings), name=name)

    def classifier(self, name: str, depth: int) -> Task:
        return Task(Dense((self.batch, depth), (1000, depth), self.dtype, bias=True), name=name)


def _resnet(net: Settings, blocks: tuple[int, ...], bottleneck: bool) -> Iterator[Task]:
    yield net.conv("conv1", 224, 3, 64, 7, 2, "relu")
    yield net.pool("maxpool", 112, 64, window=3, stride=2, padding=1)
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
    yield net.pool("avgpool", size, channels, kind="average")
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
    yield net.pool("avgpool", size, 1280, kind="average")
    yield net.classifier("classifier", 1280)


def _bert_base(net: Settings) -> Iterator[Task]:
    hidden = (net.batch, net.sequence, 768)
    sums = net.fused and net.batch == 1  # the positions then have the norm's own shape, and it takes them in
    yield Task(BroadcastAdd(hidden, hidden, net.dtype), name="embeddings.token_type")
    if not sums:
        yield Task(BroadcastAdd(hidden, (1, *hidden[1:]), net.dtype), name="embeddings.position")
    if net.fused:
        yield Task(Norm(hidden, "layer", net.dtype, eps=1e-12, residual=sums), name="embeddings.norm")
    for layer in (f"layer.{index}" for index in range(12)):
        if net.fused:
            yield net.dense(f"{layer}.query_key_value", 768, 3 * 768, bias=True)
            yield net.attention(f"{layer}.attention", 12, 12, 64, False, "joined")
            yield from (net.norm(f"{layer}.{part}_norm", 768, "layer", 1e-12) for part in ("attention", "output"))
        else:
            yield from (net.dense(f"{layer}.{part}", 768, 768, bias=True) for part in ("query", "key", "value"))
        yield net.dense(f"{layer}.attention_output", 768, 768, bias=True, residual=True)
        yield net.dense(f"{layer}.intermediate", 768, 3072, bias=True, activation="gelu")
        yield net.dense(f"{layer}.output", 3072, 768, bias=True, residual=True)
    yield Task(Dense((net.batch, 768), (768, 768), net.dtype, bias=True), name="pooler")


def _llama(net: Settings) -> Iterator[Task]:
    """TinyLlama-1.1B's sizes, over a whole sequence with no cache."""
    width, heads, key_heads, size, inner = 2048, 32, 4, 64, 5632
    for layer in (f"layer.{index}" for index in range(22)):
        yield from (net.norm(f"{layer}.{part}_norm", width, "rms", 1e-5) for part in ("attention", "mlp"))
        yield net.dense(f"{layer}.query_key_value", width, (heads + 2 * key_heads) * size)
        yield net.attention(f"{layer}.attention", heads, key_heads, size, True, "rows")
        yield net.dense(f"{layer}.attention_output", width, width, residual=True)
        yield net.dense(f"{layer}.gate_up", width, 2 * inner, activation="silu", gated=True)
        yield net.dense(f"{layer}.down", inner, width, residual=True)
    yield net.norm("norm", width, "rms", 1e-5)
    yield net.dense("lm_head", width, 32000)


class Network(NamedTuple):
    layers: Callable[[Settings], Iterator[Task]]
    option: str  # what it takes besides batch and dtype
    untuned: tuple[str, ...] = ()
    unfused: tuple[str, ...] = ()  # untuned too, without fused=True


NETWORKS = {
    "resnet18": Network(lambda net: _resnet(net, (2, 2, 2, 2), bottleneck=False), "layout"),
    "resnet50": Network(lambda net: _resnet(net, (3, 4, 6, 3), bottleneck=True), "layout"),
    "mobilenet_v2": Network(_mobilenet_v2, "layout"),
    "bert_base": Network(
        _bert_base,
        "sequence",
        ("embedding look-ups", "the pooler's tanh"),
        ("the attention products and their masks", "softmax", "layer normalisation"),
    ),
    "llama": Network(_llama, "sequence", ("the embedding look-up", "rotary embeddings")),
}


def network_tasks(
    name: str,
    batch: int = 1,
    dtype: str = "float32",
    layout: str = "NCHW",
    sequence: int = 128,
    fused: bool | None = None,
) -> TaskList:
    network = NETWORKS[name]
    if one_of("fused", fused, (None, False, True)) is False and not network.unfused:
        raise InputError(f"{name} is always fused")
    batch, sequence = _size("batch", batch), _size("sequence", sequence)
    tasks = network.layers(Settings(batch, dtype, one_of("layout", layout, LAYOUTS), sequence, bool(fused)))
    untuned = [*(() if fused else network.unfused), *network.untuned]
    return TaskList(map(_as_read, tasks), untuned)


def _size(name: str, size: int) -> int:
    if isinstance(size, Range):
        return size if size.low < size.high else size.low
    return whole_number(name, size, 1)


def _as_read(task: Task) -> Task:
    """With its ranges spelt as those of a model's file are."""
    workload = task.workload
    return Task(workload.within({}), name=task.name) if isinstance(workload, Workload) and workload.ranges else task
