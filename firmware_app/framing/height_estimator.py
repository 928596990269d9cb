"""Robust estimates of a subject's size, which gestures, occlusion and box noise do not change."""

import math
from collections import deque

from firmware_app.geometry import Box

_TYPICAL_WIDTH_RATIO = 0.38  # a body's width over its full height
_WIDTH_TOLERANCE = 1.3  # the factor by which posture changes that ratio, in each direction
_MIN_FULL_BODY_ASPECT = 1.7  # a box's height over its width
_MIN_FULL_BODY_FRACTION = 0.85  # of the estimate; a sudden larger decrease is an occlusion
_EDGE_MARGIN = 0.04  # as a fraction of the image
HEIGHT_WINDOW_S = 0.4  # a longer one lags behind a person who walks towards the camera
_WIDTH_WINDOW_S = 4.0  # longer than most gestures
_MAX_AVERAGING_S = 30.0
_HEIGHT_LAG_S = 0.1


def is_full_body(body: Box, image_box: Box) -> bool:
    """Whether `body` has a standing person's aspect ratio, and is not truncated vertically."""
    _, y, _, h = body.to_relative(image_box)
    is_inside = y > _EDGE_MARGIN and y + h < 1 - _EDGE_MARGIN
    return is_inside and body.h > _MIN_FULL_BODY_ASPECT * body.w


class SlidingWindow:
    """The quantiles of the samples in the latest `duration_s`."""

    def __init__(self, duration_s: float) -> None:
        self._duration_s = duration_s
        self._time_s = 0.0
        self._times_s = deque[float]()
        self._samples = deque[float]()

    def add_sample(self, sample: float, dt_s: float) -> None:
        self._time_s += dt_s
        self._times_s.append(self._time_s)
        self._samples.append(sample)
        while self._times_s[0] < self._time_s - self._duration_s:
            self._times_s.popleft()
            self._samples.popleft()

    def compute_quantile(self, fraction: float) -> float:
        return sorted(self._samples)[round(fraction * (len(self._samples) - 1))]


class _RunningMean:
    """The mean of all samples, with exponential forgetting after `_MAX_AVERAGING_S`."""

    def __init__(self, default: float) -> None:
        self.value = default
        self.duration_s = 0.0

    def add_sample(self, sample: float, dt_s: float) -> None:
        self.duration_s = min(self.duration_s + dt_s, _MAX_AVERAGING_S)
        self.value += (sample - self.value) * dt_s / self.duration_s


class HeightEstimator:
    """Estimates a person's full height from boxes that may be occluded or truncated.

    A box on the full body measures the height. A partial one, as behind a lectern or in a waist
    shot, only bounds it by its width, and the estimate is retained while it is within the bounds.
    Until the full body is seen, the estimate is the mean of what a typical build would imply.
    """

    def __init__(self) -> None:
        self._heights_px = SlidingWindow(HEIGHT_WINDOW_S)  # all lengths are at a zoom of 1
        self._widths_px = SlidingWindow(_WIDTH_WINDOW_S)
        self._full_body_flags = SlidingWindow(HEIGHT_WINDOW_S)
        self._width_ratio = _RunningMean(_TYPICAL_WIDTH_RATIO)
        self._implied_px = _RunningMean(0.0)
        self._estimate_px = 0.0

    def update(self, body: Box, image_box: Box, zoom: float, dt_s: float) -> float:
        """The height in pixels of the image, whose cumulative zoom factor is `zoom`."""
        x, _, w, _ = body.to_relative(image_box)
        self._full_body_flags.add_sample(is_full_body(body, image_box), dt_s)
        self._heights_px.add_sample(body.h / zoom, dt_s)
        if not self._estimate_px or min(x, 1 - x - w) > _EDGE_MARGIN / 4:
            self._widths_px.add_sample(body.w / zoom, dt_s)
        goal_px = self._compute_goal_px(dt_s)
        previous_px = self._estimate_px or goal_px
        self._estimate_px = goal_px + (previous_px - goal_px) * math.exp(-dt_s / _HEIGHT_LAG_S)
        return self._estimate_px * zoom

    def _compute_goal_px(self, dt_s: float) -> float:
        height_px = self._heights_px.compute_quantile(0.5)
        low_px, width_px, high_px = map(self._widths_px.compute_quantile, (0.1, 0.5, 0.9))
        ratio = self._width_ratio.value
        # An occlusion shortens the box, whereas distance also narrows it.
        min_full_px = min(_MIN_FULL_BODY_FRACTION * self._estimate_px, 0.99 * width_px / ratio)
        if self._full_body_flags.compute_quantile(0.25) and height_px > min_full_px:
            self._width_ratio.add_sample(width_px / height_px, dt_s)
            return height_px
        prior_px = self._estimate_px
        if not self._width_ratio.duration_s:
            self._implied_px.add_sample(max(height_px, width_px / ratio), dt_s)
            prior_px = self._implied_px.value
        min_px, max_px = low_px / ratio / _WIDTH_TOLERANCE, high_px / ratio * _WIDTH_TOLERANCE
        return max(min(prior_px, max_px), min_px, height_px)
