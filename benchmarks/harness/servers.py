"""Starts a server on loopback, finds its processes, and sends it requests."""

import asyncio
import contextlib
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
import yaml

from harness import SMOL_135M
from tokenlift.bench.client import Client
from tokenlift.bench.prompts import spell, words
from tokenlift.bench.result import Result
from tokenlift.bench.schedule import Call
from tokenlift.bench.workload import Workload
from tokenlift.cli.config_file import default_text
from tokenlift.cli.ports import free_port, private_serve

_BENCHMARKS = Path(__file__).resolve().parents[1]
_SERVE_RUN = (str(Path(sys.executable).with_name("serve")), "run")
LOCAL_CLUSTER = (sys.executable, str(_BENCHMARKS.parent / "cluster/local.py"))
_START_TIMEOUT_S = 1800  # a first start downloads the model

# Speculation and the breaker would flatter a speed that is measured on prompts of random words.
PLAIN_DECODING: dict[str, Any] = {"speculation": {"method": "none"}, "breaker": {"enabled": False}}
STUB_ENGINE = "harness.engines:build_stub_server"  # an `import_path`


class Server(NamedTuple):
    url: str
    pid: int  # of the command that started it

    def processes(self, name: str = "") -> list[psutil.Process]:
        return process_tree(self.pid, name)

    def memory_gib(self) -> float:
        """The PSS of all its processes, Ray's included."""
        num_bytes = 0
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                num_bytes += process.memory_full_info().pss
        return num_bytes / 2**30

    def bench(self, *arguments: object, out: Path | None = None) -> dict[str, Any]:
        """Runs `tokenlift bench` against this server, and returns its record."""
        with tempfile.TemporaryDirectory() as scratch:
            return tokenlift_json("bench", *arguments, "--url", self.url, "--out", out or scratch)


def tokenlift_command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "tokenlift", *map(str, arguments)]


def tokenlift_json(*arguments: object) -> dict[str, Any]:
    done = subprocess.run(tokenlift_command(*arguments, "--json"), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"tokenlift {arguments[0]} failed:\n{done.stderr}")
    return dict(json.loads(done.stdout))


def process_tree(root_pid: int, name: str = "") -> list[psutil.Process]:
    """The process and its descendants that have `name` in their command line."""
    root, found = psutil.Process(root_pid), []
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if name in " ".join(process.cmdline()):
                found.append(process)
    return found


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def set_suspended(processes: Iterable[psutil.Process], is_suspended: bool) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            (process.suspend if is_suspended else process.resume)()


@contextlib.contextmanager
def suspended(processes: list[psutil.Process]) -> Iterator[None]:
    set_suspended(processes, True)
    try:
        yield
    finally:
        set_suspended(processes, False)


@contextlib.contextmanager
def serve(
    command: Sequence[str] = _SERVE_RUN, import_path: str = "tokenlift:build", **settings: Any
) -> Iterator[Server]:
    """A ready server on a Ray of its own. Each keyword is a section of the settings."""
    config, port = yaml.safe_load(default_text()), free_port()
    config["http_options"]["port"] = port
    settings["model"] = {"id": SMOL_135M, **settings.get("model", {})}
    with (
        # The paths of Ray's sockets must be short, and TMPDIR often isn't.
        tempfile.TemporaryDirectory(prefix="tl", dir="/tmp", ignore_cleanup_errors=True) as folder,
        private_serve(Path(folder)) as variables,
    ):
        settings["request_log"] = {"folder": f"{folder}/requests"}
        config["applications"][0].update(import_path=import_path, args=settings)
        file = Path(folder, "serve_config.yaml")
        file.write_text(yaml.safe_dump(config))
        import_folders = filter(None, [os.environ.get("PYTHONPATH"), str(_BENCHMARKS)])
        environment = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
        environment |= variables | {"RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0"}
        environment["PYTHONPATH"] = os.pathsep.join(import_folders)
        with started([*command, str(file)], lambda log: "Ready: " in log, environment) as pid:
            yield Server(f"http://127.0.0.1:{port}", pid)


@contextlib.contextmanager
def started(
    command: list[str], is_ready: Callable[[str], bool], environment: dict[str, str] | None = None
) -> Iterator[int]:
    """Runs a server's command, and gives its process id once `is_ready`, which is shown its log."""
    with tempfile.NamedTemporaryFile() as log:
        # In its own session, or Ctrl-C would end it before its processes are listed.
        process = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            _wait_until(is_ready, process, Path(log.name))
            yield process.pid
        finally:
            _stop(process)


def _wait_until(
    is_ready: Callable[[str], bool], process: subprocess.Popen[bytes], log: Path
) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while not is_ready(text := log.read_text(errors="replace")):
        if process.poll() is not None or "did not start" in text or time.monotonic() > deadline:
            raise SystemExit(f"The server did not start. Its log ends:\n{text[-3000:]}")
        time.sleep(0.1)


def _stop(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        processes = process_tree(process.pid)
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        kill(processes)
        process.wait()


class Stream(Result):
    """One streamed reply, which a script can watch and act on while it runs."""

    task: asyncio.Task[Result]

    async def reach(self, num_tokens: int) -> None:
        while len(self.token_times) < num_tokens and not self.task.done():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        self.check()

    async def finish(self) -> None:
        await self.task
        self.check()

    def check(self) -> None:
        if self.error or (self.task.done() and self.num_output_tokens < self.call.output_tokens):
            raise RuntimeError(f"A stream ended at {self.num_output_tokens} tokens. {self.error}")

    def pauses_s(self, since: float = 0) -> list[float]:
        """The gaps between tokens that end after `since`, including one that is still open."""
        times = self.token_times + [time.perf_counter()] * (not self.task.done())
        return [b - a for a, b in itertools.pairwise(times) if b > since]


class Connection:
    def __init__(self, session: aiohttp.ClientSession, url: str, temperature: float) -> None:
        self.session, self.url = session, url
        self.client = Client(session, url, Workload(temperature=temperature))

    def start(self, prompt_tokens: int, output_tokens: int) -> Stream:
        prompt = spell(words(prompt_tokens, random.random()))
        stream = Stream(Call(prompt_tokens, output_tokens), time.perf_counter())
        stream.task = asyncio.create_task(self.client.send(prompt, stream))
        return stream


@contextlib.asynccontextmanager
async def connect(server: Server, temperature: float = 0) -> AsyncIterator[Connection]:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield Connection(session, server.url, temperature)


async def disconnect(streams: Iterable[Stream]) -> None:
    tasks = [stream.task for stream in streams]
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
