"""Where the cores' time goes under a workload: python benchmarks/shares.py URL PID WORKLOAD

PID is the command that started the server. It needs Linux's `perf`.
"""

import argparse
import asyncio
import collections
import os
import re
import signal
import subprocess
import tempfile
import time

from processes import processes
from streams import connect

from tokenlift.bench.driver import Driver
from tokenlift.bench.prompts import Prompts, Ruler
from tokenlift.bench.schedule import Schedule
from tokenlift.bench.workload import load_workload

_SAMPLES_PER_S = 997
_ROLES = {"Decoder": "Decoder", "Ingress": "HTTP", "haproxy": "HTTP", "Scheduler": "Scheduler"}
# The first that matches a Decoder's function and library.
_PARTS = {
    "matmul": r"multiply_|linear<|narrow",
    "attention": r"attend|KeyBlock|rope_and_store",
    "sampler": r"::sample|Logits",
    "threads that wait": r"Member::share\(|Member::share |ThreadPool|vdso",
    "other kernels": r"tokenlift_kernels",
    "Decoder: Python and Ray": "",
}


async def play(url: str, name: str) -> tuple[float, float, int]:
    """When it began and ended, once the cache was warm, and the number of tokens."""
    schedule = Schedule(workload := load_workload(name, {}))
    prompts, never = Prompts(Ruler(), workload.prefix_tokens), asyncio.Event()
    async with connect(url, workload.temperature) as server:
        for calls in (schedule.primers(), list(schedule)):
            driver, started = Driver(server.client, prompts, never), time.monotonic()
            results = await driver.play(name, calls, schedule.num_users, len(calls))
    return started, time.monotonic(), sum(result.num_output_tokens for result in results)


def main(url: str, pid: int, workload: str) -> None:
    roles = {one.pid: "Ray's own processes" for one in processes(pid)} | {os.getpid(): "client"}
    for name, role in _ROLES.items():
        roles |= {one.pid: role for one in processes(pid, name)}
    with tempfile.TemporaryDirectory() as folder:
        record = f"perf record -q -N -a -e cpu-clock -F {_SAMPLES_PER_S} -k monotonic"
        with subprocess.Popen(record.split(), cwd=folder) as perf:
            time.sleep(2)
            started, ended, num_tokens = asyncio.run(play(url, workload))
            perf.send_signal(signal.SIGINT)
        script = f"perf script -F pid,ip,sym,dso --time {started:.6f},{ended:.6f}"
        samples = subprocess.check_output(script.split(), cwd=folder, text=True).splitlines()
    counts: collections.Counter[str] = collections.Counter()
    for sample in samples:
        role = roles.get(int(sample.split()[0]), "idle, and the rest")
        if role == "Decoder":
            role = next(part for part, pattern in _PARTS.items() if re.search(pattern, sample))
        counts[role] += 1
    total = (ended - started) * _SAMPLES_PER_S * (os.cpu_count() or 1)
    counts["idle, and the rest"] += round(total) - len(samples)
    shares = (f"{role} {count / total:.1%}" for role, count in counts.most_common())
    print(f"{workload}: {num_tokens / (ended - started):.0f} tok/s;", "; ".join(shares))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("pid", type=int)
    parser.add_argument("workload")
    main(**vars(parser.parse_args()))
