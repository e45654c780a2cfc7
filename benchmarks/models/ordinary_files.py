"""Files from both of PyTorch's exporters, in float32 and float16, from Python and from C, against ONNX Runtime.

Needs torchvision, transformers, diffusers and onnxscript. The networks are narrow, as their kernels run on the CPU.
"""

import argparse
import itertools
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import gputune as gt

EXPORTERS = ("dynamo", "torchscript")


def _suppression(dets: Any, scores: Any, iou_threshold: float) -> Any:
    """torchvision's nms, which the newer exporter leaves to its users."""
    from onnxscript import opset18 as op

    most, threshold = op.Constant(value_ints=[2**31 - 1]), op.Constant(value_floats=[iou_threshold])
    chosen = op.NonMaxSuppression(op.Unsqueeze(dets, [0]), op.Unsqueeze(scores, [0, 1]), most, threshold)
    return op.Gather(chosen, 2, axis=1)


class Case(NamedTuple):
    make: Callable[[], Any]
    shapes: dict[str, tuple[int, ...]]  # with a Range where a size varies
    runs: tuple[tuple[int, ...], ...] = ((),)  # the sizes that vary, for each run

    def inputs(self, sizes: tuple[int, ...]) -> dict[str, np.ndarray]:
        rng, given = np.random.default_rng(0), iter(sizes)
        return {
            name: rng.standard_normal([next(given) if isinstance(n, gt.Range) else n for n in shape], np.float32)
            for name, shape in self.shapes.items()
        }

    def write(self, path: Path, exporter: str) -> None:
        import torch
        import torchvision  # noqa: F401 (for its operators)

        torch.manual_seed(0)
        module, inputs = self.make().eval(), tuple(map(torch.from_numpy, self.inputs(self.runs[0]).values()))
        axes = {
            name: {at: f"{name}_{at}" for at, size in enumerate(shape) if isinstance(size, gt.Range)}
            for name, shape in self.shapes.items()
        }
        settings: dict[str, Any] = {"dynamo": False, "dynamic_axes": axes, "opset_version": 17}
        if exporter == "dynamo":
            dynamic = torch.export.ShapesCollection()
            for x, own in zip(inputs, axes.values(), strict=True):
                dynamic[x] = dict.fromkeys(own, torch.export.Dim.DYNAMIC)
            settings = {"dynamic_shapes": dynamic.dynamic_shapes(module, inputs)}
            settings["custom_translation_table"] = {torch.ops.torchvision.nms.default: _suppression}
        torch.onnx.export(module, inputs, path, input_names=list(axes), verbose=False, **settings)


def cases() -> dict[str, Case]:
    import torch_models

    from benchmarks.models import ordinary_networks as networks

    image = {"image": (1, 3, gt.Range(33, 64), gt.Range(24, 64))}
    return {
        "detector": Case(networks.Detector, {"image": (1, 3, 32, 32)}),
        "segmenter": Case(networks.segmenter, image, ((48, 64), (33, 27))),
        "unet": Case(lambda: torch_models.UNet((8, 16, 16)), image, ((48, 64), (36, 28))),
        "diffusion": Case(networks.diffusion_unet, {"latents": (1, 4, 8, 8), "time": (1,), "text": (1, 5, 16)}),
        "wav2vec2": Case(networks.wav2vec2, {"sound": (1, gt.Range(300, 512))}, ((400,), (333,))),
        "swin": Case(networks.swin, {"image": (1, 3, 32, 32)}),
    }


def report(case: Case, path: Path, dtype: str, records: Path, folder: Path) -> None:
    from c_model import run_in_c
    from onnx_models import onnx_runtime

    gt.export(records, folder, model=path, shapes=case.shapes, **({} if dtype == "float32" else {"dtype": dtype}))
    model, errors = gt.load(folder, "offline").model(), []
    for inputs in map(case.inputs, case.runs):
        wanted = onnx_runtime(path, inputs)
        for results in (model.run(inputs), run_in_c(folder, inputs)):
            assert [each.shape for each in results] == [each.shape for each in wanted]
            errors.append(max(np.abs(a - b).max() / np.abs(b).max() for a, b in zip(results, wanted, strict=True)))
    print(f"| {path.stem} | {dtype} | {np.max(errors[::2]):.1e} | {np.max(errors[1::2]):.1e} |", flush=True)


def main() -> None:
    known = cases()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(known)}; by default all")
    parser.add_argument("--files", type=Path, help="a folder that keeps the ONNX files for the next run")
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=EXPORTERS)
    parser.add_argument("--dtypes", nargs="+", default=("float32", "float16"))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        files, records = arguments.files or Path(scratch), Path(scratch, "records.h5")
        files.mkdir(parents=True, exist_ok=True)
        # An export takes its target from the records. The models' layers get default kernels.
        gt.tune([gt.Dense((1, 8), (8, 8))], records, 1, runner="offline")
        print("| file | dtype | largest error ÷ largest output, from Python | from C |\n" + "| --- " * 4 + "|")
        for name, exporter, dtype in itertools.product(
            arguments.models or known, arguments.exporters, arguments.dtypes
        ):
            if not (path := files / f"{name}_{exporter}.onnx").exists():
                known[name].write(path, exporter)
            report(known[name], path, dtype, records, Path(scratch, f"{path.stem}_{dtype}"))


if __name__ == "__main__":
    main()
