"""Replies of a given form, from a model that has no idea of it."""

import json
import re
import sys
import threading
from datetime import datetime
from functools import partial
from unittest import mock

import jsonschema
import openai
import pytest

from tests import tiny
from tests.api.conftest import serving
from tests.api.scripted import writing
from tests.client import eventually, joined, whole
from tests.schemas import SCHEMAS, Person
from tokenlift.engine.constraints import grammar
from tokenlift.frontend import grammars

FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER
OBJECT = {"type": "object"}
CLOSED = {**OBJECT, "additionalProperties": False}


@pytest.fixture(scope="module")
def closers(server):
    """A bias that makes a random model end its strings and numbers."""
    tokens = server.call("/tokenize", {"prompt": '"}]'}).json["tokens"]
    return {**{str(token): 3.5 for token in tokens}, "2": 5}


def of_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: json.dumps(schema)[:50])
def test_every_reply_that_stops_follows_its_schema(server, closers, schema):
    options = {"n": 12, "max_tokens": 300, "seed": 1, "temperature": 1.2, "logit_bias": closers}
    choices = whole(server.chat(response_format=of_schema(schema), **options).json)
    assert {finish for _, finish in choices} <= {"stop", "length"}
    texts = [text for text, finish in choices if finish == "stop"]
    assert texts
    for text in texts:
        jsonschema.validate(json.loads(text), schema, format_checker=FORMATS)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"properties": {"a": {"not": {"const": 1}}}, "x-guidance": {"lenient": True}}, "not"),
        ({"if": {}, "then": {}}, "if"),
        ({"contains": {}}, "contains"),
        ({"propertyNames": {"maxLength": 2}, "required": ["abc"]}, "propertyNames"),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, "oneOf"),
        ({"format": "color"}, "format"),
        ({"pattern": "(?=a)"}, "look-around"),
        ({"$ref": "#/$defs/gone"}, "gone"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ({"type": "text"}, "type"),
        ({"items": {"enum": [{"id": 2**53 + 1}]}}, "enum"),
        ({"properties": {"default": {"const": -(2**60)}}}, "const"),
        ({"minimum": 2**53 + 1}, "minimum"),
        ({"enum": ["a\x01"]}, "enum"),
        ({"pattern": r"^a\x7F$"}, "pattern"),
        ({"minProperties": 2}, "minProperties"),
        ({"name": "x", "strict": True, "schema": {"type": "null"}}, "under 'schema'"),
        ({"type": "object", "properties": {"a": {"max_length": 3}}}, "use maxLength"),
        ({"type": "object", "Required": ["a"]}, "use required"),
        ({"type": "integer", "divisibleBy": 3}, "use multipleOf"),
        ({"city": "string"}, "under properties"),
        ({"items": {"type": "object", "city": {"type": "string"}}}, "'city' sets no"),
        ({"type": "object", "propertys": {"city": {"type": "string"}}}, "'propertys' sets no"),
        ({"title": {"type": "string"}}, "'title' sets no"),
    ],
    ids=str,
)
def test_a_schema_that_can_not_be_enforced_is_refused_by_name(server, schema, named):
    answer = server.chat(response_format=of_schema(schema), stream=True)
    error = answer.json["error"]
    assert (answer.status, error["param"]) == (400, "response_format")
    assert named in error["message"] and "x-guidance" not in error["message"]


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r" [a-c]{3}/\d\d é"}, r" [a-c]{3}/\d\d é"),
        ({"choice": ["yes", "yes, 🙂", 'n"o\n']}, 'yes|yes, 🙂|n"o\n'),
        ({"grammar": 'root ::= "(" [0-9]{2} ")"'}, r"\(\d\d\)"),
        ({"grammar": 'start: "a" N "b"\nN: /[0-9]{1,3}/'}, r"a\d{1,3}b"),
        ({"json": '{"enum": [1, 2]}'}, "1|2"),
        ({"json": {"const": "a b"}}, '"a b"'),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_regexes_choices_and_grammars(server, pieces_server, constraint, pattern, kind):
    server = server if kind == "byte-level" else pieces_server
    options = {"structured_outputs": constraint, "n": 6, "seed": 1, "max_tokens": 40}
    for ask in (server.chat, server.complete):
        choices = whole(ask(**options).json)
        assert all(re.fullmatch(pattern, text) and finish == "stop" for text, finish in choices)
        assert joined(ask(**options, stream=True).chunks) == choices


