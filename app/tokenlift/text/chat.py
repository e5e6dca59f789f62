"""Messages to token ids, through the model's chat template."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jinja2

from tokenlift.errors import SetupError
from tokenlift.text.history import Message, adapt_history
from tokenlift.text.markers import Markers
from tokenlift.text.thinking import find_thinking
from tokenlift.text.tokenizer import Tokenizer
from tokenlift.text.tools import GENERIC, format_of

# How a prompt ends: with a new turn for the assistant, inside its last message, or after that.
Ending = Literal["new_turn", "continued", "closed"]

_HELLO = [{"role": "user", "content": "Hello"}]
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_CANNOT_CONTINUE = "it doesn't show the last one whole, so continue_final_message can't work."


class TemplateRefusal(Exception):
    """The template doesn't take these messages."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str, tools_source: str | None = None) -> None:
        """Some models have a second template, for conversations with tools."""
        self.source = source
        self._tools_source = tools_source or source
        self.call_format = format_of(self._tools_source)
        self.thinking = find_thinking(tokenizer.vocabulary, source)
        self._tokenizer = tokenizer
        self._markers = Markers(tokenizer, f"{source}\n{tools_source or ''}")
        parameters = inspect.signature(tokenizer.pretrained.apply_chat_template).parameters
        # Variables of these names would steer the rendering, not the template.
        self.reserved_names = {*parameters, "self", "messages", "conversations"}
        self._takes_system = self._shows_a_system_message()
        self._thinking_switch = next(filter(self._obeys, _THINKING_SWITCHES), None)

    def encode(
        self,
        messages: list[Message],
        variables: Mapping[str, Any],
        max_tokens: int | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        ending: Ending = "new_turn",
    ) -> list[int]:
        """What the caller wrote stays text: only the template can place a marker."""
        # Before the slow part. An assistant's text isn't counted, since its thinking may be cut.
        num_characters = sum(len(m["content"]) for m in messages if m["role"] in ("user", "tool"))
        self._tokenizer.check_length(num_characters, max_tokens)
        source = self._tools_source if tools else self.source
        form = format_of(source)
        if "developer" not in source:
            messages = [
                {**m, "role": "system"} if m["role"] == "developer" else m for m in messages
            ]
        if tools and form is not GENERIC:
            variables = {**variables, "tools": list(tools)}
        messages = adapt_history(messages, tools, form, self._takes_system)
        try:
            text = self.render(messages, variables, source, ending)
        except jinja2.TemplateError as error:
            raise TemplateRefusal(self._markers.reveal(str(error))) from None
        except Exception as error:
            # Other errors may quote the prompt, and with it the operator's own instructions.
            if ending == "continued" and isinstance(error, ValueError):
                raise TemplateRefusal(_CANNOT_CONTINUE) from None
            raise TemplateRefusal(f"it fails on them with a {type(error).__name__}.") from None
        return self._markers.encode(text, max_tokens)

    def render(
        self,
        messages: list[Message],
        variables: Mapping[str, Any],
        source: str | None = None,
        ending: Ending = "new_turn",
    ) -> str:
        text: str = self._tokenizer.pretrained.apply_chat_template(
            [self._disguise_message(message) for message in messages],
            chat_template=source or self.source,
            add_generation_prompt=ending == "new_turn",
            continue_final_message=ending == "continued",
            tokenize=False,
            **self._disguise(dict(variables)),
        )
        return text

    def effort_variables(self, effort: str) -> dict[str, Any] | None:
        """The variables that ask the model to think that hard. None if no variable can."""
        switch, wants_thinking = self._thinking_switch, effort != "none"
        variables: dict[str, Any] = {switch: wants_thinking} if switch else {}
        takes_effort = re.search(r"\breasoning_effort\b", self.source)
        if takes_effort and (wants_thinking or re.search("['\"]none['\"]", self.source)):
            variables["reasoning_effort"] = effort
        if variables or effort == "medium":  # OpenAI's default, so it asks for no change
            return variables
        may_think = takes_effort or "think" in self.source.lower()
        return None if wants_thinking or may_think else {}

    def sample_prompt(self) -> list[int]:
        """That of the simplest chat, or none if the template wants other messages."""
        try:
            return self.encode(_HELLO, {})
        except TemplateRefusal:
            return []

    def _obeys(self, switch: str) -> bool:
        try:
            return self.render(_HELLO, {switch: True}) != self.render(_HELLO, {switch: False})
        except Exception:
            return False

    def _shows_a_system_message(self) -> bool:
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
        try:
            return "Be brief." in self.render(messages, {})
        except Exception:
            return False

    def _disguise_message(self, message: Message) -> Message:
        role, content = message["role"], message["content"]
        others = self._disguise({**message, "content": ""})
        content = self._markers.disguise(content, is_reply=role == "assistant")
        return {**others, "role": role, "content": content}

    def _disguise(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._markers.disguise(value)
        if isinstance(value, list):
            return [self._disguise(item) for item in value]
        if isinstance(value, dict):
            return {self._disguise(key): self._disguise(item) for key, item in value.items()}
        return value


def read_template_setting(setting: str | None) -> str | None:
    """`model.chat_template` is a template, or the name of a file that holds one."""
    if setting is None or "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SetupError(f"model.chat_template is no template and no file: {error}") from None


def load_template(tokenizer: Tokenizer, source: str | None) -> ChatTemplate | None:
    """The given template, else the model's own, if it has one."""
    own: Any = None if source else _own_templates(tokenizer)
    sources: dict[str, Any] = own if isinstance(own, dict) else {"default": source or own}
    if not sources.get("default"):
        return None
    template = ChatTemplate(tokenizer, sources["default"], sources.get("tool_use"))
    try:
        template.render(_HELLO, {})
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"model.chat_template, line {error.lineno}: {error.message}") from None
    except Exception:
        pass  # it compiles, and wants other messages
    return template


def _own_templates(tokenizer: Tokenizer) -> Any:
    """A model that sees images may have its template where only transformers' processors look."""
    file = Path(tokenizer.pretrained.name_or_path, "chat_template.json")
    if tokenizer.pretrained.chat_template or not file.exists():
        return tokenizer.pretrained.chat_template
    try:
        return json.loads(file.read_bytes())["chat_template"]
    except (ValueError, KeyError, TypeError):
        raise SetupError(
            f"{file} is no JSON object with a chat_template: fetch it again."
        ) from None
