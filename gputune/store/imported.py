"""Kernel Tuner's cache files and T4 results, as records. They hold no trial of ours, so nothing in them can win."""

import contextlib
import hashlib
import logging
import math
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gputune.core.errors import InputError, one_of, positive_number, shown
from gputune.core.json_file import NUMBER, Fields, parsed, read_text
from gputune.core.space import Config, config_from_key, config_key
from gputune.core.trial import Failure, Outcome
from gputune.store.record import IMPORTED, Record, to_json
from gputune.store.t4 import ESTIMATED_TIME, FAILURES
from gputune.store.table import Table

ERRORS = {  # as Kernel Tuner writes them, in place of a time
    "CompilationFailedConfig": Failure.COMPILE,
    "InvalidConfig": Failure.LAUNCH,
    "RuntimeFailedConfig": Failure.FAULT,
    "ErrorConfig": Failure.FAULT,
}
NO_TIME = 1e20  # what its older versions wrote for any failure
PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "µs": 1e6, "ns": 1e9}
PER_SECOND |= {"seconds": 1, "milliseconds": 1e3, "microseconds": 1e6, "nanoseconds": 1e9}
PER_SECOND |= {"miliseconds": 1e3}  # as some of its versions spell it

Entry = tuple[Config, Outcome, Any]  # the last is its timestamp

log = logging.getLogger("gputune")


def read_imported(path: Path) -> Table:
    content = _closed(path, read_text(path))
    try:
        return Table.of(list(_records(Fields(content), re.sub(r"(?i)\.json(\.gz)?$", "", path.name))))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _closed(path: Path, text: str) -> Any:
    """Kernel Tuner appends a line for each config, and closes its cache's braces only at the end of a run."""
    try:
        return parsed(path, text)
    except InputError:
        whole = text.rstrip()
        for kept in (whole, whole.rpartition("\n")[0]):
            with contextlib.suppress(InputError):
                content = parsed(path, kept.rstrip().removesuffix(",") + "}}")
                if list(content)[-1] == "cache":
                    if kept is not whole:
                        log.warning("The last line of %s is incomplete, and is left out.", path)
                    return content
        raise


def _records(file: Fields, stem: str) -> Iterator[Record]:
    if "cache" in file:
        kernel, device = (file.get(key, str, default="") for key in ("kernel_name", "device_name"))
        entries = _cache_entries(file)
    elif "results" in file:
        kernel, device = (file.part("metadata", {}).get(key, str, default="") for key in ("kernel_name", "device"))
        entries = _t4_entries(file)
    elif "KernelSpecification" in file:
        raise InputError("it is a problem to tune, and holds no results")
    else:
        raise InputError('it is neither a cache of Kernel Tuner\'s nor T4 results, as it has no "cache" or "results"')
    name, size, now = kernel or stem, file.values.get("problem_size"), time.time()
    # To a release that knows no such rows, they are those of a function with no trials.
    workload, layers = to_json({"op": "function", "name": name, "problem_size": size}), to_json([name])
    for config, outcome, stamp in entries:
        config_from_key(key := config_key(config))  # refuses what records cannot hold
        digest = hashlib.sha256(ascii((kernel, size, device, key, outcome.seconds, outcome.message, stamp)).encode())
        yield Record(
            workload,
            device or "unknown",
            IMPORTED,
            template=",".join(sorted(config)),
            kind=IMPORTED,
            config=key,
            seconds=outcome.seconds or math.nan,
            failure=str(outcome.failure or ""),
            message=outcome.message,
            layers=layers,
            time=now,
            id=int.from_bytes(digest.digest()[:8]) >> 1,
        )


def _cache_entries(file: Fields) -> Iterator[Entry]:
    knobs, cache = list(map(str, file.get("tune_params_keys", list))), file.part("cache")
    for entry in map(cache.part, cache.values):
        if absent := [knob for knob in knobs if knob not in entry.values]:
            raise InputError(f"{entry.place(absent[0])} is missing")
        # An error stands under the name of the run's objective, or under one of its own.
        error = next((value for value in entry.values.values() if isinstance(value, str) and value in ERRORS), None)
        outcome = _outcome(entry.place("time"), error or entry.get("time", *NUMBER), "ms")
        yield {knob: entry.values[knob] for knob in knobs}, outcome, entry.values.get("timestamp")


def _t4_entries(file: Fields) -> Iterator[Entry]:
    unit = file.part("metadata", {}).get("timeunit", str, default="")
    for result in file.parts("results"):
        yield result.get("configuration", dict), _t4_outcome(result, unit), result.values.get("timestamp")


def _t4_outcome(result: Fields, unit: str) -> Outcome:
    verdict = one_of(result.place("invalidity"), result.get("invalidity", str), ["correct", *FAILURES])
    if verdict == "correct" and result.get("correctness", *NUMBER, default=1) == 0:
        verdict = "correctness"
    if verdict != "correct":
        return Outcome(failure=FAILURES[verdict], message=verdict)
    for each in result.parts("measurements", ()):
        if each.values.get("name") in ("time", ESTIMATED_TIME):
            return _outcome(each.place("value"), each.values.get("value"), each.get("unit", str, default="") or unit)
    times = result.part("times")
    return _outcome(times.place("runtimes"), times.get("runtimes", list), unit)


def _outcome(place: str, value: Any, unit: str) -> Outcome:
    """`value` is a time, a list of samples, or an error."""
    if isinstance(value, str) and value in ERRORS:
        return Outcome(failure=ERRORS[value], message=value)
    if isinstance(value, NUMBER) and not value < NO_TIME:
        return Outcome(failure=Failure.FAULT, message=f"its time is {shown(value)}")
    if unit.lower() not in PER_SECOND:
        problem = f"the unknown unit {shown(unit)}" if unit else "no unit"
        raise InputError(f'{place} has {problem}; name one such as "milliseconds" in its unit or in metadata.timeunit')
    samples = [positive_number(place, each) for each in (value if value and isinstance(value, list) else [value])]
    return Outcome(sum(samples) / len(samples) / PER_SECOND[unit.lower()])
