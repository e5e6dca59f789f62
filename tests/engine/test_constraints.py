"""Bans and grammars beside everything else that an engine does."""

import re
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.banned import has_phrase
from tests.client import eventually
from tests.engine.test_speculation import near_copy, steady_costs  # noqa: F401
from tests.generate import collect, generate, request
from tokenlift.engine.constraints import grammar
from tokenlift.engine.constraints.grammar import Grammar
from tokenlift.engine.loop import EngineLoop
from tokenlift.engine.speculation.speculator import Speculator
from tokenlift.frontend.grammar_check import check
from tokenlift.models.checkpoint.tokenizer_files import load_tokenizer
from tokenlift.protocol.request import Ban
from tokenlift.text.tokenizer import Tokenizer
from tokenlift_kernels.reference import ReferenceBackend

DRAFTING = ["ngram", "draft", "overlapped ngram", "overlapped draft"]
PATTERN = r'"([a-zA-Z ñÑ]|\\n|\\u00[46][1-9]){30,60}"'
GRAMMAR = check("regex", PATTERN)
phrase_lists = st.lists(
    st.text("theo ñ", min_size=2, max_size=4).filter(lambda p: len(p.strip()) > 1),
    min_size=1,
    max_size=4,
)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(load_tokenizer(tiny_model), 317)


@pytest.fixture(scope="module")
def engines(make_engine, tiny_model, tmp_path_factory):
    """Made at first use, under the steady costs that make drafts pay."""
    draft, made = near_copy(tiny_model, tmp_path_factory.mktemp("draft"), 317), {}
    kinds = {
        "plain": {},
        "ngram": {"speculation": {"method": "ngram"}},
        "draft": {"speculation": draft},
        "overlapped ngram": {"speculation": {"method": "ngram"}, "depth": 2},
        "overlapped draft": {"speculation": draft, "depth": 2},
        "cramped": {"kv_cache_tokens": 192, "depth": 2},
    }
    return lambda kind: made.get(kind) or made.setdefault(kind, make_engine(**kinds[kind]))


def tempted(tokenizer, phrases, whole_words=False):
    """Requests biased toward each piece of the phrases, and toward tokens that print nothing."""
    spellings = [one.encode() for p in phrases for one in (p, p.upper(), p.replace(" ", "\\n"))]
    bias = {
        token: 7.0
        for token, data in enumerate(tokenizer.vocabulary.bytes_of)
        if token in (1, 316) or (data and any(data in one for one in spellings))
    }
    rules = {"logit_bias": bias, "seed": 1, "stop_tokens": (2,)}
    requests = [
        request(i, [5, 6, 1], 70, temperature=0.5 * (i % 3), choice=i, **rules) for i in range(6)
    ]
    ban = Ban(tuple(phrases), whole_words)
    return [replace(one, ban=ban, grammar=GRAMMAR * (i % 2)) for i, one in enumerate(requests)]


def text_of(tokenizer, result):
    return b"".join(tokenizer.vocabulary.bytes_of[token] for token in result.tokens)


def test_no_banned_phrase_appears_whatever_the_engine_does(engines, tokenizer):
    tally = {"unbanned": 0}

    @settings(max_examples=40)
    @given(phrase_lists, st.booleans(), st.integers(1, 25))
    def run(phrases, whole_words, cut):
        requests = tempted(tokenizer, phrases, whole_words)
        expected = generate(engines("plain"), requests)
        for one, result in zip(requests, expected, strict=True):
            text = text_of(tokenizer, result)
            # The Ingress drops a whole word that ends a reply.
            tail = text.decode(errors="replace").rstrip("\ufffd\\") + "x"
            assert not has_phrase(tail if whole_words else text, phrases, whole_words)
            if one.grammar and result.finish in ("stop", "complete"):
                assert re.fullmatch(PATTERN, text.decode())
        for kind in (*DRAFTING, "cramped"):
            results = generate(engines(kind), requests)
            assert results == expected
            tally[kind] = tally.get(kind, 0) + sum(result.num_accepted for result in results)
        for one, result in zip(requests, expected, strict=True):  # as after a failover
            if len(result.tokens) > cut:
                (rest,) = generate(engines("plain"), [replace(one, output=result.tokens[:cut])])
                assert (rest.tokens, rest.finish) == (result.tokens[cut:], result.finish)
        free = generate(engines("plain"), [replace(one, ban=None) for one in requests])
        tally["unbanned"] += any(has_phrase(text_of(tokenizer, r), phrases) for r in free)

    run()
    assert tally["unbanned"] > 30 and all(tally[kind] > 100 for kind in DRAFTING)
    assert engines("cramped").stats.num_preemptions > 0


def test_the_native_sampler_masks_as_the_reference_does(make_engine, tokenizer):
    requests = tempted(tokenizer, ["the", "o ñ"])
    ours = generate(make_engine(dtype="float32"), requests)
    assert ours == generate(make_engine(dtype="float32", backend=ReferenceBackend()), requests)


def test_a_ban_that_never_bites_changes_no_token_or_logprob(engines):
    plain = request(0, [5, 6], 40, temperature=1.0, top_p=0.9, num_logprobs=3)
    (expected,) = generate(engines("plain"), [plain])
    assert generate(engines("plain"), [replace(plain, ban=Ban(("zebra",)))]) == [expected]


