"""Compares the engine's logprobs with transformers', for a random model on the same device."""

import copy
import importlib.util
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tokenlift.config.engine_config import EngineConfig
from tokenlift.engine.cost import Span, StepCost, Terms
from tokenlift.engine.engine import Engine
from tokenlift.models.checkpoint.base import Checkpoint, Index, Tensors
from tokenlift.models.spec import ModelSpec
from tokenlift.protocol.request import Progress, Request
from tokenlift.selftest.driving import SAMPLED, Driver
from tokenlift.selftest.report import Row, Skipped
from tokenlift_kernels.ops import Backend
from tokenlift_kernels.rounding import quantize

if TYPE_CHECKING:
    from tokenlift.selftest.grammar import Grammars

_PHRASE, _PHRASE_TOKENS = "([a-m]{1,6} and [n-z]{1,6}, then )", 24  # and the most that it takes
_FEW_TOKENS = dict.fromkeys((4, 5), 100.0)  # a text of these repeats, and is often guessed
# The truth is transformers in fp32. Our worst error may be this many times its own in our dtype.
_LENIENCE, _LEAST_TOLERANCE = 2.0, 1e-3


class _Peer:
    """A random model in transformers, which is also the source of the engine's weights."""

    def __init__(self, keys: Mapping[str, Any], spec: ModelSpec, device: torch.device) -> None:
        transformers: Any = importlib.import_module("transformers")
        if keys["model_type"] not in transformers.CONFIG_MAPPING:
            raise Skipped(f"this version of transformers doesn't know {keys['model_type']}")
        std = 1.3 / spec.hidden_size**0.5  # so that a few keys decide attention
        config = transformers.AutoConfig.for_model(**copy.deepcopy(keys), initializer_range=std)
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
        for model in (self._rounded, self._exact):
            _round_weights(model, spec.as_stored(self.has))
        self._device = device

    def read(self, name: str, shape: tuple[int, ...], index: Index) -> Tensor:
        part: Tensor = self._weights[name][index]
        return part.float() if len(shape) == 1 else part

    def has(self, name: str) -> bool:
        return name in self._weights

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


def _round_weights(model: torch.nn.Module, spec: ModelSpec) -> None:
    """Rounds those of the model's matrices that the spec has quantized."""
    weights = {name.removeprefix("model."): one for name, one in model.state_dict().items()}
    rounded = {
        prefix + piece.name + matrix.suffixes[0]: (kind, matrix.is_transposed)
        for prefix, matrix in spec.named_matrices()
        for piece, kind in zip(matrix.pieces, matrix.part_types, strict=True)
        if kind
    }
    for name, (kind, is_transposed) in rounded.items():
        rows = weights[name].mT if is_transposed else weights[name]
        rows.copy_(quantize(rows.flatten(0, -2), kind).dequantize().view(rows.shape))


@dataclass(frozen=True, kw_only=True)
class _PeerCheckpoint(Checkpoint):
    peer: _Peer

    def open_tensors(self, device: torch.device) -> Tensors:
        return self.peer


class _FreeDrafts(StepCost):
    """The reading of the weights hides all else, so the engine drafts on any device."""

    def __init__(self) -> None:
        super().__init__(Terms(step=100.0, token=1e-3, logit_row=1e-3, key=0.0, pair=0.0))

    def observe(self, batch: Iterable[Span], elapsed_s: float) -> None:
        pass


