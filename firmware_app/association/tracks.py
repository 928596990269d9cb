"""A Kalman track for every object in view, by joint probabilistic data association (JPDA)."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from firmware_app.association.descriptor import compute_descriptor
from firmware_app.association.frames import RegisteredFrame
from firmware_app.association.kalman import KalmanState
from firmware_app.association.parameters import Features, Parameters, compute_logit
from firmware_app.detection.decode import Detection
from firmware_app.detection.detector import DetectionRequest
from firmware_app.geometry import Box, Floats, compute_ramp, find_truncated_axes

_MAX_DETECTION_COUNT = 14
_TIMEOUT_S = 6.0
_MIN_EXISTENCE = -0.3  # three misses in a row
_MIN_BIRTH_SCORE = 0.22
_MIN_ASSIGNMENT_PROBABILITY = 0.25
_MIN_CONTINUITY = 0.95  # above it, the filter is taken to be on the track's object
_MIN_CONTINUITY_COLOUR = 0.65
_MAX_SIZE_RATIO = 2.5
_MAX_DISTANCE = 3.5  # the gate, on the sum of `compute_distances` in x and y


@dataclass(eq=False)
class ObjectTrack:
    """One object, framed as the detector frames it. A correlation filter's may have no class."""

    id: int
    state: KalmanState
    first_box: Box
    votes: Counter[str] = field(default_factory=Counter)  # detection scores in percent, by class
    existence: float = 0.0  # from -1 after misses to 1 after detections
    continuity: float = 1.0  # the probability that it is still on the object last detected
    detected_state: KalmanState | None = None  # when last detected
    colour: Floats | None = None
    is_at_edge: bool = False  # when last detected

    @property
    def label(self) -> str | None:
        return max(self.votes, key=self.votes.__getitem__, default=None)


class Peer(NamedTuple):
    """Another object of the target's class, in the latest frame."""

    box: Box
    presence: float  # the probability that an object is there
    state: KalmanState


class Assignment(NamedTuple):
    """A detection, with the probability that it continues each of the previous tracks."""

    detection: Detection
    sources: dict[ObjectTrack, float]
    novelty: float  # the probability that it is not the object that its sources last detected
    visibility: float  # 0 if another object or the edge of the searched region hides it


class DetectorRun(NamedTuple):
    """The outcome of one detector run. A miss is weighted by the probability of detection."""

    frame: RegisteredFrame
    assignments: dict[ObjectTrack, Assignment]
    misses: dict[ObjectTrack, float]
    restorations: dict[ObjectTrack, float]  # the fraction of each track's lost continuity regained


def compute_marginals(weights: Floats) -> Floats:
    """Assignment probabilities by loopy belief propagation (Williams and Lau, 2014).

    `weights` are likelihood ratios of each row with each column, against both being unassigned.
    """
    to_rows = np.ones_like(weights)
    for _ in range(12):
        products = weights * to_rows
        to_columns = weights / (1 + products.sum(axis=1, keepdims=True) - products)
        to_rows = 1 / (1 + to_columns.sum(axis=0) - to_columns)
    products = weights * to_rows
    marginals: Floats = products / (1 + products.sum(axis=1, keepdims=True))
    return marginals


def compute_visibility(box: Box, others: dict[Box, float]) -> float:
    """The fraction of `box` that no nearer box covers. A lower bottom edge is taken as nearer."""
    visibility = 1.0
    for other, weight in others.items():
        if overlap := other.intersection(box).area / box.area:
            depth = (other.y + other.h - box.y - box.h) / box.h
            visibility *= 1 - overlap * weight * compute_ramp(depth, -0.08, 0.02)
    return visibility