@pytest.mark.parametrize("kind", ["plain", *DRAFTING, "cramped"])
def test_a_reply_with_no_token_left_ends_there(engines, tokenizer, kind):
    one = replace(request(0, [5]), grammar=check("regex", "a b c"), ban=Ban(("B C",)))
    (result,) = generate(engines(kind), [one])
    assert (text_of(tokenizer, result), result.finish) == (b"a b ", "content_filter")


def test_a_grammar_that_fails_in_mid_reply_ends_only_its_request(engines, monkeypatch):
    bystander, mask = request(0, [7, 8], 20), Grammar._mask
    calls = iter(range(6))
    monkeypatch.setattr(Grammar, "_mask", lambda *args: (next(calls), mask(*args))[1])
    doomed = replace(request(1, [5], 20), grammar=GRAMMAR)
    failed, unharmed = generate(engines("cramped"), [doomed, bystander])
    assert failed.finish == "error" and len(failed.tokens) == 5
    assert [unharmed] == generate(engines("plain"), [bystander])


@pytest.mark.parametrize("kind", ["draft", "cramped"])
def test_a_request_sits_out_while_its_slow_masks_are_built(engines, tokenizer, monkeypatch, kind):
    requests = tempted(tokenizer, ["the"])[:2]  # the second has a grammar
    expected, results, gate = generate(engines("plain"), requests), {}, threading.Event()
    monkeypatch.setattr(grammar, "_SLOW_MASK_S", 1e-9)
    grammar._BACKGROUND.submit(gate.wait)
    try:
        for one in requests:
            engines(kind).add(one)
        for _ in range(200):
            collect(results, engines(kind).step())
        assert results == {"0": expected[0]} and engines(kind).hold_s > 0
    finally:
        gate.set()
    while engines(kind).has_work:
        collect(results, engines(kind).step())
    assert results["1"] == expected[1]


@pytest.mark.parametrize("kind", ["draft", "overlapped draft"])
def test_masks_may_turn_slow_in_a_step_with_drafts(engines, tokenizer, monkeypatch, kind):
    (one,), masks, submit = (
        tempted(tokenizer, ["the"])[3:4],
        Grammar.masks,
        grammar._BACKGROUND.submit,
    )
    expected, events = generate(engines("plain"), [one]), []

    def slow_with_drafts(self, drafts):
        self._num_in_background += 3 * bool(drafts)
        events.append("used")
        return masks(self, drafts)

    monkeypatch.setattr(Grammar, "masks", slow_with_drafts)
    monkeypatch.setattr(
        grammar._BACKGROUND, "submit", lambda *a: events.append("begun") or submit(*a)
    )
    results = generate(engines(kind), [one])
    assert results == expected and results[0].num_accepted > 3
    assert "begun" in events and "begun begun" not in " ".join(events)


@pytest.mark.parametrize("kind", ["overlapped ngram", "overlapped draft"])
def test_masks_count_as_the_hosts_time_for_a_step(engines, monkeypatch, kind):
    """Each draft needs one more, so a host that they keep busy must not seem idle."""
    masks, extend, masked, host_times_s = Grammar.masks, Speculator.extend, [], []
    # Only masks take time, a second each.
    clock = SimpleNamespace(monotonic=time.monotonic, perf_counter=lambda: len(masked))
    monkeypatch.setattr("tokenlift.engine.engine.time", clock)
    monkeypatch.setattr(Grammar, "masks", lambda *args: masked.append(1) or masks(*args))
    monkeypatch.setattr(
        Speculator, "extend", lambda *args: host_times_s.append(args[-1]) or extend(*args)
    )
    monkeypatch.setattr(Grammar, "may_overlap", True)
    generate(engines(kind), [replace(request(0, [5], 30), grammar=GRAMMAR)])
    assert max(host_times_s) == 1


@pytest.mark.parametrize("kind", ["ngram", "overlapped ngram"])
def test_forced_tokens_are_fed_as_drafts(engines, tokenizer, kind):
    """None of the text has come before, so a lookup alone would draft nothing."""
    one = replace(request(0, [5], 60), grammar=check("regex", "ABCDEFGHIJ[0-9]KLMNOPQRST"))
    (result,), (expected,) = (generate(engines(name), [one]) for name in (kind, "plain"))
    assert (result.tokens, result.finish) == (expected.tokens, "complete")
    assert result.num_accepted >= 15


def test_long_forced_text_comes_out_whole(engines, tokenizer):
    one = replace(request(0, [5], 900), grammar=check("regex", "(señor ){200}"))
    (result,) = generate(engines("plain"), [one])
    assert (text_of(tokenizer, result).decode(), result.finish) == ("señor " * 200, "complete")


def test_others_run_while_a_grammar_compiles_and_a_cancelled_one_never_starts(make_engine):
    engine, gate, ended, arrived = make_engine(), threading.Event(), [], []
    prepare = engine.prepare
    engine.prepare = lambda one: (one.grammar and gate.wait(), prepare(one))[1]

    def publish(update):
        arrived.extend(update.arrived)
        ended.extend(progress.request_id for progress in update.progress if progress.finish)

    loop = EngineLoop(engine, publish, pytest.fail)
    for name in ("left", "slow"):
        loop.submit(replace(request(name, [5]), grammar=GRAMMAR))
    loop.submit(replace(request("banned", [5]), ban=Ban(("the",))))
    eventually(lambda: ended == ["banned"])
    loop.cancel("left")
    gate.set()
    eventually(lambda: ended == ["banned", "slow"])
    loop.stop()
    assert arrived == ["banned", "slow"]
