import math

import pytest
import torch

from barreleye import Objects
from barreleye.models.losses import compute_ignored_region_loss
from barreleye.models.targets import build_targets
from barreleye.structures.spec import Architecture


@pytest.mark.parametrize("anchor_count", [1, 3])
def test_only_cells_in_an_ignore_region_and_outside_the_objects_have_a_loss(anchor_count):
    maps = [torch.zeros(1, 1, side, side) for side in (8, 4, 2)]
    objects = Objects([(0, 0, 15, 15), (9, 0, 15, 15)], [0, 0], ["car"], ignore=[True, False])
    targets = build_targets([objects], Architecture(name="yolox-nano"))
    scores = torch.full((1, 84 * anchor_count, 1), 0.8)
    loss = compute_ignored_region_loss(scores, scores - 0.6, maps, targets)
    # The cell centers (4, 4) and (4, 12) at stride 8, and (8, 8) at stride 16.
    cross_entropy = -0.2 * math.log(0.8) - 0.8 * math.log(0.2)
    assert loss.item() == pytest.approx(3 * anchor_count * cross_entropy)
