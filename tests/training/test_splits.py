from dataclasses import replace

import numpy as np
import pytest

import barreleye
from barreleye.structures import Dataset, Objects, Sample
from barreleye.training.recipe import Recipe
from barreleye.training.splits import exclude_trained_images, load_splits


def create_dataset(directory, count):
    objects, samples = Objects([[0, 0, 8, 8]], [0], ["a"]), []
    for index in range(count):
        (path := directory / f"{index}.jpg").write_text(str(index))
        samples.append(Sample(path, (8, 8), objects, index))
    return Dataset(directory, tuple(samples), ("a",), (0,))


def get_assignment(splits):
    return {
        sample.fingerprint: name
        for name in ("train", "val", "test")
        for sample in getattr(splits, name) or ()
    }


@pytest.mark.parametrize("added_count", [1, 10, 100])
def test_added_images_leave_the_earlier_ones_in_their_splits(tmp_path, added_count):
    recipe = Recipe(val_fraction=0.2, test_fraction=0.1)
    before = get_assignment(load_splits(create_dataset(tmp_path, 100), None, recipe))
    splits = load_splits(create_dataset(tmp_path, 100 + added_count), None, recipe, before)
    assert before.items() <= get_assignment(splits).items()
    expected = np.multiply([0.7, 0.2, 0.1], 100 + added_count)
    assert [len(split) for split in splits[:3]] == pytest.approx(expected, abs=1)


def test_an_explicit_validation_split_loses_the_images_that_init_trained_on(tmp_path, caplog):
    dataset = create_dataset(tmp_path, 10)
    train, val = (
        dataset.with_samples(dataset.samples[:6]),
        dataset.with_samples(dataset.samples[6:]),
    )
    splits = exclude_trained_images(
        load_splits(train, val, Recipe()), {val[0].fingerprint: "train"}
    )
    assert [sample.id for sample in splits.val] == [7, 8, 9]
    assert "excluded 1 of 4 validation images" in caplog.text


def test_the_validation_split_has_a_label_if_two_images_have(garage):
    data = barreleye.read_dataset(garage, "train")
    [held_out] = load_splits(data, None, Recipe()).val.samples
    data = data.with_samples(
        replace(s, objects=s.objects[:0]) if s is held_out else s for s in data.samples
    )
    splits = load_splits(data, None, Recipe())
    assert (len(splits.train), sum(len(s.objects) > 0 for s in splits.val.samples)) == (6, 1)
    resumed = load_splits(data, None, Recipe(), get_assignment(splits))
    assert resumed.train.samples == splits.train.samples


def test_uncompressed_images_that_differ_in_one_byte_have_distinct_fingerprints(tmp_path):
    content, samples = bytearray(2**20), []
    for index in range(3):
        content[100_000] = index
        (path := tmp_path / f"{index}.bmp").write_bytes(content)
        samples.append(Sample(path, (640, 480), Objects(), index))
    assert len({sample.fingerprint for sample in samples}) == 3
    format1_fingerprint = "aaa6865fabc36dc9"  # what 0.5.0 stored for each of these files
    assert samples[1].get_stored_fingerprint({format1_fingerprint}) == format1_fingerprint
    assert samples[1].get_stored_fingerprint({samples[0].fingerprint}) == samples[1].fingerprint


def test_data_that_was_all_held_out_is_split_anew(tmp_path):
    dataset = create_dataset(tmp_path, 10)
    splits = load_splits(dataset, None, Recipe(), {s.fingerprint: "val" for s in dataset.samples})
    assert (len(splits.train), len(splits.val)) == (9, 1)
