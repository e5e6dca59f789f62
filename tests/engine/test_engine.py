from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaForCausalLM

from tests import tiny
from tests.generate import collect, generate, random_tokens, request
from tokenlift.engine.worker.runner import Runner
from tokenlift.protocol.request import Tenant

RULES = [
    {},
    {"temperature": 0.9, "top_p": 0.9},
    {"temperature": 1.2, "top_k": 20, "score_prompt": True},
    {"temperature": 1.0, "min_p": 0.02, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
]


@pytest.fixture(scope="module")
def requests():
    shared = random_tokens(70, seed=99)
    lengths = [1, 15, 16, 17, 90, 250, 33, 64]
    return [
        request(
            i,
            shared * (i % 2) + random_tokens(length, seed=i),
            40 + 9 * i,
            seed=i,
            num_logprobs=3,
            **RULES[i % 4],
        )
        for i, length in enumerate(lengths)
    ]


@pytest.fixture(scope="module")
def alone(make_engine, requests):
    engine = make_engine(prefix_cache=False, threads=1)
    return [generate(engine, [one])[0] for one in requests]


@pytest.mark.parametrize("depth", [1, 2])
class TestTokensAndLogprobsAreBitIdentical:
    def test_in_a_crowd(self, make_engine, requests, alone, depth):
        assert generate(make_engine(depth=depth, threads=3), requests) == alone

    @pytest.mark.parametrize("step_tokens", [3, 16, 37])
    def test_chunked_any_way(self, make_engine, requests, alone, depth, step_tokens):
        engine = make_engine(depth=depth, max_batch_size=3, max_step_tokens=step_tokens)
        assert generate(engine, requests) == alone

    def test_after_a_cache_hit(self, make_engine, requests, alone, depth):
        engine = make_engine(depth=depth)
        generate(engine, requests)
        again = generate(engine, requests)
        assert again == alone
        assert [result.num_cached_tokens for result in again] == [0, 80, 0, 80, 80, 304, 0, 128]

    @pytest.mark.parametrize("prefix_cache", [True, False])
    def test_after_preemption(self, make_engine, requests, alone, depth, prefix_cache):
        engine = make_engine(depth=depth, kv_cache_tokens=416, prefix_cache=prefix_cache)
        assert generate(engine, requests) == alone
        assert engine.stats.num_preemptions > 0


def test_the_real_model_is_bit_identical_too(make_engine, smol_model):
    requests = [
        request(i, random_tokens(length, i, 40000), 40, seed=i, temperature=0.8, num_logprobs=2)
        for i, length in enumerate([270, 20, 30, 5])
    ]
    roomy = make_engine(smol_model, kv_cache_tokens=2048)
    expected = [generate(roomy, [one])[0] for one in requests]
    assert generate(roomy, requests) == expected
    cramped = make_engine(smol_model, kv_cache_tokens=400, max_batch_size=4, max_step_tokens=29)
    assert generate(cramped, requests) == expected
    assert cramped.stats.num_preemptions > 0


def test_a_request_resumes_elsewhere_from_plain_data(make_engine, requests, alone):
    halves = [replace(r, output=a.tokens[:20]) for r, a in zip(requests, alone, strict=True)]
    for rest, whole in zip(generate(make_engine(), halves), alone, strict=True):
        assert (rest.tokens, rest.logprobs) == (whole.tokens[20:], whole.logprobs[20:])


@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_greedy_tokens_are_those_of_transformers(make_engine, tiny_model, penalty):
    prompt = random_tokens(30, seed=5)
    model = LlamaForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    expected = model.generate(
        torch.tensor([prompt]), max_new_tokens=40, min_new_tokens=40, repetition_penalty=penalty
    )
    one = request(0, prompt, 40, min_tokens=40, stop_tokens=(2,), repetition_penalty=penalty)
    assert generate(make_engine(dtype="float32"), [one])[0].tokens == expected[0, 30:].tolist()


def test_seeds_and_choices_each_change_the_text(make_engine):
    pairs = [(0, 0), (1, 0), (0, 1), (2**70, 0), (-1, 0)]
    requests = [request(p, [5], 20, temperature=1.0, seed=p[0], choice=p[1]) for p in pairs]
    assert len({tuple(result.tokens) for result in generate(make_engine(), requests)}) == len(pairs)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_stop_token_ends_a_request_but_not_before_min_tokens(make_engine, depth):
    rules = {"stop_tokens": (7,), "logit_bias": {7: 100.0}}
    requests = [request(0, [5], **rules), request(1, [5], min_tokens=3, **rules)]
    at_once, later = generate(make_engine(depth=depth), requests)
    assert (at_once.tokens, at_once.finish) == ([7], "stop")
    assert (later.tokens.index(7), len(later.tokens), later.finish) == (3, 4, "stop")


def test_a_request_can_fill_the_context_and_the_cache(make_engine):
    one = request(0, random_tokens(60, seed=0), 4)
    (result,) = generate(make_engine(kv_cache_tokens=64), [one])
    assert (len(result.tokens), result.finish) == (4, "length")


def test_salts_keep_caches_apart(make_engine):
    engine, one = make_engine(), request(0, random_tokens(40, seed=0))
    hits = [generate(engine, [replace(one, tenant=Tenant(s))])[0].num_cached_tokens for s in "aba"]
    assert hits == [0, 0, 32]


@pytest.mark.parametrize("depth", [1, 2])
def test_nan_logits_end_that_request_alone(make_engine, tmp_path, depth):
    folder = tiny.save_model(tmp_path)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][316] = torch.nan
    save_file(weights, folder / "model.safetensors")
    good = request("good", random_tokens(40, seed=0), 30, logit_bias={316: -100.0})
    bad = request("bad", [*good.prompt[:35], 316, 5])
    expected = generate(make_engine(folder), [good])

    engine = make_engine(folder, depth=depth, kv_cache_tokens=160)
    failed, *others = generate(engine, [bad, good])
    assert (failed.finish, failed.tokens, others) == ("error", [], expected)
    assert generate(engine, [good]) == expected  # on pages that held NaN
    assert engine.load().num_free_tokens == 160


