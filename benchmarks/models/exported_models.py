"""Whole models, exported and run from C over the mock driver: errors against ONNX Runtime, launches and arena sizes.

Needs torchvision, transformers and onnxscript, and downloads four models. Inputs are small, as the CPU is slow.
"""

import argparse
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import gputune as gt

SIDE, FRAMES, TOKENS, LENGTHS = 64, 64, 8, (3, 8, 21)
BERT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class Case(NamedTuple):
    write: Callable[[Path], Any]  # the ONNX file
    inputs: list[dict[str, np.ndarray]]  # of each run
    shapes: dict[str, tuple[int, ...]] | None = None


def from_module(make: Callable[[], Any], name: str, x: np.ndarray) -> Case:
    """By torch.onnx.export, with its defaults."""

    def write(path: Path) -> None:
        import torch

        torch.manual_seed(0)
        torch.onnx.export(make().eval(), (torch.from_numpy(x),), path, input_names=[name], verbose=False)

    return Case(write, [{name: x}])


def warmed(module: Any) -> Any:
    """Batch norms that have seen some data keep a network with random weights from fading to zero."""
    import torch

    for part in module.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.momentum = 1.0
    with torch.no_grad():
        module(torch.randn(16, 3, SIDE, SIDE))
    return module


def resnet18() -> Any:
    import huggingface_hub
    import safetensors.torch
    import torchvision

    module = torchvision.models.resnet18()
    weights = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    module.load_state_dict(safetensors.torch.load_file(weights))
    return module


def mobilenet_v2() -> Any:
    import torchvision

    return warmed(torchvision.models.mobilenet_v2())


def unet() -> Any:
    import torch_models

    return warmed(torch_models.UNet((16, 32, 64, 128)))


def lraspp() -> Any:
    import torchvision

    return warmed(torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None))


def whisper_encoder() -> Any:
    """That of whisper-tiny, for a shorter sound."""
    import torch
    import transformers

    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    encoder.config.max_source_positions = FRAMES // 2
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[: FRAMES // 2])
    return encoder


def distilgpt2() -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)


def minilm(path: Path) -> None:
    import huggingface_hub

    shutil.copyfile(huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def cases() -> dict[str, Case]:
    rng = np.random.default_rng(0)
    image, sound = (rng.standard_normal(shape, np.float32) for shape in ((1, 3, SIDE, SIDE), (1, 80, FRAMES)))

    def text(length: int) -> dict[str, np.ndarray]:
        """Its last token is padding."""
        ids, mask = rng.integers(1000, 30000, (1, length)), np.arange(length)[None] < length - 1
        return dict(zip(BERT_INPUTS, (ids, mask.astype(np.int64), np.zeros_like(ids)), strict=True))

    return {
        **{make.__name__: from_module(make, "image", image) for make in (resnet18, mobilenet_v2, unet, lraspp)},
        "whisper_encoder": from_module(whisper_encoder, "sound", sound),
        "minilm": Case(minilm, list(map(text, LENGTHS)), dict.fromkeys(BERT_INPUTS, (1, gt.Range(2, 32)))),
        "distilgpt2": from_module(distilgpt2, "input_ids", text(TOKENS)["input_ids"]),
    }


def report(name: str, case: Case, path: Path, records: Path, folder: Path) -> None:
    from c_model import run_in_c
    from onnx_models import onnx_runtime

    from gputune.exports.folder import read_folder

    gt.export(records, folder, model=path, shapes=case.shapes)
    plan = read_folder(folder).plan
    for inputs in case.inputs:
        shape = next(iter(inputs.values())).shape
        pairs = zip(run_in_c(folder, inputs), onnx_runtime(path, inputs), strict=True)
        error = np.max([np.abs(got - wanted).max() / np.abs(wanted).max() for got, wanted in pairs])
        launches = len(list(plan.launches(shape[1:] if plan.sizes else ())))
        print(f"| {name} | {'×'.join(map(str, shape))} | {error:.1e} | {launches} | {plan.arena_bytes:,} |", flush=True)


def main() -> None:
    known = cases()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(known)}; by default all")
    parser.add_argument("--files", type=Path, help="a folder that keeps the ONNX files for the next run")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - known.keys():
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        files, records = arguments.files or Path(scratch), Path(scratch, "records.h5")
        files.mkdir(parents=True, exist_ok=True)
        # An export takes its target from the records. The models' layers get default kernels.
        gt.tune([gt.Dense((1, 8), (8, 8))], records, 1, runner="offline")
        print("| model | input | largest error ÷ largest output | launches | arena bytes |\n" + "| --- " * 5 + "|")
        for name in arguments.models or known:
            if not (path := files / f"{name}.onnx").exists():
                known[name].write(path)
            report(name, known[name], path, records, Path(scratch, name))


if __name__ == "__main__":
    main()
