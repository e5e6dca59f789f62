"""How each family of models writes tool calls, and the grammar that holds it to them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Schema = Mapping[str, Any]

# These also replace a client's own, with which llguidance would skip keywords that it doesn't know.
_JSON_OPTIONS = {
    # It can't repeat. With none at all, a model that ends a number with a newline never ends it.
    "whitespace_pattern": r" |\n[ \t]{0,32}",
    "json_allowed_escapes": 'bfnrt"\\',  # with a second spelling, a key could escape its schema
}
_ANY_TEXT = "/(?s:.*)/"


class Tool(NamedTuple):
    name: str
    parameters: Schema


@dataclass(frozen=True)
class CallFormat:
    """Calls are `marker opening call (between call)* closing`. Those three are regexes."""

    marker: str
    opening: str = ""
    between: str = ""
    closing: str = ""
    arguments_key: str = "arguments"
    needs_marker: bool = True  # or else a reply may also begin with a call

    def head(self, name: str) -> str:
        """All of a call that comes before its arguments."""
        return f'{_naming(name)}, "{self.arguments_key}": '


HERMES = CallFormat("<tool_call>", r"\n", r"\n<\/tool_call>\n<tool_call>\n", r"\n<\/tool_call>")
MISTRAL = CallFormat("[TOOL_CALLS]", r" ?\[", ", ", r"\]")
LLAMA3 = CallFormat("<|python_tag|>", "", "; ", "", "parameters", needs_marker=False)
GENERIC = CallFormat("TOOL:", " ", "; TOOL: ")


def format_of(template: str) -> CallFormat:
    if "tools" not in template:
        return GENERIC
    if MISTRAL.marker in template:
        return MISTRAL
    if HERMES.marker in template and "<function=" not in template:  # that kind writes XML
        return HERMES
    return LLAMA3 if "<|start_header_id|>" in template else GENERIC


def json_grammar(schema: Schema) -> str:
    return f"start: {_json(schema)}"


def calls_grammar(
    form: CallFormat,
    tools: Sequence[Tool],
    *,
    is_required: bool,
    is_parallel: bool,
    schema: Schema | None = None,
) -> str:
    """In llguidance's Lark. A reply with no call is any text, or follows `schema`."""
    opening = f"{json.dumps(form.marker)} {_regex(form.opening)}"
    if is_required:
        start = f"{opening} calls" if form.needs_marker else f"({opening})? calls"
    elif schema is not None:
        start = f"{opening} calls | {_json(schema)}"
    elif form.needs_marker:
        start = f"TEXT | lead {_regex(form.opening)} calls\nTEXT: {_ANY_TEXT}\n"
        start += f"lead[lazy]: TEXT {json.dumps(form.marker)}"
    else:
        signs = " | ".join(map(json.dumps, [form.marker, *(_naming(t.name) for t in tools)]))
        start = f"({opening})? calls | TEXT\nTEXT: {_ANY_TEXT} & ~(({signs}) {_ANY_TEXT})"
    more = f"({_regex(form.between)} call)*" if is_parallel else ""
    calls = [
        f'{json.dumps(form.head(name))} {_json(parameters)} "}}"' for name, parameters in tools
    ]
    return f"start: {start}\ncalls: call {more} {_regex(form.closing)}\ncall: {' | '.join(calls)}"


def _naming(name: str) -> str:
    return f'{{"name": "{name}"'


def _regex(pattern: str) -> str:
    return f"/{pattern}/" if pattern else ""


def _json(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_OPTIONS})}"
