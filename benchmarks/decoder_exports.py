"""Export each model layout with its upstream code, and record the upstream post-processing.

    PEER/bin/python decoder_exports.py SHARED YOLO11N.pt OUT [NAME...]

Run it in the Ultralytics environment, after `pip install yolov5 transformers`. Each case is a
directory in OUT with the model, `picture.png` and `expected.json`, which `decoders.py` reads.
YOLO11 and the classic YOLOv5 use COCO weights; the other models use random weights.
"""

# ruff: noqa: E402
import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
sys.modules["openvino_telemetry"] = None

import cv2
import numpy as np
import openvino
import torch
from ultralytics import ASSETS, RTDETR, YOLO

SHARED, YOLO11N, OUT = map(Path, sys.argv[1:4])
SIZE = (256, 192)
CONF = 0.1


def compile_in_float32(core, graph, device_name=None, config=None):
    """Force float32: OpenVINO defaults to bfloat16 on some CPUs, which shifts the boxes."""
    settings = (config or {}) | {"INFERENCE_PRECISION_HINT": "f32"}
    return compile_model(core, graph, device_name, settings)


compile_model, openvino.Core.compile_model = openvino.Core.compile_model, compile_in_float32


def write_test_image(directory, size=SIZE):
    """Write the test image; return it as a BGR array and a (1, 3, H, W) RGB tensor in [0, 1]."""
    image = cv2.resize(cv2.imread(str(ASSETS / "bus.jpg")), size, interpolation=cv2.INTER_AREA)
    cv2.imwrite(str(directory / "picture.png"), image)
    return image, torch.from_numpy(image[..., ::-1].copy()).permute(2, 0, 1)[None] / 255


def write_expected(directory, model, boxes, scores, classes, conf=CONF, **extra_fields):
    columns = {"boxes": boxes, "scores": scores, "classes": classes}
    expected = {key: column.tolist() for key, column in columns.items()}
    expected |= {"model": str(Path(model).absolute()), "conf": conf, **extra_fields}
    (directory / "expected.json").write_text(json.dumps(expected))


