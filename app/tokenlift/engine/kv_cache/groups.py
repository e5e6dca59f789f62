"""The groups of the KV cache. Each has a pool of pages, and rules for a sequence's page table."""

import math

from tokenlift.config.cache_layout import CacheGroup, CacheLayout
from tokenlift.engine.kv_cache.pool import PagePool
from tokenlift.engine.sequence import PageTable, Sequence
from tokenlift_kernels.shapes import NO_PAGE

# A chat template may rewrite this many of a prompt's last tokens when the conversation goes on, as
# when it drops the tag that opened the reply's thinking.
_REWRITTEN_TOKENS = 8
_REQUESTS_PER_SPARE_STATE = 8


class Group:
    """The attention layers that see equally far back."""

    def __init__(self, num_pages: int, window: int, layout: CacheLayout) -> None:
        self.pool = PagePool(num_pages)
        self.window = window
        self._page_size = layout.page_size
        self._max_step_tokens = layout.max_step_tokens

    @property
    def max_held_tokens(self) -> float:
        return self.window + self._max_step_tokens if self.window else math.inf

    def first_page_seen(self, position: int) -> int:
        """The index of the first page that a token at this position attends to."""
        return max(0, position + 1 - self.window) // self._page_size if self.window else 0

    def num_available(self, num_others: int) -> int:
        """The free pages, less a spare one for each of that many other sequences."""
        return self.pool.num_free_pages - num_others

    def missing(self, table: PageTable, sequence: Sequence, num_tokens: int) -> range:
        """The indices at which the table needs new pages, for the sequence's first `num_tokens`.

        A windowed group holds at most a window and a step's tokens, and slides on during prefill.
        """
        if self.window:
            ahead = max(self.window, sequence.num_launched) + self._max_step_tokens
            num_tokens = min(num_tokens, ahead)
        return range(len(table.pages), -(-num_tokens // self._page_size))

    def grow(self, table: PageTable, sequence: Sequence, num_tokens: int, num_others: int) -> None:
        """Adds the missing pages, as far as they are available."""
        indices = self.missing(table, sequence, num_tokens)
        if indices := indices[: max(0, self.num_available(num_others))]:
            table.pages += [NO_PAGE] * (indices.start - len(table.pages))
            table.pages += [self.pool.allocate() for _ in indices]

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

    def publish(self, table: PageTable, sequence: Sequence, filled: range) -> None:
        for index in filled:
            self.pool.publish(table.pages[index], sequence.prefix_hash(index))

    def slide(self, table: PageTable, position: int) -> None:
        """Frees the pages that no token from this position on attends to."""
        if (first := self.first_page_seen(position)) > table.num_freed:
            self.pool.release(table.pages[table.num_freed : first])
            table.pages[table.num_freed : first] = [NO_PAGE] * (first - table.num_freed)
            table.num_freed = first


class StateGroup(Group):
    """The recurrent layers. A token needs only the page of the token before it.

    That is a window of two tokens. But each page holds a whole state, as large as the keys of
    thousands of tokens. So a prompt gets pages only where a chunk ends and where a later request is
    likely to resume. The table has NO_PAGE for the others, and always ends with a real page.
    """

    @property
    def max_held_tokens(self) -> float:
        return self._page_size

    def num_available(self, num_others: int) -> int:
        """A sequence needs a second page only for the step in which it enters one."""
        return self.pool.num_free_pages - math.ceil(num_others / _REQUESTS_PER_SPARE_STATE)

    def missing(self, table: PageTable, sequence: Sequence, num_tokens: int) -> range:
        """One page serves any chunk of known tokens, since `end_chunk` can move it.

        Computing can roll back as far as the last known token, so from there all pages are real.
        """
        if (end := -(-num_tokens // self._page_size)) <= len(table.pages):
            return range(0)
        first = max(len(table.pages), (len(sequence.tokens) - 2) // self._page_size)
        return range(first, max(first + 1, end))

    def end_chunk(self, table: PageTable, end: int) -> None:
        """Gives a chunk that ends early a page for its state: the table's last one."""
        if table.pages[last := (end - 1) // self._page_size] == NO_PAGE:
            table.pages[last] = table.pages.pop()
            self.pool.release(table.pages[last + 1 :])
            del table.pages[last + 1 :]
            table.num_sent = min(table.num_sent, last)

    def add_checkpoints(
        self, table: PageTable, sequence: Sequence, end: int, num_others: int
    ) -> None:
        """Adds what pages are available for the next chunk's checkpoints and its last full page.

        The second lets a request that waits for this prefix follow from chunk to chunk.
        """
        filled = range(sequence.num_launched // self._page_size, end // self._page_size)
        for index in (*self._checkpoints(table, sequence), filled.stop - 1):
            is_wanted = index in filled and table.pages[index] == NO_PAGE
            if is_wanted and self.num_available(num_others) > 0:
                table.pages[index] = self.pool.allocate()
                table.num_sent = min(table.num_sent, index)

    def publish(self, table: PageTable, sequence: Sequence, filled: range) -> None:
        """Beside its checkpoints, a sequence leaves in the cache only its latest full page, and any
        that has had a hit.
        """
        checkpoints = self._checkpoints(table, sequence)
        for index in filled:
            page, prefix_hash = table.pages[index], sequence.prefix_hash(index)
            if page == NO_PAGE:
                continue
            if index not in checkpoints and prefix_hash not in self.pool:
                if not self.pool.has_had_hit(table.latest_hash):
                    self.pool.unpublish(table.latest_hash)
                table.latest_hash = prefix_hash
            self.pool.publish(page, prefix_hash)

    def _checkpoints(self, table: PageTable, sequence: Sequence) -> tuple[int, ...]:
        """The pages after which the same prompt, its next turn, or a sibling of it would resume."""
        length, size = len(sequence.request.prompt), self._page_size
        ends = (length - 1) // size, (length - _REWRITTEN_TOKENS) // size, table.num_common
        return tuple(end - 1 for end in ends)


def new_group(num_pages: int, group: CacheGroup, layout: CacheLayout) -> Group:
    return (StateGroup if group.bytes_per_state else Group)(num_pages, group.window, layout)
