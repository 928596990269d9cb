"""Runs the follower as a tracker, and labels its measurements with the ground truth."""

import json
import random
from collections import defaultdict

import numpy as np

from benchmarks.conditional_logit import Choices
from benchmarks.fault_injector import FaultInjector
from benchmarks.folds import get_parameters_path
from firmware_app.association.parameters import Parameters
from firmware_app.detection.detector import Detector
from firmware_app.evaluation.mot import read_mot_tracks
from firmware_app.evaluation.offline import OfflineFollower
from firmware_app.evaluation.plans import RunPlan
from firmware_app.evaluation.scores import HELD_IOU, OFF_TARGET_IOU, compute_ious
from firmware_app.evaluation.sequences import AnnotatedSequence
from firmware_app.geometry import Box, Floats

_SAMPLE_INTERVAL_S = 0.12
_IDENTITY_IOU = 0.45
# Once the gallery has learned another object, the features no longer describe the target.
_CONTAMINATED_WEIGHT = 0.1
_ABSENT_WEIGHT = 4  # real absences last minutes, and those in these clips seconds
# The features, and the means of their weights' Gaussian priors.
PRIOR_WEIGHTS = json.loads(get_parameters_path("prior").read_text())


def _load_other_boxes(sequence: AnnotatedSequence, plan: RunPlan) -> Floats:
    """The boxes of everyone but the subject, by person and by frame of `plan`."""
    video, boxes = sequence.video, []
    if hasattr(video, "scenario"):
        people = video.scenario.behind + video.scenario.in_front
        boxes = [list(map(each.compute_box, video.times_s)) for each in people if each.images[1:]]
    elif (path := video.path.with_name("gt.txt")).is_file():
        boxes = list(read_mot_tracks(path, len(sequence.ground_truth)).values())
    boxes = np.array(boxes, float).reshape(-1, len(sequence.ground_truth), 4)[:, plan.frames]
    if plan.mirrored:
        boxes[..., 0] = sequence.size_px[0] - boxes[..., 0] - boxes[..., 2]
    return boxes[~np.isclose(boxes[:, 0], plan.ground_truth[0], atol=0.01).all(axis=1)]


class MeasurementRecorder(OfflineFollower):
    """The ground truth only labels what is recorded. The follower never sees it."""

    def __init__(
        self,
        sequence: AnnotatedSequence,
        plan: RunPlan,
        detector: Detector | None,
        parameters: Parameters,
    ) -> None:
        super().__init__(detector, parameters=parameters)
        self.plan = plan
        self._fps = getattr(sequence.video, "fps", None) or 1 / sequence.video.times_s[1]
        self._boxes = np.array([plan.ground_truth, *_load_other_boxes(sequence, plan)])
        self._injector = None
        self._index = 0
        self._indices = {0.0: 0}
        self._skipped_s = 0.0
        self._sampled_s = 0.0
        self._present_s = 0.0
        self._contaminated_s = 0.0
        self._pairs = defaultdict(list)
        self._hypotheses = []

    def inject_faults(self, fold: str, rng: random.Random, is_crowd: bool) -> None:
        self._injector = FaultInjector(self.plan.ground_truth, self._fps, fold, rng, is_crowd)
        ground_truth = self._injector.ground_truth
        ground_truth[sorted(self._injector.dropped_frames)] = np.nan
        self.plan = self.plan._replace(ground_truth=ground_truth)
        self._boxes = np.array([ground_truth, *self._boxes[1:], self._injector.occluder_boxes])

    def init(self, image, box) -> None:
        super().init(image, box)
        self._target = self.target_manager.target
        self._tracks = self.target_manager.tracks
        describe_pair = self._tracks.describe_pair

        def record_pair(track, state, frame, detection, *arguments):
            features = describe_pair(track, state, frame, detection, *arguments)
            identity = self._identify_box(detection.box, frame.time_s)
            if features and identity is not None:
                is_same = identity == self._identify_box(state.box, state.time_s)
                self._pairs[frame.time_s, detection.box].append((features, is_same))
            return features

        self._tracks.describe_pair = record_pair

    def _compute_ious(self, box: Box, time_s: float) -> Floats:
        return compute_ious(np.array([box]), self._boxes[:, self._indices[time_s]])

    def _identify_box(self, body: Box, time_s: float) -> int | None:
        target_class = self._target.model.target_class
        ious = self._compute_ious(target_class.framing.to_absolute(body), time_s)
        return (
            int(ious.argmax()) if ious.max() > _IDENTITY_IOU and not target_class.is_part else None
        )

    def update(self, image, time_s: float):
        self._index += 1
        if self._injector and self._index in self._injector.dropped_frames:
            self._skipped_s += 1 / self._fps
            return False, self.plan.initial_box
        if self._injector:
            image = self._injector.apply_faults(self._index, image)
        time_s -= self._skipped_s
        self._indices[time_s] = self._index
        result = super().update(image, time_s)
        if np.isfinite(self._boxes[0, self._index, 0]):
            self._present_s = time_s
        if (elapsed_s := time_s - self._sampled_s) >= _SAMPLE_INTERVAL_S:
            self._sampled_s = time_s
            self._record_hypotheses(time_s, min(elapsed_s, 2 * _SAMPLE_INTERVAL_S))
        return result

    def _record_hypotheses(self, time_s: float, duration_s: float) -> None:
        target = self._target
        posterior = target.model.posterior
        group = []
        for track, hypothesis in posterior.items():
            body = track.state.predict(time_s, self._tracks.parameters).box
            is_bound = track is target.track
            box = (
                target.filter.box
                if is_bound
                else target.model.target_class.framing.to_absolute(body)
            )
            ious = self._compute_ious(box, time_s)
            if is_bound and target.confidence > 0.9:
                change_s = (
                    duration_s
                    if ious[0] < OFF_TARGET_IOU
                    else -self._contaminated_s * (ious[0] > 0.5)
                )
                self._contaminated_s += change_s
            if is_bound and OFF_TARGET_IOU < ious[0] < HELD_IOU and ious[0] == ious.max():
                return  # neither held nor wrong
            is_correct = ious[0] > HELD_IOU and (is_bound or ious[0] > ious.max() - 0.15)
            group += [(features, is_correct) for features in hypothesis.alternatives]
        weight = _CONTAMINATED_WEIGHT if self._contaminated_s > 1.5 else 1
        if time_s - self._present_s > 2:
            weight *= _ABSENT_WEIGHT
        if group:
            self._hypotheses.append((weight * duration_s, group))

    def export_measurements(self) -> dict:
        """The labelled groups for `fit_weights`, and the true path, sampled as by a detector."""
        rng = random.Random(0)
        path, index = [], 0
        while index < len(self.plan.ground_truth) and len(path) < 30:
            if np.isfinite(box := self.plan.ground_truth[index]).all():
                box = Box(*box.tolist())
                noisy = box.translate_by(*(rng.gauss(0, 0.06 * box.side) for _ in "xy"))
                path.append((index / self._fps, noisy))
            index += max(round(self._fps * rng.choice([0.15, 0.15, 0.15, 0.3, 0.6, 1.5])), 1)
        return {
            "has_faults": self._injector is not None,
            "association_weights": Choices.from_groups(
                [(0.15, group) for group in self._pairs.values()],
                PRIOR_WEIGHTS["association_weights"],
            ),
            "target_weights": Choices.from_groups(
                self._hypotheses, PRIOR_WEIGHTS["target_weights"]
            ),
            "path": path,
        }
