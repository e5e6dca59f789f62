"""Each native family, against transformers in fp32."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests import tiny
from tests.generate import generate, random_tokens, request
from tests.models import variants
from tests.models.test_parity import STORY, errors
from tokenlift.config.checkpoints import find_target
from tokenlift.config.resolve import resolve_config
from tokenlift.config.settings import ModelSettings, parse_settings
from tokenlift.engine.start import start_engine
from tokenlift.models.checkpoint.files import find_model
from tokenlift.protocol.errors import SetupError
from tokenlift_kernels.cpu import CpuBackend, instruction_sets
from tokenlift_kernels.reference import ReferenceBackend


@pytest.mark.parametrize("family", variants.NATIVE)
def test_each_family_matches_past_its_window(make_engine, tmp_path, family):
    folder, prompt = variants.save(tmp_path, family, max_shard_size="200KB"), random_tokens(400, 1)
    assert not find_target(ModelSettings(id=str(folder))).spec.why_fallback
    for backend in [ReferenceBackend(), *(CpuBackend(2, name) for name in instruction_sets())]:
        engine = make_engine(folder, "float32", backend, max_context=1024, kv_cache_tokens=1024)
        assert torch.cat(errors(engine, folder, prompt)).max() < 1e-3
    assert errors(make_engine(folder, max_context=1024), folder, prompt)[0].mean() < 0.015


def test_a_short_context_takes_the_short_factors(tmp_path):
    folder = variants.save(tmp_path, "phi3")
    model = {"id": str(folder), "dtype": "float32"}
    short, shorter, long = (
        resolve_config(parse_settings({"model": {**model, "max_context": size}}))
        for size in (64, 63, 65)
    )
    assert torch.cat(errors(start_engine(short), folder, random_tokens(30, 1))).max() < 1e-3
    assert shorter.build.weights == short.build.weights != long.build.weights


def test_a_mistral_may_have_windows_in_some_layers_only(make_engine, tmp_path):
    kinds = ["full_attention", "sliding_attention"]
    tiny.save_model(tmp_path, family="ministral", head_dim=16, sliding_window=20, layer_types=kinds)
    config = json.loads((file := tmp_path / "config.json").read_text())
    file.write_text(json.dumps({**config, "model_type": "mistral"}))
    attentions = find_target(ModelSettings(id=str(tmp_path))).spec.attentions
    assert [attention.window for attention in attentions] == [0, 20]
    engine = make_engine(tmp_path, "float32")
    assert torch.cat(errors(engine, tmp_path, random_tokens(100, 1))).max() < 1e-3


@pytest.mark.parametrize("family", ["gemma3_text", "gemma2", "olmo3", "mistral3", "gpt2"])
def test_output_is_identical_however_it_is_batched(make_engine, tmp_path, family):
    folder = variants.save(tmp_path, family)
    requests = [
        request(n, random_tokens(length, n), 20, temperature=1.0, seed=n, num_logprobs=2)
        for n, length in enumerate([5, 345, 620])
    ]
    alone = make_engine(folder, threads=1, max_batch_size=1, max_step_tokens=7)
    assert generate(make_engine(folder), requests) == generate(alone, requests)


def test_the_text_model_of_a_gemma_that_sees_images_is_served(make_engine, tmp_path):
    text = variants.save(tmp_path / "text", "gemma3_text")
    whole = variants.save(tmp_path / "whole", "gemma3_text")
    config = {"model_type": "gemma3", "text_config": json.loads((text / "config.json").read_text())}
    (whole / "config.json").write_text(json.dumps({**config, "eos_token_id": [1, 7]}))
    tensors = {f"language_model.{k}": v for k, v in load_file(text / "model.safetensors").items()}
    save_file({**tensors, "vision_tower.x": torch.ones(1)}, whole / "model.safetensors")
    assert find_target(ModelSettings(id=str(whole))).eos_tokens == (1, 2, 7)
    assert errors(make_engine(whole, "float32"), text, random_tokens(120, 1))[0].max() < 1e-3


@pytest.mark.parametrize("window", [None, 20])
def test_mistral_small_is_a_mistral_inside_a_multimodal_config(make_engine, tmp_path, window):
    text = {"model_type": "mistral", "head_dim": 16, "sliding_window": window}
    if window:  # transformers gives it to every layer of a Mistral, whatever this list says
        text["layer_types"] = ["full_attention", "sliding_attention"]
    folder = tiny.save_model(tmp_path, family="mistral3", **text)
    assert not find_target(ModelSettings(id=str(folder))).spec.why_fallback
    assert errors(make_engine(folder, "float32"), folder, random_tokens(60, 1))[0].max() < 1e-3


def test_a_model_that_normalizes_all_heads_together_is_not_split(tmp_path):
    model = {"id": str(variants.save(tmp_path, "olmo2")), "tensor_parallel": 2}
    with pytest.raises(SetupError, match="normalizes all of its heads together"):
        resolve_config(parse_settings({"model": model}))


def test_the_real_gpt2_matches(make_engine):
    folder = find_model("openai-community/gpt2", None).weights()[0].parent
    prompt = AutoTokenizer.from_pretrained(folder).encode(STORY * 2)
    engine = make_engine(folder, "float32", kv_cache_tokens=1024)
    assert torch.cat(errors(engine, folder, prompt)).max() < 1e-3


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"attention_bias": True}, r"lack model\.layers\.0\.self_attn\.q_proj\.bias"),
        ({"vocab_size": 320}, r"calls for .*320"),
    ],
)
def test_weights_that_differ_from_the_config_are_named(make_engine, tmp_path, change, complaint):
    config = tiny.save_model(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(SetupError, match=complaint):
        make_engine(tmp_path)
