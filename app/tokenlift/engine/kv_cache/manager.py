"""The KV cache: which pages each sequence holds, and where a prefix is looked up."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from tokenlift.config.cache_layout import CacheLayout
from tokenlift.engine.kv_cache.pool import PagePool
from tokenlift.engine.sequence import PageTable, Sequence
from tokenlift.protocol.scheduling import CacheLoad


class PageCopy(NamedTuple):
    """A copy that the worker must make."""

    group: int
    source: int
    target: int


class Group:
    """The pool of the layers that see equally far back, and the rules for their page tables."""

    def __init__(self, num_pages: int, window: int, layout: CacheLayout) -> None:
        self.pool = PagePool(num_pages)
        self.window = window
        self._page_size = layout.page_size
        self._max_step_tokens = layout.max_step_tokens

    def first_page_seen(self, position: int) -> int:
        """The index of the first page that a token at this position attends to."""
        return max(0, position + 1 - self.window) // self._page_size if self.window else 0

    def num_missing(self, table: PageTable, sequence: Sequence, num_tokens: int) -> int:
        """The pages to add for the sequence's first `num_tokens`.

        A windowed group holds at most a window and a step's tokens, and slides on during prefill.
        """
        if self.window:
            ahead = max(self.window, sequence.num_launched) + self._max_step_tokens
            num_tokens = min(num_tokens, ahead)
        return max(0, -(-num_tokens // self._page_size) - len(table.pages))

    @property
    def max_held_tokens(self) -> float:
        return self.window + self._max_step_tokens if self.window else math.inf

    def longest_hit(self, sequence: Sequence, begin: int, end: int) -> int:
        """The most pages, from `begin` to `end`, that the sequence can skip in this group.

        It has computed those before `begin` itself. A windowed group needs only the pages that the
        next token would see, so it looks from the end.
        """
        if not self.window:
            misses = (i for i in range(begin, end) if sequence.prefix_hash(i) not in self.pool)
            return next(misses, end)
        index = end - 1
        while index >= max(begin, self.first_page_seen(end * self._page_size)):
            if sequence.prefix_hash(index) not in self.pool:
                end = index
            index -= 1
        return end

    def take_hit(self, table: PageTable, sequence: Sequence, begin: int, end: int) -> None:
        """Puts cached pages in place of the table's own."""
        self.slide(table, end * self._page_size)
        begin = max(begin, table.num_freed)
        shared = [self.pool.share(sequence.prefix_hash(index)) for index in range(begin, end)]
        self.pool.release(table.pages[begin:end])
        table.pages[begin:end] = shared
        table.num_sent = min(table.num_sent, begin)

    def slide(self, table: PageTable, position: int) -> None:
        """Frees the pages that no token from this position on attends to."""
        if (first := self.first_page_seen(position)) > table.num_freed:
            self.pool.release(table.pages[table.num_freed : first])
            table.pages[table.num_freed : first] = [-1] * (first - table.num_freed)
            table.num_freed = first


