"""How a user's CUDA file is read: its headers, its host code, its knobs and its flags."""

import numpy as np
import pytest
from own_kernels import SAXPY, checked, saxpy, tuned, written
from support import to_device, to_host

import gputune as gt
from gputune.core.trial import TrialError


def test_headers_are_found_and_errors_name_their_file_and_line(tmp_path):
    written(
        tmp_path,
        '#pragma once\n#include "inner.h"\n__device__ float times(float a, float b) { return a * b; }',
        "lib/own.h",
    )
    written(tmp_path, '#ifndef INNER\n#define INNER\n#include "own.h"\nconstexpr int ONE = 1;\n#endif', "lib/inner.h")
    source = (
        '#if 0\n#include <own.h>\n#endif\n/* #include "own.h" */\n#include <own.h> /* a\n*/\n#include "lib/own.h"\n'
    )
    source += SAXPY.replace("a * x[i]", "times(a, x[i]) * ONE")
    assert checked(saxpy(tmp_path, source, include=[tmp_path / "lib"])) == "cpu, whole"
    for broken, place in (
        (source.replace("* ONE", "* TWO"), r"saxpy.cu\(10\): error: identifier \"TWO\""),
        (source.replace("#endif\n", "#endif\nint 3;\n"), r"saxpy.cu\(4\): error"),
        ('\n#include "absent.h"\n' + source, r"saxpy.cu\(2\): .*absent.h"),
        ("\n#define BLOCK 128\n" + source, r"saxpy.cu\(2\): error: it defines the knob BLOCK"),
        (source.replace("void saxpy", "void other"), 'not in the source: identifier "saxpy"'),
    ):
        with pytest.raises(TrialError, match=place):
            checked(saxpy(tmp_path, broken, include=tmp_path / "lib"))
    written(tmp_path, "#pragma once\n\nfloat 4;", "lib/own.h")
    with pytest.raises(TrialError, match=r"own.h\(3\): error"):
        checked(saxpy(tmp_path, source, include=[tmp_path / "lib"]))
    written(tmp_path, '#include "own.h"', "lib/own.h")
    with pytest.raises(gt.Error, match="100 nested headers"):
        saxpy(tmp_path, source, include=[tmp_path / "lib"])


WHOLE_PROGRAM = """
#include <cuda.h>
#include <cuda_runtime.h>
#include <stdio.h>
#include <algorithm>
#include <cmath>
#include <iostream>
#include <vector>
#define CHECK(call) if ((call) != cudaSuccess) { std::cerr << "failed {" << std::endl; exit(1); }
#define DEVICE __device__ __forceinline__
using namespace std;
struct Timer { cudaEvent_t start; Timer() { cudaEventCreate(&start); } };
struct Pair { float a, b; };
void on_host(std::vector<float>& y, float a);
constexpr float one() { return 1; }
DEVICE float product(Pair p) { return p.a * std::max(p.b, -INFINITY) * one() * std::cos(0.0f); }
SAXPY
template <typename T>
static void launch(T* y) { saxpy<<<1, 32>>>(y, y, 1, 32); }
void on_host(std::vector<float>& y, float a) { for (auto& each : y) each *= a + '}'; }
int main(int argc, char** argv) {
#ifdef TIMED
    Timer timer;
#endif
    float* y;
    CHECK(cudaMalloc(&y, 1'000));
    launch(y);
}
"""


def test_a_files_host_code_is_left_out(tmp_path):
    source = WHOLE_PROGRAM.replace("SAXPY", SAXPY.replace("a * x[i]", "product({a, x[i]})"))
    assert checked(saxpy(tmp_path, source)) == "cpu, whole"


