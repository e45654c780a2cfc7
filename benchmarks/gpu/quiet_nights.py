"""Times a record file's winners in several runs on a GPU where nothing changes. The gate must pass them all."""

import argparse
import logging
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import gputune as gt
from gputune.store.file import read_records
from gputune.tools.report.changes import compare, regressions


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--records", required=True, help="it is left as it is")
    parser.add_argument("--nights", type=int, default=5)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    alarms = 0
    with tempfile.TemporaryDirectory() as folder:
        records = shutil.copy(arguments.records, Path(folder, "records.h5"))
        for _ in range(arguments.nights):
            gt.tune(gt.load_tasks(arguments.source), records, trials=0, runner="cuda")
            changes, _, histories = compare(read_records(records))
            alarms += bool(regressions(changes, 5))
    times = [[r.seconds for r in each.readings[-arguments.nights :]] for each in histories if not each.network]
    scatter = [statistics.stdev(own) / statistics.mean(own) for own in times if len(own) == arguments.nights]
    print(f"{alarms} alarms in {arguments.nights} runs")
    print(f"a layer's scatter between runs: {statistics.median(scatter):.1%}, and {max(scatter):.1%} at most")
    return alarms > 0


if __name__ == "__main__":
    sys.exit(main())
