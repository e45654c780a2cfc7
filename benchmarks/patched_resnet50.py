"""On a GPU: a patched ResNet-50 at batch 1 against PyTorch eager and torch.compile, each under a CUDA graph."""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

import gputune as gt

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from torch_models import resnet


def replay_seconds(module: Any, x: Any, expected: Any) -> float:
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            module(x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = module(x)
    samples = []
    for _ in range(15):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(20):
            graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 20e3)
    torch.testing.assert_close(y, expected, rtol=1e-3, atol=1e-3 * float(expected.abs().max()))
    return statistics.median(samples)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=600, help="of tuning")
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    module, x = resnet().eval(), torch.randn(1, 3, 224, 224)
    gt.tune(gt.load_tasks(module, example_inputs=(x,)), arguments.records, time_limit=arguments.seconds, runner="cuda")
    module, x = module.cuda(), x.cuda()
    expected, seconds = module(x), {}
    modules = {
        "patched": gt.load(arguments.records, "cuda").patch(module),
        "eager": module,
        "compiled": torch.compile(module),
    }
    for name, candidate in modules.items():
        seconds[name] = replay_seconds(candidate, x, expected)
        print(f"{name}: {seconds[name] * 1e3:.3f} ms on {torch.cuda.get_device_name()}", flush=True)
    print(f"{min(seconds['eager'], seconds['compiled']) / seconds['patched']:.2f}× the better of the two")


if __name__ == "__main__":
    main()
