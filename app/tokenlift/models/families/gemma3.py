"""Gemma 3: Gemma 2 with a norm of each query and key head in place of capped scores."""

from dataclasses import replace
from typing import Any

from tokenlift.models.families import gemma2, options
from tokenlift.models.spec import (
    ModelSpec,
)


def read(config: Any) -> ModelSpec:
    options.require(config, attn_logit_softcapping=None, final_logit_softcapping=None)
    head_size = options.head_size(config)
    spec = gemma2.model(
        config,
        query_norm=gemma2.norm(config, "self_attn.q_norm", head_size),
        key_norm=gemma2.norm(config, "self_attn.k_norm", head_size),
    )
    return replace(spec, overflows_float16=True)
