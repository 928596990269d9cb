import contextlib
import itertools
import os
import re
import select
import socket
import subprocess
import sys
import threading
import time

import cv2
import numpy as np
import psutil
import pytest

from firmware_app.camera.live import LiveCamera
from firmware_app.camera.packets import SourceClock
from firmware_app.camera.settings import CameraSettings, escape_credentials, redact_source
from firmware_app.camera.subprocess_sources import build_jetson_pipeline, find_full_view_mode
from firmware_app.errors import FollowcamError
from firmware_app.settings import load_settings
from testing.daemon_harness import MjpegCamera, find_free_port, wait_until

pytestmark = pytest.mark.xdist_group("real clock")
RPICAM_LISTING = """Available cameras
0 : imx219 [3280x2464] (/base/soc/i2c0mux/i2c@1/imx219@10)
    Modes: 'SRGGB10_CSI2P' : 640x480 [206.65 fps - (1000, 752)/1280x960 crop]
                             1640x1232 [41.85 fps - (0, 0)/3280x2464 crop]
                             3280x2464 [21.19 fps - (0, 0)/3280x2464 crop]
1 : imx708 [4608x2592] (/base/soc/i2c0mux/i2c@0/imx708@1a)
    Modes: 'SRGGB10_CSI2P' : 1536x864 [120.13 fps - (768, 432)/3072x1728 crop]
                             2304x1296 [56.03 fps - (0, 0)/4608x2592 crop]
"""
# Each source encodes the time in its grey level, which rises by 80 a second and wraps at 160.
CLOCK_SCRIPT = """
import os, sys, time
def draw_frame(w, h):
    return bytes([40 + int(time.monotonic() * 80 % 160)]) * (w * h) + b"\\x80" * (w * h // 2)
def write_frames(w, h):
    while True:
        sys.stdout.buffer.write(draw_frame(w, h)); sys.stdout.flush(); time.sleep(1 / 30)
"""
RAW_PARSER = "rawvideoparse format=i420 width=320 height=240 framerate=30/1"
RTSP_SERVER = f"""{CLOCK_SCRIPT}
import gi, os, threading
gi.require_version("Gst", "1.0"); gi.require_version("GstRtspServer", "1.0")
from gi.repository import GLib, Gst, GstRtspServer as Rtsp
Gst.init(None)
def feed_frames(_, media):
    source = media.get_element().get_by_name("clock")
    push = lambda: source.emit("push-buffer", Gst.Buffer.new_wrapped(draw_frame(320, 240)))
    GLib.timeout_add(33, lambda: push() or True)
factory, server = Rtsp.RTSPMediaFactory(), Rtsp.RTSPServer(address="127.0.0.1", service=sys.argv[1])
factory.set_launch("appsrc name=clock is-live=true do-timestamp=true format=time "
    "caps=video/x-raw,format=I420,width=320,height=240,framerate=30/1 ! "
    "x264enc tune=zerolatency key-int-max=15 ! rtph264pay name=pay0 config-interval=1")
factory.connect("media-configure", feed_frames)
server.get_mount_points().add_factory("/cam", factory); server.attach(None); GLib.MainLoop().run()
"""


def generate_clock_images():
    while True:
        yield np.full(
            (240, 320, 3), round((24 + time.monotonic() * 80 % 160) * 255 / 219), np.uint8
        )
        time.sleep(1 / 30)


def measure_age_s(image, is_full_range):
    level = image.mean() - 40 if is_full_range else image.mean() * 219 / 255 - 24
    return ((time.monotonic() * 80 - level + 10) % 160 - 10) / 80


def install_script(directory, monkeypatch, name, script):
    (directory / name).write_text(f"#!{sys.executable}\n{script}")
    (directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")


@pytest.fixture
def source(request, tmp_path, monkeypatch, program, lacking):
    with contextlib.ExitStack() as stack:

        def spawn_process(*command):
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)

        if request.param == "http":
            yield stack.enter_context(contextlib.closing(MjpegCamera(generate_clock_images))).url
        elif request.param == "rpicam":
            script = (
                f"{CLOCK_SCRIPT}\n"
                f"if '--list-cameras' in sys.argv: sys.exit(print({RPICAM_LISTING!r}))\n"
                "assert sys.argv[-1] == '2304:1296'\nwrite_frames(640, 360)"
            )
            install_script(tmp_path, monkeypatch, "rpicam-vid", script)
            yield "rpicam:1"
        elif request.param == "gstreamer":
            program("gst-launch-1.0")
            os.mkfifo(tmp_path / "pipe")
            # filesrc opens it twice, and a write in between must not find it without a reader.
            pipe = "sys.stdout = open(os.open('pipe', os.O_RDWR), 'w')"
            spawn_process(sys.executable, "-c", f"{CLOCK_SCRIPT}\n{pipe}\nwrite_frames(320, 240)")
            yield f"filesrc location=pipe ! {RAW_PARSER} ! appsink drop=true"
        else:
            server = RTSP_SERVER
            imports = server.partition("def feed_frames")[0]
            dependency_check = f"{imports}assert Gst.ElementFactory.find('x264enc')"
            if subprocess.run([program("/usr/bin/python3"), "-c", dependency_check]).returncode:
                lacking("needs python3-gi, gir1.2-gst-rtsp-server-1.0 and GStreamer's x264enc")
            if request.param == "rtspsrc":  # GStreamer's H.264 decoders are packaged apart
                server = re.sub("x264enc.*interval=1", "jpegenc ! rtpjpegpay name=pay0", server)
            spawn_process("/usr/bin/python3", "-c", server, str(port := find_free_port()))
            url = f"rtsp://127.0.0.1:{port}/cam"
            yield (
                url if request.param == "rtsp" else f"rtspsrc location={url} latency=0 ! decodebin"
            )


