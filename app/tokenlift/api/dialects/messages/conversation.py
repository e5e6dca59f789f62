"""Turns the system prompt, messages and tools of a Messages body into a neutral conversation."""

import json
import re
from collections.abc import Iterator
from itertools import groupby

from tokenlift.api.dialects.blocks import decode_thinking, joined_turn
from tokenlift.api.dialects.fields import MAX_MESSAGES
from tokenlift.api.dialects.messages import schemas
from tokenlift.api.dialects.messages.schemas import Block, CountTokensBody
from tokenlift.api.dialects.shared_request import check_tool_count, described, function_tool
from tokenlift.api.errors import ApiError
from tokenlift.frontend.request import (
    Conversation,
    Message,
    ReasoningEffort,
    ToolCall,
    ToolChoice,
    ToolDefinition,
)
from tokenlift.text.chat import Ending

# Claude Code opens its system prompt with this line. It changes from one request to the next, so
# nothing after it would be found in the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_BLOCKS_OF_ROLE = {
    "system": (schemas.Text,),
    "user": (schemas.Text, schemas.ToolResult),
    "assistant": (schemas.Text, schemas.Thinking, schemas.ToolUse),
}


def to_conversation(body: CountTokensBody) -> Conversation:
    tools, system = _Tools(body), _BILLING_LINE.sub("", body.system)
    messages = [Message("system", system)] if system else []
    for index, message in enumerate(body.messages):
        _check_blocks(message, index)
    for is_reply, group in groupby(body.messages, lambda message: message.role == "assistant"):
        if is_reply:  # consecutive messages of the assistant are one turn
            blocks = (block for message in group for block in message.content)
            messages.append(joined_turn([_piece_of_turn(block) for block in blocks]))
        else:
            messages += (one for message in group for one in _split_results(message, tools))
    if len(messages) > MAX_MESSAGES + 1:
        raise ApiError(f"messages has more than {MAX_MESSAGES} messages and results.", "messages")
    ending = _ending(messages)
    return Conversation(
        messages,
        tools.offered() if body.tool_choice.type != "none" else (),
        template_variables=body.chat_template_kwargs,
        reasoning_effort=_effort(body),
        ending=ending,
    )


def to_tool_choice(choice: schemas.ToolChoice) -> ToolChoice:
    if choice.type != "tool":
        return ToolChoice(choice.type == "any", is_parallel=not choice.disable_parallel_tool_use)
    if choice.name is None:
        name = "tool_choice.name"
        raise ApiError(f"{name} is required.", name, code="missing_required_parameter")
    return ToolChoice.one_call_of(choice.name)


class _Tools:
    """A deferred tool is offered once a result has referred to it.

    It is described in that result. In the list of tools, it would change the prompt's start and
    lose the whole conversation from the prefix cache.
    """

    def __init__(self, body: CountTokensBody) -> None:
        self._declared = [_definition(tool) for tool in body.tools]
        self._by_name = {tool.name: tool for tool in self._declared}
        self._named, self._loaded = body.tool_choice.name, set[str]()
        if self._declared and not any(tool.is_listed for tool in self._declared):
            raise ApiError("tools needs one tool without defer_loading.", "tools")

    def load(self, name: str) -> str:
        """The tool's description the first time, and then its name."""
        if name not in self._by_name:
            message = f"A tool_reference names {name[:128]!r}, which is not in tools."
            raise ApiError(message, "messages")
        if name in self._loaded:
            return name
        self._loaded.add(name)
        return described(self._by_name[name])

    def offered(self) -> list[ToolDefinition]:
        """One that `tool_choice` names is listed, if no result has described it."""
        tools = []
        for tool in self._declared:
            if tool.is_listed or tool.name in self._loaded:
                tools.append(tool)
            elif tool.name == self._named:
                tools.append(tool._replace(is_listed=True))
        check_tool_count(tools)
        return tools


def _definition(tool: schemas.Tool) -> ToolDefinition:
    description = tool.description
    if tool.input_examples:
        examples = json.dumps(tool.input_examples, ensure_ascii=False)
        description = f"{description or ''}\n\nExamples of its input: {examples}".lstrip()
    definition = function_tool(tool.name, description, tool.input_schema, tool.strict)
    return definition._replace(is_listed=not tool.defer_loading)


def _check_blocks(message: schemas.Message, index: int) -> None:
    for number, block in enumerate(message.content):
        if not isinstance(block, _BLOCKS_OF_ROLE[message.role]):
            name = f"messages[{index}].content[{number}]"
            raise ApiError(f"{name}: a {message.role} message can't hold this type of block.", name)


def _piece_of_turn(block: Block) -> Message:
    if isinstance(block, schemas.ToolUse):
        return Message("assistant", tool_calls=[ToolCall(block.id, block.name, block.input)])
    if isinstance(block, schemas.Thinking):
        return Message("assistant", reasoning=block.thinking or decode_thinking(block.signature))
    assert isinstance(block, schemas.Text)
    return Message("assistant", block.text)


def _split_results(message: schemas.Message, tools: _Tools) -> Iterator[Message]:
    """A message for each result, and then one for the text. A system message stays in its place."""
    results = [one for one in message.content if isinstance(one, schemas.ToolResult)]
    for result in results:
        text = "\n".join(
            one.text if isinstance(one, schemas.Text) else tools.load(one.tool_name)
            for one in result.content
        )
        text = f"Error: {text}" if result.is_error else text
        yield Message("tool", text, tool_call_id=result.tool_use_id)
    texts = [one.text for one in message.content if isinstance(one, schemas.Text)]
    if texts or not results:
        yield Message(message.role, "\n".join(texts))


def _ending(messages: list[Message]) -> Ending:
    """A last message of the assistant is continued. An empty one is removed from `messages`."""
    if (last := messages[-1]).role != "assistant":
        return "new_turn"
    if last.tool_calls:
        message = "messages ends with a tool_use. Follow it with a tool_result in a user message."
        raise ApiError(message, "messages")
    if last.content:
        return "continued"
    if last.reasoning or len(messages) == 1:
        raise ApiError("messages ends with the assistant, and has no text to continue.", "messages")
    messages.pop()
    return "new_turn"


def _effort(body: CountTokensBody) -> ReasoningEffort | None:
    """It is optional, because Claude Code sends both fields whatever the model."""
    level = body.output_config.effort
    if body.thinking:
        level = "none" if body.thinking.type == "disabled" else level or "medium"
    return ReasoningEffort(level, "thinking", is_optional=True) if level else None
