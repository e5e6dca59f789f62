"""A record's plots, as SVG."""

import contextlib
import io
import textwrap
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from tokenlift.bench.record import Record
from tokenlift.bench.tables import number

COLORS = ["#17a984", "#7c5ce6", "#e89a14", "#c42b3a", "#2b7bd6", "#5f6978"]
_STYLE: Any = {
    "axes.prop_cycle": f"cycler(color={COLORS})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "tokenlift",
    "text.parse_math": False,  # a name may have dollar signs
}
_MAX_DRAWN = 400  # requests


@contextlib.contextmanager
def panels(count: int, height: float = 3.2, **options: Any) -> Iterator[tuple[Figure, Any]]:
    """Save the figure inside the block, where the style holds."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(10, height), layout="constrained")
        yield figure, figure.subplots(1, count, **options)


def plot_requests(record: Record) -> str:
    lines = record.lines[:: len(record.lines) // _MAX_DRAWN + 1]
    with panels(2) as (figure, (timeline, stats)):
        phases: list[tuple[str, str, list[tuple[float | None, float | None]]]] = [
            ("to the first token", COLORS[1], [(0, one.ttft_s) for one in lines]),
            ("decoding", COLORS[0], [(one.ttft_s, one.total_s) for one in lines]),
        ]
        for title, color, spans in phases:
            bars = [
                (index, one.sent_s + start, one.sent_s + end)
                for index, (one, (start, end)) in enumerate(zip(lines, spans, strict=True))
                if start is not None and end is not None
            ]
            if bars:
                width = min(6, 120 / len(lines))
                timeline.hlines(*zip(*bars, strict=True), color=color, lw=width, label=title)
        if lost := [(one.sent_s, i) for i, one in enumerate(lines) if one.outcome != "completed"]:
            timeline.plot(*zip(*lost, strict=True), "x", color=COLORS[3], label="not completed")
        timeline.set(title="Each request", xlabel="seconds", yticks=[])
        if lines:
            timeline.legend(loc="best")
        if waits := [1000 * one.ttft_s for one in record.lines if one.ttft_s is not None]:
            percents = np.linspace(0, 100, 201)
            stats.plot(np.percentile(waits, percents), percents, color=COLORS[1])
        stats.axvline(record.workload["slo"]["ttft_ms"], color=COLORS[3], ls="--", label="SLO")
        stats.set(title="First token", xlabel="ms", ylabel="% of requests", xlim=(0, None))
        stats.legend(loc="lower right")
        return _svg(figure)


def plot_steps(record: Record) -> str:
    steps, slo = record.steps, record.workload["slo"]
    names = [textwrap.fill(step.name, 26) for step in steps]
    colors = [COLORS[3 if step.passes is False else 0] for step in steps]
    with panels(4, 0.9 + 0.5 * len(steps), sharey=True) as (figure, all_axes):
        columns: list[tuple[str, list[float | None], float | None]] = [
            ("Output tokens a second", [step.output_tokens_per_s for step in steps], None),
            ("First token p95, ms", [step.p95_ms("ttft") for step in steps], slo["ttft_ms"]),
            ("Each later token p95, ms", [step.p95_ms("tpot") for step in steps], slo["tpot_ms"]),
            ("Met the SLO, %", [100 * step.slo_met_share for step in steps], None),
        ]
        for axes, (title, values, limit) in zip(all_axes, columns, strict=True):
            bars = axes.barh(names, [value or 0 for value in values], 0.6, color=colors)
            axes.bar_label(bars, list(map(number, values)), padding=3)
            axes.set(title=title, xmargin=0.25)
            if limit:
                axes.axvline(limit, color=COLORS[5], ls="--", lw=1, zorder=0)
        all_axes[0].invert_yaxis()
        return _svg(figure)


def _svg(figure: Figure) -> str:
    metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(out := io.StringIO(), format="svg", metadata=metadata)
    return "<svg" + out.getvalue().partition("<svg")[2]
