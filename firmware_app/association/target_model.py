"""What is known of the target, and the evidence that each track is it."""

import math
from collections.abc import Callable
from dataclasses import replace

from firmware_app.association.descriptor import Descriptor
from firmware_app.association.frames import RegisteredFrame
from firmware_app.association.gallery import NEUTRAL_SIMILARITY, Gallery
from firmware_app.association.kalman import KalmanState
from firmware_app.association.parameters import Features, compute_logit
from firmware_app.association.posterior import TargetPosterior, blend_features, mix_features
from firmware_app.association.target_class import TargetClass
from firmware_app.association.tracks import Assignment, DetectorRun, ObjectTrack, TrackSet
from firmware_app.detection.decode import Detection
from firmware_app.geometry import Box, clamp, compute_ramp, find_truncated_axes

# Over which an absence comes to count as a departure: for a person at an edge, and otherwise.
_EXIT_RANGE_S = 1.0, 2.0
_DISAPPEARANCE_RANGE_S = 4.0, 8.0
_RESTORATION_RANGE_S = 3.0, 2.0
_SUDDEN_S = 0.8
_MIN_CROSSING_PROBABILITY = 0.15  # of a known distractor's detection continuing another track
_MAX_PLAUSIBLE_DISTANCE = 3.0  # on the sum of `compute_distances` in x and y


