"""Predicts the subject's angle at the time when a command sent now takes effect.

It is a linear autoregressive predictor. Its inputs are `steps`, the angle's increments in the last
2/3 s, and its outputs are `moves`, the displacements at several horizons. It is fitted online by
least squares with exponential forgetting, on top of a prior that `python -m benchmarks.forecast`
learns from real paths. There is a prior for each level of motion energy, since a stationary
subject's steps are mostly tracker noise and a runner's are not.
"""

import json
import math
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from firmware_app.files import PACKAGE_DATA_DIRECTORY
from firmware_app.geometry import Floats, clamp

DEFAULT_PRIOR_PATH = PACKAGE_DATA_DIRECTORY / "models/forecast.json"
STEP_S = 1 / 30
STEP_COUNT = 20
REFERENCE_FOV_DEG = 55.0  # angles are scaled to this, since the tracker's noise is in pixels
HORIZONS_S = np.linspace(-0.1, 1.1, 19)
HISTORY_TIMES_S = STEP_S * np.arange(-STEP_COUNT, 1)
_LOG_ENERGY_LEVELS = np.log([0.003, 0.02, 0.1, 0.5, 2.5])
_ENERGY_OFFSET = 0.1  # bounds the weight of samples with little motion
_PRIOR_SAMPLE_COUNT = 30.0
_PRIOR_JITTER_DEG = 0.07  # a noisier measurement than the prior was fitted to regularizes it
_MIN_JITTER_SAMPLE_COUNT = 6
_MEDIAN_THIRD_DIFFERENCE = 0.6745 * math.sqrt(20)  # in magnitude, of unit white noise
_FORGETTING_TIME_S = 30.0
_DELTA_S = 0.07  # step of the central differences that give speed and acceleration
_MIN_SPEED_BASELINE_S = 0.4  # the speed of a shorter history is shrunk towards 0
# The covariance of the steps of unit white noise.
_WHITE_NOISE = 2 * np.eye(STEP_COUNT) - np.eye(STEP_COUNT, k=1) - np.eye(STEP_COUNT, k=-1)


class PredictorPrior(NamedTuple):
    """The normal equations for each energy level. The field names are the file's JSON keys."""

    steps: Floats  # mean products of the steps with each other
    moves: Floats  # mean products of the steps with the moves at `HORIZONS_S`

    @classmethod
    def from_file(cls, path: Path) -> "PredictorPrior":
        return cls(**{name: np.array(each) for name, each in json.loads(path.read_bytes()).items()})


@cache
def load_default_prior() -> PredictorPrior:
    return PredictorPrior.from_file(DEFAULT_PRIOR_PATH)


def _compute_motion_energy(steps: Floats) -> float:
    """The mean squared change of the latest 12 steps, plus a tenth of their mean square."""
    latest = steps[-12:]
    change = latest - steps[-18:-6]
    return float(change @ change + 0.1 * latest @ latest) / 12


