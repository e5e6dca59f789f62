"""Tiny random-weight checkpoints, saved by transformers as real ones are."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    LlamaTokenizer,
    TokenizersBackend,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = "the quick brown fox jumps over the lazy dog, señor, and then there were none: 日本語 🙂"
_VISION = {"hidden_size": 32, "intermediate_size": 32}
_QWEN_VISION = {**_VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
VISION_CONFIGS = {
    "mistral3": {**_VISION, "num_hidden_layers": 1, "num_attention_heads": 2},
    "qwen3_vl": {**_QWEN_VISION, "deepstack_visual_indexes": [0]},
    "qwen3_5": _QWEN_VISION,
    "qwen3_5_moe": _QWEN_VISION,
    "gemma4": {
        **_VISION,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    },
}


def _auto_class(family):
    return AutoModelForImageTextToText if family in VISION_CONFIGS else AutoModelForCausalLM


def byte_level_tokenizer(chat_template=CHATML):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=310,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([CORPUS], trainer)
    return TokenizersBackend(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=chat_template
    )


def sentencepiece_tokenizer():
    """Llama 2's kind: a BOS, a space before the first word, and bytes for what has no piece."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "d"), ("o", "g"), ("▁d", "og")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyz", *(a + b for a, b in merges)]
    return LlamaTokenizer(
        vocab={piece: i for i, piece in enumerate(pieces)},
        merges=merges,
        add_bos_token=True,
        chat_template="{% for m in messages %}<s>[INST] {{ m.content }} [/INST]{% endfor %}",
    )


def save_model(
    folder,
    tokenizer=None,
    dtype=torch.bfloat16,
    max_shard_size="1GB",
    family="llama",
    save_original_format=True,
    **overrides,
):
    settings = {
        "vocab_size": 317,  # padded past the tokenizer's, and a multiple of nothing
        "hidden_size": 96,
        "intermediate_size": 136,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "initializer_range": 0.15,
        "eos_token_id": 2,
    }
    torch.manual_seed(0)
    settings |= overrides
    if family in VISION_CONFIGS:
        settings = {"text_config": settings, "vision_config": dict(VISION_CONFIGS[family])}
    model = _auto_class(family).from_config(AutoConfig.for_model(family, **settings))
    adds_one = family.startswith(("gemma2", "gemma3", "vaultgemma", "qwen3_5", "qwen3_next"))
    for name, weight in model.state_dict().items():
        if name.endswith("bias"):
            weight.normal_(std=0.3)
        elif "norm" in name or "ln_" in name:
            weight.uniform_(0.5, 1.5).sub_(1.0 * (adds_one and "linear_attn" not in name))
        elif name.endswith(("scale", "layer_scalar")):
            weight.uniform_(0.5, 1.5)
        elif name.endswith("sinks"):
            weight.normal_(2.0)
        elif name.endswith("A_log"):  # as in trained models, some heads remember for long
            weight.copy_(torch.linspace(-6, 1, len(weight)))
        elif name.endswith(("mlp.gate.weight", "router.weight")):
            weight.normal_(std=2 * weight.shape[1] ** -0.5)
    model.to(dtype).save_pretrained(
        folder, max_shard_size=max_shard_size, save_original_format=save_original_format
    )
    (tokenizer or byte_level_tokenizer()).save_pretrained(folder)
    return folder


def reference_logprobs(folder, tokens):
    """transformers' distribution in fp32, after each of the tokens."""
    family = AutoConfig.from_pretrained(folder).model_type
    model = _auto_class(family).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1)
