"""The main job over the STAND-IN: ResNet-50 at batch 1 from tuning, through bench and export, to a patched call.

The kernels run on the CPU and the times are made up, so it shows that the path holds together, and no more.
"""

import tempfile
import time
from pathlib import Path

import torch

import gputune as gt
from benchmarks.gpu import standin
from gputune.cli import main as command


def main(folder: Path) -> None:
    configure, start = standin.install(folder), time.monotonic()
    import torch_gpu
    from torch_models import resnet

    records, kernels = str(folder / "r.h5"), str(folder / "kernels")
    given = ["resnet50", "--runner", "cuda", "--records", records]
    configure(replay_once=True, exports=[kernels])
    assert command(["tune", *given, "--trials", str(len(gt.load_tasks("resnet50")))]) == 0
    configure(torch=True)
    assert command(["bench", *given]) == command(["export", records, "-o", kernels, "--measured-only"]) == 0
    torch_gpu.install(setattr)
    module, x = resnet().eval(), torch.randn(1, 3, 224, 224)
    patched = gt.load(kernels, "cuda", strict=True, compile=False).patch(module, x, freeze=True)
    with torch.no_grad():
        error = float((patched(x) - module(x)).abs().max() / module(x).abs().max())
    taken = sum(layer.taken for layer in patched.layers)
    print(f"{taken} of {len(patched.layers)} taken, in {time.monotonic() - start:.0f} s; relative error {error:.1e}")
    assert taken and error < 1e-4


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
