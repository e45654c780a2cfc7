"""Each step's time: measured on a GPU, and else estimated."""

import statistics

from gputune.backend.gpu import Gpu
from gputune.core.analytic import DRAM_EFFICIENCY, LAUNCH_SECONDS
from gputune.plan.plan import Call, Origin, values_of
from gputune.runner.timing import SAMPLES, WAKE_UP_SECONDS, Stopwatch
from gputune.templates.built_in import BuiltInKernel
from gputune.tools.profile.subject import Run, Subject

MOST_WARM_UPS = 1000


def measured(gpu: Gpu, run: Run) -> tuple[list[float], float]:
    """The seconds of each step, repeated on the data that it gets in a run; and those of a whole run."""
    with gpu.on_stream(gpu.own_stream):  # the default one cannot be captured
        run.whole()
        for _ in range(min(MOST_WARM_UPS, int(WAKE_UP_SECONDS / max(gpu.elapsed(run.whole), 1e-6)))):
            run.whole()
        whole = statistics.median(gpu.elapsed(run.whole, lead_in=run.whole) for _ in range(SAMPLES))
        watches = (Stopwatch(gpu, [again]) for again in run.stepped())
        return [statistics.median(watch.sample() for _ in range(SAMPLES)) for watch in watches], whole


def estimated(subject: Subject, call: Call, origin: Origin) -> float:
    """By the tuner's analytic model. A generated kernel is taken to run at the speed of memory."""
    target, plan = subject.loader.catalog.target, subject.plan
    if (choice := subject.choices.get(call.kernel)) is None:
        [moved] = values_of((origin.moved,), subject.sizes)
        moved = moved or sum(place.nbytes for place in call.places if place)
        return LAUNCH_SECONDS * len(plan.running(call)) + moved / (target.bandwidth * DRAM_EFFICIENCY)
    names = (name for name, _, _ in plan.kernels[call.kernel].ranges)
    sized = choice.workload.within(dict(zip(names, values_of(call.sizes, subject.sizes), strict=True)))
    operator = BuiltInKernel(sized, target)
    # A range's config may not be one for each size in it, nor an old export's for today's templates.
    return operator.estimate(operator.default() if operator.problem(choice.config) else choice.config)
