"""GimbalLink on the real clock, against firmware emulators on pseudo-terminals."""

import contextlib
import itertools
import math
import re
import select
import socket
import termios
import threading
import time
from pathlib import Path

import pytest

from firmware_app.diagnostics.gimbal_checks import check_gimbal
from firmware_app.gimbal.link import GimbalLink
from firmware_app.gimbal.port import open_port
from firmware_app.gimbal.protocol import Command
from firmware_app.gimbal.protocol_session import ProtocolSession
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.simulation.endpoints import PtyEndpoint
from firmware_app.simulation.live import LiveRig
from testing.daemon_harness import wait_until
from testing.scenes import create_driver, create_small_spec
from tests.gimbal.lockstep import synchronize_sleeps

STOP = bytes.fromhex("FF 01 00 00 00 00 01")


@contextlib.contextmanager
def create_link(name, silent=False):
    rig = create_driver(spec=create_small_spec(protocol=name, silent=silent)).rig
    with (
        contextlib.closing(LiveRig(rig)) as live,
        contextlib.closing(GimbalLink(GimbalSettings(protocol=name, port=live.port))) as link,
    ):
        live.received = []
        rig.firmware.enabled = set()
        yield live, link


def get_received(live):
    return b"".join(data for _, data in live.received)


def test_first_and_last_packets_are_stops():
    with create_link("pelco-d", silent=True) as (live, link):
        link.start()
        wait_until(lambda: link.send_command(Command(20, 0)) or live.rig.mechanics.view_deg[0] > 8)
        link.close()
        wait_until(lambda: not link.is_alive and get_received(live).endswith(STOP * 3))
        assert get_received(live).startswith(STOP)


def test_busy_port_is_a_fault_until_released():
    with (
        create_link("siyi") as (live, first),
        contextlib.closing(GimbalLink(GimbalSettings(protocol="siyi", port=live.port))) as second,
    ):
        first.start()
        wait_until(lambda: first.is_ready)
        second.start()
        assert "Another program has it" in wait_until(lambda: second.fault)
        first.close()
        wait_until(lambda: second.is_ready and not second.fault)


@pytest.mark.parametrize("name", ["firmata", "dynamixel"])
def test_gimbal_is_driven_after_2_s_boot_and_banner(name):
    with create_link(name) as (live, link):
        live.unresponsive_until_s = math.inf
        link.start()
        time.sleep(2)
        live.unresponsive_until_s = 0
        live.endpoint.send(b"\xf9\x02\x05\xf0\x79\x02\x05S\x00t\x00\xf7 ready\r\n")
        wait_until(lambda: link.send_command(Command(10, 0)) or live.rig.mechanics.view_deg[0] > 8)


def test_stall_during_every_write_is_not_a_lost_port(monkeypatch):
    clock = itertools.count(step=5)
    monkeypatch.setattr("serial.serialutil.Timeout.TIME", lambda _: next(clock))
    with create_link("pelco-d", silent=True) as (_, link):
        link.start()
        wait_until(lambda: link.fault or link.is_ready)
        assert link.fault is None


def test_write_to_a_full_serial_line_times_out(closing):
    endpoint = closing(PtyEndpoint())
    port = closing(open_port(GimbalSettings(protocol="pelco-d", port=endpoint.port)))
    termios.tcflow(endpoint.host_end, termios.TCOOFF)
    with pytest.raises(TimeoutError):
        port.write(STOP)
    termios.tcflow(endpoint.host_end, termios.TCOON)
    port.write(STOP)
    assert select.select([endpoint], [], [], 30)[0]
    assert endpoint.receive() == STOP


def test_stop_submitted_during_move_selection_is_sent():
    class InterruptedCommand(Command):
        def __ne__(self, other):
            link.send_command(None)  # simulates a race with another thread
            return True

    with create_link("pelco-d", silent=True) as (live, link):
        link.start()
        wait_until(
            lambda: (
                link.send_command(InterruptedCommand(20, 0)) or b"\x02\x14" in get_received(live)
            )
        )
        wait_until(lambda: STOP in get_received(live).rpartition(b"\x02\x14")[2])
        assert link.is_alive


def test_session_is_confined_to_link_thread_and_reinitializes_on_request(monkeypatch):
    threads = set()

    def record_access(session, name):
        threads.add(threading.current_thread().name)
        return object.__getattribute__(session, name)

    with create_link("visca") as (live, link):
        monkeypatch.setattr(ProtocolSession, "__getattribute__", record_access, raising=False)
        link.start()
        wait_until(
            lambda: (
                link.is_ready and link.feedback and get_received(live).count(b"\x09\x06\x12") > 3
            )
        )
        init_count = get_received(live).count(b"\x88\x30")
        link.send_command(Command(1, 0))
        link.request_init()
        wait_until(lambda: get_received(live).count(b"\x88\x30") > init_count)
    assert threads == {"gimbal"}


def test_unpowered_gimbal_is_a_fault_until_powered():
    with create_link("feetech") as (live, link):
        live.rig.firmware.set_power(False)
        link.start()
        assert "does not answer" in wait_until(lambda: link.fault)
        assert not link.is_ready
        live.rig.firmware.set_power(True)
        wait_until(lambda: link.is_ready and not link.fault)


@pytest.mark.parametrize("read_deg", [(-179.956, 179.956), (10, 5)])
def test_doctor_reports_unpowered_waveshare_servos(monkeypatch, read_deg):
    # Negative, to offset the boot time that is added to it.
    monkeypatch.setattr("firmware_app.diagnostics.gimbal_checks._REPLY_TIMEOUT_S", -4)
    with create_link("waveshare") as (live, _):
        synchronize_sleeps(monkeypatch, live)
        firmware = live.rig.firmware
        settings = GimbalSettings(protocol="waveshare", port=live.port)
        firmware.enabled = {0, 1}
        firmware.servos_powered = False
        firmware.read_deg = read_deg
        severity, message = list(check_gimbal(settings))[-1]
        assert severity == "PROBLEM"
        assert "a servo does not answer" in message
        firmware.servos_powered = True
        assert list(check_gimbal(settings))[-1][0] == "ok"


def test_port_accepts_pyserial_url():
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"socket://127.0.0.1:{server.getsockname()[1]}"
        with contextlib.closing(GimbalLink(GimbalSettings(protocol="pelco-d", port=url))) as link:
            link.start()
            with server.accept()[0] as connection:
                wait_until(lambda: STOP in connection.recv(100))


def test_plugin_example_in_manual_loads(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/heads.md").read_text()
    (tmp_path / "my_head.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    (info := tmp_path / "my_head-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-head\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[followcam.protocols]\nmy-head = my_head:MyHead\n")
    monkeypatch.syspath_prepend(tmp_path)
    protocol = GimbalSettings(protocol="my-head", port="x", options={"unit": 2}).build_protocol()
    assert protocol.move(Command(12.34, -5)) == b"G2 12.3 -5.0\n"
    assert protocol.parse_replies(b"hello\nP 1.5 -2\nP 3") == [(1.5, -2)]
