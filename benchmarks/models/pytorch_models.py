"""Published models through torch.compile and lib.patch, with the kernels on the CPU: errors, and our share of the work.

Needs torchvision and transformers, and downloads three models. Images are small and texts short, as the CPU is slow.
"""

import argparse
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torchvision
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_models import pytorchs_operators

import gputune as gt
from gputune.library.first_use import Gate
from gputune.runtime.execution import Execution

SIDE, TOKENS = 64, 8


def image_model(make: Callable[[], Any]) -> tuple[Any, Any]:
    """With random weights, none of them zero, and batch norms that have seen some data."""
    module = make()
    for parameter in module.parameters():
        if parameter.abs().max() < 1e-5:
            parameter.normal_(0, 0.1)
    for part in module.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.momentum = 1.0
    module(torch.randn(16, 3, SIDE, SIDE))
    return module.eval(), torch.randn(1, 3, SIDE, SIDE)


def text_model(kind: Any, name: str, dtype: Any = torch.float32) -> tuple[Any, Any]:
    text = "The capital of France is Paris, and the capital of Italy is"
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    model = kind.from_pretrained(name, dtype=dtype).eval()
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # aligned, as on a GPU; in the mapped file they are not
    return model, ids[:, :TOKENS]


DECODER = transformers.AutoModelForCausalLM
MODELS = {
    "resnet50": lambda: image_model(torchvision.models.resnet50),
    "efficientnet_b0": lambda: image_model(torchvision.models.efficientnet_b0),
    "convnext_tiny": lambda: image_model(torchvision.models.convnext_tiny),
    "vit_b_16": lambda: image_model(lambda: torchvision.models.vit_b_16(image_size=SIDE)),
    "minilm": lambda: text_model(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2"),
    "distilgpt2": lambda: text_model(DECODER, "distilbert/distilgpt2"),
    "smollm2": lambda: text_model(DECODER, "HuggingFaceTB/SmolLM2-135M-Instruct", torch.bfloat16),
}


def profiled(module: Any, x: Any) -> tuple[Any, int, list[str]]:
    """The result, and the FLOPs and the names of the operators that PyTorch ran."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with sdpa_kernel(SDPBackend.MATH):  # whose products the profiler can count
        module(x)
        with torch.profiler.profile(activities=activities, with_flops=True) as profile:
            y = module(x)
    flops = sum(event.flops or 0 for event in profile.events())
    return (y if isinstance(y, torch.Tensor) else y[0]).float(), flops, pytorchs_operators(profile.events())


def compare(name: str) -> None:
    torch.manual_seed(0)
    torch.compiler.reset()
    (module, x), lib = MODELS[name](), gt.load(None, "offline")
    torch.backends.mha.set_fastpath_enabled(False)  # which hides its products from the profiler
    expected, all_flops, eager = profiled(module, x)
    torch.backends.mha.set_fastpath_enabled(True)
    for way, made in (
        ("compile", torch.compile(module, backend=lib.backend)),
        ("frozen", lib.patch(module, freeze=True)),
    ):
        with mock.patch.object(Execution, "run", autospec=True, side_effect=Execution.run) as run:
            y, flops, left = profiled(made, x)
        calls = [call.args for call in run.call_args_list[run.call_count // 2 :]]
        launches = sum(len(list(execution.plan.launches(sizes))) for execution, sizes, _ in calls)
        error = (y - expected).abs().max() / expected.abs().max()
        shares = f"{1 - flops / all_flops:.2%} | {len(eager) - len(left)} of {len(eager)}"
        print(
            f"| {name} | {way} | {error:.1e} | {shares} | {len(calls)} | {launches} | {dict(Counter(left))} |",
            flush=True,
        )


def generate(name: str) -> None:
    module, ids = MODELS[name]()
    patched, loaded, load = gt.load(None, "offline").patch(module.float()), [], Gate._load
    Gate._load = lambda gate, match: loaded.append(match) or load(gate, match)
    for count in (10, 50):
        settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        same = torch.equal(patched.generate(ids, **settings), module.generate(ids, **settings))
        print(
            f"{name}, {count} new tokens: {'the same' if same else 'DIFFERENT'}; {len(loaded)} kernels so far",
            flush=True,
        )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--generate", nargs="*", choices=("distilgpt2", "smollm2"), default=["distilgpt2"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", gt.UntunedWarning)
    print(
        "| model | way | error, of the largest output | our FLOPs | our operators | regions | launches | left |\n"
        + "| --- " * 8
        + "|"
    )
    for name in arguments.models:
        compare(name)
    for name in arguments.generate:
        generate(name)


if __name__ == "__main__":
    main()
