"""Anchor boxes: box sizes clustered by k-means++, with 1 - IoU as the distance."""

import numpy as np

COCO_ANCHORS = (
    *((10, 13), (16, 30), (33, 23)),
    *((30, 61), (62, 45), (59, 119)),
    *((116, 90), (156, 198), (373, 326)),
)
# Table 1 of the parking paper (see docs/parking.md), for an input size of 416.
PAPER_ANCHORS = (
    *((16, 12), (27, 20), (48, 24)),
    *((41, 38), (76, 41), (66, 70)),
    *((113, 67), (93, 99), (138, 109)),
)
# An anchor can be assigned to a label only if width and height each differ by less than this
# factor.
MAX_ANCHOR_RATIO = 4.0

_MAX_SAMPLE_COUNT = 20_000
_KMEANS_RUN_COUNT = 4


def compute_size_iou(sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Return the (N, K) IoU of concentric boxes, for (N, 2) `sizes` and (K, 2) `anchors`."""
    intersection = np.minimum(sizes[:, :1], anchors[:, 0]) * np.minimum(sizes[:, 1:], anchors[:, 1])
    return intersection / (sizes.prod(axis=1)[:, None] + anchors.prod(axis=1) - intersection)


def compute_anchor_metrics(sizes: np.ndarray, anchors: np.ndarray) -> tuple[float, float]:
    """Return the mean IoU with the best anchor, and the best possible recall (BPR).

    `sizes` is (N, 2) and `anchors` is (K, 2), as widths and heights in pixels.
    """
    log_ratios = np.abs(np.log(sizes[:, None] / anchors)).max(axis=2).min(axis=1)
    mean_iou = float(compute_size_iou(sizes, anchors).max(axis=1).mean())
    best_possible_recall = float((log_ratios < np.log(MAX_ANCHOR_RATIO)).mean())
    return mean_iou, best_possible_recall


def fit_anchors(sizes: np.ndarray, count: int = 9) -> np.ndarray:
    """Cluster (N, 2) positive widths and heights into (count, 2) anchors, sorted by area.

    If there are at most `count` distinct sizes, each becomes an anchor, and scaled copies of them
    provide the remaining anchors.
    """
    rng = np.random.default_rng(0)
    sizes = rng.permutation(sizes)[:_MAX_SAMPLE_COUNT]
    distinct = np.unique(sizes.round(1).clip(0.1), axis=0)
    if len(distinct) <= count:
        repetitions, indices = np.divmod(np.arange(count), len(distinct))
        exponents = (repetitions + 1) // 2 * (-1) ** repetitions  # 0, -1, 1, -2, 2, ...
        anchors = distinct[indices] * 1.25 ** exponents[:, None]
    else:
        trials = [_cluster_sizes(sizes, count, rng) for _ in range(_KMEANS_RUN_COUNT)]
        anchors = max(trials, key=lambda trial: compute_anchor_metrics(sizes, trial)[0])
    return anchors[np.argsort(anchors.prod(axis=1))]


def _cluster_sizes(sizes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    anchors = rng.choice(sizes, 1)
    while len(anchors) < count:
        weights = (1 - compute_size_iou(sizes, anchors).max(axis=1)) ** 2
        anchors = np.vstack([anchors, rng.choice(sizes, p=weights / weights.sum())])
    for _ in range(100):
        nearest, previous = compute_size_iou(sizes, anchors).argmax(axis=1), anchors.copy()
        for cluster in np.unique(nearest):
            anchors[cluster] = np.median(sizes[nearest == cluster], axis=0)
        if np.array_equal(anchors, previous):
            break
    return anchors
