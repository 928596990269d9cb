"""Late start, restart, reply timeout and zoom feedback, on a fake clock."""

import itertools

import numpy as np
import pytest

from firmware_app.gimbal.protocol import Command, Pose, Protocol, Traits
from firmware_app.gimbal.protocol_session import ProtocolSession
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.simulation.firmware import FirmwareEmulator
from firmware_app.simulation.mechanics import Mechanics, MotorSpec
from firmware_app.simulation.rig import GIMBAL_VARIANTS, RigSpec

REPLY_REQUIRED = ["feetech", "dynamixel", "waveshare"]
QUERY_PAN = bytes.fromhex("FF 01 00 51")
QUERY_ZOOM = bytes.fromhex("FF 01 00 55")


class SessionSimulation:
    """A ProtocolSession connected to a firmware emulator, with logs of writes and feedback."""

    def __init__(self, name, powered=True, over="", baud=None, **variant):
        settings = GimbalSettings(**RigSpec(name, over=over).to_gimbal_settings(), baud=baud)
        self.mechanics = Mechanics(MotorSpec(servo_gain=1, backlash_deg=0))
        self.firmware = FirmwareEmulator(name, self.mechanics, over=over)
        self.firmware.baud = settings.traits.baud
        assert variant.keys() <= vars(self.firmware).keys()
        vars(self.firmware).update(variant)
        self.firmware.set_power(powered)
        self.protocol = settings.build_protocol()
        self.session = ProtocolSession(self.protocol, settings.traits, 0.0)
        self.now_s = 0.0
        self.writes = []
        self.feedback_log = []
        self.unready_s = 0.0

    def run_for(self, duration_s, command=None, until=lambda: False):
        end_s = self.now_s + duration_s
        while self.now_s < end_s and not until():
            self.session.set_command(command, self.now_s)
            if packet := self.session.get_next_packet(self.now_s):
                self.writes.append((self.now_s, packet))
                if reply := self.firmware.handle_bytes(packet):
                    self.session.receive_data(reply, self.now_s)
            if (feedback := self.session.feedback) and feedback not in self.feedback_log[-1:]:
                self.feedback_log.append(feedback)
            self.unready_s += 0.004 * (not self.is_ready())
            self.now_s += 0.004
            self.mechanics.run_until(self.now_s)
        return self

    def is_ready(self):
        return self.session.is_ready(self.now_s)

    def get_fault(self):
        return self.session.get_fault(self.now_s)

    def set_pose(self, *pose):
        for motor, angle_deg in zip(self.mechanics.motors, pose, strict=True):
            motor.shaft_deg = angle_deg
            motor.angle_deg = angle_deg

    def get_write_times_s(self, fragment):
        return [time_s for time_s, packet in self.writes if fragment in packet]

    def is_at(self, *pose):
        return self.mechanics.view_deg == pytest.approx(pose, abs=0.5)


