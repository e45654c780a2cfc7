"""The configs that serve a layer without tuning: the default, and the plainest."""

import random

import pytest
from draws import PLAIN, SPLIT, TF32, VARIANTS, draw_forms, draw_ranges, draw_workload
from support import built_in

import gputune as gt
from gputune.backend import nvrtc
from gputune.core.kernel import launch_problem
from gputune.core.target import TARGETS
from gputune.runner import jobs

NARROW = ("float16", "bfloat16")


def draw_large_dense(rng):
    m, n, k = (rng.choice((17, 100, 768, 1001, 4096, 11008)) for _ in "mnk")
    dtype, precision = rng.choice([*PLAIN, TF32, SPLIT])
    return gt.Dense((m, k), (n, k), dtype, precision=precision)


def draw(rng, op, variant):
    workload = draw_workload(rng, op, variant)
    if op == "dense" and rng.random() < 0.5:
        workload = draw_forms(rng, workload)
    return draw_ranges(rng, workload) if rng.random() < 0.4 else workload


@pytest.mark.long
def test_defaults_are_valid_for_any_shape_on_any_target():
    rng = random.Random(0)
    huge = [
        gt.Dense((2**24, 8), (16, 8)),
        gt.Conv2d((1, 70000, 4, 4), (140000, 2, 3, 3), groups=35000),
        gt.BroadcastAdd((2**33,), (1,)),
    ]
    large = [draw_ranges(rng, draw_forms(rng, draw_large_dense(rng))) for _ in range(40)]
    large += [draw_large_dense(rng) for _ in range(40)]
    for workload in [*huge, *large, *(draw(rng, *rng.choice(VARIANTS)) for _ in range(300))]:
        for target in TARGETS.values():
            operator = built_in(workload, target)
            default = operator.default()
            assert operator.problem(default) is None
            assert launch_problem(operator.render(default), target) is None
            assert operator.estimate(default) >= operator.roofline() > 0


@pytest.mark.parametrize(
    ("target", "dtype", "precision", "product", "attention"),
    [
        ("v100", "float16", None, "volta", "volta"),
        ("v100", "bfloat16", None, "volta", "volta"),
        ("v100", "float32", "split", "volta", "simt"),
        ("a100", "float32", "split", "mma", "simt"),
        ("t4", "bfloat16", None, "simt", "simt"),
        ("t4", "float16", None, "wmma", "mma"),
        ("t4", "float32", "tf32", "simt", "simt"),
        *((target, dtype, None, "mma", "mma") for target in ("a100", "l4", "h100") for dtype in NARROW),
        *((target, "float32", "tf32", "mma", "simt") for target in ("a100", "l4", "h100")),
        ("h100", "float32", None, "simt", "simt"),
    ],
)
def test_defaults_use_the_tensor_cores_that_the_gpu_has(target, dtype, precision, product, attention):
    def variant(workload):
        return built_in(workload, target).default()["variant"]

    types = {"dtype": dtype, "precision": precision}
    assert variant(gt.Dense((128, 768), (768, 768), **types)) == product
    assert variant(gt.Matmul((12, 128, 64), (12, 64, 128), **types)) == product
    assert variant(gt.Conv2d((1, 64, 56, 56), (64, 64, 3, 3), padding=1, **types)) == product
    stem = (
        f"{product}_stem"
        if (product, dtype) in (("volta", "float16"), *(("mma", each) for each in NARROW))
        else product
    )
    assert variant(gt.Conv2d((1, 3, 224, 224), (64, 3, 7, 7), 2, 3, **types)) == stem
    assert variant(gt.Dense((1, 768), (768, 768), **types)) == "gemv"
    assert variant(gt.Attention((1, 12, 128, 64), (1, 12, 128, 64), dtype=dtype)) == attention


@pytest.mark.long
@pytest.mark.parametrize(
    ("target", "dtype"), [("v100", "float16"), ("v100", "bfloat16"), ("a100", "bfloat16"), ("v100", "float32")]
)
@pytest.mark.parametrize(("m", "n", "k"), [(4096, 4096, 4096), (128, 768, 768), (1, 4096, 4096)])
def test_a_default_does_not_spill_and_is_estimated_near_the_best(m, n, k, target, dtype):
    operator = built_in(gt.Dense((m, k), (n, k), dtype, bias=True), target)
    default = operator.default()
    usage = nvrtc.build(operator.render(default), operator.target).usage
    assert not any(entry.spill_bytes for entry in usage.values())
    assert operator.estimate(default) <= 1.25 * min(map(operator.estimate, operator.space().configs()))


@pytest.mark.long
@pytest.mark.parametrize(("op", "variant"), VARIANTS)
def test_the_plainest_config_is_one_valid_launch_on_any_target(op, variant):
    rng = random.Random(f"{op} {variant}")
    for workload in (draw(rng, op, variant) for _ in range(8)):
        for target in TARGETS.values():
            operator = built_in(workload, target)
            config = operator.plainest()
            kernel = operator.render(config)
            assert operator.problem(config) is None and launch_problem(kernel, target) is None
            assert len(kernel.launches) == 1 and not kernel.with_role("scratch", "packed")
            if op in ("dense", "conv2d", "matmul", "attention"):
                assert config["variant"] == ("wmma" if workload.dtype == "float16" and op != "attention" else "simt")


@pytest.mark.parametrize(("op", "variant"), [pair for pair in VARIANTS if pair[1] in ("mma", "gemv", "depthwise")])
def test_the_plainest_config_is_right(op, variant):
    operator = built_in(draw(random.Random(f"{op} {variant}"), op, variant), "a100")
    assert jobs.check_on_host(operator, operator.plainest(), 60).startswith("cpu")
