"""CUDA's functions as the CPU runs them. On a GPU, the same tests hold these expectations to the hardware."""

import ml_dtypes
import numpy as np
import pytest
from own_kernels import written

import gputune as gt
from gputune.backend import gpu, nvrtc
from gputune.backend.host.device import HostDevice
from gputune.core.target import TARGETS
from gputune.core.trial import TrialError
from gputune.runner.check import GuardedBuffers
from gputune.templates.tunable import Case

LANE = np.arange(32)
WORDS = np.random.default_rng(0).integers(2**32, size=32, dtype=np.uint32) >> LANE.astype(np.uint32)
WORDS[-1] = 0
REALS = np.linspace(0.1, 2.9, 32, dtype=np.float32) * np.float32([1, -1] * 16)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def results(request, tmp_path):
    """Runs one warp. Gives each expression's value in each lane, where `x` is the lane's input and `i` its number."""

    def run(expressions, x, c_type, dtype, before="", threads=32, **options):
        lines = "".join(f"y[{threads * at} + i] = {expression};\n" for at, expression in enumerate(expressions))
        source = f"{before}\n__global__ void k({c_type[1]}* y, const {c_type[0]}* xs) {{\n"
        source += f"const unsigned i = threadIdx.x, ALL = ~0u; const auto x = xs[i % 32];\n{lines}}}"
        arguments = {"y": np.zeros((len(expressions), threads), dtype), "xs": x}
        kernel = gt.SourceKernel(
            written(tmp_path, source), "k", {}, arguments, grid=1, block=threads, **options
        ).render({})
        device = HostDevice() if request.param == "cpu" else gpu.Gpu()
        nvrtc.build(kernel, TARGETS["a100"])
        buffers = GuardedBuffers(device, kernel, Case(arguments, {}))
        buffers.run(device.load(kernel))
        return dict(zip(expressions, device.download(buffers.arrays["y"]), strict=True))

    return run


def assert_all(got, expected, rtol=0):
    for expression, wanted in expected.items():
        wanted = np.broadcast_to(wanted, got[expression].shape)
        np.testing.assert_allclose(got[expression].astype("d"), wanted.astype("d"), rtol, rtol / 10, err_msg=expression)


def mask_of(chosen):
    return sum(1 << lane for lane in np.flatnonzero(chosen).tolist())


