"""Network gimbals, through real sockets on loopback."""

import json
import select
import signal
import socket
import threading
from datetime import timedelta
from pathlib import Path
from xml.etree.ElementTree import fromstring

import pytest

from firmware_app.diagnostics.gimbal_checks import check_gimbal
from firmware_app.errors import FollowcamError
from firmware_app.gimbal.link import GimbalLink
from firmware_app.gimbal.port import open_port
from firmware_app.gimbal.protocol import Command
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.settings import load_settings
from firmware_app.simulation.endpoints import UdpEndpoint
from firmware_app.simulation.live import LiveRig
from firmware_app.simulation.onvif import PASSWORD, USERNAME
from testing.daemon_harness import find_free_port, wait_until
from testing.scenes import create_driver, create_small_spec

real_clock = pytest.mark.xdist_group("real clock")


@pytest.fixture
def create_link(closing):
    def create_pair(name, over="", **changes):
        spec = create_small_spec(protocol=name, over=over, silent=False)
        live = closing(LiveRig(create_driver(spec=spec).rig))
        settings = GimbalSettings(**spec.to_gimbal_settings(live.port) | changes)
        return live, closing(GimbalLink(settings))

    return create_pair


def start_panning(live, link, code=12):
    motor = live.rig.mechanics.motors[0]
    wait_until(lambda: link.send_command(Command(code, 0)) or motor.commanded_deg_s * code > 0)


@real_clock
@pytest.mark.parametrize(
    ("name", "over"),
    [
        ("visca", "udp"),
        ("visca", "sony"),
        ("visca", "tcp"),
        ("siyi", "udp"),
        ("uvc-speed", ""),
        ("onvif", ""),
    ],
)
def test_gimbal_stops_when_daemon_is_suspended_or_killed(station, name, over):
    """The timeout value is tested in test_timing.py."""
    spec = create_small_spec(protocol=name, over=over, silent=False)
    harness = station(spec=spec, record={"run_log": True})
    vars(harness.live.endpoint).update(has_stop=False, stops_on_timeout=False)  # ONVIF only
    harness.start().wait_until_panning().process.send_signal(signal.SIGSTOP)
    wait_until(lambda: not harness.is_moving)
    harness.process.send_signal(signal.SIGCONT)
    status = harness.wait_until_panning().status
    harness.process.kill()
    wait_until(lambda: not harness.is_moving)
    state_files = [path.read_bytes() for path in harness.directory.glob("state/*/*.*")]
    assert PASSWORD not in str([state_files, harness.log, status])


def test_sony_reply_to_fixed_port_is_received(create_link, monkeypatch):
    monkeypatch.setattr("firmware_app.gimbal.protocols.visca._SONY_PORT", port := find_free_port())
    live, link = create_link("visca", "sony")
    live.endpoint.reply_port = port
    link.start()
    wait_until(lambda: link.feedback)


@pytest.mark.parametrize("from_other_port", [False, True])
@pytest.mark.parametrize("to_camera_port", [False, True])
def test_visca_reply_is_matched_by_host_alone(closing, from_other_port, to_camera_port):
    camera = closing(UdpEndpoint("127.0.0.2"))
    other_host = closing(UdpEndpoint("127.0.0.3"))
    if from_other_port:
        camera.reply_socket = closing(UdpEndpoint("127.0.0.2")).reply_socket
    if to_camera_port:
        camera.reply_port = int(camera.port.rpartition(":")[2])
    port = closing(open_port(GimbalSettings(protocol="visca", port=camera.port)))
    port.write(b"query")
    assert select.select([camera], [], [], 30)[0]
    assert camera.receive() == b"query"
    other_host.reply_socket.sendto(b"noise", camera._peer)
    camera.send(b"reply")
    assert wait_until(port.read) == b"reply"


def test_two_visca_cameras_can_use_one_port_number(closing):
    port_number = find_free_port()
    pairs = []
    for host in ("127.0.0.2", "127.0.0.3"):
        (camera := closing(socket.socket(type=socket.SOCK_DGRAM))).bind((host, port_number))
        camera.settimeout(30)
        settings = GimbalSettings(protocol="visca", port=f"udp://{host}:{port_number}")
        pairs.append((camera, closing(open_port(settings))))
    for camera, port in pairs:
        port.write(b"query")
        camera.sendto(b"reply", camera.recvfrom(16)[1])
        assert wait_until(port.read) == b"reply"


def test_tcp_disconnect_during_move_reconnects_and_stops(create_link):
    live, link = create_link("visca", "tcp")
    link.start()
    start_panning(live, link)
    with live._resetting:  # blocks replies until the fault has been observed
        live.endpoint.disconnect_peer()
        assert "I/O error on gimbal.port tcp://127.0.0.1" in wait_until(lambda: link.fault)
    wait_until(lambda: not (live.rig.mechanics.motors[0].commanded_deg_s or link.fault))


