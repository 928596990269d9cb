"""Calibrates one axis of a speed-driven gimbal's position feedback against visual odometry.

Counts per degree differ by model and signs by mounting, and some gimbals report invalid values.
"""

import math
import statistics
from typing import NamedTuple

from pydantic import Field

from firmware_app.estimation.stored_model import StoredModel
from firmware_app.geometry import Pair, clamp
from firmware_app.gimbal.protocol import wrap_angle_deg

# The travel that one sample of the scale spans: short until it is trusted, then long and precise.
_INITIAL_BASELINE_DEG = 2.0
_BASELINE_DEG = 8.0
_MAX_SAMPLES = 60
_CONVERGED_SAMPLES = 40
_VALIDATION_SAMPLES = 5
_TIMING_ERROR_S = 0.08  # between a reading and the frame that it is compared with
_NOISE_DEG = 1.0
_SLIP_DEG = 4.0
_MAX_STATIONARY_DEG_S = 3.0
# Within this range, an error in camera.hfov_deg is likelier than one in the gimbal's degrees.
_NOMINAL_SCALE_RANGE = 0.75, 1.33


class FeedbackFit(StoredModel):
    """orientation = scale x reading + offset. It is stored, so distrust survives a restart."""

    scale: float = 1.0
    offset_deg: float | None = None
    zero_deg: float = 0.0  # the orientation of the gimbal's own zero
    samples: list[Pair] = Field(default=[], max_length=_MAX_SAMPLES)  # observed, reported
    trusted: bool = False

    @property
    def gain(self) -> float:
        """Image degrees per gimbal degree."""
        low, high = _NOMINAL_SCALE_RANGE
        return abs(self.scale) if self.trusted and low < abs(self.scale) < high else 1.0


class OdometrySample(NamedTuple):
    """The visual estimate of one axis at the time of a reading."""

    orientation_deg: float
    odometry_deg: float  # cumulative travel; never corrected
    speed_deg_s: float


class _Residuals(NamedTuple):
    """The orientation that a reading implies, less the estimated one."""

    latest_deg: float
    previous_deg: float
    is_repeatable: bool  # the two agree
    timing_error_deg: float