def test_shuffles_and_votes(results):
    x, odd = WORDS, WORDS % 2 == 1
    expected = {
        "__shfl_sync(ALL, x, 35)": x[3],
        "__shfl_sync(ALL, x, 1, 8)": x[LANE // 8 * 8 + 1],
        "__shfl_up_sync(ALL, x, 3, 16)": x[np.where(LANE % 16 < 3, LANE, LANE - 3)],
        "__shfl_down_sync(ALL, x, 5)": x[np.where(LANE > 26, LANE, LANE + 5)],
        "__shfl_xor_sync(ALL, x, 9, 8)": x[np.where(LANE & 8, LANE ^ 9, LANE)],
        "__shfl_xor_sync(ALL, double(x), 1)": x[LANE ^ 1],
        "__ballot_sync(ALL, x % 2)": mask_of(odd),
        "__any_sync(ALL, i == 7) + 2 * __all_sync(ALL, i != 7) + 4 * __all_sync(ALL, i < 32)": 5,
        "__match_any_sync(ALL, i / 4)": 15 << LANE // 4 * 4,
        "i < 8 ? __ballot_sync(0xff, x % 2) : __shfl_sync(~0xffu, x, 9)": np.where(LANE < 8, mask_of(odd[:8]), x[9]),
        "__ballot_sync(i < 16 ? 0xffff : 0xffff0000, 1)": np.where(LANE < 16, 0xFFFF, 0xFFFF0000),
        "(__syncwarp(), i < 5 ? __activemask() : 0)": np.where(LANE < 5, 31, 0),
        "tile().shfl_down(x, 1) * (tile().thread_rank() < 3)": np.where(LANE % 4 < 3, np.roll(x, -1), 0),
    }
    groups = "#include <cooperative_groups.h>\nnamespace cg = cooperative_groups;\n"
    groups += "__device__ auto tile() { return cg::tiled_partition<4>(cg::this_thread_block()); }"
    assert_all(results(expected, x, ("unsigned",) * 2, "uint32", groups), expected)


def test_barriers_that_count(results):
    expected = {
        "__syncthreads_count(i % 3 == 0)": 32,
        "!!__syncthreads_or(i == 70)": 1,
        "__syncthreads_and(i != 70)": 0,
    }
    assert_all(results(expected, WORDS, ("unsigned",) * 2, "uint32", threads=96), expected)


def test_bit_counts_and_integer_functions(results):
    x = WORDS.astype(object)
    expected = {
        "__popc(x) + __popcll(1ull * x << 32)": 2 * np.bitwise_count(WORDS),
        "__clz(x)": [32 - n.bit_length() for n in x],
        "__clzll(x)": [64 - n.bit_length() for n in x],
        "__ffs(x)": [(n & -n).bit_length() for n in x],
        "__brev(x)": [int(f"{n:032b}"[::-1], 2) for n in x],
        "__byte_perm(x, 0, 0x0123)": WORDS.byteswap(),
        "__funnelshift_l(x, x, 36)": (x << 4 | x >> 28) % 2**32,
        "__umulhi(x, 1000)": x * 1000 >> 32,
        "__umul24(x, 3)": x % 2**24 * 3,
        "__fns(0x55, 1, 2) + 10 * __fns(0x55, 5, -3) + 100 * __fns(0x55, 6, 0)": 604,
        "__vabsdiffu4(x, 0x80808080)": abs(WORDS.view(np.uint8).astype(int) - 128).astype(np.uint8).view(np.uint32),
        "__vaddss2(x, x)": (2 * WORDS.view(np.int16).astype(int)).clip(-32768, 32767).astype(np.int16).view(np.uint32),
        "__usad(x, 9, 1)": abs(x - 9) + 1,
        "__dp4a(x, 0x01010101u, 5u)": WORDS.view(np.uint8).reshape(32, 4).sum(1) + 5,
    }
    assert_all(results(expected, WORDS, ("unsigned",) * 2, "uint32"), expected)


def test_atomics(results):
    def after(first, call):
        steps = ("__shared__ unsigned to", f"if (!i) to = {first}", call, "return to;")
        return "[&] { " + "; __syncthreads(); ".join(steps) + " }()"

    x = WORDS
    expected = {
        after(1, "atomicAdd(&to, i)"): 497,
        after(500, "atomicSub_block(&to, i)"): 4,
        after(99, "atomicMin(&to, i + 3)"): 3,
        after(0, "atomicMax(&to, x)"): x.max(),
        after(0, "atomicXor(&to, x)"): np.bitwise_xor.reduce(x),
        after(0, "atomicOr(&to, 1u << i % 5)"): 31,
        after(255, "atomicAnd(&to, ~(1u << i % 5))"): 224,
        after(0, "atomicInc(&to, 9)"): 2,
        after(0, "atomicDec(&to, 9)"): 8,
        after(5, "atomicCAS(&to, i == 5 ? 5 : 77, i + 100)"): 105,
        after(5, "if (i == 3) atomicExch(&to, 8)"): 8,
    }
    assert_all(results(expected, x, ("unsigned",) * 2, "uint32"), expected)


def test_fast_maths_and_conversions(results):
    x = REALS.astype(np.float64)
    close = {
        "__expf(x) + __exp10f(x)": np.exp(x) + 10**x,
        "__logf(fabsf(x) + 2) + __log2f(abs(x) + 2)": np.log(abs(x) + 2) + np.log2(abs(x) + 2),
        "__sinf(x) + 3 * __cosf(x) + 4": np.sin(x) + 3 * np.cos(x) + 4,
        "__powf(fabs(x), 1.5f) * rsqrtf(abs(x))": abs(x),
        "__fdividef(1, x) + atan2(x, 1.0f)": 1 / x + np.arctan(x),
        "erfinvf(erff(x / 2)) + normcdfinvf(normcdff(x / 2))": x,
        "[&] { float s, c; sincos(x, &s, &c); return s + modf(x, &c) + 3; }()": np.sin(x) + np.modf(x)[0] + 3,
        "cospif(x) + 2 + std::sqrt(4) + M_PI": np.cos(np.pi * x) + 4 + np.pi,
    }
    third = np.float32(1 / 3)
    exact = {
        "__saturatef(x)": x.clip(0, 1),
        "min(x, NAN) * (x < INFINITY) * isinf(HUGE_VAL)": x,
        "fmax(x, 0.0) * pow(2, 1)": 2 * x.clip(0),
        "__float2int_rd(x) + 10 * __float2int_ru(x) + 100 * __float2int_rz(x)": np.floor(x)
        + 10 * np.ceil(x)
        + 100 * np.trunc(x),
        "__float2uint_rn(x)": np.rint(x).clip(0),
        "__float2int_rn(x * 1e30f) / 65536": np.where(x > 0, 32767, -32768),
        "__fdiv_ru(1, 3)": third,
        "__fdiv_rz(-1, 3)": -np.nextafter(third, np.float32(0)),
        "__uint_as_float(__float_as_uint(x) ^ 1u << 31)": -x,
        "make_uchar4(1, 2, 3, 4).z + sizeof(float3) + alignof(double2) + dim3(blockDim).x": 63,
    }
    got = results(close | exact, REALS, ("float",) * 2, "float32")
    assert_all(got, close, 1e-4)
    assert_all(got, exact)


@pytest.mark.parametrize(
    ("header", "c_type", "word", "dtype"),
    [("cuda_fp16.h", "__half", "half", np.float16), ("cuda_bf16.h", "__nv_bfloat16", "bfloat16", ml_dtypes.bfloat16)],
)
def test_half_types(header, c_type, word, dtype, results):
    def rounded(values):
        return np.asarray(values, np.float32).astype(dtype).astype(np.float64)

    scales = np.float32(4.0) ** np.linspace(-13, 9, 32, dtype=np.float32)  # past both ends of float16
    x, h, pair = REALS * scales, f"__float2{word}(x)", f"__floats2{word}2_rn(x, 3)"
    with np.errstate(over="ignore"):
        exact = {
            h: rounded(x),
            f"{c_type}(i) * {c_type}(0.3f)": rounded(LANE * rounded(0.3)),
            f"__hfma({h}, __int2{word}_rn(3), {h})": rounded(4 * rounded(x)),
            f"__low2float(__hadd2({pair}, {pair}))": rounded(2 * rounded(x)),
            f"__hmax(-{h}, {h})": abs(rounded(x)),
            f"{h} < {c_type}(0)": rounded(x) < 0,
            f"__shfl_xor_sync(ALL, {h}, 1)": rounded(x)[LANE ^ 1],
            f"float(__float2{word}_rd(x)) <= x && x <= float(__float2{word}_ru(x))": 1,
            f"!isinf(float(__float2{word}_rz(x)))": 1,
            f"({pair} == {pair}) + 2 * ({pair} != __floats2{word}2_rn(x, 4))": 1,
            f"[&] {{ {c_type} n(i); n++; return ++n; }}()": LANE + 2,
            f"__{word}22float2(__lowhigh2highlow({pair})).x": 3,
        }
    close = {f"hsqrt({c_type}(i))": np.sqrt(LANE), f"h2exp(__float2{word}2_rn(i / 16.0f)).y": np.exp(LANE / 16)}
    got = results(exact | close, x, ("float",) * 2, "float32", f"#include <{header}>")
    assert_all(got, exact)
    assert_all(got, close, 1e-2)


def test_groups_complex_numbers_and_versions(results):
    before = """#include <array>
    #include <cooperative_groups.h>
    #include <cooperative_groups/reduce.h>
    #include <cuComplex.h>
    #include <cuda.h>
    namespace cg = cooperative_groups;
    __device__ float reversed(cg::thread_group group, float x) {
        __shared__ alignas(16) float all[32];
        all[threadIdx.x] = x;
        group.sync();
        return all[threadIdx.x - 2 * group.thread_rank() + group.size() - 1];
    }
    template <class T> concept Any = true;"""
    x, eights = REALS.astype(np.float64), REALS.reshape(4, 8)
    major, minor = nvrtc.version()
    expected = {
        "reversed(cg::tiled_partition(cg::this_thread_block(), 8), x)": eights[:, ::-1].reshape(-1),
        "cg::reduce(cg::tiled_partition<8>(cg::this_thread_block()), x, cg::greater<float>())": eights.max(1).repeat(8),
        "cuCimagf(cuCdivf(make_cuComplex(x, 1), cuConjf(make_cuComplex(2, x))))": ((x + 1j) / (2 - 1j * x)).imag,
        "std::array<float, 2>{x, F}[1] * Any<int>": 5,
        "CUDA_VERSION + CUDART_VERSION + __CUDACC_VER_MAJOR__": 2001 * major + 20 * minor,
    }
    flags = ["-std=c++20", "-D", "F=5"]
    assert_all(results(expected, REALS, ("float",) * 2, "float32", before, flags=flags), expected, 1e-5)


def test_dynamic_shared_memory_in_its_usual_spellings(results):
    before = """extern __shared__ __align__(sizeof(float)) unsigned char bytes[];
    template <class T> __device__ T* as() { return reinterpret_cast<T*>(bytes); }
    __device__ float through_rows(int i, float x) {
        __shared__ extern volatile float rows[][8];
        rows[i / 8][i % 8] = x;
        __syncthreads();
        return as<float>()[31 - i];
    }"""
    assert_all(
        results(["through_rows(i, x)"], REALS, ("float",) * 2, "float32", before, shared_bytes=128),
        {"through_rows(i, x)": REALS[::-1]},
    )


@pytest.mark.parametrize("results", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("[&] { extern __shared__ float s[]; return s[i] = x; }()", "past the launch's dynamic shared memory"),
        ("i < 16 ? __shfl_sync(ALL, x, 0) : __syncthreads_count(1)", "lanes wait at different"),
        ("__shfl_sync(1, x, 0)", "mask lacks its own lane"),
        ("(assert(i != 9), x)", "assertion failed on line 4"),
    ],
)
def test_the_cpu_names_what_a_gpu_leaves_undefined(expression, message, results):
    with pytest.raises(TrialError, match=message):
        results([expression], REALS, ("float",) * 2, "float32")


