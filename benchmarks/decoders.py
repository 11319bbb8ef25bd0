"""Compare each decoder with the upstream post-processing that `decoder_exports.py` recorded.

    python decoders.py EXPORTS [NAME...]

A case passes if it has the same detections, with boxes within 1 px and scores within 0.01.
"""

import json
import sys
from pathlib import Path

import numpy as np
import shapely
from scipy.ndimage import binary_fill_holes
from scipy.optimize import linear_sum_assignment

import barreleye
from barreleye.detectors.registry import open_model
from barreleye.geometry.letterbox import get_image_size
from barreleye.geometry.polygons import convert_polygon_to_mask


def compare_case(directory):
    expected = json.loads((directory / "expected.json").read_text())
    image, conf = barreleye.read_image(directory / "picture.png"), expected["conf"]
    [actual] = open_model(expected["model"]).build_network(False)([image], conf)
    boxes, scores, classes = (np.array(expected[key]) for key in ("boxes", "scores", "classes"))
    if "corners" in expected:
        errors = shapely.hausdorff_distance(
            shapely.polygons(expected["corners"])[:, None], actual.polygons
        )
    else:  # some upstream implementations clip their boxes
        limit = get_image_size(image) * 2
        errors = abs(boxes.clip(0, limit)[:, None] - actual.boxes.clip(0, limit)).max(axis=2)
    differences = abs(scores[:, None] - actual.scores)
    cost = errors + 100 * differences + 1000 * (classes[:, None] != actual.classes)
    expected_indices, actual_indices = pairs = linear_sum_assignment(cost)
    extra = np.setdiff1d(np.arange(len(actual.scores)), actual_indices)
    if not expected.get("multi_label"):  # upstream keeps one class per box, barreleye keeps all
        extra = [
            index
            for index in extra
            if not (actual.boxes[actual_indices] == actual.boxes[index]).all(1).any()
        ]
    result = {
        "detections": len(scores),
        "missing": len(scores) - int((cost[pairs] < 1000).sum()),
        "extra": len(extra),
        "pixels": round(float(errors[pairs].max()), 3),
        "score": round(float(differences[pairs].max()), 5),
    }
    if (directory / "masks.npy").exists():
        masks = np.array(
            [binary_fill_holes(mask) for mask in np.load(directory / "masks.npy")[expected_indices]]
        )
        actual_masks = np.array(
            [
                convert_polygon_to_mask(polygon, get_image_size(image))
                for polygon in actual.polygons[actual_indices]
            ]
        )
        result["mask_iou"] = round(
            float((masks & actual_masks).sum() / (masks | actual_masks).sum()), 4
        )
    return result


exports, failed = Path(sys.argv[1]), False
for name in sys.argv[2:] or sorted(path.parent.name for path in exports.glob("*/expected.json")):
    result = compare_case(exports / name)
    missed = result["missing"] or result["extra"] or result["pixels"] > 1 or result["score"] > 0.01
    print(f"{name:28} {'MISSED' if missed else 'ok':6} {json.dumps(result)}", flush=True)
    failed |= bool(missed)
sys.exit(failed)
