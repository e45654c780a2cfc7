"""The commands `tune` and `tasks`."""

import argparse
from dataclasses import asdict
from typing import Any

import gputune
from gputune.cli import options, output
from gputune.cli.progress import ProgressDisplay
from gputune.cli.records import say_exported
from gputune.core.errors import Error, InputError
from gputune.core.target import find_target
from gputune.frontend import source_kind
from gputune.templates.ops import describe_workload
from gputune.tuner.task import Task, tunable_of


def add_commands(commands: Any) -> None:
    parser = options.command(commands, "tune", "find the fastest kernel for each layer", tune)
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=options.SOURCE_HELP)
    parser.add_argument("--records", default=options.DEFAULT_RECORDS, help="the record file (default %(default)s)")
    parser.add_argument(
        "--export", metavar="DIR", help="then export the winners there, with the ONNX model if it is one"
    )
    parser.add_argument(
        "--trials", type=int, help="the total, with those in the records (default 128 a task; 8 offline)"
    )
    parser.add_argument(
        "--time", type=options.parsed_by(options.parse_duration), help="such as 6h; alone, it lifts the cap on trials"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--strategy", default="evolutionary", help="evolutionary (default), replay-func or replay-trace"
    )
    parser.add_argument("--scheduler", default="gradient", help="gradient (default) or round-robin")
    parser.add_argument(
        "--warm-start",
        action="append",
        default=[],
        metavar="RECORDS",
        help="other records, a Kernel Tuner cache or T4 results to learn from; may be repeated",
    )
    parser.add_argument("--early-stopping", type=int, metavar="N", help="stop after N trials with no gain in the total")
    parser.add_argument(
        "--task-early-stopping", type=int, metavar="N", help="stop a task after N of its trials with no gain"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="log why each round goes where it does")
    options.add_runner_options(parser)
    options.add_source_options(parser)

    parser = options.command(commands, "tasks", "list a network's tasks, and what is not tuned", list_tasks)
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=options.SOURCE_HELP)
    options.add_source_options(parser)


def tune(arguments: argparse.Namespace) -> None:
    exporting = None if arguments.export is None else _export_options(arguments)
    tasks = options.load_sources(arguments.sources, arguments)
    passed = (
        "records",
        "trials",
        "seed",
        "strategy",
        "scheduler",
        "warm_start",
        "early_stopping",
        "task_early_stopping",
    )
    settings = {name: getattr(arguments, name) for name in passed} | options.runner_options(arguments)
    display = ProgressDisplay()
    try:
        result = gputune.tune(tasks, time_limit=arguments.time, callback=display, **settings)
    finally:
        display.close()
        if (last := display.result) and arguments.json:
            output.print_json(
                asdict(last)
                | {"total_seconds": last.total_seconds, "left_out": last.left_out, "untuned": tasks.untuned}
            )
        elif last:
            output.print_results(last.tasks)
            output.print_untuned(tasks.untuned)
    if result.total_seconds is None and any(task.dropped or task.trials for task in result.tasks):
        raise Error("no task has a working kernel")
    if exporting is not None:
        gputune.export(arguments.records, arguments.export, device=result.tasks[0].device, for_tasks=tasks, **exporting)
        if not arguments.json:
            say_exported(arguments.export, exporting.get("model"))


def _export_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """What would stop the export is refused before the tuning."""
    from gputune.exports.exporting import checked_destination

    checked_destination(arguments.export, arguments.records)
    models = [source for source in arguments.sources if source_kind(source) == "onnx"]
    if len(models) > 1:
        raise InputError(f"an export holds one model, but --export is given with {' and '.join(models)}")
    if not models:
        return {}
    from gputune.library.planning import OnnxNetwork, Options

    given = options.model_options(arguments)
    OnnxNetwork(models[0], Options({}, None), arguments.cache_length, shapes=given["shapes"])
    return {"model": models[0], **given}


def list_tasks(arguments: argparse.Namespace) -> None:
    tasks = options.load_sources(arguments.sources, arguments)
    tunables = [tunable_of(task.workload, find_target(None)) if isinstance(task, Task) else None for task in tasks]
    rows: list[dict[str, Any]] = [
        {
            "name": task.name,
            "layers": getattr(task, "layers", (task.name,)),
            "count": task.count,
            "workload": tunable.identity if tunable else {"op": "function", "name": task.name},
            "flops": tunable.flops if tunable else 0,
        }
        for task, tunable in zip(tasks, tunables, strict=True)
    ]
    if arguments.json:
        return output.print_json({"tasks": rows, "untuned": tasks.untuned})
    output.print_table(
        ("layer", "workload", ">count", ">MFLOP"),
        ((row["name"], describe_workload(row["workload"]), row["count"], f"{row['flops'] / 1e6:.1f}") for row in rows),
    )
    flops = sum(row["count"] * row["flops"] for row in rows)
    output.say(f"{len(tasks)} tasks for {sum(task.count for task in tasks)} layers, {flops / 1e9:.2f} GFLOP in all.")
    return output.print_untuned(tasks.untuned)
