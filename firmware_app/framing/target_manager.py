"""Owns the choice of subject: acquisition, the operator's selection, undo and the previous one."""

import math
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakSet

from firmware_app.association.frames import FrameRegistry, RegisteredFrame, extend_history
from firmware_app.association.identity import Identity
from firmware_app.association.kalman import KalmanState
from firmware_app.association.parameters import Parameters, load_parameters
from firmware_app.association.scheduler import FRAME_BUDGET, DetectionScheduler, create_request
from firmware_app.association.target_tracker import State, TargetTracker
from firmware_app.association.tracks import DetectorRun, ObjectTrack, TrackSet
from firmware_app.camera.files import Frame
from firmware_app.detection.decode import Detection
from firmware_app.detection.detector import DetectionRequest
from firmware_app.detection.labels import resolve_labels
from firmware_app.framing.acquisition import TargetSelector
from firmware_app.framing.animals import ANIMAL_LABELS, is_candidate_label, vote_species
from firmware_app.framing.motion import StationaryDetector
from firmware_app.framing.results import (
    EXCLUDED_REASON,
    Correction,
    TrackedObjects,
    TrackingResult,
    TrackSummary,
)
from firmware_app.framing.salience import SalienceModel
from firmware_app.framing.selection import OperatorSelection, Selection, UndoState
from firmware_app.framing.settings import TargetSettings
from firmware_app.geometry import IDENTITY_TRANSFORM, Box, ImageTransform
from firmware_app.tracking.presets import find_preset
from firmware_app.tracking.validation import MIN_SIDE_PX

_GIVE_UP_S = 1.8  # the default, and only for a subject that a rule selected
_STATIONARY_S = 2.0  # a subject that has never moved can be replaced after this
_RETURN_CONFIRMATION_S = 0.7  # a return displaces the current subject, so it must last
_REASONS = {
    "tracking": "it was found again",
    "recovering": "it is hidden, or has changed suddenly",
    "searching": "it has been out of sight for some seconds",
}


class _PendingRun(NamedTuple):
    request: DetectionRequest
    history: list[RegisteredFrame]  # from the request's frame to the latest
    states: dict[ObjectTrack, KalmanState]
    targets: list[TargetTracker]


