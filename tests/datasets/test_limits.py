import pytest

from barreleye import BarreleyeError, limits, read_dataset

POINTS = [[0, 0]] * (limits.POLYGON_POINTS + 1)
CVAT = '<annotations><image id="0" name="a.jpg">{}</image></annotations>'


def make_coco(annotation, categories=1):
    return {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": index, "name": str(index)} for index in range(categories)],
        "annotations": [{"image_id": 1, "category_id": 0} | annotation],
    }


def make_label_studio(value):
    result = [{"from_name": "car", "original_width": 20000, "original_height": 20000} | value]
    return [{"data": {"image": "a.jpg"}, "annotations": [{"result": result}]}]


POINT_LIMIT, PIXEL_LIMIT, CLASS_LIMIT = "100,000 points", "80 megapixels", "10,000 classes"
OVERSIZED_INPUTS = [
    ("a.json", make_coco({"segmentation": [[0] * 120_000] * 2}), POINT_LIMIT),
    (
        "a.json",
        make_coco({"segmentation": {"size": [500, 501], "counts": [2, 1] * 83_500}}),
        POINT_LIMIT,
    ),
    ("a.json", make_coco({"segmentation": {"size": [9000, 9000], "counts": "0"}}), PIXEL_LIMIT),
    ("a.json", make_coco({}, 10_001), CLASS_LIMIT),
    ("a.json", {"shapes": [{"label": "car", "points": POINTS}]}, POINT_LIMIT),
    ("a.json", make_label_studio({"value": {"points": POINTS}}), POINT_LIMIT),
    ("a.json", make_label_studio({"value": {"rle": [0]}}), PIXEL_LIMIT),
    ("a.xml", CVAT.format(f'<polygon label="car" points="{"0,0;" * 100_001}"/>'), POINT_LIMIT),
    ("data.yaml", "train: images\nnc: 1000000000", CLASS_LIMIT),
    ("classes.txt", "a\n" * 10_001, CLASS_LIMIT),
    ("labels/a.txt", "10000 .5 .5 .2 .2", CLASS_LIMIT),
    ("b/" * 34 + "a.txt", "", "32 nested directories"),
]


@pytest.mark.parametrize(
    ("name", "content", "limit"), OVERSIZED_INPUTS, ids=range(len(OVERSIZED_INPUTS))
)
def test_oversized_input_error_names_the_limit(write_files, name, content, limit):
    with pytest.raises(BarreleyeError, match=limit):
        read_dataset(write_files({"labels/a.txt": "", name: content}))


@pytest.mark.parametrize(
    ("directory", "name"), [("images", "labels"), ("rgb_images", "box_2d_annotations")]
)
def test_file_count_limit_is_enforced(write_files, monkeypatch, directory, name):
    monkeypatch.setattr(limits, "DATA_FILES", 2)
    with pytest.raises(BarreleyeError, match="limit of 2 files"):
        read_dataset(write_files({f"{name}/a.txt": ""}, [f"{directory}/{n}.jpg" for n in "abc"]))
