"""The commands that look at kernels: `bench` and `inspect`."""

import argparse
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gputune.cli import options, output
from gputune.cli.progress import note
from gputune.core.errors import InputError
from gputune.core.target import Target, find_target
from gputune.core.trial import DEFAULT, ESTIMATED
from gputune.core.wording import duration
from gputune.core.workload import Workload
from gputune.library.entry import Entry
from gputune.runner.options import RunnerOptions
from gputune.store.file import read_records
from gputune.store.series import all_series, best_series, on_one_device
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.ops import describe_workload
from gputune.templates.tunable import Tunable
from gputune.templates.user import UserKernel
from gputune.tools import bench as benching
from gputune.tools.inspection import inspect_kernel
from gputune.tuner.task import FunctionTask, Task, pieces_of, tunable_of

RECORDS_HELP = f"where the winners are (default {options.DEFAULT_RECORDS}, if it exists)"


def add_commands(commands: Any) -> None:
    parser = options.command(commands, "bench", "time tuned, default and vendor kernels side by side", bench)
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=options.SOURCE_HELP)
    parser.add_argument("--records", help=RECORDS_HELP + "; the vendor's times are added to it")
    options.add_runner_options(parser)
    options.add_source_options(parser)

    parser = options.command(
        commands, "inspect", "show a kernel's resources, access patterns and instructions", inspect
    )
    parser.add_argument("sources", nargs=1, metavar="SOURCE", help=options.SOURCE_HELP)
    parser.add_argument("--layer", help="a layer's or a piece's name, or a task's number from 1 (default: all)")
    parser.add_argument("--records", help=RECORDS_HELP)
    parser.add_argument(
        "--config",
        type=options.parsed_by(json.loads),
        metavar="JSON",
        help="knobs to change in the best or default config",
    )
    parser.add_argument("--source", action="store_true", help="also print the CUDA source")
    options.add_device_options(parser)
    options.add_source_options(parser)


def _records(arguments: argparse.Namespace) -> str | None:
    if arguments.records:
        read_records(arguments.records)  # a mistyped path is an error, and not a new file
        return str(arguments.records)
    return options.DEFAULT_RECORDS if Path(options.DEFAULT_RECORDS).exists() else None


def bench(arguments: argparse.Namespace) -> int:
    given, rows = options.load_sources(arguments.sources, arguments), []
    tasks = [task for task in given if isinstance(task, Task) and isinstance(task.workload, Workload)]
    if not given:
        raise InputError("there are no tasks to time")
    if len(tasks) < len(given):
        note(f"{len(given) - len(tasks)} tasks have no vendor's call, and are left out; `tune` times your own tasks.")
    if not tasks:  # a nightly script goes on to its report
        if arguments.json:
            output.print_json({"tasks": [], "total": dict.fromkeys(benching.COLUMNS), "device": None, "evidence": None})
        return 0
    pieces = sum(len(pieces_of(task)) for task in tasks)
    for row in benching.bench(tasks, _records(arguments), RunnerOptions(**options.runner_options(arguments))):
        rows.append(row)
        note(f"{len(rows)}/{pieces} {row.name}")
    totals = benching.totals(rows)
    status = int(totals["default"] is None)
    if arguments.json:
        output.print_json(
            {"tasks": list(map(asdict, rows)), "total": totals, "device": rows[0].device, "evidence": rows[0].evidence}
        )
        return status

    def cells(times: Mapping[str, Any]) -> list[str]:
        ours = times["tuned"] or times["default"]
        return [
            *(duration(times[column]) for column in benching.COLUMNS),
            *(f"{times[theirs] / ours:.2f}×" if times[theirs] and ours else "-" for theirs in ("vendor", "stock")),
        ]

    output.say(f"Device: {rows[0].device} ({rows[0].evidence})")
    # A name alone would not tell a layer's batch sizes or dtypes apart.
    uses = Counter(row.name for row in rows)
    names = [row.name if uses[row.name] == 1 else f"{row.name}: {describe_workload(row.workload)}" for row in rows]
    lines = [[name, row.count, *cells(asdict(row)), row.note] for name, row in zip(names, rows, strict=True)]
    output.print_table(
        ("layer", ">count", *(f">{column}" for column in benching.COLUMNS), ">speed-up", ">over stock", "note"),
        [*lines, ["total", "", *cells(totals), ""]],
    )
    if not all(row.in_total for row in rows):
        output.say("In the total, a layer with a range counts with its last piece.")
    if untuned := sum(row.tuned is None for row in rows):
        output.say(f"{untuned} tasks are untuned, and count with their default kernels.")
    if rows[0].evidence == ESTIMATED:
        output.say("These times are estimates, not measurements. Comparing with cuDNN and cuBLAS needs a GPU.")
    return status


def inspect(arguments: argparse.Namespace) -> None:
    tasks = [task for task in options.load_sources(arguments.sources, arguments) if isinstance(task, Task)]
    if not tasks:
        raise InputError("there are no tasks to inspect")
    chosen = [piece for task in tasks for piece in pieces_of(task)]
    if arguments.layer is not None:
        named = [piece for piece in chosen if piece.name == arguments.layer and piece not in tasks]
        chosen = named or pieces_of(_task_named(arguments.layer, tasks))
    entries, target = _winners(arguments)
    reports = [_inspect_task(task, entries, target, arguments.config) for task in chosen]
    if arguments.json:
        return output.print_json({"target": target.name, "tasks": reports})
    for report in reports:
        _print_inspection(report, target)
        if arguments.source:
            print(report["source"])
    return None


