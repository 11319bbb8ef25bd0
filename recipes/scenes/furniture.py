"""Procedural furniture and clutter: the objects that a detector mistakes for its classes."""

import numpy as np
from numpy.random import Generator

from recipes.scenes.materials import (
    make_material,
    sample_color,
    sample_fabric,
    sample_foliage,
    sample_item,
    sample_packaging,
    sample_photo,
    sample_surface,
    sample_wood,
)
from recipes.scenes.mesh import (
    Mesh,
    make_boxes,
    make_cylinder,
    make_ellipsoid,
    make_quads,
    make_rectangles,
    make_rotation,
    make_smooth_mesh,
    merge_meshes,
)
from recipes.scenes.people import SEAT_HEIGHT

TABLE_HEIGHT = 0.74
_CORNERS = np.array([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]])


def make_legs(width: float, depth: float, height: float, material: np.ndarray) -> Mesh:
    centers = _CORNERS * (width / 2, depth / 2, 0) + (0, 0, height / 2)
    return make_boxes(centers, (0.035, 0.035, height), material)


def sample_chair(rng: Generator) -> Mesh:
    """Return an office chair on casters or a chair on four legs."""
    is_office_chair = rng.random() < 0.6
    cover = sample_fabric(rng, sample_color(rng, 0.55)) if rng.random() < 0.85 else sample_wood(rng)
    frame = make_material(sample_color(rng, 0.65), 0.3)
    width, roundness = rng.uniform(0.42, 0.54), rng.uniform(0.3, 0.8)
    thickness = rng.uniform(0.04, 0.13)
    back_height = rng.uniform(0.4, 0.72) if is_office_chair else rng.uniform(0.2, 0.5)
    gap = rng.uniform(0.02, 0.15)
    back_cover = cover if rng.random() < 0.75 else frame
    back_size = width * rng.uniform(0.85, 1.05), thickness * 0.8, back_height
    back = [make_ellipsoid((0, 0, gap + back_height / 2), back_size, back_cover, roundness)]
    back.append(make_boxes((0, 0.04, gap), (0.07, 0.03, 3 * gap), frame))
    if is_office_chair and rng.random() < 0.3:
        back.append(
            make_ellipsoid((0, 0, gap + back_height + 0.09), (0.28, 0.09, 0.17), cover, 0.7)
        )
    backrest = merge_meshes(back)
    backrest.vertices[:, 1] -= rng.uniform(0, 1.6) * backrest.vertices[:, 0] ** 2
    parts = [
        backrest.transform(make_rotation(0, -rng.uniform(0.05, 0.3)), (0, 0.24, SEAT_HEIGHT)),
        make_ellipsoid((0, -0.03, SEAT_HEIGHT - 0.04), (width, 0.48, thickness), cover, roundness),
    ]
    if rng.random() < (0.75 if is_office_chair else 0.2):
        sides = np.array([[-1], [1]]) * (width / 2 + 0.03, 0, 0)
        parts.append(make_boxes(sides + np.array([0, 0, 0.67]), (0.06, 0.3, 0.03), frame))
        parts.append(make_boxes(sides + np.array([0, 0.05, 0.55]), (0.025, 0.05, 0.24), frame))
    if is_office_chair:
        parts.append(make_cylinder((0, 0, 0.08), (0, 0, SEAT_HEIGHT - 0.05), 0.03, frame))
        spoke = make_boxes(
            [(0.16, 0, 0.09), (0.31, 0, 0.04)], [(0.32, 0.04, 0.03), [0.06] * 3], frame
        )
        parts += [spoke.place(0, angle) for angle in np.arange(5) * 0.4 * np.pi]
    else:
        parts.append(make_legs(width, 0.44, SEAT_HEIGHT - 0.03, frame))
    return merge_meshes(parts)


