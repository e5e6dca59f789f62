"""Speed, memory and cost for a batch whose requests are all alike."""

import bisect
import math
from typing import NamedTuple

from tokenlift.config.settings import SloSettings
from tokenlift.engine.cost import Terms
from tokenlift.planner.replica import Replica

MOST_BUSY = 0.8  # of the time, or random arrivals would queue
_MAX_BATCH = 1024


class Question(NamedTuple):
    slo: SloSettings
    price: float | None  # of one device, for an hour
    rate: float | None  # requests a second
    output_tokens: int


class Estimate(NamedTuple):
    context: int
    batch: int
    tpot_ms: float
    user_tokens_per_s: float
    tokens_per_s: float
    ttft_ms: float  # of a prompt as long as the context, which waits for nothing
    memory_gb: float
    fits: bool
    meets_slo: bool
    requests_per_s: float  # each with such a prompt, and the question's output
    replicas: int | None
    cost_per_hour: float | None
    cost_per_million_tokens: float | None  # of decoding alone


def estimate(replica: Replica, context: int, batch: int, question: Question) -> Estimate:
    cache_bytes = batch * replica.cache_bytes(context)
    num_keys = cache_bytes / replica.cache_bytes_per_token  # fewer, where layers have windows
    step_s = replica.step_s(Terms(1, batch, batch, num_keys, num_keys, batch))
    prefill_s = replica.step_s(Terms(1, context, 1, context, context * context / 2, 1))
    ttft_s = prefill_s + (replica.fit.request if replica.fit else 0)
    num_bytes = replica.weight_bytes + replica.pool_bytes(batch, context)
    requests_per_s = 1 / (prefill_s + question.output_tokens * step_s / batch)
    replicas = math.ceil(question.rate / (MOST_BUSY * requests_per_s)) if question.rate else None
    price = question.price and question.price * replica.num_shards
    return Estimate(
        context,
        batch,
        tpot_ms=round(1000 * step_s, 3),
        user_tokens_per_s=round(1 / step_s, 2),
        tokens_per_s=round(batch / step_s, 2),
        ttft_ms=round(1000 * ttft_s, 1),
        memory_gb=round(num_bytes / 1e9, 2),
        fits=num_bytes <= replica.usable_bytes,
        meets_slo=step_s <= question.slo.seconds[1] and ttft_s <= question.slo.seconds[0],
        requests_per_s=float(f"{requests_per_s:.4g}"),
        replicas=replicas,
        cost_per_hour=price and round(price * (replicas or 1), 6),
        cost_per_million_tokens=price and float(f"{1e6 * price / 3600 * step_s / batch:.4g}"),
    )


def best_batch(replica: Replica, context: int, question: Question) -> Estimate | None:
    """The largest that fits and meets the SLO."""

    def is_too_large(batch: int) -> bool:
        row = estimate(replica, context, batch, question)
        return not (row.fits and row.meets_slo)

    batch = bisect.bisect(range(1, _MAX_BATCH + 1), False, key=is_too_large)
    return estimate(replica, context, batch, question) if batch else None
