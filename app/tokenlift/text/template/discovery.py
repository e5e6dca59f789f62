"""Chooses a template's reply format, and proves it: the template's own renderings of sample
replies must pass the format's grammar, and its parser must give the samples back."""

import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLTokenizer

from tokenlift.text.reply.format import TAG, Call, ReplyFormat, marker_of
from tokenlift.text.reply.grammar import calls_grammar
from tokenlift.text.reply.known_formats import GENERIC, KNOWN, json_between
from tokenlift.text.reply.parser import ReplyParser
from tokenlift.text.reply.shape import ReplyShape
from tokenlift.text.reply.tools import make_tool
from tokenlift.text.template.reading import (
    AWKWARD_STRING,
    Unreadable,
    read_calls,
    read_text_format,
)
from tokenlift.text.template.samples import (
    ANSWER,
    ASKING,
    CALLS,
    KEYS,
    NAMES,
    OF_EACH_TYPE,
    REASONING,
    Sampler,
    reply,
)
from tokenlift.text.template.traits import Traits
from tokenlift.text.template.turns import Turns

_PROPERTIES = {KEYS[0]: {"type": "string"}} | {f"qz{kind}": {"type": kind} for kind in OF_EACH_TYPE}
_TOOLS = tuple(make_tool(name, {"properties": _PROPERTIES}) for name in NAMES)
_TYPED = Call(NAMES[0], {f"qz{kind}": v for kind, v in OF_EACH_TYPE.items() if v is not None})


class Declared(NamedTuple):
    """What the tokenizer and the model's config say."""

    tokens: Collection[str]  # the tokenizer's added tokens
    eos: Collection[str]
    response_template: Any  # transformers' description of a reply, if the tokenizer has one
    parse_response: Callable[[str], Any]  # and its parser for that


class Finding(NamedTuple):
    format: ReplyFormat
    flaw: str | None = None  # why the format has no calls


def find_format(
    sampler: Sampler, traits: Traits, source: str, declared: Declared, name: str = "auto"
) -> Finding:
    """Finds the format and proves it. One that the operator has named is taken without proof."""
    named = KNOWN.get(name)
    turns = Turns(sampler, traits, declared.tokens, declared.eos)
    text_format = read_text_format(turns, traits, source, declared.response_template)

    def with_calls_of(known: ReplyFormat) -> ReplyFormat:
        if known.thought:
            return replace(known, ends=text_format.ends)
        return replace(text_format, name=known.name, calls=known.calls)

    to_answer = turns.written(reply(ANSWER, reasoning=REASONING)).partition(REASONING)[2]
    if TAG.match(to_answer) and not (named or text_format.thought):
        return Finding(text_format, "it renders thinking with nothing to mark where that begins")
    if named or not (traits.tools_variable or traits.shows_calls):
        return Finding(with_calls_of(named or GENERIC))
    if not traits.shows_calls:
        prompt = sampler.text(ASKING, traits, is_prompt=True)
        if known := next(_hinted_formats(prompt, declared), None):
            return Finding(with_calls_of(known))
        return Finding(text_format, "it shows tools, and nothing shows how to call one")

    # These two formats have more spellings than a rendering shows, so try them before reading one.
    for known in map(with_calls_of, [KNOWN["harmony"], KNOWN["llama3"]]):
        if _flaw(known, turns, traits) is None:
            return Finding(known)
    try:
        read = read_calls(turns, traits, text_format)
    except Unreadable as error:
        return Finding(text_format, str(error))
    flaw = _flaw(read, turns, traits)
    return Finding(text_format, flaw) if flaw else Finding(read)


def _hinted_formats(prompt: str, declared: Declared) -> Iterator[ReplyFormat]:
    """Formats that the tokenizer, the prompt or the vocabulary hints at, the surest first."""
    candidates = [KNOWN[name] for name in ("granite", "lfm", "hermes", "mistral")]
    if isinstance(declared.response_template, dict):
        field = declared.response_template.get("fields", {}).get("tool_calls", {})
        own = []
        if all(isinstance(field.get(key), str) for key in ("open", "close")):
            calls = json_between(field["open"].strip(), field["close"].strip())
            own.append(ReplyFormat("json", calls=calls))
        yield from (one for one in [*candidates, *own] if _transformers_reads(one, declared))
    for source in (prompt, declared.tokens):
        yield from (
            one for one in candidates if one.calls and marker_of(one.calls.openings[0]) in source
        )


def _transformers_reads(form: ReplyFormat, declared: Declared) -> bool:
    assert form.calls
    try:
        parsed = declared.parse_response(form.calls.write(CALLS))["tool_calls"]
        return [Call(**call["function"]) for call in parsed] == CALLS
    except Exception:
        return False


def _flaw(form: ReplyFormat, turns: Turns, traits: Traits) -> str | None:
    assert form.calls
    samples: dict[str, tuple[str, list[Call], str]] = {
        "an answer": (ANSWER, [], ""),
        "a call": ("", CALLS[:1], ""),
        "a call without arguments": ("", [Call(NAMES[1], {})], ""),
        "a call with arguments of each type": ("", [_TYPED], ""),
        "a call after a thought": ("", CALLS[:1], REASONING),
    }
    if form.calls.arguments != "keywords":  # those templates write quotes that no parser could read
        samples["a string with quotes"] = ("", [Call(NAMES[0], {KEYS[0]: AWKWARD_STRING})], "")
    if traits.shows_parallel_calls:
        samples["parallel calls"] = ("", CALLS, "")
    for name, (text, calls, reasoning) in samples.items():
        written = turns.written(reply(text or None, calls, reasoning)).rstrip()
        position = form.position_after(turns.header)
        if thought := form.thought:
            if reasoning and written.lstrip().startswith(reasoning):
                position = "in_thought"  # the template opens the thinking only in a prompt
            if thought.opening in written and thought.closing not in written:
                continue  # the template takes a last message for the start of a thought
        shape = ReplyShape(form, position, _TOOLS)
        if not _is_allowed(shape, written):
            return f"its rendering of {name} doesn't follow the format that the others show"
        parsed = ReplyParser(shape).push(written, is_last=True)
        found = [Call(piece.name or "", _loaded(piece.arguments)) for piece in parsed.calls]
        expected = text, calls, reasoning if reasoning in written else ""
        if (parsed.content.strip(), found, parsed.reasoning.strip()) != expected:
            return f"its rendering of {name} is not read back as it was"
    return None


def _is_allowed(shape: ReplyShape, text: str) -> bool:
    grammar = calls_grammar(shape)
    rules = (f"{one.name}: {one.bodies[0]}" for one in grammar.constraints)
    matcher = LLMatcher(LLTokenizer("byte"), "\n".join([grammar.text, *rules]), log_level=0)
    data = list(text.encode())
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


def _loaded(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments
