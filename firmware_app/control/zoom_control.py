"""Bang-bang zoom control. Directions are -1 for wide, 1 for narrow and 0 for stop."""

import math

from firmware_app.control.shot import Shot
from firmware_app.estimation.state import GimbalState, ZoomState
from firmware_app.geometry import Box

# Hysteresis thresholds, as logs of size ratios:
_START_ERROR = 0.17
_STOP_ERROR = 0.03
_PRESET_START_ERROR = 0.08

_MAX_SIDE_OFFSET = 0.7  # of the subject from the centre, in half widths of the image
_MIN_RATE_PER_S = 0.3  # of the log zoom factor
_ZOOM_OUT_AFTER_S = 2.5  # of pose uncertainty
_RELOCALIZE_TIMEOUT_S = 30.0
_MIN_CROSSING_S = 1.0  # zoom out until the subject would need this long to cross the view


def _select_direction(zoom: ZoomState, error: float, start_error: float, delay_s: float) -> int:
    """Stop early by the travel during `delay_s`, and restart only once the zoom has settled."""
    if zoom.command:
        pending = max(abs(zoom.log_rate_per_s), _MIN_RATE_PER_S) * delay_s
        return zoom.command * (error * zoom.command - pending > _STOP_ERROR)
    return int(math.copysign(1, error)) if abs(error) > start_error and zoom.is_settled else 0


def compute_max_zoom_in(shot: Shot, image_box: Box) -> float:
    """The log zoom factor that would leave the subject in view if the gimbal did not move.

    The gimbal may still be approaching the subject, or be at a travel limit.
    """
    x_px, y_px = shot.point_px
    centre_x_px, centre_y_px = image_box.centre
    max_offset = max(_MAX_SIDE_OFFSET, 0.5 + abs(shot.position[0] - 0.5))
    top_px = y_px - shot.top_offset_px if shot.headroom else centre_y_px
    ratios = abs(x_px / centre_x_px - 1) / max_offset, 1 - top_px / centre_y_px
    return max(-math.log(max(*ratios, 1e-3)), 0)


def compute_size_direction(
    zoom: ZoomState, size_error: float, views_per_s: float, delay_s: float
) -> int:
    """`size_error` is log(desired size / current size). `views_per_s` is the subject's speed."""
    error = min(size_error, -math.log(max(views_per_s * _MIN_CROSSING_S, 1e-3)))
    return _select_direction(zoom, error, _START_ERROR, delay_s)


def compute_factor_direction(zoom: ZoomState, factor: float, delay_s: float) -> int:
    """The direction towards the zoom `factor`. For 1 it drives to the lens's end stop."""
    if factor == 1:
        return -1
    return _select_direction(zoom, math.log(factor / zoom.factor), _PRESET_START_ERROR, delay_s)


class ZoomOutSequence:
    """Zooms to the wide end and back, to relocalize or to measure the zoom's scale.

    At the wide end the field of view is known, and overlaps the most keyframes.
    """

    def __init__(self) -> None:
        self._direction = 0
        self._start_log_travel = 0.0
        self._was_attempted = False

    def is_zooming_out(self, state: GimbalState) -> bool:
        return self._direction < 0 <= state.zoom.end_stop

    def update(self, state: GimbalState) -> int:
        """The zoom direction, or 0 if the sequence is not running."""
        zoom = state.zoom
        is_pose_lost = state.uncertain_for_s > _ZOOM_OUT_AFTER_S and state.has_odometry
        is_scale_unknown = zoom.has_feedback and not zoom.is_scale_confirmed
        if (is_pose_lost or is_scale_unknown) and not (self._was_attempted or self._direction):
            self._direction = -1
            self._start_log_travel = zoom.log_travel
        is_resolved = state.is_confident and zoom.is_scale_confirmed
        self._was_attempted = (self._was_attempted or bool(self._direction)) and not is_resolved
        may_return = state.is_confident or state.uncertain_for_s > _RELOCALIZE_TIMEOUT_S
        if self._direction < 0 and zoom.end_stop < 0 and may_return:
            self._direction = 1
        predicted = zoom.log_travel + max(zoom.log_rate_per_s, 0) * state.axes[0].model.delay_s
        has_returned = predicted > self._start_log_travel - _STOP_ERROR or zoom.end_stop > 0
        if self._direction > 0 and (has_returned or not state.has_odometry):
            self._direction = 0
        return self._direction
