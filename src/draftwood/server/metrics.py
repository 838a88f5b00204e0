"""Prometheus metrics. Gauges are read when scraped; the rest are counted on the engine's thread."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from draftwood.core.batch import PAGE_SIZE
from draftwood.engine.engine import Engine
from draftwood.engine.executors.host import StepOutput
from draftwood.engine.request import Request

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_SIZES = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 1024)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        scheduler, cache, pool = engine.scheduler, engine.cache, engine.cache.pool

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"draftwood_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"draftwood_{name}", text, buckets=buckets, registry=registry)

        def gauge(name: str, text: str, read: Callable[[], float]) -> None:
            Gauge(f"draftwood_{name}", text, registry=registry).set_function(read)

        gauge("requests_waiting", "Sequences in the queue; each choice is one.", lambda: len(scheduler.waiting))
        gauge("requests_running", "Sequences in the batch; each choice is one.", lambda: len(scheduler.running))
        gauge("kv_capacity_tokens", "Size of the KV cache.", lambda: pool.capacity * PAGE_SIZE)
        gauge(
            "kv_used_tokens",
            "KV cache held by running requests.",
            lambda: max(0, pool.used - cache.evictable_pages) * PAGE_SIZE,
        )
        gauge(
            "kv_prefix_tokens", "KV cache held by evictable cached prefixes.", lambda: cache.evictable_pages * PAGE_SIZE
        )
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.", _SECONDS)
        self._duration = histogram("request_seconds", "From arrival to the end of a choice.", _SECONDS)
        self._round = histogram("round_seconds", "Duration of one decoding round.", _SECONDS)
        self._tree_size = histogram("tree_size", "Draft tokens verified for one choice in one round.", _SIZES)
        self._finished = counter("requests", "Finished choices, by finish reason.", "reason")
        self._tokens = counter(
            "tokens", "Tokens of finished choices: prompt, reused (part of prompt) or generated.", "kind"
        )
        self._preemptions = counter("preemptions", "Choices sent back to the queue to be prefilled again.")
        self._stages = counter("stage_seconds", "Engine time, by stage of a round.", "stage")
        self._offered = counter("depth_offered", "Draft trees that reached this depth.", "depth")
        self._accepted = counter("depth_accepted", "Draft trees whose accepted path reached this depth.", "depth")
        self._scheduler = scheduler
        self._preemptions_counted = 0

    def record_step(self, step: StepOutput) -> None:
        self._preemptions.inc(self._scheduler.preemptions - self._preemptions_counted)
        self._preemptions_counted = self._scheduler.preemptions
        for stage, seconds in step.seconds.items():
            self._stages.labels(stage).inc(max(0, seconds))
        if step.trees:
            self._round.observe(sum(step.seconds.values()))
        for tree, path in zip(step.trees, step.paths, strict=True):
            self._tree_size.observe(len(tree) - 1)
            for depth in range(1, int(tree.depths.max()) + 1):
                self._offered.labels(depth).inc()
                self._accepted.labels(depth).inc(depth < len(path))

    def record_finished(self, request: Request, seconds: float) -> None:
        stats = request.stats
        self._finished.labels(request.finish_reason).inc()
        self._duration.observe(seconds)
        self._tokens.labels("prompt").inc(stats.prompt_tokens)
        self._tokens.labels("reused").inc(stats.reused_tokens)
        self._tokens.labels("generated").inc(stats.tokens)
