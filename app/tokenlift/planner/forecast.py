"""A workload's figures on a number of replicas, or on the fewest that meet its SLO."""

from typing import NamedTuple

from tokenlift.bench.driver import progress_bar
from tokenlift.bench.figures import Figures, by_group, summarize
from tokenlift.bench.schedule import Schedule
from tokenlift.config.settings import Settings
from tokenlift.planner.replica import Replica
from tokenlift.planner.simulation import Simulation
from tokenlift.protocol.errors import SetupError

_MAX_REPLICAS = 1024
_CLOSE_ENOUGH = 1.05
_IDLE = 0.05  # utilization, below which more replicas change nothing


class Forecast(NamedTuple):
    num_replicas: int
    figures: Figures
    groups: dict[str, Figures]
    utilization: float


def forecast(
    replica: Replica,
    settings: Settings,
    schedule: Schedule,
    num_replicas: int | None,
    share: float,
    price: float | None,
) -> Forecast:
    device = "cuda" if replica.device.is_gpu else "cpu"
    engine = settings.engine.model_copy(update={"device": device})
    settings, workload = settings.model_copy(update={"engine": engine}), schedule.workload

    def on(count: int) -> Forecast:
        simulation = Simulation(replica, settings, count)
        with progress_bar(f"Simulating {count} replica(s)", schedule.num_calls) as show:
            results = simulation.play(schedule, lambda done: show(done, ""))
        figures = summarize(results, workload, price and price * count * replica.num_shards)
        utilization = min(1.0, simulation.busy_s / (count * figures.duration_s))
        return Forecast(count, figures, by_group(results, workload), utilization)

    if num_replicas:
        if num_replicas > _MAX_REPLICAS:
            raise SetupError(f"--replicas can be {_MAX_REPLICAS:,} at most.")
        return on(num_replicas)
    too_few, enough = 0, on(1)
    while enough.figures.slo_met_share < share:
        if enough.utilization < _IDLE or enough.num_replicas == _MAX_REPLICAS:
            return enough
        too_few, enough = enough.num_replicas, on(4 * enough.num_replicas)
    while enough.num_replicas > max(too_few + 1, _CLOSE_ENOUGH * too_few):
        middle = on((too_few + enough.num_replicas) // 2)
        if middle.figures.slo_met_share < share:
            too_few = middle.num_replicas
        else:
            enough = middle
    return enough
