"""Closed-loop scenarios: real tracker, rendered images, protocol bytes and a fake clock."""

import itertools
import math

import numpy as np
import pytest

from firmware_app.control.safety import SafetyMonitor
from firmware_app.gimbal.protocol import Command
from firmware_app.pipeline import Pipeline
from firmware_app.simulation.mechanics import MotorSpec
from testing import trajectories
from testing.closed_loop import ClosedLoopSimulation
from testing.scenes import create_driver, create_small_spec, get_calibration, get_street_panorama
from tests.control.scenarios import (
    NO_DEAD_ZONE,
    create_calibrated_simulation,
    get_pan_angles,
    interpolate_path,
    submit_command,
)

OUT_OF_VIEW = 0, 80  # above the camera's range


def compute_rms_error(steps):
    return math.sqrt(np.mean([step.error_deg**2 for step in steps]))


@pytest.mark.parametrize(
    "motor_spec", [MotorSpec(), MotorSpec(curve=5.5), MotorSpec(curve=0, top_speed_deg_s=300)]
)
def test_uncalibrated_gimbal_learns_unknown_speed_table(motor_spec):
    simulations = [
        ClosedLoopSimulation(
            create_driver(
                trajectories.create_random_walk(seed), create_small_spec(motor_spec=motor_spec)
            )
        )
        for seed in (1, 2, 3)
    ]
    runs = [list(simulation.run(20)) for simulation in simulations]
    assert compute_rms_error(itertools.chain(*runs)) < 4
    assert (
        compute_rms_error(step for run in runs for step in run[-100:]) < 3
    )  # the dead zone reaches 3 degrees
    assert not any(simulation.motors.safety.fault for simulation in simulations)


@pytest.mark.parametrize("curve", [0, 2])
def test_uncalibrated_gimbal_follows_without_odometry(curve):
    driver = create_driver(
        trajectories.create_random_walk(1),
        create_small_spec(motor_spec=MotorSpec(curve=curve)),
        panorama=np.full_like(get_street_panorama(), 170),
    )
    assert compute_rms_error(ClosedLoopSimulation(driver).run(20)) < 5


@pytest.mark.parametrize("protocol", ["pelco-d", "maestro"])
def test_calibrated_gimbal_follows_slalom(protocol):
    simulation = create_calibrated_simulation(
        trajectories.create_slalom(), create_small_spec(protocol=protocol), framing=NO_DEAD_ZONE
    )
    assert compute_rms_error(list(simulation.run(10))[80:]) < 1.2


@pytest.mark.parametrize("is_calibrated", [True, False])
@pytest.mark.parametrize("protocol", ["pelco-d", "maestro"])
def test_600_ms_delay_settles_without_oscillation(protocol, is_calibrated):
    spec = create_small_spec(protocol=protocol, camera_delay_s=0.58)
    driver = create_driver(interpolate_path((0, 0), (1, 0), (3, 15)), spec)
    steps = list(
        ClosedLoopSimulation(
            driver, get_calibration(spec) if is_calibrated else None, framing=NO_DEAD_ZONE
        ).run(16)
    )
    assert np.ptp(get_pan_angles(steps[-60:])) < 0.3
    assert steps[-1].error_deg < 1


def test_delay_change_after_calibration_is_identified():
    driver = create_driver(trajectories.create_slalom(15), create_small_spec(camera_delay_s=0.2))
    simulation = ClosedLoopSimulation(
        driver, get_calibration(create_small_spec()), framing=NO_DEAD_ZONE
    )
    assert compute_rms_error(list(simulation.run(25))[-100:]) < 1.2
    model = simulation.motors.estimator.axes[0].model
    assert model.delay_s + model.lag_s == pytest.approx(0.27, abs=0.03)


@pytest.mark.parametrize("protocol", ["pelco-d", pytest.param("maestro", marks=pytest.mark.slow)])
def test_five_minutes_inside_dead_zone_cause_no_move(protocol):
    spec = create_small_spec(protocol=protocol, fps=10.0)
    simulation = create_calibrated_simulation(
        lambda t: (2 * math.sin(1.3 * t), 0.8 * math.sin(0.7 * t)), spec
    )
    assert {step.decision.actuation.command for step in simulation.run(300)} <= {
        None,
        Command(0, 0),
    }