@pytest.fixture(scope="module")
def pieces_server(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("pieces"), tiny.sentencepiece_tokenizer())
    with serving(folder) as local:
        yield local


@pytest.mark.parametrize(
    "body",
    [
        {"structured_outputs": {"regex": "("}},
        {"structured_outputs": {"grammar": "start: missing"}},
        {"structured_outputs": {"grammar": "start: <|im_end|>"}},
        {"structured_outputs": {"grammar": "start: <[5]>"}},
        {"structured_outputs": {"grammar": 'start: a "b"\na[max_tokens=3]: /.*/'}},
        {"structured_outputs": {"grammar": "root ::= " + "(" * 50_000}},
        {"structured_outputs": {"regex": "a" * 300_000}},
        {"structured_outputs": {"choice": []}},
        {"structured_outputs": {"json": "{"}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "xml"}},
        {"response_format": {"type": "text", "schema": {"const": 1}}},
        {"response_format": {"properties": {"a": {}}}},
        {"structured_outputs": {"schema": {"const": 1}}},
        {"json_schema": {"const": 1}, "grammar": 'root ::= "a"'},
    ],
    ids=lambda body: str(body)[:60],
)
def test_a_bad_grammar_is_a_400(server, body):
    answer = server.chat(**body)
    assert answer.status == 400 and answer.json["error"]["param"].startswith(tuple(body))


EXPONENTIAL = "start: /[0-9]{8}(.*[aeiou].{40}){20}/"
AMBIGUOUS = "start: e\ne: e e | e e e | /[a-z]/"


@pytest.mark.parametrize(
    ("text", "limit", "reason"),
    [
        (EXPONENTIAL, {"step_lexer_fuel": 500}, "too many expressions"),
        (EXPONENTIAL, {"max_lexer_states": 40}, "too many states"),
        (AMBIGUOUS, {"step_max_items": 200}, "Too many items"),
        (AMBIGUOUS, {"max_items_in_row": 30}, "Current row has"),
    ],
    ids=["fuel", "states", "items", "row"],
)
def test_a_grammar_that_proves_too_complex_in_mid_reply_is_the_clients_fault(
    server, monkeypatch, caplog, text, limit, reason
):
    monkeypatch.setattr(grammar, "LLParserLimits", partial(grammar.LLParserLimits, **limit))
    uncached = f"{text}\n// {reason}"
    body = {"structured_outputs": {"grammar": uncached}, "max_tokens": 100, "seed": 1}
    body["ignore_eos"] = True
    answer = server.complete(**body)
    error = answer.json["error"]
    assert (answer.status, error["param"]) == (400, "structured_outputs.grammar")
    assert reason in error["message"]
    first, *_, last = server.complete(**body, stream=True).chunks
    assert first["choices"][0]["text"] and last["error"]["code"] == "invalid_value"
    assert "Traceback" not in caplog.text


def test_requests_with_one_grammar_do_not_use_up_each_others_limits(server, monkeypatch):
    def replies(comment):
        constraint = {"grammar": f"{EXPONENTIAL}\n// {comment}"}
        body = {"structured_outputs": constraint, "n": 8, "max_tokens": 40, "ignore_eos": True}
        return [whole(server.complete(**body, seed=seed).json) for seed in (1, 2)]

    expected = replies("roomy")
    limits = partial(grammar.LLParserLimits, max_lexer_states=1000)  # enough for one reply
    monkeypatch.setattr(grammar, "LLParserLimits", limits)
    with mock.patch.object(
        server.decoders.loop, "submit", wraps=server.decoders.loop.submit
    ) as spy:
        assert replies("cramped") == expected
    assert any(call.args[0].output for call in spy.call_args_list)


