"""Tries a workload on each point of a grid of settings, and picks one that has room to spare."""

import copy
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

from tokenlift.bench.record import Record
from tokenlift.bench.schedule import Schedule
from tokenlift.bench.target import Bench, Target
from tokenlift.config.settings import SloSettings, parse_settings
from tokenlift.protocol.errors import SetupError

Args = dict[str, Any]
# Starts a server with these settings, and gives its address.
Launch = Callable[[Args], AbstractAsyncContextManager[str]]

_OF_WAITING_POLICIES = ("max_queue_delay_ms", "preferred_batch_sizes")


class Point(NamedTuple):
    values: dict[str, Any]
    args: Args
    name: str


class _Trial(NamedTuple):
    point: Point
    plain: Record
    raised: Record | None  # at the load with its headroom, if the plain one passed


def grid_of(base: Mapping[str, Any], axes: Mapping[str, Sequence[Any]]) -> list[Point]:
    """Every point is checked here, before any server starts."""
    points = []
    for combination in itertools.product(*axes.values()):
        values, args = dict(zip(axes, combination, strict=True)), copy.deepcopy(dict(base))
        for key, value in values.items():
            section, _, name = key.partition(".")
            if not (name and isinstance(args.get(section) or {}, dict)):
                raise SetupError(f"{key} is not a setting like engine.max_batch_size.")
            args[section] = {**(args.get(section) or {}), name: value}
        if values.get("scheduling.batching") == "continuous":  # it has no batching delay
            for name in _OF_WAITING_POLICIES:
                values.pop(f"scheduling.{name}", None)
                args["scheduling"].pop(name, None)
        parse_settings(args)
        varied = [key for key in values if len(axes[key]) > 1] or values
        name = ", ".join(f"{key.partition('.')[2]} {values[key]}" for key in varied)
        if (point := Point(values, args, name)) not in points:
            points.append(point)
    return points


async def sweep(
    bench: Bench,
    launch: Launch,
    points: Sequence[Point],
    schedule: Schedule,
    share: float,
    headroom: float,
) -> Record:
    more = schedule.load[1] * (1 + headroom)
    harder = schedule.at_load(math.ceil(more) if schedule.num_users else more)
    trials, warnings = list[_Trial](), list[str]()
    for point in points:
        try:
            async with launch(point.args) as url:
                target = await Target(bench, url, schedule.workload).connect()
                plain, raised = await target.run(schedule, point.name), None
                if plain.slo_met_share >= share and not target.is_interrupted:
                    raised = await target.run(harder, "with headroom") if headroom else plain
            trials.append(_Trial(point, plain, raised))
        except SetupError as error:  # one point that doesn't fit must not lose the others
            warnings.append(f"{point.name} was not measured. {error}")
        if bench.interruption.is_set():
            warnings.append("The sweep was interrupted.")
            break
    if not trials:
        raise SetupError("\n".join(warnings))
    record = _conclude(trials, schedule.workload.slo, share, headroom)
    return record.model_copy(update={"warnings": [*record.warnings, *warnings]})


def _conclude(trials: list[_Trial], slo: SloSettings, share: float, headroom: float) -> Record:
    def is_safe(trial: _Trial) -> bool:
        return bool(trial.raised and trial.raised.slo_met_share >= share)

    def merit(trial: _Trial) -> tuple[bool, bool, float, float]:
        """Among the safe points, the best has the most margin on its tighter SLO."""
        record = trial.raised or trial.plain
        ttft_ms, tpot_ms = (record.p95_ms(latency) or 0 for latency in ("ttft", "tpot"))
        nearness = max(ttft_ms / slo.ttft_ms, tpot_ms / slo.tpot_ms)
        return is_safe(trial), bool(trial.raised), min(share, record.slo_met_share), -nearness

    best, more = max(trials, key=merit), f"{100 * headroom:g}% more load"
    more = more if headroom else "this load"
    conclusion = f"No point meets the SLO with {more}. The nearest is {best.point.name}."
    if is_safe(best):
        conclusion = f"Choose {best.point.name}: with {more}, it is the furthest within the SLO."
    steps = [
        trial.plain.as_step(
            trial.point.name,
            is_safe(trial),
            f"{trial.raised.slo_met_share:.0%} with {more}" if trial.raised and headroom else "",
        )
        for trial in trials
    ]
    outcome = {"kind": "sweep", "conclusion": conclusion, "passes": is_safe(best), "steps": steps}
    chosen = best.point.values if is_safe(best) else {}
    return best.plain.model_copy(update={**outcome, "chosen": chosen})
