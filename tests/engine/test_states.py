"""Recurrent layers: which of their states stay in the cache, and that none of it changes a bit."""

import pytest

from tests.engine.test_beams import beams_of, search
from tests.engine.test_speculation import FEW, steady_costs  # noqa: F401
from tests.generate import generate, random_tokens, request
from tests.models import variants
from tests.rig import STATES, Rig, expected_output

PAGE = 16
SAMPLED = {"temperature": 1.0, "num_logprobs": 2}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return variants.save(tmp_path_factory.mktemp("hybrid"), "qwen3_5", max_position_embeddings=4096)


def run(rig, name, prompt, max_tokens=1):
    rig.add(one := request(name, prompt, max_tokens))
    rig.finish()
    assert rig.results[name].tokens == expected_output(one)
    return rig.results[name]


def test_a_second_turn_recomputes_at_most_a_page(make_engine, hybrid):
    engine, first = make_engine(hybrid), random_tokens(1900, 1)
    (reply,) = generate(engine, [request(0, first, 100, **SAMPLED)])
    second = request(1, [*first, *reply.tokens, *random_tokens(30, 2)], **SAMPLED)
    before = engine.stats.num_computed_tokens
    (result,) = generate(engine, [second])
    assert result.num_cached_tokens == 2000 - PAGE
    assert engine.stats.num_computed_tokens - before == PAGE + 30 + 7
    assert [result] == generate(make_engine(hybrid), [second])


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("length", range(640, 640 + PAGE, 3))
def test_a_turn_hits_although_its_template_has_dropped_the_thinking(depth, length):
    """The prompt's last four tokens opened the thinking, and the history has none of it."""
    rig, first = Rig(depth=depth, windows=(0, STATES)), random_tokens(length, 1)
    run(rig, "first", first, 200)
    result = run(rig, "second", first[:-4] + random_tokens(50, 2))
    assert result.num_cached_tokens == (length - 4) // PAGE * PAGE


def test_a_long_reply_leaves_one_state_and_evicts_no_other_conversation():
    rig = Rig(pages=48, windows=(0, STATES))  # which has 12 states
    run(rig, "other", other := random_tokens(44, 1))
    run(rig, "long", random_tokens(12, 2), 40 * PAGE)
    assert run(rig, "again", other).num_cached_tokens == 32


def test_a_prefix_that_two_prompts_have_shared_is_cached_for_the_third():
    rig, system = Rig(windows=(0, STATES)), random_tokens(330, 0)
    results = [run(rig, str(n), system + random_tokens(100, n + 1)) for n in range(3)]
    assert results[2].num_cached_tokens == 320


def test_a_state_that_requests_have_resumed_from_outlasts_the_one_that_left_it():
    rig, system = Rig(step_tokens=160, windows=(0, STATES)), random_tokens(320, 0)
    rig.add(*(request(n, system + random_tokens(60, n + 1), 40) for n in range(3)))
    rig.finish()
    assert run(rig, "later", system + random_tokens(60, 9)).num_cached_tokens == 320


def test_a_prompt_takes_whole_steps_when_only_a_spare_state_is_left():
    sizes = {"pages": 27, "page_size": 4, "step_tokens": 36}  # which give six states
    rig = Rig(**sizes, cache=False, windows=(0, STATES), tpot_s=1.0)
    rig.add(*(request(n, [n + 1], 4) for n in range(4)), request("long", random_tokens(60, 0), 1))
    counts = [chunk.count for _ in range(2) for chunk in rig.step() if chunk.count > 1]
    assert counts == [32, 28]


@pytest.mark.parametrize("depth", [1, 2])
def test_the_choices_of_one_prompt_compute_it_once(depth):
    rig, prompt = Rig(depth=depth, step_tokens=100, windows=(0, STATES)), random_tokens(1000, 0)
    rig.add(*(request(n, prompt, 1) for n in range(8)))
    rig.finish()
    assert rig.batcher.stats.num_computed_tokens == 1000 + 7 * (1000 % PAGE)


def test_requests_that_enter_a_page_together_need_few_more_states_than_one_each():
    rig = Rig(pages=4 * 20, cache=False, windows=(0, STATES))  # which has 20 states
    rig.add(*(request(n, random_tokens(12, n), 40) for n in range(16)))
    assert max(len(rig.step()) for _ in range(12)) == 16
    rig.finish()
    assert rig.batcher.stats.num_preemptions == 0


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("method", ["ngram", "draft"])
def test_rejected_drafts_roll_back(make_engine, hybrid, tmp_path, method, depth):
    requests = [
        request(n, random_tokens(20 + 7 * n, n), 120, seed=n, logit_bias=FEW, **SAMPLED)
        for n in range(2)
    ]
    drafts = {"method": method}
    if method == "draft":  # a hybrid too, so its own states roll back as well
        drafts["draft_model"] = str(variants.save(tmp_path, "qwen3_next"))
    results = generate(make_engine(hybrid, depth=depth, speculation=drafts), requests)
    assert results == generate(make_engine(hybrid), requests)
    assert sum(one.num_accepted for one in results) > 10 < sum(one.num_rejected for one in results)


def test_beams_fork_a_state(make_engine, hybrid):
    searches, engine = [search(0, random_tokens(40, 1), 3, 40)], make_engine(hybrid)
    # An engine with one row can't fork: it computes each beam from its tokens.
    assert beams_of(engine, searches) == beams_of(make_engine(hybrid, max_batch_size=1), searches)
    assert all(pool.num_free_tokens == pool.num_tokens for pool in engine.load().cache)
