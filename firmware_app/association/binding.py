"""Binds a correlation filter to the track that it measures."""

import math

from firmware_app.association.candidates import Candidate, FilterSnapshot
from firmware_app.association.frames import RegisteredFrame
from firmware_app.association.tracks import (
    Assignment,
    ObjectTrack,
    Peer,
    TrackSet,
    compute_visibility,
)
from firmware_app.geometry import UNIT_BOX, Box, clamp
from firmware_app.tracking.track import Track


def compute_outer_box(relative: Box, box: Box) -> Box:
    """The box within which `box` lies at `relative`."""
    return UNIT_BOX.to_relative(relative).to_absolute(box)


class FilterBinding:
    """Moves the track with the filter, and the filter with the track. It ignores identity."""

    def __init__(
        self, tracks: TrackSet, tracker: Track, track: ObjectTrack, frame: RegisteredFrame
    ) -> None:
        self._tracks = tracks
        self._parameters = tracks.parameters
        self.filter = tracker
        self.track = track
        self.frame = frame  # the latest that the filter has processed
        self.offset = UNIT_BOX  # the filter's box, relative to its track's
        self.peers: list[Peer] = []
        self.is_measuring = True  # otherwise the track coasts
        self.hazard = 0.0  # the probability that the filter left its object in the latest frame
        self._overlap = 0.0  # with the peer that overlaps the filter's box most

    @property
    def body(self) -> Box:
        """The box of the filter's track, in the latest frame."""
        return compute_outer_box(self.offset, self.filter.box)

    @property
    def is_clear(self) -> bool:
        """Whether no peer hides or overlaps the filter's box."""
        return self.is_measuring and self._overlap < 0.2

    def advance_filter(self, frames: list[RegisteredFrame]) -> None:
        for frame in frames:
            transform = self.frame.transform.inverse.compose_with(frame.transform)
            self.filter.locate_target(frame.image, frame.time_s, transform)
            self.frame = frame

    def gate_filter(self, duplicates: list[ObjectTrack], is_part: bool) -> bool:
        """Whether the filter measures its track. It does not if a peer hides or has captured it."""
        self.peers = self._tracks.find_peers(self.track, self.frame, duplicates)
        peers = {each.box: each.presence for each in self.peers}
        self.is_measuring, self._overlap = True, 0.0
        if is_part or not peers:
            return True
        expected, body = self._tracks.predict_box(self.track, self.frame), self.body
        is_hidden = self.filter.similarity < 0.8 and compute_visibility(expected, peers) < 0.7
        min_iou = max(body.iou(expected) + 0.1, 0.4)
        is_captured = any(p > 0.5 and body.iou(box) > min_iou for box, p in peers.items())
        self.is_measuring = not (is_hidden or is_captured)
        self._overlap = max(p * body.compute_overlap(box) for box, p in peers.items())
        if not self.is_measuring:
            self.filter.reset_position(self.offset.to_absolute(expected), self.frame.time_s)
        return self.is_measuring

    def measure_track(self, dt_s: float, is_part: bool, is_lost: bool) -> None:
        """Update the hazard, and the track's state from the filter's box."""
        parameters, track, frame = self._parameters, self.track, self.frame
        # During a loss, the running means behind the consistency adapt to the occluder.
        consistency = max(self.filter.consistency, self.filter.similarity * is_lost)
        rate_hz = parameters.drift_rate_hz
        rate_hz /= clamp(consistency, 0.1, 1) ** parameters.consistency_exponent
        rate_hz /= clamp(self.filter.similarity, 0.3, 1) ** parameters.similarity_exponent
        rate_hz += parameters.crossing_rate_hz * self._overlap**2
        self.hazard = 1 - math.exp(-rate_hz * dt_s)
        if track.state.time_s < frame.time_s:  # or another target's filter has measured it
            sigma = parameters.part_sigma if is_part else parameters.filter_sigma
            sigma += parameters.crossing_sigma * self._overlap
            predicted = track.state.predict(frame.time_s, parameters)
            track.state = predicted.update(frame.to_world(self.body), sigma)
            track.continuity *= 1 - self.hazard
            track.existence *= 1 - self.hazard

    def move_filter(self, history: list[RegisteredFrame], box: Box, should_retrain: bool) -> None:
        """Move the filter to `box` of the first frame, and advance it through the others."""
        frame = self.frame = history[0]
        self.offset = box.to_relative(self._tracks.predict_box(self.track, frame))
        self.filter.reset_position(box, frame.time_s)
        if should_retrain:
            self.filter.retrain_model(frame.image, box)
        self.advance_filter(history[1:])

    def refit_shape(
        self, assignment: Assignment, candidate: Candidate, snapshot: FilterSnapshot, framing: Box
    ) -> None:
        """Reinitialize a filter whose box keeps disagreeing with its detections."""
        detection = assignment.detection
        offset = snapshot.box.to_relative(detection.box)
        # One detection's edges are worse than the filter's, so several must agree.
        rate = 0.6 * assignment.visibility**2 * min(2 * detection.score**2, 1)
        self.offset = self.offset.interpolate_to(offset, rate)
        # The more familiar the filter's box, the less appearance a refit may lose.
        is_plausible = candidate.colour_gain > 0.15 * min(snapshot.similarity, 1) - 0.17
        if is_plausible and self.offset.iou(framing) < self._parameters.refit_iou:
            offset = self.offset.interpolate_to(offset, 1.5 * rate)
            body = compute_outer_box(offset, self.filter.box)
            self.filter.retrain_model(self.frame.image, framing.to_absolute(body))
            self.offset = framing
