"""Cars, vans, pickups, buses, box trucks and articulated trucks."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from recipes.scenes import materials
from recipes.scenes.assets import VEHICLE_MESHES, sample_paint_color
from recipes.scenes.materials import make_material, sample_gray, sample_item
from recipes.scenes.mesh import (
    Mesh,
    make_boxes,
    make_cylinder,
    make_ellipsoid,
    make_grid_faces,
    make_smooth_mesh,
    merge_meshes,
)

_PAINT, _GLASS, _TRIM, _ROOF = range(4)
_RUBBER = make_material(0.06)


class BodyStyle(NamedTuple):
    """`cabin` has the base and top of the windshield, then the top and base of the rear window,
    as fractions of the length from the front."""

    length: float
    width: float
    height: float
    cabin: tuple[float, float, float, float]


_STYLES = {
    "sedan": BodyStyle(4.7, 1.8, 1.42, (0.26, 0.43, 0.71, 0.87)),
    "hatchback": BodyStyle(4.05, 1.75, 1.48, (0.22, 0.41, 0.85, 0.96)),
    "suv": BodyStyle(4.7, 1.9, 1.7, (0.25, 0.4, 0.89, 0.965)),
    "minivan": BodyStyle(4.8, 1.88, 1.75, (0.16, 0.34, 0.92, 0.97)),
    "van": BodyStyle(5.5, 2.0, 2.3, (0.14, 0.26, 0.965, 0.975)),
    "pickup": BodyStyle(5.7, 2.0, 1.9, (0.23, 0.35, 0.62, 0.655)),
    "cab": BodyStyle(2.9, 2.25, 2.6, (0.3, 0.47, 0.95, 0.97)),
}


class Vehicle(NamedTuple):
    mesh: Mesh
    class_name: str
    length: float


def make_wheels(positions, width: float, radius: float) -> list[Mesh]:
    """Return an axle with two wheels at each y of `positions`."""
    parts = []
    for y in positions:
        for overhang, scale, material in ((0.01, 1, _RUBBER), (0.02, 0.6, make_material(0.55))):
            x = width / 2 + overhang
            parts.append(make_cylinder((-x, y, radius), (x, y, radius), radius * scale, material))
    return parts


def sample_glass(rng: Generator) -> np.ndarray:
    color = np.array([0.8, 0.95, 1.05]) * rng.uniform(0.04, 0.28)
    return materials.sample_photo(rng, 2, color, rng.uniform(0, 0.15), rng.uniform(0.3, 1))


def loft_body(rng: Generator, name: str) -> Mesh:
    """Return a vehicle of one of `_STYLES`, lofted through cross sections from front to rear."""
    style = _STYLES[name]
    length, width, height = np.array(style[:3]) * rng.uniform(0.94, 1.06, 3)
    cowl, roof_front, roof_rear, deck = style.cabin + rng.normal(0, 0.02) * np.array([1, 1, 0.2, 0])
    belt, pillar = min(0.64 * height, 1.35), roof_front + min(0.48 * (roof_rear - roof_front), 0.2)
    nose = rng.uniform(0.55, 0.8)
    # Position along the length, relative width, top height, and the curvature in plan view.
    sections = np.array(
        [
            (0.015, 0.02, 0.5 * belt, 0),
            (0.02, nose, 0.62 * belt, -0.08),
            (0.055, 0.5 + nose / 2, 0.82 * belt, -0.12),
            (0.6 * cowl, 1, 0.94 * belt, -0.1),
            (cowl, 1, belt, -0.2),
            (roof_front, 1, 0.97 * height, -0.1),
            (pillar, 1, height, 0),
            (pillar + 0.025, 1, height, 0),
            (roof_rear, 0.98, 0.97 * height, 0.05),
            (deck, 0.96, 1.02 * belt, 0.08),
            (0.985, 0.88, 0.98 * belt, 0.06),
            (1, 0.8, 0.5 * belt, 0.04),
            (1.002, 0.02, 0.4 * belt, 0),
        ]
    )
    position, scale, top, curvature = sections.T[..., None]
    roof = np.where(top > 1.1 * belt, rng.uniform(0.66, 0.78) + 0.12 * (height > 2), 0.88)
    shoulder = np.minimum(0.96 * top, belt)
    x = np.hstack(np.broadcast_arrays(0.94, 1, 0.97, roof + 0.04, roof - 0.05, roof / 2, 0))
    z = np.hstack(
        [0 * top + 0.2, 0.65 * shoulder, shoulder, top - 0.03, top, top + 0.03, top + 0.04]
    )
    x, z = np.hstack([x, -x[:, -2::-1]]), np.hstack([z, z[:, -2::-1]])
    y = (position - 0.5) * length + curvature * (1 - x**2)
    vertices = np.dstack([x * scale * width / 2, y, z]).reshape(-1, 3)

    panels = np.full((len(sections) - 1, 6), _PAINT)  # by section, from the sill to the center line
    panels[0], panels[5:8, 4:], panels[4, 4:] = _TRIM, _ROOF, _GLASS
    panels[[4, 5] if height > 2 else [4, 5, 7], 2] = _GLASS
    panels[8, 4:] = _PAINT if height > 2 else _GLASS
    if name == "pickup" and rng.random() < 0.8:
        panels[9, 4:] = _TRIM
    paint = materials.sample_photo(rng, 4, sample_paint_color(rng), 0.06, rng.uniform(0.2, 0.8))
    glass, trim = sample_glass(rng), make_material(sample_gray(rng, 0.05, 0.2))
    finishes = [paint, glass, trim, glass if rng.random() < 0.12 else paint]
    face_materials = np.hstack([panels, panels[:, ::-1]]).repeat(2)
    parts = [make_smooth_mesh(vertices, make_grid_faces(*x.shape), finishes, face_materials)]
    parts += make_wheels(length * np.array([-0.31, 0.29]), width, 0.22 + 0.07 * height)

    sides, half = np.array([[-1, 1, 1], [1, 1, 1]]), width / 2
    mirrors = sides * (half + 0.07, (cowl - 0.44) * length, belt + 0.05)
    parts.append(make_boxes(mirrors, (0.2, 0.1, 0.12), sample_item(rng, (paint, trim))))
    emission = 3.0 * (rng.random() < 0.25)
    for fraction, color, level in ((-0.455, 0.85, 0.72), (0.475, (0.55, 0.06, 0.05), 0.88)):
        lamp = make_material(color, 0.5, emission)
        for center in sides * (0.66 * half, fraction * length, level * belt):
            parts.append(make_ellipsoid(center, (0.46, 0.3, 0.18), lamp, 0.7))
    if rng.random() < 0.3:
        center = 0, (roof_front - 0.5) * length + 0.45, height + 0.015
        parts.append(make_boxes(center, (0.75, 0.45, 0.05), glass))
    if rng.random() < 0.3 and name != "sedan":
        rails = sides * (0.6 * half, (roof_front + roof_rear - 1) / 2 * length, height + 0.02)
        parts.append(make_boxes(rails, (0.05, 0.8 * (roof_rear - roof_front) * length, 0.06), trim))
    return merge_meshes(parts)


def sample_cargo_body(rng: Generator, length: float, height: float) -> Mesh:
    """Return a box, tank or flatbed with its rear wheels. It extends from y = 0 to `length`."""
    color = sample_gray(rng, 0.7, 0.97) if rng.random() < 0.7 else materials.sample_color(rng, 0.1)
    pattern = sample_item(rng, ("noise", "stripes", "grain"))
    roof = materials.sample_pattern(rng, color, pattern, 8, 0.15, 0.15)
    wall = materials.sample_photo(rng, 5, color, rng.random() ** 3, 0.15)
    center, size = (0, length / 2, (height + 1.05) / 2), (2.5, length, height - 1.05)
    parts = [make_boxes((0, length / 2, 0.85), (2.2, length, 0.4), _RUBBER)]
    parts += make_wheels(0.82 * length - 1.25 * np.arange(1 + (length > 8)), 2.45, 0.5)
    if (kind := rng.random()) < 0.1:
        parts.append(make_ellipsoid(center, size, roof, 0.55))
    elif kind < 0.22:
        parts.append(make_boxes((0, length / 2, 1.2), (2.5, length, 0.3), wall))
        centers = np.linspace((0, 1, 1.7), (0, length - 1, 1.7), int(length / 1.6))
        parts.append(
            make_boxes(centers, rng.uniform(1, 2.2, centers.shape), materials.sample_wood(rng))
        )
    else:
        parts.append(make_boxes(center, size, wall))
        parts.append(make_boxes((0, length / 2, height), (2.38, length - 0.12, 0.04), roof))
    return merge_meshes(parts)


def sample_truck(rng: Generator, is_articulated: bool) -> Vehicle:
    length = rng.uniform(9, 15) if is_articulated else rng.uniform(3.8, 7.5)
    cargo = sample_cargo_body(rng, length, rng.uniform(3, 4))
    cab, gap = loft_body(rng, "cab"), 1.5
    if is_articulated:
        cab, gap = cab.transform(np.diag([1.08, 1.25, 1.2])), rng.uniform(2.2, 3)
        chassis = make_boxes((0, 2.8, 0.8), (1.4, 3.4, 0.4), _RUBBER)
        cab = merge_meshes([cab, chassis, *make_wheels((3, 4.2), 2.4, 0.5)])
    cargo = cargo.place((0, gap, 0), rng.normal(0, 0.1) * is_articulated)
    mesh = merge_meshes([cab, cargo]).place((0, -(length + gap - 1.6) / 2, 0))
    return Vehicle(mesh, "truck", length + gap + 1.6)


def sample_bus(rng: Generator) -> Vehicle:
    length, paint = rng.uniform(8, 13), make_material(materials.sample_color(rng, 0), 0.3)
    roof = paint if rng.random() < 0.4 else make_material(sample_gray(rng, 0.7, 0.95), 0.2)
    units = np.c_[np.zeros(3), rng.uniform(-0.35, 0.35, 3) * length, np.full(3, 3.1)]
    parts = [
        make_boxes((0, 0, 1.6), (2.5, length, 2.5), paint),
        make_ellipsoid((0, 0, 2.85), (2.55, length + 0.1, 0.5), roof, 0.15),
        make_boxes((0, -0.1, 2.1), (2.53, length - 0.1, 0.95), sample_glass(rng)),
        make_boxes(
            np.linspace((0, -0.4 * length, 2), (0, 0.45 * length, 2), 7), (2.56, 0.12, 1.2), paint
        ),
        make_boxes(
            units,
            rng.uniform((0.6, 0.6, 0.1), (1.8, 2.4, 0.5), (3, 3)),
            materials.sample_surface(rng),
        ),
        *make_wheels((-0.3 * length, 0.27 * length), 2.5, 0.5),
    ]
    return Vehicle(merge_meshes(parts), "bus", length)


def sample_textured_vehicle(rng: Generator, meshes: dict[str, Mesh], name: str) -> Vehicle:
    (length, class_name, color_count), mesh = VEHICLE_MESHES[name], meshes[name]
    texture, gain = mesh.materials + rng.integers(color_count), sample_gray(rng, 0.8, 1.15)
    body = materials.make_textured_material(texture, 1, 0, gain, rng.uniform(0.1, 0.6))
    mesh = mesh._replace(materials=np.stack([body, make_material(0.08, 0.4)]))
    return Vehicle(mesh.transform(np.diag(rng.uniform(0.9, 1.05, 3))), class_name, length)


def sample_vehicle(rng: Generator, meshes: dict[str, Mesh], is_heavy: bool) -> Vehicle:
    """Return a bus or a truck if `is_heavy`, otherwise a vehicle that fits a parking bay."""
    if is_heavy:
        if (kind := rng.random()) < 0.7:
            return sample_truck(rng, is_articulated=kind < 0.35)
        if kind < 0.82:
            return sample_bus(rng)
    if is_heavy or rng.random() < 0.4:
        names = [name for name, entry in VEHICLE_MESHES.items() if (entry[1] != "car") == is_heavy]
        return sample_textured_vehicle(rng, meshes, sample_item(rng, names))
    name = sample_item(rng, list(_STYLES), (5, 4, 5, 2, 2, 2, 0))
    class_name = "truck" if name == "pickup" else "car"
    return Vehicle(loft_body(rng, name), class_name, _STYLES[name].length)
