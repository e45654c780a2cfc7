"""On a GPU: ResNet-50 or BERT-base's encoder at batch 1, from a float32 ONNX file to a float16 export that runs from C.

Prints its seconds and those of PyTorch in float16, under a CUDA graph, as JSON, and logs its profile. Needs gcc and
cuda.h. Without the onnx package, the export is made from the float16 module, and so lacks the casts at its ends.
"""

import argparse
import copy
import importlib.util
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.optimization import fuse

import gputune as gt
from benchmarks.gpu.patched_bert import Layer
from benchmarks.gpu.patched_resnet50 import both_ways, resnet

MODE = "under a graph"


def from_c(folder: Path, work: Path, x: Any, expected: Any) -> float:
    from c_model import cuda_include

    sources, program = (folder / "gputune.c", folder / "model_example.c"), work / "program"
    subprocess.run(["gcc", "-O2", f"-I{cuda_include()}", *sources, "-o", program, "-l:libcuda.so.1"], check=True)
    x.cpu().numpy().tofile(work / "x.bin")
    command = [program, folder, work / "x.bin", "--out", work, "--runs", "300"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    got = torch.from_numpy(np.fromfile(work / "output0.bin", x.cpu().numpy().dtype)).reshape(expected.shape).half()
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-2 * float(expected.abs().max()))
    return float(re.findall(r"([\d.]+) ms a run", printed)[0]) / 1e3


def exported(module: Any, x: Any, expected: Any, records: Path, seconds: float, work: Path) -> float:
    if importlib.util.find_spec("onnx"):
        torch.onnx.export(module, (x,), source := work / "model.onnx", opset_version=17, dynamo=False)
        options: dict[str, Any] = {"dtype": "float16"}
    else:
        print("There is no onnx package, so the export is made from the float16 module.", file=sys.stderr)
        source, x = copy.deepcopy(module).half().cuda(), x.half().cuda()
        options = {"example_inputs": x}
    gt.tune(gt.load_tasks(source, **options), records, time_limit=seconds, runner="cuda")
    gt.export(records, work / "export", model=source, **options)
    compared = (
        ["--compare", "--model", source] if "dtype" in options and importlib.util.find_spec("onnxruntime") else []
    )
    subprocess.run(
        [sys.executable, "-m", "gputune", "profile", work / "export", *compared], stdout=sys.stderr, check=False
    )
    return from_c(work / "export", work, x, expected)


def fastest(module: Any, x: Any, expected: Any, prepare: Any) -> dict[str, float]:
    """cuDNN's tensor-core kernels prefer an image's channels last, and eager PyTorch folds no batch norm by itself."""
    if x.ndim == 3:
        return both_ways(prepare(module), x, expected)
    folded, times = fuse(module), []
    for layout in (torch.contiguous_format, torch.channels_last):
        times.append(both_ways(prepare(folded.to(memory_format=layout)), x.to(memory_format=layout), expected))
    return min(times, key=lambda each: each[MODE])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=("resnet50", "bert"))
    parser.add_argument("--records", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=300, help="of tuning")
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    if arguments.network == "bert":
        module, x = torch.nn.Sequential(*(Layer() for _ in range(12))).eval(), torch.randn(1, 128, 768)
    else:
        module, x = resnet().eval(), torch.randn(1, 3, 224, 224)
    expected = module(x).half()
    with tempfile.TemporaryDirectory() as scratch:
        ours = exported(module, x, expected, arguments.records, arguments.seconds, Path(scratch))
    module, x = module.half().cuda(), x.half().cuda()
    times = {"exported": {MODE: ours}, "eager": fastest(module, x, expected, lambda module: module)}
    try:
        times["compiled"] = fastest(module, x, expected, torch.compile)
    except torch._dynamo.exc.TorchDynamoException as error:  # Triton has left some GPUs behind
        print(f"torch.compile failed: {error}", file=sys.stderr)
    print(json.dumps(times))


if __name__ == "__main__":
    main()