class TargetModel:
    """Turns measurements of tracks into the features of `Parameters.target_weights`."""

    def __init__(
        self, tracks: TrackSet, gallery: Gallery, target_class: TargetClass, state: KalmanState
    ) -> None:
        self._tracks = tracks
        self._parameters = tracks.parameters
        self._lost_parameters = replace(
            tracks.parameters, speed_sigma_ratio=tracks.parameters.lost_speed_sigma_ratio
        )
        self.weights = tracks.parameters.target_weights
        self.gallery = gallery
        self.target_class = target_class
        self.posterior = TargetPosterior()
        # The target when it was last tracked, and when it was last detected or learned:
        self.held_state = self.confirmed_state = state
        self.departure_s = 0.0  # since it was held, not counting while a detected track may be it
        self.held_descriptor = gallery.descriptors[-1]
        self.interrupted_s = -math.inf  # a loss to a blank image or a jump suggests no departure
        # The posterior is conditioned on the target not being at such a box of the latest frame.
        self.is_box_excluded: Callable[[Box], bool] = lambda _: False

    def predict_states(self, time_s: float) -> list[KalmanState]:
        """Where a lost target may be: it moved on, the filter had drifted, or it has stopped."""
        stopped = self.confirmed_state._replace(velocity=0j)
        states = self.held_state, self.confirmed_state, stopped
        return [each.predict(time_s, self._lost_parameters) for each in states]

    def add_entry(
        self,
        track: ObjectTrack,
        frame: RegisteredFrame,
        novelty: float,
        descriptor: Descriptor,
        is_detected: bool = False,
    ) -> None:
        """With probability `novelty`, `track` has a new object. Describe where and when."""
        held, parameters = self.held_state, self._parameters
        sigma = parameters.part_sigma if self.target_class.is_part else parameters.detection_sigma
        predictions = self.predict_states(frame.time_s)
        distances = (each.compute_distances(track.state.box, sigma) for each in predictions)
        x, y, height, spread = min(distances, key=sum)
        absence_s = max(frame.time_s - held.time_s, 0)
        held_box = frame.to_image(held.box)
        is_at_edge = any(find_truncated_axes(held_box, frame.bounds))
        has_exited = is_at_edge and self.target_class.label == "person"
        is_interrupted = self.interrupted_s > held.time_s
        # Only a jump of the image explains a speed that no object has.
        is_sudden = not is_interrupted and absence_s < _SUDDEN_S
        farness = 1 - math.exp(-(x + y + spread) / 3)
        entry = {
            "entry": 1.0,
            "offset": 0.0,  # of a mixture's log odds from those of its mean features
            "absence": min(math.log1p(absence_s / 0.3) / 3, 1),
            "distance": x + y + 2 * max(x + y - _MAX_PLAUSIBLE_DISTANCE, 0) * is_sudden,
            "spread": spread,
            "far": farness,
            # A small object has more lookalikes in an image than a large one.
            "clutter": farness * math.log(frame.bounds.side / held_box.side),
            "size_distance": height,
            "detection_entry": is_detected,
            "entry_template": float(self.held_descriptor.template @ descriptor.template) - 0.5,
            "entry_after_exit": is_at_edge,
            "blackout_entry": is_interrupted and absence_s < _DISAPPEARANCE_RANGE_S[0],
            # 1 once it has been detected beside the target, until a detection says that it is new.
            "exclusion": 0.0 if is_detected else self.posterior[track].entry.get("exclusion", 0.0),
            "return": compute_ramp(
                self.departure_s, *_EXIT_RANGE_S if has_exited else _DISAPPEARANCE_RANGE_S
            ),
        }
        hypothesis = self.posterior[track]
        hypothesis.entry = mix_features(hypothesis.entry, entry, novelty, self.weights)
        hypothesis.reid_weight *= 1 - novelty

    def add_appearance(
        self,
        track: ObjectTrack,
        frame: RegisteredFrame,
        descriptor: Descriptor,
        rate: float,
        similarity: float | None = None,
    ) -> None:
        """`similarity` is the correlation filter's, if it has scored the track."""
        hypothesis = self.posterior[track]
        sample = self.gallery.compare_descriptor(frame, descriptor)
        similarity = self._parameters.unscored_similarity if similarity is None else similarity
        sample["filter_similarity"] = math.log(clamp(similarity, 0.1, 1.2))
        hypothesis.appearance = blend_features(hypothesis.appearance, sample, rate)

    def add_embedding(
        self, track: ObjectTrack, frame: RegisteredFrame, assignment: Assignment
    ) -> None:
        """An ambiguous association, as after a crossing, also discounts earlier embeddings."""
        hypothesis, detection = self.posterior[track], assignment.detection
        hypothesis.reid_weight *= assignment.sources.get(track, 0) ** 0.5
        is_cut = find_truncated_axes(detection.box, frame.bounds)[0]
        quality = 0.7 * compute_ramp(assignment.visibility, 0.5, 0.95) * (0.5 if is_cut else 1)
        if quality and self.gallery.embeddings and (embedding := detection.embedding) is not None:
            hypothesis.reid_weight += quality * (1 - hypothesis.reid_weight)
            sample = self.gallery.compare_embedding(embedding)
            rate = quality / hypothesis.reid_weight
            hypothesis.reid = blend_features(hypothesis.reid, sample, rate)
            hypothesis.embedded_s = frame.time_s

    def add_distractor(
        self, track: ObjectTrack, descriptor: Descriptor, detection: Detection
    ) -> None:
        """`track` was detected beside the target, so it is another object."""
        self.posterior[track].entry = self.posterior[track].entry | {"exclusion": 1.0}
        self.gallery.add_distractor(track.id, descriptor.colour, detection.embedding)

    def move_priors(
        self, run: DetectorRun, measured: ObjectTrack | None
    ) -> dict[ObjectTrack, Assignment]:
        """Apply the association of `run`, and return the detected tracks that may be the target.

        The correlation filter was on `measured`, whose prior a doubtful detection does not take.
        """
        # After a long loss, a detection where the target was last seen may be anyone who enters.
        recency = compute_ramp(run.frame.time_s - self.held_state.time_s, *_RESTORATION_RANGE_S)
        for track, fraction in run.restorations.items():
            self.posterior.restore_detected(track, recency * fraction, self.weights)
        candidates = {t: each for t, each in run.assignments.items() if self._is_candidate(t)}
        flows = {track: each.sources for track, each in candidates.items()}
        for track, sources in flows.items():
            # Successive runs are not independent, so slight ambiguities must not accumulate.
            if self.gallery.is_distractor(track.id):
                flows[track] = {t: p for t, p in sources.items() if p > _MIN_CROSSING_PROBABILITY}
        if measured in flows:
            moved = sum(each.get(measured, 0) for t, each in flows.items() if t is not measured)
            flows[measured] = flows[measured] | {measured: 1 - moved}
        self.posterior.move_priors(flows)
        for track, weight in run.misses.items():
            if track in self.posterior:
                # The detector fails on a pose, so each further miss says less.
                miss_rate = self._parameters.miss_rate * min(1 + track.existence, 1)
                miss_rate *= self.target_class.miss_evidence
                self.posterior[track].prior *= 1 - miss_rate * weight
        return candidates

    def update_posterior(
        self, frame: RegisteredFrame, coasting: ObjectTrack | None, *changed: ObjectTrack
    ) -> None:
        """Describe the `changed` tracks again, or else all of them."""
        posterior = self.posterior
        for track in [each for each in posterior if each not in self._tracks.tracks]:
            del posterior[track]
        features = {}
        for track in changed or posterior:
            shared = self._describe_track(track, frame)
            shared["coasting"] = math.log1p(3 * max(frame.time_s - track.state.time_s, 0)) * (
                track is coasting
            )
            posterior[track].continuation_offset = self._compute_relighting_offset(track, shared)
            features[track] = shared, self._describe_entry(track, shared)
        posterior.update_probabilities(
            features,
            self.weights,
            lambda track: self.is_box_excluded(self._tracks.predict_box(track, frame)),
        )

    def _is_candidate(self, track: ObjectTrack) -> bool:
        if track in self.posterior:
            return True
        if track.votes & self.target_class.votes:
            return True
        size_ratio = track.state.box.side / self.held_state.box.side
        return not self.target_class.is_part and 1 / 4 < size_ratio < 4

    def _compute_reid_validity(self, track: ObjectTrack) -> float:
        """0 with no embeddings, or if the camera has switched between colour and grey."""
        change = self.posterior[track].appearance.get("saturation_change", 0)
        return bool(self.gallery.embeddings) * (1 - change)

    def _describe_track(self, track: ObjectTrack, frame: RegisteredFrame) -> Features:
        target_class, hypothesis = self.target_class, self.posterior[track]
        state = track.state.predict(frame.time_s, self._parameters)
        box = target_class.framing.to_absolute(frame.to_image(state.box))
        reid_weight = self._compute_reid_validity(track) * hypothesis.reid_weight
        existence = max(track.existence, 0)
        detected = existence * target_class.compute_agreement(track.label)
        is_not_person = target_class.label != "person"  # lookalikes are rarer, and poses vary more
        return {
            **hypothesis.appearance,
            **{name: reid_weight * value for name, value in hypothesis.reid.items()},
            # The filter's template is of one pose, so it matters less beside better evidence.
            "filter_similarity": hypothesis.appearance.get("filter_similarity", 0)
            * (1 - 0.7 * reid_weight)
            * (1 - 0.2 * detected),
            "bias": 1.0,
            "not_person": is_not_person,
            "undetectable": 1 - target_class.detection_rate,
            "position_uncertainty": math.log1p(10 * state.position_variance),
            "outside": (1 - box.intersection(frame.bounds).area / box.area) * (1 - detected / 2),
            "detected": detected,
            "detected_not_person": detected * is_not_person,
            "part_detected": detected * target_class.is_part,
            "other_class": existence - detected,
            "other_class_certain": (existence - detected) * target_class.certainty,
            "missed": max(-track.existence, 0) * target_class.miss_evidence,
            "background": hypothesis.background * (1 - detected),
            "embedded": reid_weight,
        }

    def _compute_relighting_offset(self, track: ObjectTrack, shared: Features) -> float:
        """A change of light lowers every similarity at once, so a lone target's have a floor."""
        if any(each.existence > 0.5 for each in self.posterior if each is not track):
            return 0.0
        names = self.posterior[track].appearance.keys() | self.posterior[track].reid.keys()
        logit = compute_logit({name: shared[name] for name in sorted(names)}, self.weights)
        weight = (shared["detected"] - shared["part_detected"]) ** 2
        weight *= compute_ramp(self.posterior[track].entry.get("absence", 0), 0.28, 0.15)
        return math.log1p(weight * self._parameters.relighting_likelihood * math.exp(-logit))

    def _describe_entry(self, track: ObjectTrack, shared: Features) -> Features:
        """The longer the absence, the more depends on appearance."""
        hypothesis, parameters = self.posterior[track], self._parameters
        absence, reid_weight = hypothesis.entry.get("absence", 0), shared["embedded"]
        embedding = NEUTRAL_SIMILARITY + hypothesis.reid.get("embedding", 0)
        if validity := self._compute_reid_validity(track):
            match = compute_ramp(embedding, *parameters.return_embedding_range)
            match *= min(reid_weight / 0.6, 1)
        else:
            similarity = NEUTRAL_SIMILARITY + shared.get("colour", 0)
            match = compute_ramp(similarity, *parameters.return_colour_range)
        match = max(match, shared.get("saturation_change", 0))
        return hypothesis.entry | {
            "return": hypothesis.entry.get("return", 0)
            * (1 - match)
            * (1 - 0.7 * shared["not_person"]),
            "seamless_entry": (shared["detected"] - shared["part_detected"])
            * (1 - absence)
            * math.exp(-hypothesis.entry.get("distance", 0) / 2),
            "late_filter_similarity": absence * shared.get("filter_similarity", 0),
            "crowd_entry": absence * math.log1p(self.gallery.distractor_count),
            "missed": 1.6 * shared["missed"],  # no continuity excuses it
            "entry_background": hypothesis.background
            if shared["not_person"]
            else shared["background"],
            "unverified_entry": absence * (validity - reid_weight),
            "entry_embedding": absence * shared.get("embedding", 0),
            "entry_embedding_match": absence * reid_weight * max(embedding - 0.7, 0),
            "entry_colour": absence * (1 - reid_weight) * shared.get("colour", 0),
            "entry_colour_match": absence * (1 - reid_weight) * shared.get("colour_match", 0),
        }
