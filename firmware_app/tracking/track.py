"""One correlation-filter track: localization, drift test and model update."""

import math
from typing import NamedTuple

from firmware_app.geometry import (
    IDENTITY_TRANSFORM,
    Box,
    Image,
    ImageTransform,
    Pair,
    clamp,
    get_image_bounds,
)
from firmware_app.tracking.colour import measure_extent
from firmware_app.tracking.drift import DriftResult, DriftTest
from firmware_app.tracking.long_term_model import LongTermModel
from firmware_app.tracking.presets import LongTermConfig, TrackerPreset
from firmware_app.tracking.scale import ScaleFilter
from firmware_app.tracking.sharpness import compute_tenengrad
from firmware_app.tracking.window import FilterModel, FilterResponse, SearchWindow

NOMINAL_FRAME_S = 1 / 30
_RECENTRE_DISTANCE = 0.7  # in target sizes; a peak further off centre is searched again
_MIN_SIDE_PX = 8.0
# Training may be postponed while the peak keeps this fraction of its value after the last update.
_UNCHANGED_PEAK = 0.9
_MAX_POSTPONED_FRAMES = 8  # at the nominal frame rate
_ASPECT_DECAY = 0.25  # log-aspect gain towards the initial aspect ratio, per scale update


class ProbeResult(NamedTuple):
    """The long-term model's best match near a probed box."""

    box: Box
    similarity: float  # to the long-term model; 1 is typical


