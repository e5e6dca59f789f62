"""The KV cache: which pages each sequence holds, and where a prefix is looked up."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tokenlift.config.cache_layout import CacheLayout
from tokenlift.engine.kv_cache.groups import Group, StateGroup, new_group
from tokenlift.engine.sequence import Batch, PageTable, Sequence
from tokenlift.protocol.scheduling import CacheLoad


class PageCopy(NamedTuple):
    """A copy that the worker must make."""

    group: int
    source: int
    target: int


class KVCache:
    """A sequence has a page table in each group. The worker holds the pages' contents."""

    def __init__(self, layout: CacheLayout, num_pages: int, caches_prefixes: bool) -> None:
        pools = zip(layout.pool_sizes(num_pages), layout.groups, strict=True)
        self.groups = [new_group(size, group, layout) for size, group in pools]
        self.page_size = layout.page_size
        self.caches_prefixes = caches_prefixes
        # The draft model has KV tensors of its own, and uses the page tables of group 0. These are
        # the pages that it has filled.
        self._draft_hashes: dict[int, bytes] = {}
        # Its recurrent layers have the last group, which is left out of all that the target does.
        self._own_groups, self._draft_states = self.groups, None
        if isinstance(last := self.groups[-1], StateGroup) and layout.groups[-1].is_for_draft:
            self._own_groups, self._draft_states = self.groups[:-1], last
        self._states = [
            (index, group)
            for index, group in enumerate(self._own_groups)
            if isinstance(group, StateGroup)
        ]

    def admit(self, sequence: Sequence, num_others: int) -> bool:
        """Gives a new sequence its cached prefix, and pages for the rest of its tokens.

        It gets none unless each pool is left with spare pages for `num_others` sequences.
        """
        sequence.tables = [PageTable() for _ in self.groups]
        self.reuse_prefix(sequence)
        length = len(sequence.tokens)
        for group, table in self._tables(sequence):
            if len(group.missing(table, sequence, length)) > group.num_available(num_others):
                self.free(sequence)
                return False
        self.grow(sequence, length)
        return True

    def grow(self, sequence: Sequence, num_tokens: int, num_others: int = 0) -> None:
        """Adds pages for the first `num_tokens`, but leaves spare ones for `num_others`."""
        for group, table in self._tables(sequence):
            group.grow(table, sequence, num_tokens, num_others)
        self._note_new_pages(sequence)

    def place_states(self, sequence: Sequence, count: int, num_others: int) -> None:
        """Before a chunk of `count` prefill tokens: settles which of its states are stored."""
        end = sequence.num_launched + count
        for index, group in self._states:
            group.end_chunk(table := sequence.tables[index], end)
            if self.caches_prefixes:
                group.add_checkpoints(table, sequence, end, num_others)
            self._note_new_pages(sequence)

    def is_state_coming(self, sequence: Sequence, batch: Batch) -> bool:
        """Whether the sequence lacks only a state's page, and this step will free one."""
        size = self.page_size
        lacking = (
            g for g, t in self._tables(sequence) if len(t.pages) * size <= sequence.num_launched
        )
        return all(isinstance(group, StateGroup) for group in lacking) and any(
            chunk.start % size == 0 for chunk in batch
        )

    def reuse_prefix(self, sequence: Sequence) -> None:
        """The prefix lookup: skips the sequence ahead over pages that others have computed."""
        if not self.caches_prefixes or sequence.is_in_flight:
            return
        begin, end = sequence.num_computed // self.page_size, sequence.num_reusable_pages
        if self._states and end > begin:
            end = self.groups[0].longest_hit(sequence, begin, end)
            for index, _ in self._states:  # the state there may be gone, and is then worth keeping
                sequence.tables[index].num_common = end
        # A shorter hit in one group moves the window that another needs, so repeat until all agree.
        while end > begin:
            before = end
            for group in self._own_groups:
                end = group.longest_hit(sequence, begin, end)
            if end == before:
                break
        if end > begin:
            for group, table in self._tables(sequence):
                group.take_hit(table, sequence, begin, end)
            sequence.skip_to(end * self.page_size)
            self._note_new_pages(sequence)

    def commit(self, sequence: Sequence, start: int) -> None:
        """After a step from `start`: publishes the pages that it filled, and slides the windows.

        The sequence has already rolled back rejected drafts. Their slots are simply written again.
        """
        filled = range(start // self.page_size, sequence.num_computed // self.page_size)
        for group, table in self._tables(sequence):
            if filled and self.caches_prefixes:
                group.publish(table, sequence, filled)
            if group.window:
                group.slide(table, sequence.num_computed)

    def fork(self, parent: Sequence, child: Sequence) -> list[PageCopy] | None:
        """The child shares the parent's full pages, and copies the last. None if a pool is full."""
        if not all(group.pool.num_free_pages for group in self._own_groups):
            return None
        (num_full, num_left), copies = divmod(parent.num_computed, self.page_size), []
        child.tables = [PageTable() for _ in self.groups]
        for index, (group, table) in enumerate(self._tables(parent)):
            group.pool.hold(table.pages[table.num_freed : num_full])
            pages = [*table.pages[:num_full], group.pool.allocate()]
            child.tables[index] = PageTable(pages, table.num_freed)
            if num_left:
                copies.append(PageCopy(index, table.pages[num_full], pages[num_full]))
        child.inherit(parent)
        self._note_new_pages(child)
        return copies

    def free(self, sequence: Sequence) -> None:
        """The sequence must then be computed again. Its published pages stay until evicted."""
        for group, table in zip(self.groups, sequence.tables, strict=False):  # it may have none
            group.pool.release(table.pages[table.num_freed :])
        sequence.tables, sequence.num_slots = [], 0
        sequence.num_computed = sequence.num_launched = sequence.num_draft_computed = 0

    def touch_ahead(self, num_tokens: int) -> PageCopy | None:
        """A copy that gives memory to a free page, among those that the next tokens would take.

        A free page may hold anything. States are left out, since a prompt stores few of them.
        """
        for index, group in enumerate(self._own_groups):
            if not isinstance(group, StateGroup):
                count = math.ceil(min(num_tokens, group.max_held_tokens) / self.page_size)
                if (page := group.pool.touch_next(count)) is not None:
                    return PageCopy(index, 0, page)
        return None

    def load(self, waiting_lengths: Iterable[int]) -> tuple[CacheLoad, ...]:
        """What each pool has free, once sequences of these lengths have been admitted."""
        size, lengths, loads = self.page_size, list(waiting_lengths), []
        for group in self._own_groups:
            most, pool = group.max_held_tokens, group.pool
            num_wanted = sum(math.ceil(min(length, most) / size) for length in lengths)
            loads.append(
                CacheLoad(pool.num_pages * size, (pool.num_free_pages - num_wanted) * size, most)
            )
        return tuple(loads)

    def reuse_draft_prefix(self, sequence: Sequence) -> None:
        """Skips the draft model ahead over shared pages that it has filled for another sequence."""
        if self._draft_states:  # they are its own for each sequence
            return
        pages, size = sequence.tables[0].pages, self.page_size
        for index in range(sequence.num_draft_computed // size, sequence.num_reusable_pages):
            if self._draft_hashes.get(pages[index]) != sequence.prefix_hash(index):
                return
            sequence.num_draft_computed = (index + 1) * size

    def reserve_draft_states(self, sequence: Sequence, end: int) -> bool:
        """Gets a recurrent draft model the pages to compute up to `end`. False if it can't."""
        if not (group := self._draft_states):
            return True
        table, sequence.has_unsent_pages = sequence.tables[-1], True
        group.slide(table, min(sequence.num_draft_computed, sequence.num_computed))
        if len(group.missing(table, sequence, end)) > group.pool.num_free_pages:
            return False
        group.grow(table, sequence, end, 0)
        group.end_chunk(table, end)
        return True

    def forget_draft_pages(self, sequence: Sequence, start: int, end: int) -> None:
        """The draft model is about to write these positions, and may be abandoned half way."""
        for page in sequence.tables[0].pages[start // self.page_size : -(-end // self.page_size)]:
            self._draft_hashes.pop(page, None)

    def publish_draft_pages(self, sequence: Sequence, start: int, end: int) -> None:
        for index in range(
            start // self.page_size, min(end, len(sequence.tokens)) // self.page_size
        ):
            self._draft_hashes[sequence.tables[0].pages[index]] = sequence.prefix_hash(index)

    def _tables(self, sequence: Sequence) -> Iterator[tuple[Group, PageTable]]:
        return zip(self._own_groups, sequence.tables, strict=False)

    def _note_new_pages(self, sequence: Sequence) -> None:
        num_pages = min(len(table.pages) for _, table in self._tables(sequence))
        sequence.num_slots = num_pages * self.page_size
        sequence.has_unsent_pages = True
