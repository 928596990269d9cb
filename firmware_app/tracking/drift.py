"""Drift detection: whether the box is still on the target."""

import math
from typing import NamedTuple

from firmware_app.geometry import clamp
from firmware_app.tracking.window import FilterResponse

_PAPER_PEAK = 0.3
_PAPER_APCE = 30.0
_PAPER_FRAMES = 3
_HISTORY_RATE = 0.03
# Logistic regression on the logs of peak, APCE, colour score and long-term similarity.
_CUE_WEIGHTS = 1.0, 0.1, 2.0, 2.3
_CUE_THRESHOLDS = 0.16, 25.0, 0.65, 0.4  # a point on the decision boundary
_SMOOTHING = 0.3
_MIN_LOG_ODDS = -3.0  # bounded, so that the test passes soon after a blackout
_CONFIDENT_LOG_ODDS = 1.0
_MIN_CONSISTENCY = 0.5  # a lower consistency is an abrupt change
_RECOVERY_LOG_ODDS = 0.4  # hysteresis: needed to pass again after a failure


class DriftResult(NamedTuple):
    """The outcome of the drift test for one frame, with the response's peak and APCE."""

    ok: bool = True
    peak: float = 1.0
    apce: float = 0.0
    confidence: float = 1.0  # 0 to 1; the test fails below about 0.5


class DriftTest:
    """Classifies each frame as on or off the target, from the filter's response."""

    def __init__(self) -> None:
        self._mean_cues: list[float] = []  # running means of peak, APCE and colour score
        self.relative_response = 1.0, 1.0  # the latest peak and APCE, over those means
        self._frame_count = 0
        self._low_frame_count = 0
        self._log_odds = 2.0
        self._ok = True
        self.is_continuous = True  # no abrupt change since the last confident frame

    def update_consistency(self, response: FilterResponse, dt_ratio: float) -> float:
        """Return the weighted product of peak, APCE and colour score over their running means.

        It is normally near 1, and low at an abrupt change. The means are updated afterwards.
        `dt_ratio` is the frame interval over the nominal one, at most 1.
        """
        values = response.short_term.peak, max(response.apce, 1e-3), response.short_term.colour
        # The second frame scores higher than later ones will, so discount the initial means.
        self._mean_cues = self._mean_cues or [0.8 * values[0], 0.8 * values[1], values[2]]
        peak, apce, colour = [
            value / mean for value, mean in zip(values, self._mean_cues, strict=True)
        ]
        self.relative_response = peak, apce
        consistency = float(peak**0.9 * apce**0.1 * colour**0.75)
        self.is_continuous &= consistency > _MIN_CONSISTENCY
        self._frame_count += 1
        rate = _HISTORY_RATE * dt_ratio * clamp(2 * consistency - 0.2, 0.1, 1)
        rate = max(rate, 1 / (self._frame_count + 1))
        self._mean_cues = [
            mean + rate * (value - mean)
            for value, mean in zip(values, self._mean_cues, strict=True)
        ]
        return consistency

    def evaluate_cues(
        self, response: FilterResponse, similarity: float, dt_ratio: float
    ) -> DriftResult:
        """Threshold the smoothed log-odds from peak, APCE, colour score and `similarity`."""
        cues = response.short_term.peak, response.apce, response.short_term.colour, similarity
        terms = zip(cues, _CUE_WEIGHTS, _CUE_THRESHOLDS, strict=True)
        log_odds = sum(
            weight * math.log(max(cue / threshold, 0.05)) for cue, weight, threshold in terms
        )
        self._log_odds += (1 - (1 - _SMOOTHING) ** dt_ratio) * (log_odds - self._log_odds)
        self._log_odds = max(self._log_odds, _MIN_LOG_ODDS)
        self.is_continuous |= self._log_odds > _CONFIDENT_LOG_ODDS
        self._ok = self._log_odds > (0 if self._ok else _RECOVERY_LOG_ODDS)
        confidence = 1 / (1 + math.exp(-self._log_odds))
        return DriftResult(self._ok, response.short_term.peak, response.apce, confidence)

    def evaluate_paper_rule(self, response: FilterResponse) -> DriftResult:
        """Fail after three consecutive frames of low peak and low APCE (Liu et al., 2021)."""
        peak = response.short_term.peak
        is_low = peak < _PAPER_PEAK and response.apce < _PAPER_APCE
        self._low_frame_count = self._low_frame_count + 1 if is_low else 0
        confidence = min(peak / _PAPER_PEAK / 2, 1.0)
        return DriftResult(self._low_frame_count < _PAPER_FRAMES, peak, response.apce, confidence)
