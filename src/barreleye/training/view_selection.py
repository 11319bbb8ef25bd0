"""Choosing between the raw and the upright view, by scoring the pretrained model in both."""

import math
import time
from collections.abc import Mapping

import torch

from barreleye.models.model import DetectionModel
from barreleye.progress import log
from barreleye.training import distributed
from barreleye.training.recipe import TrainingView
from barreleye.training.splits import DataSplits, get_labeled_samples
from barreleye.training.upright import ImageCameras
from barreleye.training.validation import Validator

_TRIAL_SIZES = (3, 12)  # images; the first trial spares the second if nothing is detected
_UPRIGHT_MARGIN = 0.02  # of AP50, since the upright view takes several times as long


def select_view(
    baselines: Mapping[TrainingView, DetectionModel],
    splits: DataSplits,
    cameras: ImageCameras,
    max_seconds: float,
    device: torch.device,
) -> TrainingView:
    """Return the view in which the baseline scores higher. Training images are used too."""
    samples = get_labeled_samples(splits.val) + get_labeled_samples(splits.train)
    deadline = time.monotonic() + max_seconds
    for trial_size in _TRIAL_SIZES:
        trial = samples[:: math.ceil(len(samples) / trial_size)]
        cameras.calibrate(trial, deadline)
        trial = [sample for sample in trial if sample.fingerprint in cameras.by_fingerprint]
        common_count = -int(distributed.reduce_max([-len(trial)], device)[0])
        if not common_count:
            return "raw"
        validator = Validator(splits.train.with_samples(trial[:common_count]), cameras)
        metrics = validator(baselines["upright"], max_seconds=max_seconds / 2).metrics
        upright_ap = metrics["box_ap50"]
        raw_ap = validator(baselines["raw"], metrics["val_frames"]).metrics["box_ap50"]
        if max(raw_ap, upright_ap) < _UPRIGHT_MARGIN or len(samples) <= trial_size:
            break
    message = "On %d images, the pretrained weights have box AP50 %.3f raw and %.3f upright."
    log.info(message, metrics["val_frames"], raw_ap, upright_ap)
    return "upright" if upright_ap > raw_ap + _UPRIGHT_MARGIN else "raw"
