"""Any other decoder: transformers' own modules, over the back end's paged attention."""

import logging

import torch
from torch import Tensor
from torch.nn import functional

from tokenlift.models import hooks
from tokenlift.models.architecture import Architecture
from tokenlift.models.model import Model
from tokenlift.models.parts import WeightSource
from tokenlift.models.rope import rotations
from tokenlift_kernels.ops import Backend, Cache, EagerOps

log = logging.getLogger(__name__)


class Fallback(Model):
    def __init__(
        self,
        spec: Architecture,
        weights: WeightSource,
        backend: Backend,
        max_context: int,
        vocab_size: int,
    ) -> None:
        super().__init__(spec, backend, vocab_size)
        log.warning("This model runs on transformers' own modules, which is the slower path.")
        dtype = backend.dtype or getattr(torch, spec.weight_dtype)
        self._module = weights.module(dtype).to(backend.torch_device)
        self._no_turns = backend.constant(rotations({}, spec.head_size, max_context, max_context))

    def forward(self, ops: EagerOps, caches: list[Cache]) -> Tensor:
        spec, unused = self.spec, iter(caches)

        def attend(call: hooks.Call) -> Tensor:
            # Zeros widen each head to the cache's, and change no product.
            queries = call.queries * (call.scale * spec.head_size**0.5)
            heads = [_widen(one, spec.head_size) for one in (queries, call.keys, call.values)]
            qkv, softcap = torch.cat(heads, dim=1).flatten(1), call.options.get("softcap") or 0.0
            out: Tensor = ops.attention(qkv, self._no_turns, next(unused), call.window, softcap)
            return out.view(len(out), spec.num_heads, -1)[..., : call.values.shape[2]].to(qkv.dtype)

        tokens, positions, wanted = ops.inputs()
        # A draft model may have fewer rows than the target, which then no tokenizer uses.
        logits = hooks.run(
            self._module, tokens.clamp(max=spec.vocab_size - 1), positions, wanted, attend
        )
        return _widen(logits, self.shape.vocab_size).contiguous()


def _widen(rows: Tensor, size: int) -> Tensor:
    return rows if rows.shape[-1] == size else functional.pad(rows, (0, size - rows.shape[-1]))
