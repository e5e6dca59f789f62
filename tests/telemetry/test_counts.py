import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenlift.config.settings import SloSettings
from tokenlift.protocol.request import Tenant
from tokenlift.telemetry import series
from tokenlift.telemetry.counts import Counts, CountsView
from tokenlift.telemetry.request_stats import RequestRecorder
from tokenlift.telemetry.store import MetricsStore, Snapshotter

SLO = SloSettings(ttft_ms=430, tpot_ms=47)


def total(store):
    return CountsView(store.total.samples, ()).total(series.FAILOVERS)


def exchange(one, other, now):
    one.merge(other.newer_than(one.versions()), now)
    other.merge(one.newer_than(other.versions()), now)


class Process:
    def __init__(self):
        self.counts, self.store = Counts(), MetricsStore("model")
        self.snapshotter = Snapshotter(self.counts, "model")

    def sync(self, scheduler, now):
        self.store.merge([self.snapshotter.snapshot(now)], now)
        exchange(self.store, scheduler, now)


ACTS = st.sampled_from(["count", "count", "sync", "die", "lose the Scheduler", "wait"])


@given(st.lists(st.tuples(ACTS, st.integers(0, 2)), max_size=40))
def test_nothing_is_lost_or_counted_twice_through_deaths_and_archiving(acts):
    scheduler, processes, now, expected = MetricsStore("model"), [Process() for _ in range(3)], 0, 0

    def sync_all():
        for process in processes * 2:
            process.sync(scheduler, now)

    for act, index in acts:
        before = total(processes[index].store)
        if act == "count":
            processes[index].counts.add(series.FAILOVERS, ("a",))
            expected += 1
        elif act == "sync":
            processes[index].sync(scheduler, now)
        elif act == "die":
            processes[index].sync(scheduler, now)
            processes[index] = Process()
            processes[index].sync(scheduler, now)
        elif act == "lose the Scheduler":
            sync_all()
            scheduler = MetricsStore("model")
            sync_all()
        else:
            for _ in range(15):
                sync_all()
                scheduler.archive(now := now + 300)
        assert before <= total(processes[index].store) <= expected
    sync_all()
    assert {total(store) for store in (scheduler, *(one.store for one in processes))} == {expected}


def test_the_snapshots_of_dead_processes_do_not_pile_up():
    scheduler = MetricsStore("model")
    for hour in range(50):
        process = Process()
        process.counts.add(series.FAILOVERS, ("a",))
        process.sync(scheduler, 3600 * hour)
        scheduler.archive(3600 * hour)
    assert total(scheduler) == 50 and len(scheduler.versions()) <= 3


def test_another_models_counts_are_left_out():
    counts, store = Counts(), MetricsStore("new")
    counts.add(series.FAILOVERS, ("a",))
    store.merge([Snapshotter(counts, "old").snapshot(0)], 0)
    assert total(store) == 0


def test_each_latency_has_an_edge_at_each_slo():
    assert all({0.43, 0.047, math.inf} <= set(one.edges(SLO.seconds)) for one in series.LATENCIES)


@pytest.mark.parametrize(
    ("outcome", "token_times", "verdict"),
    [
        ("completed", [0.43, 0.47, 0.52], "met"),
        ("completed", [0.44, 0.45], "missed"),
        ("completed", [0.1, 0.11, 0.2], "missed"),
        ("cancelled", [0.1], "none"),
        ("cancelled", [], "missed"),
        ("failed", [0.1], "missed"),
        ("refused", [], "missed"),
        ("invalid", [], "none"),
    ],
)
def test_the_slo_is_judged_by_the_first_token_and_the_mean_gap(outcome, token_times, verdict):
    counts = Counts()
    recorder = RequestRecorder(counts, SLO, [Tenant()])
    stats = recorder.open(Tenant(), 0.0)
    for at in token_times:
        stats.note_tokens(0, 1, 0.05, at)
    stats.outcome = outcome
    recorder.close(stats, 1.0)
    table = CountsView(counts.samples, SLO.seconds)
    assert table.total(series.REQUESTS, outcome=outcome, slo=verdict) == 1
    assert table.total(series.REQUESTS) == 1
    assert table.histogram(series.ITL).count == max(0, len(token_times) - 1)


def test_gaps_are_within_a_choice_and_drafts_have_none():
    stats = RequestRecorder(Counts(), SLO, []).open(Tenant(), 0.0)
    for choice, count, at in [(0, 1, 1.0), (1, 1, 1.5), (0, 3, 2.0), (1, 1, 2.0)]:
        stats.note_tokens(choice, count, 0.25, at)
    assert (stats.itl.count, stats.itl.sum) == (4, 1.5)
    assert stats.timings(9.0) == {"queue_ms": 750, "prefill_ms": 250, "decode_ms": 1000}
