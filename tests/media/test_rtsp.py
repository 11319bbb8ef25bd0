"""RTSP camera behavior that a real server cannot be configured to show."""

import hashlib
import re
import socketserver
import struct
import threading
import time
from contextlib import suppress
from fractions import Fraction

import av
import pytest
from support import make_bright_box_frame

from barreleye.media import containers
from barreleye.media.sources import list_sources
from barreleye.media.streams import StreamReader

SDP = (
    "v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"
    "m=audio 0 RTP/AVP 8\r\na=control:audio\r\n"
)
FRAME_RATE = 50


def encode_keyframe():
    """Return the NAL units of one H.264 keyframe."""
    codec = av.CodecContext.create("libx264", "w")
    codec.width, codec.height, codec.pix_fmt = 160, 120, "yuv420p"
    codec.time_base, codec.options = Fraction(1, FRAME_RATE), {"tune": "zerolatency"}
    [packet] = codec.encode(av.VideoFrame.from_ndarray(make_bright_box_frame(), format="rgb24"))
    return [unit for unit in re.split(b"\0?\0\0\1", bytes(packet)) if unit]


def has_valid_digest(request):
    def hash_fields(*fields):
        return hashlib.sha256(":".join(fields).encode()).hexdigest()

    fields = dict(re.findall(r'(\w+)="([^"]*)"', request))
    target = hash_fields(request.split()[0], fields.get("uri", ""))
    return fields.get("response") == hash_fields(hash_fields("me", "cam", "secret"), "n", target)


class CameraHandler(socketserver.StreamRequestHandler):
    """Accepts only SHA-256 digests. It sends audio, and video unless the server `is_stalled`."""

    def handle(self):
        with suppress(OSError):
            while request := self.read_request():
                if self.answer_request(request) and request.startswith("PLAY"):
                    self.send_packets()

    def read_request(self):
        return b"\n".join(iter(lambda: self.rfile.readline().strip(), b"")).decode()

    def answer_request(self, request):
        status, headers, body = "200 OK", "Session: 1", ""
        if not has_valid_digest(request):
            status = "401 Unauthorized"
            headers = 'WWW-Authenticate: Digest realm="cam", nonce="n", algorithm=SHA-256'
        elif request.startswith("DESCRIBE"):
            headers, body = f"Content-Length: {len(SDP)}", SDP
        elif transport := re.search("Transport: .*", request):
            headers += f"\r\n{transport[0]}"
        sequence = re.search(r"CSeq: \d+", request)[0]
        self.wfile.write(f"RTSP/1.0 {status}\r\n{sequence}\r\n{headers}\r\n\r\n{body}".encode())
        return status == "200 OK"

    def send_packets(self):
        units, sequence_numbers = encode_keyframe(), [0, 0]

        def send_rtp(track, payload_type, timestamp, payload):
            sequence_numbers[track] += 1
            header = struct.pack(
                ">BBHII", 128, payload_type, sequence_numbers[track], timestamp, track
            )
            self.wfile.write(
                struct.pack(">cBH", b"$", 2 * track, 12 + len(payload)) + header + payload
            )

        for index in range(60 * FRAME_RATE):
            for unit in () if self.server.is_stalled else units:
                marker = 128 if unit is units[-1] else 0
                send_rtp(0, 96 | marker, index * 90_000 // FRAME_RATE, unit)
            send_rtp(1, 8, index * 8000 // FRAME_RATE, bytes(8000 // FRAME_RATE))
            time.sleep(1 / FRAME_RATE)


@pytest.fixture
def camera():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), CameraHandler) as server:
        server.daemon_threads, server.is_stalled = True, False
        server.url = f"rtsp://me:secret@127.0.0.1:{server.server_address[1]}/live"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def wait_for_state(reader, state):
    deadline = time.monotonic() + 30
    while reader.status.state != state:
        assert time.monotonic() < deadline, reader.status
        time.sleep(0.02)


def test_sha256_digest_works_and_audio_does_not_hide_stalled_video(camera, monkeypatch, caplog):
    with StreamReader(list_sources(camera.url)[0]) as reader:
        wait_for_state(reader, "live")
        monkeypatch.setattr(containers, "TIMEOUT", 0.5)
        frame_number = reader.last_number
        while reader.last_number < frame_number + 2:  # until the shorter timeout applies
            time.sleep(0.02)
        camera.is_stalled = True
        wait_for_state(reader, "lost")
        monkeypatch.undo()
        camera.is_stalled = False
        wait_for_state(reader, "live")
    assert "no video for 0.5 seconds" in caplog.text
