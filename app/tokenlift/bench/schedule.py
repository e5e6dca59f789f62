"""The requests of a workload, drawn from its seed. The benchmark and the planner both play them."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tokenlift.bench.trace import Row, read_trace
from tokenlift.bench.workload import Sender, Workload
from tokenlift.protocol.errors import SetupError

_ANY = Row(None, None, None, None, None, None)
_REQUESTS_A_USER, _OPEN_LOOP_REQUESTS = 4, 100


class Call(NamedTuple):
    """One request to send."""

    prompt_tokens: int  # after the shared prefix
    output_tokens: int
    seed: int = 0  # of its words
    at_s: float | None = None  # when to send it; None for as soon as a user is free
    prefix: int | None = None  # the index of its shared prefix
    tenant: str = ""
    label: str = ""
    text: str | None = None  # in place of random words


class Schedule:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self._rows = read_trace(Path(workload.trace).expanduser()) if workload.trace else []
        self._senders = {sender.name: sender for sender in workload.tenants}
        self.is_replayed = bool(self._rows and self._rows[0].time_s is not None)
        self.is_replayed &= not (workload.rate or workload.concurrency)
        self.num_users = None if self.is_replayed or workload.rate else workload.concurrency or 1
        self.has_texts = any(row.prompt for row in self._rows)
        unknown = {row.tenant for row in self._rows if row.tenant} - self._senders.keys()
        if self._senders and unknown:
            raise SetupError(f"The trace has the tenant {min(unknown)}, and the workload doesn't.")

    @property
    def num_calls(self) -> int | None:
        """None if the run is limited by its duration alone."""
        workload = self.workload
        if self.is_replayed or (self._rows and not (workload.requests or workload.duration_s)):
            return min(len(self._rows), workload.requests or len(self._rows))
        if workload.requests or workload.duration_s:
            return workload.requests
        return _REQUESTS_A_USER * self.num_users if self.num_users else _OPEN_LOOP_REQUESTS

    @property
    def load(self) -> tuple[str, float]:
        """The key that raises the load, and its value."""
        if self.num_users:
            return "concurrency", self.num_users
        return (
            ("rate", self.workload.rate) if self.workload.rate else ("speed", self.workload.speed)
        )

    def at_load(self, value: float, duration_s: float | None = None) -> "Schedule":
        changes = {self.load[0]: round(value) if self.num_users else value}
        lasting = {"duration_s": duration_s, "requests": None} if duration_s else {}
        return Schedule(self.workload.model_copy(update=changes | lasting))

    def __iter__(self) -> Iterator[Call]:
        """The lengths don't depend on the arrivals, so that loads can be compared."""
        workload = self.workload
        rng, arrival_rng = random.Random(workload.seed), random.Random(f"arrivals {workload.seed}")
        at_s = None
        rows = itertools.islice(itertools.cycle(self._rows or [_ANY]), self.num_calls)
        for index, row in enumerate(rows):
            if self.is_replayed:
                at_s = (row.time_s or 0) / workload.speed
            elif workload.rate and index % workload.burst == 0:
                gap_s = arrival_rng.expovariate(workload.rate / workload.burst)
                at_s = 0.0 if at_s is None else at_s + gap_s
            if at_s and workload.duration_s and at_s >= workload.duration_s:
                return
            yield self._call(row, at_s, rng)

    def primers(self) -> list[Call]:
        """What warms the cache: each tenant's shared prefixes or, without any, every prompt."""
        if self.workload.cache == "cold":
            return []
        if self.workload.prefix_tokens:
            calls = itertools.islice(self, self.num_calls or 10_000)
            shared = sorted({(call.tenant, call.prefix or 0) for call in calls})
            return [Call(1, 1, -1, prefix=prefix, tenant=tenant) for tenant, prefix in shared]
        if self.num_users and not self.num_calls:
            raise SetupError("A warm cache needs prefix_tokens, or a number of requests.")
        return [call._replace(output_tokens=1, at_s=None) for call in self]

    def _call(self, row: Row, at_s: float | None, rng: random.Random) -> Call:
        workload, sender = self.workload, self._sender(row, rng)
        prompt = (sender and sender.prompt_tokens) or workload.prompt_tokens
        output = (sender and sender.output_tokens) or workload.output_tokens
        return Call(
            row.prompt_tokens or (len(row.prompt) // 4 + 1 if row.prompt else prompt.draw(rng)),
            row.output_tokens or output.draw(rng),
            rng.getrandbits(48),
            at_s,
            rng.randrange(workload.prefixes) if workload.prefix_tokens else None,
            sender.name if sender else row.tenant or "",
            row.label or "",
            row.prompt,
        )

    def _sender(self, row: Row, rng: random.Random) -> Sender | None:
        if row.tenant or not (senders := self.workload.tenants):
            return self._senders.get(row.tenant or "")
        return rng.choices(senders, [sender.share for sender in senders])[0]
