"""On any GPU: checks the output of V100 winners' sources. That says nothing of their speed or machine code."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gputune as gt
from gputune.backend import nvrtc
from gputune.backend.gpu import Gpu, count_gpus
from gputune.core.target import TARGETS
from gputune.core.trial import TrialError
from gputune.library.entry import Entry
from gputune.runner.check import check_kernel
from gputune.store.file import read_records
from gputune.store.series import all_series, best_series
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.ops import OPERATORS, workload_from_dict


def winners(tasks: list[gt.Task]) -> list[tuple[BuiltInKernel, dict[str, Any], gt.Kernel]]:
    """Those in records/, and the analytic model's, which need no compiler for the V100."""
    found, v100 = [], TARGETS["v100"]
    for path in sorted((Path(__file__).parents[2] / "records").glob("*.h5")):
        for series in best_series(all_series(read_records(path))):
            if series.latest.target == "v100" and series.winner and series.workload["op"] in OPERATORS:
                entry = Entry.of_series(series)
                found.append((BuiltInKernel(workload_from_dict(entry.workload), v100), entry.config, entry.kernel))
    for operator in (BuiltInKernel(task.workload, v100) for task in tasks):
        config = min(operator.space().configs() or (), key=operator.estimate)
        found.append((operator, config, operator.render(config)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", help="default: ResNet-18 in float32 and MobileNetV2 in float16")
    source = parser.parse_args().source
    count_gpus()
    tasks = (
        gt.load_tasks(source)
        if source
        else [*gt.load_tasks("resnet18"), *gt.load_tasks("mobilenet_v2", dtype="float16", layout="NHWC")]
    )
    gpu, found, wrong = Gpu(), winners(tasks), 0
    with ThreadPoolExecutor() as threads:
        cubins = list(threads.map(lambda winner: nvrtc.build(winner[2], gpu.info.target).file(winner[2]), found))
    for (operator, config, kernel), cubin in zip(found, cubins, strict=True):
        try:
            for case in operator.cases():
                check_kernel(gpu, kernel, gpu.load(kernel, cubin), case, operator.tolerance(config, case))
        except TrialError as error:
            wrong += 1
            print(operator.name, config, error)
    print(f"{len(found) - wrong} of {len(found)} V100 winners' sources are right on {gpu.info.name}")
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
