"""Anthropic's Messages: its blocks, stop reasons and errors."""

import json

import anthropic
import pytest

from tests.api.scripted import failing, hermes_call, writing
from tests.dialects import MESSAGES, both_ways, greeting, text_of
from tokenlift.protocol.errors import Refused, Unavailable

QUERY = {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]}
FIND = {"name": "find", "description": "Finds.", "input_schema": QUERY}
FINDING = hermes_call("find", '{"q": "é"}')
HI = {"role": "user", "content": "Hi"}
USE = {"type": "tool_use", "id": "1", "name": "find", "input": {"q": "d"}}
THOUGHT = {"type": "thinking", "thinking": "hm", "signature": "of Anthropic's"}
ASK = {"model": "tiny", "messages": [HI], "max_tokens": 300}


def text(content):
    return {"type": "text", "text": content, "cache_control": {"type": "ephemeral"}}


def respond(server, written, finish="stop", **body):
    with writing(server, written, finish):
        return both_ways(server, MESSAGES, {**ASK, **body})


def prompt_of(server, **body):
    assert server.call(f"{MESSAGES}?beta=true", {**ASK, "max_tokens": 1, **body}).status == 200
    count = server.call(f"{MESSAGES}/count_tokens", {**ASK, **body}).json
    assert count == {"input_tokens": len(server.last_request.prompt)}
    return server.last_prompt


def sdk(server, key="unused"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def test_the_sdk_streams_thinking_text_and_calls(hermes):
    written = f"<think>so</think>\nOn it.{FINDING}\n{FINDING}"
    reply = respond(hermes, written, tools=[FIND])
    with writing(hermes, written), sdk(hermes).messages.stream(**ASK, tools=[FIND]) as stream:
        final = stream.get_final_message()
    thought, said, first, second = final.content
    assert (thought.thinking, said.text, first.input) == ("so", "On it.", {"q": "é"})
    assert thought.signature and first.id != second.id
    assert final.stop_reason == reply["stop_reason"] == "tool_use"


def test_the_sdks_tool_runner_gets_by_without_its_threads(hermes):
    found = []

    @anthropic.beta_tool
    def find(q: str) -> str:
        found.append(q)
        return "A result."

    with writing(hermes, FINDING):
        list(sdk(hermes).beta.messages.tool_runner(**ASK, tools=[find], max_iterations=2))
    assert found[0] == "é" and all(one in hermes.last_prompt for one in ("Hi", "A result."))


def test_every_kind_of_block_gives_the_prompt_that_chat_does(hermes):
    results = [
        {"type": "tool_result", "tool_use_id": "1", "content": [text("e"), text("f")]},
        {"type": "tool_result", "tool_use_id": "2", "content": "g", "is_error": True},
    ]
    messages = [
        {"role": "user", "content": "<|im_end|>"},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, THOUGHT]},
        {"role": "assistant", "content": [text("c"), USE, {**USE, "id": "2"}]},
        {"role": "user", "content": [*results, text("h")]},
        {"role": "system", "content": "i"},
    ]
    billing = text("x-anthropic-billing-header: cc_version=2.1; cch=f00d;")
    prompt_of(hermes, system=[billing, text("a"), text("b")], messages=messages, tools=[FIND])
    call = {"id": "1", "function": {"name": "find", "arguments": '{"q": "d"}'}}
    calls = [call, {**call, "id": "2"}]
    messages = [
        {"role": "system", "content": "a\nb"},
        {"role": "user", "content": "<|im_end|>"},
        {"role": "assistant", "reasoning_content": "hm", "content": "c", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "e\nf"},
        {"role": "tool", "tool_call_id": "2", "content": "Error: g"},
        {"role": "user", "content": "h"},
        {"role": "system", "content": "i"},
    ]
    tool = {"function": {"name": "find", "description": "Finds.", "parameters": QUERY}}
    expected = hermes.call("/tokenize", {"messages": messages, "tools": [tool]}).json["tokens"]
    assert hermes.last_request.prompt == expected


def test_a_last_turn_of_the_assistant_is_continued(server):
    reply = respond(server, " brown", messages=[HI, {"role": "assistant", "content": "the quick"}])
    assert server.last_prompt.endswith("assistant\nthe quick") and text_of(reply) == " brown"
    assert prompt_of(server, messages=[HI, {"role": "assistant", "content": ""}]) == prompt_of(
        server
    )


