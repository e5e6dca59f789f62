"""Whatever a tool's grammar lets a model write is read as arguments that follow its schema."""

import json
import random

import jsonschema
import pytest

from tests.tool_models import ENFORCED, RELAXED
from tests.wander import wander
from tokenlift.text.reply.format import Call
from tokenlift.text.reply.tools import make_tool

STRING = {"type": "string"}
WRITTEN_BY_HAND = [
    {"properties": {"a": {"anyOf": [{"not": {}}, STRING]}, "b": {"$ref": "#/properties/a"}}},
    {
        "properties": {
            "a": {"type": "array", "items": [STRING, {"const": 1}], "additionalItems": False}
        }
    },
    {"properties": {"a": STRING, "b": STRING}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    {
        "allOf": [
            {"properties": {"a": {"enum": [1, 2]}}},
            {"properties": {"a": {"minimum": 2}}, "required": ["a"]},
        ]
    },
    {"propertyNames": {"pattern": "^[a-b]$"}, "additionalProperties": {"type": "boolean"}},
    {
        "properties": {
            "a": {
                "type": "object",
                "patternProperties": {"^x$": {"const": 1}},
                "additionalProperties": False,
            }
        }
    },
    {"propertyNames": {"enum": ["a"]}, "additionalProperties": {"const": 1}, "required": ["a"]},
    {"properties": {"a": {"type": "string", "format": "ends_with", "pattern": "^.z$"}}},
    {
        "properties": {"a": {**STRING, "maxLength": 255}, "b": {**STRING, "maxLength": 9999}},
        "required": ["a", "b"],
    },
    {"properties": {"a": {"enum": ["1h", "24h", 0]}}, "required": ["a"]},
    {"properties": {"a": {"oneOf": [{"const": f"c{i}"} for i in range(3000)]}}, "required": ["a"]},
    {"properties": {"a": {"type": "array", "items": {"const": 1}, "maxItems": 2**53 - 1}}},
    {
        "properties": {"a": {"$ref": "#/$defs/a"}},
        "required": ["a"],
        "$defs": {
            "a": {
                "oneOf": [
                    {
                        "type": "object",
                        "properties": {"next": {"$ref": "#/$defs/a"}, "is": {"const": name}},
                        "additionalProperties": False,
                    }
                    for name in "xy"
                ]
            }
        },
    },
    {
        "$ref": "#/$defs/0",
        "$defs": {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(12)}
        | {"12": {"properties": {"a": {"const": 1}}, "additionalProperties": False}},
    },
    {"properties": {f"k{i}": {"const": i} for i in range(70)}, "required": ["k69"]},
]
SCHEMAS = [model.model_json_schema() for model in ENFORCED] + WRITTEN_BY_HAND


def without(keyword, schema):
    if isinstance(schema, list):
        return [without(keyword, one) for one in schema]
    if isinstance(schema, dict):
        return {key: without(keyword, one) for key, one in schema.items() if key != keyword}
    return schema


def validator_of(schema):
    is_old = "additionalItems" in json.dumps(schema)
    kind = jsonschema.Draft7Validator if is_old else jsonschema.Draft202012Validator
    return kind(schema, format_checker=kind.FORMAT_CHECKER)


@pytest.mark.parametrize("kind", ["hermes", "bare tags", "typed tags", "gemma", "python"])
def test_any_call_that_a_grammar_allows_follows_its_schema(model_of, kind):
    model, rng = model_of(kind), random.Random(kind)
    cases = [(schema, schema, True) for schema in SCHEMAS]
    for declared, keyword in RELAXED.items():
        cases.append((schema := declared.model_json_schema(), without(keyword, schema), False))
    for given, enforced, is_strict in cases:
        tool = make_tool("f", given, is_strict)
        shape = model.shape(
            [tool], position="after_thought", is_call_required=True, is_parallel=False
        )
        texts = [wander(model.grammar(shape), model.tokenizer.vocabulary, rng) for _ in range(4)]
        assert any(texts), given
        for text in filter(None, texts):
            ((_, arguments),) = model.parse(shape, [text])[2]
            assert validator_of(enforced).is_valid(arguments), (text, given)


@pytest.mark.parametrize("kind", ["hermes", "tags", "gemma", "python"])
def test_only_the_keyword_that_can_not_be_enforced_is_relaxed(model_of, kind):
    word = {"type": "string", "pattern": "^(?!a)", "maxLength": 3}
    words = {"type": "array", "items": word, "uniqueItems": True, "maxItems": 2}
    model = model_of(kind)
    tool = make_tool("f", {"properties": {"word": word, "words": words}})
    shape = model.shape([tool], position="after_thought")
    for arguments, is_allowed in [
        ({"words": ["a", "a"], "word": "abc"}, True),
        ({"word": "abcd"}, False),
        ({"words": ["abcd"]}, False),
        ({"words": ["a", "b", "c"]}, False),
    ]:
        assert model.allows(shape, model.format.calls.write([Call("f", arguments)])) == is_allowed


@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "array"},
        {"$ref": "#"},
        {"properties": {"a": {"$ref": "#/properties/a"}}, "required": ["a"]},
        {"properties": {"a": False}, "required": ["a"]},
        {"properties": ["a"], "required": "a", "anyOf": [], "$id": 3},
        {"properties": {"a": "string", "b": {"type": [{}], "enum": 3, "format": [], "items": 7}}},
        {"properties": {"a": {"type": "array", "minItems": 3, "maxItems": 2}}, "required": ["a"]},
        {"allOf": [{"anyOf": [{"required": [f"{i}{j}"]} for j in range(9)]} for i in "abcd"]},
        {"properties": {"a": {"type": "string", "pattern": "(", "minLength": -1}}},
        {"properties": {"a\x01": STRING, "": STRING, "$key": STRING}},
        {"enum": [3]},
        {"properties": {f"k{i}": STRING for i in range(399)}},
        {"properties": {f"k{i}": STRING for i in range(700)}},
        {"$id": "http://[", "properties": {"a": {"$id": "http://[", "$ref": "http://["}}},
        {
            "properties": {"a": {**STRING, "allOf": [{"pattern": "^a$"}, {"pattern": "^b$"}]}},
            "required": ["a"],
        },
    ],
    ids=lambda parameters: str(parameters)[:60],
)
@pytest.mark.parametrize("kind", ["hermes", "bare tags", "python"])
def test_a_broken_schema_still_gives_a_tool_that_can_be_called(model_of, kind, parameters):
    model, rng = model_of(kind), random.Random(1)
    options = {"position": "after_thought", "is_call_required": True, "is_parallel": False}
    shape = model.shape([make_tool("f", parameters)], **options)
    texts = [wander(model.grammar(shape), model.tokenizer.vocabulary, rng) for _ in range(4)]
    calls = [model.parse(shape, [text])[2] for text in texts if text]
    assert calls and all(isinstance(arguments, dict) for ((_, arguments),) in calls)


