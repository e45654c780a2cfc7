"""The headers of the system and of NVIDIA's libraries, in a user's file."""

import numpy as np
import pytest
from own_kernels import SAXPY, checked, saxpy, tuned, written

import gputune as gt
from gputune.backend import nvrtc
from gputune.core.target import TARGETS
from gputune.core.trial import TrialError

WORDS = {"BLOCK": [32], "T": [3], "size": [2], "value": [1], "type": ["float"]}


def including(headers):
    return "".join(f"#include <{name}>\n" for name in headers.split())


def with_words(folder, source, expected, **options):
    """One warp runs `k`, with knobs that are named like the libraries' own words."""
    arguments = {"y": np.zeros(32, np.float32)}
    options |= {"grid": 1, "block": 32, "reference": lambda v: {"y": np.full(32, expected)}}
    return gt.SourceKernel(written(folder, source), "k", WORDS, arguments, **options)


def built(kernel, target="v100"):
    return nvrtc.build(kernel.render(kernel.default), TARGETS[target])


HOST_PROGRAM = """
#include "unistd.h"
using namespace std;
using namespace std::chrono;
static struct timeval started;
FILE* log_file;
MPI_Comm world;
cudnnHandle_t handle;
pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
std::uniform_real_distribution<float> uniform(0, 1);
thrust::device_vector<float> on_device;
static vector<string> names{"a", "b"};
double now() { timeval t; gettimeofday(&t, 0); return t.tv_sec + omp_get_wtime(); }
int main() { thrust::sort(on_device.begin(), on_device.end()); return now(); }
"""


def test_headers_that_only_host_code_needs_are_skipped(tmp_path):
    headers = "sys/time.h pthread.h omp.h mpi.h cudnn.h curand.h filesystem thrust/sort.h thrust/functional.h"
    source = including(headers) + HOST_PROGRAM + SAXPY.replace("const int i", "const uint32_t i")
    assert checked(saxpy(tmp_path, source)) == "cpu, whole"


@pytest.mark.parametrize("header", ["<own.h>", '"timer.h"', '"config"', "<cub/block/absent.cuh>"])
def test_any_other_missing_header_is_an_error_at_its_line(header, tmp_path):
    with pytest.raises(TrialError, match=rf"saxpy.cu\(3\): .*{header[1:-1]}"):
        built(saxpy(tmp_path, including("omp.h cuda_fp16.h") + f"#include {header}\n" + SAXPY))


LONG_LONG = "typedef unsigned long long uint64_t;\n"
AS_NVCC_TAKES_THEM = {
    "own 64 bits": including("unistd.h sys/time.h") + LONG_LONG + "static_assert(sizeof(int32_t) == 4);",
    "own for NVRTC": f"#ifdef __CUDACC_RTC__\n{LONG_LONG}#else\n#include <stdint.h>\n#endif\n#include <vector>\n"
    "__device__ void count(uint64_t* n) { atomicAdd(n, 1); }",
    "own macro": "#define uint32_t unsigned\n#include <unistd.h>\nstatic_assert(sizeof(uint32_t) == 4);",
    "own words": "#define T float\n#define N 4\n#include <cstdint>\nconstexpr std::uint_least8_t cuda = N;",
    "in C": 'extern "C" {\n#include <stdint.h>\n#include <sys/time.h>\n}',
    "with no header": "static_assert(sizeof(int64_t) == sizeof(ulong));",
    "after a pattern": '#define FILES "data/*.bin"\nstatic_assert(sizeof(int64_t) == 8); /* bytes */',
    "by way of another": including("cufft.h iostream") + "static_assert(std::max(sizeof(cufftComplex), 1ul) == 8);",
    "C's macros": "#include <cstddef>\nstatic_assert(offsetof(float2, y) == 4 && FLT_MANT_DIG < CHAR_MAX);",
    "NVRTC's branches": "#if !defined(__CUDACC_RTC__) || defined(__GNUC__) || !__CUDACC__\n#error\n#endif",
}


@pytest.mark.parametrize("name", AS_NVCC_TAKES_THEM)
def test_standard_names_are_there_and_leave_a_files_own_alone(name, tmp_path):
    assert checked(saxpy(tmp_path, f"{AS_NVCC_TAKES_THEM[name]}\n{SAXPY}")) == "cpu, whole"


