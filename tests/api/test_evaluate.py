import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import barreleye
from barreleye import BarreleyeError, Objects
from barreleye.api import evaluate as evaluate_module
from barreleye.api.evaluate import _select_samples
from barreleye.detectors.network import make_third_party_spec
from barreleye.media.images import write_image

CLASS_NAMES = ("person", "car", "truck")
SIDE = 200


def write_yolo_dataset(directory, stems, split=""):
    """Write one 20x20 label of each class per image, at positions seeded by the stem."""
    (directory / "labels" / split).mkdir(parents=True)
    for stem in stems:
        rng = np.random.default_rng(int(stem))
        write_image(
            directory / "images" / split / f"{stem}.png",
            rng.integers(0, 256, (SIDE, SIDE, 3), np.uint8),
        )
        centers = rng.integers(20, SIDE - 20, (len(CLASS_NAMES), 2)) / SIDE
        rows = [f"{index} {x} {y} 0.1 0.1\n" for index, (x, y) in enumerate(centers)]
        (directory / "labels" / split / f"{stem}.txt").write_text("".join(rows))
    (directory / "classes.txt").write_text("\n".join(CLASS_NAMES))
    return directory


def make_results(dataset, get_image_id):
    """Return two jittered detections per label, with an AP50 strictly between 0 and 1."""
    rng = np.random.default_rng(0)
    return [
        {
            "image_id": get_image_id(sample),
            "category_id": dataset.class_ids[class_index],
            "bbox": [*(box[:2] + rng.normal(0, 2 + class_index, 2)), 20, 20],
            "score": rng.random(),
        }
        for sample in dataset.samples
        for box, class_index in zip(sample.objects.boxes, sample.objects.classes, strict=True)
        for _ in range(2)
    ]


def evaluate_results(data, results, **options):
    (path := data.parent / "results.json").write_text(json.dumps(results))
    return barreleye.evaluate(None, data, detections=path, **options)


def compute_reference_ap(dataset, results, category_ids=None, category_map=None):
    """Return pycocotools' (AP, AP50), after replacing category ids by `category_map`."""

    def map_categories(entries):
        return [
            entry
            | {"category_id": (category_map or {}).get(entry["category_id"], entry["category_id"])}
            for entry in entries
        ]

    annotations = [
        {"image_id": sample.id, "category_id": int(index), "bbox": [*box[:2], 20, 20], "area": 400}
        for sample in dataset.samples
        for box, index in zip(sample.objects.boxes, sample.objects.classes, strict=True)
    ]
    ground_truth = COCO()
    ground_truth.dataset = {
        "info": {},
        "images": [{"id": sample.id} for sample in dataset.samples],
        "categories": [{"id": class_id} for class_id in dataset.class_ids],
        "annotations": [
            entry | {"id": number, "iscrowd": 0}
            for number, entry in enumerate(map_categories(annotations), 1)
        ],
    }
    ground_truth.createIndex()
    reference = COCOeval(ground_truth, ground_truth.loadRes(map_categories(results)), "bbox")
    reference.params.catIds = category_ids or reference.params.catIds
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert 0.1 < reference.stats[1] < 0.95
    return pytest.approx(reference.stats[:2].tolist(), abs=1e-3)


def get_ap(metrics):
    return [metrics["box"]["ap"], metrics["box"]["ap50"]]


def get_id(sample):
    return sample.id


def get_numeric_stem(sample):
    return int(sample.path.stem)


@pytest.fixture
def data(tmp_path):
    """YOLO labels whose ids and stems are both 1 to 12, in different orders."""
    return write_yolo_dataset(tmp_path / "data", range(1, 13))


@pytest.mark.parametrize("label_format", ["yolo", "coco"])
@pytest.mark.parametrize(
    "get_image_id",
    [
        get_id,
        get_numeric_stem,
        lambda sample: sample.path.stem.zfill(6),
        lambda sample: f"C:\\images\\{sample.path.name}",
    ],
)
def test_image_ids_and_stems_give_the_pycocotools_result(data, label_format, get_image_id):
    dataset = barreleye.read_dataset(data)
    expected = compute_reference_ap(dataset, make_results(dataset, get_id))
    if label_format == "coco":
        data = barreleye.convert(data, data.parent / "coco", to="coco")
    assert get_ap(evaluate_results(data, make_results(dataset, get_image_id))) == expected


def test_unknown_image_ids_are_named(data):
    results = make_results(barreleye.read_dataset(data), get_numeric_stem)
    results += [results[0] | {"image_id": image_id} for image_id in (98, "frame_99")]
    with pytest.raises(BarreleyeError, match=r"2 of 14 image ids .*: 98, frame_99\."):
        evaluate_results(data, results)


def test_results_for_an_image_without_a_label_file_are_skipped(data):
    results = make_results(barreleye.read_dataset(data), get_numeric_stem)
    (data / "labels/5.txt").unlink()
    assert evaluate_results(data, results)["box"]["frames"] == 11


