"""From a server's plan to its engine."""

from functools import partial

from tokenlift.engine.blueprint import Blueprint, Source
from tokenlift.engine.constraints.maker import ConstraintMaker
from tokenlift.engine.engine import Engine
from tokenlift.engine.gpu import open_gpu
from tokenlift.engine.policy import Policy
from tokenlift.models.spec import ModelSpec
from tokenlift.models.weights import Weights
from tokenlift.sizing import Plan
from tokenlift.text.tokenizer import Tokenizer
from tokenlift_kernels.ops import Backend


def backend_for(plan: Plan) -> Backend:
    settings = plan.settings.engine
    if settings.device == "cuda":
        return open_gpu(_blueprint(plan), settings.gpu_kernels, settings.strict_kernels)
    from tokenlift_kernels.cpu import CpuBackend

    return CpuBackend(plan.threads)


def start_engine(plan: Plan, backend: Backend | None = None, depth: int | None = None) -> Engine:
    size = plan.model.vocab_size
    maker = ConstraintMaker(Tokenizer(plan.model.files.folder(), size), size, plan.ban)
    return Engine(_blueprint(plan), backend or backend_for(plan), depth, maker)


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
