"""Turns what all dialects' bodies have in common into parts of a neutral request."""

import json
from collections.abc import Sized
from typing import Any

from tokenlift.api.body import check_json
from tokenlift.api.dialects.fields import MAX_TOOLS, SamplingBody, without_nulls
from tokenlift.api.errors import ApiError
from tokenlift.frontend.prepare import NO_PENALTIES
from tokenlift.frontend.request import (
    Conversation,
    GenerationRequest,
    Prompts,
    SamplingParams,
    Stops,
    ToolDefinition,
)
from tokenlift.protocol.request import Ban

ANY_OBJECT = {"type": "object"}


def shared_request(body: SamplingBody, given: Prompts | Conversation) -> GenerationRequest:
    keeps_stop = body.include_stop_str_in_output or body.no_stop_trim
    return GenerationRequest(
        given,
        min_tokens=body.min_tokens,
        sampling=_sampling(body),
        stops=Stops(body.stop, body.stop_token_ids, body.ignore_eos, keeps_stop),
        ban=Ban(tuple(body.bad_words), body.bad_words_whole) if body.bad_words else None,
        skips_special_tokens=body.skip_special_tokens,
        cache_salt=body.cache_salt,
        is_streamed=body.stream,
    )


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any] | None, is_strict: bool
) -> ToolDefinition:
    """The template gets it as Chat Completions spells it, so every dialect gives one prompt."""
    given = {"name": name, "description": description, "parameters": parameters}
    function = without_nulls({**given, "strict": is_strict or None})
    return ToolDefinition(name, parameters, is_strict, {"type": "function", "function": function})


def described(tool: ToolDefinition) -> str:
    """How a message shows a tool that the template doesn't list."""
    return json.dumps(tool.template_spec["function"], ensure_ascii=False)


def check_tool_count(tools: Sized) -> None:
    if len(tools) > MAX_TOOLS:
        raise ApiError(f"tools offers more than {MAX_TOOLS} tools.", "tools")


def parsed_arguments(text: str, path: tuple[str | int, ...]) -> Any:
    """OpenAI's clients send a call's arguments as JSON text, and templates take an object."""
    try:
        arguments = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError):
        return text
    check_json(arguments, path)
    return arguments


def _sampling(body: SamplingBody) -> SamplingParams:
    if body.repeat_last_n not in (-1, 0) and any(
        getattr(body, name) not in (None, off) for name, off in NO_PENALTIES.items()
    ):
        message = "repeat_last_n is not supported: the penalties look at the whole text. Use -1."
        raise ApiError(message, "repeat_last_n", code="unsupported_parameter")
    return SamplingParams(
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        disables_penalties=body.repeat_last_n == 0,
        seed=body.seed,
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
    )
