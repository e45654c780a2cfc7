"""The peak memory of `lib.load_pretrained`, over the size of a 4-bit checkpoint's files.

The checkpoints are Llamas of random codes, in groups of 128. Each is loaded in a new process, after a tiny one that
brings in the imports. The host's figure is the growth of Linux's peak resident size, which counts the pages of a file
while they are mapped, and not the page cache. With a GPU, that of PyTorch's allocator there is printed too.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

import gputune as gt

GROUP = 128
NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODELS = {"tiny": ((128, 128, 1, 1, 1), 32), "1B": ((2048, 5632, 22, 32, 4), 32000)}
MODELS["8B"] = (4096, 14336, 32, 32, 8), 128256


def words(*shape: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def write(folder: Path, size: str, method: str) -> int:
    """Returns the bytes of its files. GPTQ's has desc_act."""
    sizes, vocabulary = MODELS[size]
    settings = {"quant_method": method, "bits": 4, "group_size": GROUP, "desc_act": method == "gptq"}
    config = LlamaConfig(vocab_size=vocabulary, **dict(zip(NAMES, sizes, strict=True)), quantization_config=settings)
    with torch.device("meta"):
        weights = LlamaForCausalLM(config).state_dict()
    tensors = {}
    for name, weight in weights.items():
        if not name.endswith("_proj.weight"):
            tensors[name] = torch.ones(weight.shape, dtype=torch.float16)
            continue
        features, depth = weight.shape
        parts = {"qzeros": words(depth // GROUP, features // 8), "scales": torch.rand(depth // GROUP, features).half()}
        if method == "gptq":
            parts |= {"qweight": words(depth // 8, features), "g_idx": torch.randperm(depth).int() // GROUP}
        else:
            parts["qweight"] = words(depth, features // 8)
        tensors |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return sum(path.stat().st_size for path in folder.iterdir())


def status_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def measure(scratch: Path, file_bytes: int) -> str:
    lib = gt.load(None)
    lib.load_pretrained(scratch / "tiny")
    before, started = status_bytes("VmRSS"), time.perf_counter()
    device = lib.load_pretrained(scratch / "model").device
    peaks = f"host {(status_bytes('VmHWM') - before) / file_bytes:.3f}"
    if device.type == "cuda":
        peaks += f", GPU {torch.cuda.max_memory_reserved() / file_bytes:.3f}"
    return f"loaded onto {device} in {time.perf_counter() - started:.1f} s; peak memory over the files: {peaks}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["1B", "8B"], default="1B", help="TinyLlama's sizes, or Llama-3-8B's")
    size = parser.parse_args().size
    for method in ("gptq", "awq"):
        with tempfile.TemporaryDirectory() as scratch:
            write(Path(scratch, "tiny"), "tiny", method)
            file_bytes = write(Path(scratch, "model"), size, method)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(f"{method}, {file_bytes / 1e6:.0f} MB:", pool.submit(measure, Path(scratch), file_bytes).result())


if __name__ == "__main__":
    main()