@pytest.mark.parametrize(("name", "over"), GIMBAL_VARIANTS)
@pytest.mark.parametrize("off_s", [0.02, 20])
def test_every_gimbal_moves_after_power_cycle(name, over, off_s):
    sim = SessionSimulation(name, over=over).run_for(5).run_for(0.3, Command(2, 2)).run_for(1)
    sim.firmware.set_power(False)
    sim.run_for(off_s)
    sim.firmware.set_power(True)
    before = sim.run_for(sim.firmware.boot_s + 1.5).mechanics.view_deg
    assert sim.is_ready()
    assert sim.get_fault() is None
    sim.run_for(0.7, Command(*(-code // 3 or -8 for code in sim.protocol.traits.top_codes)))
    assert (np.subtract(before, sim.mechanics.view_deg) > 3).all()


@pytest.mark.parametrize("name", REPLY_REQUIRED)
def test_slow_booting_gimbal_is_not_moved_before_three_replies(name):
    sim = SessionSimulation(name, powered=False)
    sim.set_pose(40, -20)
    sim.run_for(10, Command(0, 0))
    assert not sim.is_ready()
    assert "does not answer" in sim.get_fault()
    sim.firmware.set_power(True)
    sim.run_for(sim.firmware.boot_s + 1, Command(0, 0), until=sim.is_ready)
    assert sim.is_ready()
    assert len(sim.feedback_log) >= 3
    assert all(feedback.pose == pytest.approx((40, -20), abs=0.1) for feedback in sim.feedback_log)
    assert sim.run_for(1).is_at(40, -20)
    assert sim.run_for(0.5, Command(42, -18)).is_at(42, -18)


@pytest.mark.parametrize("name", REPLY_REQUIRED)
def test_healthy_gimbal_stays_ready_and_is_polled_at_4_hz(name):
    sim = SessionSimulation(name, silent=True).run_for(10)
    assert sim.unready_s < 0.5
    assert sum(feedback.time_s > 5 for feedback in sim.feedback_log) in (19, 20, 21)


@pytest.mark.parametrize("name", [*REPLY_REQUIRED, "storm32"])
def test_stale_goal_is_dropped_after_reply_timeout(name):
    sim = SessionSimulation(name).run_for(1).run_for(1, Command(10, 10))
    sim.firmware.set_power(False)
    sim.set_pose(10, -30)  # the camera sags
    assert not sim.run_for(1.1, Command(10, 10)).is_ready()
    assert "does not answer" in sim.get_fault()
    sim.firmware.set_power(True)
    assert sim.run_for(7, Command(11, 10), until=sim.is_ready).is_ready()
    assert sim.run_for(1).is_at(10, -30)


def test_unready_period_repeats_for_caller_that_missed_it():
    sim = SessionSimulation("feetech").run_for(1).run_for(1, Command(10, 10))
    sim.firmware.set_power(False)
    sim.set_pose(10, -30)
    sim.run_for(3).firmware.set_power(True)
    assert sim.run_for(3).is_ready()
    assert not sim.run_for(0.4, Command(10, 10)).is_ready()
    assert sim.is_at(10, -30)


@pytest.mark.parametrize("name", [*REPLY_REQUIRED, "maestro", "pca9685", "pwm", "pimoroni"])
def test_power_cycle_shorter_than_reply_timeout_is_detected(name):
    sim = SessionSimulation(name, boot_s=0).run_for(1).run_for(1, Command(10, 10))
    sim.firmware.set_power(False)
    sim.firmware.set_power(True)
    sim.unready_s = 0
    assert sim.run_for(2).is_ready()
    assert 0.45 < sim.unready_s < 1


def test_dynamixel_does_not_jump_to_goal_sent_with_torque_off():
    sim = SessionSimulation("dynamixel").run_for(1).run_for(1, Command(10, 10))
    sim.firmware.set_power(False)
    sim.set_pose(10, -30)
    sim.firmware.set_power(True)
    sim.run_for(1, Command(11, 10), until=lambda: not sim.is_ready())
    assert sim.firmware.goals_deg[1] == pytest.approx(10, abs=0.1)
    assert sim.run_for(2).is_at(10, -30)
    assert sim.firmware.enabled == {0, 1}


def test_dynamixel_torque_failure_is_a_fault():
    class NoTorque(set):
        def add(self, axis):
            self.update({axis} - {1})

    sim = SessionSimulation("dynamixel", enabled=NoTorque()).run_for(3)
    assert not sim.is_ready()
    assert "Servo 2 replies, but its torque stays off" in sim.get_fault()
    sim.firmware.set_power(False)
    assert "does not answer" in sim.run_for(2).get_fault()


def test_waveshare_boot_causes_no_fault_and_no_false_pose():
    sim = SessionSimulation("waveshare", powered=False)
    sim.firmware.set_power(True)
    handle_bytes = sim.firmware.handle_bytes
    replies = []
    sim.firmware.handle_bytes = lambda data: replies.append(handle_bytes(data)) or replies[-1]
    assert sim.run_for(8, until=lambda: sim.is_ready() or sim.get_fault()).is_ready()
    assert b"-179.956" in b"".join(replies)
    assert {feedback.pose for feedback in sim.feedback_log} == {(0, 0)}


def test_unresponsive_waveshare_servo_is_a_fault_without_feedback():
    sim = SessionSimulation("waveshare").run_for(7)
    sim.firmware.servos_powered = False
    sim.feedback_log = sim.feedback_log[-1:]
    assert not sim.run_for(3).is_ready()
    assert "a servo does not answer" in sim.get_fault()
    assert len(sim.feedback_log) == 1
    sim.firmware.servos_powered = True
    assert sim.run_for(1).is_ready()


def test_maestro_without_pulses_runs_open_loop_and_stays_ready_at_first_reply():
    sim = SessionSimulation("maestro", pulsing=False).run_for(3)
    assert sim.session.feedback is None
    sim.unready_s = 0
    assert sim.run_for(2, Command(20, 5)).is_at(20, 5)
    assert sim.session.feedback.pose == pytest.approx((20, 5), abs=0.1)
    assert sim.unready_s == 0


def test_slow_booting_open_loop_gimbal_is_resynchronized():
    sim = SessionSimulation("storm32", powered=False)
    sim.set_pose(40, 0)
    assert sim.run_for(5, Command(0, 0)).is_ready()
    sim.firmware.set_power(True)
    assert not sim.run_for(0.4, Command(0, 0)).is_ready()
    assert sim.run_for(1).is_ready()
    assert sim.is_at(40, 0)


@pytest.mark.parametrize("name", ["visca", "siyi", "simplebgc", "mavlink"])
def test_slow_booting_speed_gimbal_stays_ready_and_gives_feedback(name):
    sim = SessionSimulation(name, powered=False, boot_s=40).run_for(1)
    sim.firmware.set_power(True)
    sim.unready_s = 0
    assert sim.run_for(45.5).session.feedback.time_s > 46
    assert sim.unready_s == 0


def test_unresponsive_pelco_queries_back_off_and_are_followed_by_the_move():
    sim = SessionSimulation("pelco-d", silent=True).run_for(1)
    move = Command(1, 0)
    gaps_s = np.diff(sim.run_for(200, move).get_write_times_s(QUERY_PAN))
    assert gaps_s == pytest.approx([2.5, 5, 10, 20, 40, 60, 60], abs=0.1)
    for (query_s, query), (next_s, next_packet) in itertools.pairwise(sim.writes):
        if query_s > 1 and query[3] in (0x51, 0x53):
            assert next_packet == sim.protocol.move(move)
            assert next_s - query_s < 0.04
    assert not sim.get_write_times_s(QUERY_ZOOM)
    sim.firmware.silent = False
    sim.session.schedule_init(sim.now_s)
    assert sim.run_for(0.2).session.feedback


def test_move_and_zoom_resume_after_init():
    move = Command(12, 0, 1)
    sim = SessionSimulation("visca").run_for(1).run_for(0.6, move)
    sim.session.schedule_init(sim.now_s)
    assert (
        sim.run_for(
            0.5, move, until=lambda: not sim.mechanics.zoom_direction
        ).mechanics.zoom_direction
        == 0
    )
    sim.run_for(0.1, move)
    assert sim.mechanics.zoom_direction == 1
    assert sim.mechanics.motors[0].commanded_deg_s > 10


def test_mavlink_control_is_reclaimed_only_to_move():
    sim = SessionSimulation("mavlink").run_for(1).run_for(0.5, Command(100, 0)).run_for(1)
    ground_station = (255, 190)
    sim.firmware.primary_control = ground_station
    sim.session.schedule_init(sim.now_s)
    assert sim.run_for(10).firmware.primary_control == ground_station
    assert sim.run_for(0.2, Command(100, 0)).mechanics.view_deg_s[0] > 8
    sim.firmware.primary_control = ground_station
    sim.firmware.drive_axes("rate", 0, 0)
    assert sim.run_for(0.7, Command(100, 0)).mechanics.view_deg_s[0] > 8


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("siyi", {"mounting": 2}),
        ("visca", {"nibbles": (5, 5), "counts_per_deg": 235.9}),
        ("visca", {"nibbles": (5, 4), "counts_per_deg": 235.9}),
    ],
)
@pytest.mark.parametrize("pose", [(45, 15), (-120, -55), (0, 0)])
def test_hardware_variants_report_correct_pose(name, variant, pose):
    sim = SessionSimulation(name, **variant)
    sim.set_pose(*pose)
    assert sim.run_for(1).feedback_log[0].pose == pytest.approx(pose, abs=0.1)


@pytest.mark.parametrize("name", ["pelco-d", "visca", "simplebgc", "siyi", "mavlink"])
def test_emulator_report_scale_applies_to_feedback(name):
    sim = SessionSimulation(name, report_scale=(2, -0.5))
    sim.set_pose(20, 10)
    assert sim.run_for(1).session.feedback.pose == pytest.approx((40, -5), abs=0.1)


@pytest.mark.parametrize(
    ("name", "variant"), [("visca", {}), ("siyi", {}), ("pelco-d", {"zoom_from_zero": True})]
)
def test_zoom_feedback_spans_0_to_1_and_expires(name, variant):
    sim = SessionSimulation(name, **variant).run_for(1).run_for(5, Command(0, 0, 1))
    zooms = [feedback.zoom for feedback in sim.feedback_log[1:]]
    assert zooms == sorted(zooms)
    assert zooms[0] == 0.0
    assert zooms[-1] == pytest.approx(1)
    assert len(set(zooms)) > 10
    sim.firmware.reports_zoom = False
    assert sim.run_for(1.5).session.feedback[1:] == (pytest.approx(sim.now_s, abs=0.3), None)


def test_pelco_widest_count_is_found_by_zooming_out():
    sim = SessionSimulation("pelco-d")
    sim.mechanics.zoom = 3.5
    assert {feedback.zoom for feedback in sim.run_for(3).feedback_log} == {None}
    assert sim.run_for(4, Command(0, 0, -1)).session.feedback.zoom == 0.0
    sim.run_for(0.5).mechanics.zoom = 3.5
    assert sim.run_for(0.5).session.feedback.zoom == pytest.approx(0.5, abs=0.01)


def test_unsupported_pelco_zoom_query_is_sent_three_times():
    sim = SessionSimulation("pelco-d", reports_zoom=False).run_for(20)
    assert len(sim.get_write_times_s(QUERY_ZOOM)) == 3
    assert sim.get_write_times_s(QUERY_ZOOM)[0] > sim.feedback_log[0].time_s


@pytest.mark.parametrize("reply", [b"", b"!"])
def test_plugin_without_queries_is_always_driven(reply):
    class Plugin(Protocol):
        traits = Traits("position", 115200)

        def move(self, command):
            return b"go"

        def read(self, reply):
            return Pose(90, 0)

    session = ProtocolSession(Plugin(), Plugin.traits, 0.0)
    move_count = 0
    for now_s in range(1, 100):
        session.set_command(Command(now_s, 0), now_s)
        move_count += session.get_next_packet(now_s) == b"go"
        session.receive_data(reply, now_s)
    assert move_count == 99
