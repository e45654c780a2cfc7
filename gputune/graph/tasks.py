"""The tasks of a network, from its graphs at the sizes that it may have."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from gputune.core.errors import InputError
from gputune.core.ranges import Range, evaluate, lowest, size_name
from gputune.core.symbols import ends, formula, varies
from gputune.core.workload import Workload
from gputune.graph.ir import Graph, Node
from gputune.graph.layer import Layer
from gputune.graph.operators import RESHAPES
from gputune.graph.passes.fusion import fuse
from gputune.graph.schedule import Step, schedule
from gputune.tuner.task import Task, TaskList


class Work(NamedTuple):
    """One layer or node of a graph."""

    place: Hashable  # the same for it in each graph of the network
    name: str
    workload: Workload | None
    untuned: str = ""


def is_symbolic(workload: Workload) -> bool:
    return any(varies(*shape) for shape in workload.shapes.values())


def ranged(workload: Workload) -> Workload | None:
    """With a Range for each symbolic size. None if its operator takes none there."""
    if not is_symbolic(workload):
        return workload
    with contextlib.suppress(InputError):
        whole = workload.with_sizes({name: _range(*ends(size)) for name, size in workload.free_sizes().items()})
        return None if is_symbolic(whole) else whole
    return None


def at_sizes(workload: Workload, sizes: Sequence[int]) -> Workload:
    named = {size_name(at): size for at, size in enumerate(sizes)}
    return workload.with_each_size(lambda size: evaluate(formula(size), named))


def is_generated(graph: Graph, layer: Layer) -> bool:
    """Whether its sizes vary as no tuned kernel's may, and a generated kernel can do its nodes."""
    return (
        layer.head.op not in ("Conv2d", "Dense", "Attention") and not layer.made and not ranged(layer.workload(graph))
    )


def graph_work(graph: Graph, owner: Hashable = None) -> list[Work]:
    """Its workloads are symbolic. Graphs with one `owner` are the same part of a network."""
    layers, seen, found = fuse(graph), Counter[Hashable](), []
    rest = [step for step in schedule(graph, layers) if isinstance(step, Node) and step.op not in (*RESHAPES, "Sizes")]
    steps: list[Step] = [*layers, *rest]
    for step in steps:
        node, workload = (step, None) if isinstance(step, Node) else (step.head, step.workload(graph))
        seen[place := (owner, node.name, workload.op if workload else node.op)] += 1
        untuned = node.op + (f" ({node.note})" if node.note else "")
        work = Work((place, seen[place]), node.name, workload, untuned)
        found.append(over_bounds(work) if isinstance(step, Layer) and is_generated(graph, step) else work)
    return found


def over_bounds(work: Work) -> Work:
    """For all the sizes that its symbols may have."""
    if work.workload is None or (whole := ranged(work.workload)):
        return work._replace(workload=work.workload and whole)
    cause = f"its sizes vary, and {work.workload.op} takes a Range {work.workload.where_ranges}"
    return work._replace(workload=None, untuned=f"{work.untuned} ({cause})")


def tasks_of(work: Iterable[Work]) -> TaskList:
    """A layer gets one task that spans its workloads, and further ones where it differs in more than its sizes."""
    groups: dict[Hashable, list[Work]] = {}
    untuned = {}
    for each in work:
        known = groups.setdefault(each.place, [])
        if each.workload is None:
            untuned[each.place] = each.untuned
            continue
        for at, other in enumerate(known):
            if other.workload and (whole := spanning([other.workload, each.workload])):
                known[at] = other._replace(workload=whole)
                break
        else:
            known.append(each)
    first, further = (
        [each for known in groups.values() for each in known[part]] for part in (slice(1), slice(1, None))
    )
    wide = {each.workload for each in first if each.workload and each.workload.ranges}
    further = [each for each in further if not any(each.workload and other.serves(each.workload) for other in wide)]
    counts = Counter(untuned.values()).most_common()
    return TaskList(
        (Task(each.workload, name=each.name) for each in first + further if each.workload),
        [f"{count} × {text}" for text, count in counts],
    )


def spanning(workloads: Sequence[Workload]) -> Workload | None:
    """One that serves them all, if there is any."""
    sizes = [workload.free_sizes() for workload in workloads]
    if all(workload == workloads[0] for workload in workloads):
        return workloads[0]
    if len({(workload.op, *own) for workload, own in zip(workloads, sizes, strict=True)}) > 1:
        return None
    spans = {name: _range(min(lowest(s[name]) for s in sizes), max(int(s[name]) for s in sizes)) for name in sizes[0]}
    for workload in workloads:  # one with a size of 1 does not show whether that axis broadcasts
        with contextlib.suppress(InputError):
            if (whole := workload.with_sizes(spans)).ranges and all(map(whole.serves, workloads)):
                return whole
    return None


def _range(low: int, high: int) -> int:
    return Range(low, high) if low < high else low
