"""Checks that the image moves as the gimbal is commanded, and inhibits motion when it does not."""

import math
from dataclasses import dataclass

import numpy as np

from firmware_app.estimation.odometry.ego_motion import MotionStep
from firmware_app.geometry import Floats, Pair

_AXIS_NAMES = ("pan", "tilt")
_MAX_DELAY_S = 0.8
_FRAMED_ERROR_DEG = 3.0
_INITIAL_BACKOFF_S = 2.0
_MAX_BACKOFF_S = 60.0
_MIN_DISTURBANCE_DEG_S = 2.0
_MAX_EXCLUSIVE_S = 2.0  # or an axis with only small moves would starve the other
_MIN_MOVEMENT_DEG = 0.5
_INITIAL_PROBE_DELAY_S = 10.0
_PROBE_DURATION_S = 0.25


@dataclass
class _DriveInterval:
    """An interval in which one axis is driven in one direction."""

    direction: int
    check_start_s: float
    last_driven_s: float
    was_disturbed: bool  # it was already moving without a command at the start
    min_error_deg: float = math.inf
    parallel_deg: float = 0.0
    orthogonal_deg: float = 0.0


class SafetyMonitor:
    """Detects a stalled, reversed or swapped axis, and schedules probes of a frozen image."""

    def __init__(self, is_calibrated: bool, has_moving_base: bool) -> None:
        self._is_calibrated = is_calibrated
        self._has_moving_base = has_moving_base
        self.errors_deg: Pair | None = None  # of the subject from its setpoint, if there is one
        self.fault: str | None = None
        self._is_confirmed = [False, False]  # each axis has moved in the commanded direction
        self._intervals: list[_DriveInterval | None] = [None, None]
        self._failure_counts = [0, 0]
        self._inhibited_until_s = -math.inf
        self._exclusive_since_s = -math.inf

        self._stall_deg, self._stall_s = (5.0, 0.7) if is_calibrated else (12.0, 2.0)
        # Since each axis last moved:
        self._expected_deg = np.zeros(2)
        self._observed_deg = np.zeros(2)
        self._moved_s = np.zeros(2)

        self._freeze_start_s = -math.inf
        self._probe_count = 0
        self._probe_s = math.inf

    @property
    def trusted_axes(self) -> list[bool]:
        """Whether each axis's movement may be used to identify its model."""
        return [is_confirmed and not self.fault for is_confirmed in self._is_confirmed]

    @property
    def _is_mapping_known(self) -> bool:
        """Whether the axes are known not to be swapped."""
        return self._is_calibrated or any(self._is_confirmed)

    def is_inhibited(self, now_s: float) -> bool:
        return now_s < self._inhibited_until_s

    def is_axis_allowed(self, axis: int, now_s: float, has_priority: bool) -> bool:
        """Until one axis is confirmed, only one moves at a time, so that a swap is detectable."""
        has_expired = self._intervals[axis] and now_s - self._exclusive_since_s > _MAX_EXCLUSIVE_S
        is_blocked = self._intervals[1 - axis] or (has_expired and not has_priority)
        return self._is_mapping_known or not is_blocked

    def clear_fault(self) -> None:
        self.fault = None
        self._failure_counts = [0, 0]
        self._inhibited_until_s = -math.inf

    def get_probe_direction(self, now_s: float, freeze_start_s: float) -> int:
        """While the image is frozen: the direction in which to pan now, or 0.

        A stuck gimbal in a still scene looks the same as a frozen camera, and only a move can tell
        them apart. Probes alternate and back off exponentially, so a dead camera causes no drift.
        """
        if freeze_start_s != self._freeze_start_s:
            self._freeze_start_s = freeze_start_s
            self._probe_count = 0
            self._probe_s = freeze_start_s + _INITIAL_PROBE_DELAY_S
        if now_s > self._probe_s + _PROBE_DURATION_S:
            self._probe_count += 1
            self._probe_s = now_s + _INITIAL_PROBE_DELAY_S * 2**self._probe_count
        return (-1) ** self._probe_count if now_s >= self._probe_s else 0

    def record_command(
        self, axis: int, now_s: float, speed_deg_s: float, disturbance_deg_s: float
    ) -> None:
        """Start, extend or end the axis's drive interval."""
        interval = self._intervals[axis]
        direction = (speed_deg_s > 0.3) - (speed_deg_s < -0.3)
        if interval and direction == interval.direction:
            interval.last_driven_s = now_s
        elif direction:
            self._exclusive_since_s = self._exclusive_since_s if interval else now_s
            # After a reversal the image still shows the previous direction, and a rotating base
            # at first looks like a wrong sign. Both need a delay before the check.
            is_disturbed = abs(disturbance_deg_s) > _MIN_DISTURBANCE_DEG_S
            delay_s = _MAX_DELAY_S if interval or self._is_confirmed[axis] or is_disturbed else 0.0
            self._intervals[axis] = _DriveInterval(direction, now_s + delay_s, now_s, is_disturbed)
        elif interval and now_s - interval.last_driven_s > _MAX_DELAY_S:
            self._intervals[axis] = None

    def check_motion(self, time_s: float, step: MotionStep) -> Floats | None:
        """Check one frame. On a stall, returns the expected rotation that did not happen."""
        self._check_directions(time_s, step.observed_deg)
        if step.observed_deg is None:
            return None
        stalled_deg = self._detect_stall(time_s, step.expected_deg, step.observed_deg)
        if not stalled_deg.any():
            return None
        axis = int(np.abs(stalled_deg).argmax())
        self._record_failure(axis, time_s, "does not move the picture", is_wiring=False)
        return stalled_deg

    def _is_exempt(self, axis: int) -> bool:
        """With the subject framed, an image that lags the command means that the base rotates."""
        is_framed = self.errors_deg is not None and abs(self.errors_deg[axis]) < _FRAMED_ERROR_DEG
        is_trusted = self._is_confirmed[axis] or self._is_calibrated
        return self._has_moving_base and is_framed and is_trusted

    def _detect_stall(self, time_s: float, expected_deg: Floats, observed_deg: Floats) -> Floats:
        is_exempt = np.array([self._is_exempt(axis) for axis in (0, 1)]) | self.is_inhibited(time_s)
        self._expected_deg += expected_deg
        self._observed_deg += observed_deg
        is_overdue = time_s - self._moved_s > self._stall_s
        is_stalled = (np.abs(self._expected_deg) > self._stall_deg) & is_overdue
        has_moved = (np.abs(self._observed_deg) > _MIN_MOVEMENT_DEG) | is_exempt
        stalled_deg: Floats = (self._expected_deg - self._observed_deg) * (is_stalled & ~has_moved)
        is_reset = has_moved | is_stalled.any()
        self._expected_deg[is_reset] = 0
        self._observed_deg[is_reset] = 0
        self._moved_s[np.abs(self._expected_deg) < _MIN_MOVEMENT_DEG] = time_s
        return stalled_deg

    def _check_directions(self, time_s: float, observed_deg: Floats | None) -> None:
        """From odometry or, without it, from a growing pointing error."""
        errors_deg = self.errors_deg
        is_framed = errors_deg and max(map(abs, errors_deg)) < _FRAMED_ERROR_DEG
        if is_framed and not self.is_inhibited(time_s):
            self.fault = None
        for axis, interval in enumerate(self._intervals):
            if interval is None or time_s < interval.check_start_s or self.is_inhibited(time_s):
                continue
            if observed_deg is not None:
                interval.parallel_deg += interval.direction * observed_deg[axis]
                interval.orthogonal_deg += observed_deg[1 - axis]
                self._check_interval(axis, interval, time_s)
            elif errors_deg and not self._is_confirmed[axis]:
                error_deg = abs(errors_deg[axis])
                interval.min_error_deg = min(interval.min_error_deg, error_deg)
                is_overdue = time_s - interval.check_start_s > _MAX_DELAY_S
                if is_overdue and error_deg > interval.min_error_deg + 15:
                    self._record_failure(axis, time_s, "seems to rotate away from the subject")

    def _check_interval(self, axis: int, interval: _DriveInterval, time_s: float) -> None:
        orthogonal_deg = 0.0 if self._is_mapping_known else abs(interval.orthogonal_deg)
        is_exempt = self._is_exempt(axis)
        is_confirmed = self._is_confirmed[axis]
        if interval.parallel_deg > max(1.0, 2 * orthogonal_deg):
            self._is_confirmed[axis] = True
            self._failure_counts[axis] = 0
            self.fault = self.fault if any(self._failure_counts) else None
        elif orthogonal_deg > max(2.5, 2 * abs(interval.parallel_deg)):
            self._record_failure(axis, time_s, "moves the image along the other axis")
        elif not is_exempt and interval.parallel_deg < (-6 if is_confirmed else -2):
            if interval.was_disturbed and is_confirmed:
                self._record_failure(axis, time_s, "moves without a command", is_wiring=False)
            else:
                self._record_failure(axis, time_s, "turns the wrong way")
        elif not is_exempt:
            return
        interval.parallel_deg = 0.0
        interval.orthogonal_deg = 0.0

    def _record_failure(
        self, axis: int, time_s: float, symptom: str, is_wiring: bool = True
    ) -> None:
        """Inhibit motion with exponential backoff, or indefinitely for repeated wiring faults."""
        self._failure_counts[axis] += 1
        count = self._failure_counts[axis]
        self._intervals = [None, None]
        is_final = is_wiring and count > self._is_calibrated + self._is_confirmed[axis]
        backoff_s = min(_INITIAL_BACKOFF_S * 2.0 ** min(count - 1, 10), _MAX_BACKOFF_S)
        self._inhibited_until_s = math.inf if is_final else time_s + backoff_s
        advice = (
            "Run `followcam calibrate`"
            if is_wiring
            else "Check its power, its cable, its settings and its travel limits"
        )
        self.fault = f"The head was stopped because {_AXIS_NAMES[axis]} {symptom}. {advice}."
