"""A captured graph with our kernels in the place of its layers, for one set of weights."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gputune.core.workload import Workload
from gputune.frontend.torch.capture import Captured
from gputune.integrations.comparison import device_of
from gputune.integrations.formulas import Lengths, fill
from gputune.integrations.torch_choice import Choice, Verdict
from gputune.integrations.torch_layer import KernelCall, bound_weights
from gputune.library.loader import KernelLoader
from gputune.templates.ops import workload_from_dict

aten = torch.ops.aten


@dataclass(frozen=True)
class PatchedLayer:
    name: str
    taken: bool
    reason: str  # what the lookup found, or why the layer is left to PyTorch
    workload: Workload | None = None


def listed(loader: KernelLoader, verdicts: Sequence[Verdict], lengths: Lengths) -> list[PatchedLayer]:
    found = []
    for name, objection, fitted, *_ in verdicts:
        workload = fitted and loader.resolved(workload_from_dict(fill(fitted, lengths)))
        found.append(PatchedLayer(name, not objection, objection or loader.lookup(workload).found, workload))
    return found


class Rewritten:
    """`module` takes the graph's lengths, and then its arguments."""

    def __init__(self, captured: Captured, choice: Choice) -> None:
        self.verdicts = choice.verdicts
        self._calls: list[KernelCall] = []
        graph, root = captured.copy()
        self._original = {node.name: node for node in graph.nodes}
        with graph.inserting_before(next(iter(graph.nodes))):
            lengths = graph.placeholder("gputune_lengths")
        self._insert_kernels(graph, choice, lengths)
        graph.eliminate_dead_code()
        _restore_batch_norms(graph)
        self.module = torch.fx.GraphModule(root, graph)

    def prepare(self, lengths: Lengths) -> None:
        """Loads the kernels for these."""
        for call in self._calls:
            call.at(lengths)

    def _insert_kernels(self, graph: Any, choice: Choice, lengths: Any) -> None:
        lowered, current = choice.traced.graph, dict(self._original)
        for layer, wiring, program_of in sorted(choice.taken, key=lambda each: lowered.positions[each.layer.nodes[-1]]):
            call = KernelCall(wiring, bound_weights(lowered, layer, device_of(layer, choice.traced.nodes)), program_of)
            self._calls.append(call)
            with graph.inserting_before(self._original[layer.nodes[-1].outputs[0]]):
                sources = [self._source(graph, current, name, choice) for name in wiring.sources]
                results = graph.call_function(call, (lengths, *sources))
                for index, name in enumerate((layer.output, *wiring.derived)):
                    current[name] = graph.call_function(operator.getitem, (results, index))
                    if name in self._original:
                        self._original[name].replace_all_uses_with(current[name])
        if any(strides is None for each in choice.taken for _, strides in each.wiring.derived.values()):
            for node in graph.nodes:
                if node.target in (aten.view.default, aten._unsafe_view.default):
                    node.target = aten.reshape.default

    @staticmethod
    def _source(graph: Any, current: dict[str, Any], name: str, choice: Choice) -> Any:
        if name not in current:  # a constant that the lowering made
            constant = choice.traced.graph.constants[name]
            current[name] = graph.call_function(lambda: constant)
        return current[name]


def _restore_batch_norms(graph: Any) -> None:
    """Tracing takes the call away from cuDNN, and its stand-in is three launches."""
    for node in graph.find_nodes(op="call_function", target=aten._native_batch_norm_legit_no_training.default):
        users: Sequence[Any] = list(node.users)
        if len(users) == 1 and users[0].args[1] == 0:
            users[0].target = aten.batch_norm.default
            users[0].args = (*node.args[:5], False, *node.args[5:], torch.backends.cudnn.enabled)
            graph.erase_node(node)
