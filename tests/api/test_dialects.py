"""What Chat Completions, Responses and Messages must do alike."""

import asyncio
import json
import re

import pytest

from tests.api.scripted import hermes_call, writing
from tests.banned import has_phrase
from tests.client import eventually
from tests.dialects import CHAT, MESSAGES, RESPONSES, both_ways, greeting, read, text_of

SYSTEM = "Be brief. " * 10
QUERY = {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]}
FIND = {"name": "find", "description": "Finds."}
on_new_routes = pytest.mark.parametrize("path", [RESPONSES, MESSAGES])


class ChatAgent:
    """Each agent sends back what it got, as its SDK would. `turn` gives its text and cache hit."""

    def __init__(self, server):
        self.server, self.history, self.call_id = server, [], None

    def turn(self, text, **options):
        role = {"role": "tool", "tool_call_id": self.call_id} if self.call_id else {"role": "user"}
        self.history.append({**role, "content": text})
        messages = [{"role": "system", "content": SYSTEM}, *self.history]
        tools = [{"type": "function", "function": {**FIND, "parameters": QUERY}}]
        body = {"messages": messages, "tools": tools, "max_tokens": 60, **options}
        reply = self.server.call(CHAT, body).json
        self.history.append(message := reply["choices"][0]["message"])
        self.call_id = message["tool_calls"][0]["id"] if "tool_calls" in message else None
        return message["content"] or "", reply["usage"]["prompt_tokens_details"]["cached_tokens"]


class ResponsesAgent(ChatAgent):
    previous = None

    def turn(self, text, **options):
        result = {"type": "function_call_output", "call_id": self.call_id, "output": text}
        body = {"input": [result] if self.call_id else text, "previous_response_id": self.previous}
        body |= {"tools": [{"type": "function", **FIND, "parameters": QUERY, "strict": False}]}
        body |= {"instructions": SYSTEM, "max_output_tokens": 60, "stream": True, **options}
        reply = read(RESPONSES, self.server.call(RESPONSES, body))
        self.previous, self.call_id = reply["id"], reply["output"][-1].get("call_id")
        return text_of(reply), reply["usage"]["input_tokens_details"]["cached_tokens"]


class MessagesAgent(ChatAgent):
    def turn(self, text, **options):
        result = {"type": "tool_result", "tool_use_id": self.call_id, "content": text}
        self.history.append({"role": "user", "content": [result] if self.call_id else text})
        system = f"x-anthropic-billing-header: cch={len(self.history)};\n{SYSTEM}"
        body = {"system": system, "tools": [{**FIND, "input_schema": QUERY}], "max_tokens": 60}
        body |= {"messages": self.history, "stream": True, **options}
        reply = read(MESSAGES, self.server.call(MESSAGES, body))
        self.history.append({"role": "assistant", "content": reply["content"]})
        self.call_id = reply["content"][-1].get("id")
        return text_of(reply), reply["usage"]["cache_read_input_tokens"]


def test_one_conversation_gives_the_same_tokens_in_each_dialect_and_stays_cached(hermes):
    """The second turn is scripted, so that the history has thinking, a call and its result."""
    (opening,) = hermes.call("/tokenize", {"prompt": "<tool_call>"}).json["tokens"]
    transcripts = []
    for kind in (ChatAgent, ResponsesAgent, MessagesAgent):
        agent, transcript = kind(hermes), []
        for number in range(5):
            text, options = f"the lazy dog {number}", {"seed": number, "cache_salt": kind.__name__}
            if number == 1:
                with writing(hermes, "<think>so</think>\n" + hermes_call("find", '{"q": "é"}')):
                    said, num_cached = agent.turn(text, **options)
                assert agent.call_id
            else:
                said, num_cached = agent.turn(text, **options, logit_bias={str(opening): -100})
            transcript.append((hermes.last_request.prompt, said))
        transcripts.append(transcript)
        assert num_cached > 0.9 * len(transcript[3][0])
    assert transcripts[0] == transcripts[1] == transcripts[2]
    assert len({said for _, said in transcripts[0]}) == 5


def test_chat_shows_all_tools_and_calls_only_the_allowed_ones(hermes):
    tools = [{"type": "function", "function": {"name": name}} for name in ("a", "b")]
    hermes.chat(tools=tools)
    with_all = hermes.last_request.prompt
    for mode, expected in [("auto", [False, True, False]), ("required", [True, True, False])]:
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools[1:]}}
        for text, is_masked in zip(
            ["Yes", hermes_call("a", "{}"), hermes_call("b", "{}")], expected, strict=True
        ):
            with writing(hermes, text) as masked:
                assert hermes.chat(tools=tools, tool_choice=choice).status == 200
            assert bool(masked) == is_masked and hermes.last_request.prompt == with_all
    error = hermes.chat(tools=tools[:1], tool_choice=choice).json["error"]
    assert error["param"] == "tool_choice"


