"""The single estimate of the gimbal's pan, tilt and zoom, with its uncertainty.

Commands drive the prediction. Visual odometry, keyframe matches and position feedback correct it.
"""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from firmware_app.camera.files import Frame
from firmware_app.estimation.axis_model import AxisModel
from firmware_app.estimation.axis_predictor import AxisPredictor
from firmware_app.estimation.calibration.result import Calibration, Mounting
from firmware_app.estimation.feedback_filter import FeedbackFilter, FeedbackFit, OdometrySample
from firmware_app.estimation.lens import Lens, Rotation, compute_azimuth_deg
from firmware_app.estimation.odometry.ego_motion import MAX_FRAME_INTERVAL_S, EgoMotion, MotionStep
from firmware_app.estimation.orientation import OrientationEstimate
from firmware_app.estimation.persistent_state import KeyframeRecord, LastPose, PersistentState
from firmware_app.estimation.relocalization.keyframes import KeyframeDatabase
from firmware_app.estimation.relocalization.panorama import Panorama, PanoramaTile
from firmware_app.estimation.relocalization.relocalizer import Relocalizer
from firmware_app.estimation.servo_position import ServoPositionEstimator
from firmware_app.estimation.state import AxisState, GimbalState, ZoomState
from firmware_app.estimation.zoom import SCALE_TOLERANCE, SIGNIFICANT_ZOOM_RATIO, ZoomEstimator
from firmware_app.geometry import Box, Floats, Image, Pair, clamp
from firmware_app.gimbal.protocol import Command, Pose
from firmware_app.gimbal.protocol_session import COMMAND_TTL_S, PositionFeedback
from firmware_app.gimbal.settings import GimbalSettings

_MAX_CONFIDENT_DEG = 3.0
# The relative error of a rotation, by its source.
_ODOMETRY_ERROR = 0.01
_MODEL_ERROR = 0.05
_DEFAULT_MODEL_ERROR = 0.3
_DISTURBANCE_ERROR = 0.3


