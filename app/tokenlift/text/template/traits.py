"""What a chat template takes and shows. The defaults are those of one that follows OpenAI's API."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]
Variables = Mapping[str, Any]


@dataclass(frozen=True)
class Traits:
    tools_variable: str | None = "tools"  # None if it shows no tools
    takes_tools_as_text: bool = False
    shows_documents: bool = True
    shows_whole_documents: bool = True  # if not, it shows only a document's `text`

    knows_developer: bool = True
    takes_system: bool = True  # it shows a first system message, whatever follows
    needs_alternation: bool = False

    thinking_on: Variables = field(default_factory=dict)  # both are empty if it has no switch
    thinking_off: Variables = field(default_factory=dict)
    reasoning_field: str | None = "reasoning_content"
    needs_reasoning: bool = False  # in each of the assistant's messages
    closes_thoughts: bool = False  # it writes an empty thought into each assistant's message

    shows_calls: bool = True
    content_of_calls: Literal["as_sent", "empty", "null"] = "as_sent"  # when there is no text
    takes_arguments_as_text: bool = False
    call_ids: Literal["as_sent", "nine_characters", "name_and_index"] = "as_sent"
    shows_parallel_calls: bool = True
    shows_text_beside_calls: bool = True
    takes_text_beside_reasoning: bool = True  # in a message with calls
    shows_results: bool = True
    needs_result_names: bool = False
