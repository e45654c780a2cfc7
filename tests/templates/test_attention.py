"""Attention's errors, its edge cases against PyTorch, and the faults that its check has to catch."""

import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from draws_attention import draw
from support import assert_close, built_in

import gputune as gt
from gputune.backend import nvrtc
from gputune.backend.host.device import HostDevice
from gputune.core.kernel import launch_problem
from gputune.core.target import TARGETS
from gputune.core.trial import Failure, TrialError
from gputune.runner.check import GuardedBuffers, check_kernel
from gputune.templates.tunable import Case
from gputune.tools.inspection import inspect_kernel

SHAPE = (2, 4, 8, 16)
TILES = {"block_m": 32, "warp_m": 16, "block_n": 32}
CONFIGS = {
    "simt": TILES,
    "volta": TILES | {"hold_queries": 1},
    "mma": TILES | {"hold_queries": 0},
    "split": {"threads": 64, "rows": 2, "depth": 2, "splits": 3},
}


def rendered(layer, variant, target=None):
    operator = built_in(layer, target or ("a100" if variant == "mma" else "v100"))
    config = {"variant": variant} | CONFIGS[variant]
    assert operator.problem(config) is None
    return operator, config, operator.render(config)


def check(operator, config, kernel):
    device = HostDevice()
    launcher = device.load(kernel)
    for case in operator.cases():
        check_kernel(device, kernel, launcher, case, operator.tolerance(config, case))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": (4, 8, 16)}, "4 axes"),
        ({"key": (1, 4, 8, 16)}, "one batch size"),
        ({"query": (gt.Range(1, 2), 4, 8, 16)}, "one batch size"),
        ({"key": (2, 4, 8, 32)}, "one head size"),
        ({"query": (1, 1, 1, 257), "key": (1, 1, 1, 257)}, "at most 256"),
        ({"key": (2, 3, 8, 16)}, "divides"),
        ({"key": (2, 4, 9, 16), "layout": "joined"}, "as many keys as queries"),
        ({"query": (2, 4, 0, 16)}, "query's shape"),
        ({"query": (2, gt.Range(1, 4), 8, 16)}, "takes a Range only"),
        ({"mask": (8, 7)}, "does not broadcast"),
        ({"mask": (1, 1, 1, 1, 8)}, "does not broadcast"),
        ({"key": (2, 4, gt.Range(1, 8), 16), "mask": (8,)}, "does not broadcast"),
        ({"key": (2, 4, gt.Range(1, 8), 16), "mask": (gt.Range(2, 8),)}, "does not broadcast"),
        ({"mask_kind": "float"}, "mask_kind"),
        ({"layout": "NCHW"}, "layout"),
        ({"causal": "no"}, "causal must be"),
        *(({"scale": scale}, "scale must be") for scale in (np.nan, np.inf, 1e39, 10**400, "1", True)),
    ],
)
def test_bad_fields_are_named(changes, message):
    with pytest.raises(gt.Error, match=message):
        gt.Attention(**{"query": SHAPE, "key": SHAPE} | changes)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_scale_is_spelt_one_way(dtype):
    def layer(scale):
        return gt.Attention((1, 1, 4, 80), (1, 1, 4, 80), dtype=dtype, scale=scale)

    assert layer(80**-0.5) == layer(np.float32(80**-0.5)) == layer(np.asarray(80**-0.5, dtype)[()]) == layer(None)
    assert layer(0.3).name == layer(np.float32(0.3)).name == layer(layer(0.3).scale).name != layer(None).name
    assert layer(-0.0).name == layer(0).name


def test_causal_work_is_what_the_queries_see():
    layer = gt.Attention((1, 2, 3, 8), (1, 1, 100, 8), True, (3, 100), "float16")
    assert layer.flops == 4 * 2 * (1 + 2 + 3) * 8
    assert layer.bytes_read() == 2 * (2 * 3 * 8 + 2 * 3 * 8) + (1 + 2 + 3)