@pytest.mark.parametrize("depth", [1, 2])
def test_an_exception_in_one_requests_state_ends_it_alone(
    make_engine, requests, alone, monkeypatch, depth
):
    send = Runner._send_changes

    def faulty(runner, chunk):
        if chunk.sequence.request.id == "1" and len(chunk.sequence.tokens) > 90:
            raise KeyError("planted")
        send(runner, chunk)

    monkeypatch.setattr(Runner, "_send_changes", faulty)
    results = generate(make_engine(depth=depth), requests)
    assert (results[1].finish, results[1].error) == ("error", "'planted'")
    assert results[:1] + results[2:] == alone[:1] + alone[2:]


def test_cancelling_one_request_leaves_the_others_as_they_were(make_engine, requests, alone):
    engine, results = make_engine(depth=2, max_batch_size=6, max_step_tokens=32), {}
    for one in requests:
        engine.add(one)
    for name in "750":  # waiting, reading its prompt, decoding
        for _ in range(3):
            collect(results, engine.step())
        engine.cancel(name)
    while engine.has_work:
        collect(results, engine.step())
    assert [results[name] for name in "12346"] == [alone[int(name)] for name in "12346"]
    assert not results.keys() & {"5", "7"} and results["0"].finish is None


@pytest.mark.parametrize(
    "bad",
    [
        request(0, []),
        request(0, [317]),
        request(0, [-1]),
        request(0, [5], 1024),
        request(0, [5], 0),
        request(0, [5], logit_bias={317: 1.0}),
        request(0, [5], stop_tokens=(317,)),
        request(0, [5], num_logprobs=21),
    ],
)
def test_a_request_that_cannot_run_is_refused(make_engine, bad):
    engine = make_engine()
    with pytest.raises(ValueError, match="the request"):
        engine.add(bad)
    assert not engine.has_work


@pytest.mark.parametrize(("tpot_ms", "num_warnings"), [(1e-6, 1), (1e6, 0)])
def test_an_slo_that_one_row_misses_is_warned_of_once(make_engine, caplog, tpot_ms, num_warnings):
    generate(make_engine(slo={"tpot_ms": tpot_ms}), [request(0, [5])])
    assert caplog.text.count("misses slo.tpot_ms") == num_warnings


def test_touching_pages_while_idle_is_bounded_and_spoils_no_cached_prefix(
    make_engine, requests, alone
):
    engine = make_engine(kv_cache_tokens=8192)
    assert sum(iter(engine.touch_page, False)) == 2048 // 16
    assert generate(engine, requests) == alone
    assert 0 < sum(iter(engine.touch_page, False)) < 2048 // 16
    assert generate(engine, requests) == alone
