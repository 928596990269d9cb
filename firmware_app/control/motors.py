"""The actuator of a motorized gimbal: its estimator, safety monitor, controller and calibration."""

import math
from collections.abc import Callable

from firmware_app.camera.files import Frame
from firmware_app.control.actuator import Actuation, Actuator, ActuatorStatus
from firmware_app.control.controller import Controller
from firmware_app.control.crop import CropController
from firmware_app.control.modes import Mode, ModeMachine, Setpoint
from firmware_app.control.safety import SafetyMonitor
from firmware_app.control.settings import LossSettings, Preset
from firmware_app.estimation.calibration.calibrator import CalibrationError, Calibrator
from firmware_app.estimation.calibration.result import Calibration
from firmware_app.estimation.gimbal_estimator import GimbalEstimator
from firmware_app.estimation.lens import Lens, Rotation
from firmware_app.estimation.persistent_state import PersistentState
from firmware_app.estimation.relocalization.panorama import Panorama
from firmware_app.geometry import Box, Image, ImageTransform, Pair
from firmware_app.gimbal.protocol import Command
from firmware_app.gimbal.protocol_session import COMMAND_TTL_S, PositionFeedback
from firmware_app.gimbal.settings import GimbalSettings

_UNCERTAIN_FAULT_S = 2.0  # the pose is uncertain for a moment at every start
_SKIP_LATENCY_S = 0.025  # each multiple of this skips the estimator's deferred work for a frame
_MAX_SKIPPED_COUNT = 3


