"""A model's files, in a folder or on the hub."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

from safetensors import SafetensorError, safe_open

from tokenlift.models.checkpoint import hub
from tokenlift.protocol.errors import SetupError


class TensorHeader(NamedTuple):
    file: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]


@dataclass(frozen=True)
class ModelFiles:
    """A folder, or one commit of a hub repository, so that every process reads the same files."""

    location: str
    commit: str | None = None

    def folder(self) -> Path:
        """Where the config and the tokenizer are, once downloaded to this machine."""
        if self.commit is None:
            return Path(self.location)
        return hub.snapshot(self.location, self.commit)

    def weights(self) -> list[Path]:
        """The safetensors files, once downloaded to this machine."""
        files = weight_files(self.folder())
        for file in files:
            if self.commit is not None and not file.exists():
                hub.download_file(self.location, file.name, self.commit)
        return files

    def headers(self) -> dict[str, TensorHeader] | None:
        """The header of every tensor, without a download. None if the hub can't give them."""
        found: dict[str, TensorHeader] = {}
        for file in weight_files(self.folder()):
            if (header := self._header(file)) is None:
                return None
            for name, tensor in header.items():
                if name in found:
                    raise SetupError(
                        f"model.id: {name} is in both {found[name].file} and {file.name}. "
                        "These shards are of different checkpoints: fetch the model again."
                    )
                found[name] = TensorHeader(file, tensor["dtype"], tuple(tensor["shape"]))
        return found

    def identity(self) -> str:
        """Equal for copies of one checkpoint, on any machine, and cheap however large it is."""
        if self.commit is not None:
            return self.commit
        digest = hashlib.sha256((self.folder() / "config.json").read_bytes())
        for file in weight_files(self.folder()):
            for sample in _samples(file):
                digest.update(sample)
        return digest.hexdigest()

    def description_digest(self) -> str:
        """A digest of the configs, the tokenizer and the templates."""
        if self.commit is not None:
            return self.commit
        digest, folder = hashlib.sha256(), self.folder()
        for file in sorted(file for pattern in hub.DESCRIPTION for file in folder.glob(pattern)):
            digest.update(f"{file.relative_to(folder)}\0".encode() + file.read_bytes())
        return digest.hexdigest()

    def _header(self, file: Path) -> dict[str, Any] | None:
        if self.commit is not None and not file.exists():
            return hub.remote_header(self.location, file)
        if not file.is_file():
            raise SetupError(
                f"model.id: {file} is missing: fetch it. Only safetensors are read from a folder, "
                "so convert pickled weights. For a GGUF file, give the file itself."
            )
        try:
            with safe_open(file, framework="numpy") as tensors:
                slices = {name: tensors.get_slice(name) for name in tensors.offset_keys()}
                return {
                    k: {"dtype": v.get_dtype(), "shape": v.get_shape()} for k, v in slices.items()
                }
        except SafetensorError as error:
            raise SetupError(f"{file} is cut short or damaged ({error}): fetch it again.") from None


def _samples(file: Path) -> Iterator[bytes]:
    """A safetensors file's header, and samples of each tensor."""
    with file.open("rb", buffering=0) as stream:
        yield (header := stream.read(int.from_bytes(stream.read(8), "little")))
        for name, tensor in json.loads(header).items():
            start, end = tensor["data_offsets"] if name != "__metadata__" else (0, 0)
            yield samples_of(stream, 8 + len(header) + start, 8 + len(header) + end)


def samples_of(stream: BinaryIO, start: int, end: int) -> bytes:
    """A piece from the start, middle and end of a tensor."""
    size = min(end - start, 1024)
    offsets = start, (start + end - size) // 2, end - size
    return b"".join(os.pread(stream.fileno(), size, offset) for offset in offsets)


def refuse_changed(location: str) -> NoReturn:
    raise SetupError(
        f"The files of {location} have changed since the server started. "
        "Put them back, or start it again."
    )


def find_model(name: str, revision: str | None) -> ModelFiles:
    """A model that is cached whole is used as it is, without asking the hub for a newer one."""
    if Path(name).is_dir():
        if revision is not None:
            raise SetupError(f"model.revision is for hub ids, and {name} is a folder: remove it.")
        if not (Path(name) / "config.json").is_file():
            gguf = min(Path(name).glob("*.gguf"), default=None)
            advice = f" For GGUF, give a file, such as {gguf}." if gguf else ""
            raise SetupError(f"model.id: the folder {name} has no config.json.{advice}")
        return ModelFiles(str(Path(name).resolve()))
    if Path(name).exists() or name.startswith(("/", ".")):
        raise SetupError(f"model.id: {name} is not a folder. Give the one that holds config.json.")
    return ModelFiles(name, commit=hub.snapshot(name, revision).name)


def weight_files(folder: Path) -> list[Path]:
    if (folder / hub.SINGLE).exists() or not (folder / hub.INDEX).exists():
        return [folder / hub.SINGLE]
    try:
        shards = json.loads((folder / hub.INDEX).read_text())["weight_map"].values()
    except (ValueError, KeyError) as error:
        raise SetupError(f"{folder / hub.INDEX} is damaged ({error}): fetch it again.") from None
    return [folder / name for name in sorted(set(shards))]
