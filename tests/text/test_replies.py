"""Each kind of reply format: found in its template, held by its grammar, and parsed back."""

import json
import random
from dataclasses import replace

import pytest

from tests import templates
from tokenlift.api.dialects.fields import MAX_TOOLS
from tokenlift.text.reply.format import Call
from tokenlift.text.reply.tools import make_tool
from tokenlift.text.schema.branches import reduce_schema

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
ITEM = {"type": "object", "properties": {"at": STRING, "late": {"type": "boolean"}}}
PARAMETERS = {
    "read": {"properties": {"limit": INTEGER, "path": STRING}, "required": ["path"]},
    "read_all": {
        "properties": {
            "stops": {"type": "array", "items": ITEM},
            "x": {"type": ["string", "null", "number"]},
        }
    },
}
TOOLS = [make_tool(name, parameters) for name, parameters in PARAMETERS.items()]
ASKING = [{"role": "user", "content": "Go."}]
BITS = [*"ab <>/{}[]\"'\\\n,:=é日🙂", "<tool", "</para", "<|", "null", "12", "True", "TOOL", "</"]


def rendered(model, text, calls, reasoning=""):
    """What the model writes: by its template, or by its format if that renders no calls."""
    if calls and not model.variant.traits.shows_calls:
        return text + model.format.calls.write(calls)
    ids = [
        f"functions.{c.name}:{i}"
        if model.variant.traits.call_ids == "name_and_index"
        else f"abcdefgh{i}"
        for i, c in enumerate(calls)
    ]
    made = [{"id": one, "function": call._asdict()} for one, call in zip(ids, calls, strict=True)]
    message = {
        "role": "assistant",
        "content": text,
        "tool_calls": made,
        "reasoning_content": reasoning,
    }
    whole = model.theirs.apply_chat_template([*ASKING, message], tokenize=False)
    prompt = model.theirs.apply_chat_template(ASKING, tokenize=False, add_generation_prompt=True)
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt).rstrip("\n").removesuffix("<|im_end|>")


