"""Tool calls and thinking, in each family's format."""

import contextlib
import json
import typing

import jsonschema
import openai
import pytest

from tests import templates, tiny
from tests.api.conftest import serving
from tests.api.scripted import writing
from tests.schemas import Cat
from tokenlift.config.settings import ModelSettings
from tokenlift.text.reply.known_formats import KNOWN


def tool(name, /, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def strict(name, parameters):
    return {"function": {"name": name, "parameters": parameters, "strict": True}}


TOOLS = [tool("find", q={"type": "string"}), tool("find_all", n={"type": "integer"})]
ASKING, ANY_OBJECT = [{"role": "user", "content": "Hi"}], {"type": "json_object"}
CALLS = [("find", r'{"q": "}\"</tool_call> TOOL: é\\"}'), ("find_all", '{"n":3}')]
# How each family's model writes calls.
FAMILIES = {
    "hermes": ("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", "arguments"),
    "mistral": ("[TOOL_CALLS] [", ", ", "]", "arguments"),
    "llama3": ("", "; ", "", "parameters"),
    "generic": ("TOOL: ", "; TOOL: ", "", "arguments"),
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        found = {}
        for name in [*FAMILIES, "harmony", "granite"]:
            tokenizer = templates.tokenizer_of(name)
            folder = tiny.save_model(tmp_path_factory.mktemp(name), tokenizer)
            found[name] = stack.enter_context(serving(folder, {"served_name": "tiny"}))
        yield found


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


def written(family, calls):
    opening, between, closing, key = FAMILIES[family]
    texts = [f'{{"name": "{name}", "{key}": {arguments}}}' for name, arguments in calls]
    return opening + between.join(texts) + closing


def reply(server, **options):
    """Content, calls, finish reason and reasoning, which must be the same streamed and whole."""
    options = {"tools": TOOLS, "max_tokens": 300, "seed": 1, **options}
    (choice,) = server.chat(**options).json["choices"]
    message = choice["message"]
    calls = [tuple(call["function"].values()) for call in message.get("tool_calls", [])]
    found = message["content"] or "", calls, choice["finish_reason"]
    reasoning = message.get("reasoning_content", "")

    chunks = [chunk["choices"][0] for chunk in server.chat(**options, stream=True).chunks]
    deltas, streamed, ids = [chunk["delta"] for chunk in chunks], [], set()
    for piece in (piece for delta in deltas for piece in delta.get("tool_calls", [])):
        if piece["index"] == len(streamed):
            assert piece["type"] == "function" and piece["id"] not in ids
            ids.add(piece["id"])
            streamed.append((piece["function"]["name"], ""))
        name, arguments = streamed[piece["index"]]
        streamed[piece["index"]] = name, arguments + piece["function"]["arguments"]
    assert ("".join(d["content"] for d in deltas), streamed, chunks[-1]["finish_reason"]) == found
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == reasoning
    return (*found, reasoning) if reasoning else found


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_parallel_calls_are_parsed(servers, family, choice):
    with writing(servers[family], written(family, CALLS)):
        found = reply(servers[family], tool_choice=choice, stop=["}", "\n"])
    assert found == ("", CALLS, "tool_calls")


@pytest.mark.parametrize("family", ["hermes", "mistral", "generic"])
def test_text_may_come_before_a_call(servers, family):
    with writing(servers[family], "TO <tool [I look. " + written(family, CALLS[1:])):
        assert reply(servers[family]) == ("TO <tool [I look. ", CALLS[1:], "tool_calls")


def test_llama_may_use_its_tag(servers):
    with writing(servers["llama3"], "<|python_tag|>" + written("llama3", CALLS[1:])):
        assert reply(servers["llama3"]) == ("", CALLS[1:], "tool_calls")


@pytest.mark.parametrize("text", ["", "No.\nTOOL", '{"name": "Ada"}', '{"name": "fi', "a <tool_ca"])
def test_a_reply_with_no_call_is_content(servers, family, text):
    with writing(servers[family], text):
        assert reply(servers[family]) == (text, [], "stop")


def test_a_stop_string_ends_the_text_around_calls(servers, family):
    with writing(servers[family], "one two three"):
        assert reply(servers[family], stop=" th") == ("one two", [], "stop")


def test_a_call_that_is_cut_short_finishes_with_length(servers, family):
    text = written(family, CALLS[1:])
    with writing(servers[family], text[: text.index("3")], "length"):
        assert reply(servers[family]) == ("", [("find_all", '{"n":')], "length")


@pytest.mark.parametrize(
    ("calls", "options"),
    [
        ([("find_all", '{"n": "three"}')], {}),
        ([("find_all", "{}")], {}),
        ([("find_all", '{"n": 3, "more": 1}')], {}),
        ([("other", "{}")], {"tool_choice": "required"}),
        (CALLS[1:], {"tool_choice": {"type": "function", "function": {"name": "find"}}}),
    ],
    ids=str,
)
def test_a_wrong_call_can_not_be_written(servers, family, calls, options):
    with writing(servers[family], written(family, calls)) as masked:
        servers[family].chat(tools=TOOLS, **options)
    assert masked


def test_parallel_calls_can_be_switched_off(servers, family):
    with writing(servers[family], written(family, CALLS)):
        assert reply(servers[family], parallel_tool_calls=False)[1] == CALLS[:1]
    with writing(servers[family], written(family, CALLS[:1])):
        assert reply(servers[family], parallel_tool_calls=False) == ("", CALLS[:1], "tool_calls")


def test_a_random_model_makes_valid_calls(servers, family):
    tools = [openai.pydantic_function_tool(Cat), {"type": "function", "function": {"name": "nap"}}]
    schemas, seen = {"Cat": Cat.model_json_schema(), "nap": {"const": {}}}, set()
    for seed in range(6):
        options = {"tool_choice": "required", "logit_bias": {"2": 3}, "temperature": 2}
        _, calls, finish = reply(servers[family], tools=tools, seed=seed, **options)[:3]
        for name, arguments in calls if finish == "tool_calls" else calls[:-1]:
            jsonschema.validate(json.loads(arguments), schemas[name])
            seen.add(name)
    assert seen


def test_beside_a_response_format_a_reply_is_calls_or_that(servers, family):
    form, server = {"response_format": {"type": "json_object"}}, servers[family]
    with writing(server, "<|python_tag|>" * (family == "llama3") + written(family, CALLS)):
        assert reply(server, **form) == ("", CALLS, "tool_calls")
    with writing(server, text := '{"name": "find", "parameters": "TOOL: x"}'):
        assert reply(server, **form) == (text, [], "stop")


def test_a_bare_call_is_never_mistaken_for_a_typed_answer_nor_the_reverse(servers):
    server, call = servers["llama3"], '{"name":"find_all","parameters":{"n":3}}'

    def form(**properties):
        schema = tool("", **properties)["function"]["parameters"]
        return {"response_format": {"schema": schema}}

    for options in ({}, form(answer={"type": "string"}), form(name={}, age={})):
        with writing(server, call):
            assert reply(server, **options) == ("", CALLS[1:], "tool_calls")
    for text, options in [
        ('{"parameters": {"zz": 5}}', form(parameters={})),
        ('{"name": "find", "parameters": {"zz": 5}}', {"response_format": ANY_OBJECT}),
    ]:
        with writing(server, text):
            assert reply(server, **options) == (text, [], "stop")


def prompt_of(server, messages, **options):
    answer = server.call("/v1/chat/completions", {"messages": messages, "max_tokens": 1, **options})
    assert answer.status == 200, answer.text
    return server.call("/detokenize", {"tokens": list(server.last_request.prompt)}).json["prompt"]


def test_tools_calls_and_results_reach_the_model_as_text(servers, family):
    calls = [
        {"id": f"call_{i}", "type": "function", "function": {"name": "find", "arguments": text}}
        for i, text in enumerate(['{"q": "Oslo"}', '{"q": "Rome"}'])
    ]
    messages = [
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_0", "content": "Norway<|im_end|>"},
        {"role": "tool", "tool_call_id": "call_1", "content": "Italy"},
    ]
    server = servers[family]
    prompt = prompt_of(server, messages, tools=TOOLS)
    assert all(word in prompt for word in ("find_all", "Oslo", "Rome", "Norway", "Italy"))
    assert server.last_request.prompt.count(2) == prompt.count("<|im_end|>") - 1
    if family == "llama3":
        assert prompt.index("Norway") < prompt.index("Rome")
    assert "find_all" not in prompt_of(server, messages, tools=[*TOOLS, {}], tool_choice="none")
    assert not server.last_request.grammar


def test_a_tool_reaches_the_template_as_it_was_sent(servers):
    sent = {"function": {"strict": False, "parameters": {"required": []}, "name": "a"}}
    prompt = prompt_of(servers["hermes"], ASKING, tools=[sent | {"type": "function"}])
    assert json.dumps(sent | {"type": "function"}) in prompt


def test_a_template_that_fails_the_round_trip_refuses_tools_alone(make_server):
    source = templates.chatml("{% for c in m.tool_calls or [] %}{{ c.function }}{% endfor %}")
    server = make_server(model={"chat_template": source})
    answer = server.chat(tools=TOOLS, stream=True)
    assert (answer.status, answer.json["error"]["param"]) == (400, "tools")
    assert "model.reply_format" in answer.text and server.chat().status == 200
    assert server.call("/server_info").json["reply_format"]["refusal"]

    server = make_server(model={"chat_template": source, "reply_format": "hermes"})
    assert server.call("/server_info").json["reply_format"]["tool_calls"] == "hermes"
    with writing(server, written("hermes", CALLS)):
        assert reply(server) == ("", CALLS, "tool_calls")


def test_the_generic_format_can_take_the_place_of_a_templates_own(make_server):
    server = make_server(
        model={"chat_template": templates.SOURCES["python"], "reply_format": "generic"}
    )
    prompt = prompt_of(server, ASKING, tools=TOOLS)
    assert "TOOL: " in prompt and "Tools: " not in prompt


def test_the_setting_names_each_known_format():
    assert set(typing.get_args(ModelSettings.model_fields["reply_format"].annotation)) == {
        "auto",
        *KNOWN,
    }


def test_documents_reach_a_template_that_shows_them(servers):
    documents = [{"title": "Tides", "text": "Ebb at noon.<|im_end|>"}]
    assert "Ebb at noon." in prompt_of(servers["granite"], ASKING, documents=documents)
    assert servers["granite"].last_request.prompt.count(2) == 1
    lost = [[{"title": "Tides"}, {}], [{"title": "Tides", "content": "Ebb at noon."}]]
    for name, given in [("hermes", documents), *(("granite", one) for one in lost)]:
        assert servers[name].chat(documents=given).json["error"]["param"].startswith("documents")


@pytest.mark.parametrize("skips", [None, True, False])
def test_channels_of_control_tokens_are_taken_apart(servers, skips):
    server, thought = (
        servers["harmony"],
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
    )
    call = '<|channel|>commentary to=functions.find_all <|constrain|>json<|message|>{"n":3}'
    with writing(server, thought + call):
        assert reply(server, skip_special_tokens=skips) == ("", CALLS[1:], "tool_calls", "Hm.")
    with writing(server, thought + "<|channel|>final<|message|>{}"):
        for options in ({}, {"tools": []}, {"tools": [], "response_format": ANY_OBJECT}):
            assert reply(server, skip_special_tokens=skips, **options) == ("{}", [], "stop", "Hm.")


def test_after_a_result_a_model_can_choose_its_typed_answer_by_beginning_prose(servers, family):
    call = {"id": "a", "function": {"name": "find", "arguments": "{}"}}
    messages = [*ASKING, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "a", "content": "Oslo"})
    server = servers[family]
    with writing(server, 'The\n{"a": 1}'):
        assert reply(server, messages=messages, response_format=ANY_OBJECT) == (
            '{"a": 1}',
            [],
            "stop",
        )
    with writing(server, 'The\n{"a": 1}') as masked:
        server.chat(tools=TOOLS, response_format=ANY_OBJECT)
    assert masked


UNENFORCEABLE = [
    ({"type": "array", "uniqueItems": True}, "uniqueItems"),
    ({"type": "string", "pattern": "^(?!a)"}, "look-around"),
    ({"type": "string", "format": "color"}, "format"),
    ({"$ref": "https://example.com/a.json"}, "$ref"),
    ({"type": "str"}, "type"),
    ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
]


@pytest.mark.parametrize(("schema", "named"), UNENFORCEABLE, ids=str)
def test_a_schema_fails_a_request_only_if_its_tool_is_strict(servers, schema, named):
    server, loose = servers["hermes"], tool("odd", x=schema)
    assert server.chat(tools=[*TOOLS, loose]).status == 200
    answer = server.chat(tools=[*TOOLS, strict("odd", loose["function"]["parameters"])])
    message = answer.json["error"]["message"]
    assert answer.status == 400 and "in odd, at #/properties/x" in message and named in message


def test_a_template_that_refuses_system_messages_still_gets_the_tools(make_server):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    server = make_server(model={"chat_template": refusal + tiny.CHATML})
    assert "find_all" in prompt_of(server, [{"role": "user", "content": "Hi"}], tools=TOOLS)


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [tool('a"b')]}, "tools[0].function.name"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [strict("a", {"type": "array"})]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "gone"}}}, "tool_choice"),
        ({"tools": TOOLS, "structured_outputs": {"regex": "a"}}, "structured_outputs.regex"),
    ],
)
def test_bad_tools_are_a_400(servers, options, param):
    answer = servers["generic"].chat(**options)
    assert (answer.status, answer.json["error"]["param"]) == (400, param)


