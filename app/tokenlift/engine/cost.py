"""The cost model: it predicts a step's time, and so how many prefill tokens a step can take."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tokenlift.config.engine_config import EngineConfig
from tokenlift.engine.sequence import Batch, Sequence
from tokenlift.models.spec import WeightReads

_LEARNING_RATE = 0.3
_MAX_ERROR_RATIO = 2.0  # one stalled step says little about the next
# Weights are read while the arithmetic runs, so the layers take a smooth maximum of the two times:
# (read ** p + compute ** p) ** (1 / p).
_SMOOTH_MAX_POWER = 4
# Kernels work in tiles, so some numbers of rows cost more than the curve says.
_MAX_CORRECTED_ROWS = 32
_CORRECTION_RATE, _CORRECTION_RANGE = 0.1, (0.8, 1.6)


class Span(Protocol):
    count: int
    num_logits: int

    @property
    def start(self) -> int: ...


class Terms(NamedTuple):
    """What a step's time is made of: as amounts of work, or as seconds for one of each."""

    step: float  # reading the weights that one token needs
    token: float  # the layers' arithmetic
    logit_row: float  # the output layer and the sampler
    key: float  # reading one cached position
    pair: float  # one token attending to one position
    state: float = 0.0  # reading one request's recurrent states

    def with_rows(self, count: int, length: float) -> "Terms":
        """This work with `count` more tokens, such as drafts, at the ends of its requests."""
        step, tokens, logit_rows, keys, pairs, states = self
        return Terms(step, tokens + count, logit_rows + count, keys, pairs + count * length, states)


def work_of(batch: Iterable[Span]) -> Terms:
    tokens = logit_rows = keys = states = 0
    pairs = 0.0
    for chunk in batch:
        tokens += chunk.count
        logit_rows += chunk.num_logits
        keys += chunk.start + chunk.count
        pairs += chunk.count * (chunk.start + chunk.count / 2)
        states += 1
    return Terms(1, tokens, logit_rows, keys, pairs, states)


class StepCost:
    def __init__(self, seconds: Terms, reads: WeightReads | None = None) -> None:
        """`reads` is for a model with experts, whose larger steps read more of its weights."""
        self.seconds = seconds
        self._reads = reads or WeightReads()
        self._corrections = dict.fromkeys(map(float, range(2, _MAX_CORRECTED_ROWS + 1)), 1.0)

    @property
    def one_row_s(self) -> float:
        return self.decode_s(1, 0)

    def weights_s(self, num_tokens: float) -> float:
        """Reading the weights that a step of that many tokens needs."""
        return self.seconds.step * self._reads.factor(num_tokens)

    def decode_s(self, num_requests: int, num_keys: int) -> float:
        return self.work_s(Terms(1, num_requests, num_requests, num_keys, num_keys, num_requests))

    def row_s(self, length: int) -> float:
        """What a request of that length adds to a full step as it decodes."""
        return self.chunk_s(length, 1, 1)

    def chunk_s(self, start: int, count: int, num_logits: int) -> float:
        """What a chunk adds to a step that is full enough to hide the reading of the weights."""
        _, token, logit_row, key, pair, state = self.seconds
        attention = (start + count) * key + count * (start + count / 2) * pair + state
        return count * token + num_logits * logit_row + attention

    def step_s(self, batch: Iterable[Span]) -> float:
        return self.work_s(work_of(batch))

    def work_s(self, work: Terms) -> float:
        return self._layers_s(work) + self._attention_s(work)

    def spare_s(self, batch: Iterable[Span], limit_s: float) -> float:
        """How much work, in `chunk_s` seconds, can be added before the step takes `limit_s`."""
        work = work_of(batch)
        layers_s, taken_s = limit_s - self._attention_s(work), self._arithmetic_s(work)

        def spare_beside(num_added: float) -> float:
            """While the step reads the weights for that many more tokens."""
            weights_s = self.weights_s(work.token + num_added)
            powers = max(layers_s, weights_s) ** _SMOOTH_MAX_POWER - weights_s**_SMOOTH_MAX_POWER
            return float(powers ** (1 / _SMOOTH_MAX_POWER)) - taken_s

        most_s, token_s = spare_beside(0), self.seconds.token
        if not self._reads.idle_bytes or most_s <= 0:
            return most_s
        # The tokens that are added bring in more experts, which leaves time for fewer of them.
        counts = range(1, int(most_s / token_s) + 1)
        count = bisect.bisect(counts, False, key=lambda n: spare_beside(n) < n * token_s)
        return max(count * token_s, spare_beside(count + 1))

    def observe(self, batch: Iterable[Span], elapsed_s: float) -> None:
        """Scale each term toward the measured time, as far as it decided the prediction.

        Terms stay positive, and a term that a step doesn't use is unchanged.
        """
        shares = self._shares_s(work := work_of(batch))
        predicted = sum(shares)
        ratio = min(max(elapsed_s / predicted, 1 / _MAX_ERROR_RATIO), _MAX_ERROR_RATIO)
        pull = _LEARNING_RATE / predicted
        scaled = (
            s * ratio ** (pull * share) for s, share in zip(self.seconds, shares, strict=True)
        )
        self.seconds = Terms(*scaled)
        if work.token == work.logit_row and work.token in self._corrections:
            correction = self._corrections[work.token] * ratio**_CORRECTION_RATE
            self._corrections[work.token] = min(
                max(correction, _CORRECTION_RANGE[0]), _CORRECTION_RANGE[1]
            )

    def scale(self, factor: float) -> None:
        self.seconds = Terms(*(factor * seconds for seconds in self.seconds))

    def _arithmetic_s(self, work: Terms) -> float:
        return work.token * self.seconds.token + work.logit_row * self.seconds.logit_row

    def _attention_s(self, work: Terms) -> float:
        return (
            work.key * self.seconds.key
            + work.pair * self.seconds.pair
            + work.state * self.seconds.state
        )

    def _layers_s(self, work: Terms) -> float:
        correction = self._corrections.get(work.token, 1.0) if work.token == work.logit_row else 1.0
        powers = (
            self.weights_s(work.token) ** _SMOOTH_MAX_POWER
            + self._arithmetic_s(work) ** _SMOOTH_MAX_POWER
        )
        return float(correction * powers ** (1 / _SMOOTH_MAX_POWER))

    def _shares_s(self, work: Terms) -> list[float]:
        _, token, logit_row, *attention = (s * n for s, n in zip(self.seconds, work, strict=True))
        layers_s, arithmetic_s = self._layers_s(work), token + logit_row
        weights_s = layers_s / (
            1 + (arithmetic_s / self.weights_s(work.token)) ** _SMOOTH_MAX_POWER
        )
        scale = (layers_s - weights_s) / arithmetic_s
        return [weights_s, token * scale, logit_row * scale, *attention]


