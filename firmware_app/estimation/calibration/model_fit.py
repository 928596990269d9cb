"""Fits an axis model to commands and observed rotations, by robust MAP estimation.

Calibration fits a whole recording at once. Online, each new interval updates the last estimate.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from firmware_app.estimation.axis_model import AxisModel
from firmware_app.estimation.calibration.result import AxisCalibration
from firmware_app.geometry import Floats

SPAN_S = 0.2  # rotations are summed over this window, which averages out timestamp jitter
DELAYS_S = [ms / 1000 for ms in range(20, 1000, 40)]
_NOISE_DEG = 0.12
_RELATIVE_NOISE = 0.12
# Indices in a parameter vector; scales are logarithms. Speeds or servo parameters start at GAIN.
DELAY, LAG, ACCELERATION, BACKLASH, GAIN = range(5)


class AxisRecording(NamedTuple):
    """One axis's timestamped commands, and its observed rotation in each frame."""

    sent_s: Floats
    commands: Floats
    frame_times_s: Floats
    rotations_deg: Floats  # since the previous frame; NaN where odometry failed


class ModelEstimate(NamedTuple):
    """A model, and the covariance of its parameter vector."""

    model: AxisModel
    covariance: Floats


def _to_vector(model: AxisModel) -> Floats:
    servo = [np.log(model.gain), model.dead_band_deg, np.log(model.top_speed_deg_s)]
    drive = np.log(model.speeds_deg_s) if model.codes else servo
    logs = np.log([model.lag_s, model.acceleration_deg_s2])
    return np.array([model.delay_s, *logs, model.backlash_deg, *drive])


def _to_model(template: AxisModel, vector: Floats) -> AxisModel:
    delay_s, lag, acceleration, backlash, *drive = vector.tolist()
    template = replace(
        template,
        delay_s=delay_s,
        lag_s=float(np.exp(lag)),
        acceleration_deg_s2=float(np.exp(acceleration)),
        backlash_deg=backlash,
    )
    if template.codes:
        return replace(template, speeds_deg_s=tuple(np.exp(drive).tolist()))
    gain, top_speed = np.exp(drive[::2]).tolist()
    return replace(template, gain=gain, dead_band_deg=drive[1], top_speed_deg_s=top_speed)


def _clip_parameters(template: AxisModel, vector: Floats) -> Floats:
    low = [0.0, np.log(0.005), np.log(30), 0.0]
    high = [1.2, np.log(0.6), np.log(20000), 4.0]
    if template.codes:
        speeds = np.maximum.accumulate(vector[GAIN:].clip(np.log(0.005), np.log(1000)))
        return np.append(vector[:GAIN].clip(low, high), speeds)
    clipped: Floats = vector.clip([*low, -2.5, 0, np.log(10)], [*high, 2.5, 3, np.log(2000)])
    return clipped


def with_best_delay(model: AxisModel, scores: Floats) -> AxisModel:
    """An initial value for a fit, which converges only to a nearby delay."""
    return replace(model, delay_s=DELAYS_S[int(scores.argmax())])


def build_covariance(model: AxisModel, delay_s: float, gain: float, mechanics: float) -> Floats:
    """From the standard deviations of the delay and the log gain. `mechanics` scales the rest."""
    stds = [delay_s, 0.7 * mechanics, 1.0 * mechanics, 0.5 * mechanics]
    if not model.codes:
        return np.diag(np.square([*stds, gain, 0.3 * mechanics, 0.7 * mechanics]))
    # A Matern kernel correlates neighbouring codes, so that one speed's data informs the next.
    logs = np.log(model.codes)
    distances = np.abs(logs - logs[:, None])
    covariance = np.diag(np.square([*stds, *[0.08 * gain] * len(logs)]))
    covariance[GAIN:, GAIN:] += gain**2 * (0.3 + 0.7 * (1 + distances) * np.exp(-distances))
    return covariance


