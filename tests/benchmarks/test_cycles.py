"""The cycle model, on kernels whose bounds are known."""

import pytest
from support import built_in

import gputune as gt
from benchmarks.cycles.model import V100, machine_of, programs, simulate, walk_blocks
from gputune.backend import nvrtc
from gputune.backend.sass import find_disassembler

pytestmark = [pytest.mark.long, pytest.mark.skipif(not find_disassembler(), reason="nvdisasm is not installed")]


@pytest.mark.parametrize(
    ("workload", "slower"),
    [
        (gt.Dense((1280, 1024), (1024, 1024), "bfloat16"), "tensor_latency=200"),
        (gt.Dense((8, 2048), (8192, 2048), "float16", weight_bits=4), "dram_bytes=3"),
    ],
)
def test_a_good_kernel_is_near_its_roofline_and_follows_the_machine(workload, slower):
    operator = built_in(workload)
    kernel = operator.render(operator.default())
    results = [simulate(*walk_blocks(each)) for each in programs(kernel, nvrtc.build(kernel, V100).cubin)]
    assert not any(walk.unknown for result in results for walk in result.walks)
    assert operator.roofline() < results[-1].seconds < 2 * operator.roofline()
    assert simulate(results[-1].walks, machine=machine_of(slower)).seconds > 1.1 * results[-1].seconds