INTEGERS = {
    **{"signed char": "i1", "unsigned char": "u1", "short": "i2", "unsigned short": "u2"},
    **{"int": "i4", "unsigned": "u4", "long long": "i8", "unsigned long long": "u8"},
}
EDGES = [0.75, 3.5, 200, 300, 40000, 70000, 2**31, 3e9, 2**32, 1e10, 2**63, 1e19, 2**64, 1e30, np.inf, np.nan]


def converted(x, to, widened):
    """By PTX's cvt. NVRTC `widened` a float's or double's conversion to 32 bits, and keeps the low ones."""
    limits = np.iinfo(f"{to[0]}4" if widened and to[1] < "4" else to)
    of_nan = 1 << limits.bits - 1 if x.itemsize == 8 or to[1] == "8" else 0
    wanted = [of_nan if np.isnan(each) else int(min(max(each, limits.min), limits.max)) for each in x.tolist()]
    return np.array([each % 2**64 for each in wanted], np.uint64).astype(to).astype(np.int64)


@pytest.mark.long
@pytest.mark.parametrize(
    ("c_type", "dtype"), [("float", "f4"), ("double", "f8"), ("__half", "f2"), ("__nv_bfloat16", ml_dtypes.bfloat16)]
)
def test_conversions_to_integers_saturate(c_type, dtype, results):
    with np.errstate(over="ignore"):
        x = np.array([*EDGES, *np.negative(EDGES)]).astype(dtype)
    before = """#include <cuda_fp16.h>
    #include <cuda_bf16.h>
    template <class To, class From> __device__ __noinline__ To implicitly(From x) { return x; }"""
    expected = {}
    for name, to in INTEGERS.items():
        expected[f"({name})x"] = expected[f"implicitly<{name}>(x)"] = converted(x, to, widened=x.itemsize > 2)
    if x.itemsize > 2:
        in_a_loop = (
            "[&] { unsigned char c = 0; for (unsigned j = 0; j <= i; ++j) c = x, __syncwarp(1u << i); return c; }()"
        )
        expected[in_a_loop] = expected["(unsigned char)x"]
        expected[f"__{c_type}2int_rz(x)"], expected[f"__{c_type}2ull_rz(x)"] = (
            expected["(int)x"],
            converted(x, "u8", True),
        )
    for expression, got in results(expected, x, (c_type, "long long"), "int64", before).items():
        np.testing.assert_array_equal(got, expected[expression], expression)