def test_a_token_that_breaks_its_grammar_is_the_servers_fault(server, monkeypatch):
    monkeypatch.setattr(grammar.Grammar, "masks", lambda *_: iter(()))
    answer = server.complete(structured_outputs={"regex": "[0-9]{30}"}, seed=1)
    assert (answer.status, answer.json["error"]["code"]) == (500, "generation_failed")


def test_a_grammar_that_compiles_for_ever_is_stopped(server, monkeypatch):
    spin = "llguidance.grammar_from = lambda *_: sum(itertools.count())"
    program = f"runpy.run_path({grammars._PROGRAM[-1]!r}, run_name='__main__')"
    code = f"import itertools, llguidance, runpy; {spin}; {program}"
    monkeypatch.setattr(grammars, "_PROGRAM", [grammars._PROGRAM[0], "-c", code])
    monkeypatch.setattr(grammars, "_TIMEOUT_S", None)
    answer = server.chat(structured_outputs={"regex": "never"})
    assert answer.status == 400 and "too much time" in answer.text


@pytest.mark.parametrize(
    "program", [["/no/python"], [sys.executable, "-c", "import no_llguidance"]]
)
def test_a_checker_that_fails_to_start_is_the_servers_fault(server, monkeypatch, caplog, program):
    body = {"structured_outputs": {"choice": [program[-1]]}, "max_tokens": 40}
    with monkeypatch.context() as patch:
        patch.setattr(grammars, "_PROGRAM", program)
        assert server.chat(**body).status == 503
    assert program[-1].split()[-1] in caplog.text
    assert whole(server.chat(**body).json) == [(program[-1], "stop")]


@pytest.mark.parametrize(
    "body",
    [
        {"response_format": {"json_schema": {"schema": {"const": 7}}}},
        {"response_format": {"type": "json_object", "schema": {"const": 7}}},
        {"response_format": {"type": "json_schema", "schema": {"const": 7}}},
        {"json_schema": {"const": 7}, "grammar": ""},
        {"grammar": 'root ::= "7"'},
        {"ebnf": 'root ::= "7"'},
        {"regex": "7"},
    ],
    ids=str,
)
def test_other_servers_spellings_constrain_too(server, body):
    assert whole(server.chat(**body).json) == [("7", "stop")]


def test_a_property_that_calls_itself_required_is_required(server):
    properties = {"a": {"const": 1, "required": True}, "required": {"required": False}}
    form = of_schema({"type": "object", "properties": properties})
    for text, is_masked in [("{}", True), ('{"a": 1}', False)]:
        with writing(server, text) as masked:
            assert server.chat(response_format=form).status == 200
        assert bool(masked) == is_masked


@pytest.mark.parametrize(("kind", "time"), [("date", ""), ("date-time", "T10:00:59Z")])
def test_a_date_is_one_that_the_calendar_has(server, kind, time):
    form = of_schema({"type": "string", "format": kind})
    days = ["02-28", "02-29", "02-30", "04-31", "12-31"]
    texts = [f"{year}-{day}{time}" for year in ("0000", 1900, 2000, 2023, 2024) for day in days]
    for text in [*texts, f"2024-01-01{time.replace('59', '60')}"]:
        try:
            is_real = bool(datetime.fromisoformat(text))
        except ValueError:
            is_real = False
        with writing(server, f'"{text}"') as masked:
            assert server.chat(response_format=form).status == 200
        assert bool(masked) != is_real, text


def test_a_grammar_is_compiled_once(server, monkeypatch):
    check, checked = grammars._check, []
    monkeypatch.setattr(grammars, "_check", lambda source: checked.append(1) or check(source))
    connections = [
        server.send("/v1/completions", {"prompt": "a", "structured_outputs": {"regex": "once"}})
        for _ in range(5)
    ]
    assert [whole(server.read(one).json) for one in connections] == [[("once", "stop")]] * 5
    assert checked == [1]


