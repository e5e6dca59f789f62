"""How close are logprobs to transformers', rounding to 16 bits, and the planner to a run?"""

import math
import statistics
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness import SMOL_1_7B, SMOL_135M, SMOL_360M
from harness.command_line import run_measurements
from harness.engines import make_engine
from harness.servers import PLAIN_DECODING, connect, serve, tokenlift_json
from tokenlift.protocol.request import Request, Sampling

_BUILT_IN_TEXT = Path(str(resources.files("tokenlift.bench") / "prose.txt"))


async def logprobs(
    model: str = SMOL_135M,
    dtypes: tuple[str, ...] = ("auto", "float32"),
    text: Path = _BUILT_IN_TEXT,
) -> None:
    """The mean error of a text's logprobs, against transformers in fp32."""
    tokens, expected = _reference_logprobs(model, text)
    body = {"prompt": tokens, "echo": True, "logprobs": 1, "max_tokens": 0}
    for dtype in dtypes:
        with serve(model={"id": model, "dtype": dtype}) as server:
            async with (
                connect(server) as connection,
                connection.session.post(f"{server.url}/v1/completions", json=body) as response,
            ):
                response.raise_for_status()
                found = (await response.json())["choices"][0]["logprobs"]["token_logprobs"][1:]
        print(f"dtype {dtype}: off by {(torch.tensor(found) - expected).abs().mean():.6f}")


def _reference_logprobs(model: str, text: Path) -> tuple[list[int], torch.Tensor]:
    """The text's tokens, and the logprob of each one after the first."""
    tokens = AutoTokenizer.from_pretrained(model).encode(text.read_text(encoding="utf-8"))
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.inference_mode():
        logits = reference(torch.tensor([tokens])).logits[0]
    return tokens, logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]


def rounding(
    models: tuple[str, ...] = (SMOL_135M, SMOL_360M, SMOL_1_7B),
    kinds: tuple[str, ...] = ("int8", "int4", "fp8", "cache"),
    text: Path = _BUILT_IN_TEXT,
) -> None:
    """The change in a text's perplexity with each `model.quantization`, or with an int8 cache."""
    for model in models:
        tokens = AutoTokenizer.from_pretrained(model).encode(text.read_text(encoding="utf-8"))
        whole = _loss(tokens, model)
        for kind in kinds:
            if kind == "cache":
                loss = _loss(tokens, model, engine={"kv_cache_dtype": "int8"})
            else:
                loss = _loss(tokens, model, model={"quantization": kind})
            print(f"{model}, {kind}: {math.exp(loss - whole) - 1:+.2%}")


def _loss(tokens: list[int], model_id: str, **sections: Any) -> float:
    """The mean, on a bare engine."""
    engine, logprobs = make_engine(model_id, **sections), []
    engine.add(Request("text", tokens, Sampling(1, num_logprobs=0, score_prompt=True)))
    while engine.has_work:
        logprobs += [one.chosen for progress in engine.step() for one in progress.prompt_logprobs]
    return -statistics.mean(logprobs)


def planner(
    calibrate_on: tuple[str, ...] = ("solo", "crowd40", "long"),
    predict: tuple[str, ...] = ("chat8", "prefix", "mixed", "bursty"),
    runs: int = 3,
) -> None:
    """Calibrates `tokenlift plan` on some workloads, and checks what it predicts for others."""
    with tempfile.TemporaryDirectory() as folder:
        with serve(**PLAIN_DECODING) as server:
            records = {
                (run, name): server.bench(name, out=Path(folder, f"{run}-{name}"))
                for run in range(runs)
                for name in dict.fromkeys([*calibrate_on, *predict])
            }
        calibration = [f"{folder}/{run}-{name}" for run, name in records if name in calibrate_on]
        for name in predict:
            options = "--model", SMOL_135M, "--workload", name, "--replicas", 1
            predicted = tokenlift_json("plan", *options, "--calibrate", *calibration)
            measured = [records[run, name] for run in range(runs)]
            rate = statistics.median(record["output_tokens_per_s"] for record in measured)
            p95s_ms = [record["latency_ms"]["ttft"]["p95"] for record in measured]
            print(
                f"{name}: {predicted['output_tokens_per_s']:.0f} tok/s predicted, {rate:.0f} "
                f"measured; first token p95 {predicted['latency_ms']['ttft']['p95']:.0f} ms "
                f"predicted, {statistics.median(p95s_ms):.0f} measured "
                f"({min(p95s_ms):.0f} to {max(p95s_ms):.0f})"
            )


if __name__ == "__main__":
    run_measurements(__doc__, logprobs, rounding, planner)
