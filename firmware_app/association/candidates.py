"""Scores the detections of one run as candidates for the target."""

from typing import NamedTuple

from firmware_app.association.descriptor import Descriptor
from firmware_app.association.frames import RegisteredFrame
from firmware_app.association.target_model import TargetModel
from firmware_app.association.tracks import Assignment, ObjectTrack
from firmware_app.geometry import Box
from firmware_app.tracking.track import Track

FAMILIAR_SIMILARITY = 0.6  # of the filter; below it, a confirmed target is learned afresh
_MIN_MEASURED_IOU = 0.62  # above it, the filter's box already describes its detection
_MAX_PROBE_COUNT = 3  # detections per run that the filter scores
_MIN_PROBED_SIMILARITY = 0.28  # a detection's box is too inexact for a lower one to mean more


class FilterSnapshot(NamedTuple):
    """The correlation filter when a detector run was requested."""

    track: ObjectTrack
    box: Box
    confidence: float
    is_measuring: bool
    similarity: float
    colour_similarity: float


class Candidate(NamedTuple):
    """The target's box, if a detection is the target."""

    box: Box
    descriptor: Descriptor
    similarity: float | None  # the correlation filter's, if it has scored the box
    colour_gain: float  # by how much more it resembles the gallery than the filter's box does
    is_refit: bool  # it is the filter's object, and fits that better than the filter's box


def score_candidates(
    model: TargetModel,
    tracker: Track,
    snapshot: FilterSnapshot,
    frame: RegisteredFrame,
    assignments: dict[ObjectTrack, Assignment],
) -> dict[ObjectTrack, Candidate]:
    """Add the evidence of `assignments` to `model`. The best in colour is returned first."""
    gallery, target_class = model.gallery, model.target_class
    framing = target_class.learned_framing or target_class.framing
    boxes = {track: framing.to_absolute(each.detection.box) for track, each in assignments.items()}
    descriptors = {track: gallery.describe_box(frame, box) for track, box in boxes.items()}
    colours = {track: gallery.compare_colour(each) for track, each in descriptors.items()}
    is_doubtful = snapshot.confidence < 0.95 or snapshot.similarity < FAMILIAR_SIMILARITY
    probe_count = _MAX_PROBE_COUNT * (is_doubtful or target_class.is_part)
    candidates = {}
    for index, track in enumerate(sorted(colours, key=colours.__getitem__, reverse=True)):
        assignment, box, descriptor = assignments[track], boxes[track], descriptors[track]
        is_own = snapshot.is_measuring and track is snapshot.track
        is_measured = is_own and snapshot.box.iou(box) > _MIN_MEASURED_IOU
        similarity, is_refit = None, False
        colour_gain = colours[track] - snapshot.colour_similarity
        if not is_measured and index < probe_count and target_class.is_part:
            box, similarity = tracker.probe_box(frame.image, box)
            descriptor = gallery.describe_box(frame, box)
        elif not is_measured and (index < probe_count or is_own):
            similarity = tracker.probe_box(frame.image, box, centre_only=True).similarity
            is_refit = (
                (is_own or (snapshot.is_measuring and snapshot.track not in assignments))
                and box.compute_overlap(snapshot.box) > 0.6
                and min(similarity - snapshot.similarity, colour_gain + 0.02) > 0
                and (colour_gain > 0.03 or similarity > 1.25 * snapshot.similarity)
            )
            similarity = max(similarity, _MIN_PROBED_SIMILARITY)
        # Squared, since the next run usually refutes a slight doubt.
        model.add_entry(track, frame, assignment.novelty**2, descriptor, is_detected=True)
        model.add_embedding(track, frame, assignment)
        if not is_measured:
            rate = max(assignment.novelty, 0.6 * assignment.visibility**2)
            model.add_appearance(track, frame, descriptor, rate, similarity)
        candidates[track] = Candidate(box, descriptor, similarity, colour_gain, is_refit)
    return candidates
