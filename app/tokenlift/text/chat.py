"""Turns messages into token ids, through the model's chat template."""

import inspect
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jinja2

from tokenlift.protocol.errors import SetupError
from tokenlift.text.markers import Markers
from tokenlift.text.reply.format import ReplyFormat
from tokenlift.text.reply.known_formats import GENERIC
from tokenlift.text.template.discovery import Declared, find_format
from tokenlift.text.template.history import History
from tokenlift.text.template.probing import find_traits
from tokenlift.text.template.roles import arranged
from tokenlift.text.template.samples import Sampler, tool_variables
from tokenlift.text.template.tool_specs import ToolSpec, ever_plainer
from tokenlift.text.template.traits import Message, Traits, Variables
from tokenlift.text.tokenizer import Tokenizer

# How a prompt ends: with a new turn for the assistant, inside its last message, or after that.
Ending = Literal["new_turn", "continued", "closed"]

MAX_MARKER_STARTS = 200_000
_HELLO = [{"role": "user", "content": "Hello"}]
_CANNOT_CONTINUE = "it doesn't show the last one whole, so continue_final_message can't work."


class TemplateRefusal(Exception):
    """The template doesn't take these messages."""


class Variant(NamedTuple):
    """One of a model's templates, with what was found out about it."""

    source: str
    traits: Traits
    format: ReplyFormat
    flaw: str | None  # why tools can't be offered


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        sources: Mapping[str, str],
        eos_tokens: Collection[int] = (),
        reply_format: str = "auto",
    ) -> None:
        """Beside a `default` template, some models have one for `tool_use` and one for `rag`."""
        self.source = sources["default"]
        self._tokenizer = tokenizer
        self._markers = Markers(tokenizer, "\n".join(sources.values()))
        parameters = inspect.signature(tokenizer.pretrained.apply_chat_template).parameters
        # A variable with one of these names would be taken as an argument of the renderer.
        self.reserved_names = {*parameters, "self", "messages", "conversations"}

        token_of, pretrained = tokenizer.vocabulary.added_token_of, tokenizer.pretrained
        stop_tokens = {*eos_tokens, pretrained.eos_token_id}
        eos = [one for one, token in token_of.items() if token in stop_tokens]
        parse = partial(pretrained.parse_response, prefix="")
        declared = Declared(token_of, eos, pretrained.response_template, parse)
        self._variants = {}
        for name, source in sources.items():
            sampler = Sampler(partial(self._render_sample, source))
            traits = find_traits(sampler, source)
            if reply_format == GENERIC.name:  # the template's own tool support goes unused
                traits = replace(
                    traits, tools_variable=None, shows_calls=False, shows_results=False
                )
            found = find_format(sampler, traits, source, declared, reply_format)
            self._variants[name] = Variant(source, traits, *found)

        formats = [variant.format for variant in self._variants.values()]
        self.end_tokens = {token_of[end] for one in formats for end in one.ends}
        # The parser and the grammar read text, so a format's control tokens have to print.
        markers = "\0".join(text for one in formats for text in one.markers())
        tokenizer.vocabulary.print_markers(
            token for one, token in token_of.items() if one in markers and one not in eos
        )

    def variant(self, has_tools: bool = False, has_documents: bool = False) -> Variant:
        name = "tool_use" if has_tools else "rag" if has_documents else "default"
        return self._variants.get(name, self._variants["default"])

    def encode(
        self,
        messages: list[Message],
        variables: Variables,
        max_tokens: int | None = None,
        tools: Sequence[ToolSpec] = (),
        ending: Ending = "new_turn",
    ) -> list[int]:
        """A marker in the caller's text stays text. Only the template's markers become tokens."""
        # Refuse a huge conversation before the slow rendering. An assistant's text isn't counted,
        # since the template may cut its thinking.
        num_characters = sum(len(m["content"]) for m in messages if m["role"] in ("user", "tool"))
        self._tokenizer.check_length(num_characters, max_tokens)
        num_starts = sum(map(self._markers.count_starts, _texts([messages, variables, tools])))
        if num_starts > MAX_MARKER_STARTS:
            raise TemplateRefusal(
                f"they have more than {MAX_MARKER_STARTS} characters that could begin one of its "
                "markers, such as <."
            )
        variant = self.variant(bool(tools), "documents" in variables)
        messages = [self._disguise_message(message) for message in messages]
        variables, refusals = self._disguise(dict(variables)), []
        for specs in ever_plainer(self._disguise(list(tools))):
            try:
                text = self._prompt(variant, messages, variables, specs, ending)
            except TemplateRefusal as refusal:
                refusals.append(refusal)
            else:
                return self._markers.encode(text, max_tokens)
        raise refusals[-1]

    def effort_variables(self, effort: str, variant: Variant) -> dict[str, Any] | None:
        """The variables that ask the model to think that hard. None if no variable can."""
        traits, wants_thinking = variant.traits, effort != "none"
        variables = dict(traits.thinking_on if wants_thinking else traits.thinking_off)
        takes_effort = re.search(r"\breasoning_effort\b", variant.source)
        if takes_effort and (wants_thinking or re.search("['\"]none['\"]", variant.source)):
            variables["reasoning_effort"] = effort
            # A template that also switches thinking with the effort knows only a few values.
            if "reasoning_effort" in traits.thinking_on and f"'{effort}'" not in variant.source:
                variables["reasoning_effort"] = "low" if effort == "minimal" else "high"
        if variables or effort == "medium":  # OpenAI's default, so it asks for no change
            return variables
        may_think = takes_effort or variant.format.thought
        return None if wants_thinking or may_think else {}

    def sample_prompt(self) -> list[int]:
        """The prompt of a one-message chat. Empty if the template refuses that chat."""
        try:
            return self.encode(_HELLO, {})
        except TemplateRefusal:
            return []

    def _prompt(
        self,
        variant: Variant,
        messages: list[Message],
        variables: Variables,
        tools: Sequence[ToolSpec],
        ending: Ending,
    ) -> str:
        history = History(messages, variant.traits, variant.format, tools)
        variables = {**variables, **tool_variables(variant.traits, tools)}
        render = partial(
            _render, self._tokenizer, variant.source, variables=variables, ending=ending
        )

        def attempt(trial: list[Message]) -> str:
            try:
                return render(trial)
            except Exception:
                return ""

        try:
            text = render(arranged(history.messages, variant.traits, attempt))
        except jinja2.TemplateError as error:
            raise TemplateRefusal(self._markers.reveal(history.completed(str(error)))) from None
        except Exception as error:
            # Other errors may quote the prompt, and with it the operator's own instructions.
            if ending == "continued" and isinstance(error, ValueError):
                raise TemplateRefusal(_CANNOT_CONTINUE) from None
            raise TemplateRefusal(f"it fails on them with a {type(error).__name__}.") from None
        return history.completed(text)

    def _render_sample(
        self, source: str, messages: list[Message], variables: Variables, is_prompt: bool
    ) -> str:
        ending: Ending = "new_turn" if is_prompt else "closed"
        return _render(self._tokenizer, source, messages, variables, ending)

    def _disguise_message(self, message: Message) -> Message:
        role, content = message["role"], message["content"]
        others = self._disguise({**message, "content": ""})
        content = content and self._markers.disguise(content, is_reply=role == "assistant")
        return {**others, "role": role, "content": content}

    def _disguise(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._markers.disguise(value)
        if isinstance(value, list):
            return [self._disguise(item) for item in value]
        if isinstance(value, dict):
            return {self._disguise(key): self._disguise(item) for key, item in value.items()}
        return value


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _texts([*value, *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)


def _render(
    tokenizer: Tokenizer, source: str, messages: list[Message], variables: Variables, ending: Ending
) -> str:
    text: str = tokenizer.pretrained.apply_chat_template(
        messages,
        chat_template=source,
        add_generation_prompt=ending == "new_turn",
        continue_final_message=ending == "continued",
        tokenize=False,
        **variables,
    )
    return text


def load_template(
    tokenizer: Tokenizer,
    source: str | None,
    eos_tokens: Collection[int] = (),
    reply_format: str = "auto",
) -> ChatTemplate | None:
    """The given template, else the model's own, if it has one."""
    own: Any = None if source else tokenizer.pretrained.chat_template
    sources: dict[str, Any] = own if isinstance(own, dict) else {"default": source or own}
    if not sources.get("default"):
        return None
    try:
        _render(tokenizer, sources["default"], _HELLO, {}, "new_turn")
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"model.chat_template, line {error.lineno}: {error.message}") from None
    except Exception:
        pass  # the template compiles, and only refuses this sample
    used = {name: sources[name] for name in ("default", "tool_use", "rag") if sources.get(name)}
    return ChatTemplate(tokenizer, used, eos_tokens, reply_format)
