"""ResNet-50 in float16, tuned offline and exported: its launches, and its arena against the bytes live at once."""

import tempfile
from pathlib import Path

import torch
from onnx_models import most_live_bytes
from torch_models import resnet

import gputune as gt
from gputune.exports.folder import read_folder

TRIALS = 8  # for each task


def main() -> None:
    module, x = resnet().eval().half(), torch.randn(1, 3, 224, 224).half()
    with tempfile.TemporaryDirectory() as scratch:
        records, folder = Path(scratch, "records.h5"), Path(scratch, "export")
        tasks = gt.load_tasks(module, example_inputs=x)
        gt.tune(tasks, records, TRIALS * len(tasks), runner="offline")
        gt.export(records, folder, model=module, example_inputs=x)
        entries, plan = read_folder(folder)
    live, untuned = most_live_bytes(plan), [entry.name for entry in entries if entry.evidence == "default"]
    print(f"{len(list(plan.launches()))} launches; untuned kernels: {untuned}")
    print(f"an arena of {plan.arena_bytes:,} bytes, {plan.arena_bytes / live:.2f}× the {live:,} that are live at once")


if __name__ == "__main__":
    main()
