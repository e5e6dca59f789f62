"""What is accepted, and how the rest is refused."""

import json

import pytest

from tests import tiny
from tests.client import whole
from tokenlift.api.dialects.schemas import ChatBody, CompletionBody

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "hello"}]
GOOD = {CHAT: {"messages": HELLO, "max_tokens": 2}, COMPLETE: {"prompt": "hello"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}

ON_BOTH_ROUTES = [
    *(
        ("temperature", bad)
        for bad in [-0.1, 2.1, "hot", True, float("nan"), float("inf"), 10**400]
    ),
    *(("max_tokens", bad) for bad in [-1, 1.5, "5", True, [1]]),
    *(("n", bad) for bad in [0, 129, 10**30]),
    *(("stop", bad) for bad in [5, [5], ["x"] * 65, "x" * 1025, "\ud83d"]),
    *(("stop_token_ids", bad) for bad in [[317], [-1], [2**70], [1] * 129, 1]),
    *(("logit_bias", bad) for bad in [{"317": 1}, {"-1": 1}, {"a": 1}, {"1": 101}, {"²": 1}, [1]]),
    ("logit_bias", {str(token): 1 for token in range(1025)}),
    ("top_p", 1.1),
    ("top_k", -2),
    ("min_p", -0.1),
    ("seed", 0.5),
    ("min_tokens", -1),
    ("presence_penalty", 3),
    ("frequency_penalty", -3),
    ("repetition_penalty", 0),
    ("stream", "yes"),
    ("stream_options", {"include_usage": 5}),
    ("model", 5),
    ("model", "\udfff"),
    ("user", "\ud800"),
    ("best_of", 3),
    ("response_format", {"type": "json_schema"}),
    ("bad_words", [""]),
    ("use_beam_search", True),
]
ON_CHAT = [
    *(("messages", bad) for bad in [None, [], "hello", ["hello"], HELLO * 8193]),
    ("messages", [{"role": "robot", "content": "hello"}]),
    ("messages", [{"role": "user"}]),
    ("messages", [{"role": "user", "content": 5}]),
    ("messages", [{"role": "user", "content": [{"type": "text"}]}]),
    ("messages", [{"role": "user", "content": "\ud83d"}]),
    ("messages", [{"role": "user", "content": [IMAGE]}]),
    ("max_tokens", 0),
    ("min_tokens", 3),
    ("top_logprobs", 21),
    ("top_logprobs", 2),
    ("tools", [{"type": "function", "function": {"name": "f g"}}]),
    ("tool_choice", "required"),
    ("modalities", ["text", "audio"]),
    ("chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
    ("chat_template_kwargs", {"\ud800": 1}),
]
ON_COMPLETIONS = [
    *(("prompt", bad) for bad in [None, "", [], [[]], 5, [317], [-1], [True], [1, "a"], "\ud83d"]),
    ("prompt", ["a"] * 257),
    ("logprobs", 21),
    ("suffix", "end"),
]
BAD = [(CHAT, *case) for case in ON_BOTH_ROUTES + ON_CHAT]
BAD += [(COMPLETE, *case) for case in ON_BOTH_ROUTES + ON_COMPLETIONS]


def refusal(answer, status=400):
    error = answer.json["error"]
    assert answer.status == status and set(error) == {"message", "type", "param", "code"}
    assert isinstance(error["code"], str) and len(error["message"]) < 1000
    return error


@pytest.mark.parametrize(("path", "field", "value"), BAD, ids=lambda value: ascii(value)[:30])
def test_bad_input_is_refused_by_name_before_any_stream_starts(server, path, field, value):
    error = refusal(server.call(path, {**GOOD[path], "stream": True, field: value}))
    assert error["param"].startswith(field) and field in error["message"]


@pytest.mark.parametrize("path", [CHAT, COMPLETE, "/tokenize", "/detokenize"])
@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (b"", "not valid JSON"),
        (b"{", "not valid JSON"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b'{"seed": %s}' % (b"9" * 5000), "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"a": %s}' % (b"[" * 70 + b"]" * 70), "nesting"),
        (b"[" * 100_000, "nesting"),
        (b'{"a": [%s[]]}' % (b"[]," * 200_000), "brackets"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_every_route_refuses_a_bad_body(server, path, body, complaint):
    assert complaint in refusal(server.call(path, body))["message"]


def test_an_unsupported_part_is_named(server):
    assert "image_url" in refusal(server.chat([IMAGE]))["message"]


def test_too_many_choices_are_refused(server):
    assert "at most 1024" in refusal(server.complete(["a"] * 9, n=128))["message"]


@pytest.mark.parametrize("route", ["chat", "complete"])
@pytest.mark.parametrize("length", [1100, 4_000_000])
def test_too_long_a_prompt_gets_the_words_and_the_code_that_clients_match(server, route, length):
    error = refusal(getattr(server, route)("!" * length))
    assert error["code"] == "context_length_exceeded"
    assert "This model's maximum context length is 1024" in error["message"]


@pytest.mark.parametrize(("path", "schema"), [(CHAT, ChatBody), (COMPLETE, CompletionBody)])
def test_null_means_omitted_and_unknown_fields_are_ignored(server, path, schema):
    plain = {**GOOD[path], "seed": 1}
    nulls = dict.fromkeys([*schema.model_fields, *schema.unsupported])
    extras = {"store": True, "stream_options": {"new": {}, "include_usage": None}, "tools": []}
    harmless = {"response_format": {"type": "text"}, "bad_words": [], "stop": "", "top_k": -1.0}
    expected = whole(server.call(path, plain).json)
    for more in (nulls, extras, harmless):
        answer = server.call(path, {**more, **plain}, headers={"Authorization": "Bearer any"})
        assert whole(answer.json) == expected


def test_every_shape_of_message_reaches_the_model_as_text(server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    parts = [{"type": "text", "text": "a", "cache_control": {}}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "content": parts, "tool_call_id": "1"},
    ]
    assert server.chat(messages=messages).status == 200
    text = server.call("/detokenize", {"tokens": server.last_request.prompt}).json["prompt"]
    assert text == (
        "<|im_start|>system\na\nb<|im_end|>\n"
        '<|im_start|>assistant\nTOOL: {"name": "f", "arguments": {"x": 1}}<|im_end|>\n'
        "<|im_start|>user\nThe tool f returned: a\nb\n"
        "Use that to answer my question in plain words.<|im_end|>\n<|im_start|>assistant\n"
    )


def test_the_model_goes_by_any_of_its_names_and_no_other(server, tiny_model):
    for name in ["tiny", "gpt-4o", str(tiny_model)]:
        assert server.chat(model=name).json["model"] == "tiny"
    for answer in [server.complete(model="other"), server.call("/v1/models/other")]:
        error = refusal(answer, 404)
        assert error["code"] == "model_not_found"
        assert "tiny" in error["message"] and "gpt-4o" in error["message"]


def test_a_model_without_a_template_says_so_or_takes_one_from_the_settings(make_server, tmp_path):
    folder = tiny.save_model(tmp_path / "base", tiny.byte_level_tokenizer(chat_template=None))
    bare = make_server(folder)
    assert "model.chat_template" in refusal(bare.chat())["message"]
    assert bare.complete().status == 200

    file = tmp_path / "template.jinja"
    file.write_text("{{ greeting }}: {{ messages[0].content }}{{ oops and raise_exception(oops) }}")
    given = make_server(folder, model={"chat_template": str(file)})
    given.chat("dog", chat_template_kwargs={"greeting": "hi"})
    assert (
        given.last_request.prompt == given.call("/tokenize", {"prompt": "hi: dog"}).json["tokens"]
    )
    assert "no way" in refusal(given.chat(chat_template_kwargs={"oops": "no way"}))["message"]


def test_unknown_routes_and_methods_answer_in_the_same_shape(server):
    assert refusal(server.call("/v1/embeddings", {}), 404)["code"] == "not_found"
    answer = server.call(CHAT)
    assert refusal(answer, 405) and answer.headers["allow"] == "POST"


@pytest.mark.parametrize("chunked", [False, True])
def test_the_size_limit_holds_while_the_body_is_read(make_server, chunked):
    server = make_server(limits={"max_body_bytes": 1000})
    # Neither body ever ends, so the answer can't have waited for it.
    header = {"Transfer-Encoding": "chunked"} if chunked else {"Content-Length": "1001"}
    start = b"3e9\r\n%s\r\n" % (b" " * 1001) if chunked else b"{"
    answer = server.call(COMPLETE, start, headers=header)
    assert "limits.max_body_bytes" in refusal(answer, 413)["message"]
    assert server.call(COMPLETE, json.dumps(GOOD[COMPLETE]).ljust(1000).encode()).status == 200


def test_a_slow_body_has_a_deadline(make_server):
    server = make_server(ingress={"client_timeout_s": 0.2})
    answer = server.call(COMPLETE, b"{", headers={"Content-Length": "20"})
    assert "client_timeout_s" in refusal(answer, 408)["message"]
