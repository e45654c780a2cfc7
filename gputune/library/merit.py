"""Tells the fusion rules which of a network's possible workloads the loaded files were tuned for."""

import functools

from gputune.core.errors import Error
from gputune.core.workload import Workload
from gputune.graph.passes.choices import NONE, STORED, TUNED, UNTUNED, Merit
from gputune.library.loader import KernelLoader


def merit_in(loader: KernelLoader) -> Merit:
    """It remembers its answers, so make one for each graph."""

    @functools.cache
    def merit(workload: Workload) -> int:
        if not loader.serves(loader.resolved(workload)):
            return NONE
        try:
            match = loader.lookup(workload)
        except Error:  # under strict=True or compile=False
            return NONE
        if match._is_tuned:
            return TUNED
        return STORED if match.found == "other_device" or match._cubin or match.serves else UNTUNED

    return merit


def at_any_size(merit: Merit) -> Merit:
    """It gives its first answer for a layer at all sizes, so that the layer fuses alike at all of them."""
    answers: dict[str, int] = {}

    def first(workload: Workload) -> int:
        if (key := kind_of(workload)) not in answers:
            answers[key] = merit(workload)
        return answers[key]

    return first


def kind_of(workload: Workload) -> str:
    """What is the same at all sizes."""
    kept = ("weight",) if workload.op in ("dense", "conv2d") else ()
    return repr([item for item in workload.to_dict().items() if item[0] in kept or not isinstance(item[1], list)])
