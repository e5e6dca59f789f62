"""What the kernels are told of one step: tables worked out on the host, and sent in one copy."""

from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenlift_kernels.cuda.device import Device
from tokenlift_kernels.cuda.state import DeviceState
from tokenlift_kernels.int8_cache import KvCache
from tokenlift_kernels.state import GPU_PAGE_SIZE, ForwardBatch, Masks

PAGE_SIZE = GPU_PAGE_SIZE
# A chunk of up to this many tokens is short: a decoded token, with its drafts.
MAX_SHORT_TOKENS = 16
_NUM_TOKEN_TABLES = 9

Table = NDArray[np.int64]


class Size(NamedTuple):
    """The size of a step, with its padding."""

    num_tokens: int
    num_logits: int
    is_of_a_graph: bool = False
    lists_chunks: bool = True  # only recurrent layers read the tables of chunks


@dataclass(frozen=True, eq=False)
class Step:
    state: DeviceState
    batch: ForwardBatch  # a graph must not depend on these
    memory: Tensor  # of all the tables; a staged step of the same size can replace them
    attention_tables: list[Tensor]
    slots_by_group: list[Tensor]  # for each token, where its key and value are stored
    # For each token. Padding reads the first token of row 0, and is stored in the spare page.
    token_offsets: Tensor
    rows: Tensor
    positions: Tensor
    # For each row of logits. Padding is not sampled.
    logit_tokens: Tensor
    logit_rows: Tensor
    logit_lengths: Tensor
    output_offsets: Tensor  # where the chosen token goes
    # For each chunk: its first token, its tokens and its row. Padding has no tokens.
    short_chunks: Tensor
    long_chunks: Tensor
    group: int = field(default=0, kw_only=True)  # the cache group whose pages attention reads

    def for_group(self, group: int) -> "Step":
        return replace(self, group=group)

    def move_back(self, batch: ForwardBatch) -> None:
        """Corrects the batch's tables, on the device, for drafts that the pass before rejected.

        Attention's own tables stay, so a kernel must take each token's position from `positions`.
        """
        if batch.num_rejected is None:
            return
        tokens, logits = slice(batch.num_tokens), slice(batch.num_logits)
        rows, positions = self.rows[tokens], self.positions[tokens]
        by_token = batch.num_rejected.index_select(0, rows)
        by_logit_row = by_token.index_select(0, self.logit_tokens[logits])
        positions.sub_(by_token)
        self.token_offsets[tokens].sub_(by_token)
        self.logit_lengths[logits].sub_(by_logit_row)
        outputs = self.output_offsets[logits]
        outputs.sub_(by_logit_row * (outputs != self.state.spare_word))
        pages = self.state.device_page_tables[:, rows, positions // PAGE_SIZE]
        within = positions % PAGE_SIZE
        for slots, own in zip(self.slots_by_group, pages.long(), strict=True):
            torch.add(within, own, alpha=PAGE_SIZE, out=slots[tokens])

    @property
    def slots(self) -> Tensor:
        return self.slots_by_group[self.group]

    @property
    def page_table(self) -> Tensor:
        table: Tensor = self.state.device_page_tables[self.group]
        return table


class Attend(Protocol):
    def __call__(
        self,
        queries: Tensor,
        cache: KvCache,
        window: int = 0,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
        /,
    ) -> Tensor:
        """From queries [tokens, heads, size] and a layer's cache, to [tokens, heads * size]."""


class Attention(Protocol):
    is_capturable: bool

    def tables(self, batch: ForwardBatch, graph_tokens: int | None) -> list[Table]:
        """For a graph, their sizes depend on its number of tokens alone."""

    def prepare(self, step: Step) -> Attend:
        """Called once in a pass, for all layers of the step's cache group."""


def spread(counts: NDArray[np.integer]) -> tuple[Table, Table]:
    """For [2, 3]: the owners [0, 0, 1, 1, 1], and the indices [0, 1, 0, 1, 2]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def padded(values: NDArray[np.integer], length: int, filler: int = 0) -> Table:
    table = np.full((length, *values.shape[1:]), filler, np.int64)
    table[: len(values)] = values
    return table


def tables_of(
    state: DeviceState, batch: ForwardBatch, size: Size, attention: Attention
) -> list[Table]:
    graph_tokens = size.num_tokens if size.is_of_a_graph else None
    return [*_token_tables(state, batch, size), *attention.tables(batch, graph_tokens)]


def stage(device: Device, tables: list[Table]) -> Tensor:
    *starts, end = _starts(tables)
    staged = device.staging(end, dtype=torch.int64)
    words = staged.numpy()
    for start, table in zip(starts, tables, strict=True):
        words[start : start + table.size] = table.ravel()
    return staged


def send_masks(device: Device, masks: Masks | None) -> Tensor | None:
    if masks is None:
        return None
    staged = device.staging(*masks.shape, dtype=torch.int32)
    staged.numpy()[:] = masks.view(np.int32)
    return staged.to(device.torch_device, non_blocking=True)


def new_step(
    device: Device, state: DeviceState, batch: ForwardBatch, size: Size, attention: Attention
) -> Step:
    tables = tables_of(state, batch, size, attention)
    memory = stage(device, tables).to(device.torch_device, non_blocking=True)
    views = [
        memory[start : start + table.size].view(table.shape)
        for start, table in zip(_starts(tables), tables, strict=False)
    ]
    end = _NUM_TOKEN_TABLES + len(state.page_tables)
    slots = views[_NUM_TOKEN_TABLES:end]
    return Step(state, batch, memory, views[end:], slots, *views[:_NUM_TOKEN_TABLES])


def _starts(tables: list[Table]) -> list[int]:
    """At multiples of 16 bytes, or Triton would compile further variants."""
    return [0, *accumulate(table.size + table.size % 2 for table in tables)]


def _token_tables(state: DeviceState, batch: ForwardBatch, size: Size) -> list[Table]:
    """The fields of Step from `token_offsets` to `long_chunks`, then each group's slots."""
    chunk, index = spread(batch.counts)
    rows, starts, counts, num_logits = batch.table.astype(np.int64)[chunk].T
    positions = starts + index
    words = rows * state.tokens.shape[1] + positions
    pages = state.page_tables[:, rows, positions // PAGE_SIZE].astype(np.int64)
    slots = pages * PAGE_SIZE + positions % PAGE_SIZE

    (wanted,) = np.nonzero(index >= counts - num_logits)
    lengths = positions[wanted] + 1
    chooses = lengths >= state.sampling["prompt_length"][rows[wanted]]
    targets = np.where(chooses, words[wanted] + 1, state.spare_word)
    return [
        *(padded(one, size.num_tokens) for one in (words, rows, positions)),
        padded(wanted, size.num_logits),
        padded(rows[wanted], size.num_logits),
        padded(lengths, size.num_logits),
        padded(targets, size.num_logits),
        *_chunk_tables(batch, size, len(state.tokens)),
        *(padded(own, size.num_tokens) for own in slots),
    ]


def _chunk_tables(batch: ForwardBatch, size: Size, num_rows: int) -> list[Table]:
    if not size.lists_chunks:
        return [np.empty((0, 3), np.int64)] * 2
    counts = batch.counts
    chunks = np.stack([np.cumsum(counts) - counts, counts, batch.rows], axis=1)
    short, long = chunks[counts <= MAX_SHORT_TOKENS], chunks[counts > MAX_SHORT_TOKENS]
    if not size.is_of_a_graph:
        return [short, long]
    most_long = size.num_tokens // (MAX_SHORT_TOKENS + 1)
    return [padded(short, min(num_rows, size.num_tokens)), padded(long, min(num_rows, most_long))]
