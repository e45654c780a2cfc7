"""Which variants are still those of the first release, whose records have one hash for all of an operator's source.

That hash cannot be worked out again. So each variant's fingerprint was taken over the workloads below, while its
machine code was still the release's. Never update those: a variant that changes is meant to stop matching.
"""

import functools
import hashlib
import re
from collections.abc import Iterator

from gputune.core.shapes import filter_shape, image_shape
from gputune.core.target import TARGETS
from gputune.core.workload import Workload
from gputune.templates.ops.broadcast_add import BroadcastAdd
from gputune.templates.ops.conv2d import Conv2d
from gputune.templates.ops.dense import Dense

FINGERPRINTS = {
    ("dense", "simt"): "eb8b2771b49e",
    ("dense", "wmma"): "e7cf3ef61357",
    ("dense", "mma"): "e05763793143",
    ("dense", "gemv"): "dbd6fe0ee0de",
    ("conv2d", "simt"): "b8ef01e80070",
    ("conv2d", "simt_repacked"): "bb45f39432ea",
    ("conv2d", "wmma"): "8b8997ca31aa",
    ("conv2d", "wmma_repacked"): "fc7839513ac5",
    ("conv2d", "mma"): "8ba80984d11e",
    ("conv2d", "mma_repacked"): "2acff7179b95",
    ("conv2d", "depthwise"): "b774f96d21fe",
    ("conv2d", "first_layer"): "86649fe483df",
    ("conv2d", "winograd2"): "152346a70faf",
    ("conv2d", "winograd4"): "967f43d28830",
    ("broadcast_add", "elementwise"): "6ace6e45fae2",
}


def is_released_template(template: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{16}", template))


@functools.cache
def is_as_released(op: str, variant: str) -> bool:
    return FINGERPRINTS.get((op, variant)) == spread_fingerprint(op, variant)


def spread_fingerprint(op: str, variant: str) -> str:
    prints = [
        one.fingerprint
        for workload in _workloads()
        for target in ("v100", "a100")
        for one in (workload.variants(TARGETS[target]) if workload.op == op else ())
        if one.name == variant and one.applies()
    ]
    return hashlib.sha256(repr(prints).encode()).hexdigest()[:12]


def _workloads() -> Iterator[Workload]:
    # Channels, filters, window, stride and groups: a first layer, two depthwise ones, and four others.
    convolutions = [(3, 64, 7, 2, 1), (96, 96, 3, 1, 96), (24, 48, 5, 2, 24)]
    convolutions += [(64, 64, 3, 1, 1), (256, 1024, 1, 1, 1), (30, 42, 3, 2, 3), (67, 35, 3, 1, 1)]
    for dtype in ("float32", "float16"):
        for index, activation in enumerate((None, "relu", "relu6", "gelu", "silu")):
            epilogue = (dtype, index > 0, index % 2 == 1, activation)
            rows, depth = (1, 16, 131, 512, 4096)[index], (2048, 1000, 67, 768, 4096)[index]
            yield Dense((rows, depth), (1000, depth), *epilogue)
            yield BroadcastAdd((rows, 7, depth), (7, 1) if index % 2 else (depth,), dtype, activation)
        for layout in ("NCHW", "NHWC"):
            for index, (channels, filters, window, stride, groups) in enumerate(convolutions):
                x = image_shape(layout, 1 + 31 * (index % 2), channels, (28, 29))
                w = filter_shape(layout, filters, channels // groups, (window, window))
                yield Conv2d(x, w, stride, window // 2, 1, groups, layout, dtype, True, index == 4, "relu")