def _estimate_jitter_deg(angles: Floats) -> float:
    """The deviation of white noise, from the median third difference, which smooth motion lacks."""
    if len(angles) < _MIN_JITTER_SAMPLE_COUNT:
        return 0.0
    differences = np.sort(np.abs(np.diff(angles, 3)))
    return float(differences[len(differences) // 2]) / _MEDIAN_THIRD_DIFFERENCE


def compute_sample_weight(steps: Floats) -> float:
    """Weight `steps` inversely to their motion energy, so that one sprint cannot dominate a fit."""
    return 1 / (_compute_motion_energy(steps) + _ENERGY_OFFSET)


def _compute_knot_weights(value: float, knots: Floats) -> Floats:
    """The weight of each of `knots` in a linear interpolation at `value`."""
    indices = np.arange(len(knots))
    weights: Floats = np.maximum(1 - np.abs(np.interp(value, knots, indices) - indices), 0)
    return weights


def compute_level_weights(steps: Floats) -> Floats:
    """The weight of each energy level's prior for `steps`. They sum to 1."""
    return _compute_knot_weights(math.log(_compute_motion_energy(steps) + 1e-9), _LOG_ENERGY_LEVELS)


@lru_cache(maxsize=8)
def _compute_horizon_weights(horizons_s: tuple[float, ...]) -> Floats:
    return np.transpose([_compute_knot_weights(each, HORIZONS_S) for each in horizons_s])


class MotionForecast(NamedTuple):
    """The predicted motion on one axis, in degrees and seconds."""

    time_s: float
    motion: tuple[float, float, float]  # angle, speed and acceleration at `time_s`
    speed_deg_s: float  # at the time of the latest sample

    def extrapolate_to(self, time_s: float) -> tuple[float, float, float]:
        """`motion` at another time, up to 1 s away. The acceleration acts only briefly."""
        angle, speed, acceleration = self.motion
        dt_s = clamp(time_s - self.time_s, -1, 1)
        speed_change = acceleration * clamp(dt_s, -2 * _DELTA_S, 2 * _DELTA_S)
        return angle + (speed + speed_change / 2) * dt_s, speed + speed_change, acceleration


class MotionPredictor:
    """Fits the predictor to one subject's motion on one axis, and evaluates it."""

    def __init__(self, regularization: float) -> None:
        """`regularization` is extra measurement noise, as a fraction of the motion energy."""
        self._prior = load_default_prior()
        self._regularization = regularization
        self._step_products = np.zeros((STEP_COUNT, STEP_COUNT))
        self._move_products = np.zeros((STEP_COUNT, 5))
        self._sample_count = 0.0

    def update(self, history: Floats, fov_deg: float, horizon_s: float) -> MotionForecast:
        """Predict `horizon_s` past the end of `history`, which has rows of time and angle."""
        scale = REFERENCE_FOV_DEG / fov_deg
        now_s = float(history[-1, 0])
        times_s = history[:, 0] - now_s
        angles = scale * history[:, 1]
        horizons_s = -_DELTA_S, _DELTA_S, horizon_s - _DELTA_S, horizon_s, horizon_s + _DELTA_S
        self._accumulate_sample(times_s, angles, horizons_s)
        past = np.interp(HISTORY_TIMES_S, times_s, angles)
        if (span_s := -times_s[0]) < STEP_COUNT * STEP_S:  # pad a short history at its mean speed
            speed = (angles[-1] - angles[0]) / max(span_s, _MIN_SPEED_BASELINE_S)
            past += speed * np.minimum(HISTORY_TIMES_S + span_s, 0)
        steps = np.diff(past)
        weights = _PRIOR_SAMPLE_COUNT * compute_level_weights(steps)
        excess_variance = max(_estimate_jitter_deg(angles) ** 2 - _PRIOR_JITTER_DEG**2, 0)
        products = self._step_products + (self._prior.steps.T @ weights)
        products += self._regularization * (_PRIOR_SAMPLE_COUNT + self._sample_count) * _WHITE_NOISE
        products += excess_variance * _PRIOR_SAMPLE_COUNT / _ENERGY_OFFSET * _WHITE_NOISE
        prior_moves = (self._prior.moves.T @ weights).T @ _compute_horizon_weights(horizons_s)
        moves = np.linalg.solve(products, steps) @ (self._move_products + prior_moves)
        before_now, after_now, before, angle, after = ((angles[-1] + moves) / scale).tolist()
        acceleration = (after - 2 * angle + before) / _DELTA_S**2
        motion = angle, (after - before) / (2 * _DELTA_S), acceleration
        return MotionForecast(now_s + horizon_s, motion, (after_now - before_now) / (2 * _DELTA_S))

    def _accumulate_sample(
        self, times_s: Floats, angles: Floats, horizons_s: tuple[float, ...]
    ) -> None:
        """Add to the normal equations the latest sample whose moves have all been observed."""
        sample_s = -horizons_s[-1]
        if times_s[0] > sample_s + HISTORY_TIMES_S[0]:
            return
        past = np.interp(sample_s + HISTORY_TIMES_S, times_s, angles)
        steps = np.diff(past)
        moves = np.interp(np.add(horizons_s, sample_s), times_s, angles) - past[-1]
        dt_s = -float(times_s[-2])
        decay = math.exp(-dt_s / _FORGETTING_TIME_S)
        weighted = compute_sample_weight(steps) * steps[:, None]
        self._step_products = decay * self._step_products + weighted * steps
        self._move_products = decay * self._move_products + weighted * moves
        self._sample_count = decay * self._sample_count + 1
