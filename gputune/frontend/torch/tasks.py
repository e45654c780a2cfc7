"""A module's tasks: those of one example call, or all that it has met while it was patched or compiled."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gputune.core.errors import InputError
from gputune.core.workload import Workload
from gputune.frontend.torch.calls import Use, Visit, compiled_caller, note_use, rehearsal, uses_of
from gputune.frontend.torch.capture import Captured, capture
from gputune.frontend.torch.lowering import Traced
from gputune.graph.convolutions import is_recast
from gputune.graph.ir import Graph, WeightFormat
from gputune.graph.layer import remaining
from gputune.graph.passes.fusion import TOO_SMALL, fuse, is_too_small
from gputune.graph.tasks import optional_last, spanning
from gputune.graph.views import RESHAPES
from gputune.runner.torch_cuda import tf32_ops
from gputune.tuner.task import Task, TaskList


def module_tasks(module: Any, example_inputs: Any, weights: WeightFormat | None) -> TaskList:
    if example_inputs is not None:
        return _tasks(traced_uses(module, example_inputs), weights)
    if uses := uses_of(module):
        return _tasks([(use, use.weights or {}) for use in uses], weights)
    raise InputError(
        "a module's shapes come from example_inputs, such as example_inputs=(x,), "
        "or from its calls once it is patched or compiled with lib.backend"
    )


def traced_uses(module: Any, example_inputs: Any) -> list[tuple[Use, dict[int, Any]]]:
    """Each graph of one call, with its weights."""
    call = compiled_caller(_noting_backend, dynamic=False)
    with rehearsal(module, example_inputs) as (stand_in, args, kwargs):
        call(Visit(stand_in, is_rehearsal=True), stand_in, args, kwargs)
    return [(use, use.weights or {}) for use in uses_of(stand_in)]


def _noting_backend(graph: Any, inputs: Sequence[Any]) -> Any:
    def noting(captured: Captured) -> Any:
        def run(*args: Any) -> Any:
            note_use(captured, args, captured.symbols.read(args))
            return captured.module(*args)

        return run

    return capture(graph, inputs, noting)


def _tasks(uses: Sequence[tuple[Use, dict[int, Any]]], weights: WeightFormat | None) -> TaskList:
    # By layer: the lists of its workloads that one kernel can serve.
    layers: dict[tuple[Any, ...], list[list[Workload]]] = {}
    rest: dict[tuple[Any, ...], tuple[str, str]] = {}
    last: set[tuple[Any, ...]] = set()
    for use, tensors in uses:
        # A graph may serve several alike modules, and a module run several graphs, which start with the same weight.
        owner = id(next(iter(tensors.values()), use))
        for graph in _graphs(use, tensors, weights):
            found, seen = fuse(graph), Counter[Any]()
            # The tasks that the first release gave keep their numbers, also an addition that now folds into these.
            recast = [layer for layer in found if is_recast(graph, layer.head)]
            for layer in [*fuse(graph, None, [layer.head for layer in recast]), *recast] if recast else found:
                workload = layer.workload(graph)
                seen[key := (layer.head.name, owner, workload.op)] += 1
                if layer in recast:
                    last.add((*key, seen[key]))
                groups = layers.setdefault((*key, seen[key]), [])
                if group := next((group for group in groups if spanning([*group, workload])), None):
                    group.append(workload)
                else:
                    groups.append([workload])
            for node in (node for node in remaining(graph, found)[0] if node.op not in RESHAPES):
                seen[key := (node.name, owner, f"the node {node.op}")] += 1
                rest[*key, seen[key]] = node.op, node.note
    tasks: list[Task] = []
    later: list[Task] = []
    for key, groups in layers.items():
        for workload in filter(None, map(spanning, groups)):
            if is_too_small(workload, None):
                rest[key] = "Add", TOO_SMALL
            else:
                (later if key in last else tasks).append(Task(workload, name=key[0]))
    untuned = [f"{n} × {op}" + (f" ({note})" if note else "") for (op, note), n in Counter(rest.values()).most_common()]
    return TaskList(optional_last(tasks) + later, untuned)


def _graphs(use: Use, tensors: dict[int, Any], weights: WeightFormat | None) -> Iterator[Graph]:
    """Their layers have TF32 where PyTorch would use it, on the device where the module lies."""
    met = sorted(use.sizes, reverse=True)
    if len(met) > 2 and not any("conv" in str(node.target) for node in use.captured.module.graph.nodes):
        # Only images have sizes that cannot be ranges. For the rest, the ends say it all.
        met = list({end(met, key=lambda each: each[at]): None for at in range(len(met[0])) for end in (max, min)})
    for sizes in met:
        traced = use.captured.at(sizes, tensors)
        traced.graph.tf32_ops, traced.graph.weights = tf32_ops(torch, _capability(traced)), weights
        traced.graph.sizes_vary = True  # so that small additions are judged once all their sizes are known
        yield traced.graph


def _capability(traced: Traced) -> int:
    """That of the oldest GPU that holds one of its tensors, or 0."""
    values = (node.meta.get("val") for node in traced.nodes.values())
    gpus = {value.device for value in values if isinstance(value, torch.Tensor) and value.is_cuda}
    return int(min((10 * major + minor for major, minor in map(torch.cuda.get_device_capability, gpus)), default=0))
