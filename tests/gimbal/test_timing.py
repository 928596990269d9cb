"""GimbalLink's loop on a fake clock, with thread stalls and delayed replies."""

import itertools
import random
from functools import partial
from types import SimpleNamespace

import pytest

from firmware_app.gimbal import watchdog, watchdog_process
from firmware_app.gimbal.link import GimbalLink
from firmware_app.gimbal.protocol import Command
from firmware_app.gimbal.protocol_session import COMMAND_TTL_S
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.gimbal.transports.base import StopHandle, StopProgram, Transport
from firmware_app.simulation.firmware import FirmwareEmulator
from firmware_app.simulation.mechanics import Mechanics, MotorSpec
from firmware_app.simulation.rig import RigSpec

VARIANTS = [("feetech", ""), ("dynamixel", ""), ("storm32", ""), ("uvc", ""), ("visca", "sony")]


class FakePort(Transport):
    """Also the link's clock. `on_tick` runs at each wait, and returns the length of a stall."""

    def __init__(self, monkeypatch, name, over=""):
        self.mechanics = Mechanics(MotorSpec(servo_gain=1))
        self.firmware = FirmwareEmulator(name, self.mechanics, over=over)
        self.link = GimbalLink(GimbalSettings(**RigSpec(name, over=over).to_gimbal_settings()))
        self.link._wake = SimpleNamespace(set=list, clear=list, wait=self._wait)
        self.now_s = 0.0
        self.get_reply_delay_s = lambda: 0.003
        self.replies = []  # the arrival time and bytes of each unread reply
        self.reply_times_s = []
        self.writes = []
        self.faults = set()
        clock = SimpleNamespace(monotonic=lambda: self.now_s)
        monkeypatch.setattr("firmware_app.gimbal.link.time", clock)
        monkeypatch.setattr("firmware_app.gimbal.link.open_port", lambda _: self)
        monkeypatch.setattr("firmware_app.gimbal.link.stop_and_release", lambda *_: None)

    def run_link(self, duration_s, on_tick):
        self._end_s = duration_s
        self._on_tick = on_tick
        self.link._run()

    def _wait(self, timeout_s):
        self.faults.add(self.link.fault)
        self.is_ready = self.link.is_ready
        stall_s = self._on_tick() or 0
        self.now_s += timeout_s + stall_s
        self.mechanics.run_until(self.now_s)
        if self.now_s >= self._end_s:
            self.link._closing.set()

    def write(self, packet):
        self.writes.append((self.now_s, packet))
        if reply := self.firmware.handle_bytes(packet):
            self.reply_times_s.append(self.now_s + self.get_reply_delay_s())
            self.replies.append((self.reply_times_s[-1], reply))

    def read(self):
        data = b""
        while self.replies and self.replies[0][0] <= self.now_s:
            data += self.replies.pop(0)[1]
        return data

    def close(self):
        pass


@pytest.mark.parametrize(("name", "over"), VARIANTS)
@pytest.mark.parametrize("stall_s", [0.1, 0.7, 4])
@pytest.mark.parametrize("period", [1, 7])
def test_stalls_are_never_a_fault_and_never_end_readiness(monkeypatch, name, over, stall_s, period):
    port = FakePort(monkeypatch, name, over)
    port.mechanics.run_until = partial(setattr, port.mechanics, "time_s")  # it is never moved
    states = []

    def on_tick():
        states.append((port.link.is_ready, port.link.feedback is not None))
        return stall_s * ((len(states) - 1) % period == 0)

    port.run_link(120 * (0.008 + stall_s / period), on_tick)
    assert port.faults == {None}
    assert states == sorted(states)
    assert port.is_ready
    if name != "visca":  # a position gimbal that is ready with no position would jump
        assert (True, False) not in states


@pytest.mark.parametrize(("name", "over"), [("feetech", ""), ("visca", "udp")])
def test_power_loss_is_a_fault_despite_stalls_and_clears(monkeypatch, name, over):
    port = FakePort(monkeypatch, name, over)

    def on_tick():
        port.firmware.set_power(not 3 < port.now_s < 14)
        return 0.1

    port.run_link(20, on_tick)
    assert "does not answer" in str(port.faults)
    assert (port.link.fault, port.is_ready) == (None, True)


