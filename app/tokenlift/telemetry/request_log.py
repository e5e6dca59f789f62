"""One JSON line for each request that ends, in files that rotate. It holds no user's text."""

import json
import logging
import os
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

from tokenlift.config import RequestLogSettings, Settings
from tokenlift.errors import SetupError
from tokenlift.telemetry.receipt import Receipt, tenant_label

log = logging.getLogger(__name__)


def check_folder(settings: RequestLogSettings) -> None:
    if settings.folder is not None:
        folder = Path(settings.folder).absolute()
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise SetupError(f"request_log.folder: {nearest} is no folder that can be written to.")


class RequestLog:
    def __init__(self, settings: Settings, model: str, file: Path) -> None:
        """No other process may write to `file`."""
        self._slo, self._model = settings.slo, model
        self._file = _File(file, settings.request_log)

    def write(self, receipt: Receipt, now: float) -> None:
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "id": receipt.id,
            "model": self._model,
            "tenant": tenant_label(receipt.tenant.name),
            "outcome": receipt.outcome,
            "error": receipt.error_code,
            "slo": receipt.verdict(self._slo, now),
            "degraded": receipt.is_degraded,
            "prompt_tokens": receipt.tokens.prompt,
            "cached_tokens": receipt.tokens.cached,
            "output_tokens": receipt.tokens.output,
            **receipt.timings(now),
        }
        self._file.emit(logging.makeLogRecord({"msg": json.dumps(line)}))


class _File(RotatingFileHandler):
    def __init__(self, file: Path, settings: RequestLogSettings) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        super().__init__(file, "a", settings.max_bytes, settings.num_backups, "utf-8", delay=True)

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk fails no request, and loses no line that the other log can take."""
        log.error("Can't write to %s: %s", self.baseFilename, record.msg)
