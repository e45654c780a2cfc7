"""What a kernel is run on before its first use, and the outputs that it is held to."""

import math
import random

import numpy as np
import pytest
from draws import VARIANTS, draw_forms, draw_ranges, draw_workload
from support import built_in

import gputune as gt
from gputune.core.sampling import Sampler, seeded
from gputune.core.workload import Workload
from gputune.library.checks.probe import Probe, operator_probes


class FewIndices(Sampler):
    def choose(self, size, cost=1, most=256):
        return super().choose(size, cost, min(most, 3))


@pytest.mark.parametrize(("op", "variant"), VARIANTS)
def test_a_sample_is_part_of_the_reference(op, variant):
    rng = random.Random(f"{op} {variant}")
    for draw in range(8):
        workload = draw_workload(rng, op, variant)
        workload = draw_forms(rng, workload) if op == "dense" and draw % 2 else workload
        values = workload.check_values(np.random.default_rng(draw)).arrays
        inputs = seeded({name: np.asarray(each, workload.dtype_of(name)) for name, each in values.items()})
        sampler = FewIndices(inputs, np.random.default_rng(draw))
        places, expected = (each.reshape(-1) for each in workload.sample(sampler))
        whole = Workload.sample(workload, sampler)[1].reshape(-1)
        assert {0, whole.size - 1} <= set(places) and len(set(places)) == len(places), workload
        np.testing.assert_allclose(expected, whole[places], rtol=1e-9, atol=1e-12, err_msg=str(workload))
        changes = workload.changes({name: sampler.whole(name, shape) for name, shape in workload.input_shapes.items()})
        for name, cache in changes.items():
            places, expected = workload.samples(sampler)[name]
            assert places.size and np.allclose(expected, cache.flat[places], rtol=1e-9, atol=1e-12), workload


@pytest.mark.parametrize(
    "layer",
    [
        gt.Dense((4096, 4096), (128256, 4096), "bfloat16"),
        gt.Conv2d((256, 64, 512, 512), (64, 64, 3, 3), padding=1, dtype="float16"),
        gt.Matmul((64, 16, 2048, 2048), (16, 2048, 64), "float16"),
        gt.Attention((8, 32, 8192, 128), (8, 8, 8192, 128), True, dtype="bfloat16", layout="joined"),
        gt.Norm((2**20, 4096), dtype="bfloat16"),
        gt.Pool2d((512, 64, 512, 512), 3, 2, 1),
        gt.BroadcastAdd((2**22, 1024), (1024,)),
    ],
    ids=lambda layer: layer.op,
)
def test_a_large_layer_is_sampled_with_bounds_that_tell(layer):
    operator = built_in(layer, "a100")
    [probe] = operator_probes(operator, operator.default())
    assert 1000 < len(probe.places) < 2**21 and probe.places.max() == math.prod(layer.output) - 1
    low, high = probe.low.astype(np.float64), probe.high.astype(np.float64)
    assert np.mean((low <= np.roll(low, 1)) & (np.roll(low, 1) <= high)) < 0.2, "a neighbour's value would pass"
    again = Probe.from_dict(probe.thinned().to_dict())
    assert len(again.places) == 256 and np.array_equal(again.low, probe.thinned().low)


def test_ranges_are_checked_at_their_lowest_and_past_a_tile():
    operator = built_in(gt.Dense((gt.Range(1, 2**24), 64), (64, 64)))
    assert [probe.sizes for probe in operator_probes(operator, operator.default())] == [{"rows": 1}, {"rows": 259}]
    for seed in range(20):
        rng = random.Random(seed)
        operator = built_in(draw_ranges(rng, draw_workload(rng, *rng.choice(VARIANTS))))
        for probe in operator_probes(operator, operator.default()):
            assert operator.workload.serves(operator.workload.within(probe.sizes))
