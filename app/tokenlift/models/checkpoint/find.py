"""Tells from `model.id` which format a checkpoint has."""

from pathlib import Path

from tokenlift.models.checkpoint.base import Checkpoint
from tokenlift.models.checkpoint.safetensors_files import find_safetensors


def is_gguf(name: str) -> bool:
    """A file of any name, since Ollama's have no suffix, or `REPO:TYPE`."""
    if (path := Path(name)).exists():
        return path.is_file() and path.suffix not in (".json", ".safetensors")
    return name.lower().endswith(".gguf") or (":" in name and not name.startswith(("/", ".")))


def find_checkpoint(name: str, revision: str | None = None, is_trusted: bool = False) -> Checkpoint:
    """Reads what describes the model, and checks it. It downloads no weights, if it can help it."""
    if not is_gguf(name):
        return find_safetensors(name, revision, is_trusted)
    from tokenlift.models.checkpoint.gguf_files.checkpoint import find_gguf_checkpoint

    return find_gguf_checkpoint(name, revision)
