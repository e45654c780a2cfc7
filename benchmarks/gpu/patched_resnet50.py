"""On a GPU: a patched ResNet-50 at batch 1 against the module that it came from, with PyTorch's default precision.

Prints the seconds with frozen weights, with live ones and in PyTorch, as JSON: under a CUDA graph, and called plainly.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch_models import resnet

import gputune as gt


def seconds(call: Callable[[], object]) -> float:
    samples = []
    for _ in range(15):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(20):
            call()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 20e3)
    return statistics.median(samples)


def both_ways(module: Any, x: Any, expected: Any) -> dict[str, float]:
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            module(x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = module(x)
    times = {"under a graph": seconds(graph.replay), "called plainly": seconds(lambda: module(x))}
    torch.testing.assert_close(y.cpu(), expected, rtol=0, atol=1e-2 * float(expected.abs().max()))  # TF32's error
    return times


def patched_and_eager(records: Path, module: Any, x: Any) -> dict[str, Any]:
    lib = gt.load(records, "cuda")
    return {"patched": lib.patch(module, x, freeze=True), "live": lib.patch(module, x), "eager": module}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=Path, required=True, help="a record file or an export, of resnet50")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    parser.add_argument("--small", action="store_true", help="small_resnet.py in its place")
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    if arguments.small:
        from benchmarks.gpu.small_resnet import module, x
    else:
        module, x = resnet().eval(), torch.randn(1, 3, 224, 224)
    expected = module(x)
    module, x = module.cuda(), x.cuda()
    modules = patched_and_eager(arguments.records, module, x)
    for layer in modules["patched"].layers:
        print(f"{layer.name}: {'taken' if layer.taken else 'left'}, {layer.reason}", file=sys.stderr)
    if arguments.compile:
        modules["compiled"] = torch.compile(module)
    print(json.dumps({name: both_ways(candidate, x, expected) for name, candidate in modules.items()}))


if __name__ == "__main__":
    main()
