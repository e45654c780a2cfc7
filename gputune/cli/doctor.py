"""The command `doctor`: what is installed, and how to mend what is missing."""

import argparse
import functools
import importlib.metadata
import os
import shutil
import subprocess
from collections.abc import Callable
from typing import Any

from gputune.cache import cache_folder
from gputune.cli import options, output
from gputune.errors import Error
from gputune.runner import gpu, nvrtc, sass
from gputune.runner.host.device import host_compiler, host_runtime
from gputune.target import TARGETS

EXTRAS = {
    "onnx": "ONNX models",
    "torch": "lib.patch and the vendor's times",
    "distributed": "--cluster",
    "nvidia-ml-py": "noticing a disturbed GPU",
}


def add_commands(commands: Any) -> None:
    options.command(commands, "doctor", "check the driver, GPU, CuPy, NVRTC and host compiler", doctor)


def doctor(arguments: argparse.Namespace) -> int:
    """Fails only if what this machine would tune with is broken: a machine with no GPU can be healthy."""
    has_gpu = gpu.has_nvidia_device()
    checks: list[tuple[str, Callable[[], str], bool]] = [
        ("driver", _driver, False),
        ("GPU", _gpus if has_gpu else _no_gpu, has_gpu),
        ("CuPy", _cupy, has_gpu),
        ("NVRTC", _nvrtc, True),
        ("host compiler", _host_compiler, not has_gpu),
        ("compile cache", _cache, True),
        ("nvdisasm", _disassembler, False),
        *((name, functools.partial(_extra, name), False) for name in EXTRAS),
    ]
    findings: list[dict[str, Any]] = []
    for name, check, needed in checks:
        try:
            findings.append({"name": name, "ok": True, "needed": needed, "detail": check()})
        except Error as error:
            findings.append({"name": name, "ok": False, "needed": needed, "detail": str(error)})
    healthy = all(finding["ok"] for finding in findings if finding["needed"])
    if arguments.json:
        output.print_json({"ok": healthy, "runner": "cuda" if has_gpu else "offline", "checks": findings})
    else:
        rows = ((f["name"], "ok" if f["ok"] else "PROBLEM" if f["needed"] else "absent", f["detail"]) for f in findings)
        output.print_table(("part", "state", "detail"), rows)
        output.say(
            f"gputune can tune {'on the GPU' if has_gpu else 'offline, with estimates'}."
            if healthy
            else "Mend each PROBLEM before tuning."
        )
    return 0 if healthy else 1


def _first_line(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Error(f"{command[0]} does not run: {error}") from error
    line = (done.stdout + done.stderr).strip().partition("\n")[0]
    if done.returncode:
        raise Error(f"{command[0]} fails: {line}")
    return line


def _driver() -> str:
    if not shutil.which("nvidia-smi"):
        raise Error("nvidia-smi was not found; a GPU needs NVIDIA's driver, 525 or later")
    return _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")


def _no_gpu() -> str:
    raise Error("this machine has no NVIDIA GPU; in a container, pass --gpus all")


def _gpus() -> str:
    found = gpu.find_gpus()
    for info in found:
        nvrtc.supporting_compiler(info.target)
    return ", ".join(f"{info.index}: {info.name} ({info.target.arch}, {info.driver})" for info in found)


def _cupy() -> str:
    return str(gpu.import_cupy().__version__)


def _nvrtc() -> str:
    lacking = [target.name for target in TARGETS.values() if target.capability not in nvrtc.architectures()]
    name = nvrtc.supporting_compiler(TARGETS["a100"])
    return f"{name}; for {', '.join(lacking)}, run: {nvrtc.INSTALL}" if lacking else name


def _host_compiler() -> str:
    host_runtime()
    return _first_line(*host_compiler(), "--version")


def _cache() -> str:
    if not os.access(folder := cache_folder(), os.W_OK):
        raise Error(f"{folder} is read-only; GPUTUNE_CACHE can name another folder")
    return str(folder)


def _disassembler() -> str:
    if not (path := sass.find_disassembler()):
        raise Error("optional, for inspect's instruction mix: conda install -c conda-forge cuda-nvdisasm=12.9")
    return path


def _extra(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError as error:
        raise Error(f"optional, for {EXTRAS[package]}: pip install {package}") from error
