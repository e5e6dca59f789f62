"""Reads /metrics with Prometheus's own parser."""

import bisect
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families


class Metrics:
    def __init__(self, server, key=None):
        answer = server.call("/metrics", headers={"x-api-key": key} if key else {})
        assert answer.status == 200, answer.text
        self.text = answer.text
        self.samples = [s for one in text_string_to_metric_families(self.text) for s in one.samples]

    def __call__(self, name, **labels):
        """The sum over all other labels."""
        return sum(sample.value for sample in self._select(name, labels))

    def bucket_of(self, name, share, value):
        """The places, among the buckets, of the server's percentile and of a value."""
        counts = Counter()
        for sample in self._select(f"{name}_bucket", {}):
            counts[float(sample.labels["le"])] += sample.value
        edges = sorted(counts)
        place = bisect.bisect_left([counts[edge] for edge in edges], share * counts[edges[-1]])
        return place, bisect.bisect_left(edges, value)

    def _select(self, name, labels):
        name = f"tokenlift_{name}"
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