@pytest.mark.parametrize(
    ("header", "found"),
    [('"own.h"', 1), ("<cuda_fp16.h>", 1), ("<cmath>", 1), ('"absent.h"', 0), ("<own.h>", 0)],
)
def test_has_include_is_the_same_for_nvrtc_and_the_cpu(header, found, tmp_path):
    (tmp_path / "own.h").touch()
    source = f"#if __has_include({header}) != {found}\n#error\n#endif\n{SAXPY}"
    assert checked(saxpy(tmp_path, source)) == "cpu, whole"


@pytest.mark.long
def test_a_files_own_integers_go_with_the_libraries(tmp_path):
    source = including("type_traits") + LONG_LONG + including("cooperative_groups.h") + SAXPY
    assert checked(saxpy(tmp_path, source)) == "cpu, whole"


def test_an_error_in_a_librarys_template_names_the_line_that_uses_it(tmp_path):
    source = including("algorithm") + "__device__ void f(float2 v) {\nstd::min(v, v); }\n" + SAXPY
    with pytest.raises(TrialError, match=r"no operator.*used at saxpy.cu\(3\)"):
        built(saxpy(tmp_path, source))


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(nvrtc, "header_folders", list)
    for header, package in (("curand_kernel.h", "curand"), ("cub/cub.cuh", "cuda-cccl")):
        with pytest.raises(TrialError, match=rf"saxpy.cu\(1\): .*pip install nvidia-{package}-cu12"):
            built(saxpy(tmp_path, including(header) + SAXPY))


def test_a_knob_is_as_the_file_left_it_after_a_header(tmp_path):
    with pytest.raises(TrialError, match=r"saxpy.cu\(2\): error: it defines the knob BLOCK"):
        built(saxpy(tmp_path, "#include <stdio.h>\n#define BLOCK 8\n" + SAXPY))
    built(saxpy(tmp_path, "#undef BLOCK\n#define BLOCK 8\n#include <stdio.h>\nstatic_assert(BLOCK == 8);\n" + SAXPY))


@pytest.mark.long
def test_only_the_users_own_code_sees_the_knobs(tmp_path):
    written(tmp_path, "#include <cooperative_groups.h>\nconstexpr type OWN = T * size;", "own.h")
    source = '#include <cuda_fp16.h>\n#include "own.h"\n' + including("type_traits algorithm")
    source += "__global__ void k(float* y) { y[threadIdx.x] = std::max<type>(OWN, 0) + T + value; }"
    assert checked(with_words(tmp_path, source, 10)) == "cpu, whole"


@pytest.mark.long
@pytest.mark.parametrize(("step", "target"), [(1, "v100"), (-1, "h100")])
def test_libraries_come_in_any_order(step, target, tmp_path):
    headers = (
        "stdint.h type_traits algorithm cooperative_groups.h cooperative_groups/memcpy_async.h cuda/barrier "
        "cuda_awbarrier.h cuda/std/complex thrust/pair.h curand_kernel.h cub/cub.cuh cuda_pipeline.h"
    )
    source = including(" ".join(headers.split()[::step]))
    source += """using namespace std;
    static_assert(is_same_v<int64_t, long> && is_same_v<cuda::std::uint64_t, size_t>, "as with nvcc");
    __global__ void k(float* y) { *y = abs(T) + sqrt(*y) + get<0>(make_tuple(1)) + thrust::make_pair(1, 2).first; }"""
    built(with_words(tmp_path, source, 0), target)


CUB = """#include <cub/cub.cuh>
__global__ void k(float* y) {
    using Reduce = cub::BlockReduce<type, BLOCK>;
    __shared__ Reduce::TempStorage storage;
    y[threadIdx.x] = __shfl_sync(~0u, Reduce(storage).Reduce(threadIdx.x, cub::Sum()), 0);
}"""
CURAND = """#include <curand_kernel.h>
__global__ void k(float* y) {
    curandState state;
    curand_init(1, threadIdx.x, 0, &state);
    for (int i = 0; i < 10000; ++i) y[threadIdx.x] += curand_uniform(&state) / 10000;
}"""


@pytest.mark.long
@pytest.mark.parametrize("runner", ["offline", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("source", "expected"), [(CUB, 496), (CURAND, 0.5)], ids=["cub", "curand"])
def test_a_kernel_uses_a_library(source, expected, runner, tmp_path):
    task = tuned(with_words(tmp_path, source, expected, rtol=0, atol=0.02), runner=runner)
    assert task.config, task.failure
    assert runner == "offline" or not task.check.startswith("unchecked")
