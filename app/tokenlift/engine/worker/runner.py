"""The model runner: sends a step's changes to the back end, launches it, and takes its samples."""

import contextlib
import hashlib
import math
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np

from tokenlift.config.engine_config import EngineConfig
from tokenlift.engine.cost import Terms
from tokenlift.engine.sequence import NO_FINITE_LOGIT, Batch, Chunk, Outcomes, Sample, Sequence
from tokenlift.engine.speculation.draft_model import DraftChunk, DraftResult, DraftToken
from tokenlift.engine.worker.load import Loaded
from tokenlift.protocol.request import Logprobs
from tokenlift_kernels.ops import Pass, Pending, Sampler
from tokenlift_kernels.shapes import NO_PAGE
from tokenlift_kernels.state import NONE_ALLOWED, NOT_FINITE, ForwardBatch, Guess, Masks, State

_TRIAL_TOKENS = 48


class Runner:
    def __init__(self, config: EngineConfig, loaded: Loaded) -> None:
        self._config = config
        self._state, _, _, self._target_pass, self._draft_pass = loaded
        self.interrupt = Interrupt(self._state)

    def launch(self, batch: Batch, drafts_s: float = 0.0) -> "LaunchedStep":
        """Starts a step. Raises Abandoned, so that it is planned again, if a new request waits.

        That applies for the first `drafts_s` seconds, which is the time that drafts add.
        """
        started = time.perf_counter()
        rows, failures = [], {}
        for chunk in batch:
            try:
                self._send_changes(chunk)
                rows.append((chunk.row, chunk.start, chunk.count, chunk.num_logits))
            except Exception as error:  # one request's state must not stop the others
                failures[chunk.sequence] = error
        forward = self._forward_batch(rows, batch)
        with self.interrupt.armed(drafts_s):
            sampler = self._target_pass(forward)
            launched = LaunchedStep(
                batch, failures, sampler, self._config.model.vocab_size, started
            )
            if launched.knows_its_masks:
                launched.sample()
        return launched

    def draft(self, chunks: list[DraftChunk]) -> Callable[[], DraftResult]:
        """Launches a pass of the draft model. What it returns waits for the result.

        The sampler leaves each guess in the request's row, for the passes that follow.
        """
        started = time.perf_counter()
        for chunk in chunks:
            self._send_pages(chunk.sequence)
        rows = [(one.sequence.row, one.start, one.count, one.num_logits) for one in chunks]
        forward = self._forward_batch(rows, [chunk.target for chunk in chunks])
        assert self._draft_pass
        with self.interrupt.armed(math.inf):
            pending = self._draft_pass(forward)()
        host_s = time.perf_counter() - started

        def wait() -> DraftResult:
            samples, device_s = pending.wait()
            guesses = map(DraftToken, samples["token"].tolist(), samples["logprob"].tolist())
            return DraftResult(list(guesses), max(host_s, device_s))

        return wait

    def measure(self, of_draft: bool = False) -> Terms:
        """First estimates of step cost, from trial steps. It overwrites a row and its pages."""
        config = self._config
        spec = config.draft_model if of_draft else config.model
        run = self._draft_pass if of_draft else self._target_pass
        assert spec and run
        most = min(config.max_step_tokens, config.max_context)
        pages = range(-(-most // config.page_size))
        for index, group in enumerate(config.cache_layout.groups):
            own = [NO_PAGE] * len(pages) if group.bytes_per_state else pages
            self._state.write_pages(0, 0, own, index)
        self._state.write_sampling(0, key=0, prompt_length=1)
        # The best of a few: the rest of the server is starting up on the same cores.
        step_s = min(_time_trial(run, 1) for _ in range(5))
        count = min(_TRIAL_TOKENS, most)
        # On a GPU, hundreds of tokens hide behind the reading of the weights. These are all
        # one token, so they read few more experts than one does.
        while (
            many_s := min(_time_trial(run, count) for _ in range(2))
        ) < 2 * step_s and count < most:
            count = min(4 * count, most)
        token_s = many_s / count
        weight_s = token_s / spec.num_layer_products
        return Terms(
            step=step_s,
            token=token_s,
            logit_row=weight_s * spec.head.num_weights,
            key=step_s * spec.cache_bytes_per_token / spec.one_row_bytes,
            pair=weight_s * spec.num_attention_products,
            state=step_s * spec.state_bytes / spec.one_row_bytes,
        )

    def _forward_batch(self, rows: list[tuple[int, int, int, int]], batch: Batch) -> ForwardBatch:
        guesses = [
            Guess(chunk.row, len(chunk.sequence.tokens), chunk.unverified, chunk.guess)
            for chunk in batch
            if chunk.unverified
        ]
        forward = ForwardBatch(rows)
        return self._state.follow_drafts(forward, guesses) if guesses else forward

    def _send_pages(self, sequence: Sequence) -> None:
        for group, table in enumerate(sequence.tables):
            if (first := max(table.num_sent, table.num_freed)) < len(table.pages):
                self._state.write_pages(sequence.row, first, table.pages[first:], group)
            table.num_sent = len(table.pages)
        sequence.has_unsent_pages = False

    def _send_changes(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        if sequence.has_unsent_pages:
            self._send_pages(sequence)
        if chunk.guess and not chunk.unverified:
            self._state.write_tokens(sequence.row, chunk.drafts, first=chunk.start + 1)
        if sequence.is_beam and chunk.samples_token:
            self._state.write_tokens(sequence.row, sequence.tokens[-1:], len(sequence.tokens) - 1)
        if not chunk.is_first:
            return
        sampling, prompt_length = sequence.request.sampling, len(sequence.request.prompt)
        key = hashlib.blake2b(f"{sampling.seed}/{sampling.choice}".encode(), digest_size=8)
        self._state.write_tokens(sequence.row, sequence.tokens)
        self._state.write_sampling(
            sequence.row,
            key=int.from_bytes(key.digest(), "little"),
            prompt_length=prompt_length,
            temperature=sampling.temperature,
            top_k=min(sampling.top_k, self._config.model.vocab_size),
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            repetition_penalty=sampling.repetition_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            biases=sampling.logit_bias,
            # A guess's logprob tells how far to trust it.
            num_logprobs=(sampling.num_logprobs or 0)
            if self._config.draft_model
            else sampling.num_logprobs,
            lists_scores=sequence.is_beam,
            min_length=prompt_length + sampling.min_tokens,
            stop_tokens=sampling.stop_tokens,
        )


def _time_trial(run: Pass, count: int) -> float:
    started = time.perf_counter()
    run(ForwardBatch([(0, 0, count, 1)]))().wait()
    return time.perf_counter() - started


class LaunchedStep:
    """A step under way: its masks go in, and its samples come out."""

    def __init__(
        self,
        batch: Batch,
        failures: dict[Sequence, Exception],
        sampler: Sampler,
        vocab_size: int,
        started_at: float,
    ) -> None:
        """`failures` has the requests that were left out of the pass."""
        self.batch = batch
        self._failures = failures
        self._chunks = [chunk for chunk in batch if chunk.sequence not in failures]
        self._masked = [chunk for chunk in self._chunks if chunk.sequence.constraints]
        self._sampler: Sampler | None = sampler
        self._num_words = -(-vocab_size // 32)
        self._pending: Pending | None = None
        self._host_s = time.perf_counter() - started_at

    @property
    def knows_its_masks(self) -> bool:
        """A mask depends on the tokens before it, which the device may still be choosing."""
        return all(chunk.is_known for chunk in self._masked if chunk.needs_masks)

    def sample(self) -> Pending:
        """Ends the pass, once. On the CPU, all of it runs here."""
        if self._sampler:
            started = time.perf_counter()
            # The sampler holds the logits, whose memory the next step needs.
            self._pending, self._sampler = self._sampler(self._masks()), None
            self._host_s += time.perf_counter() - started
        assert self._pending
        return self._pending

    def wait(self) -> tuple[Outcomes, float]:
        """Also returns the time that the step took."""
        samples, device_s = self.sample().wait()
        tokens: list[int] = samples["token"].tolist()
        outcomes: dict[Sequence, list[Sample] | Exception] = {}
        end = 0
        for chunk in self._chunks:
            first, end = end, end + chunk.num_logits
            num_top = chunk.sequence.request.sampling.num_logprobs
            if chunk.num_logits == 1 and num_top is None and tokens[first] >= 0:  # most chunks
                outcomes[chunk.sequence] = [Sample(tokens[first])]
            # After a draft, whether a failure counts depends on whether the draft is accepted.
            elif NOT_FINITE in tokens[first : end - len(chunk.drafts)]:
                outcomes[chunk.sequence] = ArithmeticError(NO_FINITE_LOGIT)
            else:
                outcomes[chunk.sequence] = [
                    Sample(tokens[i], None, tokens[i] == NONE_ALLOWED)
                    if num_top is None or tokens[i] < 0
                    else Sample(tokens[i], _logprobs(samples[i], num_top))
                    for i in range(first, end)
                ]
        outcomes |= self._failures
        return [outcomes[chunk.sequence] for chunk in self.batch], max(self._host_s, device_s)

    def _masks(self) -> Masks | None:
        if not any(chunk.needs_masks for chunk in self._masked):
            return None
        num_rows, end = sum(chunk.num_logits for chunk in self._chunks), 0
        masks = np.full((num_rows, self._num_words), 0xFFFFFFFF, np.uint32)
        for chunk in self._chunks:
            end += chunk.num_logits
            if chunk.needs_masks:
                self._restrict(masks[end - 1 - len(chunk.drafts) : end], chunk)
        return masks

    def _restrict(self, rows: Masks, chunk: Chunk) -> None:
        try:
            for constraint in chunk.sequence.constraints:
                for row, mask in zip(rows, constraint.masks(chunk.drafts), strict=False):
                    row &= np.frombuffer(mask, np.uint32, self._num_words)
        except Exception as error:  # one request's grammar must not stop the others
            self._failures[chunk.sequence] = error


def _logprobs(sample: np.void, num_top: int) -> Logprobs:
    tokens, logprobs = sample["top_tokens"][:num_top], sample["top_logprobs"][:num_top]
    top = list(zip(tokens.tolist(), logprobs.tolist(), strict=True))
    return Logprobs(float(sample["logprob"]), top)


class Interrupt:
    """Lets a request that arrives abandon a pass, so that it doesn't wait for drafts.

    Any thread raises it. The engine's thread clears it when it takes the request in.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._lock = threading.Lock()
        self._waiting: set[str] = set()
        self._armed_until = 0.0

    def raise_for(self, request_id: str) -> None:
        with self._lock:
            self._waiting.add(request_id)
            if time.monotonic() < self._armed_until:
                self._state.abandon[0] = True

    def clear(self, request_id: str) -> None:
        with self._lock:
            self._waiting.discard(request_id)

    @contextlib.contextmanager
    def armed(self, seconds: float) -> Iterator[None]:
        """A pass in this block is abandoned if a request waits, or comes within that time."""
        with self._lock:
            self._armed_until = time.monotonic() + seconds
            self._state.abandon[0] = bool(seconds and self._waiting)
        try:
            yield
        finally:
            with self._lock:
                self._armed_until = 0.0
                self._state.abandon[0] = False
