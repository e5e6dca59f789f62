"""A checkpoint in Qwen3.5-0.8B's shape, with random weights and SmolLM2's tokenizer."""

import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from harness import SMOL_135M


def save_random_hybrid(folder: Path) -> None:
    """The tokenizer is padded to the vocabulary, so that every token has text to stream."""
    config = AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=248_320,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        full_attention_interval=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        max_position_embeddings=262_144,
        tie_word_embeddings=True,
        eos_token_id=2,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOL_135M).save_pretrained(folder)
    tokenizer = json.loads((file := folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġword{token}": token for token in range(len(vocabulary), config.vocab_size)}
    file.write_text(json.dumps(tokenizer))
