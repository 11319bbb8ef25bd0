import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

import barreleye
from barreleye import BarreleyeError
from barreleye.detectors import downloads
from barreleye.detectors.registry import DETECTORS, resolve_model_path


@pytest.fixture
def release_directory(tmp_path, monkeypatch):
    """A directory served by a local HTTP server that replaces YOLOX's release URL."""
    (directory := tmp_path / "release").mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    record = DETECTORS["yolox-nano"]
    weights = record.weights._replace(
        source=f"http://127.0.0.1:{server.server_port}/",
        checksums=tuple(hashlib.sha256(data).hexdigest() for data in (b"weights", b"re-exported")),
    )
    monkeypatch.setitem(DETECTORS, "yolox-nano", record._replace(weights=weights))
    monkeypatch.setenv("BARRELEYE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield directory
    server.shutdown()
    server.server_close()


def test_weights_are_downloaded_once(release_directory):
    (release_directory / "yolox_nano.onnx").write_bytes(b"weights")
    path = resolve_model_path("yolox-nano")
    (release_directory / "yolox_nano.onnx").unlink()
    assert resolve_model_path("yolox-nano") == path
    assert path.read_bytes() == b"weights"


def test_cache_accepts_known_checksums_and_replaces_other_files(release_directory, tmp_path):
    (tmp_path / "cache").mkdir()
    (cached := tmp_path / "cache/yolox_nano.onnx").write_bytes(b"re-exported")
    assert resolve_model_path("yolox-nano") == cached
    cached.write_bytes(b"damaged")
    with pytest.raises(BarreleyeError, match="wrong checksum, and could not be downloaded"):
        resolve_model_path("yolox-nano")
    (release_directory / "yolox_nano.onnx").write_bytes(b"weights")
    assert resolve_model_path("yolox-nano").read_bytes() == b"weights"


def test_download_with_wrong_checksum_is_not_cached(release_directory, tmp_path):
    (release_directory / "yolox_nano.onnx").write_bytes(b"weig")
    with pytest.raises(BarreleyeError, match="wrong checksum"):
        resolve_model_path("yolox-nano")
    assert not list((tmp_path / "cache").iterdir())


def test_truncated_download_is_not_cached(release_directory, tmp_path, monkeypatch):
    (release_directory / "yolox_nano.onnx").write_bytes(b"weights")
    monkeypatch.setattr(
        SimpleHTTPRequestHandler,
        "copyfile",
        lambda _, source, destination: destination.write(source.read(3)),
    )
    with pytest.raises(BarreleyeError, match="Download it from"):
        resolve_model_path("yolox-nano")
    assert not list((tmp_path / "cache").iterdir())


def test_hub_download_with_wrong_checksum_is_deleted(tmp_path, monkeypatch):
    (blob := tmp_path / "blob").write_bytes(b"other weights")
    (link := tmp_path / "model.safetensors").symlink_to(blob)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: link)
    with pytest.raises(BarreleyeError, match="wrong checksum"):
        downloads.fetch_detr_weights()
    assert not list(tmp_path.iterdir())


def test_default_model_falls_back_to_upright_road_with_warning(release_directory, detr, caplog):
    detector = barreleye.load()
    assert (detector.spec.architecture.name, detector.config.effort) == ("road", "fast")
    assert "could not be downloaded" in caplog.text and "built-in road" in caplog.text


def test_offline_error_names_url_and_cache_directory(release_directory):
    with pytest.raises(BarreleyeError, match=r"Download it from http.*yolox_nano\.onnx to .*cache"):
        resolve_model_path("yolox-nano")
