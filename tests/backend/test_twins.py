"""The host twins of the hardware's instructions, against CuTe's layouts and NumPy."""

import ml_dtypes
import numpy as np
import pytest

import gputune as gt
from gputune.backend.host.device import HostDevice, HostModule
from gputune.templates.source import expand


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


def multiply(body, dtype, shape, a_at, b_at, c_at, header):
    """Runs `body` on fragments of random matrices, given each (thread, value)'s column-major position."""
    (m, n, k), rng = shape, np.random.default_rng(0)
    a, b, c = rng.integers(-9, 9, (m, k)), rng.integers(-9, 9, (n, k)), np.ones(c_at.shape, np.float32)
    fragments = [np.ascontiguousarray(x.ravel("F")[at], dtype).view(np.uint16) for x, at in ((a, a_at), (b, b_at))]
    launch(body, *fragments, c, prelude=expand(header))
    return c, (a @ b.T).ravel("F")[c_at] + 1


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("mma_16x8x16", np.float16), ("mma_16x8x16_bf16", ml_dtypes.bfloat16), ("mma_16x8x8_tf32", np.float32)],
)
def test_the_mma_twins_have_the_layouts_of_cute(name, dtype):
    # MMA_Traits<SM80_16x8x16_F32F16F16F32_TN> and <SM80_16x8x8_F32TF32TF32F32_TN> in CUTLASS.
    threads = cute((4, 8), (32, 1))[:, None]
    a_at, c_at = threads + cute((2, 2, 2), (16, 8, 128)), threads + cute((2, 2), (16, 8))
    b_at = cute((4, 8), (16, 1))[:, None] + cute((2, 2), (8, 64))
    if dtype is np.float32:
        a_at = cute((4, 8), (16, 1))[:, None] + cute((2, 2), (8, 64))
        b_at = cute((4, 8), (8, 1))[:, None] + cute((2,), (32,))
    body = f"unsigned* b = (unsigned*)p1 + 2 * t; {name}(((float(*)[4])p2)[t], ((unsigned(*)[4])p0)[t], b[0], b[1]);"
    shape = (16, 8, 32 // np.dtype(dtype).itemsize)
    assert np.array_equal(*multiply(body, dtype, shape, a_at, b_at, c_at, "cores/hardware_mma.cuh"))


@pytest.mark.parametrize("a_k_major", [True, False])
@pytest.mark.parametrize("b_k_major", [True, False])
def test_the_volta_twin_has_the_layouts_of_cute(a_k_major, b_k_major):
    # MMA_Traits<SM70_8x8x4_F32F16F16F32_*>: SM70_8x4_Row, SM70_8x4_Col, SM70_8x8_32b and SM70_QuadPair.
    row = cute((8,), (1,))[:, None] + cute((4,), (8,))
    column = cute((4, 2), (8, 4))[:, None] + cute((4,), (1,))
    c_at = cute((2, 2, 2), (1, 16, 4))[:, None] + cute((2, 2, 2), (8, 2, 32))
    lanes = cute((4, 2), (1, 16)) + 4 * np.arange(4)[:, None]

    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 9, (2, 4, 8, 4))  # each quad pair has matrices of its own
    fragments, c, expected = np.zeros((2, 32, 4), np.float16), np.ones((32, 8), np.float32), np.zeros((32, 8))
    for pair, own in enumerate(lanes):
        fragments[0, own] = a[pair].ravel("F")[row if a_k_major else column]
        fragments[1, own] = b[pair].ravel("F")[row if b_k_major else column]
        expected[own] = (a[pair] @ b[pair].T).ravel("F")[c_at] + 1
    body = f"""mma_8x8x4<{int(a_k_major)}, {int(b_k_major)}>(
        ((float(*)[8])p2)[t], (unsigned*)p0 + 2 * t, (unsigned*)p1 + 2 * t);"""
    launch(body, *fragments.view(np.uint16), c, prelude=expand("cores/hardware_volta.cuh"))
    assert np.array_equal(c, expected)


def test_tf32_rounds_to_nearest_with_ties_away_from_zero():
    step = 2.0**-10
    values = np.resize(np.float32([1, 1 + 0.49 * step, 1 + step / 2, -1 - step / 2, 2 - step / 4, np.inf]), 32)
    launch("((unsigned*)p0)[t] = round_to_tf32(((unsigned*)p0)[t]);", values)
    assert values[:6].tolist() == [1, 1, 1 + step, -1 - step, 2, np.inf]


def test_bfloat16_conversions_round_like_ml_dtypes():
    with np.errstate(all="ignore"):
        exact = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
        floats = np.concatenate([(exact.view(np.uint32) + low).view(np.float32) for low in (0, 0x7FFF, 0x8000, 0x8001)])
        expected = floats.astype(ml_dtypes.bfloat16).astype(np.float32)
    body = f"""Vec<scalar_t, 2> v = {{}};
        for (int i = t; i < {floats.size}; i += 32) v.set(1, p0[i]), p0[i] = v.get(1);"""
    launch(
        body,
        floats,
        prelude=expand("cores/hardware.cuh") + "template <class T, int N> struct Vec;\n" + expand("cores/bfloat16.cuh"),
    )
    assert np.array_equal(floats, expected, equal_nan=True)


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
