"""A model as a list of layer specs: plain data, which needs neither torch nor weights.

A family builds the specs from a config. Everything else reads them: the loader takes tensor names
and shapes, sizing and the planner take bytes, and the cost model takes arithmetic.
"""

from tokenlift.models.spec.blocks import (
    AttentionSpec,
    BlockSpec,
    ExpertsSpec,
    FeedForwardSpec,
    LayerInputSpec,
    QueryGrowth,
    RecurrentSpec,
    Rope,
)
from tokenlift.models.spec.model import LayerEmbeddingSpec, LayerSpec, ModelSpec, WeightReads
from tokenlift.models.spec.tensors import FloatsSpec, MatrixSpec, NormSpec, Piece, StoredAs, fused

__all__ = [
    "AttentionSpec",
    "BlockSpec",
    "ExpertsSpec",
    "FeedForwardSpec",
    "FloatsSpec",
    "LayerEmbeddingSpec",
    "LayerInputSpec",
    "LayerSpec",
    "MatrixSpec",
    "ModelSpec",
    "NormSpec",
    "Piece",
    "QueryGrowth",
    "RecurrentSpec",
    "Rope",
    "StoredAs",
    "WeightReads",
    "fused",
]
