"""The immutable snapshot of the gimbal estimate, which is all that control reads.

Pose angles are in the gimbal's own degrees, as limits and presets are. All other angles are
rotations of the image. Axes are indexed 0 for pan and 1 for tilt.
"""

from typing import NamedTuple

from firmware_app.estimation.axis_model import AxisModel
from firmware_app.estimation.calibration.result import Mounting
from firmware_app.estimation.lens import Lens
from firmware_app.geometry import Pair, clamp
from firmware_app.gimbal.protocol import Pose

_MAX_LIMIT_MARGIN = 0.25  # fraction of the travel, at each end


class AxisState(NamedTuple):
    """One axis, as predicted for the time when every command sent so far has taken effect."""

    model: AxisModel
    is_model_usable: bool
    max_speed_deg_s: float  # that the model can be trusted with
    command: float  # the latest one sent: a speed code, or a position
    speed_deg_s: float
    backlash_offset_deg: float  # of the shaft from the camera
    servo_deg: float  # the shaft of a position-driven axis, in pose degrees
    pose_deg: float
    pose_uncertainty_deg: float
    is_zero_unconfirmed: bool  # the scale of its position feedback is still being identified
    image_deg_per_pose_deg: float
    fov_deg: float
    observed_deg: float  # cumulative rotation up to the latest frame; never corrected
    pending_deg: float  # commanded, and not yet visible in the latest frame
    disturbance_deg_s: float  # observed, and not commanded
    has_moving_base: bool
    base_speed_deg_s: float

    def narrow_limits(self, limits_deg: Pair) -> Pair:
        """Shrink the travel limits by a margin that grows with the pose's uncertainty."""
        low, high = limits_deg
        max_margin_deg = _MAX_LIMIT_MARGIN * (high - low)
        margin_deg = clamp(2 * (self.pose_uncertainty_deg - 1), 0, max_margin_deg)
        return low + margin_deg, high - margin_deg


class ZoomState(NamedTuple):
    """The lens. Directions are -1 for wide, 1 for narrow and 0 for neither."""

    factor: float  # relative to camera.hfov_deg
    is_confident: bool
    is_scale_confirmed: bool  # or else the keyframes were only assumed to be at the wide end
    has_feedback: bool  # the gimbal reports a position other than the wide end
    command: int
    end_stop: int  # the direction in which it can go no further
    is_settled: bool  # every command has become visible
    log_rate_per_s: float
    log_travel: float  # cumulative observed change; never corrected


class GimbalState(NamedTuple):
    """Published by the gimbal estimator after each frame."""

    axes: tuple[AxisState, AxisState]
    zoom: ZoomState
    lens: Lens
    widest_lens: Lens
    mounting: Mounting
    is_calibrated: bool
    is_connected: bool
    is_confident: bool  # of the pose
    uncertain_for_s: float
    is_position_known: bool  # so that the first position command causes no jump
    has_odometry: bool
    is_image_frozen: bool
    freeze_start_s: float  # when the rotation that a frozen image hides began

    @property
    def pose(self) -> Pose:
        return Pose(self.axes[0].pose_deg, self.axes[1].pose_deg)

    def compute_direction_deg(self, point_px: Pair) -> Pair:
        """The pose that would centre `point_px` of the latest frame."""
        offsets_deg = self.mounting.to_gimbal(*self.lens.to_angles(point_px))
        pan, tilt = (
            axis.pose_deg + (offset_deg - axis.pending_deg) / axis.image_deg_per_pose_deg
            for axis, offset_deg in zip(self.axes, offsets_deg, strict=True)
        )
        return pan, tilt
