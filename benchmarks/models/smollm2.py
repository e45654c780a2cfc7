"""The README's Hugging Face example, with its kernels on the CPU, beside PyTorch's own tokens. It downloads 270 MB."""

import warnings

from transformers import AutoModelForCausalLM, AutoTokenizer

import gputune as gt

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    ours = gt.load(None, "offline").load_pretrained(NAME, dtype="float16")
    for label, model in {
        "gputune": ours,
        "PyTorch": AutoModelForCausalLM.from_pretrained(NAME, dtype="float16"),
    }.items():
        print(f"{label}: {tokenizer.decode(model.generate(**prompt, max_new_tokens=16)[0])}")
    print(
        f"{len(ours.gputune_layers)} layers in a step, {sum(layer.taken for layer in ours.gputune_layers)} of them ours"
    )
