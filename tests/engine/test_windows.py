"""Layers with a sliding window free the pages that have left it."""

from dataclasses import replace

import pytest

from tests.engine.test_speculation import steady_costs  # noqa: F401
from tests.generate import collect, generate, random_tokens, request
from tests.models import variants
from tokenlift.engine.kv_cache.groups import Group
from tokenlift.protocol.request import Search

WINDOW = 128
SAMPLED = {"temperature": 1.0, "num_logprobs": 2}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """As in Gemma 3, five layers have a window for each one that has none."""
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    folder = tmp_path_factory.mktemp("gemma")
    return variants.save(folder, "gemma3_text", WINDOW, num_hidden_layers=6, layer_types=kinds)


@pytest.fixture
def keeping_all_pages(make_engine, gemma, monkeypatch):
    """The results of an engine that frees nothing."""

    def run(requests):
        with monkeypatch.context() as patch:
            patch.setattr(Group, "slide", lambda *_: None)
            engine = make_engine(gemma, prefix_cache=False, kv_cache_tokens=16_384)
            return [generate(engine, [one])[0] for one in requests]

    return run


def test_a_request_of_eight_windows_holds_under_a_third_of_the_cache(
    make_engine, gemma, keeping_all_pages
):
    one = request(0, random_tokens(7 * WINDOW, 1), WINDOW, **SAMPLED)
    engine, results, shares = make_engine(gemma, max_batch_size=4, max_step_tokens=32), {}, []
    engine.add(one)
    while engine.has_work:
        collect(results, engine.step())
        full, windowed = (pool.num_tokens - pool.num_free_tokens for pool in engine.load().cache)
        shares.append((full + 5 * windowed) / (6 * 8 * WINDOW))
    assert 0.27 < max(shares) < 1 / 3
    assert [results["0"]] == keeping_all_pages([one])


@pytest.mark.parametrize("depth", [1, 2])
def test_shared_prefixes_drafts_and_preemption_change_no_bit(
    make_engine, gemma, keeping_all_pages, depth
):
    stem = random_tokens(400, 9)
    requests = [
        request(n, stem[: 100 * n] + random_tokens(30, n), 150, seed=n, **SAMPLED) for n in range(5)
    ]
    drafts = {"method": "draft", "draft_model": str(gemma)}
    sizes = {"kv_cache_tokens": 800, "max_batch_size": 4, "max_step_tokens": 70}
    engine = make_engine(gemma, depth=depth, speculation=drafts, **sizes)
    results = generate(engine, requests)
    for _ in range(2):  # the crowd may have evicted a part of its prefix
        results += generate(engine, requests[-1:])
    *others, last = keeping_all_pages(requests)
    assert results == [*others, last, last, last]
    assert engine.stats.num_preemptions and results[-1].num_cached_tokens == 416
    assert results[-1].num_accepted


def test_beams_fork_past_the_window(make_engine, gemma, monkeypatch):
    one = replace(request(0, random_tokens(300, 1), 40, num_logprobs=3), search=Search(3))

    def search(engine):
        engine.add(one)
        while not (ended := engine.step()):
            pass
        assert all(pool.num_free_tokens == pool.num_tokens for pool in engine.load().cache)
        return ended[0].beams

    found = search(make_engine(gemma))
    # An engine with one row can't fork: it computes each beam from its tokens.
    assert found == search(make_engine(gemma, max_batch_size=1))
