"""Quantized and gated dense layers, and the library's calls for a transformer's operators."""

from dataclasses import replace

import numpy as np
import pytest
from support import assert_close, built_in, to_device, to_host

import gputune as gt
from gputune.backend.host.device import HostDevice
from gputune.core.target import TARGETS
from gputune.core.trial import TrialError
from gputune.runner.check import check_kernel
from gputune.tools.inspection import inspect_kernel

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("bits", "group"), [(4, 128), (4, 8), (8, 40)])
def test_quantize_rounds_to_the_nearest_level(dtype, bits, group):
    w = normal(6, 301) * np.array([[1], [1e-3], [100], [0], [1], [1e-6]]) + np.array([[0], [0], [0], [0], [7], [0]])
    w = w.astype(dtype)
    packed = gt.quantize(w, bits, group)
    back, exact = packed.dequantize(), w.astype(float)
    steps = packed.scales[..., 0].astype(float).repeat(group, axis=1)[:, :301]
    rounding = np.abs(exact) * gt.Dense((1,), (1, 1), dtype).element.epsilon + 2**-24 * (dtype == "float16")
    assert back.dtype == w.dtype and (np.abs(back.astype(float) - exact) <= 0.505 * steps + rounding).all()
    spans = np.maximum(exact.max(axis=1), 0) - np.minimum(exact.min(axis=1), 0)
    assert (steps.max(axis=1) <= 1.01 * spans / (2**bits - 1) + 2**-24).all() and not back[3].any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gt.quantize(normal(4, 8), 3), "one of 4, 8"),
        (lambda: gt.quantize(normal(4, 8), 4, 12), "multiple of 8"),
        (lambda: gt.quantize(normal(8)), "features, depth"),
        (lambda: gt.quantize(normal(4, 8) * np.inf), "infinite"),
        (lambda: gt.quantize([[1.0]]), "NumPy"),
        (lambda: gt.Dense((8,), (4, 8), group=64), "weight_bits too"),
        (lambda: gt.Dense((8,), (4, 8), weight_bits=4, precision="tf32"), "not for quantized"),
        (lambda: gt.Dense((8,), (5, 8), gated=True), "even number"),
        (lambda: gt.Matmul((4, 8), (7, 4)), "one K"),
        (lambda: gt.load(None, "offline").bind(gt.Dense((8,), (4, 8)), w=gt.quantize(normal(4, 8))), "does not take"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(gt.Error, match=message):
        make()


@pytest.mark.parametrize("rows", [1, 21])
def test_a_packed_weight_gives_what_it_stands_for(runner, rows):
    lib, x, bias = gt.load(None, runner), normal(rows, 200, dtype="float16"), normal(12, dtype="float16")
    packed = gt.quantize(to_device(runner, normal(12, 200, dtype="float16", seed=1) / 16))
    gates, values = np.split(x.astype(float) @ to_host(packed.dequantize()).T.astype(float) + bias, 2, axis=1)
    y = lib.dense(to_device(runner, x), packed, to_device(runner, bias), activation="silu", gated=True)
    assert_close(y, gates / (1 + np.exp(-gates)) * values)


@pytest.mark.parametrize("rows", [1, 20])
def test_a_swapped_nibble_is_caught(rows):
    operator = built_in(gt.Dense((rows, 256), (8, 256), "float16", weight_bits=4))
    config = operator.default()
    kernel = operator.render(config)
    swapped = kernel.source.replace("i % WORD_CODES / 2 * WEIGHT_BITS", "(i % WORD_CODES / 2 ^ 1) * WEIGHT_BITS")
    launcher = HostDevice().load(replace(kernel, source=swapped))
    for case in operator.cases():
        with pytest.raises(TrialError, match="wrong"):
            check_kernel(HostDevice(), kernel, launcher, case, operator.tolerance(config, case))


def test_the_4_bit_gemv_reads_each_weight_once_in_16_byte_loads():
    operator = built_in(gt.Dense((1, 4096), (64, 4096), "float16", weight_bits=4))
    config = {"variant": "gemv"} | operator.variants["gemv"].default()
    kernel = operator.render(config)
    [launch] = inspect_kernel(kernel, TARGETS["v100"])
    warps, features = config["threads"] // 32, config["features"]
    # A warp's rounds: a row's 2,048 bytes of codes are 4 requests, and as many for their scales; x is 16.
    assert launch["traffic"]["global_requests"] == warps * (features * 2 * 4 + 16 + 1)


def test_the_calls_agree_with_pytorch(torch_device):
    torch = pytest.importorskip("torch")
    lib, functional = gt.load(None, "cuda"), torch.nn.functional
    shapes = ((2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8), (8,), (5, 7))
    q, k, v, w, added = (torch.from_numpy(normal(*s, seed=i)).to(torch_device) for i, s in enumerate(shapes))
    packed = gt.quantize(k[0, 0], 8)
    pairs = [
        (lib.matmul(q[:, :2], k.transpose(2, 3)), q[:, :2] @ k.transpose(2, 3)),
        (lib.matmul(q[..., :0], k[0, 0, :0]), q[..., :0] @ k[0, 0, :0]),
        (lib.dense(q, packed), q @ packed.dequantize().T),
        (lib.layer_norm(q, w), functional.layer_norm(q, (8,), w)),
        (lib.layer_norm(q, w, w, 0.1, residual=q), functional.layer_norm(2 * q, (8,), w, w, 0.1)),
        (lib.rms_norm(q, w), functional.rms_norm(q, (8,), w, 1e-6)),
        (lib.softmax(q), q.softmax(-1)),
    ]
    for mask, causal, scale in ((None, True, None), (added, False, 0.3), (added > -1, False, None)):
        theirs = functional.scaled_dot_product_attention(q, k, v, mask, 0, causal, scale=scale, enable_gqa=True)
        pairs.append((lib.attention(q, k, v, mask, causal, scale), theirs))
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
