"""`choose: auto`: scores each track over time by what a camera operator would notice.

Scores are log odds. Their weights are set by hand, and lengths are relative to the frame.
"""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import cv2

from firmware_app.association.frames import RegisteredFrame
from firmware_app.association.tracks import DetectorRun, ObjectTrack
from firmware_app.framing.motion import extract_pose_patch, has_moved
from firmware_app.geometry import Box, Image, compute_ramp

_TRAVEL_TIME_CONSTANT_S = 45.0
_GESTURE_TIME_CONSTANT_S = 5.0
_STAGE_TIMEOUT_S = 300.0  # since a standing subject last showed where the stage is
_MAX_AUDIENCE = 0.6
_POSTER_S = 3.0  # with no change at all
# A challenger must lead by the margin for long enough, so that a passer-by does not take over.
_CHALLENGE_MARGIN = 1.3
_CHALLENGE_THRESHOLD = 4.0  # the excess lead, integrated over seconds
# Between runs on the whole frame, which look for a challenger:
_DOUBTFUL_REVIEW_INTERVAL_S = 0.7
_REVIEW_INTERVAL_S = 10.0


@dataclass
class _Record:
    """What has been observed of one track. Boxes are in world coordinates, and cues 0 to 1."""

    box: Box
    anchor_box: Box  # where it last moved to
    patch: Image  # of `box`
    first_s: float
    time_s: float
    is_person: bool
    size: float = 0.0  # the logarithm of its side over the frame's
    standing: float = 0.0
    close_up: float = 0.0  # large and high in the frame, as at a webcam
    wide: float = 0.0  # too near to the camera to be in an audience
    truncated: float = 0.0  # by the bottom edge
    seated_low: float = 0.0  # seated, in the lower part of the frame
    travel: float = 0.0  # in sides, decaying
    gesture: float = 0.0
    has_changed: bool = False
    interval_s: float = 0.0  # between its last two observations
    advantage: float = 0.0  # over the subject, as a CUSUM

    @property
    def activity(self) -> float:
        return max(1 - math.exp(-self.travel), 0.6 * self.gesture)

    @property
    def frozen_s(self) -> float:
        return 0.0 if self.has_changed else self.time_s - self.first_s

    def update_motion(self, frame: RegisteredFrame, box: Box) -> None:
        dt_s = self.interval_s = frame.time_s - self.time_s
        self.travel *= math.exp(-dt_s / _TRAVEL_TIME_CONSTANT_S)
        if has_moved(self.anchor_box, box):
            self.travel += max(math.dist(self.anchor_box.centre, box.centre) / box.side, 0.3)
            self.anchor_box = box
        # The previous box again, so that the detector's jitter is not taken for a gesture.
        patch = extract_pose_patch(frame, frame.to_image(self.box))
        scores = cv2.matchTemplate(patch, self.patch[1:-1, 1:-1], cv2.TM_CCOEFF_NORMED)
        gesture = compute_ramp(float(scores.max()), 0.98, 0.85)
        self.gesture += (gesture - self.gesture) * (1 - math.exp(-dt_s / _GESTURE_TIME_CONSTANT_S))
        self.has_changed |= gesture > 0.1 or self.travel > 0
        self.box, self.time_s = box, frame.time_s
        self.patch = extract_pose_patch(frame, frame.to_image(box))

    def update_posture(self, box: Box, bounds: Box, rate: float) -> None:
        """`box` is in the image, whose edges are `bounds`."""
        box = box.intersection(bounds) if box.intersection(bounds).area else box
        top, bottom = box.y / bounds.h, (box.y + box.h) / bounds.h
        standing = compute_ramp(box.h / box.w, 1.5, 2.1)
        truncated = compute_ramp(bottom, 0.9, 0.96)
        wide = compute_ramp(box.w / bounds.side, 0.4, 0.52)
        low = compute_ramp(top, 0.36, 0.52)
        # Whoever is not truncated may be a speaker behind a lectern, or in a wheelchair.
        seated_low = (1 - standing) * low * (1 - wide) * (0.55 + 0.45 * truncated)
        self.size += rate * (math.log(box.side / bounds.side) - self.size)
        self.standing += rate * (standing - self.standing)
        self.close_up += rate * (truncated * max(wide, 1 - low) * (1 - standing) - self.close_up)
        self.wide += rate * (wide - self.wide)
        self.truncated += rate * (truncated - self.truncated)
        self.seated_low += rate * (seated_low - self.seated_low)


