"""Vendor-specific deviations from each protocol, on a fake clock."""

import pytest

from firmware_app.gimbal.protocol import Command
from tests.gimbal.test_protocol_session import SessionSimulation
from tests.gimbal.test_protocols import build_protocol, build_reply


def send_varying_commands(sim, duration_s, zoom=0):
    """Sends a different command on every frame."""
    for step in range(round(duration_s / 0.033)):
        sim.run_for(0.033, Command(step % 9 - 4, 1, zoom * (step // 3 % 2)))
    return sim


@pytest.mark.parametrize(
    ("name", "baud"), [("pelco-d", 9600), ("pelco-d", 2400), ("dynamixel", None)]
)
def test_half_duplex_writes_never_collide_with_replies(name, baud):
    sim = send_varying_commands(SessionSimulation(name, baud=baud).run_for(2), 10)
    assert sim.firmware.collisions == 0
    assert sum(feedback.time_s > 2 for feedback in sim.feedback_log) > 12


def test_visca_command_is_resent_after_buffer_full():
    sim = SessionSimulation("visca").run_for(1).run_for(0.5, Command(9, 0))
    sim.firmware.busy_until_s = [sim.now_s + 0.06] * 2
    assert sim.run_for(0.15, Command(-9, 0)).mechanics.motors[0].commanded_deg_s < 0
    assert sim.firmware.rejected_command_count


def test_visca_open_menu_is_a_fault():
    sim = SessionSimulation("visca", is_in_menu=True).run_for(2, Command(9, 0))
    assert "Close its menu" in sim.get_fault()
    sim.firmware.is_in_menu = False
    assert sim.run_for(0.5, Command(9, 0)).get_fault() is None


def test_reordered_sony_reply_is_discarded():
    sim = SessionSimulation("visca", over="sony").run_for(1)
    old, new = (
        sim.firmware.handle_bytes(*sim.protocol.packets(sim.protocol.queries()[1])) for _ in "12"
    )
    assert (len(sim.protocol.parse_replies(new)), sim.protocol.parse_replies(old)) == (1, [])


@pytest.mark.parametrize(("name", "over"), [("visca", "udp"), ("visca", "sony"), ("siyi", "udp")])
def test_unpowered_network_gimbal_is_a_fault_and_stays_ready(name, over):
    sim = SessionSimulation(name, over=over).run_for(2)
    sim.firmware.set_power(False)
    assert "does not answer over the network" in sim.run_for(3).get_fault()
    assert sim.is_ready()


def test_idle_mavlink_gimbal_is_released_and_receives_no_rates():
    sim = SessionSimulation("mavlink").run_for(1).run_for(0.5, Command(100, 0))
    assert sim.firmware.primary_control == (1, 191)
    overrides = sim.run_for(3).firmware.overrides
    assert (sim.run_for(30).firmware.overrides, sim.firmware.primary_control) == (overrides, (0, 0))
    assert sim.run_for(0.3, Command(100, 0)).mechanics.view_deg_s[0] > 8


@pytest.mark.parametrize("name", ["simplebgc", "storm32", "mavlink"])
def test_yaw_is_relative_to_base_where_supported(name):
    sim = SessionSimulation(name, gyro_drift_deg=30)
    sim.set_pose(20, 10)
    assert sim.run_for(2).feedback_log[-1].pose == pytest.approx((20, 10), abs=0.1)


@pytest.mark.parametrize(
    ("name", "variant"), [("simplebgc", {"board_version": 10}), ("storm32", {})]
)
def test_old_controller_moves_and_reports(name, variant):
    sim = (
        SessionSimulation(name, has_encoders=False, **variant)
        .run_for(2)
        .run_for(1, Command(40, 0))
        .run_for(1)
    )
    assert sim.feedback_log[-1].pose.pan_deg == pytest.approx(sim.mechanics.view_deg[0], abs=0.1)
    assert sim.mechanics.view_deg[0] > 4


def test_siyi_zoom_is_not_sent_with_every_move_and_lost_stop_is_resent():
    sim = SessionSimulation("siyi").run_for(1)
    before = sim.firmware.overrides
    assert send_varying_commands(sim, 5).run_for(10).firmware.overrides == before
    sim.mechanics.zoom_direction = 1
    assert sim.run_for(1, Command(1, 0)).mechanics.zoom_direction == 0


def test_dynamixel_shutdown_reboots_once_then_is_a_fault():
    sim = SessionSimulation("dynamixel").run_for(1)
    for has_recovered in (True, False):
        sim.firmware.enabled = {0}
        sim.firmware.errors[1] = 0x80
        assert sim.run_for(3).is_ready() == has_recovered
    assert "Servo 2 has shut itself down" in sim.get_fault()


def test_feetech_error_bits_and_multiturn_position_are_faults():
    sim = SessionSimulation("feetech", errors={0: 4 | 32}).run_for(2)
    assert "Servo 1 reports heat and overload" in sim.get_fault()
    sim.firmware.errors = {}
    assert sim.run_for(1).get_fault() is None
    sim.mechanics.jammed = True
    sim.set_pose(0, 200)
    assert "Servo 2 reports more than one turn" in sim.run_for(2).get_fault()


def test_pelco_middle_deg_offsets_pan():
    (pose,) = build_protocol("pelco-d", middle_deg=175).parse_replies(
        build_reply("pelco-d", (-170, 0))
    )
    assert pose.pan_deg == pytest.approx(15)


@pytest.mark.parametrize("name", ["pca9685", "pwm", "pimoroni"])
def test_servo_pose_and_pulses_survive_new_session(name):
    first = SessionSimulation(name).run_for(2).run_for(1, Command(30, -10))
    second = SessionSimulation(name, chip=first.firmware.chip)
    registers = dict(first.firmware.chip.registers)
    assert second.run_for(2).feedback_log[-1].pose == pytest.approx((30, -10), abs=0.3)
    assert not second.get_write_times_s(b"put")
    assert {key: first.firmware.chip.registers[key] for key in registers} == registers


def test_pi_5_channels_are_default_and_pimoroni_light_bits_are_preserved():
    sim = SessionSimulation("pwm")
    sim.firmware.chip.channels = 4
    assert sim.run_for(2).run_for(1, Command(30, -10)).is_at(30, -10)
    sim = SessionSimulation("pimoroni")
    sim.firmware.chip.registers[0] = 0b11100
    assert sim.run_for(1).run_for(1, Command(30, -10)).firmware.chip.registers[0] == 0b11111


@pytest.mark.parametrize(("name", "actual"), [("uvc", "uvc-speed"), ("uvc-speed", "uvc")])
def test_wrong_uvc_protocol_fault_names_the_correct_one(name, actual):
    sim = SessionSimulation(name, chip=SessionSimulation(actual).firmware.chip).run_for(2)
    assert sim.get_fault().endswith(f"Set gimbal.protocol to {actual}.")
