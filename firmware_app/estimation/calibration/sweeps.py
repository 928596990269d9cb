"""The excitation signals from which the axis models are identified, and the return afterwards."""

import math
from collections.abc import Callable, Generator
from dataclasses import replace

import numpy as np

from firmware_app.estimation.axis_model import AxisModel
from firmware_app.estimation.calibration.experiment import (
    AXIS_NAMES,
    FRAME_TIME,
    CalibrationError,
    Experiment,
    Moves,
)
from firmware_app.estimation.calibration.model_fit import AxisRecording
from firmware_app.estimation.lens import Rotation
from firmware_app.geometry import Floats

_SWING_DEG = np.array([18.0, 10.0])
_SLOW_DEG_S = 3.0
_MAX_DROPOUT_S = 0.17  # of odometry in a swing; no faster code is tried after that
_SWING_ATTEMPTS = 3
_MAX_RECKONING_ERROR_DEG = 10.0


def sweep_speeds(experiment: Experiment, max_speed_deg_s: float) -> Moves:
    """Swing at increasing codes, and set the models' initial speed curves from the results.

    Each swing's duration is bounded by extrapolating the speed of the previous one.
    """
    codes = [model.codes for model in experiment.models]
    speeds: list[list[float]] = [[], []]
    is_active = experiment.is_present.copy()
    offset_deg = np.zeros(2)
    for knot in range(max(map(len, codes))):
        command = np.zeros(2)
        worst_deg_s = np.ones(2)
        for axis in np.flatnonzero(is_active & [knot < len(each) for each in codes]).tolist():
            growth = codes[axis][knot] / codes[axis][knot - 1] if knot else 0
            worst_deg_s[axis] = speeds[axis][-1] * max(growth**1.5, 1.8) if knot else 5.0
            # The shortest pulse must fit in the travel, even if a frame is dropped.
            is_active[axis] = worst_deg_s[axis] * 0.3 < min(experiment.travel_deg[axis], 80)
            command[axis] = is_active[axis] * experiment.directions[axis] * codes[axis][knot]
        if not command.any():
            break
        for _ in range(_SWING_ATTEMPTS):  # an occlusion or a delayed frame can invalidate one
            swing = _measure_swing(experiment, command, worst_deg_s, offset_deg)
            measured_deg_s, dropout_s = yield from swing
            if dropout_s < _MAX_DROPOUT_S:
                break
        for axis in np.flatnonzero(command).tolist():
            speed = measured_deg_s[axis]
            if dropout_s and knot:  # part of the swing was missed, so extrapolate
                speed = max(speed, speeds[axis][-1] * codes[axis][knot] / codes[axis][knot - 1])
            speeds[axis].append(max(speed, 0.02))
            if speed < max(speeds[axis]) / 3 > _SLOW_DEG_S / 2:
                raise CalibrationError(
                    f"The image stopped moving with {AXIS_NAMES[axis]}: {speed:.1f} deg/s at speed "
                    f"code {codes[axis][knot]}, after {max(speeds[axis]):.1f} deg/s. Check the "
                    "camera, the head's power, and that the head is clear of its stops."
                )
            is_active[axis] = speed < max_speed_deg_s and dropout_s < _MAX_DROPOUT_S
    for axis in experiment.present_axes:
        experiment.models[axis] = _replace_speed_curve(experiment.models[axis], speeds[axis])


def _replace_speed_curve(model: AxisModel, speeds_deg_s: list[float]) -> AxisModel:
    """Build a monotonic curve from the speeds that were measured at the model's first codes."""
    codes = model.codes[: len(speeds_deg_s)]
    speeds = list(speeds_deg_s)
    # Backlash can absorb a slow pulse, and the fit cannot converge from a speed near zero.
    for knot in reversed(range(len(speeds) - 1)):
        if speeds[knot] < _SLOW_DEG_S:
            code_ratio = codes[knot] / codes[knot + 1]
            speeds[knot] = max(speeds[knot], speeds[knot + 1] * code_ratio**0.7)
    return replace(model, codes=codes, speeds_deg_s=tuple(np.maximum.accumulate(speeds).tolist()))


