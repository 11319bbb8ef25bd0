"""Indoor layouts: offices, meeting rooms, shops and halls."""

import numpy as np

from recipes.scenes import furniture, materials
from recipes.scenes.materials import sample_item, sample_pattern
from recipes.scenes.mesh import Mesh, make_boxes, make_cylinder, make_rectangles, make_rotation
from recipes.scenes.scene import Scene

_LARGE_ROOM_PROBABILITY = 0.3


def sample_floor(rng: np.random.Generator) -> np.ndarray:
    if (kind := rng.random()) < 0.15:
        return materials.sample_wood(rng)
    color = materials.sample_gray(rng, 0.2, 0.85) + rng.normal(0, 0.025, 3)
    color = color if rng.random() < 0.8 else materials.sample_color(rng, 0.1)
    if kind < 0.35:
        return materials.sample_photo(rng, 4, color, rng.uniform(0.1, 0.6))
    pattern = sample_item(rng, ("tiles", "noise", "grain", "print"), (5, 4, 1, 0.5))
    return sample_pattern(rng, color, pattern, 3.5, 0.45, 0.4 * rng.random() ** 2)


def add_walls(scene: Scene) -> None:
    """Add a wall on each side of `scene.bounds`, with doors, posters and shelves along it."""
    rng, finish, height = scene.rng, materials.sample_surface(scene.rng), scene.camera_height + 0.3
    (left, front), (right, back) = scene.bounds
    for distance, yaw in ((back, 0), (-left, np.pi / 2), (-front, np.pi), (right, -np.pi / 2)):
        rotation = make_rotation(2, yaw)[:2, :2]
        scene.add(make_boxes((0, distance + 0.1, height / 2), (50, 0.2, height), finish), yaw=yaw)
        for x in np.arange(-10, 10, 1.4):
            position, kind = rotation @ (x, distance - 0.3), rng.random()
            if kind > 0.65 or not scene.is_visible(position, 1.2):
                continue
            if kind < 0.35:
                size = rng.uniform((0.4, 0.04, 0.4), (1.3, 0.1, 2.1))
                panel = (
                    materials.sample_photo(rng, 1.5)
                    if kind < 0.2
                    else materials.sample_surface(rng)
                )
                scene.add(make_boxes((x, distance, 2.1 - size[2] / 2), size, panel), yaw=yaw)
            elif scene.reserve(position, 0.29):
                shelf = furniture.sample_shelf(rng, 1.3, rng.uniform(0.8, 2.1))
                scene.add(
                    shelf if kind < 0.5 else furniture.sample_floor_object(rng), position, yaw
                )


def add_seat(scene: Scene, chair: Mesh, position, yaw: float, occupancy: float) -> None:
    """Add `chair`, with a person on it with probability `occupancy`, or else perhaps a coat."""
    rng = scene.rng
    if not scene.is_visible(position, 0.8) or not scene.reserve(position, 0.24):
        return
    is_occupied = rng.random() < occupancy
    yaw += rng.normal(0, 0.25 if is_occupied or rng.random() < 0.6 else 1.5)
    scene.add(chair, position, yaw)
    if is_occupied:
        scene.add_person(position + make_rotation(2, yaw)[:2, 1] * 0.06, yaw, "sit")
    elif (kind := rng.random()) < 0.2:
        center, size = (
            ((0, 0.3, 0.7), (0.52, 0.2, 0.65)) if kind < 0.12 else ((0, 0, 0.6), [0.35] * 3)
        )
        scene.add(furniture.sample_soft_object(rng, center, size), position, yaw)


