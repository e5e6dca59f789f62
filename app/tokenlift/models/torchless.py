"""transformers without torch, which would cost each process that only handles text 240 MB."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any, cast


@contextlib.contextmanager
def torch_hidden() -> Iterator[None]:
    """Import transformers under this, and it never loads torch, nor offers its model classes.

    A process that has loaded torch already is left alone.
    """
    if "torch" in sys.modules:
        yield
        return

    def is_news(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_news)
    sys.modules["torch"] = cast(Any, None)
    try:
        yield
    finally:
        del sys.modules["torch"]
        logger.removeFilter(is_news)


def import_tokenizers() -> None:
    """The bulk of transformers' import time, for a process that wants to spend it at one place."""
    with torch_hidden():
        from transformers import AutoTokenizer  # noqa: F401
