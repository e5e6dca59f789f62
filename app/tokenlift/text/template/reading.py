"""Reads a reply format from a template's renderings, by where the samples' words stand in them."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tokenlift.text.reply.format import (
    TAG,
    Call,
    CallFormat,
    Layout,
    ReplyFormat,
    Tags,
    Thought,
    marker_of,
)
from tokenlift.text.schema.notation import Notation
from tokenlift.text.template.samples import (
    ANSWER,
    CALLS,
    IDS,
    KEYS,
    NAMES,
    OF_EACH_TYPE,
    REASONING,
    VALUES,
    reply,
)
from tokenlift.text.template.traits import Traits
from tokenlift.text.template.turns import Turns, common_start

AWKWARD_STRING = 'a "b" <c> & d\\e\n  é'

_HOLES = {**dict.fromkeys(NAMES, "$name"), **dict.fromkeys(IDS, "$id")}
_KEY, _VALUE = KEYS[0], f"(?:{'|'.join(VALUES)})"
_AS_JSON = re.compile(rf'\{{\s*"{_KEY}": ?"{_VALUE}"\s*\}}')
_AS_KEYWORDS = re.compile(rf"""\({_KEY}=['"]{_VALUE}['"]\)""")
_WITH_QUOTE = re.compile(rf"\{{{_KEY}:(<[^<>]+>){_VALUE}\1\}}")
_THINKING_TAG = re.compile(r"</[\w:|]*think[\w:]*>|\[/THINK\]")


class Unreadable(Exception):
    """A template renders calls in a syntax that no CallFormat describes."""


def read_text_format(turns: Turns, traits: Traits, source: str, declared: Any) -> ReplyFormat:
    """The thinking, and what stands around an answer. `declared` is a `response_template`."""
    before, _, after = turns.written(reply(ANSWER)).partition(ANSWER)
    to_answer = turns.written(reply(ANSWER, reasoning=REASONING)).partition(ANSWER)[0]
    to_call = _with_holes(turns.written(reply(None, CALLS[:1], REASONING)))
    to_call = to_call if traits.shows_calls else ""
    thought = _rendered_thought(turns, to_answer, to_call) or _named_thought(source, declared)
    openings = [_without_thought(one, thought) for one in (before, to_answer)]
    called = _without_thought(_with_holes(turns.written(reply(calls=CALLS[:1]))), thought)
    # Text before an answer is a channel's name only if a call or a thought begins otherwise.
    is_channel = (traits.shows_calls or REASONING in to_answer) and not called.startswith(
        openings[0]
    )
    closing = after.strip() if TAG.match(after.strip()) else ""
    if "<response></response>" in source:  # Granite 3 wraps its answer in these when it thinks
        return ReplyFormat("none", thought, ("<response>", ""), "</response>", ends=turns.ends)
    answer_openings = tuple(dict.fromkeys(filter(None, openings))) if is_channel else ()
    return ReplyFormat("none", thought, answer_openings, closing, ends=turns.ends)


def _rendered_thought(turns: Turns, to_answer: str, to_call: str) -> Thought | None:
    rendered = [text.partition(REASONING) for text in (to_answer, to_call) if REASONING in text]
    if not rendered:
        return None
    opening, afters = rendered[0][0], [after for _, _, after in rendered]
    closing = common_start(*afters) if afters[1:] else afters[0]
    if not afters[1:] and (tag := TAG.search(closing)):
        closing = closing[: tag.end()]
    closing = closing.strip()
    if not opening.strip():  # the prompt opens it
        tags = re.search(rf"({TAG.pattern})\s*$", turns.header)
        opening = turns.prompt[len(turns.header) :].strip() or (tags[1] if tags else "")
    if not (opening.strip() and closing):
        return None
    rest = afters[0].partition(closing)[2]
    gap, lead = (text[: len(text) - len(text.lstrip("\n"))] for text in (rest, opening))
    return Thought(opening.strip(), closing, gap, lead)


def _named_thought(source: str, declared: Any) -> Thought | None:
    """Finds the tags of a template that renders no thinking, but strips it or asks for it."""
    fields = declared.get("fields", {}) if isinstance(declared, dict) else {}
    for name in ("reasoning_content", "thinking"):
        tags = [fields.get(name, {}).get(key) for key in ("open", "close")]
        if all(isinstance(tag, str) and tag.strip() for tag in tags):
            return Thought(tags[0].strip(), tags[1].strip())
    if closing := _THINKING_TAG.search(source):
        return Thought(closing[0].replace("/", ""), closing[0])
    return Thought("<think>", "</think>") if "<think>" in source else None


def _without_thought(text: str, thought: Thought | None) -> str:
    if thought:
        text = text.split(thought.closing, 1)[-1].lstrip().removeprefix(thought.opening)
    return text.lstrip()


def read_calls(turns: Turns, traits: Traits, form: ReplyFormat) -> ReplyFormat:
    """Raises Unreadable."""

    def written(calls: list[Call], text: str | None = None, reasoning: str | None = None) -> str:
        turn = _with_holes(turns.written(reply(text, calls, reasoning)))
        if form.thought and form.thought.closing in turn.partition("$name")[0].partition(ANSWER)[0]:
            return _without_thought(turn, form.thought).rstrip()
        return turn.strip()

    def with_argument(value: Any) -> str:
        return written([Call(NAMES[0], {_KEY: value})])

    one, notation = written(CALLS[:1]), Notation()
    arguments: Any = "object"
    if _AS_JSON.search(one):
        name, pattern = "json", _AS_JSON
    elif span := _WITH_QUOTE.search(one):
        name, pattern, notation = "gemma", _WITH_QUOTE, Notation(quote=span[1])
    elif _AS_KEYWORDS.search(one):
        name, pattern, notation, arguments = "python", _AS_KEYWORDS, Notation(True), "keywords"
    else:
        two = written([Call(NAMES[0], dict(zip(KEYS, VALUES, strict=True)))])
        name, arguments = "tags", _read_tags(two, with_argument)
        notation = Notation(is_python=repr(VALUES[1]) in with_argument(OF_EACH_TYPE["array"]))
        start = re.escape(arguments.openings["string"].replace("$key", _KEY))
        gap = f"(?:{re.escape(arguments.gap)})?"
        pattern = re.compile(f"{gap}{start}{_VALUE}{re.escape(arguments.closing)}{gap}")

    pieces = pattern.sub("\0", written(CALLS) if traits.shows_parallel_calls else one).split("\0")
    before, *between, closing = (_with_index(piece) for piece in pieces)
    if "$name" not in before:
        raise Unreadable("a call doesn't begin with the tool's name")
    opening, head = before[: before.index("$name")], before[before.index("$name") :]
    if between and not between[0].endswith(head):
        raise Unreadable("a second call is written otherwise than the first")
    separator = between[0].removesuffix(head) if between else None

    def opening_in(text: str) -> str:
        return _with_index(text.partition("$name")[0])

    thinking = written(CALLS[:1], reasoning=REASONING)
    openings = tuple(dict.fromkeys([opening, *([opening_in(thinking)] if thinking else [])]))
    after_text = opening_in(written(CALLS[:1], ANSWER).partition(ANSWER)[2]).lstrip()
    if not (form.answer_openings and after_text):
        after_text = form.answer_closing + opening if form.answer_openings else opening
    after = (after_text,) if marker_of(after_text) else ()
    calls = CallFormat(openings, (Layout(head),), separator, closing, after, notation, arguments)
    return replace(form, name=name, calls=calls)


def _read_tags(two: str, with_argument: Callable[[Any], str]) -> Tags:
    """`two` is a call with two arguments."""
    found = re.fullmatch(f"(.*){_KEY}(.*){VALUES[0]}(.*){KEYS[1]}\\2{VALUES[1]}(.*)", two, re.S)
    if not found or _KEY in found[1] + found[3]:
        raise Unreadable("its arguments are neither JSON nor each in a tag")
    before, after_key, between, after = found.groups()
    closing = common_start(between, after).rstrip()
    before_key = between.removeprefix(closing).lstrip()
    if not (closing and before_key and before.endswith(before_key)):
        raise Unreadable("its arguments are neither JSON nor each in a tag")
    head, rests = (
        before.removesuffix(before_key),
        (t.removeprefix(closing) for t in (between, after)),
    )
    gaps = [head[len(head.rstrip()) :], *(t[: len(t) - len(t.lstrip())] for t in rests)]

    def tag_of(value: Any) -> str:
        """All from the key to the closing tag."""
        return with_argument(value).partition(_KEY)[2].rpartition(closing)[0]

    openings = {}
    for kind, value in OF_EACH_TYPE.items():
        tag = tag_of(value)
        spelled = [str(value), json.dumps(value), json.dumps(value, separators=(",", ":"))]
        own = next((tag.removesuffix(one) for one in spelled if tag.endswith(one)), after_key)
        openings[kind] = f"{before_key}$key{own}"
    start, is_there, end = tag_of(AWKWARD_STRING).removeprefix(after_key).partition(AWKWARD_STRING)
    wrapper = (start, end) if is_there and start and end else None
    return Tags(openings, closing, max(gaps, key=len), wrapper)


def _with_holes(text: str) -> str:
    return re.sub("|".join(_HOLES), lambda word: _HOLES[word[0]], text)


def _with_index(text: str) -> str:
    """The samples' calls are numbered from 0 or from 1, in quotes or after a colon."""
    return re.sub(r'(?<=[":])[0-2](?=["<\s]|$)', "$index", text)
