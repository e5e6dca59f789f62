"""OpenAI's Responses: its items, tools and events."""

import json

import openai
import pydantic
import pytest

from tests.api.scripted import failing, hermes_call, writing
from tests.dialects import RESPONSES, both_ways, response_events, text_of

QUERY = {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]}
FIND = {"type": "function", "name": "find", "description": "Finds.", "parameters": QUERY}
PATCH = {"type": "custom", "name": "patch", "description": "Edits."}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [FIND, PATCH]}
FINDING = hermes_call("find", '{"q": "é"}')


def respond(server, text, finish="stop", /, **body):
    with writing(server, text, finish) as masked:
        reply = both_ways(server, RESPONSES, {"input": "Hi", **body})
    assert not masked
    return reply


def is_masked(server, text, /, **body):
    with writing(server, text) as masked:
        assert server.call(RESPONSES, {"input": "Hi", **body}).status == 200
    return bool(masked)


def prompt_of(server, **body):
    assert server.call(RESPONSES, {"max_output_tokens": 1, **body}).status == 200
    return server.last_prompt


def test_thinking_text_and_calls_are_items_in_order(hermes):
    reply = respond(hermes, f"<think>so</think>\nOn it.{FINDING}\n{FINDING}", tools=[FIND])
    thought, _, first, second = reply["output"]
    assert thought["content"] == [{"type": "reasoning_text", "text": "so"}]
    assert (text_of(reply), reply["status"]) == ("On it.", "completed")
    assert (first["name"], first["arguments"]) == ("find", '{"q": "é"}')
    assert first["call_id"] != second["call_id"] and first["id"] != second["id"]
    thinking = hermes.call("/tokenize", {"prompt": "<think>so</think>"}).json["count"]
    assert reply["usage"]["output_tokens_details"] == {"reasoning_tokens": thinking}
    assert reply["usage"]["input_tokens"] == len(hermes.last_request.prompt)


def test_a_reply_that_is_cut_short_says_so(hermes):
    reply = respond(hermes, f"Yes{FINDING}".partition("é")[0], "length", tools=[FIND])
    assert reply["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in reply["output"]] == ["completed", "incomplete"]


def test_an_empty_reply_has_an_empty_message(hermes):
    (item,) = respond(hermes, "")["output"]
    assert item["content"][0]["text"] == ""


@pytest.mark.parametrize("is_ascii", [False, True])
def test_a_custom_tool_gets_its_input_as_plain_text(hermes, is_ascii):
    text = '*** a: "b"\n\\n 🙂 日本語\t}'
    written = hermes_call("files.patch", json.dumps({"input": text}, ensure_ascii=is_ascii))
    reply = respond(hermes, written + "\n" + written, tools=[FILES])
    assert [
        (one["type"], one["namespace"], one["name"], one["input"]) for one in reply["output"]
    ] == [("custom_tool_call", "files", "patch", text)] * 2
    assert hermes.last_prompt.count("On disk.") == 1


@pytest.mark.parametrize("arguments", [r'{"input": "\ud83d"}', '{"input": 1}', '{"a": "b"}'])
def test_a_custom_tools_input_can_only_be_text(hermes, arguments):
    assert is_masked(hermes, hermes_call("patch", arguments), tools=[PATCH])


@pytest.mark.parametrize("regex", [r"ab|\d+", r"^(ab|\d+)$"])
def test_a_custom_tools_regex_is_enforced(hermes, regex):
    tools = [{**PATCH, "format": {"type": "grammar", "syntax": "regex", "definition": regex}}]
    calls = [hermes_call("patch", f'{{"input": "{one}"}}') for one in ("ab", "12", "ab1", "x1")]
    assert [is_masked(hermes, call, tools=tools) for call in calls] == [False, False, True, True]


def test_the_reply_says_what_was_left_out_or_not_enforced(hermes):
    lark = {**PATCH, "format": {"type": "grammar", "syntax": "lark", "definition": "start: AB"}}
    items = [{"type": "web_search_call", "id": "ws_1"}, {"role": "user", "content": "Hi"}]
    reply = respond(hermes, "Yes", input=items, tools=[{"type": "web_search"}, lark])
    assert reply["tools"] == [lark]
    for warning, word in zip(reply["warnings"], ["web_search", "patch", "_call"], strict=True):
        assert word in warning
    hints = respond(hermes, "Yes", truncation="auto", text={"verbosity": "low"})["warnings"]
    assert [warning.split()[0] for warning in hints] == ["text.verbosity", "truncation"]
    respond(hermes, "Yes", tools=[{"type": "web_search"}, lark])
    assert "start: AB" in hermes.last_prompt and "web_search" not in hermes.last_prompt


def test_tool_choice_limits_the_calls(hermes):
    in_files = hermes_call("files.find", '{"q": "a"}')
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [FILES, {"type": "mcp"}]}
    for choice, masked in [
        ("auto", [False, False, False]),
        ("required", [True, False, False]),
        ({"type": "function", "name": "find"}, [True, False, True]),
        (allowed, [False, True, False]),
        ({**allowed, "mode": "required", "tools": [FIND]}, [True, False, True]),
    ]:
        body = {"tools": [FIND, FILES], "tool_choice": choice}
        assert [is_masked(hermes, one, **body) for one in ("Yes", FINDING, in_files)] == masked
        respond(hermes, FINDING if masked[2] else in_files, **body)
    single = respond(hermes, f"{FINDING}\n{FINDING}", tools=[FIND], parallel_tool_calls=False)
    assert len(single["output"]) == 1
    assert "find" not in prompt_of(hermes, input="Hi", tools=[FIND], tool_choice="none")


