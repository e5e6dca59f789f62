"""A field that changes the reply on another server is honoured here, or refused by name."""

import pytest
from transformers import AutoTokenizer

from tests import tiny
from tests.api.conftest import serving
from tests.api.scripted import writing
from tests.client import joined, whole

BEGUN = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "the quick"}]
THINKING = tiny.CHATML + (
    "{% if add_generation_prompt %}{{ reasoning_effort or '' }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    tokenizer = tiny.byte_level_tokenizer(THINKING)
    tokenizer.add_tokens(["<think>", "</think>", "[TOOL_CALLS]"], special_tokens=True)
    with serving(tiny.save_model(tmp_path_factory.mktemp("thinker"), tokenizer)) as local:
        yield local


def printed(server, text, **body):
    with writing(server, text):
        answer = whole(server.chat(**body).json)
        assert joined(server.chat(**body, stream=True).chunks) == answer
    return answer[0]


@pytest.mark.parametrize(
    "fields",
    [
        {"add_generation_prompt": False},
        {"continue_final_message": True},
        {"continue_final_message": True, "add_generation_prompt": False},
    ],
)
def test_a_prompt_ends_as_it_does_in_transformers(server, tiny_model, fields):
    expected = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(BEGUN, **fields)
    assert server.chat(messages=BEGUN, **fields).status == 200
    assert server.last_request.prompt == expected["input_ids"]
    tokens = server.call("/tokenize", {"messages": BEGUN, **fields}).json["tokens"]
    assert tokens == expected["input_ids"]


def test_a_continued_thought_stays_a_thought(thinker):
    messages = [BEGUN[0], {"role": "assistant", "content": "<think>so"}]
    with writing(thinker, " then</think>yes"):
        reply = thinker.chat(messages=messages, continue_final_message=True).json
    message = reply["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == (" then", "yes")


def test_sentencepiece_keeps_a_continuations_space_and_may_omit_its_bos(make_server, tmp_path):
    server = make_server(tiny.save_model(tmp_path, tiny.sentencepiece_tokenizer()))
    assert printed(server, "dog", messages=BEGUN)[0] == "dog"
    assert printed(server, "dog", messages=BEGUN, continue_final_message=True)[0] == " dog"
    for has_bos in (True, False):
        server.complete(add_special_tokens=has_bos)
        assert (server.last_request.prompt[0] == 1) == has_bos


def test_reasoning_effort_reaches_a_template_that_can_use_it(server, thinker):
    for effort, ending in [("low", "assistant\nlow"), ("none", "assistant\n<think></think>")]:
        thinker.chat(reasoning_effort=effort)
        assert thinker.last_prompt.endswith(ending)
    assert {server.chat(reasoning_effort=effort).status for effort in ("none", "medium")} == {200}
    assert server.chat(reasoning_effort="high").json["error"]["param"] == "reasoning_effort"


@pytest.mark.parametrize(
    ("skips", "expected"),
    [(None, "a[TOOL_CALLS]b"), (True, "ab"), (False, "a<|im_start|>[TOOL_CALLS]b")],
)
def test_skip_special_tokens_holds_for_every_special_token(thinker, skips, expected):
    text = "a<|im_start|>[TOOL_CALLS]b"
    assert printed(thinker, text, skip_special_tokens=skips) == (expected, "stop")
    body = {**thinker.call("/tokenize", {"prompt": text}).json, "skip_special_tokens": skips}
    assert thinker.call("/detokenize", body).json["prompt"] == ("ab" if skips else text)


@pytest.mark.parametrize(
    ("text", "skips", "phrase"),
    [("x b[TOOL_CALLS]ad", True, "bad"), ("x <|im_start|>", False, "start")],
)
def test_a_ban_holds_for_the_text_as_it_is_printed(thinker, text, skips, phrase):
    sent, finish = printed(thinker, text, skip_special_tokens=skips, bad_words=[phrase])
    assert phrase not in sent and finish == "content_filter"


def test_a_control_token_can_be_named_as_a_stop_or_a_bad_word(server):
    eager = {"logit_bias": {"1": 100}, "max_tokens": 3, "seed": 1}
    assert whole(server.chat(**eager).json) == [("", "length")]
    assert whole(server.chat(**eager, stop="<|im_start|>").json) == [("", "stop")]
    reply = server.complete(**eager, bad_words=["<|im_start|>"], logprobs=0).json
    assert "<|im_start|>" not in reply["choices"][0]["logprobs"]["tokens"]


@pytest.mark.parametrize("field", ["include_stop_str_in_output", "no_stop_trim"])
def test_what_stops_a_reply_can_be_kept(server, field):
    assert printed(server, "the dog and", stop="do", **{field: True}) == ("the do", "stop")
    kept = printed(server, "the", skip_special_tokens=False, **{field: True})
    assert kept == ("the<|im_end|>", "stop")


def test_requests_with_different_salts_share_no_cache(server):
    def cached(salt):
        usage = server.complete([7] * 100, max_tokens=1, cache_salt=salt).json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached(salt) for salt in ("a", "a", "b", None)] == [False, True, False, False]


def test_a_seed_of_minus_one_is_no_seed(server):
    assert whole(server.complete(seed=-1).json) != whole(server.complete(seed=-1).json)


@pytest.mark.parametrize(
    ("field", "value", "neutral", "advice"),
    [
        ("typical_p", 0.9, 1.0, "min_p"),
        ("typical_p", 0, 1, "min_p"),
        ("repeat_penalty", 1.1, 1.0, "repetition_penalty"),
        ("n_predict", 5, -1, "max_tokens"),
        ("mirostat", 2, 0, "temperature"),
        ("prompt_logprobs", 0, None, "echo"),
        ("allowed_token_ids", [5], None, "logit_bias"),
        ("truncate_prompt_tokens", -1, None, "/tokenize"),
        ("thinking_token_budget", 0, -1, "reasoning_effort"),
        ("include_reasoning", False, True, "reasoning_content"),
        ("web_search_options", {}, None, "tools"),
        ("verbosity", "low", "medium", "max_tokens"),
        ("documents", [{"text": "a"}], [], "message"),
        ("guided_json", {}, None, "response_format"),
        ("stop_regex", "a+", [], "stop"),
        ("lora_path", "mine", "", "merged"),
        ("echo", True, False, "/v1/completions"),
    ],
)
def test_a_field_that_is_lacking_is_refused_unless_neutral(server, field, value, neutral, advice):
    error = server.chat(**{field: value}).json["error"]
    assert (error["param"], error["code"]) == (field, "unsupported_parameter")
    assert error["message"].startswith(field) and advice in error["message"]
    assert whole(server.chat(seed=1, **{field: neutral}).json) == whole(server.chat(seed=1).json)


def test_fields_that_contradict_each_other_are_refused(server):
    answer = server.chat(messages=BEGUN, continue_final_message=True, add_generation_prompt=True)
    assert answer.json["error"]["param"] == "continue_final_message"


def test_a_failed_continuation_does_not_quote_the_operators_template(make_server):
    source = "SECRET {% for m in messages %}{{ m.content[:3] }}{% endfor %}"
    server = make_server(model={"chat_template": source})
    error = server.chat(messages=BEGUN, continue_final_message=True).json["error"]
    assert "continue_final_message" in error["message"] and "SECRET" not in error["message"]


def test_the_window_of_the_penalties_matters_only_beside_one(server):
    plain = whole(server.chat(seed=1).json)
    assert whole(server.chat(seed=1, repeat_last_n=256).json) == plain
    assert whole(server.chat(seed=1, repeat_last_n=0, repetition_penalty=0.1).json) == plain
    answer = server.chat(repeat_last_n=64, presence_penalty=1)
    assert answer.json["error"]["param"] == "repeat_last_n"


def test_a_tool_may_have_keys_of_its_own(server):
    parameters = {"type": "object", "properties": {"n": {"type": "integer", "min": 1}}}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    assert server.chat(tools=[tool]).status == 200