@pytest.mark.parametrize("seed", range(30))
def test_the_reference_agrees_with_pytorch(seed):
    torch = pytest.importorskip("torch")
    layer = draw(random.Random(seed), "simt")
    for case in built_in(layer).cases():
        inputs = layer.vendor_inputs(case.inputs).items()
        tensors = {name: torch.from_numpy(a if a.dtype == bool else a.astype(float)) for name, a in inputs}
        got = dict(layer.vendor_calls(torch))["sdpa math"](**tensors)
        np.testing.assert_allclose(got.numpy(), case.expected, atol=1e-9)


@pytest.mark.parametrize(
    ("variant", "dtype"), [("simt", "float32"), ("volta", "float16"), ("mma", "bfloat16"), ("split", "bfloat16")]
)
def test_masked_rows_and_huge_scores_are_as_in_pytorch(variant, dtype):
    torch = pytest.importorskip("torch")
    layer = gt.Attention((1, 2, 6, 16), (1, 1, 70, 16), mask=(6, 70), dtype=dtype, mask_kind="added")
    rng, lowest = np.random.default_rng(0), float(ml_dtypes.finfo(dtype).min)
    inputs = {name: rng.standard_normal(shape) for name, shape in layer.input_shapes.items()}
    mask = inputs["mask"][0, 0]
    mask[0], mask[1], mask[2, :69], mask[3, 1:], mask[4, :40] = -np.inf, lowest, lowest, -np.inf, -np.inf
    inputs["q"][:, :, 5] *= 10000
    inputs = {name: values.astype(dtype) for name, values in inputs.items()}
    q, k, v, mask = (torch.from_numpy(values.astype(np.float32)) for values in inputs.values())
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).numpy()

    device, kernel = HostDevice(), rendered(layer, variant)[2]
    buffers = GuardedBuffers(device, kernel, Case(inputs, expected))
    buffers.run(device.load(kernel))
    assert_close(buffers.arrays["y"], expected)
    assert not buffers.arrays["y"][:, :, 0].astype(float).any()


@pytest.mark.long
@pytest.mark.parametrize("variant", ["volta", "mma", "split"])
def test_a_float32_mask_in_a_float16_layer(variant):
    layer = gt.Attention((1, 2, 6, 16), (1, 1, 72, 16), mask=(6, 72), dtype="float16", mask_kind="added_float32")
    check(*rendered(layer, variant))
    assert replace(layer, dtype="float32").mask_kind == "added"


@pytest.mark.parametrize("scale", [1e-35, -1e20, 3e38])
def test_extreme_scales_pass_the_check(scale):
    check(*rendered(gt.Attention((1, 1, 40, 8), (1, 1, 40, 8), True, scale=scale), "simt"))


SEEN = "return CAUSAL ? smaller(keys, row + 1) : keys;"
LONG = {"query": (1, 1, 1, 8), "key": (1, 1, 4099, 8)}
SQUARE = {"query": (1, 1, 300, 8), "key": (1, 1, 300, 8), "causal": True}
FAULTS = {
    "the last key is dropped": (LONG, SEEN, "return keys - 1;"),
    "late rows see a key too many": (SQUARE, SEEN, "return smaller(keys, row + 1 + (row > 290));"),
    "the last row misses its own key": (SQUARE, SEEN, "return smaller(keys - 1, row + 1);"),
    "the mask's end is shifted": (LONG | {"mask": (4099,)}, "(row + key + at,", "(row + key + at - (key > 4080),"),
}


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "variant", "dtype"),
    [
        *((fault, *each) for fault in FAULTS for each in (("volta", "float16"), ("mma", "bfloat16"))),
        ("the last key is dropped", "simt", "float32"),
        ("the last key is dropped", "split", "bfloat16"),
        ("the mask's end is shifted", "split", "float16"),
    ],
)
def test_the_check_catches_a_planted_fault(fault, variant, dtype):
    fields, right, wrong = FAULTS[fault]
    operator, config, kernel = rendered(gt.Attention(**fields, dtype=dtype), variant)
    check(operator, config, kernel)
    assert kernel.source.count(right) == 1
    with pytest.raises(TrialError) as caught:
        check(operator, config, replace(kernel, source=kernel.source.replace(right, wrong)))
    assert caught.value.failure is Failure.WRONG


