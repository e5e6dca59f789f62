"""Runs batches on a back end: sends what changed, and replays the pass."""

import hashlib
import math
import time

import numpy as np

from tokenlift.engine.blueprint import Blueprint
from tokenlift.engine.cost import Terms
from tokenlift.engine.doorbell import Doorbell
from tokenlift.engine.launched import Launched
from tokenlift.engine.loading import Loaded
from tokenlift.engine.sequence import Batch, Chunk
from tokenlift.engine.speculation.model import Guess, Read
from tokenlift_kernels.ops import Pass

_TRIAL_TOKENS = 48


class Runner:
    def __init__(self, plan: Blueprint, loaded: Loaded) -> None:
        self._plan = plan
        self._state, _, _, self._target_pass, self._draft_pass = loaded
        self.doorbell = Doorbell(self._state)

    def launch(self, batch: Batch, drafts_s: float = 0.0) -> Launched:
        """Raises Abandoned if a request arrives within `drafts_s`, the time that drafts add."""
        started = time.perf_counter()
        rows, failures = [], {}
        for chunk in batch:
            try:
                self._send_changes(chunk)
                rows.append((chunk.row, chunk.start, chunk.count, chunk.num_logits))
            except Exception as error:  # one request's state must not stop the others
                failures[chunk.sequence] = error
        with self.doorbell.listening(drafts_s):
            sampler = self._target_pass(np.array(rows, np.int32).reshape(-1, 4))
            launched = Launched(batch, failures, sampler, self._plan.model.spec.vocab_size, started)
            if launched.knows_its_masks:
                launched.sample()
        return launched

    def draft(self, reads: list[Read]) -> tuple[list[Guess], float]:
        """The draft model's sampler leaves each guess in the request's row, for its next pass."""
        started, size = time.perf_counter(), self._plan.page_size
        for read in reads:
            first = read.start // size
            self._state.write_pages(read.sequence.row, first, read.sequence.pages[first:])
        rows = [(read.sequence.row, read.start, read.count, read.num_logits) for read in reads]
        assert self._draft_pass
        with self.doorbell.listening(math.inf):
            samples = self._draft_pass(np.array(rows, np.int32))().wait().samples
        guesses = map(Guess, samples["token"].tolist(), samples["logprob"].tolist())
        return list(guesses), time.perf_counter() - started

    def measure(self, of_draft: bool = False) -> Terms:
        """First estimates of step cost, from trial steps. It overwrites a row and its pages."""
        plan = self._plan
        source = plan.draft_model if of_draft else plan.model
        run = self._draft_pass if of_draft else self._target_pass
        assert source and run
        spec, most = source.spec, min(plan.max_step_tokens, plan.max_context)
        self._state.write_pages(0, 0, range(-(-most // plan.page_size)))
        self._state.write_sampling(0, key=0, prompt_length=1)
        # The best of a few: the rest of the server is starting up on the same cores.
        step_s = min(_time_trial(run, 1) for _ in range(5))
        count = min(_TRIAL_TOKENS, most)
        # On a GPU, hundreds of tokens hide behind the reading of the weights.
        while (
            many_s := min(_time_trial(run, count) for _ in range(2))
        ) < 2 * step_s and count < most:
            count = min(4 * count, most)
        token_s = many_s / count
        weight_s = token_s / spec.num_layer_weights
        return Terms(
            step=step_s,
            token=token_s,
            logit_row=weight_s * spec.num_output_weights,
            key=step_s * spec.cache_bytes_per_token / spec.weight_bytes,
            pair=weight_s * 2 * spec.num_layers * spec.num_heads * spec.head_size,
        )

    def _send_changes(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        if new_pages := sequence.pages[chunk.first_new_page :]:
            self._state.write_pages(sequence.row, chunk.first_new_page, new_pages)
        if chunk.drafts:
            self._state.write_tokens(sequence.row, chunk.drafts, first=chunk.start + 1)
        if sequence.is_beam and chunk.chooses:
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
            top_k=min(sampling.top_k, self._plan.model.spec.vocab_size),
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            repetition_penalty=sampling.repetition_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            biases=sampling.logit_bias,
            # A guess's logprob tells how far to trust it.
            num_logprobs=(sampling.num_logprobs or 0)
            if self._plan.draft_model
            else sampling.num_logprobs,
            lists_scores=sequence.is_beam,
            min_length=prompt_length + sampling.min_tokens,
            stop_tokens=sampling.stop_tokens,
        )


def _time_trial(run: Pass, count: int) -> float:
    started = time.perf_counter()
    run(np.array([(0, 0, count, 1)], np.int32))().wait()
    return time.perf_counter() - started
