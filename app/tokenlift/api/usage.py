"""The token counts of a reply."""

from tokenlift.api.choice import Delta
from tokenlift.api.formats import Json
from tokenlift.api.jobs import Job
from tokenlift.telemetry.request_stats import RequestStats, TokenCounts


class Usage:
    def __init__(self, job: Job) -> None:
        self._n = job.body.n
        self._prompt_lengths = [len(request.prompt) for request in job.requests[:: self._n]]
        self._num_prompt_tokens = sum(self._prompt_lengths)
        self._num_output_tokens = self._num_accepted = self._num_rejected = 0
        self._cached_by_prompt: dict[int, int] = {}

    def count(self, delta: Delta) -> None:
        self._num_output_tokens += delta.num_tokens
        self._num_accepted += delta.num_accepted
        self._num_rejected += delta.num_rejected
        if delta.is_first:
            # A prompt is charged once, so what its choices take from each other is no saving.
            prompt, cached = delta.index // self._n, delta.num_cached_tokens
            self._cached_by_prompt[prompt] = min(cached, self._cached_by_prompt.get(prompt, cached))

    def enter_in(self, receipt: RequestStats) -> None:
        receipt.longest_prompt = max(self._prompt_lengths)
        receipt.tokens = TokenCounts(
            sum(self._prompt_lengths[prompt] for prompt in self._cached_by_prompt),
            sum(self._cached_by_prompt.values()),
            self._num_output_tokens,
            self._num_accepted,
            self._num_rejected,
        )

    def to_json(self) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_output_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_by_prompt.values())},
            "draft_tokens_details": {
                "accepted_tokens": self._num_accepted,
                "rejected_tokens": self._num_rejected,
            },
        }
