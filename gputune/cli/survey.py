"""`doctor --kernels`: a table of which kernels are right on this GPU."""

import argparse
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict

from gputune import __version__
from gputune.backend import gpu
from gputune.cli import output
from gputune.cli.progress import LINE_SECONDS, note
from gputune.core.errors import Error, InputError
from gputune.core.space import config_key
from gputune.runner.base import Runner
from gputune.runner.choose import start_runner
from gputune.runner.options import RunnerOptions
from gputune.tools.survey import Verdict, driver_of, survey
from gputune.tools.survey_plan import TYPES, specimens

HANG_SECONDS = 30


def check_kernels(arguments: argparse.Namespace) -> int:
    """An interrupted run still prints what it has found."""
    with closing(_start()) as runner:
        if not (chosen := specimens(runner.target, arguments.kernels)):
            raise InputError(
                f"no kernel for {runner.origin.device} matches {' '.join(arguments.kernels)!r}; "
                "give at most one operator, one variant and one type, such as: dense simt float32"
            )
        setting = {
            "gpu": f"{runner.origin.device} ({runner.target.arch})",
            "driver": driver_of(runner),
            "compiler": runner.origin.compiler,
            "gputune": __version__,
        }
        verdicts: list[Verdict] = []
        last_line = time.monotonic()
        try:
            for verdict in survey(runner, chosen):
                verdicts.append(verdict)
                if time.monotonic() - last_line >= LINE_SECONDS:
                    last_line = time.monotonic()
                    note(f"{len(verdicts)}/{len(chosen)} kernels")
        finally:
            right = sum(not verdict.failure for verdict in verdicts)
            if arguments.json:
                counts = {"ok": right == len(chosen), "right": right, "planned": len(chosen)}
                output.print_json(setting | counts | {"kernels": list(map(asdict, verdicts))})
            else:
                output.say("; ".join(f"{name}: {value}" for name, value in setting.items()))
                _print_verdicts(verdicts)
                unrun = f"; {len(chosen) - len(verdicts)} were not run" * (len(verdicts) < len(chosen))
                output.say(f"{right} of {len(chosen)} kernels are right{unrun}.")
    return int(right < len(chosen))


def _start() -> Runner:
    try:
        return start_runner(RunnerOptions("cuda", timeout=HANG_SECONDS))
    except Error as error:
        if gpu.has_nvidia_device():
            raise
        raise Error("doctor --kernels runs kernels on an NVIDIA GPU, and this machine has none") from error


def _print_verdicts(verdicts: Sequence[Verdict]) -> None:
    rows: dict[tuple[str, str], dict[str, list[bool]]] = {}
    for verdict in verdicts:
        rows.setdefault((verdict.op, verdict.variant), {}).setdefault(verdict.dtype, []).append(not verdict.failure)

    def cell(passed: Sequence[bool]) -> str:
        return f"{'FAILED ' * (not all(passed))}{sum(passed)}/{len(passed)}" if passed else "-"

    output.print_table(
        ("operator", "variant", *(f">{name}" for name in TYPES)),
        ((*labels, *(cell(row.get(name, ())) for name in TYPES)) for labels, row in rows.items()),
    )
    for verdict in verdicts:
        if verdict.failure:
            output.say(f"FAILED {verdict.workload}, with {config_key(verdict.config)}: {verdict.failure}")
