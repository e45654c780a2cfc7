"""Decides which layers stay with PyTorch: by the vendor's recorded times, or by timing both."""

import functools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from gputune.backend.gpu import Gpu
from gputune.core.errors import InputError
from gputune.core.wording import duration
from gputune.core.workload import Workload
from gputune.frontend.torch.lowering import Traced
from gputune.graph.layer import Layer
from gputune.integrations.torch_layer import KernelCall, Wiring, bound_weights
from gputune.library.call import Program
from gputune.library.loader import KernelLoader
from gputune.runner import timing, torch_cuda
from gputune.runner.torch_cuda import STOCK, Precision
from gputune.templates.ops.dense import Dense

Duels = dict[Hashable, str | None]  # what timing each layer against PyTorch's own call came to
Pieces = dict[str, list[str]]

ProgramOf = Callable[[Workload], Program]

_one_at_a_time = threading.Lock()


class Referee:
    """With no `duels` to keep, it times nothing."""

    def __init__(self, loader: KernelLoader, duels: Duels | None) -> None:
        self._loader = loader
        self._duels = duels

    def objections(self, traced: Traced, layers: Mapping[Layer, ProgramOf]) -> list[str | None]:
        """For each layer, why it stays with PyTorch, or None."""
        before = len(self._duels or ())
        # PyTorch has a value that a layer made up only as those that derive from it.
        pieces = {layer.made: list(layer.derived) for layer in layers if layer.made}
        reasons = [self._objection(traced, layer, program_of, pieces) for layer, program_of in layers.items()]
        if len(self._duels or ()) > before:
            torch_cuda.free_graph_memory(torch)
        return reasons

    def _objection(self, traced: Traced, layer: Layer, program_of: ProgramOf, pieces: Pieces) -> str | None:
        loader, gpu, workload = self._loader, self._loader.gpu, layer.workload(traced.graph)
        here, device = gpu.torch_device(torch).type if gpu else "cpu", device_of(layer, traced.nodes)
        if device.type != here:
            problem = f"the library's kernels run on {here}, but the module runs on {device}"
            if layer.head.op in ("Conv2d", "Dense"):
                raise InputError(problem)
            return problem  # a model on a GPU may do some sums on the CPU
        if isinstance(workload, Dense) and workload.weight_bits:
            return None  # it was asked for, and PyTorch's call would give other numbers
        match, target = loader.lookup(workload), loader.catalog.target
        equal = Precision.equal_to(workload, target)
        precision = Precision.current(torch).bearing_on(workload, target) if gpu else equal
        recorded = {STOCK.bearing_on(workload, target): match.stock_seconds, equal: match.vendor_seconds}.get(precision)
        # Lower precision does not make the vendor slower, so a win at ours settles it too.
        theirs = recorded or match.vendor_seconds
        can_time = gpu is not None and self._duels is not None
        if match.seconds and theirs and theirs < match.seconds:
            # The vendor's time is that of its best fused call, which the module's separate operators may not reach.
            if not can_time or len(layer.covered) == 1:
                return f"the vendor's kernel is faster: {duration(theirs)} against {duration(match.seconds)}"
        elif recorded or not can_time:
            return None
        try:
            return self._duel(traced, layer, program_of, pieces, precision)
        except RuntimeError as error:
            return f"it could not be timed against PyTorch's own call: {error}"

    def _duel(
        self, traced: Traced, layer: Layer, program_of: ProgramOf, pieces: Pieces, precision: Precision
    ) -> str | None:
        loader, graph, fx_nodes, device = self._loader, traced.graph, traced.nodes, device_of(layer, traced.nodes)
        operands = [operand.name for operand in layer.operands(graph).values()]
        # A mask that the module computes once for all its layers is no part of this one's time.
        masks = [name for node in layer.covered for name in node.inputs if name in graph.computed]
        names = dict.fromkeys(piece for name in operands + masks for piece in pieces.get(name, [name]))
        sources, results = ([fx_nodes[name] for name in each] for each in (names, layer.derived or [layer.output]))
        strides = tuple(node.meta["val"].stride() for node in (*results, *sources))
        key = (
            layer.workload(graph),
            precision,
            torch.backends.cudnn.benchmark,
            strides,
            *(n.op for n in layer.covered),
        )

        def sample(name: str) -> Any:
            if name in pieces:
                shape, dtype = graph.values[name]
                return sample_like(torch.empty(shape, dtype=getattr(torch, str(dtype)), device=device))
            return sample_like(fx_nodes[name].meta["val"])

        def apart(workload: Workload) -> Program:
            """With scratch of its own, so that nothing of the timing stays on the GPU."""
            shared = program_of(workload)
            return Program(shared.kernel, shared.launcher, shared.libraries)

        assert loader.gpu is not None and self._duels is not None
        if key not in self._duels:
            inputs = {name: sample(name) for name in dict.fromkeys([*operands, *names])}
            wiring = Wiring.of(graph, layer, lambda name: None if layer.made else strides[0])
            ours = KernelCall(wiring, bound_weights(graph, layer, device), apart, is_direct=True)
            theirs = pytorch_call(traced.root, sources, results)
            self._duels[key] = duel(
                loader.gpu,
                functools.partial(ours, (), *(inputs[name] for name in operands)),
                functools.partial(theirs, *(inputs[name] for name in names)),
            )
        return self._duels[key]


def device_of(layer: Layer, fx_nodes: dict[str, Any]) -> Any:
    return fx_nodes[layer.nodes[-1].outputs[0]].meta["val"].device


def pytorch_call(module: Any, sources: Sequence[Any], results: Sequence[Any]) -> Any:
    """The part of a traced module that computes the nodes `results` from the nodes `sources`."""
    graph = torch.fx.Graph()
    copies = {source: graph.placeholder(f"input{index}") for index, source in enumerate(sources)}

    def copy(node: Any) -> Any:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    graph.output(tuple(map(copy, results)))
    return torch.fx.GraphModule(module, graph)


def sample_like(value: Any) -> Any:
    """Random numbers in a traced value's shape and strides. The caller's random generator is left alone."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    numbers = torch.randn(span, generator=torch.Generator(), device="cpu").to(value.dtype)
    return numbers.to(value.device).as_strided(value.shape, value.stride())


def duel(gpu: Gpu, ours: Callable[[], Any], theirs: Callable[[], Any]) -> str | None:
    """Why PyTorch's call should stay, or None. Both are timed as GPU work, under the caller's settings."""
    torch.cuda.current_stream().synchronize()
    with _one_at_a_time, torch.no_grad(), gpu.on_stream(gpu.own_stream), torch_cuda.sharing_stream(gpu, torch):
        # The first calls choose algorithms and allocate scratch, which no capture allows.
        ours()
        try:
            theirs()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return None  # as where this PyTorch has no code for the GPU
        finally:
            gpu.synchronize()
        capture = functools.partial(torch_cuda.capture, torch)
        watches = [timing.Stopwatch(gpu, [call], capture) for call in (ours, theirs)]
        our_time, their_time = (taken.seconds for taken in timing.time_together(watches, timing.WARM_UP_SECONDS))
    if their_time <= our_time:
        return f"PyTorch's own call is faster: {duration(their_time)} against {duration(our_time)}"
    return None
