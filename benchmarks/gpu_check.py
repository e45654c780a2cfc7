"""Everything that needs a GPU, from a plain checkout: first the 20 minutes that tell most, and with --long the rest.

Run it again with the same --out to go on where it stopped. The folder then holds table.md for docs/performance.md,
records/ for the project's records/, and results.json and log.txt. A step that fails does not stop the others.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
GRACE_SECONDS = 5
CLOSING_SECONDS = 20  # of a call, for the summary; and of a tuning step, to start and to save
SHORTEST_TUNING = 60
PATIENCE = 2  # a step is stopped at this many times its seconds, or at the end of the call
STANDIN_SLOWNESS = 5
UNFINISHED = "unfinished"
NETWORKS = ("resnet50", "mobilenet_v2")
TYPES = ("float16", "float32", "bfloat16", "tf32")
STANDIN, SMALL_SOURCE = ["-m", "benchmarks.gpu.standin"], "benchmarks/gpu/small_resnet.py"
GPUTUNE = ["-m", "gputune"]
# The files whose tests marked `gpu` are a step of their own, and its seconds.
TESTS = {
    "first-use-tests": (120, "library/test_first_use.py", "exports/test_export_checks.py"),
    "variants": (360, "templates/test_templates.py"),
    "scaled": (180, "templates/test_scaled.py"),
    "split-k": (90, "templates/test_same_bits.py"),
    "generated": (120, "plan/test_generated.py", "plan/test_large_kernels.py", "runtime/test_model_ranges.py"),
    "regions": (120, "integrations/test_regions.py", "integrations/test_torch_compile.py"),
    "decoders": (90, "integrations/test_decoders.py", "integrations/test_pretrained.py"),
    "own-kernels": (180, "templates/test_source_kernel.py", "backend/test_ordinary_cuda.py"),
    "own-checks": (90, "templates/test_verify.py", "templates/test_library_headers.py"),
}


@dataclass(frozen=True)
class Step:
    seconds: float  # what is planned for it; it starts only if that much is left
    arguments: list[Any]  # to Python
    after: str = ""  # a step that has to end first
    tunes: bool = False  # it takes whatever time is left, and its seconds add up over the calls


def script(name: str, *arguments: Any) -> list[Any]:
    return ["-m", f"benchmarks.{name}", *arguments]


def row(name: str, records: Path, seconds: int, tuning: int, *options: Any) -> dict[str, Step]:
    arguments = script("gpu.against_vendor", "--records", records, "--seconds", tuning, *options, "--rows", name)
    return {name: Step(seconds, arguments)}


def short_steps(folder: Path, source: str, small: bool = False) -> dict[str, Step]:
    """Are the kernels right, how fast are they, and does a whole model work?"""
    records, kernels, size = folder / "records.h5", folder / "kernels", ["--small"] * small
    given = [source, "--records", records, "--runner", "cuda", "--json"]

    def briefly(name: str, seconds: int, trials: int) -> dict[str, Step]:
        """By trials, so that a slow start leaves no layer untuned."""
        return row(name, records, seconds, seconds, "--trials", 2 if small else trials, *size)

    return {
        "doctor-kernels": Step(120, [*GPUTUNE, "doctor", "--kernels", "--json"]),
        **briefly("dearest-1-float32", 50, 24),
        **briefly("dearest-32-float32", 70, 24),
        **briefly("dense-float32", 50, 48),
        **briefly("dense-float16", 50, 48),
        **briefly("dearest-1-float16", 50, 24),
        **briefly("dearest-32-float16", 70, 24),
        **briefly("dense-bfloat16", 40, 32),
        **briefly("dense-split", 40, 32),
        "tune": Step(130, [*GPUTUNE, "tune", *given, "--time", 120]),
        "bench": Step(90, [*GPUTUNE, "bench", *given], "tune"),
        "export": Step(40, [*GPUTUNE, "export", records, "-o", kernels, "--measured-only"], "bench"),
        "patch": Step(80, script("gpu.patched_resnet50", "--records", kernels, *size), "export"),
        "first-use": Step(80, script("gpu.first_use", "--source", source)),
        "doctor": Step(30, [*GPUTUNE, "doctor"]),
        "decoder": Step(150, script("gpu.patched_decoder", "--records", records, *size)),
    }


def long_steps(folder: Path, source: str) -> dict[str, Step]:
    path = folder / "records.h5"
    records, pytest = ["--records", path], ["-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider"]
    parallel = ["-n", min(8, os.cpu_count() or 1)] if importlib.util.find_spec("xdist") else []
    apart = " or ".join(Path(name).name for _, *names in TESTS.values() for name in names)

    def main_job(batch: int) -> dict[str, Step]:
        given = [source, *records, "--runner", "cuda", "--json", *(["--batch", batch] if batch > 1 else [])]
        return {
            f"tuning-{batch}": Step(900, [*GPUTUNE, "tune", *given], tunes=True),
            f"bench-{batch}": Step(90 if batch == 1 else 180, [*GPUTUNE, "bench", *given], f"tuning-{batch}"),
        }

    found = {
        "bert": Step(110, script("gpu.patched_bert", *records, "--seconds", 50)),
        **row("dense-tf32", path, 40, 40, "--trials", 32),
        **main_job(1),
        "compiled-resnet50": Step(240, script("gpu.patched_resnet50", *records, "--compile"), "tuning-1"),
        **({} if Path(source).suffix else main_job(32)),
        **{
            step: Step(seconds, [*pytest, *parallel, *(f"tests/{name}" for name in names)])
            for step, (seconds, *names) in TESTS.items()
        },
        **row("attention", path, 120, 60),
        **row("attention-causal", path, 120, 60),
        **row("attention-bfloat16", path, 60, 30),
        **row("copy-4-bit", path, 90, 40),
        **row("copy-decode", path, 60, 15),
        **row("copy-norms", path, 90, 15),
        **row("group-norm", path, 90, 30),
        "between-layers": Step(90, script("gpu.between_layers")),
        **row("4-bit", path, 60, 20),
        "tuned-decoder": Step(450, script("gpu.patched_decoder", *records, "--seconds", 60)),
        **{
            f"c-{name}": Step(400, script("gpu.exported_on_gpu", name, *records, "--seconds", 120))
            for name in ("resnet50", "bert")
        },
        "ranges": Step(300, script("kernels.ranges", "--seconds", 90)),
        "tests": Step(180, [*pytest, *parallel, "-k", f"not (each_failure or {apart})"]),
        "fault-recovery": Step(60, [*pytest, "tests/runner/test_runners.py", "-k", "each_failure"]),
        **row("copy-dense", path, 80, 20),
        **row("copy-add", path, 70, 10),
        **row("pooling", path, 60, 10),
        "quiet-nights": Step(180, script("gpu.quiet_nights", source, *records), "bench-1"),
        "v100-sources": Step(60, script("gpu.v100_sources")),
        "call-overhead": Step(20, script("gpu.call_overhead")),
    }
    for dtype in TYPES:
        for batch in (1, 32):
            for network in NETWORKS:
                if (network, dtype) != ("resnet50", "float32"):  # the main job
                    found |= row(f"{network}-{batch}-{dtype}", path, 240 if batch == 1 else 330, 150)
    return found


def standin_steps(folder: Path) -> dict[str, Step]:
    return {
        name: replace(step, seconds=STANDIN_SLOWNESS * step.seconds, arguments=[*STANDIN, *step.arguments])
        for name, step in short_steps(folder, SMALL_SOURCE, small=True).items()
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


def json_values(text: str) -> list[Any]:
    """The objects that start a line. A step that was stopped leaves those that it had printed."""
    found = []
    for start in re.finditer(r"^{", text, re.MULTILINE):
        with contextlib.suppress(ValueError):
            found.append(json.JSONDecoder().raw_decode(text, start.start())[0])
    return found


def take(step: Step, earlier: dict[str, Any], left: float) -> tuple[dict[str, Any], str]:
    """The step's result, and all that it printed."""
    start, arguments, seconds = time.monotonic(), step.arguments, min(PATIENCE * step.seconds, left)
    earlier = earlier if step.tunes else {}  # the records keep what it bought
    if step.tunes:
        # The default budget, stated: a time limit alone would lift it.
        listed = run([*arguments[:2], "tasks", arguments[3], "--json"], seconds)[1]
        trials = 128 * len(json.loads(listed)["tasks"]) if listed else 0
        arguments = [*arguments, "--trials", trials, "--time", int(min(step.seconds, left) - CLOSING_SECONDS)]
    verdict, output, errors = run(arguments, seconds)
    spent, values = round(earlier.get("seconds", 0) + time.monotonic() - start, 1), json_values(output)
    result = {"verdict": verdict, "seconds": spent, "values": values}
    if step.tunes:
        result["trials"] = earlier.get("trials", 0) + sum(value["new_trials"] for value in values)
    if verdict == "passed" and "pytest" in arguments and " passed" not in output:
        result["verdict"] = "skipped"
    elif verdict == "passed" and step.tunes and values[-1]["stop_reason"] == "time_limit":
        result["verdict"] = UNFINISHED if spent < step.seconds - SHORTEST_TUNING else "timed out"
    return result, output + errors


