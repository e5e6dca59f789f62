"""What does the server cost outside the model's kernels, in time and in memory? Needs Linux."""

import asyncio
import collections
import contextlib
import os
import re
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from harness import SMOL_1_7B, SMOL_135M
from harness.command_line import run_measurements
from harness.engines import (
    Engine,
    Request,
    Sampling,
    make_gemma_engine,
    make_stub_engine,
    model_loader,
    random_tokens,
    scheduler_cycle,
)
from harness.memory import watch_peak
from harness.servers import (
    PLAIN_DECODING,
    STUB_ENGINE,
    Connection,
    Server,
    Stream,
    connect,
    disconnect,
    kill,
    process_tree,
    serve,
    set_suspended,
    tokenlift_command,
)
from tokenlift.bench.driver import Driver
from tokenlift.bench.prompts import Prompts, Ruler
from tokenlift.bench.schedule import Schedule
from tokenlift.bench.workload import load_workload

_NUM_TIMED_CALLS = 200
_TURN_S = 5  # two of the console's polls, and one scrape
_SAMPLES_PER_S = 997
_ROLES = {"Decoder": "Decoder", "Ingress": "HTTP", "haproxy": "HTTP", "Scheduler": "Scheduler"}
# A sample of the Decoder goes to the first part whose pattern matches its function or library.
_DECODER_PARTS = {
    "matmul": r"multiply_|linear<|narrow",
    "attention": r"attend|KeyBlock|rope_and_store",
    "sampler": r"::sample|Logits",
    "threads that wait": r"Member::share\(|Member::share |ThreadPool|vdso",
    "other kernels": r"tokenlift_kernels",
    "Decoder: Python and Ray": "",
}


async def start_up(model: str = SMOL_135M, runs: int = 5) -> None:
    """The time from `tokenlift serve` to the first token, and the idle server's memory."""
    figures = collections.defaultdict(list)
    for flags in [(), ("--dashboard",)] * runs:
        figures[flags].append(await _start(*flags, model={"id": model}))
    for flags, own in figures.items():
        seconds, gib = map(statistics.median, zip(*own, strict=True))
        print("tokenlift serve", *flags)
        print(f"first token after {seconds:.1f} s; idle memory (PSS), Ray included: {gib:.2f} GiB")


async def packed_start(model: str = SMOL_1_7B, runs: int = 5) -> None:
    """The time to the first token when the weights are packed, and when they are mapped."""
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:  # TMPDIR may be in memory
        kept = {"packed_weights_folder": folder}
        saving_s, _ = await _start(model={"id": model}, engine=kept)
        turns = [
            [(await _start(model={"id": model}, engine=engine))[0] for engine in ({}, kept)]
            for _ in range(runs)
        ]
    packing_s, mapping_s = map(statistics.median, zip(*turns, strict=True))
    print(f"packing: {packing_s:.1f} s; mapping: {mapping_s:.1f} s; saving: {saving_s:.1f} s")


async def _start(*flags: str, **settings: Any) -> tuple[float, float]:
    """The seconds to the first token, and the server's GiB."""
    started = time.perf_counter()
    with serve(tokenlift_command("serve", *flags, "--config"), **settings) as server:
        async with connect(server) as connection:
            await connection.start(1, 1).finish()
        return time.perf_counter() - started, server.memory_gib()


def loading(model: str = SMOL_1_7B) -> None:
    """How far the process grows while a model loads, as a multiple of its weights."""
    load, weight_bytes = model_loader(model)
    before = (peak_bytes := watch_peak(os.getpid()))()
    load()
    print(f"peak: {(peak_bytes() - before) / weight_bytes:.3f} times the weights")


def windows(num_windows: int = 8) -> None:
    """The KV cache that a long request to Gemma 3 holds, over what it would if it freed none."""
    for name, num_layers, window in [("1B", 26, 512), ("4B", 34, 1024), ("27B", 62, 1024)]:
        length = num_windows * window
        engine, layout = make_gemma_engine(num_layers, window, length)
        sizes = [group.bytes_per_token for group in layout.groups]
        engine.add(Request("", [1] * (length - 64), Sampling(64)))
        peaks = _peak_shares(engine, sizes, length)
        print(
            f"Gemma 3 {name}, {length:,} tokens: at most {peaks[0]:.3f} during prefill, "
            f"and {peaks[1]:.3f} while it decodes"
        )


