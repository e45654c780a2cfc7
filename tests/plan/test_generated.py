"""The kernels that are generated for the operators between a network's layers."""

import itertools
import random

import ml_dtypes
import numpy as np
import pytest

import gputune as gt
from gputune.backend import nvrtc
from gputune.core.target import TARGETS
from gputune.plan import arena

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
from onnx_models import Builder, code_of, most_live_bytes, onnx_runtime, random_step  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")


def run(path, runner="offline", **inputs):
    return gt.load(None, runner).model(path).run(inputs)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(6))
def test_random_chains_match_onnx_runtime(seed, runner, tmp_path):
    rng = random.Random(seed)
    shape = tuple(rng.sample([1, 2, 3, 5, 19, 37], 3))
    net, values = Builder(x=shape), [("x", shape)]
    for _ in range(10):
        values.append(random_step(net, rng, *rng.choice(values[-2:]), values))
    path, x = net.save(tmp_path / "m.onnx", values[-1][0], values[5][0]), 3 * net.random(*shape)
    for got, expected in zip(run(path, runner, x=x), onnx_runtime(path, {"x": x}), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5 * max(1, np.abs(expected).max()), strict=True)


def test_a_chain_is_one_launch_and_a_reshape_is_none(tmp_path, plans):
    net = Builder(x=[4, 6], y=[6, 1])
    x = net.Reshape(net.MatMul(net.Reshape("x", [2, 2, 6]), net.random(6, 6)), [4, 6])
    x = net.Cast(net.Tanh(net.Mul(net.Transpose(x), "y")), to=code_of("float16"))
    path, inputs = net.save(tmp_path / "m.onnx", net.Flatten(x, axis=0)), {"x": net.random(4, 6), "y": net.random(6, 1)}
    np.testing.assert_allclose(run(path, **inputs)[0], onnx_runtime(path, inputs)[0], rtol=2e-3, strict=True)
    assert [call.kernel.split("_")[0] for call, _ in plans[0].launches()] == ["dense", "generated"]


@pytest.mark.parametrize("length", [7, 300, 5000])
def test_a_reduction_by_a_thread_a_warp_and_a_block(length, runner, tmp_path):
    net = Builder(x=[3, length])
    path = net.save(tmp_path / "m.onnx", net.ReduceSum("x", [1]), net.ArgMax("x", axis=1))
    x = net.rng.integers(-50, 50, (3, length)).astype(np.float32)
    total, place = run(path, runner, x=x)
    assert np.array_equal(total[:, 0], x.sum(1)) and np.array_equal(place[:, 0], x.argmax(1))


