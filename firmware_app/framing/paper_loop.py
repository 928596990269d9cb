"""The system of Liu et al. (2021): detect, track, and detect again on drift. It has no identity."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from firmware_app.association.frames import FrameRegistry, RegisteredFrame, extend_history
from firmware_app.association.identity import Identity
from firmware_app.camera.files import Frame
from firmware_app.detection.decode import Detection
from firmware_app.detection.detector import DetectionRequest
from firmware_app.detection.labels import resolve_labels
from firmware_app.framing.results import (
    EXCLUDED_REASON,
    TrackedObjects,
    TrackingResult,
    TrackSummary,
)
from firmware_app.framing.selection import OperatorSelection, Selection, UndoState
from firmware_app.framing.settings import TargetSettings
from firmware_app.geometry import IDENTITY_TRANSFORM, UNIT_BOX, Box, ImageTransform
from firmware_app.tracking.presets import find_preset
from firmware_app.tracking.track import Track
from firmware_app.tracking.validation import MIN_SIDE_PX

_DETECTION_THRESHOLD = 0.85  # the paper's T_detect
_RECOVERING_S = 3.0
_PREVIEW_INTERVAL_S = 0.7


@dataclass
class _Subject:
    track_id: int
    filter: Track
    frame: RegisteredFrame  # the latest
    tracked_s: float  # the latest time at which the drift test passed
    label: str | None
    is_excluded: bool = False  # by a `never` zone

    @property
    def is_tracking(self) -> bool:
        return self.filter.drift_result.ok and not self.is_excluded

    def process_frame(self, frame: RegisteredFrame, stops_on_drift: bool) -> None:
        transform = self.frame.transform.inverse.compose_with(frame.transform)
        if stops_on_drift and not self.is_tracking:
            self.filter.box = transform.transform_box(self.filter.box)
        elif frame is not self.frame:
            self.filter.update_model(update_long_term=False)
            self.filter.locate_target(frame.image, frame.time_s, transform)
        self.frame = frame
        self.tracked_s = frame.time_s if self.is_tracking else self.tracked_s


class PaperLoop:
    """Has the interface of `TargetManager`, and the same contract for detector requests."""

    target = None  # there is no gallery to export

    def __init__(self, settings: TargetSettings, labels: tuple[str, ...], preset: str) -> None:
        self._preset = find_preset(preset)
        self._zone = Box(*settings.zone or UNIT_BOX)
        self._has_detector = bool(labels)
        self._configured_labels = resolve_labels(settings.classes, labels) if labels else ()
        self._labels = self._configured_labels
        self._registry = FrameRegistry()
        self._subject: _Subject | None = None
        self._selection = OperatorSelection[_Subject](settings.box and Box(*settings.box))
        self._is_chosen = False
        self._pending_history: list[RegisteredFrame] = []  # from the pending request's frame
        self._ids = itertools.count(1)
        self._requested_s = -math.inf
        # The latest run's detections in world coordinates, only for a page to show.
        self._previews: list[TrackSummary] = []
        self.is_box_allowed: Callable[[Box], bool] = lambda _: True
        self.is_box_excluded: Callable[[Box], bool] = lambda _: False
        self.reason = ""
        self.subject_id = 0
        self.correction = None  # it never reviews a choice

    @property
    def label(self) -> str | None:
        return self._subject.label if self._subject else None

    @property
    def can_undo(self) -> bool:
        return bool(self._selection.undo_stack)

    @property
    def is_chosen(self) -> bool:
        return bool(self._selection.pending or (self._subject and self._is_chosen))

    def list_tracks(self) -> list[TrackSummary]:
        """The subject and, while previewing, the latest detections, each with a new id."""
        others = [each._replace(box=self._frame.to_image(each.box)) for each in self._previews]
        if not ((subject := self._subject) and subject.is_tracking):
            return others
        summary = TrackSummary(subject.track_id, subject.label, subject.filter.box, True)
        return [summary, *(each for each in others if each.box.iou(summary.box) < 0.5)]

    def select_target(
        self,
        frames: list[Frame],
        selection: Selection | None,
        labels: tuple[str, ...] = (),
    ) -> None:
        """Select by a box or a point in the first of `frames`, or else by class."""
        if isinstance(selection, Identity):
            self.reason = "the paper preset cannot follow an identity"
            return
        history = [self._registry.register_past_frame(each) for each in frames]
        state = UndoState(self._subject, self._labels, self._is_chosen)
        self._selection.begin_selection(history, selection, state)
        self._labels = labels or self._configured_labels or (() if selection else self._labels)
        self._subject = None
        self.reason = "the operator asked"

    def undo_selection(self) -> None:
        if state := self._selection.pop_undo_state():
            self._subject, self._labels = state.subject, state.labels
            self._is_chosen = state.is_chosen
            self.reason = "the operator undid a choice"
            self.subject_id += 1

    def process_frame(
        self,
        source: Frame,
        transform: ImageTransform = IDENTITY_TRANSFORM,
        is_previewing: bool = False,
    ) -> TrackingResult:
        """`transform` is the background's motion since the previous frame."""
        frame = self._frame = self._registry.register_frame(source, transform)
        self._previews = self._previews if is_previewing else []
        if self._pending_history:
            extend_history(self._pending_history, frame)
        self._selection.add_frame(frame)
        if isinstance(selection := self._selection.pending, Box):
            self._adopt_box(self._selection.history, selection, None, "the box was given")
        elif selection and not self._has_detector:
            self._adopt_tapped([])
        for state in self._selection.undo_stack:
            if state.subject:
                state.subject.process_frame(frame, bool(state.labels))
        result = self._track_subject(frame)
        return result._replace(request=self._request_run(frame, is_previewing))

    def _track_subject(self, frame: RegisteredFrame) -> TrackingResult:
        if (subject := self._subject) is None:
            has_goal = self._labels or self._selection.pending
            return TrackingResult("acquiring" if has_goal else "waiting")
        was_tracking = subject.is_tracking
        subject.process_frame(frame, bool(self._labels))
        box, (_, peak, apce, confidence) = subject.filter.box, subject.filter.drift_result
        subject.is_excluded = self.is_box_excluded(box)
        if subject.is_excluded:
            self.reason = EXCLUDED_REASON
        elif subject.is_tracking != was_tracking:
            self.reason = f"the drift test {'passed' if subject.is_tracking else 'failed'}"
        if subject.is_tracking:
            objects = TrackedObjects(box, box, subject.label)
            return TrackingResult("tracking", box, peak, apce, confidence, objects=objects)
        is_recent = frame.time_s - subject.tracked_s < _RECOVERING_S
        return TrackingResult("recovering" if is_recent else "searching", box, peak, apce)

    def update_deferred(self) -> None:
        if self._subject:
            self._subject.filter.update_model(update_long_term=False)

    def handle_detections(self, detections: list[Detection] | None) -> None:
        """Between frames: apply the pending request's result, if `detections` is one."""
        if detections is None or not self._pending_history:
            return
        history, self._pending_history = self._pending_history, []
        detections = [each for each in detections if min(each.box.size) >= MIN_SIDE_PX]
        self._previews = [
            TrackSummary(next(self._ids), each.label, history[0].to_world(each.box), False)
            for each in detections
        ]
        if self._selection.pending:
            if history is self._selection.history:
                self._adopt_tapped(detections)
        elif not (self._subject and self._subject.is_tracking):
            eligible = [each for each in detections if self._is_eligible(each, history)]
            if best := max(eligible, key=lambda each: each.score, default=None):
                reason = f"detected with a score of {best.score:.2f}"
                self._adopt_box(history, best.box, best.label, reason)

    def _request_run(self, frame: RegisteredFrame, is_previewing: bool) -> DetectionRequest | None:
        if self._pending_history or not self._has_detector:
            return None
        if self._selection.pending:
            trigger = "tap"
        elif self._labels and not (self._subject and self._subject.is_tracking):
            trigger = "apce" if self._subject else "acquire"
        elif is_previewing and frame.time_s - self._requested_s > _PREVIEW_INTERVAL_S:
            trigger = "preview"
        else:
            return None
        self._requested_s = frame.time_s
        self._pending_history = self._selection.history if trigger == "tap" else [frame]
        return DetectionRequest(self._pending_history[0].image, frame.bounds, 1.0, trigger=trigger)

    def _is_eligible(self, detection: Detection, history: list[RegisteredFrame]) -> bool:
        return (
            detection.score > _DETECTION_THRESHOLD
            and detection.label in self._labels
            and self._zone.to_absolute(history[0].bounds).contains(detection.box.centre)
            and self.is_box_allowed(history[-1].to_image(history[0].to_world(detection.box)))
        )

    def _adopt_tapped(self, detections: list[Detection]) -> None:
        box, best = self._selection.resolve_tap(detections, self._labels)
        self._labels = (best.label,) if best else self._labels
        label = best.label if best else None
        self._adopt_box(self._selection.history, box, label, "the operator tapped it")

    def _adopt_box(
        self, history: list[RegisteredFrame], box: Box, label: str | None, reason: str
    ) -> None:
        """Start the filter on `box` of the first frame, and run it through the rest."""
        first = history[0]
        tracker = Track(self._preset, first.image, box, first.time_s)
        self._subject = _Subject(next(self._ids), tracker, first, first.time_s, label)
        for frame in history[1:]:
            self._subject.process_frame(frame, bool(self._labels))
        self._is_chosen = self._selection.end_selection(
            lambda each: each.filter.box.contains(tracker.box.centre)
        )
        self.reason = reason
        self.subject_id += 1
