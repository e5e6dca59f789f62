"""Drafts through real models, which must leave no trace in the output."""

import itertools
import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.generate import collect, generate, random_tokens, request
from tests.rig import LARGE, SMALL
from tokenlift.config.resolve import resolve_config
from tokenlift.config.settings import parse_settings
from tokenlift.engine.cost import StepCost
from tokenlift.engine.worker.runner import Interrupt, Runner
from tokenlift.protocol.errors import SetupError
from tokenlift_kernels.reference import ReferenceBackend
from tokenlift_kernels.state import MAX_DRAFTS, State

FEW = dict.fromkeys(range(20, 24), 6.0)  # text of few tokens repeats itself
RULES = [
    {},
    {"logit_bias": FEW},
    {"temperature": 0.7, "top_p": 0.9, "logit_bias": FEW},
    {"temperature": 1.2, "top_k": 20, "score_prompt": True},
    {"temperature": 0.5, "repetition_penalty": 1.1, "frequency_penalty": 0.1, "logit_bias": FEW},
    {"temperature": 0.8, "logit_bias": {**FEW, 316: 5.0}, "stop_tokens": (21,), "min_tokens": 30},
]


@pytest.fixture(autouse=True)
def steady_costs(monkeypatch):
    """Those of a large model, with rows to spare: on a tiny one no draft would pay."""
    roomy = LARGE._replace(token=0.002)
    monkeypatch.setattr(Runner, "measure", lambda _, of_draft=False: SMALL if of_draft else roomy)
    monkeypatch.setattr(StepCost, "observe", lambda *_: None)
    launch = Runner.draft

    def draft(*args):
        wait = launch(*args)
        return lambda: wait()._replace(elapsed_s=SMALL.step)

    monkeypatch.setattr(Runner, "draft", draft)


def near_copy(target, folder, vocab_size, noise=0.01):
    """A draft model that often agrees with the target, with tables padded to another size."""
    weights = load_file(target / "model.safetensors")
    tiny.save_model(folder, vocab_size=vocab_size)
    for name, weight in weights.items():
        if len(weight) == 317:
            weight = torch.cat([weight, weight])[:vocab_size]
        weights[name] = weight + noise * torch.randn_like(weight)
    save_file(weights, folder / "model.safetensors")
    return {"method": "draft", "draft_model": str(folder)}


@pytest.fixture(scope="module", params=["ngram", 310, 320], ids=["ngram", "narrow", "wide"])
def speculation(request, tiny_model, tmp_path_factory):
    if request.param == "ngram":
        return {"method": "ngram"}
    return near_copy(tiny_model, tmp_path_factory.mktemp("draft"), request.param)


@pytest.fixture(scope="module")
def requests():
    shared = random_tokens(70, seed=99)
    return [
        request(
            i,
            [*shared * (i % 2), *random_tokens(7 * i, i), 316],
            90 + i,
            seed=i,
            num_logprobs=3,
            **rules,
        )
        for i, rules in enumerate(RULES * 2)
    ]


@pytest.fixture(scope="module")
def undrafted(make_engine, requests):
    return generate(make_engine(), requests)


def counts(results):
    return sum(r.num_accepted for r in results), sum(r.num_rejected for r in results)


@pytest.mark.parametrize("depth", [1, 2])
class TestTokensAndLogprobsAreBitIdentical:
    def test_alone(self, make_engine, speculation, requests, undrafted, depth):
        engine = make_engine(speculation=speculation, depth=depth)
        results = [generate(engine, [one])[0] for one in requests]
        assert results == undrafted
        assert all(min(counts(results[index :: len(RULES)])) > 0 for index in (1, 2, 4, 5))

    def test_in_a_crowd_and_after_a_cache_hit(
        self, make_engine, speculation, requests, undrafted, depth
    ):
        engine = make_engine(speculation=speculation, depth=depth, max_batch_size=5)
        assert generate(engine, requests) == undrafted
        assert (again := generate(engine, requests)) == undrafted
        assert min(counts(again)) > 0 and again[1].num_cached_tokens > 0

    def test_after_preemption(self, make_engine, speculation, requests, undrafted, depth):
        engine = make_engine(speculation=speculation, depth=depth, kv_cache_tokens=416)
        assert (results := generate(engine, requests)) == undrafted
        assert min(counts(results)) > 0 and engine.stats.num_preemptions > 0
        assert engine.load().num_free_tokens == 416


