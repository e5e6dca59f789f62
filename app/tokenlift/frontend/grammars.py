"""Checks each new grammar before its request is queued, and remembers the outcome."""

import asyncio
import contextlib
import json
import logging
import signal
import subprocess
import sys
from collections import OrderedDict, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

from tokenlift.frontend.errors import RequestError
from tokenlift.protocol.errors import Refused, Unavailable
from tokenlift.protocol.request import Tenant
from tokenlift.text.lark import Constraint

log = logging.getLogger(__name__)

MAX_GRAMMAR_LENGTH = 256 << 10
_NUM_CACHED, _MAX_CHECKS_PER_TENANT = 256, 2
_TIMEOUT_S = 30  # the checker limits its own CPU time; this ends one that gets no CPU at all
# The signals that end the checker at a limit: CPU time, a failed allocation, or a full stack.
_LIMIT_SIGNALS = (signal.SIGXCPU, signal.SIGKILL, signal.SIGABRT, signal.SIGSEGV)
_PROGRAM = [sys.executable, "-P", str(Path(__file__).with_name("grammar_check.py"))]

Kind = Literal["lark", "grammar", "regex", "choice"]  # as llguidance names them


class GrammarSource(NamedTuple):
    kind: Kind
    text: str
    constraints: tuple[Constraint, ...]
    field: str  # the request's field that it came from
    fallback: "GrammarSource | None" = None  # used if this one is refused
    is_generated: bool = False  # from a schema, whose own length has been checked


class Grammars:
    """Used on the event loop. Checks are limited by tenant, so none can keep another waiting."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(4 * _MAX_CHECKS_PER_TENANT, "grammars")
        self._semaphores = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_MAX_CHECKS_PER_TENANT)
        )
        self._verdicts: OrderedDict[GrammarSource, asyncio.Future[dict[str, str]]] = OrderedDict()

    async def compile(self, source: GrammarSource, tenant: Tenant) -> str:
        try:
            return await self._compile(source, tenant)
        except RequestError:
            if source.fallback:
                with contextlib.suppress(RequestError):
                    return await self._compile(source.fallback, tenant)
            raise

    async def _compile(self, source: GrammarSource, tenant: Tenant) -> str:
        if len(source.text) > MAX_GRAMMAR_LENGTH and not source.is_generated:
            message = f"{source.field} is longer than {MAX_GRAMMAR_LENGTH} characters."
            raise RequestError(message, source.field)
        if source not in self._verdicts:
            await self._start(source, tenant)
        self._verdicts.move_to_end(source)
        verdict = await asyncio.shield(self._verdicts[source])
        if "grammar" in verdict:
            return verdict["grammar"]
        if (
            "error" not in verdict
        ):  # the machine may have been at fault, so check it again next time
            self._verdicts.pop(source, None)
        if "fault" in verdict:
            raise Unavailable(f"The server failed to check {source.field}; its log has the cause.")
        reason = _without_listing(
            verdict.get("error", "it takes too much time or memory to compile")
        )
        origin = f"{verdict['origin'][:300]}, " if "origin" in verdict else ""
        raise RequestError(f"{source.field} can't be enforced: {origin}{reason}.", source.field)

    async def _start(self, source: GrammarSource, tenant: Tenant) -> None:
        semaphore = self._semaphores[tenant.name]
        try:
            async with asyncio.timeout(tenant.max_wait_s):
                await semaphore.acquire()
        except TimeoutError:
            raise Refused("Too many new grammars are waiting to be compiled.") from None
        if source not in self._verdicts:
            loop = asyncio.get_running_loop()
            self._verdicts[source] = loop.run_in_executor(self._executor, _check, source)
            if len(self._verdicts) > _NUM_CACHED:
                self._verdicts.popitem(last=False)
        self._verdicts[source].add_done_callback(lambda _: semaphore.release())


def _check(source: GrammarSource) -> dict[str, str]:
    """Gives a `grammar`, the client's `error` or the server's `fault`; or nothing, at a limit."""
    try:
        given = json.dumps(source[:3]).encode()
        done = subprocess.run(_PROGRAM, input=given, capture_output=True, timeout=_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        fault = str(error)
    else:
        has_started, _, verdict = done.stdout.partition(b"\n")
        if has_started == b"started" and done.returncode == 0:
            return dict(json.loads(verdict))
        if has_started == b"started" and -done.returncode in _LIMIT_SIGNALS:
            return {}
        fault = f"status {done.returncode}: {done.stderr.decode(errors='replace')[-2000:]}"
    log.error("The grammar checker failed: %s", fault)
    return {"fault": fault}


def _without_listing(reason: str) -> str:
    """Drops the grammar lines that llguidance quotes. For a schema, the client never wrote them."""
    reason = reason.split("failed to compile JSON schema: ", 1)[-1]
    lines = [line.strip() for line in reason.splitlines() if not line.lstrip()[:1].isdigit()]
    return " ".join(line for line in lines if line.strip("^| "))[:500].rstrip(".")
