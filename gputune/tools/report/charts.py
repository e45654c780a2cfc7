"""The report's charts, as inline SVG and HTML."""

import math
from collections.abc import Sequence

import numpy as np

from gputune.core.wording import duration
from gputune.store.series import Series

WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN = 900, 230, 84, 34, 12
POINTS = 300


def latency_curve(series: Sequence[Series]) -> list[tuple[int, float]]:
    """(trials, the sum of count × best time), from when every task that has a winner has a time.

    Until its first trial, a layer counts with its default kernel, which is what it would have run on.
    """
    if not any(one.winner for one in series):
        return []
    table = series[0].table
    is_trial = table.equals("kind", "trial")
    rows = np.sort(np.concatenate([one.timings[is_trial[one.timings]] for one in series]))
    total = np.zeros(len(rows))
    for one in (one for one in series if one.winner):
        own = one.timings[is_trial[one.timings]]
        times = table.columns["seconds"][own]
        by_default = len(own) and table.text("config", own[0]) == one.latest.default_config
        best = np.append(times[0] if by_default else np.nan, np.fmin.accumulate(times))
        total += one.latest.count * best[np.searchsorted(own, rows, side="right")]
    known = np.flatnonzero(~np.isnan(total))
    shown = known[np.unique(np.linspace(0, len(known) - 1, POINTS).astype(int))] if len(known) else known
    return [(int(index) + 1, float(total[index])) for index in shown]


def line_chart(points: Sequence[tuple[int, float]], floor: float | None) -> str:
    """A step line on axes from 0, with the roofline dashed."""
    trials, top = points[-1][0], _round_up(max(seconds for _, seconds in points) or 1)

    def x(trial: float) -> str:
        return f"{LEFT + (WIDTH - LEFT - 2 * MARGIN) * trial / trials:.1f}"

    def y(seconds: float) -> str:
        return f"{MARGIN + (HEIGHT - BOTTOM - MARGIN) * (1 - seconds / top):.1f}"

    parts = []
    for level in np.linspace(0, top, 5):
        parts.append(f'<path class="grid" d="M{x(0)} {y(level)}H{x(trials)}"/>')
        parts.append(
            f'<text x="{LEFT - 8}" y="{y(level)}" dy="4" text-anchor="end">{duration(level) if level else 0}</text>'
        )
    for trial in range(0, trials + 1, max(1, round(_round_up(trials / 8)))):
        parts.append(f'<text x="{x(trial)}" y="{HEIGHT - 18}" text-anchor="middle">{trial}</text>')
    parts.append(f'<text x="{x(trials / 2)}" y="{HEIGHT - 2}" text-anchor="middle">trials</text>')
    if floor:
        parts.append(f'<path class="floor" d="M{x(0)} {y(floor)}H{x(trials)}"/>')
        parts.append(f'<text x="{x(0)}" y="{y(floor)}" dx="4" dy="-5">roofline</text>')
    steps = "".join(f"H{x(trial)}V{y(seconds)}" for trial, seconds in points)
    parts.append(f'<path class="line" d="M{x(points[0][0])} {y(points[0][1])}{steps}"/>')
    parts.append(f'<circle r="3.5" cx="{x(trials)}" cy="{y(points[-1][1])}"/>')
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="Latency against trials">{"".join(parts)}</svg>'


def bars(scale: float, **lengths: float | None) -> str:
    """Bars on top of each other, by CSS class, as shares of `scale`."""
    drawn = (
        f'<i class="{name}" style="width:{100 * length / scale:.1f}%"></i>'
        for name, length in lengths.items()
        if length
    )
    return f'<div class="bars">{"".join(drawn)}</div>'


def _round_up(value: float) -> float:
    power = 10 ** math.floor(math.log10(value))
    return float(next(step * power for step in (1, 2, 4, 6, 8, 10) if step * power >= value))