def calibrate_batch_norm(network, pixels):
    """Fit the batch norm statistics to `pixels`; random weights otherwise give constant outputs."""
    norms = [layer for layer in network.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    network.eval()
    for layer in norms:
        layer.train().momentum = 1.0
        torch.nn.init.constant_(layer.weight, 0.5)
    with torch.no_grad():
        network(torch.cat([pixels, pixels.flip(3), pixels.flip(2)]))
    network.eval()


def export_ultralytics(directory, config, classes=3, size=SIZE, image_size=None, **options):
    image, pixels = write_test_image(directory, image_size or size)
    model_class = RTDETR if "rtdetr" in config else YOLO
    if config == "yolo11n":
        shutil.copy(YOLO11N, directory / "model.pt")
    else:
        peer = model_class(f"{config}.yaml")
        peer.model = network = type(peer.model)(f"{config}.yaml", nc=classes, verbose=False)
        network.args, network.task = {"task": peer.task}, peer.task
        network.names = {index: f"class {index}" for index in range(classes)}
        for name, layer in network.named_modules():
            if isinstance(layer, torch.nn.Conv2d) and layer.bias is not None and "cv" in name:
                torch.nn.init.normal_(layer.weight, std=0.4)
                torch.nn.init.constant_(layer.bias, -3.0 if "cv3" in name else 0.5)
        calibrate_batch_norm(network, pixels)
        peer.save(directory / "model.pt")
    path = model_class(directory / "model.pt").export(
        **{"format": "onnx", "imgsz": size[::-1]} | options
    )
    record_predictions(
        directory,
        path,
        image,
        0.005 if model_class is RTDETR else CONF,
        options.get("batch", 1),
        model_class,
    )


def record_predictions(directory, path, image, conf=CONF, batch=1, model_class=YOLO):
    # Disable NMS to compare every box, except for segmentation: barreleye traces masks after NMS.
    iou = 0.5 if "seg" in directory.name else 1.0
    settings = {"conf": conf, "iou": iou, "max_det": 1000, "imgsz": image.shape[:2]}
    peer = model_class(path) if model_class is YOLO else YOLO(path)
    if model_class is RTDETR:
        settings["predictor"] = RTDETR("rtdetr-l.yaml").task_map["detect"]["predictor"]
    result = peer.predict([image] * batch, batch=batch, **settings)[0]
    detections, extra_fields = result.boxes if result.obb is None else result.obb, {}
    if result.obb is not None:
        extra_fields["corners"] = detections.xyxyxyxy.tolist()
    if result.masks is not None:
        np.save(directory / "masks.npy", result.masks.data.numpy() > 0)
    write_expected(
        directory, path, detections.xyxy, detections.conf, detections.cls, conf, **extra_fields
    )


def record_existing_export(directory, name):
    record_predictions(
        directory, SHARED / "models" / name, write_test_image(directory, (640, 640))[0]
    )


def export_classic_yolov5(directory, dynamic=False):
    import yolov5
    from yolov5 import export
    from yolov5.models.yolo import Detect
    from yolov5.utils.general import non_max_suppression

    sys.path.insert(0, yolov5.__path__[0])  # its checkpoints import the module `models`
    network = (
        torch.load(SHARED / "models/yolov5n.pt", weights_only=False)["model"]
        .float()
        .fuse_to_objects()
    )
    network.eval().names = dict(enumerate(network.names))
    for layer in network.modules():
        layer.recompute_scale_factor = None
        if type(layer).__name__ == Detect.__name__:
            layer.inplace, layer.dynamic, layer.export = False, dynamic, True
    pixels = write_test_image(directory)[1]
    [rows] = non_max_suppression(network(pixels)[0].detach(), CONF, 1.0, multi_label=True)
    torch.onnx.export = partial(torch.onnx.export, dynamo=False)
    path, _ = export.export_onnx(network, pixels, directory / "model.pt", 17, dynamic, False)
    write_expected(directory, path, rows[:, :4], rows[:, 4], rows[:, 5], multi_label=True)


class Postprocessed(torch.nn.Module):
    """Wraps a transformers model to produce the outputs of upstream D-FINE and RT-DETR exports."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images, sizes):
        outputs, count = self.network(images), self.network.config.num_labels
        centers, sides = outputs.pred_boxes.split(2, dim=2)
        corners = torch.cat([centers - sides / 2, centers + sides / 2], 2)
        scores, index = outputs.logits.sigmoid().flatten(1).topk(100)
        boxes = corners.gather(1, (index // count)[..., None].repeat(1, 1, 4))
        return index - index // count * count, boxes * sizes.repeat(1, 2)[:, None], scores


def export_transformer(directory, name, form):
    import transformers

    image, pixels = write_test_image(directory)
    if name == "Detr":
        source = "facebook/detr-resnet-50"
        network = transformers.AutoModelForObjectDetection.from_pretrained(source)
        processor = transformers.AutoImageProcessor.from_pretrained(source)
    else:
        config = getattr(transformers, f"{name}Config")(num_labels=3, num_queries=100)
        network = transformers.AutoModelForObjectDetection.from_config(config)
        for key, weight in network.named_parameters():
            if "class_embed" in key or "score_head" in key:
                torch.nn.init.normal_(weight, std=0.05)
        calibrate_batch_norm(network, pixels)
        processor = transformers.RTDetrImageProcessor(size={"width": SIZE[0], "height": SIZE[1]})
    pixels = processor(image[..., ::-1].copy(), do_resize=False, return_tensors="pt").pixel_values
    with torch.no_grad():
        outputs = network.eval()(pixels)
    # The processor returns the top 100 (query, class) pairs; for DETR, each query's top class.
    conf = 0.5 if name == "Detr" else outputs.logits.sigmoid().flatten().topk(50)[0][-2:].mean()
    [detections] = processor.post_process_object_detection(outputs, float(conf), [SIZE[::-1]])
    export = partial(torch.onnx.export, f=directory / "model.onnx", opset_version=17, dynamo=False)
    if form == "makers":
        inputs, names = ["images", "orig_target_sizes"], ["labels", "boxes", "scores"]
        example = (pixels, torch.tensor([SIZE]))
        export(Postprocessed(network).eval(), example, input_names=inputs, output_names=names)
    elif form == "onnx":
        original_forward = network.forward
        network.forward = lambda pixels: get_logits_and_boxes(original_forward(pixels))
        axes = {"pixel_values": {0: "batch", 1: "channels", 2: "height", 3: "width"}}
        names = {"input_names": ["pixel_values"], "output_names": ["logits", "pred_boxes"]}
        export(network, (pixels,), dynamic_axes=axes, **names)
    if form != "makers":
        processor.save_pretrained(directory)
        (network if form == "hub" else network.config).save_pretrained(directory)
    columns = (detections[key] for key in ("boxes", "scores", "labels"))
    write_expected(directory, directory, *columns, float(conf), multi_label=True)


def get_logits_and_boxes(outputs):
    return outputs.logits, outputs.pred_boxes


CASES = {
    "yolov5-classic": export_classic_yolov5,
    "yolov5-classic-dynamic": partial(export_classic_yolov5, dynamic=True),
    "yolov8n_int8": partial(record_existing_export, name="yolov8n_int8.onnx"),
    "yolo11n_int8": partial(record_existing_export, name="yolo11n_int8_openvino_model"),
}
for name, config, options in [
    ("yolo11", "yolo11n", {}),
    ("yolo11-dynamic", "yolo11n", {"dynamic": True, "image_size": (192, 288)}),
    ("yolo11-batch", "yolo11n", {"batch": 3}),
    ("yolo11-float16", "yolo11n", {"quantize": 16}),
    ("yolo11-nms", "yolo11n", {"nms": True}),
    ("yolo11-nms-dynamic", "yolo11n", {"nms": True, "dynamic": True, "image_size": (192, 288)}),
    ("yolo11-openvino", "yolo11n", {"format": "openvino", "dynamic": True, "quantize": 16}),
    ("yolo11-openvino-nms", "yolo11n", {"format": "openvino", "nms": True}),
    ("yolov5u", "yolov5n", {"classes": 2}),
    ("yolov8-one-class", "yolov8n", {"classes": 1}),
    ("yolov8-p6", "yolov8n-p6", {"dynamic": True}),
    ("yolov8-seg", "yolov8n-seg", {"classes": 1}),
    ("yolo11-seg-nms", "yolo11n-seg", {"classes": 1, "nms": True, "iou": 0.5}),
    ("yolo11-obb", "yolo11n-obb", {}),
    ("yolo11-obb-nms", "yolo11n-obb", {"nms": True}),
    ("yolo11-pose", "yolo11n-pose", {"classes": 1}),
    ("yolo26", "yolo26n", {}),
    ("yolo26-end-to-end", "yolo26n", {"classes": 1, "nms": False}),
    ("yolo26-end-to-end-dynamic", "yolo26n", {"nms": False, "dynamic": True}),
    ("yolo26-seg", "yolo26n-seg", {"nms": False}),
    ("yolo26-obb", "yolo26n-obb", {"nms": False}),
    ("yolo26-pose", "yolo26n-pose", {"classes": 1, "nms": False}),
    ("rt-detr-ultralytics", "rtdetr-l", {"size": (192, 192)}),
]:
    CASES[name] = partial(export_ultralytics, config=config, **options)
for name, model in {"d-fine": "DFine", "rt-detr": "RTDetr", "detr": "Detr"}.items():
    for form in ("hub", "onnx", "makers")[: 2 if model == "Detr" else 3]:
        CASES[f"{name}-{form}"] = partial(export_transformer, name=model, form=form)

for name in sys.argv[4:] or CASES:
    torch.manual_seed(0)
    (OUT / name).mkdir(parents=True, exist_ok=True)
    CASES[name](OUT / name)
