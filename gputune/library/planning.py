"""Makes the Plan of an ONNX model, for fixed input shapes or for ranges of them."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gputune.core.dtype import PRECISIONS
from gputune.core.errors import InputError, one_of
from gputune.core.files import PathLike
from gputune.core.kernel import Kernel
from gputune.core.ranges import lowest
from gputune.core.shapes import Shape
from gputune.core.workload import Workload
from gputune.frontend.onnx.model import OnnxModel
from gputune.frontend.onnx.ranges import Sizes
from gputune.frontend.onnx.strings import Texts
from gputune.graph.ir import Graph, Value, WeightFormat
from gputune.graph.passes.choices import TUNED, UNTUNED, Choices, Merit
from gputune.graph.passes.fusion import fuse
from gputune.graph.passes.layouts import in_nchw
from gputune.graph.sizes import Bounds, Mismatch, every_point, fitter, point_count, polynomial, sample_points
from gputune.library.loader import KernelLoader
from gputune.library.merit import at_any_size, merit_in
from gputune.plan.generated import OPERATORS
from gputune.plan.outline import outline
from gputune.plan.plan import Plan
from gputune.plan.planner import Planner
from gputune.templates.ops.conv2d import Conv2d
from gputune.templates.ops.dense import Dense

MOST_SINGLE_SIZES = 16  # that get a route each, where no one route serves them
MOST_RANGES = 4  # each doubles the routes

Obtain = Callable[[Workload, bool], Kernel]  # for a workload with at most one piece, and whether it is a task


class Network:
    """An ONNX file, and the kernels that it gets from a loader's files."""

    def __init__(
        self, loader: KernelLoader, path: PathLike, precision: str | None, weight_bits: int | None, group: int | None
    ) -> None:
        self._tf32_ops = ("Conv2d", "Dense", "MatMul") if one_of("precision", precision, PRECISIONS) else ()
        self._weights = WeightFormat.checked(weight_bits, group)
        self._loader = loader
        self.onnx = OnnxModel(path)
        self.texts = Texts()
        if missing := self.onnx.missing_operators(OPERATORS):
            raise InputError(f"{path} needs operators that gputune cannot run: {', '.join(missing)}")

    def plan(self, shapes: Mapping[str, Sequence[int]], obtain: Obtain) -> Plan:
        """Raises Mismatch if kernels that read their sizes at launch cannot serve the ranges."""
        sizes = Sizes(self.onnx, shapes)
        if len(sizes.bounds) > MOST_RANGES:
            raise Mismatch(f"more than the limit of {MOST_RANGES} sizes vary")
        named = [(name, *ends) for name, ends in zip(sizes.names, sizes.bounds, strict=True)]
        planner = Planner(named, sizes.terms(), self.onnx.output_names)

        def cover(bounds: Bounds, may_split: bool) -> None:
            try:
                self._add_route(planner, sizes, bounds, obtain)
            except Mismatch:
                if point_count(bounds) <= MOST_SINGLE_SIZES:
                    for point in every_point(bounds):
                        self._add_route(planner, sizes, tuple(zip(point, point, strict=True)), obtain)
                elif may_split:
                    for part in _split(bounds, lambda low: True):
                        cover(part, False)
                else:
                    raise

        # A size of 1 changes what broadcasts and fuses, and is worth compiling in.
        for part in _split(sizes.bounds, lambda low: low == 1):
            cover(part, True)
        return planner.plan()

    def _add_route(self, planner: Planner, sizes: Sizes, bounds: Bounds, obtain: Obtain) -> None:
        points = sample_points(bounds)
        merit = at_any_size(merit_in(self._loader)) if points[1:] else merit_in(self._loader)
        try:
            graphs = [self._graph(sizes.shapes(point), bool(sizes.bounds)) for point in points]
            if (older := in_nchw(graphs[0])) and _coverage(older, merit) > _coverage(graphs[0], merit):
                graphs = [in_nchw(graph) or graph for graph in graphs]  # as in files from before layouts were inferred
            found = outline(graphs, fitter(points, bounds), merit, functools.partial(self._kernels, obtain, bounds))
        except InputError as error:
            if points[1:]:
                raise Mismatch(str(error)) from error
            raise
        symbols = [polynomial([(1, (at,))], bounds) if low < high else low for at, (low, high) in enumerate(bounds)]
        inputs = {name: Value(shape, graphs[0].values[name].dtype) for name, shape in sizes.shapes(symbols).items()}
        planner.add(found, bounds, inputs, graphs[0].outputs)

    def _graph(self, shapes: Mapping[str, Shape], sizes_vary: bool) -> Graph:
        graph = self.texts.numbered(self.onnx.graph(shapes), [*self.onnx.inputs], self.onnx.output_names)
        return replace(graph, tf32_ops=self._tf32_ops, weights=self._weights, sizes_vary=sizes_vary)

    def _kernels(self, obtain: Obtain, bounds: Bounds, workload: Workload, is_task: bool) -> dict[str, Kernel]:
        loader, found = self._loader, {}
        pieces = loader.catalog.pieces(workload)
        # No kernel can be generated for a convolution or a dense layer, whatever the loaded files hold.
        may_be_generated = is_task and not isinstance(workload, Conv2d | Dense)
        if may_be_generated and not all(loader.serves(loader.resolved(piece)) for piece in pieces):
            return {}
        if point_count(bounds) <= MOST_SINGLE_SIZES and any(map(self._is_tuned_by_size, pieces)):
            raise Mismatch("its sizes were tuned one by one")
        for piece in pieces:
            served = loader.served(piece, quiet=not is_task)
            found[served.name] = obtain(served, is_task)
            loader.catalog.add_ranges([served] if served.ranges else [])  # for the other routes
        return found

    def _is_tuned_by_size(self, piece: Workload) -> bool:
        merit = merit_in(self._loader)
        ends = (piece.within({name: end(size) for name, size in piece.ranges.items()}) for end in (lowest, int))
        return bool(piece.ranges) and merit(piece) < TUNED and all(merit(each) == TUNED for each in ends)


def _split(bounds: Bounds, is_apart: Callable[[int], bool]) -> list[Any]:
    """With some lowest sizes on their own. The largest part comes first."""
    parts = [[(low + 1, high), (low, low)] if low < high and is_apart(low) else [(low, high)] for low, high in bounds]
    return list(itertools.product(*parts))


def _coverage(graph: Graph, merit: Merit) -> tuple[bool, int]:
    """Whether each layer that needs a kernel has one, and how much of the graph is tuned."""
    choices = Choices(graph, merit, ())
    merits = {layer: choices.merit(layer) for layer in fuse(graph, merit)}
    runs = all(found or layer.workload(graph).optional for layer, found in merits.items())
    return runs, sum(max(0, found - UNTUNED) for found in merits.values())
