"""Generated bodies, sound and broken, on every route that generates."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.api.bystander import Bystander
from tests.client import joined, whole
from tests.dialects import MESSAGES, RESPONSES, gist, read

TEXT = st.text(max_size=12) | st.sampled_from(["<|im_end|>", "\n", "e", "th", "\ufffd", "\0"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)
TOKEN = st.integers(0, 316)
SHARED_FIELDS = {
    "n": st.integers(1, 3),
    "min_tokens": st.integers(0, 4),
    "temperature": st.floats(0, 2),
    "top_p": st.floats(0, 1),
    "min_p": st.floats(0, 1),
    "top_k": st.integers(min_value=-1),
    "stop": TEXT | st.lists(TEXT, max_size=4),
    "stop_token_ids": st.lists(TOKEN, max_size=20),
    "ignore_eos": st.booleans(),
    "logit_bias": st.dictionaries(TOKEN.map(str), st.floats(-100, 100), max_size=4),
    "presence_penalty": st.floats(-2, 2),
    "frequency_penalty": st.floats(-2, 2),
    "repetition_penalty": st.floats(0.01, 100),
}
PROMPT = TEXT | st.lists(TOKEN, min_size=1, max_size=40)
MESSAGE = st.fixed_dictionaries(
    {
        "role": st.sampled_from(["system", "developer", "user", "assistant", "tool"]),
        "content": TEXT | st.lists(st.fixed_dictionaries({"text": TEXT}), max_size=2),
    }
)
ROUTES = {
    "/v1/completions": (
        {"prompt": PROMPT | st.lists(PROMPT, min_size=1, max_size=3)},
        {"echo": st.booleans(), "logprobs": st.integers(0, 20)},
    ),
    "/v1/chat/completions": (
        {"messages": st.lists(MESSAGE, min_size=1, max_size=3)},
        {
            "logprobs": st.booleans(),
            "chat_template_kwargs": st.dictionaries(TEXT, JUNK, max_size=2),
        },
    ),
}


@st.composite
def bodies(draw):
    path = draw(st.sampled_from(sorted(ROUTES)))
    required, optional = ROUTES[path]
    required = {**required, "seed": st.integers(), "max_tokens": st.integers(0, 40)}
    body = draw(st.fixed_dictionaries(required, optional={**SHARED_FIELDS, **optional}))
    if draw(st.booleans()):
        names = [*required, *optional, *SHARED_FIELDS, "tools", "tool_choice", "response_format"]
        target = body["messages"][0] if "messages" in body and draw(st.booleans()) else body
        names = names if target is body else ["role", "content", "name", "tool_calls"]
        target[draw(st.sampled_from(names))] = draw(JUNK.filter(lambda junk: junk is not None))
    return path, body


def test_no_body_breaks_the_server_or_disturbs_a_bystander(server):
    statuses = []

    @settings(max_examples=500)
    @given(bodies())
    def check(case):
        path, body = case
        reply, stream = server.call(path, body), server.call(path, {**body, "stream": True})
        statuses.append(reply.status)
        assert reply.status == stream.status and reply.status in (200, 400)
        if reply.status == 200:
            assert joined(stream.chunks) == whole(reply.json)
        else:
            assert reply.json["error"]["message"]

    with Bystander(server):
        check()
    assert statuses.count(200) > 100 and statuses.count(400) > 100


def kind(name, optional=None, /, **required):
    return st.fixed_dictionaries({"type": st.just(name), **required}, optional=optional or {})


def few(item, at_least=0):
    return st.lists(item, min_size=at_least, max_size=3)


def one_of(*values):
    return st.sampled_from(values)


NAME, EFFORT = one_of("a", "b"), one_of("none", "medium", "high")
SCHEMA = one_of({}, {"type": "object", "properties": {"n": {"type": "number"}}, "required": ["n"]})
PARTS = TEXT | few(kind("input_text", text=TEXT) | kind("refusal", refusal=TEXT))
CALLABLE = kind("function", {"parameters": SCHEMA, "strict": st.booleans()}, name=NAME) | kind(
    "custom", {"format": kind("grammar", syntax=one_of("lark"), definition=TEXT)}, name=NAME
)
ITEM = st.one_of(
    kind("message", role=one_of("system", "developer", "user", "assistant"), content=PARTS),
    kind("reasoning", {"summary": PARTS, "content": PARTS, "encrypted_content": TEXT}),
    kind("function_call", {"namespace": NAME}, call_id=NAME, name=NAME, arguments=TEXT),
    kind("custom_tool_call", call_id=NAME, name=NAME, input=TEXT),
    kind("function_call_output", call_id=NAME, output=PARTS),
    kind("web_search_call"),
)
SAID = kind("text", text=TEXT)
RESULT = kind(
    "tool_result",
    {
        "content": TEXT | few(SAID | kind("tool_reference", tool_name=NAME)),
        "is_error": st.booleans(),
    },
    tool_use_id=NAME,
)
USE = kind("tool_use", id=NAME, name=NAME, input=st.dictionaries(TEXT, JUNK, max_size=2))
TURN = st.one_of(
    st.fixed_dictionaries({"role": st.just(role), "content": TEXT | few(blocks)})
    for role, blocks in [
        ("system", SAID),
        ("user", SAID | RESULT),
        ("assistant", SAID | USE | kind("thinking", thinking=TEXT, signature=TEXT)),
    ]
)
BLOCK_ROUTES = {
    RESPONSES: (
        {"input": TEXT | few(ITEM, 1), "max_output_tokens": st.integers(4, 80)},
        {
            "instructions": TEXT,
            "tools": few(
                CALLABLE | kind("namespace", name=NAME, tools=few(CALLABLE)) | kind("mcp")
            ),
            "tool_choice": one_of("auto", "none", "required")
            | kind("custom", name=NAME)
            | kind("allowed_tools", mode=one_of("auto", "required"), tools=few(CALLABLE, 1)),
            "text": st.fixed_dictionaries({"format": kind("json_schema", schema=SCHEMA)}),
            "reasoning": st.fixed_dictionaries({"effort": EFFORT}),
            "include": few(one_of("reasoning.encrypted_content")),
            "metadata": st.dictionaries(TEXT, TEXT, max_size=2),
            "store": st.booleans(),
        },
    ),
    MESSAGES: (
        {"messages": few(TURN, 1), "max_tokens": st.integers(4, 80)},
        {
            "system": TEXT | few(SAID),
            "tools": few(
                kind("custom", {"defer_loading": st.booleans()}, name=NAME, input_schema=SCHEMA)
            ),
            "tool_choice": one_of("auto", "any", "none").flatmap(kind) | kind("tool", name=NAME),
            "thinking": kind("disabled") | kind("adaptive", {"display": one_of("omitted")}),
            "output_config": st.fixed_dictionaries(
                {}, optional={"effort": EFFORT, "format": kind("json_schema", schema=SCHEMA)}
            ),
            "stop_sequences": few(TEXT),
        },
    ),
}


# Left to chance, the tiny model would hardly ever call a tool.
MUST_CALL = {
    RESPONSES: {"tools": [{"type": "custom", "name": "a"}], "tool_choice": "required"},
    MESSAGES: {
        "tools": [{"name": "a", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "any"},
    },
}


def places_in(value):
    """Every container and key in some JSON."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


