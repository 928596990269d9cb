"""Tracks one target, with a correlation filter on its most probable track."""

import math
from collections import Counter, deque
from typing import Literal

from firmware_app.association.binding import FilterBinding, compute_outer_box
from firmware_app.association.candidates import (
    FAMILIAR_SIMILARITY,
    Candidate,
    FilterSnapshot,
    score_candidates,
)
from firmware_app.association.descriptor import compute_descriptor
from firmware_app.association.frames import RegisteredFrame, is_discontinuous
from firmware_app.association.gallery import Gallery
from firmware_app.association.identity import Identity
from firmware_app.association.kalman import KalmanState
from firmware_app.association.target_class import TargetClass, find_whole
from firmware_app.association.target_model import TargetModel
from firmware_app.association.tracks import (
    Assignment,
    DetectorRun,
    ObjectTrack,
    TrackSet,
)
from firmware_app.detection.decode import Detection
from firmware_app.geometry import UNIT_BOX, Box, clamp, compute_ramp, find_truncated_axes
from firmware_app.tracking.patches import resample_region
from firmware_app.tracking.presets import TrackerPreset
from firmware_app.tracking.redetector import Redetector
from firmware_app.tracking.track import Track

State = Literal["waiting", "acquiring", "tracking", "recovering", "searching"]
_RECOVERING_S = 3.0
_LONG_ABSENCE_S = 60.0
_EXEMPLAR_BOX = Box(0, 0, 192, 192)
_EXEMPLAR_SIDES = 4.5
_BACKGROUND_INTERVAL_S = 0.3
_REDETECTION_INTERVAL_S = 0.03
_SAME_OBJECT_IOU = 0.6
_STEADY_HAZARD = 0.2  # above it, the filter may have just left its object
_STEADY_CONFIDENCE = 0.975
_STEADY_INTERVAL_S = 0.19  # between scorings of a steady target's appearance
_STATIC_TIMEOUT_S = 3.0
_MAX_STEP_S = 0.25


