"""A variant is one way to compute an operator: a CUDA file, its knobs and their rules."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from gputune.core import analytic
from gputune.core.analytic import Work
from gputune.core.kernel import Kernel, resident_blocks
from gputune.core.ranges import ceil_div
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.core.workload import Workload
from gputune.templates.fingerprint import fingerprint_of

Rule = Callable[..., bool]  # its parameters are named after the knobs that it judges


class Variant(ABC):
    # Knobs that configs leave out at these values, so that adding one leaves older configs valid.
    usual: ClassVar[Config] = {}
    takes_ranges: ClassVar[bool] = False  # whether its kernels can read their workload's free sizes at launch

    def __init__(self, workload: Workload, target: Target) -> None:
        self.workload = workload
        self.target = target

    @property
    @abstractmethod
    def name(self) -> str: ...

    def applies(self) -> bool:
        """To this workload, on this target."""
        return True

    @abstractmethod
    def knobs(self) -> Mapping[str, Sequence[Any]]: ...

    def rules(self) -> list[Rule]:
        """What a config needs in order to compile and be right."""
        return []

    def pruning(self) -> list[Rule]:
        """What a config needs to have a chance of winning."""
        return []

    def dominates(self) -> bool:
        """Whether no other variant has a chance on this workload."""
        return False

    def default(self) -> Config | None:
        """A config that is valid on the target, if this variant is a sound choice without tuning."""
        return None

    def fastest(self, configs: Iterable[Config]) -> Config | None:
        """By the analytic model, among those that are valid."""
        ranked = sorted(configs, key=lambda config: sum(analytic.estimate(w, self.target) for w in self.work(config)))
        return next((self.brief(each) for each in ranked if not self.problem({"variant": self.name} | each)), None)

    def plainest(self) -> Config | None:
        """Its default, without the parts that only make it faster."""
        return self.default()

    @abstractmethod
    def render(self, config: Config) -> Kernel: ...

    @abstractmethod
    def work(self, config: Config) -> list[Work]:
        """A description of each launch that runs on every call."""

    def error_gain(self, config: Config) -> float:
        """Rounding error against that of a plain sum. At 1, small integers must give exact results."""
        return 1

    def fewest_flops(self) -> float:
        return self.workload.flops

    @abstractmethod
    def probes(self) -> list[Config]:
        """Configs that between them show all that the variant renders. They need not be valid or fast.

        They are spelt out, so that a new default or a new value of a knob changes no fingerprint.
        """

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.render(dict(sorted(probe.items()))) for probe in self.probes())

    def configs(self) -> list[Config]:
        found = combinations(self.knobs(), self.rules() + self.pruning())
        return [{"variant": self.name} | self.brief(config) for config in found]

    def brief(self, config: Config) -> Config:
        return {knob: value for knob, value in config.items() if self.usual.get(knob) != value}

    def problem(self, config: Config) -> str | None:
        """Why the config is not valid, or None. A valid config may still be pruned from the space."""
        knobs, config = self.knobs(), self.usual | config
        if set(config) != {"variant", *knobs}:
            return f"the {self.name} variant has the knobs {', '.join(knobs)}"
        for knob, values in knobs.items():
            if config[knob] not in values:
                return f"{knob} must be one of {list(values)}"
        for rule in self.rules():
            given = {knob: config[knob] for knob in knobs_of(rule, knobs)}
            if not rule(**given):
                return f"{given} is not possible for this layer on {self.target.name}"
        return None


def combinations(knobs: Mapping[str, Sequence[Any]], rules: Iterable[Rule]) -> list[Config]:
    """The configs that pass. Each rule is applied as soon as its knobs have values, which cuts whole branches."""
    waiting = [(rule, knobs_of(rule, knobs)) for rule in rules]
    configs: list[Config] = [{}]
    bound = set()
    for knob, values in knobs.items():
        bound.add(knob)
        configs = [config | {knob: value} for config in configs for value in values]
        for rule, parameters in waiting:
            if knob in parameters and bound.issuperset(parameters):
                configs = [config for config in configs if rule(*[config[name] for name in parameters])]
    return configs


def min_blocks(target: Target, blocks: int, threads: int, registers: int, shared_bytes: int = 0) -> int:
    """For __launch_bounds__: the resident blocks that a grid can have. Asking for more only takes registers away."""
    return max(1, min(ceil_div(blocks, target.sms), resident_blocks(target, threads, registers, shared_bytes)))


def widest(run: int, most: int) -> int:
    """The largest power of two, up to `most`, that divides `run`."""
    return min(run & -run, most)


def knobs_of(rule: Rule, knobs: Collection[str]) -> tuple[str, ...]:
    names = rule.__code__.co_varnames[: rule.__code__.co_argcount]
    if not names or not all(name in knobs for name in names):
        raise TypeError(f"the rule {rule.__qualname__} takes {list(names)}, but the knobs are {', '.join(knobs)}")
    return names
