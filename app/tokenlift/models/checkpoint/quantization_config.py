"""Reads a config's `quantization_config`, and finds the tensors that hold each quantized matrix."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal, NamedTuple

from tokenlift.models.checkpoint.config_json import Unservable
from tokenlift.models.checkpoint.files import TensorHeader
from tokenlift.models.spec import StoredAs
from tokenlift_kernels.weight_types import BLOCK_INPUTS, MXFP4, WHOLE_OUTPUT, Code, WeightType

# `packed` is compressed-tensors' own, and `bytes` is a weight a byte, in FP8 or int8.
Layout = Literal["awq", "gptq", "packed", "bytes", "mxfp4"]

FLOAT_BITS = {"F32": 32, "F16": 16, "BF16": 16}
_SCALE_BITS = FLOAT_BITS | {"F8_E8M0": 8}
_COMPRESSED_FORMATS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")
# The scales of activations and of the cache, which aren't rounded as the checkpoint's makers did.
SPARE_SCALES = re.compile(
    r"[._](input_scale(_ub)?|input_zero_point|activation_scale|output_scale|weight_shape)$"
    r"|\.(q|k|v|kv|prob)_(scale|zero_point)$"
)


class Scheme(NamedTuple):
    """What a checkpoint's shapes can't say about its quantized matrices."""

    name: str
    packed_layout: Layout | None = None  # of tensors named `qweight`
    groups: tuple[int, ...] = ()  # the sizes that its config gives, for inputs
    output_groups: tuple[int, ...] = ()
    is_act_order: bool = False  # a group's inputs don't lie together
    stores_zeros_less_one: bool = False


@dataclass(frozen=True)
class QuantizedMatrix:
    """Its tensors, by their stored names."""

    layout: Layout
    code: Code
    shape: tuple[int, ...]  # as [outputs, inputs], after any experts
    codes: str
    scales: str
    zeros: str | None = None
    group_of_input: str | None = None
    group: int = WHOLE_OUTPUT
    output_group: int = 1  # the outputs that share a scale
    is_act_order: bool = False
    stores_zeros_less_one: bool = False

    @property
    def tensors(self) -> list[str]:
        return [one for one in (self.codes, self.scales, self.zeros, self.group_of_input) if one]

    def stored_as(self, scheme: Scheme, headers: Mapping[str, TensorHeader]) -> StoredAs:
        bits = int(self.code[-1])
        name, num_bytes = f"{scheme.name} {self.code}", prod(self.shape) * bits // 8
        if self.layout == "mxfp4":
            return StoredAs(MXFP4.name, MXFP4, num_bytes)
        if self.is_act_order or self.group % BLOCK_INPUTS:
            why = "with act-order" if self.is_act_order else f"in groups of {self.group}"
            return StoredAs(f"{name} {why}", None, num_bytes)
        scale_bits = _SCALE_BITS[headers[self.scales].dtype]
        group_bits = 2 * scale_bits + 8 if self.zeros else scale_bits
        name = "fp8" if self.code == "fp8" else name
        kept = WeightType(
            name, self.code, self.group, bool(self.zeros), group_bits / min(self.group, 256)
        )
        return StoredAs(name, kept, num_bytes)


def quantization_config_in(config: Mapping[str, Any]) -> Any:
    """From a config.json's keys. None if its weights aren't quantized."""
    places = config, config.get("text_config") or {}
    found = (
        one.get(key) for one in places for key in ("quantization_config", "compression_config")
    )
    return next((one for one in found if one is not None), None)


def read_scheme(config: Any) -> Scheme:
    """Refuses, by name, a variant that isn't implemented."""
    try:
        method = str(config.get("quant_method", "an unnamed method")).lower()
        if method in ("awq", "gptq"):
            return _awq_or_gptq(config, method)
        if method == "compressed-tensors":
            return _compressed_tensors(config)
        if method in ("fp8", "fbgemm_fp8"):
            outputs, inputs = config.get("weight_block_size") or (1, WHOLE_OUTPUT)
            return Scheme("fp8", groups=(inputs,), output_groups=(outputs,))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Unservable(f"its quantization_config is not valid ({error!r})") from None
    if method != "mxfp4":
        raise _not_implemented(method)
    return Scheme("mxfp4")


def _not_implemented(what: str) -> Unservable:
    return Unservable(
        f"its weights are quantized with {what}, which isn't implemented. Use its original "
        "weights, or a copy in GGUF, AWQ, GPTQ or FP8"
    )


def _awq_or_gptq(config: Any, method: str) -> Scheme:
    keys = ("version", "format") if method == "awq" else ("checkpoint_format", "format")
    usual = ("gemm",) if method == "awq" else ("gptq", "gptq_v2")
    variant = str(next(filter(None, map(config.get, keys)), usual[0])).lower()
    variant = "marlin" if config.get("is_marlin_format") else variant
    if variant not in usual:
        raise _not_implemented(f"{method} in the {variant} layout")
    if (bits := config.get("bits", 4)) not in ((4,) if method == "awq" else (4, 8)):
        raise _not_implemented(f"{method} of {bits} bits")
    if config.get("rotation"):
        raise _not_implemented(f"{method} and a rotation")
    is_act_order = bool(config.get("desc_act")) and not config.get("static_groups")
    layout: Layout = "awq" if method == "awq" else "gptq"
    groups = (int(config.get("group_size", 128)),)
    return Scheme(method, layout, groups, (), is_act_order, variant == "gptq")


