"""Estimating a count's total error from a simple random sample of video segments."""

import math
from typing import NamedTuple

import numpy as np

MATCH_SECONDS = 2.0  # between a crossing and the user's mark of it
# A sample with few errors cannot show how they cluster. The dispersion is therefore shrunk to
# `_PRIOR_DISPERSION`, with the weight of `_PRIOR_WEIGHT` errors. The constants here were chosen
# by simulation; benchmarks/audit_coverage.py measures the coverage on other scenarios.
_PRIOR_DISPERSION, _PRIOR_WEIGHT = 2.0, 0.25
_DEGREES_PER_SEGMENT = 1.7  # above 1, since a Poisson count's mean also tells of its variance


class Estimate(NamedTuple):
    """A value with its 95% confidence interval."""

    value: int
    low: int
    high: int


def match_times(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair as many times as possible within `MATCH_SECONDS`. Return a mask for each array."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    shifts = np.abs(first[:, None] - second) / MATCH_SECONDS
    is_near = shifts <= 1
    rows, columns = linear_sum_assignment(np.where(is_near, shifts**2 - 1e4, 0))
    is_pair = is_near[rows, columns]
    first_mask, second_mask = np.zeros(len(first), bool), np.zeros(len(second), bool)
    first_mask[rows[is_pair]] = second_mask[columns[is_pair]] = True
    return first_mask, second_mask


def estimate_shortfall(missed: np.ndarray, false: np.ndarray, fraction: float) -> Estimate:
    """Estimate the true count minus the automatic count, over all segments.

    The interval inverts a score test for the difference of two Poisson counts, so it is asymmetric
    and has a width when the sample has no error. The variance is scaled by the dispersion between
    segments, for errors that come in clusters, and by the finite population correction.

    Args:
        missed, false: (N,) counts of false negatives and false positives in the sampled segments.
            N must be at least 2, unless `fraction` is 1.
        fraction: The fraction of the video that the segments cover.
    """
    from scipy.optimize import brentq  # slow to import
    from scipy.special import stdtrit

    differences, error_count = missed - false, int(missed.sum() + false.sum())
    observed = int(differences.sum())
    if fraction > 1 - 1e-6:
        return Estimate(observed, observed, observed)
    sample_variance = len(differences) * differences.var(ddof=1)
    dispersion = (sample_variance + _PRIOR_WEIGHT * _PRIOR_DISPERSION) / (
        error_count + _PRIOR_WEIGHT
    )
    quantile = stdtrit(_DEGREES_PER_SEGMENT * (len(differences) - 1), 0.975)

    def compute_excess(mean: float) -> float:
        """Positive if a sample with this expected difference rarely gives the observed one."""
        # The maximum likelihood estimate of the expected number of errors, given `mean`.
        errors = (error_count + math.sqrt(error_count**2 + 4 * mean * (mean - observed))) / 2
        # A sample that has too few errors tends to lack the largest clusters too.
        growth = min(math.sqrt(errors / error_count) - 1, 1) if error_count else 0
        scale = dispersion + 2 * max(dispersion - 1, 0) * max(growth, 0)
        return (observed - mean) ** 2 - quantile**2 * scale * (1 - fraction) * errors

    low, high = (
        brentq(compute_excess, observed + sign * 1e-9, observed + sign * 1e7) / fraction
        for sign in (-1, 1)
    )
    value = round(observed / fraction)
    return Estimate(value, min(math.ceil(low), value), max(math.floor(high), value))
