"""Network cameras: TLS, transports, backlog, and stalls of the reading process."""

import contextlib
import os
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import yaml

from firmware_app.camera.live import LiveCamera, create_source
from firmware_app.camera.raw_image import RawImage
from firmware_app.camera.settings import CameraSettings
from firmware_app.errors import FollowcamError
from testing.daemon_harness import find_free_port, wait_until

pytestmark = pytest.mark.xdist_group("real clock")
HTTP_HEADER = b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=b\r\n\r\n"


def encode_part(level):
    jpeg = cv2.imencode(".jpg", np.full((48, 64, 3), level, np.uint8))[1].tobytes()
    return b"--b\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (
        len(jpeg),
        jpeg,
    )


def send_frames_forever(connection):
    while True:
        connection.sendall(encode_part(100))
        time.sleep(0.02)


@contextlib.contextmanager
def serve_mjpeg(send_frames=send_frames_forever, tls_context=None):
    """Yields the port."""

    def handle_connection(connection):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.enter_context(connection)
            if tls_context:
                connection = stack.enter_context(tls_context.wrap_socket(connection, True))
            connection.recv(4096)
            connection.sendall(HTTP_HEADER)
            send_frames(connection)

    def accept_connections():
        with contextlib.suppress(OSError):
            while True:
                connection = server.accept()[0]
                threading.Thread(target=handle_connection, args=[connection], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept_connections, daemon=True).start()
        yield server.getsockname()[1]
        server.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def serve_rtsp(executable, transport):
    """Yields the port of a MediaMTX that serves `/cam` with a sample aspect ratio of 3:2."""
    port = find_free_port()
    rtp_port = find_free_port() // 2 * 2
    is_tls = transport == "tls"
    config = dict.fromkeys(["hls", "webrtc", "srt"], False) | {
        "rtmpAddress": f"127.0.0.1:{(rtmp_port := find_free_port())}",
        "rtspsAddress" if is_tls else "rtspAddress": f"127.0.0.1:{port}",
        "rtpAddress": f"127.0.0.1:{rtp_port}",
        "rtcpAddress": f"127.0.0.1:{rtp_port + 1}",
        "rtspTransports": ["tcp" if is_tls else transport],
        "rtspEncryption": "strict" if is_tls else "no",
        "paths": {"cam": None},
    }
    Path("mediamtx.yml").write_text(yaml.safe_dump(config))
    closing = threading.Event()

    def publish_frames():
        while not closing.wait(0.05):
            address = f"rtmp://127.0.0.1:{rtmp_port}/cam"
            with contextlib.suppress(av.FFmpegError), av.open(address, "w", "flv") as output:
                options = {"tune": "zerolatency", "g": "5", "x264-params": "sar=3/2"}
                video = output.add_stream("libx264", 30, options, width=64, height=48)
                image = np.zeros((48, 64, 3), np.uint8)
                while not closing.wait(1 / 30):
                    output.mux(video.encode(av.VideoFrame.from_ndarray(image)))

    with subprocess.Popen([executable, "mediamtx.yml"], stdout=subprocess.DEVNULL) as server:
        (publisher := threading.Thread(target=publish_frames)).start()
        try:
            yield port
        finally:
            closing.set()
            publisher.join()
            server.kill()


@pytest.fixture
def tls_context(program):
    """A server context whose self-signed certificate is in `server.crt`."""
    arguments = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout server.key "
        "-out server.crt -subj /CN=camera -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([program("openssl"), *arguments.split()], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("server.crt", "server.key")
    return context


def receive_image(**settings):
    with contextlib.closing(LiveCamera(CameraSettings(**settings))) as camera:
        camera.start()
        return wait_until(
            lambda: camera.read_capture(0.1), describe_state=lambda: camera.fault
        ).raw_image


@pytest.mark.parametrize("scheme", ["https", "rtsps"])
def test_a_certificate_is_verified_against_the_trust_store(
    scheme, tls_context, program, monkeypatch
):
    with (
        serve_mjpeg(tls_context=tls_context)
        if scheme == "https"
        else serve_rtsp(program("mediamtx"), "tls")
    ) as port:
        source = f"{scheme}://127.0.0.1:{port}/cam"
        with monkeypatch.context() as patch:
            patch.setenv("SSL_CERT_FILE", os.path.abspath("server.crt"))
            assert receive_image(source=source)
        assert receive_image(source=source, tls_verify=False)
        with pytest.raises(FollowcamError, match=r"self.signed certificate.*camera\.tls_verify"):
            next(create_source(CameraSettings(source=source), False)())


@pytest.mark.parametrize("transport", ["tcp", "udp"])
def test_rtsp_opens_over_either_transport_with_square_pixels(program, transport):
    with serve_rtsp(program("mediamtx"), transport) as port:
        assert receive_image(source=f"rtsp://127.0.0.1:{port}/cam").size_px == (96, 48)


def test_a_slow_decoder_skips_to_the_latest_keyframe():
    def send_burst(connection):
        connection.sendall(b"".join(map(encode_part, range(200))))

    decoded_levels = []
    with serve_mjpeg(send_burst) as port, contextlib.suppress(FollowcamError):
        threads_before = set(threading.enumerate())
        for item in create_source(CameraSettings(source=f"http://127.0.0.1:{port}/"), False)():
            assert isinstance(item, RawImage)
            decoded_levels.append(item.to_bgr().mean())
            for thread in set(threading.enumerate()) - threads_before:  # until all has arrived
                thread.join(30)
    assert len(decoded_levels) <= 2
    assert decoded_levels[-1] == pytest.approx(199, abs=2)


def test_a_stall_of_the_reading_process_is_not_a_camera_fault(program):
    script = """
import sys, time
from firmware_app.camera.live import create_source
from firmware_app.camera.settings import CameraSettings
for _ in create_source(CameraSettings(source=sys.argv[1]), False)():
    print(time.monotonic(), flush=True)
"""
    with serve_rtsp(program("mediamtx"), "tcp") as port:
        receive_image(source=(source := f"rtsp://127.0.0.1:{port}/cam"))
        command = [sys.executable, "-c", script, source]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as reader:
            try:
                assert all(reader.stdout.readline() for _ in range(30))
                time.sleep(0.01)  # so that it is waiting for the next packet
                reader.send_signal(signal.SIGSTOP)
                time.sleep(5.5)  # longer than the socket timeout
                reader.send_signal(signal.SIGCONT)
                until_s = time.monotonic() + 0.5
                assert any(float(line) > until_s for line in reader.stdout)
            finally:
                reader.kill()
