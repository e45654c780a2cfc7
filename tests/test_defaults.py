"""The configs that serve a layer without tuning: the default, and the plainest."""

import random

import pytest
from draws import VARIANTS, draw_forms, draw_ranges, draw_workload
from support import built_in

from gputune.core.kernel import launch_problem
from gputune.core.target import TARGETS
from gputune.runner import jobs


def draw(rng, op, variant):
    workload = draw_workload(rng, op, variant)
    if op == "dense" and rng.random() < 0.5:
        workload = draw_forms(rng, workload)
    return draw_ranges(rng, workload) if rng.random() < 0.4 else workload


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
