"""`lib.model`: a whole network, from an ONNX file or an export, on tuned and generated kernels."""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from gputune.core.errors import Error, InputError
from gputune.core.ranges import names_in, size_name
from gputune.core.shapes import Shape
from gputune.core.symbols import TooManyParts
from gputune.frontend.onnx import strings
from gputune.library.choice import Chooser
from gputune.library.loader import KernelLoader
from gputune.plan.plan import Plan, values_of
from gputune.runtime.caches import require_room
from gputune.runtime.execution import Execution, Scratch, Weights
from gputune.runtime.ports import by_name, library_of
from gputune.runtime.runs import Runs

if TYPE_CHECKING:
    from gputune.library.planning import OnnxNetwork

KEPT_SHAPES = 64  # outside those that it was loaded for
Out = Mapping[str, Any] | Sequence[Any] | None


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
        self._thread = threading.local()
        with _within_memory():
            if isinstance(source, Plan):
                self.input_names = [port.name for port in source.given_inputs]
                self.output_names = [port.name for port in source.given_outputs]
                self._first = Execution(source, {}, loader, loader.arrays.native, self._weights)
                return
            self.input_names, self.output_names = list(source.onnx.input_names), list(source.onnx.output_names)
            if shapes is not None or source.onnx.cache_length or source.onnx.has_fixed_shapes():
                self._first = self._planned(source, shapes or {})

    def run(self, inputs: Mapping[str, Any], out: Out = None) -> list[Any]:
        """The outputs, in the model's order: CuPy arrays or PyTorch tensors if it is given any, and else NumPy arrays.

        `out` has arrays to write them into: a list for all, or a dict for some. Each thread has a context of its own.
        """
        if not hasattr(self._thread, "runs"):
            self._thread.runs = Runs(self._loader, None)
        return Context(self, self._thread.runs).run(inputs, out)

    def context(self) -> "Context":
        """For one request at a time, with its own scratch memory and a decoder's cache. All share the weights."""
        return Context(self, Runs(self._loader, Scratch()))

    def _execution(self, shapes: tuple[Shape, ...]) -> tuple[Execution, tuple[int, ...]]:
        if self._first and (sizes := sizes_of(self._first.plan, shapes)) is not None:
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
                if (sizes := sizes_of(execution.plan, shapes)) is not None:
                    return execution, sizes
        try:
            return self._other(self._network, given), ()
        except InputError as error:
            if self._first and self._first.plan.multiples:
                raise InputError(f"{error}. The model was loaded for {self._first.plan.describe_inputs()}") from error
            raise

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


class Context:
    """Made by `Model.context`. Any thread may use it; calls from several take turns."""

    def __init__(self, model: Model, runs: Runs) -> None:
        self._model, self._runs = model, runs
        self._turn = threading.RLock()
        self._texts = model._network.texts if model._network else strings.Texts()
        self._numbers: dict[Any, int] = {}  # of the strings in the last run

    def run(self, inputs: Mapping[str, Any], out: Out = None) -> list[Any]:
        """As `Model.run`."""
        with self._turn:
            self.queue(inputs, out)
            return self.wait()

    def queue(self, inputs: Mapping[str, Any], out: Out = None) -> list[Any]:
        """Queues a run on the current stream, and gives the arrays on the device that it will fill."""
        model, texts = self._model, self._texts
        if not isinstance(inputs, Mapping) or set(inputs) != set(model.input_names):
            raise InputError(f"run needs a dict with the inputs {model.input_names}")
        library = library_of(model._loader, inputs, out := by_name(out, model.output_names))
        for name in out.keys() & texts.ports:
            raise InputError(f"the output {name!r} is text, so it cannot be written into `out`")
        self._refuse_capture()
        with self._turn, _within_memory():
            with model._planning:
                execution, sizes = model._execution(tuple(tuple(inputs[name].shape) for name in model.input_names))
            numbers = dict(texts.numbers)
            given = [
                strings.encoded(inputs[name], numbers) if name in texts.ports else inputs[name]
                for name in model.input_names
            ]
            outputs, self._numbers = self._runs.queue(execution, sizes, given, out, library), numbers
        return outputs

    def wait(self) -> list[Any]:
        """Waits for the queued runs, and gives the last one's outputs as `run` does. Raises if any had bad data."""
        self._refuse_capture()
        with self._turn, _within_memory():
            results = zip(self._model.output_names, self._runs.wait(), strict=False)
            return [strings.decoded(y, self._numbers) if name in self._texts.ports else y for name, y in results]

    def _refuse_capture(self) -> None:
        if (gpu := self._model._loader.gpu) and gpu.is_capturing():
            raise Error("a model's run replays a graph of its own, so it cannot be captured in a CUDA graph")


def sizes_of(plan: Plan, shapes: Sequence[Shape]) -> tuple[int, ...] | None:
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
