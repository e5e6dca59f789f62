"""Experts, recurrent layers and shared keys give the same bits however a request comes to run."""

from dataclasses import replace

import pytest

from tests.engine.test_speculation import steady_costs  # noqa: F401
from tests.generate import generate, random_tokens, request
from tests.models import variants
from tokenlift.config.resolve import resolve_config
from tokenlift.config.settings import parse_settings
from tokenlift.engine.start import backend_for, start_engine

FAMILIES = [*variants.with_experts(0, {}), *variants.hybrids(), *variants.gemma4(0)]


@pytest.mark.parametrize("quantization", ["none", "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_has_the_same_bits_as_alone(tmp_path, family, quantization):
    folder = str(variants.save(tmp_path, family, window=40))

    def start(threads, speculation=None, **engine):
        args = {"model": {"id": folder, "quantization": quantization}, "engine": engine}
        config = resolve_config(
            parse_settings(args | {"speculation": speculation or {"method": "none"}})
        )
        return start_engine(config, backend_for(replace(config, threads=threads)))

    requests = [
        request(n, random_tokens(length, n), 70, temperature=1.0, seed=n, num_logprobs=2)
        for n, length in enumerate([1, 17, 48, 75, 130])
    ]
    alone = start(1, prefix_cache=False)
    expected = [generate(alone, [one])[0] for one in requests]

    crowd = start(3)
    assert generate(crowd, requests) == expected
    (again,) = generate(crowd, requests[-1:])
    assert (again, again.num_cached_tokens) == (expected[-1], 128)

    drafts = {"method": "draft", "draft_model": folder}
    cramped = start(2, drafts, kv_cache_tokens=256, max_batch_size=5, max_step_tokens=13)
    results = generate(cramped, requests) + generate(cramped, requests[:1])
    assert results == expected + expected[:1]
    assert results[-1].num_accepted > 0 < cramped.stats.num_preemptions

    # In a failover, another Decoder gets the request with its output so far.
    moved = replace(requests[3], output=tuple(expected[3].tokens[:29]))
    (rest,) = generate(alone, [moved])
    assert (rest.tokens, rest.logprobs) == (expected[3].tokens[29:], expected[3].logprobs[29:])
