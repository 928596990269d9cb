"""The contract of every protocol, against its firmware emulator on a fake clock."""

import numpy as np
import pytest

from firmware_app.gimbal.protocol import Command
from firmware_app.gimbal.protocol_session import ProtocolSession
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.simulation.driver import SimulationDriver
from firmware_app.simulation.firmware import FirmwareEmulator
from firmware_app.simulation.mechanics import Mechanics, MotorSpec
from firmware_app.simulation.rig import GIMBAL_VARIANTS, Rig
from testing.closed_loop import ClosedLoopSimulation
from testing.scenes import create_driver, create_small_spec
from testing.signs import create_sign_world

pytestmark = pytest.mark.parametrize("variant", GIMBAL_VARIANTS, ids=" ".join)


def create_spec(variant, **changes):
    return create_small_spec(protocol=variant[0], over=variant[1], silent=False, **changes)


def create_variant_driver(variant):
    return create_driver(spec=create_spec(variant, motor_spec=MotorSpec(servo_gain=1)))


def hold_command(driver, command, duration_s):
    for _ in driver.iter_exposures(duration_s):
        driver.send_command(command)


def build_command(driver, pan_sign, tilt_sign):
    codes = driver.gimbal.traits.top_codes
    return Command(pan_sign * (codes[0] // 3 or 12), tilt_sign * (codes[1] // 3 or 8))


def get_speed_deg_s(driver):
    return np.abs(driver.rig.mechanics.view_deg_s).max()


@pytest.mark.parametrize("direction", [(1, -1), (-1, 1)])
def test_moves_in_commanded_direction_stops_and_reports_pose(variant, direction):
    driver = create_variant_driver(variant)
    assert driver.rig.mechanics.view_deg == (0, 0)
    hold_command(driver, build_command(driver, *direction), 0.7)
    hold_command(driver, None, 1)
    view_deg = driver.rig.mechanics.view_deg
    assert (np.multiply(view_deg, direction) > 3).all()
    assert get_speed_deg_s(driver) < 0.01
    assert driver.rig.firmware.rejected_bytes == driver.rig.firmware.collisions == 0
    if driver.gimbal.traits.reports:
        assert driver.session.feedback.pose == pytest.approx(view_deg, abs=0.4)


def test_motion_and_zoom_stop_when_commands_cease(variant):
    driver = create_variant_driver(variant)
    hold_command(driver, build_command(driver, 1, 1)._replace(zoom=1), 0.3)
    assert (driver.rig.mechanics.zoom > 1) == driver.gimbal.traits.zooms
    list(driver.iter_exposures(0.8))
    assert get_speed_deg_s(driver) < 0.1
    assert driver.rig.mechanics.zoom_direction == 0


def test_slow_baud_rate_is_never_exceeded_and_latest_command_applies(variant):
    settings = GimbalSettings(**create_spec(variant).to_gimbal_settings(), baud=2400)
    session = ProtocolSession(settings.build_protocol(), settings.traits, 0.0)
    firmware = FirmwareEmulator(variant[0], Mechanics(MotorSpec()), over=variant[1])
    sent_bytes = 0
    for tick in range(14_000):
        session.set_command(
            Command(tick % 17 + 1, 3) if tick < 12_000 else Command(-9, -9), tick / 1000
        )
        if packet := session.get_next_packet(tick / 1000):
            assert sent_bytes <= tick / 1000 * 240 + 1e-6  # the line is idle
            sent_bytes += len(packet)
            firmware.mechanics.run_until(tick / 1000)
            session.receive_data(firmware.handle_bytes(packet), tick / 1000)
    firmware.mechanics.run_until(14.1)
    setpoints = [motor.goal_deg or motor.commanded_deg_s for motor in firmware.mechanics.motors]
    assert max(setpoints) < 0


def test_tracks_demo_target_uncalibrated(variant):
    driver = SimulationDriver(Rig(create_spec(variant), create_sign_world()))
    steps = list(ClosedLoopSimulation(driver, framing={"dead_zone": 0}).run(6))
    assert {step.decision.tracking.state for step in steps} == {"tracking"}
    assert steps[-1].view_deg == pytest.approx((-22, 4), abs=2)
