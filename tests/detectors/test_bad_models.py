"""An unusable model is rejected with a one-line error that states the reason."""

import pickle
import shutil
import zipfile

import onnx
import pytest
from detectors import tiny_exports as tiny

import barreleye
from barreleye import BarreleyeError
from barreleye.structures.classes import COCO_NAMES


def get_load_error(model, **options):
    with pytest.raises(BarreleyeError) as raised:
        barreleye.load(model, **options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.fixture
def openvino_directory(shared, tmp_path):
    source = shared / "models/yolo11n_int8_openvino_model"
    return shutil.copytree(source, tmp_path / source.name, copy_function=shutil.copyfile)


@pytest.mark.parametrize("fraction", [0, 0.3, 0.9])
def test_truncated_onnx_file_is_rejected(fraction, tmp_path):
    content = (path := tiny.write_yolo(tmp_path)).read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    assert "truncated" in get_load_error(path)


@pytest.mark.parametrize("name", ["yolo11n.xml", "yolo11n.bin"])
def test_truncated_openvino_model_is_rejected(name, openvino_directory):
    (file := openvino_directory / name).write_bytes(file.read_bytes()[:300_000])
    assert "truncated" in get_load_error(openvino_directory)


def test_openvino_model_requires_openvino_runtime(openvino_directory, monkeypatch):
    assert "ONNX Runtime cannot run" in get_load_error(openvino_directory, runtime="onnxruntime")
    monkeypatch.setattr("barreleye.errors.find_spec", lambda _: None)
    assert "is an OpenVINO model, which needs the [openvino] extra" in get_load_error(
        openvino_directory
    )


@pytest.mark.parametrize("location", ["missing.data", "../outside.data"])
def test_external_weights_must_be_in_model_directory(location, tmp_path):
    (directory := tmp_path / "model").mkdir()
    model = onnx.load(path := tiny.write_yolo(directory))
    tensor = model.graph.initializer[0]
    (tmp_path / "outside.data").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    assert "cannot read its external weights file" in get_load_error(path)


def test_unknown_second_input_is_rejected(tmp_path):
    message = get_load_error(tiny.write_d_fine(tmp_path, second_input="prompt"))
    assert "2 inputs" in message and "images float32 1x3x64x96, prompt int64 1x2" in message


def test_unsupported_layout_error_lists_tensors(tmp_path):
    text = "pool (float[1, 3, 64, 64] x) => (float[1, 3, 1, 1] y) { y = GlobalMaxPool(x) }"
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 17]>' + text)
    onnx.save(model, tmp_path / "pool.onnx")
    message = get_load_error(tmp_path / "pool.onnx")
    assert "inputs: x float32 1x3x64x64; outputs: y float32 1x3x1x1" in message


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"task": "classify"}, "outputs boxes (detect, segment, obb, pose), got 'classify'"),
        ({"metadata": {"names": ["a", "b", "c"]}}, "3 class names, but the output has 2 classes"),
        ({"task": "pose", "metadata": {"task": None, "names": None}}, "outside the range [0, 1]"),
        ({"layout": "list", "metadata": {"names": None}}, "has no class names"),
        ({"metadata": {"names": {10**9: "far"}}}, "less than 10000"),
        ({"metadata": {"names": "[" * 10**5}}, "expected a list or dict literal"),
        ({"size": None, "metadata": {"imgsz": [10**6, 64]}}, "4096"),
        ({"batch": 10**6}, "exceeds the limit"),
    ],
)
def test_invalid_metadata_is_rejected(options, expected_message, tmp_path):
    assert expected_message in get_load_error(tiny.write_yolo(tmp_path, **options))


@pytest.mark.parametrize("key", ["names", "imgsz", "stride", "task"])
def test_metadata_is_never_executed(key, tmp_path):
    code = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()"
    get_load_error(tiny.write_yolo(tmp_path, metadata={key: code}))
    path = tiny.write_yolo(tmp_path, metadata={"names": None})
    (tmp_path / "tiny.yaml").write_text(f"names: !!python/object/apply:eval [{code!r}]")
    assert "has 1 class names" in get_load_error(path)  # The code was parsed as a class name.
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("layout", ["anchor-free", "objectness"])
def test_class_names_come_from_sidecar_file_or_default_to_ids(layout, tmp_path, caplog):
    path = tiny.write_yolo(tmp_path, layout, metadata={"names": None, "task": None, "imgsz": None})
    assert barreleye.load(path).names == ("0", "1") and "tiny.yaml" in caplog.text
    (tmp_path / "tiny.yaml").write_text("names: [no, 010]")
    assert barreleye.load(path).names == ("no", "010")


def test_d_fine_class_count_is_inferred_from_graph(tmp_path):
    assert barreleye.load(tiny.write_d_fine(tmp_path, 3, names=None)).names == ("0", "1", "2")
    assert barreleye.load(tiny.write_d_fine(tmp_path, 80, names=None)).names == COCO_NAMES


def test_ultralytics_checkpoint_error_shows_export_command(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "my best.pt", "w") as archive:
        archive.writestr("best/data.pkl", pickle.dumps("ultralytics.nn.tasks"))
    assert get_load_error(path).endswith(f"yolo export 'model={path}' format=onnx dynamic=True")
    with pytest.raises(BarreleyeError, match="yolo export"):
        barreleye.export(path, tmp_path / "best.onnx")
    path.write_bytes(b"other weights")
    assert "barreleye export" in get_load_error(path)


def test_directory_must_contain_exactly_one_model(tmp_path):
    assert "no model.onnx" in get_load_error(tmp_path)
    shutil.copy(tiny.write_yolo(tmp_path), tmp_path / "other.onnx")
    assert "specify one of: other.onnx, tiny.onnx" in get_load_error(tmp_path)
