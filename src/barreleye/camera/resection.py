"""Camera resection: fit pose, height and focal length to ground control points."""

from dataclasses import replace
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
import scipy  # It imports each submodule on first use, which commands without ground points avoid.

from barreleye.camera.camera import Camera
from barreleye.camera.ground_points import MIN_POINTS, GroundPoints
from barreleye.camera.lens import Lens
from barreleye.camera.models import Ideal, KannalaBrandt
from barreleye.camera.pose import Pose, convert_angles_to_rays
from barreleye.errors import BarreleyeError

_RANSAC_PAIR_COUNT = 24  # point pairs sampled for each gravity direction
_INITIAL_SOLUTION_COUNT = 4
_POINT_NOISE_STD = np.radians(0.4)  # angular error of a point selected in the image and on a map
_CAUCHY_SCALE = np.radians(1.0)
_MIN_OUTLIER_ANGLE = np.radians(2.0)  # a smaller angular error is never reported as an outlier
_MAX_ERROR = np.radians(4.0)  # the fit fails if the 60th percentile of angular errors is larger
# Fewer inliers barely outnumber the unknowns, so the fit can absorb a wrong point. It is then
# approximate, and is rejected beyond this angular error or this change of the log focal length.
MIN_EXACT_POINTS = 6
_MAX_UNVERIFIED_ERROR, _MAX_UNVERIFIED_LOG_FOCAL = np.radians(1.0), 0.25
# Standard deviations of the priors on the lens corrections: log focal length, first distortion
# coefficient, and principal point x and y in focal lengths.
_LENS_PRIOR_STDS = np.array([0.3, 0.04, 0.01, 0.01])


class Resection(NamedTuple):
    """The fitted camera, (N,) leave-one-out ground `errors` in meters, and an (N,) inlier mask."""

    camera: Camera
    errors: np.ndarray
    inliers: np.ndarray


def fit_camera(
    camera: Camera, points: GroundPoints, optimize_lens: bool, height: float | None = None
) -> Resection:
    """Fit the pose of `camera` to `points`, ignoring outliers.

    With `optimize_lens`, an uncalibrated (`Ideal`) lens is also refined. `height` in meters is held
    fixed unless None. The result is `approximate` if there are too few inliers to verify it.
    Raises `BarreleyeError` if no camera fits the points, or if a wrong one cannot be identified.
    """
    valid = camera.lens.unproject(points.pixels)[1]
    valid &= ((points.pixels >= 0) & (points.pixels <= camera.size)).all(axis=1)
    if not valid.all():
        raise BarreleyeError(
            f"{points.path}: line {points.lines[valid.argmin()]}: the pixel is outside "
            "the image circle or the {}x{} frame".format(*camera.size)
        )
    median_position = np.median(points.positions, axis=0)
    problem = _ResectionProblem(
        camera.lens, points.pixels, points.positions - median_position, optimize_lens, height
    )
    solution = problem.solve_robustly()
    if not problem.is_good_fit(solution):
        mirrored = problem._replace(ground_points=problem.ground_points[:, ::-1])
        hint = "check the pixel coordinates, the ground positions and the frame size"
        if mirrored.is_good_fit(mirrored.solve_robustly()):
            hint = "they are a mirror image; are two columns swapped, or a minus sign missing?"
        raise BarreleyeError(f"{points.path}: no camera fits these points: {hint}")
    angles = problem.compute_angular_errors(solution)
    inliers = angles < max(_MIN_OUTLIER_ANGLE, 6 * np.median(angles))
    inliers |= inliers.sum() < MIN_POINTS
    solution, errors = problem.refine_solution(solution, inliers), np.zeros(len(inliers))
    is_approximate = bool(inliers.sum() < MIN_EXACT_POINTS)
    if is_approximate and (
        problem.compute_angular_errors(solution)[inliers].max() > _MAX_UNVERIFIED_ERROR
        or abs(solution[6]) > _MAX_UNVERIFIED_LOG_FOCAL
    ):
        raise BarreleyeError(
            f"{points.path}: the points disagree with each other or with the lens, and "
            f"{len(inliers)} are too few to identify a wrong one; check them, add points to make "
            "8 or more, or set the field of view with --lens"
        )
    for index in range(len(inliers)):
        others = inliers & (np.arange(len(inliers)) != index)
        errors[index] = problem.compute_ground_errors(problem.refine_solution(solution, others))[
            index
        ]
    lens, rotation, position = problem.unpack_solution(solution)
    x, y, z = (position + np.append(median_position, 0)).round(4).tolist()
    pose = Pose.from_matrix(rotation, (x, y, z))
    fitted = replace(
        camera, lens=lens, pose=pose, approximate=is_approximate, geo_origin=points.origin
    )
    return Resection(fitted, errors, inliers)


