"""A server under test: probed and warmed up once, then measured as often as is wanted."""

import asyncio
import re
import secrets
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Sequence
from datetime import UTC, datetime, timedelta
from importlib import metadata
from typing import Any, NamedTuple

import aiohttp

from tokenlift.bench.access import Keys
from tokenlift.bench.client import Client
from tokenlift.bench.driver import Driver, progress_bar
from tokenlift.bench.figures import by_group, num_prompt_tokens, span_s, summarize
from tokenlift.bench.prompts import Prompts, Ruler, spell, words
from tokenlift.bench.record import Record, RequestRecord, WarmUp
from tokenlift.bench.result import Result
from tokenlift.bench.schedule import Call, Schedule
from tokenlift.bench.survey import survey, watch_utilization
from tokenlift.bench.workload import Workload
from tokenlift.protocol.errors import SetupError

_PROBE_WORDS = 4, 36
_STABLE_ROUNDS, _STABLE_WITHIN, _NOISE_S = 3, 0.15, 0.005
_MAX_WARM_UP_ROUNDS, _MAX_WARM_UP_S = 30, 60.0
_LATE_S = 0.05
_SECRET_FIELD = re.compile(
    r"(key|token|secret|password|authorization|credentials?)$", re.IGNORECASE
)


class Bench(NamedTuple):
    """What all targets of one command share."""

    session: aiohttp.ClientSession
    interruption: asyncio.Event
    model: str | None = None
    price: float | None = None


