"""What a server says of itself."""

import asyncio
from pathlib import PurePath
from typing import Any

from tokenlift.bench.client import Client

UNKNOWN = "unknown"
FACTS = (
    "runtime",
    "runtime_version",
    "model",
    "model_revision",
    "precision",
    "quantization",
    "max_context",
    "tensor_parallel",
    "replicas",
    "hardware",
    "power_limit_w",
    "settings",
)
_POLL_S = 2.0


async def survey(client: Client, model: str | None) -> dict[str, Any]:
    """Asks the server for each of `FACTS`, and sets the model's name in the client."""
    cards = _get(await client.ask("/v1/models"), "data")
    cards = cards if isinstance(cards, list) else []
    card = next((one for one in cards if model in (None, _get(one, "id"))), None)
    client.model = model or str(_get(card, "id") or "")
    facts = {
        "runtime": _get(card, "owned_by"),
        "model": _get(card, "root") or client.model or None,
        "max_context": _get(card, "max_model_len"),
    }
    if facts["runtime"] == "tokenlift":
        info = await client.ask("/server_info")
        facts |= {name: value for name in FACTS if (value := _get(info, name)) is not None}
    elif facts["runtime"] == "vllm":
        facts["runtime_version"] = _get(await client.ask("/version"), "version")
    elif facts["runtime"] == "llamacpp":
        props = await client.ask("/props")
        facts |= {
            "runtime_version": _get(props, "build_info"),
            "model": PurePath(client.model).name,
            "precision": _get(props, "model_ftype"),
            "max_context": _get(props, "default_generation_settings", "n_ctx"),
            "settings": (slots := _get(props, "total_slots")) and {"slots": slots},
        }
    return {name: UNKNOWN if facts.get(name) is None else facts[name] for name in FACTS}


async def watch_utilization(client: Client, utilizations: list[float]) -> None:
    while True:
        await asyncio.sleep(_POLL_S if utilizations else _POLL_S / 2)
        if isinstance(utilization := _get(await client.ask("/server_info"), "utilization"), float):
            utilizations.append(utilization)


def _get(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
