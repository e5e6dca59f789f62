"""Bare engines: the engine in this process, with no Ray and no HTTP.

Only this module, the simulated H100 and `templates.py` import the engine's internals.
"""

import itertools
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig

from tokenlift.config.cache_layout import CacheLayout
from tokenlift.config.checkpoints import find_target
from tokenlift.config.engine_config import EngineConfig
from tokenlift.config.resolve import resolve_config
from tokenlift.config.settings import ModelSettings, parse_settings
from tokenlift.engine.engine import Engine
from tokenlift.engine.start import backend_for, start_engine
from tokenlift.frontend.grammar_check import check
from tokenlift.models.checkpoint.random_weights import RandomCheckpoint
from tokenlift.models.families import gemma3
from tokenlift.models.transformer import Transformer
from tokenlift.protocol.request import Request, Sampling
from tokenlift.protocol.scheduling import Load, Report, Ticket
from tokenlift.scheduling.queue import Queue
from tokenlift.text.reply.grammar import json_grammar
from tokenlift.text.schema.branches import reduce_schema
from tokenlift_kernels.cpu import CpuBackend
from tokenlift_kernels.ops import Result, Sampler
from tokenlift_kernels.state import SAMPLE, ForwardBatch

__all__ = ["Engine", "Request", "Sampling"]  # the scripts take these from here


def random_tokens(count: int) -> list[int]:
    return random.choices(range(1000, 30_000), k=count)


def make_engine(model_id: str, **settings: Any) -> Engine:
    """Each keyword is a section of the settings. Speculation is off unless one turns it on."""
    settings["model"] = {"id": model_id, **settings.get("model", {})}
    return start_engine(
        resolve_config(parse_settings({"speculation": {"method": "none"}, **settings}))
    )


def schema_grammar(schema: dict[str, Any]) -> str:
    return check("lark", *json_grammar(reduce_schema(schema, is_strict=True)))


def compare(
    baseline: tuple[Engine, Sampling],
    variant: tuple[Engine, Sampling],
    num_users: int,
    runs: int,
    grammar: str = "",
) -> str:
    """The variant's speed over the baseline's, in each run. Only the variant has the grammar."""
    ratios, num_accepted = [], 0
    for run in range(runs):
        for user in range(num_users):
            prompt = random_tokens(20)
            for (engine, sampling), own_grammar in [(baseline, ""), (variant, grammar)]:
                seeded = replace(sampling, seed=run * num_users + user)
                engine.add(Request(str(user), prompt, seeded, grammar=own_grammar))
        speeds, accepted = _step_in_turn([baseline[0], variant[0]])
        ratios.append(speeds[1] / speeds[0])
        num_accepted += accepted
    share = num_accepted / (runs * num_users * variant[1].max_tokens)
    drafts = f"; {share:.1%} of tokens were accepted drafts" if num_accepted else ""
    return f"{num_users} user(s): {' '.join(f'{ratio:.3f}' for ratio in sorted(ratios))}{drafts}"


def _step_in_turn(engines: list[Engine]) -> tuple[list[float], int]:
    """Steps whichever engine is behind, so that the machine's drift falls on both alike.

    Returns the tokens a second of each, and the number of accepted draft tokens.
    """
    seconds, counts, num_accepted = [0.0, 0.0], [0, 0], 0
    while busy := [index for index in (0, 1) if engines[index].has_work]:
        index = min(busy, key=lambda one: (counts[one], seconds[one]))
        started = time.perf_counter()
        progress = engines[index].step()
        seconds[index] += time.perf_counter() - started
        counts[index] += sum(len(one.tokens) for one in progress)
        num_accepted += sum(one.num_accepted for one in progress)
    return [count / spent for count, spent in zip(counts, seconds, strict=True)], num_accepted


def _skip_forward_pass(backend: Any, next_tokens: Callable[[int], object]) -> Any:
    """Makes a back end compute nothing. A step's samples are `next_tokens(count)`."""

    def forward(chunks: ForwardBatch) -> Sampler:
        samples = np.zeros(chunks.num_logits, SAMPLE)
        samples["token"] = next_tokens(len(samples))
        return lambda masks=None: Result(samples)

    backend.record = lambda *_: forward
    return backend


def make_stub_engine(model_id: str) -> Engine:
    """An engine that draws random tokens, so that a step takes only the host's time."""
    config, rng = (
        resolve_config(parse_settings({"model": {"id": model_id}})),
        np.random.default_rng(0),
    )
    backend = _skip_forward_pass(
        backend_for(config), lambda count: rng.integers(1000, 30_000, count)
    )
    return start_engine(config, backend)


def build_stub_server(args: Mapping[str, Any]) -> object:
    """An `import_path` for Serve. Its Decoder computes nothing, and takes 10 ms a step."""
    from tokenlift.deployments.application import build_application
    from tokenlift.deployments.decoder import Decoder

    def slow_token(count: int) -> int:
        time.sleep(0.01)
        return 1000

    class StubDecoder(Decoder):
        def make_backend(self, config: Any) -> Any:
            return _skip_forward_pass(super().make_backend(config), slow_token)

    return build_application(args, StubDecoder)


def scheduler_cycle(idle_load: Load, num_queued: int) -> Callable[[], None]:
    """Fills a queue. In each call, one request arrives, one ends, and the next is admitted."""
    queue = Queue(parse_settings({"scheduling": {"max_queued": 2 * num_queued}}))
    request_ids = map(str, itertools.count())
    queue.update(Report("decoder", idle_load))
    for _ in range(num_queued + idle_load.num_rows):
        assert not queue.add(Ticket(next(request_ids), 50), 0)
    admitted = [grant.request_id for grant in queue.grant(0)]

    def cycle() -> None:
        assert not queue.add(Ticket(next(request_ids), 50), 0)
        queue.update(Report("decoder", idle_load, arrived=(admitted.pop(),)))
        admitted.extend(grant.request_id for grant in queue.grant(0))

    return cycle


def packed_share(dtype: str) -> float:
    """The memory that 16-bit weights take on this processor by default, over their size."""
    sizes: list[int] = []

    def allocate(num_bytes: int) -> Any:
        sizes.append(num_bytes)
        return np.empty(num_bytes, np.uint8)

    weights = torch.zeros(64, 4096, dtype=getattr(torch, dtype))
    CpuBackend(1, allocate=allocate, multiplies_in_int16=True).matrix(weights)
    return sum(sizes) / weights.nbytes


def model_loader(model_id: str) -> tuple[Callable[[], object], int]:
    """A function that loads the model for two threads, and the bytes of its weights."""
    checkpoint = find_target(ModelSettings(id=model_id))
    spec, backend = checkpoint.spec, CpuBackend(2, multiplies_in_int16=True)

    def load() -> object:
        return Transformer(checkpoint, backend, spec.max_positions, spec.vocab_size)

    return load, spec.weight_bytes


def make_gemma_engine(num_layers: int, window: int, length: int) -> tuple[Engine, CacheLayout]:
    """With Gemma 3's pattern of layers and a CPU's default sizes, but narrow random weights."""
    widths = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    spec = gemma3.read(
        AutoConfig.for_model(
            "gemma3_text", num_hidden_layers=num_layers, sliding_window=window, **widths, **heads
        )
    )
    config = EngineConfig(
        checkpoint=RandomCheckpoint(spec),
        max_context=length,
        page_size=16,
        num_pages=length // 16,
        num_rows=64,
        max_step_tokens=512,
    )
    return Engine(config, CpuBackend(2)), config.cache_layout