class FeedbackFilter:
    """Fits the feedback's scale and offset robustly, and derives orientation corrections."""

    def __init__(self, fit: FeedbackFit) -> None:
        self.fit = fit.model_copy(deep=True)
        self._baseline_start: tuple[float, OdometrySample] | None = None  # of the next sample
        self._last_offset_deg = math.inf

    @property
    def is_zero_unconfirmed(self) -> bool:
        """Whether the zero depends on readings whose scale has not been measured yet."""
        return self.fit.offset_deg is not None and not self.fit.trusted and self._is_validating

    @property
    def _is_validating(self) -> bool:
        return len(self.fit.samples) < _VALIDATION_SAMPLES

    @property
    def _is_converging(self) -> bool:
        return len(self.fit.samples) < _CONVERGED_SAMPLES

    def reset_baseline(self) -> None:
        """Discard the scale sample in progress, because its odometry has a gap."""
        self._baseline_start = None

    def process_reading(
        self, reading_deg: float, sample: OdometrySample, is_localized: bool
    ) -> float | None:
        """Return the correction to add to the orientation, or None if the reading is rejected.

        If `is_localized`, the keyframes are the reference, and the feedback is corrected instead.
        """
        self._update_scale(reading_deg, sample)
        residuals = self._measure_residuals(reading_deg, sample)
        if residuals is None:
            return None
        if not is_localized:
            return self._extract_correction_deg(residuals)
        if residuals.is_repeatable and abs(sample.speed_deg_s) < _MAX_STATIONARY_DEG_S:
            self._absorb_slip(residuals.latest_deg)
        is_inlier = abs(residuals.latest_deg) < _NOISE_DEG + residuals.timing_error_deg
        return 0.0 if is_inlier else None

    def _measure_residuals(self, reading_deg: float, sample: OdometrySample) -> _Residuals | None:
        """None until the fit is trusted. Two consistent readings initialize its offset."""
        fit = self.fit
        offset_deg = sample.orientation_deg - fit.scale * reading_deg
        if fit.offset_deg is not None and abs(fit.scale) > 0.5:  # the reading may wrap at 180
            period_deg = 360 * abs(fit.scale)
            offset_deg -= period_deg * round((offset_deg - fit.offset_deg) / period_deg)
        previous_deg = self._last_offset_deg
        self._last_offset_deg = offset_deg
        timing_error_deg = _TIMING_ERROR_S * abs(sample.speed_deg_s)
        is_repeatable = abs(offset_deg - previous_deg) < _NOISE_DEG + timing_error_deg
        if is_repeatable and fit.offset_deg is None and (fit.trusted or self._is_validating):
            fit.offset_deg = offset_deg
            fit.zero_deg = offset_deg
        if fit.offset_deg is None or not fit.trusted or math.isinf(previous_deg):
            return None
        residuals_deg = fit.offset_deg - offset_deg, fit.offset_deg - previous_deg
        return _Residuals(*residuals_deg, is_repeatable, timing_error_deg)

    def _extract_correction_deg(self, residuals: _Residuals) -> float:
        """The part of the residual that two readings share, beyond their timing error."""
        # During unobserved motion no two residuals are equal, but they have the same sign.
        correction_deg = statistics.median([0.0, residuals.latest_deg, residuals.previous_deg])
        limit_deg = residuals.timing_error_deg
        correction_deg -= clamp(correction_deg, -limit_deg, limit_deg)
        self._last_offset_deg += correction_deg
        return correction_deg

    def _absorb_slip(self, residual_deg: float) -> None:
        """Move the offset to agree with the keyframes. A small, early error moves the zero too."""
        fit = self.fit
        if fit.offset_deg is not None:
            fit.offset_deg -= residual_deg
            fit.zero_deg -= residual_deg * (self._is_converging and abs(residual_deg) < _SLIP_DEG)

    def _update_scale(self, reading_deg: float, sample: OdometrySample) -> None:
        """Add a sample of the scale once the travel is long enough, and refit."""
        self._baseline_start = self._baseline_start or (reading_deg, sample)
        start_deg, start = self._baseline_start
        fit = self.fit
        observed_deg = sample.odometry_deg - start.odometry_deg
        baseline_deg = _BASELINE_DEG if fit.trusted else _INITIAL_BASELINE_DEG
        timing_error_deg = _TIMING_ERROR_S * abs(sample.speed_deg_s - start.speed_deg_s)
        timing_baseline_deg = timing_error_deg * 5 * baseline_deg / _INITIAL_BASELINE_DEG
        if abs(observed_deg) < max(baseline_deg, timing_baseline_deg):
            return
        was_unconfirmed = self.is_zero_unconfirmed
        self._baseline_start = reading_deg, sample
        reported_deg = wrap_angle_deg(reading_deg - start_deg)
        fit.samples = [*fit.samples, (observed_deg, reported_deg)][-_MAX_SAMPLES:]
        scale = _estimate_scale(fit.samples)
        fit.trusted = scale is not None
        if scale is None:
            # If validation has failed, the zero reverts to the initial orientation.
            if was_unconfirmed and not self.is_zero_unconfirmed:
                fit.offset_deg = None
                fit.zero_deg = 0.0
        elif self._is_converging or abs(scale / fit.scale - 1) > 0.1:
            change_deg = (fit.scale - scale) * reading_deg
            fit.scale = scale
            if was_unconfirmed:  # the offset was computed with the wrong scale, and is stale
                fit.offset_deg = sample.orientation_deg - scale * reading_deg
                fit.zero_deg = fit.offset_deg
            elif fit.offset_deg is not None:
                fit.offset_deg += change_deg
                fit.zero_deg += change_deg * self._is_converging


def _estimate_scale(samples: list[Pair]) -> float | None:
    """Observed over reported travel, for the samples near the median; None if they are too few."""
    median = statistics.median_low(reported / observed for observed, reported in samples)
    inliers = [each for each in samples if abs(each[1] / each[0] - median) < 0.3 * abs(median)]
    if len(inliers) <= max(0.6 * len(samples), 1) or not 0.05 < abs(median) < 20:
        return None
    observed_deg, reported_deg = (sum(map(abs, each)) for each in zip(*inliers, strict=True))
    magnitude = observed_deg / reported_deg
    is_unity = abs(magnitude - 1) < 0.03 + 0.15 / math.sqrt(len(inliers))
    return math.copysign(1 if is_unity else magnitude, median)
