"""A whole model's pass: no sync with the host, and graphs that replay on new inputs."""

import numpy as np
import pytest
import torch

from tests.cuda.stand_ins import CountingDevice, HostSync, MetaDevice, without_a_gpu
from tests.generate import random_tokens
from tests.kernels.test_sampling import some_masks
from tokenlift.config.checkpoints import find_target
from tokenlift.config.settings import ModelSettings
from tokenlift.models.transformer import Transformer
from tokenlift_kernels.cuda import passes
from tokenlift_kernels.cuda.backend import Choice, CudaBackend
from tokenlift_kernels.cuda.kernels import Kernels, candidates, ops_of
from tokenlift_kernels.cuda.step import PAGE_SIZE
from tokenlift_kernels.reference import ReferenceBackend
from tokenlift_kernels.state import ForwardBatch, Guess

# Graphs of 32 and of 4 tokens are replayed on smaller steps, whose padding must not repeat a token.
STEPS = [
    [(0, 0, 30, 1), (1, 0, 2, 0)],
    [(1, 2, 17, 3), (0, 30, 1, 1)],
    [(2, 0, 62, 0)],
    [(2, 62, 2, 1), (0, 31, 1, 1), (1, 19, 1, 1)],
    [(1, 20, 1, 1), (2, 64, 1, 1), (0, 32, 1, 1)],
    [(2, 65, 1, 1)],
]


class Bench:
    def __init__(self, folder, device, preference="triton", dtype=torch.float32):
        checkpoint = find_target(ModelSettings(id=str(folder), dtype="float32"))
        choices = {}
        backend = CudaBackend(device, dtype, choices) if device else ReferenceBackend()
        model = Transformer(checkpoint, backend, 2 * PAGE_SIZE, checkpoint.spec.vocab_size)
        if device:
            found = [candidates(p, preference, model.shape, dtype) for p in ops_of(model.shape)]
            choices[model.shape] = Choice(
                Kernels(*(next(iter(one.values()))(device) for one in found))
            )
        layers = model.new_caches([0, 0], [6], PAGE_SIZE)
        self.caches, self.state = [one.cache for one in layers], backend.state(3, 128, PAGE_SIZE)
        self.forward = lambda ops: model.forward(ops, layers)
        self.record = lambda: backend.record(
            lambda ops: self.forward(ops), self.state, 64, model.shape
        )

    def launch_all(self):
        run = self.record()
        for row, length in enumerate([30, 19, 64]):
            self.state.write_pages(row, 0, [5 - row, row])
            self.state.write_tokens(row, random_tokens(length, seed=row))
            rules = {"temperature": 0.5 * row, "frequency_penalty": 0.3, "num_logprobs": 0}
            self.state.write_sampling(row, key=row, prompt_length=length, **rules)
        masks = [None, some_masks(6, 317)[:4], None, None, some_masks(6, 317)[:3], None]
        launched = [run(ForwardBatch(step))(own) for step, own in zip(STEPS, masks, strict=True)]
        self.state.write_tokens(2, drafts := [5, 6], 67)
        launched.append(run(ForwardBatch([(2, 66, 3, 3)]))())
        guess = Guess(2, 67, drafts, [5, 6, 7, 8, 9])
        last = self.state.follow_drafts(ForwardBatch([(0, 33, 1, 1), (2, 69, 3, 3)]), [guess])
        return [*launched, run(last)()]


@pytest.mark.parametrize("preference", ["triton", "torch"])
def test_replays_give_the_references_samples_and_cache(tiny_model, preference):
    ours, theirs = (
        Bench(tiny_model, device := CountingDevice(), preference),
        Bench(tiny_model, None),
    )
    for found, expected in zip(ours.launch_all(), theirs.launch_all(), strict=True):
        found, expected = found.wait().samples, expected.wait().samples
        assert found["token"].tolist() == expected["token"].tolist()
        np.testing.assert_allclose(found["logprob"], expected["logprob"], atol=1e-4)
    for found, expected in zip(ours.caches, theirs.caches, strict=True):
        torch.testing.assert_close(found[:, 1:].cpu(), expected, atol=1e-4, rtol=1e-4)
    assert np.array_equal(ours.state.device_tokens.cpu(), theirs.state.tokens)
    assert device.num_replays == (len(STEPS) + 2 if preference == "triton" else 0)


def test_a_prompts_graph_has_few_logits_and_a_scored_prompt_goes_without_it(
    tiny_model, monkeypatch
):
    monkeypatch.setattr(passes, "_FREE_LOGIT_ROWS", 1)
    bench = Bench(tiny_model, device := CountingDevice())
    run = bench.record()
    bench.state.write_pages(0, 0, [0])
    bench.state.write_tokens(0, random_tokens(21, seed=0))
    bench.state.write_sampling(0, key=0, prompt_length=21, num_logprobs=0)
    few, many = (run(ForwardBatch([(0, 0, 20, n)]))().wait().samples for n in (3, 4))
    assert device.num_replays == 1
    np.testing.assert_allclose(few["logprob"], many["logprob"][1:], atol=1e-4)


@without_a_gpu
@pytest.mark.parametrize("preference", ["triton", "xformers", "torch"])
def test_the_forward_pass_and_the_sampler_make_no_host_sync(tiny_model, preference):
    pytest.importorskip(preference)
    bench = Bench(tiny_model, device := MetaDevice(), preference, torch.float16)
    with device.refusing_syncs():
        assert len(bench.launch_all()) == len(STEPS) + 2


@without_a_gpu
@pytest.mark.parametrize(
    "sync",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: bool(x.any()),
        lambda x: x.nonzero(),
        lambda x: x[[0]],
        lambda x: x[x > 0],
        lambda x: x[torch.arange(1)],
        lambda x: torch.tensor([1], device=x.device),
        lambda x: torch.ones(1).to(x.device),
        lambda x: torch.ones(1).to(x.device, non_blocking=True),
    ],
)
def test_a_planted_sync_is_caught(tiny_model, sync):
    bench = Bench(tiny_model, device := MetaDevice())
    forward, reached = bench.forward, []

    def with_a_sync(ops):
        reached.append(logits := forward(ops))
        sync(logits)
        pytest.fail("it passed")

    bench.forward = with_a_sync
    with device.refusing_syncs(), pytest.raises((HostSync, RuntimeError, NotImplementedError)):
        bench.launch_all()
    assert reached
