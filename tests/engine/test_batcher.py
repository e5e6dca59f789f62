import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.generate import random_tokens, request
from tests.rig import COST, LARGE, SMALL, STATES, STOP, Rig, expected_output
from tokenlift.engine.cost import StepCost, Terms
from tokenlift.models.spec import WeightReads

DRAFTS = {"cost": LARGE, "lookup": True, "draft_cost": SMALL}


@settings(max_examples=2500)
@given(
    seed=st.integers(0, 2**32),
    rows=st.integers(1, 6),
    spare_pages=st.sampled_from([0, 0, 1, 3, 10, 100]),
    page_size=st.sampled_from([1, 2, 4, 16]),
    spare_tokens=st.sampled_from([0, 1, 5, 100]),
    cache=st.booleans(),
    depth=st.integers(1, 2),
    num_priorities=st.sampled_from([1, 3]),
    policy=st.sampled_from([{}, {}, {"is_static": True}, {"follows_slo": True}]),
    drafts=st.sampled_from([{}, {}, DRAFTS, {**DRAFTS, "abandon_rate": 0.3}]),
    has_recurrent_draft=st.booleans(),
    windows=st.sampled_from(
        [(0,), (0,), (0, 1), (0, 6), (0, 16, 3), (5,), (17, 4), *[(0, STATES)] * 3]
    ),
)
def test_every_request_ends_with_the_right_tokens_and_no_page_leaks(
    seed,
    rows,
    spare_pages,
    page_size,
    spare_tokens,
    cache,
    depth,
    num_priorities,
    policy,
    drafts,
    has_recurrent_draft,
    windows,
):
    dice = random.Random(seed)
    stems = [random_tokens(40, seed=stem) for stem in range(2)]
    requests = [
        request(
            i,
            dice.choice(stems)[: dice.randint(1, 40)] + random_tokens(dice.choice([0, 0, 5]), i),
            dice.randint(1, 30),
            stop_tokens=dice.choice([(), (STOP,)]),
            score_prompt=dice.random() < 0.2,
        )
        for i in range(dice.randint(1, 14))
    ]
    longest = max(len(one.prompt) + one.sampling.max_tokens for one in requests)
    num_pages = -(-longest // page_size) + spare_pages
    sizes = rows, num_pages, page_size, rows + spare_tokens
    drafts = {**drafts, "has_recurrent_draft": has_recurrent_draft}
    rig = Rig(*sizes, cache, depth, windows=windows, **policy, **drafts)

    cancelled = set()
    for count, one in enumerate(requests, 1):
        rig.add(replace(one, priority=dice.randrange(num_priorities)))
        for _ in range(dice.choice([0, 0, 1, 7])):
            rig.step()
        if dice.random() < 0.2:
            cancelled.add(victim := dice.choice(requests[:count]).id)
            rig.batcher.cancel(victim)
    rig.finish()

    for one in requests:
        if one.id not in cancelled:
            result = rig.results[one.id]
            assert result.finish and result.tokens == expected_output(one)
            scored = [-logprobs.chosen for logprobs in result.prompt_logprobs]
            assert scored == list(range(len(one.prompt) - 1) if one.sampling.score_prompt else [])
            assert result.num_cached_tokens < len(one.prompt)
    for pool in (group.pool for group in rig.cache.groups):
        assert pool.num_free_pages == pool.num_pages
        assert len({pool.allocate() for _ in range(pool.num_pages)}) == pool.num_pages
    assert sorted(rig.batcher._free_rows) == list(range(rows))


@pytest.mark.parametrize("windows", [(0,), (0, 40), (40,)], ids=str)
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("beside_a_stream", [False, True])
def test_requests_that_arrive_together_compute_their_prefix_once(depth, beside_a_stream, windows):
    rig, prefix = Rig(depth=depth, windows=windows), random_tokens(640, seed=0)
    if beside_a_stream:
        rig.add(request("stream", [1], 100))
        rig.step()
    rig.add(*(request(i, prefix + random_tokens(20 - i, seed=i + 1), 1) for i in range(8)))
    rig.finish()
    tails = sum(20 - i for i in range(8))
    assert rig.batcher.stats.num_computed_tokens == 640 + tails + 100 * beside_a_stream


def test_a_prefix_is_found_as_far_as_every_group_still_has_its_pages():
    rig, prompt = Rig(rows=1, pages=40, step_tokens=16, windows=(0, 32)), random_tokens(480, seed=0)
    assert [group.pool.num_pages for group in rig.cache.groups] == [40, 20]
    for name, length in [("first", 480), ("same", 480), ("recent", 400), ("evicted", 100)]:
        rig.add(one := request(name, [*prompt[:length], 1], 1))
        rig.finish()
        assert rig.results[name].tokens == expected_output(one)
    found = [result.num_cached_tokens for result in rig.results.values()]
    assert found == [0, 480, 400, 0]


def test_requests_longer_than_their_window_run_together_in_a_pool_that_holds_one_of_them():
    rig = Rig(rows=4, pages=40, step_tokens=32, windows=(64,))
    rig.add(*(request(i, random_tokens(400, seed=i), 200) for i in range(4)))
    sizes = []
    while rig.batcher.has_work:
        sizes.append(len(rig.step()))
    assert max(sizes) == 4 and rig.batcher.stats.num_preemptions == 0


def steps_beside_a_long_prompt(num_streams, cost=COST):
    """For each full step: the number of streams served, their time, and the step's."""
    rig = Rig(cost=cost)
    rig.add(*(request(i, [i], 500) for i in range(num_streams)))
    rig.step()
    rig.add(request("long", random_tokens(400, seed=0), 1))
    steps = []
    while "long" not in rig.results:
        batch = rig.step()
        decodes = [chunk for chunk in batch if chunk.sequence.request.id != "long"]
        steps.append((len(decodes), rig.cost.step_s(decodes), rig.cost.step_s(batch)))
    assert len(steps) > 2
    return steps[:-1]


def test_a_long_prompt_fills_steps_up_to_the_slo_and_no_further():
    for num_served, _, step_s in steps_beside_a_long_prompt(num_streams=2):
        assert num_served == 2 and 0.048 < step_s <= 0.05


def test_past_the_slo_all_still_decode_and_prompts_get_half_of_the_step():
    for num_served, decode_s, step_s in steps_beside_a_long_prompt(num_streams=50):
        assert num_served == 50 and decode_s > 0.05
        assert step_s == pytest.approx(2 * decode_s, abs=0.002)


def test_where_one_row_misses_the_slo_steps_aim_at_twice_its_time():
    for _, _, step_s in steps_beside_a_long_prompt(1, COST._replace(step=0.1)):
        assert step_s == pytest.approx(0.2, abs=0.002)


def test_a_short_prompt_shares_the_step_with_a_long_one():
    rig = Rig()
    rig.add(request("long", random_tokens(1500, seed=0)))
    rig.step()
    rig.add(request("short", random_tokens(50, seed=1)))
    batch = rig.step()
    assert list(rig.results) == ["short"]
    assert batch[0].count > 50 and rig.cost.step_s(batch) <= 0.2


def test_a_flood_of_short_prompts_does_not_starve_a_long_one():
    rig = Rig()
    rig.add(request("long", random_tokens(600, seed=0), 1))
    for step in range(10):
        rig.add(
            *(request((step, i), random_tokens(30, seed=10 * step + i + 1), 1) for i in range(9))
        )
        rig.step()
    assert "long" in rig.results


def test_the_load_tells_what_awaits_prefill_and_what_is_free():
    rig = Rig(rows=1, pages=100, step_tokens=100)
    rig.add(request(0, random_tokens(320, seed=0)), request(1, random_tokens(160, seed=1)))
    rig.step()
    load = rig.batcher.load()
    assert (load.num_requests, load.num_free_tokens) == (2, 1600 - 320 - 160)
    assert load.groups[0].pending_prefill_s == pytest.approx([0.22, 0.16], rel=0.1)


def test_the_cost_model_learns_a_machine_that_it_misjudged():
    rig, dice = Rig(), random.Random(0)
    truth = StepCost(COST._replace(step=0.005, token=0.003, pair=6e-7))
    errors = []
    for step in range(300):
        if step % 10 == 0:
            rig.add(request(step, random_tokens(dice.randint(10, 90), seed=step), 25))
        if batch := rig.step():
            errors.append(abs(rig.cost.step_s(batch) / truth.step_s(batch) - 1))
            rig.cost.observe(batch, truth.step_s(batch))
    assert errors[0] > 0.4 and max(errors[-50:]) < 0.1


def test_prefill_fills_its_step_though_its_tokens_bring_in_more_experts():
    cost = StepCost(COST, WeightReads(idle_bytes=7.0, idle_share=0.9))
    decode = SimpleNamespace(start=0, count=1, num_logits=1)
    for limit_s in (0.03, 0.06, 0.3):
        count = int(cost.spare_s([decode], limit_s) / COST.token)
        within, beyond = (
            cost.work_s(Terms(1, 1 + added, 1, 1, 0.5)) for added in (count, count + 1)
        )
        assert within <= limit_s < beyond


def test_one_stalled_step_barely_moves_the_cost_model():
    rig = Rig()
    rig.add(request(0, [1]))
    batch = rig.step()
    before = rig.cost.step_s(batch)
    rig.cost.observe(batch, 60.0)
    assert before < rig.cost.step_s(batch) < 1.25 * before
