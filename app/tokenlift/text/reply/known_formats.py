"""The formats that have a name, which `model.reply_format` takes.

Most formats are read from a template's renderings and need no entry. These are for templates that
render no calls, and for models that write more spellings than their template does.
"""

from tokenlift.text.reply.format import CallFormat, Layout, ReplyFormat, Thought
from tokenlift.text.schema.notation import Notation

_NAMED = Layout('{"name": "$name", "arguments": ', "}")
_NAMED_LAST = Layout('{"arguments": ', ', "name": "$name"}')


def json_between(opening: str, closing: str) -> CallFormat:
    start, end = f"{opening}\n", f"\n{closing}"
    return CallFormat((start,), (_NAMED,), f"{end}\n{start}", end, (start,))


def _json_list(*openings: str) -> CallFormat:
    return CallFormat(openings, (_NAMED, _NAMED_LAST), ", ", "]", openings)


_LLAMA3 = CallFormat(
    ("", "<|python_tag|>"),
    (
        Layout('{"name": "$name", "parameters": ', "}"),
        Layout('{"name": "$name", "parameters": ', ', "type": "function"}'),
        Layout('{"name": "$name", "arguments": ', "}"),
        Layout('{"type": "function", "name": "$name", "parameters": ', "}"),
        Layout('{"name": "$name", "type": "function", "parameters": ', "}"),
        Layout('{"parameters": ', ', "name": "$name"}'),
        Layout('{"parameters": ', ', "name": "$name", "type": "function"}'),
        Layout('{"parameters": ', ', "type": "function", "name": "$name"}'),
        Layout('{"type": "function", "parameters": ', ', "name": "$name"}'),
    ),
    "; ",
    after_text=("<|python_tag|>",),
)

# gpt-oss names the tool before or after the channel, and may leave out the content's type.
_NEXT_MESSAGE = "<|end|><|start|>assistant"
_CONTENT_TYPES = (" json", " <|constrain|>json", " <|constrain|> json", "<|constrain|>json", "")
_HARMONY = ReplyFormat(
    "harmony",
    Thought("<|channel|>analysis<|message|>", _NEXT_MESSAGE, gap=""),
    ("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
    calls=CallFormat(
        (
            "to=functions.",
            "<|channel|>commentary to=functions.",
            "<|channel|>analysis to=functions.",
        ),
        tuple(
            Layout(f"$name{channel}{content_type}<|message|>")
            for channel in ("<|channel|>commentary", "")
            for content_type in _CONTENT_TYPES
        ),
        None,
        after_text=(
            f"{_NEXT_MESSAGE} to=functions.",
            f"{_NEXT_MESSAGE}<|channel|>commentary to=functions.",
        ),
    ),
)

_PYTHON = CallFormat(
    ("<|tool_call_start|>[",),
    (Layout("$name"),),
    ", ",
    "]<|tool_call_end|>",
    ("<|tool_call_start|>[",),
    Notation(is_python=True),
    "keywords",
)

# For a model that has no format of its own. It is told of this one in the system message.
GENERIC_CALLS = CallFormat(("TOOL: ",), (_NAMED,), "; TOOL: ", "", ("TOOL: ",))
GENERIC = ReplyFormat("generic", calls=GENERIC_CALLS)

KNOWN = {
    one.name: one
    for one in [
        _HARMONY,
        ReplyFormat("llama3", calls=_LLAMA3),
        ReplyFormat("granite", calls=_json_list("<|tool_call|>[", "<tool_call>[")),
        ReplyFormat("lfm", calls=_PYTHON),
        ReplyFormat("hermes", calls=json_between("<tool_call>", "</tool_call>")),
        ReplyFormat("mistral", calls=_json_list("[TOOL_CALLS][", "[TOOL_CALLS] [")),
        GENERIC,
    ]
}
