"""A speed-driven gimbal without feedback must track its orientation, or its limits drift."""

import math

import cv2
import numpy as np
import pytest

from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.simulation.mechanics import MotorSpec
from firmware_app.simulation.world import Figure
from testing.closed_loop import ClosedLoopSimulation
from testing.scenes import create_driver, create_small_spec, get_calibration, get_street_panorama
from tests.control.scenarios import (
    NO_DEAD_ZONE,
    create_calibrated_simulation,
    get_pan_angles,
    interpolate_path,
    measure_pose_error_deg,
    run_simulation,
    select_subject,
    submit_command,
)

MOVING_BASE = {"moving_base": True}
LIMITS = {"pan_limits_deg": (-40, 40)}
OUT_OF_VIEW = 0, 80


def compute_sine_path(time_s):
    return 15 * math.sin(0.7 * time_s), 0


def displace_gimbal(simulation, pan_deg, tilt_deg=0):
    for motor, deg in zip(simulation.driver.rig.mechanics.motors, (pan_deg, tilt_deg), strict=True):
        motor.displace_shaft(deg)


def simulate_night(simulation):
    """Make the scene monochrome, noisy and unevenly lit, with a different spectral response."""
    rig = simulation.driver.rig
    rng = np.random.default_rng(0)
    illumination = cv2.resize(rng.uniform(0.2, 1, (8, 20)) ** 2, get_street_panorama().shape[1::-1])
    levels = 170 * illumination * (get_street_panorama()[..., 2] / 255) ** 1.6 + 6
    rig.scene.panorama = cv2.cvtColor(levels.astype(np.uint8), cv2.COLOR_GRAY2BGR)
    render_exposure = rig.render_exposure
    rig.render_exposure = lambda exposure: cv2.convertScaleAbs(
        render_exposure(exposure) + rng.normal(0, 3, (240, 320, 1))
    )


def test_pose_does_not_drift_over_laps_at_different_elevations():
    simulation = create_calibrated_simulation(
        lambda t: (40 * math.sin(0.5 * t), 12 * math.cos(0.5 * t) - 12)
    )
    run_simulation(simulation, 50)
    assert measure_pose_error_deg(simulation) < 1.5


def test_limits_hold_when_camera_starts_tilted_down():
    driver = create_driver(lambda t: (12 * t, -35))
    tilt = driver.rig.mechanics.motors[1]
    tilt.shaft_deg = -35
    tilt.angle_deg = -35
    list(driver.iter_exposures(0.5))
    gimbal = {"protocol": "pelco-d", "port": "x", "pan_limits_deg": (-60, 60)}
    simulation = ClosedLoopSimulation(driver, get_calibration(create_small_spec()), gimbal=gimbal)
    assert 55 < get_pan_angles(simulation.run(8)).max() < 62


@pytest.mark.parametrize("slipped_deg", [3, -15])
def test_slip_is_corrected_by_keyframes_in_low_light(slipped_deg):
    simulation = create_calibrated_simulation(compute_sine_path)
    run_simulation(simulation, 10)
    rig = simulation.driver.rig
    rng = np.random.default_rng(0)
    render_exposure = rig.render_exposure
    rig.render_exposure = lambda exposure: cv2.convertScaleAbs(
        0.5 * render_exposure(exposure) + rng.normal(0, 2, (240, 320, 1))
    )
    displace_gimbal(simulation, slipped_deg)
    run_simulation(simulation, 12)
    assert measure_pose_error_deg(simulation) < 1.5


def test_changed_scene_keeps_pose_and_gets_new_keyframes():
    simulation = create_calibrated_simulation(compute_sine_path)
    run_simulation(simulation, 10)
    simulation.driver.rig.scene.panorama = get_street_panorama(1)
    run_simulation(simulation, 20)
    displace_gimbal(simulation, 6)
    run_simulation(simulation, 10)
    assert measure_pose_error_deg(simulation) < 2


def test_limits_stay_fixed_in_the_scene_when_mount_rotates_at_rest():
    simulation = create_calibrated_simulation(
        lambda t: compute_sine_path(t) if not 9 < t < 18 else (0, 0)
    )
    run_simulation(simulation, 17)
    for _ in range(10):
        simulation.driver.rig.mechanics.motors[0].displace_shaft(1)
        run_simulation(simulation, 0.05)
    run_simulation(simulation, 10)
    assert measure_pose_error_deg(simulation) < 2