def sample_stool(rng: Generator, height: float) -> Mesh:
    """Return a seat with a low back or none, on a pedestal or on splayed legs."""
    cover = make_material(sample_color(rng, 0.65), 0.4 * rng.random())
    frame = make_material(sample_color(rng, 0.4), rng.uniform(0.1, 0.6))
    size, roundness = rng.uniform((0.32, 0.32, 0.04), (0.55, 0.5, 0.2)), rng.uniform(0.3, 1)
    parts = [make_ellipsoid((0, 0, height), size, cover, roundness)]
    if rng.random() < 0.7:
        back_size = size[0], rng.uniform(0.04, 0.12), rng.uniform(0.15, 0.5)
        back = make_ellipsoid((0, size[1] / 2, height + back_size[2] / 2), back_size, cover, 0.6)
        back.vertices[:, 1] -= rng.uniform(0, 4) * back.vertices[:, 0] ** 2
        parts.append(back)
    if rng.random() < 0.55:
        parts.append(make_cylinder((0, 0, 0), (0, 0, height), rng.uniform(0.02, 0.05), frame))
        parts.append(make_cylinder((0, 0, 0), (0, 0, 0.06), rng.uniform(0.15, 0.27), frame, 0.5))
        parts.append(make_legs(0.25, 0.25, 0.03, frame).place((0, -0.1, 0.4 * height)))
    else:
        spread, radius = rng.uniform(0.15, 0.28), rng.uniform(0.012, 0.035)
        for corner, neighbor in zip(_CORNERS, np.roll(_CORNERS, 1, axis=0), strict=True):
            parts.append(
                make_cylinder(spread * corner, (*0.13 * corner[:2], height), radius, frame)
            )
            rung = 0.85 * spread * np.array([corner, neighbor]) + (0, 0, 0.3 * height)
            parts.append(make_cylinder(*rung, 0.012, frame))
    return merge_meshes(parts)


def sample_soft_object(rng: Generator, center, size) -> Mesh:
    """Return a crumpled superellipsoid: a bag, a coat or a cushion."""
    mesh = make_ellipsoid(center, size, sample_fabric(rng), rng.uniform(0.5, 1))
    waves = np.sin(mesh.vertices @ rng.normal(0, 12, (3, 3)) + rng.uniform(0, 7, 3))
    vertices = mesh.vertices + waves * rng.uniform(0.03, 0.14) * np.asarray(size)
    return make_smooth_mesh(vertices, mesh.faces, mesh.materials)


def sample_small_object(rng: Generator) -> Mesh:
    """Return something that lies on a table."""
    kind = rng.integers(5)
    if kind == 0:
        paper = sample_photo(rng, 0.4, 0.92, rng.random() ** 2)
        return make_rectangles((0, 0, rng.uniform(0.002, 0.02)), (0.21, 0.3), paper)
    if kind == 1:
        top, radius = (0, 0, rng.uniform(0.03, 0.25)), rng.uniform(0.03, 0.08)
        return make_cylinder((0, 0, 0), top, radius, sample_packaging(rng))
    size = rng.uniform((0.08, 0.08, 0.02), (0.4, 0.3, 0.22))
    center = 0, 0, size[2] / 2
    if kind == 2:
        return sample_soft_object(rng, center, size)
    return make_boxes(center, size, sample_packaging(rng))


def sample_computer(rng: Generator) -> Mesh:
    """Return a laptop, or a monitor with a keyboard."""
    case, screen = make_material(sample_color(rng, 0.7), 0.2), sample_photo(rng, 0.6)
    screen = screen if rng.random() < 0.6 else make_material(0.05, 0.5)
    width, bottom, back = (0.34, 0.02, 0.0) if rng.random() < 0.4 else (0.55, 0.13, 0.2)
    centers = [(0, back, bottom + 0.3 * width), (0, -0.12, 0.012), (0, back + 0.03, bottom / 2)]
    sizes = [(width, 0.03, 0.6 * width), (0.36, 0.22 - back / 3, 0.02), (0.12, 0.06, bottom)]
    display = make_boxes(np.add(centers[0], (0, -0.01, 0)), np.multiply(sizes[0], 0.9), screen)
    return merge_meshes([make_boxes(centers, sizes, case), display])


def sample_table(rng: Generator, width: float, depth: float, finish: np.ndarray) -> Mesh:
    """Return a table with clutter on it."""
    parts = [
        make_boxes((0, 0, TABLE_HEIGHT - 0.02), (width, depth, 0.04), finish),
        make_legs(width - 0.1, depth - 0.1, TABLE_HEIGHT - 0.03, make_material(sample_color(rng))),
    ]
    for x, y in rng.uniform(-0.42, 0.42, (rng.integers(2 + int(3 * width)), 2)):
        position = x * width, y * depth, TABLE_HEIGHT
        parts.append(sample_small_object(rng).place(position, rng.uniform(0, 7)))
    return merge_meshes(parts)


