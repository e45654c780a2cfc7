"""Generated kernels that are large enough for packs, tiles and reductions in parts."""

import random

import numpy as np
import pytest

import gputune as gt
from gputune.plan.generated import reductions, sharing

pytest.importorskip("onnxruntime")
from c_model import run_in_c
from faulty_gpu import new_model
from onnx_models import Builder, onnx_runtime, random_step

pytestmark = [pytest.mark.filterwarnings("ignore::gputune.UntunedWarning"), pytest.mark.long]
LAST, FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
TILED, PACKED = "const index_t tiles", "load<Pack<"


def joined(net):
    return net.Transpose(net.Concat("x", net.Neg("x"), axis=1), perm=LAST)


# Each one's shape, dtype and chain, and what its kernels' source has.
CASES = {
    "broadcast": ((2, 24, 54, 52), "float16", lambda net: net.Mul("x", net.Slice("x", [0, 0], [1, 1], [2, 3])), PACKED),
    "slices": ((700, 408), "float32", lambda n: n.Sub(*(n.Slice("x", [a], [a + 200], [1]) for a in (8, 202))), PACKED),
    "pad": ((40, 60, 56), "float32", lambda net: net.Pad("x", [0, 1, 2, 0, 1, 6]), "Pack<"),
    "concat": ((2, 24, 44, 38), "float16", joined, TILED),
    "concat within a pack": ((2, 20, 45, 38), "float16", joined, TILED),
    "odd tiles": ((3, 67, 27, 25), "float32", lambda net: net.Transpose("x", perm=LAST), TILED),
    "bytes": ((432, 400), "int8", lambda net: net.Less(net.Cast(net.Transpose("x"), to=1), 0.0), TILED),
    "depth to space": ((1, 16, 96, 88), "float16", lambda net: net.DepthToSpace("x", blocksize=2), PACKED),
    "gather": ((90, 520), "float32", lambda net: net.Gather("x", net.rng.integers(-90, 90, 300)), PACKED),
    "long rows": ((3, 100_004), "float32", lambda net: net.ReduceSum("x", [1]), PACKED),
    "columns": ((3001, 96), "float32", lambda net: net.ArgMax("x", axis=0), "member"),
    "channels last": ((2, 96, 88, 64), "float32", lambda n: n.ReduceSum(n.Transpose("x", perm=FIRST), [2, 3]), PACKED),
    "axes apart": ((5, 12, 72, 64), "float32", lambda net: net.ReduceMin("x", axes=[0, 2, 3]), PACKED),
}


def whole_numbers(net, shape, dtype):
    return net.rng.integers(-40, 40, shape).astype(dtype)


@pytest.mark.parametrize("name", CASES)
def test_they_match_onnx_runtime(name, runner, tmp_path, plans):
    shape, dtype, chain, text = CASES[name]
    net = Builder(x=shape)
    path, inputs = net.save(tmp_path / "m.onnx", chain(net), x=dtype), {"x": whole_numbers(net, shape, dtype)}
    [got] = gt.load(None, runner).model(path).run(inputs)
    np.testing.assert_array_equal(got, onnx_runtime(path, inputs)[0], strict=True)
    assert any(text in kernel.source for kernel in plans[0].kernels.values())


def test_their_sizes_may_vary(tmp_path, plans):
    net = Builder(x=[1, 40, "height", "width"])
    path = net.save(tmp_path / "m.onnx", joined(net), net.ReduceSum("x", [2, 3]), net.Mul("x", net.random(40, 1, 1)))
    model = gt.load(None, "offline").model(path, shapes={"x": (1, 40, gt.Range(2, 128), gt.Range(2, 120))})
    for size in ((2, 3), (37, 51), (128, 120)):
        inputs = {"x": whole_numbers(net, (1, 40, *size), "float32")}
        for got, expected in zip(model.run(inputs), onnx_runtime(path, inputs), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)
    assert all(any(text in kernel.source for kernel in plans[0].kernels.values()) for text in (TILED, PACKED))


@pytest.mark.parametrize("seed", range(6))
def test_random_chains_with_lower_thresholds(seed, tmp_path, monkeypatch):
    for name in ("LARGE", "FEWEST_THREADS", "FAR"):
        monkeypatch.setattr(sharing, name, 2)
    for name in ("LARGE", "SHORTEST_ROW_PART", "SHORTEST_COLUMN_PART"):
        monkeypatch.setattr(reductions, name, 8)
    rng = random.Random(seed)
    shape = tuple(rng.sample([2, 3, 4, 6, 8, 12, 20], 4))
    net, values = Builder(x=shape), [("x", shape)]
    for _ in range(8):
        values.append(random_step(net, rng, *rng.choice(values[-2:]), values))
    path, inputs = net.save(tmp_path / "m.onnx", values[-1][0], values[4][0]), {"x": 3 * net.random(*shape)}
    for got, expected in zip(gt.load(None, "offline").model(path).run(inputs), onnx_runtime(path, inputs), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5 * max(1, np.abs(expected).max()), strict=True)


def test_they_run_from_c_after_a_group_norm(tmp_path):
    net = Builder(x=[1, 24, 80, 72])
    x = net.InstanceNormalization("x", *net.random(2, 24))
    path, inputs = (
        net.save(tmp_path / "m.onnx", joined(net), net.ReduceMax(x, axes=[0, 2])),
        {"x": net.random(1, 24, 80, 72)},
    )
    gt.tune(gt.load_tasks(path), tmp_path / "r.h5", 2, runner="offline")
    gt.export(tmp_path / "r.h5", tmp_path / "export", model=path)
    for got, expected in zip(run_in_c(tmp_path / "export", inputs), onnx_runtime(path, inputs), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["concat", "broadcast"])
def test_the_check_on_first_use_finds_a_fault_in_a_pack(name, standin, tmp_path):
    shape, dtype, chain, _ = CASES[name]
    net = Builder(x=shape)
    path = net.save(tmp_path / "m.onnx", chain(net), x=dtype)
    new_model(standin, "v100", (">> (i * BITS % 32) & MASK", "& MASK"))
    with pytest.raises(gt.Error, match="no kernel is left for generated_"):
        gt.load(runner="cuda").model(path)
