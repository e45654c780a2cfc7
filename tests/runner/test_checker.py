"""Faults planted in the real templates are caught on the CPU."""

from dataclasses import replace

import pytest
from support import built_in

import gputune as gt
from gputune.backend.host.device import HostDevice
from gputune.core.trial import TrialError
from gputune.runner.check import check_kernel

SIMT = (gt.Dense((70, 76), (44, 76), bias=True, activation="relu6"), {})
DEEP = (gt.Dense((8, 4608), (8, 4608), "float16", activation="relu6"), {"split_k": 1})
WMMA = (gt.Dense((64, 160), (64, 160), "float16"), {})
MMA = (WMMA[0], {"variant": "mma", "stages": 3, "ahead": 1})
VOLTA = (WMMA[0], {"variant": "volta"})
TF32 = (gt.Dense((64, 160), (64, 160), precision="tf32"), MMA[1])
BFLOAT16 = (gt.Dense((64, 160), (64, 160), "bfloat16"), MMA[1] | {"block_k": 32})
SLICED = (gt.Dense((64, 32), (64, 32), "float16"), {"variant": "volta", "split_warps": 2})
SPLIT = (SIMT[0], {"split_k": 3})
GATHERED = (gt.Dense((64, 8), (64, 8)), {"write": "rows"})
STEM = gt.Conv2d((1, 3, 20, 20), (16, 3, 7, 7), stride=2, padding=3, dtype="float16")
STEM_TILE = {"tile_h": 4, "block_filters": 16, "warp_pixels": 16}
FUSED = gt.Conv2d((1, 24, 9, 9), (32, 24, 3, 3), padding=1)
FUSED_TILE = {"block_tiles": 16, "block_filters": 32, "thread_tiles": 8, "thread_filters": 4, "block_k": 8}

VOLTA_TILE = {"variant": "volta", "block_m": 64, "block_n": 64, "warp_m": 32, "warp_n": 32, "block_k": 32}
EARLY = gt.Dense((64, 160), (64, 160), "float16"), VOLTA_TILE | {"early": 1}
SCALED = gt.Dense((64, 96), (64, 96), "bfloat16"), VOLTA_TILE
TENSOR_GEMV = (
    gt.Dense((5, 512), (40, 512), "float16", weight_bits=4),
    {"variant": "tensor_gemv", "threads": 128, "team": 2, "tiles": 1},
)


def without_barrier(subject, comment, failure="wrong"):
    return subject, f"__syncthreads();  // {comment}", "; //", failure


FAULTS = {
    **{
        f"a missing barrier with {name}": without_barrier(subject, "the tile is whole")
        for name, subject in {
            "simt": SIMT,
            "WMMA": WMMA,
            "mma": MMA,
            "volta": VOLTA,
            "TF32": TF32,
            "bfloat16": BFLOAT16,
        }.items()
    },
    **{
        f"no barrier where {comment}": without_barrier(subject, comment, *failure)
        for subject, comment, *failure in [
            ((SIMT[0], {"stages": 1}), "the only stage is still being read"),
            ((gt.Dense((64, 32), (64, 32), "float16"), {}), "every warp is done with the operands"),
            (SLICED, "the slices are done with the operands"),
            (SLICED, "the slices' shares are stored"),
            (SPLIT, "the whole share is out", "fault"),
            (SPLIT, "the verdict is in", "fault"),
            (GATHERED, "shared memory is free for the sums"),
            (GATHERED, "the sums are gathered"),
        ]
    },
    **{
        f"no barrier in {core}_stem": without_barrier((STEM, {"variant": f"{core}_stem"} | STEM_TILE), "the patch and")
        for core in ("volta", "mma")
    },
    **{
        f"no barrier in winograd{tile}_fused where {comment}": without_barrier(
            (FUSED, {"variant": f"winograd{tile}_fused"} | FUSED_TILE), comment
        )
        for tile in (2, 4)
        for comment in ("the operands are whole", "the operands are read", "the products are whole")
    },
    **{
        f"no barrier in the early loop where {comment}": without_barrier(EARLY, comment)
        for comment in ("the first tile is whole", "the next tile is whole")
    },
    "no barrier in a scaled loop": without_barrier(SCALED, "the tile is whole"),
    "no barrier after the rows' factors": without_barrier(SCALED, "the rows' factors are in"),
    "no barrier in tensor_gemv": without_barrier(TENSOR_GEMV, "the warps' sums are stored"),
    "no fence before the arrival": (SPLIT, "device_fence();  // the share", "//", "fault"),
    "no fence after the arrival": (SPLIT, "device_fence();  // the arrival", "//", "fault"),
    "counters that are not cleared": (
        SPLIT,
        "store(arrivals + index, 0u,",
        "store(arrivals + index, 0u, false &&",
        "unwritten",
    ),
    "a missing warp barrier": (WMMA, "__syncwarp();  // the tile is stored", "", "wrong"),
    "a wait for too few copies": (MMA, "wait_copies<STAGES - 2>", "wait_copies<STAGES - 1>", "wrong"),
    "an edge one short": (SIMT, "|| m < corner.group.rows)", "|| m < corner.group.rows - 1)", "unwritten"),
    "an edge one past": (SIMT, "|| m < corner.group.rows)", "|| m <= corner.group.rows)", "fault"),
    "a read past the depth": (SIMT, "tile * BLOCK_K + k < K", "tile * BLOCK_K + k <= K", "fault"),
    "one dropped term in 4608": (
        DEEP,
        "element.exists);\n            }\n    }\n\n    static DEVICE Vector rounded",
        "element.exists);\n if (tile == 3 && position(j) == 0) staged[set][i][j].set(0, 0); }}\n"
        "static DEVICE Vector rounded",
        "wrong",
    ),
    "a misaligned vector load": (
        SIMT,
        "load<Vector>(data + element.offset,",
        "load<Vector>(data + element.offset + 1,",
        "fault",
    ),
    "a misaligned WMMA pointer": (WMMA, "smem_a + TileA::offset(16 * i, k)", "smem_a + 8", "fault"),
    "a reliance on fragment order": (
        WMMA,
        "else wmma_store(staging, sums[tile / TILES_N][tile % TILES_N], 16);",
        "for (int e = 0; e < 8; ++e) staging[warp.lane * 8 + e] = sums[tile / TILES_N][tile % TILES_N][e];",
        "wrong",
    ),
    "no output": (SIMT, "store(y + offset, result, exists);", "", "unwritten"),
}


def run(workload, changes, old="", new=""):
    variant = changes.get("variant", "")
    operator = built_in(workload, "v100" if "volta" in variant else "a100")
    prefetching = operator.plainest() | {"vector": 16 // workload.itemsize, "stages": 2}
    if variant in ("mma", "volta"):  # TF32 and bfloat16 are plainest on the float32 units
        prefetching = {knob: value for knob, value in prefetching.items() if not knob.startswith("thread")}
    config = changes if variant.endswith(("stem", "fused", "gemv")) else prefetching | changes
    assert operator.problem(config) is None
    kernel = operator.render(config)
    assert old in kernel.source
    kernel = replace(kernel, source=kernel.source.replace(old, new))
    for index, case in enumerate(operator.cases()):
        device = HostDevice(backwards=index % 2 == 1)
        check_kernel(device, kernel, device.load(kernel), case, operator.tolerance(config, case))


@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    subject, old, new, failure = FAULTS[fault]
    run(*subject)
    with pytest.raises(TrialError) as caught:
        run(*subject, old, new)
    assert caught.value.failure == failure
