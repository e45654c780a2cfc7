"""The command `plan-checkpoints`."""

import argparse
import itertools
from dataclasses import asdict
from typing import Any

from gputune.cli import options, output
from gputune.core.files import typed_path
from gputune.core.wording import duration
from gputune.rotor.chain_file import parse_bytes, read_chain
from gputune.rotor.plan import plan_checkpoints

TRADE_OFF_ROWS = 12
ACTIONS = {
    "forward_all": "forward, keeping everything",
    "forward_keep": "forward from a checkpoint",
    "forward_drop": "forward, keeping nothing",
    "backward": "backward",
}


def add_commands(commands: Any) -> None:
    size = options.parsed_by(parse_bytes)
    parser = options.command(commands, "plan-checkpoints", "plan activation checkpoints under a memory budget", plan)
    parser.add_argument(
        "chain", metavar="CHAIN.csv", help="a stage in each row: forward, backward, output_bytes, saved_bytes"
    )
    parser.add_argument(
        "--budget", required=True, type=size, help="memory for activations and their gradients, such as 14GiB"
    )
    parser.add_argument("--input-bytes", type=size, default=0, help="the size of the chain's input (default 0)")
    parser.add_argument("--slots", type=int, default=500, help="how finely memory is divided (default %(default)s)")
    parser.add_argument("--solver", default="auto", help="auto (default), c or python")


def plan(arguments: argparse.Namespace) -> None:
    stages, names = read_chain(typed_path("the chain", arguments.chain))
    found = plan_checkpoints(stages, arguments.input_bytes, arguments.budget, arguments.solver, arguments.slots)
    if arguments.json:
        return output.print_json(asdict(found) | {"steps": [step._asdict() for step in found.steps], "stages": names})
    least = sum(stage.forward + stage.backward for stage in stages)

    def extra(seconds: float) -> str:
        return f"+{max(0, seconds / least - 1) if least else 0:.1%}"

    output.say(
        f"Plan: {duration(found.seconds)} ({extra(found.seconds)} for recomputing), "
        f"with a peak of {_size(found.peak_bytes)}."
    )
    for action, run in itertools.groupby(found.steps, key=lambda step: step.action):
        output.say(f"  {ACTIONS[action]}: {', '.join(names[step.stage] for step in run)}")
    output.say("Time against memory:")
    points = found.trade_off
    shown = sorted({round(row * (len(points) - 1) / (TRADE_OFF_ROWS - 1)) for row in range(TRADE_OFF_ROWS)})
    return output.print_table(
        (">peak", ">time", ">extra"),
        ((_size(points[i][0]), duration(points[i][1]), extra(points[i][1])) for i in shown),
    )


def _size(count: int) -> str:
    power = min(4, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.2f} {'KMGT'[power - 1]}iB" if power else f"{count} B"
