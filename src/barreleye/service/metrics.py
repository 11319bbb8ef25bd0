"""The service's status as Prometheus metrics. An unknown value has no sample."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

Status = dict[str, Any]

_GAUGES = {
    "camera_up": ("1 while frames arrive and are counted.", "camera"),
    "camera_frames_per_second": ("Frames processed, over the last 10 seconds.", "camera"),
    "camera_lag_seconds": ("From the last frame's arrival to its result.", "camera"),
    "objects": ("Tracked objects in view.", "camera"),
    "zone_occupancy": ("Objects in a zone.", "camera zone"),
    "bay_taken": ("1 if a bay is taken, 0 if it is free.", "camera bay"),
    "site_occupancy": ("Entries minus exits over a site's entrances.", "site"),
    "output_up": ("1 while a broker or webhook accepts events.", "output"),
}
_COUNTERS = {
    "camera_frames": ("Frames processed since the start.", "camera"),
    "line_crossings": ("Crossings of a line.", "camera line direction label"),
    "zone_entries": ("Entries into a zone.", "camera zone"),
    "output_dropped_events": ("Events dropped since the start.", "output"),
}


class _StatusCollector(Collector):
    def __init__(
        self, get_status: Callable[[], Status], get_labels: Callable[[], list[str]]
    ) -> None:
        self._get_status, self._get_labels = get_status, get_labels

    def collect(self) -> Iterator[Metric]:
        families = {
            name: family(f"barreleye_{name}", text, labels=labels.split())
            for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS))
            for name, (text, labels) in table.items()
        }
        for name, labels, value in _iter_samples(self._get_status(), self._get_labels()):
            if value is not None:
                families[name].add_metric(labels, value)
        yield from families.values()


def _iter_samples(
    status: Status, labels: list[str]
) -> Iterator[tuple[str, list[str], float | None]]:
    for camera in status["cameras"]:
        name, counts = camera["name"], camera["counts"]
        yield "camera_up", [name], camera["state"] == "live"
        yield "camera_frames_per_second", [name], camera["fps"]
        yield "camera_lag_seconds", [name], camera["lag"]
        yield "camera_frames", [name], camera["frames"]
        yield "objects", [name], counts["objects"]
        for line, totals in counts["lines"].items():
            # Prometheus's increase() misses the first crossing of a series that starts at 1.
            zeros = {label: {"in": 0, "out": 0} for label in labels}
            for label, directions in (zeros | totals["published"]).items():
                for direction, count in directions.items():
                    yield "line_crossings", [name, line, direction, label], count
        for zone, totals in counts["zones"].items():
            yield "zone_occupancy", [name, zone], totals["occupancy"]
            yield "zone_entries", [name, zone], totals["published"]
        for bay, state in counts["bays"].items():
            yield "bay_taken", [name, bay], None if state == "unknown" else state == "taken"
    for site in status["sites"]:
        yield "site_occupancy", [site["name"]], site["occupancy"]
    for output in status["outputs"]:
        yield "output_up", [output["name"]], output["problem"] is None
        yield "output_dropped_events", [output["name"]], output["dropped"]


def create_metrics_registry(
    get_status: Callable[[], Status], get_labels: Callable[[], list[str]]
) -> CollectorRegistry:
    """Return a registry that also has the process's memory, CPU time and open files."""
    registry = CollectorRegistry()
    registry.register(_StatusCollector(get_status, get_labels))
    ProcessCollector(registry=registry)
    return registry
