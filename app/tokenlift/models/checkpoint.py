"""Checks a checkpoint's tensors against its config, from the files' headers alone."""

import re
from collections.abc import Iterable, Iterator, Mapping

from tokenlift.models.architecture import Architecture
from tokenlift.models.files import TensorHeader
from tokenlift.protocol.errors import SetupError

HEAD = "lm_head.weight"
_DTYPES = ("F32", "F16", "BF16")
# What stands before a tensor's name depends on the class that saved the model.
_PREFIXES = (
    "model.",
    "",
    "transformer.",
    "language_model.model.",
    "language_model.",
    "model.language_model.",
)
# Tensors that have no part in generating text: tables that follow from the config, the parts that
# see or hear, layers that predict further tokens, and heads that only training uses.
_NOT_NEEDED = re.compile(
    r"(^|\.)(inv_freq|attn\.bias|attention\.bias|masked_bias|position_ids)$"
    r"|(^|\.)((vision|audio)_\w+|embed_(vision|audio)|visual|multi_modal_projector)\."
    r"|(^|\.)(rotary_emb\w*|mtp\w*|v_head|multiple_choice_head)\."
)

Shape = tuple[int, ...]


def locate_tensors(
    spec: Architecture, headers: Mapping[str, TensorHeader], location: str
) -> dict[str, str]:
    """The stored name of each tensor of a native model. Every stored one must be accounted for."""
    shapes, embedding = dict(_expected_shapes(spec)), f"{spec.family.embedding}.weight"
    found = {}
    for name, shape in shapes.items():
        if stored := next((p + name for p in _PREFIXES if p + name in headers), None):
            found[name], header = stored, headers[stored]
            if header.shape != shape or header.dtype not in _DTYPES:
                raise SetupError(
                    f"{stored} of {location} is {header.dtype} {list(header.shape)}, and its "
                    f"config.json calls for 16- or 32-bit floats {list(shape)}."
                )
    # Tied tables are stored once, under either name.
    if spec.tied_embeddings and (table := found.get(embedding) or found.get(HEAD)):
        found = {embedding: table, HEAD: table, **found}
    if missing := next((name for name in shapes if name not in found), None):
        prefix = "" if missing == HEAD else _usual_prefix(list(headers))
        refuse_missing([prefix + missing], location)
    refuse_unused(headers.keys() - found.values(), location)
    return found


def stores_both_tables(spec: Architecture, stored_names: Mapping[str, str]) -> bool:
    """`stored_names` is what `locate_tensors` has found."""
    return stored_names[HEAD] != stored_names[f"{spec.family.embedding}.weight"]


def refuse_integer_weights(headers: Mapping[str, TensorHeader], location: str) -> None:
    """For the fallback, where transformers would cast quantized weights and miss their scales."""
    for name, header in headers.items():
        is_float = header.dtype in (*_DTYPES, "F64")
        if name.endswith(".weight") and not is_float and not _NOT_NEEDED.search(name):
            raise SetupError(f"{name} of {location} is {header.dtype}: use unquantized weights.")


def refuse_missing(names: Iterable[str], location: str) -> None:
    if name := min(names, default=None):
        raise SetupError(
            f"The weights of {location} lack {name}, in the shape that its config.json calls for. "
            "Fetch the model again, or correct that file."
        )


def refuse_unused(names: Iterable[str], location: str) -> None:
    if unused := sorted(name for name in names if not _NOT_NEEDED.search(name)):
        raise SetupError(
            f"The weights of {location} have {len(unused)} tensor(s) that its config.json has no "
            f"place for, such as {unused[0]}. Without them the model may answer differently. "
            "Correct that file, or save the model again."
        )


def _usual_prefix(names: list[str]) -> str:
    counts = {p: sum(name.startswith(p) for name in names) for p in _PREFIXES}
    return max((p for p in _PREFIXES if 2 * counts[p] >= len(names)), key=len)


def _expected_shapes(spec: Architecture) -> Iterator[tuple[str, Shape]]:
    family, hidden = spec.family, spec.hidden_size

    def norm(name: str) -> Iterator[tuple[str, Shape]]:
        for part in ("weight", "bias") if family.has_layer_norm else ("weight",):
            yield f"{name}.{part}", (hidden,)

    yield f"{family.embedding}.weight", (spec.vocab_size, hidden)
    yield HEAD, (spec.vocab_size, hidden)
    if family.positions:
        yield f"{family.positions}.weight", (spec.max_positions, hidden)
    yield from norm(family.final_norm)

    queries, keys = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
    # Each matrix's names, the outputs of its parts, its inputs, and its key in `spec.biased`.
    matrices = [
        (family.qkv, [queries, keys, keys], hidden, "qkv"),
        ((family.attention_out,), [hidden], queries, "out"),
        (family.up, [spec.mlp_size] * (1 + family.is_gated), hidden, "mlp"),
        ((family.down,), [hidden], spec.mlp_size, "mlp"),
    ]
    for layer in map(family.layer.format, range(spec.num_layers)):
        for name in (family.attention_norm, family.mlp_norm, *(family.result_norms or ())):
            yield from norm(f"{layer}.{name}")
        for name in family.head_norms or ():
            yield f"{layer}.{name}.weight", (spec.head_size,)
        for names, parts, inputs, kind in matrices:
            is_fused = len(names) == 1
            for name, outputs in zip(names, [sum(parts)] if is_fused else parts, strict=True):
                shape = (inputs, outputs) if family.is_transposed else (outputs, inputs)
                yield f"{layer}.{name}.weight", shape
                if kind in spec.biased:
                    yield f"{layer}.{name}.bias", (outputs,)
