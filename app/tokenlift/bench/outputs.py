"""Where results go. A file is checked before the work that fills it, and is never overwritten."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path

from tokenlift.protocol.errors import SetupError


def check_new_file(file: Path, flag: str) -> None:
    """Raises unless `file` can be made. The error suggests `flag` for naming another."""
    _check_unused(file, flag)
    with _writing(file.parent):
        tempfile.TemporaryFile(dir=file.parent).close()


def write_new_file(file: Path, data: bytes) -> None:
    with _writing(file), file.open("xb") as out:
        out.write(data)


@contextlib.contextmanager
def output_folder(out: Path | None, names: Iterable[Path]) -> Iterator[Path]:
    """A folder that holds none of these files. A new one is removed if it stays empty."""
    is_new = out is None or not os.path.lexists(out)
    if out is None:
        out = fresh_folder(Path("runs", datetime.now().strftime("%Y%m%d-%H%M%S")))
    with _writing(out):
        out.mkdir(parents=True, exist_ok=True)
    try:
        for file in (out / name for name in names):
            if file.parent.is_dir():
                check_new_file(file, "--out")
            else:
                _check_unused(file.parent, "--out")
        yield out
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                out.rmdir()


def fresh_folder(wanted: Path) -> Path:
    """Makes `wanted` or, if that is taken, one with a number added to its name."""
    with _writing(wanted):
        wanted.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            folder = wanted.with_name(wanted.name + f"-{number}" * (number > 1))
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                break
    return folder


def _check_unused(path: Path, flag: str) -> None:
    if os.path.lexists(path):  # a dangling link counts, since it is the user's
        raise SetupError(f"{path} exists already. Move it, or choose another {flag}.")


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"Can't write to {path}: {error.strerror}.") from None
