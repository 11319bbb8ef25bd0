from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from support import TINY, make_bright_box_frame, make_star_polygon, seeds

from barreleye import BarreleyeError, Objects, read_dataset
from barreleye.geometry.polygons import convert_polygon_to_mask
from barreleye.media.images import write_image
from barreleye.training.augmentation import augment, copy_paste
from barreleye.training.batches import Batches
from barreleye.training.frames import size_for_labels
from barreleye.training.prompts import picture_size
from barreleye.training.recipe import (
    Augmentation,
    compose,
    parse_assignments,
    read_settings,
    shipped,
    with_size,
)
from barreleye.training.start import starting_model


@pytest.mark.parametrize("crop", [None, 960])
@given(rng=seeds)
def test_labels_move_with_the_picture(crop, rng):
    outline = make_star_polygon(rng, (190, 140), 60)
    image = (
        (255 * convert_polygon_to_mask(outline, (400, 300)))
        .astype(np.uint8)[..., None]
        .repeat(3, 2)
    )
    objects = Objects([outline.bounds], [0], ["a"], outlines=[outline])
    image, moved = augment(image, objects, Augmentation(rotate=180, colour=0, crop=crop), rng)
    moments = cv2.moments((image[..., 0] > 127).astype(np.uint8))
    middle = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5
    assert middle == pytest.approx(moved.outlines[0].centroid.coords[0], abs=0.3)


@pytest.mark.parametrize("outline", [None, shapely.Point(200, 200).buffer(50, 64)])
@given(rng=seeds)
def test_a_turned_disc_keeps_its_box(outline, rng):
    objects = Objects([[150, 150, 250, 250]], [0], ["a"], outlines=[outline])
    _, moved = augment(
        make_bright_box_frame((400, 400)), objects, Augmentation(rotate=180, zoom=1), rng
    )
    assert moved.boxes[0, 2:] - moved.boxes[0, :2] == pytest.approx([100, 100], abs=0.5)


@pytest.mark.parametrize(("prompt", "room"), [("none", (64, 64)), ("frame:4", (64, 32))])
def test_frames_of_several_shapes_share_one_canvas(garage, tmp_path, prompt, room, caplog):
    dataset = read_dataset(garage, "train")
    write_image(tmp_path / "wide.png", make_bright_box_frame((200, 100)))
    wide = replace(
        dataset[0], path=tmp_path / "wide.png", size=(200, 100), objects=dataset[0].objects[:0]
    )
    dataset, recipe = (
        dataset.with_samples([wide, wide, dataset[1]]),
        compose(TINY, {"prompt": prompt}),
    )
    assert picture_size(dataset, recipe) == room
    batches = Batches(dataset, recipe, starting_model(recipe, dataset).model.spec, room)
    assert batches[0].images.shape == (4, room[1], room[0], 3)
    assert torch.equal(batches[3].images, batches[3].images)
    assert ("1 frames of other shapes" in caplog.text) == (prompt != "none")


def test_later_settings_win_key_by_key():
    recipe = compose(
        read_settings("paper-vp"), parse_assignments(["optimiser.rate=1e-3", "minutes=2"])
    )
    assert (recipe.optimiser.kind, recipe.optimiser.rate, recipe.epochs, recipe.minutes) == (
        "sgd",
        1e-3,
        None,
        2,
    )


@pytest.mark.parametrize(
    "assignment", ["optimiser.rat=1", "batch=0", "prompt=frame", "tuning=full"]
)
def test_a_wrong_setting_is_named(assignment):
    with pytest.raises(BarreleyeError, match=assignment.partition("=")[0]):
        compose(parse_assignments([assignment]))


def test_a_recipe_may_say_adam_as_papers_do_but_may_not_be_empty(tmp_path):
    (path := tmp_path / "recipe.yaml").write_text("optimiser: {kind: Adam}")
    assert compose(read_settings(path)).optimiser.kind == "adam"
    path.write_text("")
    with pytest.raises(BarreleyeError, match="must hold keys and values"):
        read_settings(path)


@pytest.mark.parametrize("name", shipped())
def test_the_shipped_recipes_are_valid_and_the_papers_stay_raw(name):
    recipe = compose({"view": "auto"}, read_settings(name))
    assert recipe.view == "raw" or not name.startswith("paper")


@given(rng=seeds)
def test_pasted_objects_bring_their_pixels_and_hide_no_label(rng):
    outlines = [make_star_polygon(rng, centre, 40) for centre in ((60, 60), (200, 140))]
    offered = Objects(shapely.bounds(outlines), [0, 0], ["a"], outlines=outlines)
    present = Objects([[30, 30, 90, 90]], [0], ["a"])
    dark, bright = np.zeros((200, 300, 3), np.uint8), np.full((240, 260, 3), 200, np.uint8)
    image, objects = copy_paste(dark, present, bright, offered)
    assert objects.boxes.tolist() == [[30, 30, 90, 90], list(outlines[1].bounds)]
    assert not image[:, :140].any()
    assert image[..., 0].sum() / 200 == pytest.approx(outlines[1].area, rel=0.15)


def test_balance_draws_each_folder_as_often(garage, tmp_path):
    dataset = read_dataset(garage, "train")
    write_image(tmp_path / "rare.png", make_bright_box_frame(dataset[0].size))
    rare = replace(dataset[0], path=tmp_path / "rare.png")
    dataset = dataset.with_samples([*dataset.samples, rare])
    recipe = compose(TINY, {"balance": True})
    batches = Batches(dataset, recipe, starting_model(recipe, dataset).model.spec, (64, 64))
    drawn = [frame for at in range(batches.per_epoch) for frame in batches[at].frames]
    assert (len(drawn), drawn.count(rare.fingerprint)) == (16, 8)


@pytest.mark.parametrize(
    ("frame", "side", "size"), [(1280, 200, 640), (1280, 50, 832), (1280, 8, 960), (320, 4, 640)]
)
def test_small_objects_raise_the_size_unless_one_is_given(garage, frame, side, size):
    dataset = read_dataset(garage, "train")
    objects = Objects([[0, 0, side, side]], [0], dataset.names)
    dataset = dataset.with_samples([replace(dataset[0], size=(frame, frame), objects=objects)])
    recipe = with_size(compose({}), size_for_labels(dataset))
    assert (recipe.size, recipe.augment.crop) == (size, 384 if size > 640 else None)
    for given_keys in ({"size": 640}, {"prompt": "frame:8"}):
        assert with_size(compose(given_keys), size) == compose(given_keys)
    assert with_size(compose({"augment": "none"}), size).augment.crop is None
