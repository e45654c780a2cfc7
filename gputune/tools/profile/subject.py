"""The model that is profiled: its plan at one set of sizes, its inputs, and a run of it that stops after each step."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gputune.core.errors import InputError
from gputune.core.kernel import Kernel, Launcher
from gputune.core.ranges import size_name
from gputune.core.space import Config
from gputune.core.trial import DEFAULT
from gputune.core.workload import Array, Workload
from gputune.library.choice import Chooser
from gputune.library.loader import KernelLoader, UntunedWarning
from gputune.library.planning import OnnxNetwork
from gputune.plan.plan import FAULT_BYTES, Call, Origin, Place, Plan, values_of
from gputune.runtime.execution import Execution, Scratch, Weights
from gputune.runtime.model import sizes_of
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.ops import OPERATORS, workload_from_dict

Shapes = Mapping[str, Sequence[int]]


class Choice(NamedTuple):
    """What a kernel that is not generated was made from."""

    workload: Workload
    config: Config
    is_tuned: bool


class _Noting(Chooser):
    """Unless it `loads`, it compiles nothing."""

    def __init__(self, loader: KernelLoader, loads: bool) -> None:
        super().__init__(loader)
        self.choices: dict[str, Choice] = {}
        self._loads = loads

    def obtain(self, workload: Workload, config: Config | None, is_task: bool) -> tuple[str, Kernel]:
        if self._loads:
            name, kernel = super().obtain(workload, config, is_task)
        match = self.loader.lookup(workload)
        if not self._loads:
            name = f"{workload.name} {config}"
            kernel = BuiltInKernel(workload, self.loader.catalog.target).render(config) if config else match._kernel
        self.choices[name] = Choice(workload, config or match.config, bool(config) or match._is_tuned)
        return name, kernel


@dataclass
class Subject:
    loader: KernelLoader
    plan: Plan
    sizes: tuple[int, ...]
    choices: Mapping[str, Choice]  # by kernel
    launchers: Mapping[str, Launcher] = field(default_factory=dict)

    @classmethod
    def of_file(cls, loader: KernelLoader, network: OnnxNetwork, shapes: Shapes, runs: bool) -> "Subject":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UntunedWarning)  # the table says so
            plan = network.plan(shapes, chooser := _Noting(loader, runs))
        return cls(loader, plan, _sizes(plan, shapes), chooser.choices, chooser.launchers)

    @classmethod
    def of_export(cls, loader: KernelLoader, plan: Plan, shapes: Shapes) -> "Subject":
        choices = {
            entry.name: Choice(workload_from_dict(entry.workload), entry.config, entry.evidence != DEFAULT)
            for entry in loader.catalog.entries
            if entry.workload["op"] in OPERATORS
        }
        return cls(loader, plan, _sizes(plan, shapes), choices)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of the inputs, and then of the outputs."""
        route = self.plan.route(self.sizes)
        assert route is not None
        return [values_of(shape, self.sizes) for shape in route.shapes]

    def steps(self) -> list[tuple[Call, Origin]]:
        """A plan that knows no nodes has its kernels' names in their place."""
        route = self.plan.route(self.sizes)
        assert route is not None
        calls = [self.plan.chosen(step, self.sizes) for step in route.steps]
        return list(zip(calls, route.origins or [Origin((call.kernel,), 0) for call in calls], strict=True))

    def inputs(self, given: Mapping[str, Array], seed: int) -> dict[str, Array]:
        """The rest are made up: ones for a mask, normal floats, and integers of 0 or 1, which most tables have."""
        rng, made = np.random.default_rng(seed), {}
        for port, shape in zip(self.plan.given_inputs, self.shapes, strict=False):
            if (array := given.get(port.name)) is None:
                array = rng.standard_normal(shape) if "float" in port.dtype else rng.integers(2, size=shape)
                array = np.array(np.ones(shape) if "mask" in port.name.lower() else array, port.dtype)
            if (array.dtype.name, array.shape) != (port.dtype, shape):
                raise InputError(
                    f"input {port.name!r} must be {port.dtype} of shape {list(shape)}, "
                    f"not {array.dtype} of shape {list(array.shape)}"
                )
            made[port.name] = array
        return made


class Run:
    """On memory that is laid out as in any other run. A decoder's past is zeros."""

    def __init__(self, subject: Subject, inputs: Mapping[str, Array]) -> None:
        loader, plan = subject.loader, subject.plan
        self._subject, self._gpu, arrays = subject, loader.gpu, loader.arrays.native
        self._execution = Execution(plan, subject.launchers, loader, arrays, Weights())
        subject.plan = self._execution.plan  # where a kernel failed its check, it has another
        self._scratch = Scratch()
        self._pools: dict[tuple[str, int], Any] = {}
        for pool, ports in (("input", plan.inputs), ("output", plan.outputs)):
            for at, port in enumerate(ports):
                data = inputs[port.name].tobytes() if pool == "input" and port.name in inputs else b""
                self._pools[pool, at] = arrays.put(np.frombuffer(data.ljust(max(1, port.nbytes), b"\0"), "uint8"))
        self._pools["arena", 0] = arrays.empty((max(1, plan.arena_bytes),), "uint8")
        self._pools["zeroed", 0] = arrays.zeros(max(1, plan.zeroed_bytes))
        self._addresses = list(map(arrays.address, self._pools.values()))

    def stepped(self) -> Iterator[Callable[[], None]]:
        """Runs each step, and gives what runs it again. Raises at the end if the inputs were bad."""
        for call, _ in self._subject.steps():
            (again := self._execution.alone(call, self._subject.sizes, self._addresses))()
            yield again
        words = self.read(Place("zeroed", 0, 0), "uint8", (FAULT_BYTES * len(self._subject.plan.checks),))
        if fault := self._execution.fault(words, self._scratch):
            raise InputError(fault)

    def whole(self) -> None:
        self._execution.run(self._subject.sizes, self._addresses[:-2], self._scratch)

    def read(self, place: Place, dtype: str, shape: Sequence[int]) -> Array:
        """From the start of the place."""
        number, start = (0, place.at) if place.pool in ("arena", "zeroed") else (place.at, 0)
        data = self._pools[place.pool, number][start : start + math.prod(shape) * np.dtype(dtype).itemsize]
        array: Array = self._gpu.download(data) if self._gpu else data
        return array.view(dtype).reshape(shape)


def _sizes(plan: Plan, shapes: Shapes) -> tuple[int, ...]:
    """One that the shapes leave open is at its highest, but a decoder's past is then empty."""
    formulas = dict(zip((port.name for port in plan.given_inputs), plan.routes[0].shapes, strict=False))
    given = {name: tuple(map(int, shape)) for name, shape in shapes.items()}
    named = {a: b for name, shape in given.items() for a, b in zip(formulas.get(name, ()), shape, strict=False)}
    guess = [named.get(size_name(at), high) for at, (_, _, high) in enumerate(plan.sizes)]
    if plan.cache:
        guess[-1] = 0
    sizes = sizes_of(plan, [given.get(name) or values_of(shape, guess) for name, shape in formulas.items()])
    if sizes is None or given.keys() - formulas.keys():
        raise InputError(f"the model takes {plan.describe_inputs()}, not {given}")
    return sizes
