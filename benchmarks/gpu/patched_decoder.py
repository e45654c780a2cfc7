"""On a GPU: a decoder of SmolLM2-135M's sizes with random float16 weights, tuned on what it ran, against eager PyTorch.

Prints the seconds for each new token at batch 1, as JSON.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import gputune as gt

WIDTH, HEAD, KEY_HEADS, HIDDEN, LAYERS, WORDS = 576, 64, 3, 1536, 30, 49152
PROMPT, NEW = 32, 128


def rotated(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        sizes = (WIDTH, KEY_HEADS * HEAD, KEY_HEADS * HEAD, WIDTH, HIDDEN, HIDDEN)
        self.q, self.k, self.v, self.output, self.gate, self.up = (nn.Linear(WIDTH, size, False) for size in sizes)
        self.down = nn.Linear(HIDDEN, WIDTH, False)

    def forward(self, x: Any, angles: tuple[Any, Any], past: Any) -> tuple[Any, Any]:
        y = self.first(x)
        q, k, v = (part(y).unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in (self.q, self.k, self.v))
        q, k = rotated(q, *angles), rotated(k, *angles)
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=past is None, enable_gqa=True)
        y = self.second(x := x + self.output(y.transpose(1, 2).flatten(2)))
        return x + self.down(functional.silu(self.gate(y)) * self.up(y)), (k, v)


class Decoder(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(WORDS, WIDTH), nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WORDS, False)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))

    def forward(self, ids: Any, positions: Any, cache: list[Any]) -> tuple[Any, list[Any]]:
        x, kept = self.embed(ids), []
        angles = (positions[:, None] * 1e5 ** -torch.linspace(0, 1, HEAD // 2, device=ids.device)).repeat(1, 2)
        turns = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for block, past in zip(self.blocks, cache, strict=True):
            x, present = block(x, turns, past)
            kept.append(present)
        return self.head(self.norm(x[:, -1:])), kept


def generate(module: Any, ids: Any, count: int) -> Any:
    """The last logits, after tokens that are fixed, so that every module does the same work."""
    logits, cache = module(ids, torch.arange(ids.shape[1], device=ids.device), [None] * len(module.blocks))
    for position in torch.arange(ids.shape[1], ids.shape[1] + count, device=ids.device)[:, None]:
        logits, cache = module(ids[:, :1].clone(), position.clone(), cache)
    return logits.float().cpu()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=300, help="of tuning")
    arguments = parser.parse_args()
    module, ids = Decoder(LAYERS).half().cuda().eval(), torch.randint(WORDS, (1, PROMPT), device="cuda")
    generate(probe := gt.load(None, "cuda").patch(module, compare=False), ids, NEW)
    gt.tune(gt.load_tasks(probe), arguments.records, time_limit=arguments.seconds, runner="cuda")
    times, expected = {}, generate(module, ids, NEW)
    for name, candidate in {"patched": gt.load(arguments.records, "cuda").patch(module), "eager": module}.items():
        torch.testing.assert_close(generate(candidate, ids, NEW), expected, rtol=0, atol=0.05)
        started = time.perf_counter()
        generate(candidate, ids, NEW)
        times[name] = {"called plainly": (time.perf_counter() - started) / NEW}
    print(json.dumps(times))


if __name__ == "__main__":
    main()
