"""Filters the subject's angle on one axis, so that no single outlier causes a fast move."""

import itertools
import math
import statistics
from collections import deque

import numpy as np

from firmware_app.control.motion_predictor import MotionForecast, MotionPredictor
from firmware_app.geometry import Pair, clamp

HISTORY_S = 3.0
_MAX_GAP_S = 0.3  # plus three frame intervals; a longer gap clears the history
# The maximum effect of one sample on the forecast: a fraction of the FOV, plus a time at its speed.
_MAX_INNOVATION_VIEWS = 0.008
_MAX_INNOVATION_S = 0.08
# A larger residual from constant speed is a jump of the box, and not the subject's motion.
_JUMP_VIEWS = 0.015
_JUMP_VIEWS_PER_S2 = 3.0
_NEW_SUBJECT_VIEWS = 0.08  # a larger jump is a change of subject
_MEDIAN_FRAME_COUNT = 7
_HORIZON_MARGIN_S = 0.11  # forecasts are compared past the horizon, as their speed is fed forward


class SubjectAngleFilter:
    """Gates outliers from a `MotionPredictor`'s input, and clamps each forecast's innovation."""

    def __init__(self, regularization: float) -> None:
        self._regularization = regularization
        self._predictor = MotionPredictor(regularization)
        self.history: deque[Pair] = deque()  # times and angles
        self._forecasts: deque[MotionForecast] = deque(
            maxlen=3
        )  # one for each of the latest samples
        self._latest_weight = 1.0  # of the latest forecast against the previous one
        self._pending_jump: tuple[float, float, float] | None = None  # time, angle and residual

    def reset(self) -> None:
        """Discard the fit too, since one to a runner would amplify a stationary subject's noise."""
        self._predictor = MotionPredictor(self._regularization)
        self._clear_history()

    def _clear_history(self) -> None:
        self.history.clear()
        self._forecasts.clear()
        self._pending_jump = None

    def observe_angle(
        self, time_s: float, angle_deg: float, fov_deg: float, horizon_s: float
    ) -> float:
        """Add a sample. Returns a confirmed jump in degrees: 0 for none, infinite for a restart."""
        if self.history and time_s - self.history[-1][0] > _MAX_GAP_S + 3 * self._mean_interval_s:
            self._clear_history()
        pending = self._pending_jump
        self._pending_jump = None
        jump_deg = 0.0
        residual_deg = self._detect_jump_deg(time_s, angle_deg, fov_deg)
        if residual_deg and pending is None:  # the next sample classifies it
            self._pending_jump = time_s, angle_deg, residual_deg
            return 0.0
        if pending and abs(residual_deg - pending[2]) < 0.5 * abs(
            pending[2]
        ):  # the offset persists
            jump_deg = pending[2]
            if abs(jump_deg) > _NEW_SUBJECT_VIEWS * fov_deg:
                self.reset()
            self._shift_history(jump_deg)
        elif pending and residual_deg * pending[2] > 0:  # it was real acceleration
            self._add_sample(*pending[:2], fov_deg, horizon_s)
        jump_deg = jump_deg if self.history else math.inf
        self._add_sample(time_s, angle_deg, fov_deg, horizon_s)
        return jump_deg

    @property
    def _mean_interval_s(self) -> float:
        count = len(self.history) - 1
        return (self.history[-1][0] - self.history[0][0]) / count if count else _MAX_GAP_S

    def _detect_jump_deg(self, time_s: float, angle_deg: float, fov_deg: float) -> float:
        """The residual from a constant-speed prediction if it exceeds the threshold, else 0."""
        if len(self.history) < 2:
            return 0.0
        before_s, before_deg = self.history[-2]
        last_s, last_deg = self.history[-1]
        dt_s = time_s - last_s
        step_deg = angle_deg - last_deg
        speeds = self.speed_deg_s, (last_deg - before_deg) / (last_s - before_s)
        residual_deg = min((step_deg - speed * dt_s for speed in speeds), key=abs)
        threshold_deg = fov_deg * (_JUMP_VIEWS + _JUMP_VIEWS_PER_S2 * self._mean_interval_s**2)
        return residual_deg if abs(residual_deg) > threshold_deg else 0.0

    def _shift_history(self, offset_deg: float) -> None:
        self._forecasts.clear()
        self.history = deque((time_s, deg + offset_deg) for time_s, deg in self.history)

    def _add_sample(
        self, time_s: float, angle_deg: float, fov_deg: float, horizon_s: float
    ) -> None:
        self.history.append((time_s, angle_deg))
        while len(self.history) > 1 and self.history[1][0] < time_s - HISTORY_S:
            self.history.popleft()
        self._forecasts.append(self._predictor.update(np.array(self.history), fov_deg, horizon_s))
        *previous, latest = (
            forecast.extrapolate_to(time_s + horizon_s + _HORIZON_MARGIN_S)[0]
            for forecast in self._forecasts
        )
        max_deg = _MAX_INNOVATION_VIEWS * fov_deg
        self._latest_weight = 1.0
        if previous and abs(latest - previous[-1]) > max_deg:
            max_deg += _MAX_INNOVATION_S * abs(self.median_speed_deg_s)
            allowed = clamp(latest, min(previous) - max_deg, max(previous) + max_deg)
            self._latest_weight = (allowed - previous[-1]) / (latest - previous[-1])

    @property
    def speed_deg_s(self) -> float:
        speeds = [forecast.speed_deg_s for forecast in self._forecasts][-2:] or [0.0]
        return speeds[0] + self._latest_weight * (speeds[-1] - speeds[0])

    def predict_motion(self, time_s: float) -> tuple[float, float, float]:
        """The angle, speed and acceleration at `time_s`, in degrees and seconds."""
        latest = self._forecasts[-1].extrapolate_to(time_s)
        weight = self._latest_weight
        previous = self._forecasts[-2].extrapolate_to(time_s) if weight < 1 else latest
        pairs = zip(previous, latest, strict=True)
        angle, speed, acceleration = (a + weight * (b - a) for a, b in pairs)
        return angle, speed, acceleration

    @property
    def recent_endpoints_deg(self) -> Pair:
        """The angle 0.5 s ago, and the latest one."""
        last_s, last_deg = self.history[-1]
        previous = (deg for time_s, deg in reversed(self.history) if time_s < last_s - 0.5)
        return next(previous, self.history[0][1]), last_deg

    @property
    def _median_window(self) -> list[Pair]:
        return [self.history[-n] for n in range(min(len(self.history), _MEDIAN_FRAME_COUNT), 0, -1)]

    @property
    def median_speed_deg_s(self) -> float:
        steps = itertools.pairwise(self._median_window)
        speeds = [(b_deg - a_deg) / (b_s - a_s) for (a_s, a_deg), (b_s, b_deg) in steps]
        return statistics.median(speeds) if len(speeds) > 2 else 0.0

    def estimate_last_motion(self) -> Pair:
        """The median angle and speed, since the last boxes before a loss are often outliers."""
        window = self._median_window
        speed_deg_s = self.median_speed_deg_s
        angles = (deg + speed_deg_s * (window[-1][0] - time_s) for time_s, deg in window)
        # The slower speed, as the median lags at a stop and the forecast overreacts at a start.
        return statistics.median(angles), statistics.median([0, speed_deg_s, self.speed_deg_s])
