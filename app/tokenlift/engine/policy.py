"""The batching policies: how large a batch gets, and when it starts."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenlift.config.settings import Settings


@dataclass(frozen=True)
class Policy:
    num_rows: int
    follows_slo: bool = False  # it uses only as many rows as meet slo.tpot_ms
    is_static: bool = False  # once a batch decodes, nothing joins it
    delay_s: float = 0.0
    preferred_sizes: tuple[int, ...] = ()
    ageing_s: float = math.inf

    @classmethod
    def of(cls, settings: "Settings") -> "Policy":
        return cls(
            num_rows=settings.engine.num_rows,
            follows_slo=settings.engine.max_batch_size == "slo",
            is_static=settings.scheduling.batching == "static",
            delay_s=settings.scheduling.max_queue_delay_ms / 1000,
            preferred_sizes=settings.scheduling.preferred_batch_sizes,
            ageing_s=settings.scheduling.ageing_s,
        )

    def hold_s(self, num_waiting: int, num_rows: int, waited_s: float) -> float:
        """How much longer an idle engine waits for a batch of a better size."""
        largest = min(num_rows, max(self.preferred_sizes, default=num_rows))
        if num_waiting in self.preferred_sizes or num_waiting >= largest:
            return 0.0
        return max(0.0, self.delay_s - waited_s)
