"""The camera's rotation from frame to frame: commanded, observed, and their difference."""

import math
from typing import NamedTuple

import numpy as np

from firmware_app.estimation.axis_predictor import AxisPredictor
from firmware_app.estimation.calibration.result import Mounting
from firmware_app.estimation.lens import Lens, Rotation
from firmware_app.estimation.odometry.freeze_detector import FreezeDetector
from firmware_app.estimation.odometry.timestamp_filter import TimestampFilter
from firmware_app.estimation.odometry.visual_odometry import VisualOdometry
from firmware_app.geometry import Box, Floats, Image

MAX_FRAME_INTERVAL_S = 0.25  # a longer interval is a gap in the odometry
_ODOMETRY_TIMEOUT_S = 0.5
_BACKLOG_S = 0.08  # for which a stalled stream may deliver stale frames when it resumes
_DISTURBANCE_TIME_CONSTANT_S = 0.15
_DRIFT_TIME_CONSTANT_S = 0.8


class MotionStep(NamedTuple):
    """The motion between two frames. Angles are image rotations along the pan and tilt axes."""

    duration_s: float
    expected_deg: Floats  # from the axis models
    observed_deg: Floats | None  # from odometry
    estimated_deg: Floats  # observed, or else predicted
    rotation: Rotation | None  # the whole odometry result, with roll and zoom


class EgoMotion:
    """Runs odometry from the predicted rotation, rejects stale frames, and filters disturbances."""

    def __init__(self, axes: list[AxisPredictor], mounting: Mounting) -> None:
        self._axes = axes
        self._mounting = mounting
        self.freeze = FreezeDetector()
        self.odometry = VisualOdometry()
        self._timestamp_filter = TimestampFilter()
        self.cumulative_deg = np.zeros(2)  # never jumps, so it is the frame of a subject's bearing
        # Uncommanded rotation, low-pass filtered with a short and a long time constant.
        self.disturbance_deg_s = np.zeros(2)
        self.drift_deg_s = np.zeros(2)
        self.frame_time_s = -math.inf
        self._measured_s = -math.inf
        self._arrived_s = -math.inf
        self._flushed_s = -math.inf
        self.roll_per_pan = 0.0  # nonzero for a camera that points up or down
        self.is_frame_new = False  # the latest frame was neither a repeat nor backlog
        self._sample: Image = np.empty(0)
        self._stale_deg = np.zeros(2)  # expected since the last new frame

    @property
    def is_odometry_lost(self) -> bool:
        """Whether registration has failed for longer than the timeout."""
        return self.frame_time_s - self._measured_s > _ODOMETRY_TIMEOUT_S

    def process_frame(
        self,
        image: Image,
        timestamp_s: float,
        lens: Lens,
        subject: Box | None,
        is_predictable: bool,
        log_zoom_per_s: float,
        detects_freeze: bool,
    ) -> MotionStep | None:
        """None for the first frame, and for a stale one, which counts as dropped."""
        time_s = self._timestamp_filter.filter_timestamp(timestamp_s)
        expected_deg = np.array([axis.predict_rotation_deg(time_s) for axis in self._axes])
        self.is_frame_new = self._check_frame_is_new(image, time_s, expected_deg, detects_freeze)
        if not self.is_frame_new:
            return None
        step_s = time_s - self.frame_time_s
        # The disturbance is assumed to persist, though it decays while it is not observed.
        disturbance_deg = self.disturbance_deg_s * min(step_s, MAX_FRAME_INTERVAL_S)
        right_deg, up_deg = self._mounting.to_image(*(expected_deg + disturbance_deg).tolist())
        zoom = math.exp(log_zoom_per_s * min(step_s, MAX_FRAME_INTERVAL_S))
        predicted = Rotation(right_deg, up_deg, zoom, right_deg * self.roll_per_pan)
        is_trusted = is_predictable and step_s <= MAX_FRAME_INTERVAL_S
        rotation = self.odometry.measure_rotation(image, lens, subject, predicted, is_trusted)
        observed_deg = np.array(self._mounting.to_gimbal(*rotation[:2])) if rotation else None
        for index, axis in enumerate(self._axes):
            axis.record_rotation(
                time_s, None if observed_deg is None else float(observed_deg[index])
            )
        self.frame_time_s = time_s
        self._measured_s = time_s if rotation or math.isinf(step_s) else self._measured_s
        if math.isinf(step_s):
            return None
        estimated_deg = expected_deg + disturbance_deg / 2 if observed_deg is None else observed_deg
        self.cumulative_deg += estimated_deg
        for smoothed, time_constant_s in (
            (self.disturbance_deg_s, _DISTURBANCE_TIME_CONSTANT_S),
            (self.drift_deg_s, _DRIFT_TIME_CONSTANT_S),
        ):
            smoothed += (estimated_deg - expected_deg - smoothed * step_s) / max(
                time_constant_s, step_s
            )
        return MotionStep(step_s, expected_deg, observed_deg, estimated_deg, rotation)

    def _check_frame_is_new(
        self, image: Image, time_s: float, expected_deg: Floats, detects_freeze: bool
    ) -> bool:
        """False for a frame that predates a rotation: a repeat, or a stalled stream's backlog."""
        sample = image[::7, ::7, 1]
        is_repeat = np.array_equal(sample, self._sample)
        predicted_deg = math.dist(expected_deg, self._stale_deg)
        is_rotating = predicted_deg > 1e-3
        self.freeze.add_frame(time_s, is_repeat, predicted_deg * (is_rotating and detects_freeze))
        if (
            time_s - self._arrived_s > 2 * MAX_FRAME_INTERVAL_S
            and is_rotating
            and self.is_frame_new
        ):
            self._flushed_s = time_s + _BACKLOG_S
        self._arrived_s = time_s
        is_stale = (
            is_repeat and (is_rotating or self.freeze.is_frozen)
        ) or time_s < self._flushed_s
        self._sample = self._sample if is_repeat else sample.copy()
        self._stale_deg = expected_deg * is_stale
        return not is_stale
