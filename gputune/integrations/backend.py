"""The torch.compile back end."""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from gputune.core.dtype import PRECISIONS
from gputune.core.errors import Error, InputError, one_of
from gputune.core.symbols import Scope, around
from gputune.core.workload import Workload
from gputune.frontend.torch.calls import note_use, visit
from gputune.frontend.torch.capture import Captured, capture, needs_gradients
from gputune.frontend.torch.lowering import Traced, layer_name
from gputune.frontend.torch.operators import op_name
from gputune.frontend.torch.sizes import Sizes
from gputune.graph.ir import WeightFormat, precisions_of
from gputune.graph.layer import Layer
from gputune.integrations.comparison import Comparison, Timings
from gputune.integrations.partition import Joined, divided, stages
from gputune.library.choice import GuardedChooser, tuned_layers
from gputune.library.loader import KernelLoader
from gputune.runner.torch_cuda import Precision, tf32_ops
from gputune.runtime.execution import Weights

OPTIONS = ("compare", "freeze", "precision", "weight_bits", "group")
KEPT_PLANS = 64  # for each graph
# The operators that users expect on our kernels, by how their names start.
PRODUCTS = ("conv", "linear", "addmm", "matmul", "mm", "bmm", "baddbmm", "einsum", "scaled_dot")


class Options(NamedTuple):
    compare: bool
    freeze: bool
    precision: str | None
    quantization: WeightFormat | None

    @classmethod
    def checked(
        cls,
        compare: bool = True,
        freeze: bool = False,
        precision: str | None = None,
        weight_bits: int | None = None,
        group: int | None = None,
    ) -> "Options":
        quantization, both = WeightFormat.checked(weight_bits, group), (True, False)
        return cls(
            one_of("compare", compare, both),
            one_of("freeze", freeze, both) or bool(quantization),
            one_of("precision", precision, PRECISIONS),
            quantization,
        )


@dataclass(frozen=True)
class PatchedLayer:
    name: str
    taken: bool
    reason: str  # what the lookup found, or why the layer is left to PyTorch
    workload: Workload | None = None


class Planned(NamedTuple):
    """A graph, for the sizes at which its scope holds."""

    scope: Scope
    module: Any  # of the sizes, and then the graph's arguments
    layers: list[PatchedLayer]  # with symbolic workloads


class Store:
    """Plans, and the copies of weights that they share."""

    def __init__(self) -> None:
        self.plans: dict[tuple[Any, ...], list[Planned]] = {}
        self.copies = Weights()


class Backend:
    def __init__(self, loader: KernelLoader) -> None:
        self.__name__ = "gputune"
        self.loader = loader
        self.planning = threading.RLock()
        self.timings: Timings = {}
        self.copies = Weights()
        self._with_options: dict[Options, Callable[..., Any]] = {}
        self._said: set[str] = set()

    def __call__(
        self, module: Any, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
    ) -> Any:
        if mode:
            raise InputError(f"the gputune back end has no mode {mode!r}; each region is a CUDA graph already")
        given = {one_of("an option", name, OPTIONS): value for name, value in (options or {}).items()}
        return self._compiled(Options.checked(**given), module, inputs)

    def with_options(self, options: Options) -> Callable[..., Any]:
        """One for equal options: Dynamo keeps graphs for each back end, and only so many for a function."""
        return self._with_options.setdefault(options, lambda graph, inputs: self._compiled(options, graph, inputs))

    def warn(self, left: Sequence[str]) -> None:
        """Of each thing once."""
        if new := [text for text in left if text not in self._said]:
            self._said.update(new)
            warnings.warn(f"gputune leaves to PyTorch: {'; '.join(new)}", stacklevel=2)

    def _compiled(self, options: Options, module: Any, inputs: Sequence[Any]) -> Any:
        if needs_gradients(module, inputs):
            self.warn(["a call that needs gradients; use torch.no_grad() for inference"])
            return module.forward
        return capture(module, inputs, functools.partial(CompiledGraph, self, options))


