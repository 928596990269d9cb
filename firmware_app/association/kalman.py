"""A Kalman filter for a box: a centre with an Ornstein-Uhlenbeck velocity, and a size."""

import math
from typing import NamedTuple

from firmware_app.association.parameters import Parameters
from firmware_app.geometry import Box


class KalmanState(NamedTuple):
    """Both axes share one covariance, in units of the box's side. Sizes vary logarithmically."""

    box: Box
    time_s: float
    velocity: complex = 0j  # x + iy, per second
    position_variance: float = 0.01
    covariance: float = 0.0
    velocity_variance: float = 1.0
    size_variance: float = 0.01

    def predict(self, time_s: float, parameters: Parameters) -> "KalmanState":
        if (dt_s := time_s - self.time_s) <= 0:
            return self
        tau_s = parameters.velocity_time_constant_s
        decay = math.exp(-dt_s / tau_s)
        gain_s = tau_s * (1 - decay)
        speed = abs(self.velocity) / self.box.side
        noise = parameters.speed_sigma**2 + (parameters.speed_sigma_ratio * speed) ** 2
        shift = self.velocity * gain_s
        return KalmanState(
            self.box.translate_by(shift.real, shift.imag),
            time_s,
            self.velocity * decay,
            self.position_variance
            + gain_s * (2 * self.covariance + gain_s * self.velocity_variance)
            + noise * tau_s * (2 * dt_s - gain_s * (3 - decay))
            + parameters.position_diffusion * dt_s,
            decay * (self.covariance + gain_s * self.velocity_variance) + noise * gain_s**2 / tau_s,
            decay**2 * self.velocity_variance + noise * (1 - decay**2),
            self.size_variance + parameters.size_diffusion * dt_s,
        )

    def update(self, box: Box, sigma: float) -> "KalmanState":
        """Correct a prediction by a measured `box`, whose error `sigma` is relative to its side."""
        innovation = complex(*box.centre) - complex(*self.box.centre)
        total_variance = self.position_variance + sigma**2
        gain = self.position_variance / total_variance
        size_gain = self.size_variance / (self.size_variance + sigma**2)
        centre = complex(*self.box.centre) + gain * innovation
        size = self.box.interpolate_to(box, size_gain).size
        return KalmanState(
            Box.from_centre((centre.real, centre.imag), size),
            self.time_s,
            self.velocity + innovation * self.covariance / total_variance,
            self.position_variance * (1 - gain),
            self.covariance * (1 - gain),
            self.velocity_variance - self.covariance**2 / total_variance,
            self.size_variance * (1 - size_gain),
        )

    def compute_distances(self, box: Box, sigma: float) -> tuple[float, float, float, float]:
        """The terms of a Student's t log-likelihood of `box`: in x, y and height, and its scale."""
        variance = min(self.position_variance + sigma**2, 9.0)
        offset = (complex(*box.centre) - complex(*self.box.centre)) / self.box.side
        log_ratio = math.log(box.h / self.box.h)
        return (
            math.log1p(offset.real**2 / variance / 3),
            math.log1p(offset.imag**2 / variance / 3),
            math.log1p(log_ratio**2 / min(self.size_variance + sigma**2, 0.3) / 3),
            math.log(variance / sigma**2) / 2,
        )
