"""`lib.patch`: a PyTorch module whose fused layers call the tuned kernels."""

import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from gputune.core.errors import Error, InputError
from gputune.core.wording import duration
from gputune.core.workload import Array, Workload
from gputune.deploy.call import BoundKernel, Program
from gputune.deploy.duel import duel, pytorch_call, sample_like
from gputune.frontend import torch_graph
from gputune.graph.fusion import Layer, fuse
from gputune.graph.ir import Graph
from gputune.runner.torch_cuda import EQUAL, STOCK, Precision, free_graph_memory

if TYPE_CHECKING:
    from gputune.deploy.library import Library

# Operators that a reader of the list would look for in it.
LAYER_OPS = ("conv", "linear", "dense", "add", "matmul", "mm", "bmm")


@dataclass(frozen=True)
class PatchedLayer:
    name: str
    taken: bool
    reason: str  # what the lookup found, or why the layer is left to PyTorch
    workload: Workload | None = None


class PatchedModule(torch.nn.Module):  # type: ignore[misc]
    """Traces a private copy of the module once for each set of input shapes. Results have no gradient."""

    def __init__(self, library: "Library", module: Any, example_inputs: Any, compare: bool) -> None:
        super().__init__()
        self._library = library
        self._original = (torch_graph.inference_copy(module),)  # in a tuple, so that it is not a submodule
        self._traces: dict[Any, Any] = {}
        self._binder = _Binder(library.bind)
        self._compare = compare
        self._layers: list[PatchedLayer] | None = None
        self._tracing = threading.Lock()
        self.eval()
        if example_inputs is not None:
            self._trace_for(*torch_graph.call_arguments(example_inputs))

    @property
    def layers(self) -> list[PatchedLayer]:
        """Which layers run on gputune's kernels, and why the others do not, for the latest new input shapes."""
        if self._layers is None:
            raise Error("the layers depend on the input shapes: call the module first, or give patch example_inputs")
        return list(self._layers)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return self._trace_for(args, kwargs)(*args, **kwargs)

    def _trace_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, structure = torch.utils._pytree.tree_flatten((args, kwargs))
        key = (
            structure,
            self._library._gpu and Precision.current(torch),
            *(torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")),
            *((x.shape, x.stride(), x.dtype, x.device) if isinstance(x, torch.Tensor) else x for x in leaves),
        )
        try:
            known = key in self._traces
        except TypeError as error:
            raise InputError(f"a patched module takes tensors and plain Python values: {error}") from error
        if not known:
            with self._tracing:
                if key not in self._traces:
                    self._traces[key] = self._rewrite(torch_graph.trace_call(self._original[0], args, kwargs))
        return self._traces[key]

    def _rewrite(self, traced: torch_graph.Traced) -> Any:
        graph, module = traced.graph, traced.module
        fx_nodes = {node.name: node for node in module.graph.nodes}
        layers = fuse(graph)
        report = {}
        reasons = [self._objection(traced, layer, fx_nodes) for layer in layers]
        if self._library._gpu and self._compare:
            free_graph_memory(torch)
        for index, (layer, reason) in enumerate(zip(layers, reasons, strict=True)):
            workload, last = layer.workload(graph), fx_nodes[layer.output]
            report[layer.head] = PatchedLayer(
                layer.head.name, reason is None, reason or self._library.lookup(workload).found, workload
            )
            if reason is not None:
                continue
            kernel = _KernelCall(self._binder, graph, layer, last.meta["val"])
            module.add_submodule(f"gputune_{index}", kernel)
            with module.graph.inserting_before(last):
                fx_nodes[layer.output] = module.graph.call_module(
                    f"gputune_{index}", tuple(fx_nodes[name] for name in kernel.sources.values())
                )
            last.replace_all_uses_with(fx_nodes[layer.output])
        module.graph.eliminate_dead_code()
        module.recompile()

        fused = {node for layer in layers for node in layer.nodes}
        for node in graph.nodes:
            if node not in fused and node.op.lower().startswith(LAYER_OPS):
                report[node] = PatchedLayer(node.name, False, node.note or f"this {node.op} is not supported")
        self._layers = [report[node] for node in graph.nodes if node in report]
        return module if None in reasons else self._original[0]

    def _objection(self, traced: torch_graph.Traced, layer: Layer, fx_nodes: dict[str, Any]) -> str | None:
        """Why the layer stays with PyTorch, or None."""
        library, gpu, workload = self._library, self._library._gpu, layer.workload(traced.graph)
        here, device = gpu.torch_device(torch).type if gpu else "cpu", fx_nodes[layer.output].meta["val"].device
        if device.type != here:
            raise InputError(f"the library's kernels run on {here}, but the module runs on {device}")
        match, target = library.lookup(workload), library._catalog.target
        precision = Precision.current(torch).bearing_on(workload, target) if gpu else EQUAL
        recorded = {STOCK.bearing_on(workload, target): match.stock_seconds, EQUAL: match.vendor_seconds}.get(precision)
        # Lower precision does not make the vendor slower, so a win at ours settles it too.
        theirs = recorded or match.vendor_seconds
        can_time = gpu is not None and self._compare
        if match.seconds and theirs and theirs < match.seconds:
            # The vendor's time is that of its best fused call, which the module's separate operators may not reach.
            if not can_time or len(layer.nodes) == 1:
                return f"the vendor's kernel is faster: {duration(theirs)} against {duration(match.seconds)}"
        elif recorded or not can_time:
            return None
        try:
            return self._duel(traced, layer, fx_nodes, precision)
        except RuntimeError as error:
            return f"it could not be timed against PyTorch's own call: {error}"

    def _duel(
        self, traced: torch_graph.Traced, layer: Layer, fx_nodes: dict[str, Any], precision: Precision
    ) -> str | None:
        library, graph, result = self._library, traced.graph, fx_nodes[layer.output].meta["val"]
        constant = [key for key, name in layer.operands(()).items() if key in ("w", "bias") and name in graph.constants]
        sources = [fx_nodes[name] for name in layer.operands(constant).values()]
        strides = tuple(value.stride() for value in (result, *(node.meta["val"] for node in sources)))
        key = (layer.workload(graph), precision, torch.backends.cudnn.benchmark, strides, *(n.op for n in layer.nodes))

        def bind_apart(workload: Workload, **fixed: Any) -> BoundKernel:
            """With scratch of its own, so that nothing of the timing stays on the GPU."""
            shared = library._kernel(workload)._program
            return BoundKernel(Program(shared.kernel, shared.launcher, shared.kinds), fixed)

        if key not in library._duels:
            assert library._gpu is not None
            library._duels[key] = duel(
                library._gpu,
                _KernelCall(_Binder(bind_apart), graph, layer, result),
                pytorch_call(traced.module, sources, fx_nodes[layer.output]),
                [sample_like(node.meta["val"]) for node in sources],
            )
        return library._duels[key]


class _Binder:
    """Lets all traces share one copy of each folded weight, and of each repack."""

    def __init__(self, bind: Callable[..., BoundKernel]) -> None:
        self._bind = bind
        self._tensors: dict[Any, Any] = {}
        self._kernels: dict[Any, BoundKernel] = {}

    def bind(self, workload: Workload, fixed: dict[str, Array], device: Any) -> BoundKernel:
        keys = {name: (array.shape, array.dtype, hashlib.sha256(array.data).digest()) for name, array in fixed.items()}
        for name, key in keys.items():
            if key not in self._tensors:
                self._tensors[key] = torch.from_numpy(fixed[name]).to(device)
        whole = (workload, *keys.items())
        if whole not in self._kernels:
            self._kernels[whole] = self._bind(workload, **{name: self._tensors[keys[name]] for name in keys})
        return self._kernels[whole]


class _KernelCall(torch.nn.Module):  # type: ignore[misc]
    """One layer. Its result has the strides that PyTorch's own would have, which later views rely on."""

    def __init__(self, binder: _Binder, graph: Graph, layer: Layer, result: Any) -> None:
        super().__init__()
        fixed = layer.parameters(graph)
        self.sources = layer.operands(fixed)
        self._kernel = binder.bind(layer.workload(graph), fixed, result.device)
        self._orders = [layer.axis_order(key) for key in self.sources]
        self._channels_last = layer.channels_last
        self._strides = result.stride()

    def forward(self, *tensors: Any) -> Any:
        y = self._kernel(*(x.permute(order) if order else x for x, order in zip(tensors, self._orders, strict=True)))
        if self._channels_last:
            y = y.permute(0, 3, 1, 2)
        if y.stride() == self._strides:
            return y
        return torch.empty_strided(y.shape, self._strides, dtype=y.dtype, device=y.device).copy_(y)
