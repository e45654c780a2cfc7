"""Which variants are still those of the first release, whose records have one hash for all of an operator's source.

That hash cannot be worked out again. So each variant's fingerprint was taken over the workloads below, while its
machine code was still the release's. Take one again only if the golden test shows that it still is.
"""

import functools
import hashlib
import re
import zlib
from collections.abc import Iterator

from gputune.core.shapes import filter_shape, image_shape
from gputune.core.target import TARGETS
from gputune.core.workload import Workload
from gputune.templates.ops.broadcast_add import BroadcastAdd
from gputune.templates.ops.conv2d import Conv2d
from gputune.templates.ops.dense import Dense

FINGERPRINTS = {
    ("dense", "simt"): "e1934140d0b8",
    ("dense", "wmma"): "51566f1d3c61",
    ("dense", "mma"): "3e9a4bff9dd7",
    ("dense", "gemv"): "a9f6ed28b15a",
    ("conv2d", "simt"): "f3c446799820",
    ("conv2d", "simt_repacked"): "e5a757e839f0",
    ("conv2d", "wmma"): "6b50c69a8ed7",
    ("conv2d", "wmma_repacked"): "b1d231ac1d36",
    ("conv2d", "mma"): "aaf7cf4f0ca3",
    ("conv2d", "mma_repacked"): "2401edb6948e",
    ("conv2d", "depthwise"): "e4c8f7b5b5a5",
    ("conv2d", "first_layer"): "309724fd5082",
    ("conv2d", "winograd2"): "236e71dda001",
    ("conv2d", "winograd4"): "b026668082d6",
    ("broadcast_add", "elementwise"): "fffcbc4229d9",
}
ACTIVATION_HASHES = {0x6B643B84, 0xE339B471, 0x6C7AA4D1, 0xB32BBB8B, 0x16D4DEF9}  # of their expressions


def is_released_template(template: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{16}", template))


def is_as_released(workload: Workload, variant: str) -> bool:
    same_activation = zlib.crc32(str(workload.macros().get("activation")).encode()) in ACTIVATION_HASHES
    return same_activation and FINGERPRINTS.get((workload.op, variant)) == spread_fingerprint(workload.op, variant)


@functools.cache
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
        for index in range(5):
            epilogue = (dtype, index > 0, index % 2 == 1)
            rows, depth = (1, 16, 131, 512, 4096)[index], (2048, 1000, 67, 768, 4096)[index]
            yield Dense((rows, depth), (1000, depth), *epilogue)
            yield BroadcastAdd((rows, 7, depth), (7, 1) if index % 2 else (depth,), dtype)
        for layout in ("NCHW", "NHWC"):
            for index, (channels, filters, window, stride, groups) in enumerate(convolutions):
                x = image_shape(layout, 1 + 31 * (index % 2), channels, (28, 29))
                w = filter_shape(layout, filters, channels // groups, (window, window))
                yield Conv2d(x, w, stride, window // 2, 1 + (index == 5), groups, layout, dtype, index > 0, index == 4)
