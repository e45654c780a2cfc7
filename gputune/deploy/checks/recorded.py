"""The configs that the records hold as wrong on a GPU."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gputune.core.trial import MEASURED, Failure, is_final
from gputune.store.record import to_json
from gputune.store.series import Series

WRONG = (Failure.WRONG, Failure.UNWRITTEN, Failure.FAULT)


class WrongRow(NamedTuple):
    device: str
    workload: str
    config: str
    template: str
    message: str


def wrong_rows(series: Iterable[Series]) -> Iterator[WrongRow]:
    """A config that has passed since does not count, nor a failure that the machine may have caused."""
    for one in (one for one in series if one.is_kernel and one.latest.evidence == MEASURED):
        for row in one.standing[one.table.equals("failure", *WRONG, rows=one.standing)]:
            config, template, failure, message = (
                one.table.text(column, row) for column in ("config", "template", "failure", "message")
            )
            if is_final(failure, message):
                yield WrongRow(one.latest.device, to_json(one.workload), config, template, message)
