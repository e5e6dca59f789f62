"""What a request and a token cost outside the engine: python benchmarks/front.py URL PID

Start the server with `import_path: front:build` and `PYTHONPATH=benchmarks`. Its engine
then computes nothing, and takes 10 ms a step.
"""

import argparse
import asyncio
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from processes import processes
from streams import Server, connect

_NUM_USERS, _PROMPT = 64, 50
_PARTS = ["tokenlift:Ingress", "tokenlift:Scheduler", "tokenlift:Decoder", "haproxy -"]


def build(args: Mapping[str, Any]) -> object:
    from tokenlift.deployments.application import build_application
    from tokenlift.deployments.decoder import Decoder
    from tokenlift_kernels.ops import Result, Sampler
    from tokenlift_kernels.state import SAMPLE, Chunks

    def idle_pass(chunks: Chunks) -> Sampler:
        time.sleep(0.01)
        samples = np.zeros(chunks[:, 3].sum(), SAMPLE)
        samples["token"] = 1000
        return lambda masks=None: Result(samples)

    class IdleDecoder(Decoder):
        def make_backend(self, plan: Any) -> Any:
            backend: Any = super().make_backend(plan)
            backend.record = lambda *_: idle_pass
            return backend

    return build_application(args, IdleDecoder)


async def cpu_s(server: Server, pid: int, num_requests: int, num_tokens: int) -> list[float]:
    """The processor time of each part, for one request."""

    def read() -> list[float]:
        return [sum(sum(p.cpu_times()[:2]) for p in processes(pid, part)) for part in _PARTS]

    async def user() -> None:
        for _ in left:
            await server.start(_PROMPT, num_tokens).finish()

    left, before, started = iter(range(num_requests)), read(), time.perf_counter()
    await asyncio.gather(*(user() for _ in range(_NUM_USERS)))
    rate = num_requests / (time.perf_counter() - started)
    print(f"{num_tokens} token(s) a request: {rate:.0f} requests/s here")
    return [(b - a) / num_requests for a, b in zip(before, read(), strict=True)]


async def main(url: str, pid: int) -> None:
    async with connect(url) as server:
        short, long = await cpu_s(server, pid, 5000, 1), await cpu_s(server, pid, 512, 201)
    for part, one, many in zip(_PARTS, short, long, strict=True):
        print(
            f"{part:20}{1e3 * one:6.2f} ms a request ({1 / one:5.0f} a second on a core of its "
            f"own), {1e6 * (many - one) / 200:4.0f} us a token"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("pid", type=int)
    asyncio.run(main(**vars(parser.parse_args())))