@st.composite
def block_bodies(draw, path):
    required, optional = BLOCK_ROUTES[path]
    shared = {name: one for name, one in SHARED_FIELDS.items() if name != "n"}
    body = draw(st.fixed_dictionaries(required, optional=optional))
    if draw(st.integers(0, 2)) == 0:
        body |= {**MUST_CALL[path], "max_tokens" if path == MESSAGES else "max_output_tokens": 80}
    body = copy.deepcopy(body)
    if draw(st.booleans()):
        container, key = draw(st.sampled_from(list(places_in(body))))
        container[key] = draw(JUNK.filter(lambda junk: junk is not None))
    return {**draw(st.fixed_dictionaries({"seed": st.integers()}, optional=shared)), **body}


@pytest.mark.parametrize("path", BLOCK_ROUTES)
def test_no_body_of_items_or_blocks_breaks_the_server(hermes, path):
    statuses, kinds = [], set()

    @settings(max_examples=400)
    @given(block_bodies(path))
    def check(body):
        reply, stream = hermes.call(path, body), hermes.call(path, {**body, "stream": True})
        statuses.append(reply.status)
        assert reply.status == stream.status and reply.status in (200, 400)
        if reply.status != 200:
            assert reply.json["error"]["message"]
            return
        said = read(path, reply)
        assert gist(read(path, stream)) == gist(said)
        kinds.update(part["type"] for part in gist(said)[0])
        if path == MESSAGES:
            count = hermes.call(f"{MESSAGES}/count_tokens", body).json["input_tokens"]
            assert count == said["usage"]["input_tokens"] + said["usage"]["cache_read_input_tokens"]
        elif said["store"]:
            follow_up = {"previous_response_id": said["id"], "input": "a", "max_output_tokens": 1}
            assert hermes.call(path, follow_up).status == 200

    with Bystander(hermes):
        check()
    assert statuses.count(200) > 80 and statuses.count(400) > 80
    assert kinds >= ({"text", "tool_use"} if path == MESSAGES else {"message", "custom_tool_call"})
