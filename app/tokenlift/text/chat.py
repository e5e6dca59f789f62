"""Messages to token ids, through the model's chat template."""

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from tokenlift.errors import SetupError
from tokenlift.text.tokenizer import Tokenizer

Message = dict[str, Any]


class TemplateRefusal(Exception):
    """The template doesn't take these messages."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self.source = source
        self._tokenizer = tokenizer
        parameters = inspect.signature(tokenizer.pretrained.apply_chat_template).parameters
        # Variables of these names would steer the rendering, not the template.
        self.reserved_names = {*parameters, "self", "messages", "conversations"}

    def encode(
        self, messages: list[Message], variables: Mapping[str, Any], max_tokens: int | None = None
    ) -> list[int]:
        """What the caller wrote stays text: only the template can place a control token."""
        try:
            text = self.render([self._adapt(message) for message in messages], variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateRefusal(self._tokenizer.unescape(str(error))) from None
        return self._tokenizer.encode_escaped(text, max_tokens)

    def render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        text: str = self._tokenizer.pretrained.apply_chat_template(
            self._escape(messages),
            chat_template=self.source,
            add_generation_prompt=True,
            tokenize=False,
            **self._escape(dict(variables)),
        )
        return text

    def _adapt(self, message: Message) -> Message:
        """Put what the template has no word for into words that it has."""
        if message["role"] == "developer" and "developer" not in self.source:
            return {**message, "role": "system"}
        if message.get("tool_calls") and "tool_calls" not in self.source:
            calls = [json.dumps(c["function"], ensure_ascii=False) for c in message["tool_calls"]]
            return {**message, "content": "\n".join(filter(None, [message["content"], *calls]))}
        return message

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.escape(value)
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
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
    own = tokenizer.pretrained.chat_template
    source = source or (own.get("default") if isinstance(own, dict) else own)
    if not source:
        return None
    template = ChatTemplate(tokenizer, source)
    try:
        template.render([{"role": "user", "content": "Hello"}], {})
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"model.chat_template, line {error.lineno}: {error.message}") from None
    except Exception:
        pass  # it compiles, and wants other messages
    return template
