"""A server's address, and the keys that may be sent to it and to no other."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from yarl import URL

from tokenlift.protocol.errors import SetupError

KEY_VARIABLE = "TOKENLIFT_API_KEY"
_ANY_TENANT = ""


@dataclass(frozen=True)
class Keys:
    """The API keys for one server."""

    by_tenant: Mapping[str, str] = field(repr=False)
    advice: str  # what to tell the user if the server refuses them

    def of(self, tenant: str) -> str:
        """The tenant's key, else the default one, else the first tenant's; or empty if none."""
        keys = self.by_tenant
        return keys.get(tenant) or keys.get(_ANY_TENANT) or next(iter(keys.values()), "")

    def hide_in(self, text: str) -> str:
        for key in sorted(self.by_tenant.values(), key=len, reverse=True):
            text = text.replace(key, "[key]")
        return text


def lone_keys(tenants: Mapping[str, str | None], named: Mapping[str, str] | None = None) -> Keys:
    """With a single server, there is no doubt for which one the environment's keys are meant."""
    default = {_ANY_TENANT: KEY_VARIABLE} if os.environ.get(KEY_VARIABLE, "").strip() else {}
    own = {name: variable for name, variable in tenants.items() if variable}
    variables = {**default, **own, **(named or {})}
    advice = "Check the key that --key-env names." if named else f"Put a key in {KEY_VARIABLE}."
    return Keys(_read_keys(variables), advice)


def assign_keys(
    urls: Sequence[str], flags: Sequence[tuple[int, str]], tenants: Mapping[str, str | None]
) -> list[Keys]:
    """The keys of each URL.

    `flags` has each --key-env, with the number of URLs before it. `tenants` has the workload's,
    each with its api_key_env.
    """
    named: list[dict[str, str]] = [{} for _ in urls]
    for num_before, text in flags:
        if not num_before and len(urls) > 1:
            raise SetupError("Put each --key-env after the --url that it is for.")
        tenant, variable = _parse_flag(text, list(tenants))
        if tenant in (own := named[max(0, num_before - 1)]):
            raise SetupError("One --url has --key-env twice. Put each after its own --url.")
        own[tenant] = variable
    if len(set(map(base_url, urls))) == 1:
        all_keys = [lone_keys(tenants, own) for own in named]
    else:
        for name, key_env in tenants.items():
            if key_env and not any(name in own for own in named):
                raise SetupError(
                    f"There are several servers, and the workload doesn't say which may get the "
                    f"key of {name}. After the --url of that one, add --key-env {name}={key_env}."
                )
        advice = "Each server gets only its own key: after its --url, add --key-env VARIABLE."
        all_keys = [Keys(_read_keys(own), advice) for own in named]
    parts = {part for url in urls for part in URL(base_url(url)).parts}
    if any(key in parts for keys in all_keys for key in keys.by_tenant.values()):
        raise SetupError("A --url has a key in its path, and would take it into the record.")
    return all_keys


def base_url(text: str) -> str:
    """The URL without /v1 and what follows. No error repeats the text, which may hold a key."""
    with contextlib.suppress(ValueError):
        url = URL(text if "://" in text else f"http://{text}")
        if url.user or url.password or url.query_string or url.fragment:
            raise SetupError(
                "A URL is printed and recorded, so it can't have a user, a password, a query or a "
                f"fragment. Put the key in {KEY_VARIABLE}."
            )
        if url.scheme in ("http", "https") and url.host:
            base = str(url).rstrip("/").removesuffix("/completions").removesuffix("/chat")
            return base.removesuffix("/v1")
    raise SetupError("The URL is no http or https address. Give one like http://127.0.0.1:8000.")


def _parse_flag(text: str, tenants: Sequence[str]) -> tuple[str, str]:
    tenant, _, variable = text.rpartition("=")
    if not variable.isidentifier():
        raise SetupError("--key-env takes the name of a variable, not the key itself.")
    if tenant != _ANY_TENANT and tenant not in tenants:
        known = ", ".join(tenants) or "none"
        raise SetupError(f"--key-env TENANT=VARIABLE takes a tenant of the workload's: {known}.")
    return tenant, variable


def _read_keys(variables: Mapping[str, str]) -> dict[str, str]:
    keys = {}
    for tenant, variable in variables.items():
        key = keys[tenant] = os.environ.get(variable, "").strip()
        if not (key and key.isascii() and key.isprintable()):
            raise SetupError(f"The variable {variable} must hold one key.")
    return keys
