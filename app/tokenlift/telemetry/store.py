"""How the counts of many processes add up to one total, which outlives each of them.

Each process makes snapshots of its own counts. The Scheduler and each Ingress keep a store with the
latest snapshot of every process, living or dead, and send each other the ones that the other lacks.
A snapshot only grows and the higher version wins, so nothing counts twice and any one store can be
lost.
"""

import secrets
import time
from collections.abc import Iterable, Mapping

from tokenlift.protocol.metrics import MetricsSnapshot, SampleKey
from tokenlift.telemetry.counts import Counts

_CLOSED_AFTER_S = 600.0  # a snapshot that stays the same for this long is never changed again
_ARCHIVE = "archive"
_ARCHIVED_AFTER_S = 6 * _CLOSED_AFTER_S
_MAX_ARCHIVED_SOURCES = 1000  # remembered, since a store that lags may still offer their snapshots


class Snapshotter:
    """Makes snapshots of one process's counts, which another thread may be adding to."""

    def __init__(self, counts: Counts, model: str) -> None:
        self._counts, self._model = counts, model
        self._seen: dict[SampleKey, float] = {}
        self._closed, self._changed_at, self._snapshot = self._seen, 0.0, self._empty()

    def snapshot(self, now: float) -> MetricsSnapshot:
        """Call this every few seconds at least.

        After a long quiet time, counting goes on under a new source. The old one can then be
        archived, whether or not its process is still alive.
        """
        if (samples := dict(self._counts.samples)) != self._seen:
            self._seen, self._changed_at = samples, now
            version = self._snapshot.version + 1
            self._snapshot = self._snapshot._replace(
                version=version, samples=_increase(self._closed, samples)
            )
        elif self._snapshot.version and now - self._changed_at > _CLOSED_AFTER_S:
            self._closed, self._snapshot = self._seen, self._empty()
        return self._snapshot

    def _empty(self) -> MetricsSnapshot:
        return MetricsSnapshot(secrets.token_hex(8), self._model, time.time(), 0, {})


class MetricsStore:
    def __init__(self, model: str) -> None:
        self.total = Counts()
        self.num_changes = 0
        self._model = model
        self._opened_at = time.time()
        self._snapshots = {_ARCHIVE: MetricsSnapshot(_ARCHIVE, model, 0.0, 0, {})}
        self._changed_at: dict[str, float] = {}
        self._delta = Counts()

    def versions(self) -> dict[str, int]:
        return {source: snapshot.version for source, snapshot in self._snapshots.items()}

    def newer_than(self, versions: Mapping[str, int]) -> list[MetricsSnapshot]:
        return [
            snapshot
            for snapshot in self._snapshots.values()
            if snapshot.version > versions.get(snapshot.source, 0)
        ]

    def merge(self, snapshots: Iterable[MetricsSnapshot], now: float) -> None:
        for snapshot in snapshots:
            known = self._snapshots.get(snapshot.source)
            if snapshot.model != self._model or snapshot.version <= (known.version if known else 0):
                continue
            if snapshot.source == _ARCHIVE:
                self._adopt_archive(snapshot)
            elif known or snapshot.source not in self._snapshots[_ARCHIVE].archived:
                gain = _increase(known.samples if known else {}, snapshot.samples)
                self.total.update(gain)
                # What a source counted before this store existed is no recent activity.
                if known or snapshot.begun_at >= self._opened_at:
                    self._delta.update(gain)
                self._snapshots[snapshot.source], self._changed_at[snapshot.source] = snapshot, now
            self.num_changes += 1

    def take_delta(self) -> Mapping[SampleKey, float]:
        """What has been counted since the last call."""
        delta, self._delta = self._delta, Counts()
        return delta.samples

    def archive(self, now: float) -> None:
        """Folds long-closed snapshots into one, so they don't pile up. The Scheduler calls it."""
        if closed := [s for s, at in self._changed_at.items() if now - at > _ARCHIVED_AFTER_S]:
            old = self._snapshots[_ARCHIVE]
            samples = dict(_sum_of([old, *(self._snapshots[source] for source in closed)]).samples)
            archived = (*old.archived[-_MAX_ARCHIVED_SOURCES:], *closed)
            self._adopt_archive(
                old._replace(version=old.version + 1, samples=samples, archived=archived)
            )

    def _adopt_archive(self, archive: MetricsSnapshot) -> None:
        self._snapshots[_ARCHIVE] = archive
        for source in archive.archived:
            self._snapshots.pop(source, None)
            self._changed_at.pop(source, None)
        self.total = _sum_of(self._snapshots.values())


def _increase(
    before: Mapping[SampleKey, float], after: Mapping[SampleKey, float]
) -> dict[SampleKey, float]:
    return {c: value - before.get(c, 0) for c, value in after.items() if value != before.get(c)}


def _sum_of(snapshots: Iterable[MetricsSnapshot]) -> Counts:
    total = Counts()
    for snapshot in snapshots:
        total.update(snapshot.samples)
    return total
