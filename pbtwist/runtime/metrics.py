"""Every metric is declared here, holds plain numbers, and is turned into Prometheus's form only when it is read.

Plain numbers let a whole batch be counted or timed at once. Only the reactor's thread touches them.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

Labels = tuple[str, ...]

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)


class CounterMetric(Counter[Labels]):
    def inc(self, *labels: str, by: float = 1) -> None:
        self[labels] += by  # type: ignore[assignment]


class HistogramMetric:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = np.array(bounds, float)
        self.counts = defaultdict[Labels, npt.NDArray[np.int64]](lambda: np.zeros(len(bounds) + 1, np.int64))
        self.sums = defaultdict[Labels, float](float)

    def observe(self, values: Sequence[float] | npt.NDArray[np.float64], *labels: str) -> None:
        array = np.asarray(values)
        self.counts[labels] += np.bincount(self.bounds.searchsorted(array), minlength=len(self.bounds) + 1)
        self.sums[labels] += float(array.sum())


class Metrics:
    """Declaring a counter or a histogram again gives the same one, so that several components can share it."""

    def __init__(self) -> None:
        self.counters: dict[str, CounterMetric] = {}
        self._histograms: dict[str, HistogramMetric] = {}
        self._families: dict[str, Callable[[], Metric]] = {}

    def counter(self, name: str, help: str, *labels: str) -> CounterMetric:
        counter = self.counters.setdefault(name, CounterMetric({} if labels else {(): 0}))
        self.reading(name, help, lambda: counter, *labels, rising=True)
        return counter

    def reading(
        self, name: str, help: str, read: Callable[[], float | Mapping[Any, float]], *labels: str, rising: bool = False
    ) -> None:
        """Declare a gauge, or if `rising` a counter, whose value is kept elsewhere. With labels, `read` maps them."""

        def family() -> Metric:
            made, found = (CounterMetricFamily if rising else GaugeMetricFamily)(name, help, labels=labels), read()
            for key, value in found.items() if isinstance(found, Mapping) else [((), found)]:
                made.add_metric(key if isinstance(key, tuple) else [key], value)
            return made

        self._families[name] = family

    def histogram(self, name: str, help: str, bounds: Sequence[float] = SECONDS, *labels: str) -> HistogramMetric:
        histogram = self._histograms.setdefault(name, HistogramMetric(bounds))

        def family() -> Metric:
            made = HistogramMetricFamily(name, help, labels=labels)
            for key in list(histogram.counts) if labels else [()]:
                buckets = zip([*map(str, histogram.bounds), "+Inf"], histogram.counts[key].cumsum(), strict=True)
                made.add_metric(key, list(buckets), histogram.sums[key])
            return made

        self._families[name] = family
        return histogram

    def collect(self, *names: str) -> Iterator[Metric]:
        """Read the metrics that have these names, or all of them."""
        return (family() for name, family in self._families.items() if not names or name in names)
