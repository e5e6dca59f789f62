"""Named shapes of model, for runs that need no weights."""

from dataclasses import replace

from tokenlift.models.architecture import Architecture

_LLAMA_3_8B = Architecture(
    dtype="auto",
    weight_dtype="bfloat16",
    vocab_size=128_256,
    hidden_size=4096,
    mlp_size=14_336,
    num_layers=32,
    num_heads=32,
    num_kv_heads=8,
    head_size=128,
    norm_epsilon=1e-5,
    max_positions=8192,
    rope={"rope_type": "default", "rope_theta": 500_000.0},
    tied_embeddings=False,
)

SHAPES = {
    "llama-3-8b": _LLAMA_3_8B,
    "llama-3-70b": replace(
        _LLAMA_3_8B, hidden_size=8192, mlp_size=28_672, num_layers=80, num_heads=64
    ),
    "llama-3-1b": replace(
        _LLAMA_3_8B,
        hidden_size=2048,
        mlp_size=8192,
        num_layers=16,
        head_size=64,
        tied_embeddings=True,
    ),
    # For Triton's interpreter, which is slow, and gets bfloat16 wrong.
    "tiny": replace(
        _LLAMA_3_8B,
        weight_dtype="float16",
        vocab_size=512,
        hidden_size=128,
        mlp_size=256,
        num_layers=1,
        num_heads=2,
        num_kv_heads=1,
        head_size=64,
        max_positions=64,
    ),
}
