"""A problem's reference arguments become a SourceKernel's check."""

import zlib
from typing import Any

import numpy as np

from gputune.core.errors import one_of
from gputune.core.json_file import NUMBER, Fields
from gputune.frontend.kernel_tuner.arguments import Arguments

EACH, RELATIVE, TOTAL = METHODS = ("SideBySideComparison", "SideBySideRelativeComparison", "AbsoluteDifference")


def check_keywords(specs: list[Fields], arguments: Arguments) -> dict[str, Any]:
    if not specs:
        return {}
    answers: dict[str, Any] = dict.fromkeys(arguments.writable)
    rtol, atol, totals, checksum = {}, {}, {}, 0
    for spec in specs:
        name, answers[name] = arguments.expected(spec)
        checksum = zlib.crc32(name.encode() + answers[name].tobytes(), checksum)
        method = one_of(spec.place("ValidationMethod"), spec.get("ValidationMethod", str, default=EACH), METHODS)
        if "ValidationThreshold" not in spec:
            continue
        threshold = spec.get("ValidationThreshold", *NUMBER)
        if method == RELATIVE:
            rtol[name] = threshold
        else:
            rtol[name], atol[name] = 0, threshold
        if method == TOTAL:
            totals[name] = threshold

    def verify(outputs: dict[str, Any], _: dict[str, Any]) -> bool:
        errors = {name: np.abs(outputs[name] - answers[name].astype(np.float64)) for name in totals}
        return all(np.nansum(errors[name]) <= most for name, most in totals.items())

    # The records follow a number that a reference captures, and not its arrays.
    keywords = {"reference": lambda _, checksum=checksum: answers, "rtol": rtol or None, "atol": atol or None}
    return keywords | {"verify": verify if totals else None}
