"""What real checkpoints of the families with experts, recurrent layers or shared keys bring."""

import pytest
import torch
from safetensors.torch import load_file

from tests.generate import random_tokens
from tests.models import variants
from tests.models.test_checkpoint import change_tensors
from tests.models.test_fallback import change_config, config_of
from tests.models.test_parity import errors
from tokenlift.engine.start import start_engine
from tokenlift.protocol.errors import SetupError

LAYER = "model.layers.1."
TEXT_LAYER = "model.language_model.layers.0."
# Their heads, states and numbers of experts. Only the model's width and depth are small.
REAL_SIZES = {
    "qwen3_next": {
        "head_dim": 256,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 16,
    },
    "gemma4": {
        "head_dim": 256,
        "global_head_dim": 512,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
    },
    "glm4_moe": {
        "num_attention_heads": 12,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "n_routed_experts": 160,
        "num_experts_per_tok": 8,
        "n_group": 1,
        "topk_group": 1,
    },
}


def worst_error(folder):
    return torch.cat(errors(start_engine(config_of(folder)), folder, random_tokens(70, 1))).max()


@pytest.mark.parametrize("family", REAL_SIZES)
def test_the_real_sizes_of_heads_and_routers_match(tmp_path, family):
    assert worst_error(variants.save(tmp_path, family, window=20, **REAL_SIZES[family])) < 2e-3


@pytest.mark.parametrize(
    ("family", "by_makers", "by_transformers"),
    [
        (
            "mixtral",
            LAYER + "block_sparse_moe.experts.0.w1.weight",
            LAYER + "mlp.experts.down_proj",
        ),
        (
            "granitemoe",
            LAYER + "block_sparse_moe.input_linear.weight",
            LAYER + "block_sparse_moe.router.weight",
        ),
        ("qwen3_moe", LAYER + "mlp.experts.0.up_proj.weight", LAYER + "mlp.experts.gate_up_proj"),
        (
            "qwen3_5_moe",
            TEXT_LAYER + "linear_attn.in_proj_qkv.weight",
            TEXT_LAYER + "mlp.experts.gate_up_proj",
        ),
    ],
)
def test_experts_load_under_either_of_their_names(tmp_path, family, by_makers, by_transformers):
    for name, is_original in [(by_makers, True), (by_transformers, False)]:
        folder = variants.save(tmp_path / name, family, save_original_format=is_original)
        assert name in load_file(folder / "model.safetensors")
        assert worst_error(folder) < 1e-3


@pytest.mark.parametrize(
    ("family", "spare", "stray"),
    [
        ("glm4_moe", "model.layers.2.eh_proj.weight", "model.layers.3.eh_proj.weight"),
        (
            "gemma4",
            "model.language_model.layers.2.self_attn.k_proj.weight",
            "model.language_model.layers.2.self_attn.sinks",
        ),
    ],
)
def test_only_the_tensors_that_its_makers_leave_unused_are_passed_over(
    tmp_path, family, spare, stray
):
    assert config_of(change_tensors(variants.save(tmp_path, family), {spare: torch.ones(8)}))
    with pytest.raises(SetupError, match=f"no place for, such as {stray}"):
        config_of(change_tensors(tmp_path, {stray: torch.ones(8)}))


def test_a_missing_expert_is_named(tmp_path):
    name = LAYER + "mlp.experts.11.down_proj.weight"
    with pytest.raises(SetupError, match=f"lack {name}"):
        config_of(change_tensors(variants.save(tmp_path, "qwen3_moe"), {name: None}))


@pytest.mark.parametrize(
    ("family", "change", "complaint"),
    [
        ("mixtral", {"num_experts_per_tok": 9}, "can't choose 9"),
        ("glm4_moe", {"n_group": 5}, "equal groups"),
        ("glm4_moe", {"topk_group": 1, "num_experts_per_tok": 5}, "can't choose 5"),
        ("qwen3_next", {"linear_num_key_heads": 3}, "no multiple of linear_num_key_heads"),
    ],
)
def test_a_config_that_cannot_be_right_is_refused(tmp_path, family, change, complaint):
    with pytest.raises(SetupError, match=complaint):
        config_of(change_config(variants.save(tmp_path, family), **change))


def test_the_summary_says_which_path_a_model_takes(tmp_path):
    summary = config_of(variants.save(tmp_path, "qwen3_next")).summary()
    assert summary.endswith(
        "It runs on Tokenlift's own kernels, the fast path; each token uses 3 of 8 experts; "
        "1 of its 2 layers are recurrent"
    )
    assert "recurrent states (up to" in summary


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "qwen3_next"])
def test_the_weights_are_counted_as_the_checkpoint_holds_them(tmp_path, family):
    tensors = load_file(variants.save(tmp_path, family) / "model.safetensors")
    in_matrices = [one for name, one in tensors.items() if one.dim() > 1 and "bias" not in name]
    num_bytes = sum(one.nbytes for one in in_matrices)
    assert config_of(tmp_path, dtype="auto").model.weight_bytes == pytest.approx(
        num_bytes, rel=0.01
    )
