"""Fits the cost of a step to run records, by simulating their workloads until they agree."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from tokenlift.bench.figures import Figures, summarize
from tokenlift.bench.record import Record
from tokenlift.bench.schedule import Schedule
from tokenlift.bench.workload import Workload
from tokenlift.config.settings import Settings, parse_settings
from tokenlift.planner.replica import Fit, Replica
from tokenlift.planner.simulation import Simulation
from tokenlift.protocol.errors import SetupError

NUM_ROUNDS = 5
_NUDGE = 0.15  # large, because a simulation moves in jumps
_PULL = 0.03  # toward the roofline, which settles what the records don't exercise
# Keys and weights come from the same memory. Few workloads read enough keys to time them through
# a machine's noise, so their cost is held near the weights' for each byte.
_TIE = 0.5
_FIRST_REQUEST_S = 0.01

_Vector = NDArray[np.float64]


def settings_of(record: Record) -> Settings:
    recorded = record.server.get("settings")
    if record.server.get("runtime") != "tokenlift" or not isinstance(recorded, dict):
        raise SetupError(
            "A record to calibrate on must hold a Tokenlift server's settings. With tenants set, "
            "that takes an operator's key."
        )
    sections = {name: recorded[name] for name in ("engine", "scheduling", "slo")}
    tenants = [{**tenant, "api_key_env": "UNUSED"} for tenant in recorded["tenants"]]
    return parse_settings({**sections, "tenants": tenants})


def calibrate(
    replica: Replica, records: Sequence[Record], show: Callable[[int], object] = int
) -> tuple[Replica, float]:
    """Also gives the largest error that is left on these records, as a share."""
    runs = [(_schedule(one), settings_of(one), max(1, one.server["replicas"])) for one in records]
    measured = np.concatenate([_signature(record) for record in records])
    step, token, logit_row, key, pair, _ = replica.roofline  # a state's cost follows a key's
    start = np.log(Fit(step, token, logit_row, key, pair, _FIRST_REQUEST_S))

    def errors(logs: _Vector) -> _Vector:
        fitted, simulated = replace(replica, fit=Fit(*np.exp(logs).tolist())), []
        for schedule, settings, num_replicas in runs:
            results = Simulation(fitted, settings, num_replicas).play(schedule)
            simulated.append(_signature(summarize(results, schedule.workload, None)))
        moved = Fit(*(logs - start))
        priors = [*(_PULL * one for one in moved), _TIE * (moved.key - moved.step)]
        return np.concatenate([np.concatenate(simulated) - measured, priors])

    # Gauss-Newton on logarithms, so that every cost stays positive.
    logs, left = start, errors(start)
    for number in range(NUM_ROUNDS):
        slopes = np.stack([errors(logs + _NUDGE * unit) - left for unit in np.eye(len(logs))], 1)
        move = np.clip(np.linalg.lstsq(slopes / _NUDGE, -left)[0], -1.5, 1.5)
        for share in (1, 0.5, 0.25):
            if np.linalg.norm(trial := errors(logs + share * move)) < np.linalg.norm(left):
                logs, left = logs + share * move, trial
                break
        show(number + 1)
    worst = np.abs(np.expm1(left[: len(measured)])).max()
    return replace(replica, fit=Fit(*np.exp(logs).tolist())), float(worst)


def _schedule(record: Record) -> Schedule:
    if record.kind not in ("run", "capacity", "sweep") or not record.requests["completed"]:
        raise SetupError("A record to calibrate on must be of a workload that ran.")
    try:
        return Schedule(Workload.model_validate(record.workload))
    except ValidationError:
        raise SetupError("A record to calibrate on has a workload that can't be read.") from None


def _signature(figures: Figures) -> _Vector:
    """Prefill tells the cost of a prompt's tokens from the wait before them."""
    spreads = [figures.latency_ms[name] for name in ("ttft", "prefill", "tpot")]
    means = [spread.mean if spread else 1 for spread in spreads]
    return np.asarray(np.log(np.maximum([figures.duration_s, *means], 1e-6)))
