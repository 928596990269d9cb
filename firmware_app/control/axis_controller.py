"""The control law of one gimbal axis.

It feeds the subject's predicted speed forward, adds proportional feedback on the error from a Smith
predictor, and limits the result in travel, speed, acceleration and jerk.
"""

import math
from typing import NamedTuple

import numpy as np

from firmware_app.control.dead_band import DeadBandFilter
from firmware_app.control.subject_filter import HISTORY_S, SubjectAngleFilter
from firmware_app.control.travel_limits import compute_return_speed, compute_speed_limits
from firmware_app.estimation.axis_model import AxisModel
from firmware_app.estimation.state import AxisState
from firmware_app.geometry import Pair, clamp

_SMOOTHER_RAD_S = 4.0  # natural frequency
_SMOOTHER_MAX_DEG_S = 30.0
_FOLLOW_TIMEOUT_S = 0.5  # after a longer interruption, the whole error goes to the smoother
_MAX_ERROR_VIEWS = 0.15  # any error beyond this goes to the smoother
_MOVING_DEG_S = 3.0  # subject speed at which backlash compensation saturates
_COAST_DEG_S = 6.0  # times `coast_s`: the maximum travel past the subject's last angle


class ControlGains(NamedTuple):
    """The gains and motion limits of one axis."""

    gain_per_s: float  # proportional
    measurement_weight: float  # of small, fast box movements; 1 / the predictor's regularization
    feed_forward: float
    lag_boost: float  # factor by which overdriving shortens a speed-driven motor's lag
    speed_deg_s: float
    acceleration_deg_s2: float
    jerk_deg_s3: float

    @classmethod
    def from_tightness(cls, tightness: float, max_speed_deg_s: float) -> "ControlGains":
        """Interpolate geometrically between smooth gains, at 0, and tight ones, at 1."""
        ranges = (2, 25), (3, 3000), (1, 2.4), (80, 1800), (600, 100_000)
        gain, weight, boost, *limits = (low * (high / low) ** tightness for low, high in ranges)
        return cls(gain, weight, 1.0, boost, max_speed_deg_s, *limits)

    def limit_for_uncalibrated(self, is_model_unknown: bool) -> "ControlGains":
        """Cap the gains, and more so if the axis model is still the default."""
        limits = (1.2, 1.0, 0.75, 1, 40, 150) if is_model_unknown else (3.0, 10.0, 1.0, 1, 45, 300)
        return ControlGains(*map(min, self, (*limits, math.inf)))

    def limit_speed(self, speed_deg_s: float) -> "ControlGains":
        return self._replace(speed_deg_s=min(self.speed_deg_s, speed_deg_s))


class ErrorSmoother:
    """A setpoint offset that decays to 0, critically damped and speed-limited."""

    def __init__(self) -> None:
        self.offset_deg = 0.0
        self.speed_deg_s = 0.0

    def update(self, dt_s: float) -> float:
        """Integrate over `dt_s` by semi-implicit Euler steps, and return the mean speed."""
        start_deg = self.offset_deg
        for _ in range(count := math.ceil(dt_s / 0.02)):
            desired = -self.offset_deg * _SMOOTHER_RAD_S / 2
            desired = clamp(desired, -_SMOOTHER_MAX_DEG_S, _SMOOTHER_MAX_DEG_S)
            self.speed_deg_s += (desired - self.speed_deg_s) * 2 * _SMOOTHER_RAD_S * dt_s / count
            self.offset_deg += self.speed_deg_s * dt_s / count
        return (self.offset_deg - start_deg) / dt_s


def _predict_angle_deg(axis: AxisState) -> float:
    """The image's cumulative rotation once every command has taken effect: a Smith predictor."""
    return axis.observed_deg + axis.base_speed_deg_s * axis.model.delay_s + axis.pending_deg


def _get_min_speed_deg_s(model: AxisModel) -> float:
    return float(model.compute_demand(np.array(1))) if model.codes else 0.0


