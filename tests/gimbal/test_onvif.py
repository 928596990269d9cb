"""ONVIF cameras that implement only part of the standard, simulated on loopback."""

import json
import math
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from firmware_app.errors import FollowcamError
from firmware_app.gimbal.link import GimbalLink
from firmware_app.gimbal.port import open_port, stop_gimbal
from firmware_app.gimbal.protocol import Command
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.gimbal.transports.soap import OnvifCamera
from firmware_app.simulation.onvif import PASSWORD, USERNAME, OnvifEndpoint
from testing.daemon_harness import wait_until

STOP_QUIRKS = pytest.mark.parametrize("quirk", ["has_stop", "stops_on_zero_velocity"])
DRIVE_FOREVER = """
import json, sys, time
from firmware_app.gimbal.link import GimbalLink
from firmware_app.gimbal.protocol import Command
from firmware_app.gimbal.settings import GimbalSettings
link = GimbalLink(GimbalSettings(**json.load(sys.stdin)))
link.start()
while True:
    link.send_command(Command(12, 0))
    time.sleep(0.02)
"""


class RecordingCamera(OnvifEndpoint):
    """Records each accepted command as pan, tilt and zoom speeds and a timeout in seconds."""

    def __init__(self):
        super().__init__()
        self.reply_delay_s = 0
        self.commands = []
        self.is_moving = False
        login = {"username": USERNAME, "password": PASSWORD}
        self.config = {"protocol": "onvif", "port": self.port, "options": login}
        self.settings = GimbalSettings(**self.config)

    def _execute_ptz_command(self, name, action):
        reply = super()._execute_ptz_command(name, action)
        try:
            self.commands.append(json.loads(self.receive()))
            self.is_moving = any(self.commands[-1][:3])
        except BlockingIOError:  # the camera ignored the command
            pass
        return reply


@pytest.fixture
def camera(closing):
    return closing(RecordingCamera())


@pytest.fixture
def send_command(camera, closing):
    """Sends one command on one connection, and returns the error messages in its reply."""
    ports = []

    def send(*command):
        ports[:] = ports or [closing(open_port(camera.settings))]
        ports[0].write(camera.settings.build_protocol().move(Command(*command)))
        return json.loads(wait_until(ports[0].read))

    return send


@STOP_QUIRKS
def test_camera_halts_on_stop_and_on_followcam_stop(camera, send_command, followcam, quirk):
    setattr(camera, quirk, False)
    send_command(12, 0)
    assert camera.is_moving
    assert (send_command(0, 0), camera.is_moving) == ([], False)
    send_command(12, 0)
    Path("c.yaml").write_text(json.dumps({"gimbal": camera.config}))
    assert (followcam("stop", "--config", "c.yaml").exit_code, camera.is_moving) == (0, False)


def test_camera_without_stop_halts_when_link_closes(camera, closing):
    camera.has_stop = False
    (link := closing(GimbalLink(camera.settings))).start()
    wait_until(lambda: link.send_command(Command(12, 0)) or camera.is_moving)
    link.close()
    wait_until(lambda: not (link.is_alive or camera.is_moving))


def test_followcam_stop_reports_a_camera_that_refuses_every_stop(camera):
    camera.pending_faults = ["PrivacyMode"] * 100
    with pytest.raises(FollowcamError, match="PrivacyMode"):
        stop_gimbal(camera.settings)


def test_watchdog_stops_camera_after_clock_drift_and_hides_password(camera):
    camera.has_stop = False
    with subprocess.Popen([sys.executable, "-c", DRIVE_FOREVER], stdin=subprocess.PIPE) as daemon:
        try:
            daemon.stdin.write(json.dumps(camera.config).encode())
            daemon.stdin.close()
            wait_until(lambda: camera.is_moving)
            process = psutil.Process(daemon.pid)
            children = process.children()
            assert PASSWORD not in str([(each.cmdline(), each.environ()) for each in children])
            process.suspend()
            wait_until(lambda: not camera.is_moving)
            camera.clock_error *= 2
            camera.is_moving = True
        finally:
            daemon.kill()
    wait_until(lambda: not camera.is_moving)
    (watchdog,) = children
    wait_until(lambda: not watchdog.is_running() or watchdog.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize("has_zoom", [True, False])
@pytest.mark.parametrize(("min_timeout_s", "expected_s"), [(1, 1), (5, 5), (None, math.inf)])
def test_move_has_the_shortest_timeout_accepted(
    camera, send_command, min_timeout_s, expected_s, has_zoom
):
    camera.min_timeout_s = min_timeout_s
    camera.has_zoom = has_zoom
    assert send_command(12, -5, 1) == []
    assert camera.commands == [[0.12, -0.05, 0.5 * has_zoom, expected_s]]


def test_unsupported_elements_are_rarely_retried(camera, send_command):
    camera.min_timeout_s = None
    for _ in range(8):
        send_command(12, 0)
    camera.requests = []
    for _ in range(16):
        send_command(12, 0)
    assert 16 <= len(camera.requests) <= 22


@pytest.mark.parametrize("fault_count", range(1, 6))
@pytest.mark.parametrize("refused_command", [(0, 0), (12, 0, 1)])
def test_transient_refusal_disables_neither_zoom_nor_timeout(
    camera, send_command, refused_command, fault_count
):
    camera.pending_faults = ["Busy"] * fault_count
    send_command(*refused_command)
    camera.pending_faults = []
    assert send_command(12, 0, 1) == []
    assert camera.commands[-1] == [0.12, 0, 0.5, 1]


def test_one_expired_login_stops_the_camera_and_is_no_fault(camera, send_command):
    """A stall between signing and sending a request looks to the camera like this clock step."""
    send_command(12, 0)
    camera.clock_error *= 2
    assert (send_command(12, 0), camera.is_moving) == ([], False)
    assert (send_command(12, 0), camera.is_moving) == ([], True)


def test_camera_with_only_media2_is_driven(camera, send_command):
    camera.media_service = "media2"
    assert (send_command(12, 0), camera.is_moving) == ([], True)


@pytest.mark.parametrize("service", ["media", "media2"])
@pytest.mark.parametrize(
    ("main", "sub", "expected"),
    [
        (("H264", 3840, 2160), ("H264", 1280, 720), "sub"),
        (("H264", 2560, 1440), ("H264", 640, 360), "sub"),
        (("H265", 1920, 1080), ("H264", 640, 360), "sub"),
        (("H264", 1920, 1080), ("H264", 640, 360), "main"),
        (("H264", 1920, 1080), ("JPEG", 1280, 720), "main"),
        (("H264", 1920, 1080), ("H264", 1024, 768), "main"),
        (("H264", 3840, 2160), ("H264", 0, 0), "main"),
        (None, None, "main"),
    ],
)
def test_stream_profile_is_nearest_to_720p_h264(camera, closing, service, main, sub, expected):
    camera.media_service = service
    camera.profiles = {"main": main, "sub": sub}
    address = closing(OnvifCamera(camera.port, USERNAME, PASSWORD)).get_stream_uri()
    assert address.endswith(f"@127.0.0.1:554/{expected}")
