"""The commands that read records: `show`, `merge`, `export`, `report` and `accept`."""

import argparse
import json
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np

import gputune
from gputune.cli import options, output
from gputune.core.errors import InputError
from gputune.core.files import user_path
from gputune.core.wording import duration, rate
from gputune.store.file import read_records
from gputune.store.record import IMPORTED
from gputune.store.series import all_series, best_series, imported_series, on_one_device
from gputune.store.t4 import t4_results
from gputune.tools.report import changes as comparing
from gputune.tools.report.page import render_page
from gputune.tools.report.privacy import write_page
from gputune.tuner.result import TaskResult, summarise
from gputune.tuner.trials import COLUMNS as TRIAL_COLUMNS
from gputune.tuner.trials import trial_rows

REGRESSION = 3


def add_commands(commands: Any) -> None:
    parser = options.command(commands, "show", "print each task's best", show)
    parser.add_argument("records", metavar="RECORDS")
    parser.add_argument("--csv", action="store_true", help="print CSV")
    parser.add_argument("--trials", action="store_true", help="list every trial, with a column for each knob")
    parser.add_argument("--header", action="store_true", help="print a task's winner as C's #defines")
    parser.add_argument("--t4", action="store_true", help="print a task's trials as T4 results, in JSON")
    parser.add_argument("--task", metavar="NAME", help="only this task")
    options.add_device_options(parser)

    parser = options.command(
        commands, "merge", "add record files, Kernel Tuner caches or T4 results to a record file", merge
    )
    parser.add_argument("records", nargs="+", metavar="RECORDS")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="it keeps what it already holds")

    parser = options.command(
        commands, "export", "write the best kernels to a folder that works without gputune", export
    )
    parser.add_argument("records", metavar="RECORDS")
    parser.add_argument("-o", "--output", required=True, metavar="DIR")
    parser.add_argument(
        "--for",
        dest="sources",
        action="append",
        default=[],
        metavar="SOURCE",
        help="a network that gives its layers' names, and gets default kernels where it is untuned; may be repeated",
    )
    parser.add_argument(
        "--model",
        metavar="FILE.onnx",
        help="adds this whole model, with its weights and a C runtime; "
        "takes --shape, --dtype, --sample, --cache-length, --precision and --weight-bits",
    )
    parser.add_argument("--measured-only", action="store_true", help="refuse estimated records")
    parser.add_argument(
        "--prefix", default="gputune", help="of the C launcher's files and symbols (default %(default)s)"
    )
    options.add_device_options(parser)
    options.add_source_options(parser)

    parser = options.command(commands, "report", "write a self-contained HTML page about the records", report)
    parser.add_argument("records", metavar="RECORDS")
    parser.add_argument("-o", "--output", required=True, metavar="FILE.html")
    parser.add_argument("--against", metavar="OLD", help="records to compare with (default: their own history)")
    parser.add_argument(
        "--fail-on-regression",
        type=options.parsed_by(_percent),
        metavar="PCT",
        help="exit with 3 while a layer or a network is this much slower",
    )

    parser = options.command(commands, "accept", "take the times after a regression as the new baseline", accept)
    parser.add_argument("records", metavar="RECORDS")
    parser.add_argument("names", nargs="*", metavar="NAME", help="of layers or networks (default: all that are slower)")
    parser.add_argument("--gpu", help="only on this GPU or host, as `report` names it")


def show(arguments: argparse.Namespace) -> None:
    if arguments.csv and arguments.json:
        raise InputError("choose one of --csv and --json")
    if arguments.header and (arguments.csv or arguments.json or arguments.trials):
        raise InputError("--header goes with none of --csv, --json and --trials")
    if arguments.t4 and (arguments.csv or arguments.header or arguments.trials):
        raise InputError("--t4 goes with none of --csv, --header and --trials")
    table = read_records(arguments.records)
    imported = imported_series(table)
    series = all_series(table) + (imported if arguments.trials and not arguments.target else [])
    if arguments.device or arguments.target:
        series = on_one_device(series, arguments.device, arguments.target)
    if arguments.task is not None:
        series = [one for one in series if arguments.task in (*one.layers, one.workload.get("name"))]
        if not series:
            raise InputError(f"{arguments.records} has no task {arguments.task!r}")
    if arguments.trials:
        return _show_trials(trial_rows(series), arguments)
    series = best_series(series)
    results = [summarise(one) for one in series]
    if arguments.header or arguments.t4:
        if len(results) != 1:
            listed = ", ".join(f"{each.workload.get('name', each.name)} on {each.device}" for each in results[:10])
            flag = "--t4" if arguments.t4 else "--header"
            raise InputError(f"{flag} needs one task; choose with --task and --device among: {listed or 'none'}")
        return output.print_json(t4_results(series[0])) if arguments.t4 else print(results[0].header(), end="")
    rows = [
        asdict(result) | {"vendor_seconds": one.vendor_seconds()} for result, one in zip(results, series, strict=True)
    ]
    if arguments.json:
        output.print_json({"tasks": rows})
    elif arguments.csv:
        columns = [field.name for field in fields(TaskResult)]
        columns.insert(columns.index("check") + 1, "vendor_seconds")  # scripts may count columns
        output.print_csv(columns, rows)
    elif results:
        output.print_results(results)
    elif imported:
        output.say("The file holds only imported results, which guide `tune` and cannot win. --trials lists them.")
    else:
        output.say("The file holds no records yet.")
    return None


