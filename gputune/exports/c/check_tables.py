"""The kernels' probes as the tables that c/check.c declares."""

from collections.abc import Sequence

import numpy as np

from gputune.core.kernel import ARRIVALS
from gputune.core.trial import MEASURED
from gputune.core.workload import Array
from gputune.exports.c.text import array, data, row, string
from gputune.library.checks.verdicts import code_digest
from gputune.library.entry import Entry


def check_tables(entries: Sequence[Entry]) -> str:
    checks: list[str] = []
    probes: list[str] = []
    fills: list[str] = []
    sizes: list[int] = []
    samples: list[str] = []
    for entry in entries:
        kernel = entry.kernel
        passed_on = string(entry.device) if entry.evidence == MEASURED else "NULL"
        checks.append(row(string(code_digest(kernel, entry.cubin)), passed_on, len(probes), len(entry.probes)))
        names = [buffer.name for buffer in kernel.buffers]
        counters = names.index(ARRIVALS) if ARRIVALS in names else -1
        for probe in entry.probes:
            output = (names.index(probe.output), probe.low.itemsize, int("float" in probe.low.dtype.name))
            probes.append(row(len(fills), len(sizes), len(samples), len(probe.places), *output, counters))
            sizes += [probe.sizes[name] for name, _, _ in kernel.ranges]
            for buffer in kernel.buffers:
                drawn = ["NULL", 0, 0, 0, 0]
                if given := probe.inputs.get(buffer.name):
                    values = given.values
                    drawn = [data(values.tobytes()), len(values), values[0].nbytes, given.seed, given.period]
                fills.append(row(f"{probe.nbytes.get(buffer.name, buffer.nbytes)}u", *drawn))
            bounds = zip(probe.places, _bits(probe.low), _bits(probe.high), strict=True)
            samples += [row(f"{place}u", hex(low), hex(high)) for place, low, high in bounds]
    return "\n\n".join(
        [
            array("check_info KERNEL_CHECKS", checks, row('""', "NULL", 0, 0)),
            array("probe_info PROBES", probes, row(*[0] * 8)),
            array("fill_info FILLS", fills, row(0, "NULL", 0, 0, 0, 0)),
            f"static const long long PROBE_SIZES[] = {row(*sizes, 0)};",
            array(
                "sample_info SAMPLES",
                [", ".join(samples[at : at + 4]) for at in range(0, len(samples), 4)],
                "{0, 0, 0}",
            ),
        ]
    )


def _bits(values: Array) -> list[int]:
    return list(np.ascontiguousarray(values).view(f"uint{8 * values.itemsize}").tolist())
