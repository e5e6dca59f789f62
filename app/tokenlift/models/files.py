"""Finds a model's files: in a folder, in the hub's cache, or on the hub."""

import contextlib
import hashlib
import json
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import disable_progress_bars, tqdm

from tokenlift.errors import SetupError

log = logging.getLogger(__name__)

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DESCRIPTION = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    _INDEX,
)


@dataclass(frozen=True)
class ModelFiles:
    """A folder, or one commit of a hub repository, so that every process reads the same files."""

    location: str
    commit: str | None = None

    def folder(self) -> Path:
        """Where the config and the tokenizer are, once downloaded to this machine."""
        if self.commit is None:
            return Path(self.location)
        return _cached(self.location, self.commit) or _download_description(
            self.location, self.commit
        )

    def weights(self) -> list[Path]:
        """The safetensors files, once downloaded to this machine."""
        files = weight_files(self.folder())
        for file in files:
            if self.commit is not None and not file.exists():
                log.info("Downloading %s of %s", file.name, self.location)
                with hub_errors(self.location):
                    hub.hf_hub_download(
                        self.location, file.name, revision=self.commit, tqdm_class=_LoggedProgress
                    )
        return files

    def identity(self) -> str:
        """Equal for copies of one checkpoint, on any machine, and cheap however large it is."""
        if self.commit is not None:
            return self.commit
        digest = hashlib.sha256((self.folder() / "config.json").read_bytes())
        for file in weight_files(self.folder()):
            for sample in _samples(file):
                digest.update(sample)
        return digest.hexdigest()


def _samples(file: Path) -> Iterator[bytes]:
    """A safetensors file's header, and a piece from the start, middle and end of each tensor."""
    with file.open("rb", buffering=0) as stream:
        yield (header := stream.read(int.from_bytes(stream.read(8), "little")))
        for name, tensor in json.loads(header).items():
            start, end = tensor["data_offsets"] if name != "__metadata__" else (0, 0)
            size = min(end - start, 1024)
            for offset in (start, (start + end - size) // 2, end - size):
                stream.seek(8 + len(header) + offset)
                yield stream.read(size)


def find_model(name: str, revision: str | None) -> ModelFiles:
    """A model that is cached whole is used as it is, without asking the hub for a newer one."""
    if Path(name).is_dir():
        if revision is not None:
            raise SetupError(f"model.revision is for hub ids, and {name} is a folder: remove it.")
        if not (Path(name) / "config.json").is_file():
            raise SetupError(f"model.id: the folder {name} has no config.json.")
        return ModelFiles(str(Path(name).resolve()))
    if Path(name).exists() or name.startswith(("/", ".")):
        raise SetupError(f"model.id: {name} is not a folder. Give the one that holds config.json.")
    with hub_errors(name):
        folder = _cached(name, revision) or _download_description(name, revision)
    return ModelFiles(name, commit=folder.name)


def weight_files(folder: Path) -> list[Path]:
    if (folder / _SINGLE).exists() or not (folder / _INDEX).exists():
        return [folder / _SINGLE]
    try:
        shards = json.loads((folder / _INDEX).read_text())["weight_map"].values()
    except (ValueError, KeyError) as error:
        raise SetupError(f"{folder / _INDEX} is damaged ({error}): fetch it again.") from None
    return [folder / name for name in sorted(set(shards))]


def _cached(repo: str, revision: str | None) -> Path | None:
    config = hub.try_to_load_from_cache(repo, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    needed = [folder / "tokenizer_config.json", *weight_files(folder)]
    return folder if all(file.exists() for file in needed) else None


def _download_description(repo: str, revision: str | None) -> Path:
    with hub_errors(repo), disable_progress_bars():
        names = hub.list_repo_files(repo, revision=revision)
        if "config.json" not in names or not {_SINGLE, _INDEX} & set(names):
            raise SetupError(
                f"model.id: {repo} needs a config.json and a {_SINGLE}, whole or in shards. "
                "Pickled and GGUF weights are not read."
            )
        wanted = [name for name in _DESCRIPTION if name in names]
        # A model's own code is fetched with it, and runs only under model.trust_remote_code.
        wanted += [name for name in names if name.endswith(".py") and "/" not in name]
        # The first file decides the commit. snapshot_download would take it from the model's
        # metadata, which on a mirror can name a newer one than the mirror holds.
        folder = Path(hub.hf_hub_download(repo, "config.json", revision=revision)).parent
        for name in wanted:
            hub.hf_hub_download(repo, name, revision=folder.name)
        return folder


@contextlib.contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except errors.GatedRepoError:
        raise SetupError(
            f"model.id: {repo} is gated. Accept its terms on the hub, and set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise SetupError(f"model.revision: {repo} has no such branch, tag or commit.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise SetupError(
            f"model.id: {repo} is neither a folder nor a model on the hub. "
            "Check the spelling; for a private model, set HF_TOKEN."
        ) from None
    except Exception as error:  # the hub's client lets its transport's own errors through
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(
            f"model.id: {repo} is not a folder, is not cached whole, and could not be downloaded. "
            f"Check the spelling and the network. ({reason})"
        ) from None


class _LoggedProgress(tqdm):
    """Progress as log lines: a bar drawn in a worker process doesn't reach the terminal whole."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]
        self._logged_at = time.monotonic()

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        if n and self.total and (self.n >= self.total or time.monotonic() - self._logged_at > 3):
            self._logged_at = time.monotonic()
            log.info("Downloaded %.0f of %.0f MB", self.n / 1e6, self.total / 1e6)
