"""How many tokens a second does Tokenlift give, and how soon does the first one come?"""

import itertools
import json
import statistics
import subprocess
import tempfile
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download

from harness import GRANITE, SMOL_1_7B, SMOL_135M, SMOL_360M
from harness.command_line import run_measurements
from harness.engines import Engine, Request, Sampling, compare, make_engine, random_tokens
from harness.hybrid import save_random_hybrid
from harness.peers import serve_peer
from harness.servers import PLAIN_DECODING, Server, serve, suspended, tokenlift_command
from tokenlift.bench.schedule import Call, Schedule
from tokenlift.bench.workload import Workload, load_workload

_WORKLOADS = ("solo", "chat8", "crowd40", "long", "prefix")
_QUANTIZATIONS = ("none", "int8")
_SPARE_TOKENS = 256  # in each user's share of a peer's context

_Workloads = dict[str, dict[str, int]]  # built-in workloads, each with the fields to change in it
_Figures = tuple[float, float]  # tokens a second, and the median milliseconds to a first token
_Player = Callable[[str, str, _Workloads], Iterator[_Figures]]  # of a model and a quantization


def server(
    model: str = SMOL_135M,
    workloads: tuple[str, ...] = _WORKLOADS,
    quantizations: tuple[str, ...] = _QUANTIZATIONS,
    runs: int = 3,
    peer: str = "",
) -> None:
    """The built-in workloads of `tokenlift bench`, on the whole server and a bare engine in turn.

    A peer takes turns too. It is a command that starts another server, in which {port}, {users},
    {context} (the tokens that all users need together) and {quantization} are filled in.
    """
    players = {"server": _on_server, "bare engine": _on_bare_engine, **_peer_player(peer)}
    _take_turns(players, model, {name: {} for name in workloads}, quantizations, runs)


def share(
    model: str = SMOL_135M,
    workloads: tuple[str, ...] = _WORKLOADS,
    quantization: str = "none",
    runs: int = 7,
) -> None:
    """The server's speed as a share of the bare engine's, and the time it adds to a first token.

    They take turns of a few seconds, so that the machine's drift falls on both alike. All the
    server's processes are suspended during the bare engine's turns.
    """
    bare = make_engine(model, model={"quantization": quantization})
    with serve(model={"id": model, "quantization": quantization}, **PLAIN_DECODING) as running:
        for name in workloads:
            shares, added_ms = [], []
            for _ in range(runs):
                rate, ttft_ms = _bench(running, name, {})
                with suspended(running.processes()):
                    bare_rate, bare_ttft_ms = _play(bare, load_workload(name, {}))
                shares.append(rate / bare_rate)
                added_ms.append(ttft_ms - bare_ttft_ms)
            print(
                f"{name}: {statistics.median(shares):.3f} of the bare engine's speed "
                f"({min(shares):.3f} to {max(shares):.3f}), first token "
                f"{statistics.median(added_ms):+.1f} ms"
            )


def engine(
    model: str = SMOL_135M,
    workloads: tuple[str, ...] = _WORKLOADS,
    quantizations: tuple[str, ...] = _QUANTIZATIONS,
    dtype: str = "auto",
    runs: int = 1,
) -> None:
    """The same workloads on a bare engine alone, with no Ray and no HTTP."""
    players: dict[str, _Player] = {"bare engine": partial(_on_bare_engine, dtype=dtype)}
    _take_turns(players, model, {name: {} for name in workloads}, quantizations, runs)


def experts(model: str = GRANITE, runs: int = 3, peers: tuple[str, ...] = ("",)) -> None:
    """One user, eight users and a long prompt, with experts. Each peer is as in `server`."""
    _three_loads(model, runs, peers)


def hybrid(folder: str = "runs/hybrid", runs: int = 3, peers: tuple[str, ...] = ("",)) -> None:
    """The same on Qwen3.5-0.8B's shape. A new folder gets its random weights."""
    if not Path(folder).exists():
        save_random_hybrid(Path(folder))
    _three_loads(folder, runs, peers)


def checkpoint(model: str = SMOL_1_7B, runs: int = 3, peers: tuple[str, ...] = ("",)) -> None:
    """The same on any model, such as a GGUF file that the peers serve too."""
    _three_loads(model, runs, peers)


