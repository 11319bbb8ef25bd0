import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from support import TINY, make_random_model, seeds

import barreleye
from barreleye import BarreleyeError, ModelSpec, read_dataset
from barreleye.geometry.anchors import COCO_ANCHORS, compute_anchor_metrics, fit_anchors
from barreleye.models.model import DetectionModel
from barreleye.models.pretrained import read_weights, transfer_weights
from barreleye.models.serialization import save_model
from barreleye.structures import Architecture
from barreleye.training.batches import DatasetBatches
from barreleye.training.distillation import distill_neck
from barreleye.training.initial_model import build_initial_model
from barreleye.training.recipe import build_recipe

ALL_LAYERS = {"deformable": True, "coordinate_attention": True, "slim_neck": True}


@pytest.fixture
def yolov5_weights(shared):
    return str(shared / "models/yolov5n.pt")


def make_model(name, classes=5, **options):
    architecture = Architecture(name=name, **options)
    return DetectionModel(
        ModelSpec(architecture=architecture, classes=tuple(map(str, range(classes))))
    )


@pytest.mark.parametrize(
    ("classes", "options", "total", "neck"),
    [
        (80, {}, 7_235_389, 2_834_688),
        (5, {}, 7_033_114, 2_834_688),
        (5, ALL_LAYERS, 6_410_540, 1_999_680),
    ],
)
def test_parameter_counts(classes, options, total, neck):
    with torch.device("meta"):
        model = make_model("yolov5-s", classes, **options)
    assert [sum(p.numel() for p in part.parameters()) for part in (model, model.network.neck)] == [
        total,
        neck,
    ]


@given(seeds)
def test_k_means_finds_nine_plain_clusters(rng):
    centers = np.c_[4 * 1.7 ** np.arange(9), 6 * 1.6 ** np.arange(9)]
    sizes = np.repeat(centers, 20, axis=0) * rng.uniform(0.98, 1.02, (180, 2))
    assert fit_anchors(sizes) == pytest.approx(centers, rel=0.02)


def test_fewer_distinct_boxes_than_anchors_still_give_nine():
    sizes = np.array([[10.0, 20], [10, 20], [50, 30]])
    anchors = fit_anchors(sizes)
    assert len(np.unique(anchors, axis=0)) == 9 and compute_anchor_metrics(sizes, anchors) == (1, 1)


@pytest.mark.parametrize("family", ["yolov5", "yolox"])
def test_with_deformable_and_attention_step_0_is_the_baseline(yolov5_weights, nano, garage, family):
    base, dataset = (
        {"init": yolov5_weights if family == "yolov5" else str(nano)},
        read_dataset(garage, "train"),
    )
    images = torch.from_numpy(barreleye.read_image(dataset[0].path).copy()).permute(2, 0, 1)[None]
    with torch.no_grad():
        before, after = (
            build_initial_model(build_recipe(base, options), dataset).model.eval()(images).maps[0]
            for options in ({}, {"deformable": True, "coordinate_attention": True})
        )
    assert (before - after).abs().max() < 5e-3


def test_the_checkpoint_finds_a_real_car(shared, yolov5_weights, tmp_path):
    exported = barreleye.export(yolov5_weights, tmp_path / "v5.onnx")
    predicted = barreleye.load(exported, view="raw")(shared / "data/lenses/woodscape/00164_FV.jpg")
    assert (
        (np.abs(predicted.boxes - (820, 290, 1190, 540)).max(axis=1) < 40)
        & np.isin(predicted.labels, "car")
    ).any()


def test_a_checkpoint_of_another_size_or_kind_is_rejected(yolov5_weights, garage, tmp_path):
    with pytest.raises(BarreleyeError, match="contains yolov5-n, but --model is parking-s"):
        barreleye.train(garage, tmp_path / "run", model="parking-s", init=yolov5_weights)
    torch.save({"model": torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3))}, tmp_path / "other.pt")
    with pytest.raises(BarreleyeError, match="another architecture"):
        read_weights(tmp_path / "other.pt")


@pytest.mark.usefixtures("final_export_only")
def test_it_trains_with_a_prompt_and_is_scored_on_its_test_split(garage, tmp_path, caplog):
    options = {"recipe": "paper-parking", "model": "parking-n", "prompt": "frame:4"}
    run = barreleye.train(
        garage / "train.json", tmp_path / "run", set=TINY | {"test_fraction": 0.25}, **options
    )
    assert len(barreleye.load(run).spec.architecture.anchors) == 9
    assert barreleye.evaluate(run, garage / "train.json")["box"]["frames"] == 2
    assert "test split" in caplog.text
    assert barreleye.evaluate(run, garage / "train.json", split="val")["box"]["frames"] == 1


def test_with_new_anchors_a_head_predicts_the_same_sizes():
    order = [2, 0, 1, *range(3, 9)]
    source = make_model("yolov5-n")
    target = make_model("yolov5-n", anchors=(np.array(COCO_ANCHORS)[order] * 1.2).tolist())
    transfer_weights(source, target, [[index] for index in range(5)])
    maps = [torch.randn(1, count, 1, 1) / 2 for count in source.network.backbone.out_channels]
    heads = (source.network.head, target.network.head)
    before, after = (head.decode(head(maps))["boxes"][0].detach().numpy() for head in heads)
    assert after == pytest.approx(before[order], 0.04, 0.3)


def test_the_slim_neck_is_distilled_from_the_pretrained_one(yolov5_weights, garage):
    settings = {"model": "yolov5-n", "init": yolov5_weights, "slim_neck": True, "epochs": 16}
    recipe = build_recipe(settings | {"image_size": 96, "precision": "float32"})
    dataset = read_dataset(garage, "train")
    model, _, teacher = build_initial_model(recipe, dataset)
    batches = DatasetBatches(dataset, recipe, model.spec)
    distill_neck(model, teacher, batches, recipe, torch.device("cpu"))
    with torch.no_grad():
        images = batches[999].images.permute(0, 3, 1, 2)
        actual, expected = (module.eval()(images).features[0] for module in (model, teacher))
    assert (actual - expected).square().mean() < 0.5 * expected.var()


@pytest.fixture(scope="module")
def exported_model(tmp_path_factory):
    """The ONNX file of a model with all layers, two images, and its torch boxes for them."""
    directory = tmp_path_factory.mktemp("export")
    model, images = make_random_model(name="yolov5-n", **ALL_LAYERS)
    with torch.no_grad():
        expected = model.decode(model(images.permute(0, 3, 1, 2)))["boxes"].numpy()
    save_model(model, directory / "a.safetensors")
    return barreleye.export(directory / "a.safetensors", directory / "a.onnx"), images, expected


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_the_export_runs_at_any_size(exported_model, runtime, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    path, images, expected = exported_model
    library = pytest.importorskip(runtime)
    if runtime == "openvino":
        compiled = library.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        actual = compiled(images.numpy())[0]
    else:
        actual = library.InferenceSession(path).run(None, {"images": images.numpy()})[0]
    assert np.abs(actual - expected).max() < 0.5
