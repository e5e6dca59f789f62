"""A prompt is transformers' own, unless that would refuse or lose what the client sent."""

import re

import pytest

from tests import templates
from tests.templates import OFFER, TEXT, chatml, refusing

TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]


def user(text):
    return {"role": "user", "content": text}


def loop(text="I look.", cities=("Oslo", "Rome"), **fields):
    calls = [
        {
            "id": f"call_{city}_1",
            "type": "function",
            "function": {"name": "find", "arguments": {"q": city}},
        }
        for city in cities
    ]
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": f"Found {i}"}
        for i, c in enumerate(calls)
    ]
    return [
        user("Where?"),
        {"role": "assistant", "content": text, "tool_calls": calls, **fields},
        *results,
    ]


@pytest.mark.parametrize("kind", ["hermes", "tags", "bare tags", "typed tags", "gemma", "python"])
@pytest.mark.parametrize("text", [None, "", "I look."])
def test_a_template_that_takes_all_gets_transformers_prompt(model_of, kind, text):
    model = model_of(kind)
    messages = [
        {"role": "system", "content": "Be brief."},
        user("Hi"),
        *loop(text, reasoning_content="Hm."),
    ]
    theirs = model.theirs.apply_chat_template(messages, TOOLS, add_generation_prompt=True)
    assert model.template.encode(messages, {}, tools=TOOLS) == theirs["input_ids"]


def test_no_template_loses_a_part_of_the_loop(model_of, kind):
    model = model_of(kind)
    prompt = model.prompt(loop(reasoning_content="Hm."), TOOLS)
    words = [
        '"object"',
        *["Hm."] * bool(model.format.thought),
        "I look.",
        "Oslo",
        "Found 0",
        "Found 1",
    ]
    positions = [prompt.index(word) for word in words]
    assert positions == sorted(positions) and prompt.index("Rome") < positions[-1]
    assert not re.search("n[0-9a-f]{16}n", prompt)


def test_calls_that_a_template_drops_are_written_with_the_models_markers(model_of):
    model = model_of("granite")
    tokens = model.template.encode(loop("<|tool_call|>", ["Oslo"]), {}, tools=TOOLS)
    assert '\n<|tool_call|>[{"name": "find", "arguments": {"q": "Oslo"}}]' in model.theirs.decode(
        tokens
    )
    # One is in the instructions. The one in the client's text stays text.
    assert tokens.count(model.theirs.convert_tokens_to_ids("<|tool_call|>")) == 2


def test_text_that_a_template_drops_is_written_before_its_calls(model_of):
    assert 'assistant\nI look.[TOOL_CALLS] [{"name": "find"' in model_of("mistral").prompt(loop())


@pytest.mark.parametrize(
    ("kind", "shape"), [("mistral", "[0-9a-f]{9}"), ("named", r"functions\.find:[01]")]
)
def test_a_result_keeps_to_its_call_when_ids_are_reshaped(model_of, kind, shape):
    source = templates.SOURCES[kind].replace(
        "{% else %}{{ m.content }}", "{% else %}{{ m.content }}@{{ m.tool_call_id }}"
    )
    source = source.replace('", "arguments"', '", "id": "{{ c.id }}", "arguments"')
    ids = re.findall(shape, model_of(kind, source).prompt(loop()))
    assert len(ids) == 4 and ids[:2] == ids[2:] and ids[0] != ids[1]


def test_neighbours_of_one_role_are_merged_only_where_roles_must_alternate(model_of):
    alternation = refusing("messages[1:] and messages[0].role == messages[1].role")
    strict, messages = model_of("", chatml(TEXT, alternation)), [user("One."), user("Two.")]
    assert strict.prompt(messages) == strict.prompt([user("One.\n\nTwo.")])
    assert model_of("generic").prompt(messages).count("user") == 2


def test_a_later_system_message_is_not_lost(model_of):
    source = chatml(TEXT, "").replace("in messages", "in messages if m.role != 'system'")
    model = model_of("", "{{ messages[0].content if messages[0].role == 'system' }}" + source)
    first, second, later = ({"role": "system", "content": text} for text in "ABC")
    assert model.prompt([first, second, user("Hi"), later]).startswith(
        "A\n\nB<|im_start|>user\nHi\n\nC<"
    )


def test_reasoning_goes_by_the_name_that_the_template_reads(model_of):
    model = model_of("", chatml(templates.thought("<think>", "</think>", "reasoning") + TEXT, ""))
    messages = [user("Hi"), {"role": "assistant", "content": "A", "reasoning_content": "Hm."}]
    assert "<think>Hm.</think>A" in model.prompt(messages)


def test_a_template_that_fails_on_a_schema_gets_a_plainer_one(model_of):
    listing = (
        "{% for t in tools or [] %}{{ '' + t.function.description }}"
        "{% for p in t.function.parameters.properties.values() %}"
        "{{ p.type + p.description }}{% endfor %}{% endfor %}"
    )
    model = model_of("", templates.SOURCES["hermes"].replace(OFFER, listing))
    union = {"properties": {"a": {"anyOf": [{"const": "ebb"}, {"type": "null"}]}}}
    tools = [{"function": {"name": "nap"}}, {"function": {"name": "tide", "parameters": union}}]
    assert '{"const": "ebb"}' in model.prompt([user("Hi")], tools)


@pytest.mark.parametrize(
    ("is_off", "off", "low"),
    [
        ("thinking_budget == 0", {"thinking_budget": 0}, {"thinking_budget": -1}),
        (
            "thinking_mode == 'disabled'",
            {"thinking_mode": "disabled"},
            {"thinking_mode": "enabled"},
        ),
        (
            "reasoning_effort not in ['low', 'high'] or 'no_think' == ''",
            {"reasoning_effort": "no_think"},
            {"reasoning_effort": "low"},
        ),
    ],
)
def test_an_effort_sets_the_templates_own_switch(model_of, is_off, off, low):
    model = model_of("", chatml(TEXT, "", "<think>{{ '</think>' if " + is_off + " }}"))
    found = [model.template.effort_variables(one, model.variant) for one in ("none", "low")]
    assert found == [off, low]


def test_text_in_a_message_of_its_own_stays_before_the_calls(model_of):
    alternation = refusing("messages[1:] and messages[0].role == messages[1].role")
    model, (question, *rest) = model_of("", alternation + templates.SOURCES["mistral"]), loop(None)
    assert "I look." in model.prompt([question, {"role": "assistant", "content": "I look."}, *rest])


def test_an_instruction_is_moved_only_where_the_template_would_lose_it(model_of):
    head = (
        "{{ messages[0].content if messages[0].role == 'system' and messages[-1].role == 'user' }}"
    )
    source = templates.SOURCES["hermes"].replace("in messages", "in messages if m.role != 'system'")
    model, system = model_of("", head + source), {"role": "system", "content": "Be brief."}
    assert model.prompt([system, user("Hi")]).startswith("Be brief.<|im_start|>user\nHi")
    assert model.prompt([system, *loop()]).startswith("<|im_start|>user\nBe brief.\n\nWhere?")
    assert model_of("hermes").prompt([system, *loop(), system]).count("system\nBe brief.") == 2
