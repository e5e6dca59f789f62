"""Batching policies and priorities."""

from dataclasses import replace
from queue import SimpleQueue
from unittest import mock

import pytest

from tests.generate import random_tokens, request
from tests.rig import COST, Rig, expected_output
from tokenlift.engine.loop import EngineLoop


def names(batch):
    return sorted(chunk.sequence.request.id for chunk in batch)


def test_a_static_batch_waits_for_its_longest_member():
    rig = Rig(rows=3, is_static=True)
    rig.add(request("a", [1, 2], 2), request("b", [3] * 400, 6))
    steps = [names(rig.step()) for _ in range(4)]
    assert rig.results["a"].tokens and steps[1:3] == [["b"], ["b"]], "all is read, then decoded"
    rig.add(request("late", [4, 5], 2))
    while "late" not in names(batch := rig.step()):
        assert rig.batcher.load().num_rows <= 2 or rig.results["b"].finish
    assert rig.results["b"].finish and names(batch) == ["late"]


@pytest.mark.parametrize(("count", "hold_s"), [(1, 0.07), (2, 0), (3, 0.07), (4, 0), (5, 0)])
def test_a_dynamic_batch_starts_at_a_preferred_size_or_after_the_delay(count, hold_s):
    batcher = Rig(max_queue_delay_s=0.1, preferred_batch_sizes=(2, 4)).batcher
    for index in range(count):
        batcher.add(request(index, [index]), now=index / 1000)
    assert batcher.hold_s(0.03) == pytest.approx(hold_s)
    assert len(batcher.plan(0.03) or batcher.plan(0.1)) == count


def test_once_a_dynamic_batch_runs_others_join_at_once():
    rig = Rig(max_queue_delay_s=0.1, preferred_batch_sizes=(2,))
    rig.add(request(0, [0]), request(1, [1]))
    rig.step()
    rig.add(request(2, [2]))
    assert names(rig.step()) == ["0", "1", "2"]


def test_only_requests_without_a_place_are_given_back():
    rig = Rig(rows=2)
    rig.add(*(request(index, [index]) for index in range(4)))
    assert rig.batcher.requeue_waiting() == [], "none waits behind another yet"
    rig.step()
    assert [p[::2][:2] for p in rig.batcher.requeue_waiting()] == [
        ("2", "requeued"),
        ("3", "requeued"),
    ]
    assert rig.batcher.load().num_requests == 2


def test_the_loop_holds_a_batch_for_its_delay_and_no_longer(make_engine):
    scheduling = {"batching": "dynamic", "max_queue_delay_ms": 500, "preferred_batch_sizes": 3}
    updates = SimpleQueue()
    loop = EngineLoop(make_engine(scheduling=scheduling), updates.put, pytest.fail)
    loop.submit(request("a", [5], 1))
    assert updates.get(timeout=60)[::2] == ([], ["a"])
    while not (progress := updates.get(timeout=60).progress):
        pass
    loop.stop()
    assert progress[0].finish == "length"


def test_an_idle_loop_touches_pages_and_breaks_off_for_a_request(make_engine):
    engine, updates, touches = make_engine(), SimpleQueue(), SimpleQueue()
    engine.touch_page = lambda: touches.put(None) or True  # it never runs out of them
    loop = EngineLoop(engine, updates.put, pytest.fail)
    touches.get(timeout=60)
    loop.submit(request("a", [5], 1))
    assert updates.get(timeout=60).progress[0].finish == "length"
    loop.stop()


@pytest.mark.parametrize(("weights_s", "size"), [(0.010, 38), (0.045, 34), (0.2, 100)])
def test_slo_holds_the_largest_batch_within_tpot_but_no_less_than_is_nearly_free(weights_s, size):
    rig = Rig(rows=100, cost=COST._replace(step=weights_s), follows_slo=True)
    rig.add(*(request(index, [index], 10) for index in range(120)))
    batch = [rig.step() for _ in range(5)][-1]
    assert len(batch) == rig.batcher.load().num_rows == size
    assert weights_s > 0.01 or 0.048 < rig.cost.step_s(batch) <= 0.05


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("short_of", [{"rows": 3}, {"pages": 17}])
def test_a_higher_priority_preempts_the_youngest_of_the_lowest(depth, short_of):
    rig = Rig(depth=depth, **short_of)
    priorities = {"old": 0, "young": 0, "middle": 1, "urgent": 2}
    requests = [
        replace(request(name, random_tokens(50, seed=name), 12), priority=priority)
        for name, priority in priorities.items()
    ]
    for one in requests:
        rig.add(one)
        rig.step(), rig.step()
    rig.step(), rig.step()
    assert rig.requeued == ["young"] and rig.results["urgent"].tokens
    assert not rig.results["old"].finish
    rig.finish()
    assert all(rig.results[one.id].tokens == expected_output(one) for one in requests)


def test_a_requeued_request_is_delivered_even_if_no_step_follows(make_engine):
    engine, unready = make_engine(max_batch_size=1), mock.Mock(is_ready=False)
    engine.add(request("victim", [5], 50))
    engine.step()
    engine.add(replace(request("urgent", [6], 5), priority=1), [unready])
    progress = engine.step()
    engine.cancel("urgent")
    while engine.has_work:
        progress += engine.step()
    assert [(one.request_id, one.finish) for one in progress] == [("victim", "requeued")]
