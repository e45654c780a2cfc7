"""Runs kernels of every variant on the GPU against their references, and words the results for a bug report."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from gputune.backend.cache import cache_folder
from gputune.backend.gpu import trial_failures
from gputune.core.errors import Error
from gputune.core.space import Config
from gputune.core.trial import TrialError
from gputune.runner import nvml
from gputune.runner.base import Runner
from gputune.runner.check import check_within
from gputune.runner.jobs import Candidate, claimed
from gputune.templates.tunable import Tunable
from gputune.tools.survey_plan import Specimen


@dataclass(frozen=True)
class Verdict:
    op: str
    variant: str
    dtype: str
    workload: str
    config: Config
    failure: str | None


def survey(runner: Runner, specimens: Sequence[Specimen]) -> Iterator[Verdict]:
    """In the order given. Compiles run ahead on all cores, and a worker that crashes or hangs is replaced."""

    def judge(specimen: Specimen) -> Verdict:
        assert runner.devices is not None
        operator, failure = specimen.operator, None
        try:
            candidate = runner.start_build(operator, specimen.config)()
            runner.devices.submit(_check, operator, candidate, runner.policy.timeout).result()
        except (Error, TrialError) as error:
            failure = _for_strangers(str(error))
        return Verdict(*specimen.labels, operator.workload.describe(), specimen.config, failure)

    threads = ThreadPoolExecutor(4 * runner.builders.size)
    try:
        yield from threads.map(judge, specimens)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def driver_of(runner: Runner) -> str:
    assert runner.devices is not None
    return runner.devices.submit(_driver).result()


def _driver() -> str:
    info = claimed().gpu.info
    return ", ".join(filter(None, (nvml.driver_version(info.bus_id), info.driver)))


def _check(tunable: Tunable, candidate: Candidate, seconds: float) -> None:
    gpu, kernel = claimed().gpu, candidate.kernel
    with trial_failures():
        launcher = gpu.load(kernel, candidate.binary.file(kernel))
        for case in claimed().store.cases(tunable):
            check_within(seconds, gpu, kernel, launcher, case, tunable.tolerance(candidate.config, case))


def _for_strangers(message: str) -> str:
    """One line, with no folders: they may name the user. Of a traceback, the last line says what happened."""
    first, *rest = message.strip().splitlines()
    line = " ".join([first, *rest[-1:]])
    for folder in (cache_folder(), Path.home()):  # whose names may have spaces
        line = line.replace(f"{folder}/", "/folder/")
    return re.sub(r"(?<![\w/])/(?:[^\s/]+/)+", "", line)
