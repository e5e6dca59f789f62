"""Starts a Decoder's engine, or one of its other shards, from the server's config."""

from contextlib import closing
from pathlib import Path

from tokenlift.config.resolve import ServerConfig
from tokenlift.engine.constraints.factory import ConstraintFactory
from tokenlift.engine.engine import Engine
from tokenlift.engine.worker.gpu import check_collectives, open_gpu
from tokenlift.engine.worker.load import load
from tokenlift.engine.worker.tensor_parallel import follow
from tokenlift.models.shards import Shards
from tokenlift.text.chat import load_template
from tokenlift.text.tokenizer import Tokenizer
from tokenlift_kernels.cuda.backend import CudaBackend
from tokenlift_kernels.ops import Backend


def backend_for(config: ServerConfig) -> Backend:
    settings = config.settings.engine
    if settings.device == "cuda":
        return open_gpu(
            config, settings.gpu_kernels, settings.strict_kernels, num_shards=config.num_shards
        )
    from tokenlift_kernels.cpu import CpuBackend

    return CpuBackend(
        config.threads,
        multiplies_in_bfloat16=config.model.dtype == "bfloat16",
        multiplies_in_int16=config.model.dtype == "auto",
    )


def start_engine(
    config: ServerConfig,
    backend: Backend | None = None,
    depth: int | None = None,
    shards: Shards | None = None,
) -> Engine:
    size = config.model.vocab_size
    tokenizer = Tokenizer(config.checkpoint.load_tokenizer(), size)
    # This settles which control tokens print. Masks must read the text as the Ingress prints it.
    load_template(
        tokenizer,
        config.chat_template,
        config.checkpoint.eos_tokens,
        config.settings.model.reply_format,
    )
    factory = ConstraintFactory(tokenizer, size, config.ban)
    backend = backend or backend_for(config)
    _check_shards(config, backend, shards)
    return Engine(config, backend, depth, factory, shards)


def run_follower(config: ServerConfig, rank: int, rendezvous: Path) -> None:
    backend = backend_for(config)
    with closing(Shards(rank, config.num_shards, rendezvous, backend.torch_device)) as shards:
        _check_shards(config, backend, shards)
        follow(load(config, backend, shards), shards)


def _check_shards(config: ServerConfig, backend: Backend, shards: Shards | None) -> None:
    if shards and isinstance(backend, CudaBackend):
        check_collectives(backend, shards, config.settings.engine.strict_kernels)