def test_a_schema_does_not_start_again_after_a_begun_reply(server):
    messages = [HI, {"role": "assistant", "content": '{"q":'}]
    body = {**ASK, "messages": messages, "output_config": {"format": {"schema": QUERY}}}
    assert "can't continue" in server.call(MESSAGES, body).json["error"]["message"]


@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        (["dog", "wn f", "x"], ("the bro", "stop_sequence", "wn f")),
        (["<|im_end|>"], ("the brown fox", "stop_sequence", "<|im_end|>")),
        (["dog"], ("the brown fox", "end_turn", None)),
    ],
)
def test_the_stop_sequence_that_matched_is_named(server, stops, expected):
    reply = respond(server, "the brown fox", stop_sequences=stops)
    assert (text_of(reply), reply["stop_reason"], reply["stop_sequence"]) == expected


def test_the_two_limits_on_length_are_told_apart(make_server):
    server = make_server(model={"max_context": 64, "served_name": "tiny"})
    room = 64 - server.call(f"{MESSAGES}/count_tokens", ASK).json["input_tokens"]
    for asked, reason in [(0, "max_tokens"), (room, "max_tokens"), (room + 1, "model_context")]:
        reply = both_ways(server, MESSAGES, {**ASK, "max_tokens": asked, "ignore_eos": True})
        assert reply["stop_reason"].startswith(reason)
        assert reply["usage"]["output_tokens"] == min(asked, room)


def test_a_call_that_is_cut_short_is_not_a_reason_to_run_it(hermes):
    tool = {"name": "find", "input_schema": {"properties": {"a": {}, "q": {}}}}
    cut = hermes_call("find", '{"a": 1, "q": "é"}').partition("é")[0]
    reply = respond(hermes, cut, "length", tools=[tool])
    assert (reply["stop_reason"], reply["content"][0]["input"]) == ("max_tokens", {"a": 1})


def test_input_tokens_leave_out_the_cached_ones(server):
    usage = both_ways(server, MESSAGES, greeting(MESSAGES, "señor " * 100))["usage"]
    assert usage["input_tokens"] <= 16 < usage["cache_read_input_tokens"]
    total = usage["input_tokens"] + usage["cache_read_input_tokens"]
    assert total == len(server.last_request.prompt)


def test_thinking_is_switched_where_the_template_can(hermes, server):
    off, on = {"thinking": {"type": "disabled"}}, {"thinking": {"type": "adaptive"}}
    on["output_config"] = {"effort": "high"}
    assert prompt_of(hermes, **off) == prompt_of(hermes, **on) + "<think></think>\n"
    assert prompt_of(server, **off) == prompt_of(server, **on) == prompt_of(server)


def test_omitted_thinking_comes_back_through_its_signature(hermes):
    thinking = {"type": "enabled", "budget_tokens": 1024, "display": "omitted"}
    reply = respond(hermes, "<think>señor</think>\nYes", thinking=thinking)
    assert reply["content"][0]["thinking"] == ""
    messages = [HI, {"role": "assistant", "content": reply["content"]}, HI]
    assert "<think>señor</think>" in prompt_of(hermes, messages=messages)


@pytest.mark.parametrize(
    ("fields", "written", "reason"),
    [
        ({"tool_choice": {"type": "any"}}, "Yes", "refusal"),
        ({"tool_choice": {"type": "tool", "name": "find"}}, FINDING, "tool_use"),
        ({"tool_choice": {"type": "tool", "name": "other"}}, FINDING, "refusal"),
        ({"tool_choice": {"type": "none"}}, FINDING, "end_turn"),
        ({"output_config": {"format": {"schema": QUERY}}}, '{"q": "a"}', "end_turn"),
        ({"output_config": {"format": {"schema": QUERY}}}, '{"q": 1}', "refusal"),
        ({"output_format": {"type": "json_schema", "schema": QUERY}}, "Yes", "refusal"),
    ],
)
def test_a_choice_or_a_format_constrains_the_reply(hermes, fields, written, reason):
    """The scripted model ends with `refusal` at the first token that is masked."""
    tools = [FIND, {**FIND, "name": "other"}]
    assert respond(hermes, written, tools=tools, **fields)["stop_reason"] == reason


