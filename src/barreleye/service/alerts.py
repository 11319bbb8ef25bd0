"""Applies a camera's alert rules to its events, zones and bays."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from barreleye.analytics.analyzer import CameraAnalyzer
from barreleye.analytics.catalog import ShapeIds
from barreleye.analytics.events import Event, Record, format_timestamp
from barreleye.camera.layout import Alert
from barreleye.camera.schedule import is_scheduled
from barreleye.errors import BarreleyeError, format_list
from barreleye.pipeline.results import FrameResult
from barreleye.structures.classes import is_class

# Seconds over a capacity before the alert, and back within it before there can be another.
_RAISE_SECONDS, _CLEAR_SECONDS = 1.0, 5.0
_ACTIVE_SECONDS = 60.0  # for which the alert of an entry or a crossing is active
_MAX_OUTAGE = 300.0  # seconds; after a longer outage, a bay may hold another vehicle
_NAME_FIELDS = {"name", "zone", "line", "bay"}
_RECORD_FIELDS = _NAME_FIELDS | {"capacity", "overstay"}


class Alerts:
    """Raises an alert for each matching event, and once for each condition while it lasts.

    An event outside a rule's schedule or in its cooldown raises nothing; a condition waits.
    `exceeded` has the (zone id, capacity) pairs that were exceeded before a restart, and `state`
    is the last result of `get_state`.
    """

    def __init__(self, exceeded: Iterable[Sequence[int]] = (), state: Record | None = None) -> None:
        self.exceeded = {(zone_id, capacity) for zone_id, capacity in exceeded}
        self.active: list[Record] = []
        state = state or {"conditions": [["capacity", *key] for key in self.exceeded]}
        # The raised conditions, by kind, shape id, limit and, for a dwell time, track.
        self._conditions: dict[tuple, Record] = {tuple(key): {} for key in state["conditions"]}
        self._arrival_times: dict[int, float] = dict(state.get("arrival_times", ()))  # by bay id
        self._cooldown_times: dict[str, float] = state.get("cooldown_times", {})  # by rule
        self._time: float = state.get("time", 0.0)  # of the latest frame
        self._change_times: dict[tuple[int, int], float] = {}  # since the occupancy disagrees
        self._event_alerts: list[tuple[float, Record]] = []

    def get_state(self) -> Record:
        """Return what must survive a restart, as JSON values. Tracks do not."""
        return {
            "conditions": [key for key in self._conditions if key[0] != "dwell"],
            "arrival_times": list(self._arrival_times.items()),
            "cooldown_times": self._cooldown_times,
            "time": self._time,
        }

    def update(
        self, analyzer: CameraAnalyzer, tracked: FrameResult, events: Sequence[Event]
    ) -> list[Record]:
        """Return the records of the new alerts, and update `active`."""
        rules, now = analyzer.config.alerts, tracked.timestamp
        ids = {(shape.kind, shape.name): shape.id for shape in analyzer.shapes}
        dwell_times = analyzer.dwell if rules else {}
        self._update_capacities(rules, ids, dwell_times, now)
        self._update_bays(analyzer, ids, events, now)
        self._conditions = {
            k: v for k, v in self._conditions.items() if self._is_ongoing(k, analyzer)
        }
        self._event_alerts = [a for a in self._event_alerts if abs(now - a[0]) < _ACTIVE_SECONDS]
        raised, active = [], []
        for rule in rules:
            shape_id = ids.get(rule.target) if rule.target else None
            fields = {"event": "alert", "alert": rule.kind}
            fields |= rule.model_dump(exclude_none=True, include=_RECORD_FIELDS)
            for event in events:
                if _matches_event(rule, event) and self._admit_alert(
                    rule, shape_id, event.timestamp
                ):
                    raised.append(event.to_record(live=True) | fields)
                    self._event_alerts.append((now, raised[-1]))
            for key, details in self._iter_conditions(rule, ids, dwell_times, analyzer, tracked):
                if key not in self._conditions and not self._admit_alert(rule, shape_id, now):
                    continue
                record = {"source": tracked.source, "frame": tracked.frame}
                record |= {"time": format_timestamp(now)} | fields | details
                if key not in self._conditions:
                    raised.append(self._conditions.setdefault(key, record))
                names = {name: record[name] for name in _NAME_FIELDS & record.keys()}
                active.append((self._conditions[key] or record) | names)  # empty after a restart
        self.active = active + [record for _, record in self._event_alerts]
        return raised

    def _admit_alert(self, rule: Alert, shape_id: int | None, timestamp: float) -> bool:
        """Return whether `rule` may raise an alert at `timestamp`; if so, start its cooldown."""
        if rule.schedule and not is_scheduled(rule.schedule, timestamp):
            return False
        if rule.cooldown:
            key = json.dumps([shape_id, rule.model_dump(exclude_none=True, exclude=_NAME_FIELDS)])
            if abs(timestamp - self._cooldown_times.get(key, -math.inf)) < rule.cooldown:
                return False
            self._cooldown_times[key] = timestamp
        return True

    def _iter_conditions(
        self,
        rule: Alert,
        ids: ShapeIds,
        dwell_times: dict[str, dict[int, float]],
        analyzer: CameraAnalyzer,
        tracked: FrameResult,
    ) -> Iterator[tuple[tuple, Record]]:
        """Yield the key and the record fields of each condition of `rule` that holds now."""
        if rule.zone is not None and rule.capacity is not None:
            if (limit := (ids["zone", rule.zone], rule.capacity)) in self.exceeded:
                yield ("capacity", *limit), {"occupancy": len(dwell_times[rule.zone])}
        elif rule.zone is not None and rule.dwell is not None:
            for track, seconds in dwell_times[rule.zone].items():
                key = "dwell", ids["zone", rule.zone], rule.dwell, track
                if seconds <= rule.dwell:  # it may have left and entered again
                    self._conditions.pop(key, None)
                elif _matches_classes(rule, analyzer.tracks[track].latest.label):
                    details: Record = {"track": track, "dwell": round(seconds, 1)}
                    yield key, details | _describe_track(analyzer, track, tracked)
        elif rule.overstay is not None:
            states = analyzer.bays
            overridden = {other.bay for other in analyzer.config.alerts}
            for name in [rule.bay] if rule.bay else (n for n in states if n not in overridden):
                seconds = self._time - self._arrival_times.get(ids["bay", name], math.inf)
                if states[name] and seconds > rule.overstay:
                    details = {"bay": name, "dwell": round(seconds, 1)}
                    yield ("overstay", ids["bay", name], rule.overstay), details

    def _is_ongoing(self, key: tuple, analyzer: CameraAnalyzer) -> bool:
        """Return whether the zone is still exceeded, the track active or the vehicle parked."""
        if key[0] == "capacity":
            return key[1:] in self.exceeded
        if key[0] == "dwell":
            return key[3] in analyzer.tracks
        return self._time - self._arrival_times.get(key[1], math.inf) > key[2]

    def _update_capacities(
        self,
        rules: Sequence[Alert],
        ids: ShapeIds,
        dwell_times: dict[str, dict[int, float]],
        now: float,
    ) -> None:
        """Toggle each limit in `exceeded` once its zone has been over or within it long enough."""
        occupancies = {
            (ids["zone", rule.zone], rule.capacity): len(dwell_times[rule.zone])
            for rule in rules
            if rule.zone is not None and rule.capacity is not None
        }
        self.exceeded &= occupancies.keys()
        for limit, occupancy in occupancies.items():
            if (is_exceeded := occupancy > limit[1]) != (limit in self.exceeded):
                delay = _RAISE_SECONDS if is_exceeded else _CLEAR_SECONDS
                if abs(now - self._change_times.setdefault(limit, now)) < delay:
                    continue
                self.exceeded ^= {limit}
            self._change_times.pop(limit, None)

    def _update_bays(
        self,
        analyzer: CameraAnalyzer,
        ids: ShapeIds,
        events: Sequence[Event],
        now: float,
    ) -> None:
        """Update when each bay's vehicle arrived. An unknown state keeps that time."""
        previous = self._arrival_times if abs(now - self._time) < _MAX_OUTAGE else {}
        previous |= {event.shape_id: event.timestamp for event in events if event.event == "taken"}
        self._time, self._arrival_times = now, {}
        for name, is_taken in analyzer.bays.items():
            bay_id = ids["bay", name]
            if is_taken or (is_taken is None and bay_id in previous):
                self._arrival_times[bay_id] = previous.get(bay_id, now)


