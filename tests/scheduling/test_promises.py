"""What the Scheduler promises, in simulation."""

import random

import pytest

from tests.generate import random_tokens
from tests.rig import COST
from tests.scheduling.simulation import Simulation
from tokenlift.protocol.errors import Refused
from tokenlift.protocol.request import Tenant

PATIENT = {"max_wait_s": 1e6}
A, B = Tenant("a", **PATIENT), Tenant("b", **PATIENT)
HIGH = Tenant("high", priority=5, **PATIENT)


@pytest.mark.parametrize("has_a_past", [False, True])
def test_beside_a_flood_a_newcomer_takes_one_of_the_next_three_rows(has_a_past):
    sim, rng = Simulation(), random.Random(0)
    if has_a_past:
        sim.send(B, output=1000, count=8)
        sim.run(40)
    flood = [sim.send(A, output=rng.randint(20, 200))[0] for _ in range(400)]
    for _ in range(5):
        sim.run(3)
        (own,) = sim.send(B)
        # The rows that came free before it was sent are not among the next three.
        num_free = 8 - sum(call.started_at is not None and not call.ended_at for call in flood)
        sim.run(4)
        assert len(sim.queue) > 200
        num_before = sum(own.sent_at < (c.started_at or 0) < own.started_at for c in flood)
        assert num_before - num_free <= 2


@pytest.mark.parametrize("num_decoders", [1, 3])
@pytest.mark.parametrize("sizes", [(20, 30), (300, 5), (5, 200)])
def test_backlogged_tenants_share_tokens_by_weight_whatever_their_requests(num_decoders, sizes):
    sim = Simulation(num_decoders, scheduling={"max_queued": 5000})
    sim.send(A._replace(weight=3), count=2500)
    sim.send(B, *sizes, count=900)
    sim.run(5)
    sim.served.clear()
    sim.run(60 / num_decoders)
    assert sim.served["a"] / sim.served["b"] == pytest.approx(3, rel=0.1)


def test_time_away_earns_no_credit():
    sim = Simulation()
    sim.send(A, count=1000)
    sim.run(30)
    sim.send(B, count=300)
    sim.served.clear()
    sim.run(15)
    assert sim.served["a"] / sim.served["b"] == pytest.approx(1, rel=0.15)


def test_a_higher_priority_starts_at_once_and_the_preempted_finish_later():
    sim = Simulation()
    low = sim.send(A, output=300, count=20)
    sim.run(1)
    high = sim.send(HIGH, count=5)
    sim.run(30)
    assert all(call.started_at - call.sent_at < 0.3 for call in high)
    assert sum(call.num_requeues for call in low) == 5
    assert [call.num_tokens for call in low] == [300] * 20


def test_priority_is_strict_but_for_one_row_each_ageing_period():
    sim = Simulation(scheduling={"ageing_s": 5})
    sim.send(HIGH, count=900)
    low = sim.send(A, count=50)
    sim.run(28)
    starts = [call.started_at for call in low if call.started_at]
    assert starts == pytest.approx([5, 11, 16, 22, 27], abs=2.5)
    assert not any(call.num_requeues for call in low)


def test_a_spare_grant_of_a_low_priority_does_not_starve_in_its_decoder():
    sim = Simulation(num_rows=1, scheduling={"ageing_s": 5})
    sim.send(HIGH, output=100)
    (low,) = sim.send(A)
    sim.send(HIGH, output=100, count=100)
    sim.run(20)
    assert low.ended_at and len(sim.queue) > 50


def test_long_replies_in_every_row_get_no_other_tenant_refused():
    sim = Simulation()
    hogs = sim.send(A, output=7000, count=20)
    sim.run(2)
    own = sim.send(Tenant("b", max_wait_s=30), count=2)
    sim.run(30)
    assert [(call.error, call.num_tokens) for call in own] == [(None, 30)] * 2
    assert 0 < sum(call.num_requeues for call in hogs) < 8


@pytest.mark.parametrize("num_hogs", [64, 200])  # without and with a backlog
def test_a_tenant_that_holds_every_row_keeps_a_newcomer_waiting_under_a_second(num_hogs):
    sim = Simulation(num_rows=64, num_pages=40_000)
    sim.send(A, output=7000, count=num_hogs)
    sim.run(5)
    (own,) = sim.send(B)
    sim.run(1)
    assert own.started_at


