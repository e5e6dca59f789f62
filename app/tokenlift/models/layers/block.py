"""What all blocks have in common: their norms, and their way back into the residual stream."""

from tokenlift.models.layers.loader import Loader
from tokenlift.models.spec import BlockSpec, NormSpec
from tokenlift_kernels.ops import Matrix, Ops, Rows
from tokenlift_kernels.row_ops import NormParts


class Block:
    def __init__(self, spec: BlockSpec, loader: Loader) -> None:
        self.input_norm = loader.norm(spec.input_norm) if spec.input_norm else None
        self.output_norm = in_place_norm(spec.output_norm, loader)
        self._shards = loader.shards

    def _input(self, ops: Ops, hidden: Rows) -> Rows:
        return self.input_norm(ops, hidden) if self.input_norm else hidden

    def _add_down(self, ops: Ops, hidden: Rows, x: Rows, down: Matrix) -> Rows:
        """Projects `x` down, and adds it to the residual stream."""
        if not self._shards and self.output_norm is None:
            return ops.linear(x, down, add_to=hidden)
        return ops.add(self._complete(ops, ops.linear(x, down), self.output_norm), hidden)

    def _complete(self, ops: Ops, own: Rows, norm: NormParts | None) -> Rows:
        """Sums the shards' parts of an output, and normalizes the sum."""
        x = ops.call(self._shards.sum, own) if self._shards else own
        return ops.apply(norm, x) if norm else x


def in_place_norm(spec: NormSpec | None, loader: Loader) -> NormParts | None:
    return NormParts(loader.norm(spec).weight[None], spec.epsilon) if spec else None
