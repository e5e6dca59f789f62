"""The feed-forward block: dense, or a mixture of experts."""

from collections.abc import Iterator

import torch

from tokenlift.models.layers.block import Block, in_place_norm
from tokenlift.models.layers.loader import Loader
from tokenlift.models.spec import ExpertsSpec, FeedForwardSpec
from tokenlift_kernels.experts import Expert, Router
from tokenlift_kernels.ops import Ops, Rows
from tokenlift_kernels.weights import dense


class FeedForward(Block):
    def __init__(self, spec: FeedForwardSpec, loader: Loader) -> None:
        super().__init__(spec, loader)
        own, is_gelu = spec.shard(loader.num_shards), spec.activation == "gelu"
        self.up = loader.up(spec.up, own.up, is_gelu)
        self.down = loader.down(spec.down, own.down)

    def __call__(self, ops: Ops, hidden: Rows) -> Rows:
        return self._add_down(ops, hidden, ops.linear(self._input(ops, hidden), self.up), self.down)


class Mixture(Block):
    def __init__(self, spec: ExpertsSpec, loader: Loader) -> None:
        super().__init__(spec, loader)
        own = spec.shard(loader.num_shards)
        each = _each_expert(spec, own, loader)
        self._experts = loader.backend.experts(own.shape, _router(spec, loader), each)
        self._router_norm = loader.norm(spec.router_norm) if spec.router_norm else None
        self._routed_norm = in_place_norm(spec.routed_norm, loader)
        self._shared, self._shared_gate = None, None
        if spec.shared:
            self._shared = FeedForward(spec.shared, loader)
        if spec.shared_gate:
            self._shared_gate = loader.matrix(spec.shared_gate)

    def __call__(self, ops: Ops, hidden: Rows) -> Rows:
        x = self._input(ops, hidden)
        routed_by = self._router_norm(ops, hidden) if self._router_norm else x
        out = ops.experts(x, routed_by, self._experts)
        if shared := self._shared:
            own_input = shared.input_norm(ops, hidden) if shared.input_norm else x
            extra = ops.linear(ops.linear(own_input, shared.up), shared.down)
            if self._shared_gate:
                extra = ops.multiply(extra, ops.linear(x, self._shared_gate), is_logistic=True)
            if self._routed_norm:  # each of the two has a norm, so each is summed over the shards
                out = self._complete(ops, out, self._routed_norm)
                out = ops.add(self._complete(ops, extra, shared.output_norm), out)
                return ops.add(
                    ops.apply(self.output_norm, out) if self.output_norm else out, hidden
                )
            out = ops.add(extra, out)
        return ops.add(self._complete(ops, out, self.output_norm), hidden)


def _router(spec: ExpertsSpec, loader: Loader) -> Router:
    ((weights,), bias), zeros = loader.read(spec.router), torch.zeros(spec.routing.num_experts)
    return Router(
        dense(weights),
        zeros if bias is None else bias,
        loader.floats(spec.choice_bias) if spec.choice_bias else zeros,
        spec.scale * (loader.floats(spec.scales) if spec.scales else zeros + 1),
    )


def _each_expert(whole: ExpertsSpec, own: ExpertsSpec, loader: Loader) -> Iterator[Expert]:
    for index in range(whole.routing.num_experts):
        up, up_bias = loader.read_up(whole.up, own.up, index)
        down, down_bias = loader.read_down(whole.down, own.down, index)
        yield Expert(
            loader.typed(whole.up, up)[0], loader.typed(whole.down, down)[0], up_bias, down_bias
        )
