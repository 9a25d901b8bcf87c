"""What /metrics tells Prometheus."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tilefuse._generator import GeneratorStatistics

_SECONDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        shared = {"namespace": "tilefuse", "registry": self.registry}
        self.responses = Counter("http_responses", "Responses, by their status", ["status"], **shared)
        self.requests_open = Gauge("requests_open", "Requests that count towards --max-requests", **shared)
        self.first_token = Histogram(
            "time_to_first_token_seconds", "From the queue to a token", buckets=_SECONDS, **shared
        )
        self.embedding_batch = Histogram(
            "embedding_batch_inputs", "Inputs in one run", buckets=(1, 2, 4, 8, 16, 32, 64), **shared
        )

    def watch_generator(self, statistics: Callable[[], GeneratorStatistics]) -> None:
        self.registry.register(_GeneratorCollector(statistics))


class _GeneratorCollector:
    def __init__(self, statistics: Callable[[], GeneratorStatistics]) -> None:
        self._statistics = statistics

    def collect(self) -> Iterator[Metric]:
        now = self._statistics()
        gauges = [
            ("requests_running", "Sequences that are being generated", now.running),
            ("requests_waiting", "Sequences that wait for room", now.waiting),
            ("kv_cache_usage_ratio", "The share of blocks in use", now.blocks_in_use / max(now.blocks, 1)),
            ("kv_blocks", "Blocks in the pool", now.blocks),
            ("kv_blocks_in_use", "Blocks that sequences hold", now.blocks_in_use),
        ]
        counters = [
            ("steps", "Runs of the model", now.steps),
            ("prompt_tokens", "Tokens of prompts that were computed", now.prompt_tokens),
            ("cached_tokens", "Tokens of prompts that were found in the cache", now.cached_tokens),
            ("decoded_tokens", "New tokens, but for each sequence's first", now.decoded_tokens),
            ("preemptions", "Sequences that gave up their blocks", now.preemptions),
        ]
        for family, rows in (GaugeMetricFamily, gauges), (CounterMetricFamily, counters):
            for name, meaning, value in rows:
                yield family(f"tilefuse_{name}", meaning, value=value)
