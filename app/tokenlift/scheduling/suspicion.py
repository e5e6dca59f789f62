"""Which request, if any, is to blame for a Decoder's death.

A request resumes exactly where it was, so one that kills a Decoder kills the next before it gets
any further. A death from outside doesn't repeat like that. So a request that has been through a
death is cleared by making progress, and becomes a suspect only if it meets another death first.
Suspects run in quarantine, in batches that halve at each death, until one has died alone.
"""

import math
from dataclasses import dataclass

from tokenlift.protocol.request import Quarantine

_MAX_EXCUSES = 2


@dataclass
class Suspicion:
    """One request's record."""

    is_guilty: bool = False
    _num_deaths: int = 0
    _num_excuses: int = 0
    _cleared_at: int = 0  # this many output tokens clear it
    _batch_limit: float = math.inf

    def is_cleared(self, num_output_tokens: int) -> bool:
        return num_output_tokens >= self._cleared_at

    def quarantine(self, num_output_tokens: int) -> Quarantine | None:
        if self.is_cleared(num_output_tokens) or self._batch_limit == math.inf:
            return None
        return Quarantine(int(self._batch_limit), self._cleared_at)

    def excuse(self) -> bool:
        """Whether to overlook a death in which the whole node was lost, as spot instances are.

        Only a few in a row are, since a request that exhausts a pod's memory ends its node too.
        """
        self._num_excuses += 1
        return self._num_excuses <= _MAX_EXCUSES

    def note_death(self, num_output_tokens: int, num_alike: int) -> None:
        """`num_alike` is how many requests, itself included, may have caused this death."""
        if self.is_cleared(num_output_tokens):
            self._batch_limit, self._num_excuses = math.inf, 0
        else:
            self.is_guilty = self._batch_limit == 1
            self._batch_limit = math.ceil(min(self._batch_limit, num_alike) / 2)
        # The proof doubles, to catch a request that makes a few tokens before each kill.
        self._num_deaths += 1
        self._cleared_at = num_output_tokens + 2**self._num_deaths
