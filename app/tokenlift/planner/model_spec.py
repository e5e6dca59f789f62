"""A model's specs, from its name, its config.json or its headers."""

from pathlib import Path

from tokenlift.models.checkpoint import hub
from tokenlift.models.checkpoint.config_json import (
    InvalidConfig,
    Unservable,
    read_as_llama,
    read_config,
    read_json,
)
from tokenlift.models.checkpoint.find import find_checkpoint, is_gguf
from tokenlift.models.checkpoint.quantization_config import quantization_config_in
from tokenlift.models.shapes import SHAPES
from tokenlift.models.spec import ModelSpec
from tokenlift.protocol.errors import SetupError


def find_spec(name: str) -> ModelSpec:
    """The specs that a server would read. One that it can't run is taken for a Llama."""
    if name.lower() in SHAPES:
        return SHAPES[name.lower()]
    if is_gguf(name):
        return find_checkpoint(name).spec
    if Path(name).is_dir() or name.startswith(("/", ".")):
        folder = Path(name)
    elif "/" in name:
        folder = hub.config_folder(name)
    else:
        raise SetupError(f"{name} is no folder, no hub id, and none of {', '.join(SHAPES)}.")
    stored = read_json(folder / "config.json")
    if quantization_config_in(stored):  # only the tensors say which matrices are quantized
        return find_checkpoint(name).spec
    text = stored | (stored.get("text_config") or {})
    try:
        spec = _read(folder)
        if not spec.mixtures and any("expert" in key and value for key, value in text.items()):
            raise Unservable("it is a mixture of experts of no native family")
    except Unservable as error:
        raise SetupError(f"The planner has no model of {name}: {error}.") from None
    return spec


def _read(folder: Path) -> ModelSpec:
    try:
        return read_config(folder).spec
    except InvalidConfig:
        raise
    except Unservable:
        return read_as_llama(folder)
