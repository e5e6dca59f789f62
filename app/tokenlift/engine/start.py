"""From a server's plan to its engine."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from tokenlift.config.resolve import Plan
from tokenlift.engine.blueprint import Blueprint, Source
from tokenlift.engine.constraints.maker import ConstraintMaker
from tokenlift.engine.engine import Engine
from tokenlift.engine.gpu import check_collectives, open_gpu
from tokenlift.engine.loading import load
from tokenlift.engine.mirror import follow
from tokenlift.engine.policy import Policy
from tokenlift.models.shards import Shards
from tokenlift.models.spec import ModelSpec
from tokenlift.models.weights import Weights
from tokenlift.text.chat import load_template
from tokenlift.text.tokenizer import Tokenizer
from tokenlift_kernels.cuda.backend import CudaBackend
from tokenlift_kernels.ops import Backend


def backend_for(plan: Plan) -> Backend:
    settings = plan.settings.engine
    if settings.device == "cuda":
        return open_gpu(
            _blueprint(plan),
            settings.gpu_kernels,
            settings.strict_kernels,
            num_shards=plan.num_shards,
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
    tokenizer = Tokenizer(plan.model.files.folder(), size)
    # This settles which control tokens print. Masks must read the text as the Ingress prints it.
    load_template(
        tokenizer, plan.chat_template, plan.model.eos_tokens, plan.settings.model.reply_format
    )
    maker = ConstraintMaker(tokenizer, size, plan.ban)
    backend = backend or backend_for(plan)
    _check_shards(plan, backend, shards)
    return Engine(replace(_blueprint(plan), shards=shards), backend, depth, maker)


def run_follower(plan: Plan, rank: int, meeting: Path) -> None:
    backend = backend_for(plan)
    with closing(Shards(rank, plan.num_shards, meeting, backend.torch_device)) as shards:
        _check_shards(plan, backend, shards)
        follow(load(replace(_blueprint(plan), draft_model=None, shards=shards), backend), shards)


def _check_shards(plan: Plan, backend: Backend, shards: Shards | None) -> None:
    if shards and isinstance(backend, CudaBackend):
        check_collectives(backend, shards, plan.settings.engine.strict_kernels)


def _blueprint(plan: Plan) -> Blueprint:
    def source(spec: ModelSpec) -> Source:
        return Source(spec, partial(Weights, spec))

    settings = plan.settings
    return Blueprint(
        source(plan.model),
        Policy.of(settings),
        plan.max_context,
        plan.max_step_tokens,
        plan.page_size,
        plan.num_pages,
        ttft_s=settings.slo.ttft_ms / 1000,
        tpot_s=settings.slo.tpot_ms / 1000,
        prefix_cache=settings.engine.prefix_cache,
        max_drafts=0 if settings.speculation.method == "none" else settings.speculation.max_tokens,
        draft_model=source(plan.draft_model) if plan.draft_model else None,
    )
