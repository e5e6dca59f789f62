import pickle
from dataclasses import replace

import pytest

from tokenlift.config.settings import parse_settings
from tokenlift.protocol.errors import Refused, Unavailable
from tokenlift.protocol.request import Tenant
from tokenlift.protocol.scheduling import Build, CacheLoad, Load, Report, TenantLoad, Ticket
from tokenlift.scheduling.placement import LEASE_S
from tokenlift.scheduling.queue import Queue


def load(num_requests=0, pending_prefill_s=(), num_free_tokens=100_000, **changes):
    groups = (TenantLoad("", 0, num_requests, 0, pending_prefill_s),)
    cache = (CacheLoad(100_000, num_free_tokens),)
    idle = Load(4, groups, {}, cache, 0.011, 0.014, 0.001, prompt_token_s=0.001, step_s=0.05)
    return replace(idle, **changes)


def make_queue(sizes, decoders="a", **changes):
    queue = Queue(parse_settings({"scheduling": {"max_queued": 20}}))
    queue.tick(0)
    for name in decoders:
        queue.update(Report(name, load(**changes)))
    for index, size in enumerate(sizes):
        assert queue.add(Ticket(str(index), size), 0) == {}
    return queue


def granted(queue, now=0.0):
    return [int(grant.request_id) for grant in queue.grant(now)]


def test_a_decoder_holds_two_grants_beyond_its_rows_and_a_freed_one_is_refilled():
    queue = make_queue([10] * 9)
    assert granted(queue) == [0, 1, 2, 3, 4, 5]
    queue.update(Report("a", load(6), arrived=tuple("012345")))
    assert granted(queue) == []
    queue.update(Report("a", load(5)))
    assert granted(queue) == [6]


def test_no_spare_grant_can_overtake_a_crowded_out_tenant_on_the_way_to_its_row():
    queue = make_queue([10] * 9)
    granted(queue)
    queue.add(Ticket("9", 10, tenant=Tenant("newcomer")), 0)
    queue.update(Report("a", load(3), arrived=tuple("012345")))
    assert granted(queue) == [9]
    queue.update(Report("a", load(4), arrived=("9",)))
    assert granted(queue) == [6, 7]


def test_a_beam_search_takes_a_row_for_each_beam_and_is_not_passed():
    queue = make_queue([10] * 3)
    queue.add(Ticket("3", 10, beam_width=4), 0)
    queue.add(Ticket("4", 10), 0)
    assert granted(queue) == [0, 1, 2]
    queue.update(Report("a", load(2), arrived=tuple("012")))
    assert granted(queue) == [3]
    assert queue.decoders["a"].num_requests == 6


def test_a_beam_search_is_refused_while_every_breaker_is_open():
    queue, search = make_queue([], decoders="ab"), Ticket("0", 10, beam_width=2)
    queue.decoders["a"].breaker.is_tripped = True
    assert queue.add(search, 0) == {}
    queue.decoders["b"].breaker.is_tripped = True
    assert isinstance(queue.add(replace(search, request_id="1"), 0)["1"], Refused)
    exempt = replace(search, request_id="2", tenant=Tenant("b", is_breaker_exempt=True))
    assert queue.add(exempt, 0) == queue.add(Ticket("3", 10), 0) == {}


@pytest.mark.parametrize(
    ("room", "num_admitted"),
    [({}, 16), ({"num_requests": 64}, 4), ({"num_free_tokens": 4100}, 6)],
)
def test_long_replies_count_as_a_wait_only_where_they_find_no_room(room, num_admitted):
    queue = make_queue([], num_rows=64, full_step_s=0.5, **room)  # a reply is 16 s of its work
    long = {"min_new_tokens": 2000, "max_new_tokens": 2000, "tenant": Tenant(max_wait_s=60)}
    assert sum(not queue.add(Ticket(str(n), 10, **long), 0) for n in range(16)) == num_admitted


def test_only_a_refusal_for_too_long_a_wait_may_be_repeated():
    queue = make_queue([10] * 20)
    assert not queue.add(Ticket("full", 10), 0)["full"].is_for_backlog
    refusal = queue.add(Ticket("slow", 10, tenant=Tenant(max_wait_s=0.01)), 0)["slow"]
    assert pickle.loads(pickle.dumps(refusal)).is_for_backlog


def test_a_decoder_has_room_only_if_no_queued_request_would_take_it():
    queue = make_queue([], decoders="ab")
    queue.update(Report("a", load(6)))
    assert queue.decoders_with_room() == {"b"}
    queue.add(Ticket("0", 10), 0)
    assert queue.decoders_with_room() == set()


