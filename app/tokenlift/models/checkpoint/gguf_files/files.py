"""Finds a GGUF model's files, on this machine or on the hub."""

import hashlib
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tokenlift.models.checkpoint import hub
from tokenlift.models.checkpoint.files import samples_of
from tokenlift.models.checkpoint.gguf_files.header import Header, read_header
from tokenlift.protocol.errors import SetupError

log = logging.getLogger(__name__)

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
# Repositories keep these beside a model: its vision tower, a draft head, and calibration data.
_NO_MODEL = re.compile(r"mmproj|(^|/)mtp-|(^|/|[._])imatrix(_\w+)?\.gguf", re.IGNORECASE)


@dataclass(frozen=True)
class GgufFiles:
    """Paths on this machine, or names in one commit of a hub repository."""

    names: tuple[str, ...]
    repo: str | None = None
    commit: str = ""

    def download(self) -> dict[str, Path]:
        for name in self.names:
            if self.repo and not self.path(name).exists():
                hub.download_file(self.repo, name, self.commit)
        return {name: self.path(name) for name in self.names}

    def metadata_header(self) -> Header:
        """Of the first part, which has all the metadata."""
        return self._header(self.names[0])

    def header(self) -> Header:
        """With the tensors of all parts."""
        first, *others = headers = [self._header(name) for name in self.names]
        if (count := first.metadata.get("split.count") or 1) != len(headers):
            raise SetupError(
                f"model.id: {self.names[0]} is one of {count} parts. They must lie together, with "
                f"names that end in -00001-of-{count:05}.gguf and so on."
            )
        tensors = {name: one for header in headers for name, one in header.tensors.items()}
        numbers = [header.metadata.get("split.no") for header in others]
        total = first.metadata.get("split.tensors.count", len(tensors))
        if numbers != list(range(1, count)) or total != len(tensors):
            raise SetupError(
                f"model.id: the parts beside {self.names[0]} are of different models: fetch them."
            )
        return Header(first.metadata, tensors)

    def identity(self, header: Header) -> str:
        """Equal for copies of one model, on any machine, and cheap however large it is."""
        if self.repo:
            return f"{self.commit}/{self.names[0]}"
        digest = hashlib.sha256()
        for name in self.names:
            spans = [
                (t.start, t.start + t.num_bytes) for t in header.tensors.values() if t.file == name
            ]
            with Path(name).open("rb", buffering=0) as stream:
                digest.update(stream.read(min(spans, default=(-1,))[0]))
                for span in spans:
                    digest.update(samples_of(stream, *span))
        return digest.hexdigest()

    def path(self, name: str) -> Path:
        return hub.cached_path(self.repo, self.commit) / name if self.repo else Path(name)

    def _header(self, name: str) -> Header:
        if self.repo and not self.path(name).exists():
            try:
                with hub.open_remote(self.repo, name, self.commit) as remote:
                    return read_header(remote, name)
            except Exception as error:  # a mirror may not serve a part of a file
                if isinstance(error, SetupError):
                    raise
                log.info("%s must be downloaded to be checked (%s)", name, hub.reason_of(error))
                hub.download_file(self.repo, name, self.commit)
        try:
            with self.path(name).open("rb") as stream:
                return read_header(stream, name)
        except OSError as error:
            raise SetupError(f"model.id: can't read {name}: {error.strerror}.") from None


def find_gguf(name: str, revision: str | None) -> GgufFiles:
    """`name` is a file, or `REPO:TYPE`. A model that is cached whole needs no network."""
    repo, _, tag = name.rpartition(":")
    if Path(name).exists() or not repo or name.startswith(("/", ".")):
        if revision is not None:
            raise SetupError(f"model.revision is for hub ids, and {name} is a file: remove it.")
        # The hub's cache links each part to a blob, so the link itself is kept.
        return GgufFiles(_parts_of(str(Path(name).parent.resolve() / Path(name).name)))
    # A cached UD-Q4_K_M stands for Q4_K_M only if the hub has no other, or can't be asked.
    cached = _cached(repo, revision, tag)
    if cached and not _is_variant(cached.names[0], tag):
        return cached
    try:
        names = hub.list_files(repo, revision)
    except SetupError:
        if cached:
            return cached
        raise
    if len(found := _matching(names, tag)) != 1:
        offered = ", ".join(found or _models(names)) or "none"
        raise SetupError(
            f"model.id: {repo} has {len(found) or 'no'} GGUF files of the type {tag}. After the "
            f"colon, give a type or a file's whole name. It has {offered}."
        )
    if cached and cached.names[0] == found[0]:
        return cached
    return GgufFiles(_parts_of(found[0]), repo, hub.commit_of(repo, found[0], revision))


def _cached(repo: str, revision: str | None, tag: str) -> GgufFiles | None:
    for folder in hub.cached_snapshots(repo, revision):
        names = (str(file.relative_to(folder)) for file in folder.rglob("*"))
        if len(found := _matching(names, tag)) == 1:
            files = GgufFiles(_parts_of(found[0]), repo, folder.name)
            if all((folder / part).exists() for part in files.names):
                return files
    return None


def _is_variant(name: str, tag: str) -> bool:
    return f"ud-{tag.lower()}" in name.lower()


def _parts_of(name: str) -> tuple[str, ...]:
    if not (match := _PART.fullmatch(name)):
        return (name,)
    stem, _, count, suffix = match.groups()
    return tuple(f"{stem}-{n:05}-of-{count}{suffix}" for n in range(1, max(1, int(count)) + 1))


def _stem(name: str) -> str:
    return match[1] if (match := _PART.fullmatch(name)) else name[: -len(".gguf")]


def _models(names: Iterable[str]) -> list[str]:
    """A file for each model. Where one is there both whole and in parts, it is the whole one."""
    usable = [n for n in names if n.lower().endswith(".gguf") and not _NO_MODEL.search(n)]
    return sorted({_stem(name): _parts_of(name)[0] for name in sorted(usable)}.values())


def _matching(names: Iterable[str], tag: str) -> list[str]:
    """Q4_K_M is neither Q4_K nor UD-Q4_K_M, though the second will do if it is alone."""
    models, word = _models(names), re.escape(tag)
    if exact := [one for one in models if tag in (one, PurePosixPath(one).name)]:
        return exact
    pattern = re.compile(rf"(^|[-._]){word}($|[-.])", re.IGNORECASE)
    found = [one for one in models if pattern.search(PurePosixPath(_stem(one)).name)]
    return [one for one in found if not _is_variant(one, tag)] or found