def test_pose_holds_through_a_30_s_stall():
    simulation = create_calibrated_simulation(
        lambda t: (min(4 * t, 20) + math.sin(3 * t), 0), framing=NO_DEAD_ZONE
    )
    run_simulation(simulation, 2)
    simulation.driver.rig.mechanics.jammed = True
    run_simulation(simulation, 30)
    simulation.driver.rig.mechanics.jammed = False
    assert measure_pose_error_deg(simulation) < 3


def test_intermittent_stall_is_not_mistaken_for_base_rotation():
    simulation = create_calibrated_simulation(lambda t: (min(12 * t, 50), 0), framing=NO_DEAD_ZONE)
    run_simulation(simulation, 2)
    for is_jammed, duration_s in [(True, 0.35), (False, 0.06)] * 4 + [(False, 3)]:
        simulation.driver.rig.mechanics.jammed = is_jammed
        run_simulation(simulation, duration_s)
    assert measure_pose_error_deg(simulation) < 2


@pytest.mark.parametrize("speed_deg_s", [8, 90])
def test_base_rotation_counts_as_gimbal_travel(speed_deg_s):
    simulation = create_calibrated_simulation(
        lambda _: (0, 0), gimbal=MOVING_BASE, framing=NO_DEAD_ZONE
    )
    for step in simulation.run(90 / speed_deg_s + 4):
        is_rotating = 1 < step.time_s < 1 + 90 / speed_deg_s
        simulation.driver.rig.mechanics.motors[0].shaft_deg -= speed_deg_s / 20 * is_rotating
    assert simulation.motors.estimator.pose.pan_deg == pytest.approx(90, abs=15)


def test_stale_frame_after_stream_stall_in_fast_pan_is_rejected():
    simulation = create_calibrated_simulation(
        lambda t: (min(15 * t * t, 100), 0), framing=NO_DEAD_ZONE
    )
    rig = simulation.driver.rig
    run_simulation(simulation, 2)
    stale, *_ = simulation.driver.iter_exposures(1)
    render_exposure, rig.render_exposure = rig.render_exposure, lambda _: render_exposure(stale)
    next(simulation.run(1))
    rig.render_exposure = render_exposure
    *_, last = simulation.run(0.1)
    assert simulation.motors.estimator.pose.pan_deg == pytest.approx(last.view_deg[0], abs=4)


def test_pose_tracks_gimbal_that_keeps_rotating_while_disconnected():
    simulation = create_calibrated_simulation(interpolate_path((0, 0), (10, 150)))
    firmware = simulation.driver.rig.firmware
    run_simulation(simulation, 2)
    handle_bytes = firmware.handle_bytes
    firmware.handle_bytes = lambda _: b""
    simulation.connected = False
    run_simulation(simulation, 5)
    handle_bytes(simulation.driver.gimbal.build_protocol().stop())  # the first packet of a new link
    run_simulation(simulation, 0.6)
    firmware.handle_bytes = handle_bytes
    simulation.connected = True
    assert measure_pose_error_deg(simulation) < 4


def test_base_rotation_causes_no_fault():
    simulation = create_calibrated_simulation(
        lambda _: (0, 0), gimbal=MOVING_BASE, framing=NO_DEAD_ZONE
    )
    mechanics = simulation.driver.rig.mechanics
    errors = []
    for step in simulation.run(8):
        mechanics.motors[0].shaft_deg -= 25 / 20 * (1 < step.time_s < 5)
        errors.append(step.error_deg)
        assert simulation.motors.safety.fault is None
    assert max(errors) < 10
    assert errors[-1] < 1
    assert simulation.motors.estimator.pose.pan_deg == pytest.approx(100, abs=10)