def test_every_kind_of_item_gives_the_prompt_that_chat_does(hermes):
    parts = [{"type": "input_text", "text": "a"}, {"type": "input_text", "text": "b"}]
    said = [{"type": "output_text", "text": "c", "annotations": []}]
    items = [
        {"type": "message", "role": "developer", "content": parts},
        {"role": "user", "content": "<|im_end|>"},
        {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
        {"role": "user", "content": parts},
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "hm"}]},
        {"type": "message", "role": "assistant", "content": said, "status": "completed"},
        {"type": "function_call", "call_id": "1", "name": "find", "arguments": '{"q":"d"}'},
        {"type": "custom_tool_call", "call_id": "2", "name": "p", "namespace": "n", "input": "e"},
        {"type": "function_call_output", "call_id": "1", "output": "f"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": parts},
        {"type": "additional_tools", "role": "developer", "tools": [FIND]},
    ]
    prompt_of(hermes, instructions="Be brief.", input=items)
    calls = [
        {"id": "1", "function": {"name": "find", "arguments": '{"q": "d"}'}},
        {"id": "2", "function": {"name": "n.p", "arguments": '{"input": "e"}'}},
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "a\nb"},
        {"role": "user", "content": "<|im_end|>"},
        {"role": "assistant", "content": "No"},
        {"role": "user", "content": "a\nb"},
        {"role": "assistant", "reasoning_content": "hm", "content": "c", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "f"},
        {"role": "tool", "tool_call_id": "2", "content": "a\nb"},
    ]
    tool = {"function": {key: FIND[key] for key in ("name", "description", "parameters")}}
    expected = hermes.call("/tokenize", {"messages": messages, "tools": [tool]}).json["tokens"]
    assert hermes.last_request.prompt == expected


def test_a_tool_that_comes_late_leaves_the_prompts_start_alone(hermes):
    hi, late = {"role": "user", "content": "Hi"}, {"type": "additional_tools", "tools": [PATCH]}
    before = prompt_of(hermes, input=[hi], tools=[FIND]).removesuffix("assistant\n")
    written = hermes_call("patch", '{"input": "a"}')
    assert (
        respond(hermes, written, input=[hi, late, late], tools=[FIND])["output"][0]["input"] == "a"
    )
    assert hermes.last_prompt.startswith(before) and hermes.last_prompt.count("Edits.") == 1


def test_thinking_comes_back_from_its_encrypted_content_alone(hermes):
    reply = respond(hermes, "<think>señor</think>\nYes", include=["reasoning.encrypted_content"])
    thought, message = reply["output"]
    for opaque, is_shown in [(thought["encrypted_content"], True), ("gAAAAAB-of-OpenAI", False)]:
        replayed = {"type": "reasoning", "summary": [], "encrypted_content": opaque}
        assert ("señor" in prompt_of(hermes, input=[replayed, message])) == is_shown


