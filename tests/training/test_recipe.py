import re
from dataclasses import replace

import pytest

from barreleye import BarreleyeError, Objects, read_dataset
from barreleye.structures.format1 import RECIPE_KEYS
from barreleye.training.defaults import apply_model_defaults, apply_view_defaults
from barreleye.training.recipe import (
    DEFAULT_SETTINGS,
    build_recipe,
    list_bundled_files,
    parse_assignments,
    read_settings,
)


def test_later_settings_override_key_by_key():
    assignments = parse_assignments(["optimizer.learning_rate=1e-3", "minutes=2"])
    recipe = build_recipe(read_settings("paper-vp"), assignments)
    assert (recipe.optimizer.name, recipe.optimizer.learning_rate) == ("sgd", 1e-3)
    assert (recipe.epochs, recipe.minutes) == (None, 2)


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("optimiser.rat=1", "optimiser.rat is not a known key; did you mean optimizer.learning_r"),
        ("learning_rate=1", "did you mean optimizer.learning_rate?"),
        ("mosiac=1", "did you mean augment.mosaic?"),
        ("optimizer=sgd", "optimizer must be a mapping"),
        ("batch=0", "batch_size"),
        ("prompt=frame", "got frame"),
        ("tuning=scrach", "did you mean scratch?"),
        ("loss.iou=eiuo", "did you mean eiou?"),
        ("norm=group", "got group"),
        ("unlabelled=clips", "unlabelled was removed"),
        ("loss.iou=eiou", "yolox-nano does not use the key loss.iou"),
        ("slim=true", "yolox-nano does not use the key slim_neck"),
        ("loss.terms.smooth=1", "smooth"),
    ],
)
def test_an_invalid_setting_is_named(assignment, expected):
    with pytest.raises(BarreleyeError, match=re.escape(expected)):
        apply_model_defaults(build_recipe(parse_assignments([assignment])), None)


def test_format_1_keys_map_to_format_2(tmp_path):
    assert set(RECIPE_KEYS.values()) <= DEFAULT_SETTINGS.keys()
    assert not RECIPE_KEYS.keys() & DEFAULT_SETTINGS.keys()
    (path := tmp_path / "recipe.yaml").write_text(
        "optimiser: {kind: Adam, rate: 0.5}\nnorm: frozen\nunlabelled: null\naugment.zoom: 2"
    )
    expected = {"optimizer": {"name": "adamw", "learning_rate": 0.5}, "freeze_batch_norm": True}
    assert build_recipe(read_settings(path)) == build_recipe(expected, {"augment.scale": 2})
    assert build_recipe({"optimizer.name": "Adam"}).optimizer.name == "adam"


def test_an_empty_recipe_file_is_rejected(tmp_path):
    (path := tmp_path / "recipe.yaml").touch()
    with pytest.raises(BarreleyeError, match="expected a mapping"):
        read_settings(path)


@pytest.mark.parametrize("name", list_bundled_files())
def test_the_bundled_recipes_are_valid_and_the_papers_use_the_raw_view(name):
    recipe = apply_model_defaults(build_recipe({"view": "auto"}, read_settings(name)), None)
    assert recipe.view == "raw" or not name.startswith("paper")


def test_a_prompt_disables_mosaic_and_mixup():
    recipe = build_recipe(read_settings("paper-parking"), {"augment.mixup": 0.5})
    assert apply_model_defaults(recipe, None).augment.mosaic == 1
    augment = apply_model_defaults(recipe.with_overrides({"prompt": "frame:8"}), None).augment
    assert (augment.mosaic, augment.mixup) == (0, 0)


def test_the_upright_view_changes_only_the_keys_that_are_not_set():
    recipe = apply_view_defaults(build_recipe({"augment.rotate": 30}), "upright", None)
    assert (recipe.freeze_batch_norm, recipe.augment.rotate, recipe.augment.scale) == (
        True,
        30,
        1.3,
    )


@pytest.mark.parametrize(
    ("image_side", "object_side", "expected"),
    [(1280, 200, 640), (1280, 50, 832), (1280, 8, 960), (320, 4, 640)],
)
def test_small_objects_increase_the_default_image_size(garage, image_side, object_side, expected):
    dataset = read_dataset(garage, "train")
    objects = Objects([[0, 0, object_side, object_side]], [0], dataset.names)
    dataset = dataset.with_samples([replace(dataset[0], size=(image_side,) * 2, objects=objects)])

    def resolve(settings):
        recipe = apply_view_defaults(build_recipe(settings), "raw", dataset)
        return recipe.image_size, recipe.augment.crop

    assert resolve({}) == (expected, 384 if expected > 640 else None)
    assert resolve({"image_size": 640}) == resolve({"prompt": "frame:8"}) == (640, None)
    assert resolve({"augment": "none"}) == (expected, None)
