"""Compares the engine's logprobs with transformers', for a random model on the same device."""

import copy
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tokenlift.config.engine_config import EngineConfig
from tokenlift.engine.engine import Engine
from tokenlift.engine.sequence import Constraint
from tokenlift.models.checkpoint.base import Checkpoint, Tensors
from tokenlift.models.spec import ModelSpec
from tokenlift.protocol.request import Progress, Request
from tokenlift.selftest.driving import SAMPLED, Driver
from tokenlift.selftest.report import Row, Skipped
from tokenlift_kernels.ops import Backend
from tokenlift_kernels.weights import quantize

_NUM_LAYERS = 2
# The truth is transformers in fp32. Our worst error may be this many times its own in our dtype.
_LENIENCE, _LEAST_TOLERANCE = 2.0, 1e-3


class _Peer:
    """A random Llama in transformers, which is also the source of the engine's weights."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        transformers: Any = importlib.import_module("transformers")

        attention, feed_forward = spec.layers[0]
        config = transformers.AutoConfig.for_model(
            "llama",
            vocab_size=spec.vocab_size,
            hidden_size=spec.hidden_size,
            intermediate_size=feed_forward.size,
            num_hidden_layers=len(spec.layers),
            num_attention_heads=attention.num_heads,
            num_key_value_heads=attention.num_kv_heads,
            head_dim=attention.head_size,
            rms_norm_eps=spec.final_norm.epsilon,
            rope_parameters=dict(attention.rope),
            initializer_range=1.3 / spec.hidden_size**0.5,  # so that a few keys decide attention
        )
        torch.manual_seed(0)
        with device:
            self._rounded: Any = transformers.AutoModelForCausalLM.from_config(
                config, dtype=getattr(torch, spec.weight_dtype)
            ).requires_grad_(False)
        self._weights = {
            name.removeprefix("model."): weight.clone()
            for name, weight in self._rounded.state_dict().items()
        }
        self._exact = copy.deepcopy(self._rounded).float()
        if spec.is_int8:
            for weight in (*self._rounded.parameters(), *self._exact.parameters()):
                if weight.dim() == 2:
                    weight.copy_(quantize(weight).dequantize())
        self._device = device

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Tensor:
        part: Tensor = self._weights[name][index]
        return part.float() if len(shape) == 1 else part

    def has_own_head(self) -> bool:
        return True

    def logprobs(self, tokens: list[int], count: int) -> list[Tensor]:
        """Of the last `count` tokens: in fp32, and in the engine's dtype."""
        ids = torch.tensor([tokens], device=self._device)
        return [
            model(ids[:, :-1], logits_to_keep=count).logits[0].float().log_softmax(-1)
            .gather(1, ids[0, -count:, None])[:, 0].cpu()
            for model in (self._exact, self._rounded)
        ]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class _PeerCheckpoint(Checkpoint):
    peer: _Peer

    def open_tensors(self, device: torch.device) -> Tensors:
        return self.peer


class _Alternating:
    """A grammar's stand-in, whose mask depends on the last token: ids are even and odd in turn."""

    is_satisfied = is_ready = may_overlap = True
    is_complete = False

    def __init__(self, vocab_size: int) -> None:
        self._masks = [bytes([bits]) * (4 * -(-vocab_size // 32)) for bits in (0x55, 0xAA)]
        self._last = 1

    def masks(self, drafts: list[int]) -> Iterator[bytes]:
        return (self._masks[1 - token % 2] for token in [self._last, *drafts])

    def forced(self) -> list[int]:
        return []

    def num_allowed(self, drafts: list[int]) -> int:
        wrong = (i for i, token in enumerate(drafts) if token % 2 == (self._last + i) % 2)
        return next(wrong, len(drafts))

    def advance(self, token: int) -> None:
        self._last = token


class _AlternatingFactory:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def is_needed(self, request: Request) -> bool:
        return bool(request.grammar)

    def make(self, request: Request) -> list[Constraint]:
        return [_Alternating(self._vocab_size)] if request.grammar else []


def parity(config: EngineConfig, backend: Backend, num_output: int) -> Iterator[Row]:
    """With the model's widths and two layers."""
    if not importlib.util.find_spec("transformers"):
        raise Skipped("transformers is not installed")
    spec = replace(
        config.model, layers=config.model.layers[:1] * _NUM_LAYERS, tied_embeddings=False
    )
    peer = _Peer(spec, backend.torch_device)
    length = max(config.max_step_tokens * 3 // 2, config.page_size + 1)
    num_rows = min(config.num_rows, 70)
    config = replace(
        config,
        checkpoint=_PeerCheckpoint(spec, peer=peer),
        max_context=length + 4 * num_output,
        num_pages=(2 * length + 6 * num_rows * num_output) // config.page_size + num_rows,
        max_drafts=8,
    )
    driver = Driver(
        Engine(config, backend, factory=_AlternatingFactory(spec.vocab_size)), spec.vocab_size
    )

    def ask(prompt: list[int], count: int = num_output, **rules: Any) -> Request:
        return driver.request(prompt, count, num_logprobs=0, **SAMPLED, **rules)

    long, looping = driver.prompt(length), dict.fromkeys((4, 5), 100.0)
    cases = {
        "chunked prefill": [ask(long, score_prompt=True)],
        "cache hit": [ask([*long, 7])],
        "full batch": [
            ask(driver.prompt(1 + i), 1 + 2 * i * num_output // num_rows) for i in range(num_rows)
        ],
        "masks": [replace(ask(driver.prompt(5)), grammar="alternating")],
        "drafts under masks": [
            replace(ask([4, 5] * 4, 3 * num_output, logit_bias=looping), grammar="alternating")
        ],
    }
    for name, requests in cases.items():
        yield {"case": name} | _compare(name, requests, driver.finish(requests), peer)


def _compare(name: str, requests: list[Request], progress: list[Progress], peer: _Peer) -> Row:
    errors, peer_errors, fault = [], [], None
    for request in requests:
        own = [one for one in progress if one.request_id == request.id]
        tokens = [token for one in own for token in one.tokens]
        found = [x.chosen for one in own for x in (*one.prompt_logprobs, *one.logprobs)]
        exact, rounded = peer.logprobs([*request.prompt, *tokens], len(found))
        errors.append((torch.tensor(found) - exact).abs())
        peer_errors.append((rounded - exact).abs())
        if request.grammar and any(token % 2 != i % 2 for i, token in enumerate(tokens)):
            fault = "a masked token was chosen"
    error, peer_error = float(torch.cat(errors).max()), float(torch.cat(peer_errors).max())
    num_cached = max(one.num_cached_tokens for one in progress)
    if name == "cache hit" and not num_cached:
        fault = "the prefix was computed again"
    if not error <= max(_LENIENCE * peer_error, _LEAST_TOLERANCE):
        fault = "the logprobs differ by more than rounding"
    return {
        "logprobs": sum(map(len, errors)),
        "cached": num_cached,
        "drafted": sum(one.num_accepted for one in progress),
        "worst_error": error,
        "transformers_error": peer_error,
        "fault": fault,
    }
