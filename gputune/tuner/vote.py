"""A user's kernel that has no reference is held to the output that most of its configs give."""

import contextlib
import itertools
import logging
import math
import random
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from gputune.core.errors import InputError
from gputune.core.kernel import launch_problem
from gputune.core.space import Config, config_key
from gputune.core.trial import Failure, TrialError
from gputune.runner.base import Runner
from gputune.runner.user_checks import Outputs, are_alike
from gputune.search.protocol import hashable
from gputune.templates.user import UserKernel
from gputune.tuner.result import why_none_works

PANELS = (5, 15)  # so many configs vote; the second number unless all of the first give one output
MOST_ASKED = 64
MOST_DRAWN = 1024

log = logging.getLogger("gputune")


@dataclass
class Vote:
    camps: list[list[Config]] = field(default_factory=list)  # of configs that give the same output, the largest first
    failed: list[tuple[Config, TrialError]] = field(default_factory=list)
    is_blind: bool = False  # the CPU could not run one

    @property
    def majority(self) -> list[Config]:
        return self.camps[0] if self.camps and 2 * len(self.camps[0]) > sum(map(len, self.camps)) else []

    @property
    def outvoted(self) -> list[Config]:
        return [config for camp in self.camps if camp is not self.majority for config in camp]

    @property
    def obstacle(self) -> str | None:
        """Why no config can win."""
        if self.camps and not self.majority:
            return f"its configs disagree, and no output has a majority: {self}. Give a reference or verify"
        failures = [(error.failure, error.message) for _, error in self.failed]
        return None if self.camps or self.is_blind else why_none_works(failures)

    def __str__(self) -> str:
        return "; against ".join(
            config_key(camp[0]) + f" and {len(camp) - 1} more" * (len(camp) > 1) for camp in self.camps
        )


def hold_vote(tunable: UserKernel, runner: Runner, excused: Collection[str], deadline: float) -> Vote:
    """Raises TimeoutError at the deadline. The configs with the keys `excused` stay out, unless no others are left."""
    vote, voters = Vote(), _voters(tunable)
    voters = [config for config in voters if config_key(config) not in excused] or voters[:1]
    camps: list[tuple[Outputs, list[Config]]] = []
    while voters and (seats := _open_seats([len(camp) for _, camp in camps], vote)) > 0:
        batch, voters = voters[:seats], voters[seats:]
        futures = [runner.outputs(tunable, config) for config in batch]
        for config in batch:
            try:
                outputs = futures.pop(0).result(None if deadline == math.inf else deadline - time.monotonic())
            except TrialError as error:
                vote.failed.append((config, error))
                continue
            if outputs is None:
                vote.is_blind = True
            elif camp := next((camp for theirs, camp in camps if are_alike(outputs, theirs)), None):
                camp.append(config)
            else:
                camps.append((outputs, [config]))
    vote.camps = sorted((camp for _, camp in camps), key=len, reverse=True)
    if vote.majority and vote.outvoted:
        log.warning("The configs of %s disagree: %s. The majority's output is taken as right.", tunable.name, vote)
    return vote


def _open_seats(sizes: Sequence[int], vote: Vote) -> int:
    """A config that fails is replaced, until as many as a whole panel have failed on the device."""
    costly = sum(error.failure not in (Failure.COMPILE, Failure.LAUNCH) for _, error in vote.failed)
    if vote.is_blind and not sizes:
        return 0
    return min(PANELS[len(sizes) > 1] - sum(sizes), PANELS[1] - costly)


def _voters(tunable: UserKernel) -> Sequence[Config]:
    """The same in every run, and spread over the configs that can be launched."""

    def can_launch(config: Config) -> bool:
        with contextlib.suppress(InputError):
            return launch_problem(tunable.render(config), tunable.target) is None
        return False

    space, rng, most = tunable.space(), random.Random(0), MOST_DRAWN
    listed = space.configs()
    drawn = rng.sample(listed, min(most, len(listed))) if listed else [space.sample(rng) for _ in range(most)]
    configs = [tunable.default(), *(config for config in drawn if config is not None)]
    distinct = {hashable(config): config for config in configs}.values()
    return list(itertools.islice(filter(can_launch, distinct), MOST_ASKED)) or configs[:1]
