import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenlift.config.settings import SloSettings
from tokenlift.protocol.request import Tenant
from tokenlift.telemetry import series
from tokenlift.telemetry.book import Book
from tokenlift.telemetry.counts import Counts, Scribe, Table
from tokenlift.telemetry.receipt import Register

SLO = SloSettings(ttft_ms=430, tpot_ms=47)


def total(book):
    return Table(book.total.cells, ()).total(series.FAILOVERS)


def exchange(one, other, now):
    one.merge(other.newer_than(one.versions()), now)
    other.merge(one.newer_than(other.versions()), now)


class Process:
    def __init__(self):
        self.counts, self.book = Counts(), Book("model")
        self.scribe = Scribe(self.counts, "model")

    def sync(self, scheduler, now):
        self.book.merge([self.scribe.page(now)], now)
        exchange(self.book, scheduler, now)


ACTS = st.sampled_from(["count", "count", "sync", "die", "lose the Scheduler", "wait"])


@given(st.lists(st.tuples(ACTS, st.integers(0, 2)), max_size=40))
def test_nothing_is_lost_or_counted_twice_through_deaths_and_archiving(acts):
    scheduler, processes, now, expected = Book("model"), [Process() for _ in range(3)], 0, 0

    def sync_all():
        for process in processes * 2:
            process.sync(scheduler, now)

    for act, index in acts:
        before = total(processes[index].book)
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
            scheduler = Book("model")
            sync_all()
        else:
            for _ in range(15):
                sync_all()
                scheduler.archive(now := now + 300)
        assert before <= total(processes[index].book) <= expected
    sync_all()
    assert {total(book) for book in (scheduler, *(one.book for one in processes))} == {expected}


def test_the_pages_of_dead_processes_do_not_pile_up():
    scheduler = Book("model")
    for hour in range(50):
        process = Process()
        process.counts.add(series.FAILOVERS, ("a",))
        process.sync(scheduler, 3600 * hour)
        scheduler.archive(3600 * hour)
    assert total(scheduler) == 50 and len(scheduler.versions()) <= 3


def test_another_models_counts_are_left_out():
    counts, book = Counts(), Book("new")
    counts.add(series.FAILOVERS, ("a",))
    book.merge([Scribe(counts, "old").page(0)], 0)
    assert total(book) == 0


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
    register = Register(counts, SLO, [Tenant()])
    receipt = register.open(Tenant(), 0.0)
    for at in token_times:
        receipt.note_tokens(0, 1, 0.05, at)
    receipt.outcome = outcome
    register.close(receipt, 1.0)
    table = Table(counts.cells, SLO.seconds)
    assert table.total(series.REQUESTS, outcome=outcome, slo=verdict) == 1
    assert table.total(series.REQUESTS) == 1
    assert table.histogram(series.GAPS).count == max(0, len(token_times) - 1)


def test_gaps_are_within_a_choice_and_drafts_have_none():
    receipt = Register(Counts(), SLO, []).open(Tenant(), 0.0)
    for choice, count, at in [(0, 1, 1.0), (1, 1, 1.5), (0, 3, 2.0), (1, 1, 2.0)]:
        receipt.note_tokens(choice, count, 0.25, at)
    assert (receipt.gaps.count, receipt.gaps.sum) == (4, 1.5)
    assert receipt.timings(9.0) == {"queue_ms": 750, "prefill_ms": 250, "decode_ms": 1000}