@pytest.mark.parametrize(
    ("protocol", "framing"),
    [("pelco-d", {}), ("pelco-d", NO_DEAD_ZONE), ("waveshare", NO_DEAD_ZONE)],
)
def test_gimbal_comes_to_rest_despite_coarse_steps(protocol, framing):
    walk = interpolate_path((0, 0), (3, 20.4))
    sway_deg = 0 if framing else 1.5
    simulation = create_calibrated_simulation(
        lambda t: (walk(t)[0] + sway_deg * math.sin(2 * t), 0),
        create_small_spec(protocol=protocol),
        framing=framing,
    )
    steps = list(simulation.run(16))
    commands = [step.decision.actuation.command for step in steps[-120:]]
    # With no dead zone, a box that drifts by a pixel or two may cause one small correction.
    assert sum(a != b for a, b in itertools.pairwise(commands)) <= (4 if framing else 0)
    assert get_pan_angles(steps)[-1] == pytest.approx(20.4, abs=1.5)


def test_tightness_trades_acceleration_for_error():
    def measure_response(tightness):
        steps = list(
            create_calibrated_simulation(
                trajectories.create_dashes(3), framing=NO_DEAD_ZONE | {"tightness": tightness}
            ).run(8)
        )
        speeds = np.diff(get_pan_angles(steps)) / np.diff([step.time_s for step in steps])
        return np.abs(np.diff(speeds)).mean(), compute_rms_error(steps)

    smooth_acceleration, smooth_error = measure_response(0)
    tight_acceleration, tight_error = measure_response(1)
    assert smooth_acceleration < 0.7 * tight_acceleration
    assert tight_error < smooth_error


@pytest.mark.parametrize(
    ("framing", "speed_deg_s", "expected_position"),
    [
        ({"x": 0.3, "y": 0.6}, 0, (0.3, 0.6)),
        ({"y": 0.2, "head_room": 0.25}, 0, (0.5, 0.4)),
        ({"lead_room": 0.2}, 20, (0.32, 0.5)),
    ],
)
def test_framing_settings_position_the_subject(framing, speed_deg_s, expected_position):
    *_, last = create_calibrated_simulation(
        lambda t: (speed_deg_s * t, 0), framing=NO_DEAD_ZONE | framing
    ).run(5)
    assert np.divide(last.decision.tracking.box.centre, (320, 240)) == pytest.approx(
        expected_position, abs=0.03
    )


def test_endless_pan_does_not_unwind_after_two_revolutions():
    simulation = create_calibrated_simulation(
        lambda t: (40 * min(t, 18), 0) if t < 20 else OUT_OF_VIEW,
        create_small_spec(motor_spec=MotorSpec(stops_deg=(1e4, 60))),
        gimbal={"endless_pan": True},
        loss={"hold_s": 0, "search_s": 0},
    )
    pan = get_pan_angles(simulation.run(25))
    assert pan[-1] == pytest.approx(720, abs=8)
    assert np.max(np.maximum.accumulate(pan) - pan) < 15


@pytest.mark.parametrize("protocol", ["pelco-d", "maestro"])
def test_subject_beyond_limit_is_reacquired_after_a_minute(protocol):
    path = interpolate_path((0, 0), (8, 110), (68, 110), (75, 0), (80, -20))
    simulation = create_calibrated_simulation(
        path, create_small_spec(protocol=protocol, fps=10.0), gimbal={"pan_limits_deg": (-40, 40)}
    )
    steps = list(simulation.run(82))
    assert np.abs(get_pan_angles(steps)).max() < 45
    assert steps[-1].decision.tracking.state == "tracking"
    assert steps[-1].error_deg < 3


@pytest.mark.parametrize("side", [1, -1])
def test_search_finds_subject_45_degrees_away_within_20_s(side):
    *_, last = create_calibrated_simulation(
        lambda t: (3 * t, 0) if t < 2 else (6 + 45 * side, 0)
    ).run(22)
    assert last.decision.tracking.state == "tracking"
    assert last.error_deg < 3


def test_loss_recovery_coasts_holds_searches_and_goes_home():
    simulation = create_calibrated_simulation(
        lambda t: (10 * t, 0) if t < 3 else OUT_OF_VIEW,
        loss={"hold_s": 1, "search_s": 5, "searches": 1},
    )
    trace = [(simulation.motors.modes.mode.value, step) for step in simulation.run(15)]
    modes = list(dict.fromkeys(mode for mode, _ in trace))
    assert modes == ["follow", "coast", "hold", "search", "home"]
    hold_commands = [step.decision.actuation.command for mode, step in trace if mode == "hold"]
    assert hold_commands[-1] == Command(0, 0)
    assert abs(trace[-1][1].view_deg[0]) < 3


