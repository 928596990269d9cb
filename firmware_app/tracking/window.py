"""The search window: a grid of fixed size, sampled from the frame around a box."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from firmware_app.geometry import Box, Floats, Image, Pair, clamp
from firmware_app.tracking.colour import compute_likelihood, quantize_colours
from firmware_app.tracking.filters import FilterState, RegressionTarget, blend_states
from firmware_app.tracking.fourier import (
    Spectra,
    compute_gaussian_spectrum,
    compute_phase_shift,
    to_responses,
)
from firmware_app.tracking.patches import extract_patch
from firmware_app.tracking.presets import TrackerPreset
from firmware_app.tracking.response import accumulate_response, compute_apce, refine_peak

_EPSILON = 1e-3  # keeps ratios finite, and a blank window's peak at its centre
_MIN_PEAK_SEPARATION = 5  # in response points
_CENTRE_RADIUS = 0.25  # in target sizes
_MIN_WINDOW_PX = 24  # or a tiny target would leave its window in one frame


class FilterModel(NamedTuple):
    """The target's appearance: translation filter, colour model and scale filter. Immutable."""

    filter: FilterState = ()
    histograms: FilterState = ()
    likelihood: Floats | None = None
    scale: FilterState = ()

    def blend_with(self, other: "FilterModel", rate: float) -> "FilterModel":
        """Interpolate towards `other` by `rate`. The scale filter's state is `other`'s."""
        histograms = blend_states(self.histograms, other.histograms, rate)
        likelihood = compute_likelihood(*histograms) if histograms else None
        state = blend_states(self.filter, other.filter, rate)
        return FilterModel(state, histograms, likelihood, other.scale)


class MatchScore(NamedTuple):
    """One model's filter response and colour score at one position."""

    peak: float
    colour: float


class FilterResponse(NamedTuple):
    """The result of evaluating a search window, with the sample for training on it."""

    box: Box  # at the peak
    offset_points: Pair  # of the peak from the window's centre; a cell is two points
    apce: float
    short_term: MatchScore
    long_term: MatchScore
    long_term_box: Box | None  # at the long-term model's own peak, if that is elsewhere
    sample: Spectra
    colour_bins: Image


