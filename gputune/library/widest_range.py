"""The workload whose one kernel serves a size with no bound."""

import functools
import math

from gputune.core.errors import InputError
from gputune.core.kernel import launch_problem
from gputune.core.ranges import Range
from gputune.core.target import Target
from gputune.core.workload import Workload
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.source import NARROW_INDEX_LIMIT

HIGHEST = 2**24
ENOUGH = 2**16  # where 32-bit indices reach this far, they are worth more than going further
BATCH_SHARE = 64  # beside another size, a batch gets this much less room
MOST_SCRATCH = 2**26


def widest_range(sample: Workload, names: frozenset[str], target: Target) -> Workload | None:
    """With these of its free sizes as high as a kernel can have them."""
    return _widest_range(sample.within({name: sample.least_sizes()[name] + 1 for name in names}), names, target)


@functools.lru_cache(256)
def _widest_range(sample: Workload, names: frozenset[str], target: Target) -> Workload | None:
    widest, least, limits = None, sample.least_sizes(), sample.size_limits()
    for highest in (HIGHEST >> shift for shift in range(HIGHEST.bit_length() - 8)):
        if widest and highest < ENOUGH:
            break
        shares = {name: BATCH_SHARE if name == "batch" and len(names) > 1 else 1 for name in names}
        try:
            ranged = sample.within(
                {name: Range(least[name], limits.get(name, highest // n)) for name, n in shares.items()}
            )
        except InputError:
            continue
        operator = BuiltInKernel(ranged, target)
        kernel = operator.render(operator.default())
        if (
            launch_problem(kernel, target)
            or sum(b.nbytes for b in kernel.buffers if b.role == "scratch") > MOST_SCRATCH
        ):
            continue
        if max(math.prod(buffer.shape) for buffer in kernel.buffers) < NARROW_INDEX_LIMIT // 2:
            return ranged
        widest = widest or ranged
    return widest
