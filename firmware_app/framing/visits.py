"""Groups the frames in which one subject is tracked into a visit, bridging short losses."""

import math
from collections import Counter
from typing import Literal, NamedTuple

from firmware_app.geometry import Box, find_truncated_axes

_CONFIRMATION_S = 0.5  # a shorter track is a false positive
_UNCONFIRMED_TIMEOUT_S = 1.0
_EXIT_TIMEOUT_S = 6.0
_OCCLUSION_TIMEOUT_S = 20.0  # for a subject lost away from the edges that returns with the same ID
# A subject that is lost and acquired again gets a new ID. Its tracks are linked within these gates.
_MAX_LINK_GAP_S = 3.0
_MAX_LINK_DISTANCE = 2.0  # as a multiple of the larger box's side
_MIN_QUALITY_RATIO = 1.1
_SNAPSHOT_INTERVAL_S = 1.0
_TRUNCATED_QUALITY = 0.3  # factor on a snapshot's quality if an edge truncates the subject
VisitEventKind = Literal["start", "better picture", "end"]


class SubjectObservation(NamedTuple):
    """The tracked subject in one frame."""

    subject_id: int
    label: str | None
    box: Box
    confidence: float
    image_box: Box


class Visit(NamedTuple):
    """The interval in which one subject was present."""

    start_s: float
    last_tracked_s: float
    label: str | None  # the most frequent


def _is_linked(before: SubjectObservation, after: SubjectObservation, gap_s: float) -> bool:
    """Whether two observations, `gap_s` apart, are of one track."""
    if before.subject_id == after.subject_id:
        return True
    max_distance = _MAX_LINK_DISTANCE * max(before.box.side, after.box.side)
    is_near = math.dist(before.box.centre, after.box.centre) < max_distance
    return is_near and gap_s <= _MAX_LINK_GAP_S and before.label == after.label


class VisitSegmenter:
    """Emits the start and end of each visit, and selects the frames for its snapshot."""

    def __init__(self) -> None:
        self.current: Visit | None = None  # None until it is confirmed
        self._visit: Visit | None = None
        self._latest: SubjectObservation | None = None
        self._is_at_edge = False
        self._labels: Counter[str] = Counter()
        self._snapshot_quality = 0.0
        self._snapshot_s = 0.0

    def update(
        self, time_s: float, observation: SubjectObservation | None
    ) -> list[tuple[VisitEventKind, Visit]]:
        """Returns this frame's events. Any event but an end selects it as the snapshot."""
        timeout_s = _EXIT_TIMEOUT_S if self._is_at_edge else _OCCLUSION_TIMEOUT_S
        gap_s = time_s - self._visit.last_tracked_s if self._visit else 0
        has_timed_out = gap_s > (timeout_s if self.current else _UNCONFIRMED_TIMEOUT_S)
        is_other = observation and self._latest and not _is_linked(self._latest, observation, gap_s)
        events = self.end_visit() if has_timed_out or is_other else []
        if observation and (event := self._extend_visit(time_s, observation)) and self.current:
            events.append((event, self.current))
        return events

    def end_visit(self) -> list[tuple[VisitEventKind, Visit]]:
        ended = self.current
        self.current = None
        self._visit = None
        self._labels.clear()
        return [("end", ended)] if ended else []

    def _extend_visit(
        self, time_s: float, observation: SubjectObservation
    ) -> VisitEventKind | None:
        _, label, box, confidence, image_box = observation
        self._latest = observation
        self._is_at_edge = any(find_truncated_axes(box, image_box))
        self._labels.update([label] if label else [])
        label = self._labels.most_common(1)[0][0] if self._labels else None
        self._visit = Visit(self._visit.start_s if self._visit else time_s, time_s, label)
        if time_s - self._visit.start_s < _CONFIRMATION_S:
            return None
        is_new = self.current is None
        self.current = self._visit
        quality = confidence * box.intersection(image_box).side
        quality *= _TRUNCATED_QUALITY if self._is_at_edge else 1
        is_due = time_s - self._snapshot_s > _SNAPSHOT_INTERVAL_S
        if not (is_new or (is_due and quality > _MIN_QUALITY_RATIO * self._snapshot_quality)):
            return None
        self._snapshot_quality = quality
        self._snapshot_s = time_s
        return "start" if is_new else "better picture"
