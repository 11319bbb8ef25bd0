"""Bay states, from the bay classifier where it has a result and otherwise from tracks."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import shapely

from barreleye.analytics.counting import Shape
from barreleye.analytics.paths import Point
from barreleye.pipeline.results import BayState

# Seconds. The first is just under 3, so that rounded timestamps confirm a state in the same frame.
_CONFIRMATION_SECONDS, _SETTLING_SECONDS, _CANDIDATE_SECONDS = 2.99, 4.0, 1.0
# The fraction of a bay that a long vehicle's footprint must cover: to take it, and to keep it.
_COVERED_FRACTIONS = (0.4, 0.25)
_PARKED_MARGIN = 0.25  # the widths by which a parked vehicle's foot may be outside its bay


class BayChange(NamedTuple):
    """A bay has `state` from `point` on. Unless `is_event`, no vehicle arrived or left."""

    shape_id: int
    state: BayState
    evidence: Literal["tracks", "classifier"]
    is_event: bool
    point: Point
    dwell: float | None = None


@dataclass(eq=False)
class _Bay:
    shape: Shape
    is_taken: bool = False
    vehicle: Point | None = None  # the occupant's latest observation
    change_time: float | None = None  # since when it is taken or free; None if unknown
    absent_seconds: float | None = None  # since the first frame without the occupant
    departure: Point | None = None  # the first frame since the occupant's last detection
    arrival_time: float | None = None  # the earliest that the current candidate can have taken it
    covered_seconds: float = 0.0  # since the start, an outage or an edit
    coverage_start: Point | None = None  # the first frame of `covered_seconds`
    edit_time: float | None = None  # set until its state has settled after an edit
    observation: tuple[BayState, Point] | None = None  # the classifier's state, and its start
    is_confirmed: bool = False  # whether an observation was confirmed since it was last unknown
    reported_state: BayState | None = None

    @property
    def state(self) -> BayState:
        if self.observation:
            is_known = self.is_confirmed
        else:
            is_occupant_visible = self.is_taken and self.absent_seconds is None
            is_known = self.covered_seconds > (0 if is_occupant_visible else _SETTLING_SECONDS)
        return "unknown" if not is_known else "taken" if self.is_taken else "free"

    def set_occupant(self, vehicle: Point | None, point: Point) -> BayChange:
        """Mark it as taken by `vehicle`, or as free, at the time of `point`."""
        if self.edit_time is not None:
            point = point._replace(time=max(point.time, self.edit_time))
        dwell = None if vehicle or self.change_time is None else point.time - self.change_time
        self.is_taken, self.vehicle = bool(vehicle), vehicle
        self.absent_seconds = self.departure = self.arrival_time = None
        self.change_time = point.time
        return self.report_state(
            "taken" if vehicle else "free", point, self.edit_time is None, dwell
        )

    def report_state(
        self, state: BayState, point: Point, is_event: bool = False, dwell: float | None = None
    ) -> BayChange:
        self.reported_state = state
        if self.observation:
            return BayChange(self.shape.id, state, "classifier", is_event, point, dwell)
        return BayChange(self.shape.id, state, "tracks", is_event, point, dwell)

    def reset_coverage(self) -> None:
        self.covered_seconds, self.coverage_start, self.observation = 0.0, None, None

    def locate_center(self, now: Point) -> Point:
        return now._replace(x=self.shape.polygon.centroid.x, y=self.shape.polygon.centroid.y)


class BayMonitor:
    """Applies a classified state once it has lasted 3 s.

    Without one, a bay is taken by a vehicle that is stationary for 3 s with its foot inside. A
    change needs at least two frames, and is dated at the first frame that shows it.
    """

    def __init__(self) -> None:
        self._bays: dict[int, _Bay] = {}
        self._tree = shapely.STRtree([])

    def configure(
        self, shapes: Sequence[Shape], edit_time: float | None, taken_ids: Iterable[int] = ()
    ) -> None:
        """Set the bays. A moved bay keeps its vehicle for as long as that is still inside."""
        previous, self._bays, taken_ids = self._bays, {}, set(taken_ids)
        for shape in shapes:
            bay = previous.get(shape.id) or _Bay(shape, shape.id in taken_ids, edit_time=edit_time)
            if not bay.shape.polygon.equals(shape.polygon):
                bay.reset_coverage()
                bay.edit_time = edit_time
            bay.shape, self._bays[shape.id] = shape, bay
        self._tree = shapely.STRtree([shape.polygon for shape in shapes])

    def interrupt(self, forget_tracks: bool = False) -> None:
        """Make the states unknown. A taken bay gives no new event if it is still taken later."""
        for bay in self._bays.values():
            bay.reset_coverage()
            if forget_tracks:
                bay.vehicle = bay.change_time = bay.edit_time = None
                bay.departure = bay.arrival_time = None

    def get_states(self, include_unobservable: bool = True) -> dict[str, BayState]:
        return {
            bay.shape.name: bay.state
            for bay in self._bays.values()
            if include_unobservable or not bay.observation or bay.observation[0] != "unknown"
        }

    def update(
        self,
        observations: Mapping[str, BayState],
        vehicles: Sequence[Point],
        now: Point,
        step: float,
        frame_rate: float,
        footprints: Iterable[tuple[Point, shapely.Polygon]] = (),
    ) -> Iterator[BayChange]:
        """Apply a frame. `now` has its time and index, and `step` is the seconds since the last.

        `footprints` are those of the vehicles that are long enough to take several bays.
        """
        occupants = dict(self._iter_covered_bays(footprints)) | self._find_occupants(vehicles)
        for bay in self._bays.values():
            if state := observations.get(bay.shape.name):
                yield from self._apply_observation(bay, state, occupants.get(bay), now)
            else:
                yield from self._apply_tracks(bay, occupants.get(bay), now, step, frame_rate)
            if bay.state != bay.reported_state and (bay.state != "unknown" or state == "unknown"):
                is_first_free = not state and bay.reported_state is None and bay.state == "free"
                yield bay.report_state(bay.state, (is_first_free and bay.coverage_start) or now)
            if bay.edit_time is not None and bay.state != "unknown":
                bay.edit_time = (
                    None if now.time - bay.edit_time > _SETTLING_SECONDS else bay.edit_time
                )

    def _apply_observation(
        self, bay: _Bay, state: BayState, occupant: Point | None, now: Point
    ) -> Iterator[BayChange]:
        if bay.observation is None or bay.observation[0] != state:
            bay.is_confirmed &= bay.observation is not None and state != "unknown"
            bay.observation = state, bay.locate_center(now)
        start = bay.observation[1]
        if state == "taken" and bay.is_taken:
            bay.is_confirmed = True
        elif state != "unknown" and now.time - start.time >= _CONFIRMATION_SECONDS:
            bay.is_confirmed = True
            if state == "taken" or bay.is_taken:
                point = (bay.vehicle if bay.is_taken else occupant) or start
                point = point._replace(time=start.time, frame=start.frame)
                yield bay.set_occupant(None if bay.is_taken else point, point)
            elif bay.reported_state != "free":
                # Dated at its start, as "taken" is; otherwise utilization would be too high.
                yield bay.report_state("free", start)

    def _apply_tracks(
        self, bay: _Bay, occupant: Point | None, now: Point, step: float, frame_rate: float
    ) -> Iterator[BayChange]:
        bay.coverage_start = bay.coverage_start or now
        bay.observation, bay.covered_seconds = None, bay.covered_seconds + step
        if bay.is_taken:
            is_detected = occupant and occupant.time == now.time
            bay.departure = None if is_detected else bay.departure or now
            if occupant:
                bay.vehicle, bay.absent_seconds = occupant, None
                return
            bay.absent_seconds = 0.0 if bay.absent_seconds is None else bay.absent_seconds + step
            if bay.departure and bay.absent_seconds >= _CONFIRMATION_SECONDS:
                point = bay.vehicle or bay.locate_center(now)
                time, frame = bay.departure.time, bay.departure.frame
                yield bay.set_occupant(None, point._replace(time=time, frame=frame))
        elif not occupant:
            bay.arrival_time = None
        else:
            if bay.arrival_time is None:
                # A candidate that has long been stationary was undetected, or beside the bay.
                is_late = occupant.stationary_seconds > _CANDIDATE_SECONDS + 2 * step
                was_freed = bay.change_time is not None
                bay.arrival_time = now.time if is_late and was_freed else -math.inf
            time = max(occupant.time - occupant.stationary_seconds, bay.arrival_time)
            time = time if bay.change_time is None else max(time, bay.change_time)
            if occupant.time - time >= _CONFIRMATION_SECONDS:
                frame = occupant.frame - (occupant.time - time) * frame_rate
                yield bay.set_occupant(occupant, occupant._replace(time=time, frame=frame))

    def _iter_covered_bays(
        self, footprints: Iterable[tuple[Point, shapely.Polygon]]
    ) -> Iterator[tuple[_Bay, Point]]:
        for point, footprint in footprints:
            bays = list(self._bays.values())
            for bay in (bays[index] for index in self._tree.query(footprint).tolist()):
                is_parked = bool(bay.vehicle and bay.vehicle.track == point.track)
                fraction = footprint.intersection(bay.shape.polygon).area / bay.shape.polygon.area
                is_stationary = is_parked or point.stationary_seconds >= _CANDIDATE_SECONDS
                if is_stationary and fraction > _COVERED_FRACTIONS[is_parked]:
                    yield bay, point

    def _find_occupants(self, vehicles: Sequence[Point]) -> dict[_Bay, Point]:
        """Assign each vehicle to at most one bay: the one it has taken, or else the deepest."""
        bays, unassigned = list(self._bays.values()), {point.track: point for point in vehicles}
        parked = [(b, p) for b in bays if b.vehicle and (p := unassigned.get(b.vehicle.track))]
        distances = shapely.distance(
            [b.shape.polygon for b, _ in parked], _to_points(p for _, p in parked)
        )
        pairs = zip(parked, distances.tolist(), strict=True)
        occupants = {b: p for (b, p), distance in pairs if distance < _PARKED_MARGIN * p.width}
        for point in occupants.values():
            unassigned.pop(point.track, None)
        candidates = [p for p in unassigned.values() if p.stationary_seconds >= _CANDIDATE_SECONDS]
        indices, bay_indices = self._tree.query(points := _to_points(candidates), "intersects")
        depths = shapely.distance(
            shapely.boundary(self._tree.geometries[bay_indices]), points[indices]
        )
        order = np.argsort(depths)
        deepest = dict(zip(indices[order].tolist(), bay_indices[order].tolist(), strict=True))
        for index, bay_index in sorted(deepest.items()):
            occupants.setdefault(bays[bay_index], candidates[index])
        return occupants


def _to_points(points: Iterable[Point]) -> np.ndarray:
    return shapely.points(np.reshape([point[:2] for point in points], (-1, 2)))
