"""What a model is, read from its config without loading torch or weights."""

import json
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenlift.models.architecture import Architecture
from tokenlift.models.checkpoint import (
    locate_tensors,
    refuse_integer_weights,
    refuse_missing,
    refuse_unused,
    stores_both_tables,
)
from tokenlift.models.configs import NotNative, read_sizes
from tokenlift.models.families import FAMILIES, TEXT_FAMILIES
from tokenlift.models.files import ModelFiles, TensorHeader, find_model
from tokenlift.models.generation_config import GenerationConfig, read_generation_config
from tokenlift.models.torchless import torch_hidden
from tokenlift.protocol.errors import SetupError

_Headers = Mapping[str, TensorHeader] | None


@dataclass(frozen=True)
class ModelSpec(Architecture):
    files: ModelFiles
    files_identity: str
    eos_tokens: tuple[int, ...]
    generation: GenerationConfig
    why_fallback: str = ""
    runs_own_code: bool = False


def describe_model(settings: Any) -> ModelSpec:
    files = find_model(settings.id, settings.revision)
    folder, headers = files.folder(), files.headers()
    stored = _read_json(folder / "config.json")
    try:
        sizes = _sizes(folder, stored, headers, settings.trust_remote_code)
    except _Refusal as error:
        raise SetupError(f"model.id: {settings.id} can't be served: {error}.") from None
    if settings.quantization != "none" and (why := sizes.get("why_fallback")):
        raise SetupError(
            f"model.quantization is for the native families, and {why}: set it to none."
        )

    refuse_missing(sizes.pop("missing_tensors", ()), files.location)
    refuse_unused(sizes.pop("unused_tensors", ()), files.location)

    generation_file = folder / "generation_config.json"
    if not generation_file.exists():  # older models have those keys in their config
        generation_file = folder / "config.json"
    generation = _read_json(generation_file)
    configs = [stored, stored.get("text_config") or {}]
    eos = {token for one in [*configs, generation] for token in _as_list(one.get("eos_token_id"))}
    eos.update(_as_list(sizes.pop("eos_token_id", None)))  # a family's default
    dtypes = (one.get(key) for one in configs for key in ("dtype", "torch_dtype"))
    dtype = next(filter(None, dtypes), "float32") if settings.dtype == "auto" else settings.dtype
    spec = ModelSpec(
        files=files,
        files_identity=files.identity(),
        dtype=settings.dtype,
        weight_dtype=dtype,
        quantization=settings.quantization,
        eos_tokens=tuple(sorted(token for token in eos if 0 <= token < sizes["vocab_size"])),
        generation=read_generation_config(
            generation, str(generation_file), sizes["vocab_size"], eos
        ),
        **sizes,
    )
    if headers is None:
        return spec
    if spec.why_fallback:
        refuse_integer_weights(headers, files.location)
        return spec
    stored_names = locate_tensors(spec, headers, files.location)
    # Whether two stored tables differ shows only when they are read, so both get room.
    return replace(spec, tied_embeddings=not stores_both_tables(spec, stored_names))


class _Refusal(Exception):
    pass


def _sizes(
    folder: Path, stored: Mapping[str, Any], headers: _Headers, is_trusted: bool
) -> dict[str, Any]:
    kind = str(stored.get("model_type"))
    if "quantization_config" in stored:
        raise _Refusal("its weights are quantized; use the original ones, with model.quantization")
    with torch_hidden():
        from transformers import CONFIG_MAPPING, AutoConfig

        is_known = kind in CONFIG_MAPPING
        try:
            if (family := TEXT_FAMILIES.get(kind, kind)) not in FAMILIES:
                raise NotNative(f"{kind} is no native family")
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            sizes = read_sizes(family, config.get_text_config())
            return {
                **sizes,
                "tied_embeddings": config.tie_word_embeddings,
                "eos_token_id": config.get_text_config().eos_token_id,
            }
        except NotNative as error:
            why = str(error)
        except Exception as error:  # transformers raises several kinds for a bad field
            raise _Refusal(f"its config.json is not valid ({error})") from None
    if not is_known and "auto_map" not in stored:
        raise _Refusal(f"this version of transformers doesn't know its model_type, {kind!r}")
    if not (is_known or is_trusted):
        raise _Refusal("it brings code of its own. Read that, then set model.trust_remote_code")
    return {
        **_probe(folder, headers, not is_known),
        "why_fallback": why,
        "runs_own_code": not is_known,
    }


def _probe(folder: Path, headers: _Headers, runs_own_code: bool) -> dict[str, Any]:
    command = [sys.executable, "-m", f"{__package__}.probe", str(folder)]
    command += ["--trust-remote-code"] * runs_own_code
    shapes = json.dumps(headers and {name: header.shape for name, header in headers.items()})
    ended = subprocess.run(command, input=shapes.encode(), capture_output=True, check=False)
    if ended.returncode:
        cause = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise _Refusal(f"a trial of its modules ended with status {ended.returncode} ({cause})")
    if "refusal" in (sizes := json.loads(ended.stdout.splitlines()[-1])):
        raise _Refusal(sizes["refusal"])
    return {**sizes, "windows": tuple(sizes["windows"])}


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise SetupError(f"{file} is not a JSON object: {error}") from None


def _as_list(tokens: int | list[int] | None) -> list[int]:
    listed = tokens if isinstance(tokens, list) else [] if tokens is None else [tokens]
    if not all(type(token) is int for token in listed):
        raise SetupError(f"model.id: its eos_token_id, {tokens!r}, is no token id or list of them.")
    return listed
