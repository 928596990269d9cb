"""Smooths the motion of one coordinate of the crop."""

import math

from firmware_app.geometry import Pair, clamp

APPROACH_LAG_RATIO = 2.7  # feedback time constant over the lag; a smaller one overshoots
_MIN_SPEED_PER_S = 0.02  # in units
_MAX_GOAL_SPEED_PER_S = 4.0  # in units
_DIRECTION_TIMEOUT_S = 0.4


def _compute_smoothing_factor(dt_s: float, lag_s: float) -> float:
    """The weight of a new sample in a first-order low-pass filter with time constant `lag_s`."""
    return -math.expm1(-dt_s / lag_s) if lag_s else 1.0


class CropAxisFilter:
    """Follows a goal by speed feed-forward and proportional feedback, through two low-pass stages.

    It starts to move when the goal leaves the dead zone, and does not reverse inside it. Speed
    limits and the dead zone are multiples of `unit`, which for x and y is the crop's size.
    """

    def __init__(self, position: float, max_speed_per_s: float) -> None:
        """`max_speed_per_s` limits only the feedback term."""
        self.position = position
        self._max_speed_per_s = max_speed_per_s
        self._goal: float | None = None
        self._goal_speed = 0.0
        self._first_stage_speed = 0.0
        self._speed = 0.0
        self._direction = 0.0
        self._idle_s = 0.0

    def reset_goal(self) -> None:
        """Discard the goal's speed, because the next goal is unrelated to the previous one."""
        self._goal = None
        self._goal_speed = 0.0

    def apply_transform(self, scale: float, shift: float) -> None:
        """Move the position and the goal with the image's background."""
        self.position = scale * self.position + shift
        self._goal = None if self._goal is None else scale * self._goal + shift

    def update(
        self, goal: float, dt_s: float, limits: Pair, unit: float, dead_zone: float, lag_s: float
    ) -> None:
        """Advance `position` towards `goal` by one step of `dt_s`, within `limits`."""
        goal = clamp(goal, *limits)
        speed = 0.0 if self._goal is None else (goal - self._goal) / dt_s
        speed = clamp(speed, -_MAX_GOAL_SPEED_PER_S * unit, _MAX_GOAL_SPEED_PER_S * unit)
        self._goal_speed += _compute_smoothing_factor(dt_s, lag_s) * (speed - self._goal_speed)
        self._goal = goal
        error = goal - self.position
        if abs(error) > dead_zone * unit:
            self._direction = math.copysign(1, error)
            self._idle_s = 0.0
        approach_s = max(APPROACH_LAG_RATIO * lag_s, dt_s)
        feedback = (error - self._goal_speed * dt_s) / approach_s
        max_feedback = self._max_speed_per_s * unit
        desired = self._goal_speed + clamp(feedback, -max_feedback, max_feedback)
        desired = clamp(desired, *((limit - self.position) / approach_s for limit in limits))
        if dead_zone and desired * self._direction < _MIN_SPEED_PER_S * unit:
            desired = 0.0
            self._idle_s += dt_s
            self._direction *= self._idle_s < _DIRECTION_TIMEOUT_S
        factor = _compute_smoothing_factor(dt_s, lag_s / 2)
        self._first_stage_speed += factor * (desired - self._first_stage_speed)
        self._speed += factor * (self._first_stage_speed - self._speed)
        self.position = clamp(self.position + self._speed * dt_s, *limits)