def test_first_packet_after_a_stall_is_a_stop(monkeypatch):
    port = FakePort(monkeypatch, "pelco-d")
    port.run_link(5, lambda: port.link.send_command(Command(20, 0)) or 3 * (1 < port.now_s < 2))
    packets = [packet for time_s, packet in port.writes if time_s > 4]
    assert any(packet[3] == 2 for time_s, packet in port.writes if time_s < 2)
    assert packets[0] == bytes.fromhex("FF 01 00 00 00 00 01")


def test_zoom_resumes_after_watchdog_has_cancelled_it(monkeypatch):
    port = FakePort(monkeypatch, "visca")
    read = port.read
    port.read = lambda: port.link.send_command(Command(0, 0, 1)) or read()  # it never expires

    def on_tick():
        if 2 < port.now_s < 3:
            port.mechanics.zoom_direction = 0
            return 1
        return 0

    port.run_link(3.5, on_tick)
    assert port.mechanics.zoom_direction == 1


def test_reply_read_after_a_stall_is_backdated(monkeypatch):
    port = FakePort(monkeypatch, "storm32")
    feedback_times_s = set()

    def on_tick():
        feedback_times_s.add(port.link.feedback and port.link.feedback.time_s)
        return 3 * (2 < port.now_s < 3 and bool(port.replies))

    port.run_link(6, on_tick)
    query_s = max(time_s for time_s, _ in port.writes if time_s < 3)
    assert any(query_s < time_s < query_s + 0.05 for time_s in feedback_times_s - {None})


@pytest.mark.parametrize("over", ["", "sony"])
def test_visca_packet_never_follows_a_reply_within_15_ms(monkeypatch, over):
    port = FakePort(monkeypatch, "visca", over)
    rng = random.Random(0)
    port.get_reply_delay_s = lambda: rng.uniform(0.002, 0.035)
    codes = itertools.cycle(range(1, 24))
    port.run_link(10, lambda: port.link.send_command(Command(next(codes), 0)))
    gaps_s = [
        write_s - reply_s
        for write_s, _ in port.writes
        for reply_s in port.reply_times_s
        if reply_s <= write_s
    ]
    assert min(gaps_s) >= 0.015
    assert sum(b"\x01\x06\x01" in packet for _, packet in port.writes) > 100
    assert sum(b"\x09\x06\x12" in packet for _, packet in port.writes) > 20


def test_continuous_noise_does_not_block_a_visca_stop(monkeypatch):
    port = FakePort(monkeypatch, "visca")

    def on_tick():
        port.link.send_command(Command(12, 0) if port.now_s < 2 else None)
        port.replies += [(port.now_s, b"\0")] * (port.now_s > 1.9)

    port.run_link(2.3, on_tick)
    assert any(time_s > 2 and packet.endswith(b"\x03\x03\xff") for time_s, packet in port.writes)


@pytest.mark.parametrize("handle", [StopHandle(1, [b"stop"]), StopProgram("module", "")])
def test_watchdog_timeout_is_400_ms(monkeypatch, tmp_path, handle):
    commands = []
    with (tmp_path / "pipe").open("wb") as pipe:
        process = SimpleNamespace(stdin=pipe)
        monkeypatch.setattr("subprocess.Popen", lambda args, **_: commands.append(args) or process)
        watchdog_process.WatchdogProcess(handle)
    assert float(commands[0][4]) == pytest.approx(0.4)
    assert COMMAND_TTL_S < 0.4


def test_watchdog_stops_at_each_timeout_and_at_end_of_input(monkeypatch):
    inputs = [b".", None, None, b".", b""]  # None is a timeout
    events = []

    def select_input(readers, writers, errors, timeout_s):
        events.append(timeout_s)
        return (inputs.pop(0) if inputs[0] is None else readers), [], []

    monkeypatch.setattr(watchdog, "select", SimpleNamespace(select=select_input))
    monkeypatch.setattr(watchdog, "os", SimpleNamespace(read=lambda *_: inputs.pop(0)))
    watchdog.watch_heartbeat(0.4, lambda: events.append("stop"))
    assert events == [0.4, 0.4, "stop", 0.4, "stop", 0.4, 0.4, "stop"]
