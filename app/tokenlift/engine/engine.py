"""One model on one device: requests in, tokens out, a step at a time."""

import logging
import time
from collections import deque
from typing import Protocol

from tokenlift.config.engine_config import EngineConfig
from tokenlift.engine.batcher import Batcher, Stats
from tokenlift.engine.beams import BeamSearches
from tokenlift.engine.cost import StepCost, StepPacer
from tokenlift.engine.kv_cache.manager import KVCache
from tokenlift.engine.metrics import StepMetrics
from tokenlift.engine.sequence import Constraint
from tokenlift.engine.speculation.draft_model import ModelDrafter
from tokenlift.engine.speculation.speculator import Speculator
from tokenlift.engine.worker.load import load
from tokenlift.engine.worker.runner import LaunchedStep, Runner
from tokenlift.engine.worker.tensor_parallel import lead
from tokenlift.models.shards import Shards
from tokenlift.protocol.metrics import RequestTimeline
from tokenlift.protocol.request import Progress, Request
from tokenlift.protocol.scheduling import Load
from tokenlift_kernels.ops import Backend
from tokenlift_kernels.state import MAX_BIASES, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS, Abandoned

log = logging.getLogger(__name__)

_MASK_POLL_S = 0.001
_TOUCHED_TOKENS = 2048  # for which an idle engine on a CPU readies pages


class ConstraintSource(Protocol):
    def is_needed(self, request: Request) -> bool: ...

    def make(self, request: Request) -> list[Constraint]: ...