def _task_named(layer: str, tasks: list[Task]) -> Task:
    numbered = dict(enumerate(tasks, 1))
    found = [number for number, task in numbered.items() if layer in task.layers]
    found = found or [number for number in numbered if str(number) == layer]
    if not found:
        raise InputError(f"there is no layer {layer!r}; `gputune tasks` lists them")
    if len(found) > 1:
        identities = {
            number: tunable_of(numbered[number].workload, find_target(None)).identity for number in found[:10]
        }
        choices = "".join(f"\n  --layer {number}: {describe_workload(one)}" for number, one in identities.items())
        raise InputError(f"{len(found)} different workloads have the layer name {layer!r}; choose by number:{choices}")
    return numbered[found[0]]


def _winners(arguments: argparse.Namespace) -> tuple[list[Entry], Target]:
    path = _records(arguments)
    series = [one for one in all_series(read_records(path)) if one.is_kernel] if path else []
    if not arguments.device and not any(arguments.target in (None, one.latest.target) for one in series):
        return [], find_target(arguments.target)
    series = best_series(on_one_device(series, arguments.device, arguments.target), by=("workload",))
    return [Entry.of_series(one) for one in series if one.winner], series[0].target


def _inspect_task(task: Task | FunctionTask, entries: list[Entry], target: Target, changes: Any) -> dict[str, Any]:
    assert isinstance(task, Task)
    operator = tunable_of(task.workload, target)
    stored = (e for e in entries if e.workload == operator.identity)
    current = (e for e in stored if not isinstance(operator, UserKernel) or operator.renders(e.config, e.kernel))
    entry = next(current, None) or Entry.untuned(operator, task.layers, "")
    config, kernel, evidence, seconds = entry.config, entry.kernel, entry.evidence, entry.seconds
    if changes is not None:
        config = _changed(operator, config, changes)
        kernel, evidence, seconds = operator.render(config), ESTIMATED, operator.estimate(config)
    today = operator.default() if isinstance(operator, BuiltInKernel) and operator.problem(config) else config
    return {
        "name": task.name,
        "workload": operator.identity,
        "config": config,
        "evidence": evidence,
        "seconds": seconds,
        "roofline": operator.roofline(),
        "launches": inspect_kernel(kernel, target, operator.work(today), kernel == operator.render(today)),
        "source": kernel.source,
    }


def _changed(operator: Tunable, config: dict[str, Any], changes: Any) -> dict[str, Any]:
    """A change of variant starts from that variant's best estimate."""
    if not isinstance(changes, dict):
        raise InputError('--config must be a JSON object, such as {"split_k": 2}')
    if not isinstance(operator, BuiltInKernel):
        if config | changes not in operator.space():
            raise InputError(f"--config gives {config | changes}, which is not in the space of {operator.name}")
        return config | changes
    name = changes.get("variant", config["variant"])
    if name != config["variant"] and name in list(operator.variants):
        config = min(operator.variants[name].configs(), key=operator.estimate, default={})
    config = config | changes
    if problem := operator.problem(config):
        raise InputError(f"--config does not suit {operator.workload.describe()}: {problem}")
    return config


def _print_inspection(report: Mapping[str, Any], target: Target) -> None:
    say = output.say
    say(f"{report['name']}: {describe_workload(report['workload'])}")
    say(f"  config: {json.dumps(report['config'])}")
    time = "untuned" if report["evidence"] == DEFAULT else f"{duration(report['seconds'])} ({report['evidence']})"
    say(f"  time: {time}; roofline on {target.name}: {duration(report['roofline'])}")
    for launch in report["launches"]:
        say(
            f"  {launch['entry']}{' (once)' if launch['once'] else ''}: grid {list(launch['grid'])}, "
            f"block {list(launch['block'])}"
        )
        say(
            f"    {launch['registers']} registers, {launch['spill_bytes']} bytes of spills, "
            f"{launch['shared_bytes']} bytes of shared memory"
        )
        say(
            f"    occupancy {launch['occupancy']:.0%} ({launch['resident_warps']} warps on an SM), "
            f"{launch['waves']:.2f} waves"
        )
        if traffic := launch["traffic"]:
            requests = max(1, traffic["global_requests"])
            say(
                "    one block on the CPU: "
                f"{traffic['bank_conflicts']} bank conflicts in {traffic['shared_requests']} shared requests; "
                f"{traffic['global_sectors'] / requests:.1f} sectors a global request (at best "
                f"{traffic['fewest_sectors'] / requests:.1f})"
            )
        if loop := launch["main_loop"]:
            mix = ", ".join(f"{opcode} {count / loop['length']:.1%}" for opcode, count in list(loop["mix"].items())[:6])
            say(f"    main loop: {loop['length']} instructions; {mix}")
            if loop["prefetch_distance"] is not None:
                say(f"    {loop['prefetch_distance']:g} multiply-adds between a global load and the next shared store")
    for text in dict.fromkeys(text for launch in report["launches"] for text in launch["notes"]):
        say(f"  not shown: {text}")
