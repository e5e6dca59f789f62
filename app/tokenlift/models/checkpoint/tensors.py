"""Checks a checkpoint's tensors against its config, from the files' headers alone."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tokenlift.models.checkpoint.config_json import Unservable
from tokenlift.models.checkpoint.files import TensorHeader
from tokenlift.models.checkpoint.quantization_config import (
    FLOAT_BITS,
    SPARE_SCALES,
    QuantizedMatrix,
    Scheme,
    find_matrix,
)
from tokenlift.models.spec import ModelSpec
from tokenlift.protocol.errors import SetupError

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


class Located(NamedTuple):
    """Where a checkpoint has each tensor of a native model, by the names that the specs give."""

    spec: ModelSpec  # with the checkpoint's types of weights
    stored_names: dict[str, str]  # of a quantized matrix, that of its codes
    quantized: dict[str, QuantizedMatrix]


def locate_tensors(
    spec: ModelSpec,
    headers: Mapping[str, TensorHeader],
    location: str,
    scheme: Scheme | None = None,
) -> Located:
    """Every stored tensor must be accounted for."""
    spec = spec.as_stored(lambda name: any(prefix + name in headers for prefix in _PREFIXES))
    (embedding, head), quantized = table_names(spec), {}
    if scheme:
        try:
            quantized = _find_quantized(spec, headers, scheme)
        except Unservable as error:
            raise SetupError(f"model.id: {location} can't be served: {error}.") from None
    shapes, found = dict(spec.tensors()), {name: one.codes for name, one in quantized.items()}
    for name in (name for name in shapes if name not in quantized):
        if stored := next((p + name for p in _PREFIXES if p + name in headers), None):
            found[name], header = stored, headers[stored]
            if header.shape != shapes[name] or header.dtype not in FLOAT_BITS:
                raise SetupError(
                    f"{stored} of {location} is {header.dtype} {list(header.shape)}, and its "
                    f"config.json calls for 16- or 32-bit floats {list(shapes[name])}."
                )
    # Tied tables are stored once, under either name.
    if spec.tied_embeddings and (table := next((n for n in (embedding, head) if n in found), None)):
        for name in {embedding, head} - found.keys():
            found[name] = found[table]
            quantized |= {name: quantized[table]} if table in quantized else {}
    if missing := next((name for name in shapes if name not in found), None):
        prefix = "" if missing == head else _usual_prefix(list(headers))
        refuse_missing([prefix + missing], location)
    spare = tuple(prefix + name for prefix in _PREFIXES for name in spec.unused_prefixes)
    unused = headers.keys() - found.values()
    if scheme:
        unused -= {name for one in quantized.values() for name in one.tensors}
        # AutoGPTQ saves a bias for every matrix, even where the model has none.
        of_gptq = (one.codes for one in quantized.values() if one.layout == "gptq")
        unused -= {name.removesuffix("qweight") + "bias" for name in of_gptq}
        unused = {name for name in unused if not SPARE_SCALES.search(name)}
        spec = spec.with_stored_types(
            {k: v.stored_as(scheme, headers) for k, v in quantized.items()}
        )
    refuse_unused((name for name in unused if not name.startswith(spare)), location)
    return Located(spec, found, quantized)


def _find_quantized(
    spec: ModelSpec, headers: Mapping[str, TensorHeader], scheme: Scheme
) -> dict[str, QuantizedMatrix]:
    found = {}
    for prefix, matrix in spec.named_matrices():
        for piece in matrix.pieces:
            shape = (
                *(matrix.num_experts,) * matrix.is_stacked,
                piece.num_stored,
                matrix.num_inputs,
            )
            for name in (prefix + one for one in matrix.weight_names(piece)):
                tried = (find_matrix(scheme, headers, p + name, shape) for p in _PREFIXES)
                if not (own := next(filter(None, tried), None)):
                    continue
                if matrix.is_transposed and own.layout in ("bytes", "packed"):
                    raise Unservable(f"{own.codes} is transposed, which {scheme.name} can't be")
                found[name] = own
    return found


def table_names(spec: ModelSpec) -> tuple[str, str]:
    """The names of the embedding and the head."""
    return spec.embedding.weight_name, spec.head.weight_name


def stores_both_tables(spec: ModelSpec, stored_names: Mapping[str, str]) -> bool:
    """`stored_names` is what `locate_tensors` has found."""
    embedding, head = table_names(spec)
    return stored_names[embedding] != stored_names[head]


def refuse_integer_weights(headers: Mapping[str, TensorHeader], location: str) -> None:
    """For the fallback, where transformers would cast quantized weights and miss their scales."""
    for name, header in headers.items():
        is_float = header.dtype in (*FLOAT_BITS, "F64")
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
