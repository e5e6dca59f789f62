"""Turns a request's constraint spec and tools into a grammar, and the shape of its reply."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from tokenlift.frontend.errors import RequestError
from tokenlift.frontend.grammars import GrammarSource
from tokenlift.frontend.request import ConstraintSpec, Conversation, ToolChoice, ToolDefinition
from tokenlift.text.reply.format import Position, ReplyFormat
from tokenlift.text.reply.grammar import ToolRefusal, calls_grammar, json_grammar
from tokenlift.text.reply.shape import ReplyShape, beside_json
from tokenlift.text.reply.tools import Tool, make_tool
from tokenlift.text.schema.branches import Schema, reduce_schema
from tokenlift.text.schema.leaves import in_json
from tokenlift.text.schema.spelling import check_spelling

MAX_SCHEMA_LENGTH = 512 << 10
_PLAIN_TEXT = ReplyShape(ReplyFormat())


class ReplyConstraints(NamedTuple):
    shape: ReplyShape
    # With tools, the grammar covers the whole reply. Without, it covers only the answer.
    grammar: GrammarSource | None = None

    @property
    def is_text_free(self) -> bool:
        """If it is not, no stop string may cut the text, and no space is stripped from it."""
        return self.shape.is_answer_free and not self.shape.is_call_required


def constrain_text(
    spec: ConstraintSpec | None, shape: ReplyShape = _PLAIN_TEXT
) -> ReplyConstraints:
    if spec is None:
        return ReplyConstraints(shape)
    if spec.kind == "json":
        source = _json_source(_as_text(spec.value, spec.field), spec.field)
    else:
        text = json.dumps(spec.value, ensure_ascii=False) if spec.kind == "choice" else spec.value
        source = GrammarSource(spec.kind, text, (), spec.field)
    return ReplyConstraints(replace(shape, is_answer_free=False), source)


def check_tools(tools: Sequence[ToolDefinition], choice: ToolChoice) -> None:
    names = [tool.name for tool in tools]
    if len(set(names)) < len(names):
        raise RequestError("Two tools have the same name.", "tools")
    if not set(choice.allowed or ()) <= set(names):
        raise RequestError("tool_choice names a function that is not in tools.", "tool_choice")
    if choice.is_required and not names:
        raise RequestError("tool_choice is required, but there are no tools.", "tool_choice")


def constrain_calls(
    conversation: Conversation, choice: ToolChoice, spec: ConstraintSpec | None, shape: ReplyShape
) -> ReplyConstraints:
    """The reply is calls of the conversation's tools, or an answer that follows `spec`."""
    if spec and spec.kind != "json":
        message = f"Beside tools, a reply can only be held to JSON: remove {spec.field}."
        raise RequestError(message, spec.field)
    functions = [
        [tool.name, tool.parameters, tool.is_strict]
        for tool in conversation.tools
        if choice.allowed is None or tool.name in choice.allowed
    ]
    return _constrain_calls(
        shape.format,
        shape.position,
        _as_text([functions, spec.value if spec else None], "tools"),
        spec.field if spec else "",
        is_required=choice.is_required,
        is_parallel=choice.is_parallel,
        has_results=conversation.messages[-1].role == "tool",
    )


@lru_cache(maxsize=32)  # an agent sends the same tools with each request
def _constrain_calls(
    form: ReplyFormat,
    position: Position,
    given: str,
    field: str,
    *,
    is_required: bool,
    is_parallel: bool,
    has_results: bool,
) -> ReplyConstraints:
    functions, schema = json.loads(given)
    tools = tuple(_tool(*function) for function in functions)
    answer = None if schema is None else _strict(schema, field)
    shape = ReplyShape(form, position, tools, is_required, is_parallel)
    if answer:
        shape = beside_json(shape, answer, has_results)
    loose = replace(shape, tools=tuple(tool.loosened() for tool in tools))
    named = "tools" if answer is None else f"tools or {field}"
    try:
        fallback = GrammarSource("lark", *calls_grammar(loose, answer), named, None, True)
        source = GrammarSource("lark", *calls_grammar(shape, answer), named, fallback, True)
    except ToolRefusal as error:
        raise _unenforceable("tools", error) from None
    except (ValueError, RecursionError) as error:
        raise _unenforceable(field, error) from None
    return ReplyConstraints(shape, source)


def _as_text(schemas: object, field: str) -> str:
    text = json.dumps(schemas, ensure_ascii=False)
    if len(text) > MAX_SCHEMA_LENGTH:
        raise RequestError(f"{field} is longer than {MAX_SCHEMA_LENGTH} characters.", field)
    return text


def _tool(name: str, parameters: dict[str, Any] | None, is_strict: bool) -> Tool:
    try:
        if is_strict and parameters:
            check_spelling(parameters)
        return make_tool(name, parameters, is_strict)
    except (ValueError, RecursionError) as error:
        raise _unenforceable("tools", error, f"in {name}, ") from None


@lru_cache(maxsize=32)
def _json_source(given: str, field: str) -> GrammarSource:
    """Our grammar is refused if no value satisfies an optional part of the schema.

    The fallback, llguidance's own grammar for the schema, accepts that.
    """
    schema = _strict(json.loads(given), field)
    fallback = GrammarSource(
        "lark", f"start: {in_json(schema.root, schema)}", (), field, None, True
    )
    try:
        return GrammarSource("lark", *json_grammar(schema), field, fallback, True)
    except (ValueError, RecursionError) as error:
        raise _unenforceable(field, error) from None


def _strict(schema: dict[str, Any], field: str) -> Schema:
    try:
        check_spelling(schema)
        reduced = reduce_schema(schema, is_strict=True)
        reduced.branches(reduced.root)  # raises now if a union in it can't be enforced
    except (ValueError, RecursionError) as error:
        raise _unenforceable(field, error) from None
    return reduced


def _unenforceable(field: str, error: Exception, prefix: str = "") -> RequestError:
    reason = "its references are nested too deeply" if type(error) is RecursionError else error
    return RequestError(f"{field} can't be enforced: {prefix}{str(reason)[:500]}.", field)
