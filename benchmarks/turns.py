"""Compares two engines that take turns step by step, so that the machine's noise falls on both."""

import random
import time
from dataclasses import replace

from tokenlift.config import parse_settings
from tokenlift.engine.engine import Engine
from tokenlift.engine.start import start_engine
from tokenlift.protocol import Request, Sampling
from tokenlift.sizing import make_plan


def make_engine(model: str, **speculation: str) -> Engine:
    plan = make_plan(parse_settings({"model": {"id": model}, "speculation": speculation}))
    return start_engine(plan)


def compare(sides: list[tuple[Engine, Sampling]], num_users: int, runs: int) -> str:
    """The second side's speed over the first's, in each run."""
    ratios, num_accepted, engines = [], 0, [engine for engine, _ in sides]
    for run in range(runs):
        for user in range(num_users):
            prompt = random.choices(range(1000, 30_000), k=20)
            for engine, sampling in sides:
                engine.add(
                    Request(str(user), prompt, replace(sampling, seed=run * num_users + user))
                )
        seconds, counts = [0.0, 0.0], [0, 0]
        while busy := [index for index in (0, 1) if engines[index].has_work]:
            index = min(busy, key=lambda one: (counts[one], seconds[one]))
            started = time.perf_counter()
            progress = engines[index].step()
            seconds[index] += time.perf_counter() - started
            counts[index] += sum(len(one.tokens) for one in progress)
            num_accepted += sum(one.num_accepted for one in progress)
        ratios.append(seconds[0] / seconds[1])
    share = num_accepted / (runs * num_users * sides[1][1].max_tokens)
    listed = " ".join(f"{ratio:.3f}" for ratio in sorted(ratios))
    return f"{num_users} user(s): {listed}; {share:.1%} of tokens were drafts"
