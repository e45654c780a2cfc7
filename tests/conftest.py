import importlib
import json
import os
import sys
import time
from pathlib import Path

import pytest

from gputune.backend import driver, gpu


def pytest_collection_modifyitems(items):
    if not gpu.has_nvidia_device():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="there is no NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """Not the user's, unless they name one. Parallel test processes share it."""
    base = tmp_path_factory.getbasetemp()
    os.environ.setdefault(
        "GPUTUNE_CACHE", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
    )


@pytest.fixture
def standin(monkeypatch, tmp_path):
    """Puts the stand-in in CuPy's place, here and in workers. Call the fixture to change its settings."""
    path, settings = tmp_path / "standin.json", {}

    def configure(**changes):
        settings.update(changes)
        path.with_suffix(".new").write_text(json.dumps(settings))
        os.utime(path.with_suffix(".new"), ns=(0, time.time_ns()))  # finer than the file system's own clock
        path.with_suffix(".new").replace(path)

    def forget():
        sys.modules.pop("torch_gpu", None)
        gpu.import_cupy.cache_clear()
        gpu.describe_gpu.cache_clear()
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "cupy"}

    configure(gpus=[["Tesla V100-SXM2-32GB", 70]])
    monkeypatch.setenv("STANDIN", str(path))
    monkeypatch.setenv("STANDIN_OWNER", str(os.getpid()))
    monkeypatch.setattr(driver, "_library", driver._library)  # which the stand-in replaces
    monkeypatch.syspath_prepend(Path(__file__).parent / "standin")
    real = forget()
    yield configure
    forget()
    sys.modules.update(real)


@pytest.fixture
def fresh_torch():
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def standin_torch(standin, monkeypatch):
    """The stand-in, with PyTorch's CPU tensors passing for those of its GPU, here and in workers."""
    pytest.importorskip("torch")
    importlib.import_module("torch_gpu").install(monkeypatch.setattr)
    standin(torch=True)
    return standin


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def torch_device(request):
    """The device for tensors that take the GPU path."""
    if request.param == "stand-in":
        request.getfixturevalue("standin_torch")
    return "cuda" if request.param == "gpu" else "cpu"


@pytest.fixture(params=["offline", "stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def runner(request):
    """The name of each runner that can run here."""
    if request.param == "stand-in":
        request.getfixturevalue("standin")
    return "offline" if request.param == "offline" else "cuda"


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda(request):
    if request.param == "stand-in":
        request.getfixturevalue("standin")
    return request.param


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process. Returns the status, standard output and standard error."""
    from gputune.cli import main

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return (status, *capsys.readouterr())

    return run


@pytest.fixture
def plans(monkeypatch):
    """Those that models are given from here on."""
    from gputune.library.planning import OnnxNetwork

    made, plan = [], OnnxNetwork.plan
    monkeypatch.setattr(OnnxNetwork, "plan", lambda *args: made.append(plan(*args)) or made[-1])
    return made
