"""The HTML page. It has no scripts and fetches nothing."""

import html
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from gputune.core.trial import ESTIMATED
from gputune.core.wording import describe_config, duration, printable
from gputune.store.record import optional
from gputune.store.series import Series, all_series, best_series
from gputune.store.table import Table
from gputune.templates.ops import describe_workload
from gputune.tools.report import charts
from gputune.tools.report.changes import COMPARABLE, Change
from gputune.tuner.result import summarise, total_seconds


class Markup(str):
    """Text that is HTML already. All other text is escaped."""


def tag(name: str, *children: object, css: str = "") -> Markup:
    inner = "".join(child if isinstance(child, Markup) else html.escape(printable(str(child))) for child in children)
    return Markup(f'<{name} class="{css}">{inner}</{name}>' if css else f"<{name}>{inner}</{name}>")


def grid(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    """A heading that starts with > is for a column of numbers."""
    styles = ["number" if heading.startswith(">") else "" for heading in headings]

    def row(cell: str, values: Iterable[object]) -> Markup:
        return tag("tr", *(tag(cell, value, css=css) for value, css in zip(values, styles, strict=True)))

    head = row("th", (heading.removeprefix(">") for heading in headings))
    return tag("div", tag("table", head, *(row("td", values) for values in rows)), css="scroll")


def render_page(title: str, table: Table, changes: Sequence[Change], baseline: str) -> str:
    sections: dict[tuple[str, str, str], list[Series]] = {}
    for series in best_series(all_series(table), COMPARABLE):
        sections.setdefault((series.latest.device, series.latest.evidence, series.latest.cache), []).append(series)
    body = [tag("h1", f"gputune report: {title}")]
    if len(table):
        last = datetime.fromtimestamp(table.columns["time"][-1], UTC)
        body.append(
            tag("p", f"{len(table.labels['run'])} runs, the last record on {last:%Y-%m-%d at %H:%M} UTC", css="soft")
        )
    else:
        body.append(tag("p", "The file holds no records yet."))
    body += _changes(changes, baseline)
    for (device, evidence, cache), listed in sections.items():
        body.append(tag("h2", f"{device}: {evidence}" + (", with a warm cache" if cache == "warm" else "")))
        body += _summary(listed, evidence) + _layers(listed) + _problems(listed)
    style = (Path(__file__).parent / "page.css").read_text(encoding="utf-8")
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">' + tag(
        "title", f"gputune: {title}"
    )
    return f'<!doctype html>\n<html lang="en"><head>{head}<style>{style}</style></head>\n{tag("body", *body)}</html>\n'


def _changes(changes: Sequence[Change], baseline: str) -> list[Markup]:
    heading = tag("h2", f"Changes against {baseline}")
    if not changes:
        return [heading, tag("p", "There is nothing to compare with.")]
    moved = sorted((change for change in changes if change.beyond_noise), key=lambda change: -change.share)
    slower = sum(change.share > 0 for change in moved)
    summary = tag("p", f"{slower} slower, {len(moved) - slower} faster, and {len(changes) - len(moved)} within noise.")

    def row(change: Change) -> list[object]:
        verdict = "fails now" if change.after is None else f"{change.share:+.1%}"
        shown = tag("span", verdict, css="slower" if change.share > 0 else "faster")
        return [
            change.name,
            change.device,
            change.evidence,
            duration(change.before),
            duration(change.after),
            shown,
            f"{change.noise:.1%}",
        ]

    headings = ("layer", "device", "evidence", ">before", ">now", ">change", ">noise")
    return [heading, summary, *([grid(headings, map(row, moved))] if moved else [])]


def _summary(series: Sequence[Series], evidence: str) -> list[Markup]:
    results = [summarise(one) for one in series]
    parts = []
    if evidence == ESTIMATED:
        parts.append(
            tag(
                "p", "These times are estimates from the analytic model. Nothing here was timed on a GPU.", css="notice"
            )
        )
    total = tag("strong", duration(total_seconds(results)))
    parts.append(
        tag(
            "p",
            "Network latency ",
            total,
            f" ({evidence}), over {len(results)} tasks and {sum(r.trials for r in results)} trials.",
        )
    )
    if missing := [result.name for result in results if result.seconds is None]:
        parts.append(tag("p", f"It leaves out the tasks with no time: {', '.join(missing)}."))
    if points := charts.latency_curve(series):
        floor = optional(sum(one.latest.count * one.latest.roofline for one in series if one.winner))
        parts += [tag("h3", f"Network latency against trials ({evidence})"), Markup(charts.line_chart(points, floor))]
    return parts


def _layers(series: Sequence[Series]) -> list[Markup]:
    most_trials = max(len(one.standing) for one in series)
    rows = []
    for one in sorted(series, key=lambda one: -one.latest.count * (one.winner.seconds if one.winner else 0)):
        result, roofline = summarise(one), optional(one.latest.roofline)
        times = {"default": result.default_seconds, "best": result.seconds, "roofline": roofline}
        failed = int(np.isnan(one.table.columns["seconds"][one.standing]).sum())
        rows.append(
            [
                tag("span", result.name, tag("small", describe_workload(result.workload))),
                result.count,
                tag(
                    "span",
                    duration(result.seconds),
                    tag("small", result.evidence or ("dropped" if result.dropped else "no time")),
                ),
                *(duration(seconds) for seconds in (result.default_seconds, one.vendor_seconds(), roofline)),
                Markup(charts.bars(max(seconds or 0 for seconds in times.values()), **times)),
                describe_config(result.config),
                result.trials,
                Markup(charts.bars(most_trials, trials=result.trials, failed=failed)),
            ]
        )
    headings = (
        "layer",
        ">count",
        ">best",
        ">default",
        ">vendor",
        ">roofline",
        "best against default",
        "config",
        ">trials",
        "budget",
    )
    legend = (
        "Blue is the best time, grey the default's, and the tick the roofline. In the budget, red is failed trials."
    )
    return [tag("h3", "Layers, costliest first"), tag("p", legend, css="soft"), grid(headings, rows)]


def _problems(series: Sequence[Series]) -> list[Markup]:
    table, parts = series[0].table, []
    if dropped := [(one.name, one.dropped) for one in series if one.dropped]:
        parts += [tag("h3", "Dropped tasks"), grid(("layer", "reason"), dropped)]
    failures = []
    for one in series:
        failed = one.standing[np.isnan(table.columns["seconds"][one.standing])]
        _, first, counts = np.unique(table.columns["failure"][failed], return_index=True, return_counts=True)
        failures += [
            (table.text("failure", row), one.name, n, table.text("message", row))
            for row, n in zip(failed[first], counts, strict=True)
        ]
    parts.append(tag("h3", "Failures by reason"))
    return [
        *parts,
        grid(("reason", "layer", ">trials", "the first message"), sorted(failures))
        if failures
        else tag("p", "No trial failed."),
    ]
