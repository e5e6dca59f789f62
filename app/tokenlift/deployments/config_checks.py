"""Checks Serve's part of a config file, and the address to listen on, without starting Ray."""

import contextlib
import ipaddress
import os
import sys
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from ray.runtime_env import RuntimeEnv
from ray.serve.config import HTTPOptions
from ray.serve.schema import (
    HTTPOptionsSchema,
    ServeApplicationSchema,
    ServeDeploySchema,
    gRPCOptionsSchema,
)

from tokenlift.config.settings import Settings, did_you_mean
from tokenlift.deployments.ray_internals import controller_runtime_env
from tokenlift.protocol.errors import SetupError

_IMPORT_PATHS = ("tokenlift:build", "tokenlift.build")
_DEPLOYMENTS = ["Ingress", "Scheduler", "Decoder"]
# Ray takes any other key of a runtime_env for the name of a plugin, and silently ignores it.
_RUNTIME_ENV_KEYS = sorted(RuntimeEnv.known_fields | {"nsight", "rocprof_sys"})


def parse_config(config: Mapping[str, Any]) -> ServeDeploySchema:
    """Refuses, by name, each key that Serve would ignore or that Tokenlift can't work with."""
    # First, because Serve's schema lets misspelled keys pass.
    if problems := list(_unknown_keys(config, ServeDeploySchema, "")):
        raise SetupError("\n".join(problems))
    try:
        parsed = ServeDeploySchema.model_validate(config)
    except ValidationError as error:
        lines = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise SetupError("\n".join(line.removeprefix(": ") for line in lines)) from None
    if not tokenlift_apps(parsed):
        raise SetupError(f"No application has the import_path {_IMPORT_PATHS[0]}.")
    if problems := list(_unusable_keys(parsed)):
        raise SetupError("\n".join(problems))
    return parsed


def tokenlift_apps(config: ServeDeploySchema) -> list[ServeApplicationSchema]:
    return [app for app in config.applications if app.import_path in _IMPORT_PATHS]


def tokenlift_args(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The `args` of each Tokenlift application in the file."""
    return [app.args for app in tokenlift_apps(parse_config(config))]


def variables_of(config: ServeDeploySchema, app: ServeApplicationSchema) -> dict[str, str]:
    """The variables that the file gives an application. It inherits the controller's."""
    inherited = controller_runtime_env(config)
    return {**_env_vars(inherited), **_env_vars(app.runtime_env)}


@contextlib.contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    """A check or a build must see the replicas' variables, since one may hold a key."""
    before = dict(os.environ)
    os.environ.update({name: os.path.expandvars(value) for name, value in variables.items()})
    try:
        yield
    finally:
        for name in variables:
            if name in before:
                os.environ[name] = before[name]
            else:
                del os.environ[name]


def _env_vars(runtime_env: Any) -> dict[str, str]:
    return dict((runtime_env or {}).get("env_vars") or {})


def _unusable_keys(config: ServeDeploySchema) -> Iterator[str]:
    ours = tokenlift_apps(config)
    if config.proxy_location == "Disabled":
        yield "proxy_location: Disabled leaves the server with no HTTP port. Remove it."
    if config.grpc_options != gRPCOptionsSchema() and len(ours) == len(config.applications):
        yield "Remove grpc_options: Tokenlift has no gRPC API."
    for app in ours:
        if app.route_prefix is None:
            yield "route_prefix: null leaves the server with no HTTP route. Set it to /."
        for deployment in app.deployments:
            if (name := deployment.name) not in _DEPLOYMENTS:
                yield f"There is no deployment {name}. {did_you_mean(name, _DEPLOYMENTS)}"
            if "user_config" in deployment.model_fields_set and deployment.user_config is not None:
                yield f"{name} reads no user_config: settings go under the application's `args`."
        variables = variables_of(config, app)
        if sys.platform != "linux" and variables.get("RAY_SERVE_ENABLE_HA_PROXY") == "1":
            yield "Ray brings HAProxy only on Linux: remove the lines marked Linux only."


def _unknown_keys(section: object, model: type[BaseModel], prefix: str) -> Iterator[str]:
    """Looks through every section that Serve has a schema for, at any depth."""
    if isinstance(section, list):
        for item in section:
            yield from _unknown_keys(item, model, f"{prefix.removesuffix('.')}[].")
    for key, value in section.items() if isinstance(section, dict) else ():
        if key not in model.model_fields:
            yield _complaint(prefix, key, list(model.model_fields))
        elif key == "runtime_env":
            yield from _runtime_env_problems(value, f"{prefix}{key}.")
        elif inner := _model_in(model.model_fields[key].annotation):
            yield from _unknown_keys(value, inner, f"{prefix}{key}.")


def _runtime_env_problems(section: object, prefix: str) -> Iterator[str]:
    for key, value in section.items() if isinstance(section, dict) else ():
        if key not in _RUNTIME_ENV_KEYS:
            yield _complaint(prefix, key, [k for k in _RUNTIME_ENV_KEYS if not k.startswith("_")])
        elif key == "env_vars" and not isinstance(value or {}, dict):
            yield f"{prefix}env_vars must be a section of names and values."
        elif key == "env_vars":
            for name, text in (value or {}).items():
                if not (isinstance(name, str) and isinstance(text, str)):
                    yield f"{prefix}env_vars.{name} must be text: put it in quotes."


def _complaint(prefix: str, key: object, known: list[str]) -> str:
    if key in Settings.model_fields:
        return f"{prefix}{key} belongs under the application's `args`."
    return f"{prefix}{key} is not a key of Ray Serve's. {did_you_mean(str(key), known)}"


def _model_in(annotation: Any) -> type[BaseModel] | None:
    """The schema in a type such as `list[Schema] | None`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)


def is_loopback(host: str | None) -> bool:
    """Any name but localhost counts as public, since what it resolves to can change."""
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return (host or "").lower() == "localhost"


def check_address(http: HTTPOptions | HTTPOptionsSchema, settings: Settings) -> None:
    """Refuses TLS options that would be ignored, and a public address without API keys."""
    if tls_keys := [f"http_options.{key}" for key, value in http if key[:4] == "ssl_" and value]:
        raise SetupError(
            f"Remove {', '.join(tls_keys)}: Ray's HAProxy has no TLS, so the port would speak "
            "plain HTTP. End TLS at a proxy in front of the server, as docs/deploying.md shows."
        )
    if not (is_loopback(http.host) or settings.tenants or settings.ingress.gateway_checks_keys):
        where = http.host
        if http.host in (None, "", "0.0.0.0", "::"):
            where = "every interface (Serve's default for http_options.host)"
        raise SetupError(
            f"The server would listen on {where} with no API keys, so anyone who reaches it could "
            "use it. Set http_options.host to 127.0.0.1, or add `tenants`. If a gateway in front "
            "checks keys, set ingress.gateway_checks_keys to true."
        )
