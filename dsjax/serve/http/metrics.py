"""What the server tells Prometheus."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from dsjax.serve.engine import Engine

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
_COUNTS = {
    "steps": "Steps of the engine",
    "prompt_tokens": "Prompt tokens that were computed",
    "reused_tokens": "Prompt tokens that were in the cache already",
    "generated_tokens": "New tokens",
    "preemptions": "Completions that gave up their slot and pages to others",
}


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry, self._engine = CollectorRegistry(), engine
        own: dict[str, Any] = {"namespace": "dsjax", "registry": self.registry}
        self.responses = Counter("responses", "By status; 499 is a client that left", ["status"], **own)
        self.first_token = Histogram(
            "first_token_seconds", "From a request to its first token", buckets=_SECONDS, **own
        )
        self.duration = Histogram("request_seconds", "From a request to its end", buckets=_SECONDS, **own)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Any]:
        stats, scheduler, pages = self._engine.stats, self._engine.scheduler, self._engine.size.pages
        for name, text in _COUNTS.items():
            yield CounterMetricFamily(f"dsjax_{name}", text, getattr(stats, name))
        for name in ("drafted", "accepted"):
            family = CounterMetricFamily(f"dsjax_{name}_tokens", "Drafts, by place in a round", labels=["position"])
            for position, count in enumerate(getattr(stats, name), 1):
                family.add_metric([str(position)], count)
            yield family
        ranks = scheduler.ranks
        yield GaugeMetricFamily("dsjax_running", "Completions with a slot", sum(len(rank.running) for rank in ranks))
        yield GaugeMetricFamily("dsjax_waiting", "Completions without one", len(scheduler.waiting))
        yield GaugeMetricFamily("dsjax_pages", "Pages in the cache", pages * len(ranks))
        yield GaugeMetricFamily("dsjax_used_pages", "Pages that requests hold", sum(pages - r.pool.free for r in ranks))
