"""Starts a Decoder's engine, or one of its other shards, from the server's config."""

from contextlib import closing
from pathlib import Path

from tokenlift.config.resolve import Plan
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


def backend_for(plan: Plan) -> Backend:
    settings = plan.settings.engine
    if settings.device == "cuda":
        return open_gpu(
            plan, settings.gpu_kernels, settings.strict_kernels, num_shards=plan.num_shards
        )
    from tokenlift_kernels.cpu import CpuBackend

    return CpuBackend(
        plan.threads,
        multiplies_in_bfloat16=plan.model.dtype == "bfloat16",
        multiplies_in_int16=plan.model.dtype == "auto",
    )


def start_engine(
    plan: Plan,
    backend: Backend | None = None,
    depth: int | None = None,
    shards: Shards | None = None,
) -> Engine:
    size = plan.model.vocab_size
    tokenizer = Tokenizer(plan.checkpoint.load_tokenizer(), size)
    # This settles which control tokens print. Masks must read the text as the Ingress prints it.
    load_template(
        tokenizer, plan.chat_template, plan.checkpoint.eos_tokens, plan.settings.model.reply_format
    )
    factory = ConstraintFactory(tokenizer, size, plan.ban)
    backend = backend or backend_for(plan)
    _check_shards(plan, backend, shards)
    return Engine(plan, backend, depth, factory, shards)


def run_follower(plan: Plan, rank: int, meeting: Path) -> None:
    backend = backend_for(plan)
    with closing(Shards(rank, plan.num_shards, meeting, backend.torch_device)) as shards:
        _check_shards(plan, backend, shards)
        follow(load(plan, backend, shards), shards)


def _check_shards(plan: Plan, backend: Backend, shards: Shards | None) -> None:
    if shards and isinstance(backend, CudaBackend):
        check_collectives(backend, shards, plan.settings.engine.strict_kernels)
