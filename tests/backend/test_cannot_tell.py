"""Where the CPU does not know a GPU's result, a user's kernel is unchecked until its first use on a GPU."""

import numpy as np
import pytest
from faulty_gpu import new_model
from own_kernels import SAXPY, X, Y, checked, saxpy, tuned, written
from support import assert_close, to_device, to_host

import gputune as gt
from gputune.core.trial import TrialError

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")]
WARP_SUM = """__shared__ volatile int s[2 * BLOCK]; const int t = threadIdx.x;
    s[t] = 1, s[t + BLOCK] = 0; __syncthreads();
    for (int step = 16; step; step /= 2) { const int other = s[t + step]; SYNC s[t] += other; SYNC }
    __syncthreads(); a *= s[0] / 32;"""


def starting_with(code):
    return SAXPY.replace("    if (i", f"{code} if (i")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("a += 1u << (n - 268);", "width or more (saxpy.cu, line 3)"),
        ("const int share = n / i; if (i) a += share > n;", "division by zero"),
        ("a += (i - 2147483647 - 1) / (299 - n) == 7;", "division by zero, or one that overflows"),
        ("a += (n + i) * 1103515245 >> 8 == 7;", "a signed integer's overflow (saxpy.cu, line 3)"),
        (WARP_SUM.replace("SYNC", ""), "volatile memory with no __syncwarp"),
        ("static __device__ volatile int go; if (i == 40) go = 1; while (!go);", "waits in a loop"),
        ("static __device__ int go; while (!atomicOr(&go, i == 40) && i < 40);", "waits in a loop"),
        ("if (n < 0) a = tex1Dfetch<float>(cudaTextureObject_t(n), i);", "cannot run textures"),
        ("a += __vsadu4(n, n);", "the CPU lacks __vsadu4"),
    ],
)
def test_the_cause_is_named(code, cause, tmp_path):
    verdict = checked(saxpy(tmp_path, starting_with(code)))
    assert verdict.startswith("unchecked: ") and cause in verdict


@pytest.mark.parametrize(
    "code",
    [
        WARP_SUM.replace("SYNC", "__syncwarp();"),
        "__shared__ float unset[BLOCK]; const int read = unset[threadIdx.x]; if (n < 0) a = read;",
        "a += __mul24(n << 12, n << 12) == 7;",
    ],
)
def test_what_is_defined_raises_no_doubt(code, tmp_path):
    assert checked(saxpy(tmp_path, starting_with(code))) == "cpu, whole"


def test_an_overflow_is_no_excuse_for_a_wrong_output(tmp_path):
    with pytest.raises(TrialError, match="wrong"):
        checked(saxpy(tmp_path, starting_with("a += (n + i) * 1103515245;")))


@pytest.mark.parametrize("options", [{}, {"reference": None}])
def test_a_grid_that_is_too_large_for_the_cpu_is_no_timeout(options, tmp_path):
    kernel = saxpy(tmp_path, blocks=(32,), grid=2**26, **options)
    [task] = gt.tune([kernel], runner="offline", timeout=2).tasks
    assert task.config and task.check.startswith("unchecked") and "past the timeout" in task.check


def test_a_users_macros_do_not_reach_the_cpus_headers(tmp_path):
    source = "#include <cuda_fp16.h>\n#include <cooperative_groups.h>\n#include <algorithm>\n" + SAXPY
    path = written(tmp_path, source)
    arguments = {"y": Y, "x": X, "a": np.float32(2), "n": np.int32(300)}
    space = {"BLOCK": [32], "T": ["float"], "size": [2], "SIZE": [4]}
    options = {"grid": 10, "block": 32, "reference": lambda v: {"y": 2 * v["x"] + v["y"]}, "flags": "-DFRACTION"}
    kernel = gt.SourceKernel(path, "saxpy", space, arguments, **options)
    assert checked(kernel) == "cpu, whole"


@pytest.mark.parametrize(
    ("code", "options"), [('asm("" : "+f"(a));', {}), ("a += 1u << (n - 268);", {"reference": None})]
)
def test_a_wrong_winner_is_caught_on_first_use(code, options, standin, tmp_path):
    kernel = saxpy(tmp_path, starting_with(f"{code} a += BLOCK == 128;"), blocks=(32, 64, 128), **options)
    task = tuned(kernel, tmp_path / "r.h5")
    assert task.config == {"BLOCK": 128} and task.check.startswith("unchecked")
    new_model(standin, "v100", (code, ""))  # which is what a GPU makes of it
    with pytest.warns(gt.CheckWarning, match="is wrong on .*'BLOCK': 128"):
        gt.load(tmp_path / "r.h5", "cuda").bind(kernel)(y := to_device("cuda", Y), to_device("cuda", X))
    assert_close(to_host(y), 2 * X + Y)