def add_tables(scene: Scene, points: np.ndarray, occupancy: float, has_computers: bool) -> None:
    """Add tables with seats along one or both of their long sides."""
    rng, chair = scene.rng, furniture.sample_chair(scene.rng)
    finish, pitch = materials.sample_surface(rng), rng.uniform(0.95, 1.5) if has_computers else 0.7
    for _ in range(rng.integers(2, 9)):
        center, seat_count, depth = (
            sample_item(rng, points),
            rng.integers(1, 5),
            rng.uniform(0.7, 1.4),
        )
        yaw = rng.integers(4) * np.pi / 2
        rotation = make_rotation(2, yaw)[:2, :2]
        offsets = (np.arange(seat_count) - (seat_count - 1) / 2) * pitch
        if not scene.is_free(center, 0.3 * seat_count * pitch + 0.3):
            continue
        scene.add(furniture.sample_table(rng, seat_count * pitch, depth, finish), center, yaw)
        for side in (-1, 1)[: 1 + (depth > 0.85)]:
            facing = yaw + np.pi * (side < 0)
            for x in offsets:
                position = center + rotation @ (x, side * (depth / 2 + rng.uniform(0.05, 0.45)))
                add_seat(scene, chair, position + rng.normal(0, 0.05, 2), facing, occupancy)
                if rng.random() < (0.8 if has_computers else 0.15):
                    computer = furniture.sample_computer(rng).place((0, 0, furniture.TABLE_HEIGHT))
                    position = center + rotation @ (x, side * (depth / 2 - 0.3))
                    scene.add(computer, position, facing + np.pi + rng.normal(0, 0.2))
        for x in offsets:
            scene.block(center + rotation @ (x, 0), max(depth, pitch) / 2)


def add_aisles(scene: Scene, points: np.ndarray) -> None:
    """Add rows of double-sided shop shelves."""
    rng = scene.rng
    pitch, height = rng.uniform(2.1, 3.4), rng.uniform(0.9, min(2, scene.camera_height - 0.8))
    shelves = [furniture.sample_shelf(rng, 1.5, height) for _ in range(3)]
    cells = np.unique(np.round(points / (1.5, pitch)), axis=0)
    for center in (cells + rng.uniform(-0.5, 0.5, 2))[rng.permutation(len(cells))[:16]] * (
        1.5,
        pitch,
    ):
        if rng.random() < 0.85 and scene.reserve(center, 0.7):
            for side, yaw in ((-0.25, 0), (0.25, np.pi)):
                scene.add(sample_item(rng, shelves), center + np.array([0, side]), yaw)


def add_lounge(scene: Scene, points: np.ndarray, occupancy: float) -> None:
    rng = scene.rng
    for _ in range(rng.integers(1, 4)):
        center, yaw, seat_count = sample_item(rng, points), rng.uniform(0, 7), rng.integers(1, 4)
        if scene.reserve(center, 0.35 * seat_count + 0.2):
            scene.add(furniture.sample_sofa(rng, seat_count), center, yaw)
            for x in (np.arange(seat_count) - (seat_count - 1) / 2) * 0.62:
                if rng.random() < occupancy:
                    scene.add_person(center + make_rotation(2, yaw)[:2, 0] * x, yaw, "sit")


def add_counters(scene: Scene, points: np.ndarray, occupancy: float) -> None:
    """Add counters or round tables, with stools beside them. People stand among the stools."""
    rng, finish = scene.rng, materials.sample_surface(scene.rng)
    for center in rng.choice(points, rng.integers(1, 4)):
        count, height, yaw = rng.integers(1, 6), rng.uniform(0.7, 1.15), rng.uniform(0, 7)
        if not scene.reserve(center, 0.3):
            continue
        if count > 2:
            scene.add(
                make_boxes((0, 0, height / 2), (0.75 * count, 0.5, height), finish), center, yaw
            )
        else:
            scene.add(make_cylinder((0, 0, 0), (0, 0, height), 0.04, finish), center)
            scene.add(make_cylinder((0, 0, height), (0, 0, height + 0.03), 0.35, finish), center)
        stool, side = furniture.sample_stool(rng, height - 0.3), sample_item(rng, (-0.65, 0.65))
        for x in (np.arange(count) - (count - 1) / 2) * 0.75:
            position = center + make_rotation(2, yaw)[:2, :2] @ rng.normal((x, side), 0.07)
            if not scene.reserve(position, 0.2):
                continue
            if rng.random() < occupancy / 2:
                scene.add_person(position, rng.uniform(0, 7), "stand")
            else:
                scene.add(stool, position, rng.uniform(0, 7))


