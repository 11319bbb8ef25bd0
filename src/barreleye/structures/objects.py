"""The labeled or detected objects of one frame."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import shapely

from barreleye.geometry.boxes import clip_boxes, compute_box_areas, compute_box_sizes
from barreleye.geometry.letterbox import Size
from barreleye.geometry.polygons import (
    clip_polygons,
    convert_mask_to_polygon,
    convert_polygon_to_mask,
    get_polygon_parts,
    make_polygon_array,
)
from barreleye.geometry.rays import sample_ellipse_points

NO_TRACK = -1

# Each column's dtype, row shape and default value.
_COLUMNS: dict[str, tuple[type, tuple[int, ...], object]] = {
    "boxes": (np.float64, (4,), None),
    "classes": (np.int64, (), None),
    "scores": (np.float64, (), 1.0),
    "outlines": (object, (), None),
    "ignore": (np.bool_, (), False),
    "bearings": (np.float64, (2,), np.nan),
    "positions": (np.float64, (2,), np.nan),
    "approximate": (np.bool_, (), False),
    "tracks": (np.int64, (), NO_TRACK),
}
# Columns that are stored in `supervision.Detections.data`.
_SUPERVISION_DATA_COLUMNS = ("outlines", "bearings", "positions", "approximate")


@dataclass(frozen=True, eq=False, init=False)
class Objects:
    """Parallel arrays with one row per object. Coordinates are pixels of the original frame.

    boxes     (N, 4) x0, y0, x1, y1
    classes   (N,) indices into `names`
    scores    (N,) confidence scores; 1 for labels
    outlines  (N,) shapely polygons or multipolygons; None for an object with only a box
    ignore    (N,) true for a label that marks an ignore region
    tracks    (N,) track ids; -1 for an untracked object
    data      extra columns by name, each an array with N rows

    These columns need a lens and a pose. Unknown bearings and positions are NaN:

    bearings     (N, 2) degrees: azimuth to the right of forward, elevation above the horizon
    positions    (N, 2) meters on the ground: x forward, y left
    approximate  (N,) true if the position depends on an estimated lens or tilt

    For example:

    >>> objects = Objects([[0, 0, 4, 8], [9, 9, 20, 15]], [0, 1], ["person", "car"], [0.9, 0.4])
    >>> objects[objects.scores > 0.5].labels
    ['person']
    """

    boxes: np.ndarray
    classes: np.ndarray
    names: tuple[str, ...]
    scores: np.ndarray
    outlines: np.ndarray
    ignore: np.ndarray
    bearings: np.ndarray
    positions: np.ndarray
    approximate: np.ndarray
    tracks: np.ndarray
    data: dict[str, np.ndarray]

    def __init__(
        self,
        boxes: Any = (),
        classes: Any = (),
        names: Sequence[str] = (),
        scores: Any = None,
        outlines: Any = None,
        ignore: Any = None,
        bearings: Any = None,
        positions: Any = None,
        approximate: Any = None,
        tracks: Any = None,
        data: Mapping[str, Any] | None = None,
    ) -> None:
        arguments = locals()
        count = len(boxes)
        object.__setattr__(self, "names", tuple(names))
        for name, (dtype, row_shape, default) in _COLUMNS.items():
            values = arguments[name]
            if values is None:
                column: np.ndarray = np.full((count, *row_shape), default, dtype)
            elif dtype is object and not (isinstance(values, np.ndarray) and values.ndim == 1):
                column = make_polygon_array(values)
            else:
                column = np.asarray(values, dtype)
            if column.shape != (count, *row_shape) and (count or column.size):
                raise ValueError(
                    f"{name} must have shape {(count, *row_shape)}, got {column.shape}"
                )
            object.__setattr__(self, name, column.reshape(count, *row_shape))
        extra = {name: np.asarray(values) for name, values in (data or {}).items()}
        for name, column in extra.items():
            if column.shape[:1] != (count,):
                raise ValueError(f"data[{name!r}] must have {count} rows, got shape {column.shape}")
        object.__setattr__(self, "data", extra)
        if count and not 0 <= self.classes.min() <= self.classes.max() < len(self.names):
            raise ValueError(
                f"classes must be indices into the {len(self.names)} names, "
                f"got values from {self.classes.min()} to {self.classes.max()}"
            )

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, rows: Any) -> Self:
        """Select `rows` by an index, a slice, a bool mask or a list of indices."""
        rows = [rows] if isinstance(rows, int | np.integer) else rows
        data = {name: column[rows] for name, column in self.data.items()}
        return self._replace_unchecked(
            data=data, **{name: getattr(self, name)[rows] for name in _COLUMNS}
        )

    def _replace_unchecked(self, **fields: Any) -> Self:
        """Like `dataclasses.replace`, but without validation: `fields` must be valid."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **fields)
        return copy

    def __repr__(self) -> str:
        summary = ", ".join(
            f"{label} {score:.2f}" for label, score in zip(self.labels, self.scores, strict=True)
        )
        return f"Objects({summary})"

    @classmethod
    def concatenate(cls, parts: Sequence[Objects]) -> Self:
        """Concatenate the rows of `parts`. The result's `names` is the union of their names."""
        names = tuple(dict.fromkeys(name for part in parts for name in part.names))
        parts = [part if part.names == names else part.remap_classes(names) for part in parts]
        if not parts:
            return cls()
        columns = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in _COLUMNS
        }
        nonempty = [part for part in parts if len(part)] or parts[:1]
        if any(part.data.keys() != nonempty[0].data.keys() for part in nonempty):
            raise ValueError(
                "all parts must have the same keys in data, "
                f"got {[list(part.data) for part in nonempty]}"
            )
        data = {
            name: np.concatenate([part.data[name] for part in nonempty])
            for name in nonempty[0].data
        }
        return cls(names=names, data=data, **columns)

    @property
    def labels(self) -> list[str]:
        """The class name of each object."""
        return [self.names[index] for index in self.classes]

    @property
    def has_polygon(self) -> np.ndarray:
        """An (N,) mask of the objects that have a polygon in `outlines`."""
        return ~shapely.is_missing(self.outlines)

    @property
    def polygons(self) -> list[np.ndarray | None]:
        """The (K, 2) vertices of each object's polygon (its largest part), or None."""
        rings = shapely.get_exterior_ring(self.outlines)  # None for a multipolygon
        points, ends = shapely.get_coordinates(rings), shapely.get_num_coordinates(rings).cumsum()
        vertices: list[np.ndarray | None] = []
        for start, end, geometry in zip([0, *ends], ends, self.outlines, strict=False):
            if end > start:
                vertices.append(points[start : end - 1])
            else:
                vertices.append(get_polygon_parts(geometry)[0] if geometry else None)
        return vertices

    def get_shapes(self) -> np.ndarray:
        """Return (N,) shapely geometries: each object's polygon, or else its box."""
        return np.where(self.has_polygon, self.outlines, shapely.box(*self.boxes.T))

    def get_rounded_shapes(self) -> np.ndarray:
        """Return (N,) shapely geometries: each object's polygon, or else its inscribed ellipse."""
        ellipses = shapely.polygons(sample_ellipse_points(self.boxes, 48))
        return np.where(self.has_polygon, self.outlines, ellipses)

    def remap_classes(self, names: Sequence[str], class_map: np.ndarray | None = None) -> Self:
        """Return a copy in which class i becomes `names[class_map[i]]`.

        By default, classes are matched by name. Objects whose class maps to -1 are dropped.
        """
        if class_map is None:
            index_by_name = {name: new_index for new_index, name in enumerate(names)}
            class_map = np.array([index_by_name.get(name, -1) for name in self.names], dtype=int)
        classes = class_map[self.classes]
        return self._replace_unchecked(classes=classes, names=tuple(names))[classes >= 0]

    def scale_coordinates(self, x: float, y: float) -> Self:
        """Return a copy with boxes and polygons scaled by the factors `x` and `y`."""
        polygons = shapely.transform(self.outlines, lambda points: points * (x, y))
        return replace(self, boxes=self.boxes * (x, y, x, y), outlines=polygons)

    def transform_coordinates(self, transform: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Return a copy with `transform`, a function of (K, 2) points, applied to every object.

        A box without a polygon is transformed as its inscribed ellipse, because transforming its
        corners would enlarge it.
        """
        warped_shapes = shapely.transform(self.get_rounded_shapes(), transform)
        boxes = shapely.bounds(warped_shapes).reshape(-1, 4)
        warped_shapes[~self.has_polygon] = None
        return replace(self, boxes=boxes, outlines=warped_shapes)

    def clip_to_frame(self, size: Size, min_area_fraction: float = 0.0) -> Self:
        """Return a copy clipped to a frame of `size` (width, height), without empty objects.

        An object that retains less than `min_area_fraction` of its box area is marked `ignore`.
        """
        polygons, boxes = clip_polygons(self.outlines, size), clip_boxes(self.boxes, size)
        was_clipped = self.has_polygon & ~shapely.equals_identical(polygons, self.outlines)
        boxes[was_clipped] = shapely.bounds(polygons[was_clipped])
        ignore = self.ignore | (
            compute_box_areas(boxes) < min_area_fraction * compute_box_areas(self.boxes)
        )
        result = replace(self, boxes=boxes, outlines=polygons, ignore=ignore)
        return result[(compute_box_sizes(boxes) > 0).all(axis=1)]

    def to_supervision(self, size: Size | None = None) -> Any:
        """Convert to `supervision.Detections`.

        With `size`, the frame's (width, height), polygons are also rasterized to masks.

        >>> detections = objects.to_supervision((1280, 960))
        """
        import supervision

        data: dict[str, Any] = self.data | {
            name: getattr(self, name) for name in _SUPERVISION_DATA_COLUMNS
        }
        masks = None
        if size is not None and self.has_polygon.any():
            masks = np.stack([convert_polygon_to_mask(shape, size) for shape in self.get_shapes()])
        return supervision.Detections(
            xyxy=self.boxes.astype(np.float32),
            mask=masks,
            confidence=self.scores.astype(np.float32),
            class_id=self.classes,
            tracker_id=self.tracks if (self.tracks != NO_TRACK).any() else None,
            data=data | {"class_name": np.array(self.labels, dtype=str)},
        )

    @classmethod
    def from_supervision(cls, detections: Any, names: Sequence[str] | None = None) -> Self:
        """Convert from `supervision.Detections`. Masks and rotated boxes become polygons.

        `names` are the class names by class id; the default comes from `data["class_name"]`.

        >>> objects = Objects.from_supervision(detections, names=["person", "car"])
        """
        data, classes = detections.data, detections.class_id
        classes = np.zeros(len(detections), int) if classes is None else classes
        if names is None:
            labels = data.get("class_name", classes)
            names = tuple(dict.fromkeys(map(str, labels)))
            classes = [names.index(str(label)) for label in labels]
        columns = {name: data[name] for name in _SUPERVISION_DATA_COLUMNS if name in data}
        if "outlines" not in columns and detections.mask is not None:
            columns["outlines"] = [convert_mask_to_polygon(mask) for mask in detections.mask]
        elif "outlines" not in columns and "xyxyxyxy" in data:  # rotated boxes
            columns["outlines"] = data["xyxyxyxy"]
        columns["tracks"] = detections.tracker_id
        columns["data"] = {
            name: column
            for name, column in data.items()
            if name not in (*_SUPERVISION_DATA_COLUMNS, "class_name")
        }
        return cls(detections.xyxy, classes, names, detections.confidence, **columns)
