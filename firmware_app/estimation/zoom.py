"""Estimates the zoom factor relative to `camera.hfov_deg`, from a zoom lens or from a crop.

Directions are -1 for wide, 1 for narrow and 0 for neither. Rates are of the factor's logarithm.
"""

import math
from collections import deque

import numpy as np
from pydantic import Field

from firmware_app.estimation.lens import Rotation
from firmware_app.estimation.stored_model import StoredModel
from firmware_app.geometry import Floats, Pair

SIGNIFICANT_ZOOM_RATIO = 1.4  # a gimbal is never this much faster than when it was calibrated
SCALE_TOLERANCE = 0.08  # a smaller relative error does not justify new keyframes
_MAX_LATENCY_S = 1.0
_MAX_TRAVEL_S = 12.0
_MOVING_PER_S = 0.03
_MIN_UNCOMMANDED_PER_S = 0.1
_RETRY_S = 5.0
_WINDOW_DEG = 0.6
_WINDOW_S = 0.12
_FINE_DEG = 12.0
_READING_BINS = 50


class ZoomFit(StoredModel):
    """What has been measured of the lens, as it is stored."""

    is_confirmed: bool = False  # otherwise the keyframes were only assumed to be at the wide end
    lookup_table: dict[int, Pair] = Field(default={})  # by bin: a reading, and its factor


class ZoomEstimator:
    """Integrates the scale change of odometry, and detects the lens's end stops.

    Absolute measurements return the ratio by which the caller must multiply `factor`.
    """

    def __init__(self, factor: float, fit: ZoomFit) -> None:
        self.factor = factor
        self.fit = fit.model_copy(deep=True)
        self.is_confident = False  # enough for control
        self.command = 0
        self.was_commanded = False  # recently enough to affect the latest frame
        self.end_stop = 0  # the direction in which it can go no further
        self.log_rate_per_s = 0.0
        self.log_travel = 0.0
        self.step_ratio = 1.0  # of the latest frame's factor to the previous frame's
        self.reading: float | None = None  # the gimbal's feedback, once it has been repeated
        self._last_reading: float | None = None
        self._commanded_s = -math.inf
        self._command_changed_s = -math.inf
        self._moved_s = -math.inf
        self._end_stop_s = -math.inf
        self._scale_estimator: _ScaleEstimator | None = _ScaleEstimator()
        self._command_changes = deque[tuple[float, int]](maxlen=8)  # time_s, direction
        self._visible_command = 0  # in effect in the latest frame
        self._log_speed_per_s = 0.0  # of the lens, once it has been observed to move

    @property
    def is_measuring(self) -> bool:
        return self._scale_estimator is not None

    @property
    def is_moving(self) -> bool:
        return abs(self.log_rate_per_s) > _MOVING_PER_S

    @property
    def is_settled(self) -> bool:
        """Whether every command has become visible."""
        is_coasting = self.was_commanded and self.is_moving
        return not (self.command or self._visible_command or is_coasting)

    @property
    def reports_wide_end(self) -> bool:
        """Whether both the confirmed and the latest reading are zero."""
        return self.reading == self._last_reading == 0

    @property
    def reported_factor(self) -> float | None:
        """The reading's factor by log-linear interpolation, or None beyond the measured range."""
        readings, factors = np.array([(0, 1), *sorted(self.fit.lookup_table.values())]).T
        if self.reading is None or self.reading > readings[-1] + 0.5 / _READING_BINS:
            return None
        return math.exp(np.interp(self.reading, readings, np.log(factors)))

    def record_command(self, now_s: float, direction: int) -> None:
        """Set `command` to `direction`, or to 0 if the lens is at that end stop."""
        is_narrow_at_wide_end = self.end_stop < 0 and self.factor > SIGNIFICANT_ZOOM_RATIO
        if is_narrow_at_wide_end and now_s - self._end_stop_s > _RETRY_S:
            self.end_stop = 0  # the commands may only have been lost
        direction = 0 if direction == self.end_stop else direction
        if direction != self.command:
            self._command_changed_s = now_s
            self._moved_s = now_s
            self._command_changes.append((now_s, direction))
        self.command = direction
        if direction:
            self._commanded_s = now_s

    def predict_log_rate(self, commanded_s: float) -> float:
        """The rate in a frame that shows the commands sent before `commanded_s`."""
        changes = reversed(self._command_changes)
        direction = next((command for time_s, command in changes if time_s < commanded_s), 0)
        self._visible_command = 0 if direction == self.end_stop else direction
        return self._visible_command * self._log_speed_per_s

    def invalidate(self) -> None:
        self.is_confident = False
        self._scale_estimator = self._scale_estimator or _ScaleEstimator()

    def confirm_scale(self) -> None:
        self.is_confident = True
        self.fit.is_confirmed = True
        self._scale_estimator = None

    def observe_step(
        self, time_s: float, step_s: float, rotation: Rotation | None, has_moving_base: bool
    ) -> bool:
        """Integrate one frame. Returns whether the lens has just reached its wide end."""
        self.was_commanded = time_s - self._commanded_s < _MAX_LATENCY_S
        self.step_ratio = 1.0
        if rotation:
            change = math.log(rotation.zoom)
            self.log_rate_per_s += min(step_s / 0.2, 1) * (change / step_s - self.log_rate_per_s)
            # A fast uncommanded change is a remote control, unless the base may be translating.
            is_fast = abs(self.log_rate_per_s) > _MIN_UNCOMMANDED_PER_S
            if self.was_commanded or (is_fast and not has_moving_base):
                self._apply_log_change(change)
                if self.is_moving:
                    self._moved_s = time_s
                    self.end_stop = 0
            if (speed_per_s := self._visible_command * change / step_s) > _MIN_UNCOMMANDED_PER_S:
                gain = 0.2 if self._log_speed_per_s else 1
                self._log_speed_per_s += gain * (speed_per_s - self._log_speed_per_s)
        elif self.command or self._visible_command:  # dead reckoning, no wider than a factor of 1
            change = self._visible_command * self._log_speed_per_s * step_s
            self._apply_log_change(max(change, min(-math.log(self.factor), 0)))
            self._moved_s = min(time_s, self._command_changed_s + _MAX_TRAVEL_S)
            if self.command not in (0, self.end_stop):
                self.end_stop = 0
                self.invalidate()
        if self.command not in (0, self.end_stop) and time_s - self._moved_s > _MAX_LATENCY_S:
            self.end_stop = self.command
            self._end_stop_s = time_s
            return self.command < 0
        return False

    def _apply_log_change(self, change: float) -> None:
        self.step_ratio = math.exp(change)
        self.log_travel += change
        self.factor *= self.step_ratio

    def measure_scale(
        self, step_s: float, expected_deg: Floats, observed_deg: Floats
    ) -> float | None:
        """The ratio of observed to calibrated rotation, which is the error of `factor`.

        A coarse measurement restores confidence, and a fine one then confirms the scale.
        """
        estimator = self._scale_estimator
        min_deg = _FINE_DEG if self.is_confident else 0
        ratio = estimator and estimator.add_step(step_s, expected_deg, observed_deg, min_deg)
        if not ratio:
            return None
        ratio = max(ratio, 1 / self.factor)
        if self.is_confident:
            self.confirm_scale()
            return ratio
        self.is_confident = True
        if 1 / SIGNIFICANT_ZOOM_RATIO < ratio < SIGNIFICANT_ZOOM_RATIO:
            if self.fit.is_confirmed or self.factor < SIGNIFICANT_ZOOM_RATIO:
                self.confirm_scale()
            return None
        self._scale_estimator = _ScaleEstimator()
        return ratio

    def handle_feedback(self, reading: float, is_factor_reliable: bool) -> float | None:
        """Add a repeated reading to the lookup table, or else return the ratio that it implies."""
        is_repeat = reading == self._last_reading
        self._last_reading = reading
        if not is_repeat:
            return None
        is_new = reading != self.reading
        self.reading = reading
        if reading and is_factor_reliable and self.fit.is_confirmed:
            self.fit.lookup_table[round(reading * _READING_BINS)] = reading, self.factor
            return None
        factor = self.reported_factor
        return factor / self.factor if is_new and factor else None


