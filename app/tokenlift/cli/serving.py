"""`tokenlift serve`, `init` and `check`."""

import math
import os
import socket
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from tokenlift.cli.config_file import default_text, read_config, serve_mode
from tokenlift.cli.ports import private_serve
from tokenlift.config import parse_settings
from tokenlift.errors import SetupError
from tokenlift.machine import this_machine

if TYPE_CHECKING:
    from tokenlift.sizing import Plan


def serve(
    model: str | None, config: Path | None, host: str | None, port: int | None, grace: float
) -> None:
    if not 0 <= grace < math.inf:
        raise SetupError(f"--grace must be a number of seconds, not {grace}.")
    with (
        tempfile.TemporaryDirectory(prefix="tokenlift-") as folder,
        private_serve(Path(folder)) as private,
    ):
        file = read_config(config) if config else yaml.safe_load(default_text())
        variables = {**serve_mode(file), **private}
        os.environ.update(variables)  # Serve reads them when it is imported
        from tokenlift.deployments.local import serve_until_interrupted
        from tokenlift.deployments.schema import tokenlift_args

        args = tokenlift_args(file)[0]
        if len(file["applications"]) > 1:
            raise SetupError(f"{config} has several applications: start it with `serve run`.")
        http = file.get("http_options") or {}
        host = host or http.get("host") or "127.0.0.1"
        port = int(http.get("port", 8000)) if port is None else port
        _check_address(host, port)
        if model:
            args = {**args, "model": {**(args.get("model") or {}), "id": model}}
        plan = _checked_plan(args)
        if plan.settings.engine.device == "cuda" and not this_machine().num_gpus:
            raise SetupError("engine.device is cuda, and this machine shows no NVIDIA GPU.")
        serve_until_interrupted(plan, host, port, variables, grace)


def init(file: Path) -> None:
    try:
        with file.open("x") as out:
            out.write(default_text())
    except FileExistsError:
        raise SetupError(f"{file} exists already. Name another file, or remove it.") from None
    except OSError as error:
        raise SetupError(f"Can't write {file}: {error.strerror}.") from None
    print(f"Wrote {file}. Start the server with: serve run {file}")


def check(file: Path) -> None:
    config = read_config(file)
    from tokenlift.deployments.schema import tokenlift_args

    for args in tokenlift_args(config):
        _checked_plan(args)
    print(f"{file} is ready to serve.")


def _checked_plan(args: Mapping[str, Any]) -> "Plan":
    settings = parse_settings(args)
    from tokenlift.api.keys import Keyring
    from tokenlift.api.served import ServedModel
    from tokenlift.sizing import make_plan
    from tokenlift.telemetry.request_log import check_folder

    Keyring(settings)
    check_folder(settings.request_log)
    plan = make_plan(settings)
    ServedModel(plan)  # loads the tokenizer and the chat template
    print(plan.summary(), flush=True)
    return plan


def _check_address(host: str, port: int) -> None:
    if not 0 < port < 65536:
        raise SetupError(f"--port must be from 1 to 65535, not {port}.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise SetupError(f"Can't listen on {host}:{port}: {error.strerror}.") from None
