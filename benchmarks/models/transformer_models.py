"""Two published transformers on gputune's kernels, against their usual runtimes. It downloads both.

    python -m benchmarks.models.transformer_models [minilm] [smollm]

It needs onnxruntime, transformers and PyTorch. The kernels run on the CPU, so this measures errors, and no times.
"""

import argparse
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import gputune as gt

LENGTHS = (*range(1, 14), 15, 16, 17, 21, 26, 31, 32)
PROMPT = "The capital of France"


def minilm() -> None:
    import onnxruntime

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    shapes = {"input_ids": (1, gt.Range(1, max(LENGTHS)))}
    tasks = gt.load_tasks(path, shapes=shapes)
    pieces = sum(len(task.workload.pieces()) for task in tasks)
    with tempfile.TemporaryDirectory() as folder:
        gt.tune(tasks, Path(folder) / "records.h5", pieces, runner="offline")
        model = gt.load(Path(folder) / "records.h5", "offline", strict=True).model(path, shapes)
    session, rng, errors = onnxruntime.InferenceSession(path), np.random.default_rng(0), []
    for length in LENGTHS:
        inputs = {
            "input_ids": rng.integers(1000, 30000, (1, length)),
            "attention_mask": (np.arange(length) < length - length // 4).astype(np.int64)[None],
            "token_type_ids": rng.integers(0, 2, (1, length)),
        }
        errors.append(np.abs(model.run(inputs)[0] - session.run(None, inputs)[0]).max())
    print(f"all-MiniLM-L6-v2: {len(tasks)} tasks as {pieces} kernels, one trial each, loaded with strict=True")
    print(f"  largest difference from ONNX Runtime at {len(LENGTHS)} lengths: {max(errors):.1e} (target 1e-4)")
    for length in (min(LENGTHS), max(LENGTHS)):
        # The first norm ends the embeddings, and each layer ends with its second.
        layers, norms = Counter(), 0
        for call, _ in model._first.plan.launches([length]):
            layers[(norms + 1) // 2] += 1
            norms += call.kernel.startswith("norm")
        print(f"  at length {length}, each layer's launches: {[layers[at] for at in range(1, 7)]}")


def smollm() -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids

    def load(dtype):
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()

    def logits(module):
        with torch.no_grad():
            return module(input_ids=ids, use_cache=False).logits.double()

    def error(module):
        return (logits(module) - exact).square().mean().sqrt().item()

    exact, lib = logits(load(torch.float32)), gt.load(None, "offline")
    print(f"SmolLM2-135M-Instruct, {ids.numel()} tokens: RMS error of the logits, whose spread is {exact.std():.2f}")
    for dtype in (torch.bfloat16, torch.float16):
        module = load(dtype)
        patched = lib.patch(module)
        ours, theirs = error(patched), error(module)
        taken = dict(Counter(layer.workload.op for layer in patched.layers if layer.taken))
        print(f"  {dtype}: ours {ours:.4f}, PyTorch's {theirs:.4f}, {ours / theirs:.2f}× (target 1.5×); ours: {taken}")
    for bits, group in ((8, 128), (4, 128), (4, 32)):
        ours = error(lib.patch(module, weight_bits=bits, group=group))
        print(f"  {dtype} with {bits}-bit weights in groups of {group}: {ours:.4f}")


if __name__ == "__main__":
    parts = {"minilm": minilm, "smollm": smollm}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)} (default: both)")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - parts.keys():
        parser.error(f"there is no part {min(unknown)}")
    warnings.simplefilter("ignore", gt.UntunedWarning)
    for part in chosen:
        parts[part]()
