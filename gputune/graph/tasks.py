"""A graph's tasks: at one size, or spanning the same network's graphs at several."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gputune.core.errors import InputError
from gputune.core.ranges import Range
from gputune.core.workload import Workload
from gputune.graph.ir import Graph, Node
from gputune.graph.layer import remaining
from gputune.graph.passes.choices import Merit
from gputune.graph.passes.fusion import fuse, is_too_small
from gputune.graph.views import RESHAPES
from gputune.tuner.task import Task, TaskList


def graph_tasks(graph: Graph, smaller: Iterable[Graph] = (), merit: Merit | None = None) -> TaskList:
    """With `smaller`, each workload has Ranges from its lowest sizes there to those in `graph`.

    A size of 1 can change what broadcasts, and so what fuses. A layer that differs for it gets a further task.
    """
    layers = fuse(graph, merit)
    rest = [(node.op, node.note) for node in remaining(graph, layers)[0] if node.op not in RESHAPES]
    # By the value of a layer's head: the lists of its workloads that one kernel can serve.
    groups = {layer.head.outputs[0]: [[layer.workload(graph)]] for layer in layers}
    heads: dict[str, Node] = {layer.head.outputs[0]: layer.head for layer in layers}
    usual, unspanned = set(groups), {}

    def ones(graph: Graph, value: str) -> int:
        return graph.shape(value).count(1)

    for other in smaller:
        # An addition that is large at its highest size needs a range that reaches its lowest.
        for layer in fuse(replace(other, sizes_vary=True), merit):
            key, workload = layer.head.outputs[0], layer.workload(other)
            heads.setdefault(key, layer.head)
            known = groups.setdefault(key, [])
            if group := next((group for group in known if spanning([*group, workload])), None):
                group.append(workload)
            elif not graph.sizes_vary and is_too_small(workload, merit):
                continue
            elif key in usual and ones(other, key) == ones(graph, key) and _differ_in_shapes(known[0][0], workload):
                unspanned[key] = f"{workload.op} takes a Range {workload.where_ranges}"
            else:
                known.append([workload])
    rest += [(heads[key].op, f"its sizes vary, and {reason}") for key, reason in unspanned.items()]
    spans = [
        (key in usual and not index, key, whole)
        for key in groups
        for index, group in enumerate(groups[key])
        if key not in unspanned and (whole := spanning(group))
    ]
    main = [Task(workload, name=heads[key].name) for is_main, key, workload in spans if is_main]
    covering = {task.workload for task in main if isinstance(task.workload, Workload) and task.workload.ranges}
    further = [
        Task(workload, name=heads[key].name)
        for is_main, key, workload in spans
        if not is_main and not any(isinstance(wider, Workload) and wider.serves(workload) for wider in covering)
    ]
    untuned = [f"{n} × {op}" + (f" ({note})" if note else "") for (op, note), n in Counter(rest).most_common()]
    return TaskList(optional_last(main) + optional_last(further), untuned)


def optional_last(tasks: Iterable[Task]) -> list[Task]:
    """So that a new operator or dtype leaves the other tasks their numbers."""

    def newness(task: Task) -> tuple[bool, ...]:
        workload = task.workload
        return (workload.element.optional, workload.optional) if isinstance(workload, Workload) else ()

    return sorted(tasks, key=newness)


def spanning(workloads: Sequence[Workload]) -> Workload | None:
    """One that serves them all. The first has the highest sizes."""
    first, sizes = workloads[0], [workload.free_sizes() for workload in workloads]
    if all(workload == first for workload in workloads):
        return first
    if any(type(workload) is not type(first) for workload in workloads) or any(
        s.keys() != sizes[0].keys() for s in sizes
    ):
        return None
    ends = {name: (min(s[name] for s in sizes), max(s[name] for s in sizes)) for name in sizes[0]}
    try:
        whole = first.with_sizes({name: Range(low, high) if low < high else low for name, (low, high) in ends.items()})
        return whole if whole.ranges and all(map(whole.serves, workloads)) else None
    except InputError:
        return None


def _differ_in_shapes(a: Workload, b: Workload) -> bool:
    """Whether nothing but their shapes keeps one kernel from serving both."""

    def settings(workload: Workload) -> dict[str, object]:
        return {key: isinstance(value, list) or value for key, value in workload.to_dict().items()}

    return settings(a) == settings(b)
