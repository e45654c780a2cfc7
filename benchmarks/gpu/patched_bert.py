"""On a GPU: BERT-base's encoder in float16, at length 128 and batch 1, tuned and patched, against eager PyTorch.

Prints the seconds of each, as JSON: under a CUDA graph, and called plainly.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

import gputune as gt
from benchmarks.gpu.patched_resnet50 import both_ways, patched_and_eager


class Layer(nn.Module):
    def __init__(self, width: int = 768, heads: int = 12) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.first, self.second = nn.LayerNorm(width, 1e-12), nn.LayerNorm(width, 1e-12)

    def forward(self, x: Any) -> Any:
        q, k, v = (
            part(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (self.query, self.key, self.value)
        )
        x = self.first(x + self.output(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))
        return self.second(x + self.feed(x))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=300, help="of tuning")
    parser.add_argument("--small", action="store_true", help="one narrow layer, for the stand-in")
    arguments = parser.parse_args()
    layers, width, heads, length = (1, 64, 2, 16) if arguments.small else (12, 768, 12, 128)
    module, x = nn.Sequential(*(Layer(width, heads) for _ in range(layers))).eval(), torch.randn(1, length, width)
    expected = module(x).half()
    module, x = module.half().cuda(), x.half().cuda()
    gt.tune(gt.load_tasks(module, example_inputs=x), arguments.records, time_limit=arguments.seconds, runner="cuda")
    modules = patched_and_eager(arguments.records, module, x)
    print(json.dumps({name: both_ways(candidate, x, expected) for name, candidate in modules.items()}))


if __name__ == "__main__":
    main()