@pytest.mark.parametrize(
    ("dtype", "a", "b", "expected"),
    [
        ("bfloat16", [1, 3, -5], [2, 4, 2], [0.5, 0.75, -2.5]),
        ("float16", [1, -1, 0], [0, 0, 0], [np.inf, -np.inf, np.nan]),
        ("int32", [7, -7, -(2**31)], [2, 2, -1], [3, -3, -(2**31)]),
        ("uint64", [2**64 - 1], [3], [(2**64 - 1) // 3]),
    ],
)
def test_division_follows_the_dtype(dtype, a, b, expected, runner, tmp_path):
    net = Builder(a=[len(a)], b=[len(a)])
    path = net.save(tmp_path / "m.onnx", net.Div("a", "b"), elements=code_of(dtype))
    [got] = run(path, runner, a=np.array(a, dtype), b=np.array(b, dtype))
    assert got.dtype == dtype
    np.testing.assert_array_equal(got.tolist(), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
def test_every_float16_is_rounded_as_ml_dtypes_does(dtype, tmp_path):
    x, net = np.arange(2**16, dtype=np.uint16).view(np.float16), Builder(21, x=[2**16])
    casts = [net.Cast(net.Cast("x", to=code_of(dtype), saturate=saturate), to=1) for saturate in (0, 1)]
    plain, saturated = run(net.save(tmp_path / "m.onnx", *casts, x="float16"), x=x)
    most = np.inf if dtype == "bfloat16" else float(ml_dtypes.finfo(dtype).max)
    with np.errstate(all="ignore"):
        for got, wide in ((plain, x.astype(np.float32)), (saturated, x.astype(np.float32).clip(-most, most))):
            np.testing.assert_array_equal(got, wide.astype(dtype).astype(np.float32))


def test_a_dtype_that_an_operator_lacks_is_named(tmp_path):
    net = Builder(x=[2])
    with pytest.raises(gt.Error, match=r"input 'x'.*complex64"):
        gt.load(None, "offline").model(net.save(tmp_path / "m.onnx", net.Transpose("x"), x="complex64"))


def test_a_computed_index_never_reads_outside_its_table(runner, tmp_path):
    net = Builder(ids=[1, 2])
    table = net.random(5, 3, 2)
    model = gt.load(None, runner).model(net.save(tmp_path / "m.onnx", net.GatherND(table, net.Neg("ids")), ids="int64"))
    for ids in ([-5, 0], [0, 4], [2**40, 0], [-(2**63), 0]):
        with pytest.raises(gt.Error, match="indexes 5 by 3 rows"):
            model.run({"ids": np.array([ids])})
    assert np.array_equal(model.run({"ids": np.array([[-4, 3]])})[0], table[4:, 0])


def test_a_long_chain_and_a_wide_join_are_cut(tmp_path):
    net, x = Builder(x=[3]), "x"
    for _ in range(12):  # each step doubles what one kernel would read
        x = net.Mul(net.Sin(x), net.Cos(x))
    path = net.save(tmp_path / "m.onnx", net.Concat(x, *(net.random(2) for _ in range(40)), axis=0))
    inputs = {"x": net.random(3)}
    np.testing.assert_allclose(run(path, **inputs)[0], onnx_runtime(path, inputs)[0], rtol=1e-4)


def test_they_compile_for_every_target_without_spills(tmp_path, plans):
    net = Builder(19, x=[2, 3, 40, 60])
    x = net.Resize(net.InstanceNormalization("x", *net.random(2, 3)), "", np.float32([1, 1, 2, 2]), mode="linear")
    gt.load(None, "offline").model(net.save(tmp_path / "m.onnx", net.Cast(net.Mish(x), to=code_of("float8_e5m2"))))
    for kernel in plans[0].kernels.values():
        for target in TARGETS.values():
            assert {usage.spill_bytes for usage in nvrtc.build(kernel, target).usage.values()} == {0}


def test_buffers_that_live_together_never_overlap():
    rng = random.Random(0)
    for _ in range(100):
        lives = [arena.Life(rng.randrange(1, 5000), at := rng.randrange(12), at + rng.randrange(4)) for _ in range(15)]
        offsets = arena.pack(lives)
        for step in range(15):
            live = sorted(
                (at, life.nbytes) for at, life in zip(offsets, lives, strict=True) if life[1] <= step <= life[2]
            )
            assert all(at + size <= after for (at, size), (after, _) in itertools.pairwise(live))
        assert not any(at % 256 for at in offsets)


def test_the_arena_is_reused(tmp_path, plans):
    net, x = Builder(x=[64, 8]), "x"
    for _ in range(6):
        x = net.MatMul(x, net.random(8, 8))
    gt.load(None, "offline").model(net.save(tmp_path / "m.onnx", x))
    assert plans[0].arena_bytes == most_live_bytes(plans[0]) == 2 * 64 * 8 * 4


def test_the_nearest_pixel_is_onnx_runtimes(tmp_path):
    net, x = Builder(x=[1, 1, 1, 20]), np.arange(20, dtype=np.float32).reshape(1, 1, 1, 20)
    settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    resized = (
        net.Resize("x", "", np.float32([1, 1, 1, by]), **each) for by in (0.6, 0.8, 1.1, 1.6) for each in (settings, {})
    )
    path = net.save(tmp_path / "m.onnx", net.Concat(*resized, axis=3))
    assert np.array_equal(run(path, x=x)[0], onnx_runtime(path, {"x": x})[0])


def test_a_product_is_rounded_before_it_is_added(runner, tmp_path, plans):
    net, x = Builder(x=[64], y=[64]), np.random.default_rng(0).random(64, np.float32)
    path = net.save(tmp_path / "m.onnx", net.Add(net.Mul("x", "x"), "y"))
    assert not run(path, runner, x=x, y=-(x * x))[0].any()
    assert all(b"fma." not in nvrtc.build_ptx(kernel).cubin for kernel in plans[0].kernels.values())
