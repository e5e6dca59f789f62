"""What a body asks of its reply's form: a schema, a grammar, or tool calls."""

import json
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from tokenlift.api.body import check_json
from tokenlift.api.errors import ApiError
from tokenlift.api.grammars import GrammarSource, Kind
from tokenlift.api.schemas import ChatBody, Generation, ResponseFormat, ToolSpec
from tokenlift.text.reply.format import Position, ReplyFormat
from tokenlift.text.reply.grammar import ToolRefusal, calls_grammar, json_grammar
from tokenlift.text.reply.shape import ReplyShape, beside_json
from tokenlift.text.reply.tools import Tool, make_tool
from tokenlift.text.schema.branches import Schema, reduce_schema
from tokenlift.text.schema.leaves import in_json
from tokenlift.text.schema.spelling import check_spelling

MAX_SCHEMA_LENGTH = 512 << 10
_ANY_OBJECT = {"type": "object"}
_AS_IT_COMES = ReplyShape(ReplyFormat())


class Steering(NamedTuple):
    shape: ReplyShape = _AS_IT_COMES
    grammar: GrammarSource | None = None  # with tools, of the whole reply; otherwise of its answer

    @property
    def is_text_free(self) -> bool:
        """Otherwise no stop string may cut the text, and no space is stripped from it."""
        return self.shape.is_answer_free and not self.shape.is_call_required


def text_steering(body: Generation, shape: ReplyShape = _AS_IT_COMES) -> Steering:
    param, wish = _wish(body)
    if wish is None:
        return Steering(shape)
    source = wish if isinstance(wish, GrammarSource) else _json_source(_as_text(wish, param), param)
    return Steering(replace(shape, is_answer_free=False), source)


def offered_tools(body: ChatBody) -> list[ToolSpec]:
    """Those that the model is shown, and may call."""
    names, choice = [tool.function.name for tool in body.tools], body.tool_choice
    if len(set(names)) < len(names):
        raise ApiError("Two tools have the same name.", "tools")
    if isinstance(choice, str):
        if choice == "required" and not names:
            raise ApiError("tool_choice is required, but there are no tools.", "tool_choice")
        return body.tools
    if choice.function.name not in names:
        raise ApiError("tool_choice names a function that is not in tools.", "tool_choice")
    return [body.tools[names.index(choice.function.name)]]


def call_steering(body: ChatBody, offered: list[ToolSpec], shape: ReplyShape) -> Steering:
    param, wish = _wish(body)
    if isinstance(wish, GrammarSource):
        raise ApiError(f"Beside tools, a reply can only be held to JSON: remove {param}.", param)
    functions = [[t.function.name, t.function.parameters, t.function.strict] for t in offered]
    return _call_steering(
        shape.format,
        shape.position,
        _as_text([functions, wish], "tools"),
        param,
        is_required=body.tool_choice != "auto",
        is_parallel=body.parallel_tool_calls and isinstance(body.tool_choice, str),
        has_results=body.messages[-1].role == "tool",
    )


@lru_cache(maxsize=32)  # an agent sends the same tools with each request
def _call_steering(
    form: ReplyFormat,
    position: Position,
    given: str,
    param: str,
    *,
    is_required: bool,
    is_parallel: bool,
    has_results: bool,
) -> Steering:
    functions, wish = json.loads(given)
    tools = tuple(_tool(*function) for function in functions)
    answer = None if wish is None else _strict(wish, param)
    shape = ReplyShape(form, position, tools, is_required, is_parallel)
    if answer:
        shape = beside_json(shape, answer, has_results)
    loose = replace(shape, tools=tuple(tool.loosened() for tool in tools))
    named = "tools" if answer is None else f"tools or {param}"
    try:
        fallback = GrammarSource("lark", *calls_grammar(loose, answer), named, None, True)
        source = GrammarSource("lark", *calls_grammar(shape, answer), named, fallback, True)
    except ToolRefusal as error:
        raise _unenforceable("tools", error) from None
    except (ValueError, RecursionError) as error:
        raise _unenforceable(param, error) from None
    return Steering(shape, source)


