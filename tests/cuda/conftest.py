import gc

import pytest
import torch

from tests.gpu_or_interpreter import ON_A_GPU

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def a_gpu_for_xformers_to_ask(monkeypatch):
    if ON_A_GPU:
        assert torch.cuda.is_available(), "torch sees no GPU"
        gc.collect()  # an earlier test's graph that is freed during a capture would break it
    else:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
