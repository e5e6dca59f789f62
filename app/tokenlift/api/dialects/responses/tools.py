"""Offers the tools of a Responses body as plain functions, which is all that templates know."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tokenlift.api.dialects.fields import MAX_TOOLS
from tokenlift.api.dialects.responses import schemas
from tokenlift.api.dialects.shared_request import check_tool_count, described, function_tool
from tokenlift.api.errors import ApiError
from tokenlift.frontend.request import ToolChoice, ToolDefinition

CUSTOM_ARGUMENT = "input"  # a custom tool is a function of this one string

_BEFORE_INPUT = re.compile(r'[^:]*:\s*"')
# Whole characters of a JSON string. The first half of a surrogate pair waits for the second.
_CHARACTERS = re.compile(r'(?:[^"\\]|\\[^u]|\\u(?![dD][89abAB])....|\\u....\\u....)*')


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


class Callee(NamedTuple):
    """The tool that a function stands for."""

    name: str
    namespace: str | None
    is_custom: bool


class CustomInput:
    """Takes a custom tool's input out of its function's arguments, as those arrive."""

    def __init__(self) -> None:
        self._unread, self._has_begun = "", False

    def push(self, arguments: str) -> str:
        self._unread += arguments
        if not self._has_begun:
            if not (before := _BEFORE_INPUT.match(self._unread)):
                return ""
            self._unread, self._has_begun = self._unread[before.end() :], True
        characters = _CHARACTERS.match(self._unread)
        assert characters
        self._unread = self._unread[characters.end() :]
        return str(json.loads(f'"{characters[0]}"', strict=False))


class Toolbox:
    def __init__(self, tools: Iterable[schemas.Tool]) -> None:
        self.callees: dict[str, Callee] = {}  # by the function's name
        self.warnings: list[str] = []
        self.functions = list(self._functions_of(tools))
        check_tool_count(self.functions)

    def add(self, tools: Iterable[schemas.Tool]) -> str:
        """Takes tools that came in mid-conversation, and gives a message that describes new ones.

        In the template's list, they would change the prompt's start and lose the whole
        conversation from the prefix cache. So they go there only if it is empty.
        """
        is_listed, descriptions = not self.functions, []
        for function in self._functions_of(tools):
            names = [known.name for known in self.functions]
            if function.name in names:  # the last definition wins
                old = self.functions[index := names.index(function.name)]
                self.functions[index] = function = function._replace(is_listed=old.is_listed)
                is_new = function != old
            else:
                self.functions.append(function := function._replace(is_listed=is_listed))
                check_tool_count(self.functions)
                is_new = True
            if is_new and not function.is_listed:
                descriptions.append(described(function))
        return "\n".join(["You also have these tools:", *descriptions]) if descriptions else ""

    def choice(self, given: schemas.ToolChoice, is_parallel: bool) -> ToolChoice:
        if isinstance(given, str):
            return ToolChoice(given == "required", is_parallel=is_parallel)
        if isinstance(given, schemas.NamedTool):
            return ToolChoice.one_call_of(function_name(given.name, given.namespace))
        names = []
        for one in given.tools:
            if isinstance(one, schemas.NamedTool):
                names.append(function_name(one.name, one.namespace))
            elif isinstance(one, schemas.AllowedNamespace):
                names += (key for key, own in self.callees.items() if own.namespace == one.name)
        if not names:
            raise ApiError("tool_choice allows no function or custom tool.", "tool_choice")
        return ToolChoice(given.mode == "required", is_parallel=is_parallel, allowed=names)

    def _functions_of(self, tools: Iterable[schemas.Tool]) -> Iterator[ToolDefinition]:
        for tool in tools:
            if isinstance(tool, schemas.BuiltIn):
                self._warn(f"The tool {tool.type} was left out: only a hosted service has it.")
            elif isinstance(tool, schemas.Namespace):
                about = tool.description and f"About the tools {tool.name}.*: {tool.description}"
                for number, member in enumerate(tool.tools):
                    yield self._function(member, tool.name, "" if number else about)
            else:
                yield self._function(tool, None, "")

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)
        if len(self.warnings) > MAX_TOOLS:
            message = f"tools has more than {MAX_TOOLS} tools that can't be offered as they are."
            raise ApiError(message, "tools")

    def _function(
        self, tool: schemas.FunctionTool | schemas.CustomTool, namespace: str | None, about: str
    ) -> ToolDefinition:
        name = function_name(tool.name, namespace)
        self.callees[name] = Callee(tool.name, namespace, isinstance(tool, schemas.CustomTool))
        description = f"{tool.description or ''}\n\n{about}".lstrip() if about else tool.description
        if isinstance(tool, schemas.FunctionTool):
            return function_tool(name, description, tool.parameters, tool.strict)
        parameters = self._custom_parameters(name, tool.format)
        return function_tool(name, description, parameters, False)._replace(is_strict=True)

    def _custom_parameters(
        self, name: str, form: schemas.FreeText | schemas.Grammar
    ) -> dict[str, Any]:
        text = {"type": "string"}
        if isinstance(form, schemas.Grammar) and form.syntax == "regex":
            text["pattern"] = f"^(?:{form.definition.removeprefix('^')})$"
        elif isinstance(form, schemas.Grammar):
            text["description"] = f"Text that follows this Lark grammar:\n{form.definition}"
            self._warn(f"The grammar of {name} was shown to the model, but not enforced.")
        return {
            "type": "object",
            "properties": {CUSTOM_ARGUMENT: text},
            "required": [CUSTOM_ARGUMENT],
        }
