"""What a recorded pass reads and writes: buffers at fixed addresses, one row a request."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_TOP_LOGPROBS = 20
MAX_BIASES = 1024
MAX_STOP_TOKENS = 256
MAX_DRAFTS = 64  # of one request in a pass
GPU_PAGE_SIZE = 64  # the least that xformers takes, and a whole number of Triton's blocks of keys
GPU_STEP_TOKENS = 2048  # by default
# In place of a sample's token.
NOT_FINITE, NONE_ALLOWED = -1, -2

# These two mirror SamplingRow and Sample in kernels.h.
SAMPLING_ROW = np.dtype(
    [
        ("key", np.uint32, 2),
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("top_k", np.int32),
        ("prompt_length", np.int32),
        ("num_logprobs", np.int32),
        ("lists_scores", np.int32),
        ("min_length", np.int32),
        ("num_stop_tokens", np.int32),
        ("num_biases", np.int32),
        ("stop_tokens", np.int32, MAX_STOP_TOKENS),
        ("bias_tokens", np.int32, MAX_BIASES),
        ("biases", np.float32, MAX_BIASES),
    ]
)
SAMPLE = np.dtype(
    [
        ("token", np.int32),
        ("logprob", np.float32),
        ("top_tokens", np.int32, MAX_TOP_LOGPROBS),
        ("top_logprobs", np.float32, MAX_TOP_LOGPROBS),
    ]
)

# One SAMPLE for each row of logits, in the order of the chunks.
Samples = NDArray[np.void]
# For each row of logits, a bit for each token that may be chosen: bit `id % 32` of word `id // 32`.
Masks = NDArray[np.uint32]


class ForwardBatch:
    """What one forward pass computes: a chunk of consecutive tokens for each of some requests.

    A chunk is (row, start, count, num_logits): its request's row in the State, the position of its
    first token, its tokens, and how many of the last of those yield logits.

    `num_rejected` is a tensor on a GPU, with a count for each row of the State. The row's chunk
    starts that much earlier than the host knows: see `State.follow_drafts`.
    """

    def __init__(self, chunks: Iterable[Sequence[int]] = (), num_rejected: Any = None) -> None:
        self.table = np.array(list(chunks), np.int32).reshape(-1, 4)  # as Chunk in kernels.h
        self.num_rejected = num_rejected

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.table.tolist())

    @property
    def rows(self) -> NDArray[np.int64]:
        return self.table[:, 0].astype(np.int64)

    @property
    def starts(self) -> NDArray[np.int64]:
        return self.table[:, 1].astype(np.int64)

    @property
    def counts(self) -> NDArray[np.int64]:
        return self.table[:, 2].astype(np.int64)

    @property
    def logit_counts(self) -> NDArray[np.int64]:
        return self.table[:, 3].astype(np.int64)

    @property
    def num_tokens(self) -> int:
        return int(self.table[:, 2].sum())

    @property
    def num_logits(self) -> int:
        return int(self.table[:, 3].sum())


class Guess(NamedTuple):
    """How a request may go on from the last token that the host has seen."""

    row: int
    first: int  # the position after that token
    unverified: Sequence[int]  # the drafts from there on, which the pass in flight is verifying
    tokens: Sequence[int]  # from there on too, as far as the next pass needs drafts


class Abandoned(Exception):
    """A pass was given up, and has no samples. What it has written to the cache is still right."""


class State:
    """Each running request's tokens, sampling rules, and pages in each cache group.

    The sampler appends the token it chooses to `tokens`, so that a step can be launched before
    the host has seen the one before.
    """

    def __init__(self, num_rows: int, max_length: int, page_size: int, num_groups: int = 1) -> None:
        self.tokens = np.zeros((num_rows, max_length + 1), np.int32)
        self.page_tables = np.zeros((num_groups, num_rows, -(-max_length // page_size)), np.int32)
        self.sampling = np.zeros(num_rows, SAMPLING_ROW)
        # Any thread may set this. A pass then stops as soon as its back end can.
        self.abandon = np.zeros(1, np.bool)

    def check_not_abandoned(self) -> None:
        if self.abandon[0]:
            raise Abandoned

    def write_tokens(self, row: int, tokens: Sequence[int], first: int = 0) -> None:
        self.tokens[row, first : first + len(tokens)] = tokens

    def follow_drafts(self, batch: ForwardBatch, guesses: Sequence[Guess]) -> ForwardBatch:
        """Fits a batch to the pass before it, whose drafts it took for accepted.

        That pass leaves its samples in the rows, so a draft was accepted if it still stands there,
        as do all before it. Each chunk moves back by the rejected ones. Its own drafts become the
        guess's tokens for the positions where it then lies.
        """
        num_rejected = {}
        for row, first, unverified, tokens in guesses:
            stand = self.tokens[row, first : first + len(unverified)] == unverified
            num_accepted = int(stand.cumprod().sum())
            num_rejected[row] = len(unverified) - num_accepted
            self.write_tokens(row, tokens[num_accepted + 1 :], first + num_accepted + 1)
        return ForwardBatch(
            (row, start - num_rejected.get(row, 0), *rest) for row, start, *rest in batch
        )

    def write_pages(self, row: int, first: int, pages: Sequence[int], group: int = 0) -> None:
        self.page_tables[group, row, first : first + len(pages)] = pages

    def write_sampling(
        self,
        row: int,
        *,
        key: int,
        prompt_length: int,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        biases: Mapping[int, float] | None = None,
        num_logprobs: int | None = None,
        lists_scores: bool = False,
        min_length: int = 0,
        stop_tokens: Sequence[int] = (),
    ) -> None:
        """`key` is 64 bits that fix the noise. No stop token is chosen before `min_length`.

        With `lists_scores`, the top logprobs are taken after biases, penalties and masks.
        """
        biases = biases or {}
        record = self.sampling[row]
        record["key"] = key & 0xFFFFFFFF, key >> 32
        record["prompt_length"] = prompt_length
        record["temperature"] = temperature
        record["top_k"] = top_k
        record["top_p"] = top_p
        record["min_p"] = min_p
        record["repetition_penalty"] = repetition_penalty
        record["presence_penalty"] = presence_penalty
        record["frequency_penalty"] = frequency_penalty
        record["num_logprobs"] = -1 if num_logprobs is None else num_logprobs
        record["lists_scores"] = lists_scores
        record["min_length"] = min_length
        record["stop_tokens"][: len(stop_tokens)] = stop_tokens
        record["num_stop_tokens"] = len(stop_tokens)
        record["bias_tokens"][: len(biases)] = list(biases)
        record["biases"][: len(biases)] = list(biases.values())
        record["num_biases"] = len(biases)
