"""How far requests are drafted, on a simulated clock."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.generate import random_tokens, request
from tests.rig import LARGE, SMALL, Rig, expected_output
from tokenlift.engine.speculation.ngram import NgramDrafter, SuffixAutomaton
from tokenlift.models.spec import WeightReads

WITH_A_MODEL = {"cost": LARGE, "lookup": True, "draft_cost": SMALL}


def unpredictable(tokens):
    return hash(tuple(tokens)) % 40_000


def copying(tokens):
    return tokens[-50]


def speed_up(num_requests=1, length=200, **options):
    """Over the same device without drafts."""
    plain = {key: options[key] for key in ("cost", "next_token") if key in options}
    rigs = [Rig(**plain), Rig(**options)]
    for rig in rigs:
        rig.add(*(request(i, random_tokens(50, i, 40_000), length) for i in range(num_requests)))
        rig.finish()
    assert [r.tokens for r in rigs[0].results.values()] == [
        r.tokens for r in rigs[1].results.values()
    ]
    return rigs[0].elapsed_s / rigs[1].elapsed_s, rigs[1]


def num_drafts(batch):
    return sum(len(chunk.drafts) for chunk in batch)


@given(st.lists(st.integers(0, 3), max_size=60))
def test_the_longest_repeated_end_is_found(tokens):
    suffixes = SuffixAutomaton()
    for end, token in enumerate(tokens, 1):
        suffixes.add(token)
        text = bytes(tokens[:end])
        length, source = suffixes.match()
        assert length == max(n for n in range(end) if text[end - n :] in text[:-1])
        assert not length or (source < end and text[source - length : source] == text[-length:])


@pytest.mark.parametrize("hit_rate", [0.5, 0.7, 0.95])
def test_drafts_give_nearly_what_the_best_fixed_length_would(hit_rate):
    gain, rig = speed_up(length=400, **WITH_A_MODEL, hit_rate=hit_rate, next_token=unpredictable)

    def fixed(count):
        rows_s = rig.cost.decode_s(count + 1, 250)
        tokens = sum(hit_rate**i for i in range(count + 1))
        return tokens * rig.cost.one_row_s / (rows_s + count * SMALL.step)

    assert gain > 0.85 * max(map(fixed, range(9))) > 1


@pytest.mark.parametrize("drafts", [{"lookup": True}, WITH_A_MODEL], ids=["ngram", "draft"])
@pytest.mark.parametrize(("num_requests", "hit_rate"), [(1, 0.0), (40, 0.0), (40, 0.7)])
def test_where_drafts_cannot_help_they_cost_under_three_percent(drafts, num_requests, hit_rate):
    length = 400 if num_requests == 1 else 40
    gain, _ = speed_up(num_requests, length, **drafts, hit_rate=hit_rate, next_token=unpredictable)
    assert gain > 0.97


def test_drafts_stop_while_they_miss_and_come_back_by_themselves():
    rig = Rig(**WITH_A_MODEL, hit_rate=0.0, next_token=unpredictable)
    rig.add(request(0, [1, 2], 1500))
    assert sum(num_drafts(rig.step()) > 0 for _ in range(200)) < 30
    rig.hit_rate = 0.9
    counts = [num_drafts(rig.step()) for _ in range(200)]
    assert sum(counts[-20:]) > 3 * 20


def test_a_draft_model_that_missed_in_other_requests_is_tried_less_and_recovers():
    rig = Rig(**WITH_A_MODEL, hit_rate=0.0, next_token=unpredictable)

    def num_drafted(name):
        rig.add(request(name, [1, name], 100))
        rig.finish()
        return rig.results[str(name)].num_rejected + rig.results[str(name)].num_accepted

    counts = [num_drafted(name) for name in range(8)]
    assert counts[-1] <= counts[0] / 2
    rig.hit_rate = 0.9
    assert [num_drafted(name) for name in range(8, 11)][-1] > 70


def test_a_draft_model_that_was_measured_as_too_slow_is_tried_again():
    misjudged = SMALL._make(8 * seconds for seconds in SMALL)
    rig = Rig(cost=LARGE, draft_cost=misjudged, next_token=unpredictable)
    rig.draft_cost = SMALL
    for index in range(12):
        rig.add(request(index, [index], 150))
        rig.finish()
    assert rig.results["0"].num_accepted == 0 and rig.results["11"].num_accepted > 80


def test_drafting_at_most_doubles_the_time_between_steps():
    rig = Rig(**WITH_A_MODEL, hit_rate=1.0, next_token=unpredictable)
    rig.add(request(0, random_tokens(400, seed=0), 300))
    while not rig.results:
        rig.step()
    while rig.batcher.has_work:
        started_s = rig.elapsed_s
        rig.step()
        assert rig.elapsed_s - started_s < 2.05 * rig.cost.decode_s(1, 700)
    assert rig.results["0"].num_accepted > 200


def test_where_steps_overlap_a_reply_is_drafted_from_its_start():
    rig = Rig(**WITH_A_MODEL, depth=2, step_tokens=16, hit_rate=1.0, next_token=unpredictable)
    rig.add(request(0, random_tokens(90, seed=0), 300))
    while not rig.results:
        rig.step()
    assert any(num_drafts(rig.step()) for _ in range(9))


def edited(tokens):
    """Copies the text of 50 tokens before, but for one token in 30."""
    return copying(tokens) if len(tokens) % 30 else unpredictable(tokens)


@pytest.mark.parametrize(
    "options",
    [
        {"cost": LARGE._replace(token=0.002), "lookup": True, "next_token": edited},
        {**WITH_A_MODEL, "hit_rate": 0.8, "next_token": unpredictable},
    ],
    ids=["ngram", "draft"],
)
def test_steps_with_drafts_overlap_and_gain_nearly_as_much(options):
    (waiting, _), (overlapped, rig) = (speed_up(length=400, depth=n, **options) for n in (1, 2))
    assert overlapped > 0.85 * waiting > 1.3 and rig.num_moved > 5
    rig.add(request("next", random_tokens(50, 1, 40_000), 400))
    for _ in range(40):
        rig.step()
        assert rig.in_flight  # it was launched before the step that has just ended
    assert rig.results["next"].num_accepted > 20


def test_a_host_with_no_time_to_spare_seldom_looks_in_vain(monkeypatch):
    looks, draft = [], NgramDrafter.draft
    monkeypatch.setattr(NgramDrafter, "draft", lambda *args: looks.append(1) or draft(*args))
    rig = Rig(cost=LARGE, lookup=True, depth=2, next_token=unpredictable, host_s=LARGE.step)
    rig.add(request(0, [1], 100))
    rig.finish()
    assert 5 < len(looks) < 15


def test_a_compute_bound_batch_is_not_looked_at(monkeypatch):
    monkeypatch.setattr(SuffixAutomaton, "add", pytest.fail)
    rig = Rig(cost=LARGE, lookup=True, depth=2, next_token=unpredictable)
    rig.add(*(request(i, [i], 30) for i in range(12)))
    for _ in range(25):
        rig.step()
    assert len(rig.results) == 12


@pytest.mark.parametrize("host_share", [0.1, 1.0])
def test_overlapping_steps_find_a_repeat_that_begins_in_mid_reply(host_share):
    def next_token(tokens):
        return unpredictable(tokens) if len(tokens) < 80 else copying(tokens)

    rig = Rig(
        cost=LARGE, lookup=True, depth=2, next_token=next_token, host_s=host_share * LARGE.step
    )
    rig.add(request(0, [1], 280))
    rig.finish()
    assert rig.results["0"].num_accepted > 130


def test_drafts_stop_while_the_batch_is_full_and_come_back_after():
    rig = Rig(**WITH_A_MODEL, next_token=unpredictable)
    rig.add(request("long", [1, 2], 200), *(request(i, [i], 20) for i in range(40)))
    while rig.batcher.load().num_requests > 1:
        batch = rig.step()
        assert len(batch) < 20 or not num_drafts(batch)
    assert sum(num_drafts(rig.step()) for _ in range(20)) > 20


def test_the_lookup_takes_over_where_it_promises_more_than_the_model():
    gain, rig = speed_up(**WITH_A_MODEL, hit_rate=0.8, next_token=copying)
    assert gain > 3.5 and rig.num_draft_reads < 80


def test_each_request_gets_a_length_of_its_own():
    rig = Rig(
        cost=LARGE, lookup=True, next_token=lambda t: copying(t) if t[0] else unpredictable(t)
    )
    rig.add(*(request(i, [i, *random_tokens(60, i, 40_000)], 200) for i in (0, 1)))
    while not (rig.results and rig.results.get("1") and rig.results["1"].finish):
        rig.step()
    assert rig.results["1"].num_accepted > 140 and rig.results["0"].num_rejected == 0


@pytest.mark.parametrize("seed", range(5))
def test_drafting_does_not_slow_the_reading_of_a_prompt(seed):
    prompt = random_tokens(random.Random(seed).randint(2, 90), seed)

    def first_token_s(**drafts):
        rig = Rig(
            **{"cost": LARGE, **drafts}, next_token=copying if len(prompt) > 50 else unpredictable
        )
        rig.add(request("stream", random_tokens(60, 9), 900))
        while len(rig.results["stream"].tokens if rig.results else ()) < 30:
            rig.step()
        rig.add(request("new", prompt))
        started_s = rig.elapsed_s
        while "new" not in rig.results:
            rig.step()
        return rig.elapsed_s - started_s

    assert first_token_s(**WITH_A_MODEL) < 1.001 * first_token_s()  # the stream is a little ahead


@pytest.mark.parametrize(("output", "num_checked"), [((), 0), ((7,), 8)], ids=["new", "resumed"])
def test_nearly_free_drafts_join_a_prefill_unless_a_first_token_waits(output, num_checked):
    rig = Rig(cost=LARGE._replace(token=0.0002, logit_row=1e-5), lookup=True, next_token=copying)
    rig.add(request("stream", random_tokens(60, 0, 40_000), 900))
    for _ in range(10):
        rig.step()
    rig.add(replace(request("new", random_tokens(100, 1)), output=output))
    batch = rig.step()
    assert num_drafts(batch) == num_checked and batch[-1].count == 100 + len(output)


def test_the_draft_model_reads_a_shared_prefix_once():
    rig, prefix = Rig(**WITH_A_MODEL), random_tokens(320, seed=0)
    for index in range(3):
        rig.add(one := request(index, [*prefix, index], 100))
        rig.finish()
        assert rig.results[one.id].tokens == expected_output(one)
        assert rig.results[one.id].num_accepted > 30
    assert rig.num_draft_reads < 2 * 320 + 3 * 100


def test_fewer_drafts_are_verified_where_each_reads_more_experts():
    def num_verified(reads):
        rig = Rig(cost=LARGE._replace(token=0.002), draft_cost=SMALL, hit_rate=0.6, reads=reads)
        rig.add(request(0, [1, 2, 3], 300))
        rig.finish()
        return rig.results["0"].num_accepted + rig.results["0"].num_rejected

    assert num_verified(WeightReads(idle_bytes=12.0, idle_share=0.94)) < num_verified(None) / 4