# A step should take this many times as long as reading all the weights, or that reading dominates.
_EFFICIENT_STEP = 8


@dataclass
class PrefillBudget:
    """The time and the tokens that a step has left for prefill."""

    cost: StepCost
    seconds: float
    num_tokens: int

    def seconds_for(self, sequence: Sequence, count: int) -> float:
        return self.cost.chunk_s(sequence.num_launched, count, sequence.num_logits(count))

    def affordable(self, sequence: Sequence, share: float = 1.0) -> int:
        """The longest chunk of the sequence that fits in a share of what is left."""
        counts = range(1, min(sequence.num_computable, int(self.num_tokens * share)) + 1)
        return bisect.bisect_right(
            counts, self.seconds * share, key=lambda count: self.seconds_for(sequence, count)
        )

    def spend(self, sequence: Sequence, count: int) -> None:
        self.seconds -= self.seconds_for(sequence, count)
        self.num_tokens -= count

    def refund(self, sequence: Sequence, count: int) -> None:
        self.seconds += self.seconds_for(sequence, count)
        self.num_tokens += count


@dataclass(frozen=True)
class StepPacer:
    """Turns the latency targets into each step's prefill budget."""

    cost: StepCost
    config: EngineConfig

    @property
    def is_tpot_in_reach(self) -> bool:
        return self.cost.one_row_s <= self.config.tpot_s

    def num_rows_within_tpot(self, length: int) -> int:
        """The largest decode batch that meets TPOT, or that is memory-bound if that is larger."""
        seconds = max(self.cost.spare_s([], self.config.tpot_s), self.cost.seconds.step)
        return max(1, int(seconds / self.cost.row_s(length)))

    def step_s(self, decodes: Batch) -> float:
        """The time to aim at, for a step that adds prompt tokens to these decoded ones."""
        # With experts, even a few prompt tokens read nearly all the weights.
        least_s = max(self.cost.one_row_s, self.cost.weights_s(self.config.max_step_tokens))
        if not decodes:
            # Nobody waits between tokens, but a new arrival waits for the step to end.
            return max(self.config.ttft_s / 2, _EFFICIENT_STEP * least_s)
        target = self.config.tpot_s if least_s <= self.config.tpot_s else 2 * least_s
        # Prompts get at least half of the step, however many requests decode.
        return max(target, 2 * self.cost.step_s(decodes))

    def prefill_budget(self, decodes: Batch) -> PrefillBudget:
        seconds = self.cost.spare_s(decodes, self.step_s(decodes))
        return PrefillBudget(self.cost, seconds, self.config.max_step_tokens - len(decodes))