@contextlib.contextmanager
def open_camera(images=None, **settings):
    with contextlib.closing(LiveCamera(CameraSettings(**settings), images)) as camera:
        camera.start()
        yield camera


@pytest.mark.parametrize(
    "source", ["http", "rtsp", "rtspsrc", "gstreamer", "rpicam"], indirect=True
)
def test_slow_consumer_gets_fresh_frames_and_drops_are_counted(source):
    with open_camera(source=source) as camera:
        wait_until(lambda: camera.read_capture(0.1), describe_state=lambda: camera.fault)
        ages_s = []

        def has_stayed_fresh():
            time.sleep(0.25)
            ages_s.append(
                measure_age_s(camera.read_capture(30).frame.image, source.startswith("rpicam"))
            )
            # A queue would grow 0.2 s older with each read, so it never gives four fresh frames.
            return len(ages_s) >= 4 and max(ages_s[-4:]) < 0.3 and camera.dropped_count > 30

        wait_until(has_stayed_fresh, 60, lambda: ages_s)


def test_usb_camera_requests_mjpg_first_and_logs_format_mismatch(monkeypatch, caplog):
    requested_properties = []

    class FixedFormatCapture:
        def __init__(self, *_):
            self.isOpened = lambda: True
            self.release = list
            self.set = lambda name, _: requested_properties.append(name)
            self.get = lambda _: 15
            self.read = lambda: (True, np.zeros((15, 15, 3), np.uint8))

    monkeypatch.setattr(cv2, "VideoCapture", FixedFormatCapture)
    with open_camera(source="/dev/null") as camera:
        assert camera.read_capture(30)
    assert requested_properties[0] == cv2.CAP_PROP_FOURCC
    assert "640x480 at 30 fps, got 15x15 at 15 fps" in caplog.text


@pytest.mark.parametrize(
    ("settings", "corner"),
    [
        ({"rotate": 90}, (0, 1)),
        ({"rotate": -90}, (2, 0)),
        ({"mirror": True}, (0, 2)),
        ({"flip": True}, (1, 0)),
        ({"mirror": True, "flip": True}, (1, 2)),
    ],
)
def test_rotation_and_flips(settings, corner):
    image = np.zeros((2, 3, 3), np.uint8)
    image[0, 0] = 255
    with open_camera(lambda: (each for each in [image]), **settings) as camera:
        assert camera.read_capture(30).frame.image[corner].all()


def test_first_frame_is_never_dropped():
    with open_camera(
        lambda: (np.full((2, 2, 3), n, np.uint8) for n in itertools.islice(itertools.count(), 9))
    ) as camera:
        wait_until(lambda: camera.has_ended)
        assert not camera.read_capture(1).frame.image.any()


def test_cropped_sensor_modes_are_skipped():
    assert [find_full_view_mode(RPICAM_LISTING, camera) for camera in range(3)] == [
        (1640, 1232, 41.85),
        (2304, 1296, 56.03),
        None,
    ]
    assert "sensor-id=1" in build_jetson_pipeline(CameraSettings(source="jetson:1"))


@pytest.mark.parametrize(
    "source",
    [
        "rtsp://admin:hunter2@127.0.0.1:1/x",
        "rtsp://admin:a@b/hunter2@127.0.0.1:1/x",
        "http://127.0.0.1:1/video?user=admin&pwd=hunter2",
        "http://127.0.0.1:1/video?pwd=a@hunter2",
        "nosuchsrc user-pw=hunter2 ! decodebin",
        "rtsp://127.0.0.1:1/user=a_password=My@hunter2",
        "rtsp://127.0.0.1:1/user=a&password=My@hunter2/stream",
        "rtsp://127.0.0.1:1;password=hunter2",
        "rtsp://admin:hunter2@127.0.0.1:1/x ! decodebin",
        "videotestsrc pattern=hunter2 ! queue",
        "videotestsrc name=my hunter2 ! queue",
    ],
)
def test_password_is_redacted(source, program):
    assert "hunter2" not in redact_source(source)
    if "a@b" not in source and program("gst-launch-1.0"):
        with open_camera(source=source) as camera:
            assert "hunter2" not in wait_until(lambda: camera.fault)


