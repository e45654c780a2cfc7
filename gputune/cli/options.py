"""Options that several commands share."""

import argparse
import itertools
import math
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from numpy.lib.npyio import NpzFile

from gputune.core.dtype import DTYPES, FLOAT32, OPERAND_TYPES
from gputune.core.errors import InputError
from gputune.core.files import user_path
from gputune.core.quantization import BITS, GROUP
from gputune.core.ranges import Range
from gputune.core.target import TARGETS
from gputune.frontend import source_options, source_tasks
from gputune.frontend.layers.cells import integers
from gputune.frontend.layers.columns import parse_dtype, parse_layout
from gputune.frontend.layers.networks import NETWORKS
from gputune.frontend.option_checks import refuse_contrary, refuse_idle
from gputune.tuner.task import TaskList

T = TypeVar("T")

DEFAULT_RECORDS = "records/mine.h5"
SOURCE_HELP = (
    f"a built-in network ({', '.join(NETWORKS)}), a .csv layer list, an .onnx model, a .py file of tasks "
    "or a T1 .json problem"
)
UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
LISTED_OPTIONS = ("batch", "dtype", "layout", "sequence")
SINGLE_OPTIONS = ("precision", "weight_bits", "group", "fused", "cache_length")
FLAGS = {"shapes": "shape", "samples": "sample"}
MODEL_OPTIONS = ("precision", "weight_bits", "group", "cache_length")
MAX_COMBINATIONS = 256


class _Store(argparse.Action):
    """Stores a flag's value. Repeated, a flag that takes a list adds to it, and any other must say the same again."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        given = vars(namespace).setdefault("flags_given", set())
        if self.dest in given and (earlier := getattr(namespace, self.dest)) != values:
            if self.dest not in (*LISTED_OPTIONS, "devices"):
                raise argparse.ArgumentError(self, "it takes one value, but is given twice with different ones")
            values = type(values)(dict.fromkeys((*earlier, *values)))
        given.add(self.dest)
        setattr(namespace, self.dest, values)


def command(
    commands: Any, name: str, summary: str, run: Callable[[argparse.Namespace], int | None]
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.register("action", None, _Store)
    parser.add_argument("--json", action="store_true", help="print one JSON object on standard output")
    parser.set_defaults(run=run)
    return parser


def parsed_by(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Has argparse show the parser's own message."""

    def wrapper(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return wrapper


def _several(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    """Distinct values, with commas between."""
    return parsed_by(lambda text: list(dict.fromkeys(parse(part.strip()) for part in text.split(","))))


def _sizes(text: str) -> list[int]:
    if re.search(r",0\d\d", text):
        raise ValueError(f"{text!r} looks like thousands, but a comma parts two values")
    try:
        ends = [list(map(int, part.split("..", 1))) for part in text.split(",")]
    except ValueError as error:
        raise ValueError(f"{text!r} is not a whole number, a range such as 1..8, or several such as 1,8") from error
    return list(dict.fromkeys(Range(*each) if len(each) > 1 else each[0] for each in ends))


def parse_duration(text: str) -> float:
    amount = r"\d+(?:\.\d+)?"
    if re.fullmatch(amount, text):
        return float(text)
    if not re.fullmatch(rf"(?:{amount}(?:s|m|min|h|d))+", text.lower()):
        raise ValueError(f"{text!r} is not a duration such as 90s, 20m, 6h or 1h30m")
    return sum(float(number) * UNIT_SECONDS[unit] for number, unit in re.findall(rf"({amount})([smhd])", text.lower()))


def parse_named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, shape = text.rpartition("=")
    if not name:
        raise ValueError(f"{text!r} is not of the form NAME=1x3x224x224")
    return name, integers(shape, ranges=True)


def _read_sample(path: str) -> dict[str, Any]:
    try:
        with user_path("the sample", path).open("rb") as file, NpzFile(file) as arrays:
            return dict(arrays)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # zipfile, zlib and NumPy each have their own
        raise InputError(f"{path} is not what numpy.savez(path, NAME=array, ...) writes: {error}") from error


def add_source_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "sources",
        "--batch, --dtype, --layout and --sequence take lists, such as 1,8, and give every combination. "
        "A size in --batch, --sequence or --shape may be a range, such as 1..512.",
    )
    group.add_argument("--batch", type=parsed_by(_sizes), help="of a built-in network (default 1)")
    group.add_argument(
        "--dtype",
        type=_several(parse_dtype),
        help=f"of a built-in network, or to run a float32 ONNX model in: {', '.join(DTYPES)} (default float32)",
    )
    group.add_argument(
        "--precision",
        type=str.lower,
        choices=list(OPERAND_TYPES),
        help="puts float32 products on tensor cores: tf32 rounds them, and split keeps float32's accuracy",
    )
    group.add_argument(
        "--layout", type=_several(parse_layout), help="of a built-in image network: NCHW (default) or NHWC"
    )
    group.add_argument(
        "--sequence", type=parsed_by(_sizes), help="a built-in transformer's sequence length (default 128)"
    )
    group.add_argument(
        "--fused", action="store_true", default=None, help="gives bert_base its attention, norms and joined projections"
    )
    group.add_argument("--weight-bits", type=int, choices=BITS, help="quantizes the weights of dense layers")
    group.add_argument("--group", type=int, help=f"how many quantized weights share a scale (default {GROUP})")
    group.add_argument(
        "--shape",
        dest="shapes",
        action="append",
        type=parsed_by(parse_named_shape),
        metavar="NAME=1x3x224x224",
        help="the shape of an ONNX model's input; may be repeated",
    )
    group.add_argument(
        "--sample",
        dest="samples",
        action="append",
        metavar="FILE.npz",
        help="inputs of an ONNX model, by name: with --dtype, layers that overflow on them stay in float32, "
        "and the error is printed; may be repeated",
    )
    group.add_argument(
        "--cache-length", type=int, metavar="TOKENS", help="keeps an ONNX decoder's keys and values on the GPU"
    )


def add_target_option(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--target", type=str.lower, help=f"{purpose}: {', '.join(TARGETS)}")


def add_device_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="among several in the records: the GPU's name, as `show` gives it")
    add_target_option(parser, "among several in the records")


def add_runner_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("runner")
    group.add_argument("--runner", default="auto", help="auto (default), cuda or offline")
    add_target_option(parser, "the GPU to estimate for offline (default v100), or to insist on")
    group.add_argument(
        "--devices", type=parsed_by(integers), metavar="0,1", help="the GPUs to use (default: all that are visible)"
    )
    group.add_argument("--cache", default="cold", help="cold (default) rotates buffers past L2; warm reuses them")
    group.add_argument(
        "--timeout", type=parsed_by(parse_duration), default=10.0, help="for one run of a candidate (default 10s)"
    )
    group.add_argument("--cluster", metavar="ADDRESS", help="a Dask scheduler to send the work to")
    group.add_argument("--priority", type=int, default=0, help="on a cluster, higher goes first (default 0)")


def runner_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        name: getattr(arguments, name)
        for name in ("runner", "target", "devices", "cache", "timeout", "cluster", "priority")
    }


