"""The calibration sequence, which identifies a gimbal and its lens from the image alone.

Each stage is a generator that yields the command to hold until the next frame. Fits are
handed to the caller as jobs, so that it can run them outside the frame loop.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

import numpy as np

from firmware_app.estimation.calibration import sweeps
from firmware_app.estimation.calibration.distortion import fit_barrel
from firmware_app.estimation.calibration.experiment import (
    AXIS_NAMES,
    FRAME_TIME,
    STEP_TIME,
    CalibrationError,
    Experiment,
    Moves,
)
from firmware_app.estimation.calibration.model_fit import AxisRecording, calibrate_axis
from firmware_app.estimation.calibration.result import AxisCalibration, Calibration, Mounting
from firmware_app.estimation.lens import Lens, Rotation
from firmware_app.estimation.odometry.ego_motion import MAX_FRAME_INTERVAL_S
from firmware_app.estimation.odometry.registration import Thumbnail
from firmware_app.estimation.odometry.visual_odometry import VisualOdometry
from firmware_app.estimation.zoom import SIGNIFICANT_ZOOM_RATIO
from firmware_app.geometry import Floats, Image, Pair
from firmware_app.gimbal.protocol import Command, Pose
from firmware_app.gimbal.settings import GimbalSettings

__all__ = ["CalibrationError", "Calibrator", "Job"]

Job = Callable[[], object]  # memoized, so whichever thread calls it first does the work
_Result = TypeVar("_Result")
# By stage. The names are public: they are the status's `activity`.
_PROGRESS = {
    "looking at the scene": 0.05,
    "zooming out": 0.1,
    "finding pan": 0.2,
    "finding tilt": 0.35,
    "measuring speed and delay": 0.6,
    "returning": 0.95,
}
_MAX_DELAY_S = 0.9
_MIN_EXPLAINED_VARIANCE = 0.9
_SCENE_TIMEOUT_S = 8.0
_ZOOM_TIMEOUT_S = 20.0
_STATIONARY_DEG = 0.2
_MAX_VIBRATION_DEG = 0.7
_DYNAMIC_SCENE_ERROR = (
    "Too much of the image moves independently. Aim at a still scene, or wait until it is quiet."
)
_LOW_TEXTURE_ERROR = (
    "The image has too little detail. Aim at a well-lit scene with objects in it, not a bare wall."
)
_VIBRATION_ERROR = (
    "The whole image keeps moving while the head is commanded to stop. "
    "Check that the mount is firm, its power supply is adequate, and nothing else controls it."
)


class Calibrator:
    """Runs the stages frame by frame, and rejects a result that is poor or implausible."""

    def __init__(
        self,
        gimbal: GimbalSettings,
        lens: Lens,
        start: Pose,
        limits_deg: Sequence[Pair],
        previous: Calibration | None = None,
    ) -> None:
        self._gimbal = gimbal
        self._traits = gimbal.traits
        self._previous = previous
        self._lens = lens
        self._experiment = Experiment(self._traits, start, limits_deg)
        self.commands = self._experiment.commands
        self._odometry = VisualOdometry(is_exhaustive=True)
        self._rotation = Rotation(0, 0)
        self._command = self._experiment.rest_command
        self._sent_s = -math.inf
        self._frames: list[Image] = []  # the first and the latest
        self._probe_pairs: list[tuple[Thumbnail, Thumbnail]] = []  # before and after a move
        self._zoom_command = 0
        self._log_zoom = 0.0
        self._inlier_ratios: list[float] = []
        self._vibration_deg = np.zeros(2)  # right and up, as standard deviations at rest
        self._moves = self._run_stages()
        self._is_job_running = False
        self.job: Job | None = None  # set by the step that issues one
        self.stage = "looking at the scene"
        self.result: Calibration | None = None

    def process_frame(
        self, frame: Image, frame_time_s: float, now_s: float, is_job_running: bool = False
    ) -> Command | None:
        """The next command, or None once there is a `result`. Raises CalibrationError.

        The gimbal rests while `is_job_running`. A job that nobody has run is run in this call.
        """
        self.job = None
        self._is_job_running = is_job_running
        rotation = self._odometry.measure_rotation(frame, self._lens, None, self._rotation)
        self._log_zoom += math.log(rotation.zoom) if rotation else 0.0
        self._inlier_ratios.append(self._odometry.registration.inlier_ratio)
        self._rotation = rotation or Rotation(0, 0)
        self._experiment.now_s = now_s
        self._frames = [(self._frames or [frame])[0], frame]
        if now_s - self._sent_s >= 0.8 / self._traits.command_hz:
            command = next(self._moves, None)
            if command is None:
                return None
            step_deg = self._traits.step_deg or 1
            self._command = np.round(command / step_deg) * step_deg
            self._sent_s = now_s
        self._experiment.record_step(frame_time_s, rotation, self._command)
        return Command(self._command[0].item(), self._command[1].item(), self._zoom_command)

    @property
    def progress(self) -> float:
        """Approximate, from 0 to 1."""
        return _PROGRESS[self.stage]

    def get_recording(self, axis: int) -> AxisRecording:
        return self._experiment.get_recording(axis)

    def _run_stages(self) -> Moves:
        experiment = self._experiment
        yield from self._check_scene()
        if self._traits.zooms:
            self.stage = "zooming out"
            yield from self._zoom_out()
        experiment.restart_recording()
        self._frames = self._frames[1:]
        responses_deg = np.eye(2)
        for axis in experiment.present_axes:
            self.stage = f"finding {AXIS_NAMES[axis]}"
            responses_deg[axis] = yield from self._probe_axis(axis)
        experiment.mounting = _infer_mounting(responses_deg, experiment.present_axes)
        yield from self._fit_lens()
        self.stage = "measuring speed and delay"
        if experiment.is_speed_driven:
            yield from sweeps.sweep_speeds(experiment, self._gimbal.max_speed_deg_s)
        else:
            yield from sweeps.sweep_positions(experiment)
        recordings = [experiment.get_recording(axis) for axis in (0, 1)]
        pan, tilt = yield from self._await_job(lambda: [*map(self._fit_axis, (0, 1), recordings)])
        self.stage = "returning"
        if experiment.is_speed_driven:  # a position-driven gimbal is back already
            models = [pan.model, tilt.model]
            yield from sweeps.return_to_start(experiment, models, self._measure_offset)
        barrel = self._lens.barrel
        result = Calibration(mounting=experiment.mounting, axes=(pan, tilt), barrel=barrel)
        self._validate_result(result)
        self.result = result

    def _await_job(self, function: Callable[[], _Result]) -> Generator[Floats, None, _Result]:
        """Rest until `function`, which must not read changing state, has been run."""
        self.job = job = cache(function)
        yield self._experiment.rest_command
        while self._is_job_running:
            yield self._experiment.rest_command
        return job()

    def _check_scene(self) -> Moves:
        """Rest until the image is textured and stationary."""
        experiment = self._experiment
        if not experiment.present_axes:
            raise CalibrationError(
                "gimbal.pan_limits_deg and gimbal.tilt_limits_deg leave only "
                f"{experiment.travel_deg.max():.1f} degrees of travel. Widen them."
            )
        # A servo without position feedback has to reach its initial position first.
        yield from experiment.hold_rest(0.1 if experiment.is_speed_driven else 1.5)
        deadline_s = experiment.now_s + _SCENE_TIMEOUT_S
        while True:
            row = len(experiment.rows)
            yield from experiment.hold_rest(1.2)
            error_message = self._diagnose_scene(experiment.get_rotations_deg(row), 1.2)
            if error_message is None:
                return
            if experiment.now_s > deadline_s:
                raise CalibrationError(error_message)

    def _diagnose_scene(self, rotations_deg: Floats, duration_s: float) -> str | None:
        """Measure the vibration at rest. Returns an error message if the scene is unusable."""
        if (interval_s := duration_s / len(rotations_deg)) > MAX_FRAME_INTERVAL_S:
            return (
                f"Calibration got {1 / interval_s:.1f} frames a second, and needs "
                f"{1 / MAX_FRAME_INTERVAL_S:.0f}. Raise camera.fps, add light, or free the "
                "processor."
            )
        if np.isnan(rotations_deg).mean() > 0.3:
            has_low_texture = self._odometry.registration.textured_ratio < 0.3
            return _LOW_TEXTURE_ERROR if has_low_texture else _DYNAMIC_SCENE_ERROR
        path_deg = np.nancumsum(rotations_deg, axis=0)
        self._vibration_deg = path_deg.std(axis=0)
        first_half, second_half = np.array_split(path_deg, 2)
        drift_deg = np.abs(second_half.mean(axis=0) - first_half.mean(axis=0))
        is_settled = (drift_deg < _STATIONARY_DEG + 0.7 * self._vibration_deg).all()
        is_rigid = np.mean(self._inlier_ratios[-len(rotations_deg) :]) > 0.8
        max_deg = _MAX_VIBRATION_DEG if is_rigid else _STATIONARY_DEG
        if is_settled and self._vibration_deg.max() < max_deg:
            return None
        return _VIBRATION_ERROR if is_rigid else _DYNAMIC_SCENE_ERROR

    def _zoom_out(self) -> Moves:
        """Zoom out until the scale stops changing: `camera.hfov_deg` holds only at the wide end."""
        experiment = self._experiment
        self._zoom_command = -1
        deadline_s = experiment.now_s + _ZOOM_TIMEOUT_S
        while True:
            log_zoom = self._log_zoom
            row = len(experiment.rows)
            yield from experiment.hold_rest(_MAX_DELAY_S + 0.3)
            has_odometry = np.isnan(experiment.get_rotations_deg(row)).mean() < 0.3
            if has_odometry and self._log_zoom > log_zoom - 0.02:
                break
            if experiment.now_s > deadline_s:
                raise CalibrationError(
                    f"The lens did not finish zooming out in {_ZOOM_TIMEOUT_S:.0f} s. "
                    "Check the lens and the lighting."
                )
        self._zoom_command = 0
        yield from experiment.hold_rest(0.1)

    def _probe_axis(self, axis: int) -> Generator[Floats, None, Floats]:
        """Increase a command until the image moves, which also gives a rough delay and gain.

        Returns the degrees right and up that the image moves for a positive command.
        """
        experiment = self._experiment
        direction = experiment.directions[axis]
        model = experiment.models[axis]
        travel_deg = experiment.travel_deg[axis]
        noise_deg = 3 * math.hypot(*self._vibration_deg)
        min_deg = min(max(1.2, 0.025 * self._lens.fov_deg[0], 2 * noise_deg), travel_deg / 4)
        for fraction in (0.06, 0.16, 0.35, 0.7):
            step = np.zeros(2)
            row = len(experiment.rows)
            before = self._odometry.thumbnail
            if experiment.is_speed_driven:
                step[axis] = direction * max(round(fraction * model.codes[-1]), 1)
                yield from experiment.hold_command(step, 0.35)
                yield from experiment.hold_rest(_MAX_DELAY_S)
            else:
                step[axis] = direction * min(1.5 + 15 * fraction, 0.8 * travel_deg)
                setpoint_deg = experiment.rest_command + step
                yield from experiment.hold_command(setpoint_deg, 0.3 + _MAX_DELAY_S)
            path_deg = np.nancumsum(experiment.get_rotations_deg(row), axis=0)
            distances_deg = np.hypot(*path_deg.T)
            if (moved_deg := distances_deg[-1]) > min_deg:
                after = self._odometry.thumbnail
                self._probe_pairs += [(before, after)] if before and after else []
                onset = row + int(np.argmax(distances_deg > max(0.15 * moved_deg, noise_deg)))
                delay_s = experiment.rows[onset][FRAME_TIME] - experiment.rows[row][STEP_TIME]
                experiment.delay_s = max(experiment.delay_s, delay_s)
                if experiment.is_speed_driven:
                    yield from experiment.hold_command(-step, 0.35)
                else:
                    experiment.models[axis] = replace(model, gain=moved_deg / abs(step[axis]))
                yield from experiment.wait_until_settled()
                response_deg: Floats = direction * path_deg[-1]
                return response_deg
            # The axis may be against an end stop on that side.
            direction *= -1 if experiment.reverse_travel_deg[axis] > 12 else 1
        yield from experiment.hold_rest(0.2)
        raise CalibrationError(
            f"The image did not move with {AXIS_NAMES[axis]}. Check the head's power, the "
            "protocol, baud and address, and that the camera is on the head. "
            "`followcam doctor` can help."
        )

    def _fit_lens(self) -> Moves:
        lens = self._lens
        hfov_deg = lens.fov_deg[0]
        job = partial(fit_barrel, self._probe_pairs, hfov_deg, lens.barrel)
        barrel = yield from self._await_job(job)
        if barrel != lens.barrel:
            self._lens = Lens.from_hfov(*lens[:2], hfov_deg, barrel)
            self._experiment.restart_recording()  # it was measured with the wrong lens model

    def _fit_axis(self, axis: int, recording: AxisRecording) -> AxisCalibration:
        experiment = self._experiment
        initial = replace(experiment.models[axis], delay_s=max(experiment.delay_s - 0.05, 0.01))
        if experiment.is_present[axis]:
            vibration_deg = self._vibration_deg[axis ^ experiment.mounting.swapped]
            return calibrate_axis(recording, initial, vibration_deg)
        return AxisCalibration(
            model=initial, explained_variance=0, delay_std_s=0, relative_speed_std=0
        )

    def _measure_offset(self, predicted: Rotation) -> Rotation | None:
        """Register the latest frame against the first."""
        odometry = VisualOdometry(is_exhaustive=True)
        odometry.measure_rotation(self._frames[0], self._lens, None, predicted)
        return odometry.measure_rotation(self._frames[1], self._lens, None, predicted)

    def _validate_result(self, result: Calibration) -> None:
        for axis in self._experiment.present_axes:
            if (explained := result.axes[axis].explained_variance) < _MIN_EXPLAINED_VARIANCE:
                raise CalibrationError(
                    f"The commands explain only {max(explained, 0):.0%} of the {AXIS_NAMES[axis]} "
                    f"movement (minimum {_MIN_EXPLAINED_VARIANCE:.0%}). Check that the mount is "
                    "firm and the head is clear of its stops, and aim at a still, well-lit scene."
                )
        ratio = result.compute_speed_ratio(self._previous) if self._previous else 1.0
        if ratio > SIGNIFICANT_ZOOM_RATIO:
            raise CalibrationError(
                f"The image moves {ratio:.1f} times as fast as at the last calibration, so the "
                "view seems zoomed in or cropped. Zoom out, or correct camera.hfov_deg. If the "
                "head itself is faster now, delete calibration.json and restart."
            )


def _infer_mounting(responses_deg: Floats, present_axes: list[int]) -> Mounting:
    """From each axis's image response (right, up) to a positive command."""
    swaps = {bool(np.abs(responses_deg[axis]).argmax() != axis) for axis in present_axes}
    if len(swaps) > 1:
        raise CalibrationError(
            "Pan and tilt moved the image along the same line. "
            "Mount the camera square to the head, and check the channels or ids."
        )
    swapped = swaps.pop()
    pan, tilt = (responses_deg[axis, axis ^ swapped] for axis in (0, 1))
    return Mounting(swapped=swapped, signs=(-1 if pan < 0 else 1, -1 if tilt < 0 else 1))
