"""Starts and stops `tokenlift serve`, for a sweep."""

import asyncio
import contextlib
import copy
import itertools
import re
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from tokenlift.bench.outputs import write_new_file
from tokenlift.cli.config_file import default_text, serve_mode
from tokenlift.cli.ports import free_port
from tokenlift.protocol.errors import SetupError

_POLL_S = 0.25
_LEAST_LONE_SECRET = 6  # characters; hiding every "1" or "true" would garble a log


def server_files(number: int) -> tuple[Path, Path]:
    """The names of a server's settings and of its log."""
    return Path(f"server-{number}.yaml"), Path(f"server-{number}.log")


class Launcher:
    """Leaves each server's settings and log in `folder`, without the secrets of a runtime_env.

    The server's own copies are in a private folder, which goes when the server does.
    """

    def __init__(
        self, config: Mapping[str, Any], folder: Path, interruption: asyncio.Event
    ) -> None:
        self._config, self._folder, self._interruption = config, folder, interruption
        self._numbers = itertools.count(1)

    @contextlib.asynccontextmanager
    async def __call__(self, args: dict[str, Any]) -> AsyncIterator[str]:
        config, port = copy.deepcopy(dict(self._config)), free_port()
        application = config["applications"][0]
        application.update(args=args, route_prefix="/")
        kept_file, kept_log = (self._folder / name for name in server_files(next(self._numbers)))
        secrets = _Secrets(config)
        write_new_file(kept_file, secrets.shareable_yaml.encode())
        with tempfile.TemporaryDirectory(prefix="tokenlift-sweep-") as private:
            file, log = Path(private, "server.yaml"), Path(private, "server.log")
            # A sweep's requests must not get into the tenants' bills.
            request_log = {**(args.get("request_log") or {}), "folder": f"{private}/requests"}
            application["args"] = {**args, "request_log": request_log}
            _write_yaml(config, file)
            server = await _start(file, port, log)
            try:
                while "Ready: " not in (text := _read_log(log)):
                    if server.returncode is not None or self._interruption.is_set():
                        cause = secrets.hide_in(text).strip().rpartition("\n")[2]
                        raise SetupError(f"Its server did not start; see {kept_log}. {cause}")
                    await asyncio.sleep(_POLL_S)
                yield f"http://127.0.0.1:{port}"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    server.terminate()
                await server.wait()
                write_new_file(kept_log, secrets.hide_in(_read_log(log)).encode())


async def _start(file: Path, port: int, log: Path) -> asyncio.subprocess.Process:
    options = "--config", str(file), "--host", "127.0.0.1", "--port", str(port), "--grace", "0"
    with log.open("wb") as out:
        # In our process group, so that it ends with the terminal.
        return await asyncio.create_subprocess_exec(
            sys.executable, "-m", "tokenlift", "serve", *options, stdout=out, stderr=out
        )


def _write_yaml(config: Mapping[str, Any], file: Path) -> None:
    file.write_text(yaml.safe_dump(config, sort_keys=False))


def _read_log(log: Path) -> str:
    return log.read_text(encoding="utf-8", errors="replace")


class _Secrets:
    """Any value in a runtime_env may be a secret, so all are hidden but Tokenlift's own."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._public_names = serve_mode(yaml.safe_load(default_text())).keys()
        self._values: set[tuple[str, str]] = set()  # each with its name
        self._left_out: set[str] = set()
        text = yaml.safe_dump(self._without_secrets(config), sort_keys=False)
        names = ", ".join(sorted(map(repr, self._left_out)))
        note = f"# Left out of runtime_env, since they may be secrets: {names}\n"
        self.shareable_yaml = note * bool(names) + text

    def hide_in(self, text: str) -> str:
        for name, value in sorted(self._values, key=lambda pair: -len(pair[1])):
            text = re.sub(rf"(?<={re.escape(name)})(\W{{1,8}}){re.escape(value)}", r"\1***", text)
            for piece in (value, *value.split()):  # one variable may hold several keys
                text = text.replace(piece, "***") if len(piece) >= _LEAST_LONE_SECRET else text
        return text

    def _without_secrets(self, value: object) -> object:
        if isinstance(value, list):
            return [self._without_secrets(item) for item in value]
        if not isinstance(value, dict):
            return value
        return {
            key: self._public_part(item) if key == "runtime_env" else self._without_secrets(item)
            for key, item in value.items()
        }

    def _public_part(self, runtime_env: object) -> dict[str, Any]:
        """A secret is left out, not masked: whoever ran the file would have the mask for a key."""
        rest = dict(runtime_env) if isinstance(runtime_env, dict) else {}
        variables = rest.pop("env_vars") if isinstance(rest.get("env_vars"), dict) else {}
        public = {name: value for name, value in variables.items() if name in self._public_names}
        for name, value in [*rest.items(), *variables.items()]:
            if name not in public:
                self._left_out.add(str(name))
                self._values.update((str(name), text) for text in _texts(value) if text)
        return {"env_vars": public}


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)