def add_distant_objects(scene: Scene, points: np.ndarray, occupancy: float) -> None:
    """Add distant furniture, as negatives for small detections of people."""
    rng, distances = scene.rng, np.hypot(*points.T)
    points = points[distances >= min(1.8 * scene.camera_height, np.quantile(distances, 0.8))]
    points = rng.normal(rng.choice(points, 60), 0.7)
    add_counters(scene, points, occupancy)
    for position in points[: rng.integers(10, 40)]:
        kind, yaw = rng.random(), rng.uniform(0, 7)
        if kind < 0.35:
            add_seat(scene, furniture.sample_chair(rng), position, yaw, occupancy / 2)
        elif scene.reserve(position, 0.3):
            stool = kind < 0.6 and furniture.sample_stool(rng, rng.uniform(0.4, 0.85))
            scene.add(stool or furniture.sample_floor_object(rng), position, yaw)
    if occupancy:
        scene.add_people(points, rng.integers(4), 2)


def build_room(scene: Scene, has_walls: bool, is_empty: bool, is_lobby: bool = False) -> None:
    """Furnish `scene`, and add people unless it `is_empty`. The first mesh is the floor.

    A lobby is a hall with more furniture of a vehicle's size.
    """
    rng, is_large = scene.rng, scene.rng.random() < _LARGE_ROOM_PROBABILITY
    points = scene.get_floor_points(18 if is_large else 12)
    scene.add(make_rectangles((0, 0, 0), (400, 400), sample_floor(rng)))
    if has_walls:
        nearest = np.abs(points[np.hypot(*points.T).argmin()]).max()
        min_distance = nearest + (8 if is_large else 1.8)
        scene.bounds = (min_distance + 8 * rng.random((2, 2)) ** 1.5) * [[-1], [1]]
        add_walls(scene)
        points = points[((points > scene.bounds[0]) & (points < scene.bounds[1])).all(axis=1)]
    # Half of the samples are uniform in the image, and the others favor the distant floor.
    distances = np.hypot(*points.T) + 0.1
    points = np.vstack([points, rng.choice(points, len(points), p=distances / distances.sum())])
    occupancy = 0 if is_empty else rng.uniform(0.1, 0.8)
    if not is_empty and rng.random() < 0.5:  # before the furniture, which would leave no space
        scene.add_people(points, rng.integers(1, 3), 2)
    kind = sample_item(rng, ("office", "meeting", "shop", "hall"), (4, 3, 2, 3))
    if is_lobby:
        kind = "hall"
        scene.add_bulky_objects(points, 3)
        scene.add_bulky_objects(points, 3)
    if kind == "hall" or rng.random() < 0.4:
        scene.add_bulky_objects(points, 3.5)
    if is_large:
        add_distant_objects(scene, points, occupancy)
    elif rng.random() < 0.35:
        add_counters(scene, points, occupancy)
    if kind == "shop":
        add_aisles(scene, points)
    elif kind != "hall":
        add_tables(scene, points, occupancy, has_computers=kind == "office")
    if rng.random() < 0.25:
        add_lounge(scene, points, occupancy)
    if not is_empty:
        is_busy = kind in ("shop", "hall")
        scene.add_people(points, rng.integers(1, 7) if is_busy else rng.integers(3), 3)
        scene.add_people(points, int(rng.random() < (0.35 if is_busy else 0.08)), 22)
    for position in rng.choice(points, rng.integers(3, 18)):
        if rng.random() < 0.25:
            add_seat(scene, furniture.sample_chair(rng), position, rng.uniform(0, 7), occupancy)
        elif scene.reserve(position, 0.3):
            scene.add(furniture.sample_floor_object(rng), position, rng.uniform(0, 7))
    if rng.random() < 0.2 and np.hypot(*(position := sample_item(rng, points))) > 1.5:
        top, finish = (0, 0, scene.camera_height), materials.sample_surface(rng)
        scene.add(make_cylinder((0, 0, 0), top, rng.uniform(0.05, 0.3), finish), position)
    for position in rng.choice(points, rng.integers(3)):  # mats and stickers
        center, size = (0, 0, rng.uniform(0.003, 0.01)), rng.uniform(0.2, 1.5, 2)
        scene.add(make_rectangles(center, size, materials.sample_fabric(rng)), position)
