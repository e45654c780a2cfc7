"""What page.html shows. The page has no scripts and fetches nothing."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup

from gputune.core.wording import describe_config, duration, printable, rate
from gputune.store.record import optional
from gputune.store.series import Series, all_series, best_series
from gputune.store.table import Table
from gputune.templates.ops import OPERATORS, describe_workload
from gputune.tools.report.boards import join
from gputune.tools.report.changes import Comparison
from gputune.tools.report.charts import KnobChart, LineChart, NightsChart, date, knob_charts, latency_curve
from gputune.tools.report.history import COMPARABLE
from gputune.tools.report.privacy import Aliases, without_folders
from gputune.tuner.result import TaskResult, summarise, total_seconds

MOST_PLOTTED = 40  # tasks whose knobs get charts


class LayerRow(NamedTuple):
    result: TaskResult
    vendor: float | None
    roofline: float | None
    failed: int


class Section(NamedTuple):
    """The tasks whose times can be added up."""

    device: str
    evidence: str
    cache: str
    total: float | None
    chart: LineChart | None
    layers: list[LayerRow]  # costliest first
    knobs: list[tuple[TaskResult, list[KnobChart]]]
    failures: list[tuple[str, str, int, str]]  # the reason, the layer, how many trials, and the first message


def render_page(title: str, table: Table, found: Comparison, baseline: str) -> str:
    aliases, networks = Aliases(table), [history for history in found.histories if history.network]
    grouped: dict[tuple[str, str, str], list[Series]] = {}
    for series in best_series(all_series(table), COMPARABLE):
        grouped.setdefault((series.latest.device, series.latest.evidence, series.latest.cache), []).append(series)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        date=date, duration=duration, rate=rate, describe_config=describe_config, describe_workload=describe_workload
    )
    environment.filters.update(place=aliases.place, private=aliases.hide, without_folders=without_folders)
    return environment.get_template("page.html").render(
        title=title,
        runs=len(table.labels["run"]),
        last=datetime.fromtimestamp(table.columns["time"][-1], UTC) if len(table) else None,
        baseline=baseline,
        changes=found.changes,
        unjudged=found.unjudged,
        nights=[NightsChart(each) for each in (*join(networks), *networks) if len(each.readings) > 1],
        sections=[_section(*key, listed) for key, listed in grouped.items()],
    )


def _section(device: str, evidence: str, cache: str, series: Sequence[Series]) -> Section:
    table, layers, failures = series[0].table, [], []
    for one in series:
        failed = one.standing[np.isnan(table.columns["seconds"][one.standing])]
        layers.append(LayerRow(summarise(one), one.vendor_seconds(), optional(one.latest.roofline), len(failed)))
        _, first, counts = np.unique(table.columns["failure"][failed], return_index=True, return_counts=True)
        failures += [
            (table.text("failure", row), one.name, int(count), table.text("message", row))
            for row, count in zip(failed[first], counts, strict=True)
        ]
    ranked = sorted(
        zip(layers, series, strict=True), key=lambda pair: -pair[0].result.count * (pair[0].result.seconds or 0)
    )
    layers = [layer for layer, _ in ranked]
    # Users' own tasks come first.
    ranked.sort(key=lambda pair: pair[1].workload["op"] in OPERATORS)
    knobs = [(layer.result, charts) for layer, one in ranked[:MOST_PLOTTED] if (charts := knob_charts(one))]
    floor = optional(sum(one.latest.count * one.latest.roofline for one in series if one.winner))
    chart = LineChart(points, floor) if (points := latency_curve(series)) else None
    total = total_seconds([layer.result for layer in layers])
    return Section(device, evidence, cache, total, chart, layers, knobs, sorted(failures))
