"""What the Scheduler is told of each tenant's requests."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from tokenlift.engine.cost import StepCost
from tokenlift.engine.sequence import Sequence
from tokenlift.protocol.scheduling import TenantLoad, Totals


class TenantTotals:
    def __init__(self) -> None:
        self.output = Counter[str]()
        self._num_ended = Counter[str]()
        self._output_of_ended = Counter[str]()

    def end(self, tenant: str, num_output_tokens: int) -> None:
        self._num_ended[tenant] += 1
        self._output_of_ended[tenant] += num_output_tokens

    def totals(self) -> dict[str, Totals]:
        return {
            tenant: Totals(count, self._num_ended[tenant], self._output_of_ended[tenant])
            for tenant, count in self.output.items()
        }


def _num_rows(sequence: Sequence) -> int:
    """A search's first beam keeps batch rows for the others."""
    request = sequence.request
    return request.search.width if request.search and not request.output else 1


def tenant_loads(sequences: Iterable[Sequence], cost: StepCost) -> tuple[TenantLoad, ...]:
    members = defaultdict(list)
    for sequence in sequences:
        members[sequence.request.tenant.name, sequence.request.priority].append(sequence)
    return tuple(
        TenantLoad(
            tenant,
            priority,
            num_requests=sum(map(_num_rows, group)),
            num_tokens=sum(len(sequence.tokens) for sequence in group),
            pending_prefill_s=tuple(
                cost.chunk_s(s.num_launched, s.num_unscheduled, 1)
                for s in group
                if s.num_unscheduled > 1
            ),
        )
        for (tenant, priority), group in members.items()
    )
