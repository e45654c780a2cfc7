"""Faults planted in the real templates are caught on the CPU."""

from dataclasses import replace

import numpy as np
import pytest
from support import built_in

import gputune as gt
from gputune.backend.host.device import HostDevice, HostModule
from gputune.core.trial import TrialError
from gputune.runner.check import check_kernel
from gputune.templates.source import expand

SIMT = (gt.Dense((70, 76), (44, 76), bias=True, activation="relu6"), {})
DEEP = (gt.Dense((8, 4608), (8, 4608), "float16", activation="relu6"), {"split_k": 1})
WMMA = (gt.Dense((64, 160), (64, 160), "float16"), {})
MMA = (WMMA[0], {"variant": "mma", "stages": 3})
BARRIER = "__syncthreads();  // the tile is whole"

FAULTS = {
    "a missing barrier": (SIMT, BARRIER, "", "wrong"),
    "a missing barrier before overwriting": (
        (SIMT[0], {"stages": 1}),
        "if (STAGES == 1) __syncthreads();",
        "",
        "wrong",
    ),
    "a missing barrier with WMMA": (WMMA, BARRIER, "", "wrong"),
    "a missing barrier with mma.sync": (MMA, BARRIER, "", "wrong"),
    "a missing barrier before the epilogue": (
        (gt.Dense((64, 32), (64, 32), "float16"), {}),
        "__syncthreads();  // every warp is done",
        "//",
        "wrong",
    ),
    "a missing warp barrier": (WMMA, "16);\n                __syncwarp();", "16);", "wrong"),
    "a wait for too few copies": (MMA, "wait_copies<STAGES - 2>", "wait_copies<STAGES - 1>", "wrong"),
    "an edge one short": (SIMT, "|| m < M)", "|| m < M - 1)", "unwritten"),
    "an edge one past": (SIMT, "|| m < M)", "|| m <= M)", "fault"),
    "a read past the depth": (SIMT, "tile * BLOCK_K + k < K", "tile * BLOCK_K + k <= K", "fault"),
    "one dropped term in 4608": (
        DEEP,
        "element.exists);\n            }\n    }\n\n    // Registers",
        "element.exists);\n if (tile == 3 && position(j) == 0) staged[i][j].set(0, 0); }}\n//",
        "wrong",
    ),
    "a misaligned vector load": (
        SIMT,
        "load<Vector>(data + element.offset,",
        "load<Vector>(data + element.offset + 1,",
        "fault",
    ),
    "a misaligned WMMA pointer": (WMMA, "smem_a + TileA::offset(warp_m + 16 * i, k)", "smem_a + 8", "fault"),
    "a reliance on fragment order": (
        WMMA,
        "wmma_store(staging, sums[i][j], 16);",
        "for (int e = 0; e < 8; ++e) staging[lane_idx * 8 + e] = sums[i][j][e];",
        "wrong",
    ),
    "no output": (SIMT, "store(y + offset, result);", "", "unwritten"),
}


def run(workload, changes, old="", new=""):
    operator = built_in(workload, "a100")
    config = operator.default() | changes
    kernel = operator.render(config)
    assert old in kernel.source
    kernel = replace(kernel, source=kernel.source.replace(old, new))
    for backwards, case in zip((False, True), operator.cases(), strict=True):
        device = HostDevice(backwards)
        check_kernel(device, kernel, device.load(kernel), case, operator.tolerance(config, case))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    subject, old, new, failure = FAULTS[fault]
    run(*subject)
    with pytest.raises(TrialError) as caught:
        run(*subject, old, new)
    assert caught.value.failure == failure


def launch(body, *arrays, threads=32, shared_bytes=0, trace=False, prelude=None):
    parameters = ", ".join(
        f"{ {'float32': 'float', 'uint16': 'unsigned short'}[a.dtype.name] }* p{i}" for i, a in enumerate(arrays)
    )
    prelude = expand("cores/hardware_mma.cuh") if prelude is None else prelude
    text = f'{prelude}\nextern "C" __global__ void probe({parameters}) {{ const int t = threadIdx.x;\n{body} }}'
    return HostModule(text, ["probe"], trace=trace).launch(
        gt.Launch("probe", (1,), (threads,), (), shared_bytes), arrays
    )


