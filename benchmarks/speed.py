"""How many tokens a second does Tokenlift give, and how soon does the first one come?"""

import json
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from huggingface_hub import snapshot_download

from harness import SMOL_1_7B, SMOL_135M, SMOL_360M
from harness.command_line import run_measurements
from harness.engines import Engine, Request, Sampling, compare, make_engine, random_tokens
from harness.servers import PLAIN_DECODING, serve, tokenlift_command
from tokenlift.bench.schedule import Call, Schedule
from tokenlift.bench.workload import load_workload

_WORKLOADS = ("solo", "chat8", "crowd40", "long", "prefix")
_QUANTIZATIONS = ("none", "int8")


def server(
    model: str = SMOL_135M,
    workloads: tuple[str, ...] = _WORKLOADS,
    quantizations: tuple[str, ...] = _QUANTIZATIONS,
    runs: int = 3,
) -> None:
    """The built-in workloads of `tokenlift bench`, through the whole server."""
    _serve_workloads(model, {name: [name] for name in workloads}, quantizations, runs)


def large_model(
    model: str = SMOL_1_7B, quantizations: tuple[str, ...] = _QUANTIZATIONS, runs: int = 3
) -> None:
    """`solo` and `chat8` on a larger model, with one request for each user."""
    workloads = {"solo": ["solo", "--requests=1"], "chat8": ["chat8", "--requests=8"]}
    _serve_workloads(model, workloads, quantizations, runs)


def _serve_workloads(
    model: str, workloads: dict[str, list[str]], quantizations: tuple[str, ...], runs: int
) -> None:
    for quantization in quantizations:
        figures = defaultdict(list)
        with serve(model={"id": model, "quantization": quantization}, **PLAIN_DECODING) as running:
            for name in [*workloads] * runs:
                record = running.bench(*workloads[name])
                ttft_ms = record["latency_ms"]["ttft"]["p50"]
                figures[name].append((record["output_tokens_per_s"], ttft_ms))
        _print_medians(figures, quantization)


def engine(
    model: str = SMOL_135M,
    workloads: tuple[str, ...] = _WORKLOADS,
    quantizations: tuple[str, ...] = _QUANTIZATIONS,
    dtype: str = "auto",
    runs: int = 3,
) -> None:
    """The same workloads on a bare engine, with no Ray and no HTTP."""
    for quantization in quantizations:
        bare = make_engine(model, model={"quantization": quantization, "dtype": dtype})
        figures = defaultdict(list)
        for name in [*workloads] * runs:
            figures[name].append(_play(bare, name))
        _print_medians(figures, quantization)


def _play(bare: Engine, name: str) -> tuple[float, float]:
    """Returns tokens a second, and the median time to a first token in milliseconds."""
    schedule = Schedule(workload := load_workload(name, {}))
    prefix, top_p = random_tokens(workload.prefix_tokens), 0.95 if workload.temperature else 1.0

    def run(calls: list[Call]) -> list[float]:
        sent_at: dict[str, float] = {}
        num_running, ttfts_s = 0, []
        while calls or num_running:
            while calls and num_running < (schedule.num_users or 1):
                call, num_running = calls.pop(), num_running + 1
                sampling = Sampling(
                    call.output_tokens,
                    seed=call.seed,
                    temperature=workload.temperature,
                    top_p=top_p,
                )
                prompt = prefix + random_tokens(call.prompt_tokens)
                bare.add(Request(str(call.seed), prompt, sampling))
                sent_at[str(call.seed)] = time.perf_counter()
            for progress in bare.step():
                num_running -= progress.finish is not None
                if progress.tokens and progress.request_id in sent_at:
                    ttfts_s.append(time.perf_counter() - sent_at.pop(progress.request_id))
        return ttfts_s

    run([Call(50, 20, prefix=0)])  # warms the engine up, and caches the shared prefix
    started = time.perf_counter()
    ttfts_s = run(list(schedule))
    rate = sum(call.output_tokens for call in schedule) / (time.perf_counter() - started)
    return rate, 1000 * statistics.median(ttfts_s)


def _print_medians(figures: dict[str, list[tuple[float, float]]], quantization: str) -> None:
    for name, runs in figures.items():
        rate, ttft_ms = map(statistics.median, zip(*runs, strict=True))
        print(f"{name} ({quantization=!s}): {rate:.1f} tok/s, first token {ttft_ms:.0f} ms")


def default_model(model: str = SMOL_360M, quantizations: tuple[str, ...] = _QUANTIZATIONS) -> None:
    """What one user of the default model waits for a first token, and for 200 tokens."""
    for quantization in quantizations:
        with serve(model={"id": model, "quantization": quantization}, **PLAIN_DECODING) as running:
            ttft = running.bench("solo", "--requests=20", "--output-tokens=1")["latency_ms"]["ttft"]
            e2e = running.bench("solo", "--requests=5", "--output-tokens=200")["latency_ms"]["e2e"]
        print(
            f"quantization {quantization}: first token p95 {ttft['p95']:.0f} ms; 200 tokens: "
            f"median {e2e['p50'] / 1000:.1f} s, slowest {e2e['max'] / 1000:.1f} s"
        )


def batching(requests: int = 40) -> None:
    """Bursts of mixed lengths under each batching policy. The report and plot go to runs/."""
    sweep = (
        f"bench sweep bursty --rate 1 --requests {requests} --ttft-ms 4000 --tpot-ms 120 "
        f"--headroom 0 --model {SMOL_135M} --set speculation.method=none "
        "--set scheduling.batching=static,dynamic,continuous "
        "--set scheduling.max_queue_delay_ms=200 --set scheduling.preferred_batch_sizes=[8]"
    )
    # Status 3 means that no policy met the SLO, which on a slow machine is a result too.
    if (status := subprocess.call(tokenlift_command(*sweep.split()))) not in (0, 3):
        raise SystemExit(status)


def fallback(model: str = SMOL_135M, output_tokens: int = 50, runs: int = 3) -> None:
    """The speed of the transformers fallback over the tuned path's, on the same weights.

    The model must be a Llama. Relabelled as ERNIE 4.5, it has the same matrices and no tuned path.
    """
    source = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))
    config = json.loads((source / "config.json").read_text())
    config |= {"model_type": "ernie4_5", "architectures": ["Ernie4_5ForCausalLM"]}
    config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    with tempfile.TemporaryDirectory() as folder:
        for file in source.iterdir():
            if file.name != "config.json":
                Path(folder, file.name).symlink_to(file)
        Path(folder, "config.json").write_text(json.dumps(config))
        tuned, relabelled = ((make_engine(one), Sampling(output_tokens)) for one in (model, folder))
        for num_users in (1, 8):
            print("fallback over tuned,", compare(tuned, relabelled, num_users, runs))


if __name__ == "__main__":
    run_measurements(__doc__, server, engine, large_model, default_model, batching, fallback)