@pytest.mark.parametrize("depth", [1, 2])
def test_an_accepted_draft_that_gives_nan_ends_the_reply_where_it_would_without_drafts(
    make_engine, tiny_model, tmp_path, depth
):
    (whole,) = generate(make_engine(), [one := request(0, [5, 6], 60, temperature=1.0)])
    ends = [end for end in range(20, 26) if whole.tokens[end] not in [5, 6, *whole.tokens[:end]]]
    drafts, were_accepted = {"method": "draft", "draft_model": str(tiny_model)}, []
    for end in ends:
        weights = load_file((folder := tiny.save_model(tmp_path / str(end))) / "model.safetensors")
        weights["model.embed_tokens.weight"][whole.tokens[end]] = torch.nan
        save_file(weights, folder / "model.safetensors")
        engine, steps = make_engine(folder, speculation=drafts, depth=depth), []
        engine.add(one)
        while engine.has_work:
            steps += engine.step()
        assert [token for step in steps for token in step.tokens] == whole.tokens[: end + 1]
        assert steps[-1].finish == "error" and "no finite logit" in steps[-1].error
        were_accepted.append(steps[-2].num_accepted == len(steps[-2].tokens))
    assert any(were_accepted)


def test_a_newcomer_waits_for_no_step_with_drafts(make_engine, speculation, requests, undrafted):
    engine, results, num_abandoned = make_engine(speculation=speculation), {}, 0
    engine.add(requests[1])
    for index in itertools.takewhile(lambda _: engine.has_work, itertools.count()):
        engine.announce(name := f"new {index}")
        progress = engine.step()
        assert not any(one.num_accepted + one.num_rejected for one in progress)
        num_abandoned += not progress
        collect(results, progress)
        engine.add(request(name, [5], 1))
        while name not in results:
            collect(results, engine.step())
        collect(results, engine.step())
    assert results["1"] == undrafted[1]
    assert num_abandoned > 0 and results["1"].num_accepted > 0


@pytest.mark.parametrize(("seconds", "is_heard"), [(math.inf, True), (0, False)])
def test_a_ring_in_mid_step_is_heard_only_in_the_time_that_drafts_add(seconds, is_heard):
    interrupt = Interrupt(state := State(1, 1, 1))
    with interrupt.armed(seconds):
        assert not state.abandon[0]
        interrupt.raise_for("new")
        assert state.abandon[0] == is_heard
    assert not state.abandon[0]


def test_a_request_resumes_elsewhere(make_engine, speculation, requests, undrafted):
    halves = [replace(r, output=a.tokens[:20]) for r, a in zip(requests, undrafted, strict=True)]
    results = generate(make_engine(speculation=speculation), halves)
    assert [r.tokens for r in results] == [r.tokens[20:] for r in undrafted]
    assert min(counts(results)) > 0


def test_a_later_turn_reuses_no_page_of_a_rejected_draft(
    make_engine, speculation, requests, undrafted
):
    turns = [
        replace(r, prompt=[*r.prompt, *a.tokens]) for r, a in zip(requests, undrafted, strict=True)
    ]
    engine = make_engine(speculation=speculation)
    generate(engine, requests)
    assert (results := generate(engine, turns)) == generate(make_engine(), turns)
    assert results[0].num_cached_tokens == 80


@pytest.mark.parametrize("depth", [1, 2])
def test_drafts_fill_the_context_and_the_cache_and_no_more(make_engine, speculation, depth):
    one = request(0, random_tokens(4, seed=0), 60, logit_bias={20: 100.0})
    (result,) = generate(
        make_engine(speculation=speculation, kv_cache_tokens=64, depth=depth), [one]
    )
    assert (result.tokens, result.finish) == ([20] * 60, "length") and result.num_accepted > 40


