"""A step under way: its masks go in, and its samples come out."""

import time

import numpy as np

from tokenlift.engine.sequence import Batch, Chunk, Outcomes, Sample, Sequence
from tokenlift.protocol.request import Logprobs
from tokenlift_kernels.ops import Pending, Sampler
from tokenlift_kernels.state import NONE_ALLOWED, NOT_FINITE, Masks


class Launched:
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
        """A mask depends on the token before it, which an earlier step may still be choosing."""
        return not any(c.needs_masks and c.sequence.num_awaited > 1 for c in self._masked)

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
                outcomes[chunk.sequence] = ArithmeticError(
                    "the model gave no finite logit to choose from"
                )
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
                for row, mask in zip(rows, constraint.masks(chunk.drafts), strict=True):
                    row &= np.frombuffer(mask, np.uint32, self._num_words)
        except Exception as error:  # one request's grammar must not stop the others
            self._failures[chunk.sequence] = error


def _logprobs(sample: np.void, num_top: int) -> Logprobs:
    tokens, logprobs = sample["top_tokens"][:num_top], sample["top_logprobs"][:num_top]
    top = list(zip(tokens.tolist(), logprobs.tolist(), strict=True))
    return Logprobs(float(sample["logprob"]), top)
