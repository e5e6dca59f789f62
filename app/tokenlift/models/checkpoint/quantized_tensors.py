"""Unpacks a quantized matrix of a safetensors checkpoint into codes and planes."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenlift.models.checkpoint.base import Index
from tokenlift.models.checkpoint.bits import bit_fields
from tokenlift.models.checkpoint.quantization_config import QuantizedMatrix
from tokenlift.protocol.errors import SetupError
from tokenlift_kernels.weights import Plane, Quantized, Weights, input_slice, levels

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight outputs


def read_matrix(
    matrix: QuantizedMatrix, view: Callable[[str], Tensor], index: Index, wide_dtype: torch.dtype
) -> Weights:
    """`view` gives a stored tensor. Groups that aren't runs of inputs come widened."""
    *expert, rows, columns = index
    assert isinstance(rows, slice) and isinstance(columns, slice)

    def stored(name: str) -> Tensor:
        return view(name)[tuple(expert)]

    codes, scales = _codes(matrix, stored(matrix.codes), rows), stored(matrix.scales)
    zero = {"int4": 8, "int8": 128}.get(matrix.code, 0)
    outputs = torch.arange(matrix.shape[-2])[rows] // matrix.output_group
    num_groups = -(-matrix.shape[-1] // matrix.group)
    if matrix.layout in ("awq", "gptq"):
        scales = scales.reshape(num_groups, -1).T
    elif matrix.layout == "mxfp4":
        scales = scales.view(torch.float8_e8m0fnu)
    scales, zeros = scales.reshape(-1, num_groups)[outputs], None
    if matrix.zeros:
        zeros = (_zeros(matrix, stored(matrix.zeros), num_groups)[outputs] - zero).view(torch.int8)

    in_order = torch.arange(matrix.shape[-1]) // matrix.group
    groups = view(matrix.group_of_input).long() if matrix.group_of_input else in_order
    if matrix.is_act_order and groups.min() >= 0 and groups.max() < num_groups:
        wide = levels(matrix.code, codes) - zero - (0 if zeros is None else zeros[:, groups])
        return wide.mul_(scales.float()[:, groups])[:, columns].to(wide_dtype)
    if num_groups > 1 and not groups.equal(in_order):
        raise SetupError(
            f"model.id: {matrix.group_of_input} doesn't agree with the quantization_config: "
            "correct its desc_act or group_size."
        )
    plane = Plane(scales, matrix.group)
    offsets = (None, None) if zeros is None else (plane, Plane(zeros, matrix.group))
    return input_slice(Quantized(matrix.code, codes, zero, plane, None, *offsets), columns)


def _fields(words: Tensor, matrix: QuantizedMatrix) -> Tensor:
    """Unpacks each row's words."""
    data = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    if matrix.code == "int8":
        return data
    fields = bit_fields(data, 4)
    return (
        fields.unflatten(1, (-1, 8))[:, :, _AWQ_ORDER].flatten(1)
        if matrix.layout == "awq"
        else fields
    )


def _codes(matrix: QuantizedMatrix, stored: Tensor, rows: slice) -> Tensor:
    if matrix.layout == "awq":
        return _fields(stored, matrix)[:, : matrix.shape[-2]].T[rows].contiguous()
    if matrix.layout == "bytes":
        return stored[rows].view(torch.uint8) ^ (128 if matrix.code == "int8" else 0)
    own = stored.T[rows] if matrix.layout == "gptq" else stored[rows].flatten(1)
    return _fields(own, matrix)[:, : matrix.shape[-1]]


def _zeros(matrix: QuantizedMatrix, stored: Tensor, num_groups: int) -> Tensor:
    """As unsigned codes, of [outputs, groups]."""
    if matrix.layout == "bytes":
        return stored.reshape(-1, num_groups).view(torch.uint8) ^ 128
    if matrix.layout == "packed":
        return _fields(stored.reshape(-1, num_groups).T, matrix).T
    if matrix.stores_zeros_less_one:  # of whole words, so a zero of 0 has borrowed from the next
        stored = stored + (0x11111111 if matrix.code == "int4" else 0x01010101)
    return _fields(stored.reshape(num_groups, -1), matrix).T
