"""A slow processor or disk, on a fake clock."""

import math

import numpy as np
import pytest

from firmware_app.camera.files import Frame
from firmware_app.gimbal.protocol_session import COMMAND_TTL_S
from firmware_app.images import to_jpeg
from firmware_app.pipeline import Inputs
from firmware_app.pipeline_config import PipelineConfig
from firmware_app.service.disk_writer import DeferredWrite
from firmware_app.service.faults import EventFault, OverloadMonitor
from firmware_app.service.run_log import InheritedState, encode_frame, encode_header, read_run_log
from firmware_app.storage.state import OperatorState, StateDir
from testing.closed_loop import ClosedLoopSimulation
from testing.scenes import create_driver, create_small_spec
from tests.control.scenarios import create_calibrated_simulation, submit_command

JOB_S = 3.0


def run_slow_loop(simulation, get_latency_s):
    """Yield each step's inputs and decision, with the clock running during the step."""
    driver = simulation.driver
    exposure = next(driver.iter_exposures(1))
    send_latency_s = 0.0
    job_end_s = -math.inf
    while True:
        commands, simulation.commands = tuple(simulation.commands), []
        inputs = Inputs(
            Frame(driver.rig.render_exposure(exposure), exposure.arrival_s),
            driver.now_s,
            commands=commands,
            send_latency_s=send_latency_s,
            is_job_running=driver.now_s < job_end_s,
        )
        decision = simulation.pipeline.step(inputs)
        job_end_s = driver.now_s + JOB_S if decision.actuation.job else job_end_s
        latency_s = get_latency_s()
        arrivals = list(driver.iter_exposures(latency_s))
        has_expired = latency_s >= COMMAND_TTL_S and simulation.motors.estimator.is_speed_driven
        send_latency_s = None if has_expired else latency_s
        driver.send_command(None if has_expired else decision.actuation.command)
        simulation.pipeline.update_deferred(inputs.now_s)
        exposure = arrivals[-1] if arrivals else next(driver.iter_exposures(1))
        yield inputs, decision


@pytest.mark.parametrize("protocol", ["pelco-d", "visca", "maestro"])
def test_calibration_is_accurate_with_slow_irregular_steps_and_stalls(protocol):
    simulation = ClosedLoopSimulation(
        create_driver(lambda _: (0, 80), create_small_spec(protocol=protocol)), target={}
    )
    rng = np.random.default_rng(0)
    submit_command(simulation, "calibrate")
    job_count = 0
    steps = run_slow_loop(
        simulation, lambda: 0.6 if rng.random() < 0.02 else rng.uniform(0.05, 0.18)
    )
    for inputs, decision in steps:
        job_count += decision.actuation.job is not None
        if inputs.is_job_running and protocol != "maestro":
            assert not any(decision.actuation.command)
        if not simulation.motors.modes.is_calibrating:
            break
    assert (simulation.motors.calibration_error, job_count) == (None, 2)
    pan = simulation.pipeline.config.calibration.axes[0].model
    command, expected = {"pelco-d": (23, 12.8), "visca": (12, 22.1), "maestro": (10, 10.8)}[
        protocol
    ]
    assert pan.compute_demand(np.array(command)) == pytest.approx(expected, rel=0.1)
    # The rig's 0.17 s, and the mean latency.
    assert pan.delay_s + pan.lag_s == pytest.approx(0.17 + 0.115, abs=0.03)
    assert math.hypot(*simulation.driver.rig.mechanics.view_deg) < 1


def test_low_frame_rate_is_reported_in_the_calibration_error():
    simulation = ClosedLoopSimulation(
        create_driver(lambda _: (0, 80), create_small_spec(fps=3.0, frame_drop_rate=0)), target={}
    )
    submit_command(simulation, "calibrate")
    list(simulation.run(15))
    assert "frames a second, and needs 4" in simulation.motors.calibration_error


def test_dropped_commands_cause_no_gimbal_fault():
    simulation = create_calibrated_simulation(lambda _: (15, 0))
    steps = run_slow_loop(simulation, lambda: 0.4)
    assert all(next(steps)[1].actuation.command for _ in range(30))
    assert simulation.motors.safety.fault is None
    assert not simulation.motors.estimator.motion.freeze.is_frozen
    assert simulation.driver.rig.mechanics.view_deg == (0, 0)


