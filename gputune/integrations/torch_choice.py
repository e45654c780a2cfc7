"""Chooses which of a captured graph's layers run on our kernels, at every size that the graph may be called with."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gputune.core.workload import Workload
from gputune.frontend.torch.capture import Captured
from gputune.frontend.torch.lowering import Traced, escapes
from gputune.frontend.torch.operators import op_name
from gputune.frontend.torch.sizes import Sizes
from gputune.graph.convolutions import is_recast
from gputune.graph.ir import WeightFormat
from gputune.graph.layer import Layer, remaining
from gputune.graph.passes.choices import UNTUNED, Merit
from gputune.graph.passes.fusion import TOO_SMALL, fuse
from gputune.integrations.comparison import Referee
from gputune.integrations.formulas import Lengths, Mismatch, fit
from gputune.integrations.torch_layer import Wiring
from gputune.library.call import Program
from gputune.library.loader import KernelLoader
from gputune.library.merit import kind_of, merit_in
from gputune.runner.torch_cuda import tf32_ops

# Operators that a reader of the list would look for in it.
LAYER_OPS = ("conv", "linear", "dense", "add", "matmul", "mm", "bmm", "baddbmm", "einsum", "attention", "scaled_dot")
UNMATCHED = dict.fromkeys(("Attention", "MatMul"), "the loaded files have no kernel for it, or no kernel has its form")

Layers = dict[str, Layer]  # by the value of the head


class Verdict(NamedTuple):
    name: str
    objection: str | None  # why it is left to PyTorch
    workload: Any = None  # fitted to the lengths
    is_lacking: bool = False  # whether that is for want of a kernel
    is_listed: bool = True


class Candidate(NamedTuple):
    layer: Layer  # of the first sample
    wiring: Wiring  # fitted to the lengths
    program_of: Callable[[Workload], Program]


class Choice(NamedTuple):
    traced: Traced  # the first sample
    taken: list[Candidate]
    verdicts: list[Verdict]


class Chooser:
    def __init__(self, loader: KernelLoader, referee: Referee, weights: WeightFormat | None) -> None:
        self._loader = loader
        self._referee = referee
        self._weights = weights

    def choose(self, captured: Captured, met: Sizes, tensors: Mapping[int, Any]) -> Choice:
        """The files and the referee are asked about the sizes that were met."""
        sizes, unknown = captured.symbols.samples(met)
        actual = self._lowered(captured, met, tensors, unknown)
        samples = [self._lowered(captured, each, tensors, unknown) for each in sizes] if sizes != [met] else [actual]
        for sample in samples:
            sample.graph.sizes_vary = sample is not actual
        lengths = [captured.symbols.measure(each) for each in sizes]
        declined: dict[str, Verdict] = {}
        while True:
            present, merit = self._layers_met(actual, declined)
            found = [present if each is actual else _layers(each, merit, declined) for each in samples]
            candidates, verdicts = self._candidates(samples, found, lengths, present, actual)
            judged = {key: present[key] for key in candidates if key in present}
            programs = {layer: candidates[key].program_of for key, layer in judged.items()}
            for key, objection in zip(judged, self._referee.objections(actual, programs), strict=True):
                verdicts[key] = verdicts[key]._replace(objection=objection)
            # Others may read what such a layer makes, and its parts may do better alone, so the rules go without it.
            lost = [
                key
                for key, layer in found[0].items()
                if verdicts[key].objection and (layer.made or layer.parts or is_recast(samples[0].graph, layer.head))
            ]
            if declined.keys() >= set(lost):
                break
            declined |= {key: verdicts[key] for key in lost}

        graph = samples[0].graph
        for node in remaining(graph, list(found[0].values()))[0]:
            if node.op.lower().startswith(LAYER_OPS):
                reason = node.note or UNMATCHED.get(node.op, f"this {node.op} is not supported")
                verdict = Verdict(node.name, reason, is_lacking=node.op.lower() != "add")
                verdicts[node.outputs[0]] = declined.get(node.outputs[0], verdict)
        taken = [candidate for key, candidate in candidates.items() if not verdicts[key].objection]
        in_order = (verdicts.get(node.outputs[0]) for node in graph.nodes)
        return Choice(samples[0], taken, [verdict for verdict in in_order if verdict and verdict.is_listed])

    def _lowered(self, captured: Captured, sizes: Sizes, tensors: Mapping[int, Any], unknown: Any) -> Traced:
        traced = captured.at(sizes, tensors, unknown)
        traced.graph.tf32_ops = tf32_ops(torch, self._loader.catalog.target.capability) if self._loader.gpu else ()
        traced.graph.weights = self._weights
        return traced

    def _layers_met(self, actual: Traced, declined: Collection[str]) -> tuple[Layers, Merit]:
        """Each at the precision that it will run at; and the files' answers, for the same layers at other sizes."""
        ask, answers = merit_in(self._loader), {}

        def asking(workload: Workload) -> int:
            answers[kind_of(workload)] = ask(workload)
            return ask(workload)

        layers = _layers(actual, asking, declined)
        for layer in layers.values():
            if self._loader.resolved(workload := layer.workload(actual.graph)) != workload:
                layer.precision = None
        return layers, lambda workload: answers.get(kind_of(workload), UNTUNED)

    def _candidates(
        self,
        samples: Sequence[Traced],
        found: Sequence[Layers],
        lengths: Sequence[Lengths],
        present: Layers,
        actual: Traced,
    ) -> tuple[dict[str, Candidate], dict[str, Verdict]]:
        candidates, verdicts = {}, {}
        # Parts of a joined result stay views of it, unless something can tell their strides.
        can_tell = any(op_name(node).startswith("as_strided") for node in actual.nodes.values())

        def wiring(traced: Traced, layer: Layer) -> Any:
            def strides_of(name: str) -> Any:
                is_loose = name in layer.derived and not can_tell and not escapes(traced.nodes[name])
                return None if is_loose else traced.nodes[name].meta["val"].stride()

            return [node.outputs for node in layer.covered], Wiring.of(traced.graph, layer, strides_of)

        for key, layer in found[0].items():
            name = layer.head.name
            if layer.head.op == "Add" and key not in present:
                verdicts[key] = Verdict(name, TOO_SMALL)
                continue
            workload = present[key].workload(actual.graph) if key in present else layer.workload(samples[0].graph)
            # Files from before such convolutions were tasks must keep serving, under strict=True too.
            is_untuned = is_recast(samples[0].graph, layer.head) and merit_in(self._loader)(workload) <= UNTUNED
            if is_untuned or not self._loader.serves(workload):
                reason = f"the loaded files have no {workload.dtype} kernel for it"
                is_listed = layer.head.op.lower().startswith(LAYER_OPS)
                verdicts[key] = Verdict(name, reason, None, layer.head.op in ("Conv2d", "Dense"), is_listed)
                continue
            try:
                alike = [(traced, layers[key]) for traced, layers in zip(samples, found, strict=True)]
                fitted = Wiring(*fit([wiring(*pair) for pair in alike], lengths)[1])
            except (KeyError, Mismatch):
                verdicts[key] = Verdict(name, "its form changes with the sizes", is_lacking=True)
                continue
            sizes = [each.workload(traced.graph).free_sizes() for traced, each in alike]
            varying = frozenset(size for size in sizes[0] if len({each[size] for each in sizes}) > 1)
            candidates[key] = Candidate(layer, fitted, functools.partial(self._program, varying))
            verdicts[key] = Verdict(name, None, fitted.workload)
        return candidates, verdicts

    def _program(self, varying: frozenset[str], workload: Workload) -> Program:
        return self._loader.kernel(workload, varying=varying).program


def _layers(traced: Traced, merit: Merit, declined: Collection[str]) -> Layers:
    barred = [node for node in traced.graph.nodes if node.outputs[0] in declined]
    return {layer.head.outputs[0]: layer for layer in fuse(traced.graph, merit, barred)}
