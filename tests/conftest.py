import contextlib
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch  # noqa: F401 (before tokenlift can import transformers without it)
from hypothesis import HealthCheck, settings

from tests import tiny
from tokenlift.config.resolve import resolve_config
from tokenlift.config.settings import parse_settings
from tokenlift.engine.start import backend_for, run_follower, start_engine
from tokenlift.models.checkpoint.files import find_model
from tokenlift.models.shards import Shards

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def smol_model():
    """The folder of the real model, downloaded if need be."""
    return find_model(tiny.SMOL, None).weights()[0].parent


@pytest.fixture(scope="session")
def make_engine(tiny_model):
    def make(
        folder=tiny_model,
        dtype="auto",
        backend=None,
        depth=1,
        slo=None,
        scheduling=None,
        speculation=None,
        threads=2,
        max_context="auto",
        **engine,
    ):
        model = {"id": str(folder), "dtype": dtype, "max_context": max_context}
        args = {"model": model, "engine": {"device": "cpu", **engine}}
        args |= {
            "slo": slo,
            "scheduling": scheduling,
            "speculation": speculation or {"method": "none"},
        }
        config = resolve_config(parse_settings(args))
        return start_engine(config, backend or backend_for(replace(config, threads=threads)), depth)

    return make


@pytest.fixture(scope="module")
def sharded():
    """Starts an engine here, with its other shards in processes that outlast a test."""

    @contextlib.contextmanager
    def start(config):
        with tempfile.TemporaryDirectory() as folder:
            rendezvous, count = Path(folder, "store"), config.num_shards
            followers = [
                pool.submit(run_follower, config, rank, rendezvous) for rank in range(1, count)
            ]
            backend = backend_for(config)
            with contextlib.closing(Shards(0, count, rendezvous, backend.torch_device)) as shards:
                yield start_engine(config, backend, shards=shards)
                shards.broadcast_message()
                assert [one.result(60) for one in followers] == [None] * (count - 1)

    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        yield start
