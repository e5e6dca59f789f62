"""A well-behaved client, beside those that a test makes misbehave."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tests.client import joined

BYSTANDER = {"seed": 7, "max_tokens": 300, "ignore_eos": True, "stream": True}


class Bystander:
    """Streams the same seeded request again and again, and minds any change."""

    def __init__(self, server):
        self._server, self._leaving = server, threading.Event()
        self._expected = joined(server.complete(**BYSTANDER).chunks)

    def __enter__(self):
        self._pool = ThreadPoolExecutor(1)
        self._watching = self._pool.submit(self._watch)

    def __exit__(self, *exception):
        self._leaving.set()
        self._watching.result()
        self._pool.shutdown()

    def _watch(self):
        while True:
            assert joined(self._server.complete(**BYSTANDER).chunks) == self._expected
            if self._leaving.is_set():
                return