class MotorActuator(Actuator):
    """Drives a gimbal. Only this writes to the estimator; the controller reads a `GimbalState`."""

    kind = "motors"

    def __init__(
        self,
        gimbal: GimbalSettings,
        estimator: GimbalEstimator,
        safety: SafetyMonitor | None,
        create_estimator: Callable[[Calibration, PersistentState], GimbalEstimator],
        crop: CropController | None,
        loss: LossSettings,
        is_paused: bool,
        tightness: float,
        controls_zoom: bool,
    ) -> None:
        """`safety` is the monitor that was used with `estimator` before a reload, if any."""
        super().__init__(estimator.widest_lens, crop, loss, is_paused)
        self._gimbal = gimbal
        self._create_estimator = create_estimator
        self._controller_options = self.view, tightness, controls_zoom
        self._is_connected = False
        self._was_responding = True
        self._latency_s = 0.0  # of the previous command
        self._skipped_count = 0
        self.calibrator: Calibrator | None = None  # the latest, even once it has ended
        self.calibration_outcome: str | None = None
        self.calibration_error: str | None = None
        self._attach_estimator(estimator, safety)

    def _attach_estimator(self, estimator: GimbalEstimator, safety: SafetyMonitor | None) -> None:
        is_calibrated = estimator.calibration is not None
        self.estimator = estimator
        self.safety = safety or SafetyMonitor(is_calibrated, self._gimbal.moving_base)
        self.modes = ModeMachine(self.modes.loss, self.modes.is_paused)
        self._state = estimator.get_state()  # as of the latest frame
        self._controller = Controller(
            self._state, self.modes, self.safety, self._gimbal, *self._controller_options
        )

    @property
    def lens(self) -> Lens:
        return self.estimator.lens

    def update_link(self, is_connected: bool, is_stale: bool, latency_s: float | None) -> None:
        if latency_s is None:
            self.estimator.retract_command()
        if self.modes.is_calibrating and self.calibrator:
            self.calibrator.commands.correct_latest(latency_s)
        self._is_connected = is_connected
        self._latency_s = COMMAND_TTL_S if latency_s is None else latency_s
        self.estimator.set_connected(is_connected and not is_stale)

    def estimate_rotation(
        self, frame: Frame, now_s: float, feedback: PositionFeedback | None, subject: Box | None
    ) -> Rotation:
        estimator = self.estimator
        is_calibrating = self.modes.is_calibrating
        if feedback:
            estimator.handle_feedback(feedback)
        rotation = Rotation(0.0, 0.0)
        if step := estimator.measure_motion(frame, now_s, subject, is_calibrating):
            stalled_deg = None
            if estimator.is_connected and not is_calibrating:
                stalled_deg = self.safety.check_motion(estimator.motion.frame_time_s, step)
            rotation = estimator.apply_corrections(step, stalled_deg)
        self._state = estimator.get_state()
        return rotation

    def get_observation(self, frame: Frame) -> tuple[float, float] | None:
        motion = self.estimator.motion
        if self.modes.is_calibrating or not motion.is_frame_new:
            return None
        return motion.frame_time_s, math.exp(self._state.zoom.log_travel)

    def apply_setpoint(self, setpoint: Setpoint, transform: ImageTransform) -> None:
        self._controller.update_setpoint(self._state, setpoint)
        if self.crop:
            shot = setpoint.shot if self.modes.mode is Mode.FOLLOW else None
            self.crop.stabilize_view(shot, transform, setpoint.dt_s)

    def actuate(self, frame: Frame, now_s: float, is_job_running: bool) -> Actuation:
        if self.modes.is_calibrating:
            return self._step_calibration(frame, now_s, is_job_running)
        was_responding = self._was_responding
        self._was_responding = not (self._state.is_image_frozen or self.safety.is_inhibited(now_s))
        return Actuation(self._compute_command(now_s), was_responding and not self._was_responding)

    def _compute_command(self, now_s: float) -> Command | None:
        state = self._state
        probe = 0
        if state.is_image_frozen and not self.modes.is_paused:
            probe = self.safety.get_probe_direction(now_s, state.freeze_start_s)
        is_unobservable = state.is_image_frozen and not probe
        if not state.is_connected or self.safety.is_inhibited(now_s) or is_unobservable:
            self._stop_motors(now_s)
            return None
        if self._controller.has_command_expired(now_s):  # so the link has stopped the motors
            self._stop_motors(now_s)
            state = self.estimator.get_state()
        command = self._controller.compute_command(state, now_s, probe)
        return self.estimator.record_command(now_s, command)

    def _stop_motors(self, now_s: float) -> None:
        self._controller.stop_axes(now_s)
        self.estimator.record_command(now_s, None)

    def update_deferred(self, now_s: float) -> None:
        # On a slow processor, relocalization on every frame would lengthen the frame interval
        # until odometry broke, which calls for yet more relocalization.
        self._skipped_count += 1
        if self._skipped_count > min(self._latency_s // _SKIP_LATENCY_S, _MAX_SKIPPED_COUNT):
            self._skipped_count = 0
            trusted_axes = None if self.modes.is_calibrating else self.safety.trusted_axes
            self.estimator.update_deferred(now_s, trusted_axes)

    def reset_subject(self) -> None:
        self._controller.reset_subject()

    def set_paused(self, is_paused: bool, manual_goal: tuple[Mode, Preset] | None = None) -> None:
        super().set_paused(is_paused, manual_goal)
        self._controller.cancel_sequences()
        self.estimator.motion.freeze.reset()
        if manual_goal or not is_paused:
            self.safety.clear_fault()

    def start_calibration(self, now_s: float) -> None:
        self.modes.is_calibrating = True
        self.calibrator = None
        self.calibration_error = None
        self.estimator.motion.freeze.reset()
        self._stop_motors(now_s)

    def abort_calibration(self, error: str | None) -> None:
        if self.modes.is_calibrating:
            self.modes.is_calibrating = False
            self.modes.update_mode(math.inf, is_inhibited=True)
            self.calibration_error = error
            self.calibration_outcome = "failed" if error else "stopped"

    def _step_calibration(self, frame: Frame, now_s: float, is_job_running: bool) -> Actuation:
        command = None
        try:
            if not self._is_connected:
                raise CalibrationError(
                    "The head disconnected during calibration. Check it, and try again."
                )
            if not (self.calibrator or self._state.is_position_known):
                return Actuation()
            self.calibrator = self.calibrator or self._create_calibrator()
            command = self.calibrator.process_frame(*frame, now_s, is_job_running)
        except CalibrationError as error:
            self.abort_calibration(str(error))
        if self.calibrator and (result := self.calibrator.result):
            persistent_state = self.estimator.persistent_state.reset_to_wide_end()
            self._attach_estimator(self._create_estimator(result, persistent_state), None)
            self.calibration_outcome = "done"
            return Actuation(calibration=result)
        job = self.calibrator.job if self.calibrator else None
        return Actuation(self.estimator.record_command(now_s, command), job=job)

    def _create_calibrator(self) -> Calibrator:
        state = self._state
        axes = zip(state.axes, self._gimbal.limits_deg, strict=True)
        limits_deg = [axis.narrow_limits(each) for axis, each in axes]
        previous = self.estimator.calibration
        return Calibrator(self._gimbal, state.widest_lens, state.pose, limits_deg, previous)

    def get_current_preset(self) -> Preset | None:
        if self.modes.is_calibrating or not self._is_connected:
            return None
        zoom = self.estimator.zoom.factor if self.estimator.has_zoom else None
        return Preset.from_pose(*self.estimator.pose, zoom)

    def compute_direction_deg(self, point_px: Pair) -> Pair:
        return self.estimator.get_state().compute_direction_deg(point_px)

    def build_panorama(self, image: Image) -> Panorama:
        return self.estimator.get_panorama(image)

    def get_status(self) -> ActuatorStatus:
        state = self.estimator.get_state()
        status = ActuatorStatus(
            activity=self.modes.mode.value,
            pose_deg=state.pose,
            zoom=state.zoom.factor,
            has_zoom=self.estimator.has_zoom,
            is_pose_confident=state.is_confident,
            limit=self._controller.find_axis_at_limit(state),
            error_deg=self._controller.error_deg,
            is_calibrated=state.is_calibrated,
            calibration_outcome=self.calibration_outcome,
            calibration_error=self.calibration_error,
        )
        if not self.modes.is_calibrating:
            return status
        return status._replace(
            activity=self.calibrator.stage if self.calibrator else "starting",
            calibration_progress=self.calibrator.progress if self.calibrator else 0.0,
            calibration_outcome=None,
            error_deg=None,
        )

    def get_faults(self) -> dict[str, str | None]:
        estimator = self.estimator
        faults = {"head": self.safety.fault}
        if estimator.motion.freeze.is_frozen:
            faults["camera"] = (
                "The image does not change while the head is commanded to move, so the head was "
                "stopped. Check the camera, and the head's power."
            )
        if estimator.uncertain_for_s > _UNCERTAIN_FAULT_S:
            faults["aim"] = (
                "The head is not sure where it points, so it moves slowly and keeps well inside "
                "its limits. Give it light, and a view that it has seen before. In a new room, "
                "stop followcam, centre the head, and delete the directory `head` in state_dir."
            )
        if estimator.is_cropped:
            faults["lens"] = (
                f"The field of view is {estimator.zoom.factor:.1f} times narrower than it was, "
                f"which is compensated. Set camera.hfov_deg to {estimator.lens.fov_deg[0]:.0f}, "
                "and calibrate again."
            )
        return faults