def _compute_feedback(
    model: AxisModel, error_deg: float, lag_s: float, gains: ControlGains
) -> float:
    """A speed proportional to the error, limited for stability and by the braking distance."""
    braking_deg_s2 = 0.5 * min(gains.acceleration_deg_s2, model.acceleration_deg_s2)
    gain = min(gains.gain_per_s, (0.5 if model.codes else 0.8) / lag_s)
    speed = min(gain * abs(error_deg), math.sqrt(2 * braking_deg_s2 * abs(error_deg)))
    return math.copysign(speed, error_deg)


class AxisController:
    """Computes one axis's desired speed in each mode, and the command that produces it.

    Speeds are in image degrees a second. `period_s` is the interval between commands.
    """

    def __init__(self, limits_deg: Pair, step_deg: float, gains: ControlGains) -> None:
        """`step_deg` is the protocol's position resolution."""
        self.limits_deg = limits_deg
        self._step_deg = step_deg
        self.subject = SubjectAngleFilter(1 / gains.measurement_weight)
        self._dead_band = DeadBandFilter()
        self.is_resting = True  # until the subject leaves the dead zone
        self.commanded_deg_s = 0.0
        self._acceleration_deg_s2 = 0.0
        self._smoother = ErrorSmoother()
        self._last_follow_s = -math.inf
        self._has_arrived = False
        self._direction = 0.0
        self._dead_zone_deg = 0.0

    def _compute_resolution_deg(self, model: AxisModel) -> float:
        """The smallest error that a move can be relied on to reduce."""
        step_deg = _get_min_speed_deg_s(model) * 0.08 if model.codes else self._step_deg
        return 0.6 * step_deg + 0.3 * (model.backlash_deg + model.dead_band_deg) + 0.1

    def reset_subject(self) -> None:
        self.subject.reset()
        self._dead_band.reset()

    def apply_dead_band(
        self, axis: AxisState, error_deg: float, band_deg: Pair, dt_s: float
    ) -> float:
        """The error of a goal that is held while the subject moves within `band_deg` of it."""
        camera_deg = axis.observed_deg
        return self._dead_band.update(camera_deg + error_deg, band_deg, dt_s) - camera_deg

    def observe_error(
        self, axis: AxisState, time_s: float, error_deg: float, dead_zone: float
    ) -> None:
        """Record one frame's error, and update `is_resting`. `dead_zone` is a fraction of FOV."""
        fov_deg = axis.fov_deg
        camera_deg = axis.observed_deg
        horizon_s = round(axis.model.delay_s + axis.model.lag_s / 2, 2)
        jump_deg = self.subject.observe_angle(time_s, camera_deg + error_deg, fov_deg, horizon_s)
        if math.isinf(jump_deg):
            self._last_follow_s = -math.inf
        else:
            self._smoother.offset_deg += jump_deg
        history = self.subject.history
        resolution_deg = self._compute_resolution_deg(axis.model)
        zone_deg = max(dead_zone * fov_deg, 1.5 * resolution_deg)
        self._dead_zone_deg = 0.0 if axis.has_moving_base else dead_zone * fov_deg
        if self.is_resting:
            self._direction = 0.0
            # Three frames, so that one outlier does not start a move.
            latest = [history[-i][1] for i in (1, 2, 3)] if len(history) > 2 else [camera_deg]
            if min(abs(deg - camera_deg) for deg in latest) > zone_deg:
                self.is_resting = False
                self._last_follow_s = -math.inf
        elif time_s - history[0][0] >= HISTORY_S and abs(axis.speed_deg_s) < 1 + 2 * zone_deg:
            angles = [deg for _, deg in history]
            stop_deg = _predict_angle_deg(axis) + axis.speed_deg_s * axis.model.lag_s
            offset_deg = abs((max(angles) + min(angles)) / 2 - stop_deg)
            range_deg = max(angles) - min(angles)
            is_centred = offset_deg < max(0.3 * zone_deg, resolution_deg)
            self.is_resting = is_centred and offset_deg + range_deg / 2 < 0.9 * zone_deg

    def compute_follow_speed(
        self, axis: AxisState, now_s: float, period_s: float, gains: ControlGains
    ) -> float:
        """The speed that intercepts the subject's predicted angle."""
        if self.is_resting or not self.subject.history:
            return 0.0
        model = axis.model
        smoother = self._smoother
        camera_deg = _predict_angle_deg(axis)
        if now_s - self._last_follow_s > _FOLLOW_TIMEOUT_S:
            smoother.offset_deg = self.subject.history[-1][1] - camera_deg
            smoother.speed_deg_s = 0.0
        self._last_follow_s = now_s
        # The acceleration term compensates the motor lag that `lag_boost` leaves.
        lag_s = period_s / 2 + (model.lag_s / gains.lag_boost if model.codes else 0)
        horizon_s = model.delay_s * gains.feed_forward
        angle, speed, acceleration = self.subject.predict_motion(now_s + horizon_s)
        error_deg = angle - smoother.offset_deg - camera_deg
        max_error_deg = _MAX_ERROR_VIEWS * axis.fov_deg
        smoother.offset_deg += error_deg - clamp(error_deg, -max_error_deg, max_error_deg)
        error_deg = clamp(error_deg, -max_error_deg, max_error_deg)
        # While the subject moves, preload the backlash in its direction.
        preload_deg = 0.5 * model.backlash_deg * math.tanh(speed / _MOVING_DEG_S)
        error_deg += preload_deg - axis.backlash_offset_deg * min(abs(speed) / _MOVING_DEG_S, 1)
        open_loop = speed + 1.4 * acceleration * lag_s - axis.base_speed_deg_s
        open_loop -= smoother.update(period_s)
        desired = open_loop * gains.feed_forward + _compute_feedback(model, error_deg, lag_s, gains)
        if self._dead_zone_deg:
            return self._suppress_reversal(desired, angle - camera_deg, camera_deg)
        return desired

    def _suppress_reversal(
        self, desired_deg_s: float, error_deg: float, camera_deg: float
    ) -> float:
        """Move in one direction only, until the error leaves the dead zone on the other side."""
        self._direction = self._direction or math.copysign(1, error_deg)
        if error_deg * self._direction < -self._dead_zone_deg:
            self._direction = -self._direction
            self._last_follow_s = -math.inf
            return 0.0
        # Otherwise the rectified noise of a stationary subject would make the axis creep.
        previous_deg, latest_deg = self.subject.recent_endpoints_deg
        has_stopped = (latest_deg - previous_deg) * self._direction < 0.2 * self._dead_zone_deg
        has_arrived = has_stopped and (latest_deg - camera_deg) * self._direction < 0
        return desired_deg_s * (desired_deg_s * self._direction > 0 and not has_arrived)

    def compute_coast_speed(
        self, axis: AxisState, coast_s: float, period_s: float, gains: ControlGains
    ) -> float:
        """The lost subject's last speed, braking to a stop a bounded distance past its angle."""
        if self.is_resting or not self.subject.history:
            return 0.0
        model = axis.model
        angle_deg, speed_deg_s = self.subject.estimate_last_motion()
        direction = math.copysign(1, speed_deg_s)
        overrun_deg = min(abs(speed_deg_s) * (coast_s + model.delay_s), _COAST_DEG_S * coast_s)
        remaining_deg = max(overrun_deg + direction * (angle_deg - _predict_angle_deg(axis)), 0)
        max_deg_s = _compute_feedback(model, remaining_deg, 2 * model.lag_s + period_s, gains)
        return direction * min(abs(speed_deg_s), max_deg_s)

    def compute_approach_speed(
        self, axis: AxisState, pose_deg: float, period_s: float, gains: ControlGains
    ) -> float:
        """The speed towards the fixed `pose_deg`, or 0 on arrival, with hysteresis."""
        model = axis.model
        tolerance = self._compute_resolution_deg(model)
        low, high = axis.narrow_limits(self.limits_deg)
        inset_deg = min(1.5 * tolerance, (high - low) / 2)  # a goal at a limit is unreachable
        goal_deg = clamp(pose_deg, low + inset_deg, high - inset_deg)
        error_deg = (goal_deg - axis.pose_deg) * axis.image_deg_per_pose_deg
        self._has_arrived = abs(error_deg) < tolerance + self._has_arrived * (tolerance + 0.2)
        if self._has_arrived:
            return 0.0
        speed_deg_s = _compute_feedback(model, error_deg, 2 * model.lag_s + period_s, gains)
        return math.copysign(max(abs(speed_deg_s), _get_min_speed_deg_s(model)), error_deg)

    def apply_return_speed(self, axis: AxisState, desired_deg_s: float) -> float:
        """Outside the travel limits, override any speed that returns to them too slowly."""
        return_deg_s = compute_return_speed(axis, self.limits_deg)
        return return_deg_s if desired_deg_s * return_deg_s < return_deg_s**2 else desired_deg_s

    def compute_command(
        self, axis: AxisState, desired_deg_s: float, period_s: float, gains: ControlGains
    ) -> float:
        """A speed code or a position, within the limits of travel, speed, acceleration and jerk."""
        model = axis.model
        max_speed = min(gains.speed_deg_s, axis.max_speed_deg_s)
        braking_deg_s2 = min(gains.acceleration_deg_s2, model.acceleration_deg_s2)
        margin_deg = self._compute_resolution_deg(model)
        low, high = compute_speed_limits(axis, self.limits_deg, braking_deg_s2, margin_deg)
        low = max(low, -max_speed)
        high = min(high, max_speed)
        speed_error = clamp(desired_deg_s, low, high) - self.commanded_deg_s
        limit = min(gains.acceleration_deg_s2, math.sqrt(2 * gains.jerk_deg_s3 * abs(speed_error)))
        acceleration = clamp(speed_error / period_s, -limit, limit)
        previous = self._acceleration_deg_s2
        max_change = gains.jerk_deg_s3 * period_s
        self._acceleration_deg_s2 = clamp(
            acceleration, previous - max_change, previous + max_change
        )
        speed = clamp(self.commanded_deg_s + self._acceleration_deg_s2 * period_s, low, high)
        speed = speed if desired_deg_s or abs(speed) >= 0.05 else 0.0
        self.commanded_deg_s = speed
        if not model.codes:
            return self._compute_position(axis, speed, period_s)
        if desired_deg_s:
            boost = min(gains.lag_boost, 1 / -math.expm1(-period_s / model.lag_s))
            speed = clamp(axis.speed_deg_s + boost * (speed - axis.speed_deg_s), low, high)
        return model.find_code(speed)

    def _compute_position(self, axis: AxisState, speed_deg_s: float, period_s: float) -> float:
        """A goal just ahead of the shaft, so that it stops within a step if the commands cease."""
        model = axis.model
        if not speed_deg_s:
            return axis.command
        advance_deg = speed_deg_s * period_s / -math.expm1(-period_s / model.lag_s)
        advance_deg += math.copysign(model.dead_band_deg, speed_deg_s)
        goal = axis.servo_deg + advance_deg / model.gain
        goal = round(goal / self._step_deg) * self._step_deg if self._step_deg else goal
        # An axis that started beyond a limit returns gradually, with no jump to the limit.
        low, high = self.limits_deg
        return clamp(goal, min(low, axis.command), max(high, axis.command))

    def stop(self) -> None:
        self.commanded_deg_s = 0.0
        self._acceleration_deg_s2 = 0.0
