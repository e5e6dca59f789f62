"""One model over several processes."""

from types import SimpleNamespace

import pytest
import torch

from tests import tiny
from tests.engine.test_beams import beams_of, search
from tests.engine.test_speculation import steady_costs  # noqa: F401
from tests.generate import generate, random_tokens, request
from tests.models import variants
from tests.models.test_parity import errors
from tokenlift.config.machine import Machine
from tokenlift.config.resolve import resolve_config
from tokenlift.config.settings import parse_settings
from tokenlift.models.layers.layer import Layer
from tokenlift.models.layers.loader import Loader
from tokenlift_kernels.reference import ReferenceBackend

EIGHT_HEADS = {"hidden_size": 128, "num_attention_heads": 8}


def config_of(folder, count, speculation=None, max_context="auto", **engine):
    args = {
        "model": {
            "id": str(folder),
            "dtype": "float32",
            "tensor_parallel": count,
            "max_context": max_context,
        },
        "engine": {"threads": 1, "kv_cache_tokens": 1024, **engine},
        "speculation": speculation or {"method": "none"},
    }
    return resolve_config(parse_settings(args), Machine(4, 4, 2**34))


@pytest.mark.parametrize("family", [one for one in variants.NATIVE if "olmo" not in one])
def test_two_shards_of_each_family_match_transformers(sharded, tmp_path, family):
    with sharded(
        config_of(folder := variants.save(tmp_path, family), 2, max_context=1024)
    ) as engine:
        assert torch.cat(errors(engine, folder, random_tokens(150, 1))).max() < 1e-3


def test_four_shards_of_two_key_heads_match_and_keep_output_identical(sharded, tmp_path):
    folder = tiny.save_model(tmp_path, **EIGHT_HEADS)
    requests = [
        request(n, random_tokens(9 + 30 * n, n), 5, temperature=1.0, seed=n, num_logprobs=2)
        for n in range(3)
    ]
    with sharded(config_of(folder, 4, prefix_cache=False)) as engine:
        assert torch.cat(errors(engine, folder, random_tokens(30, 1))).max() < 1e-3
        assert generate(engine, requests) == [generate(engine, [one])[0] for one in requests]


def test_drafts_beams_and_preemption_work_as_on_one_shard(sharded, make_engine, tiny_model):
    requests = [request(n, random_tokens(40, n), 60) for n in range(4)]
    searches, whole = [search(9, random_tokens(20, 9), 3, 12)], make_engine(dtype="float32")
    drafts = {"method": "draft", "draft_model": str(tiny_model)}
    with sharded(config_of(tiny_model, 2, drafts, kv_cache_tokens=256)) as engine:
        results = generate(engine, requests) + generate(engine, requests[:1])
        assert results == generate(whole, requests) + generate(whole, requests[:1])
        assert results[-1].num_accepted > 0 < engine.stats.num_preemptions
        assert beams_of(engine, searches) == beams_of(whole, searches)


def test_a_shard_reads_only_its_share_of_a_layer(tmp_path):
    config, sizes = config_of(variants.save(tmp_path, "phi3"), 2), []
    tensors = config.checkpoint.open_tensors(torch.device("cpu"))

    class Counting:
        def read(self, *args):
            sizes.append((part := tensors.read(*args)).numel() * (part.ndim == 2))
            return part

    loader = Loader(
        config.model, Counting(), ReferenceBackend(), 16, SimpleNamespace(rank=1, count=2)
    )
    Layer(config.model.layers[0], 0, loader.for_layer(0))
    assert sum(sizes) == config.model.num_layer_products / len(config.model.layers) / 2