class GimbalEstimator:
    """Fuses commands, frames and feedback, and publishes the result as a `GimbalState`.

    `lens` is at the wide end. `camera_id` identifies the other settings that a keyframe depends on.
    """

    def __init__(
        self,
        gimbal: GimbalSettings,
        lens: Lens,
        camera_id: str,
        calibration: Calibration | None,
        persistent_state: PersistentState,
    ) -> None:
        self._traits = gimbal.traits
        self.has_zoom = self._traits.zooms
        self.is_speed_driven = self._traits.drive == "speed"
        self.has_moving_base = gimbal.moving_base
        self.calibration = calibration
        self.widest_lens = lens
        if calibration:
            self.mounting = calibration.mounting
            models = [axis.model for axis in calibration.axes]
        else:
            signs = -1 if gimbal.invert_pan else 1, -1 if gimbal.invert_tilt else 1
            self.mounting = Mounting.model_validate({"signs": signs})
            models = [AxisModel.from_traits(self._traits, index) for index in (0, 1)]
        self.axes = [AxisPredictor(model, bool(calibration)) for model in models]
        self.motion = EgoMotion(self.axes, self.mounting)

        last, stored_map, images = persistent_state.adapt_to_hardware(
            gimbal.protocol, camera_id, lens.barrel, self.mounting
        )
        records = zip(stored_map.keyframes, images, strict=True)
        keyframes = [record.to_keyframe(grey, lens.barrel) for record, grey in records]
        self._keyframes = KeyframeDatabase(keyframes, stored_map.uncertainties_deg)
        self._stored_map = stored_map
        self.orientation = OrientationEstimate(
            last.orientation_deg, stored_map.zero_elevation_deg, self._keyframes, gimbal.endless_pan
        )
        self.zoom = ZoomEstimator(last.zoom, stored_map.zoom)
        self._relocalizer = Relocalizer(self.orientation, self.zoom)
        self._servos: ServoPositionEstimator | None = None
        if not self.is_speed_driven:
            axes_deg = self._predicted_axes_deg
            self._servos = ServoPositionEstimator(self.axes, last.pose_deg, axes_deg)
        # One filter for each image axis: right, and up.
        self._feedback_filters = [FeedbackFilter(fit) for fit in stored_map.feedback_fits]
        self._pending_feedback = deque[PositionFeedback](maxlen=32)  # newer than the latest frame

        self._commanded_s = math.inf
        self._uncertain_since_s = math.inf
        self.is_connected = False
        self.may_be_running = False  # not observed at rest since a command to move

    def get_state(self) -> GimbalState:
        """An immutable snapshot of the estimate."""
        zoom = self.zoom
        lens = self.lens
        fovs_deg = lens.fov_deg[::-1] if self.mounting.swapped else lens.fov_deg
        pan, tilt = map(self._get_axis_state, (0, 1), self.pose, fovs_deg)
        return GimbalState(
            axes=(pan, tilt),
            zoom=ZoomState(
                factor=zoom.factor,
                is_confident=zoom.is_confident,
                is_scale_confirmed=zoom.fit.is_confirmed,
                has_feedback=bool(zoom.reading),
                command=zoom.command,
                end_stop=zoom.end_stop,
                is_settled=zoom.is_settled,
                log_rate_per_s=zoom.log_rate_per_s,
                log_travel=zoom.log_travel,
            ),
            lens=lens,
            widest_lens=self.widest_lens,
            mounting=self.mounting,
            is_calibrated=self.calibration is not None,
            is_connected=self.is_connected,
            is_confident=self.is_confident,
            uncertain_for_s=self.uncertain_for_s,
            is_position_known=self.is_position_known,
            has_odometry=not self.motion.is_odometry_lost,
            is_image_frozen=self.motion.freeze.is_frozen,
            freeze_start_s=self.motion.freeze.start_s,
        )

    def _get_axis_state(self, index: int, pose_deg: float, fov_deg: float) -> AxisState:
        axis = self.axes[index]
        motion = self.motion
        feedback_filter = self._feedback_filters[index ^ self.mounting.swapped]
        return AxisState(
            model=axis.model,
            is_model_usable=axis.identifier.is_usable,
            max_speed_deg_s=axis.identifier.max_speed_deg_s,
            command=axis.command,
            speed_deg_s=axis.speed_deg_s,
            backlash_offset_deg=axis.backlash_offset_deg,
            servo_deg=axis.servo_deg,
            pose_deg=pose_deg,
            pose_uncertainty_deg=self.uncertainty_deg,
            is_zero_unconfirmed=feedback_filter.is_zero_unconfirmed,
            image_deg_per_pose_deg=self.get_image_deg_per_pose_deg(index),
            fov_deg=fov_deg,
            observed_deg=float(motion.cumulative_deg[index]),
            pending_deg=axis.pending_deg,
            disturbance_deg_s=float(motion.disturbance_deg_s[index]),
            has_moving_base=self.has_moving_base,
            base_speed_deg_s=float(motion.drift_deg_s[index]) if self.has_moving_base else 0.0,
        )

    @property
    def lens(self) -> Lens:
        return self.widest_lens.with_zoom(self.zoom.factor)

    @property
    def pose(self) -> Pose:
        """The pose once every command has taken effect, in the gimbal's degrees, as limits are."""
        if self._servos:
            return self._servos.pose
        angles = zip(self._predicted_orientation_deg, self._feedback_fits, strict=True)
        right_deg, up_deg = ((deg - fit.zero_deg) / fit.gain for deg, fit in angles)
        return Pose(*self.mounting.to_gimbal(right_deg, up_deg))

    def get_panorama(self, image: Image) -> Panorama:
        """The current submap and the latest `image`. Read-only, so another thread may call it."""
        orientation = self.orientation
        tiles = [
            PanoramaTile(keyframe.thumbnail.grey, keyframe.thumbnail.lens, keyframe.orientation_deg)
            for keyframe in list(self._keyframes.all)
            if keyframe.submap == orientation.submap
        ]
        tiles.append(PanoramaTile(image, self.lens, orientation.orientation_deg))
        linear = np.transpose([self.mounting.to_gimbal(1, 0), self.mounting.to_gimbal(0, 1)])
        gains = self.mounting.to_gimbal(*(fit.gain for fit in self._feedback_fits))
        linear = linear / np.abs(self._servos.gains if self._servos else gains)[:, None]
        to_pose = np.column_stack([linear, self.pose - linear @ self._predicted_orientation_deg])
        return Panorama(tiles, orientation.zero_elevation_deg, to_pose)

    def get_image_deg_per_pose_deg(self, axis: int) -> float:
        if self._servos:
            return self.axes[axis].model.gain
        image_axis = axis ^ self.mounting.swapped
        gain = self._feedback_filters[image_axis].fit.gain
        return gain * (1.0 if image_axis else self.orientation.pan_gain)

    @property
    def uncertainty_deg(self) -> float:
        """The pose's error bound. It is 0 for servos, and on a moving base, which has no map."""
        uses_map = self.is_speed_driven and not self.has_moving_base
        return self.orientation.uncertainty_deg if uses_map else 0.0

    @property
    def is_confident(self) -> bool:
        return self.uncertainty_deg < _MAX_CONFIDENT_DEG

    @property
    def uncertain_for_s(self) -> float:
        elapsed_s = self.motion.frame_time_s - self._uncertain_since_s
        return 0.0 if self.is_confident else max(elapsed_s, 0.0)

    @property
    def is_position_known(self) -> bool:
        """Whether a position command can be sent without causing a jump."""
        return self._servos is None or self._servos.is_position_known(
            self.orientation.is_anchored
            or self._relocalizer.is_search_exhausted
            or self.motion.is_odometry_lost
            or self.has_moving_base
        )

    @property
    def is_cropped(self) -> bool:
        """Whether the view is narrower than `camera.hfov_deg`, and no zoom accounts for it."""
        is_wide = self.zoom.end_stop < 0 or self.zoom.reports_wide_end or not self.has_zoom
        return is_wide and self._is_zoom_reliable and self.zoom.factor > SIGNIFICANT_ZOOM_RATIO

    @property
    def last_pose(self) -> LastPose:
        orientation_deg = self._predicted_orientation_deg
        return LastPose(pose_deg=self.pose, orientation_deg=orientation_deg, zoom=self.zoom.factor)

    @property
    def revision(self) -> object:
        """A value that changes when `persistent_state` does, apart from its last pose."""
        fits = [
            (fit.trusted, round(fit.zero_deg), round(fit.scale, 1)) for fit in self._feedback_fits
        ]
        zoom_fit = self.zoom.fit
        return self._keyframes.revision, fits, zoom_fit.is_confirmed, len(zoom_fit.lookup_table)

    @property
    def persistent_state(self) -> PersistentState:
        keyframes = self._keyframes
        update = {
            "zero_elevation_deg": self.orientation.zero_elevation_deg,
            "feedback_fits": tuple(fit.model_copy() for fit in self._feedback_fits),
            "zoom": self.zoom.fit.model_copy(deep=True),
            "uncertainties_deg": dict(keyframes.uncertainties_deg),
            "keyframes": list(map(KeyframeRecord.from_keyframe, keyframes.all)),
        }
        images = tuple(keyframe.thumbnail.grey for keyframe in keyframes.all)
        return PersistentState(self.last_pose, self._stored_map.model_copy(update=update), images)

    @property
    def _feedback_fits(self) -> list[FeedbackFit]:
        return [feedback_filter.fit for feedback_filter in self._feedback_filters]

    @property
    def _predicted_orientation_deg(self) -> Pair:
        """Right and up, once every command has taken effect."""
        pending_deg = self._to_world(np.array([axis.pending_deg for axis in self.axes]))
        right_deg, up_deg = (self.orientation.angles_deg + pending_deg).tolist()
        return right_deg, up_deg

    @property
    def _predicted_axes_deg(self) -> Pair:
        """The predicted orientation along the pan and tilt axes."""
        return self.mounting.to_gimbal(*self._predicted_orientation_deg)

    @property
    def _is_zoom_reliable(self) -> bool:
        zoom = self.zoom
        return self.orientation.is_localized and zoom.is_confident and not zoom.is_measuring

    def _to_world(self, rotation_deg: Floats) -> Floats:
        """Convert an image rotation along the pan and tilt axes to a change of orientation."""
        right_deg, up_deg = self.mounting.to_image(*rotation_deg)
        return np.array([right_deg / self.orientation.pan_gain, up_deg])

    # Commands

    def record_command(self, now_s: float, command: Command | None) -> Command | None:
        """Record a command (None is a stop), and return it without any zoom past an end stop."""
        self._commanded_s = now_s
        for index, axis in enumerate(self.axes):
            axis.record_command(now_s, command and command[index])
        self.zoom.record_command(now_s, command.zoom if command and self.has_zoom else 0)
        if command and self._servos:
            self._servos.mark_commanded()
        if self.is_speed_driven and not self.has_moving_base:
            self.may_be_running |= any(command or ())
        return command and command._replace(zoom=self.zoom.command)

    def retract_command(self) -> None:
        """Replace the latest command, which was never sent, so that no stall is inferred."""
        self.record_command(self._commanded_s, None)

    def set_connected(self, is_connected: bool) -> None:
        """Record whether commands can be sent. A disconnected servo may be moved or reset."""
        if self._servos and is_connected != self.is_connected:
            # An Arduino resets when its port is opened, which centres the servos.
            resets_on_open = self._traits.boot_s and not self._traits.reports
            if not is_connected:
                self._servos.release_at(self.pose, self._predicted_axes_deg)
            elif resets_on_open and not self.orientation.is_localized:
                self._servos.release_at((0.0, 0.0), self._predicted_axes_deg)
        self.is_connected = is_connected

    # Measurements

    def handle_feedback(self, feedback: PositionFeedback) -> None:
        if self._servos:
            self._servos.handle_feedback(feedback.pose)
        else:
            self._pending_feedback.append(feedback)
        if feedback.zoom is None:
            return
        if ratio := self.zoom.handle_feedback(feedback.zoom, self._is_zoom_reliable):
            self._apply_lens_zoom(ratio)

    def measure_motion(
        self, frame: Frame, now_s: float, subject: Box | None, is_calibrating: bool
    ) -> MotionStep | None:
        """Predict from the commands and update from odometry. None if the frame is not new.

        Calibration's moves are too small and too delayed to be checked against the previous model.
        """
        if now_s - self._commanded_s > COMMAND_TTL_S:  # by then the link has sent a stop
            self.record_command(self._commanded_s + COMMAND_TTL_S, None)
        for axis in self.axes:
            axis.advance_to(now_s)
        has_model = all(axis.identifier.is_usable for axis in self.axes) and not is_calibrating
        # A model that was identified online already includes the zoom's scale.
        has_scale = self.zoom.is_confident or not self.calibration
        is_predictable = has_model and has_scale and not self.has_moving_base
        elevation_deg = clamp(self.orientation.elevation_deg, -65, 65)
        self.motion.roll_per_pan = math.tan(math.radians(elevation_deg))
        log_zoom_per_s = self.zoom.predict_log_rate(frame.time_s - self.axes[0].model.delay_s)
        step = self.motion.process_frame(
            *frame, self.lens, subject, is_predictable, log_zoom_per_s, not is_calibrating
        )
        if step:
            self._update_orientation(step, has_model)
            self._update_zoom(step, is_calibrating)
        return step

    def apply_corrections(self, step: MotionStep, stalled_deg: Floats | None) -> Rotation:
        """Fuse feedback after `measure_motion`, and return the camera's estimated rotation.

        `stalled_deg` is rotation that was integrated from the model, and never happened.
        """
        if stalled_deg is not None:
            self._retract_rotation(stalled_deg)
        self._fuse_feedback()
        since_s = min(self._uncertain_since_s, self.motion.frame_time_s)
        self._uncertain_since_s = math.inf if self.is_confident else since_s
        is_settled = step.rotation and all(abs(axis.pending_deg) < 0.01 for axis in self.axes)
        self.may_be_running &= not is_settled or self.orientation.is_moving or self.zoom.is_moving
        return step.rotation or Rotation(
            *self.mounting.to_image(*step.estimated_deg.tolist()), self.zoom.step_ratio
        )

    def update_deferred(self, now_s: float, trusted_axes: Sequence[bool] | None) -> None:
        """One slice of relocalization or of online identification, after the command is sent.

        Only `trusted_axes` are identified, and None suspends identification altogether.
        """
        motion = self.motion
        if not motion.is_frame_new:
            return
        has_map = not self.has_moving_base
        if has_map and self._relocalizer.process_frame(motion.odometry, motion.frame_time_s):
            if self._servos and self.orientation.is_localized:
                self._servos.handle_relocalization(self._predicted_axes_deg)
        elif trusted_axes is not None:
            has_scale = not (self.calibration and self.zoom.is_measuring)
            for index, axis in enumerate(self.axes):
                is_trusted = has_scale and trusted_axes[index]
                if axis.refine_model(now_s, self.axes[1 - index], is_trusted):
                    break

    def _update_orientation(self, step: MotionStep, has_model: bool) -> None:
        """Integrate the step from odometry or else from the model, and accumulate its error."""
        motion = self.motion
        orientation = self.orientation
        speed_deg_s = np.abs(step.expected_deg) / step.duration_s
        disturbance_deg_s = np.maximum(np.abs(motion.disturbance_deg_s) - 3 - 0.3 * speed_deg_s, 0)
        relative_error = _MODEL_ERROR if has_model else _DEFAULT_MODEL_ERROR
        if step.rotation is None:
            delta_deg = self._to_world(step.estimated_deg)
        elif self.has_moving_base:  # odometry counts only while it agrees with the model
            is_drifting = np.abs(motion.drift_deg_s) > 1 + 0.15 * speed_deg_s
            use_model = (((disturbance_deg_s > 0) | is_drifting) & has_model) | (speed_deg_s < 1e-3)
            delta_deg = self._to_world(np.where(use_model, step.expected_deg, step.estimated_deg))
        else:
            orientation.update_zero_elevation(step.rotation)
            azimuth_deg = compute_azimuth_deg(step.rotation, orientation.elevation_deg)
            delta_deg = np.array([azimuth_deg, step.rotation.up_deg])
            relative_error = _ODOMETRY_ERROR
        # Uncommanded motion may be a large object that fills the image, and not the gimbal.
        disturbance_deg = float(disturbance_deg_s.max()) * step.duration_s
        error_deg = relative_error * math.hypot(*delta_deg) + _DISTURBANCE_ERROR * disturbance_deg
        is_gap = step.duration_s > MAX_FRAME_INTERVAL_S
        is_measured = step.rotation is not None and not is_gap
        orientation.integrate_rotation(delta_deg, error_deg, step.duration_s, is_measured)
        for feedback_filter in self._feedback_filters:
            # In a textureless scene, the model is the only reference for untrusted feedback.
            needs_odometry = feedback_filter.fit.trusted or not has_model
            if is_gap or (step.rotation is None and needs_odometry):
                feedback_filter.reset_baseline()

    def _update_zoom(self, step: MotionStep, is_calibrating: bool) -> None:
        zoom = self.zoom
        time_s = self.motion.frame_time_s
        if zoom.observe_step(time_s, step.duration_s, step.rotation, self.has_moving_base):
            self._apply_lens_zoom(1 / zoom.factor)
        if self.calibration and not is_calibrating and step.observed_deg is not None:
            was_confirmed = zoom.fit.is_confirmed
            if ratio := zoom.measure_scale(step.duration_s, step.expected_deg, step.observed_deg):
                self._rescale_zoom(ratio, was_confirmed)

    def _apply_lens_zoom(self, ratio: float) -> None:
        """Apply a correction from the lens's end stop or feedback, which excludes any crop."""
        may_be_crop = ratio < 1 / SIGNIFICANT_ZOOM_RATIO
        if self._is_zoom_reliable and (may_be_crop or abs(ratio - 1) < SCALE_TOLERANCE):
            return
        self._rescale_zoom(ratio, self.zoom.fit.is_confirmed)
        self.zoom.fit.is_confirmed = True
        if self.calibration:
            self.zoom.invalidate()

    def _rescale_zoom(self, ratio: float, was_confirmed: bool) -> None:
        """Correct the zoom factor, and whatever was measured with the wrong one."""
        self.zoom.factor *= ratio
        if abs(ratio - 1) < SCALE_TOLERANCE:
            return
        self._relocalizer.restart_search()
        if self.orientation.is_anchored:  # this submap's keyframes have the same scale error
            self._keyframes.drop_submap(self.orientation.submap)
        if self.orientation.is_localized and not was_confirmed:  # so has every rotation so far
            self.orientation.angles_deg /= ratio
            self._feedback_filters = [FeedbackFilter(FeedbackFit()) for _ in self._feedback_filters]

    def _retract_rotation(self, stalled_deg: Floats) -> None:
        missed_deg = stalled_deg + [axis.pending_deg for axis in self.axes] * (stalled_deg != 0)
        if self._servos:
            axes_deg = self.mounting.to_gimbal(*self.orientation.orientation_deg)
            self._servos.release_at(self.pose - missed_deg / self._servos.gains, axes_deg)
        elif self.has_moving_base:
            self.orientation.angles_deg -= self._to_world(missed_deg)

    def _fuse_feedback(self) -> None:
        """Compare each reading up to the latest frame with the orientation at its timestamp."""
        orientation = self.orientation
        speed_deg_s = orientation.speed_deg_s
        exposed_s = self.motion.frame_time_s - self.axes[0].model.delay_s
        while self._pending_feedback and self._pending_feedback[0].time_s <= exposed_s:
            feedback = self._pending_feedback.popleft()
            if (age_s := exposed_s - feedback.time_s) > MAX_FRAME_INTERVAL_S:
                continue
            moved_deg = speed_deg_s * age_s
            angles_deg = orientation.angles_deg - moved_deg, orientation.odometry_deg - moved_deg
            samples = map(OdometrySample._make, np.transpose([*angles_deg, speed_deg_s]).tolist())
            readings_deg = self.mounting.to_image(*feedback.pose)
            is_localized = orientation.is_localized and not self.has_moving_base
            axes = zip(self._feedback_filters, readings_deg, samples, strict=True)
            right_deg, up_deg = (
                feedback_filter.process_reading(reading_deg, sample, is_localized)
                for feedback_filter, reading_deg, sample in axes
            )
            if right_deg is not None:
                orientation.apply_feedback(np.array([right_deg, up_deg or 0.0]))
