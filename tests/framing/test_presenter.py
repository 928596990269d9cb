"""`choose: auto`, on drawn scenes of 480x360 pixels and on the reported clips."""

import itertools
import math

import cv2
import pytest

from firmware_app.camera.files import Frame, VideoReader
from firmware_app.detection.detector import Detector
from firmware_app.evaluation.offline import OfflineFollower
from firmware_app.framing.hindsight import RecordReviser
from firmware_app.framing.offline_crop import FrameRecord
from firmware_app.framing.results import TrackedObjects, TrackSummary
from firmware_app.geometry import Box
from firmware_app.settings import Settings
from testing.scenario import DISTRACTOR, SUBJECT, Scenario, is_tracking_at, repeat_figures

SEATED = DISTRACTOR[:58]  # the head and torso
STUDENT = SEATED, Box(30, 210, 120, 150)
SECOND_ROW = SEATED, Box(30, 200, 80, 100)  # not truncated by the image's edge


def get_speaker_box(index):
    return Box(300 + 50 * math.sin(index / 25), 110, 48, 130)


def draw_speaker(index):
    return [(SUBJECT, get_speaker_box(index))]


def is_on_speaker(scenario, results):
    first = scenario.frame_index - len(results)
    return all(is_tracking_at(r, get_speaker_box(i)) for i, r in enumerate(results, first))


def test_empty_stage_is_awaited_and_the_larger_student_is_never_taken():
    scenario = Scenario()
    assert {each.state for each in scenario.run_frames(60, lambda _: [STUDENT])} == {"acquiring"}
    results = scenario.run_frames(90, lambda index: [*draw_speaker(index), STUDENT])
    assert is_on_speaker(scenario, results[45:])


def test_audience_in_front_of_a_known_stage_is_not_taken_when_the_speaker_leaves():
    scenario = Scenario()
    scenario.run_frames(60, lambda index: [*draw_speaker(index), SECOND_ROW])
    results = scenario.run_frames(150, repeat_figures(SECOND_ROW))
    assert "tracking" not in {each.state for each in results[20:]}


@pytest.mark.parametrize(
    "box", [Box(130, 80, 220, 280), Box(200, 190, 70, 95)], ids=["desk", "wheelchair"]
)
def test_seated_person_alone_is_taken(box):
    assert is_tracking_at(Scenario().run_frames(10, repeat_figures((SEATED, box)))[-1], box)


def test_wrong_choice_is_corrected_once():
    scenario = Scenario()
    assert is_tracking_at(scenario.run_frames(30, lambda _: [SECOND_ROW])[-1], SECOND_ROW[1])
    results = scenario.run_frames(180, lambda index: [*draw_speaker(index), SECOND_ROW])
    assert is_on_speaker(scenario, results[120:])
    assert scenario.manager.subject_id == 2


def test_speaker_is_preferred_to_their_larger_image_on_a_screen():
    def draw_figures(index):
        box = get_speaker_box(index).translate_by(0, 90)
        return [(SUBJECT, Box(1.5 * box.x - 350, 10, 72, 195)), (SUBJECT, box)]

    results = Scenario().run_frames(90, draw_figures)
    assert all(each.box.y > 150 for each in results[2:])


def test_speaker_replaces_a_larger_poster():
    scenario, poster = Scenario(), (DISTRACTOR, Box(40, 60, 72, 190))
    results = scenario.run_frames(150, lambda index: [poster, *draw_speaker(index)])
    assert is_on_speaker(scenario, results[105:])


def test_passer_by_does_not_replace_the_speaker():
    scenario = Scenario()
    scenario.run_frames(60, draw_speaker)
    scenario.run_frames(120, lambda i: [*draw_speaker(i), (DISTRACTOR, Box(i - 60, 90, 70, 190))])
    assert scenario.manager.subject_id == 1


@pytest.mark.parametrize(
    ("correction", "expected"),
    [(None, [1, 1, 1, 2]), ("replaced", [1, 2, 2, 2]), ("rejected", [None, 2, 2, 2])],
)
def test_film_revises_a_wrong_choice_from_when_the_speaker_was_in_view(correction, expected):
    boxes = {1: STUDENT[1], 2: get_speaker_box(0)}
    records = []
    reviser = RecordReviser(records)
    for time_s, (subject_id, ids) in enumerate([(1, [1]), (1, [1, 2]), (1, [1, 2]), (2, [1, 2])]):
        objects = TrackedObjects(boxes[subject_id], boxes[subject_id])
        tracks = [TrackSummary(each, "person", boxes[each], each == subject_id) for each in ids]
        record = FrameRecord(time_s, "tracking", objects, subject_id)
        reviser.add_record(record, tracks, correction if subject_id == 2 else None)
    assert [each.objects and each.objects.box for each in records] == list(map(boxes.get, expected))
    assert [each.time_s for each in records] == [0, 1, 2, 3]


def follow_presenter(frames):
    """Returns the box of each frame that is tracked."""
    follower = OfflineFollower(Detector())
    follower.start(Settings(profile="presenter").target)
    return [each.box for each in map(follower.process_frame, frames) if each.state == "tracking"]


def test_speaker_behind_the_heads_of_an_audience_is_followed(shared, model):
    frames = VideoReader(shared / "data/reports/audience-heads.mp4")
    boxes = follow_presenter(itertools.islice(frames, 60))
    assert len(boxes) > 50
    assert all(230 < each.centre[0] < 450 and each.y < 230 for each in boxes)


@pytest.mark.parametrize(("start_s", "min_count"), [(402, 0), (425, 60)])
def test_seated_student_of_the_lecture_is_not_followed(shared, model, start_s, min_count):
    """The lecturer is out of view in the first case. The student's top is below row 400."""
    capture = cv2.VideoCapture(str(shared / "data/clips/lecture.mp4"))
    capture.set(cv2.CAP_PROP_POS_MSEC, 1000 * start_s)
    boxes = follow_presenter(Frame(capture.read()[1], index / 25) for index in range(75))
    assert sum(each.y < 400 for each in boxes) == len(boxes) >= min_count