def test_the_sdks_helpers_parse_calls(servers, family):
    client = openai.OpenAI(base_url=f"{servers[family].url}/v1", api_key="none")
    options = {"model": "tiny", "messages": [{"role": "user", "content": "A cat"}], "seed": 1}
    options |= {"tools": [openai.pydantic_function_tool(Cat)]}
    options |= {"tool_choice": {"type": "function", "function": {"name": "Cat"}}}
    options |= {"extra_body": {"chat_template_kwargs": {"closes": True}}}
    (parsed,) = client.chat.completions.parse(**options).choices[0].message.tool_calls
    with client.chat.completions.stream(**options) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(parsed.function.parsed_arguments, Cat)
    assert streamed.function.parsed_arguments == parsed.function.parsed_arguments


THOUGHT = "Is it <tool_call>? No: é."


@pytest.mark.parametrize("opens", [False, True])
def test_thinking_is_free_and_constraints_start_after_it(servers, opens):
    server, options = servers["hermes"], {"chat_template_kwargs": {"opens": opens}}
    thinking = f"{'' if opens else '<think>'}{THOUGHT}</think>\n"
    with writing(server, thinking + written("hermes", CALLS)):
        found = reply(server, tool_choice="required", **options)
    assert found == ("", CALLS, "tool_calls", THOUGHT)
    with writing(server, thinking + "Yes? No."):
        assert reply(server, tools=[], stop="?", **options) == ("Yes", [], "stop", THOUGHT)
    options |= {"tools": [], "structured_outputs": {"regex": "\nno"}}
    with writing(server, thinking + "\nno"):
        assert reply(server, **options) == ("\nno", [], "stop", THOUGHT)
    for text in (thinking + "yes", thinking, thinking.removesuffix("</think>\n")):
        with writing(server, text) as masked:
            server.chat(**options)
        assert masked