@pytest.mark.parametrize(
    "variant", [{}, {"requires_http_digest": True, "has_zoom": False}], ids=len
)
def test_onvif_camera_is_driven_before_and_after_reboot_with_clock_reset(create_link, variant):
    live, link = create_link("onvif")
    vars(live.endpoint).update(variant)
    link.start()
    start_panning(live, link)
    live.endpoint.is_up = False
    assert "does not answer" in wait_until(lambda: link.send_command(Command(12, 0)) or link.fault)
    live.endpoint.is_up = True
    live.endpoint.clock_error = timedelta(days=400)
    start_panning(live, link, -12)
    wait_until(lambda: not link.fault)


def test_slow_onvif_camera_receives_only_latest_move(create_link, closing):
    live, link = create_link("onvif")
    port = closing(open_port(link._settings))
    live.received = []
    handle_request = live.endpoint.handle_request
    is_received, is_released = threading.Event(), threading.Event()
    live.endpoint.handle_request = lambda *args: (
        is_received.set() or (is_released.wait(30) and handle_request(*args))
    )
    for code in range(20, 50):
        port.write(link._settings.build_protocol().move(Command(code, 0)))
        assert is_received.wait(30)
    is_released.set()
    wait_until(lambda: len(live.received) > 1)
    assert [json.loads(line)[0] for _, line in live.received] == [0.2, 0.49]


def test_wrong_password_is_a_redacted_fault_with_backoff(create_link):
    live, link = create_link("onvif", options={"username": USERNAME, "password": "hunter2"})
    waits_s = []
    link._closing.wait = lambda wait_s: waits_s.append(wait_s) or link._closing.set()
    link._run()
    assert "refuses the user name or password" in link.fault
    assert waits_s == [5]
    assert live.endpoint.refused_logins == 1
    assert "hunter2" not in f"{link.fault}{link._settings}"


@pytest.mark.parametrize(
    ("name", "scheme"), [("visca", "udp"), ("visca", "tcp"), ("onvif", "http")]
)
def test_doctor_reports_unreachable_camera(name, scheme, monkeypatch):
    monkeypatch.setattr("firmware_app.diagnostics.gimbal_checks._REPLY_TIMEOUT_S", 0.3)
    port = f"{scheme}://me:hunter2@127.0.0.1:{find_free_port()}"
    ((severity, message),) = check_gimbal(GimbalSettings(protocol=name, port=port))
    assert (severity, "address" in message, "hunter2" in message) == ("PROBLEM", True, False)


@pytest.mark.parametrize(
    ("gimbal", "expected"),
    [
        ("{protocol: visca, port: '192.168.1.9:1259'}", "Put udp:// or tcp://"),
        ("{protocol: onvif, port: 'camera.local:80'}", "as in http://"),
        ("{protocol: pelco-d, port: 'tcp://camera'}", "a host and a port"),
        ("{protocol: visca, port: 'udp://camera:99999'}", "a host and a port"),
        ("{protocol: visca, port: 'http://camera'}", "Only `protocol: onvif`"),
    ],
)
def test_malformed_address_error_has_advice(gimbal, expected):
    Path("c.yaml").write_text(f"gimbal: {gimbal}")
    with pytest.raises(FollowcamError, match=expected):
        load_settings(Path("c.yaml"))


def test_sony_emulator_accepts_visca_over_ip_library(create_link, monkeypatch):
    from visca_over_ip import Camera

    live, _ = create_link("visca", "sony")
    # The library would bind every interface, on the camera's port number.
    bind = socket.socket.bind
    monkeypatch.setattr(socket.socket, "bind", lambda sock, _: bind(sock, ("127.0.0.1", 0)))
    reference = Camera("127.0.0.1", int(live.port.rpartition(":")[2]))
    reference.pantilt(5, 3)
    wait_until(lambda: all(motor.commanded_deg_s for motor in live.rig.mechanics.motors))
    reference.close_connection()


def test_onvif_emulator_accepts_onvif_zeep_and_move_requests_match(create_link):
    import onvif

    live, link = create_link("onvif")
    camera = live.endpoint
    camera.requests = []
    camera.clock_error = timedelta()

    def get_moves():
        bodies = (fromstring(each).find(".//{*}ContinuousMove") for each in camera.requests)
        return [
            [(e.tag, e.text, e.attrib) for e in body.iter()]
            for body in bodies
            if body is not None and body.find(".//{*}PanTilt").get("x") != "0"
        ]

    wsdl = next(Path(onvif.__file__).parents[3].glob("**/wsdl/ptz.wsdl")).parent
    port = int(live.port.rpartition(":")[2])
    reference = onvif.ONVIFCamera("127.0.0.1", port, USERNAME, PASSWORD, str(wsdl), no_cache=True)
    token = reference.create_media_service().GetProfiles()[1].token
    speeds = {"PanTilt": {"x": 0.12, "y": -0.05}, "Zoom": {"x": 0.5}}
    request = {"ProfileToken": token, "Velocity": speeds, "Timeout": timedelta(seconds=1)}
    reference.create_ptz_service().ContinuousMove(request)
    link.start()
    wait_until(lambda: link.send_command(Command(12, -5, 1)) or len(get_moves()) > 1)
    assert get_moves()[0] == get_moves()[1]
