"""The state's copy on the device, which each pass brings up to date."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tokenlift_kernels.cuda.device import Device
from tokenlift_kernels.state import SAMPLING_ROW, ForwardBatch, Guess, State

RULE_WORDS = SAMPLING_ROW.itemsize // 4


def rule_offset(name: str) -> int:
    """Of a field of SAMPLING_ROW, in words."""
    assert SAMPLING_ROW.fields
    return int(SAMPLING_ROW.fields[name][1]) // 4


class DeviceState(State):
    """The three tables lie in one array of words, on the host and on the device.

    Only the device's tokens have those that were sampled.
    """

    def __init__(
        self, device: Device, num_rows: int, max_length: int, page_size: int, num_groups: int = 1
    ) -> None:
        super().__init__(num_rows, max_length, page_size, num_groups)
        self._device = device
        self._pages_at = self.tokens.size
        self._rules_at = self._pages_at + self.page_tables.size
        # Samples of prompt tokens, which are only scored, are written here.
        self.spare_word = self._rules_at + num_rows * RULE_WORDS
        self._host_words = np.zeros(self.spare_word + 1, np.int32)
        self.words = torch.zeros(self.spare_word + 1, dtype=torch.int32, device=device.torch_device)
        self.tokens, self.page_tables, rules = self._tables(self._host_words, num_rows)
        self.sampling = rules.view(SAMPLING_ROW)[:, 0]
        self.device_tokens, self.device_page_tables, self.device_rules = self._tables(
            self.words, num_rows
        )
        self._changes: list[range] = []

    def write_tokens(self, row: int, tokens: Sequence[int], first: int = 0) -> None:
        super().write_tokens(row, tokens, first)
        self._note(row * self.tokens.shape[1] + first, len(tokens))

    def write_pages(self, row: int, first: int, pages: Sequence[int], group: int = 0) -> None:
        super().write_pages(row, first, [page + 1 for page in pages], group)  # 0 is the spare page
        _, num_rows, width = self.page_tables.shape
        self._note(self._pages_at + (group * num_rows + row) * width + first, len(pages))

    def write_sampling(self, row: int, **rules: Any) -> None:
        super().write_sampling(row, **rules)
        self._note(self._rules_at + row * RULE_WORDS, RULE_WORDS)

    def follow_drafts(self, batch: ForwardBatch, guesses: Sequence[Guess]) -> ForwardBatch:
        """As a State does, but without waiting: the counts stay on the device."""
        width = max(max(len(one.unverified), len(one.tokens)) for one in guesses)
        staged = self._device.staging(4, len(guesses), width, dtype=torch.int64)
        tables = staged.numpy()
        tables[:] = np.array([0, self.spare_word, -1, -1])[:, None, None]  # no token is -1
        for index, (row, first, unverified, tokens) in enumerate(guesses):
            start, length = row * self.tokens.shape[1] + first, max(len(unverified), len(tokens))
            tables[0, index] = row
            tables[1, index, :length] = range(start, start + length)
            tables[2, index, : len(unverified)] = unverified
            tables[3, index, : len(tokens)] = tokens
        rows, offsets, drafts, guessed = staged.to(self.words.device, non_blocking=True)

        found = self.words.take(offsets)
        is_wrong = found != drafts
        num_wrong = is_wrong.cumsum(1)
        # The first sample that differs from its draft, or that has none, is the reply's last token.
        is_past_it = (num_wrong > is_wrong) & (guessed >= 0)
        self.words.index_copy_(
            0, offsets.flatten(), guessed.where(is_past_it, found).int().flatten()
        )
        num_rejected = rows.new_zeros(len(self.tokens))
        num_rejected.index_copy_(0, rows[:, 0], ((num_wrong > 0) & (drafts >= 0)).sum(1))
        return ForwardBatch(batch.table, num_rejected)

    def send_changes(self) -> None:
        if not self._changes:
            return
        where = np.concatenate([np.arange(one.start, one.stop) for one in self._changes])
        self._changes = []
        staged = self._device.staging(2, len(where), dtype=torch.int64)
        staged.numpy()[:] = where, self._host_words[where]
        indices, values = staged.to(self.words.device, non_blocking=True)
        self.words.index_copy_(0, indices, values.int())

    def _note(self, first: int, count: int) -> None:
        self._changes.append(range(first, first + count))

    def _tables(self, words: Any, num_rows: int) -> list[Any]:
        return [
            words[: self._pages_at].reshape(num_rows, -1),
            words[self._pages_at : self._rules_at].reshape(self.page_tables.shape),
            words[self._rules_at : -1].reshape(num_rows, -1),
        ]