@pytest.mark.parametrize(
    ("kind", "name", "thinking"),
    [
        ("generic", "generic", None),
        ("hermes", "json", ("<think>", "</think>")),
        ("mistral", "json", None),
        ("llama3", "llama3", None),
        ("named", "json", None),
        ("tags", "tags", ("<my:think>", "</my:think>")),
        ("bare tags", "tags", None),
        ("typed tags", "tags", None),
        ("harmony", "harmony", ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")),
        ("gemma", "gemma", ("<|channel>thought", "<channel|>")),
        ("python", "python", None),
        ("granite", "granite", ("[THINK]", "[/THINK]")),
    ],
)
def test_the_format_is_found(model_of, kind, name, thinking):
    found = model_of(kind).format
    assert (found.name, found.thought and found.thought[:2]) == (name, thinking)


def test_streamed_and_whole_replies_agree_and_no_marker_leaks(model_of, kind):
    model, rng = model_of(kind), random.Random(kind)
    shape, traits = model.shape(TOOLS), model.variant.traits

    def words():
        return "x" + "".join(rng.choices(BITS, k=rng.randrange(8))) + "."

    def call():
        stops = [{"late": rng.random() < 0.5, "at": words()} for _ in range(rng.randrange(3))]
        name, arguments = rng.choice(
            [
                (
                    "read",
                    {
                        "path": rng.choice(["", "7", " a\n", words()]),
                        "limit": rng.randrange(-9, 99),
                    },
                ),
                (
                    "read_all",
                    {"x": rng.choice([None, 2.5, "nullable", "1a", words()]), "stops": stops},
                ),
                ("read_all", {}),
            ]
        )
        return Call(name, dict(rng.sample(list(arguments.items()), len(arguments))))

    for _ in range(40):
        calls = [call() for _ in range(rng.randrange(3 if traits.shows_parallel_calls else 2))]
        may_precede = traits.shows_text_beside_calls and kind != "harmony"
        text = words() if not calls or (may_precede and rng.random() < 0.5) else ""
        reasoning = words() if traits.reasoning_field and rng.random() < 0.5 else ""
        written = rendered(model, text, calls, reasoning)
        assert model.allows(shape, written), written
        assert model.parse(shape, [written]) == (reasoning, text, calls), written
        assert model.parse(shape, written) == (reasoning, text, calls), written

        # A reply that is cut short is read alike too, and gives no call that it hasn't finished.
        short = written[: rng.randrange(len(written) + 1)]
        cuts = sorted(rng.choices(range(len(short) + 1), k=4))
        pieces = [short[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        found = model.parse(shape, pieces, is_whole=False)
        assert found == model.parse(shape, [short], is_whole=False)
        for (_, arguments), (_, whole) in zip(
            found[2], model.parse(shape, [written], False)[2], strict=False
        ):
            assert whole.startswith(arguments) or "x" in json.loads(whole)


@pytest.mark.parametrize(
    "arguments",
    [
        {"limit": 5},
        {"path": "a", "limit": "five"},
        {"path": "a", "more": 1},
        {"path": "a", "limit": 1.5},
    ],
    ids=str,
)
def test_arguments_that_break_the_schema_are_masked(model_of, kind, arguments):
    model = model_of(kind)
    assert not model.allows(model.shape(TOOLS), rendered(model, "", [Call("read", arguments)]))


def test_an_argument_can_not_come_twice(model_of, kind):
    model = model_of(kind)
    written = rendered(model, "", [Call("read", {"path": "a", "more": "b"})])
    assert not model.allows(model.shape(TOOLS), written.replace("more", "path"))


@pytest.mark.parametrize(
    "written",
    [
        '{"type": "function", "name": "read", "parameters": {"path": "a"}}',
        '{"parameters": {"path": "a"}, "name": "read"}',
        '<|python_tag|>{"parameters": {"path": "a"}, "type": "function", "name": "read"}',
    ],
)
def test_a_bare_calls_keys_may_come_in_any_order(model_of, written):
    model = model_of("llama3")
    assert model.allows(shape := model.shape(TOOLS), written)
    assert model.parse(shape, written) == ("", "", [Call("read", {"path": "a"})])


def test_a_channel_of_text_may_come_before_a_call(model_of):
    model = model_of("harmony")
    written = (
        "<|channel|>commentary<|message|>I look.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.read json<|message|>{"path":"a"}'
    )
    assert model.allows(shape := model.shape(TOOLS), written)
    assert model.parse(shape, written) == ("", "I look.", [Call("read", {"path": "a"})])


def test_a_newline_after_the_last_call_commits_to_no_other(model_of):
    model = model_of("hermes")
    assert model.allows(model.shape(TOOLS), rendered(model, "", [Call("read_all", {})]) + "\n")


def test_a_tokenizers_own_description_gives_the_format(model_of):
    calls = {"open": "<use>", "close": "</use>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "tool_calls": calls, "content": {}}
    declared = json.dumps({"start_anchor": "<|im_start|>assistant\n", "fields": fields})
    model = model_of("", source := templates.chatml(templates.TEXT), declared)
    written = '<hm>So.</hm><use>\n{"name": "read", "arguments": {"path": "a"}}\n</use>'
    assert model.allows(shape := model.shape(TOOLS), written)
    assert model.parse(shape, written) == ("So.", "", [Call("read", {"path": "a"})])
    assert model_of("", source).variant.flaw


def test_a_turn_ends_at_the_templates_token_though_the_model_names_another(model_of):
    model = model_of("", templates.SOURCES["hermes"].replace("<|im_end|>", "<|done|>"))
    assert model.template.end_tokens == {model.theirs.convert_tokens_to_ids("<|done|>")}


@pytest.mark.parametrize("lead", ["", "x"])
def test_a_rejected_draft_leaves_no_mask_behind(model_of, lead):
    """Both values stand at the same place in the text, and only one of them is a string."""
    model = model_of("generic")
    properties = {f"{lead}aaaa": STRING, f"{lead}bbbb": INTEGER}
    tool = make_tool("f", {"properties": properties, "required": list(properties)})
    shape, encode = model.shape([tool], is_call_required=True), model.tokenizer.encode_exactly
    masks = []
    for drafts in ([], encode(b'aaaa":')):
        grammar = model.grammar(shape)
        for token in encode(b'TOOL: {"name": "f", "arguments": {"' + lead.encode()):
            grammar.advance(token)
        grammar.masks(drafts)
        for token in encode(b'bbbb":'):
            grammar.advance(token)
        masks += grammar.masks([])
    assert masks[0] == masks[1]


def test_a_marker_is_not_forced_in_pieces_where_two_begin_alike(model_of):
    model = model_of("named")
    grammar = model.grammar(model.shape(TOOLS))
    *start, last = model.tokenizer.encode_exactly(
        rendered(model, "", [Call("read_all", {})]).encode()
    )
    for token in start:
        grammar.advance(token)
    assert grammar.forced() == [] and next(grammar.masks([]))[last // 8] >> last % 8 & 1


@pytest.mark.parametrize("kind", ["harmony", "llama3", "tags"])
@pytest.mark.parametrize("answer", [None, {"type": "object"}])
def test_a_request_may_have_as_many_tools_as_the_limit_says(model_of, kind, answer):
    model, names = model_of(kind), [f"tool{number}" for number in range(MAX_TOOLS)]
    tools = [make_tool(name, {"properties": {name: INTEGER, "path": STRING}}) for name in names]
    shape = model.shape(tools, position="after_thought", is_answer_free=not answer)
    grammar = model.grammar(shape, answer and reduce_schema(answer, is_strict=True))
    calls = model.format.calls
    for layout in (calls.layouts[0], calls.layouts[-1]):
        written = replace(calls, layouts=(layout,)).write([Call("tool77", {"tool77": 1})])
        tokens = model.tokenizer.encode_exactly(written.encode())
        assert grammar.num_allowed(tokens) == len(tokens)
