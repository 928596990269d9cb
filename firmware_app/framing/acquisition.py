"""Selects a target from detections by rule."""

import math
from weakref import WeakKeyDictionary

from firmware_app.association.frames import RegisteredFrame
from firmware_app.association.tracks import ObjectTrack
from firmware_app.detection.decode import Detection
from firmware_app.detection.detector import MIN_SCORE
from firmware_app.framing.animals import ANIMAL_LABELS, is_requested_animal
from firmware_app.framing.motion import extract_pose_patch, has_moved, has_pose_changed
from firmware_app.framing.salience import SalienceModel
from firmware_app.framing.settings import TargetSettings
from firmware_app.geometry import UNIT_BOX, Box

_CONFIDENT_SCORE = 0.6  # enough from a single detection
_FALSE_POSITIVE_SCORE = 0.37  # typical of things that only resemble the class
_MOVING_ANIMAL_FALSE_POSITIVE_SCORE = 0.2  # what resembles an animal rarely moves
_MAX_FOLLOW_UP_COUNT = 4  # detector runs on one track, to see whether it moves and what it is


class TargetSelector:
    """Ranks detected tracks by `target.choose`, and confirms the best by a CUSUM of its scores."""

    def __init__(self, settings: TargetSettings) -> None:
        self._settings = settings
        self.salience = SalienceModel() if settings.choose == "auto" else None
        self._evidence = WeakKeyDictionary[ObjectTrack, float]()
        self._follow_up_counts = WeakKeyDictionary[ObjectTrack, int]()
        self._unconfirmed: ObjectTrack | None = None
        self._is_confirming = False
        self._previous_frame: RegisteredFrame | None = None  # of the previous detector run

    def select_track(
        self,
        frame: RegisteredFrame,
        detections: dict[ObjectTrack, Detection],
        labels: tuple[str, ...],
        must_move: bool,
    ) -> ObjectTrack | None:
        """The best eligible track, or None until it has been confirmed."""
        eligible, undecided = [], []
        for track, detection in detections.items():
            is_animal = detection.label in ANIMAL_LABELS
            is_moving = has_moved(track.first_box, frame.to_world(detection.box))
            baseline = _FALSE_POSITIVE_SCORE
            if is_animal and is_moving:
                baseline = _MOVING_ANIMAL_FALSE_POSITIVE_SCORE
            previous = max(self._evidence.get(track, 0), 0)
            self._evidence[track] = previous + detection.score - baseline
            if not self.is_eligible(frame, track, detection):
                continue
            is_requested = not is_animal or is_requested_animal(track.votes, labels)
            if is_requested and detection.score > MIN_SCORE and (is_moving or not must_move):
                eligible.append(track)
            if is_animal and self._follow_up_counts.get(track, 0) < _MAX_FOLLOW_UP_COUNT:
                undecided.append(track)
        best = max(
            eligible,
            key=lambda each: self._rank_track(each, detections[each], frame.bounds),
            default=None,
        )
        if best and self._evidence[best] >= _CONFIDENT_SCORE - _FALSE_POSITIVE_SCORE:
            self._evidence.clear()
            return best
        # Confirmation goes on only while evidence grows, or it would starve the sweep.
        is_growing = best is not None and detections[best].score > _FALSE_POSITIVE_SCORE + 0.05
        self._unconfirmed = best if is_growing or not self._is_confirming else None
        if undecided and not self._unconfirmed:  # a running animal is gone by the next sweep
            track = self._unconfirmed = max(undecided, key=lambda each: detections[each].score)
            self._follow_up_counts[track] = self._follow_up_counts.get(track, 0) + 1
        return None

    def is_eligible(self, frame: RegisteredFrame, track: ObjectTrack, detection: Detection) -> bool:
        zone = Box(*self._settings.zone or UNIT_BOX).to_absolute(frame.bounds)
        is_in_zone = zone.contains(detection.box.centre)
        return is_in_zone and (self.salience is None or self.salience.is_eligible(track))

    def detect_animal_motion(self, frame: RegisteredFrame, detections: list[Detection]) -> bool:
        """Whether any animal in `detections`, however weak, has changed since the previous run."""
        previous, self._previous_frame = self._previous_frame, frame
        return previous is not None and any(
            has_pose_changed(
                extract_pose_patch(previous, previous.to_image(frame.to_world(each.box))),
                extract_pose_patch(frame, each.box),
            )
            for each in detections
            if each.label in ANIMAL_LABELS
        )

    def pop_unconfirmed_box(self, frame: RegisteredFrame) -> Box | None:
        """Where the next detector run should confirm a weak detection, if anywhere."""
        track, self._unconfirmed = self._unconfirmed, None
        self._is_confirming = track is not None
        return frame.to_image(track.state.box) if track else None

    def _rank_track(self, track: ObjectTrack, detection: Detection, image_box: Box) -> float:
        discount = min(detection.score / _CONFIDENT_SCORE, 1) ** 2  # for a low score
        if self.salience:
            return self.salience.compute_score(track) + math.log(discount)
        if self._settings.choose == "central":
            return -math.dist(detection.box.centre, image_box.centre)
        if self._settings.choose == "largest":
            return detection.box.area * discount
        return detection.score
