"""Decides which layers stay with PyTorch: by the vendor's recorded times, or by timing both."""

import functools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from gputune.backend.gpu import Gpu
from gputune.core.symbols import hinted
from gputune.core.wording import duration
from gputune.core.workload import Workload
from gputune.frontend.torch.lowering import Traced
from gputune.frontend.torch.sizes import Sizes
from gputune.graph.layer import Layer
from gputune.graph.passes.decoding import is_step
from gputune.graph.schedule import reads, runnable, schedule
from gputune.integrations.region import Region
from gputune.library.choice import GuardedChooser
from gputune.library.lookup import Match
from gputune.runner import timing, torch_cuda
from gputune.runner.torch_cuda import STOCK, Precision
from gputune.runtime.execution import Weights

Timings = dict[Hashable, str | None]  # what timing each layer against PyTorch's own call came to
_one_at_a_time = threading.Lock()


class Comparison:
    """For one call's `arguments`, by placeholder. With no `timings` to keep, it times nothing."""

    def __init__(
        self,
        traced: Traced,
        chooser: GuardedChooser,
        timings: Timings | None,
        sizes: Sizes,
        arguments: Mapping[Any, Any],
    ) -> None:
        self._traced = traced
        self._chooser = chooser
        self._timings = timings
        self._sizes = sizes
        self._arguments = arguments
        self._is_step = is_step(traced.graph)
        self._looked_up = functools.cache(self._look_up)

    def objections(self, layers: Sequence[Layer]) -> dict[Layer, str | None]:
        """For each layer, why it stays with PyTorch, or None."""
        before = len(self._timings or ())
        reasons = {layer: self._objection(layer) for layer in layers}
        if len(self._timings or ()) > before:
            torch_cuda.free_graph_memory(torch)
        return reasons

    def _look_up(self, symbolic: Workload) -> tuple[Workload, Match]:
        self._chooser.serving(symbolic)  # for its guards, as other sizes may have other times
        workload = self._chooser.loader.resolved(symbolic.with_each_size(hinted))
        return workload, self._chooser.loader.lookup(workload)

    def _objection(self, layer: Layer) -> str | None:
        loader, graph = self._chooser.loader, self._traced.graph
        workload, match = self._looked_up(layer.workload(graph))
        is_split = runnable(graph, layer) != [layer]
        if not loader.may_compile and (
            is_split or self._alone(layer).route(self._traced, self._chooser, Weights()).signatures
        ):
            return "it needs a kernel that compile=False rules out" + "; pass freeze=True" * (not graph.is_frozen)
        if getattr(workload, "weight_bits", None):
            return None  # it was asked for, and PyTorch's call would give other numbers
        if self._is_step or getattr(workload, "reads_length", False):
            return None  # PyTorch's call would cut a token's one launch in two, or read all of the cache
        target = loader.catalog.target
        equal = Precision.equal_to(workload, target)
        precision = Precision.current(torch).bearing_on(workload, target) if loader.gpu else equal
        recorded = {STOCK.bearing_on(workload, target): match.stock_seconds, equal: match.vendor_seconds}.get(precision)
        # Lower precision does not make the vendor slower, so a win at ours settles it too.
        theirs = recorded or match.vendor_seconds
        if match.seconds and theirs and theirs < match.seconds:
            # The vendor's time is that of its best fused call, which the module's separate operators may not reach.
            if not loader.gpu or self._timings is None or len(layer.covered) == 1:
                return f"the vendor's kernel is faster: {duration(theirs)} against {duration(match.seconds)}"
        elif (recorded and not is_split) or not loader.gpu or self._timings is None:
            return None
        names = [name for name in (*reads(graph, layer), layer.output) if name in self._traced.owners]
        orders = tuple(self._traced.order(self._traced.owners[name].meta["val"]) for name in names)
        key = (
            workload,
            precision,
            torch.backends.cudnn.benchmark,
            graph.is_frozen,
            orders,
            *(n.op for n in layer.covered),
        )
        try:
            if key not in self._timings:
                self._timings[key] = self._timed(loader.gpu, layer)
        except RuntimeError as error:
            return f"it could not be timed against PyTorch's own call: {error}"
        return self._timings[key]

    def _alone(self, layer: Layer) -> Region:
        graph, parts = self._traced.graph, runnable(self._traced.graph, layer)
        outputs = list(layer.derived) if layer.derived and parts != [layer] else [layer.output]
        inner = {name for node in layer.covered for name in node.outputs}
        given = {
            name
            for each in (layer, *parts)
            for name in reads(graph, each)
            if name not in inner and not graph.is_weight(name)
        }
        given |= {name for node in graph.nodes if node.note for name in node.outputs}
        region = Region(self._traced, schedule(replace(graph, outputs=outputs), parts, given))
        region.outputs = outputs
        return region

    def _timed(self, gpu: Gpu, layer: Layer) -> str | None:
        traced, region, copies = self._traced, self._alone(layer), Weights()
        region.load(region.route(traced, self._chooser, copies), self._chooser, copies)
        # PyTorch has a value that fusion made up only as those that it is made of.
        recipes = (traced.graph.recipes.get(name) for name in reads(traced.graph, layer))
        names = [*reads(traced.graph, layer), *(name for nodes in recipes if nodes for name in nodes[0].inputs)]
        results = list(layer.derived or [layer.output])
        if not all(name in traced.owners for name in results):
            return None  # it is a part of one of PyTorch's operators
        sources = {traced.owners[name] for name in names if name in traced.owners and not traced.graph.is_weight(name)}
        sample = functools.cache(self._sample)
        inputs = [sample(traced.owners.get(name, name)) for name in region.inputs]

        @functools.cache
        def follows(node: Any) -> bool:
            """What does not, such as a mask that all the layers share, is no part of this one's time."""
            own = (traced.origins[each] for each in layer.covered)
            return node not in sources and (node in own or any(each in sources or follows(each) for each in near(node)))

        def near(node: Any) -> Any:
            return node.all_input_nodes if node > min(sources, default=node) else ()

        def theirs() -> list[Any]:
            @functools.cache
            def value(node: Any) -> Any:
                if not follows(node):
                    return sample(node)
                args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), value)
                return node.target(*args, **kwargs)

            return [value(traced.owners[name]) for name in results]

        return faster_in_pytorch(gpu, functools.partial(region, self._sizes, *inputs), theirs)

    def _sample(self, source: Any) -> Any:
        """For an fx node or a value's name: the call's own argument, or else random numbers that lie alike."""
        traced = self._traced
        if source in self._arguments:
            return self._arguments[source]
        if not isinstance(source, str) and not torch.is_tensor(source.meta.get("val")):
            return hinted(traced.number(source.meta.get("val")))
        shape, dtype = traced.graph.values[source if isinstance(source, str) else traced.names[source]]
        sizes = list(map(hinted, shape or ()))
        order = (not isinstance(source, str) and traced.order(source.meta["val"])) or range(len(sizes))
        device = self._chooser.loader.arrays.of("x", torch.empty(0)).device  # type: ignore[attr-defined]
        numbers = torch.randn(sizes, generator=torch.Generator(), device="cpu")  # the caller's generator is left alone
        return torch.empty_permuted(sizes, list(order), dtype=getattr(torch, str(dtype)), device=device).copy_(numbers)


def faster_in_pytorch(gpu: Gpu, ours: Callable[[], Any], theirs: Callable[[], Any]) -> str | None:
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
