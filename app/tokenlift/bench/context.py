"""Speed at fixed prompt lengths, and whether the model still finds a fact at each depth."""

import random
import secrets
from collections.abc import Sequence

from tokenlift.bench.figures import summarize
from tokenlift.bench.record import Record, step_of
from tokenlift.bench.schedule import Call
from tokenlift.bench.target import Target
from tokenlift.protocol.errors import SetupError

_REPLY_TOKENS = 32
_BANDS = (512, 2048, 8192, 32_768, 131_072)
_WHO = ["The baker", "A sailor", "The teacher", "An old friend", "The driver", "A young doctor"]
_DID = ["walked to", "looked at", "wrote about", "came back from", "thought of", "painted"]
_WHAT = ["the river", "the market", "the old bridge", "the garden", "the station", "the hill"]
_WHEN = ["in the morning", "after the rain", "last winter", "before dinner", "on a quiet day"]
_ENDINGS = {
    "chat": "\n\nWhat is the secret code? Answer with the number alone.",
    "completions": "\n\nAs was said above, the secret code is",
}


def _prompt(num_sentences: int, depth: float, code: str, seed: int, api: str) -> str:
    rng = random.Random(seed)
    sentences = [
        " ".join(map(rng.choice, (_WHO, _DID, _WHAT, _WHEN))) + "." for _ in range(num_sentences)
    ]
    sentences.insert(round(depth * num_sentences), f"The secret code is {code}.")
    title = "".join(secrets.choice("abcdefghijklmnopqrstuvwxyz") for _ in range(6))  # a cold cache
    return f"Notes ({title}).\n\n{' '.join(sentences)}{_ENDINGS[api]}"


async def try_context(target: Target, bands: Sequence[int], depths: Sequence[float]) -> Record:
    workload = target.client.workload
    rng, api = random.Random(workload.seed), workload.api
    few, many = [
        (await target.probe(text)).num_prompt_tokens or len(text) // 4
        for text in (_prompt(count, 0, "12345", 0, api) for count in (0, 24))
    ]
    results, steps = [], []
    for band in bands or _default_bands(target.server["max_context"]):
        count = max(0, int((band - few) * 24 / max(1, many - few)))
        codes = [str(rng.randrange(10_000, 100_000)) for _ in depths]
        texts = [
            _prompt(count, depth, code, rng.getrandbits(32), api)
            for depth, code in zip(depths, codes, strict=True)
        ]
        calls = [Call(band, _REPLY_TOKENS, text=text) for text in texts]
        own = await target.ask_each(f"{band:,} tokens", calls, 1)
        found = [code in result.text for code, result in zip(codes, own, strict=False)]
        missed = [
            f"{depth:.0%}" for depth, is_found in zip(depths, found, strict=False) if not is_found
        ]
        detail = f"found {sum(found)} of {len(depths)}" + f"; not at {', '.join(missed)}" * bool(
            missed
        )
        figures = summarize(own, workload, target.bench.price)
        steps.append(step_of(figures, f"{band:,} tokens", sum(found) == len(depths), detail))
        results += own
        if target.is_interrupted:
            break
    failed = [step.name for step in steps if not step.passes]
    conclusion = "The fact was found at every depth of every length."
    if failed:
        conclusion = f"The fact was not found at every depth of: {'; '.join(failed)}."
    outcome = {"kind": "context", "conclusion": conclusion, "passes": not failed, "steps": steps}
    return target.record(results, workload).model_copy(update=outcome)


def _default_bands(max_context: object) -> list[int]:
    if not isinstance(max_context, int):
        raise SetupError("The server doesn't say how long its context is: give --bands.")
    longest = int(0.95 * max_context) - _REPLY_TOKENS
    return [*(band for band in _BANDS if band < 0.8 * longest), longest]
