"""Any other decoder: transformers' own modules, over the back end's paged attention."""

import logging

import torch
from torch import Tensor
from torch.nn import functional

from tokenlift.models.checkpoint.base import Checkpoint
from tokenlift.models.fallback import hooks
from tokenlift.models.model import LayerCache, Model
from tokenlift.models.rope import rope_table
from tokenlift_kernels.ops import Backend, EagerOps

log = logging.getLogger(__name__)


class Fallback(Model):
    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, max_context: int, vocab_size: int
    ) -> None:
        super().__init__(checkpoint.spec, backend, vocab_size)
        log.warning("This model runs on transformers' own modules, which is the slower path.")
        dtype = backend.dtype or getattr(torch, self.spec.weight_dtype)
        self._module = checkpoint.load_module(dtype).to(backend.torch_device)
        # The modules rotate queries and keys themselves.
        table = rope_table({}, self.shape.head_size, max_context, max_context)
        self._no_rope = backend.constant(table)

    def forward(self, ops: EagerOps, caches: list[LayerCache]) -> Tensor:
        shape, unused = self.shape, iter(caches)

        def attend(call: hooks.Call) -> Tensor:
            # Zeros widen each head to the cache's, and change no product.
            queries = call.queries * (call.scale * shape.head_size**0.5)
            heads = [_widen(one, shape.head_size) for one in (queries, call.keys, call.values)]
            qkv, softcap = torch.cat(heads, dim=1).flatten(1), call.options.get("softcap") or 0.0
            cache, group = next(unused)
            out: Tensor = ops.attention(qkv, self._no_rope, cache, call.window, softcap, group)
            return out.view(len(out), shape.num_heads, -1)[..., : call.values.shape[2]].to(
                qkv.dtype
            )

        tokens, positions, wanted = ops.inputs()
        # A draft model may have fewer rows than the target, which then no tokenizer uses.
        logits = hooks.run(
            self._module, tokens.clamp(max=self.spec.vocab_size - 1), positions, wanted, attend
        )
        return _widen(logits, self.shape.vocab_size).contiguous()


def _widen(rows: Tensor, size: int) -> Tensor:
    return rows if rows.shape[-1] == size else functional.pad(rows, (0, size - rows.shape[-1]))
