"""Identifies an axis's model online, from the commands and rotations of normal operation."""

import math
from collections import deque

import numpy as np

from firmware_app.estimation.axis_model import AxisModel
from firmware_app.estimation.calibration.model_fit import (
    DELAY,
    DELAYS_S,
    GAIN,
    AxisRecording,
    FitProblem,
    ModelEstimate,
    build_covariance,
    with_best_delay,
)

_FIT_INTERVAL_S = 0.4
_COMMAND_WINDOW_S = 4.5  # the longest delay, with time for the model to settle before it
_INITIAL_WINDOW_S = 3.0
_SCORE_DECAY = 0.99
_MIN_ROTATION_DEG = 0.1
_UNIDENTIFIED_MAX_DEG_S = 70.0  # according to the prior model
_WORST_CASE_MAX_DEG_S = 60.0


class OnlineIdentifier:
    """Refits a sliding window from the prior until it converges, and then updates recursively."""

    def __init__(self, model: AxisModel, is_calibrated: bool) -> None:
        stds = (0.01, 0.03, 0.05) if is_calibrated else (0.15, 0.9, 0.5)
        self.estimate = ModelEstimate(model, build_covariance(model, *stds))
        self._prior = self.estimate
        self.is_usable = is_calibrated
        self.is_converged = is_calibrated
        self._is_calibrated = is_calibrated
        self._commands: deque[tuple[float, float]] = deque()
        self._rotations: deque[tuple[float, float]] = deque()
        self._refined_s = -math.inf
        self._delay_scores = np.zeros(len(DELAYS_S))

    @property
    def max_speed_deg_s(self) -> float:
        """The highest modelled speed to command, so that the true speed stays moderate."""
        model, covariance = self.estimate
        if self._is_calibrated or not model.codes:
            return model.max_speed_deg_s
        if not self.is_converged:  # after a jam, the model may underrate the fastest codes
            code = self._prior.model.find_code(_UNIDENTIFIED_MAX_DEG_S)
            return float(model.compute_demand(np.array(code)))
        # A code that has not been tried may be far faster than the curve suggests.
        three_sigma = np.exp(3 * np.sqrt(covariance.diagonal()[GAIN:])) * model.speeds_deg_s
        worst_deg_s = np.maximum.accumulate(three_sigma)
        return float(np.interp(_WORST_CASE_MAX_DEG_S, worst_deg_s, model.speeds_deg_s))

    def adopt_prior(self, other: "OnlineIdentifier") -> None:
        """Until this axis has been fitted, the other's model is a better prior than the default."""
        model = other.estimate.model
        is_unfitted = self.estimate is self._prior
        if other.is_converged and is_unfitted and model.codes == self.estimate.model.codes:
            self._prior = ModelEstimate(model, build_covariance(model, 0.03, 0.7, 0.5))
            self.estimate = ModelEstimate(*self._prior)
            self.is_usable = True

    def record_command(self, now_s: float, command: float) -> None:
        self._commands.append((now_s, command))
        while len(self._commands) > 1 and self._commands[0][0] < now_s - _COMMAND_WINDOW_S:
            self._commands.popleft()

    def clear_commands(self) -> None:
        self._commands.clear()

    def record_rotation(self, time_s: float, rotation_deg: float | None) -> None:
        self._rotations.append((time_s, math.nan if rotation_deg is None else rotation_deg))
        while self._rotations[0][0] < time_s - (1 if self.is_converged else _INITIAL_WINDOW_S):
            self._rotations.popleft()

    def refine_model(self, now_s: float) -> bool:
        """Fit the frames since the previous fit, if one is due. Returns whether it was run."""
        is_due = now_s - self._refined_s >= _FIT_INTERVAL_S
        if not is_due or len(self._rotations) < 2 or not self._commands:
            return False
        since_s = self._refined_s if self.is_converged else -math.inf
        self._refined_s = now_s
        sent_s, commands = np.array(self._commands).T.copy()
        model, covariance = self.estimate
        if not (commands.any() if model.codes else np.ptp(commands)):
            return False
        recording = AxisRecording(sent_s, commands, *np.array(self._rotations).T.copy())
        problem = FitProblem(recording, since_s)
        # A static image means a stall or a rotating base, which says nothing about the speeds.
        if np.abs(problem.observed_deg).max(initial=0) < _MIN_ROTATION_DEG:
            return False
        if self.is_converged:
            process_noise = build_covariance(model, 0.002, 0.012, 0.008)
            predicted = ModelEstimate(model, covariance + process_noise)
            self.estimate = problem.fit_model(predicted, iteration_count=1)
        else:  # refit from the prior each time, so that an early error does not persist
            # Lost commands resemble a long delay, so its scores are accumulated over many fits.
            self._delay_scores = _SCORE_DECAY * self._delay_scores + problem.score_delays(model)
            start = with_best_delay(model, self._delay_scores)
            self.estimate = problem.fit_model(self._prior, 2, start)
            model, covariance = self.estimate
            explained_variance = problem.compute_explained_variance(model)
            self.is_usable = explained_variance > 0.7
            self.is_converged = covariance[DELAY, DELAY] < 0.04**2 and explained_variance > 0.9
        return True
