"""What the server tells Prometheus."""

from collections.abc import Iterator
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ._llm import LLM

_GAUGES = {
    "running": "Sequences that hold pages.",
    "waiting": "Sequences that wait for a place.",
    "pages": "Pages in the cache.",
    "free_pages": "Pages that no sequence holds.",
}
_COUNTERS = {
    "steps": "Runs of the model.",
    "prompt_tokens": "Tokens of the prompts that have started.",
    "cached_tokens": "Tokens of those that an earlier request had computed.",
    "generated_tokens": "Tokens of answers.",
    "preemptions": "Times that a sequence gave up its pages.",
    "drafted_tokens": "Tokens that were guessed.",
    "accepted_tokens": "Guesses that were right.",
}
_SECONDS = [0.005 * 2**i for i in range(16)]


class Metrics:
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        registry = self._registry = prometheus.CollectorRegistry()
        registry.register(self)
        prometheus.ProcessCollector(registry=registry)
        self.requests = prometheus.Counter(
            "kiln_requests", "Requests, by HTTP status.", ["status"], registry=registry
        )
        self.first_token, self.duration = (
            prometheus.Histogram(f"kiln_{name}_seconds", text, buckets=_SECONDS, registry=registry)
            for name, text in (
                ("time_to_first_token", "From a request to its first token."),
                ("request_duration", "From a request to its last token."),
            )
        )

    def collect(self) -> Iterator[Any]:
        status = self._llm.status
        for family, texts in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, text in texts.items():
                yield family(f"kiln_{name}", text, value=status[name])

    def text(self) -> bytes:
        return bytes(prometheus.generate_latest(self._registry))