class TrackSet:
    """Creates, updates and deletes the tracks."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self.tracks: list[ObjectTrack] = []
        self._last_id = 0

    def create_track(self, frame: RegisteredFrame, box: Box) -> ObjectTrack:
        box = frame.to_world(box)
        self._last_id += 1
        self.tracks.append(ObjectTrack(self._last_id, KalmanState(box, frame.time_s), box))
        return self.tracks[-1]

    def predict_box(self, track: ObjectTrack, frame: RegisteredFrame) -> Box:
        return frame.to_image(track.state.predict(frame.time_s, self.parameters).box)

    def find_tracks(self, frame: RegisteredFrame, box: Box, min_iou: float) -> list[ObjectTrack]:
        return [each for each in self.tracks if self.predict_box(each, frame).iou(box) > min_iou]

    def find_peers(
        self, track: ObjectTrack, frame: RegisteredFrame, ignored: list[ObjectTrack]
    ) -> list[Peer]:
        label = track.label
        states = {
            each: each.state.predict(frame.time_s, self.parameters)
            for each in self.tracks
            if each.existence > 0
            and label
            and each.label == label
            and each not in (track, *ignored)
        }
        return [Peer(frame.to_image(s.box), _compute_presence(t, s), s) for t, s in states.items()]

    def delete_stale_tracks(self, time_s: float, retained: list[ObjectTrack]) -> None:
        current = [
            each
            for each in self.tracks
            if each.votes
            and each.existence > _MIN_EXISTENCE
            and time_s - each.state.time_s < _TIMEOUT_S
        ]
        self.tracks = list(dict.fromkeys(retained + current))

    def update_tracks(
        self,
        frame: RegisteredFrame,
        request: DetectionRequest,
        detections: list[Detection],
        past_states: dict[ObjectTrack, KalmanState],
    ) -> DetectorRun:
        """Apply detections in `frame`. They arrive late, so `past_states` are from that time."""
        tracks = list(self.tracks)
        states = [
            past_states.get(t, t.state).predict(frame.time_s, self.parameters) for t in tracks
        ]
        groups = _group_duplicates(detections)
        colours = [compute_descriptor(frame.image, each.box).colour for each in groups]
        boxes = [frame.to_image(each.box) for each in states]
        labels = [each.label for each in tracks]
        presences = list(map(_compute_presence, tracks, states))
        misses = {}
        # A track's object is where the filter says, or else where its detections alone predict.
        filtered, anchored = np.zeros((2, len(tracks), len(groups)))
        for row, track in enumerate(tracks):
            box = boxes[row]
            peers = (i for i, label in enumerate(labels) if i != row and label == labels[row])
            visibility = compute_visibility(
                box, {boxes[i]: presences[i] for i in peers if presences[i] > 0}
            )
            overlaps = (
                each.box.compute_overlap(box) for each in groups if each.label in track.votes
            )
            exposure = min(visibility, 1 - 0.6 * max(overlaps, default=0))
            misses[track] = request.compute_coverage(box) * max(exposure**2, 0.12)
            weigh_pair = partial(self._weigh_pair, track, frame, visibility)
            state = past_states.get(track, track.state)
            filtered[row] = list(map(partial(weigh_pair, state), groups, colours))
            if track.detected_state and track.continuity < _MIN_CONTINUITY:
                anchored[row] = list(
                    map(partial(weigh_pair, track.detected_state), groups, colours)
                )
        stray_priors = 1 - np.array([each.continuity for each in tracks]).reshape(-1, 1)
        anchored *= stray_priors
        mixture = (1 - stray_priors) * filtered + anchored
        marginals = compute_marginals(np.maximum(filtered, mixture))
        rows = _assign_greedily(marginals)
        # The posterior weighs a change of colour, as under a spotlight, so it is not counted twice.
        for row, track in enumerate(tracks):
            if track.colour is not None and colours:
                shortfalls = (_MIN_CONTINUITY_COLOUR - np.array(colours) @ track.colour).clip(0)
                mixture[row] *= np.exp(self.parameters.association_weights["colour"] * shortfalls)
        continuities = mixture / (mixture + stray_priors * self.parameters.stray_odds + 1e-9)
        gains = (marginals * (1 - (1 - continuities) / (stray_priors + 1e-9)).clip(0)).sum(axis=1)
        assignments = {}
        for column, (detection, votes) in enumerate(groups.items()):
            is_truncated = request.is_truncated(detection.box)
            if column in rows:
                track, state = tracks[row := rows[column]], states[row]
                if track.detected_state and anchored[row, column] > filtered[row, column]:
                    state = track.detected_state.predict(frame.time_s, self.parameters)
                # A truncated detection can still show that the track's box is too small.
                is_truncated &= detection.box.area < 1.3 * boxes[row].area
                sigma = self.parameters.detection_sigma * (4 if is_truncated else 1)
                track.state = state.update(frame.to_world(detection.box), sigma)
                del misses[track]
            elif detection.score < _MIN_BIRTH_SCORE * (2 if is_truncated else 1) or (
                is_truncated and any(box.compute_overlap(detection.box) > 0.3 for box in boxes)
            ):
                continue
            else:
                track = self.create_track(frame, detection.box)
            others = {d.box: 1.0 for d in groups if d.label in votes and d.score > 0.3}
            others.pop(detection.box, None)
            visibility = compute_visibility(detection.box, others) * (not is_truncated)
            colour = colours[column]
            if track.colour is not None:
                colour = track.colour + (0.5 * visibility + 0.1) * (colour - track.colour)
            track.colour = colour / np.linalg.norm(colour)
            track.votes += votes
            track.existence += 0.7 * (min(2 * detection.score, 1) - track.existence)
            track.continuity, track.detected_state = 1.0, track.state
            track.is_at_edge = any(find_truncated_axes(detection.box, frame.bounds))
            if is_truncated and column not in rows:
                continue  # it may be approaching the target, but its box is no candidate yet
            probabilities = marginals[:, column]
            sources = {
                t: p for t, p in zip(tracks, probabilities.tolist(), strict=True) if p > 1e-4
            }
            novelty = 1 - float(probabilities @ continuities[:, column])
            assignments[track] = Assignment(detection, sources, novelty, visibility)
        for track, weight in misses.items():
            track.existence -= 0.35 * weight * (1 + track.existence)
        return DetectorRun(
            frame, assignments, misses, dict(zip(tracks, gains.tolist(), strict=True))
        )

    def _weigh_pair(
        self,
        track: ObjectTrack,
        frame: RegisteredFrame,
        visibility: float,
        state: KalmanState,
        detection: Detection,
        colour: Floats,
    ) -> float:
        pair = self.describe_pair(track, state, frame, detection, colour, visibility)
        return math.exp(compute_logit(pair, self.parameters.association_weights)) if pair else 0.0

    def describe_pair(
        self,
        track: ObjectTrack,
        state: KalmanState,
        frame: RegisteredFrame,
        detection: Detection,
        colour: Floats,
        visibility: float,
    ) -> Features | None:
        """The features of `detection` continuing `track`, or None outside the gate."""
        box = frame.to_world(detection.box)
        if not 1 / _MAX_SIZE_RATIO < box.h / state.box.h < _MAX_SIZE_RATIO:
            return None
        state = state.predict(frame.time_s, self.parameters)
        x, y, height, spread = state.compute_distances(box, self.parameters.detection_sigma)
        if x + y > _MAX_DISTANCE and not box.iou(state.box):
            return None
        votes = track.votes
        return {
            "bias": 1.0,
            "x_distance": x,
            "y_distance": y,
            "height_distance": height,
            "width_distance": abs(math.log(box.w / state.box.w)),
            "spread": spread,
            "colour": 0.0 if track.colour is None else float(track.colour @ colour) - 0.75,
            "class_mismatch": 1 - votes[detection.label] / max(votes.values()) if votes else 0.0,
            "existence": track.existence,
            "occlusion": 1 - visibility,
            "score": detection.score,
        }


def _compute_presence(track: ObjectTrack, state: KalmanState) -> float:
    return min(2 * track.existence, 1) * (1 - math.exp(-0.15 / state.position_variance))


def _group_duplicates(detections: list[Detection]) -> dict[Detection, Counter[str]]:
    """Merge detections of one object under several classes into the best, with votes for each."""
    groups: dict[Detection, Counter[str]] = {}
    for detection in sorted(detections, key=lambda each: -each.score)[:_MAX_DETECTION_COUNT]:
        best = next((each for each in groups if each.box.iou(detection.box) > 0.7), detection)
        groups.setdefault(best, Counter())[detection.label] += round(100 * detection.score)
    return groups


def _assign_greedily(marginals: Floats) -> dict[int, int]:
    """Map columns to rows one to one, the most probable pair first."""
    rows: dict[int, int] = {}
    pairs = np.argwhere(marginals > _MIN_ASSIGNMENT_PROBABILITY).tolist()
    for row, column in sorted(pairs, key=lambda pair: -marginals[tuple(pair)]):
        if column not in rows and row not in rows.values():
            rows[column] = row
    return rows
