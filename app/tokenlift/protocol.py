"""The plain data that crosses a process boundary."""

import math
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


@dataclass(frozen=True)
class Request:
    """All that a Decoder needs to start a request, or to take it up after `output`."""

    id: str
    prompt: Sequence[int]
    sampling: Sampling
    output: Sequence[int] = ()
    tenant: Tenant = field(default_factory=Tenant)
    may_degrade: bool = False
    num_followers: int = 0  # choices of its reply that join the queue once it has a place
    is_admitted: bool = False  # its reply has begun, so it waits for a place however long
    priority: int = 0  # as granted: the tenant's, or what waiting has raised it to
    is_alone: bool = False  # it is suspected of killing Decoders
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


# An evicted request goes back to the Scheduler's queue: it gave way to a higher priority, or it
# had no place while another Decoder had one. The last token of a complete one is printed: it ends
# the grammar. A stop token is not.
Finish = Literal["stop", "complete", "length", "content_filter", "error", "evicted"]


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
    num_accepted: int = 0  # of its drafts: they are its first tokens
    num_rejected: int = 0
    beams: Sequence["Progress"] = ()  # the whole replies that a search has found, the best first
    prefill_s: float = 0.0  # sent with the first token
    numerics: str = ""  # and so is this: the Decoder's device and kernels, as far as bits differ
    notice: str = ""  # for a request that wants them, and then in place of all else


HEARTBEAT_S = 0.5
LANES_S = 30.0  # how far back the console looks

Cell = tuple[str, tuple[str, ...], float]  # a series, its labels' values, and a bucket's edge


class Page(NamedTuple):
    """All that one process has counted since `begun_at`."""

    source: str
    model: str
    begun_at: float
    version: int
    cells: Mapping[Cell, float]
    archived: tuple[str, ...] = ()  # the sources whose pages this one replaces


class Lane(NamedTuple):
    """A request's stay in a Decoder. Times are in seconds ago, and None if yet to come."""

    tenant: str
    num_prompt_tokens: int
    num_output_tokens: int
    sent_s: float
    place: int | None = None
    started_s: float | None = None
    first_token_s: float | None = None
    ended_s: float | None = None


class Mail(NamedTuple):
    """From a Decoder to an Ingress: one a step, and one each heartbeat."""

    progress: list[Progress]
    open_requests: list[str] | None = None  # with a heartbeat: all that it holds of that Ingress's
    page: Page | None = None  # with a heartbeat, if it has changed


class Build(NamedTuple):
    """Old and new replicas meet during a redeploy. A request runs only on its Ingress's weights."""

    weights: str = ""
    made_at: float = 0.0
    max_context: float = math.inf


@dataclass(frozen=True)
class Ticket:
    """What the Scheduler knows of one request."""

    request_id: str
    num_tokens: int
    min_new_tokens: int = 1
    max_new_tokens: int = 1
    prefix: tuple[int, ...] = ()  # a hash for each leading block of its tokens
    tenant: Tenant = field(default_factory=Tenant)
    build: Build = field(default_factory=Build)
    may_degrade: bool = False
    num_followers: int = 0
    is_admitted: bool = False
    is_resumed: bool = False  # it has had a grant, and has paid for its prompt
    is_alone: bool = False
    waited_s: float = 0.0  # at a Scheduler that was lost
    suspect: str | None = None  # a Decoder that has just failed it
    beam_width: int = 0

    @property
    def num_places(self) -> int:
        return max(1, self.beam_width)


class Grant(NamedTuple):
    request_id: str
    decoder_id: str
    priority: int
    is_degraded: bool


class Group(NamedTuple):
    """A Decoder's requests of one tenant and priority."""

    tenant: str
    priority: int
    num_requests: int
    num_tokens: int = 0
    unread_prompts_s: tuple[float, ...] = ()  # the time that each prompt still needs


class Totals(NamedTuple):
    """What a Decoder has done for one tenant since it started."""

    num_output_tokens: int = 0
    num_ended: int = 0
    num_tokens_of_ended: int = 0


@dataclass(frozen=True)
class Load:
    """What the Scheduler knows of one Decoder's batch."""

    num_places: int
    groups: tuple[Group, ...]
    totals: Mapping[str, Totals]
    num_cache_tokens: int
    num_free_tokens: int  # of cache, after the requests that wait for some
    one_row_s: float  # a step that decodes one request
    full_step_s: float  # and one with every place taken
    row_s: float  # what each decoding request adds to a full step
    prompt_token_s: float
    step_s: float  # the time that a step with prompt tokens aims at
    is_exclusive: bool = False  # it holds a request that must run alone
    num_waiting: int = 0  # of its requests, those without a place

    @property
    def num_requests(self) -> int:
        return sum(group.num_requests for group in self.groups)


class Memory(NamedTuple):
    used: int = 0
    size: int = 0


@dataclass(frozen=True)
class Report:
    decoder_id: str
    load: Load
    arrived: tuple[str, ...] = ()  # requests that the load counts, and no earlier report did
    utilization: float = 0.0
    work_share: float = 0.0  # of the time, spent on tokens and not on reading the weights
    build: Build = field(default_factory=Build)
    held: tuple[str, ...] = ()  # requests that it has, and that no load counts until a step ends
    fallbacks: tuple[str, ...] = ()  # its kernels that failed the check at start-up
    hardware: str = ""
    power_limit_w: float | None = None
    memory: Memory = field(default_factory=Memory)


class Waiting(NamedTuple):
    """One tenant's part of the queue."""

    tenant: str
    size: int
    num_capped: int  # held by the tenant's own limits
    waits_s: tuple[float, ...]  # of the first few


class Census(NamedTuple):
    """What the Scheduler knows of the whole server."""

    num_waiting: int
    reports: tuple[Report, ...]
    lines: tuple[Waiting, ...] = ()
    tripped: tuple[str, ...] = ()  # Decoders, by their breakers
    num_ingresses: int = 0
    pages: Sequence[Page] = ()  # that the one who asks lacks
    versions: Mapping[str, int] = {}  # of the Scheduler's pages


class Refused(Exception):
    """The Scheduler has no place for a request. The message is meant for the client."""

    def __init__(self, message: str, retry_after_s: int = 1, is_for_backlog: bool = False) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s
        self.is_for_backlog = is_for_backlog  # so the tenant's next request would fare no better


class Unavailable(Exception):
    """No Decoder could run a request to its end. The message is meant for the client."""
