"""One layer: the blocks that its spec names, in order."""

from tokenlift.models.layers.attention import Attention
from tokenlift.models.layers.feed_forward import FeedForward, Mixture
from tokenlift.models.layers.layer_inputs import LayerInput
from tokenlift.models.layers.loader import Loader
from tokenlift.models.layers.recurrent import DeltaRule
from tokenlift.models.model import LayerCache
from tokenlift.models.spec import AttentionSpec, ExpertsSpec, LayerSpec
from tokenlift_kernels.ops import Ops, Rows
from tokenlift_kernels.row_ops import Scale


class Layer:
    def __init__(self, spec: LayerSpec, index: int, loader: Loader) -> None:
        self._mixer = (
            Attention(spec.mixer, loader)
            if isinstance(spec.mixer, AttentionSpec)
            else DeltaRule(spec.mixer, loader)
        )
        self._feed_forward = (
            Mixture(spec.feed_forward, loader)
            if isinstance(spec.feed_forward, ExpertsSpec)
            else FeedForward(spec.feed_forward, loader)
        )
        self._layer_input = spec.layer_input and LayerInput(spec.layer_input, index, loader)
        self._scale = spec.scalar and Scale(float(loader.floats(spec.scalar)))

    def mix(self, ops: Ops, hidden: Rows, cache: LayerCache) -> Rows:
        return self._mixer(ops, hidden, cache)

    def finish(self, ops: Ops, hidden: Rows, layer_inputs: Rows) -> Rows:
        """The blocks after the mixer, which take each row by itself."""
        hidden = self._feed_forward(ops, hidden)
        if self._layer_input:
            hidden = self._layer_input(ops, hidden, layer_inputs)
        return ops.apply(self._scale, hidden) if self._scale else hidden