@pytest.mark.parametrize(("latency_s", "expected_count"), [(0.005, 24), (0.06, 8), (0.2, 6)])
def test_slow_processor_relocalizes_on_fewer_frames(latency_s, expected_count, monkeypatch):
    simulation = create_calibrated_simulation(lambda _: (0, 0))
    steps = run_slow_loop(simulation, lambda: latency_s)
    next(steps)
    calls = []
    estimator = simulation.motors.estimator
    monkeypatch.setattr(estimator, "update_deferred", lambda *args: calls.append(args))
    for _ in range(24):
        next(steps)
    assert len(calls) == expected_count


def test_stale_frame_stops_the_gimbal_but_not_a_calibration():
    simulation = create_calibrated_simulation(lambda _: (15, 0))
    *_, last = simulation.run(0.5)
    now_s = simulation.driver.now_s
    assert (
        simulation.pipeline.step(Inputs(Frame(last.image, now_s), now_s + 1)).actuation.command
        is None
    )
    submit_command(simulation, "calibrate")
    simulation.pipeline.step(
        Inputs(Frame(last.image, now_s + 1), now_s + 2, commands=tuple(simulation.commands))
    )
    assert simulation.motors.modes.is_calibrating


def test_run_log_stores_latency_and_job_state(tmp_path):
    simulation = create_calibrated_simulation(lambda _: (0, 0))
    inputs, decision = next(run_slow_loop(simulation, lambda: 0.1))
    inputs = inputs._replace(send_latency_s=None, is_job_running=True)
    config = PipelineConfig(simulation.pipeline.config.settings, (320, 240))
    records = (
        encode_header(config, InheritedState()),
        encode_frame(to_jpeg(inputs.frame.image), None, inputs, decision),
    )
    (path := tmp_path / "a.run").write_bytes(b"".join(records))
    (entry,) = read_run_log(path)[1]
    assert (entry.inputs.send_latency_s, entry.inputs.is_job_running) == (None, True)


@pytest.mark.parametrize(
    ("durations_s", "is_overloaded"),
    [([0.3] * 100, False), ([60, 0.03, 2], False), ([0.4] * 3, True), ([20] * 3, True)],
)
def test_overload_needs_repeated_overruns_and_clears(durations_s, is_overloaded):
    monitor = OverloadMonitor()
    for duration_s, now_s in zip(durations_s, np.cumsum(durations_s), strict=True):
        monitor.record_step(duration_s, now_s)
    assert bool(monitor.fault) == is_overloaded
    monitor.record_step(0.03, now_s + 11)
    assert monitor.fault is None


def test_only_consecutive_overruns_are_saturation():
    monitor = OverloadMonitor()
    for now_s, duration_s in enumerate([0.4, 0.4, 0.1] * 5):
        monitor.record_step(duration_s, now_s)
        assert not monitor.is_saturated
    for now_s in range(15, 21):
        monitor.record_step(0.4, now_s)
    assert monitor.is_saturated


def test_event_fault_expires_after_its_cause_and_does_not_recur():
    fault = EventFault()
    assert fault.update("failed", True, 0) == fault.update("failed", True, 100) == "failed"
    assert fault.update("failed", False, 110) == "failed"
    assert fault.update("failed", False, 130) is None
    assert fault.update("failed", True, 140) is None
    fault.update(None, False, 150)
    assert fault.update("failed", False, 151) == "failed"


def test_deferred_write_runs_in_the_disk_thread_and_is_retried(tmp_path):
    (state_dir := tmp_path / "state").touch()  # so that no directory can be made
    jobs = []
    writer = DeferredWrite(StateDir(state_dir).operator, "the pause", jobs.append)
    writer.submit(OperatorState(paused=True))
    assert writer.fault is None
    jobs.pop()()
    assert "Cannot save the pause, which a restart would lose" in writer.fault
    state_dir.unlink()
    writer.flush()
    assert (writer.fault, writer.unsaved, writer.file.read().paused) == (None, None, True)
