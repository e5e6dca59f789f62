"""Raises the load in steps, to the highest that meets the SLO."""

import math

from tokenlift.bench.record import Record
from tokenlift.bench.schedule import Schedule
from tokenlift.bench.target import Target

_CLOSE_ENOUGH = 1.15
_MAX_STEPS, _MAX_HALVINGS, _MAX_USERS = 16, 5, 8192
_UNITS = {"concurrency": "user(s)", "rate": "requests a second", "speed": "times the trace's speed"}


class Search:
    """Doubles or halves the load until the verdict changes, then bisects."""

    def __init__(self, start: float, is_whole: bool, least: float, most: float) -> None:
        self.good, self.bad = 0.0, math.inf
        self._start, self._is_whole, self._least, self._most = start, is_whole, least, most

    def next(self) -> float | None:
        good, bad = self.good, self.bad
        if bad == math.inf:
            value = min(2 * good or self._start, self._most)
        elif not good:
            value = max(bad / 2, self._least)
        else:
            value = math.sqrt(good * bad) if bad / good > _CLOSE_ENOUGH else good
        value = round(value) if self._is_whole else float(f"{value:.3g}")
        return value if good < value < bad else None

    def note(self, value: float, is_good: bool) -> None:
        self.good, self.bad = (value, self.bad) if is_good else (self.good, value)


async def find_capacity(target: Target, schedule: Schedule, share: float, step_s: float) -> Record:
    (key, start), is_closed = schedule.load, bool(schedule.num_users)
    bounds = (1, _MAX_USERS) if is_closed else (start / 2**_MAX_HALVINGS, math.inf)
    search, records = Search(start, is_closed, *bounds), dict[float, Record]()
    while len(records) < _MAX_STEPS and (load := search.next()):
        record = await target.run(schedule.at_load(load, step_s), f"{load:g} {_UNITS[key]}")
        if target.is_interrupted:
            records = records or {load: record}
            break
        records[load] = record
        search.note(load, record.slo_met_share >= share)

    record, slo = records[search.good or min(records)], schedule.workload.slo
    promise = (
        f"{100 * share:g}% of requests get a first token within {slo.ttft_ms:g} ms, and the next "
        f"within {slo.tpot_ms:g} ms on average"
    )
    conclusion = f"Not even at {min(records):g} {_UNITS[key]} do {promise}."
    if search.good:
        beyond = f"{search.bad:g} misses that." if search.bad < math.inf else "No load missed that."
        conclusion = (
            f"Up to {search.good:g} {_UNITS[key]}, or {record.output_tokens_per_s:,.0f} output "
            f"tokens a second, {promise}. {beyond}"
        )
    steps = [
        records[load].as_step(f"{key} {load:g}", load <= search.good) for load in sorted(records)
    ]
    return record.model_copy(
        update={
            "kind": "capacity",
            "conclusion": conclusion + " The search was interrupted." * target.is_interrupted,
            "passes": bool(search.good),
            "chosen": {key: search.good} if search.good else {},
            "steps": steps,
        }
    )
