"""Compares two engines that take turns step by step, so that the machine's noise falls on both."""

import random
import time
from dataclasses import replace

from tokenlift.config.resolve import make_plan
from tokenlift.config.settings import parse_settings
from tokenlift.engine.engine import Engine
from tokenlift.engine.start import start_engine
from tokenlift.protocol.request import Request, Sampling


def make_engine(model: str, safety: object = None, **speculation: str) -> Engine:
    args = {"model": {"id": model}, "speculation": speculation, "safety": safety}
    return start_engine(make_plan(parse_settings(args)))


def take_turns(engines: list[Engine]) -> tuple[list[float], int]:
    """Finishes their work. Returns the tokens a second of each, and how many were drafts."""
    seconds, counts, num_accepted = [0.0, 0.0], [0, 0], 0
    while busy := [index for index in (0, 1) if engines[index].has_work]:
        index = min(busy, key=lambda one: (counts[one], seconds[one]))
        started = time.perf_counter()
        progress = engines[index].step()
        seconds[index] += time.perf_counter() - started
        counts[index] += sum(len(one.tokens) for one in progress)
        num_accepted += sum(one.num_accepted for one in progress)
    return [count / spent for count, spent in zip(counts, seconds, strict=True)], num_accepted


def compare(
    sides: list[tuple[Engine, Sampling]], num_users: int, runs: int, grammar: str = ""
) -> str:
    """The second side's speed over the first's, in each run. Only the second has the grammar."""
    ratios, num_accepted, engines = [], 0, [engine for engine, _ in sides]
    for run in range(runs):
        for user in range(num_users):
            prompt = random.choices(range(1000, 30_000), k=20)
            for (engine, sampling), own in zip(sides, ["", grammar], strict=True):
                seeded = replace(sampling, seed=run * num_users + user)
                engine.add(Request(str(user), prompt, seeded, grammar=own))
        speeds, accepted = take_turns(engines)
        ratios.append(speeds[1] / speeds[0])
        num_accepted += accepted
    share = num_accepted / (runs * num_users * sides[1][1].max_tokens)
    listed = " ".join(f"{ratio:.3f}" for ratio in sorted(ratios))
    return f"{num_users} user(s): {listed}; {share:.1%} of tokens were drafts"