class Engine:
    """For one thread. `depth` is the steps in flight: at 2, one is planned while one runs."""

    def __init__(
        self,
        config: EngineConfig,
        backend: Backend,
        depth: int | None = None,
        factory: ConstraintSource | None = None,
        shards: Shards | None = None,
        cost: StepCost | None = None,  # by default, it is measured
    ) -> None:
        self._config = config
        self._factory = factory
        self._depth = depth or backend.depth
        self._numerics = backend.numerics
        loaded = load(config, backend, shards)
        loaded = lead(loaded, shards) if shards else loaded
        self._runner = Runner(config, loaded)
        cost = cost or StepCost(self._runner.measure(), config.model.weight_reads)
        self._pacer = StepPacer(cost, config)
        self.cache = KVCache(config.cache_layout, loaded.num_pages, config.prefix_cache)
        self._batcher = Batcher(self._pacer, self.cache)
        self._speculator = Speculator(
            self._pacer, config.max_drafts, self._batcher.reserve_drafts, self._model_drafter()
        )
        self._searches = BeamSearches(self._batcher, loaded.copy_page)
        self._copy_page = loaded.copy_page
        # A GPU's pages have their memory from the start, and other shards copy only within a step.
        self._touches_ahead = backend.torch_device.type == "cpu" and not shards
        self.metrics = StepMetrics()
        self._commit_s = 0.0  # of the last step, with the masks that waited for its tokens
        self._host_times_s = deque([0.0], maxlen=4)  # of a commit and the launch after it
        self._launched: deque[LaunchedStep] = deque()
        self.work_s = 0.0  # the time of all steps without drafts, less their reading of weights
        self._has_warned = self._was_idle = False
        log.info("On %s, one row takes %.1f ms a step", backend.name, 1000 * cost.one_row_s)
        self._warn_if_slow()

    @property
    def has_work(self) -> bool:
        return self._batcher.has_work

    @property
    def stats(self) -> Stats:
        return self._batcher.stats

    @property
    def hold_s(self) -> float:
        """How long the next step waits: for more requests, or for masks built in the background."""
        return self._batcher.hold_s(time.monotonic()) or _MASK_POLL_S * self._was_idle

    def load(self) -> Load:
        return self._batcher.load()

    def timelines(self) -> list[RequestTimeline]:
        """From any thread."""
        return self.metrics.timelines(self._batcher.waiting, time.monotonic())

    def announce(self, request_id: str) -> None:
        """From any thread: the request is about to be added, and must not wait for drafts."""
        self._runner.interrupt.raise_for(request_id)

    def is_constrained(self, request: Request) -> bool:
        return bool(self._factory and self._factory.is_needed(request))

    def prepare(self, request: Request) -> list[Constraint]:
        """From any thread, since it may be slow. Raises ValueError for a request that can't run."""
        self._check(request)
        return self._factory.make(request) if self._factory else []

    def add(self, request: Request, constraints: list[Constraint] | None = None) -> None:
        """`constraints` is what `prepare` returned. Without it, the request is prepared here."""
        self._runner.interrupt.clear(request.id)
        constraints = self.prepare(request) if constraints is None else constraints
        if request.search:
            self._searches.add(request, constraints, time.monotonic())
        else:
            self._batcher.add(request, time.monotonic(), constraints)

    def cancel(self, request_id: str) -> None:
        self._searches.cancel(request_id)
        self._batcher.cancel(request_id)

    def requeue_waiting(self) -> list[Progress]:
        return self._searches.merge_outputs(self._batcher.requeue_waiting(), time.monotonic())

    def touch_page(self) -> bool:
        """For idle time. Gives memory to a page that will soon be used, and says if there was one.

        The system clears a page's memory at its first use, which a prompt would have to wait for.
        """
        if copy := self._touches_ahead and self.cache.touch_ahead(_TOUCHED_TOKENS):
            self._copy_page(*copy)
        return bool(copy)

    def step(self) -> list[Progress]:
        """Advance every scheduled request by one forward pass."""
        self._complete_launch()
        while len(self._launched) < self._depth and self._launch():
            self._complete_launch()
        self._was_idle = not self._launched
        if self._was_idle:  # planning may have preempted for a request that isn't ready to run
            return self._searches.merge_outputs(self._batcher.take_requeued(), time.monotonic())
        launched = self._launched.popleft()
        outcomes, elapsed_s = launched.wait()
        ended_at = time.perf_counter()
        self._pacer.cost.observe(launched.batch, elapsed_s)
        if not any(chunk.drafts for chunk in launched.batch):  # those fill time that is spare
            num_tokens = sum(chunk.count for chunk in launched.batch)
            self.work_s += max(0.0, elapsed_s - self._pacer.cost.weights_s(num_tokens))
        self._warn_if_slow()
        progress, now = self._batcher.commit(outcomes), time.monotonic()
        self.metrics.note(self.stats)
        progress = self.metrics.observe(launched.batch, progress, elapsed_s, now)
        self._commit_s = time.perf_counter() - ended_at
        if not self._config.draft_model:  # whose next drafts would hold these tokens up
            self._complete_launch()
        return self._with_numerics(self._searches.merge_outputs(progress, now))

    def _launch(self) -> bool:
        """Returns whether a step was planned and launched."""
        started = time.perf_counter()
        if not (batch := self._batcher.plan(time.monotonic())):
            return False
        try:
            # The least of the last few: others include prefill.
            drafts_s = self._speculator.extend(batch, min(self._host_times_s))
            self._launched.append(self._runner.launch(batch, drafts_s))
        except Abandoned:
            self._batcher.withdraw()
            return False
        self._host_times_s.append(self._commit_s + time.perf_counter() - started)
        return True

    def _complete_launch(self) -> None:
        """The oldest step's sampler may have waited for the tokens that its masks depend on."""
        if self._launched:
            self._speculator.read_drafts(self._launched[0].batch)
            started = time.perf_counter()
            self._launched[0].sample()
            self._commit_s += time.perf_counter() - started

    def _with_numerics(self, progress: list[Progress]) -> list[Progress]:
        """Tags each request's first and last progress with the numerics, for its fingerprint."""
        return [
            one._replace(numerics=self._numerics) if one.prefill_s or one.finish else one
            for one in progress
        ]

    def _model_drafter(self) -> ModelDrafter | None:
        if not self._config.draft_model:
            return None
        cost = StepCost(self._runner.measure(of_draft=True), self._config.draft_model.weight_reads)
        log.info("The draft model takes %.0f ms a token", 1000 * cost.one_row_s)
        max_tokens, is_overlapped = self._config.max_step_tokens, self._depth > 1
        return ModelDrafter(self._runner.draft, cost, self.cache, max_tokens, is_overlapped)

    def _warn_if_slow(self) -> None:
        if not self._has_warned and not self._pacer.is_tpot_in_reach:
            self._has_warned = True
            log.warning(
                "One row takes %.0f ms a step, which misses slo.tpot_ms (%g). Steps that prefill "
                "a prompt beside other streams will aim at twice that time.",
                1000 * self._pacer.cost.one_row_s,
                1000 * self._config.tpot_s,
            )

    def _check(self, request: Request) -> None:
        sampling, vocab_size = request.sampling, self._config.model.vocab_size
        if not request.prompt or len(request.output) >= sampling.max_tokens:
            raise ValueError("the request has no prompt, or nothing left to generate")
        if len(request.prompt) + sampling.max_tokens > self._config.max_context:
            raise ValueError("the request is longer than model.max_context")
        tokens = [*request.prompt, *request.output, *sampling.stop_tokens, *sampling.logit_bias]
        if min(tokens) < 0 or max(tokens) >= vocab_size:
            raise ValueError("the request has a token outside the vocabulary")
        if len(sampling.logit_bias) > MAX_BIASES or len(sampling.stop_tokens) > MAX_STOP_TOKENS:
            raise ValueError("the request has too many biases or stop tokens")
        if not 0 <= (sampling.num_logprobs or 0) <= min(MAX_TOP_LOGPROBS, vocab_size):
            raise ValueError("the request asks for too many logprobs")
        if request.search and (request.output or request.grammar or not sampling.num_logprobs):
            raise ValueError("a beam search needs top logprobs, and takes no output or grammar")
        if sampling.score_prompt and sampling.num_logprobs is None:
            raise ValueError("the request scores its prompt without logprobs")
