"""A module's tasks: those of one example call, or all that it has met while it was patched or compiled."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from gputune.core.errors import InputError
from gputune.core.symbols import Scope, around
from gputune.frontend.torch.calls import Caller, Use, Visit, note_use, rehearsal, uses_of
from gputune.frontend.torch.capture import Captured, capture
from gputune.graph.ir import WeightFormat
from gputune.graph.tasks import Work, at_sizes, graph_work, tasks_of
from gputune.runner.torch_cuda import tf32_ops
from gputune.tuner.task import TaskList


def module_tasks(module: Any, example_inputs: Any, quantization: WeightFormat | None) -> TaskList:
    if example_inputs is None:
        if uses := uses_of(module):
            return tasks_of(work for use in uses for work in _work(use, quantization))
        raise InputError(
            "a module's shapes come from example_inputs, such as example_inputs=(x,), "
            "or from its calls once it is patched or compiled with lib.backend"
        )
    with rehearsal(module, example_inputs) as (stand_in, args, kwargs):
        Caller(_noting_backend, dynamic=False)(Visit(stand_in), stand_in, stand_in, args, kwargs)
    return tasks_of(work for use in uses_of(stand_in) for work in _work(use, quantization))


def _noting_backend(graph: Any, inputs: Sequence[Any]) -> Any:
    def noting(captured: Captured) -> Any:
        def run(*args: Any) -> Any:
            note_use(captured, args, captured.symbols.read(args))
            return captured.module(*args)

        return run

    return capture(graph, inputs, noting)


def _work(use: Use, quantization: WeightFormat | None) -> Iterator[Work]:
    """At each size that was met. Layers have TF32 where PyTorch would use it, on the device where the module lies."""
    captured, weights, known = use.captured, use.weights or {}, list[tuple[Scope, list[Work]]]()
    # A graph may serve several alike modules, and a module run several graphs, which start with the same weight.
    owner = id(next(iter(weights.values()), use))

    def work(scope: Scope) -> list[Work]:
        graph = captured.lowered(scope, weights).graph
        return graph_work(
            replace(graph, precisions=tf32_ops(torch, _capability(captured)), quantization=quantization), owner
        )

    for sizes in sorted(use.sizes, reverse=True):
        if not any(scope.holds(sizes) for scope, _ in known):
            known.append(around(captured.symbols.labels, captured.symbols.bounds(sizes), sizes, work))
        found = next(found for scope, found in known if scope.holds(sizes))
        yield from (each._replace(workload=each.workload and at_sizes(each.workload, sizes)) for each in found)


def _capability(captured: Captured) -> int:
    """That of the oldest GPU that holds one of its tensors, or 0."""
    values = (node.meta.get("val") for node in captured.module.graph.nodes)
    gpus = {value.device for value in values if isinstance(value, torch.Tensor) and value.is_cuda}
    return int(min((10 * major + minor for major, minor in map(torch.cuda.get_device_capability, gpus)), default=0))
