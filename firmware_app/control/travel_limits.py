"""Keeps one axis inside its travel limits."""

import math

from firmware_app.estimation.state import AxisState
from firmware_app.geometry import Pair, clamp
from firmware_app.gimbal.protocol_session import COMMAND_TTL_S

_OVERTRAVEL_TOLERANCE_DEG = 1.5
_RETURN_DEG_S = 25.0
_UNCONFIRMED_RETURN_DEG_S = 6.0


def compute_speed_limits(
    axis: AxisState, limits_deg: Pair, braking_deg_s2: float, margin_deg: float
) -> Pair:
    """The range of speeds, in deg/s, from which it can stop `margin_deg` inside its limits."""
    scale = axis.image_deg_per_pose_deg
    pose_deg = axis.pose_deg
    disturbance_deg_s = 0.0 if axis.has_moving_base else axis.disturbance_deg_s
    coasting_deg = axis.speed_deg_s * (axis.model.lag_s + 0.05)
    if disturbance_deg_s * axis.speed_deg_s > 0:  # it is faster than its model
        coasting_deg += disturbance_deg_s * (axis.model.delay_s + axis.model.lag_s)
    low, high = axis.narrow_limits(limits_deg)
    below_deg = max((pose_deg - low) * scale + coasting_deg - margin_deg, 0.0)
    above_deg = max((high - pose_deg) * scale - coasting_deg - margin_deg, 0.0)
    # If the frames cease, a speed-driven axis runs until its command expires.
    gain_per_s = 1 / (COMMAND_TTL_S + 0.15) if axis.model.codes else 3
    backward, forward = (
        min(gain_per_s * deg, math.sqrt(braking_deg_s2 * deg)) for deg in (below_deg, above_deg)
    )
    return -backward, forward


def compute_return_speed(axis: AxisState, limits_deg: Pair) -> float:
    """The speed, in deg/s, that returns an axis to its limits; 0 if it is inside them."""
    pose_deg = axis.pose_deg
    overtravel_deg = pose_deg - clamp(pose_deg, *limits_deg)
    is_outside = abs(overtravel_deg) > _OVERTRAVEL_TOLERANCE_DEG and limits_deg[0] < limits_deg[1]
    # Feedback of unknown scale may only appear to be outside. A slow move identifies the scale.
    max_deg_s = _UNCONFIRMED_RETURN_DEG_S if axis.is_zero_unconfirmed else _RETURN_DEG_S
    return clamp(-2 * overtravel_deg, -max_deg_s, max_deg_s) if is_outside else 0.0
