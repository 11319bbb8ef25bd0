"""Certificate verification for cameras, brokers and webhooks, against a local TLS server."""

import io
import shutil
import ssl
import subprocess
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image
from service import live
from support import make_bright_box_frame, write_video

import barreleye
from barreleye import BarreleyeError
from barreleye.camera.rig import read_rig, write_rig
from barreleye.media import containers


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A self-signed certificate for 127.0.0.1, with `key.pem` beside it."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    directory = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
        "-keyout key.pem -out cert.pem -subj /CN=camera -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return directory / "cert.pem"


@pytest.fixture
def server(certificate, stack, monkeypatch, tmp_path):
    """Serves `tmp_path` under /hls/ and a JPEG elsewhere, and counts POSTs."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = tmp_path / self.path.removeprefix("/hls/")
            body = path.read_bytes() if self.path.startswith("/hls/") else jpeg.getvalue()
            server.authorizations.add(self.headers["Authorization"])
            self.send_response(302 if self.path == "/moved.m3u8" else 200)
            self.send_header("Location", "/hls/index.m3u8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            server.post_count += 1
            self.do_GET()

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "*")
    Image.fromarray(make_bright_box_frame()).save(jpeg := io.BytesIO(), "JPEG")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_name("key.pem"))
    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.address, server.post_count = f"127.0.0.1:{server.server_port}", 0
    server.handle_error, server.authorizations = lambda *_: None, set()
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    stack.callback(server.shutdown)
    return server


def read_first_frame(url, **options):
    with closing(barreleye.read_video(url, **options)) as frames:
        return next(frames)


def test_a_trusted_or_unverified_camera_opens(server, certificate, tmp_path, monkeypatch):
    url, der_file = f"https://{server.address}/snap", tmp_path / "camera.cer"
    der_file.write_bytes(ssl.PEM_cert_to_DER_cert(certificate.read_text()))
    for options in ({"ca_file": certificate}, {"ca_file": der_file}, {"insecure": True}):
        assert read_first_frame(url, **options).image.shape == (120, 160, 3)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))  # OpenSSL's name for the system bundle
    assert read_first_frame(url).image.shape == (120, 160, 3)


@pytest.mark.parametrize(
    ("host", "reason"), [("127.0.0.1", "self-signed"), ("localhost", "mismatch")]
)
def test_an_untrusted_certificate_or_wrong_host_is_rejected(
    server, certificate, monkeypatch, host, reason
):
    monkeypatch.setattr(containers, "TIMEOUT", 1.0)
    ca_file = certificate if reason == "mismatch" else None
    with pytest.raises(BarreleyeError, match=f"{reason}.*--ca-file.*--insecure"):
        read_first_frame(f"https://{host}:{server.server_port}/snap", ca_file=ca_file)


def test_tls_options_apply_to_hls_segments(server, certificate, tmp_path):
    write_video(tmp_path / "index.m3u8", [make_bright_box_frame()] * 10)
    url = f"https://me:p@ss@{server.address}/hls/index.m3u8"
    assert len(list(barreleye.read_video(url, ca_file=certificate))) == 10
    assert server.authorizations == {"Basic bWU6cEBzcw=="}
    redirected_url = f"https://{server.address}/moved.m3u8"
    assert len(list(barreleye.read_video(redirected_url, insecure=True))) == 10


def test_a_ca_file_without_a_certificate_is_rejected(certificate):
    with pytest.raises(BarreleyeError, match=r"--ca-file must contain.*key\.pem"):
        read_first_frame("rtsps://127.0.0.1:9/live", ca_file=certificate.with_name("key.pem"))


def test_an_untrusted_broker_and_webhook_are_reported(server, serve, street):
    outputs = {"mqtt": f"mqtts://{server.address}", "webhooks": f"https://{server.address}/hook"}
    status = serve(street, zones={"curb": live.TAKEN}, **outputs).server.status
    live.wait_until(
        lambda: all("--ca-file" in str(each["problem"]) for each in status()["outputs"])
    )
    assert server.post_count == 0


@pytest.mark.parametrize("key", ["ca_file: cert.pem", "insecure: true"])
def test_a_rig_sets_tls_for_cameras_and_webhooks(
    server, certificate, serve, tmp_path, monkeypatch, key
):
    shutil.copy(certificate, tmp_path)
    monkeypatch.setenv("SNAPSHOT_PATH", "snap")
    source = f"https://{server.address}/${{SNAPSHOT_PATH}}"
    camera = f"- source: {source}\n  lines: {{door: [[5, 5], [99, 99]]}}"
    sites = "sites: {shop: {entrances: [door]}}"
    (rig := tmp_path / "rig.yaml").write_text(f"{key}\n{sites}\ncameras:\n{camera}\n")
    write_rig(rig, read_rig(rig))
    client = serve(rig, size=160, webhooks=f"https://{server.address}/hook")
    client.put("/api/site?site=shop", json={"occupancy": 3}).raise_for_status()
    live.wait_until(lambda: server.post_count and client.server.status()["cameras"][0]["frames"])


def test_a_cameras_keys_override_the_rigs(server, tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "TIMEOUT", 1.0)
    cameras = "- {source: '*/strict', insecure: false}\n- {source: '*'}\n"
    (rig := tmp_path / "rig.yaml").write_text(f"insecure: true\ncameras:\n{cameras}")
    options = {"model": live.find_cars, "rig": rig, **live.OPTIONS}
    with closing(barreleye.stream(f"https://{server.address}/snap", **options)) as results:
        assert next(results).size == (160, 120)
    with pytest.raises(BarreleyeError, match="--insecure"):
        next(barreleye.stream(f"https://{server.address}/strict", **options))