class CompiledGraph:
    """Dynamo passes the weights as arguments, so one plan serves any. Frozen ones each get their own."""

    def __init__(self, backend: Backend, options: Options, captured: Captured) -> None:
        self._backend = backend
        self._options = options
        self._captured = captured
        self._store = Store()
        self._store.copies = backend.copies

    def __call__(self, *args: Any) -> Any:
        captured, current, loader = self._captured, visit.get(), self._backend.loader
        sizes, frozen = captured.symbols.read(args), [args[at] for at in captured.weights if self._options.freeze]
        store = current.store if frozen and current and current.store else self._store
        key = (self, loader.gpu and (Precision.current(torch), torch.backends.cudnn.enabled), *map(id, frozen))
        if not (planned := _holding(store.plans.get(key, ()), sizes)):
            with self._backend.planning:
                if not (planned := _holding(known := store.plans.get(key, ()), sizes)):
                    planned = self._planned(args, sizes, store.copies)
                    store.plans[key] = [planned, *known[: KEPT_PLANS - 1]]
                    for weight in () if known else frozen:
                        weakref.finalize(weight, _forget, weakref.ref(store), (weakref.ref(self), *key[1:]))
        note_use(captured, args, sizes)
        if current:
            current.graphs.append((planned.layers, sizes))
        run = captured.module if current and current.is_rehearsal else functools.partial(planned.module.forward, sizes)
        results = run(*args)
        if current and current.calls is not None:
            current.calls.append((run, args, tuple(results)))
        return results

    def _planned(self, args: Sequence[Any], sizes: Sizes, copies: Weights) -> Planned:
        captured, options, loader = self._captured, self._options, self._backend.loader
        if loader.gpu and loader.gpu.is_capturing():
            raise Error(
                "a module cannot be prepared while a CUDA graph is being captured; make the same call once before"
            )
        device, chooser = loader.gpu.torch_device(torch) if loader.gpu else torch.device("cpu"), GuardedChooser(loader)
        arguments = dict(zip(captured.inputs, args, strict=True))
        timings = self._backend.timings if options.compare else None

        def plan(scope: Scope) -> Any:
            traced = captured.lowered(scope, {index: args[index] for index in captured.weights}, device)
            graph = traced.graph
            graph.is_frozen, graph.quantization = options.freeze, options.quantization
            pytorchs = tf32_ops(torch, loader.catalog.target.capability) if loader.gpu else {}
            graph.precisions = precisions_of(options.precision) or pytorchs
            for node in graph.nodes:
                if node.op.startswith(("conv", "linear")) and node.note.startswith("the library's kernels run on"):
                    raise InputError(node.note)
            objections = Comparison(traced, chooser, timings, sizes, arguments).objections(tuned_layers(graph))
            steps, left = divided(traced, objections, takes_nodes=loader.may_compile)
            joined = Joined(traced, list(stages(traced, steps, is_one_each=not loader.may_compile)))
            routers = {region: region.route(traced, chooser, copies) for region in joined.regions}
            return joined.module, routers, _listed(traced, objections, left)

        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            scope, (module, routers, layers) = around(
                captured.symbols.labels, captured.symbols.bounds(sizes), sizes, plan
            )
            for region, router in routers.items():
                region.load(router, chooser, copies)
        names: dict[str, list[str]] = {}
        for layer in (layer for layer in layers if not layer.taken and "is faster" not in layer.reason):
            names.setdefault(layer.reason, []).append(layer.name)
        self._backend.warn([f"{_few(own)} ({reason})" for reason, own in names.items()])
        return Planned(scope, module, layers)


def _holding(plans: Sequence[Planned], sizes: Sizes) -> Planned | None:
    return next((each for each in plans if each.scope.holds(sizes)), None)


def _forget(store: Any, key: tuple[Any, ...]) -> None:
    if store():
        store().plans.pop((key[0](), *key[1:]), None)


def _listed(traced: Traced, objections: Mapping[Layer, str | None], left: Mapping[Any, str]) -> list[PatchedLayer]:
    """The layers, and the products that are none, in the graph's order."""
    found = [
        (traced.origins[layer.head], PatchedLayer(layer.head.name, not why, why or "", layer.workload(traced.graph)))
        for layer, why in objections.items()
    ]
    covered = {traced.origins[node] for layer in objections for node in layer.covered}
    rest = (node for node in left if node not in covered and op_name(node).startswith(PRODUCTS))
    found += [(node, PatchedLayer(layer_name(node), False, left[node])) for node in rest]
    return [layer for _, layer in sorted(found, key=lambda pair: pair[0]._sort_key)]


def _few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