def test_lost_commands_while_tracking_do_not_move_the_zero():
    simulation = create_calibrated_simulation(
        lambda t: (20 * math.sin(2 * t), 0), framing=NO_DEAD_ZONE
    )
    rig = simulation.driver.rig
    handle_bytes = rig.firmware.handle_bytes
    for step in simulation.run(12):
        is_unresponsive = step.time_s < 9 and step.time_s % math.pi > math.pi - 0.35
        rig.firmware.handle_bytes = (lambda _: b"") if is_unresponsive else handle_bytes
        rig.mechanics.jammed = step.time_s < 9 and 0.1 < step.time_s % math.pi < 0.5
    submit_command(simulation, "pause")
    *_, last = simulation.run(1.5)
    assert simulation.motors.estimator.pose.pan_deg == pytest.approx(last.view_deg[0], abs=2)


@pytest.mark.parametrize("unresponsive_s", [1.5, 5])
@pytest.mark.parametrize("extra_s", [0.0, pytest.param(0.4, marks=pytest.mark.slow), 0.8])
def test_gimbal_that_loses_commands_during_a_pan_returns_within_limits(unresponsive_s, extra_s):
    simulation = create_calibrated_simulation(
        lambda t: (20 * t, 0) if t < 2.5 else OUT_OF_VIEW, gimbal=LIMITS, framing=NO_DEAD_ZONE
    )
    firmware = simulation.driver.rig.firmware
    run_simulation(simulation, 1.5)
    handle_bytes = firmware.handle_bytes
    firmware.handle_bytes = lambda _: b""
    *_, last = simulation.run(unresponsive_s + extra_s)
    firmware.handle_bytes = handle_bytes
    assert last.view_deg[0] > 45
    assert get_pan_angles(simulation.run(8)).max() < last.view_deg[0] + 8  # its travel in 0.4 s
    search_pans_deg = get_pan_angles(simulation.run(20))
    assert 37 < search_pans_deg.max() < 42
    assert -42 < search_pans_deg.min() < -37


def test_limits_hold_when_gimbal_homes_after_power_loss():
    simulation = create_calibrated_simulation(
        interpolate_path((0, 0), (3, 38), (7, 38), (8, 15), (12, -60)), gimbal=LIMITS
    )
    run_simulation(simulation, 5)
    simulation.driver.rig.mechanics.start_homing(1.5)
    assert -42 < get_pan_angles(simulation.run(12)).min() < -37
    assert measure_pose_error_deg(simulation) < 1


def test_search_that_hits_an_end_stop_reports_a_stall():
    spec = create_small_spec(motor_spec=MotorSpec(stops_deg=(25, 60)))
    simulation = ClosedLoopSimulation(
        create_driver(lambda t: (4 * t, 0) if t < 2 else OUT_OF_VIEW, spec),
        get_calibration(create_small_spec()),
    )
    rig = simulation.driver.rig
    rng = np.random.default_rng(0)
    render_exposure = rig.render_exposure
    rig.render_exposure = lambda exposure: cv2.convertScaleAbs(
        render_exposure(exposure) + rng.normal(0, 2, (240, 320, 1))
    )
    faults = [
        simulation.motors.safety.fault
        for _ in simulation.run(10)
        if rig.mechanics.motors[0].hit_stop
    ]
    assert "does not move the picture" in faults[30]
    assert measure_pose_error_deg(simulation) < 1


def test_restarts_do_not_move_limits_or_home():
    simulation = create_calibrated_simulation(
        lambda t: (min(8 * t, 45), 0), gimbal={"pan_limits_deg": (-25, 25)}
    )
    for _ in range(3):
        assert 23 < get_pan_angles(simulation.run(6)).max() < 26
        simulation.restart()
        select_subject(simulation)
    submit_command(simulation, "home")
    assert math.hypot(*list(simulation.run(4))[-1].view_deg) < 0.7


@pytest.mark.parametrize(
    ("offset_deg", "is_night"),
    [
        ((4, 0), False),
        pytest.param((4, 0), True, marks=pytest.mark.slow),
        pytest.param((-33, 6), False, marks=pytest.mark.slow),
        ((-33, 6), True),
        ((35, -14), False),
        ((35, -14), True),
        pytest.param((70, 0), False, marks=pytest.mark.slow),
        ((70, 0), True),
    ],
)
def test_home_is_found_after_gimbal_is_moved_during_a_reboot(offset_deg, is_night):
    simulation = create_calibrated_simulation(
        lambda t: compute_sine_path(t) if t < 9 else OUT_OF_VIEW, loss={"searches": 0}
    )
    run_simulation(simulation, 10)
    simulation.restart()
    displace_gimbal(simulation, *offset_deg)
    if is_night:
        simulate_night(simulation)
    submit_command(simulation, "home")
    assert math.hypot(*list(simulation.run(25))[-1].view_deg) < 1
    assert simulation.motors.estimator.is_confident


