"""Wall time and memory of tuning and exporting ResNet-18 offline, with a cold cache."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time

import psutil


def peak_memory(command: list[str], folder: str) -> int:
    """Resident bytes of the command and all of its descendants together, sampled."""
    process, peak = (
        psutil.Popen(
            command, cwd=folder, env=os.environ | {"GPUTUNE_CACHE": f"{folder}/cache"}, stdout=subprocess.DEVNULL
        ),
        0,
    )
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(member.memory_info().rss for member in (process, *process.children(recursive=True))))
        time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return peak


if __name__ == "__main__":
    commands = ("tune resnet18 --records records/mine.h5 --runner offline", "export records/mine.h5 -o kernels/")
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        peaks = [peak_memory([sys.executable, "-m", "gputune", *command.split()], scratch) for command in commands]
        print(
            f"{time.perf_counter() - start:.0f} s and {max(peaks) / 2**20:.0f} MiB on {len(os.sched_getaffinity(0))} "
            "cores"
        )