def sample_sofa(rng: Generator, seat_count: int) -> Mesh:
    cover, width, roundness = sample_fabric(rng), 0.62 * seat_count, rng.uniform(0.25, 0.55)
    parts = [make_ellipsoid((0, 0.32, 0.48), (width + 0.2, 0.25, 0.9), cover, roundness)]
    for x in (np.arange(seat_count) - (seat_count - 1) / 2) * 0.62:
        parts.append(make_ellipsoid((x, -0.05, 0.24), (0.64, 0.66, 0.46), cover, roundness))
    for x in (-width / 2 - 0.08, width / 2 + 0.08):
        parts.append(make_ellipsoid((x, 0, 0.32), (0.2, 0.76, 0.64), cover, roundness))
    return merge_meshes(parts)


def sample_bulky_object(rng: Generator, length: float) -> Mesh:
    """Return something of a vehicle's proportions, about `length` meters along x.

    It is a row of seats, a counter or container, a covered heap, or a round bed or table.
    """
    plain = make_material(sample_color(rng, 0.55), 0.4 * rng.random() ** 2)
    finish = sample_item(rng, (plain, sample_fabric(rng), sample_surface(rng)), (2, 1, 1))
    size, kind = length * rng.uniform((1, 0.25, 0.16), (1, 0.55, 0.42)), rng.integers(6)
    center, roundness = (0, 0, size[2] / 2), rng.uniform(0.1, 0.5)
    if kind < 3:
        count = rng.integers(2, 6)
        size *= (rng.uniform(0.9, 1.05) / count, 0.8, 0.7)
        parts = [make_ellipsoid((0, 0, size[2] / 2), size, finish, roundness)]
        if rng.random() < 0.6:
            backrest = size * (0, 0.38, 1.1), size * (1, 0.26, rng.uniform(0.6, 1.6))
            parts.append(make_ellipsoid(*backrest, finish, roundness))
        seat, bend = merge_meshes(parts), rng.normal(0, 0.3) / length
        offsets = (np.arange(count) - (count - 1) / 2) * length / count
        return merge_meshes([seat.place((x, bend * x**2, 0), 2 * bend * x) for x in offsets])
    if kind == 3:
        parts = [make_ellipsoid(center, size, finish, roundness / 2)]
    elif kind == 4:
        return sample_soft_object(rng, center, size)
    else:
        size[2] /= 2
        parts = [make_cylinder((0, 0, 0), (0, 0, size[2]), 0.4 * length, finish)]
    for _ in range(rng.integers(4)):
        extent = size * rng.uniform((0.1, 0.2, 0.05), (0.4, 0.8, 0.6))
        position = size * rng.uniform((-0.28, -0.1, 1), (0.28, 0.1, 1))
        parts.append(make_boxes(position, extent, sample_surface(rng)))
    return merge_meshes(parts)


def sample_post(rng: Generator) -> Mesh:
    """Return a bollard, a hydrant or a parking meter: a person's height or less, with a head."""
    paint, height = make_material(sample_color(rng, 0.5), 0.2), rng.uniform(0.6, 1.7)
    radius, head_size = rng.uniform(0.04, 0.16), rng.uniform(0.1, 0.4, 3)
    head_paint = paint if rng.random() < 0.5 else sample_packaging(rng)
    head = make_ellipsoid((0, 0, height), head_size, head_paint, rng.uniform(0.2, 1))
    return merge_meshes([make_cylinder((0, 0, 0), (0, 0, height), radius, paint), head])


def sample_shelf(rng: Generator, width: float, height: float) -> Mesh:
    """Return a shelf, 0.5 m deep, with goods or books on every board."""
    levels = np.linspace(0.1, height, max(2, int(height / 0.36) + 1))
    finish, pitch = sample_surface(rng), rng.uniform(0.08, 0.3)
    x, z = (
        grid.ravel() for grid in np.meshgrid(np.arange(pitch, width, pitch) - width / 2, levels)
    )
    sizes = rng.uniform((0.6 * pitch, 0.2, 0.1), (pitch, 0.46, 0.3), (len(x), 3))
    is_stocked = rng.random(len(x)) < rng.uniform(0.5, 1)
    is_stocked[0] = True
    centers = np.c_[x - pitch / 2, 0 * x, z + sizes[:, 2] / 2]
    goods = np.repeat([sample_packaging(rng) for _ in range(7)], rng.integers(1, 4, 7), axis=0)
    return merge_meshes(
        [
            make_boxes(levels[:, None] * (0, 0, 1), (width, 0.5, 0.03), finish),
            make_boxes((0, 0.24, height / 2), (width, 0.03, height), finish),
            make_boxes(centers[is_stocked], sizes[is_stocked], goods),
        ]
    )


