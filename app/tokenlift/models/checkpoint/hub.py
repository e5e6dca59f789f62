"""Brings a model's files from the Hugging Face hub into its cache, and knows when they are whole.

The cache needn't say which files a commit has. So the first download saves the hub's list of them
in a note beside the snapshots, and later starts need no network.
"""

import contextlib
import io
import json
import logging
import os
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import IO, Any

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import disable_progress_bars, tqdm

from tokenlift.protocol.errors import SetupError

log = logging.getLogger(__name__)

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
# The files that say what a model is, as opposed to its weights.
DESCRIPTION = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tekken.json",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "*.py",  # a model's own code, which runs only under model.trust_remote_code
)


@cache
def snapshot(repo: str, revision: str | None) -> Path:
    """The folder that holds all of one commit's description. Its name is the commit."""
    with hub_errors(repo):
        config = hub.try_to_load_from_cache(repo, "config.json", revision=revision)
    if not isinstance(config, str):
        return _download_description(repo, revision)
    folder = Path(config).parent
    names = _saved_listing(repo, folder)
    if names is not None and all((folder / name).exists() for name in _description_in(names)):
        return folder
    # Weights that are here keep their commit. Without them, the hub's latest costs no more.
    has_weights = any(folder.glob("*.safetensors"))
    try:
        return _download_description(repo, folder.name if has_weights else revision)
    except SetupError:
        if names is None and _is_known_to_be_whole(repo, folder):
            return folder
        raise


def config_folder(repo: str) -> Path:
    """A folder that holds the repository's config.json, and perhaps nothing else."""
    with hub_errors(repo), disable_progress_bars():
        cached = hub.try_to_load_from_cache(repo, "config.json")
        file = cached if isinstance(cached, str) else hub.hf_hub_download(repo, "config.json")
    return Path(file).parent


def download_file(repo: str, name: str, commit: str) -> None:
    log.info("Downloading %s of %s", name, repo)
    with hub_errors(repo):
        hub.hf_hub_download(repo, name, revision=commit, tqdm_class=_LoggedProgress)


def list_files(repo: str, revision: str | None) -> list[str]:
    with hub_errors(repo):
        return hub.list_repo_files(repo, revision=revision)


def commit_of(repo: str, name: str, revision: str | None) -> str:
    """The commit whose file the hub would send. The cache notes it, for a start with no network."""
    with hub_errors(repo):
        found = hub.get_hf_file_metadata(hub.hf_hub_url(repo, name, revision=revision))
        if not (commit := found.commit_hash):
            raise ValueError("the hub named no commit")
    ref = _storage(repo) / "refs" / (revision or "main")
    # A ref that is there stays: the cache's other files may hang on it.
    with contextlib.suppress(OSError):
        if revision != commit and not ref.exists():
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(commit)
    return commit


def cached_path(repo: str, commit: str) -> Path:
    """The folder for that commit's files, which may not exist yet."""
    return _storage(repo) / "snapshots" / commit


def cached_snapshots(repo: str, revision: str | None) -> list[Path]:
    """The folders that hold files of that revision. With none, any will do, the newest first."""
    if revision is None:
        return sorted(_storage(repo).glob("snapshots/*"), key=os.path.getmtime, reverse=True)
    ref = _storage(repo) / "refs" / revision
    return [cached_path(repo, ref.read_text() if ref.is_file() else revision)]


def open_remote(repo: str, name: str, commit: str) -> IO[bytes]:
    """A file of which only the parts that are read get downloaded."""
    remote: Any = hub.HfFileSystem().open(f"{repo}/{name}", "rb", revision=commit)
    return io.BufferedReader(remote, 1 << 20)


def _storage(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def remote_header(repo: str, file: Path) -> dict[str, Any] | None:
    """The header of a safetensors file that isn't downloaded, or None if the hub can't give it."""
    if (header := _read_note(file.parent, file.name)) is None:
        try:
            found = hub.parse_safetensors_file_metadata(repo, file.name, revision=file.parent.name)
        except Exception as error:  # a mirror may not serve a part of a file
            log.info("%s will be checked once it is downloaded (%s)", file.name, reason_of(error))
            return None
        header = {name: {"dtype": t.dtype, "shape": t.shape} for name, t in found.tensors.items()}
        _write_note(file.parent, file.name, header)
    return dict(header)


def _description_in(names: list[str]) -> list[str]:
    patterns = (*DESCRIPTION, INDEX)
    return [name for name in names if any(Path("/", name).match(f"/{p}") for p in patterns)]


def _saved_listing(repo: str, folder: Path) -> list[str] | None:
    """The commit's files, from our own note or from that of the hub's `snapshot_download`."""
    if names := _read_note(folder, "files"):
        return list(names)
    try:
        return [file.path for file in hub.get_cached_repo_tree(repo, revision=folder.name)]
    except errors.CachedRepoTreeNotFoundError:
        return None


def _is_known_to_be_whole(repo: str, folder: Path) -> bool:
    """For a snapshot with no listing. The cache also knows the files that the hub said it lacks."""

    def is_settled(name: str) -> bool:
        return hub.try_to_load_from_cache(repo, name, revision=folder.name) is not None

    tokenizer = folder / "tokenizer_config.json"
    has_template = tokenizer.exists() and b'"chat_template"' in tokenizer.read_bytes()
    needed = ["generation_config.json", tokenizer.name]
    return all(map(is_settled, needed)) and (has_template or is_settled("chat_template.jinja"))


def _download_description(repo: str, revision: str | None) -> Path:
    with hub_errors(repo), disable_progress_bars():
        names = hub.list_repo_files(repo, revision=revision)
        if "config.json" not in names or not {SINGLE, INDEX} & set(names):
            if any(name.endswith(".gguf") for name in names):
                raise SetupError(
                    f"model.id: {repo} has GGUF files. Choose one by its type, as in {repo}:Q4_K_M."
                )
            raise SetupError(
                f"model.id: {repo} needs a config.json and a {SINGLE}, whole or in shards. "
                "Pickled weights are not read."
            )
        # The first file decides the commit. snapshot_download would take it from the model's
        # metadata, which on a mirror can name a newer one than the mirror holds.
        folder = Path(hub.hf_hub_download(repo, "config.json", revision=revision)).parent
        _write_note(folder, "files", names)
        for name in _description_in(names):
            hub.hf_hub_download(repo, name, revision=folder.name)
        return folder


def _note(folder: Path, name: str) -> Path:
    return folder.parents[1] / "tokenlift" / folder.name / f"{name}.json"


def _read_note(folder: Path, name: str) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(_note(folder, name).read_bytes())


def _write_note(folder: Path, name: str, content: object) -> None:
    note = _note(folder, name)
    with contextlib.suppress(OSError):  # a cache may be read-only
        note.parent.mkdir(parents=True, exist_ok=True)
        (draft := note.with_suffix(f".{os.getpid()}")).write_text(json.dumps(content))
        draft.replace(note)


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
        raise SetupError(
            f"model.id: {repo} is not a folder, is not cached whole, and could not be downloaded. "
            f"Check the spelling and the network. ({reason_of(error)})"
        ) from None


def reason_of(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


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