class TargetTracker:
    """The correlation filter measures `track` on every frame. Detections measure all tracks."""

    def __init__(
        self,
        tracks: TrackSet,
        preset: TrackerPreset,
        frame: RegisteredFrame,
        box: Box,
        track: ObjectTrack | None = None,
    ) -> None:
        """The target is `box` of `frame`, which is `track` if it has been detected."""
        self._tracks = tracks
        self._parameters = tracks.parameters
        self._dt_s = 0.0
        self.filter = Track(preset, frame.image, box, frame.time_s)
        self.binding = FilterBinding(
            tracks, self.filter, track or tracks.create_track(frame, box), frame
        )
        self._descriptor = compute_descriptor(frame.image, box)
        gallery = Gallery([self._descriptor], [], frame.illumination)
        target_class = TargetClass(track.votes.copy(), UNIT_BOX, 1.0, 1) if track else TargetClass()
        self.model = TargetModel(tracks, gallery, target_class, self.track.state)
        self.model.posterior[self.track].prior = 1.0
        self.model.add_entry(self.track, frame, 1.0, self._descriptor)
        self.state: State = "tracking"
        self.confidence = 1.0
        self.box = box
        self.held_s = frame.time_s  # of the latest frame in the state `tracking`
        self.is_enrolled = False
        self.run_count = 0  # of the detector
        self._exemplar = frame, box  # the latest view that was safe to learn
        self._novelty = 0.0  # the probability that the filter has left its object since:
        self._scored_s = -math.inf
        self._recent_frames = deque([frame], maxlen=3)
        self._changed_frame = frame  # the latest that differed from its predecessor
        self._is_update_pending = False
        self._redetector = Redetector()
        self._redetected_s = -math.inf
        self._probe_count = 0
        self._snapshot = FilterSnapshot(self.track, box, 1.0, True, 1.0, 1.0)

    @classmethod
    def from_identity(
        cls, tracks: TrackSet, preset: TrackerPreset, frame: RegisteredFrame, identity: Identity
    ) -> "TargetTracker":
        """A target that has been absent for a long time."""
        self = cls(tracks, preset, RegisteredFrame(identity.image, frame.time_s), identity.box)
        size = identity.box.with_side(identity.side_fraction * frame.bounds.side).size
        self.filter.reset_position(Box.from_centre(frame.bounds.centre, size), frame.time_s)
        self.binding.frame, self.binding.offset = frame, identity.framing
        self.state, self.held_s, self.is_enrolled = "searching", -math.inf, True
        self.track.state = KalmanState(frame.to_world(self.binding.body), frame.time_s)
        past_s = frame.time_s - _LONG_ABSENCE_S
        gallery = Gallery([*identity.descriptors], [*identity.embeddings], identity.illumination)
        target_class = TargetClass()
        if identity.label:
            target_class = TargetClass(Counter({identity.label: 300}), identity.framing, 1.0, 10)
        self.model = TargetModel(
            tracks, gallery, target_class, self.track.state._replace(time_s=past_s)
        )
        self.model.departure_s = _LONG_ABSENCE_S
        self.model.add_entry(self.track, frame, 1.0, self._descriptor)
        return self

    def export_identity(self) -> Identity:
        (frame, box), model = self._exemplar, self.model
        region = Box.from_centre(box.centre, (_EXEMPLAR_SIDES * box.side,) * 2)
        return Identity(
            self.label,
            model.target_class.framing,
            resample_region(frame.image, region, *map(int, _EXEMPLAR_BOX.size)),
            box.to_relative(region).to_absolute(_EXEMPLAR_BOX),
            self._to_target_box(model.held_state).side / self.binding.frame.bounds.side,
            model.gallery.illumination,
            tuple(model.gallery.descriptors),
            tuple(model.gallery.embeddings),
        )

    @property
    def label(self) -> str | None:
        return self.model.target_class.label

    @property
    def has_been_held(self) -> bool:
        return self.held_s > -math.inf

    @property
    def track(self) -> ObjectTrack:
        return self.binding.track

    @property
    def is_anomalous(self) -> bool:
        """Whether the filter's box is far less like the gallery than it usually is."""
        anomaly = self.model.posterior[self.track].appearance.get("colour_anomaly", 0)
        return anomaly < -self._parameters.max_anomaly

    @property
    def is_steady(self) -> bool:
        """Whether the filter is surely on the target, so that little needs checking or learning."""
        is_confident = self.state == "tracking" and self.confidence > _STEADY_CONFIDENCE
        return is_confident and self.binding.is_measuring and self._novelty < 1 - _STEADY_CONFIDENCE

    @property
    def _may_learn(self) -> bool:
        """An uninterrupted track needs less confidence, so that its appearance may change."""
        continuation = min(self.confidence, self.model.posterior[self.track].prior)
        return self.confidence > self._parameters.learn_confidence or continuation > 0.7

    def process_frame(self, frame: RegisteredFrame) -> None:
        if self._is_idle(frame):
            return
        was_on_object = self.state == "tracking" and self.binding.hazard < _STEADY_HAZARD
        self._dt_s = clamp(frame.time_s - self.binding.frame.time_s, 0.0, _MAX_STEP_S)
        self._recent_frames.append(frame)
        if frame is not self.binding.frame:
            self.binding.advance_filter([frame])
        is_part = self.model.target_class.is_part
        if self.binding.gate_filter(self.model.posterior.list_duplicates(), is_part):
            self.binding.measure_track(self._dt_s, is_part, self.state != "tracking")
            self._novelty += self.binding.hazard * (1 - self._novelty)
            self.model.posterior[self.track].prior *= 1 - self.binding.hazard
        has_left = was_on_object and self.binding.hazard > _STEADY_HAZARD
        if has_left and is_discontinuous(self._recent_frames):
            self.model.interrupted_s = frame.time_s
        is_due = not self.is_steady or frame.time_s - self._scored_s > _STEADY_INTERVAL_S
        if is_due or self.model.is_box_excluded(self.filter.box):
            self._score_filter(frame)
            self._update_confidence(self.track)
        is_doubtful = self.confidence < self._parameters.learn_confidence or self.is_anomalous
        is_detectable = self.model.target_class.is_detectable
        is_doubtful |= self.filter.similarity < FAMILIAR_SIMILARITY and not is_detectable
        is_detected = is_detectable and self.track.existence > 0.5 and self.confidence > 0.6
        if is_doubtful and frame.is_blank:
            self.model.interrupted_s = frame.time_s
        elif is_doubtful and not is_detected:
            self._redetect(frame)
        else:
            self._redetector.reset()
        self._update_state(frame)
        self._is_update_pending = True

    def update_models(self) -> None:
        """Learn from the latest frame. No command waits for this."""
        if not self._is_update_pending:
            return
        self._is_update_pending = False
        frame, box, model = self.binding.frame, self.filter.box, self.model
        is_missed = self.track.existence * model.target_class.detection_rate < -0.25
        may_learn = (
            self._may_learn and self.binding.is_clear and not (self.is_anomalous or is_missed)
        )
        self.filter.update_model(update_long_term=may_learn, may_postpone=self.is_steady)
        if self.state == "tracking":
            model.gallery.update_typical(model.posterior[self.track].appearance, self._dt_s)
        else:
            model.gallery.discard_pending()
        if may_learn and box.intersection(frame.bounds).area > 0.8 * box.area:
            model.gallery.add_descriptor(frame, box)
            self._exemplar, model.confirmed_state = (frame, box), self.track.state
        is_detected = self.binding.is_measuring and self.track.existence > 0.8
        is_continued = model.posterior[self.track].prior > 0.1 and (
            self.confidence > self._parameters.exit_confidence
        )
        rate_hz = 0.0
        if self.confidence > self._parameters.learn_confidence and (
            self.binding.is_clear or is_detected
        ):
            rate_hz = self._parameters.commit_rate_hz
        elif is_continued and self.binding.is_clear and is_detected:  # as after a change of light
            rate_hz = self._parameters.commit_rate_hz / 4
        model.posterior.commit_evidence(self.track, 1 - math.exp(-rate_hz * self._dt_s))

    def prepare_run(self) -> None:
        """Call this when a detector run is requested on the latest frame."""
        self.run_count += 1
        self._snapshot = FilterSnapshot(
            self.track,
            self.filter.box,
            self.confidence,
            self.binding.is_measuring,
            self.filter.similarity,
            self.model.gallery.compare_colour(self._descriptor),
        )

    def claim_detection(
        self, frame: RegisteredFrame, detections: list[Detection], whole_labels: tuple[str, ...]
    ) -> KalmanState | None:
        """Before association, find the detection of a target with no class, or that is a part.

        Returns the state of its track at that detection.
        """
        (track, box, confidence, _, similarity, _), model = self._snapshot, self.model
        is_familiar = confidence > 0.8 and similarity > 0.5  # otherwise it may be an occluder's
        detection = None
        if track is self.track and model.target_class.is_part:
            detection = find_whole(box, detections, tuple(model.target_class.votes))
        elif track is self.track and not self.label and is_familiar:
            detection = model.target_class.learn_framing(
                box, frame.bounds, detections, whole_labels
            )
        if detection is None:
            return None
        if detection.embedding is not None and not model.gallery.embeddings:
            model.gallery.add_embedding(detection.embedding, frame.time_s)
        self.binding.offset = box.to_relative(detection.box)
        for duplicate in self._tracks.find_tracks(frame, detection.box, _SAME_OBJECT_IOU):
            if duplicate is not track:
                self._tracks.tracks.remove(duplicate)
        track.state = track.state._replace(box=frame.to_world(detection.box), time_s=frame.time_s)
        if self.state == "tracking":
            model.held_state = model.confirmed_state = track.state
        return track.state

    def handle_run(self, run: DetectorRun, history: list[RegisteredFrame]) -> None:
        """Update from a detector run on the first frame of `history`."""
        model, snapshot = self.model, self._snapshot
        measured = snapshot.track if snapshot.is_measuring else None
        assignments = model.move_priors(run, measured)
        candidates = score_candidates(model, self.filter, snapshot, run.frame, assignments)
        refit = next((track for track, each in candidates.items() if each.is_refit), None)
        if refit and measured is self.track:
            model.posterior.move_priors({refit: dict.fromkeys((refit, measured), 1.0)})
            box = run.frame.to_world(assignments[refit].detection.box)
            self.binding.track, refit.state = refit, refit.state._replace(box=box)
            self._move_filter(history, candidates[refit].box)
        self._update_confidence()
        if self.track is snapshot.track and self.track in candidates and self.label and not refit:
            self._correct_filter(assignments[self.track], history, candidates[self.track])
        self._bind_best_track(history, {track: each.box for track, each in candidates.items()})
        if self._may_learn:
            self._learn_from_run(run, candidates)
        for track in candidates:
            model.posterior[track].save_detected()

    def _to_target_box(self, state: KalmanState) -> Box:
        return self.model.target_class.framing.to_absolute(self.binding.frame.to_image(state.box))

    def _is_idle(self, frame: RegisteredFrame) -> bool:
        """Whether to skip `frame`: the target is long lost, and the scene has been static."""
        if self.state != "searching" or frame.differs_from(self._changed_frame):
            self._changed_frame = frame
        is_static = frame.time_s - self._changed_frame.time_s > _STATIC_TIMEOUT_S
        return is_static and frame.time_s - self.binding.frame.time_s < 0.8 * _MAX_STEP_S

    def _score_filter(self, frame: RegisteredFrame) -> None:
        """Add the appearance of the filter's box to the evidence for its track."""
        track, model, similarity = self.track, self.model, self.filter.similarity
        elapsed_s = min(frame.time_s - self._scored_s, _MAX_STEP_S)
        interval_s = _BACKGROUND_INTERVAL_S * (4 if self.is_steady else 1)
        novelty, self._novelty, self._scored_s = self._novelty, 0.0, frame.time_s
        if not self.binding.is_measuring:
            return
        hypothesis = model.posterior[track]
        # A sudden rise in similarity, as when a cover is lifted, also shows another object.
        rise = math.log(similarity + 1e-3) - hypothesis.appearance.get("filter_similarity", 0)
        if rise > math.log(2) and similarity > FAMILIAR_SIMILARITY and self.state != "tracking":
            novelty, track.existence, track.votes = 1.0, 0.0, Counter()
        if novelty > _STEADY_HAZARD or frame.time_s % interval_s < elapsed_s:
            hypothesis.background = model.gallery.compare_background(frame, self.filter.box)
        self._descriptor = model.gallery.describe_box(frame, self.filter.box)
        model.add_entry(track, frame, novelty, self._descriptor)
        decay = math.exp(-elapsed_s / self._parameters.appearance_time_constant_s)
        rate = clamp(rise, 1 - (1 - novelty) * decay, 1)
        model.add_appearance(track, frame, self._descriptor, rate, similarity)

    def _update_confidence(self, *changed: ObjectTrack) -> None:
        """Sum the posterior over the filter's track, and any duplicates of it."""
        frame, body = self.binding.frame, self.binding.body
        self.model.update_posterior(
            frame, None if self.binding.is_measuring else self.track, *changed
        )
        self.confidence = sum(
            each.probability
            for track, each in self.model.posterior.items()
            if track is self.track
            or (
                each.probability > 0.01
                and self._tracks.predict_box(track, frame).iou(body) > _SAME_OBJECT_IOU
            )
        )
        if self.model.is_box_excluded(self.filter.box):
            self.confidence = 0.0

    def _update_state(self, frame: RegisteredFrame) -> None:
        parameters, model = self._parameters, self.model
        is_detected = (
            self.track.existence * model.target_class.compute_agreement(self.track.label) > 0.5
        )
        threshold = parameters.enter_confidence
        if self.state == "tracking":
            threshold = parameters.exit_confidence
        elif self.state == "recovering" and is_detected and self.binding.is_clear:
            threshold = parameters.recover_confidence
        self.box = self.filter.box
        presence = sum(each.probability for t, each in model.posterior.items() if t.existence > 0.3)
        model.departure_s += self._dt_s * compute_ramp(presence, 0.25, 0.05)
        if self.confidence > threshold:
            if frame.time_s - self.held_s > 0.3 and self.filter.consistency < 0.7:
                self.filter.retrain_model(frame.image, self.box)  # it has learned the occluder
            self.state, self.held_s = "tracking", frame.time_s
            if self.binding.hazard < _STEADY_HAZARD and self.binding.is_measuring:
                model.held_state, model.departure_s = self.track.state, 0.0
                if not any(find_truncated_axes(self.box, frame.bounds)):
                    model.held_descriptor = self._descriptor
        elif frame.time_s - self.held_s < _RECOVERING_S:
            self.state = "recovering"
        else:
            self.state, self.box = "searching", self._to_target_box(model.held_state)

    def _redetect(self, frame: RegisteredFrame) -> None:
        """Probe one window with the long-term filter, and make a track of any match."""
        if frame.time_s - self._redetected_s < _REDETECTION_INTERVAL_S:
            return
        self._redetected_s, model = frame.time_s, self.model
        self._probe_count += 1
        states = model.predict_states(frame.time_s)
        expected = self._to_target_box(states[self._probe_count % 2])
        if (match := self._redetector.find_candidate(self.filter, frame.image, expected)) is None:
            return
        body = compute_outer_box(model.target_class.framing, match.box)
        overlapping = self._tracks.find_tracks(frame, body, 0.3)
        if self.track in overlapping and not model.target_class.is_detectable:
            if self.filter.is_outscored(match.similarity):
                self._move_filter([frame], match.box)
            return
        detected = [
            each
            for each in overlapping
            if each.existence > 0 and each in model.posterior and self.label in (each.label, None)
        ]
        if detected == [self.track]:
            return
        descriptor = model.gallery.describe_box(frame, match.box)
        if (track := next((each for each in detected if each is not self.track), None)) is None:
            track = self._tracks.create_track(frame, body)
            model.add_entry(track, frame, 1.0, descriptor)
        model.add_appearance(track, frame, descriptor, 1.0, match.similarity)
        model.posterior[track].background = model.gallery.compare_background(frame, match.box)
        self._update_confidence(track)
        self._bind_best_track([frame], {track: match.box})

    def _bind_best_track(
        self, history: list[RegisteredFrame], boxes: dict[ObjectTrack, Box]
    ) -> None:
        """Move the filter to one of `boxes` in the first frame, if its track is more probable."""
        posterior = self.model.posterior
        own = posterior[self.track].probability
        best = max(boxes, key=lambda each: posterior[each].probability, default=self.track)
        if posterior[best].probability > min(3 * own + 0.002, own + 0.1):
            self.binding.track = best
            self._move_filter(history, boxes[best])
            self._update_confidence()

    def _move_filter(self, history: list[RegisteredFrame], box: Box) -> None:
        log_similarity = self.model.posterior[self.track].appearance.get("filter_similarity", 0)
        self.binding.move_filter(history, box, log_similarity < math.log(FAMILIAR_SIMILARITY))

    def _correct_filter(
        self, assignment: Assignment, history: list[RegisteredFrame], candidate: Candidate
    ) -> None:
        """Reinitialize a filter that has left its detection, or whose shape keeps disagreeing."""
        detection, past_box, box = assignment.detection, self._snapshot.box, candidate.box
        target_class = self.model.target_class
        framing, offset = target_class.framing, past_box.to_relative(detection.box)
        if target_class.is_part:
            is_inside = past_box.compute_overlap(detection.box) > 0.5
            similarity = candidate.similarity or 0
            is_outscored = self.filter.is_outscored(similarity)
            if self.state != "tracking":
                is_outscored = not is_inside or similarity > 2 * self.filter.similarity
            if is_outscored:
                self._move_filter(history, box)
            elif is_inside and self.state == "tracking":
                target_class.framing = framing.interpolate_to(offset, 0.2 * self.confidence)
        elif past_box.compute_overlap(box) < 0.5 or not self._snapshot.is_measuring:
            if self._snapshot.is_measuring and candidate.colour_gain < 0:
                return
            self._move_filter(history, box)
            is_unfamiliar = self.filter.similarity < FAMILIAR_SIMILARITY
            if assignment.visibility > 0.9 and self._may_learn and is_unfamiliar:
                self.filter.confirm_target()
        else:
            self.binding.refit_shape(assignment, candidate, self._snapshot, framing)

    def _learn_from_run(self, run: DetectorRun, candidates: dict[ObjectTrack, Candidate]) -> None:
        model, assignment = self.model, run.assignments.get(self.track)
        own_box = assignment.detection.box if assignment else self._snapshot.box
        if assignment or self._snapshot.similarity > FAMILIAR_SIMILARITY:
            for track, candidate in candidates.items():
                other = run.assignments[track].detection
                if other.box.compute_overlap(own_box) < 0.2 and other.score > 0.3:
                    model.add_distractor(track, candidate.descriptor, other)
        if assignment is None:
            # A miss describes the detector only if the filter is surely still on the target.
            weight = run.misses.get(self.track, 0) * clamp(2 * self.filter.similarity - 0.8, 0, 1)
            model.target_class.record_run(None, weight)
            return
        detection = assignment.detection
        model.target_class.record_run(detection)
        is_whole = self.binding.is_clear and not model.target_class.is_part
        if (
            is_whole
            and self.binding.offset.iou(model.target_class.framing) > self._parameters.refit_iou
        ):
            model.target_class.learned_framing = self.binding.offset
        model.confirmed_state, model.departure_s = self.track.state, 0.0
        model.held_state = max(model.held_state, self.track.state, key=lambda each: each.time_s)
        if assignment.visibility > 0.85 and detection.embedding is not None:
            model.gallery.add_embedding(detection.embedding, run.frame.time_s)
        if is_whole and self.filter.similarity < FAMILIAR_SIMILARITY and self.binding.hazard < 0.1:
            self.filter.confirm_target()