class KVCache:
    """A sequence has a page table in each group. The worker holds the pages' contents."""

    def __init__(self, layout: CacheLayout, num_pages: int, caches_prefixes: bool) -> None:
        pools = zip(layout.pool_sizes(num_pages), layout.groups, strict=True)
        self.groups = [Group(size, group.window, layout) for size, group in pools]
        self.page_size = layout.page_size
        self.caches_prefixes = caches_prefixes
        # The draft model has KV tensors of its own, and uses the page tables of group 0. These are
        # the pages that it has filled.
        self._draft_hashes: dict[int, bytes] = {}

    def admit(self, sequence: Sequence, num_spare: int) -> bool:
        """Gives a new sequence its cached prefix, and pages for the rest of its tokens.

        It gets none unless each pool is left with `num_spare` free pages.
        """
        sequence.tables = [PageTable() for _ in self.groups]
        self.reuse_prefix(sequence)
        length = len(sequence.tokens)
        for group, table in zip(self.groups, sequence.tables, strict=True):
            if group.num_missing(table, sequence, length) + num_spare > group.pool.num_free_pages:
                self.free(sequence)
                return False
        self.grow(sequence, length)
        return True

    def grow(self, sequence: Sequence, num_tokens: int, num_spare: int = 0) -> None:
        """Adds pages for the first `num_tokens`, as far as each pool has more than `num_spare`."""
        for group, table in zip(self.groups, sequence.tables, strict=True):
            num_missing = group.num_missing(table, sequence, num_tokens)
            count = min(num_missing, group.pool.num_free_pages - num_spare)
            table.pages += [group.pool.allocate() for _ in range(count)]
        self._note_new_pages(sequence)

    def reuse_prefix(self, sequence: Sequence) -> None:
        """The prefix lookup: skips the sequence ahead over pages that others have computed."""
        if not self.caches_prefixes or sequence.is_in_flight:
            return
        begin, end = sequence.num_computed // self.page_size, sequence.num_reusable_pages
        # A shorter hit in one group moves the window that another needs, so repeat until all agree.
        while end > begin:
            before = end
            for group in self.groups:
                end = group.longest_hit(sequence, begin, end)
            if end == before:
                break
        if end > begin:
            for group, table in zip(self.groups, sequence.tables, strict=True):
                group.take_hit(table, sequence, begin, end)
            sequence.skip_to(end * self.page_size)
            self._note_new_pages(sequence)

    def commit(self, sequence: Sequence, start: int) -> None:
        """After a step from `start`: publishes the pages that it filled, and slides the windows.

        The sequence has already rolled back rejected drafts. Their slots are simply written again.
        """
        filled = range(start // self.page_size, sequence.num_computed // self.page_size)
        for group, table in zip(self.groups, sequence.tables, strict=True):
            if filled and self.caches_prefixes:
                for index in filled:
                    group.pool.publish(table.pages[index], sequence.prefix_hash(index))
            if group.window:
                group.slide(table, sequence.num_computed)

    def fork(self, parent: Sequence, child: Sequence) -> list[PageCopy] | None:
        """The child shares the parent's full pages, and copies the last. None if a pool is full."""
        if not all(group.pool.num_free_pages for group in self.groups):
            return None
        (num_full, num_left), copies = divmod(parent.num_computed, self.page_size), []
        for index, (group, table) in enumerate(zip(self.groups, parent.tables, strict=True)):
            group.pool.hold(table.pages[table.num_freed : num_full])
            pages = [*table.pages[:num_full], group.pool.allocate()]
            child.tables.append(PageTable(pages, table.num_freed))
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

    def load(self, waiting_lengths: Iterable[int]) -> tuple[CacheLoad, ...]:
        """What each pool has free, once sequences of these lengths have been admitted."""
        size, lengths, loads = self.page_size, list(waiting_lengths), []
        for group in self.groups:
            most, pool = group.max_held_tokens, group.pool
            num_wanted = sum(math.ceil(min(length, most) / size) for length in lengths)
            loads.append(
                CacheLoad(pool.num_pages * size, (pool.num_free_pages - num_wanted) * size, most)
            )
        return tuple(loads)

    def reuse_draft_prefix(self, sequence: Sequence) -> None:
        """Skips the draft model ahead over shared pages that it has filled for another sequence."""
        pages, size = sequence.tables[0].pages, self.page_size
        for index in range(sequence.num_draft_computed // size, sequence.num_reusable_pages):
            if self._draft_hashes.get(pages[index]) != sequence.prefix_hash(index):
                return
            sequence.num_draft_computed = (index + 1) * size

    def forget_draft_pages(self, sequence: Sequence, start: int, end: int) -> None:
        """The draft model is about to write these positions, and may be abandoned half way."""
        for page in sequence.tables[0].pages[start // self.page_size : -(-end // self.page_size)]:
            self._draft_hashes.pop(page, None)

    def publish_draft_pages(self, sequence: Sequence, start: int, end: int) -> None:
        for index in range(
            start // self.page_size, min(end, len(sequence.tokens)) // self.page_size
        ):
            self._draft_hashes[sequence.tables[0].pages[index]] = sequence.prefix_hash(index)

    def _note_new_pages(self, sequence: Sequence) -> None:
        sequence.num_slots = min(len(table.pages) for table in sequence.tables) * self.page_size
        sequence.has_unsent_pages = True
