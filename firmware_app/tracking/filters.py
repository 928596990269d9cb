"""The correlation filters that estimate the target's translation.

A filter object holds only parameters. Its learned state is a tuple of arrays that are never
modified in place, so the long-term model is a blend of states, and a rollback needs no copy.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from firmware_app.compiled import compile_kernel
from firmware_app.geometry import Floats
from firmware_app.tracking.fourier import Spectra, blend_arrays, compute_dft, correlate_spectra

FilterState = tuple[Floats, ...]
f32 = np.float32


class RegressionTarget(NamedTuple):
    """The desired response that a filter is trained to produce, and the target's support."""

    label: Floats  # the spectrum of the desired response
    centre_distances: tuple[Floats, Floats]  # of each column and row, in half target sizes


def blend_states(old: FilterState, new: FilterState, rate: float) -> FilterState:
    """Interpolate linearly from `old` to `new` by `rate`. An empty `old` is taken as `new`."""
    return tuple(blend_arrays(a, b, rate) for a, b in zip(old or new, new, strict=True))


@dataclass(frozen=True)
class LinearFilter:
    """Ridge regression over all cyclic shifts, as in MOSSE, DSST and Staple."""

    ridge: float = 0.01

    def update_state(
        self, state: FilterState, sample: Spectra, target: RegressionTarget, rate: float
    ) -> FilterState:
        return blend_states(state, (sample, correlate_spectra(sample, sample).real.copy()), rate)

    def compute_response(
        self, state: FilterState, sample: Spectra, target: RegressionTarget
    ) -> Spectra:
        template, power = state
        return correlate_spectra(template, sample) * (target.label / (power + f32(self.ridge)))


@dataclass(frozen=True)
class KernelFilter:
    """Ridge regression with a Gaussian kernel, as in CSK, KCF and SAMF."""

    sigma: float = 0.5
    ridge: float = 1e-4

    def update_state(
        self, state: FilterState, sample: Spectra, target: RegressionTarget, rate: float
    ) -> FilterState:
        autocorrelation = np.abs(self._correlate_gaussian(sample, sample))
        weights = target.label / (autocorrelation + f32(self.ridge))
        return blend_states(state, (sample, weights), rate)

    def compute_response(
        self, state: FilterState, sample: Spectra, target: RegressionTarget
    ) -> Spectra:
        template, weights = state
        return weights * self._correlate_gaussian(template, sample)

    def _correlate_gaussian(self, a: Spectra, b: Spectra) -> Spectra:
        power = (np.square(a.view(f32)).sum() + np.square(b.view(f32)).sum()) / a[0].size
        correlation = compute_dft(correlate_spectra(a, b), inverse=True).real
        distance = np.maximum(power - 2 * correlation, 0)
        value_count = a.size * 2 if len(a) > 1 else a.size
        return compute_dft(np.exp(-distance / (self.sigma**2 * value_count)).astype(np.complex64))


@dataclass(frozen=True)
class ConstrainedFilter:
    """A filter whose support is limited to the target in a wide window, by two ADMM iterations.

    With no `temporal_weight` it is BACF's, fitted to a running average of samples. Otherwise it is
    STRCF's: fitted to the latest sample, and regularized towards the previous filter with weight
    `temporal_weight / rate`.
    """

    temporal_weight: float = 0.0
    penalties: tuple[float, float] = (0.3, 3.0)  # the ADMM penalty of each iteration
    support: float = 1.0  # the side of the filter's support, in target sizes
    warm_start: float = 0.0  # weight of the previous filter in the initial iterate

    def update_state(
        self, state: FilterState, sample: Spectra, target: RegressionTarget, rate: float
    ) -> FilterState:
        average = () if self.temporal_weight else blend_states(state[1:], (sample,), rate)
        previous = state[0] if state else np.zeros_like(sample)
        sample = (*average, sample)[0]
        temporal_weight = self.temporal_weight / rate if state else 0.0
        first, second = self.penalties
        power = correlate_spectra(sample, sample)

        def solve_step(prior: Spectra, penalty: float) -> Spectra:
            response = correlate_spectra(prior, sample)
            return _solve_filter(prior, sample, response, power, target.label, penalty)

        prior_gain = f32((temporal_weight + first * self.warm_start) / (temporal_weight + first))
        unconstrained = solve_step(previous * prior_gain, temporal_weight + first)
        # The Lagrange multiplier is the part that masking removes, so it folds into the mask.
        x_falloff, y_falloff = (
            np.square(np.square(np.square(np.square(d / f32(self.support)))))
            for d in target.centre_distances
        )
        mask = f32(1 + first / second) / (1 + x_falloff + y_falloff[:, None]) - f32(first / second)
        constrained = compute_dft(_apply_mask(compute_dft(unconstrained, inverse=True), mask))
        prior = blend_arrays(previous, constrained, second / (temporal_weight + second))
        return solve_step(prior, temporal_weight + second), *average

    def compute_response(
        self, state: FilterState, sample: Spectra, target: RegressionTarget
    ) -> Spectra:
        return correlate_spectra(state[0], sample)


def _apply_mask(planes: Spectra, mask: Floats) -> Spectra:
    planes.view(f32)[:] *= mask.repeat(2, axis=1)
    return planes


@compile_kernel
def _solve_filter(
    prior: Spectra,
    sample: Spectra,
    response: Spectra,
    power: Spectra,
    label: Floats,
    penalty: float,
) -> Spectra:
    """Solve, per frequency, the ridge regression of `sample` to `label` centred on `prior`."""
    count = label.size
    actual = response.reshape(-1)
    energy = power.reshape(-1)
    desired = label.reshape(-1)
    residual = np.empty(count, np.complex64)
    out = np.empty_like(prior)
    for i in range(count):
        gain = f32(1.0) / (energy[i].real + f32(penalty))
        residual[i] = complex((desired[i] - actual[i].real) * gain, actual[i].imag * gain)
    for index in range(len(sample)):
        old = prior[index].reshape(-1)
        planes = sample[index].reshape(-1)
        new = out[index].reshape(-1)
        for i in range(count):
            new[i] = old[i] + planes[i] * residual[i]
    return out
