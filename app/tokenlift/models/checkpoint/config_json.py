"""The one reader of config.json: it gives a family's specs, or the fallback's."""

import json
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tokenlift.models.families import FAMILIES, MULTIMODAL, llama
from tokenlift.models.families.options import NotNative, require_sizes
from tokenlift.models.spec import LayerSpec, ModelSpec
from tokenlift.models.torchless import torch_hidden
from tokenlift.protocol.errors import SetupError

_TensorShapes = Mapping[str, tuple[int, ...]] | None
_LLAMA_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "tie_word_embeddings",
)


class Unservable(Exception):
    """Says why neither a native family nor the fallback can run a model."""


class InvalidConfig(Unservable):
    pass


class ModelConfig(NamedTuple):
    spec: ModelSpec
    default_eos: Any = None  # the family's eos_token_id, which the file may leave out
    runs_own_code: bool = False
    # Of a model on the fallback, where only transformers knows the tensors' names.
    missing_tensors: tuple[str, ...] = ()
    unused_tensors: tuple[str, ...] = ()


def read_config(
    folder: Path, shapes: _TensorShapes = None, is_trusted: bool = False
) -> ModelConfig:
    """Loads no torch into this process. `shapes` has the stored tensors, where they are known."""
    stored = read_json(folder / "config.json")
    try:
        config = _read_native(folder, stored)
    except NotNative as why:
        config = _read_for_fallback(folder, stored, shapes, is_trusted, str(why))
    return config._replace(spec=replace(config.spec, weight_dtype=stored_dtype(stored)))


def spec_of_keys(keys: Mapping[str, Any]) -> ModelSpec:
    """Of a native family's config that isn't in a file."""
    with torch_hidden():
        from transformers import AutoConfig

        try:
            spec = FAMILIES[keys["model_type"]](AutoConfig.for_model(**keys))
            require_sizes(spec)
        except NotNative as why:
            raise Unservable(f"{why}, and only safetensors run on transformers' modules") from None
        except Exception as error:  # transformers raises several kinds for a bad field
            raise InvalidConfig(f"its metadata is not valid ({error})") from None
    return spec


def read_as_llama(folder: Path) -> ModelSpec:
    """For estimates alone: takes a model that nothing here can run for a Llama of its sizes."""
    stored = read_json(folder / "config.json")
    keys = stored | (stored.get("text_config") or {})
    with torch_hidden():
        from transformers import CONFIG_MAPPING

        if (kind := str(keys.get("model_type"))) in CONFIG_MAPPING:
            is_tied = getattr(CONFIG_MAPPING[kind], "tie_word_embeddings", False)
            keys = {"tie_word_embeddings": is_tied} | keys
    try:
        spec = llama.of_sizes(**{key: keys[key] for key in _LLAMA_KEYS if key in keys})
    except AttributeError as error:
        raise Unservable(f"it is not built like Llama: its config has no {error.name!r}") from None
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise InvalidConfig(f"its config.json is not valid ({error})") from None
    return replace(spec, weight_dtype=stored_dtype(stored))


def stored_dtype(stored: Mapping[str, Any], otherwise: str = "float32") -> str:
    configs = stored, stored.get("text_config") or {}
    dtypes = (one.get(key) for one in configs for key in ("dtype", "torch_dtype"))
    return str(next(filter(None, dtypes), otherwise))


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except OSError as error:
        raise SetupError(f"Can't read {file}: {error.strerror}.") from None
    except (ValueError, TypeError) as error:
        raise SetupError(f"{file} is not a JSON object: {error}") from None


def _read_native(folder: Path, stored: Mapping[str, Any]) -> ModelConfig:
    if (kind := str(stored.get("model_type"))) not in FAMILIES and kind not in MULTIMODAL:
        raise NotNative(f"{kind} is no native family")
    with torch_hidden():
        from transformers import AutoConfig

        try:
            whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            text: Any = whole.get_text_config()
            if text.model_type not in FAMILIES:
                raise NotNative(f"{text.model_type} is no native family")
            spec = FAMILIES[text.model_type](text)
            require_sizes(spec)
        except NotNative:
            raise
        except Exception as error:  # transformers raises several kinds for a bad field
            raise InvalidConfig(f"its config.json is not valid ({error})") from None
    # A multimodal config overrules its text config, but only where it says so itself.
    is_tied = bool(stored.get("tie_word_embeddings", spec.tied_embeddings))
    return ModelConfig(replace(spec, tied_embeddings=is_tied), text.eos_token_id)


def _read_for_fallback(
    folder: Path, stored: Mapping[str, Any], shapes: _TensorShapes, is_trusted: bool, why: str
) -> ModelConfig:
    with torch_hidden():
        from transformers import CONFIG_MAPPING

        is_known = (kind := str(stored.get("model_type"))) in CONFIG_MAPPING
    if not is_known and "auto_map" not in stored:
        raise Unservable(f"this version of transformers doesn't know its model_type, {kind!r}")
    if not (is_known or is_trusted):
        raise Unservable("it brings code of its own. Read that, then set model.trust_remote_code")
    found = _probe(folder, shapes, runs_own_code=not is_known)
    # A Llama with as many weights, and the same cache, stands in for sizing and the cost model.
    like = llama.of_sizes(**found["sizes"])
    attention, feed_forward = like.attentions[0], like.layers[0].feed_forward
    layers = tuple(
        LayerSpec(replace(attention, window=window, softcap=softcap), feed_forward)
        for window, softcap in found["layers"]
    )
    return ModelConfig(
        replace(like, layers=layers, why_fallback=why),
        runs_own_code=not is_known,
        missing_tensors=tuple(found.get("missing_tensors", ())),
        unused_tensors=tuple(found.get("unused_tensors", ())),
    )


def _probe(folder: Path, shapes: _TensorShapes, runs_own_code: bool) -> dict[str, Any]:
    command = [sys.executable, "-m", "tokenlift.models.fallback.probe", str(folder)]
    command += ["--trust-remote-code"] * runs_own_code
    given = json.dumps(shapes).encode()
    ended = subprocess.run(command, input=given, capture_output=True, check=False)
    if ended.returncode:
        cause = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise Unservable(f"a trial of its modules ended with status {ended.returncode} ({cause})")
    if "refusal" in (found := json.loads(ended.stdout.splitlines()[-1])):
        raise Unservable(found["refusal"])
    return dict(found)
