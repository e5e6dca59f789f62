"""How long a new request would wait, judged by its own tenant's backlog and fair share."""

import math

from tokenlift.protocol.scheduling import Load
from tokenlift.scheduling.fairness import TenantQueue


def predicted_wait_s(
    queue: TenantQueue,
    queues: list[TenantQueue],
    loads: list[Load],
    num_free_rows: int,
    ageing_s: float,
) -> float:
    """For a request at the end of `queue`. Others' backlogs count only as far as they go first."""
    for_room_s = _wait_for_room_s(queue, queues, loads, num_free_rows, ageing_s)
    return max(for_room_s, _wait_for_caps_s(queue, loads))


def num_ahead(index: int, queue: TenantQueue, queues: list[TenantQueue]) -> int:
    """About how many requests start before the one at `index` of `queue`."""
    own, count = queue.tenant, index
    for other in queues:
        if other.tenant.priority > own.priority:
            count += other.depth
        elif other.tenant.priority == own.priority and other is not queue:
            count += min(other.depth, int(index * other.tenant.weight / own.weight))
    return count


def retry_after_s(wait_s: float, max_wait_s: float) -> int:
    """When the backlog will have halved, and be within the limit."""
    return max(1, math.ceil(max(wait_s / 2, wait_s - max_wait_s)))


def _wait_for_room_s(
    queue: TenantQueue,
    queues: list[TenantQueue],
    loads: list[Load],
    num_free_rows: int,
    ageing_s: float,
) -> float:
    if not (loads and queue.entries):
        return 0.0
    prompt_rate = sum(1 / load.prompt_token_s for load in loads)
    output_rate = sum(load.num_rows / load.full_step_s for load in loads)
    # A request that finds a batch row and pages free holds up the next only with its prompt.
    num_free_tokens = sum(max(0, load.num_free_tokens) for load in loads)
    seated = min(
        num_free_rows / (1 + sum(one.size for one in queues)),
        num_free_tokens / sum(one.num_tokens for one in queues),
    )

    def work_s(one: TenantQueue) -> float:
        num_awaited = max(0.0, 1 - seated) * one.num_new_tokens
        return one.num_uncached_tokens / prompt_rate + num_awaited / output_rate

    own, others = queue.tenant, [other for other in queues if other.depth and other is not queue]
    peers = [other for other in others if other.tenant.priority == own.priority]
    above = [other for other in others if other.tenant.priority > own.priority]
    beside_s = sum(min(work_s(o), work_s(queue) * o.tenant.weight / own.weight) for o in peers)
    aged_s = len(queue.entries) * ageing_s * len({other.tenant.priority for other in above})
    return work_s(queue) + beside_s + min(sum(map(work_s, above)), aged_s)


def _wait_for_caps_s(queue: TenantQueue, loads: list[Load]) -> float:
    tenant, wait_s = queue.tenant, queue.seconds_to_afford(queue.num_tokens)
    if tenant.max_concurrent and loads:
        step_s = min(load.one_row_s for load in loads)
        wait_s = max(wait_s, queue.num_new_tokens * step_s / tenant.max_concurrent)
    return wait_s