@pytest.mark.parametrize(
    "source",
    [
        "rtsp:/admin:hunter2@camera",
        "rtsp//admin:hunter2@camera",
        "rtsp:admin:hunter2@camera",
        "://admin:hunter2@camera",
        "admin:hunter2@camera/path",
        "camera/user=admin_password=hunter2",
        "127.0.0.1/admin/hunter2",
        "rtspsrc location=rtsp://admin:hunter2@camera!decodebin",
    ],
)
def test_mistyped_address_is_rejected_and_redacted(source, tmp_path):
    assert "hunter2" not in redact_source(source)
    (tmp_path / "c.yaml").write_text(f"camera:\n  source: '{source}'")
    with pytest.raises(FollowcamError, match=r"line 2: camera\.source.*rtsp://") as raised:
        load_settings(tmp_path / "c.yaml")
    assert "hunter2" not in str(raised.value)


def test_redacted_sources_match_stored_calibration_keys(tmp_path):
    (clip := tmp_path / "10:30@home.mp4").touch()
    (tmp_path / "c.yaml").write_text(f"camera:\n  source: '{clip.name}'")
    assert redact_source(load_settings(tmp_path / "c.yaml").camera.source) == str(clip)
    for source in ("0", "/dev/v4l/by-path/pci-0:1", "rpicam:1", "jetson", "/clips/gone.mp4"):
        assert redact_source(source) == source
    for source, expected in {
        "rtsp://admin:p@ss@my_camera.local:554/h264?x=1": "rtsp://my_camera.local:554",
        "http://[::1]:8080/video": "http://[::1]:8080",
        "udp://@:1234": "udp://:1234",
        "v4l2src device=/dev/video1 ! jpegdec": "GStreamer pipeline from v4l2src",
    }.items():
        assert redact_source(source) == expected


@pytest.mark.parametrize(
    "pipeline",
    [
        "videotestsrc is-live=true name=hunter2 ! video/x-raw,width=64,height=48",
        "-e --gst-debug-level=0 videotestsrc name='my hunter2' ! 'video/x-raw, width=64,height=48'",
    ],
)
def test_pipeline_is_not_on_the_command_line_and_exits_on_close(pipeline, program):
    program("gst-launch-1.0")
    before = set(psutil.Process().children())
    with open_camera(source=pipeline) as camera:
        frame = wait_until(
            lambda: camera.read_capture(0.1), describe_state=lambda: camera.fault
        ).frame
        assert frame.image.shape == (48, 64, 3)
        (child,) = set(psutil.Process().children()) - before
        assert "hunter2" not in " ".join(child.cmdline())
    wait_until(lambda: not child.is_running())


@pytest.mark.parametrize(
    ("pipeline", "expected"),
    [
        ("videotestsrc ! nosuchdec", 'no element "nosuchdec"'),
        ("videotestsrc colour=1 ! queue", 'no property "colour"'),
        ("filesrc location=gone ! decodebin", "not found"),
    ],
)
def test_pipeline_error_names_its_cause(pipeline, expected, program):
    program("gst-launch-1.0")
    with open_camera(source=pipeline) as camera:
        assert expected in wait_until(lambda: camera.fault)


@pytest.mark.parametrize(
    ("address", "escaped"),
    [
        ("rtsp://me:a#b@camera/x", "rtsp://me:a%23b@camera/x"),
        ("rtsp://me:a/b?c@camera:554/x?y", "rtsp://me:a%2Fb%3Fc@camera:554/x?y"),
        ("rtsp://camera:554/user=me@home", "rtsp://camera:554/user=me@home"),
    ],
)
def test_credentials_are_escaped(address, escaped):
    assert escape_credentials(address) == escaped


def test_source_clock_rejects_jitter_and_handles_restart():
    clock = SourceClock()
    delays_s = 0.05 + np.random.default_rng(0).exponential(0.03, 600)
    times_s = [
        clock.convert_timestamp(n % 300 / 30, 100 + n / 30 + each)
        for n, each in enumerate(delays_s)
    ]
    errors_s = np.array(times_s) - 100 - np.arange(600) / 30
    assert np.ptp([errors_s[60:300], errors_s[360:]]) < 0.01


def test_rejected_login_backs_off():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        with open_camera(source=f"http://127.0.0.1:{server.getsockname()[1]}/video") as camera:
            with server.accept()[0] as peer:
                peer.recv(4096)
                peer.sendall(b"HTTP/1.0 401 Unauthorized\r\n\r\n")
            assert "password" in wait_until(lambda: camera.fault)
            assert select.select([server], [], [], 1.2)[0] == []


def test_interrupt_read_affects_only_one_read():
    is_interrupted = threading.Event()

    def generate_delayed_image():
        is_interrupted.wait(60)
        time.sleep(0.3)
        yield np.zeros((8, 8, 3), np.uint8)

    with open_camera(generate_delayed_image) as camera:
        camera.interrupt_read()
        assert camera.read_capture(30) is None
        is_interrupted.set()
        assert camera.read_capture(30) is not None
