"""Turns the files of an export in an earlier format into today's. No other code knows of those formats."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from gputune.core.ranges import Formula, size_name
from gputune.core.target import Target
from gputune.exports.model_files import PLAN
from gputune.exports.replacing import MANIFEST, PROBES
from gputune.store.migration import current_template


def migrated(files: Mapping[str, bytes]) -> Mapping[str, bytes]:
    """Formats 1 and 2 may lack probes and stock times, and format 2 spells a model's sizes as sums of terms."""
    manifest = json.loads(files[MANIFEST])
    if manifest["format"] > 2:
        return files
    for kernel in manifest["kernels"]:
        kernel.setdefault("stock_seconds", None)
        kernel["template"] = current_template(kernel["workload"], Target(**manifest["hardware"]), kernel["template"])
    changed = {MANIFEST: manifest}
    if "model" in manifest:
        plan = changed[PLAN] = json.loads(files[PLAN])
        for route in plan["routes"]:
            route["shapes"] = [list(map(_formula, shape)) for shape in route["shapes"]]
        for call in [*plan["setup"], *(call for route in plan["routes"] for step in route["steps"] for call in step)]:
            call["sizes"] = list(map(_formula, call["sizes"]))
    return {PROBES: b"{}", **files, **{name: json.dumps(contents).encode() for name, contents in changed.items()}}


def _formula(terms: Sequence[Any]) -> Formula:
    """Each term is a factor, and the numbers of the sizes that it multiplies."""
    products = [
        _joined("*", [factor] * (factor != 1 or not sizes) + list(map(size_name, sizes))) for factor, sizes in terms
    ]
    return _joined("+", products or [0])


def _joined(op: str, parts: Sequence[Formula]) -> Formula:
    return functools.reduce(lambda a, b: (op, a, b), parts)
