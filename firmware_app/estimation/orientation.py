"""The camera's orientation in the keyframe map, and its uncertainty.

Angles are degrees right and up, in image axes, from the orientation of the first keyframe.
"""

import cmath
import math

import numpy as np

from firmware_app.estimation.lens import Rotation, compute_pan_gain
from firmware_app.estimation.relocalization.keyframes import KeyframeDatabase
from firmware_app.estimation.relocalization.place_recognition import PoseCorrection
from firmware_app.geometry import Floats, Pair
from firmware_app.gimbal.protocol import wrap_angle_deg

MAX_UNCERTAINTY_DEG = 30.0  # of an unknown orientation
_MAX_ANCHORED_DRIFT_DEG = 2.0  # up to which a keyframe may still be added
_FEEDBACK_UNCERTAINTY_DEG = 0.5
_SPEED_TIME_CONSTANT_S = 0.1
_MAX_STATIONARY_DEG_S = 0.5
_UNCERTAINTY_HALF_LIFE_S = 120.0  # so that a submap that is never merged becomes the reference
_MIN_PAN_DEG = 0.1  # per frame; in a smaller pan the roll is noise
_ELEVATION_WINDOW_DEG = 1000.0  # of pan travel


class OrientationEstimate:
    """Dead reckoning with an error bound, which keyframe matches and position feedback reset."""

    def __init__(
        self,
        orientation_deg: Pair,
        zero_elevation_deg: float,
        keyframes: KeyframeDatabase,
        is_pan_continuous: bool,
    ) -> None:
        self.angles_deg: Floats = np.array(orientation_deg, float)
        self.keyframes = keyframes
        self._is_pan_continuous = is_pan_continuous
        submaps = [keyframe.submap for keyframe in keyframes.all]
        self.submap = min(submaps) if submaps else keyframes.create_submap(0.0)
        self._has_odometry_gap = False  # since the last keyframe match
        self.drift_deg = 0.0  # the error bound relative to the submap
        self._feedback_drift_deg = math.inf  # accumulated since the last accepted feedback
        self.odometry_deg = np.zeros(2)  # never corrected
        self.speed_deg_s = np.zeros(2)  # never corrected
        self._elevation_phasor = cmath.rect(2, math.radians(zero_elevation_deg))
        if submaps:  # the gimbal may have been moved while the daemon was not running
            self._has_odometry_gap = True
            self.invalidate()

    @property
    def orientation_deg(self) -> Pair:
        return float(self.angles_deg[0]), float(self.angles_deg[1])

    @property
    def zero_elevation_deg(self) -> float:
        """The elevation above the horizon at an orientation of zero."""
        return math.degrees(cmath.phase(self._elevation_phasor))

    @property
    def elevation_deg(self) -> float:
        return self.zero_elevation_deg + float(self.angles_deg[1])

    @property
    def pan_gain(self) -> float:
        return compute_pan_gain(self.elevation_deg, min_gain=0.4)

    @property
    def is_moving(self) -> bool:
        return math.hypot(*self.speed_deg_s) > _MAX_STATIONARY_DEG_S

    @property
    def uncertainty_deg(self) -> float:
        """The tighter of the error bounds from keyframes and from feedback."""
        keyframe_bound_deg = self.drift_deg + self._submap_uncertainty_deg
        return min(keyframe_bound_deg, self._feedback_drift_deg, MAX_UNCERTAINTY_DEG)

    @property
    def is_anchored(self) -> bool:
        """Whether continuous, low-drift odometry links a keyframe to the latest frame."""
        return not self._has_odometry_gap and self.drift_deg < _MAX_ANCHORED_DRIFT_DEG

    @property
    def is_localized(self) -> bool:
        """Whether it is anchored to a submap whose own orientation is known."""
        return self.is_anchored and self._submap_uncertainty_deg < _MAX_ANCHORED_DRIFT_DEG

    @property
    def _submap_uncertainty_deg(self) -> float:
        return self.keyframes.uncertainties_deg.get(self.submap, 0.0)

    def integrate_rotation(
        self, delta_deg: Floats, error_deg: float, step_s: float, is_measured: bool
    ) -> None:
        self.angles_deg += delta_deg
        self.odometry_deg += delta_deg
        window_s = max(_SPEED_TIME_CONSTANT_S, step_s)
        self.speed_deg_s += (delta_deg - self.speed_deg_s * step_s) / window_s
        self.drift_deg += error_deg
        self._feedback_drift_deg += error_deg
        self._has_odometry_gap |= not is_measured
        if self.is_anchored and self._submap_uncertainty_deg:
            decay = 0.5 ** (step_s / _UNCERTAINTY_HALF_LIFE_S)
            self.keyframes.uncertainties_deg[self.submap] *= decay

    def update_zero_elevation(self, rotation: Rotation) -> None:
        """Update a circular mean of the elevation, from the roll that accompanies a pan."""
        if (pan_deg := abs(rotation.right_deg)) > _MIN_PAN_DEG:
            observed = complex(pan_deg, rotation.roll_deg * math.copysign(1, rotation.right_deg))
            self._elevation_phasor *= 1 - pan_deg / _ELEVATION_WINDOW_DEG
            self._elevation_phasor += observed * cmath.rect(1, -math.radians(self.angles_deg[1]))

    def is_plausible(self, correction: PoseCorrection) -> bool:
        """Gate a correction by the drift, unless it follows a gap or comes from another submap."""
        right_deg, up_deg = correction.offset_deg
        distance_deg = math.hypot(wrap_angle_deg(right_deg), up_deg)
        return (
            self._has_odometry_gap
            or correction.keyframe.submap != self.submap
            or distance_deg < 4 * self.drift_deg + _MAX_ANCHORED_DRIFT_DEG
        )

    def apply_correction(self, correction: PoseCorrection) -> None:
        """Apply a keyframe match. If it links two submaps, merge the newer into the older."""
        right_deg, up_deg = correction.offset_deg
        if self._is_pan_continuous or self.is_anchored:
            right_deg = wrap_angle_deg(right_deg)
        matched_submap = correction.keyframe.submap
        if self.is_anchored and matched_submap > self.submap:
            self.keyframes.move_submap(matched_submap, (-right_deg, -up_deg), self.submap)
            return
        if self.is_anchored and matched_submap < self.submap:
            self.keyframes.move_submap(self.submap, (right_deg, up_deg), matched_submap)
        self.angles_deg += right_deg, up_deg
        self._anchor_to(matched_submap)

    def apply_feedback(self, offset_deg: Floats) -> None:
        """Apply a correction from position feedback, also to a submap that is not localized."""
        self.angles_deg += offset_deg
        self._feedback_drift_deg = _FEEDBACK_UNCERTAINTY_DEG
        if self.is_anchored and not self.is_localized:
            self.keyframes.move_submap(self.submap, (offset_deg[0], offset_deg[1]), self.submap)
            self.keyframes.uncertainties_deg[self.submap] = _FEEDBACK_UNCERTAINTY_DEG

    def clear_odometry_gap(self) -> None:
        """Record that the image matches the one before the gap, so nothing jumped meanwhile."""
        self._has_odometry_gap = False

    def invalidate(self) -> None:
        """Raise the error bound to its maximum, as when the keyframes here do not match."""
        self.drift_deg = max(self.drift_deg, MAX_UNCERTAINTY_DEG)

    def start_submap(self) -> None:
        """Begin a new submap at the current estimate, because no keyframe matches."""
        uncertainty_deg = self.uncertainty_deg if self.keyframes.all else 0.0
        self._anchor_to(self.keyframes.create_submap(uncertainty_deg))

    def _anchor_to(self, submap: int) -> None:
        self.submap = submap
        self.drift_deg = 0.0
        self._has_odometry_gap = False