def test_ambiguous_ids_are_rejected_if_the_labels_cannot_decide(data):
    for path in (data / "labels").iterdir():  # a static scene
        path.write_text("0 0.5 0.5 0.1 0.1\n")
    with pytest.raises(BarreleyeError, match=r"ambiguous.*10 \(7\.png by id\).*file name"):
        evaluate_results(data, make_results(barreleye.read_dataset(data), get_numeric_stem))


def test_stem_of_two_images_is_rejected(data):
    results = make_results(barreleye.read_dataset(data), lambda sample: sample.path.name)
    shutil.copy(data / "images/1.png", data / "images/01.png")
    shutil.copy(data / "labels/1.txt", data / "labels/01.txt")
    with pytest.raises(BarreleyeError, match=r"1 of 12 image ids .*: 1\.png"):
        evaluate_results(data, results)


@pytest.mark.parametrize("get_image_id", [get_id, get_numeric_stem])
def test_results_may_cover_all_splits(tmp_path, get_image_id):
    write_yolo_dataset(data := tmp_path / "data", range(100, 104), "train")
    write_yolo_dataset(data, range(200, 208), "val")
    dataset = barreleye.read_dataset(data)
    val = dataset.with_samples(sample for sample in dataset.samples if sample.split == "val")
    val_results = [result for result in make_results(dataset, get_id) if result["image_id"] > 4]
    metrics = evaluate_results(data, make_results(dataset, get_image_id))
    assert get_ap(metrics) == compute_reference_ap(val, val_results)


@pytest.mark.parametrize(
    ("options", "category_ids", "category_map", "names"),
    [
        ({"classes": "person"}, [0], None, ["person"]),
        ({"classes": "Pedestrian,truck"}, [0, 2], None, ["person", "truck"]),
        ({"classes": "vehicle"}, [1, 2], None, ["car", "truck"]),
        ({"rename": "car,truck=vehicle"}, None, {2: 1}, ["person", "vehicle"]),
        ({"rename": "car,truck=vehicle", "classes": "vehicle"}, [1], {2: 1}, ["vehicle"]),
        ({"rename": ["car=truck", "truck=car"]}, None, None, ["person", "truck", "car"]),
    ],
)
def test_classes_and_rename_give_the_pycocotools_result(
    data, options, category_ids, category_map, names
):
    dataset = barreleye.read_dataset(data)
    results = make_results(dataset, get_id)
    metrics = evaluate_results(data, results, **options)
    assert list(metrics["box"]["by_class"]) == names
    assert get_ap(metrics) == compute_reference_ap(dataset, results, category_ids, category_map)


def test_classes_selects_the_averaged_classes_of_a_model(data):
    for path in (data / "labels").iterdir():
        path.write_text("0 0.5 0.5 0.1 0.1\n1 0.2 0.2 0.1 0.1\n")

    def detect_person(image):
        return Objects([np.array([0.45, 0.45, 0.55, 0.55]) * len(image)], [0], ["person"])

    options = {"view": "raw", "size": 192}
    assert barreleye.evaluate(detect_person, data, **options)["box"]["ap50"] == pytest.approx(0.5)
    metrics = barreleye.evaluate(detect_person, data, data / "out", classes="person", **options)
    assert metrics["box"]["ap50"] == pytest.approx(1)
    with pytest.raises(BarreleyeError, match=r"--classes dog: .* only person, car, truck"):
        barreleye.evaluate(detect_person, data, classes="dog")


@pytest.mark.parametrize(("model", "expected"), [("overhead", None), ("yolox-nano", "all")])
def test_evaluation_does_not_replace_a_model_by_its_base(data, monkeypatch, model, expected):
    requested = []

    def record_load(model, classes, **options):
        requested.append(classes)
        return barreleye.load(lambda image: Objects(), view="raw")

    monkeypatch.setattr(evaluate_module, "load", record_load)
    barreleye.evaluate(model, data)
    assert requested == [expected]


@pytest.mark.parametrize("split", [None, "test"])
def test_copy_of_a_training_image_is_excluded_from_a_test_split(data, split):
    dataset = barreleye.read_dataset(data)
    dataset = dataset.with_samples(replace(sample, split="test") for sample in dataset.samples)
    # One image duplicates a training image, and one an image of the run's own test split.
    fingerprints = {
        "trained_on": (dataset[0].fingerprint, "other"),
        "test_part": (dataset[1].fingerprint, "another"),
    }
    spec = make_third_party_spec("function", CLASS_NAMES).model_copy(update=fingerprints)
    assert _select_samples(dataset, spec, split) == list(dataset.samples[1:])


def test_safetensors_files_give_the_results_of_the_export(run, garage):
    image_path = barreleye.read_dataset(garage, "val")[0].path
    expected = barreleye.load(run, conf=0)(image_path)
    actual = barreleye.load(run / "checkpoint.safetensors", conf=0)(image_path)
    assert len(actual) > 0
    assert (actual.scores == expected.scores).all()
    assert (actual.boxes == expected.boxes).all()
    # Only a model that knows its training images can reject them.
    with pytest.raises(BarreleyeError, match="trained on all of these images"):
        barreleye.evaluate(run / "last.safetensors", garage / "train.json")
