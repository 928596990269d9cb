"""Position feedback is used only as far as odometry confirms it."""

import math

import numpy as np
import pytest

from firmware_app.gimbal.protocol import Pose
from firmware_app.gimbal.protocol_session import PositionFeedback
from firmware_app.gimbal.settings import GimbalSettings
from testing.closed_loop import ClosedLoopSimulation
from testing.scenes import create_driver, create_small_spec, get_calibration
from tests.control.scenarios import (
    NO_DEAD_ZONE,
    get_pan_angles,
    measure_pose_error_deg,
    run_simulation,
    submit_command,
)


def create_simulation_at(
    pan_deg, path, protocol="visca", limits_deg=(-150, 150), camera=None, **firmware
):
    spec = create_small_spec(protocol=protocol, silent=False)
    gimbal = GimbalSettings(protocol=protocol, port="x", pan_limits_deg=limits_deg)
    driver = create_driver(lambda t: np.add(path(t), (pan_deg, 0)).tolist(), spec, gimbal)
    driver.rig.mechanics.motors[0].displace_shaft(pan_deg)
    vars(driver.rig.firmware).update(firmware)
    list(driver.iter_exposures(0.5))
    return ClosedLoopSimulation(
        driver, get_calibration(spec), framing=NO_DEAD_ZONE, **{"camera": camera} if camera else {}
    )


def compute_lissajous_path(time_s):
    return 25 * math.sin(0.5 * time_s), 8 * math.sin(0.7 * time_s)


def simulate_darkness(simulation):
    rng = np.random.default_rng(0)
    simulation.driver.rig.render_exposure = lambda _: rng.integers(0, 3, (240, 320, 3), np.uint8)


@pytest.mark.parametrize(
    ("protocol", "firmware"),
    [
        ("visca", {}),
        ("visca", {"counts_per_deg": 51.2}),
        ("visca", {"counts_per_deg": 8.8}),
        ("pelco-d", {"report_scale": (-1, -1)}),
        ("siyi", {"mounting": 2}),
    ],
)
def test_scale_and_sign_are_fitted_and_zero_is_the_gimbals_own(protocol, firmware):
    simulation = create_simulation_at(45, compute_lissajous_path, protocol, **firmware)
    errors_deg = [step.error_deg for step in simulation.run(25)]
    assert np.mean(np.square(errors_deg[100:])) ** 0.5 < 1.5
    assert measure_pose_error_deg(simulation) < 2


def test_stored_fit_is_used_after_a_restart_in_the_dark():
    simulation = create_simulation_at(20, compute_lissajous_path, counts_per_deg=51.2)
    run_simulation(simulation, 20)
    submit_command(simulation, "pause")
    run_simulation(simulation, 1)
    simulation.restart()
    simulate_darkness(simulation)
    simulation.driver.rig.mechanics.motors[0].displace_shaft(-70)
    run_simulation(simulation, 2)
    assert simulation.motors.estimator.is_confident
    assert measure_pose_error_deg(simulation) < 2


def test_rejected_feedback_stays_rejected_after_reconnect_and_restart():
    simulation = create_simulation_at(0, compute_lissajous_path, report_scale=(0, 0))
    run_simulation(simulation, 16)
    simulation.connected = False
    run_simulation(simulation, 1)
    simulation.connected = True
    assert abs(list(simulation.run(0.1))[-1].view_deg[0]) > 15
    assert measure_pose_error_deg(simulation) < 1
    simulation.restart()
    simulate_darkness(simulation)
    assert measure_pose_error_deg(simulation) < 1


@pytest.mark.parametrize("protocol", ["visca", "feetech"])
@pytest.mark.parametrize("after_s", [0, 12])
def test_single_outlier_reading_does_not_move_the_pose(protocol, after_s):
    simulation = create_simulation_at(0, compute_lissajous_path, protocol)
    run_simulation(simulation, after_s)
    estimator = simulation.motors.estimator
    estimator.handle_feedback(PositionFeedback(Pose(-179, 80), simulation.driver.now_s))
    assert max(math.dist(estimator.pose, step.view_deg) for step in simulation.run(2)) < 3


def test_keyframes_override_feedback_after_an_unreported_slip():
    simulation = create_simulation_at(0, compute_lissajous_path, "pelco-d")
    run_simulation(simulation, 30)
    firmware = simulation.driver.rig.firmware
    reported_deg = firmware.get_reported_deg
    firmware.get_reported_deg = lambda axis: reported_deg(axis) - 15 * (axis == 0)
    simulation.driver.rig.mechanics.motors[0].displace_shaft(15)
    run_simulation(simulation, 5)
    assert measure_pose_error_deg(simulation) < 1


def test_limits_stay_in_gimbal_degrees_when_hfov_is_a_fifth_too_narrow():
    simulation = create_simulation_at(
        0, lambda t: (12 * t, 0), limits_deg=(-90, 90), camera={"hfov_deg": 50}
    )
    assert 86 < get_pan_angles(simulation.run(11)).max() < 93


@pytest.mark.parametrize("protocol", ["feetech", "dynamixel", "waveshare"])
def test_servos_do_not_jump_when_powered_late_or_again(protocol):
    simulation = create_simulation_at(
        30, lambda t: (6 * math.sin(0.5 * t) - 10 * math.tanh(t), 0), protocol
    )
    rig = simulation.driver.rig
    for _ in range(2):
        rig.firmware.set_power(False)
        run_simulation(simulation, 3)
        rig.mechanics.motors[0].displace_shaft(8)
        rig.firmware.set_power(True)
        speeds = [abs(rig.mechanics.view_deg_s[0]) for _ in simulation.run(10)]
        assert max(speeds) < 70
        assert rig.error_deg < 3


def test_servos_without_feedback_start_from_the_relocalized_pose():
    spec = create_small_spec(protocol="maestro")
    simulation = ClosedLoopSimulation(
        create_driver(lambda t: (min(8 * t, 20), 0), spec), get_calibration(spec)
    )
    run_simulation(simulation, 5)
    simulation.restart()
    motor = simulation.driver.rig.mechanics.motors[0]
    motor.apply_command("rate", 0)
    motor.displace_shaft(15)
    list(simulation.driver.iter_exposures(0.5))
    submit_command(simulation, "home")
    assert max(abs(motor.speed_deg_s) for _ in simulation.run(4)) < 60
    assert abs(motor.angle_deg) < 1


@pytest.mark.parametrize(
    "camera_delay_s",
    [pytest.param(0.05, marks=pytest.mark.slow), 0.1, pytest.param(0.3, marks=pytest.mark.slow)],
)
def test_calibration_moves_do_not_bias_accurate_feedback(camera_delay_s):
    spec = create_small_spec(protocol="visca", silent=False, camera_delay_s=camera_delay_s)
    simulation = ClosedLoopSimulation(
        create_driver(lambda t: compute_lissajous_path(max(t - 55, 0)), spec), framing=NO_DEAD_ZONE
    )
    submit_command(simulation, "calibrate")
    run_simulation(simulation, 55 + 5 * math.pi)
    assert simulation.pipeline.config.calibration
    assert abs(simulation.driver.rig.mechanics.view_deg[0]) > 20
    assert measure_pose_error_deg(simulation) < 0.7
