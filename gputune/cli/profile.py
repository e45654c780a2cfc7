"""The command `profile`."""

import argparse
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gputune
from gputune.cli import options, output
from gputune.core.errors import InputError, whole_number
from gputune.core.files import user_path
from gputune.core.trial import ESTIMATED, MEASURED
from gputune.core.wording import describe_config, duration

if TYPE_CHECKING:
    from gputune.tools.profile.differences import Difference
    from gputune.tools.profile.subject import Subject

DIFFERS = 3
SETTLED = ("records", "dtype", "precision", "weight_bits", "group", "cache_length")  # in an export


def add_commands(commands: Any) -> None:
    parser = options.command(commands, "profile", "time a model layer by layer, under its own node names", profile)
    parser.add_argument("source", metavar="MODEL", help="an .onnx file, or an export that was made with a model")
    parser.add_argument("--records", help=f"for an ONNX file (default {options.DEFAULT_RECORDS}, if it exists)")
    parser.add_argument(
        "--compare", action="store_true", help="name the first node that differs from ONNX Runtime, and exit with 3"
    )
    parser.add_argument("--model", metavar="FILE.onnx", help="to compare an export: the file that it was made from")
    parser.add_argument("--tolerance", type=float, help="the relative error that counts (default: by the dtype)")
    parser.add_argument("--seed", type=int, default=0, help="for the inputs that --sample does not give (default 0)")
    parser.add_argument("--runner", default="auto", help="auto (default), cuda or offline")
    options.add_target_option(parser, "the GPU to estimate for offline, or to insist on")
    options.add_source_options(parser)


def profile(arguments: argparse.Namespace) -> int:
    from gputune.frontend.onnx.model import OnnxModel
    from gputune.tools.profile import times
    from gputune.tools.profile.differences import differences
    from gputune.tools.profile.subject import Run

    _refuse_idle(arguments, is_export := user_path("the model", arguments.source).is_dir())
    given = (options.model_options(arguments)["samples"] or [{}])[0]
    subject = _subject(arguments, is_export, dict(arguments.shapes or ()) | {k: v.shape for k, v in given.items()})
    gpu, found, whole = subject.loader.gpu, None, None
    inputs = subject.inputs(given, whole_number("--seed", arguments.seed, 0))
    run = Run(subject, inputs) if gpu or arguments.compare else None
    if run and arguments.compare:
        model = OnnxModel(arguments.model or arguments.source, subject.plan.cache and subject.plan.cache.length)
        found = list(differences(subject, run, model, inputs, arguments.tolerance))
    if run and gpu:
        seconds, whole = times.measured(gpu, run)
    else:
        seconds = [times.estimated(subject, *step) for step in subject.steps()]
    first = next((each for each in found or () if each.is_wrong), None)
    report = {
        "device": gpu.info.name if gpu else subject.loader.catalog.target.name,
        "evidence": MEASURED if gpu else ESTIMATED,
        "shapes": {name: array.shape for name, array in inputs.items()},
        "steps": _rows(subject, seconds, found),
        "total_seconds": sum(seconds),
        "run_seconds": whole,
    }
    if arguments.json:
        verdict = {"first_difference": first and first._asdict() | {"error": _finite(first.error)}}
        output.print_json(report if found is None else report | verdict)
    else:
        _print_times(report, arguments.compare)
        if found is not None:
            _print_verdict(found, first, "the GPU" if gpu else "the CPU")
    return DIFFERS if first else 0


def _refuse_idle(arguments: argparse.Namespace, is_export: bool) -> None:
    reasons = dict.fromkeys(("batch", "layout", "sequence", "fused"), "is for a built-in network")
    if is_export:
        reasons |= dict.fromkeys(SETTLED, "was settled when the model was exported")
    if not (is_export and arguments.compare):
        reasons["model"] = "is for --compare with an export"
    if not arguments.compare:
        reasons["tolerance"] = "is for --compare"
    for name, reason in reasons.items():
        if getattr(arguments, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} {reason}")
    if is_export and arguments.compare and arguments.model is None:
        raise InputError("to compare an export, give the file that it was made from, as in --model net.onnx")
    if not 0 <= (arguments.tolerance or 0) < math.inf:
        raise InputError(f"--tolerance must be 0 or more, not {arguments.tolerance}")


