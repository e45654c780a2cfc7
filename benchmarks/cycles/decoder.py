"""A token at Llama-3-8B's sizes on a V100, by the cycle model. Needs transformers, nvdisasm 12, and no GPU.

The launches are those of the plan that a patched model of two blocks gets, with offline winners for its layers.
"""

import argparse
import math
import warnings
from collections import Counter
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

import gputune as gt
from benchmarks.cycles.model import CLOCK_HZ, USUAL, V100, programs, simulate, walk_blocks
from gputune.backend import nvrtc
from gputune.core.analytic import LAUNCH_SECONDS
from gputune.core.kernel import Kernel
from gputune.integrations import region
from gputune.templates.built_in import BuiltInKernel

BLOCKS, TRIALS = 32, 16
SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
WORDS, HEAD = 128256, 128


def step_of(blocks: int, past: int) -> tuple[Counter[Any], list[Kernel]]:
    """Its layers, and its generated kernels at these sizes."""
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_hidden_layers=blocks, **SIZES))
    model, cache = model.half().to_empty(device="cpu"), DynamicCache()
    for block in range(blocks):
        cache.update(*torch.zeros(2, 1, SIZES["num_key_value_heads"], past, HEAD, dtype=torch.half), block)
    ids, generated = torch.ones(1, 1, dtype=torch.long), []

    def note(execution: Any, sizes: Any, addresses: Any) -> None:
        for call, launch in execution.plan.launches(sizes):
            if call.kernel in execution.plan.signatures:
                generated.append(replace(execution.plan.kernels[call.kernel], launches=(launch,)))

    with mock.patch.object(region.Execution, "run", note):
        fast = gt.load(None, "offline", "v100").patch(model)
        fast(ids, attention_mask=ids.repeat(1, past + 1), position_ids=past * ids, past_key_values=cache)
    return Counter(layer.workload for layer in fast.gputune_layers), generated


def seconds_of(kernel: Kernel) -> float:
    walks = [walk_blocks(each) for each in programs(kernel, nvrtc.build(kernel, V100).cubin)]
    assert not any(block.unknown for blocks, _ in walks for block in blocks)
    return sum(simulate(*each).seconds + LAUNCH_SECONDS for each in walks)


def tuned(workload: Any, past: int) -> tuple[float, int, int]:
    """Its seconds; the bytes of its weights and its cache; and those of all that it reads and writes."""
    config = gt.tune(workload, trials=TRIALS, runner="offline", target="v100").tasks[0].config
    wait = 0.0
    if workload.op == "attention":  # the model's data is zero, so the length is given as a size, and its load added
        workload = replace(workload.with_sizes(workload.free_sizes() | {"keys": past + 1}), reads_length=False)
        wait = USUAL.l2_latency / CLOCK_HZ
    kernel = BuiltInKernel(workload, V100).render(config)
    sizes = {b.name: b.nbytes * (1 + (b.role == "scratch")) for b in kernel.buffers}
    sizes |= {name: sizes[name] // workload.cache_shape[1] for name in workload.in_place}
    needed = sum(size for name, size in sizes.items() if name.rstrip("012") in ("w", "scales", "gain", "k", "v"))
    seconds = seconds_of(kernel) + wait
    knobs = " ".join(f"{knob}={value}" for knob, value in config.items())
    print(
        f"| {workload.describe()} | {1e6 * seconds:.1f} | {needed / seconds / V100.bandwidth:.0%} | {knobs} |",
        flush=True,
    )
    return seconds, needed, sum(sizes.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--past", type=int, default=1000, help="tokens in the cache")
    past = parser.parse_args().past
    warnings.simplefilter("ignore")
    layers, generated = step_of(2, past)
    counts = {workload: BLOCKS if count > 1 else 1 for workload, count in layers.items()}
    print(f"launches: {sum(count > 1 for count in counts.values())} for a block, and {len(generated)} generated ones")
    between = sum(map(seconds_of, generated))
    print(f"the generated ones take {1e6 * between:.1f} µs\n| layer | µs | of 900 GB/s | winner |")
    for bits in (None, 4):  # as in published checkpoints, the last layer keeps 16 bits
        totals = [between, 0.0, 0.0]
        for workload, count in counts.items():
            own = replace(workload, weight_bits=bits) if workload.op == "projection" and count > 1 else workload
            totals = [total + count * each for total, each in zip(totals, tuned(own, past), strict=True)]
        seconds, needed, moved = totals
        print(
            f"{bits or 16} bits: {1e3 * seconds:.2f} ms and {math.floor(1 / seconds)} tokens a second; "
            f"{needed / seconds / V100.bandwidth:.1%} of the bandwidth; bytes moved {moved / needed:.4f} × those needed"
        )


if __name__ == "__main__":
    main()
