"""Tracks a position-driven gimbal until its first command, so that the command causes no jump."""

import math

import numpy as np

from firmware_app.estimation.axis_predictor import AxisPredictor
from firmware_app.geometry import Floats, Pair
from firmware_app.gimbal.protocol import Pose

_TOLERANCE_DEG = 1.0


class ServoPositionEstimator:
    """Sets the pose of released servos from their feedback, or else from relocalization.

    Every `orientation_deg` here is a rotation of the image along the pan and tilt axes.
    """

    def __init__(self, axes: list[AxisPredictor], pose_deg: Pair, orientation_deg: Pair) -> None:
        self._axes = axes
        self.release_at(pose_deg, orientation_deg)

    @property
    def pose(self) -> Pose:
        return Pose(*(axis.servo_deg for axis in self._axes))

    def release_at(self, pose_deg: Pair | Floats, orientation_deg: Pair) -> None:
        """Record the last known pose of servos that may now be moved or reset."""
        self._set_pose(pose_deg)
        self._released_at: tuple[Pose, Pair] | None = self.pose, orientation_deg
        self._reported: Pose | None = None

    def mark_commanded(self) -> None:
        self._released_at = None

    def handle_feedback(self, pose: Pose) -> None:
        if self._released_at:
            previous = self._reported
            self._reported = pose
            if previous is not None and math.dist(previous, pose) < _TOLERANCE_DEG:
                self._set_pose(pose)

    def handle_relocalization(self, orientation_deg: Pair) -> None:
        """Without feedback, move the pose by the change of orientation since the release."""
        if self._released_at and self._reported is None:
            pose, released_deg = self._released_at
            self._set_pose(pose + np.subtract(orientation_deg, released_deg) / self.gains)

    def is_position_known(self, is_relocalization_done: bool) -> bool:
        if self._released_at is None:
            return True
        if self._reported is None:
            return is_relocalization_done
        return math.dist(self._reported, self.pose) < _TOLERANCE_DEG

    @property
    def gains(self) -> Floats:
        return np.array([axis.model.gain for axis in self._axes])

    def _set_pose(self, pose_deg: Pair | Floats) -> None:
        for axis, deg in zip(self._axes, pose_deg, strict=True):
            axis.set_position(float(deg))
