"""One tenant's waiting requests, and the account of what it has been served."""

from collections import OrderedDict
from dataclasses import dataclass

from tokenlift.protocol.request import Tenant
from tokenlift.protocol.scheduling import Ticket

_FIRST_GUESS_TOKENS = 128  # a reply's length, until some have ended
_NUM_REMEMBERED = 32  # replies, in the moving average of their length


@dataclass(eq=False)
class Entry:
    ticket: Ticket
    arrived_at: float
    # Both are guesses, made as it arrives.
    num_uncached_tokens: int
    num_new_tokens: int
    waited_s: float  # for a place
    counted_at: float  # both waits are counted up to then
    stranded_s: float = 0.0  # for a Decoder
    is_stranded: bool = False

    def count_wait(self, until: float) -> None:
        elapsed_s = max(0.0, until - self.counted_at)
        self.counted_at += elapsed_s
        if self.is_stranded:
            self.stranded_s += elapsed_s
        else:
            self.waited_s += elapsed_s


class Line:
    def __init__(self, tenant: Tenant, now: float) -> None:
        self.tenant = tenant
        self.entries: OrderedDict[str, Entry] = OrderedDict()
        self.num_tokens = self.num_uncached_tokens = self.num_new_tokens = 0  # of all entries
        self.size = 0  # its entries, and the choices that will follow them
        self.num_running = 0
        self.started_at = now  # its last request
        self.counter = 0.0  # tokens served, over the weight
        self._allowance = float(tenant.tokens_per_minute or 0)
        self._refilled_at = now
        self._mean_length = float(_FIRST_GUESS_TOKENS)
        self._last_length = 0.0  # expected of the last request granted

    def expected_length(self, ticket: Ticket) -> int:
        return min(max(round(self._mean_length), ticket.min_new_tokens), ticket.max_new_tokens)

    def add(self, entry: Entry) -> None:
        self.entries[entry.ticket.request_id] = entry
        self.entries.move_to_end(entry.ticket.request_id, last=not entry.ticket.is_resumed)
        self._count(entry, 1)

    def remove(self, request_id: str) -> None:
        self._count(self.entries.pop(request_id), -1)

    def start(self, entry: Entry, now: float) -> None:
        self.num_running += entry.ticket.num_rows
        self.started_at = now
        self._last_length = entry.num_new_tokens
        if not entry.ticket.is_resumed:
            self.charge(entry.ticket.num_tokens)

    def charge(self, num_tokens: int) -> None:
        self.counter += num_tokens / self.tenant.weight
        if self.tenant.tokens_per_minute:
            self._allowance -= num_tokens

    def learn(self, num_ended: int, num_tokens: int) -> None:
        share = min(1.0, num_ended / _NUM_REMEMBERED)
        self._mean_length += share * (num_tokens / num_ended - self._mean_length)

    def refill(self, now: float) -> None:
        limit = self.tenant.tokens_per_minute or 0
        self._allowance = min(limit, self._allowance + (now - self._refilled_at) * limit / 60)
        self._refilled_at = now

    @property
    def claim(self) -> float:
        """The lowest goes first. Tokens to come count, or one tenant would take a whole batch."""
        return self.counter + self._num_tokens_to_come / self.tenant.weight

    def seconds_to_afford(self, num_tokens: int) -> float:
        """The time until its tokens a minute cover these, and those of its running requests."""
        if not self.tenant.tokens_per_minute:
            return 0.0
        missing = num_tokens + self._num_tokens_to_come - self._allowance
        return max(0.0, missing) * 60 / self.tenant.tokens_per_minute

    def may_start(self, entry: Entry) -> bool:
        is_affordable = entry.ticket.is_resumed or not self.seconds_to_afford(0)
        return is_affordable and self._num_allowed > 0

    @property
    def depth(self) -> int:
        """The requests that wait for room, and not for the tenant's own caps."""
        return 0 if self.seconds_to_afford(0) else self._num_allowed

    def _count(self, entry: Entry, sign: int) -> None:
        num_new_tokens = entry.num_new_tokens * entry.ticket.num_rows
        self.num_tokens += sign * (entry.ticket.num_tokens + num_new_tokens)
        self.num_uncached_tokens += sign * entry.num_uncached_tokens
        self.num_new_tokens += sign * num_new_tokens * (1 + entry.ticket.num_followers)
        self.size += sign * (1 + entry.ticket.num_followers)

    @property
    def _num_allowed(self) -> int:
        cap, count = self.tenant.max_concurrent, len(self.entries)
        return count if cap is None else min(count, max(0, cap - self.num_running))

    @property
    def _num_tokens_to_come(self) -> float:
        return self.num_running * self._last_length / 2