@pytest.mark.parametrize(
    ("path", "tool", "choice"),
    [
        (CHAT, lambda name: {"function": {"name": name}}, {"function": {"name": "b"}}),
        (
            RESPONSES,
            lambda name: {"type": "function", "name": name},
            {"type": "function", "name": "b"},
        ),
        (
            MESSAGES,
            lambda name: {"name": name, "input_schema": {"type": "object"}},
            {"type": "tool", "name": "b"},
        ),
    ],
    ids=["chat", "responses", "messages"],
)
def test_naming_a_tool_forces_one_call_and_leaves_the_prompt_alone(hermes, path, tool, choice):
    """Agents force a tool for one turn only. The next turn must find it in the prefix cache."""
    body = {**greeting(path, max_tokens=200), "tools": [tool("a"), tool("b")]}
    hermes.call(path, body)
    unforced = hermes.last_request.prompt
    for text, is_masked in [("Yes", True), *((hermes_call(n, "{}"), n == "a") for n in "ab")]:
        with writing(hermes, text) as masked:
            assert hermes.call(path, {**body, "tool_choice": choice}).status == 200
        assert bool(masked) == is_masked and hermes.last_request.prompt == unforced
    with writing(hermes, "\n".join([hermes_call("b", "{}")] * 2)):
        replies = [hermes.call(path, body), hermes.call(path, {**body, "tool_choice": choice})]
    assert [len(re.findall(r'"(call|toolu)_\w{8}', one.text)) for one in replies] == [2, 1]


@on_new_routes
def test_the_operators_bans_and_limits_apply(server, make_server, path):
    body = {**greeting(path, max_tokens=500), "ignore_eos": True}
    assert has_phrase(text_of(both_ways(server, path, body)), ["e"])
    strict = make_server(safety={"banned_phrases": ["e"]}, limits={"max_output_tokens": 300})
    reply = both_ways(strict, path, body)
    assert not has_phrase(text_of(reply), ["e"]) and reply["usage"]["output_tokens"] == 300


@on_new_routes
def test_a_request_is_queued_as_its_tenants_and_recorded(make_server, monkeypatch, path):
    monkeypatch.setenv("KEY", "a-secret")
    server = make_server(tenants=[{"name": "a", "api_key_env": "KEY", "weight": 3}])
    server.decoders.is_saturated, headers = True, {"x-api-key": "a-secret"}
    answer = server.call(path, {**greeting(path), "stream": True}, headers=headers)
    reply = read(path, answer)
    assert reply["degraded"] == answer.headers["x-tokenlift-degraded"] == "greedy"
    assert server.last_request.tenant.weight == 3
    assert server.call(path, {}, headers=headers).status == 400
    eventually(lambda: len(server.request_stats) == 2)
    served, refused = server.request_stats
    assert (served.id, served.tenant.name, served.outcome) == (reply["id"], "a", "completed")
    assert (served.tokens.output, refused.outcome) == (reply["usage"]["output_tokens"], "invalid")


@on_new_routes
def test_a_quiet_stream_is_kept_alive_and_a_client_that_leaves_is_cancelled(make_server, path):
    server = make_server(ingress={"keep_alive_s": 0.01})
    server.decoders.before_start = lambda: asyncio.sleep(0.2)
    answer = server.call(path, {**greeting(path), "stream": True})
    assert "ping" in answer.text and read(path, answer)
    connection = server.send(path, {**greeting(path), "stream": True})
    connection.getresponse().close()
    connection.close()
    eventually(lambda: len(server.request_stats) == 2)
    assert server.request_stats[-1].outcome == "cancelled"


@on_new_routes
def test_null_means_omitted(server, path):
    reference = server.call("/openapi.json").json
    name = json.dumps(reference["paths"][path]["post"]).partition("schemas/")[2].partition('"')[0]
    nulls = dict.fromkeys(reference["components"]["schemas"][name]["properties"])
    assert "tools" in nulls
    plain = both_ways(server, path, greeting(path))
    assert text_of(both_ways(server, path, {**nulls, **greeting(path), "seed": 1})) == text_of(
        plain
    )
