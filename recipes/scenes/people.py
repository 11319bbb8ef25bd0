"""Clothed, posed people, from the bodies that `assets.build_bodies` made."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.random import Generator
from scipy import sparse

from recipes.scenes import materials
from recipes.scenes.assets import BONES
from recipes.scenes.materials import sample_fabric, sample_item, sample_pattern
from recipes.scenes.mesh import (
    Mesh,
    make_cylinder,
    make_ellipsoid,
    make_rotation,
    make_smooth_mesh,
    merge_meshes,
    project_uvs,
)
from recipes.scenes.rasterizer import compute_vertex_normals

POSES = ("stand", "walk", "sit", "bend", "crouch")
SEAT_HEIGHT = 0.46
SKIN, HAIR, TOP, TROUSERS, SHOES, SHIRT, BAG, HAT, EYES = range(9)  # material indices
_ROOT, _WAIST, _CHEST, _NECK, _HEAD = range(5)  # bone indices
_NEW_MESH_PROBABILITY = 0.3  # otherwise an earlier mesh gets new materials, which is faster


def sample_outfit(rng: Generator) -> np.ndarray:
    """Return the materials from `SKIN` to `EYES`."""
    skin = np.array([0.88, 0.68, 0.58]) * (1.05 - 0.72 * rng.random() ** 2) + rng.normal(
        0, 0.015, 3
    )
    hair_colors = (
        materials.sample_gray(rng, 0.04, 0.14),
        np.array([0.27, 0.19, 0.13]) * rng.uniform(0.5, 1.5),
        np.array([0.66, 0.54, 0.38]) * rng.uniform(0.7, 1.2),
        materials.sample_gray(rng, 0.35, 0.75),
        skin,
    )
    hair = sample_item(rng, hair_colors, (48, 30, 9, 8, 5))
    denim = np.array([0.17, 0.22, 0.34]) * rng.uniform(0.5, 2)
    trousers = denim if rng.random() < 0.35 else materials.sample_color(rng, 0.55)
    return np.stack(
        [
            sample_pattern(rng, skin, "noise", 1, 0.12, 0.08),
            sample_pattern(rng, hair, "grain", 0.6, 0.7, rng.uniform(0, 0.2)),
            sample_fabric(rng),
            sample_pattern(rng, trousers, "wrinkles", 0.9, 0.4),
            materials.make_material(materials.sample_color(rng, 0.55)),
            *(sample_fabric(rng) for _ in (SHIRT, BAG, HAT)),
            materials.make_material(skin * rng.uniform(0.3, 0.7)),
        ]
    )


def align_vectors(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the smallest rotation from the direction of `source` to the unit vector `target`."""
    source = source / np.linalg.norm(source)
    skew = np.outer(target, source) - np.outer(source, target)
    return np.eye(3) + skew + skew @ skew / (1.0001 + source @ target)


def sample_rotations(rng: Generator, pose: str, joints: np.ndarray) -> dict[int, np.ndarray]:
    """Return world rotations by bone index. A bone without one follows its parent."""
    lean = {
        "sit": rng.normal(0.1, 0.3),
        "bend": rng.uniform(0.5, 1.4),
        "crouch": rng.uniform(0.3, 0.9),
    }.get(pose, rng.normal(0.05, 0.08))
    twist, nod = rng.normal(0, 0.18), rng.normal(0.15, 0.25)
    rotations = {
        bone: make_rotation(2, yaw)
        @ make_rotation(1, rng.normal(0, 0.06))
        @ make_rotation(0, pitch)
        for bone, pitch, yaw in (
            (_ROOT, 0.4 * lean, 0),
            (_WAIST, 0.75 * lean, 0.5 * twist),
            (_CHEST, lean, twist),
            (_NECK, 0.9 * lean + 0.5 * nod, twist),
            (_HEAD, 0.6 * lean + nod, twist + rng.normal(0, 0.4)),
        )
    }
    stride = rng.uniform(-0.42, 0.42) if pose == "walk" else 0
    hands_are_busy = rng.random() < {"sit": 0.85, "walk": 0.3}.get(pose, 0.55)
    for side, suffix in ((1, "L"), (-1, "R")):
        # Each limb has a pitch (0 hangs down, pi / 2 points forward) and an outward angle.
        thigh = side * stride + rng.normal(0.03, 0.06), rng.normal(0.04, 0.05)
        shin = thigh[0] - rng.uniform(0, 1.3) * abs(stride) - 0.05, rng.normal(0.02, 0.04)
        if pose == "sit":
            thigh = rng.normal(1.45, 0.12), rng.normal(0.13, 0.17)
            shin = rng.normal(0.1, 0.4), rng.normal(0, 0.15)
        elif pose == "crouch":
            thigh, shin = (rng.normal(1.7, 0.2), rng.uniform(0.1, 0.4)), (rng.normal(-0.7, 0.1), 0)
        arm = -0.8 * side * stride + rng.normal(0, 0.12), rng.uniform(0.1, 0.3)
        forearm = arm[0] + rng.uniform(0.1, 0.6), rng.normal(0.05, 0.1)
        if hands_are_busy and rng.random() < 0.85:
            arm = 1.1 * rng.random() ** 1.5, rng.uniform(0.1, 0.5)
            forearm = rng.normal(1.6, 0.3) + (rng.random() < 0.2), rng.uniform(-1, 0.2)
        if rng.random() < 0.04:
            arm = rng.uniform(0.8, 2.4), rng.uniform(0.1, 1.1)
            forearm = arm[0] + rng.uniform(0, 1), rng.uniform(-0.6, 0.8)
        limbs = {"upperleg01": thigh, "lowerleg01": shin, "upperarm01": arm, "lowerarm01": forearm}
        for name, (pitch, outward) in limbs.items():
            bone, length = BONES.index(f"{name}.{suffix}"), np.cos(outward)
            target = [side * np.sin(outward), -np.sin(pitch) * length, -np.cos(pitch) * length]
            rotations[bone] = align_vectors(joints[bone + 1] - joints[bone], np.array(target))
    return rotations