class _ScaleEstimator:
    """The ratio of observed to expected rotation, over windows that agree with the previous one."""

    def __init__(self) -> None:
        self._last_ratio = math.inf
        self._consistent_deg = np.zeros(2)  # expected, observed
        self._start_window()

    def _start_window(self) -> None:
        self._expected_deg = np.zeros(2)
        self._observed_deg = np.zeros(2)
        self._duration_s = 0.0

    def add_step(
        self, step_s: float, expected_deg: Floats, observed_deg: Floats, min_deg: float
    ) -> float | None:
        """The ratio, at the end of a window, once it rests on over `min_deg` of rotation."""
        if not expected_deg.any():
            return None
        self._expected_deg += expected_deg
        self._observed_deg += observed_deg
        self._duration_s += step_s
        norm_deg = math.hypot(*self._expected_deg)
        if norm_deg < _WINDOW_DEG or self._duration_s < _WINDOW_S:
            return None
        projected_deg = float(self._observed_deg @ self._expected_deg) / norm_deg
        ratio = projected_deg / norm_deg
        if ratio > 0.1 and abs(ratio - self._last_ratio) < 0.2 * ratio:
            self._consistent_deg += norm_deg, projected_deg
        self._last_ratio = ratio
        self._start_window()
        total_deg, total_projected_deg = self._consistent_deg
        return float(total_projected_deg / total_deg) if total_deg > min_deg else None