def test_jammed_gimbal_is_stopped_and_retried():
    simulation = create_calibrated_simulation(
        interpolate_path((0, 0), (2, 15)), framing=NO_DEAD_ZONE
    )
    mechanics = simulation.driver.rig.mechanics
    mechanics.jammed = True
    assert any(
        "does not move the picture" in (simulation.motors.safety.fault or "")
        for _ in simulation.run(6)
    )
    mechanics.jammed = False
    assert list(simulation.run(10))[-1].error_deg < 1
    assert simulation.motors.safety.fault is None


@pytest.mark.parametrize("protocol", ["pelco-d", "maestro"])
def test_probe_clears_freeze_caused_by_jam_in_static_scene(protocol):
    simulation = create_calibrated_simulation(
        lambda _: (0, 0), create_small_spec(protocol=protocol, fps=10.0)
    )
    simulation.driver.rig.scene.figures[0].path = lambda t: (10 * t, 0) if t < 2 else OUT_OF_VIEW
    mechanics = simulation.driver.rig.mechanics
    list(simulation.run(2.1))
    mechanics.jammed = True
    list(simulation.run(5))
    assert simulation.motors.estimator.motion.freeze.is_frozen
    mechanics.jammed = False
    list(simulation.run(10))
    assert not simulation.motors.estimator.motion.freeze.is_frozen


@pytest.mark.parametrize("protocol", ["pelco-d", "maestro"])
def test_frozen_camera_causes_no_drift(protocol):
    simulation = create_calibrated_simulation(
        lambda t: (10 * t, 0), create_small_spec(protocol=protocol, fps=10.0)
    )
    *_, last = simulation.run(2)
    simulation.driver.rig.render_exposure = lambda _: last.image
    pan = get_pan_angles(simulation.run(160))[10:]
    assert np.ptp(pan[:80]) < 0.05
    assert 0.5 < np.ptp(pan) < 4
    assert simulation.motors.estimator.motion.freeze.is_frozen


def test_camera_freeze_at_first_uncalibrated_move_stops_the_gimbal():
    simulation = ClosedLoopSimulation(
        create_driver(lambda t: (15 * min(4 * t, 1) + 6 * t, 0)), framing=NO_DEAD_ZONE
    )
    rig = simulation.driver.rig
    *_, last = simulation.run(0.4)
    rig.render_exposure = lambda _: last.image
    moving_times_s = [
        step.time_s for step in simulation.run(2) if rig.mechanics.motors[0].commanded_deg_s
    ]
    assert 0 < moving_times_s[-1] - last.time_s < 0.4


@pytest.mark.parametrize("frozen_s", [0.2, 0.6, 4])
def test_frozen_frames_corrupt_neither_model_nor_pose(frozen_s):
    simulation = ClosedLoopSimulation(
        create_driver(lambda t: (14 * math.sin(0.9 * t), 0)), framing=NO_DEAD_ZONE
    )
    rig = simulation.driver.rig
    estimator = simulation.motors.estimator
    render_exposure = rig.render_exposure
    list(simulation.run(5))
    for _ in range(8):
        *_, last = simulation.run(1.3)
        rig.render_exposure = lambda _, image=last.image: image
        list(simulation.run(frozen_s))
        rig.render_exposure = render_exposure
    *_, last = simulation.run(4)
    assert estimator.pose.pan_deg == pytest.approx(last.view_deg[0], abs=2)
    assert last.error_deg < 2.5


@pytest.mark.parametrize("seed", range(3))
def test_intermittent_jam_during_identification_keeps_speed_bounded(seed):
    simulation = ClosedLoopSimulation(
        create_driver(lambda t: (20 * math.sin(0.9 * t), 0)), framing=NO_DEAD_ZONE
    )
    mechanics = simulation.driver.rig.mechanics
    rng = np.random.default_rng(seed)
    for _ in simulation.run(8):
        mechanics.jammed = rng.random() < 0.6
        if not simulation.motors.estimator.axes[0].identifier.is_converged:
            assert abs(mechanics.motors[0].commanded_deg_s) < 60


