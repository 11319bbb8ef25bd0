"""Triangle meshes, and the primitives from which objects are assembled."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from recipes.scenes.rasterizer import compute_vertex_normals


class Mesh(NamedTuple):
    vertices: np.ndarray  # (V, 3) meters
    normals: np.ndarray  # (V, 3), of any length and either sign
    uvs: np.ndarray  # (V, 2) texture coordinates
    faces: np.ndarray  # (F, 3) vertex indices
    face_materials: np.ndarray  # (F,) indices into `materials`
    materials: np.ndarray  # (M, MATERIAL_COLUMNS)

    def transform(self, matrix: np.ndarray, translation: ArrayLike = 0) -> Mesh:
        """Apply the (3, 3) `matrix`, which must be close to a similarity, then `translation`."""
        vertices = self.vertices @ matrix.T + translation
        return self._replace(vertices=vertices, normals=self.normals @ matrix.T)

    def place(self, position: ArrayLike, yaw: float = 0.0) -> Mesh:
        """Rotate by `yaw` radians about z, then translate to the (3,) `position`."""
        return self.transform(make_rotation(2, yaw), position)


def make_rotation(axis: int, angle: float) -> np.ndarray:
    """Return the right-handed rotation by `angle` radians about coordinate axis `axis`."""
    matrix, first, second = np.eye(3), (axis + 1) % 3, (axis + 2) % 3
    matrix[first, first] = matrix[second, second] = math.cos(angle)
    matrix[second, first], matrix[first, second] = math.sin(angle), -math.sin(angle)
    return matrix


def merge_meshes(meshes: Sequence[Mesh]) -> Mesh:
    merged = Mesh(*map(np.concatenate, zip(*meshes, strict=True)))
    counts = np.array([(len(mesh.vertices), len(mesh.materials)) for mesh in meshes])
    offsets = np.repeat(counts.cumsum(0) - counts, [len(mesh.faces) for mesh in meshes], axis=0)
    return merged._replace(
        faces=merged.faces + offsets[:, :1], face_materials=merged.face_materials + offsets[:, 1]
    )


def project_uvs(vertices: np.ndarray) -> np.ndarray:
    """Return an oblique projection, which degenerates on no axis-aligned plane."""
    return vertices @ np.array([[1, 0], [0.8, 0.4], [0, 1]])


def make_smooth_mesh(
    vertices: np.ndarray, faces: np.ndarray, materials: ArrayLike, face_materials=None
) -> Mesh:
    if face_materials is None:
        face_materials = np.zeros(len(faces), int)
    normals, uvs = compute_vertex_normals(vertices, faces), project_uvs(vertices)
    return Mesh(vertices, normals, uvs, faces, face_materials, np.atleast_2d(materials))


@cache
def make_grid_faces(row_count: int, column_count: int) -> np.ndarray:
    """Triangulate a grid of vertices in row-major order: two consecutive faces for each cell."""
    corners = np.arange(row_count * column_count).reshape(row_count, -1)[:-1, :-1].reshape(-1, 1)
    offsets = np.array([0, 1, column_count + 1, 0, column_count + 1, column_count])
    return (corners + offsets).reshape(-1, 3)


def make_quads(corners: ArrayLike, materials: ArrayLike, group_size: int = 1) -> Mesh:
    """Return flat (N, 4, 3) quads. Each `group_size` of them take the next of `materials`."""
    corners, materials = np.asarray(corners, float).reshape(-1, 4, 3), np.atleast_2d(materials)
    first, second = corners[:, 2] - corners[:, 0], corners[:, 3] - corners[:, 1]
    normals = first[:, [1, 2, 0]] * second[:, [2, 0, 1]]
    normals -= first[:, [2, 0, 1]] * second[:, [1, 2, 0]]
    uv_axes = np.array([[1, 2], [0, 2], [0, 1]])[np.abs(normals).argmax(axis=1)]
    uvs = np.take_along_axis(corners, uv_axes[:, None], axis=2).reshape(-1, 2)
    indices = np.arange(len(corners))
    faces = (4 * indices[:, None] + [0, 1, 2, 0, 2, 3]).reshape(-1, 3)
    face_materials = (indices // group_size % len(materials)).repeat(2)
    return Mesh(corners.reshape(-1, 3), normals.repeat(4, 0), uvs, faces, face_materials, materials)


_SQUARE = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])
# Four sides and the top: no camera is below a box.
_CUBE_SIDES = np.array(
    [np.insert(_SQUARE, axis, side, axis=1) for axis in range(3) for side in (0.5, -0.5)][:5]
)


def make_boxes(centers: ArrayLike, sizes: ArrayLike, materials: ArrayLike) -> Mesh:
    """Return axis-aligned boxes from (N, 3) or (3,) `centers` and `sizes`."""
    centers, sizes = (np.reshape(array, (-1, 1, 1, 3)) for array in (centers, sizes))
    return make_quads(centers + sizes * _CUBE_SIDES, materials, len(_CUBE_SIDES))


def make_rectangles(centers: ArrayLike, sizes: ArrayLike, materials: ArrayLike) -> Mesh:
    """Return horizontal rectangles from (N, 3) `centers` and (N, 2) `sizes`."""
    corners = np.reshape(sizes, (-1, 1, 2)) * _SQUARE @ np.eye(2, 3)
    return make_quads(np.reshape(centers, (-1, 1, 3)) + corners, materials)


_LATITUDES, _LONGITUDES = np.meshgrid(
    np.linspace(-np.pi / 2, np.pi / 2, 9), np.linspace(0, 2 * np.pi, 13), indexing="ij"
)
_CIRCLES = np.stack([np.cos(_LONGITUDES), np.sin(_LONGITUDES)], axis=-1)
_SPHERE = np.dstack([_CIRCLES * np.cos(_LATITUDES)[..., None], np.sin(_LATITUDES)]).reshape(-1, 3)
_SPHERE = _SPHERE.round(9)


def make_ellipsoid(
    center: ArrayLike, size: ArrayLike, material: np.ndarray, roundness: float = 1.0
) -> Mesh:
    """Return a superellipsoid: `roundness` 1 is an ellipsoid, and near 0 a rounded box."""
    signs, lengths, size = np.sign(_SPHERE), np.abs(_SPHERE), np.asarray(size)
    vertices = signs * lengths**roundness * size / 2 + center
    normals = signs * lengths ** (2 - roundness) * size.min() / size
    faces = make_grid_faces(*_LATITUDES.shape)
    face_materials = np.zeros(len(faces), int)
    return Mesh(vertices, normals, project_uvs(vertices), faces, face_materials, material[None])


def make_cylinder(
    start: ArrayLike, end: ArrayLike, radius: float, material: np.ndarray, taper: float = 1.0
) -> Mesh:
    """Return a capped cylinder, whose radius at `end` is `taper` times `radius`."""
    start, end = np.asarray(start, float), np.asarray(end, float)
    x, y, z = axis = (end - start) / math.dist(start, end)
    first = np.array([0, z, -y] if abs(x) < 0.9 else [-z, 0, x])
    first /= math.hypot(*first)
    second = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]]) @ first
    ring = _CIRCLES[0, :: 1 if radius > 0.06 else 3] @ np.array([first, second])
    radii = radius * np.array([0, 1, 1, taper, taper, 0])[:, None, None]
    vertices = (np.array([start] * 3 + [end] * 3)[:, None] + radii * ring).reshape(-1, 3)
    cap = 0 * ring + axis
    normals = np.concatenate([cap, cap, ring, ring, cap, cap])
    faces = make_grid_faces(6, len(ring)).reshape(5, -1, 3)[::2].reshape(-1, 3)
    face_materials = np.zeros(len(faces), int)
    return Mesh(vertices, normals, project_uvs(vertices), faces, face_materials, material[None])
