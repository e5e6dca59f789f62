"""Banned phrases as a client meets them."""

import json

import pytest

from tests.api.conftest import serving
from tests.api.scripted import writing
from tests.banned import has_phrase
from tests.client import joined, whole
from tokenlift.config.resolve import resolve_config
from tokenlift.config.settings import parse_settings


@pytest.fixture(scope="module")
def guarded(tiny_model):
    with serving(tiny_model, safety={"banned_phrases": ["ab"]}) as local:
        yield local


def toward(server, letters, bias=9):
    found = (server.call("/tokenize", {"prompt": letter}).json["tokens"] for letter in letters)
    return {str(token): bias for tokens in found for token in tokens}


def test_a_request_adds_to_the_operators_list_and_can_not_lift_it(server, guarded):
    options = {"logit_bias": toward(server, "abcAB"), "n": 8, "seed": 1, "max_tokens": 40}

    def found(server, **more):
        texts = [text for text, _ in whole(server.chat(**options, **more).json)]
        return [any(has_phrase(text, [phrase]) for text in texts) for phrase in ("ab", "ca")]

    assert found(server) == [True, True]
    assert found(guarded) == found(guarded, bad_words=[], bad_words_whole=True) == [False, True]
    assert found(guarded, bad_words=["cA"]) == [False, False]


def test_a_phrase_that_the_prompt_begins_is_not_completed(server, guarded):
    options = {"logit_bias": toward(server, "b", 100), "max_tokens": 1}
    assert whole(guarded.complete("x", **options).json) == [("b", "length")]
    assert whole(guarded.complete("xA", **options).json) != [("b", "length")]


def test_escapes_in_json_do_not_get_round_a_ban(server):
    schema = {"type": "string", "pattern": r"^a[\n\t.]b$"}
    options = {"structured_outputs": {"json": schema}, "logit_bias": toward(server, "\\", 100)}
    ((free, _),) = whole(server.chat(**options, max_tokens=30).json)
    assert json.loads(free).split() == ["a", "b"]
    ((text, finish),) = whole(server.chat(**options, max_tokens=30, bad_words=["a b"]).json)
    assert "b" not in text and finish == "content_filter"


def test_a_choice_with_no_first_token_is_empty(server):
    options = {"structured_outputs": {"choice": ["x"]}, "bad_words": ["X"], "logprobs": True}
    assert whole(server.chat(**options).json) == [("", "content_filter")]
    assert joined(server.chat(**options, stream=True).chunks) == [("", "content_filter")]


@pytest.mark.parametrize(
    ("text", "finish", "options", "expected"),
    [
        ("a class, assess", "stop", {}, ("a class, assess", "stop")),
        ("you ASS", "stop", {}, ("you ", "content_filter")),
        ("you ass", "length", {}, ("you ", "length")),
        ("you as", "stop", {}, ("you as", "stop")),
        ("you ass.", "stop", {}, ("you ", "content_filter")),
        ("you assert", "stop", {"stop": "er"}, ("you ", "content_filter")),
        ("you a<|im_start|>ss", "stop", {}, ("you ", "content_filter")),
    ],
)
def test_a_whole_word_is_held_back_and_dropped(server, text, finish, options, expected):
    options = {"bad_words": ["ass"], "bad_words_whole": True, **options}
    with writing(server, text, finish):
        assert whole(server.chat(**options).json) == [expected]
        assert joined(server.chat(**options, stream=True).chunks) == [expected]


def test_the_operators_whole_words(make_server):
    server = make_server(safety={"banned_phrases": ["ab", "b a"], "whole_words": True})
    options = {"logit_bias": toward(server, "ab "), "n": 64, "seed": 1, "max_tokens": 12}
    texts = [text for text, _ in joined(server.chat(**options, stream=True).chunks)]
    assert not any(has_phrase(text, ["ab", "b a"], whole_words=True) for text in texts)
    assert any(has_phrase(text, ["ab"]) for text in texts)


@pytest.mark.parametrize("words", [[""], [" \n"], ["a" * 257], ["a"] * 1025, "a", [1]], ids=len)
def test_bad_bad_words_are_a_400(server, words):
    assert server.chat(bad_words=words).json["error"]["param"].startswith("bad_words")


def test_a_request_runs_only_on_decoders_with_its_ingresss_list(tiny_model):
    def build(phrases):
        args = {"model": {"id": str(tiny_model)}, "safety": {"banned_phrases": phrases}}
        return resolve_config(parse_settings(args)).build.weights

    assert build(["a"]) == build(["a"]) and len({build([]), build(["a"]), build(["b"])}) == 3
