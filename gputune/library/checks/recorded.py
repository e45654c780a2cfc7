"""The configs that the records hold as wrong, on a GPU or on the CPU."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gputune.core.trial import CUSTOM, Failure, is_final
from gputune.store.record import to_json
from gputune.store.series import Series

WRONG = (Failure.WRONG, Failure.UNWRITTEN, Failure.FAULT)


class WrongRow(NamedTuple):
    device: str  # for the CPU, the target
    workload: str
    config: str
    template: str
    message: str


def wrong_rows(series: Iterable[Series]) -> Iterator[WrongRow]:
    """A config that has passed since does not count, nor a failure that the machine may have caused."""
    kernels = sorted((one for one in series if one.is_kernel), key=lambda one: one.rows[-1])
    versions = {one.values(("workload", "device")): one.latest.template for one in kernels}
    for one in kernels:
        if one.workload["op"] == CUSTOM and one.latest.template != versions[one.values(("workload", "device"))]:
            continue  # it has been edited since, perhaps in a way that no hash shows
        for row in one.standing[one.table.equals("failure", *WRONG, rows=one.standing)]:
            config, template, failure, message = (
                one.table.text(column, row) for column in ("config", "template", "failure", "message")
            )
            if is_final(failure, message):
                yield WrongRow(one.latest.device, to_json(one.workload), config, template, message)
