"""The engine without a server: python benchmarks/bare.py MODEL WORKLOAD... [--quantization int8]

Plays built-in workloads of `tokenlift bench`, with speculation off, and prints a line of JSON for
each. Run it with no server up.
"""

import argparse
import json
import random
import statistics
import time

from tokenlift.bench.schedule import Call, Schedule
from tokenlift.bench.workload import load_workload
from tokenlift.config.resolve import make_plan
from tokenlift.config.settings import parse_settings
from tokenlift.engine.engine import Engine
from tokenlift.engine.start import start_engine
from tokenlift.protocol.request import Request, Sampling


def tokens(count: int) -> list[int]:
    return random.choices(range(1000, 30_000), k=count)


def play(engine: Engine, name: str) -> dict[str, object]:
    schedule = Schedule(workload := load_workload(name, {}))
    prefix, top_p = tokens(workload.prefix_tokens), 0.95 if workload.temperature else 1.0

    def run(calls: list[Call]) -> list[float]:
        """Each one's time to its first token."""
        sent_at: dict[str, float] = {}
        num_running, waits_s = 0, []
        while calls or num_running:
            while calls and num_running < (schedule.num_users or 1):
                call, num_running = calls.pop(), num_running + 1
                rules = Sampling(
                    call.output_tokens,
                    seed=call.seed,
                    temperature=workload.temperature,
                    top_p=top_p,
                )
                engine.add(Request(str(call.seed), prefix + tokens(call.prompt_tokens), rules))
                sent_at[str(call.seed)] = time.perf_counter()
            for progress in engine.step():
                num_running -= progress.finish is not None
                if progress.tokens and progress.request_id in sent_at:
                    waits_s.append(time.perf_counter() - sent_at.pop(progress.request_id))
        return waits_s

    run([Call(50, 20, prefix=0)])
    started = time.perf_counter()
    waits_s = run(list(schedule))
    rate = sum(call.output_tokens for call in schedule) / (time.perf_counter() - started)
    wait_ms = 1000 * statistics.median(waits_s)
    return {"workload": name, "tokens_per_s": round(rate, 1), "ttft_ms": round(wait_ms, 1)}


def main(model: str, workloads: list[str], **formats: str) -> None:
    args = {"model": {"id": model, **formats}, "speculation": {"method": "none"}}
    engine = start_engine(make_plan(parse_settings(args)))
    for name in workloads:
        print(json.dumps(play(engine, name)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--quantization", default="none")
    parser.add_argument("--dtype", default="auto")
    main(**vars(parser.parse_args()))
