"""Tasks: what to tune, and how often the network runs it."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from gputune.core.dtype import FLOAT32
from gputune.core.errors import InputError, one_of, whole_number
from gputune.core.space import Config, Space
from gputune.core.target import Target, find_target
from gputune.core.workload import Workload
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.ops.conv2d import Conv2d
from gputune.templates.ops.dense import Dense, Projection
from gputune.templates.ops.matmul import Matmul
from gputune.templates.source_kernel import SourceKernel, SourceTunable
from gputune.templates.tunable import Tunable
from gputune.templates.user import Template, UserKernel

T = TypeVar("T")

MAX_COUNT = 10**12


def _text(what: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        raise InputError(f"{what} must be text that is not empty, not {value!r}")


def _count(value: object) -> int:
    count = whole_number("count", value, 1)
    if count > MAX_COUNT:
        raise InputError(f"count must be at most 10^12, not {count}")
    return count


def _own_name(workload: Workload | Template) -> str:
    return workload._layer if isinstance(workload, SourceKernel) else tunable_of(workload, find_target(None)).name


@dataclass(frozen=True)
class Task:
    """A workload, or a template of your own. `layers` names every layer that it stands for."""

    workload: Workload | Template
    count: int = 1
    name: str = ""
    layers: tuple[str, ...] = field(default=(), kw_only=True)
    # The networks that it was loaded from, with its count in each.
    _networks: tuple[tuple[str, int], ...] = field(default=(), kw_only=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.workload, Workload | Template):
            raise InputError(f"a task needs a workload, a SourceKernel or a Template, not {self.workload!r}")
        object.__setattr__(self, "count", _count(self.count))
        object.__setattr__(self, "name", self.name or _own_name(self.workload))
        object.__setattr__(self, "layers", tuple(self.layers) or (self.name,))
        for name in (self.name, *self.layers):
            _text("a task's name", name)


@dataclass(frozen=True)
class FunctionTask:
    """Any function of a config that returns seconds. An exception is a failed trial.

    A run with records measures its winner again. `retime=True` times its leaders as thoroughly as a kernel's,
    and `retime=False` makes no call beyond the trials.
    """

    name: str
    space: Space
    measure: Callable[[Config], float]
    count: int = 1
    device: str = "local"
    retime: bool | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _text("a task's name", self.name)
        _text("device", self.device)
        one_of("retime", self.retime, (None, False, True))
        object.__setattr__(self, "count", _count(self.count))
        if not isinstance(self.space, Space) or not callable(self.measure):
            raise InputError(f"task {self.name!r} needs a Space and a function that measures a config")

    @property
    def _identity(self) -> dict[str, Any]:
        return {"op": "function", "name": self.name}


class TaskList(list[Task]):
    """A network's tasks. `untuned` says what else it computes."""

    def __init__(self, tasks: Iterable[Task] = (), untuned: Iterable[str] = ()) -> None:
        """Tasks with equal workloads are merged, and their counts added."""
        merged: dict[Workload | Template, list[Task]] = {}
        functions: list[Any] = []  # only a Python file has them
        for task in tasks:
            (functions if isinstance(task, FunctionTask) else merged.setdefault(task.workload, [])).append(task)
        super().__init__(
            replace(
                equal[0],
                count=sum(task.count for task in equal),
                layers=tuple(dict.fromkeys(layer for task in equal for layer in task.layers)),
                _networks=tuple(sum(map(networks_of, equal), Counter[str]()).items()),
            )
            for equal in merged.values()
        )
        self.extend(functions)
        self.untuned = list(untuned)


def pieces_of(task: Task | FunctionTask) -> list[Task | FunctionTask]:
    """What is tuned in its place: a task with ranges has several kernels."""
    if isinstance(task, FunctionTask) or isinstance(task.workload, Template) or not task.workload.ranges:
        return [task]
    return [
        replace(task, workload=piece, name=f"{task.name} [{next(iter(piece.ranges.values()))}]")
        for piece in task.workload.pieces()
    ]


def networks_of(task: Task | FunctionTask) -> Counter[str]:
    """Its count in each of its networks. A task that no reader made is in the one named ""."""
    networks = dict(task._networks) if isinstance(task, Task) else {}
    return Counter(networks if len(networks) > 1 else {next(iter(networks), ""): task.count})


def tunable_of(workload: Workload | Template, target: Target) -> Tunable:
    if isinstance(workload, Workload):
        return BuiltInKernel(workload, target)
    return (SourceTunable if isinstance(workload, SourceKernel) else UserKernel)(workload, target)


def at_precision(workload: T, precision: str | None) -> T:
    """Only float32 products have a precision, unless they are quantized or projections. Others stay as they are."""
    if isinstance(workload, Projection) or (isinstance(workload, Dense) and workload.weight_bits):
        return workload
    if (
        isinstance(workload, Conv2d | Dense | Matmul)
        and workload.element is FLOAT32
        and workload.precision != precision
    ):
        return replace(workload, precision=precision)
    return workload


def task_list(tasks: object) -> list[Task | FunctionTask]:
    """Bare workloads become tasks, and one task a list."""
    if isinstance(tasks, str | bytes):
        raise InputError(f"tasks must be a list of tasks, not {tasks!r}; load_tasks({tasks!r}) makes one")
    given: list[Any] = list(tasks) if isinstance(tasks, Iterable) else [tasks]
    return [task if isinstance(task, Task | FunctionTask) else Task(task) for task in given]
