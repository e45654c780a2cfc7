"""Chooses the kernels of a graph's layers from the loaded files."""

import functools
from collections.abc import Sequence

from gputune.core.kernel import Kernel, Launcher
from gputune.core.ranges import lowest
from gputune.core.space import Config
from gputune.core.symbols import MOST_PARTS, hinted, varies
from gputune.core.workload import Workload
from gputune.graph.ir import Graph
from gputune.graph.layer import Layer
from gputune.graph.passes.fusion import fuse
from gputune.graph.schedule import Step
from gputune.graph.tasks import is_generated, ranged
from gputune.library.loader import KernelLoader
from gputune.library.widest_range import widest_range
from gputune.plan.routing import Kernels
from gputune.templates.built_in import BuiltInKernel


def tuned_layers(graph: Graph) -> list[Layer]:
    """Those that run on tuned kernels. A size that one of them cannot read at launch becomes fixed."""
    layers = [layer for layer in fuse(graph) if not is_generated(graph, layer)]
    for layer in layers:
        if not ranged(workload := layer.workload(graph)):
            graph.scope.place = f"node {layer.head.name!r}: {workload.op} takes a Range {workload.where_ranges}, so "
            free = list(workload.free_sizes().values())
            int(
                min(
                    (size for shape in workload.shapes.values() for size in shape if varies(size)),
                    key=free.__contains__,
                )
            )
    return layers


class Chooser:
    """For all the sizes within a graph's bounds."""

    def __init__(self, loader: KernelLoader) -> None:
        self.loader = loader
        self.launchers: dict[str, Launcher] = {}  # of the kernels that it has loaded

    def kernels(self, graph: Graph, steps: Sequence[Step]) -> dict[Layer, Kernels]:
        for_workloads = functools.cache(self._kernels)  # a network's blocks ask for the same ones
        layers = (step for step in steps if isinstance(step, Layer))
        return {each: for_workloads(each.workload(graph), each.whole and each.whole.workload(graph)) for each in layers}

    def _kernels(self, workload: Workload, whole: Workload | None) -> Kernels:
        """A part of a layer gets the ranges of that layer's kernels, and their configs."""
        found = {}
        for served in self.serving(whole or workload):
            own, config = served, None
            if whole:
                match = self.loader.lookup(served)
                self.loader.warn_if_untuned(served, match)
                own = workload.with_each_size(hinted)
                own = own.with_sizes(served.free_sizes() | served.ranges) if served.ranges else own
                is_valid = match.found != "default" and not BuiltInKernel(own, self.loader.catalog.target).problem(
                    match.config
                )
                config = match.config if is_valid else None
            name, kernel = self.obtain(own, config, is_task=not whole)
            found[name] = kernel
        return found

    def obtain(self, workload: Workload, config: Config | None, is_task: bool) -> tuple[str, Kernel]:
        """With a name that no other kernel has."""
        name = f"{workload.name} {config}" if config else workload.name
        program = (
            self.loader.configured(workload, config) if config else self.loader.kernel(workload, not is_task).program
        )
        self.launchers[name] = program.launcher
        return name, program.kernel

    def serving(self, workload: Workload) -> list[Workload]:
        """The workloads whose kernels serve it together."""
        loader, whole = self.loader, ranged(workload)
        assert whole
        pieces = loader.catalog.pieces(whole)
        if whole.ranges and any(map(self._is_tuned_by_size, pieces)):
            for size in workload.free_sizes().values():
                int(size)
        found = [loader.lookup(piece).serves or loader.resolved(piece) for piece in pieces]
        loader.catalog.add_ranges(each for each in found if each.ranges)  # for the other routes
        return list(dict.fromkeys(found))

    def _is_tuned_by_size(self, piece: Workload) -> bool:
        """Whether its few sizes have records of their own, and it has none."""
        if any(size.high - size.low >= MOST_PARTS for size in piece.ranges.values()):
            return False
        first, last = (piece.within({name: end(size) for name, size in piece.ranges.items()}) for end in (lowest, int))
        return [self.loader.is_tuned(each) for each in (piece, first, last)] == [False, True, True]


class GuardedChooser(Chooser):
    """For the sizes at the hint. Guards keep the plan to the sizes that get the same kernels."""

    def serving(self, workload: Workload) -> list[Workload]:
        loader, sizes, now = self.loader, workload.free_sizes(), workload.with_each_size(hinted)
        varying = {name: size for name, size in sizes.items() if varies(size)}
        match = loader.lookup(now)
        served = match.serves or loader.resolved(now)
        if varying and not (match.serves or match._is_tuned or match._cubin):
            served = widest_range(served, frozenset(varying), loader.catalog.target) or served
        for other in (served, *loader.catalog.alike(now)):
            for name, size in varying.items():
                edge = other.free_sizes()[name]
                if size < lowest(edge) or size > int(edge):
                    break
        return [served]