def test_zoom_holds_subject_size_and_widens_on_loss():
    simulation = create_calibrated_simulation(
        lambda t: (5 * math.sin(0.5 * t), 0) if t < 10 else OUT_OF_VIEW,
        framing=NO_DEAD_ZONE | {"size": 0.6},
    )
    *_, last = simulation.run(9)
    mechanics = simulation.driver.rig.mechanics
    assert last.decision.tracking.box.h / 240 == pytest.approx(0.6, rel=0.25)
    assert (
        simulation.motors.estimator.lens.focal_px / simulation.driver.lens.focal_px
        == pytest.approx(mechanics.zoom, rel=0.15)
    )
    assert last.error_deg < 1
    list(simulation.run(6))
    assert (mechanics.zoom, mechanics.zoom_direction) == (1, 0)


def test_nudge_overrides_tracking_expires_and_resumes_smoothly():
    simulation = create_calibrated_simulation(interpolate_path((0, 0), (2, 10)))
    before = list(simulation.run(4))[-1]
    submit_command(simulation, "nudge", right=-1)
    nudged = list(simulation.run(3))
    assert -16 < get_pan_angles(nudged)[-1] - before.view_deg[0] < -6
    assert {step.decision.actuation.command for step in nudged[15:]} == {Command(0, 0)}
    submit_command(simulation, "resume")
    resumed = list(simulation.run(4))
    assert np.abs(np.diff(get_pan_angles(resumed))).max() * 20 < 30
    assert resumed[-1].error_deg < 1.5


def test_position_feedback_sets_initial_pose():
    spec = create_small_spec(protocol="feetech", silent=False)
    driver = create_driver(lambda t: (40 + 3 * t, 0), spec)
    for _ in driver.iter_exposures(1.5):
        driver.send_command(Command(37, 0))
    assert get_pan_angles(ClosedLoopSimulation(driver).run(4)).min() > 39


def test_uncalibrated_gimbal_raises_speed_codes_gradually():
    path = interpolate_path((0, 0), (3, 12), (6, 0), (9, 12), (9.5, -14))
    simulation = ClosedLoopSimulation(
        create_driver(path, create_small_spec(motor_spec=MotorSpec(curve=5.5))),
        framing=NO_DEAD_ZONE,
    )
    motor = simulation.driver.rig.mechanics.motors[0]
    assert max(abs(motor.speed_deg_s) for _ in simulation.run(12)) < 70
    assert simulation.motors.estimator.axes[0].identifier.is_converged


def test_identified_model_survives_reload_unless_gimbal_changes():
    simulation = ClosedLoopSimulation(create_driver(trajectories.create_random_walk(1)))
    list(simulation.run(10))
    old = simulation.pipeline
    settings = simulation.pipeline.config.settings
    framing = settings.framing.model_copy(update={"x": 0.3})
    gimbal = settings.gimbal.model_copy(update={"port": "another"})
    for change, is_retained in (({"framing": framing}, True), ({"gimbal": gimbal}, False)):
        new = Pipeline(old.config._replace(settings=settings.model_copy(update=change)), old)
        assert new.motors.estimator.axes[0].identifier.is_converged == is_retained


def test_sprint_and_stop_causes_no_reversal():
    def get_direction(time_s):
        count, within_s = divmod(time_s, 2.5)
        return 20 * (count + math.sin(math.pi / 2 * min(within_s, 1)) ** 2), 0

    pan = get_pan_angles(create_calibrated_simulation(get_direction).run(9.9))
    assert np.max(np.maximum.accumulate(pan) - pan) < 0.1
    assert pan[-1] == pytest.approx(80, abs=3)


def test_vertical_gait_oscillation_causes_no_reversal():
    steps = list(
        create_calibrated_simulation(lambda t: (5 * t, t + 0.3 * math.sin(11 * t))).run(15)
    )
    tilt = np.array([step.view_deg[1] for step in steps])
    assert np.max(np.maximum.accumulate(tilt) - tilt) < 0.1
    assert tilt[-1] > 12


def test_oscillating_uncalibrated_axis_does_not_starve_the_other():
    monitor = SafetyMonitor(is_calibrated=False, has_moving_base=False)
    for now_s in np.arange(0, 3.5, 0.05).tolist():
        if now_s and monitor.is_axis_allowed(0, now_s, True):
            break
        monitor.record_command(
            1, now_s, math.cos(6 * now_s) * monitor.is_axis_allowed(1, now_s, False), 0.0
        )
    assert 1 < now_s < 3.2
