"""Makes the Plan of a whole model, for fixed input shapes or for ranges of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gputune.core.errors import InputError
from gputune.core.files import PathLike
from gputune.core.symbols import Scope, TooManyParts, throughout
from gputune.frontend.input_sizes import InputSizes
from gputune.frontend.onnx.model import EXPORT_AGAIN, OnnxModel
from gputune.frontend.onnx.samples import Sample, narrowing_of
from gputune.frontend.onnx.strings import Texts
from gputune.frontend.option_checks import require_float32
from gputune.graph.ir import Graph, Node, WeightFormat, precisions_of
from gputune.graph.passes.fusion import fuse
from gputune.graph.schedule import runnable, schedule
from gputune.library.choice import Chooser, tuned_layers
from gputune.plan.generated import OPERATORS
from gputune.plan.plan import Cache, Plan
from gputune.plan.planner import Planner
from gputune.plan.routing import Router, refusals

MOST_RANGES = 4  # each doubles the routes


class Options(NamedTuple):
    precisions: dict[str, str]
    quantization: WeightFormat | None

    @classmethod
    def checked(cls, precision: str | None, weight_bits: int | None, group: int | None) -> "Options":
        return cls(precisions_of(precision), WeightFormat.checked(weight_bits, group))


def plan_model(
    read: Callable[[Scope], Graph],
    sizes: InputSizes,
    output_names: Callable[[], Sequence[str]],
    options: Options,
    chooser: Chooser,
) -> Plan:
    """Raises TooManyParts if kernels that read their sizes at launch cannot serve the ranges."""
    if len(sizes.bounds) > MOST_RANGES:
        raise TooManyParts(f"more than the limit of {MOST_RANGES} sizes vary")

    def route(scope: Scope) -> Router:
        graph = replace(read(scope), **options._asdict(), is_frozen=True)
        layers = [part for layer in tuned_layers(graph) for part in runnable(graph, layer)]
        steps = schedule(graph, layers)
        inputs, outputs = ([(name, None) for name in names] for names in (graph.inputs, graph.outputs))
        return Router(graph, steps, chooser.kernels(graph, steps), inputs, outputs)

    routes = throughout(sizes.labels, sizes.bounds, route, sizes.limit)
    labelled = [(label, *ends) for label, ends in zip(sizes.labels, sizes.bounds, strict=True)]
    planner = Planner(labelled, sizes.formulas(), output_names())
    for each in routes:
        planner.add(each)
    return planner.plan()


class OnnxNetwork:
    """An ONNX file that gputune can run."""

    def __init__(
        self,
        path: PathLike,
        options: Options,
        cache_length: int | None = None,
        dtype: str | None = None,
        samples: Sequence[Sample] | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        """With `shapes`, a file that lacks operators is also told which other nodes cannot run."""
        require_float32(options.precisions.get("Dense"), dtype)
        self._options = options
        self.onnx = OnnxModel(path, cache_length)
        self.texts = Texts()
        if missing := self.onnx.missing_operators(OPERATORS):
            advice = f". {EXPORT_AGAIN}" * any("past_key_values" in name for name in self.onnx.inputs)
            others = self._other_refusals(shapes or {}, missing)
            raise InputError(f"{path} needs operators that gputune cannot run: {', '.join(missing)}{others}{advice}")
        self._narrowing = narrowing_of(self.onnx, dtype, samples)

    def _other_refusals(self, shapes: Mapping[str, Sequence[int]], missing: Sequence[str]) -> str:
        """At the highest sizes. Nothing where the shapes are not known."""
        try:
            sizes = self.onnx.sizes(shapes)
            graph = self.onnx.graph(sizes.shapes([high for _, high in sizes.bounds]), Scope())
            graph = self.texts.numbered(graph, self.onnx.input_names, self.onnx.output_names)
        except InputError:
            return ""
        named = {op.split()[0] for op in missing}
        nodes = [step for step in schedule(graph, fuse(graph)) if isinstance(step, Node) and step.op not in named]
        return (refused := refusals(graph, nodes)) and f". It also cannot run {refused}"

    def plan(self, shapes: Mapping[str, Sequence[int]], chooser: Chooser) -> Plan:
        sizes, names = self.onnx.sizes(shapes), self.onnx.output_names

        def read(scope: Scope) -> Graph:
            graph = self.texts.numbered(self.onnx.graph(sizes.shapes(scope.sizes), scope), self.onnx.input_names, names)
            return self._narrowing.applied(graph) if self._narrowing else graph

        plan = plan_model(read, sizes, lambda: names, self._options, chooser)
        if not (decoder := self.onnx.decoder) or not (length := self.onnx.cache_length):
            return plan
        batch, new = sizes.formulas()[decoder.tokens][:2]
        return replace(plan, cache=Cache(len(decoder.caches), length, batch, new))
