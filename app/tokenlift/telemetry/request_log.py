"""One JSON line for each request that ends, in private files. It holds no user's text."""

import io
import itertools
import json
import logging
import os
from collections import deque
from datetime import UTC, datetime
from pathlib import Path

import platformdirs

from tokenlift.config.settings import RequestLogSettings, Settings
from tokenlift.protocol.errors import SetupError
from tokenlift.telemetry.request_stats import RequestStats, tenant_label

log = logging.getLogger(__name__)

_MAX_UNWRITTEN_LINES = 100_000  # about 40 MB


def log_folder(settings: RequestLogSettings) -> Path:
    return Path(
        settings.folder or platformdirs.user_state_path("tokenlift") / "requests"
    ).absolute()


def check_folder(settings: RequestLogSettings) -> None:
    folder = log_folder(settings)
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise SetupError(
            f"request_log.folder: {nearest} is no folder that can be written to. "
            "Name one that can, on a disk that lasts."
        )


class RequestLog:
    """A line that the disk doesn't take waits in memory, and is written when there is room."""

    def __init__(self, settings: Settings, model: str, file: Path) -> None:
        """No other process may write to `file`."""
        self._slo, self._model = settings.slo, model
        self._file, self._settings = file, settings.request_log
        self._stream: io.FileIO | None = None
        self._unwritten: deque[str] = deque(maxlen=_MAX_UNWRITTEN_LINES)

    def write(self, stats: RequestStats, now: float) -> None:
        fields = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "id": stats.id,
            "model": self._model,
            "tenant": tenant_label(stats.tenant.name),
            "outcome": stats.outcome,
            "error": stats.error_code,
            "slo": stats.verdict(self._slo, now),
            "degraded": stats.is_degraded,
            "prompt_tokens": stats.tokens.prompt,
            "cached_tokens": stats.tokens.cached,
            "output_tokens": stats.tokens.output,
            **stats.timings(now),
        }
        self._unwritten.append(line := json.dumps(fields))
        if error := self.flush():
            # The server's log may be on another disk, where the line would survive a crash.
            log.error("Can't write to %s yet (%s): %s", self._file, error.strerror, line)

    def flush(self) -> OSError | None:
        """Write the lines that wait. Returns the error that stopped it, if one did."""
        try:
            while self._unwritten:
                self._append(f"{self._unwritten[0]}\n".encode())
                self._unwritten.popleft()
        except OSError as error:
            return error
        return None

    def _append(self, line: bytes) -> None:
        size = self._opened().seek(0, os.SEEK_END)
        if size and size + len(line) > self._settings.max_bytes:
            self._rotate()
            size = 0
        stream = self._opened()
        try:
            while line:
                line = line[stream.write(line) :]
        except OSError:
            stream.truncate(size)  # half a line would spoil the next one too
            raise

    def _opened(self) -> io.FileIO:
        if self._stream is None or self._stream.closed:
            self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._stream = io.FileIO(self._file, "a", opener=_open_privately)
        return self._stream

    def _rotate(self) -> None:
        """The full file becomes backup 1, and each older one moves up by one."""

        def backup(number: int) -> Path:
            return Path(f"{self._file}.{number}") if number else self._file

        self._opened().close()
        last = next(
            number
            for number in itertools.count(1)
            if number == self._settings.num_backups or not backup(number).exists()
        )
        for number in range(last, 0, -1):
            backup(number - 1).replace(backup(number))


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
