"""`lib.patch`: a PyTorch module whose fused layers call the tuned kernels."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from gputune.core.errors import Error, InputError
from gputune.core.workload import Workload
from gputune.deploy.duel import Duels, Referee
from gputune.deploy.loader import KernelLoader
from gputune.deploy.torch_layer import KernelCall, WeightBinder
from gputune.frontend import torch_graph
from gputune.graph.fusion import Layer, fuse
from gputune.graph.ir import Graph
from gputune.runner.torch_cuda import Precision, tf32_ops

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

    def __init__(self, loader: KernelLoader, module: Any, example_inputs: Any, duels: Duels | None) -> None:
        super().__init__()
        self._loader = loader
        self._original = (torch_graph.inference_copy(module),)  # in a tuple, so that it is not a submodule
        self._traces: dict[Hashable, torch.nn.Module] = {}
        self._binder = WeightBinder(lambda workload: loader.kernel(workload).program)
        self._referee = Referee(loader, duels)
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
            self._loader.gpu and (Precision.current(torch), torch.backends.cudnn.enabled),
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

    def _served_layers(self, graph: Graph) -> list[Layer]:
        """Each at the precision that it will run at. The nodes of the others get a note."""
        loader, served = self._loader, []
        graph.tf32_ops = tf32_ops(torch, loader.catalog.target.capability) if loader.gpu else ()
        for layer in fuse(graph):
            workload = layer.workload(graph)
            if loader.resolved(workload) != workload:
                layer.precision = None
            if loader.serves(workload):
                served.append(layer)
                continue
            for node in layer.nodes:
                node.note = f"the loaded files have no {workload.dtype} kernel for it"
        return served

    def _rewrite(self, traced: torch_graph.Traced) -> Any:
        graph, module = traced.graph, traced.module
        fx_nodes = {node.name: node for node in module.graph.nodes}
        layers = self._served_layers(graph)
        report = {}
        reasons = self._referee.objections(traced, layers)
        for index, (layer, reason) in enumerate(zip(layers, reasons, strict=True)):
            workload, last = layer.workload(graph), fx_nodes[layer.output]
            report[layer.head] = PatchedLayer(
                layer.head.name, reason is None, reason or self._loader.lookup(workload).found, workload
            )
            if reason is not None:
                continue
            kernel = KernelCall(self._binder, graph, layer, last.meta["val"])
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
