"""The command `doctor`: what is installed, and how to mend what is missing."""

import argparse
import functools
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from typing import Any

from gputune.backend import gpu, nvrtc, sass
from gputune.backend.cache import cache_folder
from gputune.backend.host.device import host_compiler, host_runtime
from gputune.cli import options, output
from gputune.cli.survey import check_kernels
from gputune.core.errors import Error
from gputune.core.target import TARGETS
from gputune.core.trial import TrialError
from gputune.runner.jobs import claim_gpu, find_gpus
from gputune.runner.worker import call_in_worker

V100_TORCH = "PyTorch's CUDA 12.6 build (+cu126), from PyTorch's own index"
EXTRAS = {
    "onnx": "ONNX models",
    "distributed": "--cluster",
    "nvidia-ml-py": "noticing a disturbed GPU",
}


def add_commands(commands: Any) -> None:
    parser = options.command(commands, "doctor", "check the driver, GPU, CuPy, NVRTC and host compiler", doctor)
    parser.add_argument(
        "--kernels",
        nargs="*",
        metavar="WORD",
        help="check every kind of kernel on the GPU instead, or those of one operator, variant or type",
    )


def doctor(arguments: argparse.Namespace) -> int:
    """Fails only if what this machine would tune with is broken: a machine with no GPU can be healthy."""
    if arguments.kernels is not None:
        return check_kernels(arguments)
    has_gpu = gpu.has_nvidia_device()
    gpus: list[gpu.GpuInfo] = []  # filled by the check of that name
    checks: list[tuple[str, Callable[[], str], bool]] = [
        ("driver", _driver, False),
        ("GPU", functools.partial(_gpus, gpus) if has_gpu else _no_gpu, has_gpu),
        ("CuPy", _cupy, has_gpu),
        ("NVRTC", _nvrtc, True),
        *([("test kernel", functools.partial(_test_kernel, gpus), True)] if has_gpu else []),
        ("host compiler", _host_compiler, not has_gpu),
        ("compile cache", _cache, True),
        ("nvdisasm", _disassembler, False),
        ("torch", functools.partial(_torch, gpus), False),
        *((name, functools.partial(_extra, name), False) for name in EXTRAS),
    ]
    findings: list[dict[str, Any]] = []
    for name, check, needed in checks:
        try:
            findings.append({"name": name, "ok": True, "needed": needed, "detail": check()})
        except Exception as error:
            detail = str(error) if isinstance(error, Error | TrialError) else f"{type(error).__name__}: {error}"
            findings.append({"name": name, "ok": False, "needed": needed, "detail": detail})
    healthy = all(finding["ok"] for finding in findings if finding["needed"])
    if arguments.json:
        output.print_json({"ok": healthy, "runner": "cuda" if has_gpu else "offline", "checks": findings})
    else:
        rows = ((finding["name"], _state(finding), finding["detail"]) for finding in findings)
        output.print_table(("part", "state", "detail"), rows)
        output.say(
            f"gputune can tune {'on the GPU' if has_gpu else 'offline, with estimates'}."
            if healthy
            else "Mend each PROBLEM before tuning."
        )
    return 0 if healthy else 1


def _state(finding: dict[str, Any]) -> str:
    return "ok" if finding["ok"] else "PROBLEM" if finding["needed"] else "lacking"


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


def _gpus(found: list[gpu.GpuInfo]) -> str:
    found += find_gpus()
    for info in found:
        nvrtc.supporting_compiler(info.target)
    return ", ".join(f"{info.index}: {info.name} ({info.target.arch}, {info.driver})" for info in found)


def _test_kernel(gpus: list[gpu.GpuInfo]) -> str:
    if not gpus:
        raise Error("there is no usable GPU to run it on")
    for info in gpus:
        try:
            call_in_worker(claim_gpu, info.index)
        except (Error, TrialError) as error:
            raise Error(f"on GPU {info.index}: {error}") from error
    return "compiled, launched and checked on each GPU"


def _torch_build() -> tuple[str, list[str]]:
    """Its version, and the architectures that it has code for."""
    import torch

    # get_arch_list is empty in some versions while no GPU works.
    return str(torch.__version__), ((torch.version.cuda and torch._C._cuda_getArchFlags()) or "").split()


def _torch(gpus: list[gpu.GpuInfo]) -> str:
    if importlib.util.find_spec("torch") is None:
        advice = f"install {V100_TORCH}" if any(info.target.capability < 75 for info in gpus) else "pip install torch"
        raise Error(f"optional, for lib.patch and the vendor's times: {advice}")
    version, built = call_in_worker(_torch_build)
    for info in gpus:
        if not _has_code(built, info.target.capability):
            mend = V100_TORCH if info.target.capability < 75 else "a CUDA build that has"
            raise Error(
                f"{version} has no {info.target.arch} code, so lib.patch and the vendor's times cannot use "
                f"{info.name}; install {mend}"
            )
    lacks_v100 = built and not gpus and not _has_code(built, 70)
    return f"{version}; it has no sm_70 code, so a V100 needs {V100_TORCH}" if lacks_v100 else version


def _has_code(built: list[str], capability: int) -> bool:
    """Machine code runs on later GPUs of its major version, and PTX on all later ones."""
    found = re.findall(r"(sm|compute)_(\d+)", " ".join(built))
    return any(
        int(arch) <= capability and (kind != "sm" or int(arch) // 10 == capability // 10) for kind, arch in found
    )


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