def parity(
    config: EngineConfig, keys: Mapping[str, Any], backend: Backend, num_output: int
) -> Iterator[Row]:
    """With the model's widths, and its first and last layer. `keys` are those of its config.

    The draft model is the first of the two, or both where they are of different kinds.
    """
    if not importlib.util.find_spec("transformers"):
        raise Skipped("transformers is not installed")
    first, last = config.model.layers[0], config.model.layers[-1]
    spec = replace(config.model, layers=(first, last), tied_embeddings=False)
    keys = {**keys, "num_hidden_layers": 2, "tie_word_embeddings": False}
    if kinds := keys.get("layer_types"):
        keys["layer_types"] = [kinds[0], kinds[-1]]
    peer, grammars = _Peer(keys, spec, backend.torch_device), _grammars(spec.vocab_size)
    length = max(config.max_step_tokens * 3 // 2, config.page_size + 1)
    num_rows, num_phrases = min(config.num_rows, 70), max(2, num_output // 8)
    config = replace(
        config,
        checkpoint=_PeerCheckpoint(spec, peer=peer),
        max_context=length + 4 * num_output,
        num_pages=(2 * length + 6 * num_rows * num_output) // config.page_size + num_rows,
        has_equal_pools=True,
        max_drafts=8,
        tpot_s=1000.0,
    )

    def start(config: EngineConfig) -> Driver:
        engine = Engine(config, backend, factory=grammars, cost=_FreeDrafts())
        return Driver(engine, spec.vocab_size)

    def ask(prompt: list[int], count: int = num_output, **rules: Any) -> Request:
        return driver.request(prompt, count, num_logprobs=0, **SAMPLED, **rules)

    def run(case: str, *requests: Request) -> Row:
        try:
            progress = driver.finish(requests)
        except ArithmeticError as error:
            return {"case": case, "fault": f"a request failed: {error}"}
        return {"case": case} | _compare(
            case, requests, progress, peer, grammars, bool(spec.mixtures)
        )

    driver = start(config)
    long, num_long = driver.prompt(length), num_phrases * _PHRASE_TOKENS
    yield run("chunked prefill", ask(long, score_prompt=True))
    yield run("cache hit", ask([*long, 7]))
    counts = [1 + 2 * index * num_output // num_rows for index in range(num_rows)]
    yield run("full batch", *(ask(driver.prompt(1 + i), count) for i, count in enumerate(counts)))
    if grammars:
        pattern = f"{_PHRASE}{{{num_phrases}}}"
        yield run("grammar", replace(ask(driver.prompt(5), num_long), grammar=pattern))
    else:
        yield {"case": "grammar", "skipped": "llguidance is not installed"}
    yield run("ngram drafts", ask([4, 5] * 4, num_long, logit_bias=_FEW_TOKENS))
    draft = _PeerCheckpoint(
        replace(spec, layers=(first,) if first == last else spec.layers), peer=peer
    )
    driver = start(replace(config, draft_checkpoint=draft))
    yield run("model drafts", *(ask(driver.prompt(8), num_long) for _ in range(2)))


def _grammars(vocab_size: int) -> "Grammars | None":
    if not importlib.util.find_spec("llguidance"):
        return None
    from tokenlift.selftest.grammar import Grammars

    return Grammars(vocab_size)


def _compare(
    case: str,
    requests: Iterable[Request],
    progress: list[Progress],
    peer: _Peer,
    grammars: "Grammars | None",
    has_experts: bool,
) -> Row:
    """Rounding now and then changes a token's experts, so with those the mean error counts."""
    errors, peer_errors, fault = [], [], None
    for request in requests:
        own = [one for one in progress if one.request_id == request.id]
        tokens = [token for one in own for token in one.tokens]
        found = [x.chosen for one in own for x in (*one.prompt_logprobs, *one.logprobs)]
        exact, rounded = peer.logprobs([*request.prompt, *tokens], len(found))
        errors.append((torch.tensor(found) - exact).abs())
        peer_errors.append((rounded - exact).abs())
        if grammars and request.grammar and not grammars.is_followed(request, tokens):
            fault = "the reply breaks its grammar"
    measure = torch.mean if has_experts else torch.max
    error, peer_error = (float(measure(torch.cat(one))) for one in (errors, peer_errors))
    num_cached = max(one.num_cached_tokens for one in progress)
    num_accepted = sum(one.num_accepted for one in progress)
    num_rejected = sum(one.num_rejected for one in progress)
    if case == "cache hit" and not num_cached:
        fault = "the prefix was computed again"
    if case.endswith("drafts") and not num_accepted:
        fault = "no draft was accepted"
    if not error <= max(_LENIENCE * peer_error, _LEAST_TOLERANCE):
        fault = "the logprobs differ by more than rounding"
    return {
        "logprobs": sum(map(len, errors)),
        "cached": num_cached,
        "accepted": num_accepted,
        "rejected": num_rejected,
        "mean_error" if has_experts else "worst_error": error,
        "transformers_error": peer_error,
        "fault": fault,
    }