@pytest.mark.parametrize("kind", ["hermes", "tags", "gemma", "python"])
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (
            {"type": "object", "additionalProperties": STRING},
            {"X-Y": "a", "24": "b", "a b": "c"},
            {"a": 1},
        ),
        ({"anyOf": [STRING, {"type": "integer", "minimum": 0}]}, "2024-01-01", -1),
        ({"anyOf": [STRING, {"type": "integer", "minimum": 0}]}, 2024, -1),
        ({"enum": ["1h", 0]}, "1h", 1),
        ({**STRING, "pattern": "^foo|[|]bar$"}, "x|bar", "xfoo"),
        (
            {
                "type": "object",
                "patternProperties": {"^(?!_)": STRING},
                "additionalProperties": False,
            },
            {"a": "b"},
            3,
        ),
    ],
    ids=str,
)
def test_a_valid_value_can_be_written_in_each_syntax(model_of, kind, schema, valid, invalid):
    model = model_of(kind)
    shape = model.shape([make_tool("f", {"properties": {"a": schema}})], position="after_thought")
    right, wrong = (model.format.calls.write([Call("f", {"a": one})]) for one in (valid, invalid))
    assert model.allows(shape, right) and not model.allows(shape, wrong)
    assert model.parse(shape, right)[2] == [Call("f", {"a": valid})]


def test_a_pattern_deep_in_a_schema_is_all_that_is_lost(model_of):
    model, inner = model_of("hermes"), {**STRING, "pattern": "(?=a)"}
    outer = {"type": "object", "minProperties": 1, "additionalProperties": inner}
    shape = model.shape([make_tool("f", {"properties": {"a": outer}})])
    for value, is_allowed in [({"k": "b"}, True), ({"k": 5}, False), ({}, False)]:
        assert (
            model.allows(shape, model.format.calls.write([Call("f", {"a": value})])) == is_allowed
        )


def test_a_schema_that_refers_to_each_part_twice_does_not_double_with_each():
    levels = {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(60)}
    last = {"properties": {"a": STRING}, "additionalProperties": False}
    tool = make_tool("f", {"$ref": "#/$defs/0", "$defs": levels | {"60": last}}, is_strict=True)
    assert tool.types == {"a": {"string"}, None: set()}