def _subject(arguments: argparse.Namespace, is_export: bool, shapes: Mapping[str, Sequence[int]]) -> "Subject":
    from gputune.library.planning import OnnxNetwork, Options
    from gputune.tools.profile.subject import Subject

    if is_export:
        library = gputune.load(arguments.source, arguments.runner, arguments.target)
        if not library._plans:
            raise InputError(f"{arguments.source} was exported without --model; `gputune bench` times single kernels")
        return Subject.of_export(library._loader, library._plans[0], shapes)
    records = arguments.records or (options.DEFAULT_RECORDS if Path(options.DEFAULT_RECORDS).exists() else None)
    loader, given = gputune.load(records, arguments.runner, arguments.target)._loader, options.model_options(arguments)
    chosen = Options.checked(given["precision"], given["weight_bits"], given["group"])
    samples = given["samples"] if given["dtype"] not in (None, "float32") else None
    network = OnnxNetwork(arguments.source, chosen, given["cache_length"], given["dtype"], samples, given["shapes"])
    return Subject.of_file(loader, network, shapes, runs=bool(loader.gpu or arguments.compare))


def _rows(subject: "Subject", seconds: Sequence[float], found: "Sequence[Difference] | None") -> list[dict[str, Any]]:
    rows, total = [], sum(seconds)
    for number, ((call, origin), own) in enumerate(zip(subject.steps(), seconds, strict=True)):
        choice, errors = subject.choices.get(call.kernel), [each.error for each in found or () if each.step == number]
        row = {"nodes": origin.nodes, "op": choice.workload.op if choice else "generated", "seconds": own}
        row |= {"share": own / total, "launches": len(subject.plan.running(call))}
        row |= {"tuned": choice and choice.is_tuned, "config": choice and choice.config}
        rows.append(row if found is None else row | {"error": _finite(max(errors)) if errors else None})
    return rows


def _finite(error: float) -> float | str:
    """JSON has no infinity."""
    return error if math.isfinite(error) else "inf"


def _print_times(report: Mapping[str, Any], with_errors: bool) -> None:
    is_measured, device = report["evidence"] == MEASURED, report["device"]
    shapes = ", ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in report["shapes"].items())
    output.say(f"Device: {device}. Inputs: {shapes or 'none'}.")
    output.print_table(
        (">step", ">time" if is_measured else ">estimate", ">share", *[">error"] * with_errors, "kernel", "nodes"),
        (
            (
                *(number, duration(row["seconds"]), f"{row['share']:.1%}"),
                *["-" if row.get("error") is None else f"{float(row['error']):.1e}"] * with_errors,
                row["op"] + {None: "", False: " (untuned)", True: f" {describe_config(row['config'])}"}[row["tuned"]],
                ", ".join(row["nodes"]),
            )
            for number, row in enumerate(report["steps"])
        ),
    )
    output.say(f"Total: {duration(report['total_seconds'])} ({report['evidence']}).")
    if is_measured:
        output.say(f"Each step was timed alone, with a warm L2. A whole run takes {duration(report['run_seconds'])}.")
    else:
        output.say("These times are estimates from an analytic model, not measurements.")


def _print_verdict(found: "Sequence[Difference]", first: "Difference | None", place: str) -> None:
    if first is None:
        output.say(
            f"On {place}, all {len({each.value for each in found})} values that were compared match ONNX Runtime's."
        )
        return
    step = "" if first.step is None else f", in step {first.step}"
    output.say(
        f"On {place}, the first node that differs from ONNX Runtime is {first.node!r}{step}: "
        f"{first.value!r} has an error of {first.error:.2g}, where {first.tolerance:.2g} is allowed."
    )
    if others := [name for name in first.suspects if name != first.node]:
        output.say(
            f"The cause may also be in nodes whose results cannot be seen apart: {', '.join(map(repr, others))}."
        )
