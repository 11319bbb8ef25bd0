"""Which detections raise the adaptive detection rate."""

import pytest

from barreleye import Objects
from barreleye.pipeline.detection_rate import DetectionRate


@pytest.mark.parametrize(
    ("score", "positions", "expected"),
    [
        (0.9, [0, 60], True),
        (0.9, [0, 10, 20], False),  # the tracker follows it
        (0.55, [0, 60], False),  # two weak detections that flicker
        (0.55, [0, 60, 0], False),
        (0.55, [0, 60, 120], True),
    ],
)
def test_rate_rises_for_a_confident_or_continued_displacement(score, positions, expected):
    rate = DetectionRate()
    for slot, x in enumerate(positions):
        rate.add_detections(slot / 5, Objects([(x, 0, x + 20, 20)], [0], ["car"], [score]))
    slot_time = len(positions) / 5
    assert rate.is_due(slot_time + 0.1, slot_time) == expected