class TargetManager:
    """Every detector request must get one result, however late. No other request precedes it."""

    def __init__(
        self,
        settings: TargetSettings,
        labels: tuple[str, ...],
        preset: str = "default",
        parameters: Parameters | None = None,
        identity: Identity | None = None,
    ) -> None:
        """`labels` are the detector's classes, and empty if there is no detector.

        With `identity`, that subject is the initial selection.
        """
        self._settings = settings
        self._preset = find_preset(preset)
        self._has_detector = bool(labels)
        self._configured_labels = resolve_labels(settings.classes, labels) if labels else ()
        self._labels = self._configured_labels
        self._registry = FrameRegistry()
        self.tracks = TrackSet(parameters or load_parameters())
        self._scheduler = DetectionScheduler(self.tracks, settings.look_every_s)
        self._selector = TargetSelector(settings)
        self.target: TargetTracker | None = None
        self._previous: TargetTracker | None = None  # lost and replaced, and awaited until:
        self._return_deadline_s = 0.0
        self._previous_absent_s = 0.0
        self._pending: _PendingRun | None = None
        self._result_s = -math.inf
        # For a box in the latest frame: whether it may be acquired, and is in a `never` zone.
        self.is_box_allowed: Callable[[Box], bool] = lambda _: True
        self.is_box_excluded: Callable[[Box], bool] = lambda _: False
        initial = identity or (settings.box and Box(*settings.box))
        self._selection = OperatorSelection[TargetTracker](initial)
        self._is_chosen = False
        self._animals = WeakSet[TargetTracker]()  # the targets that a rule acquired as animals
        self.reason = ""  # for the present state
        self.subject_id = 0
        self.correction: Correction | None = None  # if the subject replaced a wrong choice

    @property
    def label(self) -> str | None:
        if self.target and self.target in self._animals:
            return vote_species(self.target.model.target_class.votes, self._labels)
        return self.target.label if self.target else None

    @property
    def can_undo(self) -> bool:
        return bool(self._selection.undo_stack)

    @property
    def is_chosen(self) -> bool:
        """Whether the operator selected the subject, and not a rule."""
        return bool(self._selection.pending or (self.target and self._is_chosen))

    @property
    def _targets(self) -> list[TargetTracker]:
        replaced = (each.subject for each in self._selection.undo_stack)
        return [each for each in (self.target, self._previous, *replaced) if each]

    def list_tracks(self) -> list[TrackSummary]:
        """Every detected object in the latest frame, and the subject."""
        target = self.target if self.target and self.target.state == "tracking" else None
        summaries = [TrackSummary(target.track.id, self.label, target.box, True)] if target else []
        for track in self.tracks.tracks:
            if track.existence > 0.4 and not (target and track is target.track):
                box = self.tracks.predict_box(track, self._frame)
                summaries.append(TrackSummary(track.id, track.label, box, False))
        return summaries

    def select_target(
        self,
        frames: list[Frame],
        selection: Selection | None,
        labels: tuple[str, ...] = (),
    ) -> None:
        """Select by a box or a point in the first of `frames`, by identity, or else by rule."""
        if not (selection or labels):
            labels = self._configured_labels or ((self.label,) if self.label else ())
        history = [self._registry.register_past_frame(each) for each in frames]
        state = UndoState(self.target, self._labels, self._is_chosen)
        self._selection.begin_selection(history, selection, state)
        self.target = self._previous = None
        self._labels = labels or self._labels
        self.reason = "the operator asked"
        self._scheduler.restart_sweep()

    def undo_selection(self) -> None:
        if state := self._selection.pop_undo_state():
            self.target, self._labels = state.subject, state.labels
            self._is_chosen, self._previous = state.is_chosen, None
            self.reason = "the operator undid a choice"
            self.subject_id += 1

    def process_frame(
        self,
        source: Frame,
        transform: ImageTransform = IDENTITY_TRANSFORM,
        is_previewing: bool = False,
    ) -> TrackingResult:
        """`transform` is the background's motion since the previous frame."""
        self.update_deferred()
        frame = self._frame = self._registry.register_frame(source, transform)
        if self._pending:
            extend_history(self._pending.history, frame)
        self._selection.add_frame(frame)
        self._resolve_selection(frame)
        self.tracks.delete_stale_tracks(frame.time_s, [each.track for each in self._targets])
        previous_state = self.target and self.target.state
        for each in self._targets:
            each.process_frame(frame)
        if self.target and self.target.state != previous_state:
            is_excluded = self.target.state != "tracking" and self.is_box_excluded(self.target.box)
            self.reason = EXCLUDED_REASON if is_excluded else _REASONS[self.target.state]
        self._apply_replacement_rules(frame)
        request = self._schedule_run(frame, is_previewing) if self._has_detector else None
        if (target := self.target) is None or not target.has_been_held:
            has_goal = self._labels or self._selection.pending or target
            state: State = "acquiring" if has_goal else "waiting"
            return TrackingResult(state, request=request)
        _, peak, apce, _ = target.filter.drift_result
        objects = None
        if target.state == "tracking":
            objects = TrackedObjects.from_target(target, frame)._replace(label=self.label)
        return TrackingResult(
            target.state, target.box, peak, apce, target.confidence, request, objects
        )

    def update_deferred(self) -> None:
        """Between frames: the model updates, which no command waits for."""
        for each in self._targets:
            each.update_models()

    def handle_detections(self, detections: list[Detection] | None) -> None:
        """Between frames: apply the pending request's result, if `detections` is one."""
        if detections is None or self._pending is None:
            return
        self.update_deferred()
        request, history, states, targets = self._pending
        frame = history[0]
        self._pending = None
        self._result_s = history[-1].time_s
        detections = [each for each in detections if min(each.box.size) >= MIN_SIDE_PX]
        if request.trigger == "tap":  # its frame is older than the tracks
            if self._selection.pending and frame is self._selection.history[0]:
                self._adopt_tapped(detections)
            return
        targets = [each for each in targets if each in self._targets]
        for each in targets:
            if state := each.claim_detection(frame, detections, self._labels or ("person",)):
                states[each.track] = state
        run = self.tracks.update_tracks(frame, request, detections, states)
        for each in targets:
            each.handle_run(run, history)
        salience = self._selector.salience
        if salience and (not self._is_chosen or self._is_acquiring(history[-1])):
            self._review_subject(salience, run, request, history)
        if self._is_acquiring(history[-1]):
            candidates = [d for d in detections if is_candidate_label(d.label, self._labels)]
            if self._selector.detect_animal_motion(frame, candidates):
                self._scheduler.restart_sweep()  # it would cross the view between two slow sweeps
            self._acquire_target(run, history)

    def _schedule_run(self, frame: RegisteredFrame, is_previewing: bool) -> DetectionRequest | None:
        if self.target:
            self._scheduler.observe_target(self.target)
        if self._pending:
            return None
        history = [frame]
        request: DetectionRequest | None
        if self._selection.pending:
            history = list(self._selection.history)
            request = create_request(history[0], "tap")
        else:
            is_acquiring = self._is_acquiring(frame)
            candidate = self._selector.pop_unconfirmed_box(frame) if is_acquiring else None
            needs_sweep = is_acquiring or self._previous is not None
            idle_s = round(frame.time_s - self._result_s, 6)
            request = self._scheduler.schedule_run(
                frame, idle_s, self.target, needs_sweep, candidate, is_previewing
            )
            salience = self._selector.salience
            if salience and self._is_reviewable and salience.is_review_due(frame.time_s):
                request = self._scheduler.schedule_review(frame) or request
            if request and not (is_previewing and request.region == frame.bounds):
                request = self._enlarge_animal(frame, request, candidate)
        if request is None:
            return None
        for each in self._targets:
            each.prepare_run()
        if (
            target := self._previous
            if self._previous and request.trigger == "acquire"
            else self.target
        ):
            request = request._replace(query=self._scheduler.create_query(frame, target))
        states = {track: track.state for track in self.tracks.tracks}
        self._pending = _PendingRun(request, history, states, self._targets)
        return request

    def _enlarge_animal(
        self, frame: RegisteredFrame, request: DetectionRequest, candidate: Box | None
    ) -> DetectionRequest:
        """Raise the resolution of a run that classifies an animal. A small cat is labelled dog."""
        box = candidate if not ANIMAL_LABELS.isdisjoint(self._labels) else None
        if self.target and self.target in self._animals and request.trigger == "periodic":
            box = self.target.binding.body
        if box is None:
            return request
        return create_request(frame, request.trigger, box)._replace(compute_budget=FRAME_BUDGET)

    def _resolve_selection(self, frame: RegisteredFrame) -> None:
        selection = self._selection.pending
        if isinstance(selection, Identity):
            target = TargetTracker.from_identity(self.tracks, self._preset, frame, selection)
            self._adopt_target(target, frame, "the enrolled subject has not been seen yet")
        elif isinstance(selection, Box):
            self._adopt_box(self._selection.history, selection, "the box was given")
        elif selection and not self._has_detector:
            self._adopt_tapped([])

    def _adopt_tapped(self, detections: list[Detection]) -> None:
        history = self._selection.history
        box, best = self._selection.resolve_tap(detections, self._labels)
        target = self._adopt_box(history, box, "the operator tapped it")
        if best:
            target.claim_detection(history[0], [best], ())

    def _adopt_box(
        self,
        history: list[RegisteredFrame],
        box: Box,
        reason: str,
        track: ObjectTrack | None = None,
    ) -> TargetTracker:
        visible = box.intersection(history[0].bounds)
        if not isinstance(self._selection.pending, Box) and min(visible.size) >= MIN_SIDE_PX:
            box = visible
        if track is None and len(history) == 1:  # a box from `list_tracks` keeps its ID
            track = next(
                (t for t in self.tracks.find_tracks(history[0], box, 0.85) if t.votes), None
            )
        target = TargetTracker(self.tracks, self._preset, history[0], box, track)
        target.binding.advance_filter(history[1:])
        self._adopt_target(target, history[-1], reason)
        return target

    def _adopt_target(self, target: TargetTracker, frame: RegisteredFrame, reason: str) -> None:
        box = target.filter.box
        self.target = target
        target.model.is_box_excluded = lambda box: self.is_box_excluded(box)
        self._is_chosen = self._selection.end_selection(lambda each: _is_tracking_at(each, box))
        self._stationary = StationaryDetector(frame, box)
        self.reason = reason
        self.subject_id += 1
        self.correction = None
        self._scheduler.restart_sweep()
        if self._selector.salience:
            self._selector.salience.set_subject(target.track, frame.time_s)

    def _apply_replacement_rules(self, frame: RegisteredFrame) -> None:
        if (target := self.target) and target.state == "tracking" and not self._is_chosen:
            self._stationary.update(frame, target.box)
            if reason := self._find_release_reason(target, frame):
                self.target, self.reason = None, reason
        if (previous := self._previous) is None:
            return
        if frame.time_s > self._return_deadline_s:
            self._previous = None
        elif previous.state != "tracking" or previous.track.existence < 0.4:
            self._previous_absent_s = frame.time_s
        elif frame.time_s - self._previous_absent_s > _RETURN_CONFIRMATION_S:
            self._previous = None
            if not _is_tracking_at(self.target, previous.box):
                self._adopt_target(previous, frame, "the earlier subject came back")

    def _find_release_reason(self, target: TargetTracker, frame: RegisteredFrame) -> str | None:
        """Why a tracked subject that a rule selected is no longer one, if so."""
        is_animal, track = target in self._animals, target.track
        if is_animal and self._labels and self.label not in self._labels:
            return f"the subject is a {self.label}"
        if not self._is_parked(frame):
            return None
        track.first_box = track.state.box  # it must move again to be acquired
        # The detector often misses a sleeping animal, so one detection at rest is enough.
        is_detected = (
            track.detected_state and track.detected_state.time_s > self._stationary.moved_s
        )
        return None if is_animal and is_detected else "the subject has parked"

    def _is_parked(self, frame: RegisteredFrame) -> bool:
        stationary_s = frame.time_s - self._stationary.moved_s
        return self._settings.moving_only and stationary_s > self._settings.parked_s

    @property
    def _is_reviewable(self) -> bool:
        """Whether a more salient track may replace the tracked subject."""
        is_fixed = self._is_chosen or self._settings.give_up_s == "never"
        is_tracking = self.target is not None and self.target.state == "tracking"
        return is_tracking and self.label == "person" and not is_fixed

    def _review_subject(
        self,
        salience: SalienceModel,
        run: DetectorRun,
        request: DetectionRequest,
        history: list[RegisteredFrame],
    ) -> None:
        """Score every track of `run`, and correct the rule's choice if it was wrong."""
        target = self.target if self.target and self.target.state == "tracking" else None
        salience.observe_run(
            run, target.track if target else None, request.region == run.frame.bounds
        )
        if not (target and self._is_reviewable):
            return
        detections = {
            track: each
            for track, each in self._list_candidates(run, history).items()
            if track.existence > 0.7 and self._selector.is_eligible(run.frame, track, each)
        }
        if track := salience.find_challenger(list(detections)):
            self._previous = None
            self._adopt_box(history, detections[track].box, "someone else is presenting", track)
            self.correction = "replaced" if salience.is_eligible(target.track) else "rejected"

    def _list_candidates(
        self, run: DetectorRun, history: list[RegisteredFrame]
    ) -> dict[ObjectTrack, Detection]:
        """The detections of a requested class, in allowed zones, but not the tracked subject's."""
        labels, target = self._labels or (self.label or "",), self.target
        return {
            track: each.detection
            for track, each in run.assignments.items()
            if is_candidate_label(each.detection.label, labels)
            and not (target and target.state == "tracking" and track is target.track)
            and self.is_box_allowed(history[-1].to_image(track.state.box))
        }

    def _is_acquiring(self, frame: RegisteredFrame) -> bool:
        """Whether a detection may become the subject."""
        if self._selection.pending or not (self._labels or self.label):
            return False
        if (target := self.target) is None:
            return True
        if target.state == "tracking":
            is_static = frame.time_s - self._stationary.moved_s > _STATIONARY_S
            is_poster = is_static and not self._stationary.has_ever_moved
            return not self._is_chosen and (is_poster or self._is_parked(frame))
        timeout_s = "never" if target.is_enrolled else self._settings.give_up_s
        if timeout_s is None:
            timeout_s = math.inf if self._is_chosen else _GIVE_UP_S
        return timeout_s != "never" and frame.time_s - target.held_s >= timeout_s

    def _acquire_target(self, run: DetectorRun, history: list[RegisteredFrame]) -> None:
        labels = self._labels or (self.label or "",)
        lost = self.target if self.target and self.target.state != "tracking" else None
        if lost and lost.confidence > self.tracks.parameters.enter_confidence:
            return  # this run has found it
        detections = self._list_candidates(run, history)
        must_move = self._settings.moving_only or self.target is not lost
        if track := self._selector.select_track(run.frame, detections, labels, must_move):
            if lost and not (self._is_chosen or self._previous):
                self._previous = lost
                self._return_deadline_s = lost.held_s + self._settings.return_s
                self._previous_absent_s = history[-1].time_s
            reason = f"detected with a score of {detections[track].score:.2f}"
            target = self._adopt_box(history, detections[track].box, reason, track)
            if detections[track].label in ANIMAL_LABELS:
                self._animals.add(target)


def _is_tracking_at(target: TargetTracker | None, box: Box) -> bool:
    return bool(target and target.state == "tracking" and target.box.compute_overlap(box) > 0.5)