def test_unknown_scene_restricts_speed_and_travel_until_relocalized():
    simulation = create_calibrated_simulation(
        lambda t: (50 * math.sin(0.7 * t), 0), gimbal=LIMITS, framing=NO_DEAD_ZONE
    )
    run_simulation(simulation, 9)
    rig = simulation.driver.rig
    simulation.restart()
    rig.scene.panorama = get_street_panorama(1)
    rig.scene.figures[0].path = lambda t, at=rig.view.orientation_deg[0]: (
        at + 30 * math.sin(1.2 * (t - 9)),
        0,
    )
    displace_gimbal(simulation, 10)
    select_subject(simulation)
    estimator = simulation.motors.estimator
    rows = np.array([(estimator.pose[0], rig.mechanics.view_deg_s[0]) for _ in simulation.run(12)])
    assert 17 < np.abs(rows[:, 0]).max() < 21
    assert 20 < np.abs(rows[:, 1]).max() < 29
    assert "not sure where it points" in simulation.motors.get_faults()["aim"]
    rig.scene.panorama = get_street_panorama()
    run_simulation(simulation, 4)
    assert "aim" not in simulation.motors.get_faults()
    assert measure_pose_error_deg(simulation) < 1


def test_unmatched_submap_eventually_becomes_the_reference():
    simulation = ClosedLoopSimulation(
        create_driver(lambda _: OUT_OF_VIEW, create_small_spec(fps=5.0)),
        target={},
        loss={"searches": 0},
    )
    run_simulation(simulation, 1)
    simulation.restart()
    simulation.driver.rig.scene.panorama = get_street_panorama(1)
    run_simulation(simulation, 60)
    assert not simulation.motors.estimator.is_confident
    run_simulation(simulation, 400)
    assert simulation.motors.estimator.is_confident


def test_moving_object_that_fills_the_image_is_not_mistaken_for_rotation():
    simulation = create_calibrated_simulation(lambda _: OUT_OF_VIEW, target={})
    scene = simulation.driver.rig.scene
    run_simulation(simulation, 2)
    for shift_px in range(0, 400, 10):
        scene.panorama = np.roll(get_street_panorama(1), shift_px, axis=1)
        run_simulation(simulation, 0.05)
    scene.panorama = get_street_panorama()
    run_simulation(simulation, 2)
    assert measure_pose_error_deg(simulation) < 0.5


def test_crowd_moving_with_the_subject_is_not_mistaken_for_background():
    def create_distractor(offset_deg):
        patch = get_street_panorama(2)[500:800, 40 * offset_deg + 1500 :][:, :110]
        sprite = cv2.cvtColor(patch, cv2.COLOR_BGR2BGRA)
        return Figure([sprite], 44, lambda t: (compute_walk_deg(t) + offset_deg + 200 * (t < 2), 0))

    def compute_walk_deg(time_s):
        return 15 * time_s - 30

    simulation = create_calibrated_simulation(
        lambda t: (max(compute_walk_deg(t), -8 * t), 0), gimbal=LIMITS, framing=NO_DEAD_ZONE
    )
    simulation.driver.rig.scene.figures += [create_distractor(-15), create_distractor(15)]
    assert 37 < get_pan_angles(simulation.run(6)).max() < 42


def test_pose_holds_across_a_textureless_wall_into_an_unmapped_area():
    panorama = get_street_panorama().copy()
    panorama[:, 2100:2900] = 170
    gimbal = GimbalSettings(protocol="pelco-d", port="x")
    driver = create_driver(
        interpolate_path((0, 0), (7, 120), (9, 120), (16, 0)), None, gimbal, panorama
    )
    simulation = ClosedLoopSimulation(driver, get_calibration(create_small_spec()))
    *_, last = simulation.run(9)
    assert last.error_deg < 3
    assert simulation.motors.estimator.pose[0] == pytest.approx(last.view_deg[0], abs=4)
    run_simulation(simulation, 9)
    assert measure_pose_error_deg(simulation) < 0.7
