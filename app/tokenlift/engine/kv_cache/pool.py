"""A pool of KV pages: reference-counted, and found by their prefix hash once computed."""

from collections import OrderedDict
from collections.abc import Sequence

from tokenlift_kernels.shapes import NO_PAGE


class PagePool:
    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._ref_counts = [0] * num_pages
        # A stack, so that memory already touched is used again before new memory is.
        self._unused = list(reversed(range(num_pages)))
        self._num_touched = 0  # the pages from this one on are the bottom of that stack
        # Cached pages that no request holds, least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._was_hit = [False] * num_pages

    @property
    def num_free_pages(self) -> int:
        return len(self._unused) + len(self._evictable)

    def __contains__(self, prefix_hash: bytes) -> bool:
        return prefix_hash in self._page_of

    def has_had_hit(self, prefix_hash: bytes) -> bool:
        return prefix_hash in self and self._was_hit[self._page_of[prefix_hash]]

    def allocate(self) -> int:
        """A page for one writer. There must be a free one."""
        if self._unused:
            page = self._unused.pop()
            self._num_touched = max(self._num_touched, page + 1)
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
        self._ref_counts[page], self._was_hit[page] = 1, False
        return page

    def touch_next(self, count: int) -> int | None:
        """One of the next `count` pages to be allocated that is still untouched, if any is."""
        num_untouched = self.num_pages - self._num_touched
        if not num_untouched or len(self._unused) - num_untouched >= count:
            return None
        self._num_touched += 1
        return self._num_touched - 1

    def publish(self, page: int, prefix_hash: bytes) -> None:
        """Offer a full, computed page to others. Of two with one content, one in use stays.

        An idle twin may be about to be evicted, and the content would then be computed once more.
        """
        if (twin := self._page_of.get(prefix_hash)) is not None:
            if twin not in self._evictable:
                return
            self.unpublish(prefix_hash)
        self._page_of[prefix_hash] = page
        self._hash_of[page] = prefix_hash

    def unpublish(self, prefix_hash: bytes) -> None:
        """Drops the page with that hash from the cache, if it is still there."""
        if (page := self._page_of.pop(prefix_hash, None)) is not None:
            del self._hash_of[page]
            if page in self._evictable:
                del self._evictable[page]
                self._unused.append(page)

    def share(self, prefix_hash: bytes) -> int:
        """Hold the page with that hash, for reading. It must be in the pool."""
        page = self._page_of[prefix_hash]
        self._evictable.pop(page, None)
        self._was_hit[page] = True
        self._ref_counts[page] += 1
        return page

    def hold(self, pages: Sequence[int]) -> None:
        """Share pages that are in use, published or not."""
        for page in pages:
            self._ref_counts[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: it is evicted first, and is useless without those before it.
        for page in reversed(pages):
            if page == NO_PAGE:
                continue
            self._ref_counts[page] -= 1
            if self._ref_counts[page] > 0:
                continue
            if page in self._hash_of:
                self._evictable[page] = None
            else:
                self._unused.append(page)