def _compressed_tensors(config: Any) -> Scheme:
    name = "compressed-tensors"
    if config.get("transform_config"):
        raise _not_implemented(f"{name} and a transform")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _not_implemented(f"{name} in the {sparsity} format")
    blocks = []
    for group in (config.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        if (kind := group.get("format") or config["format"]) not in _COMPRESSED_FORMATS:
            raise _not_implemented(f"{name} in the {kind} format")
        if (code := f"{weights['type']}{weights['num_bits']}") not in ("int4", "int8", "float8"):
            raise _not_implemented(f"{name} in {code}")
        blocks.append(weights.get("block_structure") or (1, weights.get("group_size") or 1))
    outputs, inputs = (tuple(int(block[side]) for block in blocks) for side in (0, 1))
    return Scheme(name, groups=inputs, output_groups=outputs)


def find_matrix(
    scheme: Scheme, headers: Mapping[str, TensorHeader], name: str, shape: tuple[int, ...]
) -> QuantizedMatrix | None:
    """`name` and `shape` are those that the matrix would have if it were dense."""

    def first_of(*names: str) -> str | None:
        return next((one for one in names if one in headers), None)

    def needed(*names: str) -> str:
        if not (found := first_of(*names)):
            raise Unservable(f"its weights lack {names[0]}")
        return found

    stem, num_inputs = name.removesuffix("weight"), shape[-1]
    if (codes := f"{name}_blocks") in headers:
        found = QuantizedMatrix("mxfp4", "fp4", shape, codes, needed(f"{name}_scales"), group=32)
    elif (codes := f"{stem}qweight") in headers and (layout := scheme.packed_layout):
        is_int8 = layout == "gptq" and headers[codes].shape[:1] == (num_inputs // 4,)
        others = needed(f"{stem}scales"), needed(f"{stem}qzeros"), first_of(f"{stem}g_idx")
        found = QuantizedMatrix(layout, "int8" if is_int8 else "int4", shape, codes, *others)
    elif (codes := f"{name}_packed") in headers:
        is_int8 = headers[codes].shape[-1:] == (-(-num_inputs // 4),)
        extras = first_of(f"{name}_zero_point"), first_of(f"{name}_g_idx")
        scales = needed(f"{name}_scale")
        found = QuantizedMatrix(
            "packed", "int8" if is_int8 else "int4", shape, codes, scales, *extras
        )
    elif name in headers and (dtype := headers[name].dtype) in ("I8", "F8_E4M3"):
        extras = (
            first_of(f"{name}_zero_point") if dtype == "I8" else None,
            first_of(f"{name}_g_idx"),
        )
        scales = needed(f"{name}_scale", f"{name}_scale_inv")
        found = QuantizedMatrix(
            "bytes", "int8" if dtype == "I8" else "fp8", shape, name, scales, *extras
        )
    else:
        return None
    return _checked(_with_groups(found, scheme, headers[found.scales].shape), headers)


def _with_groups(
    found: QuantizedMatrix, scheme: Scheme, scales: tuple[int, ...]
) -> QuantizedMatrix:
    def size_of(count: int, total: int, sizes: tuple[int, ...]) -> int:
        fitting = (size for size in sizes if size > 0 and -(-total // size) == count)
        return WHOLE_OUTPUT if count <= 1 else next(fitting, max(1, total // count))

    if found.layout == "mxfp4":
        return found
    counts = (*scales[len(found.shape) - 2 :], 1, 1)[:2]
    down, across = counts[::-1] if found.layout in ("awq", "gptq") else counts
    has_order = scheme.is_act_order if found.layout == "gptq" else True
    return replace(
        found,
        group=size_of(across, found.shape[-1], scheme.groups),
        output_group=size_of(down, found.shape[-2], scheme.output_groups),
        is_act_order=bool(found.group_of_input) and has_order and across > 1,
        stores_zeros_less_one=scheme.stores_zeros_less_one,
    )


def _checked(found: QuantizedMatrix, headers: Mapping[str, TensorHeader]) -> QuantizedMatrix:
    *lead, outputs, inputs = found.shape
    down, across = -(-outputs // found.output_group), -(-inputs // found.group)

    def words(count: int) -> int:
        return -(-count * int(found.code[-1]) // 32)

    codes, scales, zeros = {
        "mxfp4": ((outputs, across, 16), (outputs, across), ()),
        "awq": ((inputs, words(outputs)), (across, outputs), (across, words(outputs))),
        "gptq": ((words(inputs), outputs), (across, outputs), (across, words(outputs))),
        "packed": ((outputs, words(inputs)), (down, across), (words(down), across)),
        "bytes": ((outputs, inputs), (down, across), (down, across)),
    }[found.layout]
    is_in_words = found.layout in ("awq", "gptq", "packed")
    of_codes = ["U8"] if found.layout == "mxfp4" else ["I32"] if is_in_words else ["I8", "F8_E4M3"]
    for name, dtypes, shape in [
        (found.codes, of_codes, (*lead, *codes)),
        (found.scales, ["U8"] if found.layout == "mxfp4" else list(_SCALE_BITS), (*lead, *scales)),
        (found.zeros, of_codes[:1], (*lead, *zeros)),
        (found.group_of_input, ["I32", "I64"], (inputs,)),
    ]:
        if name and (
            (own := headers[name]).dtype not in dtypes
            or [n for n in own.shape if n != 1] != [n for n in shape if n != 1]
        ):
            raise Unservable(
                f"{name} is {own.dtype} {list(own.shape)}, and its config.json calls for "
                f"{' or '.join(dtypes)} {list(shape)}"
            )
    return found
