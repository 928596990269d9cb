"""The HTTP API, `followcam ctl` and MQTT, against a running daemon."""

import contextlib
import itertools
import json
import resource
import socket
import time
from urllib.request import ProxyHandler, build_opener

import cv2
import psutil
import pytest

from firmware_app.images import from_jpeg
from firmware_app.web.api import MAX_VIEWERS
from testing.daemon_harness import TOKEN, read_peak_rss_mb

pytestmark = pytest.mark.xdist_group("real clock")
PATHS = "/", "/api/status", "/api/snapshot.jpg", "/api/stream.mjpg", "/metrics", "/nothing"


def create_static_rig(station, **sections):
    return station(lambda _: (0, 0), **sections).start().wait_for_state("tracking")


def is_viewer_limit_enforced(rig):
    """False while a closed viewer still holds its slot."""
    with contextlib.ExitStack() as viewers:
        for _ in range(MAX_VIEWERS):
            viewer = viewers.enter_context(socket.create_connection(("127.0.0.1", rig.web_port)))
            viewer.sendall(
                f"GET /api/stream.mjpg?token={TOKEN} HTTP/1.1\r\nHost: x\r\n\r\n".encode()
            )
            if b"200 OK" not in viewer.recv(100):
                return False
        return rig.request("GET", "/api/snapshot.jpg")[0] == 503


def test_http_authentication_validation_and_viewer_limit(station):
    rig = create_static_rig(station)
    assert b"followcam_encoded_frames_total 0.0" in rig.request("GET", "/metrics")[1]
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer \xe9"}):
        assert {rig.request("GET", path, headers=headers)[0] for path in PATHS} == {401}
    assert rig.request("POST", f"/api/pause?token={TOKEN}", headers={})[0] == 401
    foreign = {"Authorization": f"Bearer {TOKEN}", "Origin": "http://other.example"}
    assert rig.request("POST", "/api/pause", headers=foreign)[0] == 403
    assert rig.request("POST", "/api/pause", " " * 5000)[0] == 413
    for name, body, expected_text in (
        ("follow", "{}", "give a box"),
        ("follow", '{"box": [900, 0, 9, 9]}', "outside"),
        ("follow", '{"point": [1, 1], "frame": -4}', "too old"),
        ("follow", '{"class": "cat"}', "no detector"),
        ("nudge", '{"right": NaN}', "right"),
        ("dance", "", "do:"),
        ("pause", "[1]", "JSON object"),
    ):
        status, reply, _ = rig.request("POST", f"/api/{name}", body)
        assert (status, expected_text in json.loads(reply)["error"]) == (400, True)
    assert "error" in json.loads(rig.request("GET", "/api/status?" + "x" * 9000)[1])
    assert not rig.status["paused"]
    assert rig.request("POST", "/api/preset/wide")[0] == 200
    assert rig.request("POST", "/api/toggle")[0] == 200
    rig.wait_until(lambda: rig.status["order"]["do"] == "resume" and not rig.status["paused"])
    assert from_jpeg(rig.request("GET", "/api/snapshot.jpg")[1]).shape == (240, 320, 3)
    player = cv2.VideoCapture(f"http://127.0.0.1:{rig.web_port}/api/stream.mjpg?token={TOKEN}")
    assert player.read()[1].shape == (240, 320, 3)
    player.release()
    rig.wait_until(lambda: is_viewer_limit_enforced(rig))
    rig.wait_until(lambda: rig.request("GET", "/api/snapshot.jpg")[0] == 200)


@pytest.mark.parametrize(
    "request_text",
    [
        "",
        "POST /api/pause HTTP/1.1\r\nHo",
        "GET / HTTP/1.1\r\nHost: x\r\n\r\n",
        f"POST /api/home HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"
        "Content-Length: 9\r\n\r\n{",
    ],
    ids=["idle", "slow", "refused", "slow with the token"],
)
def test_pause_is_accepted_when_connections_exceed_descriptor_limit(station, request_text):
    rig = station(lambda _: (0, 0))
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))"
    rig.start(prelude=limit).wait_for_state("tracking")
    with contextlib.ExitStack() as stack:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)

        def open_connection(text):
            peer = stack.enter_context(socket.create_connection(("127.0.0.1", rig.web_port), 10))
            peer.sendall(text.encode())
            return peer

        viewer = open_connection(f"GET /api/stream.mjpg?token={TOKEN} HTTP/1.1\r\nHost: x\r\n\r\n")
        assert b"200 OK" in viewer.recv(100)
        for _ in range(1100):
            open_connection(request_text)
        assert rig.send_command("pause") == 200
        rig.wait_until(lambda: rig.status["paused"])
        assert psutil.Process(rig.process.pid).num_fds() < 256
        received = b""
        while received.count(b"--frame") < 60:  # the viewer was not evicted
            received += (chunk := viewer.recv(1 << 16))
            assert chunk
    assert not rig.status["faults"]
    assert len(rig.log) < 2000