class SearchWindow:
    """Samples features around a box, and evaluates and trains models on them."""

    def __init__(self, preset: TrackerPreset, box: Box) -> None:
        self._preset = preset
        cells = preset.features.cells
        # An elongated target is resampled closer to square, to leave a margin on every side.
        stretch = clamp((box.w / box.h) ** preset.squareness, 1 / 5, 5) ** 0.5
        side = 2 * cells / max(preset.window, _MIN_WINDOW_PX / box.side)
        self.target = Box.from_centre((cells, cells), (side * stretch, side / stretch))  # in points
        distances = np.abs(np.arange(cells, dtype=np.float32) - (cells - 1) / 2)
        self._regression_target = RegressionTarget(
            compute_gaussian_spectrum(cells, preset.sigma * side / 2),
            (distances * (4 / self.target.w), distances * (4 / self.target.h)),
        )
        squares = np.square((np.arange(2 * cells) - cells) / side)
        squared_radii = squares + squares[:, None]  # in target sizes
        self._centre_mask = (squared_radii < _CENTRE_RADIUS**2).astype(np.uint8)
        prior = 1 / (1 + preset.displacement_penalty * squared_radii)
        self._displacement_prior = prior.astype(np.float32)

    def _extract_sample(self, frame: Image, box: Box) -> tuple[Spectra, Image]:
        features = self._preset.features
        points = 2 * features.cells
        side_px = features.patch_px
        region = Box.from_centre(
            box.centre, (box.w * points / self.target.w, box.h * points / self.target.h)
        )
        patch = extract_patch(frame, region, side_px, side_px)
        colour_bins = quantize_colours(patch, 2) if self._preset.colour else patch
        return features.compute_spectra(patch), colour_bins

    def sample_box(self, frame: Image, box: Box) -> FilterResponse:
        """Return a response centred on `box`, for training without a search."""
        sample, colour_bins = self._extract_sample(frame, box)
        score = MatchScore(1, 1)
        return FilterResponse(box, (0.0, 0.0), 0.0, score, score, None, sample, colour_bins)

    def compute_response(
        self,
        frame: Image,
        box: Box,
        short_term: FilterModel,
        long_term: FilterModel,
        centre_only: bool = False,
    ) -> FilterResponse:
        """Locate the peak of both models' merged response in the window around `box`.

        `centre_only` restricts the peak to a quarter of a target size from the centre. Pass the
        same model twice to evaluate it alone, with no displacement penalty.
        """
        preset = self._preset
        sample, colour_bins = self._extract_sample(frame, box)
        models = (short_term,) if short_term is long_term else (long_term, short_term)
        spectra = [
            preset.filter.compute_response(model.filter, sample, self._regression_target)
            for model in models
        ]
        responses = to_responses(spectra[0], spectra[-1])
        merged = np.full_like(responses[0], _EPSILON)
        scores = []
        peaks: list[Sequence[int]] = []
        for model, response in zip(models, responses, strict=False):
            if (colour := preset.colour) and model.likelihood is not None:
                score = colour.compute_scores(model.likelihood, colour_bins, self.target)
                scores.append(score)
                fraction = 1 / len(models)
                accumulate_response(merged, response, score, colour.gate, colour.weight, fraction)
            else:
                merged += response
            weighted = merged * self._displacement_prior if peaks else merged
            peaks.append(cv2.minMaxLoc(weighted, self._centre_mask if centre_only else None)[3])
        long_term_x, long_term_y = peaks[0]
        x, y = peaks[-1]
        if merged[y, x] <= 2 * _EPSILON:
            x = preset.features.cells
            y = preset.features.cells
        neighbourhood = slice(max(y - 1, 0), y + 2), slice(max(x - 1, 0), x + 2)
        minimum = cv2.minMaxLoc(responses[1])[0]
        peak = max(float(responses[1][y, x]), _EPSILON)
        colour_scores = [float(score[y, x]) + 0.01 for score in scores] or [1.0]
        offset = refine_peak(merged, x, y)
        long_term_box = None
        if abs(complex(long_term_x - x, long_term_y - y)) > _MIN_PEAK_SEPARATION:
            long_term_offset = refine_peak(merged, long_term_x, long_term_y)
            long_term_box = self._shift_box(frame, box, long_term_offset)
        return FilterResponse(
            self._shift_box(frame, box, offset),
            offset,
            compute_apce(responses[1], minimum, peak),
            MatchScore(peak, colour_scores[-1]),
            MatchScore(max(float(responses[0][neighbourhood].max()), _EPSILON), colour_scores[0]),
            long_term_box,
            sample,
            colour_bins,
        )

    def _shift_box(self, frame: Image, box: Box, offset_points: Pair) -> Box:
        x, y = box.centre
        x = x + offset_points[0] * box.w / self.target.w
        y = y + offset_points[1] * box.h / self.target.h
        return Box.from_centre(
            (clamp(x, 0.0, frame.shape[1]), clamp(y, 0.0, frame.shape[0])), box.size
        )

    def update_model(
        self, model: FilterModel, response: FilterResponse, rate: float
    ) -> FilterModel:
        """Train on the searched sample, phase-shifted to centre the target, with no resampling."""
        preset = self._preset
        dx, dy = response.offset_points
        sample = response.sample * compute_phase_shift(preset.features.cells, dx / 2, dy / 2)
        state = preset.filter.update_state(model.filter, sample, self._regression_target, rate)
        model = model._replace(filter=state)
        if preset.colour is None:
            return model
        target = self.target.translate_by(dx, dy)
        counts = preset.colour.compute_histograms(response.colour_bins, target)
        histograms = blend_states(model.histograms, (counts,), rate * preset.colour.rate)
        return model._replace(histograms=histograms, likelihood=compute_likelihood(*histograms))
