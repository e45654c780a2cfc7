"""The command line. Exit status: 0 done, 1 the run failed, 2 bad input, 3 a regression was found."""

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

from gputune import __version__
from gputune.cli import checkpoints, doctor, kernels, records, tuning
from gputune.cli.progress import LogLines
from gputune.core.errors import Error, InputError
from gputune.core.wording import printable


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gputune", description="Tunes CUDA kernels for a network's layers.")
    parser.add_argument("--version", action="version", version=f"gputune {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in (tuning, records, kernels, doctor, checkpoints):
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # under cron, the locale may be ASCII
    arguments = build_parser().parse_args(argv)
    log, handler = logging.getLogger("gputune"), LogLines()
    log.addHandler(handler)
    log.setLevel(logging.INFO if getattr(arguments, "verbose", False) else logging.WARNING)
    # Both signals stop the run and save, also where a shell started it in the background with Ctrl-C ignored.
    previous = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        status = int(arguments.run(arguments) or 0)
        sys.stdout.flush()
        return status
    except Error as error:
        print("gputune: " + "\n".join(map(printable, str(error).splitlines())), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("gputune: interrupted", file=sys.stderr)
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        return 1
    finally:
        log.removeHandler(handler)
        for number, action in previous.items():
            signal.signal(number, action)