LAUNCH = "{ saxpy<<<1, 32>>>(y, y, 1, 32); }"
HOST_CODE = {
    "error macro": "#define check(e) { report((e), __LINE__); }\n"
    "inline void report(cudaError_t e, int line) { if (e) fprintf(stderr, cudaGetErrorString(e)); }",
    "launcher of its name": f"void saxpy(float* y) {LAUNCH}",
    "in capitals": f"namespace host {{ void LAUNCH(float* y) {LAUNCH} }}",
    "instantiated": f"template <class T> void run(T* y) {LAUNCH}\ntemplate void run<float>(float*);",
    "named as a variable is": "void n() { srand(time(0)); }",
    "after a macro": "#define NOTHING(x)\nNOTHING(1)\nint main() { return rand(); }",
    "branches": "#ifdef A\nint main() {\n#else\nint main(int, char**) {\n#endif\nreturn rand(); }\n#if 0\n{\n#endif",
    "variables": "#include <map>\n#include <stdexcept>\n#include <cublas_v2.h>\n"
    "using std::cout;\ncudaEvent_t start, stop;\nstd::vector<int> sizes{1, 2};\ncublasHandle_t handle;",
    "printing": "std::ostream& operator<<(std::ostream& out, float2 v) { return out << v.x; }",
    "named in capitals": "void GEMM(float* y) { *y = rand(); }\nauto now() -> double { return drand48(); }",
    "types": "#include <complex>\ntypedef std::complex<float> Z;\ntypedef struct { cudaStream_t s; } Job;\ntime_t t;",
    "methods": "struct V { __device__ V(); public: void show() { std::cout << x; } float x;\n"
    "friend std::ostream& operator<<(std::ostream& out, V v) { return out << v.x; } };\nstatic_assert(sizeof(V) == 4);",
    "a comment": "// Not for GPUTUNE_HOST.",
}


@pytest.mark.parametrize("name", HOST_CODE)
def test_so_is_host_code_in_its_other_forms(name, tmp_path):
    assert checked(saxpy(tmp_path, SAXPY + HOST_CODE[name])) == "cpu, whole"


def test_what_a_knob_a_flag_or_a_macro_names_is_kept(tmp_path):
    functions = "".join(f"float {name}(float x) {{ return x; }}\n" for name in ("by_knob", "by_flag", "by_macro"))
    source = functions + "#define MACRO by_macro\n__global__ void k(float* y) { *y = KNOB(FLAG(MACRO(3))); }"
    options = {"grid": 1, "block": 1, "reference": lambda v: {"y": 3}, "flags": "-DFLAG=by_flag"}
    kernel = gt.SourceKernel(written(tmp_path, source), "k", {"KNOB": ["by_knob"]}, {"y": np.zeros((), "f")}, **options)
    assert checked(kernel) == "cpu, whole"


@pytest.mark.parametrize(
    ("knob", "before", "value"),
    [
        ("block_size_x", "", 32),
        ("block_size_x", "#ifndef grid_size_x\n#define grid_size_x 1\n#endif\n", 32),
        ("block_size_x", "constexpr int grid_size_x = 7;\n", 72),
        ("BLOCK", "enum { grid_size_x = 7, block_size_y = 5 };\n", 75),
    ],
)
def test_a_file_for_kernel_tuner_gets_the_sizes_of_its_launch(knob, before, value, tmp_path):
    path = written(tmp_path, before + "__global__ void k(int* y) { *y = grid_size_x * 10 + block_size_y; }")
    options = {"grid": 3, "block": (4, 2), "reference": lambda v: {"y": value}}
    assert checked(gt.SourceKernel(path, "k", {knob: [4]}, {"y": np.zeros((), "i")}, **options)) == "cpu, whole"


def test_a_knob_may_be_a_parameter_of_the_template(tmp_path):
    source = "template <class T, unsigned int BLOCK = 1>\n" + SAXPY
    assert checked(saxpy(tmp_path, source, entry="saxpy<float, BLOCK>")) == "cpu, whole"


@pytest.mark.parametrize(
    ("line", "hint"),
    [("constexpr int BLOCK = 8;", "each knob is a macro"), ("#include <unheard_of.h>", "inside #ifndef GPUTUNE")],
)
def test_an_error_says_what_to_do(line, hint, tmp_path):
    with pytest.raises(TrialError, match=rf"saxpy.cu\(1\).*{hint}"):
        checked(saxpy(tmp_path, f"{line}\n{SAXPY}"))


