"""Whether host time grows with a reply or with the queue: python benchmarks/growth.py MODEL

Prints microseconds at a usual size and at ten times that. The engine computes nothing.
"""

import argparse
import itertools
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tokenlift.config.resolve import make_plan
from tokenlift.config.settings import parse_settings
from tokenlift.engine.start import backend_for, start_engine
from tokenlift.protocol.request import Request, Sampling
from tokenlift.protocol.scheduling import Load, Report, Ticket
from tokenlift.scheduling.queue import Queue
from tokenlift_kernels.ops import Result, Sampler
from tokenlift_kernels.state import SAMPLE, Chunks

_NUM_USERS, _NUM_TIMED = 8, 200
_DICE = np.random.default_rng(0)


def idle_pass(chunks: Chunks) -> Sampler:
    samples = np.zeros(chunks[:, 3].sum(), SAMPLE)
    samples["token"] = _DICE.integers(1000, 30_000, len(samples))
    return lambda masks=None: Result(samples)


def median_us(work: Callable[[], object]) -> float:
    def once_s() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return 1e6 * statistics.median(once_s() for _ in range(_NUM_TIMED))


def engine_figures(model: str) -> Load:
    """Returns the idle engine's load."""
    plan = make_plan(parse_settings({"model": {"id": model}}))
    backend: Any = backend_for(plan)
    backend.record = lambda *_: idle_pass
    engine = start_engine(plan, backend)
    load = engine.load()
    for user in range(_NUM_USERS):
        engine.add(Request(str(user), random.choices(range(1000, 30_000), k=50), Sampling(8000)))
    length = 0
    for wanted in (400, 4000):
        while length < _NUM_USERS * (wanted - _NUM_TIMED // 2):
            length += sum(len(progress.tokens) for progress in engine.step())
        length += _NUM_USERS * _NUM_TIMED
        print(f"A token, after {wanted:,}: {median_us(engine.step) / _NUM_USERS:.1f} us")
    return load


def queue_figures(load: Load, size: int) -> None:
    queue = Queue(parse_settings({"scheduling": {"max_queued": 2 * size}}))
    names = map(str, itertools.count())
    queue.update(Report("decoder", load))

    def serve_one() -> None:
        """One arrives, one ends, and the first in the queue gets its place."""
        assert not queue.add(Ticket(next(names), 50), 0)
        queue.update(Report("decoder", load, arrived=(held.pop(),)))
        held.extend(grant.request_id for grant in queue.grant(0))

    for _ in range(size + load.num_rows):
        assert not queue.add(Ticket(next(names), 50), 0)
    held = [grant.request_id for grant in queue.grant(0)]
    request_us, tick_us = median_us(serve_one), median_us(lambda: queue.tick(0))
    print(f"With {len(queue):,} queued: {request_us:.0f} us a request, {tick_us:.0f} us a tick")


def main(model: str) -> None:
    load = engine_figures(model)
    for size in (1000, 10_000):
        queue_figures(load, size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    main(**vars(parser.parse_args()))
