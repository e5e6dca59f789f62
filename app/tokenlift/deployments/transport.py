"""Takes a request from the queue to its end, through as many Decoders as that needs."""

import itertools
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tokenlift.config.resolve import ServerConfig
from tokenlift.deployments.decoder_client import Attempt, DecoderClient, Ending
from tokenlift.deployments.positions import QueuePositions
from tokenlift.deployments.response_store import ResponseStoreClient
from tokenlift.deployments.scheduler_client import FindScheduler, SchedulerClient
from tokenlift.frontend.generation import Take
from tokenlift.protocol.errors import Unavailable
from tokenlift.protocol.metrics import MetricsSnapshot, RequestTimeline
from tokenlift.protocol.request import Progress, Quarantine, Request
from tokenlift.protocol.scheduling import ClusterStatus, Ticket
from tokenlift.scheduling.prefixes import prefix_hashes
from tokenlift.scheduling.suspicion import Suspicion
from tokenlift.telemetry.monitor import Monitor

_MAX_MISSES = 30  # grants in a row whose Decoder could not be reached
_GUILTY = "Decoders kept dying at the same point of this request, the last with no other on it"


class Transport:
    def __init__(
        self,
        config: ServerConfig,
        find_scheduler: FindScheduler,
        ask_timelines: Callable[[], Awaitable[list[tuple[str, list[RequestTimeline]]]]],
        monitor: Monitor,
    ) -> None:
        self._config, self._monitor, self._ask_timelines = config, monitor, ask_timelines
        self._silence_s = config.settings.failover.silence_timeout_s
        start_timeout_s = config.settings.autoscaling.start_timeout_s
        self._scheduler = SchedulerClient(find_scheduler, self._silence_s, start_timeout_s)
        self._positions = QueuePositions(partial(self._scheduler.ask, "positions"))
        self.responses = ResponseStoreClient(self._scheduler.ask)
        self._decoders: dict[str, DecoderClient] = {}

    async def run(self, request: Request, admitted: Callable[[bool], Request], take: Take) -> None:
        if not request.wants_notices:
            return await self._run_attempts(request, admitted, take)
        first_id = f"{request.id}.0"

        def take_from_decoder(progress: Progress, is_behind: bool = False) -> bool:
            self._positions.unsubscribe(first_id)
            return take(progress, is_behind)

        def notify(position: int) -> None:
            take(Progress(first_id, (), notice=f"queued, position {position}"))

        self._positions.subscribe(first_id, notify)
        try:
            await self._run_attempts(request, admitted, take_from_decoder)
        finally:
            self._positions.unsubscribe(first_id)

    async def check_ready(self) -> None:
        if error := await self._scheduler.ask("readiness", self._config.build):
            raise error

    async def status(
        self, snapshots: Sequence[MetricsSnapshot], versions: Mapping[str, int]
    ) -> ClusterStatus:
        status: ClusterStatus = await self._scheduler.ask("status", snapshots, versions)
        return status

    async def timelines(self) -> dict[str, list[RequestTimeline]]:
        return dict(await self._ask_timelines())

    async def _run_attempts(
        self, request: Request, admitted: Callable[[bool], Request], take: Take
    ) -> None:
        """Preemption and failover both requeue the request, with its output so far."""
        output: Sequence[int] = ()
        suspicion, num_misses, suspect, numerics = Suspicion(), 0, None, ""
        for number in itertools.count():
            # Each attempt has its own id, because a Decoder may still hold the last one.
            name, quarantine = f"{request.id}.{number}", suspicion.quarantine(len(output))
            ticket = self._ticket(name, request, output, quarantine)
            if number:
                ticket = replace(ticket, is_resumed=True, suspect=suspect, numerics=numerics)
            asked_at = time.monotonic()
            grant = await self._scheduler.acquire(ticket)
            self._positions.note_grant(name)
            request = request if number else admitted(grant.is_degraded)
            granted = replace(
                request,
                id=name,
                output=output,
                quarantine=quarantine,
                priority=grant.priority,
                waited_s=time.monotonic() - asked_at,
            )
            attempt, decoder = Attempt(granted, take), self._client_of(grant.decoder_id)
            if (ending := await decoder.run(attempt)) is Ending.FINISHED:
                return

            output, numerics = attempt.output, numerics or attempt.numerics
            suspect = None if ending is Ending.REQUEUED else grant.decoder_id
            num_misses = num_misses + 1 if ending is Ending.MISSED else 0
            if num_misses > _MAX_MISSES:
                raise Unavailable("No Decoder could be reached. Send the request again.")
            if ending is Ending.LOST:
                self._monitor.note_failover(request.tenant)
                is_repeat = not suspicion.is_cleared(len(output))
                if not (is_repeat and await decoder.has_lost_its_node() and suspicion.excuse()):
                    # Most requests that kill do so in their prefill. So the first split is between
                    # those that have output and those that have none.
                    alike = [one for one in decoder.lost if bool(one.output) == bool(output)]
                    suspicion.note_death(len(output), len(alike))
            if suspicion.is_guilty:
                take(Progress(name, (), "error", error=_GUILTY))
                return

    def _ticket(
        self, name: str, request: Request, output: Sequence[int], quarantine: Quarantine | None
    ) -> Ticket:
        sampling = request.sampling
        tokens = [*request.prompt, *output] if output else request.prompt
        reuses = self._config.settings.engine.prefix_cache and not sampling.score_prompt
        return Ticket(
            name,
            num_tokens=len(tokens),
            min_new_tokens=max(1, sampling.least_tokens - len(output)),
            max_new_tokens=sampling.max_tokens - len(output),
            prefix=prefix_hashes(tokens, request.cache_scope) if reuses else (),
            tenant=request.tenant,
            build=self._config.build,
            may_degrade=request.may_degrade,
            num_followers=request.num_followers,
            is_admitted=request.is_admitted,
            batch_limit=quarantine.batch_limit if quarantine else math.inf,
            beam_width=request.search.width if request.search else 0,
        )

    def _client_of(self, decoder_id: str) -> DecoderClient:
        client = self._decoders.get(decoder_id)
        if client is None or not client.is_open:
            self._decoders = {name: one for name, one in self._decoders.items() if one.is_open}
            find = partial(self._scheduler.ask, "whereabouts", decoder_id)
            client = DecoderClient(find, self._silence_s, self._monitor.merge_snapshot)
            self._decoders[decoder_id] = client
        return client