def test_a_folder_in_the_flags_is_one_of_include(tmp_path):
    written(tmp_path, '#if !defined(A_H)\n#define A_H\n#include "a.h"\nconstexpr int ONE = 1;\n#endif', "lib/a.h")
    ways = [
        {"include": [tmp_path / "lib"], "flags": None},
        {"flags": f"-I{tmp_path}/lib"},
        {"flags": ["-I", f"{tmp_path}/lib"]},
    ]
    [kernel] = {saxpy(tmp_path, "#include <a.h>\n" + SAXPY, **way).render({"BLOCK": 32}) for way in ways}
    assert kernel.source.count("ONE = 1") == 1


@pytest.mark.parametrize(
    ("source", "hint"),
    [
        ("texture<float, 1> image;\n" + SAXPY, "no texture references"),
        (SAXPY.replace("x[i]", "__shfl_up(x[i], 1)"), "end in _sync"),
    ],
    ids=["texture", "shuffle"],
)
def test_what_cuda_has_removed_is_named(source, hint, tmp_path):
    with pytest.raises(TrialError, match=hint):
        checked(saxpy(tmp_path, source))


def test_the_flags_of_an_nvcc_command_work(tmp_path):
    line = "-O3 -g -lm -Xcompiler -fopenmp -arch=sm_52 -gencode arch=compute_70,code=sm_70 --expt-relaxed-constexpr"
    kernel = saxpy(tmp_path, flags=[*line.split(), "-Xptxas", "-O1", "-std", "c++17", "-lineinfo"])
    assert kernel.render(kernel.default).flags[1:] == ("-Xptxas=-O1", "-std=c++17", "-lineinfo")
    assert checked(kernel) == "cpu, whole"
    with pytest.raises(TrialError, match="unrecognized option"):  # nvcc would define it for kernels too
        checked(saxpy(tmp_path, flags=["-Xcompiler", "-Wall,-DSIZE=4"]))


def test_a_file_is_the_same_however_it_was_saved(tmp_path):
    source = "// µs, by José\n" + SAXPY
    saved = [source.encode(code) for code in ("utf-8-sig", "utf-16", "cp1252")] + [
        source.replace("\n", "\r\n"),
        source[:-1],
    ]
    assert len({saxpy(tmp_path, each).render({"BLOCK": 32}) for each in (source, *saved)}) == 1


def test_knobs_of_every_kind_and_flags_reach_both_compilers(tmp_path):
    source = "__global__ void k(TYPE* y) { const int list[] = {LIST};\n"
    source += "#ifndef ABSENT\n*y = list[1] * SCALE + ON + EXTRA;\n#endif\n}"
    space = {"TYPE": ["unsigned short"], "LIST": [(1, 4)], "SCALE": [0.5], "ON": [True], "ABSENT": [None]}
    arguments, options = {"y": np.zeros((), np.uint16)}, {"grid": 1, "block": 1, "reference": lambda v: {"y": 13}}
    path = written(tmp_path, source)
    assert checked(
        gt.SourceKernel(path, "k", space, arguments, flags=["-DEXTRA=10", "--use_fast_math", "-std=c++14"], **options)
    )
    with pytest.raises(gt.Error, match="one line of C"):
        gt.SourceKernel(path, "k", {"A": ["1\n#error"]}, arguments, **options).render({"A": "1\n#error"})


@pytest.mark.long
def test_a_flags_macro_reaches_the_gpu_and_the_export(cuda, tmp_path):
    kernel = saxpy(tmp_path, SAXPY.replace("a * x", "SCALE * x"), blocks=[32], flags=["-DSCALE=2"])
    assert tuned(kernel, tmp_path / "r.h5", "cuda").check == "gpu, whole"
    gt.export(tmp_path / "r.h5", tmp_path / "out")
    y, x = (to_device("cuda", np.ones(300, "f")) for _ in range(2))
    assert to_host(gt.load(tmp_path / "out", "cuda").bind(kernel.name)(y, x))[0] == 3
