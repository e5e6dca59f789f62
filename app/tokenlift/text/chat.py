"""Messages to token ids, through the model's chat template."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from tokenlift.errors import SetupError
from tokenlift.text.history import Message, adapt_history
from tokenlift.text.thinking import find_thinking
from tokenlift.text.tokenizer import Tokenizer
from tokenlift.text.tools import GENERIC, format_of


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
        parameters = inspect.signature(tokenizer.pretrained.apply_chat_template).parameters
        # Variables of these names would steer the rendering, not the template.
        self.reserved_names = {*parameters, "self", "messages", "conversations"}
        self._takes_system = self._shows_a_system_message()

    def encode(
        self,
        messages: list[Message],
        variables: Mapping[str, Any],
        max_tokens: int | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> list[int]:
        """What the caller wrote stays text: only the template can place a control token."""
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
            text = self.render(messages, variables, source)
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateRefusal(self._tokenizer.unescape(str(error))) from None
        return self._tokenizer.encode_escaped(text, max_tokens)

    def render(
        self, messages: list[Message], variables: Mapping[str, Any], source: str | None = None
    ) -> str:
        text: str = self._tokenizer.pretrained.apply_chat_template(
            self._escape(messages),
            chat_template=source or self.source,
            add_generation_prompt=True,
            tokenize=False,
            **self._escape(dict(variables)),
        )
        return text

    def _shows_a_system_message(self) -> bool:
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
        try:
            return "Be brief." in self.render(messages, {})
        except Exception:
            return False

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
    sources = own if isinstance(own, dict) and not source else {"default": source or own}
    if not sources.get("default"):
        return None
    template = ChatTemplate(tokenizer, sources["default"], sources.get("tool_use"))
    try:
        template.render([{"role": "user", "content": "Hello"}], {})
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"model.chat_template, line {error.lineno}: {error.message}") from None
    except Exception:
        pass  # it compiles, and wants other messages
    return template
