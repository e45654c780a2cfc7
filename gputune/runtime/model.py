"""`lib.model`: a whole network, from an ONNX file or an export, on tuned and generated kernels."""

import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from gputune.core.errors import Error, InputError
from gputune.core.kernel import Kernel, Launcher
from gputune.core.shapes import Shape
from gputune.core.workload import Workload
from gputune.frontend.onnx import strings as texts
from gputune.graph.sizes import Mismatch
from gputune.library.loader import KernelLoader
from gputune.plan.plan import Plan
from gputune.runtime.execution import Execution, Memory

if TYPE_CHECKING:
    from gputune.library.planning import Network

KEPT_SHAPES = 64  # outside those that it was loaded for


@contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:  # CuPy's is one too
        raise Error(f"the model does not fit in memory: {error}") from error


class Model:
    """Made by `Library.model`. From a file, it is prepared at once for shapes that are known, and else on first use."""

    def __init__(
        self, loader: KernelLoader, source: "Network | Plan", shapes: Mapping[str, Sequence[int]] | None = None
    ) -> None:
        self._loader = loader
        self._network = None if isinstance(source, Plan) else source
        self._memory = Memory(loader.gpu)
        self._first: Execution | None = None
        self._others: dict[tuple[Shape, ...], Execution] = {}
        self._running = threading.Lock()
        with _within_memory():
            if isinstance(source, Plan):
                self.input_names, self.output_names = ([p.name for p in ps] for ps in (source.inputs, source.outputs))
                self._first = self._loaded(source, {})
                return
            self.input_names, self.output_names = list(source.onnx.inputs), list(source.onnx.output_names)
            if shapes is not None or source.onnx.has_fixed_shapes():
                self._first = self._planned(source, shapes or {})

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The outputs, in the model's order: CuPy arrays if the inputs are, and NumPy arrays otherwise."""
        if not isinstance(inputs, Mapping) or set(inputs) != set(self.input_names):
            raise InputError(f"run needs a dict with the inputs {self.input_names}")
        for name, array in inputs.items():
            if not isinstance(array, np.ndarray | np.generic) and self._loader.arrays.of(name, array).name != "CuPy":
                raise InputError(f"input {name!r} must be a NumPy array, or on a GPU a CuPy array")
        with self._running, _within_memory():
            execution, sizes = self._execution(tuple(tuple(inputs[name].shape) for name in self.input_names))
            if not self._network or not (ports := self._network.texts.ports):
                return execution.run([inputs[name] for name in self.input_names], sizes)
            numbers = dict(self._network.texts.numbers)
            given = [
                texts.encoded(inputs[name], numbers) if name in ports else inputs[name] for name in self.input_names
            ]
            results = zip(self.output_names, execution.run(given, sizes), strict=True)
            return [texts.decoded(array, numbers) if name in ports else array for name, array in results]

    def _execution(self, shapes: tuple[Shape, ...]) -> tuple[Execution, tuple[int, ...]]:
        if self._first and (sizes := self._first.sizes_of(shapes)) is not None:
            return self._first, sizes
        given = dict(zip(self.input_names, shapes, strict=True))
        if self._network is None:
            assert self._first
            raise InputError(f"the model was exported for {self._first.plan.describe_inputs()}, not for {given}")
        known = self._others.pop(shapes, None)
        self._others[shapes] = known or self._planned(self._network, given)
        if len(self._others) > KEPT_SHAPES:
            del self._others[next(iter(self._others))]
        return self._others[shapes], ()

    def _planned(self, network: "Network", shapes: Mapping[str, Sequence[int]]) -> Execution:
        launchers: dict[str, Launcher] = {}

        def obtain(workload: Workload, is_task: bool) -> Kernel:
            program = self._loader.kernel(workload, quiet=not is_task).program
            launchers[workload.name] = program.launcher
            return program.kernel

        try:
            return self._loaded(network.plan(shapes, obtain), launchers)
        except Mismatch as error:
            highest = {name: tuple(map(int, shape)) for name, shape in network.onnx.input_shapes(shapes).items()}
            execution = self._planned(network, highest)
            logging.getLogger("gputune").warning("Each size of the model is compiled when it first runs: %s.", error)
            return execution

    def _loaded(self, plan: Plan, launchers: dict[str, Launcher]) -> Execution:
        if self._loader.gpu and self._loader.gpu.is_capturing():  # which the threads below cannot see
            raise Error("a model cannot be prepared and checked while a CUDA graph is being captured")
        rest = {name: kernel for name, kernel in plan.kernels.items() if name not in launchers}
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            loaded = list(threads.map(self._loader.given, rest, rest.values(), map(plan.signatures.get, rest)))
        for name, (kernel, launcher) in zip(rest, loaded, strict=True):
            launchers[name] = launcher
            plan = plan if kernel == rest[name] else plan.with_kernel(name, kernel)
        return Execution(plan, launchers, self._memory, self._loader.arrays.native)
