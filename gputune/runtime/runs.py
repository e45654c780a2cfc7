"""Runs that follow one another on the same scratch memory and cache, and what they report once they have finished."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from gputune.backend.gpu import Gpu
from gputune.core.errors import InputError
from gputune.library.arrays import ArrayLibrary
from gputune.library.loader import KernelLoader
from gputune.plan.plan import Plan
from gputune.runtime.caches import Caches
from gputune.runtime.execution import Execution, Scratch
from gputune.runtime.ports import Ports


class Runs:
    """For one thread at a time. With no `scratch`, it uses that thread's."""

    def __init__(self, loader: KernelLoader, scratch: Scratch | None) -> None:
        self.caches = Caches()
        self._loader, self._gpu, self._scratch = loader, loader.gpu, scratch
        self._stream: Any = None  # on a GPU, that of the runs that have not been waited for
        self._words: dict[tuple[Execution, int], Any] = {}  # of their checks
        self._results: Callable[[], list[Any]] = list  # of the last of them

    def queue(
        self,
        execution: Execution,
        sizes: tuple[int, ...],
        inputs: Sequence[Any],
        out: Mapping[str, Any],
        library: ArrayLibrary | None,
    ) -> list[Any]:
        """Gives the outputs on the device. With no `library`, `wait` copies them to NumPy arrays."""
        gpu, native, plan = self._gpu, self._loader.arrays.native, execution.plan
        stream, on_stream = (library or native).stream()
        if self._stream is not None and self._stream.ptr != stream:
            self._stream.synchronize()  # the cache is the same on all streams
        with on_stream:
            ports, shapes = Ports(self._loader, library or native), execution.shapes(sizes)[len(plan.inputs) :]
            given = list(map(ports.input, plan.given_inputs, inputs))
            made = [
                ports.output(port, shape, out.get(port.name)) for port, shape in zip(plan.outputs, shapes, strict=True)
            ]
            self._stream = gpu and gpu.stream
            with self.caches.extended(plan, sizes, native) as caches:
                addresses = [*given, *map(native.address, caches), *(address for _, address in made)]
                if (words := execution.run(sizes, addresses, self._scratch)) is not None:
                    self._words[execution, stream] = words
            ports.finish()
        outputs = [array for array, _ in made]
        self._results = lambda: _trimmed(
            plan, list(map(gpu.download, outputs)) if gpu and not library else outputs, gpu
        )
        return outputs[: len(plan.given_outputs)]

    def wait(self) -> list[Any]:
        """The last run's outputs. Raises if any run since the last wait had bad data."""
        gpu, stream = self._gpu, self._stream
        with gpu.on_stream(stream) if gpu and stream is not None else nullcontext():
            if stream is not None:
                stream.synchronize()
            faults = [
                execution.fault(gpu.download(words) if gpu else words, self._scratch)
                for (execution, _), words in self._words.items()
            ]
            results, self._results, self._words, self._stream = self._results, list, {}, None
            self.caches.settle(is_sound=not any(faults))
            if fault := next(filter(None, faults), None):
                raise InputError(fault)
            return results()


def _trimmed(plan: Plan, outputs: list[Any], gpu: Gpu | None) -> list[Any]:
    """Views of the real parts."""
    results = outputs[: len(plan.given_outputs)]
    for at, port in enumerate(plan.given_outputs):
        if port.counted:
            axis, count = port.counted[0], outputs[port.counted[1]]
            length = (gpu.download(count) if gpu and gpu.holds(count) else count).item()
            results[at] = results[at][(*[slice(None)] * axis, slice(length))]
    return results