def cute(shape, stride):
    """The offsets of a CuTe layout: its first mode varies fastest."""
    coordinates = np.unravel_index(np.arange(np.prod(shape)), shape, order="F")
    return sum(coordinate * step for coordinate, step in zip(coordinates, stride, strict=True))


def test_the_mma_twin_has_the_layouts_of_cute():
    # MMA_Traits<SM80_16x8x16_F32F16F16F32_TN> in CUTLASS: (thread, value) to a column-major position.
    threads = cute((4, 8), (32, 1))[:, None]
    a_at, c_at = threads + cute((2, 2, 2), (16, 8, 128)), threads + cute((2, 2), (16, 8))
    b_at = cute((4, 8), (16, 1))[:, None] + cute((2, 2), (8, 64))
    rng = np.random.default_rng(0)
    a, b, c = rng.integers(-9, 9, (16, 16)), rng.integers(-9, 9, (8, 16)), np.ones((32, 4), np.float32)
    fragments = [np.ascontiguousarray(m.ravel("F")[at], np.float16).view(np.uint16) for m, at in ((a, a_at), (b, b_at))]
    body = (
        "unsigned* b = (unsigned*)p1 + 2 * t; mma_16x8x16(((float(*)[4])p2)[t], ((unsigned(*)[4])p0)[t], b[0], b[1]);"
    )
    launch(body, *fragments, c)
    assert np.array_equal(c, (a @ b.T).ravel("F")[c_at] + 1)


@pytest.mark.parametrize(
    ("transpose", "threads", "values"),
    # The DstLayouts of Copy_Traits<SM75_U32x4_LDSM_N> and <SM75_U16x8_LDSM_T>, in halves in place of bits.
    [("false", cute((32,), (2,)), cute((2, 4), (1, 64))), ("true", cute((4, 8), (16, 1)), cute((2, 4), (8, 64)))],
)
def test_the_ldmatrix_twin_has_the_layouts_of_cute(transpose, threads, values):
    got = np.zeros((32, 8), np.uint16)
    body = f"""auto* row = (unsigned short*)dynamic_shared() + 8 * t;
        for (int i = 0; i < 8; ++i) row[i] = 8 * t + i;
        load_matrices<{transpose}>(((unsigned(*)[4])p0)[t], row);"""
    launch(body, got, shared_bytes=512)
    assert np.array_equal(got, threads[:, None] + values)


def test_half_conversions_round_like_numpy():
    halves = np.arange(2**16, dtype=np.uint16)
    with np.errstate(all="ignore"):
        exact = halves.view(np.float16).astype(np.float32)
        between = np.concatenate([(exact[1:] + exact[:-1]) / 2, [65520]]).astype(np.float32)
        expected = between.astype(np.float16)
    widened, narrowed = np.zeros(2**16, np.float32), np.zeros(2**16, np.uint16)
    body = "for (int i = t; i < 65536; i += 32) p1[i] = half_to_float(p0[i]), p3[i] = float_to_half(p2[i]);"
    launch(body, halves, widened, between, narrowed)
    assert np.array_equal(widened, exact, equal_nan=True)
    assert np.array_equal(narrowed.view(np.float16), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("stride", "conflicts", "sectors"), [(1, 0, 4), (2, 1, 8), (32, 31, 32), (33, 0, 32), (0, 0, 1)]
)
def test_bank_conflicts_and_sectors_are_counted(stride, conflicts, sectors):
    body = f"store(dynamic_shared() + 4 * {stride} * t,\n load<float>(p0 + {stride} * t));"
    traffic = launch(body, HostDevice().empty((2048,), "float32"), shared_bytes=8192, trace=True)
    assert (traffic.shared_requests, traffic.bank_conflicts) == (1, conflicts)
    assert (traffic.global_requests, traffic.global_sectors) == (1, sectors)


@pytest.mark.parametrize("declaration", ["__shared__ float s[64];", "extern __shared__ float s[];"])
def test_users_shared_memory_is_shared_and_starts_poisoned(declaration):
    y = np.zeros(64, np.float32)
    launch(
        f"{declaration} if (t) s[t] = t; __syncthreads(); p0[t] = s[63 - t];",
        y,
        threads=64,
        shared_bytes=256,
        prelude="",
    )
    assert np.array_equal(y, [*range(63, 0, -1), np.nan], equal_nan=True)
