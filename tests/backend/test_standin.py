"""Holds the stand-in to the installed CuPy: its names and signatures, and the behaviour that has hidden faults."""

import gc
import inspect
import json
import sys

import numpy as np
import pytest
from support import Scale, run_python

from gputune.backend import gpu

# Compiled functions have no signature but the first line of their docstring, in which a C type may precede a name.
PARAMETERS = r"""
import inspect, json, operator, re, sys, cupy

def parameters(item):
    try:
        found = inspect.signature(item).parameters.values()
        listed = [[p.name, p.default is not p.empty or "VAR" in p.kind.name] for p in found]
    except (TypeError, ValueError):
        line = re.match(r"[\w.]+\((.*)\)", item.__doc__ or "")
        if not line:
            return None
        pieces = [piece for piece in re.sub(r"\(\)|: [^,=]+", "", line[1]).split(", ") if piece not in ("", "*")]
        listed = [[re.split(r"[ *]", p.partition("=")[0].strip())[-1], "=" in p or "*" in p] for p in pieces]
    return [pair for pair in listed if pair[0] != "self"]

items = {name: operator.attrgetter(name)(cupy) for name in sys.argv[1:]}
print(json.dumps([cupy.__version__, {name: parameters(item) for name, item in items.items() if callable(item)}]))
"""
OWN = ("settings", "counts", "ENTRIES")


def offered(owner, prefix=""):
    """The stand-in's public names, with the members of its classes and modules."""
    members = {}
    for base in reversed(owner.__mro__) if inspect.isclass(owner) else [owner]:
        if getattr(base, "__module__", base.__name__).startswith("cupy"):
            members |= {name: getattr(owner, name) for name in vars(base) if name[0] != "_" or name == "__call__"}
    for name, item in members.items():
        home = item.__name__ if inspect.ismodule(item) else getattr(item, "__module__", "cupy")
        if name not in (*OWN, "cupy") and home.startswith("cupy") and "._" not in home:
            yield prefix + name, item
            if inspect.ismodule(item) or inspect.isclass(item):
                yield from offered(item, f"{prefix}{name}.")


def test_cupy_has_each_name_with_the_same_parameters(standin):
    cupy = gpu.import_cupy()
    ours = dict(offered(cupy))
    attributes = [f"cuda.runtime.cudaDevAttr{name}" for name in cupy.cuda.Device(0).attributes]
    sys.path.remove(next(folder for folder in sys.path if folder.endswith("standin")))
    version, theirs = json.loads(run_python(PARAMETERS, *ours, *attributes))
    compared = 0
    for name, real in theirs.items():
        if real is None or (inspect.isclass(ours[name]) and not inspect.isfunction(ours[name].__init__)):
            continue
        mine = [p for p in inspect.signature(ours[name]).parameters.values() if p.name != "self"]
        names = [name for name, _ in real]
        by_position = [p.name for p in mine if p.kind != p.KEYWORD_ONLY]
        assert by_position == names[: len(by_position)], name
        assert {name for name, optional in real if not optional} <= {p.name for p in mine} <= set(names), name
        assert all(dict(real)[p.name] for p in mine if p.default is not p.empty), name
        compared += 1
    assert version != "stand-in" and compared > 40


def test_leaving_a_with_block_forgets_an_earlier_use(cuda):
    streams = gpu.import_cupy().cuda
    streams.Stream().use()
    with streams.Stream():
        pass
    assert streams.get_current_stream().ptr == 0


def scale(device, body):
    kernel = Scale(body).render({"body": body})
    launcher = device.load(kernel)
    return lambda *arrays: launcher(kernel.launches[0], arrays)


def test_a_graph_keeps_no_buffer_alive_and_a_fault_is_sticky(standin):
    device = gpu.Gpu.claim(0)
    arrays, launch = [device.put(np.ones(100, "f")) for _ in "xy"], scale(device, "right")
    replay = device.capture(lambda: launch(*arrays))
    replay()
    assert arrays[1].get()[0] == 2
    arrays.pop(0)
    gc.collect()
    replay()  # a fault shows late, and for good
    for later in (device.synchronize, arrays[0].get, device.synchronize, lambda: launch(arrays[0], arrays[0])):
        with pytest.raises(RuntimeError, match=r"IllegalAddress.*freed"):
            later()