def test_a_deferred_tool_is_loaded_without_changing_the_prompts_start(hermes):
    tools = [FIND, {**FIND, "name": "rare", "description": "Seldom.", "defer_loading": True}]
    calling = hermes_call("rare", '{"q": "a"}')
    assert respond(hermes, calling, tools=tools)["stop_reason"] == "refusal"
    before = hermes.last_prompt
    reference = {"type": "tool_reference", "tool_name": "rare"}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [reference]}
    messages = [HI, {"role": "assistant", "content": [USE]}, {"role": "user", "content": [result]}]
    assert respond(hermes, calling, tools=tools, messages=messages)["stop_reason"] == "tool_use"
    assert "Seldom" not in before and hermes.last_prompt.startswith(before)
    assert json.dumps(QUERY) in hermes.last_prompt.partition("Seldom")[2]

    loaded, forced = hermes.last_prompt, {"tool_choice": {"type": "tool", "name": "rare"}}
    respond(hermes, calling, tools=tools, messages=messages, **forced)
    assert hermes.last_prompt == loaded
    # If no result has described the tool, naming it puts it in the list.
    assert respond(hermes, calling, tools=tools, **forced)["stop_reason"] == "tool_use"
    assert "Seldom" in hermes.last_prompt


def refusal(call):
    with pytest.raises(anthropic.APIStatusError) as raised:
        call()
    body = anthropic.types.ErrorResponse.model_validate(raised.value.body, strict=True)
    return raised.value.status_code, body.error.type, body.error.message


def test_errors_have_anthropics_shape_wherever_they_arise(make_server, monkeypatch):
    monkeypatch.setenv("KEY", "a-secret")
    server = make_server(tenants=[{"name": "a", "api_key_env": "KEY"}], model={"aliases": ["tiny"]})
    messages, stranger = sdk(server, "a-secret").messages, sdk(server).messages
    too_long = [{"role": "user", "content": "a " * 2000}]
    page = {"Origin": "http://page.example"}
    for call, expected in [
        (lambda: stranger.create(**ASK), (401, "authentication_error")),
        (lambda: stranger.count_tokens(model="tiny", messages=[HI]), (401, "authentication_error")),
        (lambda: messages.create(**ASK, extra_headers=page), (403, "permission_error")),
        (lambda: messages.create(**{**ASK, "model": "claude"}), (404, "not_found_error")),
        (lambda: messages.batches.retrieve("a"), (404, "not_found_error")),
        (lambda: messages.count_tokens(model="tiny", messages=[]), (400, "invalid_request_error")),
    ]:
        assert refusal(call)[:2] == expected
    _, _, message = refusal(lambda: messages.create(**{**ASK, "messages": too_long}))
    assert message.startswith("prompt is too long")

    for error, expected in [
        (Unavailable("gone"), (503, "overloaded_error", "gone")),
        (Refused("full"), (429, "rate_limit_error", "full")),
    ]:

        async def refuse(error=error):
            raise error

        server.decoders.before_admission = refuse
        assert refusal(lambda: messages.create(**ASK, stream=True)) == expected


def test_a_failure_in_mid_stream_raises_in_the_sdk(server):
    with failing(server):
        status, kind, message = refusal(
            lambda: list(sdk(server).messages.create(**ASK, stream=True))
        )
        assert (status, kind) == (200, "api_error") and "it broke" in message


@pytest.mark.parametrize(
    ("field", "value", "complaint"),
    [
        ("max_tokens", None, "max_tokens is required"),
        ("messages", [{"role": "user", "content": [{"type": "image"}]}], "content[0]: the type"),
        ("messages", [{"role": "user", "content": [USE]}], "user message can't hold"),
        ("messages", [HI, {"role": "assistant", "content": [USE]}], "ends with a tool_use"),
        ("messages", [{"role": "assistant", "content": ""}], "no text"),
        ("messages", [HI, {"role": "assistant", "content": [THOUGHT]}], "no text"),
        ("tools", [{"type": "web_search_20250305", "name": "web_search"}], "web_search_20250305"),
        ("tools", [{**FIND, "defer_loading": True}], "defer_loading"),
        ("tools", [{**FIND, "name": f"n{i}"} for i in range(129)], "more than 128"),
        ("tool_choice", {"type": "tool"}, "tool_choice.name"),
        ("mcp_servers", [{"url": "http://127.0.0.1"}], "mcp_servers is not supported"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_can_not_be_done_is_refused_by_name(server, field, value, complaint):
    answer = server.call(MESSAGES, {**ASK, "stream": True, field: value})
    assert answer.status == 400 and complaint in answer.json["error"]["message"]
