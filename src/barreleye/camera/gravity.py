"""Estimate the gravity direction from straight edges and from the orientation of detections."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from barreleye.camera.edges import Edges, compute_edge_scores, compute_tangents, normalize_vectors

Mount = Literal["ceiling", "wall", "table"]
MOUNT_PITCH = {"ceiling": 90.0, "wall": 0.0, "table": -90.0}

_CEILING_DEGREES, _TABLE_DEGREES = 60, 50  # max angles between the optical axis and the vertical
_MAX_WALL_ROLL = np.radians(20)  # a steep camera with more roll is classified as a ceiling mount
_WALL_DEGREES = (25, 125)  # range of angles between a wall camera's axis and gravity
# Edges are symmetric between up and down, so this penalty makes a table mount require detections.
_TABLE_COST = 0.25
# People seen from the side are easier to detect than from above, so without detections a ceiling
# mount is the safer guess: a wrong one is soon revised.
_WALL_COST = 0.12
# The von Mises concentration that models a detector's tolerance to rotation, about 30 degrees.
_CONCENTRATION = 4.0
_CHANCE_SUPPORT = float(np.i0(_CONCENTRATION) * np.exp(-_CONCENTRATION))  # mean over all rotations
# Penalty for a ground object above the horizon, which holds for a rotation-invariant detector too.
_ABOVE_HORIZON_COST = 0.2
_SUPPORT_NOISE = 0.5  # what false detections can give a wrong direction; less is discounted
_EDGE_WEIGHT = 4.0
_AXIS_COUNT = 1200  # a spacing of 4 degrees
_HYPOTHESIS_COUNT = 4
_HYPOTHESIS_SEPARATION = np.radians(25)
_REFINEMENT_STEPS = (0.025, 0.008)  # radians between the points of a 5x5 grid
_AVERAGING_STEP = 0.02  # radians between the points of a 13x13 grid
_SCORE_NOISE = 0.1  # by which the scores of adjacent directions differ on a plateau


@dataclass
class Evidence:
    """Observations that constrain gravity. All vectors are unit vectors in camera axes.

    Per detection: `rays` points to its center, `ups` is the up direction of the view in which it
    was detected, and `grounded` is true if its class stands on the ground.

    Per frame: its `edges`, and `axis_scores`, their scores for each of `_get_axes()`.
    """

    rays: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))
    ups: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))
    weights: np.ndarray = field(default_factory=lambda: np.zeros(0))
    grounded: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    edges: list[Edges] = field(default_factory=list)
    axis_scores: list[np.ndarray] = field(default_factory=list)
    # New detections seldom change the candidates, whose scores are therefore kept for each frame.
    cached_scores: list[dict[bytes, np.ndarray]] = field(default_factory=list)

    def add_edges(self, edges: Edges) -> None:
        """Append the `edges` of one frame."""
        self.edges.append(edges)
        self.axis_scores.append(compute_edge_scores(edges, _get_axes()))
        self.cached_scores.append({})

    def compute_frame_scores(self, grid: np.ndarray) -> list[np.ndarray]:
        """Return each frame's (K,) edge scores for the (K, 3) directions `grid`."""
        key = grid.tobytes()
        for edges, scores in zip(self.edges, self.cached_scores, strict=True):
            if key not in scores:
                scores[key] = compute_edge_scores(edges, grid)
        return [scores[key] for scores in self.cached_scores]

    def extend(self, other: Evidence) -> None:
        """Append all observations of `other`."""
        for name, rows in vars(other).items():
            own = getattr(self, name)
            setattr(self, name, own + rows if isinstance(own, list) else np.r_[own, rows])

    def to_record(self) -> dict[str, Any]:
        """Return the observations as JSON values."""
        columns = self.rays, self.ups, self.weights, self.grounded
        return {
            "detections": [column.tolist() for column in columns],
            "edges": [[column.tolist() for column in edges] for edges in self.edges],
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Evidence:
        rays, ups, weights, grounded = record["detections"]
        evidence = cls(
            np.reshape(rays, (-1, 3)),
            np.reshape(ups, (-1, 3)),
            np.array(weights),
            np.array(grounded, bool),
        )
        for columns in record["edges"]:
            normals, midpoints, weights = (np.array(column, np.float32) for column in columns)
            evidence.add_edges(Edges(normals.reshape(-1, 3), midpoints.reshape(-1, 3), weights))
        return evidence

    def compute_upright_support(self, candidates: np.ndarray) -> np.ndarray:
        """Score (N, 3) gravity `candidates` by the weight of upright detections, above chance."""
        candidates, rays, ups = (
            part.astype(np.float32) for part in (candidates, self.rays, self.ups)
        )
        depth = candidates @ rays.T
        agreement = -(candidates @ ups.T) / np.sqrt(np.maximum(1 - depth**2, 0.05))
        support = np.exp(_CONCENTRATION * (agreement - 1)) - _CHANCE_SUPPORT
        # People and vehicles stand on the ground, so penalize those far above the horizon. Reverse
        # the test for an upward-facing camera, which is below their heads.
        depth[_is_facing_up(candidates)] *= -1
        above_horizon = self.grounded * np.clip((-depth - 0.1) / 0.3, 0, 1)
        return (support * (1 - above_horizon) - _ABOVE_HORIZON_COST * above_horizon) @ self.weights


class GravityEstimate(NamedTuple):
    """`down` is the (3,) gravity direction in camera axes, and `support` its detection weight.

    `margin` is the amount by which its score exceeds that of every clearly different direction.
    """

    down: np.ndarray
    support: float
    margin: float


def estimate_gravity(evidence: Evidence, mount: Mount | None) -> GravityEstimate:
    """Return the gravity direction that best explains `evidence`, among the tilts of `mount`.

    If `mount` is None, all mounts are allowed.
    """

    def compute_scores(candidates: np.ndarray, frame_scores: list[np.ndarray]) -> np.ndarray:
        edge_scores = np.sum(frame_scores, axis=0) / max(len(frame_scores), 1)
        # Divide by the square root, so that many detections do not outweigh the more precise edges.
        upright_scores = evidence.compute_upright_support(candidates)
        upright_scores *= np.abs(upright_scores) / (np.abs(upright_scores) + _SUPPORT_NOISE)
        upright_scores /= np.sqrt(1 + evidence.weights.sum())
        return _compute_log_prior(candidates, mount) + _EDGE_WEIGHT * edge_scores + upright_scores

    directions = np.vstack([_get_axes(), -_get_axes()])
    coarse_scores = compute_scores(directions, [np.tile(row, 2) for row in evidence.axis_scores])
    # The peaks are narrower than the lattice spacing, so refine several before comparing them.
    hypotheses: list = []
    while len(hypotheses) < _HYPOTHESIS_COUNT and coarse_scores.max() > -np.inf:
        down = directions[coarse_scores.argmax()]
        coarse_scores[directions @ down > np.cos(_HYPOTHESIS_SEPARATION)] = -np.inf
        for step in _REFINEMENT_STEPS:
            offsets = step * (np.indices((5, 5)).reshape(2, -1).T - 2)
            grid = normalize_vectors(down + offsets @ compute_tangents(down))
            scores = compute_scores(grid, evidence.compute_frame_scores(grid))
            down = grid[scores.argmax()]
        hypotheses.append((scores.max(), down))
    (best_score, down), (second_score, _), *_ = sorted(hypotheses, key=lambda pair: -pair[0])
    if classify_mount(down) == "wall" and any(len(edges.weights) for edges in evidence.edges):
        # The vertical's vanishing point is out of view, so the peak can be a plateau of several
        # degrees, on which the maximum is arbitrary. The posterior mean is stable.
        offsets = _AVERAGING_STEP * (np.indices((13, 13)).reshape(2, -1).T - 6)
        grid = normalize_vectors(down + offsets @ compute_tangents(down))
        scores = compute_scores(grid, evidence.compute_frame_scores(grid))
        down = normalize_vectors(np.exp((scores - best_score) / _SCORE_NOISE) @ grid)
    support = evidence.compute_upright_support(down[None])[0]
    return GravityEstimate(down, float(support), float(best_score - second_score))


def classify_mount(down: np.ndarray) -> Mount:
    """Classify the mount from `down`, the (3,) unit gravity direction in camera axes."""
    is_rolled = abs(np.arctan2(down[0], down[1])) > _MAX_WALL_ROLL
    if down[2] > np.cos(np.radians(_CEILING_DEGREES if is_rolled else 45)):
        return "ceiling"
    return "table" if _is_facing_up(down) else "wall"


def _is_facing_up(candidates: np.ndarray) -> np.ndarray:
    return candidates[..., 2] < -np.cos(np.radians(_TABLE_DEGREES + 1))


def _compute_log_prior(candidates: np.ndarray, mount: Mount | None) -> np.ndarray:
    """Return the (N,) log prior of gravity `candidates`; -inf where `mount` excludes one.

    Most cameras point straight down, or horizontally with no roll.
    """
    tilt = np.arccos(np.clip(candidates[:, 2], -1, 1))
    roll = np.abs(np.arctan2(candidates[:, 0], candidates[:, 1]))
    wall = -0.4 * np.minimum(roll, 1) - 0.1 * np.abs(tilt - np.pi / 2) - _WALL_COST
    low, high, ceiling, table = np.radians([*_WALL_DEGREES, _CEILING_DEGREES, _TABLE_DEGREES])
    priors = {
        "ceiling": np.where(tilt < ceiling, -0.5 * tilt, -np.inf),
        "wall": np.where((tilt > low) & (tilt < high), wall, -np.inf),
        "table": np.where(np.pi - tilt < table, -0.5 * (np.pi - tilt) - _TABLE_COST, -np.inf),
    }
    return priors[mount] if mount else np.max(list(priors.values()), axis=0)


@cache
def _get_axes() -> np.ndarray:
    """Return (N, 3) unit vectors: +z, +y, and a Fibonacci lattice on the hemisphere z > 0."""
    index = np.arange(_AXIS_COUNT) + 0.5
    z, azimuth = 1 - index / _AXIS_COUNT, np.pi * (1 + np.sqrt(5)) * index
    spiral = np.stack(
        [np.sqrt(1 - z**2) * np.cos(azimuth), np.sqrt(1 - z**2) * np.sin(azimuth), z], 1
    )
    return np.vstack([[0, 0, 1], [0, 1, 0], spiral])
