"""Finds the waiting requests that are due, without looking at the others."""

import heapq


class Deadlines:
    def __init__(self) -> None:
        self._due_at: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []  # with some that were moved or discarded

    def set(self, request_id: str, due_at: float) -> None:
        self._due_at[request_id] = due_at
        heapq.heappush(self._heap, (due_at, request_id))
        if len(self._heap) > 4 * len(self._due_at):
            self._heap = sorted((at, name) for name, at in self._due_at.items())

    def discard(self, request_id: str) -> None:
        self._due_at.pop(request_id, None)

    def pop_due(self, now: float) -> list[str]:
        due = []
        while self._heap and self._heap[0][0] <= now:
            due_at, request_id = heapq.heappop(self._heap)
            if self._due_at.get(request_id) == due_at:
                del self._due_at[request_id]
                due.append(request_id)
        return due
