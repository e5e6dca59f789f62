"""A Decoder's other shards: an actor for each, in the placement group that Serve has made."""

import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tokenlift.config.resolve import ServerConfig
from tokenlift.deployments.logs import log_to_terminal


def shard_resources(config: ServerConfig) -> dict[str, int]:
    return {"num_cpus": config.threads, "num_gpus": int(config.settings.engine.device == "cuda")}


def placement(config: ServerConfig) -> dict[str, Any]:
    """Serve's options for a Decoder's placement group. The Decoder itself is the first shard."""
    if config.num_shards == 1:
        return {}
    bundle = {"CPU": config.threads} | ({"GPU": 1} if shard_resources(config)["num_gpus"] else {})
    return {
        "placement_group_bundles": [bundle] * config.num_shards,
        "placement_group_strategy": "STRICT_PACK",
    }


class Shard:
    def follow(self, config: ServerConfig, rank: int, rendezvous: Path) -> None:
        from tokenlift.engine.start import run_follower

        log_to_terminal()
        run_follower(config, rank, rendezvous)


class Followers:
    """The shards after the first. Ray ends them with their Decoder. If one ends, `die` runs."""

    def __init__(self, config: ServerConfig, die: Callable[[str], object]) -> None:
        self.rendezvous = Path(tempfile.mkdtemp(prefix="tokenlift-shards-"), "store")
        group, self._actors, calls = ray.util.get_current_placement_group(), [], []
        assert group
        for rank in range(1, config.num_shards):
            where = PlacementGroupSchedulingStrategy(group, rank)
            actor: Any = ray.remote(Shard).options(
                scheduling_strategy=where, **shard_resources(config)
            )
            self._actors.append(actor.remote())
            calls.append(self._actors[-1].follow.remote(config, rank, self.rendezvous))

        def watch() -> None:
            (ended,), _ = ray.wait(calls)
            try:
                cause = ray.get(ended)
            except Exception as error:  # Ray's error for a dead actor, or what the shard raised
                cause = str(getattr(error, "cause", error)).strip().partition("\n")[0]
            self.remove_rendezvous()
            die(f"Shard {calls.index(ended) + 1} has ended ({cause})")

        threading.Thread(target=watch, name="shards", daemon=True).start()

    def remove_rendezvous(self) -> None:
        shutil.rmtree(self.rendezvous.parent, ignore_errors=True)