def test_a_grant_that_never_arrives_runs_out():
    queue = make_queue([10] * 7)
    granted(queue)
    assert (granted(queue, LEASE_S - 0.1), granted(queue, LEASE_S)) == ([], [6])


def test_a_grant_that_a_slow_step_holds_up_does_not_run_out():
    queue = make_queue([10] * 7)
    granted(queue)
    queue.update(Report("a", load(), held=tuple("012345")))
    assert granted(queue, 10 * LEASE_S) == []


def test_the_choices_that_will_follow_a_request_count_as_queued():
    queue = make_queue([], decoders="")
    refusals = [queue.add(Ticket(str(index), 10, num_followers=9), 0) for index in range(3)]
    assert [list(refused) for refused in refusals] == [[], [], ["2"]]


def test_a_queue_full_of_one_tenants_admitted_choices_refuses_only_that_tenant():
    queue = make_queue([], decoders="")
    for index in range(30):
        queue.add(Ticket(str(index), 10, is_admitted=True), 0)
    assert queue.add(Ticket("other", 10, tenant=Tenant("b")), 0) == {}
    assert list(queue.add(Ticket("own", 10), 0)) == ["own"]


def test_a_request_is_not_granted_a_decoder_whose_context_has_become_too_short():
    queue = make_queue([100, 5000], decoders="")
    queue.update(Report("new", load(), build=Build(made_at=1, max_context=2048)))
    assert granted(queue) == [0] and isinstance(queue.tick(1)["1"], Unavailable)


def test_a_reply_that_has_begun_outlasts_a_failed_start():
    queue = make_queue([10], decoders="")
    queue.add(Ticket("1", 10, is_admitted=True, is_resumed=True), 0)
    queue.start_failure = "a blip"
    assert list(queue.tick(1)) == ["0"]
    queue.update(Report("a", load()))
    assert granted(queue) == [1]


def test_the_backlog_of_prompts_stays_in_the_queue():
    assert granted(make_queue([150] * 6)) == [0, 1, 2]
    assert granted(make_queue([2000] * 6)) == [0]


def test_slow_steps_allow_two_steps_of_backlog():
    assert granted(make_queue([150] * 6, step_s=0.35)) == [0, 1, 2, 3, 4]


def test_short_prompts_pass_a_long_one_only_while_another_is_in_prefill():
    assert granted(make_queue([2000, 2000, 250, 250, 250])) == [0, 2, 3]
    nearly_prefilled = make_queue([2000, 50], num_requests=2, pending_prefill_s=(0.3, 0.2))
    assert granted(nearly_prefilled) == []


def test_nothing_passes_a_request_that_waits_for_pages():
    queue = make_queue([900, 10], num_requests=1, num_free_tokens=500, pending_prefill_s=(2.0,))
    assert granted(queue) == []


def test_requests_spread_over_the_decoders_that_are_left():
    queue = make_queue([10] * 4, decoders="abc")
    queue.remove_decoder("b")
    assert [grant.decoder_id for grant in queue.grant(0)] == ["a", "c", "a", "c"]


def test_requests_wait_for_the_first_decoder_unless_withdrawn():
    queue = make_queue([10] * 3, decoders="")
    assert granted(queue) == []
    queue.withdraw("1")
    queue.update(Report("a", load()))
    assert granted(queue) == [0, 2]


def test_a_full_queue_refuses_all_but_those_that_were_admitted():
    queue = make_queue([10] * 20)
    (refusal,) = queue.add(Ticket("new", 10), 0).values()
    assert isinstance(refusal, Refused) and "max_queued" in str(refusal)
    assert queue.add(Ticket("20", 10, is_admitted=True, is_resumed=True), 0) == {}
    assert queue.add(Ticket("21", 10, waited_s=1), 0) == {}
    assert granted(queue)[:2] == [20, 0]


def test_a_decoder_that_failed_a_request_gets_no_other():
    queue = make_queue([10] * 3, decoders="ab")
    queue.add(Ticket("3", 10, suspect="a"), 0)
    assert [grant.decoder_id for grant in queue.grant(0)] == ["b"] * 4


def test_one_decoder_is_emptied_for_a_request_that_must_run_alone():
    queue = make_queue([10] * 2, decoders="ab", num_requests=1)
    for name in "89":
        queue.add(Ticket(name, 10, is_resumed=True, batch_limit=1), 0)
    assert [grant[:2] for grant in queue.grant(0)] == [("0", "b"), ("1", "b")]
    queue.update(Report("a", load()))
    queue.add(Ticket("2", 10), 0)
    assert [grant[:2] for grant in queue.grant(0)] == [("9", "a"), ("2", "b")]