class Track:
    """The state of one target. Call `locate_target` and then `update_model` for each frame."""

    def __init__(self, preset: TrackerPreset, frame: Image, box: Box, time_s: float) -> None:
        self._preset = preset
        self._time_s = time_s
        self.box = box
        self.drift_result = DriftResult()
        self.similarity = 1.0
        self.consistency = 1.0  # of the last frame with recent ones; low at an abrupt change
        self.long_term_box: Box | None = None  # the long-term model's peak, if elsewhere
        self._window = SearchWindow(preset, box)
        pyramid = preset.scale_pyramid
        self._scale_filter = ScaleFilter(pyramid, box) if pyramid else None
        self._initial_sharpness = compute_tenengrad(frame, box)
        self._velocity_px_s: Pair = (0.0, 0.0)
        self._is_filter_next = False  # with alternating updates; otherwise the scale is
        self._trained_peak = math.inf  # in the first frame after the filter's latest update
        self._postponed_frames = 0.0
        self._pending_update: tuple[Image, FilterResponse, float] | None = None
        self._model = FilterModel()
        self._initial_box = box
        self._initial_extent = (1.0, 1.0, 0.0)
        self.retrain_model(frame, box)
        self.long_term = LongTermModel(preset.long_term or LongTermConfig(), self._model)

    def locate_target(
        self, frame: Image, time_s: float, transform: ImageTransform = IDENTITY_TRANSFORM
    ) -> None:
        """Update `box` and the drift test from `frame`.

        `transform` is the image motion that the camera caused since the previous frame.
        """
        preset = self._preset
        dt_s = clamp(time_s - self._time_s, 0.004, 0.25)
        self._time_s = time_s
        # Capped at 1: a slow camera gives fewer samples, but each must not weigh more.
        dt_ratio = min(dt_s / NOMINAL_FRAME_S, 1)
        response = self._find_peak(frame, transform.transform_box(self.box), dt_s)
        self.consistency = self._drift.update_consistency(response, dt_ratio)
        self.similarity = self.long_term.compute_similarity(response.long_term)
        self.box = response.box
        self.long_term_box = response.long_term_box
        self.drift_result = (
            self._drift.evaluate_cues(response, self.similarity, dt_ratio)
            if preset.long_term
            else self._drift.evaluate_paper_rule(response)
        )
        self._pending_update = frame, response, dt_s / NOMINAL_FRAME_S

    def update_model(self, update_long_term: bool, may_postpone: bool = False) -> None:
        """Train on the last located frame, and estimate the scale.

        This is separate from `locate_target`, so that the gimbal can be commanded first. With
        `may_postpone`, a target whose appearance has not changed is learned less often.
        """
        if self._pending_update is None:
            return
        frame, response, frame_count = self._pending_update
        self._pending_update = None
        preset = self._preset
        is_filter_next = self._is_filter_next
        if not is_filter_next:
            self._trained_peak = response.short_term.peak
        elif (
            may_postpone
            and response.short_term.peak > _UNCHANGED_PEAK * self._trained_peak
            and self._postponed_frames < _MAX_POSTPONED_FRAMES
        ):
            self._postponed_frames += frame_count
            return
        self._is_filter_next = preset.alternates_updates and not is_filter_next
        dt_ratio = min(frame_count, 1) * (1 + self._postponed_frames / 4)
        self._postponed_frames = 0.0
        reliability = clamp(2.1 * self.consistency - 0.2, 0.05, 1) if preset.long_term else 1.0
        rate = preset.rate * dt_ratio * (1 + preset.alternates_updates) * reliability
        if preset.adaptive:
            sharpness = compute_tenengrad(frame, self.box)
            rate *= preset.adaptive.compute_factor(sharpness, self._initial_sharpness)
        if not rate:
            return
        if is_filter_next or not preset.alternates_updates:
            self._model = self._window.update_model(self._model, response, min(rate, 0.5))
            if update_long_term:
                self.long_term.update_model(self._model, response.long_term, preset.rate * dt_ratio)
        if not is_filter_next:
            self._update_size(frame, response, min(rate, 0.5), reliability)

    def _find_peak(self, frame: Image, last_box: Box, dt_s: float) -> FilterResponse:
        """Search around the predicted position, and update the velocity."""
        preset = self._preset
        window = self._window
        predicted_box = last_box.translate_by(
            *(preset.momentum * velocity * dt_s for velocity in self._velocity_px_s)
        )
        long_term = self.long_term.model if preset.long_term else self._model
        responses = (
            window.compute_response(frame, predicted_box.scale_by(scale), self._model, long_term)
            for scale in preset.search_scales
        )
        response = max(responses, key=lambda each: each.short_term.peak)
        distance = math.hypot(*response.offset_points)
        if preset.long_term and distance > _RECENTRE_DISTANCE * window.target.side:
            response = window.compute_response(frame, response.box, self._model, long_term)
        x, y = response.box.centre
        last_x, last_y = last_box.centre
        vx, vy = self._velocity_px_s
        self._velocity_px_s = (vx + (x - last_x) / dt_s) / 2, (vy + (y - last_y) / dt_s) / 2
        return response

    def _measure_extent(
        self, model: FilterModel, response: FilterResponse
    ) -> tuple[float, float, float]:
        if model.likelihood is None:
            return 1.0, 1.0, 0.0
        target = self._window.target.translate_by(*response.offset_points)
        return measure_extent(model.likelihood, response.colour_bins, *target.centre, *target.size)

    def _update_size(
        self, frame: Image, response: FilterResponse, rate: float, reliability: float
    ) -> None:
        """Update the box's scale by the scale filter, then its size and aspect by colour extent."""
        box = self.box
        initial_box = self._initial_box
        colour = self._preset.colour
        if self._scale_filter:
            state, box = self._scale_filter.update(self._model.scale, frame, box, rate)
            self._model = self._model._replace(scale=state)
        log_scale = 0.0
        log_aspect = _ASPECT_DECAY * math.log(initial_box.w / initial_box.h * box.h / box.w)
        if colour and colour.shape_gain:
            extent = self._measure_extent(self._model, response)
            initial_extent = self._initial_extent
            log_x, log_y = (
                clamp(math.log(extent[axis] / initial_extent[axis]), -0.4, 0.4) for axis in (0, 1)
            )
            contrast = (extent[2] * initial_extent[2]) ** 1.4 * reliability
            log_scale = colour.size_gain * contrast * (log_x + log_y) / 2
            log_aspect += colour.shape_gain * contrast * (log_x - log_y) / 2
        min_side = min(_MIN_SIDE_PX, initial_box.side)
        max_side = max(get_image_bounds(frame).side, initial_box.side)
        scale = clamp(box.side * math.exp(log_scale), min_side, max_side) / box.side
        self.box = Box.from_centre(
            box.centre, (box.w * scale * math.exp(log_aspect), box.h * scale / math.exp(log_aspect))
        )

    @property
    def relative_response(self) -> Pair:
        """The latest peak and APCE, each over its running mean."""
        return self._drift.relative_response

    @property
    def is_continuous(self) -> bool:
        """Whether there has been no jump or abrupt change since the last confident frame."""
        return self._drift.is_continuous and self._preset.long_term is not None

    def probe_box(self, frame: Image, box: Box, centre_only: bool = False) -> ProbeResult:
        """Return the long-term model's best match near `box`, at its size. Does not train."""
        model = self.long_term.model
        response = self._window.compute_response(frame, box, model, model, centre_only)
        return ProbeResult(response.box, self.long_term.compute_similarity(response.long_term))

    def is_outscored(self, similarity: float) -> bool:
        """Whether a candidate with this `similarity` should replace `box`."""
        config = self._preset.long_term or LongTermConfig()
        threshold = max(config.accept_threshold, config.accept_ratio * self.similarity)
        return similarity > threshold

    def reset_position(self, box: Box, time_s: float) -> None:
        """Move the track to `box` as of `time_s`, and roll back to the long-term model."""
        self._model = self.long_term.model
        self.box = box
        self._velocity_px_s = (0.0, 0.0)
        self._time_s = time_s
        self._pending_update = None
        self._drift.is_continuous = False

    def retrain_model(self, frame: Image, box: Box) -> None:
        """Retrain the short-term model from `box` alone, which may differ in size or aspect."""
        response = self._window.sample_box(frame, box)
        state = self._scale_filter.reset_state(frame, box) if self._scale_filter else ()
        self._model = self._window.update_model(FilterModel(scale=state), response, 1.0)
        self.box = box
        self._initial_box = box
        self._initial_extent = self._measure_extent(self._model, response)
        self._drift = DriftTest()  # its running means were of the previous model's response
        self._pending_update = None

    def confirm_target(self) -> None:
        """Blend the current model into the long-term model and reset the drift test."""
        self.long_term.merge_confirmed(self._model)
        self._drift = DriftTest()
        self.drift_result = self.drift_result._replace(ok=True)
