"""Runs requests through a bare engine."""

import random
from dataclasses import dataclass, field

from tokenlift.protocol.request import Request, Sampling


@dataclass
class Result:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish: str | None = None
    error: str = ""
    num_cached_tokens: int = field(default=0, compare=False)
    num_accepted: int = field(default=0, compare=False)
    num_rejected: int = field(default=0, compare=False)


def random_tokens(count, seed, vocab_size=300):
    return random.Random(seed).choices(range(3, vocab_size), k=count)


def request(name, prompt, max_tokens=8, **sampling):
    return Request(str(name), prompt, Sampling(max_tokens, **sampling))


def collect(results, all_progress):
    for progress in all_progress:
        result = results.setdefault(progress.request_id, Result())
        assert result.finish is None, "progress after the end"
        if not result.tokens:
            result.num_cached_tokens = progress.num_cached_tokens
        result.tokens += progress.tokens
        result.num_accepted += progress.num_accepted
        result.num_rejected += progress.num_rejected
        result.logprobs += progress.logprobs
        result.prompt_logprobs += progress.prompt_logprobs
        result.finish, result.error = progress.finish, progress.error


def generate(engine, requests):
    results = {}
    for one in requests:
        engine.add(one)
    while engine.has_work:
        collect(results, engine.step())
    return [results[one.id] for one in requests]
