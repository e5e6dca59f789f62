"""Named shapes of model, for runs that need no weights."""

from dataclasses import replace

from tokenlift.models.families import llama

_LLAMA_3_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_TINY = llama.of_sizes(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    max_position_embeddings=64,
)
SHAPES = {
    "llama-3-8b": llama.of_sizes(**_LLAMA_3_8B),
    "llama-3-70b": llama.of_sizes(**_LLAMA_3_8B | _70B),
    "llama-3-1b": llama.of_sizes(**_LLAMA_3_8B | _1B, tie_word_embeddings=True),
    # For Triton's interpreter, which is slow, and gets bfloat16 wrong.
    "tiny": replace(_TINY, weight_dtype="float16"),
}
