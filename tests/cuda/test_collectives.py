"""The trials at start-up of what shards say to each other. gloo stands in for NCCL."""

import os
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.cuda.stand_ins import PLAIN_SHAPE
from tokenlift.engine.worker.gpu import check_collectives
from tokenlift.models import shards
from tokenlift.models.shards import Shards
from tokenlift.protocol.errors import SetupError
from tokenlift_kernels.cuda.backend import Choice, CudaBackend
from tokenlift_kernels.cuda.device import Device
from tokenlift_kernels.cuda.kernels import Kernels


@pytest.fixture
def meet(tmp_path):
    with mock.patch.dict(os.environ):
        yield lambda: Shards(0, 1, tmp_path / "store", torch.device("cpu"))
    torch.distributed.destroy_process_group()


def test_nccl_shares_host_memory_in_the_way_that_needs_no_peer_access(meet):
    meet()
    assert os.environ["NCCL_CUMEM_HOST_ENABLE"] == "0"


def test_a_first_sum_that_hangs_ends_the_start(meet, monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(shards, "_TRIAL_S", 0.05)
    monkeypatch.setattr(Shards, "sum", lambda _, own: over.wait() and own)
    with pytest.raises(SetupError, match=r"hung.*NCCL_P2P_DISABLE"):
        meet()
    over.set()


def test_a_wrong_first_sum_ends_the_start(meet, monkeypatch):
    monkeypatch.setattr(Shards, "sum", lambda _, own: 0 * own)
    with pytest.raises(SetupError, match="came out wrong"):
        meet()


def fail_to_capture(work):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("capture", "others", "uses_graphs"),
    [
        (lambda work: work, [False, True], True),
        (fail_to_capture, [False], False),
        (lambda work: lambda: None, [False, True], False),
        (lambda work: work, [True], False),
        (lambda work: work, [False, False], False),
    ],
    ids=["sound", "no capture", "empty replay", "another's capture", "another's replay"],
)
def test_if_one_shard_cannot_sum_in_a_graph_none_uses_graphs(capture, others, uses_graphs):
    def check(is_strict):
        device, answers = Device(), iter(others)
        device.capture = capture
        backend = CudaBackend(device, torch.float32, {PLAIN_SHAPE: Choice(Kernels())})
        pair = SimpleNamespace(
            count=2, sum=lambda x: 2 * x, gather_numbers=lambda x: [x, next(answers)]
        )
        check_collectives(backend, pair, is_strict)
        return backend._choices[PLAIN_SHAPE].uses_graphs, backend.fallbacks

    assert check(False) == (uses_graphs, () if uses_graphs else ("collectives (graphs)",))
    if not uses_graphs:
        with pytest.raises(SetupError, match="strict_kernels"):
            check(True)