def test_ctl_uses_generated_token_and_pause_survives_restart(station, followcam, tmp_path):
    rig = station(lambda _: (0, 0))
    del rig.settings["web"]["token"]
    rig.write_config()

    def run_ctl(*args):
        return followcam("ctl", "-c", rig.config, *args).output

    assert "Start followcam first" in run_ctl("status")
    rig.start().wait_until(lambda: '"tracking"' in run_ctl("status"))
    token = (tmp_path / "state/token").read_text().strip()
    assert (tmp_path / "state/token").stat().st_mode & 0o777 == 0o600
    assert run_ctl("url") == f"http://127.0.0.1:{rig.web_port}/?token={token}\n"
    assert "\u2588" in run_ctl("url", "--qr")
    rig.wait_until(lambda: run_ctl("nudge", "right") == "" and rig.rig.mechanics.view_deg[0] > 5)
    run_ctl("home")
    rig.wait_until(lambda: abs(rig.rig.mechanics.view_deg[0]) < 2 and not rig.is_moving)
    run_ctl("snapshot", "s.jpg")
    assert cv2.imread("s.jpg") is not None
    assert (tmp_path / "s.jpg").stat().st_mode & 0o007 == 0
    rig.process.terminate()
    rig.process.wait()
    assert "does not answer" in run_ctl("resume")
    rig.start().wait_until(lambda: '"tracking"' in run_ctl("status"))
    assert json.loads(run_ctl("status"))["paused"]
    assert token not in rig.log


def test_mqtt_with_mosquitto(station, broker):
    rig = create_static_rig(
        station, mqtt={"host": "127.0.0.1", "port": broker.port, "name": "porch"}
    )
    assert "Cannot reach" in rig.wait_for_fault("MQTT link")
    client = broker.start().client
    wait_for_message = broker.wait_for_message
    wait_for_message(
        "homeassistant/switch/followcam_porch/following/config", "followcam/porch/command"
    )
    wait_for_message("followcam/porch/state", '"tracking"')
    client.publish("followcam/porch/command", '{"do": "nudge", "right": 1}', retain=True)
    wait_for_message("event", "retained command is never executed")
    client.publish("followcam/porch/command", "pause" + " " * 5000 + "?")
    wait_for_message("event", "limit 4 kB")
    assert not rig.status["paused"]
    client.publish("followcam/porch/command", '{"do": "set-preset", "name": "gate"}')
    wait_for_message("followcam/porch/room", '"gate"')
    client.unsubscribe("#")
    client.subscribe([("followcam/porch/event", 0), ("followcam/porch/availability", 0)])
    before_mb = read_peak_rss_mb(rig.process.pid)
    client.publish("followcam/porch/command", b" " * 50_000_000)
    client.publish("followcam/porch/command", "PAUSE")
    wait_for_message("event", '"paused": true')
    assert read_peak_rss_mb(rig.process.pid) < before_mb + 25
    rig.process.kill()
    wait_for_message("availability", "offline")


def test_event_stream_has_bearing_and_capture_time_without_gimbal(station):
    rig = station(lambda t: (min(4 * t, 20), 0), gimbal=None).start().wait_for_state("tracking")
    url = f"http://127.0.0.1:{rig.web_port}/api/events?token={TOKEN}"
    opened_s = time.monotonic()
    with build_opener(ProxyHandler({})).open(url) as stream:
        lines = itertools.islice((line for line in stream if line.startswith(b"data: ")), 30)
        events = [json.loads(line[6:]) for line in lines]
    first = events[0]
    last = events[-1]
    assert [each["frame"] for each in events] == list(range(first["frame"], first["frame"] + 30))
    assert opened_s < last["time_s"] < time.monotonic()
    assert last["unix_s"] - last["time_s"] == pytest.approx(time.time() - time.monotonic(), abs=1)
    bearing_change_deg = last["bearing_deg"][0] - first["bearing_deg"][0]
    assert bearing_change_deg / (last["time_s"] - first["time_s"]) == pytest.approx(4, abs=1)
    assert rig.status["bearing_deg"][0] >= last["bearing_deg"][0] - 0.5