def _show_trials(rows: Sequence[Mapping[str, Any]], arguments: argparse.Namespace) -> None:
    knobs = list(dict.fromkeys(key for row in rows for key in row if key not in TRIAL_COLUMNS))
    if arguments.json:
        output.print_json({"trials": rows})
    elif arguments.csv:
        output.print_csv([TRIAL_COLUMNS[0], *knobs, *TRIAL_COLUMNS[1:]], rows)
    else:
        output.print_table(
            ("task", "config", ">time", ">GFLOP/s", ">GB/s", "evidence", "failure"),
            (
                (
                    *(row["task"], " ".join(f"{knob}={row[knob]}" for knob in knobs if knob in row)),
                    *(duration(row["seconds"]), rate(row["gflops"]), rate(row["gbps"]), row["evidence"]),
                    f"{row['failure']}: {row['message']}" if row["failure"] else "",
                )
                for row in rows
            ),
        )


def merge(arguments: argparse.Namespace) -> None:
    gputune.merge(arguments.records, arguments.output)
    count = len(read_records(arguments.output))
    if arguments.json:
        output.print_json({"output": arguments.output, "records": count})
    else:
        output.say(f"{arguments.output} holds {count} records.")


def export(arguments: argparse.Namespace) -> None:
    settings = {name: getattr(arguments, name) for name in ("target", "device", "measured_only", "prefix")}
    if arguments.model is not None:
        settings |= {"model": arguments.model, **options.model_options(arguments)}
    tasks = options.load_sources(arguments.sources, arguments, used=settings)
    gputune.export(arguments.records, arguments.output, for_tasks=tasks, **settings)
    if arguments.json:
        output.print_json(_manifest(arguments.output))
    else:
        say_exported(arguments.output, arguments.model)


def _manifest(folder: str) -> Any:
    return json.loads((user_path("output", folder) / "manifest.json").read_bytes())


def say_exported(folder: str, model: str | None) -> None:
    manifest, also = _manifest(folder), "" if model is None else f"{model} and "
    output.say(
        f"Exported {also}{len(manifest['kernels'])} kernels for {manifest['device']} ({manifest['arch']}) to {folder}"
    )


def report(arguments: argparse.Namespace) -> int:
    table = read_records(arguments.records)
    if (imported := table.equals("kind", IMPORTED)).any():  # the page counts runs, and dates the last
        table = table.take(np.flatnonzero(~imported))
    found = comparing.compare(table, read_records(arguments.against) if arguments.against else None)
    baseline = Path(arguments.against).name if arguments.against else "earlier runs"
    sources = [user_path("records", path) for path in (arguments.records, arguments.against) if path]
    html = render_page(Path(arguments.records).name, table, found, baseline)
    write_page(user_path("output", arguments.output), html, sources)

    slower = comparing.regressions(found.changes, arguments.fail_on_regression or 0)
    if arguments.json:
        output.print_json(
            {
                "output": arguments.output,
                "changes": [c.to_dict() for c in found.changes],
                "regressions": [c.name for c in slower],
                "unjudged": [task._asdict() for task in found.unjudged],
            }
        )
    else:
        output.say(f"Wrote {arguments.output}, with {len(found.changes)} comparisons against {baseline}.")
        for task in found.unjudged if arguments.fail_on_regression is not None else ():
            output.say(f"Not judged: {task.name} on {task.device}, as {task.reason}")
        _print_changes("Slower", slower)
        if slower and not arguments.against:
            output.say(f"To take these times as the new baseline: gputune accept {shlex.quote(arguments.records)}")
    return REGRESSION if slower and arguments.fail_on_regression is not None else 0


def accept(arguments: argparse.Namespace) -> None:
    accepted = comparing.accept(arguments.records, arguments.names, arguments.gpu)
    if arguments.json:
        output.print_json({"accepted": [change.to_dict() for change in accepted]})
    elif accepted:
        _print_changes("Accepted", accepted)
    else:
        output.say("There is no regression to accept.")


def _print_changes(label: str, changes: Sequence[comparing.Change]) -> None:
    for change in changes:
        now = "fails" if change.after is None else duration(change.after)
        output.say(
            f"{label}: {'the network ' * (change.kind == 'network')}{change.name} on {change.place}, "
            f"{duration(change.before)} before and now {now} ({change.evidence})"
        )


def _percent(text: str) -> float:
    value = float(text.removesuffix("%"))
    if not 0 <= value < math.inf:
        raise ValueError(f"{text!r} is not a percentage of 0 or more")
    return value
