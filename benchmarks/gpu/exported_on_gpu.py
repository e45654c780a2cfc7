"""On a GPU: ResNet-50 or BERT-base's encoder at batch 1 in float16, exported and run from C, against PyTorch.

Prints the seconds of each under a CUDA graph, as JSON. Needs gcc and cuda.h.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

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
    got = torch.from_numpy(np.fromfile(work / "output0.bin", np.float16)).reshape(expected.shape)
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-2 * float(expected.abs().max()))
    return float(re.findall(r"([\d.]+) ms a run", printed)[0]) / 1e3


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
    module, x = module.half().cuda(), x.half().cuda()
    gt.tune(gt.load_tasks(module, example_inputs=x), arguments.records, time_limit=arguments.seconds, runner="cuda")
    with tempfile.TemporaryDirectory() as scratch:
        gt.export(arguments.records, folder := Path(scratch, "export"), model=module, example_inputs=x)
        times = {
            "exported": {MODE: from_c(folder, Path(scratch), x, expected)},
            "eager": both_ways(module, x, expected),
        }
    try:
        times["compiled"] = both_ways(torch.compile(module), x, expected)
    except torch._dynamo.exc.TorchDynamoException as error:  # Triton has left some GPUs behind
        print(f"torch.compile failed: {error}", file=sys.stderr)
    print(json.dumps(times))


if __name__ == "__main__":
    main()
