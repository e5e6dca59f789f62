"""Counts an engine's steps, and remembers who has held each batch row."""

import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from tokenlift.engine.batcher import Stats
from tokenlift.engine.sequence import Batch, Chunk, Sequence
from tokenlift.protocol.metrics import TIMELINE_S, RequestTimeline
from tokenlift.protocol.request import Progress
from tokenlift.telemetry import series
from tokenlift.telemetry.counts import Counts

_MAX_ROW_USES = 1000
_REQUEST_EDGES, _TOKEN_EDGES = series.STEP_REQUESTS.edges(), series.STEP_TOKENS.edges()


@dataclass(slots=True)
class _RowUse:
    """A request's time in one batch row."""

    sequence: weakref.ref[Sequence]
    tenant: str
    row: int
    num_prompt_tokens: int
    sent_at: float
    started_at: float
    seen_at: float
    first_token_at: float | None = None
    num_output_tokens: int = 0


class StepMetrics:
    """The engine's thread writes. Any thread may read."""

    def __init__(self) -> None:
        self.counts = Counts()
        self._current: dict[int, _RowUse] = {}  # by row
        self._past: deque[_RowUse] = deque(maxlen=_MAX_ROW_USES)

    def observe(
        self, batch: Batch, progress: list[Progress], elapsed_s: float, now: float
    ) -> list[Progress]:
        """Takes in a committed step. Returns its progress, with first tokens timed."""
        notices, prefills_s = [], {}
        num_tokens = num_prefill_tokens = num_prefills = 0
        for chunk in batch:
            sequence = chunk.sequence
            if chunk.is_first:
                self._begin(chunk, now - elapsed_s)
                if sequence.request.wants_notices:
                    notices.append(Progress(sequence.request.id, (), notice="reading the prompt"))
            use = self._current[chunk.row]
            use.seen_at, use.num_output_tokens = (
                now,
                len(sequence.tokens) - use.num_prompt_tokens,
            )
            num_tokens += chunk.count
            if use.first_token_at is None:
                if chunk.count > 1 or chunk.start < use.num_prompt_tokens:  # not a fork
                    num_prefill_tokens, num_prefills = (
                        num_prefill_tokens + chunk.count,
                        num_prefills + 1,
                    )
                if chunk.samples_token:
                    use.first_token_at = now
                    prefills_s[sequence.request.id] = now - use.started_at
        kind = "prefill" if num_prefills == len(batch) else "mixed" if num_prefills else "decode"
        labels, counts = (kind, series.BATCH_BANDS.of(len(batch))), self.counts
        counts.add(series.STEPS, labels)
        counts.add(series.STEP_TIME, labels, elapsed_s)
        counts.observe(series.STEP_REQUESTS, (), _REQUEST_EDGES, len(batch))
        counts.observe(series.STEP_TOKENS, (), _TOKEN_EDGES, num_tokens)
        counts.add(series.COMPUTED, ("prefill",), num_prefill_tokens)
        counts.add(series.COMPUTED, ("decode",), sum([len(one.tokens) for one in progress]))
        if prefills_s:
            progress = [p._replace(prefill_s=prefills_s.get(p.request_id, 0.0)) for p in progress]
        return notices + progress

    def note(self, stats: Stats) -> None:
        self.counts.set(series.PREEMPTIONS, ("priority",), stats.num_priority_preemptions)
        self.counts.set(
            series.PREEMPTIONS, ("cache",), stats.num_preemptions - stats.num_priority_preemptions
        )

    def timelines(self, waiting: Iterable[Sequence], now: float) -> list[RequestTimeline]:
        def age_s(at: float) -> float:
            return round(now - at, 3)

        def timeline(use: _RowUse, is_over: bool) -> RequestTimeline:
            return RequestTimeline(
                use.tenant,
                use.num_prompt_tokens,
                use.num_output_tokens,
                age_s(use.sent_at),
                use.row,
                age_s(use.started_at),
                None if use.first_token_at is None else age_s(use.first_token_at),
                age_s(use.seen_at) if is_over else None,
            )

        timelines = [
            timeline(use, True) for use in list(self._past) if now - use.seen_at < TIMELINE_S
        ]
        for use in list(self._current.values()):
            is_over = (sequence := use.sequence()) is None or sequence.row != use.row
            if not is_over or now - use.seen_at < TIMELINE_S:
                timelines.append(timeline(use, is_over))
        for one in waiting:
            request = one.request
            length, sent_s = len(request.prompt), age_s(one.arrived_at - request.waited_s)
            timelines.append(
                RequestTimeline(request.tenant.name, length, len(one.tokens) - length, sent_s)
            )
        return timelines

    def _begin(self, chunk: Chunk, started_at: float) -> None:
        sequence, request = chunk.sequence, chunk.sequence.request
        if last := self._current.get(chunk.row):
            self._past.append(last)
        self._current[chunk.row] = _RowUse(
            weakref.ref(sequence),
            request.tenant.name,
            chunk.row,
            len(request.prompt),
            sent_at=sequence.arrived_at - request.waited_s,
            started_at=started_at,
            seen_at=started_at,
        )