class SalienceModel:
    """Ranks tracks, excludes the audience, and finds who should replace a wrong subject."""

    def __init__(self) -> None:
        self._records = WeakKeyDictionary[ObjectTrack, _Record]()
        self._subject: _Record | None = None
        self._stage: tuple[Box, float] | None = None  # the latest standing subject, and when
        self._time_s = 0.0
        self._review_s = 0.0
        self._is_subject_doubtful = False

    def set_subject(self, track: ObjectTrack, time_s: float) -> None:
        self._subject = self._records.get(track)
        self._review_s = time_s - _REVIEW_INTERVAL_S + 1.0
        for record in self._records.values():
            record.advantage = 0.0
        self._update_stage(self._subject)

    def observe_run(
        self, run: DetectorRun, subject_track: ObjectTrack | None, is_whole_frame: bool
    ) -> None:
        """`subject_track` is None unless the subject is tracked."""
        frame = run.frame
        self._time_s = frame.time_s
        if is_whole_frame:
            self._review_s = frame.time_s
        if subject_track:
            self._bind_subject(subject_track)
        for track, (detection, _, _, visibility) in run.assignments.items():
            box, is_person = frame.to_world(detection.box), track.label == "person"
            if (record := self._records.get(track)) is None:
                patch = extract_pose_patch(frame, detection.box)
                record = _Record(box, box, patch, frame.time_s, frame.time_s, is_person)
                record.update_posture(detection.box, frame.bounds, 1.0)
                self._records[track] = record
            elif visibility > 0.3:
                record.is_person = is_person
                record.update_motion(frame, box)
                record.update_posture(detection.box, frame.bounds, 0.3 * visibility)
        self._update_stage(self._subject if subject_track else None)
        if self._subject:
            self._is_subject_doubtful = self._score_behaviour(self._subject) < 0.5

    def _bind_subject(self, track: ObjectTrack) -> None:
        """Move the subject's record to `track`, since the subject can change tracks."""
        record = self._records.get(track)
        self._subject = self._subject or record
        if self._subject and record is not self._subject:
            for previous in [t for t, each in self._records.items() if each is self._subject]:
                del self._records[previous]
            self._records[track] = self._subject

    def _update_stage(self, subject: _Record | None) -> None:
        if subject and subject.is_person and subject.standing > 0.7 and subject.has_changed:
            self._stage = subject.anchor_box, self._time_s
        elif self._stage and self._time_s - self._stage[1] > _STAGE_TIMEOUT_S:
            self._stage = None

    def is_eligible(self, track: ObjectTrack) -> bool:
        """False for the audience, and for a poster in a room that has had a presenter."""
        if (record := self._records.get(track)) is None:
            return True
        is_poster = record.is_person and self._stage is not None and record.frozen_s > _POSTER_S
        return self._compute_audience(record) < _MAX_AUDIENCE and not is_poster

    def compute_score(self, track: ObjectTrack) -> float:
        record = self._records[track]
        return self._score_behaviour(record) + 1.2 * record.size

    def find_challenger(self, tracks: list[ObjectTrack]) -> ObjectTrack | None:
        """The one of `tracks` that has led the subject for long enough, by a CUSUM test."""
        if (subject := self._subject) is None:
            return None
        threshold = self._score_behaviour(subject) + _CHALLENGE_MARGIN
        records = {t: self._records[t] for t in tracks if self._records[t] is not subject}
        for record in records.values():
            # Coming nearer than the subject is no reason to take over.
            score = self._score_behaviour(record) + 1.2 * min(record.size - subject.size, 0) / 2
            record.advantage = max(
                record.advantage + (score - threshold) * min(record.interval_s, 1), 0
            )
        best = max(records, key=lambda each: records[each].advantage, default=None)
        return best if best and records[best].advantage > _CHALLENGE_THRESHOLD else None

    def is_review_due(self, time_s: float) -> bool:
        """Whether the whole frame should be searched for a better subject."""
        if self._subject is None:
            return False
        is_challenged = any(
            each.advantage and time_s - each.time_s < 2 for each in self._records.values()
        )
        is_doubtful = is_challenged or self._is_subject_doubtful
        interval_s = _DOUBTFUL_REVIEW_INTERVAL_S if is_doubtful else _REVIEW_INTERVAL_S
        return time_s - self._review_s > interval_s

    def _compute_audience(self, record: _Record) -> float:
        """The probability that it is someone seated, low in the frame or in front of the stage."""
        below = 0.0
        if self._stage and record is not self._subject:
            stage = self._stage[0]
            below = compute_ramp((record.box.y - stage.y) / stage.h, 0.3, 0.45)
        seated = max(record.seated_low, below * (1 - record.standing) * (1 - record.wide))
        return record.is_person * seated * compute_ramp(record.travel, 2, 1)

    def _compute_elevation(self, record: _Record) -> float:
        """Whether it is on a wall or a screen. On a floor, whoever is larger has lower feet."""
        box = record.box
        elevations = (
            compute_ramp((other.box.y + other.box.h - box.y - box.h) / other.box.h, 0.2, 0.45)
            * compute_ramp(box.w / other.box.w, 0.7, 1.0)
            * compute_ramp(self._compute_audience(other), 0.7, 0.3)
            for other in self._records.values()
            if other.is_person and self._time_s - other.time_s < 3
        )
        return max(elevations, default=0.0)

    def _score_behaviour(self, record: _Record) -> float:
        score = 2.0 * record.activity - 2.5 * compute_ramp(record.frozen_s, 0.2, 1.5)
        if not record.is_person:
            return score
        return (
            score
            + max(record.standing * (1 - 0.5 * record.truncated), record.close_up)
            - 4.0 * self._compute_audience(record)
            - 3.0 * self._compute_elevation(record)
        )
