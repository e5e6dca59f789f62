"""Starts and stops `tokenlift serve`, for a sweep."""

import asyncio
import contextlib
import copy
import itertools
import sys
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from tokenlift.cli.ports import free_port
from tokenlift.errors import SetupError

_POLL_S = 0.25


class Launcher:
    """Leaves each server's settings and log in `folder`."""

    def __init__(
        self, config: Mapping[str, Any], folder: Path, interruption: asyncio.Event
    ) -> None:
        self._config, self._folder, self._interruption = config, folder, interruption
        self._numbers = itertools.count(1)

    @contextlib.asynccontextmanager
    async def __call__(self, args: dict[str, Any]) -> AsyncIterator[str]:
        config, port = copy.deepcopy(dict(self._config)), free_port()
        config["applications"][0]["args"] = args
        file = self._folder / f"server-{next(self._numbers)}.yaml"
        file.write_text(yaml.safe_dump(config, sort_keys=False))
        options = "--config", str(file), "--host", "127.0.0.1", "--port", str(port), "--grace", "0"
        with (log := file.with_suffix(".log")).open("wb") as out:
            # In our process group, so that it ends with the terminal.
            server = await asyncio.create_subprocess_exec(
                sys.executable, "-m", "tokenlift", "serve", *options, stdout=out, stderr=out
            )
        try:
            while b"Ready: " not in (text := log.read_bytes()):
                if server.returncode is not None or self._interruption.is_set():
                    cause = text.decode(errors="replace").strip().rpartition("\n")[2]
                    raise SetupError(f"Its server did not start; see {log}. {cause}")
                await asyncio.sleep(_POLL_S)
            yield f"http://127.0.0.1:{port}"
        finally:
            with contextlib.suppress(ProcessLookupError):
                server.terminate()
            await server.wait()
