"""Writes what Chat Completions and Completions replies share: the envelope around the choices."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from json.encoder import encode_basestring_ascii
from typing import ClassVar

from tokenlift.api.dialects.base import Json, ReplyWriter, to_json
from tokenlift.api.dialects.schemas import GenerationBody
from tokenlift.api.errors import ApiError, openai_error
from tokenlift.api.sse import comment_frame, data_frame
from tokenlift.frontend.events import (
    Admitted,
    Delta,
    Event,
    Finished,
    Notice,
    ScoredToken,
    Started,
    Usage,
)
from tokenlift.frontend.served import ServedModel

_GAP = "\0"  # stands in for a part of some JSON, which never holds this character as it is
_DONE = data_frame("[DONE]")


class OpenAIWriter(ReplyWriter):
    """A subclass writes the choices."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: GenerationBody, model: ServedModel, has_logprobs: bool) -> None:
        self.id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self.is_streamed = body.stream
        self._vocabulary, self._has_logprobs = model.vocabulary, has_logprobs
        self._has_usage_chunk = body.stream_options.include_usage
        self._no_usage = ',"usage":null' if self._has_usage_chunk else ""
        head = {
            "id": self.id,
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model.names[0],
        }
        self._head = to_json(head).removesuffix("}")  # encoded once, for all chunks
        self._around_text: dict[int, tuple[str, ...]] = {}  # by choice
        # For a whole reply: the choices so far, by index, and the JSON of those that have ended.
        self._unfinished: dict[int, Delta] = {}
        self._choices: dict[int, str] = {}
        self._finished: Finished | None = None

    def frames(self, events: list[Event]) -> str:
        frames, choice, usage = [], "", None
        for event in events:
            if isinstance(event, Delta):
                has_more = event.reasoning or event.calls or event.usage or self._has_logprobs
                if not (has_more or event.is_first or event.finish):
                    frames.append(self._text_frame(event))
                    continue
                usage = event.usage
                for choice in self.streamed_choices(event):
                    frames.append(data_frame(self._envelope(choice, usage)))
            elif isinstance(event, Notice):
                frames.append(comment_frame(event.text))
            elif isinstance(event, Finished):
                # The timings go in the last choice's chunk, since a usage chunk is optional.
                frames[-1] = data_frame(self._envelope(choice, usage, event.timings))
                if self._has_usage_chunk:
                    frames.append(data_frame(self._envelope("", event.usage, event.timings)))
                frames.append(_DONE)
            else:
                self._extend_head(event)
        return "".join(frames)

    def error_frames(self, error: ApiError) -> str:
        return data_frame(openai_error(error)) + _DONE

    def add(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Delta):
                if (so_far := self._unfinished.setdefault(event.index, event)) is not event:
                    so_far.extend(event)
                if event.finish:
                    del self._unfinished[event.index]
                    self._choices[event.index] = self.whole_choice(so_far)
            elif isinstance(event, Finished):
                self._finished = event
            else:
                self._extend_head(event)

    def body(self) -> Iterator[str]:
        assert self._finished
        before, _, after = self._envelope(_GAP, *self._finished).partition(_GAP)
        yield before
        for index in range(len(self._choices)):
            yield "," * bool(index) + self._choices.pop(index)
        yield after

    @abstractmethod
    def whole_choice(self, delta: Delta) -> str: ...

    def streamed_choices(self, delta: Delta) -> list[str]:
        """One choice for each chunk that the delta becomes."""
        return [self.whole_choice(delta)]

    @abstractmethod
    def _logprobs(self, scored: Sequence[ScoredToken]) -> Json: ...

    def _choice(self, delta: Delta, /, **text: object) -> str:
        logprobs = self._logprobs(delta.scored) if self._has_logprobs else None
        return to_json(
            {"index": delta.index, **text, "logprobs": logprobs, "finish_reason": delta.finish}
        )

    def _text_frame(self, delta: Delta) -> str:
        """Most frames differ only in their text, so what surrounds it is encoded once."""
        if not (around := self._around_text.get(delta.index)):
            (choice,) = self.streamed_choices(Delta(delta.index, text=_GAP))
            frame = data_frame(self._envelope(choice, None))
            around = self._around_text[delta.index] = frame.rpartition(to_json(_GAP))[::2]
        return f"{around[0]}{encode_basestring_ascii(delta.text)}{around[1]}"

    def _extend_head(self, event: Event) -> None:
        if isinstance(event, Admitted) and event.degradation:
            self._head += f',"degraded":{to_json(event.degradation)}'
        elif isinstance(event, Started):
            self._head += f',"system_fingerprint":{to_json(event.fingerprint)}'

    def _envelope(self, choices: str, usage: Usage | None, timings: Json | None = None) -> str:
        tail = f',"usage":{to_json(_usage_fields(usage))}' if usage else self._no_usage
        tail += f',"timings":{to_json(timings)}' if timings else ""
        return f'{self._head},"choices":[{choices}]{tail}}}'


def _usage_fields(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.num_prompt_tokens,
        "completion_tokens": usage.num_output_tokens,
        "total_tokens": usage.num_prompt_tokens + usage.num_output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.num_cached_tokens},
        "draft_tokens_details": {
            "accepted_tokens": usage.num_accepted_drafts,
            "rejected_tokens": usage.num_rejected_drafts,
        },
    }