def _measure_swing(
    experiment: Experiment, codes: Floats, worst_deg_s: Floats, offset_deg: Floats
) -> Generator[Floats, None, tuple[Floats, float]]:
    """Pulse out and back. Returns each axis's speed, and the seconds without odometry.

    `offset_deg`, the displacement left by swings with unequal halves, is updated in place.
    """
    row = len(experiment.rows)
    start_s = experiment.now_s
    swing_deg = np.minimum(_SWING_DEG, 0.5 * experiment.travel_deg)
    yield from experiment.pulse_axes(codes, np.clip(swing_deg / worst_deg_s, 0.2, 0.7))
    yield from experiment.hold_rest(0.25)
    out_s = experiment.commands.compute_driven_s(codes, start_s, experiment.now_s)
    yield from experiment.pulse_axes(-codes, out_s + np.clip(offset_deg / worst_deg_s, -0.1, 0.3))
    yield from experiment.hold_rest(experiment.delay_s + 0.35)
    back_s = experiment.commands.compute_driven_s(-codes, start_s, experiment.now_s)
    rotations_deg = np.array(experiment.mounting.to_gimbal(*experiment.get_rotations_deg(row).T))
    speeds_deg_s = np.ptp(np.nancumsum(rotations_deg, axis=1), axis=1) / np.maximum(out_s, back_s)
    offset_deg += (out_s - back_s) * speeds_deg_s
    intervals_s = np.diff(np.array(experiment.rows[row - 1 :])[:, FRAME_TIME])
    return speeds_deg_s, float(intervals_s @ np.isnan(rotations_deg[0]))


def sweep_positions(experiment: Experiment) -> Moves:
    """Steps, for the delay, lag and top speed; then slow ramps, for the dead band and backlash."""
    gains = np.array([max(model.gain, 1) for model in experiment.models])
    amplitude_deg = np.minimum(_SWING_DEG / gains, 0.7 * experiment.travel_deg)
    swing_deg = experiment.directions * experiment.is_present * amplitude_deg
    for fraction in (0.05, 0.1, 0.2, 0.4, 0.7):
        yield from experiment.hold_command(experiment.rest_command + fraction * swing_deg, 0.6)
        yield from experiment.hold_rest(0.6)
    for fraction, duration_s in ((0.25, 4.0), (1, 3.0), (1, 1.6), (1, 1.0), (0.5, 0.8)):
        start_s = experiment.now_s
        while (phase := (experiment.now_s - start_s) / duration_s) < 1:
            yield experiment.rest_command + fraction * swing_deg * (1 - abs(2 * phase - 1))
        yield from experiment.hold_rest(0.3)
    yield from experiment.wait_until_settled()


def return_to_start(
    experiment: Experiment,
    models: list[AxisModel],
    measure_offset: Callable[[Rotation], Rotation | None],
) -> Moves:
    """Pulse a speed-driven gimbal back to its initial orientation.

    `measure_offset` registers the latest frame against the first, from a predicted rotation.
    """
    for _ in range(4):
        recordings = map(experiment.get_recording, (0, 1))
        reckoned_deg = map(_integrate_recording, recordings, models)
        reckoned = Rotation(*experiment.mounting.to_image(*reckoned_deg))
        offset = measure_offset(reckoned) or reckoned
        if math.dist(offset[:2], reckoned[:2]) > _MAX_RECKONING_ERROR_DEG:  # a false match
            offset = reckoned
        offset_deg = np.array(experiment.mounting.to_gimbal(*offset[:2])) * experiment.is_present
        if np.abs(offset_deg).max() < 0.4:
            return
        codes = np.array(list(map(AxisModel.find_code, models, -offset_deg / 0.8)))
        speeds_deg_s = np.abs(list(map(AxisModel.compute_demand, models, codes)))
        durations_s = np.minimum(np.abs(offset_deg) / np.maximum(speeds_deg_s, 1e-3), 1.5)
        yield from experiment.pulse_axes(codes, durations_s)
        yield from experiment.wait_until_settled()


def _integrate_recording(recording: AxisRecording, model: AxisModel) -> float:
    """Dead reckoning, in degrees: odometry where there was any, and the model elsewhere."""
    modelled_deg = np.diff(model.simulate_angles(*recording[:3]), prepend=0)
    observed_deg = recording.rotations_deg
    return float(np.where(np.isnan(observed_deg), modelled_deg, observed_deg).sum())
