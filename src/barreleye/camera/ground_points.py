"""Read ground control points: pixels with known positions on the ground."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from barreleye.camera.pose import GeoOrigin
from barreleye.errors import BarreleyeError, redact_value, summarize_error
from barreleye.files import read_text

MIN_POINTS, MAX_POINTS = 4, 200
_MIN_AXIS_RATIO = 0.03  # min ratio of the points' minor to major principal axis
_GEOGRAPHIC_COLUMNS, _METRIC_COLUMNS = (
    ("x", "y", "latitude", "longitude"),
    ("x", "y", "east", "north"),
)
_ALIASES = {
    "lat": "latitude",
    "lon": "longitude",
    "lng": "longitude",
    "long": "longitude",
    "easting": "east",
    "northing": "north",
}
_UNIT_SUFFIX = re.compile(
    r"[\s_]*[(\[]?(?<=[\s_(\[])(px|pixels?|m|metres|meters|deg|degrees|°)[)\]]?$"
)


class GroundPoints(NamedTuple):
    """Ground control points read from the CSV file at `path`.

    `pixels` is (N, 2) x and y. `positions` is (N, 2) meters east and north, relative to `origin` if
    that is set. `lines` has each point's line number in the file.
    """

    pixels: np.ndarray
    positions: np.ndarray
    lines: list[int]
    path: Path
    origin: GeoOrigin | None = None


def read_ground_points(path: Path, origin: GeoOrigin | None = None) -> GroundPoints:
    """Read a CSV file with the columns x, y and either latitude, longitude or east, north.

    Latitudes and longitudes are converted to meters from `origin`, which defaults to the median of
    the points. Raises `BarreleyeError` if the file is invalid.
    """
    try:
        columns, rows = _parse_table(read_text(path).splitlines())
        values = np.array(list(rows.values())).reshape(-1, 4)
        if len(values) > MAX_POINTS:
            raise ValueError(f"has {len(values)} points, which exceeds the limit of {MAX_POINTS}")
        _, first_indices = np.unique(values, axis=0, return_index=True)  # drop duplicate rows
        values, lines = (
            values[np.sort(first_indices)],
            np.take(list(rows), np.sort(first_indices)).tolist(),
        )
        if len(values) < MIN_POINTS:
            raise ValueError(f"has {len(values)} points; a fit needs at least {MIN_POINTS}")
        positions = values[:, 2:]
        if columns == _GEOGRAPHIC_COLUMNS:
            if (out_of_range := (np.abs(positions) > (90, 180)).any(axis=1)).any():
                raise ValueError(
                    f"line {lines[out_of_range.argmax()]}: latitude must be in [-90, 90] and "
                    f"longitude in [-180, 180], got {positions[out_of_range.argmax()].tolist()}; "
                    "are the columns swapped?"
                )
            latitude, longitude = np.quantile(positions, 0.5, axis=0, method="lower").tolist()
            origin = origin or GeoOrigin(latitude=latitude, longitude=longitude)
            positions = origin.to_meters(positions)
        _require_noncollinear(positions)
    except (ValueError, csv.Error) as error:
        raise BarreleyeError(f"{path}: {summarize_error(error)}") from None
    return GroundPoints(values[:, :2], positions, lines, path, origin)


def _parse_table(lines: list[str]) -> tuple[tuple[str, ...], dict[int, list[float]]]:
    """Return the four column names, and their values by line number.

    Lines above the header are skipped.
    """
    for start, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            header = [
                _normalize_column_name(cell)
                for cell in next(csv.reader([line], delimiter=delimiter), [])
            ]
            if columns := next(
                (
                    names
                    for names in (_GEOGRAPHIC_COLUMNS, _METRIC_COLUMNS)
                    if {*names} <= {*header}
                ),
                None,
            ):
                return columns, _parse_rows(lines, start, delimiter, header, columns)
    raise ValueError("needs a header with the columns x,y,latitude,longitude or x,y,east,north")


def _normalize_column_name(cell: str) -> str:
    name = _UNIT_SUFFIX.sub("", cell.strip(' "\xa0').lower())
    return _ALIASES.get(name, name)


def _parse_rows(
    lines: list[str], header_line: int, delimiter: str, header: list[str], columns: tuple[str, ...]
) -> dict[int, list[float]]:
    if duplicates := [name for name in columns if header.count(name) > 1]:
        raise ValueError(f"the header has more than one column named {duplicates[0]}")
    rows: dict[int, list[float]] = {}
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        line, row = header_line + reader.line_num, dict(zip(header, cells, strict=False))
        texts = [row.get(name, "").strip() for name in columns]
        is_units = not rows and not re.search(r"[\d#]", "".join(texts))
        is_header = tuple(map(_normalize_column_name, texts)) == columns
        if not any(texts) or cells[0].startswith("# ") or is_units or is_header:
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(
                f"line {line} has more cells ({len(cells)}) than the header ({len(header)}); "
                "does a number contain a decimal comma?"
            )
        rows[line] = [
            _parse_number(text, name, line) for text, name in zip(texts, columns, strict=True)
        ]
    return rows


def _parse_number(text: str, column: str, line: int) -> float:
    text = text.replace("\N{MINUS SIGN}", "-").removesuffix("°")
    if column not in ("latitude", "longitude") and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(
            f"line {line}: the comma in {text} may separate decimals or thousands; "
            "use a decimal point"
        )
    if not re.fullmatch(r"[-+]?(\d{1,9}([.,]\d*)?|[.,]\d+)([eE][-+]?0*\d)?", text):
        raise ValueError(f"line {line}: {column} is {redact_value(text)!r}, which is not a number")
    return float(text.replace(",", "."))


def _require_noncollinear(positions: np.ndarray) -> None:
    # Clip the offsets, so that one distant outlier does not make the points appear collinear.
    offsets = positions - np.quantile(positions, 0.5, axis=0)
    lengths = np.linalg.norm(offsets, axis=1, keepdims=True)
    clipped = offsets / np.maximum(lengths / max(3 * np.median(lengths), 1e-9), 1)
    major_axis, minor_axis = np.linalg.svd(clipped - clipped.mean(axis=0), compute_uv=False)
    if minor_axis <= _MIN_AXIS_RATIO * major_axis:
        raise ValueError("the points are collinear: add points that are not on the same line")
