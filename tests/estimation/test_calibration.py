"""Calibration of simulated gimbals, and its failures."""

import itertools
import math

import numpy as np
import pytest

from firmware_app.estimation.calibration.calibrator import CalibrationError
from firmware_app.gimbal.protocol import Command
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.pipeline import Pipeline
from firmware_app.simulation.mechanics import Motor, MotorSpec
from firmware_app.simulation.world import Figure
from testing import trajectories
from testing.closed_loop import ClosedLoopSimulation
from testing.scenes import create_driver, create_small_spec, get_calibration, get_street_panorama
from tests.control.scenarios import measure_pose_error_deg, run_simulation, submit_command

MOUNTINGS = [
    MotorSpec(signs=signs, swapped=swapped)
    for signs in itertools.product((1, -1), repeat=2)
    for swapped in (False, True)
]


def format_mounting(motor_spec):
    return f"{motor_spec.signs}{motor_spec.swapped}"


@pytest.mark.parametrize("camera_delay_s", [0.03, 0.55])
def test_identifies_speed_gimbal_without_feedback_in_under_a_minute_and_returns(camera_delay_s):
    motor_spec = MotorSpec(backlash_deg=0.8, response_s=0.08)
    driver = create_driver(
        spec=create_small_spec(motor_spec=motor_spec, camera_delay_s=camera_delay_s)
    )
    for axis in driver.calibrate().axes:
        assert axis.model.delay_s + axis.model.lag_s == pytest.approx(
            camera_delay_s + 0.02 + 0.08, abs=0.025
        )
        assert axis.model.backlash_deg == pytest.approx(0.8, abs=0.2)
        for code in (3, 10, 25, 45):
            motor = Motor(motor_spec, 180)
            motor.apply_command("throttle", code / 63)
            assert axis.model.compute_demand(np.array(code)) == pytest.approx(
                motor.commanded_deg_s, rel=0.1, abs=0.2
            )
    assert driver.now_s < 55
    assert math.hypot(*driver.rig.mechanics.view_deg) < 1


def test_identifies_servo_gain_and_delay():
    model = (
        get_calibration(create_small_spec(protocol="maestro", motor_spec=MotorSpec(servo_gain=1.4)))
        .axes[0]
        .model
    )
    assert model.gain == pytest.approx(1.4, rel=0.04)
    assert model.delay_s + model.lag_s == pytest.approx(0.17, abs=0.025)


@pytest.mark.parametrize("motor_spec", MOUNTINGS, ids=format_mounting)
def test_every_mounting_calibrates_and_follows(motor_spec):
    spec = create_small_spec(
        protocol="pelco-d" if motor_spec.signs[0] > 0 else "maestro", motor_spec=motor_spec
    )
    calibration = get_calibration(spec)
    assert (calibration.mounting.signs, calibration.mounting.swapped) == (
        motor_spec.signs,
        motor_spec.swapped,
    )
    simulation = ClosedLoopSimulation(
        create_driver(lambda t: (4 * t, -2 * t), spec), calibration, framing={"dead_zone": 0}
    )
    assert list(simulation.run(4))[-1].error_deg < 1.5


@pytest.mark.parametrize("protocol", ["pelco-d", "maestro"])
@pytest.mark.parametrize("motor_spec", MOUNTINGS[1:], ids=format_mounting)
def test_wrong_mounting_without_calibration_stops_with_a_fault(motor_spec, protocol):
    def compute_path(time_s):
        return 7 * math.tanh(time_s), 6 * math.tanh(time_s)

    simulation = ClosedLoopSimulation(
        create_driver(compute_path, create_small_spec(protocol=protocol, motor_spec=motor_spec))
    )
    steps = list(simulation.run(6))
    assert "Run `followcam calibrate`" in simulation.motors.safety.fault
    assert max(math.hypot(*step.view_deg) for step in steps) < 20
    assert steps[-1].decision.actuation.command is None


def test_camera_inverted_after_calibration_stops_with_a_fault():
    simulation = ClosedLoopSimulation(
        create_driver(
            trajectories.create_slalom(8), create_small_spec(motor_spec=MotorSpec(signs=(-1, -1)))
        ),
        get_calibration(create_small_spec()),
    )
    steps = list(simulation.run(12))
    assert "wrong way" in simulation.motors.safety.fault
    assert max(math.hypot(*step.view_deg) for step in steps) < 45


def test_stays_inside_tight_limits_and_skips_an_absent_axis():
    gimbal = GimbalSettings(
        protocol="pelco-d", port="x", pan_limits_deg=(-15, 2), tilt_limits_deg=(0, 0)
    )
    driver = create_driver(
        spec=create_small_spec(motor_spec=MotorSpec(stops_deg=(15, 0.01))), gimbal=gimbal
    )
    pan, tilt = driver.calibrate().axes
    assert pan.explained_variance > 0.95
    assert tilt.explained_variance == 0
    assert not any(motor.hit_stop for motor in driver.rig.mechanics.motors)


def test_textureless_scene_is_rejected():
    with pytest.raises(CalibrationError, match="too little detail"):
        create_driver(panorama=np.full_like(get_street_panorama(), 170)).calibrate()


def test_jammed_gimbal_is_rejected():
    driver = create_driver()
    driver.rig.mechanics.jammed = True
    with pytest.raises(CalibrationError, match="did not move with pan"):
        driver.calibrate()