@pytest.mark.long
@pytest.mark.parametrize("is_on", [True, False])
def test_products_are_fused_and_denormals_flushed(is_on, results):
    x = np.full(32, 1 + 2**-12, np.float32)  # whose square is 2^-24 above a float
    expected = {
        "x * x - 1.00048828125f": 2**-24 * is_on,
        "__fmul_rn(xs[i ^ 1], x) - 1.00048828125f": 0,
        "x * 1e-20f * 1e-20f > 0": not is_on,
        "min(x * NAN, 2.0) + max(3.0, x * NAN)": 5,
        "min(-int(x), 7u)": 7,
    }
    flags = ["--ftz=true"] if is_on else ["--fmad=false"]
    assert_all(results(expected, x, ("float",) * 2, "float32", flags=flags), expected)
    assert np.float32(1e-20) * np.float32(1e-20) > 0  # the process's own arithmetic is as it was


@pytest.mark.long
def test_alignments(results):
    before = """struct alignas(8) Pair { float a, b; };
    struct __align__(32) Wide { float a; };
    struct __builtin_align__(16) Made { float a; __device__ Made() {} };
    struct Inner { char a; alignas(double) char b; };
    __constant__ alignas(64) float table[3];
    __device__ unsigned past(const volatile void* at, int bytes) { return size_t(at) % bytes; }"""
    declarations = (
        "alignas(64) float a[3]",
        "float a alignas(64) [3]",
        "__shared__  alignas(64) float a[3]",
        "alignas(64) __shared__ float a[3]",
        "__shared__ alignas(16 * sizeof(float)) float a[3]",
        "__shared__ static __align__(64) Made a[3]",
        "__shared__ float a[3] __attribute__((aligned(64)))",
        "extern __shared__ __align__(64) float a[]",
        "alignas(64) extern __shared__ float b[]; auto a = b",
        "extern __shared__ float c[] __attribute__((aligned(64))); auto a = c",
    )
    expected = {f"[] {{ {each}; return past(a, 64); }}()": 0 for each in declarations}
    expected |= {"alignof(Pair) + alignof(Wide) + alignof(Made) + sizeof(Inner) + past(table, 64)": 72}
    assert_all(results(expected, WORDS, ("unsigned",) * 2, "uint32", before, shared_bytes=64), expected)


def test_an_aligned_struct_is_not_taken_for_a_host_function(results):
    expected = {"Pair{x, 1}.a": REALS}
    assert_all(results(expected, REALS, ("float",) * 2, "float32", "struct alignas(8) Pair { float a, b; };"), expected)


def test_rounding_to_a_long_saturates(results):
    x = np.resize(np.float32([1e30, -1e30, 2.5, -2.5]), 32)
    found = results(["lrintf(x)", "llrint(double(x))", "std::lround(x)"], x, ("float", "long long"), np.int64)
    ends = [2**63 - 1, -(2**63)]
    assert [each[:4].tolist() for each in found.values()] == [[*ends, 2, -2], [*ends, 2, -2], [*ends, 3, -3]]
