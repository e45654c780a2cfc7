"""The command line. Exit status: 0 done, 1 the run failed, 2 bad input, 3 a regression or a difference was found."""

import argparse
import logging
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout

from gputune import __version__
from gputune.cli import checkpoints, doctor, kernels, profile, records, tuning
from gputune.cli.progress import LogLines
from gputune.cli.streams import GuardedStream
from gputune.core.errors import Error, InputError
from gputune.core.wording import printable


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gputune", description="Tunes CUDA kernels for a network's layers.")
    parser.add_argument("--version", action="version", version=f"gputune {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in (tuning, records, kernels, profile, doctor, checkpoints):
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    results, messages = GuardedStream(sys.stdout, 1), GuardedStream(sys.stderr, 2)
    with redirect_stdout(results), redirect_stderr(messages):
        try:
            status = _run(build_parser().parse_args(argv))
        except SystemExit as stop:  # after --help or a usage error
            status = int(stop.code or 0)
        results.flush()
        if results.error and not isinstance(results.error, BrokenPipeError):  # `head` has read all that it wants
            print(f"gputune: cannot write to standard output: {results.error.strerror}", file=sys.stderr)
        messages.flush()
    return status or int(bool(results.error or messages.error))


def _run(arguments: argparse.Namespace) -> int:
    log, handler = logging.getLogger("gputune"), LogLines()
    log.addHandler(handler)
    log.setLevel(logging.INFO if getattr(arguments, "verbose", False) else logging.WARNING)
    # Both signals stop the run and save, also where a shell started it in the background with Ctrl-C ignored.
    previous = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        return int(arguments.run(arguments) or 0)
    except Error as error:
        print("gputune: " + "\n".join(map(printable, str(error).splitlines())), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("gputune: interrupted", file=sys.stderr)
        return 1
    except MemoryError as error:
        print(f"gputune: out of memory. {error}".strip(), file=sys.stderr)
        return 1
    finally:
        log.removeHandler(handler)
        for number, action in previous.items():
            signal.signal(number, action)