class Target:
    def __init__(
        self, bench: Bench, url: str, workload: Workload, keys: Keys | None = None
    ) -> None:
        self.bench, self.client = bench, Client(bench.session, url, workload, keys)
        self.server: dict[str, Any] = {}
        self._ruler, self._warm_up = Ruler(), WarmUp()
        self._utilizations: list[float] = []  # sampled since the last record
        # This client never gives up, because a first request may wait for a model to load.
        patient = workload.model_copy(update={"give_up_s": None})
        self._patient = Client(bench.session, url, patient, self.client.keys)

    @property
    def is_interrupted(self) -> bool:
        return self.bench.interruption.is_set()

    async def connect(self) -> "Target":
        """Probe the server and warm it up. Raises SetupError if it doesn't answer."""
        await survey(self._patient, self.bench.model)
        text = words(max(_PROBE_WORDS), secrets.token_hex())
        few, many = [(await self.probe(spell(text[:n]))).num_prompt_tokens for n in _PROBE_WORDS]
        if few and many and many > few:
            per_word = (many - few) / (_PROBE_WORDS[1] - _PROBE_WORDS[0])
            per_word = 1.0 if abs(per_word - 1) < 0.1 else per_word  # one odd word says little
            self._ruler = Ruler(per_word, max(0.0, few - per_word * _PROBE_WORDS[0]))
        if self.client.workload.warm_up:
            await self._warm()
        self.server = await survey(self.client, self.bench.model)  # now that a replica is up
        return self

    async def probe(self, prompt: str, num_tokens: int = 1) -> Result:
        result = Result(Call(0, num_tokens), time.perf_counter())
        sending = asyncio.create_task(self._patient.send(prompt, result))
        waiting = asyncio.create_task(self.bench.interruption.wait())
        await asyncio.wait([sending, waiting], return_when=asyncio.FIRST_COMPLETED)
        for task in (sending, waiting):
            task.cancel()
        if self.is_interrupted:
            raise SetupError("Interrupted before anything was measured.")
        if result.outcome != "completed":
            hint = f" {self.client.keys.advice}" * result.error.startswith(("401", "403"))
            raise SetupError(f"A trial request to {self.client.url} failed. {result.error}{hint}")
        return result

    async def run(self, schedule: Schedule, title: str) -> Record:
        workload = schedule.workload
        prompts = Prompts(self._ruler, workload.prefix_tokens)
        if primers := schedule.primers():
            priming = Driver(self._patient, prompts, self.bench.interruption)
            primed = await priming.play("Warming the cache", primers, 4, len(primers))
            if errors := [one.error for one in primed if one.error]:
                raise SetupError(f"The cache could not be warmed. {errors[0]}")
        driver = Driver(self.client, prompts, self.bench.interruption)
        sizes = schedule.num_users, schedule.num_calls, workload.duration_s
        record = self.record(await self._watched(driver.play(title, schedule, *sizes)), workload)
        if schedule.has_texts and workload.cache == "cold":
            record.cache = "as found"  # a trace's text is sent as it is
        return record

    async def ask_each(self, title: str, calls: Sequence[Call], num_users: int) -> list[Result]:
        driver = Driver(self.client, Prompts(self._ruler), self.bench.interruption)
        return await self._watched(driver.play(title, calls, num_users, len(calls)))

    def record(self, results: Sequence[Result], workload: Workload) -> Record:
        utilizations, self._utilizations = self._utilizations, []
        start = min((result.planned_at for result in results), default=0.0)
        return Record(
            **dict(summarize(results, workload, self.bench.price)),
            started_at=datetime.now(UTC) - timedelta(seconds=span_s(results)),
            bench_version=metadata.version("tokenlift"),
            url=self.client.url,
            server=self.server,
            workload={**workload.model_dump(mode="json"), "body": _without_secrets(workload.body)},
            cache=workload.cache,
            warm_up=self._warm_up,
            utilization=statistics.fmean(utilizations) if utilizations else "unknown",
            errors=dict(Counter(one.error for one in results if one.error).most_common(10)),
            warnings=self._warnings(results, workload),
            groups=by_group(results, workload),
            lines=[_request_record(result, workload, start) for result in results],
        )

    async def _watched(self, playing: Awaitable[list[Result]]) -> list[Result]:
        if self.server["runtime"] != "tokenlift":
            return await playing
        watching = asyncio.create_task(watch_utilization(self.client, self._utilizations))
        try:
            return await playing
        finally:
            watching.cancel()

    async def _warm(self) -> None:
        """Send requests until a few in a row take about the same time."""
        times_s, deadline = list[float](), time.perf_counter() + _MAX_WARM_UP_S
        with progress_bar("Warming up", None) as show:
            while len(times_s) < _MAX_WARM_UP_ROUNDS and time.perf_counter() < deadline:
                prompt = spell(words(self._ruler.num_words(48), secrets.token_hex()))
                times_s.append((await self.probe(prompt, 8)).total_s or 0)
                show(0, f"{1000 * times_s[-1]:.0f} ms")
                last = times_s[-_STABLE_ROUNDS:]
                is_stable = max(last) - min(last) < _STABLE_WITHIN * min(last) + _NOISE_S
                is_stable &= len(last) == _STABLE_ROUNDS
                self._warm_up = WarmUp(requests=len(times_s), is_stable=is_stable)
                if is_stable:
                    return

    def _warnings(self, results: Sequence[Result], workload: Workload) -> list[str]:
        done = [result for result in results if result.outcome == "completed"]
        num_short = sum(one.num_output_tokens < one.call.output_tokens for one in done)
        num_late = sum(result.lag_s > _LATE_S for result in results)
        is_uncounted = any(result.num_reported_tokens is None for result in done)
        is_unsettled = workload.warm_up and not self._warm_up.is_stable
        signs = {
            "The run was interrupted.": self.is_interrupted,
            "Latency had not settled by the end of the warm-up.": is_unsettled,
            f"{num_short} replies were shorter than asked.": num_short and workload.ignore_eos,
            "The server reports no usage, so each chunk counts as one token.": is_uncounted,
            f"{num_late} requests were sent over {1000 * _LATE_S:.0f} ms late, which counts in "
            "their latency: this client is short of processor time.": num_late > len(results) / 20,
        }
        return [warning for warning, is_seen in signs.items() if is_seen]


def _without_secrets(value: object, name: str = "") -> object:
    """Some gateways take a provider's key in the request's body."""
    if isinstance(value, dict):
        return {key: _without_secrets(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item, name) for item in value]
    return "[key]" if isinstance(value, str) and _SECRET_FIELD.search(name) else value


def _request_record(result: Result, workload: Workload, start: float) -> RequestRecord:
    return RequestRecord(
        sent_s=round(result.planned_at - start, 4),
        ttft_s=result.ttft_s and round(result.ttft_s, 4),
        total_s=result.total_s and round(result.total_s, 4),
        outcome=result.outcome,
        prompt_tokens=num_prompt_tokens(result, workload),
        output_tokens=result.num_output_tokens,
        tenant=result.call.tenant,
    )
