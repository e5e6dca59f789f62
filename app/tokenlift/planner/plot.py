"""Estimates as a picture."""

import io
from collections.abc import Sequence
from pathlib import Path

from tokenlift.bench.outputs import check_new_file, write_new_file
from tokenlift.bench.plots import COLORS, panels
from tokenlift.planner.estimates import Estimate
from tokenlift.protocol.errors import SetupError


def check_plot_file(file: Path) -> None:
    if file.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise SetupError(f"--plot {file} must end in .svg, .png or .pdf.")
    check_new_file(file, "--plot")


def plot_estimates(rows: Sequence[Estimate], title: str, tpot_ms: float, file: Path) -> None:
    with panels(2, 3.8) as (figure, (steps, trade)):
        for index, context in enumerate(dict.fromkeys(row.context for row in rows)):
            own = sorted(row for row in rows if row.context == context)
            color = COLORS[index % len(COLORS)]
            for axes, points in [
                (steps, [(float(row.batch), row.tpot_ms) for row in own]),
                (trade, [(row.user_tokens_per_s, row.tokens_per_s) for row in own]),
            ]:
                axes.plot(*zip(*points, strict=True), ":o", color=color, mfc="white")
                held = [point for point, row in zip(points, own, strict=True) if row.fits]
                axes.plot(*zip(*held, strict=True), "-o", color=color, label=f"{context:,} tokens")
        steps.axhline(tpot_ms, color=COLORS[5], ls="--", lw=1, label="SLO")
        steps.set(xlabel="batch", ylabel="ms a step", xscale="log", ylim=(0, None))
        steps.xaxis.set(major_formatter="{x:g}", minor_formatter="")
        trade.set(xlabel="tokens a second for one user", ylabel="tokens a second for all")
        steps.legend()
        figure.suptitle(f"Estimates for {title}. A hollow point doesn't fit in memory.")
        figure.savefig(picture := io.BytesIO(), format=file.suffix[1:].lower())
    write_new_file(file, picture.getvalue())
