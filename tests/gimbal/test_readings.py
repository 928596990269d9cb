"""A reading outside the device's possible range is never reported and never becomes a goal."""

import math
import struct

import pytest

from firmware_app.gimbal.protocol import Command, Pose, Protocol, Traits
from firmware_app.gimbal.protocols.storm32 import _encode_frame
from tests.gimbal.test_protocol_session import SessionSimulation
from tests.gimbal.test_protocols import build_protocol

PAN = 0x9A0908
ZOOM = 0x9A090D
GARBAGE = 38293396


@pytest.mark.parametrize("valid_s", [0, 2])
def test_webcam_with_garbage_pan_is_driven_from_its_goals(valid_s):
    sim = SessionSimulation("uvc").run_for(valid_s)
    sim.firmware.chip.stuck_readings[PAN] = GARBAGE
    assert sim.run_for(2).is_ready()
    assert {feedback.pose for feedback in sim.feedback_log} <= {(0, 0)}
    assert sim.run_for(3, Command(20, 5)).is_at(20, 5)
    assert sim.session.feedback.pose == pytest.approx((20, 5), abs=0.1)
    assert sim.get_fault() is None


def test_webcam_with_garbage_zoom_reports_none_and_zooms_in_small_steps():
    sim = SessionSimulation("uvc")
    sim.firmware.chip.stuck_readings[ZOOM] = GARBAGE
    sim.run_for(1).run_for(0.2, Command(0, 0, 1)).run_for(1).run_for(0.2, Command(0, 0, 1))
    assert {feedback.zoom for feedback in sim.feedback_log} == {None}
    assert 125 < sim.firmware.chip.registers[ZOOM] <= 150


def test_webcam_without_absolute_pan_is_not_ready_and_names_the_protocol():
    sim = SessionSimulation("uvc")
    sim.firmware.chip = SessionSimulation("uvc-speed").firmware.chip
    assert not sim.run_for(3).is_ready()
    assert "uvc-speed" in sim.get_fault()


@pytest.mark.parametrize(
    ("name", "registers"),
    [
        ("pca9685", {0x08: 0xA0, 0x09: 0x0F}),
        ("pimoroni", {0x01: 0xFF, 0x02: 0xFF}),
        ("pwm", {"pwm0/duty_cycle": 19_000_000}),
    ],
)
def test_pulse_that_no_servo_accepts_is_not_a_position(name, registers):
    sim = SessionSimulation(name).run_for(2).run_for(1, Command(10, 10)).run_for(1)
    sim.firmware.chip.registers.update(registers)
    assert sim.run_for(2).session.feedback.pose == pytest.approx((10, 10), abs=0.5)
    assert sim.run_for(1, Command(12, 10)).is_at(12, 10)


@pytest.mark.parametrize("name", ["dynamixel", "waveshare", "storm32"])
def test_position_gimbal_with_impossible_pose_is_not_moved_until_it_recovers(name):
    sim = SessionSimulation(name).run_for(1)
    sim.firmware.get_servo_deg = sim.firmware.get_reported_deg = lambda axis: 300.0 * (axis == 1)
    assert not sim.run_for(3).is_ready()
    assert "outside its range" in sim.get_fault()
    assert all(abs(feedback.pose.pan_deg) < 1 for feedback in sim.feedback_log)
    del sim.firmware.get_servo_deg, sim.firmware.get_reported_deg
    assert (sim.run_for(2).is_ready(), sim.get_fault()) == (True, None)


@pytest.mark.parametrize(
    ("name", "build_reply"),
    [
        (
            "storm32",
            lambda _: _encode_frame(b"\xfb", 6, b"\0\x10" + struct.pack("<4x3f", 0, 0, 1e30)),
        ),
        ("simplebgc", lambda p: p._encode_frame(73, struct.pack("<6xh10x", 30000))),
        ("siyi", lambda p: p._encode_frame(0x0D, struct.pack("<2h8x", 30000, 0))),
        ("siyi", lambda p: p._encode_frame(0x0D, struct.pack("<2h8x", 0, 30000))),
        ("siyi", lambda p: p._encode_frame(0x18, b"\xff\xff")),
        ("visca", lambda _: b"\x90\x50\x0f\x0f\x0f\x0f\xff"),
        (
            "mavlink",
            lambda p: p._pack_message(
                p._codec.gimbal_device_attitude_status_encode(0, 0, 1, 0, [0] * 4, 0, 0, 0, 0)
            ),
        ),
    ],
)
def test_well_formed_reply_with_impossible_value_is_discarded(name, build_reply):
    protocol = build_protocol(name)
    assert (protocol.parse_replies(build_reply(protocol)), protocol.zoom_reading) == ([], None)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_plugin_reading_that_is_not_finite_is_discarded(value):
    class Plugin(Protocol):
        traits = Traits("position", 9600)

        def read(self, reply):
            self.zoom_reading = value
            return Pose(value, 0)

    protocol = Plugin()
    assert (protocol.parse_replies(b"!"), protocol.zoom_reading) == ([], None)