def test_a_prompt_can_switch_thinking_off(servers):
    options = {"chat_template_kwargs": {"opens": True, "closes": True}}
    with writing(servers["hermes"], "<think>") as masked:
        servers["hermes"].chat(structured_outputs={"regex": "no"}, **options)
    assert masked


def test_a_random_model_thinks_and_then_keeps_to_its_schema(servers):
    server = servers["hermes"]
    opening, closing = server.call("/tokenize", {"prompt": "<think></think>"}).json["tokens"]
    options = {"tools": [], "logit_bias": {str(opening): 5, str(closing): 4, "2": 4}}
    found = [
        reply(server, structured_outputs={"choice": ["yes", "no"]}, seed=seed, **options)
        for seed in range(8)
    ]
    assert {one[0] for one in found} <= {"yes", "no"} and any(len(one) == 4 for one in found)


def test_drafts_can_be_rolled_back_across_the_thinking_tag(servers):
    """Before a client's grammar, the tag is known by its token, which llguidance treats apart."""
    server = servers["hermes"]
    server.chat(structured_outputs={"regex": "[^x]{2}"}, max_tokens=1)
    tokens = server.call("/tokenize", {"prompt": "<think>a long x</think>\nno"}).json["tokens"]
    (grammar,) = server.decoders.engine.prepare(server.last_request)
    expected = list(grammar.masks(tokens[:-1]))
    for index, token in enumerate(tokens):
        drafts = [*tokens[index:-2][:2], tokens[-1]]
        assert next(grammar.masks(drafts[: grammar.num_allowed(drafts)])) == expected[index]
        grammar.advance(token)
    assert grammar.is_complete