def test_one_tenants_grammars_keep_no_other_waiting(make_server, monkeypatch):
    for name in "AB":
        monkeypatch.setenv(name, 8 * name)
    server = make_server(tenants=[{"name": name, "api_key_env": name} for name in "AB"])
    check, gate, started = grammars._check, threading.Event(), []

    def held_up(source):
        if source.text != "other":
            started.append(source)
            gate.wait()
        return check(source)

    def send(key, regex):
        body = {"prompt": "a", "structured_outputs": {"regex": regex}}
        return server.send("/v1/completions", body, headers={"x-api-key": 8 * key})

    monkeypatch.setattr(grammars, "_check", held_up)
    flood = [send("A", str(number)) for number in range(20)]
    try:
        eventually(lambda: len(started) == 2)
        for connection in flood:
            connection.close()
        assert whole(server.read(send("B", "other")).json) == [("other", "stop")]
        eventually(lambda: not server.closing._in_progress)
    finally:
        gate.set()
    assert server.read(send("A", "last")).status == 200 and len(started) == 3


@pytest.mark.parametrize("again", ['"a/b"', r'"\u0061/b"', r'"a\/b"'])
def test_a_key_can_not_come_again_under_another_spelling(server, again):
    form = of_schema({"type": "object", "properties": {"a/b": {"type": "integer"}}})
    for key, is_masked in [(again, True), ('"c"', False)]:
        with writing(server, f'{{"a/b": 1, {key}: "x"}}') as masked:
            server.chat(response_format=form)
        assert bool(masked) == is_masked


def test_whitespace_can_not_pad_a_reply(server, closers):
    spaces = server.call("/tokenize", {"prompt": " \n\t"}).json["tokens"]
    bias = {**closers, **{str(token): 100 for token in spaces}}
    nulls = {"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2}
    form = of_schema({"properties": {"a": nulls}, "required": ["a"], "maxProperties": 1} | OBJECT)
    for one in (form, of_schema({"properties": {"a": nulls}, "required": ["a"]} | CLOSED)):
        choices = whole(server.chat(response_format=one, logit_bias=bias, max_tokens=99, n=4).json)
        assert choices == [('{"a": [null, null]}', "stop")] * 4


def test_a_model_may_end_a_number_with_a_newline(server):
    with writing(server, text := '{"a": [1\n], "b": 2\n}'):
        assert whole(server.chat(response_format={"type": "json_object"}).json) == [(text, "stop")]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "propertyNames": {"type": "string"}},
        {"type": "array", "uniqueItems": False},
        {"type": "string", "format": "path"},
        {"type": "integer", "format": "int64"},
        {"type": "object", "properties": {"a": {"type": "integer", "minimum": 3, "maximum": 2}}},
    ],
    ids=str,
)
def test_what_rules_no_reply_out_is_taken(server, schema):
    assert server.chat(response_format=of_schema(schema)).status == 200


@pytest.mark.parametrize(
    "options",
    [
        {"stop": ["a"]},
        {"stop_token_ids": list(range(3, 131))},
        {"ignore_eos": True},
        {"min_tokens": 30},
        {"logit_bias": {"2": 99}},
    ],
)
def test_nothing_but_the_length_cuts_a_structured_reply_short(server, options):
    answer = server.chat(response_format=of_schema({"const": "a cat"}), max_tokens=40, **options)
    assert whole(answer.json) == [('"a cat"', "stop")]


def test_json_object_gives_an_object(server, closers):
    options = {"response_format": {"type": "json_object"}, "logit_bias": closers, "seed": 1}
    choices = whole(server.chat(**options, n=8, max_tokens=200).json)
    assert {type(json.loads(text)) for text, finish in choices if finish == "stop"} == {dict}


def test_the_sdks_helpers_parse_a_structured_reply(server, closers):
    completions = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions
    options = {"model": "tiny", "messages": [{"role": "user", "content": "Who?"}], "seed": 1}
    options |= {"response_format": Person, "logit_bias": closers}
    parsed = completions.parse(**options).choices[0].message.parsed
    with completions.stream(**options) as stream:
        streamed = stream.get_final_completion().choices[0].message.parsed
    assert isinstance(parsed, Person) and streamed == parsed
