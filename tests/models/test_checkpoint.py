"""A folder's config, tensors and tokenizer must agree before a server starts."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.generate import random_tokens
from tests.models import variants
from tests.models.test_fallback import change_config, config_of
from tests.models.test_parity import errors
from tokenlift.engine.start import start_engine
from tokenlift.frontend.served import ServedModel
from tokenlift.protocol.errors import SetupError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def change_tensors(folder, changes):
    tensors = load_file(file := folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, file, {"format": "pt"})
    return folder


@pytest.mark.parametrize("stored", ["own head", "head alone"])
def test_a_stored_head_is_used_though_the_config_ties_it(tmp_path, stored):
    folder = tiny.save_model(tmp_path, tie_word_embeddings=True)
    head = load_file(folder / "model.safetensors")[EMBEDDING].clone()
    head[-1] = 3 * head[0]  # as a fine-tune that adds one token
    change_tensors(folder, {HEAD: head} | ({EMBEDDING: None} if stored == "head alone" else {}))
    server_config = config_of(folder)
    assert (
        torch.cat(errors(start_engine(server_config), folder, [316, *random_tokens(40, 1)])).max()
        < 1e-3
    )
    assert server_config.model.tied_embeddings == (stored == "head alone")


@pytest.mark.parametrize(
    ("config", "tensors", "complaint"),
    [
        ({}, {EMBEDDING: torch.ones(320, 96)}, r"embed_tokens.*\[320, 96\].*\[317, 96\]"),
        ({}, {HEAD: None}, "lack lm_head.weight"),
        ({}, {"model.norm.weight": torch.ones(96, dtype=torch.int8)}, "is I8"),
        ({}, {"model.layers.0.self_attn.q_proj.bias": torch.ones(96)}, "no place.*q_proj.bias"),
        ({"num_hidden_layers": 1}, {}, r"9 tensor.*layers\.1\."),
        ({"num_hidden_layers": 3}, {}, r"lack model\.layers\.2\."),
        ({"num_key_value_heads": 4}, {}, "no multiple of num_key_value_heads"),
        ({"eos_token_id": 2.5}, {}, "eos_token_id"),
    ],
)
def test_what_does_not_fit_is_refused_before_any_weight_loads(tmp_path, config, tensors, complaint):
    folder = change_tensors(change_config(tiny.save_model(tmp_path), **config), tensors)
    with pytest.raises(SetupError, match=complaint):
        config_of(folder)


def test_tensors_that_play_no_part_are_no_obstacle(tmp_path):
    names = ["model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight"]
    names += ["model.layers.0.self_attn.rotary_emb.cos_cached", "model.mtp_layers.0.norm.weight"]
    assert config_of(change_tensors(tiny.save_model(tmp_path), dict.fromkeys(names, torch.ones(8))))


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"intermediate_size": 64}, r"lack model\.layers\.0\.mlp"),
        ({"num_hidden_layers": 1}, "place"),
    ],
)
def test_the_fallbacks_tensors_are_checked_too(tmp_path, config, complaint):
    with pytest.raises(SetupError, match=complaint):
        config_of(change_config(variants.save(tmp_path, "phimoe"), **config))


def test_the_fallback_takes_no_integer_weights(tmp_path):
    folder = variants.save(tmp_path, "gpt_neox")
    name = "gpt_neox.layers.0.attention.dense.weight"
    with pytest.raises(SetupError, match="is I8"):
        config_of(change_tensors(folder, {name: torch.ones(96, 96, dtype=torch.int8)}))


def test_shards_of_two_checkpoints_are_refused(tmp_path):
    first, second, *_ = sorted(tiny.save_model(tmp_path, max_shard_size="200KB").glob("model-*"))
    save_file(load_file(first) | load_file(second), second)
    with pytest.raises(SetupError, match="is in both"):
        config_of(tmp_path)


@pytest.mark.parametrize("vocab_size", [300, 700])
def test_the_tokenizer_of_another_model_is_refused(tmp_path, vocab_size):
    with pytest.raises(SetupError, match=f"has 310 tokens, and its vocab_size is {vocab_size}"):
        ServedModel(config_of(tiny.save_model(tmp_path, vocab_size=vocab_size)))


def test_an_added_token_without_a_row_is_refused_only_if_the_template_needs_it(tmp_path):
    (tokenizer := tiny.byte_level_tokenizer()).add_tokens(["<image>"])
    folder = tiny.save_model(tmp_path, tokenizer, vocab_size=310)
    ServedModel(config_of(folder, chat_template="{{ '<image>' if messages[0].image }}{{ 1 }}"))
    with pytest.raises(SetupError, match="'<image>' is token 310"):
        ServedModel(config_of(folder, chat_template="<image>{{ 1 }}"))


def test_longrope_keeps_its_original_context_unless_more_is_asked_for(tmp_path):
    server_config = config_of(folder := variants.save(tmp_path, "phi3"))
    assert server_config.max_context == 64
    assert torch.cat(errors(start_engine(server_config), folder, random_tokens(30, 1))).max() < 1e-3
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    with pytest.raises(SetupError, match="long_factor"):
        config_of(change_config(folder, rope_parameters={**rope, "long_factor": [2.0]}))