def sample_leaves(rng: Generator, centers: np.ndarray, length: float) -> Mesh:
    """Return a randomly oriented leaf at each of the (N, 3) `centers`."""
    along, across = rng.normal(0, length / 2, (2, len(centers), 3)) * (1, 1, 0.6)
    corners = centers[:, None] + np.stack([along, across / 2, -along, -across / 2], axis=1)
    return make_quads(corners, [sample_foliage(rng) for _ in range(2)])


def sample_plant(rng: Generator) -> Mesh:
    radius, height = rng.uniform(0.08, 0.22), rng.uniform(0.5, 1.7)
    pot = make_cylinder((0, 0, 0), (0, 0, 0.35), rng.uniform(0.1, 0.2), sample_surface(rng), 1.3)
    centers = rng.normal(
        (0, 0, height * 0.7), (radius, radius, height / 6), (rng.integers(40, 300), 3)
    )
    return merge_meshes([pot, sample_leaves(rng, centers, rng.uniform(0.06, 0.2))])


def sample_floor_object(rng: Generator) -> Mesh:
    """Return a free-standing object with a footprint of about 0.6 m."""
    kinds = ("chair", "plant", "bag", "bin", "boxes", "stand", "cabinet", "sculpture", "post")
    kind = sample_item(rng, (*kinds, "stool"), (4, 3, 3, 2, 2, 2, 2, 3, 3, 4))
    if kind == "stool":
        return sample_stool(rng, rng.uniform(0.4, 0.85))
    if kind == "post":
        return sample_post(rng)
    if kind == "chair":
        return sample_chair(rng)
    if kind == "plant":
        return sample_plant(rng)
    if kind == "bag":
        size = rng.uniform((0.3, 0.2, 0.2), (0.6, 0.45, 0.7))
        return sample_soft_object(rng, (0, 0, size[2] / 2), size)
    plastic = make_material(sample_color(rng, 0.45), rng.uniform(0, 0.4))
    if kind == "bin":
        height, radius = rng.uniform(0.3, 1), rng.uniform(0.12, 0.26)
        lid = make_ellipsoid((0, 0, height), (2 * radius, 2 * radius, 0.1), sample_fabric(rng))
        return merge_meshes([make_cylinder((0, 0, 0), (0, 0, height), radius, plastic, 1.15), lid])
    if kind == "stand":  # a coat rack, a lamp or a sign
        height = rng.uniform(1, 1.8)
        parts = [make_cylinder((0, 0, 0), (0, 0, height), 0.025, plastic)]
        parts.append(make_cylinder((0, 0, 0), (0, 0, 0.04), 0.2, plastic))
        for size in rng.uniform((0.2, 0.1, 0.2), (0.5, 0.3, 0.9), (rng.integers(1, 4), 3)):
            parts.append(
                sample_soft_object(rng, (*rng.normal(0, 0.1, 2), height - size[2] / 2), size)
            )
        return merge_meshes(parts)
    if kind == "cabinet":
        size = rng.uniform((0.4, 0.35, 0.5), (0.9, 0.6, 1.8))
        cabinet = make_boxes((0, 0, size[2] / 2), size, sample_surface(rng))
        return merge_meshes([cabinet, sample_small_object(rng).place((0, 0, size[2]))])
    parts, height = [], 0.0
    for size in rng.uniform(0.15, (0.6, 0.5, 0.5), (rng.integers(1, 5), 3)):
        center = *rng.normal(0, 0.07, 2), height + size[2] / 2
        material = sample_item(rng, (sample_packaging, sample_wood, sample_fabric))(rng)
        if kind == "boxes":
            parts.append(make_boxes(center, size, material).place(0, rng.normal(0, 0.4)))
        else:
            parts.append(make_ellipsoid(center, size, material, rng.uniform(0.2, 1.2)))
        height += size[2] * (1 if kind == "boxes" else 0.7)
    return merge_meshes(parts)
