"""Perplexity and a small task, through the server as it is configured."""

import hashlib
import math
import textwrap
from importlib import resources
from typing import NamedTuple

from tokenlift.bench.driver import progress_bar
from tokenlift.bench.record import Quality, Record
from tokenlift.bench.schedule import Call
from tokenlift.bench.target import Target
from tokenlift.protocol.errors import SetupError

PROSE = resources.files(__package__) / "prose.txt"
_PIECE_CHARACTERS = 1500
_REPLY_TOKENS = 6
# The first three of each kind are examples in the prompts of the others.
_PAIRS = {
    "The capital of {} is": "Spain Madrid, Kenya Nairobi, Peru Lima, France Paris, Japan Tokyo, "
    "Italy Rome, Egypt Cairo, Canada Ottawa, Poland Warsaw, Greece Athens, Norway Oslo, "
    "Cuba Havana, Austria Vienna, Ireland Dublin, Thailand Bangkok, Portugal Lisbon",
    "The opposite of {} is": "up down, wet dry, early late, hot cold, fast slow, rich poor, "
    "strong weak, empty full, day night, true false, north south, win lose, buy sell, "
    "inside outside, first last, push pull",
    "The past tense of {} is": "see saw, take took, sing sang, go went, eat ate, write wrote, "
    "swim swam, bring brought, teach taught, fly flew, speak spoke, think thought, drive drove, "
    "catch caught, sleep slept, choose chose",
    "{} =": "2+3 5, 10+4 14, 6+6 12, 3+4 7, 8+5 13, 9+9 18, 12+7 19, 20+15 35, 6+2 8, 11+11 22, "
    "14+3 17, 30+40 70, 7+8 15, 25+6 31",
}


class Thresholds(NamedTuple):
    perplexity_rise_percent: float
    accuracy_drop_points: float


def task() -> list[tuple[str, str]]:
    """Each question's prompt, and its answer."""
    questions = []
    for form, listed in _PAIRS.items():
        pairs = [pair.split() for pair in listed.split(", ")]
        examples = "".join(f"{form.format(a)} {b}.\n" for a, b in pairs[:3])
        questions += [(examples + form.format(a), b) for a, b in pairs[3:]]
    return questions


def check_baseline(baseline: Record, text: str) -> Quality:
    if baseline.quality is None:
        raise SetupError("The baseline must be a record of `tokenlift bench quality`.")
    if baseline.quality.material != _digest(text):
        raise SetupError("The baseline was measured on another text or task.")
    return baseline.quality


async def measure_quality(
    target: Target, text: str, baseline: Quality | None, thresholds: Thresholds | None
) -> Record:
    logprobs, questions = await _score(target, text), task()
    calls = [Call(0, _REPLY_TOKENS, text=prompt) for prompt, _ in questions]
    results = await target.ask_each("The task", calls, 4)
    num_right = sum(
        result.text.replace(".", " ").split()[:1] == [answer]
        for result, (_, answer) in zip(results, questions, strict=False)
    )
    quality = Quality(
        material=_digest(text),
        perplexity=math.exp(-sum(logprobs) / len(logprobs)) if logprobs else "unknown",
        scored_tokens=len(logprobs),
        accuracy=num_right / len(questions),
        max_perplexity_rise_percent=thresholds and thresholds.perplexity_rise_percent,
        max_accuracy_drop_points=thresholds and thresholds.accuracy_drop_points,
    )
    conclusion = f"Perplexity is {quality.perplexity:.6} over {len(logprobs):,} tokens."
    if not logprobs:
        conclusion = "Perplexity is unknown: the server doesn't score prompts."
    conclusion += f" {num_right} of {len(questions)} answers are right."
    passes = None
    if baseline and thresholds:
        passes, verdict = _judge(quality, baseline, thresholds)
        passes &= sum(result.outcome == "completed" for result in results) == len(questions)
        conclusion += f" {verdict} It {'passes' if passes else 'fails'}."
    outcome = {"kind": "quality", "conclusion": conclusion, "passes": passes, "quality": quality}
    record = target.record(results, target.client.workload)
    return record.model_copy(update={**outcome, "cache": "as found"})


async def _score(target: Target, text: str) -> list[float]:
    """The logprobs of each piece's tokens but the first. Empty unless every piece is scored."""
    pieces = textwrap.wrap(text, _PIECE_CHARACTERS, replace_whitespace=False)
    logprobs: list[float] = []
    ask = {"model": target.client.model, "echo": True, "logprobs": 1, "max_tokens": 1}
    with progress_bar("Perplexity", len(pieces)) as show:
        for index, piece in enumerate(pieces):
            reply = await target.client.ask("/v1/completions", {**ask, "prompt": piece}, 600)
            try:
                count = reply["usage"]["prompt_tokens"]
                own = reply["choices"][0]["logprobs"]["token_logprobs"][1:count]
                logprobs += map(float, own)
            except (TypeError, LookupError):
                return []
            if len(own) != count - 1 or target.is_interrupted:
                return []
            show(index + 1, "")
    return logprobs


def _judge(quality: Quality, baseline: Quality, most: Thresholds) -> tuple[bool, str]:
    drop = round(100 * (baseline.accuracy - quality.accuracy), 6)
    passes = drop <= most.accuracy_drop_points
    verdict = (
        f"Accuracy moved by {0 - drop:+.1f} points, and may drop by {most.accuracy_drop_points:g}."
    )
    if quality.perplexity == "unknown" or baseline.perplexity == "unknown":
        return passes and quality.perplexity == baseline.perplexity, (
            f"{verdict} Perplexity can't be compared."
        )
    if quality.scored_tokens != baseline.scored_tokens:
        return False, f"{verdict} Perplexity can't be compared, because the tokenizers differ."
    rise = 100 * (quality.perplexity / baseline.perplexity - 1)
    verdict += (
        f" Perplexity moved by {rise:+.2f}%, and may rise by {most.perplexity_rise_percent:g}%."
    )
    return passes and rise <= most.perplexity_rise_percent, verdict


def _digest(text: str) -> str:
    return hashlib.sha256(repr((text, task())).encode()).hexdigest()[:16]
