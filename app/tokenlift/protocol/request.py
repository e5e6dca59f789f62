"""A request as a Decoder gets it, and the progress that comes back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class Sampling:
    """How one request's tokens are chosen, and when it ends."""

    max_tokens: int
    min_tokens: int = 0
    stop_tokens: tuple[int, ...] = ()
    seed: int = 0
    choice: int = 0  # tells apart the choices that share a seed
    temperature: float = 0.0  # 0: greedy
    top_k: int = 0  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    num_logprobs: int | None = None  # alternatives to report beside each token's own logprob
    score_prompt: bool = False  # report logprobs for the prompt too

    @property
    def least_tokens(self) -> int:
        """The engine won't end the output before it is this long, unless a constraint does."""
        return self.min_tokens if self.stop_tokens else self.max_tokens


class Tenant(NamedTuple):
    """Whose a request is, and on what terms. Different tenants share no cache pages."""

    name: str = ""
    weight: float = 1.0
    priority: int = 0
    max_wait_s: float = 60.0
    max_concurrent: int | None = None
    tokens_per_minute: int | None = None
    is_breaker_exempt: bool = False
    is_operator: bool = False  # it may see the other tenants' figures


class Ban(NamedTuple):
    phrases: tuple[str, ...]
    whole_words: bool = False


class Search(NamedTuple):
    width: int
    length_penalty: float = 1.0


class Quarantine(NamedTuple):
    """The terms of a request that may be killing Decoders. It runs only beside other suspects."""

    batch_limit: int  # the most requests in its Decoder
    cleared_at: int  # the length of output at which its quarantine ends


@dataclass(frozen=True)
class Request:
    """All that a Decoder needs to start a request, or to take it up after `output`."""

    id: str
    prompt: Sequence[int]
    sampling: Sampling
    output: Sequence[int] = ()
    tenant: Tenant = field(default_factory=Tenant)
    may_degrade: bool = False
    num_followers: int = 0  # choices of its reply that join the queue once it has a grant
    is_admitted: bool = False  # its reply has begun, so it waits for a grant however long
    priority: int = 0  # as granted: the tenant's, or what waiting has raised it to
    quarantine: Quarantine | None = None
    ban: Ban | None = None  # beside the operator's, which each Decoder has
    banned_tokens: tuple[tuple[int, ...], ...] = ()  # no such run of tokens is completed
    cache_salt: str = ""
    grammar: str = ""  # in llguidance's form
    search: Search | None = None  # a beam search has no output until it ends
    wants_notices: bool = False  # of how far it has come, until its first token
    waited_s: float = 0.0  # for its grant

    @property
    def cache_scope(self) -> str:
        """Only requests of one scope share cache pages."""
        return f"{self.tenant.name}\0{self.cache_salt}" if self.cache_salt else self.tenant.name


class Logprobs(NamedTuple):
    """The model's own distribution at one position, before temperature and filters."""

    chosen: float
    top: list[tuple[int, float]]


# A requeued request goes back to the Scheduler's queue: a higher priority preempted it, it had no
# batch row while another Decoder had one, or a lexer that it shared failed. A complete reply has
# ended its grammar, and its last token is printed. A stop token is not printed.
Finish = Literal["stop", "complete", "length", "content_filter", "error", "requeued"]


class Progress(NamedTuple):
    """What one step did for one request."""

    request_id: str
    tokens: Sequence[int]
    finish: Finish | None = None
    logprobs: Sequence[Logprobs] = ()
    # Sent with the first token: one for each prompt token but the first.
    prompt_logprobs: Sequence[Logprobs] = ()
    num_cached_tokens: int = 0
    error: str = ""
    is_grammars_fault: bool = False  # the error is the client's to mend, and not the server's
    num_accepted: int = 0  # of its drafts: they are its first tokens
    num_rejected: int = 0
    beams: Sequence["Progress"] = ()  # the whole replies that a search has found, the best first
    prefill_s: float = 0.0  # sent with the first token
    numerics: str = ""  # and so is this: the Decoder's device and kernels, as far as bits differ
    notice: str = ""  # for a request that wants them, and then in place of all else
    offset: int = 0  # of `tokens` in the request's output
