"""A variant is one way to compute an operator: a CUDA file, its knobs and their rules."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from gputune.core.analytic import Work
from gputune.core.kernel import Kernel
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.core.workload import Workload

W = TypeVar("W", bound=Workload)
Rule = Callable[..., bool]  # its parameters are named after the knobs that it judges


class Variant(ABC, Generic[W]):
    def __init__(self, workload: W) -> None:
        self.workload = workload

    @property
    @abstractmethod
    def name(self) -> str: ...

    def applies(self) -> bool:
        return True

    @property
    @abstractmethod
    def text(self) -> str:
        """The CUDA source, without the preamble."""

    @abstractmethod
    def knobs(self) -> Mapping[str, Sequence[Any]]: ...

    def rules(self, target: Target) -> list[Rule]:
        """What a config needs in order to compile and be right."""
        return []

    def pruning(self, target: Target) -> list[Rule]:
        """What a config needs to have a chance of winning."""
        return []

    def dominates(self) -> bool:
        """Whether no other variant has a chance on this workload."""
        return False

    def default(self) -> Config | None:
        """A config that is valid on every target, if this variant is a sound choice without tuning."""
        return None

    @abstractmethod
    def render(self, config: Config) -> Kernel: ...

    @abstractmethod
    def work(self, config: Config, target: Target) -> list[Work]:
        """A description of each launch that runs on every call."""

    def error_gain(self, config: Config) -> float:
        """Rounding error against that of a plain sum. At 1, small integers must give exact results."""
        return 1

    def fewest_flops(self) -> float:
        return self.workload.flops

    def configs(self, target: Target) -> list[Config]:
        found = combinations(self.knobs(), self.rules(target) + self.pruning(target))
        return [{"variant": self.name} | config for config in found]

    def problem(self, config: Config, target: Target) -> str | None:
        """Why the config is not valid, or None. A valid config may still be pruned from the space."""
        knobs = self.knobs()
        if set(config) != {"variant", *knobs}:
            return f"the {self.name} variant has the knobs {', '.join(knobs)}"
        for knob, values in knobs.items():
            if config[knob] not in values:
                return f"{knob} must be one of {list(values)}"
        for rule in self.rules(target):
            given = {knob: config[knob] for knob in _parameters(rule)}
            if not rule(**given):
                return f"{given} is not possible for this layer on {target.name}"
        return None


def combinations(knobs: Mapping[str, Sequence[Any]], rules: Iterable[Rule]) -> list[Config]:
    """The configs that pass. Each rule is applied as soon as its knobs have values, which cuts whole branches."""
    waiting = [(rule, _parameters(rule)) for rule in rules]
    configs: list[Config] = [{}]
    bound = set()
    for knob, values in knobs.items():
        bound.add(knob)
        configs = [config | {knob: value} for config in configs for value in values]
        for rule, parameters in waiting:
            if knob in parameters and bound.issuperset(parameters):
                configs = [config for config in configs if rule(*[config[name] for name in parameters])]
    return configs


def widest(run: int, most: int) -> int:
    """The largest power of two, up to `most`, that divides `run`."""
    return min(run & -run, most)


def vector_widths(workload: Workload) -> tuple[int, ...]:
    """Elements in one access, up to 16 bytes."""
    return (1, 2, 4, 8) if workload.dtype == "float16" else (1, 2, 4)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _parameters(rule: Rule) -> tuple[str, ...]:
    return rule.__code__.co_varnames[: rule.__code__.co_argcount]
