"""Keeps a Decoder's other shards in step with the first, which alone has an Engine.

They need only the pages and the chunks: the leader embeds the tokens, and samples. Where only the
leader's GPU knows how far chunks move back, it passes those counts on to theirs.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tokenlift.engine.worker.load import Loaded
from tokenlift.models.shards import Shards
from tokenlift_kernels.ops import Sampler
from tokenlift_kernels.state import ForwardBatch, Guess, State


def lead(loaded: Loaded, shards: Shards) -> Loaded:
    """Wraps the leader's passes: each is first sent to the others, with the changes before it."""
    changes: list[tuple[Any, ...]] = []
    state = _BroadcastState(loaded.state, changes)

    def copy_page(group: int, source: int, target: int) -> None:
        loaded.copy_page(group, source, target)
        changes.append(("copy", group, source, target))

    def target_pass(chunks: ForwardBatch) -> Sampler:
        state.check_not_abandoned()
        may_move = chunks.num_rejected is not None
        shards.broadcast_message(json.dumps([changes, list(chunks), may_move]).encode())
        changes.clear()
        if may_move:
            shards.broadcast(chunks.num_rejected)
        return loaded.target_pass(chunks)

    return loaded._replace(state=state, copy_page=copy_page, target_pass=target_pass)


def follow(loaded: Loaded, shards: Shards) -> None:
    """Runs the leader's passes until it sends an empty message. Raises if the leader dies."""
    for row, tokens in enumerate(loaded.state.tokens):
        loaded.state.write_sampling(row, key=0, prompt_length=len(tokens))  # so none is chosen
    actions: dict[str, Any] = {"pages": loaded.state.write_pages, "copy": loaded.copy_page}
    while message := shards.broadcast_message():
        changes, chunks, may_move = json.loads(message)
        for kind, *arguments in changes:
            actions[kind](*arguments)
        batch = ForwardBatch(chunks)
        if may_move:
            counts = torch.empty(len(loaded.state.tokens), dtype=torch.int64, device=shards.device)
            batch.num_rejected = shards.broadcast(counts)
        loaded.target_pass(batch)()


class _BroadcastState(State):
    """Notes each change of pages for the other shards.

    The back end doesn't see its flag to abandon: a pass that the others have begun must end.
    """

    def __init__(self, state: State, changes: list[tuple[Any, ...]]) -> None:
        self.abandon = np.zeros_like(state.abandon)
        self._state, self._changes = state, changes

    def write_tokens(self, row: int, tokens: Sequence[int], first: int = 0) -> None:
        self._state.write_tokens(row, tokens, first)

    def follow_drafts(self, batch: ForwardBatch, guesses: Sequence[Guess]) -> ForwardBatch:
        return self._state.follow_drafts(batch, guesses)

    def write_sampling(self, row: int, **rules: Any) -> None:
        self._state.write_sampling(row, **rules)

    def write_pages(self, row: int, first: int, pages: Sequence[int], group: int = 0) -> None:
        self._state.write_pages(row, first, pages, group)
        self._changes.append(("pages", row, first, list(pages), group))
