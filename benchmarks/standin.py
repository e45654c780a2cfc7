"""Puts the tests' stand-in for CuPy in its place, for the benchmarks that walk the GPU path without a GPU."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

TESTS = Path(__file__).parents[1] / "tests"


def install(folder: Path) -> Callable[..., None]:
    """Returns what changes its settings."""
    path, settings = folder / "standin.json", {}

    def configure(**changes: Any) -> None:
        settings.update(changes)
        path.write_text(json.dumps(settings))
        os.utime(path, ns=(0, time.time_ns()))  # finer than the file system's own clock

    configure(gpus=[["Tesla V100-SXM2-32GB", 70]], nvrtc=13)
    os.environ |= {"STANDIN": str(path), "STANDIN_OWNER": str(os.getpid())}
    sys.path[:0] = [str(TESTS / "standin"), str(TESTS)]
    return configure