class _ResectionProblem(NamedTuple):
    """The least-squares problem for (N, 2) `pixels` and (N, 2) `ground_points` in meters.

    A solution has 10 values: a rotation vector, x, y, log height, and four lens corrections.
    """

    lens: Lens
    pixels: np.ndarray
    ground_points: np.ndarray
    optimize_lens: bool
    height: float | None

    def unpack_solution(self, solution: np.ndarray) -> tuple[Lens, np.ndarray, np.ndarray]:
        """Return the lens, the (3, 3) world-from-camera rotation, and the (3,) position."""
        lens, height = self.lens, self.height or np.exp(solution[5].clip(-5, 9))
        if self.optimize_lens and isinstance(lens, Ideal):
            log_scale, k1, *shift = solution[6:].clip(-1, 1).tolist()
            focal, max_angle = (
                np.multiply(lens.focal, np.exp(log_scale)),
                lens.max_angle / np.exp(log_scale),
            )
            # The image circle is fixed, so solve for the new field of view by iteration.
            for _ in range(4):
                max_angle = min(
                    lens.max_angle / np.exp(log_scale) / max(1 + k1 * max_angle**2, 0.6), 3.0
                )
            lens = KannalaBrandt.model_construct(
                size=lens.size,
                centre=tuple((lens.centre + focal * shift).tolist()),
                focal=tuple(focal.tolist()),
                k=(k1, 0.0, 0.0, 0.0),
                fov=float(2 * np.degrees(max_angle)),
            )
        rotation = scipy.spatial.transform.Rotation.from_rotvec(solution[:3])
        return lens, rotation.as_matrix(), np.r_[solution[3:5], height]

    def compute_residuals(self, solution: np.ndarray) -> np.ndarray:
        """Return (N, 3) differences between each pixel's unit ray and that to its ground point.

        The norm of a row approximates the angular error in radians.
        """
        lens, rotation, position = self.unpack_solution(solution)
        expected_rays = np.pad(self.ground_points, ((0, 0), (0, 1))) - position
        expected_rays /= np.linalg.norm(expected_rays, axis=1, keepdims=True)
        return lens.unproject(self.pixels)[0] @ rotation.T - expected_rays

    def compute_angular_errors(self, solution: np.ndarray) -> np.ndarray:
        return np.linalg.norm(self.compute_residuals(solution), axis=1)

    def is_good_fit(self, solution: np.ndarray) -> bool:
        return bool(np.quantile(self.compute_angular_errors(solution), 0.6) < _MAX_ERROR)

    def compute_ground_errors(self, solution: np.ndarray) -> np.ndarray:
        """Return (N,) errors on the ground in meters; infinite for a ray above the horizon."""
        lens, rotation, position = self.unpack_solution(solution)
        rays = lens.unproject(self.pixels)[0] @ rotation.T
        intersections = position[:2] + rays[:, :2] * position[2] / np.maximum(-rays[:, 2:], 1e-12)
        return np.where(
            rays[:, 2] < 0, np.linalg.norm(intersections - self.ground_points, axis=1), np.inf
        )

    def compute_weighted_residuals(
        self, solution: np.ndarray, point_mask: np.ndarray
    ) -> np.ndarray:
        """Return terms whose squares sum to a Cauchy loss over `point_mask` plus lens priors."""
        residuals = self.compute_residuals(solution)[point_mask]
        squared_errors = (residuals**2).sum(axis=1, keepdims=True) / _CAUCHY_SCALE**2 + 1e-12
        weighted = residuals * np.sqrt(np.log1p(squared_errors) / squared_errors) / _POINT_NOISE_STD
        return np.r_[weighted.ravel(), solution[6:] / _LENS_PRIOR_STDS]

    def refine_solution(self, initial: np.ndarray, point_mask: np.ndarray) -> np.ndarray:
        return scipy.optimize.least_squares(
            self.compute_weighted_residuals, initial, args=(point_mask,), ftol=1e-4, max_nfev=30
        ).x

    def solve_robustly(self) -> np.ndarray:
        all_points = np.ones(len(self.pixels), bool)
        solutions = []
        for initial in self._run_ransac():
            angles = self.compute_angular_errors(initial)
            consensus = angles <= max(np.quantile(angles, 0.8), np.sort(angles)[MIN_POINTS - 1])
            solutions.append(
                self.refine_solution(self.refine_solution(initial, consensus), all_points)
            )
        return min(
            solutions,
            key=lambda solution: (self.compute_weighted_residuals(solution, all_points) ** 2).sum(),
        )

    def _run_ransac(self) -> list[np.ndarray]:
        """Return initial solutions, from sampled gravity directions and pairs of points.

        For a known gravity direction, the rectified image and the ground differ by a 2D similarity
        transform, which two points determine.
        """
        rotations = _get_gravity_rotations()
        rays = self.lens.unproject(self.pixels)[0] @ rotations.transpose(0, 2, 1)
        pairs = np.array(list(combinations(range(len(self.ground_points)), 2)))
        first, second = np.random.default_rng(0).permutation(pairs)[:_RANSAC_PAIR_COUNT].T
        # In complex numbers, for a camera of height 1: observed = factor * (ground - position).
        ground, rays_xy = self.ground_points @ (1, 1j), rays[..., :2] @ (1, 1j)
        observed = rays_xy / np.maximum(-rays[..., 2], 0.02)
        with np.errstate(all="ignore"):  # duplicate positions or pixels cause division by zero
            factors = (observed[:, first] - observed[:, second]) / (ground[first] - ground[second])
            positions = ground[first] - observed[:, first] / factors
            expected = factors[..., None] * (ground - positions[..., None])
            cosines = (expected * rays_xy[:, None].conj()).real - rays[:, None, :, 2]
            cosines /= np.sqrt(1 + np.abs(expected) ** 2)
        costs = np.nan_to_num(np.minimum(1 - cosines, 0.05), nan=2).sum(axis=2)
        starts, rotation_type = [], scipy.spatial.transform.Rotation
        for index in np.argsort(costs.min(axis=1))[: 4 * _INITIAL_SOLUTION_COUNT : 4]:
            factor, position = (part[index, costs[index].argmin()] for part in (factors, positions))
            rotation = rotation_type.from_euler("z", -np.angle(factor)) * rotation_type.from_matrix(
                rotations[index]
            )
            translation = position.real, position.imag, -np.log(np.abs(factor))
            starts.append(np.r_[rotation.as_rotvec(), translation, np.zeros(len(_LENS_PRIOR_STDS))])
        return [initial for initial in starts if np.isfinite(initial).all()] or [np.zeros(10)]


@cache
def _get_gravity_rotations() -> np.ndarray:
    """Return (N, 3, 3) world-from-camera rotations for gravity directions 10 degrees apart."""
    azimuths, elevations = np.radians(np.mgrid[0:360:10, -85:90:10].reshape(2, -1))
    return np.array(
        [
            Pose.from_down(down).world_from_camera
            for down in convert_angles_to_rays(azimuths, elevations)
        ]
    )
