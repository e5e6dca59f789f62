"""The cache's pages: reference-counted, and named by their content once computed."""

import hashlib
import struct
from collections import OrderedDict
from collections.abc import Sequence


def root_name(salt: str) -> bytes:
    return hashlib.blake2b(salt.encode(), digest_size=16, person=b"salt").digest()


def page_name(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a page by its tokens and all before them, the same way in every process."""
    packed = struct.pack(f"<{len(tokens)}i", *tokens)
    return hashlib.blake2b(parent + packed, digest_size=16).digest()


class PagePool:
    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._num_holders = [0] * num_pages
        # A stack, so that memory already touched is used again before new memory is.
        self._blank = list(reversed(range(num_pages)))
        # Named pages that nobody holds, least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_named: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}

    @property
    def num_free_pages(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        """A page for one writer. There must be a free one."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_named[self._name_of.pop(page)]
        self._num_holders[page] = 1
        return page

    def publish(self, page: int, name: bytes) -> None:
        """Offer a full, computed page to others. Of two with one content, the first stays."""
        if name not in self._page_named:
            self._page_named[name] = page
            self._name_of[page] = name

    def share(self, name: bytes) -> int | None:
        """Hold the page of that name, for reading, if there is one."""
        page = self._page_named.get(name)
        if page is not None:
            self._idle.pop(page, None)
            self._num_holders[page] += 1
        return page

    def hold(self, pages: Sequence[int]) -> None:
        """Share pages that are in use, named or not."""
        for page in pages:
            self._num_holders[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: it is evicted first, and is useless without those before it.
        for page in reversed(pages):
            self._num_holders[page] -= 1
            if self._num_holders[page] > 0:
                continue
            if page in self._name_of:
                self._idle[page] = None
            else:
                self._blank.append(page)