def test_a_cap_on_concurrency_holds_and_calls_for_no_more_decoders():
    sim, counts = Simulation(num_decoders=2), []
    calls = sim.send(A._replace(max_concurrent=3), count=80)
    sim.run(5, lambda: counts.append(sum(b.load().num_requests for b in sim.batchers.values())))
    assert max(counts) == 3 and len(sim.queue) > 20 and sim.queue.demand.num_wanted == 1
    sim.run(20)
    assert all(call.ended_at for call in calls)


def test_tokens_a_minute_hold_after_a_first_minutes_worth():
    sim = Simulation()
    sim.send(A._replace(tokens_per_minute=3000), count=400)
    sim.run(180)
    assert sim.served["a"] == pytest.approx(4 * 3000, rel=0.02)


def test_a_tenant_past_its_tokens_a_minute_is_told_when_to_return():
    sim = Simulation()
    limited = Tenant("a", tokens_per_minute=600, max_wait_s=10)
    sim.send(limited, prompt=1500, output=1)
    sim.run(3)
    (call,) = sim.send(limited)
    assert 70 < call.error.retry_after_s < 90


def offer(sim, tenant, per_second, seconds, **size):
    calls = []
    for _ in range(seconds):
        calls += sim.send(tenant, count=per_second, **size)
        sim.run(1)
    return calls


@pytest.mark.parametrize("size", [{}, {"prompt": 400, "output": 4}])
def test_under_overload_refusals_come_at_once_and_throughput_holds(size):
    peak = Simulation()
    peak.send(A, count=1000, **size)
    peak.run(40)
    sim = Simulation()
    calls = offer(sim, Tenant("a", max_wait_s=5), 50, 40, **size)
    assert sim.served["a"] > 0.97 * peak.served["a"]
    refused = [call for call in calls if call.error]
    assert all(isinstance(c.error, Refused) and 2 <= c.error.retry_after_s <= 4 for c in refused)
    assert sum(call.ended_at == call.sent_at for call in refused) > 0.95 * len(refused) > 1000
    # The limit, and then a Decoder's own backlog and the prefill of this prompt.
    assert 4 < max(call.started_at - call.sent_at for call in calls if call.started_at) < 7


@pytest.mark.parametrize("flooder", [A, HIGH, Tenant("a", max_wait_s=30)])
def test_one_tenants_flood_gets_no_other_refused(flooder):
    sim, own = Simulation(scheduling={"max_queued": 100, "ageing_s": 1}), []
    for _ in range(10):
        flood = offer(sim, flooder, 100, 3)
        own += sim.send(Tenant("b", max_wait_s=10), count=2)
    sim.run(10)
    assert any(call.error for call in flood) and len(sim.queue) <= 100
    assert [(call.error, call.num_tokens) for call in own] == [(None, 30)] * 20


def test_a_flood_of_long_prompts_waits_in_the_queue_and_calls_for_decoders():
    sim = Simulation(num_rows=64)
    sim.send(A, prompt=2000, output=1, count=22)
    sim.run(8)
    (batcher,) = sim.batchers.values()
    assert batcher.load().num_requests <= 2 and len(sim.queue) >= 17
    assert sim.queue.demand.num_wanted == 5


@pytest.mark.parametrize(("num_others", "num_drawn"), [(0, 1), (20, 10)])
def test_a_prefix_draws_requests_until_its_decoder_is_much_the_busier(num_others, num_drawn):
    sim, prefix = Simulation(num_decoders=2, num_rows=64), random_tokens(1000, seed=-1)
    sim.send(A, output=1000, count=num_others)
    (first,) = sim.send(A, prefix=prefix, output=500)
    sim.run(4)
    followers = []
    for _ in range(60):  # in one burst, they would fill its backlog of prompts and spill over
        followers += sim.send(A, prefix=prefix, output=100)
        sim.run(0.15)
    sim.run(4)
    assert {call.decoder for call in followers[:num_drawn]} == {first.decoder}
    assert {call.decoder for call in followers} >= sim.batchers.keys()