def test_suspects_run_only_beside_each_other_and_until_they_are_cleared():
    queue = make_queue([10])
    for name in "12345":
        queue.add(Ticket(name, 10, is_resumed=True, batch_limit=3), 0)
    assert granted(queue) == [5, 4, 3]
    queue.update(Report("a", load(2, batch_limit=3), arrived=tuple("345")))
    assert granted(queue) == [2]
    queue.update(Report("a", load(1), arrived=("2",)))  # it is cleared, and must not be put at risk
    assert granted(queue) == []
    queue.update(Report("a", load()))
    assert granted(queue) == [1]
    queue.update(Report("a", load(1), arrived=("1",)))
    assert granted(queue) == [0]


def test_a_begun_reply_prefers_a_decoder_with_the_same_numerics():
    queue = make_queue([], decoders="")
    queue.update(Report("idle", load(), numerics="avx2"))
    queue.update(Report("busy", load(3), numerics="avx512"))
    for name, numerics in enumerate(["avx512", "", "neon"]):
        queue.add(Ticket(str(name), 10, numerics=numerics), 0)
    assert [grant.decoder_id for grant in queue.grant(0)] == ["busy", "idle", "idle"]


def test_a_grant_that_crosses_a_cancellation_is_taken_back():
    queue = make_queue([10] * 7)
    assert len(granted(queue)) == 6
    queue.cancel("0")
    assert granted(queue) == [6]


def test_a_request_runs_only_on_its_own_weights():
    old, new = Build("old", 1), Build("new", 2)
    queue = make_queue([], decoders="")
    queue.update(Report("a", load(), build=old))
    queue.add(Ticket("0", 10, build=new), 0)
    queue.add(Ticket("1", 10, build=old), 0)
    assert granted(queue) == [1] and queue.tick(1) == {}
    queue.remove_decoder("a")
    queue.update(Report("b", load(), build=new))
    queue.add(Ticket("2", 10, build=old, is_admitted=True, is_resumed=True), 1)
    assert granted(queue) == [0]
    assert "model was changed" in str(queue.tick(2)["2"])


def test_a_wait_has_the_tenants_limit_unless_the_reply_has_begun():
    queue = make_queue([10], num_requests=6)
    queue.add(Ticket("nightly", 10, tenant=Tenant("nightly", max_wait_s=100)), 0)
    queue.add(Ticket("begun", 10, is_admitted=True), 0)
    assert [list(queue.tick(now)) for now in (59, 61, 101, 999)] == [[], ["0"], ["nightly"], []]


def test_time_without_a_decoder_is_no_part_of_the_wait_for_a_row():
    queue = make_queue([10], num_requests=6)
    assert queue.tick(1) == queue.tick(40) == {}
    queue.remove_decoder("a")
    assert queue.tick(41) == queue.tick(140) == {}
    queue.update(Report("b", load(6)))
    assert [list(queue.tick(now)) for now in (141, 159, 161)] == [[], [], ["0"]]


def test_a_tick_looks_only_at_the_requests_that_are_new_or_due(monkeypatch):
    queue, seen = make_queue([10] * 9, num_requests=6), []
    queue.tick(1)
    monkeypatch.setattr(queue.decoders["a"], "can_run", lambda t: not seen.append(t.request_id))
    queue.add(Ticket("new", 10), 2)
    for index in range(8):
        queue.withdraw(str(index))
    assert queue.tick(3) == queue.tick(4) == {} and seen == ["new"]
    assert [list(queue.tick(now)) for now in (61, 63)] == [["8"], ["new"]]


def test_without_a_decoder_requests_wait_for_a_start_and_learn_why_it_fails():
    queue = make_queue([10], decoders="")
    assert queue.tick(599) == {}
    assert "start_timeout_s" in str(queue.tick(601)["0"])
    queue.add(Ticket("1", 10), 601)
    queue.add(Ticket("2", 10, tenant=Tenant("ops", is_operator=True)), 601)
    queue.start_failure = "no memory"
    errors = queue.tick(602)
    assert all(isinstance(errors[name], Unavailable) for name in "12")
    assert "no memory" in str(errors["2"]) and "no memory" not in str(errors["1"])


@pytest.mark.parametrize(("num_free", "expected"), [(1200, [0, 1]), (1000, [0]), (500, [])])
def test_a_long_prompt_needs_only_a_window_of_a_windowed_pool(num_free, expected):
    cache = CacheLoad(100_000, 100_000), CacheLoad(5000, num_free, max_held_tokens=600)
    queue = make_queue([4000, 4000], num_requests=1, cache=cache, prompt_token_s=1e-6)
    assert granted(queue) == expected
