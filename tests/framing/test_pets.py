"""The profile `visitor`, from frames to visits."""

import itertools
from collections import Counter

import pytest

from firmware_app.camera.files import Frame, VideoReader
from firmware_app.detection.decode import Detection
from firmware_app.detection.detector import Detector
from firmware_app.evaluation.offline import OfflineFollower
from firmware_app.framing.animals import is_requested_animal
from firmware_app.framing.visits import SubjectObservation, VisitSegmenter
from firmware_app.geometry import Box, get_image_bounds
from firmware_app.settings import Settings
from testing.scenario import DISTRACTOR, LEFT, RIGHT, SUBJECT
from testing.scenes import draw_frame

PETS = "cat", "dog", "bird"


def collect_visits(detector, frames, **target):
    """Returns the visits, and the subject's box by the index of each frame that is tracked."""
    follower = OfflineFollower(detector)
    follower.start(Settings(profile="visitor", target=target).target)
    manager, segmenter = follower.target_manager, VisitSegmenter()
    events, boxes = [], {}
    for index, frame in enumerate(frames):
        result, observation = follower.process_frame(frame), None
        if result.state == "tracking":
            boxes[index] = result.box
            subject = manager.subject_id, manager.label, result.box, result.confidence
            observation = SubjectObservation(*subject, get_image_bounds(frame.image))
        events += segmenter.update(frame.time_s, observation)
    return [visit for event, visit in events + segmenter.end_visit() if event == "end"], boxes


class SyntheticScene:
    """Frames at 10 Hz, and their detector. `get_figures(time_s)` returns (sprite, box) pairs."""

    labels = "person", *PETS

    def __init__(self, get_figures, label_sequence):
        self._get_figures = get_figures
        self._label_sequence = itertools.cycle(label_sequence)

    def collect_visits(self, duration_s, **target):
        return collect_visits(self, self._iter_frames(duration_s), **target)[0]

    def _iter_frames(self, duration_s):
        for index in range(round(10 * duration_s)):
            self._figures = self._get_figures(index / 10)
            yield Frame(draw_frame(*self._figures), index / 10)

    def process_request(self, request):
        boxes = [box for _, box in self._figures if request.region.contains(box.centre)]
        return [Detection(next(self._label_sequence), 0.8, box) for box in boxes]


def walk_then_rest(time_s):
    return [(SUBJECT, LEFT.translate_by(60 * min(time_s, 1), 0))]


def test_resting_pet_stays_one_visit_until_another_moves():
    def get_figures(time_s):
        second = [(DISTRACTOR, RIGHT.translate_by(-40 * (time_s - 5), 0))] * (time_s > 5)
        return walk_then_rest(time_s) + second

    first, second = SyntheticScene(get_figures, ["cat"]).collect_visits(8, parked_s=2)
    assert first.start_s < 1
    assert 5 < first.last_tracked_s < second.start_s < 7


def test_different_pet_8_s_later_is_another_visit():
    def get_figures(time_s):
        if time_s < 2:
            return walk_then_rest(time_s)
        return [(DISTRACTOR, box) for _, box in walk_then_rest(time_s - 10) if time_s >= 10]

    first, second = SyntheticScene(get_figures, ["cat"]).collect_visits(12.5)
    assert first.last_tracked_s < 3
    assert second.start_s >= 10


@pytest.mark.parametrize(
    ("label_sequence", "expected_labels"),
    [(["dog", "cat", "cat"], ["cat"]), (["dog", "dog", "dog", "cat"], [])],
)
def test_request_for_cats_is_decided_by_vote(label_sequence, expected_labels):
    visits = SyntheticScene(walk_then_rest, label_sequence).collect_visits(2, **{"class": "cat"})
    assert [each.label for each in visits] == expected_labels


@pytest.mark.parametrize(
    ("votes", "requested", "expected"),
    [
        ({"cow": 90, "bear": 30}, PETS, True),
        ({"cow": 90, "bear": 30}, ("dog",), False),
        ({"sheep": 450}, PETS, False),
        ({"person": 200, "dog": 60}, PETS, False),
        ({"cow": 90}, ("cow",), True),
    ],
)
def test_votes_for_other_classes(votes, requested, expected):
    assert is_requested_animal(Counter(votes), requested) == expected


@pytest.fixture
def run_clip(shared, model):
    return lambda path, **target: collect_visits(
        Detector(), VideoReader(shared / "data" / path), **target
    )


@pytest.mark.parametrize("classes", [pytest.param("cat", marks=pytest.mark.slow), "cat, dog, bird"])
def test_cat_clip_is_one_visit_of_a_cat(run_clip, classes):
    (visit,), _ = run_clip("clips/cat.mp4", **{"class": classes})
    assert visit.label == "cat"
    assert visit.last_tracked_s - visit.start_s > 6


def test_running_dog_is_caught(run_clip, shared):
    (visit,), boxes = run_clip("subjects/lasot_dog-1/video.mp4")
    rows = (shared / "data/subjects/lasot_dog-1/groundtruth_rect.txt").read_text().split()
    truths = [Box(*map(float, row.split(","))) for row in rows]
    hit_count = sum(box.contains(truths[index].centre) for index, box in boxes.items())
    assert visit.label in PETS
    assert hit_count > max(50, 0.8 * len(boxes))


@pytest.mark.slow
def test_resting_pet_clip_is_one_visit(run_clip):
    (visit,), boxes = run_clip("reports/resting-pet.mp4")
    assert visit.label == "dog"
    assert boxes.keys() >= set(range(150, 450))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "classes"),
    [("clips/dog.mp4", "cat"), ("clips/cat.mp4", "dog"), ("clips/juggler.mp4", "cat, dog, bird")],
)
def test_clip_without_the_requested_class_has_no_visit(run_clip, path, classes):
    assert run_clip(path, **{"class": classes})[0] == []
