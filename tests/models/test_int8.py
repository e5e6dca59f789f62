"""`model.quantization` and `engine.kv_cache_dtype`, from the settings to the tokens."""

import pytest
from transformers import AutoTokenizer

from tests.engine.test_speculation import steady_costs  # noqa: F401
from tests.generate import generate, random_tokens, request
from tests.models import variants
from tests.models.test_parity import errors
from tokenlift.bench.quality import PROSE
from tokenlift.config.checkpoints import find_draft
from tokenlift.config.machine import Machine
from tokenlift.config.resolve import resolve_config
from tokenlift.config.settings import parse_settings
from tokenlift.engine.start import start_engine
from tokenlift.protocol.errors import SetupError
from tokenlift_kernels.cpu import CpuBackend


def config_of(folder, engine=None, speculation=None, **model):
    args = {
        "model": {"id": str(folder), "quantization": "int8", **model},
        "engine": {"kv_cache_tokens": 1024, "threads": 2, **(engine or {})},
        "speculation": speculation or {"method": "none"},
    }
    return resolve_config(parse_settings(args), Machine(4, 4, 2**34))


@pytest.mark.parametrize("family", variants.NATIVE)
def test_each_family_stays_near_transformers(tmp_path, family):
    """Random weights magnify rounding. A misplaced scale or bias moves logprobs by about 1."""
    folder = variants.save(tmp_path, family)
    own, _ = errors(
        start_engine(config_of(folder, max_context=1024)), folder, random_tokens(100, 1)
    )
    assert 1e-3 < own.mean() < 0.1


def test_two_shards_stay_near_transformers(sharded, tiny_model):
    with sharded(config_of(tiny_model, {"threads": 1}, tensor_parallel=2)) as engine:
        assert 1e-3 < errors(engine, tiny_model, random_tokens(100, 1))[0].mean() < 0.1


def test_perplexity_on_prose_rises_by_under_a_percent(smol_model):
    tokens = AutoTokenizer.from_pretrained(smol_model).encode(PROSE.read_text())
    pieces = [
        request(first, tokens[first : first + 400], 1, num_logprobs=0, score_prompt=True)
        for first in range(0, len(tokens), 400)
    ]

    def loss(quantization):
        results = generate(start_engine(config_of(smol_model, quantization=quantization)), pieces)
        return -sum(one.chosen for r in results for one in r.prompt_logprobs) / len(tokens)

    assert 0 < abs(loss("int8") - loss("none")) < 0.00995


@pytest.mark.parametrize(
    ("model", "cache"),
    [
        ({}, {}),
        ({"quantization": "none", "dtype": "bfloat16"}, {}),
        ({"quantization": "int4"}, {"kv_cache_dtype": "int8"}),
        ({"quantization": "fp8"}, {}),
    ],
    ids=str,
)
def test_output_is_bit_identical_in_a_crowd_with_drafts_and_preemption(tiny_model, model, cache):
    requests = [
        request(n, random_tokens(9 + 30 * n, n), 60, temperature=0.3 * n, seed=n, num_logprobs=2)
        for n in range(5)
    ]
    config = config_of(tiny_model, cache, **model)
    lone = start_engine(config, CpuBackend(1, multiplies_in_bfloat16="dtype" in model))
    expected = [generate(lone, [one])[0] for one in requests]
    cramped = {"kv_cache_tokens": 256, "max_batch_size": 5, "max_step_tokens": 37, **cache}
    drafts = {"method": "draft", "draft_model": str(tiny_model)}
    engine = start_engine(config_of(tiny_model, cramped, drafts, **model))
    results = generate(engine, requests) + generate(engine, requests[:1])
    assert results == expected + expected[:1]
    assert results[-1].num_accepted > 0 < engine.stats.num_preemptions


@pytest.mark.parametrize(
    ("quantization", "share", "bound"), [("int4", 4.5 / 16, 0.7), ("fp8", 0.508, 0.25)]
)
def test_int4_and_fp8_shrink_the_layers_and_keep_the_tables_in_int8(
    tiny_model, quantization, share, bound
):
    config, whole = (config_of(tiny_model, quantization=one) for one in (quantization, "none"))
    small, large = (one.model.layers[0].feed_forward.up.num_bytes(2) for one in (config, whole))
    assert small / large == pytest.approx(share, abs=1e-3)
    assert config.model.head == config_of(tiny_model).model.head
    assert config.build.weights not in (whole.build.weights, config_of(tiny_model).build.weights)
    assert 0.02 < errors(start_engine(config), tiny_model, random_tokens(100, 1))[0].mean() < bound


@pytest.mark.parametrize("family", ["llama", "gemma4", "gpt_oss", "qwen3_next", "gpt_neox"])
def test_an_int8_cache_stays_near_transformers_in_less_memory(tmp_path, family):
    folder = variants.save(tmp_path, family, window=30)
    small, whole = (
        config_of(folder, {"kv_cache_dtype": one}, quantization="none") for one in ("int8", "auto")
    )
    assert 0.5 < small.model.cache_bytes_per_token / whole.model.cache_bytes_per_token <= 0.625
    assert small.build.weights != whole.build.weights
    assert 1e-3 < errors(start_engine(small), folder, random_tokens(100, 1))[0].mean() < 0.05


def test_both_models_take_half_the_memory_and_no_stream_moves_to_other_weights(tiny_model):
    drafts = {"method": "draft", "draft_model": str(tiny_model)}
    small, whole = (config_of(tiny_model, None, drafts, quantization=q) for q in ("int8", "none"))
    assert small.model.weight_bytes / whole.model.weight_bytes == pytest.approx(0.5156, abs=1e-3)
    assert small.draft_model.weight_bytes == small.model.weight_bytes
    assert small.build.weights != whole.build.weights


def test_a_cpu_drafts_in_int8_for_any_target_and_a_gpu_only_for_one_in_int8(tiny_model):
    drafts = {"method": "draft", "draft_model": str(tiny_model)}
    config = config_of(tiny_model, None, drafts, quantization="none")
    assert (config.draft_model.quantization, config.model.quantization) == ("int8", "none")
    for quantization in ("none", "int8"):
        model = {"id": str(tiny_model), "quantization": quantization}
        on_gpu = {"model": model, "engine": {"device": "cuda"}, "speculation": drafts}
        assert (
            find_draft(parse_settings(on_gpu), config.checkpoint).spec.quantization == quantization
        )


def test_a_draft_model_on_the_fallback_keeps_its_weights(tiny_model, tmp_path):
    drafts = {"method": "draft", "draft_model": str(variants.save(tmp_path, "phimoe"))}
    assert (
        config_of(tiny_model, None, drafts, quantization="none").draft_model.quantization == "none"
    )


def test_the_fallback_refuses_it_with_the_reason(tmp_path):
    with pytest.raises(SetupError, match=r"model\.quantization is for the native.*phimoe"):
        config_of(variants.save(tmp_path, "phimoe"))