def _three_loads(model: str, runs: int, peers: tuple[str, ...]) -> None:
    players: dict[str, _Player] = {"server": _on_server}
    for number, command in enumerate(filter(None, peers), 1):
        players[f"peer {number}"] = _peer_player(command)["peer"]
    workloads = {
        "solo": {"requests": 2, "output_tokens": 64},
        "chat8": {"requests": 8, "output_tokens": 64},
        "long": {"requests": 1, "prompt_tokens": 1000, "output_tokens": 2},
    }
    _take_turns(players, model, workloads, ("none",), runs)


def _take_turns(
    players: dict[str, _Player],
    model: str,
    workloads: _Workloads,
    quantizations: tuple[str, ...],
    runs: int,
) -> None:
    """Each player starts anew for its turn, so that it has the machine to itself."""
    for quantization in quantizations:
        figures = defaultdict(list)
        for who, play in [*players.items()] * runs:
            for name, figure in zip(workloads, play(model, quantization, workloads), strict=True):
                figures[name, who].append(figure)
        for name, who in itertools.product(workloads, players):
            rates, ttfts_ms = zip(*figures[name, who], strict=True)
            print(
                f"{name}, quantization {quantization}, {who}: {statistics.median(rates):.1f} tok/s "
                f"({min(rates):.1f} to {max(rates):.1f}), "
                f"first token {statistics.median(ttfts_ms):.0f} ms "
                f"({min(ttfts_ms):.0f} to {max(ttfts_ms):.0f})"
            )


def _on_server(model: str, quantization: str, workloads: _Workloads) -> Iterator[_Figures]:
    with serve(model={"id": model, "quantization": quantization}, **PLAIN_DECODING) as running:
        for name, changes in workloads.items():
            yield _bench(running, name, changes)


def _peer_player(command: str) -> dict[str, _Player]:
    def play(_model: str, quantization: str, workloads: _Workloads) -> Iterator[_Figures]:
        for name, changes in workloads.items():
            schedule = Schedule(workload := load_workload(name, changes))
            longest = max(call.prompt_tokens + call.output_tokens for call in schedule)
            users = schedule.num_users or 1
            context = users * (workload.prefix_tokens + longest + _SPARE_TOKENS)
            with serve_peer(command, users=users, context=context, quantization=quantization) as it:
                yield _bench(it, name, changes)

    return {"peer": play} if command else {}


def _bench(running: Server, name: str, changes: dict[str, int]) -> _Figures:
    record = running.bench(
        name, *(f"--{key.replace('_', '-')}={value}" for key, value in changes.items())
    )
    return record["output_tokens_per_s"], record["latency_ms"]["ttft"]["p50"]


def _on_bare_engine(
    model: str, quantization: str, workloads: _Workloads, dtype: str = "auto"
) -> Iterator[_Figures]:
    bare = make_engine(model, model={"quantization": quantization, "dtype": dtype})
    for name, changes in workloads.items():
        yield _play(bare, load_workload(name, changes))


def _play(bare: Engine, workload: Workload) -> _Figures:
    schedule = Schedule(workload)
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


def shared_prefix(model: str = SMOL_1_7B, length: int = 4000, runs: int = 10) -> None:
    """Decoding behind one long prefix that all users share, over decoding with no prefix."""
    engines, prefixes = [make_engine(model), make_engine(model)], [[], random_tokens(length)]
    for first, num_users in itertools.pairwise([0, 1, 8, 32]):
        for engine, prefix in zip(engines, prefixes, strict=True):
            for user in map(str, range(first, num_users)):
                engine.add(Request(user, prefix + random_tokens(8), Sampling(1000)))
                while not any(one.request_id == user and one.tokens for one in engine.step()):
                    pass
        pairs = [[timeit.timeit(one.step, number=3) for one in engines] for _ in range(runs)]
        ratios = [plain_s / shared_s for plain_s, shared_s in pairs]
        print(
            f"{num_users} user(s): {statistics.median(ratios):.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )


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
    run_measurements(
        __doc__,
        server,
        share,
        engine,
        experts,
        hybrid,
        checkpoint,
        default_model,
        batching,
        shared_prefix,
        fallback,
    )