def test_the_check_catches_a_last_key_that_only_the_scores_lack():
    operator, config, kernel = rendered(gt.Attention(**LONG, dtype="bfloat16"), "mma")
    source = kernel.source.replace("keys.fetch_at_barrier(end -", "keys.fetch_at_barrier(end - 1 -")
    with pytest.raises(TrialError, match="on random inputs"):
        check(operator, config, replace(kernel, source=source))


def test_a_t4_uses_its_tensor_cores():
    operator, config, kernel = rendered(gt.Attention((1, 2, 40, 24), (1, 1, 70, 24), dtype="float16"), "mma", "t4")
    nvrtc.build(kernel, TARGETS["t4"])
    check(operator, config, kernel)


def test_a_split_follows_the_real_length():
    layer = gt.Attention((1, 1, 1, 64), (1, 1, gt.Range(1, 4096), 64))
    short, device, kernel = layer.within({"keys": 48}), HostDevice(), rendered(layer, "split")[2]
    inputs = {name: np.ones(shape, np.float32) for name, shape in short.input_shapes.items()}
    buffers = GuardedBuffers(device, kernel, Case(inputs, short.reference(inputs), sizes={"keys": 48}))
    buffers.run(device.load(kernel))
    assert buffers.arrays["partials"][0, :, 0, 65].tolist() == [16, 16, 16]  # each share's total weight


@pytest.mark.parametrize("target", TARGETS)
def test_defaults_serve_very_large_ranges(target):
    many = gt.Range(1, 2**14)
    for layer in (
        gt.Attention((many, 12, many, 64), (many, 4, many, 64), True, (many, 1, 1, many), "float16"),
        gt.Attention((many, 512, many, 8), (many, 512, many, 8)),
        gt.Attention((many, 16, many, 256), (many, 16, many, 256)),
    ):
        for piece in (layer, *layer.pieces()):
            operator = built_in(piece, target)
            kernel = operator.render(operator.default())
            assert operator.problem(operator.default()) is None and launch_problem(kernel, operator.target) is None
            assert sum(buffer.nbytes for buffer in kernel.buffers if buffer.role == "scratch") < 2**22


def test_a_grid_that_is_spread_over_three_axes_is_right(monkeypatch):
    monkeypatch.setattr("gputune.templates.ops.attention.tiles.MOST_BLOCKS", 1)
    operator, config, kernel = rendered(
        gt.Attention((gt.Range(1, 2), 4, gt.Range(1, 70), 8), (gt.Range(1, 2), 2, 9, 8)), "simt"
    )
    assert kernel.launches[0].grid == (4, 3, 2)
    check(operator, config, kernel)


def test_no_estimate_is_under_the_roofline():
    for queries, keys, causal in ((4096, 4096, True), (4096, 64, True), (16, 8192, True), (1, 4096, False)):
        for target, dtype in (("v100", "float16"), ("t4", "float32"), ("h100", "bfloat16")):
            operator = built_in(gt.Attention((8, 12, queries, 64), (8, 4, keys, 64), causal, dtype=dtype), target)
            assert min(map(operator.estimate, operator.space().configs())) >= operator.roofline()


@pytest.mark.long
@pytest.mark.parametrize("variant", ["simt", "volta", "mma"])
def test_tiles_have_no_bank_conflicts_and_causal_blocks_are_skipped(variant):
    def traffic(causal):
        operator, _, kernel = rendered(gt.Attention((1, 1, 256, 64), (1, 1, 256, 64), causal, None, "float16"), variant)
        return inspect_kernel(kernel, operator.target)[0]["traffic"]

    whole, causal = traffic(False), traffic(True)
    assert whole["bank_conflicts"] == causal["bank_conflicts"] == 0
    assert 0 < causal["shared_requests"] < 0.65 * whole["shared_requests"]