def test_dynamic_scene_is_rejected():
    def create_distractor(seed):
        patch = np.dstack(
            [
                get_street_panorama()[500:800, 300 * seed : 300 * seed + 200],
                np.full((300, 200), 255, np.uint8),
            ]
        )
        return Figure(
            [patch], 40, lambda t: (12 * seed - 30 + 9 * math.sin((1 + seed / 3) * t + seed), 0)
        )

    driver = create_driver(others=[create_distractor(seed) for seed in range(6)])
    driver.rig.scene_start_s = 0
    with pytest.raises(CalibrationError, match="still"):
        driver.calibrate()


def compute_relative_speeds(calibration):
    """The calibrated pan and tilt speeds of one code each, over the true ones."""
    pan, tilt = (axis.model.compute_demand for axis in calibration.axes)
    return [pan(np.array(41)) / 38.2, tilt(np.array(23)) / 12.8]


@pytest.mark.parametrize(("hfov_deg", "fisheye"), [(120, 1), (100, 0.5), (100, 0), (62, 0)])
def test_identifies_barrel_distortion(hfov_deg, fisheye):
    spec = create_small_spec(hfov_deg=hfov_deg, fisheye=fisheye)
    calibration = get_calibration(spec)
    assert calibration.barrel == pytest.approx(fisheye, abs=0.2)
    assert calibration.axes[0].model.max_speed_deg_s > 100
    assert compute_relative_speeds(calibration) == pytest.approx([1, 1], rel=0.1)
    simulation = ClosedLoopSimulation(
        create_driver(lambda t: (min(12 * t, 70), 0), spec), calibration
    )
    run_simulation(simulation, 7)
    assert measure_pose_error_deg(simulation) < 3


def test_zoomed_lens_is_zoomed_out_first():
    simulation = ClosedLoopSimulation(create_driver(lambda _: (0, 80)), target={})
    simulation.driver.rig.mechanics.zoom = 3
    list(simulation.driver.iter_exposures(0.5))
    submit_command(simulation, "calibrate")
    run_simulation(simulation, 60)
    assert compute_relative_speeds(simulation.pipeline.config.calibration) == pytest.approx(
        [1, 1], rel=0.1
    )
    assert simulation.motors.estimator.zoom.factor == pytest.approx(1, abs=0.02)
    assert measure_pose_error_deg(simulation) < 1


@pytest.mark.parametrize("protocol", ["pelco-d", "maestro"])
def test_cropped_view_does_not_replace_a_good_calibration(protocol):
    spec = create_small_spec(protocol=protocol)
    simulation = ClosedLoopSimulation(
        create_driver(lambda _: (0, 80), spec), get_calibration(spec), target={}
    )
    simulation.driver.rig.crop = 2
    list(simulation.driver.iter_exposures(0.5))
    submit_command(simulation, "calibrate")
    run_simulation(simulation, 60)
    assert "zoomed in or cropped" in simulation.motors.calibration_error
    assert simulation.pipeline.config.calibration is get_calibration(spec)


def test_tolerates_half_a_degree_of_servo_jitter():
    motor_spec = MotorSpec(jitter_deg=0.5, servo_gain=1.2)
    for axis in get_calibration(create_small_spec(protocol="maestro", motor_spec=motor_spec)).axes:
        assert axis.model.gain == pytest.approx(1.2, rel=0.07)
        assert axis.model.delay_s + axis.model.lag_s == pytest.approx(0.17, abs=0.04)


def test_waits_for_a_decelerating_gimbal():
    driver = create_driver(
        spec=create_small_spec(motor_spec=MotorSpec(acceleration_deg_s2=200), camera_delay_s=0.4)
    )
    for _ in driver.iter_exposures(1):
        driver.send_command(Command(50, 0))
    assert compute_relative_speeds(driver.calibrate()) == pytest.approx([1, 1], rel=0.15)


def test_vibration_error_names_the_mount():
    with pytest.raises(CalibrationError, match="mount is firm"):
        create_driver(spec=create_small_spec(motor_spec=MotorSpec(jitter_deg=1.5))).calibrate()


@pytest.mark.parametrize("after_s", [5, 18, 25])
def test_reload_during_calibration_keeps_the_zero(after_s):
    simulation = ClosedLoopSimulation(
        create_driver(lambda _: (0, 80)), get_calibration(create_small_spec()), target={}
    )
    submit_command(simulation, "calibrate")
    run_simulation(simulation, after_s)
    next(
        step
        for step in simulation.run(9)
        if abs(simulation.driver.rig.mechanics.view_deg_s[0]) > 0.5
    )
    simulation.pipeline = Pipeline(simulation.pipeline.config, simulation.pipeline)
    assert measure_pose_error_deg(simulation) < 0.5


def test_frozen_camera_aborts_calibration_before_the_fast_codes():
    simulation = ClosedLoopSimulation(create_driver(lambda _: (0, 80)), target={})
    rig = simulation.driver.rig
    submit_command(simulation, "calibrate")
    run_simulation(simulation, 12)
    last = next(step for step in simulation.run(30) if rig.mechanics.view_deg_s[0] > 11)
    rig.render_exposure = lambda _: last.image
    assert max(abs(step.view_deg[0]) for step in simulation.run(30)) < 25
    assert "stopped moving" in simulation.motors.calibration_error
