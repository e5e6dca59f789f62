"""What a body asks of its reply's form: a schema, a grammar, or tool calls."""

import json
from typing import Any, NamedTuple

from tokenlift.api.errors import ApiError
from tokenlift.api.grammars import GrammarSource, Kind
from tokenlift.api.schema_gaps import without_gaps
from tokenlift.api.schemas import ChatBody, Generation, ResponseFormat, ToolSpec
from tokenlift.text.calls import CallLayout
from tokenlift.text.tools import CallFormat, Schema, Tool, calls_grammar, json_grammar

_ANY_OBJECT = {"type": "object"}
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}
_MIXING = {"$ref", "allOf", "anyOf", "oneOf", "minProperties"}


class Steering(NamedTuple):
    grammar: GrammarSource | None = None
    calls: CallLayout | None = None
    is_text_free: bool = True  # otherwise no stop string may cut it, and no space is stripped


def text_steering(body: Generation) -> Steering:
    param, wish = _wish(body)
    if wish is None:
        return Steering()
    if not isinstance(wish, GrammarSource):
        wish = GrammarSource("lark", json_grammar(wish), param)
    return Steering(wish, is_text_free=False)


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


def call_steering(body: ChatBody, offered: list[ToolSpec], form: CallFormat) -> Steering:
    param, schema = _wish(body)
    if isinstance(schema, GrammarSource):
        raise ApiError(f"Beside tools, a reply can only be held to JSON: remove {param}.", param)
    tools = [Tool(tool.function.name, _arguments(tool)) for tool in offered]
    is_required = body.tool_choice != "auto"
    is_parallel = body.parallel_tool_calls and isinstance(body.tool_choice, str)
    text = calls_grammar(
        form, tools, is_required=is_required, is_parallel=is_parallel, schema=schema
    )
    is_text_free = schema is None and not is_required
    layout = CallLayout(
        form,
        [tool.name for tool in tools],
        may_follow_text=is_text_free and form.needs_marker,
        may_be_bare=not form.needs_marker and (is_required or schema is None),
    )
    source = GrammarSource("lark", text, "tools" if schema is None else f"tools or {param}")
    return Steering(source, layout, is_text_free)


def _arguments(tool: ToolSpec) -> Schema:
    schema = without_gaps(tool.function.parameters or _NO_PARAMETERS, "tools", is_of_tool=True)
    if schema.get("type", "object") != "object":
        raise ApiError(
            f"The parameters of {tool.function.name} must have the type object.", "tools"
        )
    # A function takes no argument that it doesn't list, though JSON Schema would allow any.
    return {**(_NO_PARAMETERS if _lists_all(schema) else {}), **schema, **_ANY_OBJECT}


def _lists_all(schema: Schema) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list)) or _MIXING & set(schema):
        return False
    return all(isinstance(name, str) and name in listed for name in required)


def _wish(body: Generation) -> tuple[str, Schema | GrammarSource | None]:
    """The field that says what the text must be, and what it says."""
    wishes: dict[str, Schema | GrammarSource] = {}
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
            wishes[param] = GrammarSource(kind, text, param)
    if len(wishes) > 1:
        raise ApiError(f"Give only one of {' and '.join(wishes)}.", list(wishes)[-1])
    return next(iter(wishes.items()), ("", None))


def _schema_of(form: ResponseFormat) -> Schema | None:
    param = "response_format"
    schema = form.json_schema.schema_ if form.json_schema else form.schema_
    if form.json_schema and form.schema_ not in (None, schema):
        raise ApiError(f"Give only one of {param}.json_schema and {param}.schema.", param)
    if form.type == "json_object":
        return without_gaps(schema, param) if schema else _ANY_OBJECT
    if schema is None:
        if form.type == "json_schema":
            name = f"{param}.json_schema"
            raise ApiError(f"{name} is required.", name, code="missing_required_parameter")
        return None
    if form.type == "text":
        raise ApiError(f"{param} has a schema, so its type must be json_schema.", f"{param}.type")
    return without_gaps(schema, param)


def _parsed(schema: Any, param: str) -> Schema:
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        raise ApiError(f"{param} must be a JSON schema: an object, or its text.", param)
    return without_gaps(schema, param)