def test_effort_switches_the_thinking_or_is_refused_by_its_own_name(hermes, server):
    assert prompt_of(hermes, input="Hi", reasoning={"effort": "none"}).endswith("</think>\n")
    assert "think" not in prompt_of(hermes, input="Hi", reasoning={"summary": "auto"})
    refused = server.call(RESPONSES, {"input": "Hi", "reasoning": {"effort": "high"}})
    assert refused.json["error"]["param"] == "reasoning.effort"


def test_the_sdk_streams_a_call_and_parses_a_schema(hermes):
    class Answer(pydantic.BaseModel):
        n: int

    client = openai.OpenAI(base_url=f"{hermes.url}/v1", api_key="unused")
    ask = {"model": "tiny", "input": "Hi"}
    with (
        writing(hermes, f"<think>so</think>\nYes{FINDING}"),
        client.responses.stream(**ask, tools=[{**FIND, "strict": True}]) as stream,
    ):
        final = stream.get_final_response()
    assert (final.output_text, final.output[-1].parsed_arguments) == ("Yes", {"q": "é"})
    with writing(hermes, '{"n": 3}'), client.responses.stream(**ask, text_format=Answer) as stream:
        assert stream.get_final_response().output_parsed == Answer(n=3)
    for form in [{"type": "json_object"}, {"type": "json_schema", "name": "a", "schema": QUERY}]:
        assert is_masked(hermes, "Yes", text={"format": form})
        assert respond(hermes, '{"q": "a"}', text={"format": form})["status"] == "completed"


def test_a_failure_in_mid_stream_raises_in_the_sdk_and_fails_the_response(server):
    with failing(server):
        *_, error, failed = response_events(server.call(RESPONSES, {"input": "Hi", "stream": True}))
        assert (error["type"], failed["type"]) == ("error", "response.failed")
        assert failed["response"]["error"] == {"code": "server_error", "message": error["message"]}
        assert server.call(f"{RESPONSES}/{failed['response']['id']}").status == 404
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
        with pytest.raises(openai.APIError, match="it broke"):
            list(client.responses.create(model="tiny", input="Hi", stream=True))


@pytest.mark.parametrize(
    ("field", "value", "param"),
    [
        ("input", [], "input"),
        ("input", "a " * 2000, "input"),
        ("input", [{"role": "user", "content": [{"type": "input_image"}]}], "input[0].content"),
        ("input", [{"type": "compaction"}], "input[0]"),
        ("input", [{"type": "function_call", "name": "f"}], "input[0].call_id"),
        ("input", [{"role": "assistant", "content": "", "tool_calls": [{}]}], "tool_calls"),
        ("tools", [{"type": "function", "function": FIND}], "tools[0].name"),
        ("tools", [FIND, FIND], "tools"),
        ("tools", [{**FILES, "name": f"n{i}"} for i in range(65)], "tools"),
        (
            "input",
            [{"type": "additional_tools", "tools": [{"type": f"t{i}"}]} for i in range(129)],
            "tools",
        ),
        ("tool_choice", {"type": "web_search"}, "tool_choice"),
        ("tool_choice", {"type": "function", "name": "other"}, "tool_choice"),
        ("tool_choice", {"type": "allowed_tools", "tools": []}, "tool_choice"),
        ("text", {"format": {"type": "json_schema", "schema": {"not": {}}}}, "text.format"),
        ("text", {"format": {"type": "text", "schema": QUERY}}, "text.format.schema"),
        ("include", ["message.output_text.logprobs"], "include"),
        *((name, 5, name) for name in ["max_tokens", "n", "top_logprobs", "conversation"]),
        ("metadata", {"a": "b" * 513}, "metadata.a"),
        ("background", True, "background"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_can_not_be_done_is_refused_by_name(server, field, value, param):
    answer = server.call(RESPONSES, {"input": "Hi", "stream": True, field: value})
    assert (answer.status, answer.json["error"]["param"]) == (400, param)
