"""Checks a checkpoint's tensors against its config, from the files' headers alone."""

import re
from collections.abc import Iterable, Mapping

from tokenlift.models.checkpoint.files import TensorHeader
from tokenlift.models.spec import ModelSpec
from tokenlift.protocol.errors import SetupError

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


def locate_tensors(
    spec: ModelSpec, headers: Mapping[str, TensorHeader], location: str
) -> dict[str, str]:
    """The stored name of each tensor of a native model. Every stored one must be accounted for."""
    spec = spec.as_stored(lambda name: any(prefix + name in headers for prefix in _PREFIXES))
    shapes, (embedding, head) = dict(spec.tensors()), table_names(spec)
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
    if spec.tied_embeddings and (table := found.get(embedding) or found.get(head)):
        found = {embedding: table, head: table, **found}
    if missing := next((name for name in shapes if name not in found), None):
        prefix = "" if missing == head else _usual_prefix(list(headers))
        refuse_missing([prefix + missing], location)
    spare = tuple(prefix + name for prefix in _PREFIXES for name in spec.unused_prefixes)
    unused = headers.keys() - found.values()
    refuse_unused((name for name in unused if not name.startswith(spare)), location)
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