def _matches_event(rule: Alert, event: Event) -> bool:
    if rule.kind == "enter":
        is_match = (event.event, event.name) == ("enter", rule.zone)
    else:
        is_match = (event.event, event.name) == ("crossing", rule.line)
        is_match &= rule.direction in (None, event.direction)
    return is_match and _matches_classes(rule, event.label)


def _matches_classes(rule: Alert, label: str) -> bool:
    return not rule.classes or is_class(label, *rule.classes)


def require_known_classes(rules: Iterable[Alert], labels: Sequence[str], camera_name: str) -> None:
    """Raise if a rule names a class that none of the model's `labels` matches."""
    for name in (name for rule in rules for name in rule.classes or ()):
        if not any(is_class(label, name) for label in labels):
            raise BarreleyeError(
                f"{camera_name}: an alert names the class {name!r}, "
                f"but the detected classes are {format_list(labels)}"
            )


def count_zone_classes(analyzer: CameraAnalyzer) -> dict[str, Counter[str]]:
    """Return the number of objects that are in each zone, by class."""
    return {
        zone: Counter(analyzer.tracks[track].latest.label for track in dwell_times)
        for zone, dwell_times in analyzer.dwell.items()
    }


def _describe_track(analyzer: CameraAnalyzer, track: int, tracked: FrameResult) -> Record:
    point, size = analyzer.tracks[track].latest, analyzer.size or tracked.size
    foot = point.x * tracked.size[0] / size[0], point.y * tracked.size[1] / size[1]
    return {"label": point.label, "foot": [round(value, 1) for value in foot]}
