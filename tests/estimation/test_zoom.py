"""Zoom magnifies every rotation, so it must be estimated, or the control loop oscillates."""

import math

import numpy as np
import pytest

from firmware_app.pipeline import Pipeline
from testing.closed_loop import ClosedLoopSimulation
from testing.scenes import create_driver, create_small_spec, get_calibration
from tests.control.scenarios import (
    NO_DEAD_ZONE,
    create_calibrated_simulation,
    measure_pose_error_deg,
    run_simulation,
    select_subject,
    submit_command,
)


def compute_sine_path(time_s):
    return 8 * math.sin(0.6 * time_s), 0


def create_zoomed_simulation(spec, zoom=1.0, crop=1.0):
    """As at a first start, with a calibration that was made with a wide view."""
    driver = create_driver(compute_sine_path, spec)
    driver.rig.scene.figures[0].height_deg = 7
    driver.rig.mechanics.zoom = zoom
    driver.rig.crop = crop
    list(driver.iter_exposures(0.5))
    return ClosedLoopSimulation(driver, get_calibration(spec), framing=NO_DEAD_ZONE)


def measure_errors_deg(simulation, duration_s):
    return np.array([step.error_deg for step in simulation.run(duration_s)])


def zoom_in(simulation, factor):
    while simulation.driver.rig.mechanics.zoom < factor:
        submit_command(simulation, "nudge", zoom=1)
        run_simulation(simulation, 0.1)
    submit_command(simulation, "resume")


@pytest.mark.parametrize("transition", ["restart", "reload"])
def test_zoom_of_3x_survives_restart_and_reload(transition):
    simulation = create_zoomed_simulation(create_small_spec())
    run_simulation(simulation, 3)
    zoom_in(simulation, 2.9)
    run_simulation(simulation, 4)
    if transition == "restart":
        submit_command(simulation, "pause")
        run_simulation(simulation, 0.3)
        simulation.restart()
    else:
        simulation.pipeline = Pipeline(simulation.pipeline.config, simulation.pipeline)
    select_subject(simulation)
    errors = measure_errors_deg(simulation, 8)
    assert errors.max() < 5
    assert errors[-80:].max() < 1
    zoom = simulation.driver.rig.mechanics.zoom
    assert simulation.motors.estimator.zoom.factor == pytest.approx(zoom, rel=0.05)


@pytest.mark.parametrize("protocol", ["pelco-d", "visca"])
def test_first_start_at_3x_measures_and_keeps_the_zoom(protocol):
    simulation = create_zoomed_simulation(
        create_small_spec(protocol=protocol, silent=protocol == "pelco-d"), zoom=3
    )
    errors = measure_errors_deg(simulation, 20)
    assert errors.max() < 5
    assert errors[-100:].max() < 1
    zoom = simulation.driver.rig.mechanics.zoom
    assert zoom == pytest.approx(3, rel=0.15)
    assert simulation.motors.estimator.zoom.factor == pytest.approx(zoom, rel=0.1)
    assert measure_pose_error_deg(simulation) < 1.5


@pytest.mark.parametrize("protocol", ["pelco-d", "maestro"])
@pytest.mark.parametrize("when", ["before the first start", "in use"])
def test_crop_of_2x_after_calibration_is_measured_at_250_ms_latency(protocol, when):
    spec = create_small_spec(protocol=protocol, camera_delay_s=0.23)
    simulation = create_zoomed_simulation(spec, crop=1 if when == "in use" else 2)
    if when == "in use":
        run_simulation(simulation, 7.8)
        simulation.driver.rig.crop = 2
        select_subject(simulation)
    errors = measure_errors_deg(simulation, 16)
    assert errors.max() < 6
    assert errors[-100:].max() < 1.2
    assert simulation.motors.estimator.zoom.factor == pytest.approx(2, rel=0.08)
    if protocol == "maestro":  # a Pelco-D gimbal may have a zoom lens, which would explain it
        assert "Set camera.hfov_deg to 3" in simulation.motors.get_faults()["lens"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (1, 1),
        pytest.param(1, 1.7, marks=pytest.mark.slow),
        (1, 5.5),
        (3, 1),
        (3, 1.7),
        pytest.param(3, 5.5, marks=pytest.mark.slow),
    ],
)
def test_relocalizes_after_zoom_and_pan_while_stopped(before, after):
    simulation = create_calibrated_simulation(lambda _: (0, 80), target={})
    submit_command(simulation, "nudge", right=0.5)
    run_simulation(simulation, 2)
    zoom_in(simulation, before)
    submit_command(simulation, "home")
    run_simulation(simulation, 2)
    simulation.restart()
    mechanics = simulation.driver.rig.mechanics
    mechanics.zoom = after
    mechanics.motors[0].displace_shaft(-12)
    submit_command(simulation, "home")
    *_, last = simulation.run(40)
    assert math.hypot(*last.view_deg) < 1
    assert mechanics.zoom == pytest.approx(after, rel=0.15)
    assert simulation.motors.estimator.zoom.factor == pytest.approx(mechanics.zoom, rel=0.1)


def test_learned_zoom_feedback_is_used_in_the_dark():
    simulation = create_calibrated_simulation(
        lambda _: (0, 80), create_small_spec(protocol="visca", silent=False), target={}
    )
    run_simulation(simulation, 2)
    zoom_in(simulation, 2.5)
    run_simulation(simulation, 2)
    rig = simulation.driver.rig
    rng = np.random.default_rng(0)
    rig.render_exposure = lambda _: rng.integers(0, 3, (240, 320, 3), np.uint8)
    for zoom in (1, rig.mechanics.zoom):
        rig.mechanics.zoom = zoom
        simulation.restart()
        run_simulation(simulation, 2)
        assert simulation.motors.estimator.zoom.factor == pytest.approx(zoom, rel=0.05)


def test_zooming_in_from_the_wide_end_is_not_mistaken_for_a_crop():
    simulation = create_zoomed_simulation(create_small_spec(protocol="visca", silent=False))
    run_simulation(simulation, 2)
    estimator = simulation.motors.estimator
    assert estimator.zoom.reports_wide_end
    estimator.zoom.handle_feedback(0.1, is_factor_reliable=True)
    estimator.zoom.factor = 1.4
    estimator.zoom.end_stop = 0
    assert "lens" not in simulation.motors.get_faults()
