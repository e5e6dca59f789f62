"""Plays a schedule against a server."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from tokenlift.bench.client import Client
from tokenlift.bench.prompts import Prompts
from tokenlift.bench.result import Result
from tokenlift.bench.schedule import Call


@contextlib.contextmanager
def progress_bar(title: str, total: float | None) -> Iterator[Callable[[float, str], None]]:
    """Yields a function that takes how much is done, and a note."""
    columns = "{task.description}", BarColumn(), TimeElapsedColumn(), TextColumn("{task.fields[n]}")
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
        task = bar.add_task(escape(title), total=total, n="")
        yield lambda done, note: bar.update(task, completed=done, n=note)
        bar.update(task, completed=total)


class Driver:
    def __init__(self, client: Client, prompts: Prompts, interruption: asyncio.Event) -> None:
        self._client, self._prompts, self._interruption = client, prompts, interruption
        self._results: list[Result] = []
        self._num_ended = self._num_lost = 0

    async def play(
        self,
        title: str,
        calls: Iterable[Call],
        num_users: int | None,
        num_calls: int | None,
        duration_s: float | None = None,
    ) -> list[Result]:
        """After `duration_s` nothing more is sent. At an interruption, the rest is cancelled."""
        start = time.perf_counter()
        work = asyncio.create_task(self._send_all(iter(calls), num_users, start, duration_s))
        waits = [work, asyncio.create_task(self._interruption.wait())]
        with progress_bar(title, duration_s or num_calls) as show:
            while not any(task.done() for task in waits):
                await asyncio.wait(waits, timeout=0.5, return_when=asyncio.FIRST_COMPLETED)
                note = f"{self._num_ended} of {len(self._results)} ended, {self._num_lost} badly"
                show(time.perf_counter() - start if duration_s else self._num_ended, note)
        for task in waits:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
        return self._results

    async def _send_all(
        self, calls: Iterator[Call], num_users: int | None, start: float, duration_s: float | None
    ) -> None:
        async def user() -> None:
            for call in calls:
                await self._send(call, None)
                if duration_s and time.perf_counter() - start >= duration_s:
                    return

        async with asyncio.TaskGroup() as tasks:
            for _ in range(num_users or 0):
                tasks.create_task(user())
            for call in () if num_users else calls:
                planned_at = start + (call.at_s or 0)
                await asyncio.sleep(planned_at - time.perf_counter())
                tasks.create_task(self._send(call, planned_at))

    async def _send(self, call: Call, planned_at: float | None) -> None:
        prompt = self._prompts.of(call)
        self._results.append(result := Result(call, planned_at or time.perf_counter()))
        await self._client.send(prompt, result)
        self._num_ended += 1
        self._num_lost += result.outcome != "completed"