def test_the_reference_back_end_checks_drafts_too(make_engine, speculation, requests):
    plain, drafted = (
        generate(
            make_engine(dtype="float32", backend=ReferenceBackend(), speculation=one), requests[4:5]
        )[0]
        for one in (None, speculation)
    )
    assert drafted.tokens == plain.tokens and drafted.num_accepted > 0


@pytest.mark.parametrize("depth", [1, 2])
def test_a_draft_model_that_gives_nan_costs_no_request(
    make_engine, tiny_model, tmp_path, requests, undrafted, depth
):
    broken = near_copy(tiny_model, tmp_path, 317, noise=torch.nan)
    assert generate(make_engine(speculation=broken, depth=depth), requests) == undrafted


def test_a_rejected_draft_that_gives_nan_costs_no_request(make_engine, tiny_model, tmp_path):
    folder = tiny.save_model(tmp_path / "target")
    weights = load_file(folder / "model.safetensors")
    (results,) = generate(make_engine(), [one := request(0, [5, 6], 40)])
    unused = next(token for token in range(7, 300) if token not in results.tokens)
    weights["model.embed_tokens.weight"][unused] = torch.nan
    save_file(weights, folder / "model.safetensors")
    # The draft model is the target, but for a great liking for that token.
    draft = load_file(tiny_model / "model.safetensors")
    draft["lm_head.weight"][unused] *= 30
    save_file(draft, tiny.save_model(tmp_path / "draft") / "model.safetensors")
    speculation = {"method": "draft", "draft_model": str(tmp_path / "draft")}
    (drafted,) = generate(make_engine(folder, speculation=speculation), [one])
    assert drafted == results and drafted.num_rejected > 0


def test_sampled_tokens_follow_the_targets_distribution(make_engine, tiny_model, speculation):
    """Whole replies of four tokens out of three, against the chain of transformers' odds."""
    tokens, prompt, count = (20, 21, 22), [20, 21, 22, 20, 22, 21, 21, 20, 20], 4000
    rules = {"temperature": 2.0, "logit_bias": dict.fromkeys(tokens, 100.0)}
    asks = [request(seed, prompt, 4, seed=seed, **rules) for seed in range(count)]
    engine = make_engine(dtype="float32", speculation=speculation, max_batch_size=4)
    results = [r for i in range(0, count, 4) for r in generate(engine, asks[i : i + 4])]
    assert min(counts(results)) > count / 10

    odds = {(): 1.0}
    for _ in range(4):
        nexts = {s: tiny.reference_logprobs(tiny_model, [*prompt, *s])[-1, 20:23] for s in odds}
        odds = {
            (*start, token): odds[start] * float(chance)
            for start, logprobs in nexts.items()
            for token, chance in zip(tokens, (logprobs / 2).softmax(0), strict=True)
        }
    seen = Counter(tuple(result.tokens) for result in results)
    chi_square = sum((seen[reply] - count * p) ** 2 / (count * p) for reply, p in odds.items())
    assert chi_square < 124.8  # one in a thousand, at 80 degrees of freedom


def config_with(target, draft):
    speculation = {"method": "draft", "draft_model": str(draft)}
    return resolve_config(
        parse_settings({"model": {"id": str(target)}, "speculation": speculation})
    )


def test_a_draft_model_with_another_tokenizer_is_refused(tiny_model, tmp_path):
    tiny.save_model(tmp_path, tiny.sentencepiece_tokenizer())
    with pytest.raises(SetupError, match=r"draft_model: the tok.*Token 0 is '<unk>' in the first"):
        config_with(tiny_model, tmp_path)


def test_a_missing_draft_model_is_named_as_such(tiny_model, tmp_path):
    with pytest.raises(SetupError, match=r"^speculation.draft_model: .* is not a folder"):
        config_with(tiny_model, tmp_path / "none")


@pytest.mark.parametrize(
    "section",
    [{"method": "draft"}, {"draft_model": "x"}, {"max_tokens": 0}, {"max_tokens": MAX_DRAFTS + 1}],
)
def test_settings_that_conflict_are_refused(section):
    with pytest.raises(SetupError, match=r"^speculation"):
        parse_settings({"speculation": section})
