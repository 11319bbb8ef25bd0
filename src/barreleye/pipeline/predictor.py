"""Inference on images of any size: batching, class filtering and NMS."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from barreleye import limits
from barreleye.detectors.family import SessionNetwork
from barreleye.detectors.network import Candidates, Network, PendingCandidates
from barreleye.geometry.letterbox import Size, get_image_size
from barreleye.geometry.nms import apply_box_nms, apply_ray_nms
from barreleye.pipeline.batching import (
    CPU_CANVAS_SIZES,
    GPU_CANVAS_SIZES,
    Mosaic,
    group_by_size,
    pack_fixed_canvases,
    pack_mosaics,
    pack_smallest_canvas,
)
from barreleye.pipeline.bay_observer import BayClassifier
from barreleye.structures import ClassMatcher

_MAX_CANDIDATES = 10 * limits.OBJECTS_PER_FRAME


class _ClassTables(NamedTuple):
    """Arrays indexed by class id."""

    group_ids: np.ndarray
    group_names: np.ndarray
    keep_mask: np.ndarray


@dataclass(frozen=True)
class Predictor:
    """A network with its post-processing settings.

    `classes` lists the classes to keep; None keeps all. `input_size` is the network's fixed (width,
    height), if it has one. `max_aspect` is the largest width / height ratio that it supports.
    `probe_network` opens a separate network for tilt estimation, which is needed if `network` is
    rotation-invariant and therefore carries no information about the tilt.
    `load_bay_classifier` opens the bay classifier, if one accompanies the network.
    """

    network: Network
    nms_iou: float = 0.5
    classes: Sequence[str] | None = None
    matcher: ClassMatcher = field(default_factory=ClassMatcher)
    input_size: Size | None = None
    max_aspect: float | None = None
    probe_network: Callable[[], Network] | None = None
    load_bay_classifier: Callable[[], BayClassifier | None] | None = None
    _tables: dict[tuple[str, ...], _ClassTables] = field(
        default_factory=dict, init=False, repr=False
    )

    @property
    def names(self) -> tuple[str, ...]:
        return self.network.names

    @property
    def groups(self) -> np.ndarray:
        """The suppression group index of each class. Classes in one group compete in NMS."""
        return self._get_class_tables().group_ids

    @property
    def group_names(self) -> np.ndarray:
        """The name of each class's group, such as "vehicle"."""
        return self._get_class_tables().group_names

    @property
    def on_gpu(self) -> bool:
        return isinstance(self.network, SessionNetwork) and self.network.session.on_gpu

    @property
    def supports_concurrent_regions(self) -> bool:
        """Whether regions can be submitted separately. Fixed shapes need them in one batch."""
        network = self.network
        accepts_any_shape = isinstance(network, SessionNetwork) and not network.session.recompiles
        return accepts_any_shape and self.input_size is None

    def __call__(self, images: Sequence[np.ndarray], conf: float) -> list[Candidates]:
        """Return the detections in each (H, W, 3) RGB image, in its pixels, by descending score."""
        return [self.apply_nms(candidates) for candidates in self.start_inference(images, conf)()]

    def start_inference(
        self, images: Sequence[np.ndarray], conf: float, exclusive: bool = True, pack: bool = False
    ) -> PendingCandidates:
        """Start inference, and return a function that waits for the detections before NMS.

        `conf` is the score threshold. `exclusive` means that no other inference needs the CPU
        cores. With `pack`, the images are windows of many sizes, which share a few canvases.
        """
        sizes, network = [get_image_size(image) for image in images], self.network
        if self.input_size:
            is_centered = (
                not isinstance(network, SessionNetwork) or network.input_format.is_centered
            )
            mosaics = pack_mosaics(tuple(sizes), self.input_size, is_centered)
            canvases = [[mosaic.render_canvas(images)] for mosaic in mosaics]
            wait = self._start_batches(canvases, conf, exclusive)
        elif pack and isinstance(network, SessionNetwork):
            if network.session.recompiles:
                mosaics = pack_fixed_canvases(
                    sizes, GPU_CANVAS_SIZES if self.on_gpu else CPU_CANVAS_SIZES
                )
            else:
                mosaics = [pack_smallest_canvas(sizes)]
            rendered = [mosaic.render_canvas(images) for mosaic in mosaics]
            if self.on_gpu:
                wait = self.start_inference(rendered, conf, exclusive)
            else:  # a batch would be another shape to compile, and would run on one core
                wait = self._start_batches([[canvas] for canvas in rendered], conf, exclusive)
        else:
            batches = list(group_by_size(sizes, self.on_gpu))
            image_batches = [[images[index] for index in batch] for batch in batches]
            wait = self._start_batches(image_batches, conf, exclusive)
            return lambda: _sort_by_index(zip(chain(*batches), wait(), strict=True))
        return lambda: _sort_by_index(
            chain(*map(Mosaic.split_detections, mosaics, wait(), strict=True))
        )

    def _start_batches(
        self, batches: Sequence[Sequence[np.ndarray]], conf: float, exclusive: bool
    ) -> PendingCandidates:
        if isinstance(self.network, SessionNetwork):
            return self.network.start_inference(batches, conf, exclusive)
        results = [candidates for batch in batches for candidates in self.network(batch, conf)]
        return lambda: results

    def _get_class_tables(self) -> _ClassTables:
        # A Python function model can add class names at any call, so the cache is keyed by them.
        if (names := self.names) not in self._tables:
            requested = names if self.classes is None else self.classes
            class_mask = self.matcher.match(names, requested) >= 0
            group_names = np.array([*map(self.matcher.get_group, names)], str)
            self._tables[names] = _ClassTables(
                self.matcher.get_group_ids(names), group_names, class_mask
            )
        return self._tables[names]

    def apply_nms(self, candidates: Candidates) -> Candidates:
        """Apply the class filter and NMS, and return the detections by descending score."""
        groups, _, class_mask = self._get_class_tables()
        order = np.argsort(-candidates.scores, kind="stable")
        order = order[class_mask[candidates.classes[order]]]
        top_candidates = candidates.select_rows(order[:_MAX_CANDIDATES])
        nms_arguments = (top_candidates.scores, groups[top_candidates.classes], self.nms_iou)
        if top_candidates.centers is None or top_candidates.radii is None:
            keep_indices = apply_box_nms(top_candidates.boxes, *nms_arguments)
        else:
            keep_indices = apply_ray_nms(
                top_candidates.centers, top_candidates.radii, *nms_arguments
            )
        # Keep the exact polygons; the rays were needed only for NMS.
        if top_candidates.polygons is not None:
            top_candidates = top_candidates._replace(centers=None, radii=None)
        return top_candidates.select_rows(keep_indices[: limits.OBJECTS_PER_FRAME])


def _sort_by_index(indexed_candidates: Iterable[tuple[int, Candidates]]) -> list[Candidates]:
    return [candidates for _, candidates in sorted(indexed_candidates, key=itemgetter(0))]
