"""An ONNX model's tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gputune.core.files import PathLike
from gputune.core.symbols import Scope, TooManyParts, around, ones_apart, throughout
from gputune.frontend.onnx.model import OnnxModel
from gputune.frontend.onnx.samples import Sample, narrowing_of
from gputune.graph.ir import WeightFormat
from gputune.graph.tasks import Work, graph_work, over_bounds, tasks_of
from gputune.tuner.task import TaskList


def onnx_tasks(
    path: PathLike,
    quantization: WeightFormat | None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    cache_length: int | None = None,
    dtype: str | None = None,
    samples: Sequence[Sample] | None = None,
) -> TaskList:
    sizes = (model := OnnxModel(path, cache_length)).sizes(shapes or {})
    narrowing = narrowing_of(model, dtype, samples)

    def work(scope: Scope) -> list[Work]:
        graph = replace(model.graph(sizes.shapes(scope.sizes), scope), quantization=quantization)
        return list(map(over_bounds, graph_work(narrowing.applied(graph) if narrowing else graph)))

    try:
        found = throughout(sizes.labels, sizes.bounds, work, sizes.limit)
    except TooManyParts:  # each size is planned when it runs, most of them like the highest
        if cache_length:
            raise
        found = [around(sizes.labels, box, [high for _, high in box], work)[1] for box in ones_apart(sizes.bounds)]
    return tasks_of(each for part in found for each in part)
