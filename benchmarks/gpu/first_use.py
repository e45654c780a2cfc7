"""What the check on first use costs, beyond compiling. Prints a line of JSON.

With --host-only it needs no GPU, and times the host's share alone: making the inputs and the right outputs.
"""

import argparse
import json
import os
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import gputune as gt
from gputune.backend import nvrtc
from gputune.backend.gpu import Gpu
from gputune.core.target import TARGETS
from gputune.library import first_use as gate
from gputune.library.checks.probe import operator_probes
from gputune.templates.built_in import BuiltInKernel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="resnet50", help="a network, or a file of layers")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--host-only", action="store_true")
    arguments = parser.parse_args()
    target = TARGETS["v100"] if arguments.host_only else Gpu().info.target
    tasks = gt.load_tasks(arguments.source, **({"batch": arguments.batch} if arguments.batch else {}))
    operators, seconds, result = [BuiltInKernel(task.workload, target) for task in tasks], [], {}
    if not arguments.host_only:
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda each: nvrtc.build(each.render(each.default()), target), operators))
        lib = gt.load(runner="cuda")
    for operator in operators:
        start = time.perf_counter()
        operator_probes(operator, operator.default()) if arguments.host_only else lib.prepare([operator.workload])
        seconds.append(time.perf_counter() - start)
    if not arguments.host_only:
        with mock.patch.object(gate, "run_probe") as checks:  # a new library knows only what is on disk
            gt.load(runner="cuda").prepare(tasks)
        result["later_launches"] = checks.call_count
    print(json.dumps({"slowest_seconds": round(max(seconds), 3), "total_seconds": round(sum(seconds), 3)} | result))


if __name__ == "__main__":
    warnings.simplefilter("ignore", gt.UntunedWarning)
    with tempfile.TemporaryDirectory() as os.environ["GPUTUNE_CACHE"]:
        main()