def load_sources(sources: Sequence[str], arguments: argparse.Namespace, used: Container[str] = ()) -> TaskList:
    """Each option goes to the sources that it applies to, and must apply to some unless it is `used` elsewhere."""
    given = {name: getattr(arguments, name) for name in (*LISTED_OPTIONS, *SINGLE_OPTIONS)}
    given = {name: value for name, value in (given | _inputs(arguments)).items() if value is not None}
    for name in given:
        if name not in used and not any(name in source_options(source) for source in sources):
            flag = FLAGS.get(name, name.replace("_", "-"))
            raise InputError(f"--{flag} does not apply to {', '.join(sources) or 'this command without --for'}")
    for name, shape in arguments.shapes or ():
        if shape != given["shapes"][name]:
            raise InputError(f"--shape gives {name} two shapes; give one, with ranges such as 1..8 where it varies")
    lists, meant = [], {name: value for name, value in given.items() if name not in used}
    for source in sources:
        for options in _combinations(source, given):
            lists.append(source_tasks(source, options))
        passed_over = {name: value for name, value in meant.items() if name not in source_options(source)}
        refuse_contrary(source, lists[-1], passed_over)
    tasks = TaskList(
        (task for tasks in lists for task in tasks), dict.fromkeys(note for tasks in lists for note in tasks.untuned)
    )
    refuse_idle(", ".join(sources), tasks, meant)
    return tasks


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `export` that go with a model."""
    dtype, *others = arguments.dtype or [None]
    if others:
        raise InputError("an exported model has one dtype, but --dtype lists several")
    given = {name: getattr(arguments, name) for name in MODEL_OPTIONS}
    return given | {"dtype": dtype} | _inputs(arguments)


def _inputs(arguments: argparse.Namespace) -> dict[str, Any]:
    samples = list(map(_read_sample, arguments.samples or ()))
    return {"shapes": dict(arguments.shapes or ()) or None, "samples": samples or None}


def _combinations(source: str, given: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    choices = {
        name: given[name] if name in LISTED_OPTIONS else [given[name]]
        for name in source_options(source)
        if name in given
    }
    if (count := math.prod(map(len, choices.values()))) > MAX_COMBINATIONS:
        raise InputError(f"the options give {count} combinations for {source}, past the limit of {MAX_COMBINATIONS}")
    for values in itertools.product(*choices.values()):
        options = dict(zip(choices, values, strict=True))
        # Among several dtypes, a precision is for the float32 one.
        if FLOAT32.name in choices.get("dtype", ()) and options["dtype"] != FLOAT32.name:
            options.pop("precision", None)
        elif len(choices.get("dtype", ())) > 1 and options["dtype"] == FLOAT32.name:  # and samples are for the others
            options.pop("samples", None)
        yield options
