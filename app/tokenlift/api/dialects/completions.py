"""OpenAI's Completions."""

from collections.abc import Sequence
from dataclasses import replace

from tokenlift.api.dialects.base import Context, Dialect, Json
from tokenlift.api.dialects.openai_reply import OpenAIWriter
from tokenlift.api.dialects.openai_request import choices_request
from tokenlift.api.dialects.schemas import MAX_CHOICES, CompletionBody
from tokenlift.api.errors import ApiError
from tokenlift.frontend.events import Delta, ScoredToken
from tokenlift.frontend.request import GenerationRequest, Prompts
from tokenlift.frontend.served import ServedModel

_DEFAULT_MAX_TOKENS = 16  # OpenAI's default


def read(body: CompletionBody, context: Context) -> tuple[GenerationRequest, "CompletionWriter"]:
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise ApiError(f"The number of prompts times n must be at most {MAX_CHOICES}.", "n")
    if body.suffix and (body.echo or [type(prompt) for prompt in body.prompt] != [str]):
        raise ApiError("suffix needs one prompt, given as text, and no echo.", "suffix")
    limits = body.max_completion_tokens, body.max_tokens, max(_DEFAULT_MAX_TOKENS, body.min_tokens)
    prompts = Prompts(body.prompt, body.add_special_tokens, body.echo, body.suffix)
    request = replace(
        choices_request(body, prompts),
        max_tokens=next(limit for limit in limits if limit is not None),
        num_logprobs=body.logprobs,
    )
    return request, CompletionWriter(body, context.model)


class CompletionWriter(OpenAIWriter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, model: ServedModel) -> None:
        super().__init__(body, model, has_logprobs=body.logprobs is not None)

    def whole_choice(self, delta: Delta) -> str:
        return self._choice(delta, text=delta.text)

    def _logprobs(self, scored: Sequence[ScoredToken]) -> Json:
        return {
            "tokens": [self._vocabulary.name_of(entry.token) for entry in scored],
            "token_logprobs": [entry.logprobs and entry.logprobs.chosen for entry in scored],
            "top_logprobs": [self._top(entry) for entry in scored],
            "text_offset": [entry.text_offset for entry in scored],
        }

    def _top(self, entry: ScoredToken) -> dict[str, float] | None:
        if entry.logprobs is None:
            return None
        top: dict[str, float] = {}
        # The chosen token is always listed. Of two tokens with one name, the likelier stays.
        for token, logprob in [*entry.logprobs.top, (entry.token, entry.logprobs.chosen)]:
            top.setdefault(self._vocabulary.name_of(token), logprob)
        return top


COMPLETIONS = Dialect(
    "/v1/completions",
    "Continue one or more prompts, as OpenAI's Completions does.",
    CompletionBody,
    read,
)
