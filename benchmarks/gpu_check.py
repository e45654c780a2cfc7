"""Everything that needs a GPU, in under 8 minutes, from a plain checkout. A step that fails does not stop the others.

It leaves log.txt, results.json and records.h5 in the output folder.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TOTAL_SECONDS = 465
GRACE_SECONDS = 5


def steps(records: Path, source: str) -> dict[str, tuple[int, list[Any]]]:
    """Each step's most seconds, and its arguments to Python. Those that show whether kernels are right come first."""
    tests = ["-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider"]
    parallel = ["-n", min(8, os.cpu_count() or 1)] if importlib.util.find_spec("xdist") else []
    tuned = ["--records", records]
    return {
        "doctor": (25, ["-m", "gputune", "doctor"]),
        "loading": (30, [*tests, "tests/test_runners.py", "-k", "both_ways"]),
        "tests": (130, [*tests, *parallel, "-k", "not both_ways and not each_failure"]),
        "v100-sources": (45, ["benchmarks/v100_sources.py", *([] if source == "resnet18" else ["--source", source])]),
        "tuning": (60, ["-m", "gputune", "tune", source, *tuned, "--runner", "cuda", "--time", "40s", "--json"]),
        "bench": (50, ["-m", "gputune", "bench", source, *tuned, "--runner", "cuda", "--json"]),
        "fault-recovery": (60, [*tests, "tests/test_runners.py", "-k", "each_failure"]),
        "call-overhead": (15, ["benchmarks/call_overhead.py"]),
        "patched-resnet50": (140, ["benchmarks/patched_resnet50.py", *tuned, "--seconds", 35]),
        "large-dense": (
            90,
            ["benchmarks/against_vendor.py", *tuned, "--seconds", 20, "--rows", "dense-float32", "dense-float16"],
        ),
    }


def run(arguments: list[Any], seconds: float) -> tuple[str, str, str]:
    """The verdict, standard output and standard error."""
    paths = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
    ):
        command = [sys.executable, "-u", *map(str, arguments)]
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": paths},
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )
        try:
            verdict = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "timed out"
        finally:
            for number in (signal.SIGINT, signal.SIGKILL):  # the first lets a run save its records
                if process.poll() is None:
                    os.killpg(process.pid, number)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(GRACE_SECONDS)
        output.seek(0), errors.seek(0)
        return verdict, output.read(), errors.read()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--only", nargs="+", choices=steps(Path(), ""), metavar="STEP", help="run just these: %(choices)s"
    )
    parser.add_argument("--source", default="resnet18", help="the network to tune and bench")
    arguments = parser.parse_args()
    folder = arguments.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    deadline, results = time.monotonic() + TOTAL_SECONDS, {}
    with (folder / "log.txt").open("w") as log:
        for name, (most, command) in steps(folder / "records.h5", arguments.source).items():
            if arguments.only and name not in arguments.only:
                continue
            start = time.monotonic()
            verdict, output, errors = (
                run(command, min(most, deadline - start)) if deadline - start > 5 else ("out of time", "", "")
            )
            if verdict == "passed" and "pytest" in command and " passed" not in output:
                verdict = "skipped"
            results[name] = {
                "verdict": verdict,
                "seconds": round(time.monotonic() - start, 1),
                "output": output[-4000:],
            }
            with contextlib.suppress(ValueError):
                results[name]["output"] = json.loads(output)
            print(f"===== {name}: {verdict}\n{output}{errors}", file=log, flush=True)
            print(f"{name}: {verdict} in {results[name]['seconds']} s", flush=True)
            if verdict != "passed":
                print((output + errors)[-600:], flush=True)
            (folder / "results.json").write_text(json.dumps(results, indent=1))
    (folder / "records.h5.lock").unlink(missing_ok=True)
    return int(any(result["verdict"] != "passed" for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
