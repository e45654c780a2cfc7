"""Puts the tests' stand-in for CuPy in its place, for the benchmarks that walk the GPU path without a GPU.

`python -m benchmarks.gpu.standin -m MODULE ...` runs a program that was written for a GPU. Its times are made up.
A script's path can stand in place of `-m MODULE`.
"""

import contextlib
import json
import os
import runpy
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

TESTS = Path(__file__).parents[2] / "tests"
NAME = "a stand-in for a V100, whose times are made up"


def install(folder: Path) -> Callable[..., None]:
    """Returns what changes its settings."""
    from gputune.backend.cache import cache_folder

    path, settings = folder / "standin.json", {}

    def configure(**changes: Any) -> None:
        settings.update(changes)
        path.write_text(json.dumps(settings))
        os.utime(path, ns=(0, time.time_ns()))  # finer than the file system's own clock

    configure(gpus=[[NAME, 70]], nvrtc=13)
    folders = [str(TESTS / "standin"), str(TESTS / "helpers")]
    os.environ |= {
        "STANDIN": str(path),
        "STANDIN_OWNER": str(os.getpid()),
        "GPUTUNE_CACHE": str(cache_folder()),  # where it finds a cubin's source
        "PYTHONPATH": os.pathsep.join(filter(None, (*folders, os.environ.get("PYTHONPATH")))),
    }
    sys.path[:0] = folders
    return configure


def install_torch() -> None:
    """What the tests' torch_gpu lacks, of the calls that the benchmarks make."""
    import cupy
    import torch
    import torch_gpu

    class Event(cupy.cuda.Event):
        def __init__(self, enable_timing: bool) -> None:
            super().__init__()

        def elapsed_time(self, end: "Event") -> float:
            return cupy.cuda.get_elapsed_time(self, end) or 1e4  # PyTorch's own operators take no time here

    torch_gpu.install(setattr)
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self: self
    torch.cuda.Event, torch.cuda.synchronize = Event, lambda: None
    # Dynamo traces nothing under the clock that torch_gpu's streams bring, so a warm-up stays on the current one.
    torch.cuda.Stream = type("Stream", (), {"__new__": lambda cls: None})
    torch.cuda.stream = lambda stream: torch_gpu.stream(stream) if stream else contextlib.nullcontext()


def main(arguments: list[str]) -> None:
    print(f"This runs on {NAME}.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        install(Path(scratch))(torch=True, replay_once=True)
        install_torch()
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
