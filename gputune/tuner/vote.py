"""A user's kernel that has no reference is held to the output that most of its configs give."""

import logging
import math
import random
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from gputune.core.space import Config, config_key
from gputune.core.trial import TrialError
from gputune.runner.base import Runner
from gputune.runner.user_checks import Outputs, are_alike
from gputune.search.protocol import hashable
from gputune.templates.user import UserKernel
from gputune.tuner.result import why_none_works

PANELS = (5, 15)  # so many configs vote; the second number unless all of the first give one output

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
            return f"its configs disagree, and no output has a majority: {self}. Give a reference"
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
    for start, end in zip((0, *PANELS), PANELS, strict=False):
        futures = [runner.outputs(tunable, config) for config in voters[start:end]]
        for config in voters[start:end]:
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
        if [len(camp) for _, camp in camps] == [end] or (vote.is_blind and not camps):
            break
    vote.camps = sorted((camp for _, camp in camps), key=len, reverse=True)
    if vote.majority and vote.outvoted:
        log.warning("The configs of %s disagree: %s. The majority's output is taken as right.", tunable.name, vote)
    return vote


def _voters(tunable: UserKernel) -> Sequence[Config]:
    """The same in every run, and spread over the space."""
    space, rng, most = tunable.space(), random.Random(0), PANELS[-1]
    listed = space.configs()
    drawn = rng.sample(listed, min(most, len(listed))) if listed else [space.sample(rng) for _ in range(most)]
    configs = [tunable.default(), *(config for config in drawn if config is not None)]
    return list({hashable(config): config for config in configs}.values())[:most]