class PersonGenerator:
    def __init__(self, asset_directory: Path) -> None:
        with np.load(asset_directory / "bodies.npz") as arrays:
            self.bodies, self.joints, self.eyes = (
                arrays["vertices"],
                arrays["joints"],
                arrays["eyes"],
            )
            self.faces, self.parents = arrays["faces"].astype(int), arrays["parents"]
            self.weights = arrays["weights"].astype(float)
        edges = self.faces.ravel(), np.roll(self.faces, 1, axis=1).ravel()
        adjacency = sparse.csr_array((np.ones(self.faces.size), edges))
        adjacency = adjacency + adjacency.T
        self.smoothing = sparse.diags_array(1 / adjacency.sum(axis=1).clip(1)) @ adjacency
        self.parts = np.array([name.split(".")[0] for name in BONES])[self.weights.argmax(axis=1)]
        self.meshes = defaultdict(list)

    def sample_person(self, rng: Generator, pose: str) -> Mesh:
        """Return a person in one of `POSES`. A seated one is on a seat at `SEAT_HEIGHT`."""
        meshes = self.meshes[pose]
        if len(meshes) < 4 or rng.random() < _NEW_MESH_PROBABILITY:
            meshes.append(mesh := self._build_mesh(rng, pose))
        else:
            mesh = sample_item(rng, meshes[-40:])
        return mesh._replace(materials=sample_outfit(rng))

    def _select_parts(self, *names: str) -> np.ndarray:
        return np.logical_or.reduce([self.parts == name for name in names])

    def _assign_materials(self, rng: Generator, vertices: np.ndarray, index: int) -> np.ndarray:
        """Return the material index of each of body `index`'s rest `vertices`."""
        (x, y, z), joints, eye = vertices.T, self.joints[index], self.eyes[index]
        is_arm = self._select_parts("upperarm01", "lowerarm01", "wrist")
        regions = np.full(len(vertices), TOP)
        regions[~is_arm & (z < joints[_ROOT, 2] + rng.uniform(-0.12, 0.1))] = TROUSERS
        if rng.random() < 0.25:  # an open jacket
            regions[(regions == TOP) & (np.abs(x) < rng.uniform(0.03, 0.08)) & (y < -0.04)] = SHIRT
        shoulder = joints[BONES.index("upperarm01.L")]
        shoulder_distance = np.hypot(np.abs(x) - shoulder[0], z - shoulder[2])
        regions[
            is_arm & (shoulder_distance > (rng.uniform(0.03, 0.33) if rng.random() < 0.45 else 1))
        ] = SKIN
        if rng.random() < 0.15:
            regions[z < joints[BONES.index("lowerleg01.L"), 2] + rng.uniform(0, 0.2)] = SKIN
        regions[self._select_parts("foot")] = SHOES
        is_head = self._select_parts("head", "neck01")
        regions[is_head | self._select_parts("wrist")] = SKIN
        regions[(np.hypot(np.abs(x) - eye[0], z - eye[2] - 0.006) < 0.02) & (y < eye[1])] = EYES
        hairline = rng.uniform(0.035, 0.075) - (y - eye[1] - 0.02).clip(0, 0.11) * rng.uniform(
            1, 1.6
        )
        regions[is_head & (z > eye[2] + hairline)] = HAIR
        if rng.random() < 0.15:
            regions[is_head & (z > eye[2] + 0.03)] = HAT
        return regions

    def _sample_accessories(
        self, rng: Generator, pose: str, index: int, has_hat: bool
    ) -> list[tuple[int, int, Mesh]]:
        """Return the bone, material index and rest mesh of hair, hats, bags and skirts."""
        joints, eye, unset = self.joints[index], self.eyes[index], materials.make_material(0)
        skull, accessories = np.array([0, eye[1] + 0.075, eye[2]]), []

        def attach_ellipsoid(
            bone: int, material: int, center, size, roundness: float = 1.0
        ) -> None:
            accessories.append((bone, material, make_ellipsoid(center, size, unset, roundness)))

        if (style := rng.random()) < 0.27:
            length = rng.uniform(0.24, 0.48)
            size = rng.uniform(0.19, 0.25), 0.17, length
            attach_ellipsoid(_NECK, HAIR, np.add(skull, (0, 0.06, 0.09 - length / 2)), size, 0.8)
        elif style < 0.38:
            length = rng.uniform(0.08, 0.25)
            attach_ellipsoid(
                _HEAD, HAIR, np.add(skull, (0, 0.12, 0.1 - length / 2)), (0.08, 0.09, length)
            )
        if has_hat and rng.random() < 0.6:
            attach_ellipsoid(_HEAD, HAT, np.add(skull, (0, -0.1, 0.04)), (0.16, 0.2, 0.02))
        if rng.random() < 0.2:  # a hood or a scarf
            center = np.add(joints[_NECK], (0, 0.05, 0))
            attach_ellipsoid(
                _CHEST, sample_item(rng, (TOP, TOP, SHIRT)), center, (0.25, 0.22, 0.13)
            )
        if pose != "sit" and rng.random() < 0.17:
            size = rng.uniform((0.26, 0.14, 0.34), (0.34, 0.24, 0.48))
            attach_ellipsoid(_CHEST, BAG, np.add(joints[_CHEST], (0, 0.15, 0.04)), size, 0.6)
        if pose != "sit" and rng.random() < 0.15:
            size = rng.uniform((0.08, 0.2, 0.2), (0.16, 0.38, 0.34))
            center = rng.choice([-0.24, 0.24]), 0, joints[_ROOT, 2] + rng.uniform(-0.3, 0.1)
            attach_ellipsoid(_ROOT, BAG, center, size, 0.5)
        if pose in ("stand", "walk") and rng.random() < 0.2:  # a skirt or a long coat
            waist, hem = (np.add(joints[_ROOT], (0, 0, z)) for z in (0.1, -rng.uniform(0.25, 0.6)))
            skirt = make_cylinder(waist, hem, 0.17, unset, rng.uniform(1.3, 1.7))
            skirt = skirt.transform(np.diag([1, 0.85, 1]))
            accessories.append((_ROOT, sample_item(rng, (TOP, TROUSERS)), skirt))
        if rng.random() < 0.15:  # a phone or a book
            wrist = BONES.index("wrist.R")
            center = np.add(joints[wrist], (-0.03, -0.08, -0.03))
            attach_ellipsoid(
                wrist, BAG, center, np.array([0.09, 0.15, 0.03]) * rng.uniform(1, 2), 0.3
            )
        return accessories

    def _build_mesh(self, rng: Generator, pose: str) -> Mesh:
        index = rng.integers(len(self.bodies))
        vertices, joints = self.bodies[index].astype(float), self.joints[index].astype(float)
        regions = self._assign_materials(rng, vertices, index)
        top = 0.01 + 0.04 * rng.random() ** 2
        hair, trousers = rng.uniform(0.006, 0.028), rng.uniform(0.008, 0.025)
        thickness = np.array([0, hair, top, trousers, 0.014, top / 2, 0, 0.022, 0])[regions]
        waves = np.sin(vertices @ rng.normal(0, 32, (3, 6)) + rng.uniform(0, 7, 6))
        is_covered, uvs = thickness[:, None] > 0, project_uvs(vertices + rng.random(3))
        for _ in range(3):  # clothes hide the anatomy
            vertices = np.where(is_covered, self.smoothing @ vertices, vertices)
        offsets = compute_vertex_normals(vertices, self.faces) * thickness[:, None]
        folds = offsets * 0.2 * waves.sum(axis=1, keepdims=True)
        vertices += self.smoothing @ (self.smoothing @ offsets + folds)

        # Forward kinematics, then linear blend skinning.
        rotations, transforms = sample_rotations(rng, pose, joints), np.zeros((len(BONES), 3, 4))
        for bone, parent in enumerate(self.parents):
            origin = transforms[parent] @ np.append(joints[bone], 1) if bone else np.zeros(3)
            transforms[bone, :, :3] = rotation = rotations.get(bone, transforms[parent, :, :3])
            transforms[bone, :, 3] = origin - rotation @ joints[bone]
        blended = (self.weights @ transforms.reshape(-1, 12)).reshape(-1, 3, 4)
        vertices = np.einsum("vij,vj->vi", blended[..., :3], vertices) + blended[..., 3]

        body = make_smooth_mesh(vertices, self.faces, materials.make_material(0))
        accessories = self._sample_accessories(rng, pose, index, HAT in regions)
        parts, face_materials = [body._replace(uvs=uvs)], [regions[self.faces[:, 0]]]
        for bone, material, mesh in accessories:
            parts.append(mesh.transform(transforms[bone, :, :3], transforms[bone, :, 3]))
            face_materials.append(np.full(len(mesh.faces), material))
        mesh = merge_meshes(parts)._replace(face_materials=np.concatenate(face_materials))
        height = SEAT_HEIGHT + 0.11 if pose == "sit" else -vertices[:, 2].min()
        return mesh.place((0, 0, height))
