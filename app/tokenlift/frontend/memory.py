"""The budget for what requests keep in an Ingress's memory: bodies, prompts and replies.

A tenant may hold only a multiple of what is still free. So one tenant can use most of the budget
but never all of it, and several that want more tend to equal shares as their requests end. Small
requests have a higher multiple, so they find room beside their own tenant's large ones too. A
tenant that holds little has the highest, so no single other tenant can shut out its largest body.
"""

from collections import Counter
from typing import Self

from tokenlift.frontend.errors import RequestError
from tokenlift.protocol.errors import Refused

SMALL_BYTES = 256 << 10
BYTES_PER_TOKEN = 4  # of a prompt. A byte of text makes one token at the most.
_LARGE_MULTIPLE, _SMALL_MULTIPLE, _NEWCOMER_MULTIPLE = 2, 6, 8


class MemoryBudget:
    """For the event loop alone."""

    def __init__(self, num_bytes: int) -> None:
        self._num_bytes = self.num_free_bytes = num_bytes
        self._held = Counter[str]()

    def change(self, tenant: str, old_bytes: int, new_bytes: int) -> None:
        """Raises Refused if there is no room now, and RequestError if there never would be."""
        held = self._held[tenant] + new_bytes - old_bytes
        free = self.num_free_bytes - new_bytes + old_bytes
        multiple = _SMALL_MULTIPLE if new_bytes <= SMALL_BYTES else _LARGE_MULTIPLE
        if held <= self._num_bytes // _NEWCOMER_MULTIPLE:
            multiple = _NEWCOMER_MULTIPLE
        if new_bytes > old_bytes and held > multiple * free:
            raise self._refusal(new_bytes, multiple)
        self._held[tenant], self.num_free_bytes = held, free

    def _refusal(self, num_bytes: int, multiple: int) -> Exception:
        if num_bytes <= multiple * (self._num_bytes - num_bytes):
            return Refused("Large requests fill the server's memory (limits.max_memory_bytes).")
        return RequestError(
            f"The request and its reply need {num_bytes >> 20} MiB or more, which "
            f"limits.max_memory_bytes ({self._num_bytes}) has no room for. Ask for fewer prompts, "
            "choices or logprobs at a time, or stream the reply and read it as it comes."
        )


class Claim:
    """One request's part of the budget, which is given back when the `with` block ends."""

    def __init__(self, budget: MemoryBudget, tenant: str) -> None:
        self._budget, self._tenant, self._num_bytes = budget, tenant, 0
        self.num_kept_bytes = 0  # held until the request ends, and added to each later size

    def resize(self, num_bytes: int) -> None:
        num_bytes += self.num_kept_bytes
        self._budget.change(self._tenant, self._num_bytes, num_bytes)
        self._num_bytes = num_bytes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._budget.change(self._tenant, self._num_bytes, 0)
        self._num_bytes = 0