def test_another_tenants_prefix_draws_nothing():
    sim, prefix = Simulation(num_decoders=2), random_tokens(1000, seed=-1)
    (first,) = sim.send(A, prefix=prefix, output=100)
    sim.run(1.5)
    assert sim.send(B, prefix=prefix)[0].decoder != first.decoder


def test_the_breaker_trips_under_load_holds_through_a_dip_and_resets():
    sim = Simulation()
    calls = sim.send(A, output=100, count=100)
    sim.run(16)
    (capacity,) = sim.queue.decoders.values()
    assert capacity.breaker.is_tripped and not any(call.is_degraded for call in calls[:10])
    while not all(call.ended_at for call in calls[:-8]):
        sim.run(0.1)
    sim.send(A, output=2000, count=6)  # three quarters full: under the threshold, over the reset
    sim.run(20)
    assert capacity.breaker.is_tripped and calls[-2].is_degraded
    sim.run(40)
    assert not capacity.breaker.is_tripped


@pytest.mark.parametrize("count", [3, 12])
def test_a_burst_of_long_prompts_trips_no_breaker(count):
    sim, states = Simulation(num_rows=64, cost=COST._replace(token=0.006)), []
    (capacity,) = sim.queue.decoders.values()
    calls = sim.send(A, prompt=500, count=count)
    sim.run(5)
    assert len(sim.queue), "the last prompt still waits"
    calls += sim.send(B)
    sim.run(60, lambda: states.append(capacity.breaker.is_tripped))
    assert not any(states) and all(call.ended_at and not call.is_degraded for call in calls)


@pytest.mark.parametrize(("breaker", "delay_s"), [({}, 10), ({"delay_s": 2}, 2)])
def test_the_breaker_trips_only_once_saturation_has_lasted(breaker, delay_s):
    sim = Simulation(breaker=breaker)
    (capacity,) = sim.queue.decoders.values()
    sim.send(A, output=100, count=200)
    sim.run(delay_s + 3)  # the smoothed signal takes 3.8 s to reach the threshold
    assert not capacity.breaker.is_tripped
    sim.run(2)
    assert capacity.breaker.is_tripped


def test_the_breaker_spares_a_tenant_with_nothing_waiting_and_less_than_its_share():
    sim = Simulation()
    flood = sim.send(A, output=100, count=200)
    sim.run(16)
    calls = []
    for _ in range(5):  # each starts before the next comes, and four are B's half of the rows
        calls += sim.send(B, output=5000)
        while not calls[-1].started_at:
            sim.run(0.1)
    assert [call.is_degraded for call in calls] == [False] * 4 + [True]
    assert any(call.is_degraded for call in flood)


@pytest.mark.parametrize(
    ("breaker", "num_rows", "trips"),
    [({}, 8, False), ({}, 1, False), ({"signal": "raw"}, 8, True)],
)
def test_a_lone_user_trips_only_the_raw_signal_and_is_never_degraded(breaker, num_rows, trips):
    sim = Simulation(num_rows=num_rows, breaker=breaker)
    calls = sim.send(A, output=200)
    sim.run(30, lambda: calls.extend(sim.send(A, output=200) if calls[-1].ended_at else ()))
    (capacity,) = sim.queue.decoders.values()
    assert capacity.breaker.is_tripped == trips
    assert len(calls) > 10 and not any(call.is_degraded for call in calls)


def test_a_breaker_that_is_off_never_trips():
    sim = Simulation(breaker={"enabled": False})
    calls = sim.send(A, count=200)
    sim.run(30)
    assert calls[-1].ended_at and not any(call.is_degraded for call in calls)


@pytest.mark.parametrize(("num_streams", "num_wanted"), [(12, 2), (7, 2), (5, 1), (1, 1), (0, 0)])
def test_decoders_go_only_when_the_rest_can_hold_the_running_work(num_streams, num_wanted):
    sim = Simulation(num_decoders=2)
    sim.send(A, output=5000, count=num_streams)
    sim.run(15)
    assert sim.queue.demand.num_wanted == num_wanted


def test_a_burst_that_is_soon_served_calls_for_no_decoder_for_long():
    sim, wanted = Simulation(), []
    sim.send(A, count=30)
    sim.run(10, lambda: wanted.append((sim.now, sim.queue.demand.num_wanted)))
    assert max(count for now, count in wanted if now > 3) == 1