class FitProblem:
    """The rotations of a recording after `since_s`, summed over sliding spans of `SPAN_S`."""

    def __init__(
        self, recording: AxisRecording, since_s: float, vibration_deg: float = 0.0
    ) -> None:
        self._recording = recording
        self._vibration_deg = vibration_deg * 2**0.5  # it affects both ends of a span
        times_s = recording.frame_times_s
        gap_counts = np.isnan(recording.rotations_deg).cumsum()
        ends = np.flatnonzero(times_s > since_s)
        starts = np.searchsorted(times_s, times_s[ends] - SPAN_S, side="right") - 1
        is_complete = (starts >= 0) & (gap_counts[ends] == gap_counts[starts])
        self._starts = starts[is_complete]
        self._ends = ends[is_complete]
        self.observed_deg = self._compute_spans(np.nan_to_num(recording.rotations_deg).cumsum())
        magnitudes_deg = np.abs(self.observed_deg)
        self._noise_deg = _NOISE_DEG + self._vibration_deg + _RELATIVE_NOISE * magnitudes_deg
        # Spans overlap, so each counts as only a fraction of an observation.
        self._overlap = np.sqrt(self._ends - self._starts)

    def _compute_spans(self, angles_deg: Floats) -> Floats:
        spans: Floats = angles_deg[self._ends] - angles_deg[self._starts]
        return spans

    def predict_deg(self, model: AxisModel) -> Floats:
        return self._compute_spans(model.simulate_angles(*self._recording[:3]))

    def compute_cost(self, model: AxisModel) -> float:
        """The Cauchy loss of the normalized residuals."""
        residuals = (self.observed_deg - self.predict_deg(model)) / self._noise_deg
        return float((4 * np.log1p(residuals**2 / 4) / self._overlap**2).sum())

    def score_delays(self, model: AxisModel) -> Floats:
        """The normalized correlation at each of `DELAYS_S`, which ignores errors of speed."""
        expected = np.array([self.predict_deg(replace(model, delay_s=s)) for s in DELAYS_S])
        norms = np.linalg.norm(expected, axis=1) * np.linalg.norm(self.observed_deg)
        scores: Floats = expected @ self.observed_deg / (norms + 1e-9)
        return scores

    def compute_explained_variance(self, model: AxisModel) -> float:
        residuals = self.observed_deg - self.predict_deg(model)
        vibration = len(residuals) * self._vibration_deg**2  # which no command could explain
        unexplained = max(residuals @ residuals - vibration, 0)
        return float(1 - unexplained / max(self.observed_deg @ self.observed_deg - vibration, 1e-9))

    def fit_model(
        self, prior: ModelEstimate, iteration_count: int, start: AxisModel | None = None
    ) -> ModelEstimate:
        """Reweighted Gauss-Newton from `start`, with finite differences and a line search."""
        template = prior.model
        mean = _to_vector(prior.model)
        precision = np.linalg.inv(prior.covariance)

        def compute_total_cost(vector: Floats) -> float:
            prior_cost = float((vector - mean) @ precision @ (vector - mean))
            return self.compute_cost(_to_model(template, vector)) + prior_cost

        vector = _to_vector(start or template)
        information = precision
        perturbations = np.diag([0.01] + [0.05] * (len(vector) - 1))
        for _ in range(iteration_count):
            expected = self.predict_deg(_to_model(template, vector))
            perturbed = [
                self.predict_deg(_to_model(template, vector + delta)) for delta in perturbations
            ]
            jacobian = (np.array(perturbed) - expected) / perturbations.diagonal()[:, None]
            residuals = self.observed_deg - expected
            weighted = jacobian / (self._noise_deg**2 + residuals**2 / 4) / self._overlap**2
            information = precision + weighted @ jacobian.T
            step = np.linalg.solve(information, weighted @ residuals - precision @ (vector - mean))
            candidates = (vector + length * step for length in (1.6, 1, 0.4, 0.1, 0))
            trials = [_clip_parameters(template, candidate) for candidate in candidates]
            vector = min(trials, key=compute_total_cost)
        return ModelEstimate(_to_model(template, vector), np.linalg.inv(information))


def calibrate_axis(
    recording: AxisRecording, initial: AxisModel, vibration_deg: float
) -> AxisCalibration:
    """Fit a whole recording, with a weak prior around `initial`."""
    problem = FitProblem(recording, -np.inf, vibration_deg)
    prior = ModelEstimate(initial, build_covariance(initial, 0.3, 0.8, 2.0))
    start = with_best_delay(initial, problem.score_delays(initial))
    model, covariance = problem.fit_model(prior, 15, start)
    stds = np.sqrt(covariance.diagonal())
    return AxisCalibration(
        model=model,
        explained_variance=problem.compute_explained_variance(model),
        delay_std_s=stds[DELAY],
        relative_speed_std=np.median(stds[GAIN:]) if model.codes else stds[GAIN],
    )