def _peak_shares(engine: Engine, bytes_per_token: list[int], length: int) -> list[float]:
    """Looks as each step is committed, before that frees the pages that have left the window."""
    peaks, cache, commit = [0.0, 0.0], engine.cache, engine.cache.commit

    def look(sequence: Any, start: int) -> None:
        pools = zip(cache.load([]), bytes_per_token, strict=True)
        held = sum((pool.num_tokens - pool.num_free_tokens) * size for pool, size in pools)
        is_decoding = start >= len(sequence.request.prompt)
        peaks[is_decoding] = max(peaks[is_decoding], held / (length * sum(bytes_per_token)))
        commit(sequence, start)

    with mock.patch.object(cache, "commit", look):
        while engine.has_work:
            engine.step()
    return peaks


def growth(model: str = SMOL_135M) -> None:
    """Whether host time grows with a reply's length, or with the queue's."""
    engines, num_users = {length: make_stub_engine(model) for length in (400, 4000)}, 8
    idle_load = engines[400].load()
    for length, engine in engines.items():
        for user in range(num_users):
            engine.add(Request(str(user), random_tokens(50), Sampling(8000)))
        num_tokens = 0
        while num_tokens < num_users * (length - _NUM_TIMED_CALLS // 2):
            num_tokens += sum(len(progress.tokens) for progress in engine.step())
    steps = {length: engine.step for length, engine in engines.items()}
    for length, step_us in _medians_us(steps).items():
        print(f"a token, after {length:,}: {step_us / num_users:.1f} us")
    cycles = {size: scheduler_cycle(idle_load, size) for size in (1000, 10_000)}
    for size, request_us in _medians_us(cycles).items():
        print(f"a request, with {size:,} queued: {request_us:.0f} us")


def _medians_us(work_by_size: Mapping[int, Callable[[], object]]) -> dict[int, float]:
    """Calls each in turn, so that the machine's drift falls on all alike."""
    seconds = collections.defaultdict(list)
    for size, work in [*work_by_size.items()] * _NUM_TIMED_CALLS:
        started = time.perf_counter()
        work()
        seconds[size].append(time.perf_counter() - started)
    return {size: 1e6 * statistics.median(times) for size, times in seconds.items()}


async def ingress(short_requests: int = 5000, long_requests: int = 512) -> None:
    """Each process's CPU time for a request and for a token, with an engine that does nothing."""
    parts = ["tokenlift:Ingress", "tokenlift:Scheduler", "tokenlift:Decoder", "haproxy -"]
    # The stub repeats one token. With drafts on, each step would stream several at once.
    with serve(import_path=STUB_ENGINE, **PLAIN_DECODING) as server:
        short = await _cpu_s_per_request(server, parts, short_requests, 1)
        long = await _cpu_s_per_request(server, parts, long_requests, 201)
    for part, short_s, long_s in zip(parts, short, long, strict=True):
        print(
            f"{part:20}{1e3 * short_s:6.2f} ms a request ({1 / short_s:5.0f} a second on a core of "
            f"its own), {1e6 * (long_s - short_s) / 200:4.0f} us a token"
        )


async def _cpu_s_per_request(
    server: Server, parts: list[str], num_requests: int, num_tokens: int
) -> list[float]:
    def cpu_s() -> list[float]:
        return [sum(sum(one.cpu_times()[:2]) for one in server.processes(part)) for part in parts]

    async def user(connection: Connection) -> None:
        for _ in unsent:
            await connection.start(50, num_tokens).finish()

    unsent, before, started = iter(range(num_requests)), cpu_s(), time.perf_counter()
    async with connect(server) as connection:
        await asyncio.gather(*(user(connection) for _ in range(64)))
    rate = num_requests / (time.perf_counter() - started)
    print(f"{num_tokens} token(s) a request: {rate:.0f} requests/s on this machine")
    return [(end - start) / num_requests for start, end in zip(before, cpu_s(), strict=True)]


async def dialects(turns: int = 5, short_requests: int = 1000, long_requests: int = 256) -> None:
    """The Ingress's CPU time for a streamed request and for a token, in each API in turn."""
    messages = [{"role": "user", "content": "Tell me about the weather. " * 4}]
    routes = {
        "/v1/chat/completions": ("messages", "max_tokens"),
        "/v1/responses": ("input", "max_output_tokens"),
        "/v1/messages": ("messages", "max_tokens"),
    }

    async def cpu_s_per_request(path: str, num_requests: int, num_tokens: int) -> float:
        async def user() -> None:
            for _ in unsent:
                async with connection.session.post(f"{connection.url}{path}", json=body) as answer:
                    answer.raise_for_status()
                    await answer.read()

        body = dict(zip(routes[path], [messages, num_tokens], strict=True))
        body |= {"stream": True, "ignore_eos": True}
        unsent, before = iter(range(num_requests)), sum(process.cpu_times()[:2])
        await asyncio.gather(*(user() for _ in range(64)))
        return (sum(process.cpu_times()[:2]) - before) / num_requests

    costs = collections.defaultdict(list)
    with serve(import_path=STUB_ENGINE, **PLAIN_DECODING) as server:
        (process,) = server.processes("tokenlift:Ingress")
        async with connect(server) as connection:
            for path in [*routes] * turns:
                short_s = await cpu_s_per_request(path, short_requests, 1)
                long_s = await cpu_s_per_request(path, long_requests, 201)
                costs[path].append((short_s, (long_s - short_s) / 200))
    for path, pairs in costs.items():
        request_s, token_s = map(statistics.median, zip(*pairs, strict=True))
        print(f"{path:22}{1e3 * request_s:6.2f} ms a request, {1e6 * token_s:5.1f} us a token")


async def streaming(num_streams: tuple[int, ...] = (256, 1024), seconds: float = 10.0) -> None:
    """The tokens a second that one Ingress carries, from an engine that steps every 10 ms."""
    body = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    engine = {"max_batch_size": max(num_streams), "max_step_tokens": 2048, "threads": 1}
    num_frames = 0

    async def read(connection: Connection) -> None:
        """Frames are counted and not parsed, or the client would be the limit."""
        nonlocal num_frames
        async with connection.session.post(f"{connection.url}/v1/completions", json=body) as answer:
            answer.raise_for_status()
            async for data in answer.content.iter_any():
                num_frames += data.count(b"\n\n")

    with serve(import_path=STUB_ENGINE, engine=engine, **PLAIN_DECODING) as server:
        (process,) = server.processes("tokenlift:Ingress")
        for count in num_streams:
            async with connect(server) as connection, asyncio.TaskGroup() as group:
                readers = [group.create_task(read(connection)) for _ in range(count)]
                await asyncio.sleep(5)
                before = num_frames
                percent = await asyncio.to_thread(process.cpu_percent, seconds)
                rate = (num_frames - before) / seconds
                print(f"{count} streams: {rate:.0f} tok/s, with {percent:.0f}% of a core")
                for reader in readers:
                    reader.cancel()


def cpu_shares(workload: str = "solo", quantizations: tuple[str, ...] = ("none", "int8")) -> None:
    """Each part's share of all cores during a workload. Needs `perf`, and the right to use it."""
    for quantization in quantizations:
        with serve(model={"quantization": quantization}, **PLAIN_DECODING) as server:
            print(f"{workload}, quantization {quantization}: {_profile(server, workload)}")


def _profile(server: Server, workload: str) -> str:
    roles = {one.pid: "Ray's own processes" for one in server.processes()} | {os.getpid(): "client"}
    for name, role in _ROLES.items():
        roles |= {one.pid: role for one in server.processes(name)}
    with tempfile.TemporaryDirectory() as folder:
        record = f"perf record -o perf.data -q -N -a -e cpu-clock -F {_SAMPLES_PER_S} -k monotonic"
        with subprocess.Popen(record.split(), cwd=folder) as perf:
            try:
                time.sleep(2)
                started, ended, num_tokens = asyncio.run(_play(server, workload))
            finally:
                perf.send_signal(signal.SIGINT)
        script = f"perf script -i perf.data -F pid,ip,sym,dso --time {started:.6f},{ended:.6f}"
        samples = subprocess.check_output(script.split(), cwd=folder, text=True).splitlines()
    counts = collections.Counter[str]()
    for sample in samples:
        role = roles.get(int(sample.split()[0]), "idle, and the rest")
        if role == "Decoder":
            role = next(part for part, regex in _DECODER_PARTS.items() if re.search(regex, sample))
        counts[role] += 1
    total = (ended - started) * _SAMPLES_PER_S * (os.cpu_count() or 1)
    counts["idle, and the rest"] += round(total) - len(samples)
    shares = "; ".join(f"{role} {count / total:.1%}" for role, count in counts.most_common())
    return f"{num_tokens / (ended - started):.0f} tok/s; {shares}"


async def _play(server: Server, name: str) -> tuple[float, float, int]:
    """Warms the cache, then plays the workload. Returns its start, its end and its token count."""
    schedule = Schedule(workload := load_workload(name, {}))
    prompts, never_interrupted = Prompts(Ruler(), workload.prefix_tokens), asyncio.Event()
    async with connect(server, workload.temperature) as connection:
        for calls in (schedule.primers(), list(schedule)):
            driver = Driver(connection.client, prompts, never_interrupted)
            started = time.monotonic()
            results = await driver.play(name, calls, schedule.num_users, len(calls))
    return started, time.monotonic(), sum(result.num_output_tokens for result in results)


async def monitoring(pairs: int = 24) -> None:
    """The speed with an open console and a scraper, over the speed without. Needs `chromium`.

    The browser shares this machine, so its work counts too. It is suspended in unwatched turns.
    """
    ratios = []
    with serve() as server, _browser_at(server.url) as browser_pid:
        await asyncio.sleep(10)  # the browser starts
        set_suspended(process_tree(browser_pid), True)
        async with connect(server, temperature=0.8) as connection:
            for _ in range(max(2, pairs // 2)):
                streams = [connection.start(20, 2000) for _ in range(16)]
                await streams[-1].reach(10)
                # In this order, the streams' growth and the machine's drift fall on both alike.
                off_1, on_1, on_2, off_2 = [
                    await _tokens_in_a_turn(connection, streams, browser_pid, is_watched)
                    for is_watched in (False, True, True, False)
                ]
                ratios.append((on_1 * on_2 / (off_1 * off_2)) ** 0.5)
                await disconnect(streams)
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"watched over unwatched: {statistics.geometric_mean(ratios):.3f} +- {error:.3f}")


@contextlib.contextmanager
def _browser_at(url: str) -> Iterator[int]:
    flags = "--headless --disable-gpu --disable-background-networking --remote-debugging-port=0"
    flags += " --window-size=1440,900"
    if os.geteuid() == 0:  # Chromium refuses to start as root with its sandbox on
        flags += " --no-sandbox"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = ["chromium", *flags.split(), f"--user-data-dir={profile}", url]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as browser:
            try:
                yield browser.pid
            finally:
                kill(process_tree(browser.pid))


async def _tokens_in_a_turn(
    connection: Connection, streams: list[Stream], browser_pid: int, is_watched: bool
) -> int:
    started = time.perf_counter()
    if is_watched:
        set_suspended(process_tree(browser_pid), False)
        async with connection.session.get(f"{connection.url}/metrics") as answer:
            answer.raise_for_status()
            await answer.read()
    await asyncio.sleep(started + _TURN_S - time.perf_counter())
    set_suspended(process_tree(browser_pid), True)
    for stream in streams:
        stream.check()
    return sum(at > started for stream in streams for at in stream.token_times)


if __name__ == "__main__":
    run_measurements(
        __doc__,
        start_up,
        packed_start,
        loading,
        windows,
        growth,
        ingress,
        dialects,
        streaming,
        cpu_shares,
        monitoring,
    )