def work_through(every: dict[str, Step], folder: Path, seconds: float, only: list[str] | None) -> dict[str, Any]:
    """Steps that are yet to end come first, and then those that failed before."""
    deadline, saved = time.monotonic() + seconds, folder / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}

    def ended(name: str) -> bool:
        return results.get(name, {"verdict": UNFINISHED})["verdict"] != UNFINISHED

    def forget_what_follows(name: str) -> list[str]:
        later = [other for other, step in every.items() if step.after == name and results.pop(other, None)]
        return [*later, *(last for other in later for last in forget_what_follows(other))]

    waiting = [name for name in every if results.get(name, {}).get("verdict") != "passed"]
    queue = list(only or sorted(waiting, key=ended))
    while queue:
        name = queue.pop(0)
        step, left = every[name], deadline - time.monotonic()
        if left < (SHORTEST_TUNING if step.tunes else step.seconds) or (step.after and not (only or ended(step.after))):
            continue
        results[name], printed = take(step, results.get(name, {}), left)
        stale = forget_what_follows(name)  # they measured what it left before
        queue = queue if only else list(dict.fromkeys([*stale, *queue]))
        saved.with_suffix(".new").write_text(json.dumps(results, indent=1))
        saved.with_suffix(".new").replace(saved)
        with (folder / "log.txt").open("a") as log:
            print(f"===== {name}: {results[name]['verdict']}\n{printed}", file=log)
        print(f"{name}: {results[name]['verdict']} in {results[name]['seconds']} s", flush=True)
        if results[name]["verdict"] not in ("passed", UNFINISHED):
            print(printed[-600:], flush=True)
    if rest := [name for name in only or every if not ended(name)]:
        print(f"Run the same command again for: {', '.join(rest)}")
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*short_steps(Path(), ""), *long_steps(Path(), "")]
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--minutes", type=float, help="for this call (default 8, and no limit with --standin)")
    parser.add_argument("--only", nargs="+", choices=names, metavar="STEP", help="run just these, anew: %(choices)s")
    parser.add_argument("--source", default="resnet50", help="the network to tune and bench")
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--long", action="store_true", help="go on to the long runs, which take about 200 minutes")
    extent.add_argument("--standin", action="store_true", help="with no GPU: small sizes, and times that are made up")
    arguments = parser.parse_args()
    folder = arguments.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    source = str(Path(arguments.source).resolve()) if Path(arguments.source).suffix else arguments.source
    every = short_steps(folder, source) | (long_steps(folder, source) if arguments.long or arguments.only else {})
    if arguments.standin:
        every, source = standin_steps(folder), SMALL_SOURCE
    if lacking := [name for name in arguments.only or () if name not in every]:
        parser.error(f"the stand-in does not run {', '.join(lacking)}")
    minutes = arguments.minutes or (math.inf if arguments.standin else 8)
    results = work_through(every, folder, 60 * minutes - CLOSING_SECONDS, arguments.only)
    verdict, *printed = run(script("gpu.gpu_summary", folder, Path(source).name), PATIENCE * CLOSING_SECONDS)
    print(*printed, sep="")
    return int(any(each not in ("passed", UNFINISHED) for each in (verdict, *(r["verdict"] for r in results.values()))))


if __name__ == "__main__":
    sys.exit(main())
