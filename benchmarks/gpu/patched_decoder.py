"""On a GPU: the tokens a second of `generate()` at batch 1, beside eager PyTorch's, and their share of the bandwidth.

It runs SmolLM2-135M, with its published weights if they can be had, and then random weights of Llama-3-8B's sizes, in
float16 and in 4 bits. Eager PyTorch always runs float16. After each it prints all the figures so far, as JSON.
"""

import argparse
import contextlib
import importlib.util
import json
import time
from pathlib import Path
from typing import Any

import torch

import gputune as gt
from benchmarks.gpu.llama import LLAMA_8B, SMOL_135M, Sizes, pack_randomly, random_llama
from gputune.backend.gpu import Gpu

PUBLISHED = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, NEW = 32, 64
AGREEING = 4  # tokens. Later ones may part ways at a near tie


def timed(model: Any, ids: Any, new: int) -> tuple[float, Any]:
    """The seconds for one more token, without the prompt's; and the tokens."""
    times = []
    for count in (new // 4, new) * 2:  # the first two compile
        started = time.perf_counter()
        tokens = model.generate(ids, max_new_tokens=count, min_new_tokens=count, do_sample=False).cpu()
        times.append(time.perf_counter() - started)
    return (times[3] - times[2]) / (new - new // 4), tokens


def bytes_of_a_token(model: Any, sizes: Sizes, length: int) -> int:
    """Of its weights, without the embedding's table, and of its cache."""
    weights = sum(each.nbytes for name, each in model.state_dict().items() if "embed_tokens" not in name)
    key_width = sizes.hidden_size // sizes.num_attention_heads * sizes.num_key_value_heads
    return int(weights + 4 * length * key_width * sizes.num_hidden_layers)


def smol(sizes: Sizes, device: Any, from_transformers: bool) -> tuple[str, Any]:
    if from_transformers and sizes == SMOL_135M:
        from transformers import AutoModelForCausalLM

        with contextlib.suppress(OSError):
            return "SmolLM2-135M", AutoModelForCausalLM.from_pretrained(PUBLISHED, dtype=torch.float16).to(device)
    return "SmolLM2-135M's sizes", random_llama(sizes, device, from_transformers)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=0, help="of tuning for each model; with 0, defaults run")
    parser.add_argument("--small", action="store_true", help="narrow models, for the stand-in")
    parser.add_argument("--plain", action="store_true", help="do without transformers, even if it is installed")
    arguments, gpu, figures = parser.parse_args(), Gpu(), {}
    device, target = gpu.torch_device(torch), gpu.info.target
    from_transformers = bool(importlib.util.find_spec("transformers")) and not arguments.plain
    ids, new = torch.arange(PROMPT, device=device)[None], 8 if arguments.small else NEW

    def measure(name: str, model: Any, sizes: Sizes, eager: float | None = None) -> float:
        def patched() -> Any:
            return gt.load(arguments.records if arguments.records.exists() else None, "cuda").patch(
                model, compare=False
            )

        if arguments.seconds:
            timed(probe := patched(), ids, new)
            tasks = [task for task in gt.load_tasks(probe) if task.workload.free_sizes().get("rows", 1) == 1]
            gt.tune(tasks, arguments.records, time_limit=arguments.seconds, runner="cuda")
        seconds, tokens = timed(patched(), ids, new)
        expected = model.generate(ids, max_new_tokens=AGREEING, min_new_tokens=AGREEING, do_sample=False).cpu()
        eager = eager or timed(model, ids, new)[0]
        figures[name] = {
            "tokens_a_second": 1 / seconds,
            "eager": 1 / eager,
            "bandwidth": bytes_of_a_token(model, sizes, PROMPT + new // 2) / seconds / target.bandwidth,
            "agrees": torch.equal(tokens[:, : PROMPT + AGREEING], expected),
        }
        print(json.dumps({"models": figures, "transformers": from_transformers}), flush=True)
        return eager

    # A GPU of 16 GB holds half of the blocks.
    large = LLAMA_8B._replace(num_hidden_layers=32 if target.memory_bytes > 20e9 else 16)
    small, large = (Sizes(64, 96, 1, 4, 2, 96),) * 2 if arguments.small else (SMOL_135M, large)
    measure(*smol(small, device, from_transformers), small)
    name, model = f"{large.num_hidden_layers} blocks of 8B's sizes", random_llama(large, device, from_transformers)
    eager = measure(name, model, large)
    pack_randomly(model)
    measure(f"{name}, 4 bits", model, large, eager)


if __name__ == "__main__":
    main()