def _as_text(schemas: object, param: str) -> str:
    text = json.dumps(schemas, ensure_ascii=False)
    if len(text) > MAX_SCHEMA_LENGTH:
        raise ApiError(f"{param} is longer than {MAX_SCHEMA_LENGTH} characters.", param)
    return text


def _tool(name: str, parameters: dict[str, Any] | None, is_strict: bool) -> Tool:
    try:
        if is_strict and parameters:
            check_spelling(parameters)
        return make_tool(name, parameters, is_strict)
    except (ValueError, RecursionError) as error:
        raise _unenforceable("tools", error, f"in {name}, ") from None


@lru_cache(maxsize=32)
def _json_source(given: str, param: str) -> GrammarSource:
    """llguidance's own grammar stands in where nothing satisfies an optional part of ours."""
    schema = _strict(json.loads(given), param)
    fallback = GrammarSource(
        "lark", f"start: {in_json(schema.root, schema)}", (), param, None, True
    )
    try:
        return GrammarSource("lark", *json_grammar(schema), param, fallback, True)
    except (ValueError, RecursionError) as error:
        raise _unenforceable(param, error) from None


def _strict(schema: dict[str, Any], param: str) -> Schema:
    try:
        check_spelling(schema)
        reduced = reduce_schema(schema, is_strict=True)
        reduced.branches(reduced.root)  # raises what its unions would
    except (ValueError, RecursionError) as error:
        raise _unenforceable(param, error) from None
    return reduced


def _unenforceable(param: str, error: Exception, place: str = "") -> ApiError:
    reason = "its references are nested too deeply" if type(error) is RecursionError else error
    return ApiError(f"{param} can't be enforced: {place}{str(reason)[:500]}.", param)


def _wish(body: Generation) -> tuple[str, dict[str, Any] | GrammarSource | None]:
    """The field that says what the text must be, and what it says."""
    wishes: dict[str, dict[str, Any] | GrammarSource] = {}
    if (schema := _schema_of(body.response_format)) is not None:
        wishes["response_format"] = schema
    if body.json_schema != "":
        wishes["json_schema"] = _parsed(body.json_schema, "json_schema")
    given, prefix = body.structured_outputs, "structured_outputs."
    if given.json_ is not None:
        wishes[f"{prefix}json"] = _parsed(given.json_, f"{prefix}json")
    if given.json_object:
        wishes[f"{prefix}json_object"] = _ANY_OBJECT
    choices = json.dumps(given.choice, ensure_ascii=False) if given.choice else None
    texts: list[tuple[str, Kind, str | None]] = [
        (f"{prefix}regex", "regex", given.regex),
        (f"{prefix}grammar", "grammar", given.grammar),
        (f"{prefix}choice", "choice", choices),
        ("regex", "regex", body.regex or None),
        ("grammar", "grammar", body.grammar or None),
        ("ebnf", "grammar", body.ebnf or None),
    ]
    for param, kind, text in texts:
        if text is not None:
            wishes[param] = GrammarSource(kind, text, (), param)
    if len(wishes) > 1:
        raise ApiError(f"Give only one of {' and '.join(wishes)}.", list(wishes)[-1])
    return next(iter(wishes.items()), ("", None))


def _schema_of(form: ResponseFormat) -> dict[str, Any] | None:
    param = "response_format"
    schema = form.json_schema.schema_ if form.json_schema else form.schema_
    if form.json_schema and form.schema_ not in (None, schema):
        raise ApiError(f"Give only one of {param}.json_schema and {param}.schema.", param)
    if form.type == "json_object":
        return schema or _ANY_OBJECT
    if schema is None:
        if form.type == "json_schema":
            name = f"{param}.json_schema"
            raise ApiError(f"{name} is required.", name, code="missing_required_parameter")
        return None
    if form.type == "text":
        raise ApiError(f"{param} has a schema, so its type must be json_schema.", f"{param}.type")
    return schema


def _parsed(schema: Any, param: str) -> dict[str, Any]:
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        raise ApiError(f"{param} must be a JSON schema: an object, or its text.", param)
    check_json(schema, (param,))  # it may have come as text
    return schema
