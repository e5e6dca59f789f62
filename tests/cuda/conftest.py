import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def a_gpu_for_xformers_to_ask(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
