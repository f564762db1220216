"""What `LLM.get_metrics` returns, under the names of vLLM's module."""

from octavo._metrics.snapshot import Counter, Gauge, Histogram, Metric, Vector

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]
