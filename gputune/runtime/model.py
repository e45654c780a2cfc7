"""`lib.model`: a whole network, from an ONNX file or an export, on tuned and generated kernels."""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from gputune.core.errors import Error, InputError
from gputune.core.ranges import names_in, size_name
from gputune.core.shapes import Shape
from gputune.core.symbols import TooManyParts
from gputune.frontend.onnx import strings
from gputune.library.choice import Chooser
from gputune.library.loader import KernelLoader
from gputune.plan.plan import ALIGNED_BYTES, Plan, values_of
from gputune.runtime.caches import Caches, require_room
from gputune.runtime.execution import Execution, Weights

if TYPE_CHECKING:
    from gputune.library.planning import OnnxNetwork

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
        self, loader: KernelLoader, source: "OnnxNetwork | Plan", shapes: Mapping[str, Sequence[int]] | None = None
    ) -> None:
        self._loader = loader
        self._network = None if isinstance(source, Plan) else source
        self._weights = Weights()
        self._first: Execution | None = None
        self._others: dict[tuple[Shape, ...], Execution] = {}
        self._planning = threading.Lock()
        self._caches = Caches()
        with _within_memory():
            if isinstance(source, Plan):
                self.input_names = [port.name for port in source.given_inputs]
                self.output_names = [port.name for port in source.given_outputs]
                self._first = Execution(source, {}, loader, loader.arrays.native, self._weights)
                return
            self.input_names, self.output_names = list(source.onnx.input_names), list(source.onnx.output_names)
            if shapes is not None or source.onnx.cache_length or source.onnx.has_fixed_shapes():
                self._first = self._planned(source, shapes or {})

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The outputs, in the model's order: CuPy arrays if the inputs are, and NumPy arrays otherwise."""
        if not isinstance(inputs, Mapping) or set(inputs) != set(self.input_names):
            raise InputError(f"run needs a dict with the inputs {self.input_names}")
        for name, array in inputs.items():
            if not isinstance(array, np.ndarray | np.generic) and self._loader.arrays.of(name, array).name != "CuPy":
                raise InputError(f"input {name!r} must be a NumPy array, or on a GPU a CuPy array")
        with _within_memory():
            with self._planning:
                execution, sizes = self._execution(tuple(tuple(inputs[name].shape) for name in self.input_names))
            if not self._network or not (ports := self._network.texts.ports):
                return self._run(execution, sizes, [inputs[name] for name in self.input_names])
            numbers = dict(self._network.texts.numbers)
            given = [
                strings.encoded(inputs[name], numbers) if name in ports else inputs[name] for name in self.input_names
            ]
            results = zip(self.output_names, self._run(execution, sizes, given), strict=True)
            return [strings.decoded(array, numbers) if name in ports else array for name, array in results]

    def _run(self, execution: Execution, sizes: tuple[int, ...], inputs: Sequence[Any]) -> list[Any]:
        gpu, arrays, plan = self._loader.gpu, self._loader.arrays.native, execution.plan
        if gpu and gpu.is_capturing():
            raise Error("run waits for its results, so it cannot be captured in a CUDA graph")
        for port, array in zip(plan.given_inputs, inputs, strict=True):
            if array.dtype != port.dtype:
                raise InputError(f"input {port.name!r} must be {port.dtype}, not {array.dtype}")
        shapes, given = execution.shapes(sizes)[len(plan.inputs) :], list(map(self._usable, inputs))
        outputs = [arrays.empty(shape, port.dtype) for port, shape in zip(plan.outputs, shapes, strict=True)]
        with self._caches.extended(plan, sizes, arrays) as caches:
            words = execution.run(sizes, list(map(arrays.address, given + caches + outputs)))
            arrays.wait()
            if words is not None and (fault := execution.fault(gpu.download(words) if gpu else words)):
                raise InputError(fault)
        results = outputs if gpu is None or any(map(gpu.holds, inputs)) else list(map(gpu.download, outputs))
        for at, port in enumerate(plan.outputs):
            if port.counted:
                axis, count = port.counted[0], outputs[port.counted[1]]
                results[at] = results[at][
                    (*[slice(None)] * axis, slice((gpu.download(count) if gpu else count).item()))
                ]
        return results[: len(plan.given_outputs)]

    def _usable(self, array: Any) -> Any:
        """On the device, contiguous and aligned."""
        gpu, arrays = self._loader.gpu, self._loader.arrays.native
        if not array.size:
            return arrays.empty((1,), "uint8")
        if not (gpu and gpu.holds(array)):
            return arrays.put(np.asarray(array, order="C"))
        if (address := arrays.address(array)) and address % ALIGNED_BYTES == 0:
            return array
        copy = arrays.empty(array.shape, array.dtype.name)
        gpu.copy_bytes(copy, array, array.nbytes) if address else arrays.copy(copy, array)
        return copy

    def _execution(self, shapes: tuple[Shape, ...]) -> tuple[Execution, tuple[int, ...]]:
        if self._first and (sizes := _sizes_of(self._first.plan, shapes)) is not None:
            return self._first, sizes
        given = dict(zip(self.input_names, shapes, strict=True))
        if self._network is None or self._network.onnx.cache_length:
            assert self._first
            verb = "loaded" if self._network else "exported"
            raise InputError(f"the model was {verb} for {self._first.plan.describe_inputs()}, not for {given}")
        if decoder := self._network.onnx.decoder:
            wide = decoder.widened(self._network.onnx.input_shapes(given))
            with suppress(InputError):  # the longest of those pasts may be beyond the model's positions
                execution = self._other(self._network, wide)
                if (sizes := _sizes_of(execution.plan, shapes)) is not None:
                    return execution, sizes
        return self._other(self._network, given), ()

    def _other(self, network: "OnnxNetwork", shapes: Mapping[str, Shape]) -> Execution:
        known = self._others.pop(key := tuple(shapes.values()), None)
        self._others[key] = known or self._planned(network, shapes)
        if len(self._others) > KEPT_SHAPES:
            del self._others[next(iter(self._others))]
        return self._others[key]

    def _planned(self, network: "OnnxNetwork", shapes: Mapping[str, Sequence[int]]) -> Execution:
        try:
            plan = network.plan(shapes, chooser := Chooser(self._loader))
        except TooManyParts as error:
            if network.onnx.cache_length:
                raise InputError(f"the decoder's cache cannot stay on the device, as {error}") from error
            sizes = network.onnx.sizes(shapes)
            execution = self._planned(network, sizes.shapes([high for _, high in sizes.bounds]))
            logging.getLogger("gputune").warning("Each size of the model is compiled when it first runs: %s.", error)
            return execution
        return Execution(plan, chooser.launchers, self._loader, self._loader.arrays.native, self._weights)


def _sizes_of(plan: Plan, shapes: Sequence[Shape]) -> tuple[int, ...] | None:
    """None unless it serves inputs of these shapes."""
    wanted = plan.routes[0].shapes[: len(shapes)]
    if list(map(len, wanted)) != list(map(len, shapes)):
        return None
    named = {ours: theirs for pair in zip(wanted, shapes, strict=True) for ours, theirs in zip(*pair, strict=True)}
    sizes = tuple(named.get(size_name(at), 0) for at in range(len(plan.sizes)))
    if plan.cache:  # the past is what the mask has beyond the new tokens
        mask = next(ours for ours in named if size_name(len(sizes) - 1) in names_in(ours))
        sizes = (*sizes[:-1], named[mask] - values_of((mask,), sizes)[0])
        require_room(plan.cache, sizes)
    return sizes if plan.route(sizes) and [values_of(shape, sizes) for shape in wanted] == list(shapes) else None
