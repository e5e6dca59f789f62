"""Finds what a model asks of attention, by running its modules on weights that take no memory.

    python -m tokenlift.models.fallback.probe FOLDER [--trust-remote-code]

It is a process of its own, so that its caller needs no torch. It reads the shape of each stored
tensor, or null, as JSON. Its last line is JSON too: the sizes of a Llama like it, each layer's
window and softcap, and the tensors that don't fit; or a `refusal`.
"""

import json
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig

from tokenlift.models.fallback import hooks

_LAYER_KINDS = {"full_attention", "sliding_attention", "attention"}
_MAX_HEAD_SIZE = 256
_UNSTATED_POSITIONS = 2048


class Refusal(Exception):
    pass


def probe(
    folder: str, is_trusted: bool, shapes: Mapping[str, list[int]] | None = None
) -> dict[str, Any]:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=is_trusted)
    text = config.get_text_config(decoder=True)
    if config.is_encoder_decoder:
        raise Refusal("it is an encoder-decoder model")
    if others := set(getattr(text, "layer_types", None) or ()) - _LAYER_KINDS:
        raise Refusal(f"it has state-space or other layers without plain attention ({min(others)})")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            config,
            trust_remote_code=is_trusted,
            attn_implementation=hooks.IMPLEMENTATION,
            dtype=torch.float32,
        )
    if not model.is_backend_compatible():
        raise Refusal("transformers doesn't run it through its attention interface")

    misfits = _misfits(model, shapes) if shapes else {}
    num_weights = sum(weight.numel() for weight in model.parameters())
    table, output = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    calls, (vocab_size, hidden_size) = _calls_of(model), table.shape
    (num_heads, _), (num_kv_heads, _) = calls[0].queries.shape[1:], calls[0].keys.shape[1:]
    head_size = max(max(call.keys.shape[2], call.values.shape[2]) for call in calls)
    head_size += -head_size % 16
    if head_size > _MAX_HEAD_SIZE:
        raise Refusal(f"its heads are wider than {_MAX_HEAD_SIZE}")
    num_in_layers = num_weights - table.numel() - output.numel() * (table is not output)
    beside_attention = num_in_layers / (len(calls) * hidden_size)
    beside_attention -= 2 * (num_heads + num_kv_heads) * head_size
    sizes = {
        "vocab_size": min(vocab_size, len(output)),
        "hidden_size": hidden_size,
        "intermediate_size": max(1, round(beside_attention / 3)),
        "num_hidden_layers": len(calls),
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": _max_positions(text),
        "tie_word_embeddings": table is output,
    }
    layers = [(call.window, call.options.get("softcap") or 0.0) for call in calls]
    return {**misfits, "sizes": sizes, "layers": layers}


def _misfits(model: Any, shapes: Mapping[str, list[int]]) -> dict[str, list[str]]:
    """Loads tensors with no data, so that names are converted just as they will be in a Decoder."""
    conversions: Any = get_model_conversion_mapping(model)
    settings = LoadStateDictConfig(
        device_map={"": "meta"},
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        weight_mapping=conversions,
    )
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    report, _ = model._load_pretrained_model(model, tensors, None, settings)
    model._adjust_missing_and_unexpected_keys(report)
    missing = {*report.missing_keys, *report.conversion_errors}
    for tied in model.all_tied_weights_keys.items():  # either of a pair may be the stored one
        if not missing.issuperset(tied):
            missing.difference_update(tied)
    model.tie_weights()
    return {
        "missing_tensors": [*missing, *(name for name, *_ in report.mismatched_keys)],
        "unused_tensors": list(report.unexpected_keys),
    }


def _calls_of(model: torch.nn.Module) -> list[hooks.Call]:
    """Every weight becomes a view of the same untouched zeros."""
    largest = max(one.numel() for one in [*model.parameters(), *model.buffers()])
    zeros, calls = torch.from_numpy(np.zeros(largest, np.int64)), list[hooks.Call]()
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            view = zeros.view(weight.dtype)[: weight.numel()].view(weight.shape)
            setattr(module, name, torch.nn.Parameter(view, requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))

    def note(call: hooks.Call) -> Tensor:
        calls.append(call)
        return call.values.new_zeros(*call.queries.shape[:2], call.values.shape[2])

    hooks.run(model.eval(), torch.arange(2), torch.arange(2), torch.arange(1), note)
    if not (calls and all(call.is_causal and len(call.keys) == 2 for call in calls)):
        raise Refusal("it is no decoder: its attention is not causal")
    if len({(call.queries.shape[1], call.keys.shape[1]) for call in calls}) > 1:
        raise Refusal("its layers differ in their numbers of heads")
    for key, value in (pair for call in calls for pair in call.options.items()):
        if isinstance(value, Tensor) and value.is_floating_point():  # sinks, or a bias by position
            raise Refusal(f"its attention takes {key}, which the kernels don't")
    return calls


def _max_positions(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    # Past this length, one request would switch the whole batch to the long factors.
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return int(getattr(config, "max_position_embeddings", None) or _UNSTATED_POSITIONS)


if __name__ == "__main__":
    try:
        answer = probe(sys.argv[1], "--trust-remote-code" in sys.argv[2:], json.load(sys.stdin))
    except Refusal as error:
        answer = {"refusal": str(error)}
    except Exception as error:  # a model's own code may raise anything
        reason = str(error).strip().partition("\n")[0][:300]
        answer = {"refusal": f"transformers can't run it on paged attention ({reason})"}
    print("\n" + json.dumps(answer))
