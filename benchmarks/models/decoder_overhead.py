"""What a patched decoder costs beside its kernels: the host's time for a token, and the memory for its weights.

It needs transformers and no GPU. The model is a Llama of 32 layers, so narrow that PyTorch's own kernels take next to
no time. Ours take the GPU path over the stand-in, whose driver here accepts each call and launches nothing.
"""

import gc
import itertools
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import gputune as gt
from benchmarks.gpu import standin

TOKENS, WARM_UP = 60, 10


def llama(width: int, layers: int) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=96, num_hidden_layers=layers, eos_token_id=None, **sizes)).eval()


def token_seconds(model: Any) -> float:
    """The median within `generate()`, whose own work counts too."""
    stamps: list[float] = []
    streamer = SimpleNamespace(put=lambda _: stamps.append(time.perf_counter()), end=lambda: None)
    model.generate(torch.ones(1, 4, dtype=torch.long), max_new_tokens=TOKENS, do_sample=False, streamer=streamer)
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(stamps[WARM_UP:]))


def tensor_bytes() -> int:
    gc.collect()
    tensors = (
        each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter) and not each.is_meta
    )
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        configure, address_of = standin.install(Path(scratch)), torch.Tensor.data_ptr
        standin.install_torch()
        configure(idle_graphs=True)
        model, lib = llama(256, 4), gt.load(None, "cuda")
        own = tensor_bytes()
        for freeze in (False, True):
            (fast := lib.patch(model, compare=False, freeze=freeze))(
                torch.ones(1, 2, dtype=torch.long), use_cache=False
            )
            print(f"memory with freeze={freeze}, over the model's: {tensor_bytes() / own:.3f}")
        fast = lib.patch(model := llama(32, 32), compare=False)
        token_seconds(fast)
        torch.Tensor.data_ptr = address_of  # without the stand-in's bookkeeping
        pairs = [(token_seconds(fast), token_seconds(model)) for _ in range(3)]
        ours, eager = map(min, zip(*pairs, strict=True))
        print(f"host time for a token: {ours * 1e3:.2f} ms patched, {eager * 1e3:.2f} ms eager: {ours / eager:.2f}")


if __name__ == "__main__":
    main()
