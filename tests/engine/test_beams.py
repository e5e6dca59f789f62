"""Beam search, against transformers'."""

from dataclasses import replace

import pytest
import torch
from transformers import LlamaForCausalLM

from tests.banned import has_phrase
from tests.generate import generate, random_tokens, request
from tokenlift.models.checkpoint.tokenizer_files import load_tokenizer
from tokenlift.protocol.request import Ban, Search, Tenant
from tokenlift.text.tokenizer import Tokenizer

STOP, BIAS = 2, {2: 3.0}  # so that beams end at many lengths


def search(name, prompt, width, max_tokens=24, length_penalty=1.0, bias=BIAS, **sampling):
    rules = {"stop_tokens": (STOP,), "num_logprobs": width + 1, "logit_bias": bias, **sampling}
    return replace(request(name, prompt, max_tokens, **rules), search=Search(width, length_penalty))


def run(engine, requests):
    for one in requests:
        engine.add(one)
    news = []
    while engine.has_work:
        news += engine.step()
    load = engine.load()
    assert load.num_free_tokens == load.num_cache_tokens and not engine._searches._of_beam
    return news


def beams_of(engine, requests):
    found = {p.request_id: p.beams for p in run(engine, requests) if p.beams}
    return [[list(beam.tokens) for beam in found[one.id]] for one in requests if one.search]


def by_transformers(folder, one, stop=STOP):
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rows = model.generate(
        torch.tensor([one.prompt]),
        num_beams=one.search.width,
        num_return_sequences=one.search.width,
        length_penalty=one.search.length_penalty,
        max_new_tokens=one.sampling.max_tokens,
        min_new_tokens=one.sampling.min_tokens,
        sequence_bias=[[[t], bias] for t, bias in one.sampling.logit_bias.items()] or None,
        eos_token_id=stop,
        pad_token_id=stop,
        do_sample=False,
    )[:, len(one.prompt) :].tolist()
    return [row[: row.index(stop) + 1] if stop in row else row for row in rows]


SEARCHES = [
    search(0, random_tokens(5, 0), 2),
    search(1, random_tokens(16, 1), 4, max_tokens=40),
    search(2, random_tokens(40, 2), 3, length_penalty=0.0),
    search(3, random_tokens(15, 3), 5, length_penalty=2.0),
    search(4, random_tokens(9, 4), 4, length_penalty=-1.0, min_tokens=6),
    search(5, random_tokens(30, 5), 16, max_tokens=10, bias={}),
    search(6, random_tokens(3, 6), 3, max_tokens=1),
]


@pytest.fixture(scope="module")
def expected(tiny_model):
    found = [by_transformers(tiny_model, one) for one in SEARCHES]
    assert len({len(beam) for beams in found for beam in beams}) > 6
    return found


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"depth": 2, "prefix_cache": False},
        {"max_batch_size": 5, "speculation": {"method": "ngram"}},
        {"kv_cache_tokens": 128},
        {"kv_cache_tokens": 160, "depth": 2, "max_batch_size": 3},
        {"max_batch_size": 6, "scheduling": {"batching": "static"}},
    ],
    ids=str,
)
def test_it_returns_transformers_sequences_in_any_crowd(make_engine, expected, options):
    crowd = [request(f"other {i}", random_tokens(20, i), 30) for i in range(3)]
    assert beams_of(make_engine(dtype="float32", **options), [*crowd, *SEARCHES]) == expected


def test_it_returns_transformers_sequences_on_a_real_model(make_engine, smol_model):
    prompt = Tokenizer(load_tokenizer(smol_model), 49152).encode(
        "The three largest cities in France are"
    )
    one = search(0, prompt, 4, max_tokens=20, bias={})
    engine = make_engine(smol_model, "float32", kv_cache_tokens=8192)
    assert beams_of(engine, [one]) == [by_transformers(smol_model, one)]


def test_beams_compute_no_token_twice_and_the_tenant_pays_for_each(make_engine):
    engine = make_engine(prefix_cache=False)
    engine.add(search(0, random_tokens(100, 0), 4, max_tokens=30, bias={STOP: -100.0}))
    assert engine.load().num_requests == 4
    least_free = engine.load().num_cache_tokens
    while engine.has_work:
        engine.step()
        least_free = min(least_free, engine.load().num_free_tokens)
    assert engine.stats.num_computed_tokens == 100 + 4 * 29
    assert engine.load().totals[""].num_output_tokens == 1 + 4 * 29
    assert engine.load().num_cache_tokens - least_free <= 96 + 4 * 48


def test_it_obeys_bans(make_engine, tiny_model):
    engine, tokenizer = make_engine(), Tokenizer(load_tokenizer(tiny_model), 317)
    bias = {token: 9.0 for letter in "abAB" for token in tokenizer.encode(letter)}
    free = search(0, [5, 6], 4, bias=bias)
    beams = beams_of(engine, [free, replace(free, id="1", ban=Ban(("ab", "bbb", "aaaa")))])
    texts = [[tokenizer.vocabulary.decode(beam) for beam in own] for own in beams]
    assert all(has_phrase(text, ["ab", "bbb", "aaaa"]) for text in texts[0])
    assert not any(has_phrase(text, ["ab", "bbb", "aaaa"]) for text in texts[1])
    assert len(set(texts[1])) == 4


@pytest.mark.parametrize("depth", [1, 2])
def test_a_cancelled_or_requeued_search_leaves_nothing(make_engine, depth):
    engine, long = make_engine(max_batch_size=4, depth=depth), {"bias": {STOP: -100.0}}
    for name in ("left", "requeued"):
        engine.add(search(name, [5, 6], 4, **long))
        assert [engine.step() for _ in range(5)] == [[]] * 5
        engine.cancel("left")
    urgent = replace(request("urgent", [7]), priority=1, tenant=Tenant("other"))
    finishes = [(p.request_id, p.finish) for p in run(engine, [urgent]) if p.finish]
    assert finishes == [("requeued", "requeued"), ("urgent", "length")]
    assert generate(engine, [urgent])[0].finish == "length"
