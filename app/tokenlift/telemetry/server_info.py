"""The body of /server_info: what a benchmark must record for its figures to be comparable."""

from importlib import metadata
from typing import Any

from tokenlift.config.resolve import ServerConfig
from tokenlift.protocol.scheduling import ClusterStatus
from tokenlift.telemetry.history import mean

_VERSION = metadata.version("tokenlift")


def server_facts(config: ServerConfig, status: ClusterStatus | None) -> dict[str, Any]:
    """A fact that comes from the Decoders is None until one has reported."""
    reports = status.reports if status else ()
    limits_w = [report.power_limit_w for report in reports if report.power_limit_w]
    return {
        "runtime_version": _VERSION,
        "model_revision": config.checkpoint.identity,
        "precision": config.model.weight_dtype,
        "quantization": config.model.quantization,
        "tensor_parallel": config.num_shards,
        "replicas": len(reports),
        "hardware": ", ".join(sorted({report.hardware for report in reports})) or None,
        "power_limit_w": min(limits_w, default=None),
        "utilization": mean([report.utilization for report in reports]) if reports else None,
    }


def resolved_settings(config: ServerConfig, status: ClusterStatus | None) -> dict[str, Any]:
    """The settings, with each `auto` resolved.

    Benchmark records get shared, so the banned phrases and the sources of keys are left out.
    """
    secret = {"safety": True, "tenants": {"__all__": {"api_key_env", "api_key_file"}}}
    settings = config.settings.model_dump(mode="json", exclude=secret)  # type: ignore[arg-type]
    settings["model"]["max_context"] = config.max_context
    settings["autoscaling"]["max_replicas"] = config.max_replicas
    settings["engine"] |= {"threads": config.threads, "max_step_tokens": config.max_step_tokens}
    if status and status.reports:
        settings["engine"]["kv_cache_tokens"] = status.reports[0].load.num_cache_tokens
    return settings | {
        "safety": {"num_banned_phrases": len(config.ban.phrases) if config.ban else 0}
    }
