"""Removes jitter from frame timestamps.

A camera exposes at a constant period, but its frames arrive a few milliseconds early or late. On a
fast subject that error exceeds the tracker's, and the motion predictor would amplify it.
"""

import math
import statistics
from collections import deque

from firmware_app.geometry import clamp

_WINDOW_FRAMES = 31
_MIN_GAIN = 0.05
_MAX_PERIOD_CHANGE = 0.35  # relative; a larger change of the median interval resets the filter
_MAX_JITTER = 0.29  # in periods; above it, timestamps pass through unfiltered


class TimestampFilter:
    """An alpha-beta filter of the frame clock's phase and period. It tolerates dropped frames."""

    def __init__(self) -> None:
        self._intervals_s: deque[float] = deque(maxlen=_WINDOW_FRAMES)
        self._input_s = -math.inf
        self._phase_s = -math.inf
        self._output_s = -math.inf
        self._period_s = math.inf
        self._frame_count = 0
        self._variance = 0.0

    def filter_timestamp(self, timestamp_s: float) -> float:
        """The result is strictly increasing, and within one period of `timestamp_s`."""
        interval_s = timestamp_s - self._input_s
        self._input_s = timestamp_s
        if 0 < interval_s < 1:
            self._intervals_s.append(interval_s)
            self._update_phase(timestamp_s, statistics.median(self._intervals_s))
        else:
            self._phase_s = timestamp_s
            self._frame_count = 0
        is_locked = self._frame_count > _WINDOW_FRAMES and self._variance < _MAX_JITTER**2
        self._output_s = max(self._phase_s if is_locked else timestamp_s, self._output_s + 1e-3)
        return self._output_s

    def _update_phase(self, timestamp_s: float, median_interval_s: float) -> None:
        max_change_s = _MAX_PERIOD_CHANGE * median_interval_s
        if abs(self._period_s - median_interval_s) > max_change_s or not self._frame_count:
            self._phase_s = timestamp_s
            self._period_s = median_interval_s
            self._frame_count = 1
            self._variance = 0.0
            return
        delay = (timestamp_s - self._phase_s) / self._period_s - 1  # in periods
        # The more jitter, the longer the delay before a dropped frame is inferred.
        margin = clamp(0.5 + math.sqrt(self._variance), 0.5, 0.9)
        error = delay if abs(delay) < margin else delay - round(delay)
        self._frame_count += 1
        gain = max(4 / (self._frame_count + 3), _MIN_GAIN)
        self._variance += (error**2 - self._variance) * max(1 / self._frame_count, 0.02)
        self._phase_s = timestamp_s - (1 - gain) * error * self._period_s
        self._period_s *= 1 + error * gain**2 / (2 - gain) / 2
