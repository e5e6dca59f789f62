"""The latest page of every process, living or dead.

The Scheduler and each Ingress keep a copy, and pass each other the pages that one lacks. A page
only grows and the higher version wins, so nothing counts twice and any one copy can be lost.
"""

import time
from collections.abc import Iterable, Mapping

from tokenlift.protocol.metrics import Cell, MetricsSnapshot
from tokenlift.telemetry.counts import QUIET_S, Counts, growth

_ARCHIVE = "archive"
_ARCHIVED_AFTER_S = 6 * QUIET_S
_NUM_REMEMBERED = 1000  # archived sources, of which a copy that lags may still offer a page


class Book:
    def __init__(self, model: str) -> None:
        self.total = Counts()
        self.num_changes = 0
        self._model = model
        self._opened_at = time.time()
        self._pages = {_ARCHIVE: MetricsSnapshot(_ARCHIVE, model, 0.0, 0, {})}
        self._changed_at: dict[str, float] = {}
        self._news = Counts()

    def versions(self) -> dict[str, int]:
        return {source: page.version for source, page in self._pages.items()}

    def newer_than(self, versions: Mapping[str, int]) -> list[MetricsSnapshot]:
        return [
            page for page in self._pages.values() if page.version > versions.get(page.source, 0)
        ]

    def merge(self, pages: Iterable[MetricsSnapshot], now: float) -> None:
        for page in pages:
            known = self._pages.get(page.source)
            if page.model != self._model or page.version <= (known.version if known else 0):
                continue
            if page.source == _ARCHIVE:
                self._adopt_archive(page)
            elif known or page.source not in self._pages[_ARCHIVE].archived:
                gain = growth(known.cells if known else {}, page.cells)
                self.total.update(gain)
                if known or page.begun_at >= self._opened_at:  # or it is the past
                    self._news.update(gain)
                self._pages[page.source], self._changed_at[page.source] = page, now
            self.num_changes += 1

    def take_news(self) -> Mapping[Cell, float]:
        """What has been counted since the last call."""
        news, self._news = self._news, Counts()
        return news.cells

    def archive(self, now: float) -> None:
        """Adds up the pages that have long been closed. Only the Scheduler does this."""
        if closed := [s for s, at in self._changed_at.items() if now - at > _ARCHIVED_AFTER_S]:
            old = self._pages[_ARCHIVE]
            cells = dict(_sum_of([old, *(self._pages[source] for source in closed)]).cells)
            archived = (*old.archived[-_NUM_REMEMBERED:], *closed)
            self._adopt_archive(
                old._replace(version=old.version + 1, cells=cells, archived=archived)
            )

    def _adopt_archive(self, archive: MetricsSnapshot) -> None:
        self._pages[_ARCHIVE] = archive
        for source in archive.archived:
            self._pages.pop(source, None)
            self._changed_at.pop(source, None)
        self.total = _sum_of(self._pages.values())


def _sum_of(pages: Iterable[MetricsSnapshot]) -> Counts:
    total = Counts()
    for page in pages:
        total.update(page.cells)
    return total
