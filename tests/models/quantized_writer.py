"""Saves a tiny model in each quantized layout of safetensors, with random codes."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.models import variants

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


CONFIGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128},
    "gptq v2 int8": {
        "quant_method": "gptq",
        "bits": 8,
        "group_size": -1,
        "checkpoint_format": "gptq_v2",
    },
    "gptq act-order": {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True},
    "packed": compressed("pack-quantized", type="int", num_bits=4, group_size=32, symmetric=False),
    "packed int8": compressed("pack-quantized", type="int", num_bits=8, group_size=64),
    "int8": compressed("int-quantized", type="int", num_bits=8),
    "fp8 by output": compressed("float-quantized", type="float", num_bits=8),
    "fp8 by block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "fp8 by tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "mxfp4": {"quant_method": "mxfp4"},
}


def save(folder, scheme, family="llama", pattern=r"(proj|w\d)\.weight$", **changes):
    """Returns the quantized copy. The folder itself gets the same weights, dequantized."""
    sizes = {"hidden_size": 192, "intermediate_size": 128, "initializer_range": 0.07}
    variants.save(folder, family, dtype=torch.float32, **sizes | changes)
    shutil.copytree(folder, copy := folder / "quantized")
    dense, stored = load_file(folder / "model.safetensors"), {}
    for name, weight in dense.items():
        if scheme == "mxfp4" and re.search(r"experts\.\w+proj$", name):
            dense[name], own = _mxfp4(weight)
            stored |= {name + key: value for key, value in own.items()}
        elif scheme != "mxfp4" and re.search(pattern, name):
            dense[name], own = (_fp8 if "fp8" in scheme else _integers)(weight, scheme)
            stored |= {name.removesuffix("weight") + key: value for key, value in own.items()}
        else:
            stored[name] = weight
    for name in [name for name in stored if scheme == "gptq" and name.endswith("qweight")]:
        stored.setdefault(name.replace("qweight", "bias"), torch.zeros(stored[name].shape[1]))
    for where, tensors in ((folder, dense), (copy, stored)):
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(tensors, where / "model.safetensors", {"format": "pt"})
    set_config(copy, CONFIGS[scheme])
    return copy


def set_config(folder, quantization_config):
    keys = json.loads((file := folder / "config.json").read_text())
    file.write_text(json.dumps(keys | {"quantization_config": quantization_config}))


def _words(codes, bits, order=None):
    """Packs each row, from the low bits up."""
    fields = codes.long().unflatten(1, (-1, 32 // bits))
    fields = fields[:, :, order] if order else fields
    return (fields << torch.arange(0, 32, bits)).sum(2).to(torch.int32)


def _integers(weight, scheme):
    config, (outputs, inputs) = CONFIGS[scheme], weight.shape
    own = config.get("config_groups", {}).get("group_0", {}).get("weights", config)
    bits, size = own.get("bits") or own["num_bits"], own.get("group_size", -1)
    groups = torch.arange(inputs) // (size if size > 0 else inputs)
    if config.get("desc_act"):
        groups = groups[torch.randperm(inputs)]
    middle, shape = 1 << bits - 1, (outputs, int(groups.max()) + 1)
    codes, zeros = (
        torch.randint(2 * middle, weight.shape),
        torch.randint(middle - 2, middle + 2, shape),
    )
    zeros[0, 0] = 0
    if "compressed" in config["quant_method"] and own.get("symmetric", True):
        zeros[:] = middle
    scales = ((0.5 + torch.rand(shape)) * 0.12 / middle).half()
    if scheme == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        stored = {
            "qweight": _words(codes.T, 4, order),
            "qzeros": _words(zeros.T, 4, order),
            "scales": scales.T,
        }
    elif "gptq" in scheme:
        stored = {
            "qweight": _words(codes, bits).T,
            "qzeros": _words(zeros.T - int("v2" not in scheme), bits),
            "scales": scales.T,
            "g_idx": groups.int(),
        }
    elif scheme == "int8":
        stored = {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}
    else:
        stored = {
            "weight_packed": _words(codes, bits),
            "weight_scale": scales,
            "weight_shape": torch.tensor(weight.shape),
        }
        stored |= (
            {} if own.get("symmetric", True) else {"weight_zero_point": _words(zeros.T, bits).T}
        )
    return (codes - zeros[:, groups]) * scales.float()[:, groups], stored


def _fp8(weight, scheme):
    codes, (outputs, inputs) = (
        (1000 * weight).clamp(-448, 448).to(torch.float8_e4m3fn),
        weight.shape,
    )
    shape = {"output": (outputs, 1), "block": (-(-outputs // 128), -(-inputs // 128)), "tensor": ()}
    each = scales = (0.5 + torch.rand(shape[scheme.split()[-1]])) / 1000
    stored = {"weight": codes, "weight_scale": scales, "input_scale": torch.tensor(0.1)}
    if "block" in scheme:
        each = torch.kron(scales, torch.ones(128, 128))[:outputs, :inputs]
        stored = {"weight": codes, "weight_scale_inv": scales}
    return codes.float() * each, stored


def _mxfp4(weight):
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
    powers = torch.randint(120, 123, codes.shape[:3], dtype=torch.uint8)
    dense = (_FP4[codes.long()] * 2 ** (powers[..., None] - 127.0)).flatten(2).mT
    return dense, {"_blocks": codes[..., 0::2] | codes[..., 1::2] << 4, "_scales": powers}
