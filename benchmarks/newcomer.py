"""What drafts do to a first token: python benchmarks/newcomer.py MODEL [DRAFT]

A short prompt arrives at a random moment, beside a stream that copies a text and so is drafted as
far as can be. An engine with speculation and one without take turns.
"""

import argparse
import queue
import random
import statistics
import time

from turns import make_engine

from tokenlift.engine.engine import Engine
from tokenlift.engine.loop import EngineLoop
from tokenlift.protocol.request import Progress, Request, Sampling


def first_token_s(engine: Engine, seed: int) -> float:
    news: queue.SimpleQueue[Progress] = queue.SimpleQueue()
    loop = EngineLoop(engine, lambda update: list(map(news.put, update.progress)), print)
    dice, one_row_s = random.Random(seed), engine.load().one_row_s
    loop.submit(Request("stream", list(range(2000, 2012)) * 4, Sampling(900)))
    for _ in range(3):
        news.get()
    time.sleep(dice.uniform(0, 6) * one_row_s)
    started = time.perf_counter()
    loop.submit(Request("new", dice.choices(range(1000, 30_000), k=4), Sampling(1)))
    while news.get().request_id != "new":
        pass
    elapsed_s = time.perf_counter() - started
    loop.cancel("stream")
    loop.stop()
    return elapsed_s


def main(model: str, draft: str | None, runs: int) -> None:
    speculation = {"method": "draft", "draft_model": draft} if draft else {}
    engines = {"off": make_engine(model, method="none"), "on": make_engine(model, **speculation)}
    times: dict[str, list[float]] = {name: [] for name in engines}
    for seed in range(runs):
        for name, engine in engines.items():
            times[name].append(1000 * first_token_s(engine, seed))
    for name, ms in times.items():
        mean, p90 = statistics.mean(ms), statistics.quantiles(ms, n=10)[-1]
        print(f"speculation {name}: mean {mean:.0f} ms, p90 {p90:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("draft", nargs="?")
    parser.add_argument("--runs", type=int, default=40)
    main(**vars(parser.parse_args()))
