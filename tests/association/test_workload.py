"""Work that is skipped while nothing changes, and resumes when something does."""

from unittest.mock import patch

import numpy as np
import pytest

from firmware_app.association.frames import RegisteredFrame, is_discontinuous
from firmware_app.association.gallery import Gallery
from firmware_app.association.parameters import load_parameters
from firmware_app.association.tracks import TrackSet
from firmware_app.detection.decode import Detection
from firmware_app.detection.detector import DetectionRequest
from firmware_app.geometry import Box
from firmware_app.tracking.track import Track
from firmware_app.tracking.window import SearchWindow
from testing.scenario import LEFT, SUBJECT, Scenario, is_tracking_at, repeat_figures
from testing.scenes import draw_frame

ALONE = repeat_figures((SUBJECT, LEFT))


def spy_on(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_steady_target_is_located_on_every_frame_but_scored_and_learned_on_few():
    scenario = Scenario(box=LEFT)
    scenario.run_frames(30, ALONE)
    with (
        spy_on(Track, "locate_target") as locate,
        spy_on(Gallery, "describe_box") as describe,
        spy_on(SearchWindow, "update_model") as train,
    ):
        scenario.run_frames(60, ALONE)
    assert locate.call_count == 60
    assert 6 <= describe.call_count <= 15
    assert 4 <= train.call_count <= 10
    assert scenario.run_frames(2)[-1].state == "recovering"


def test_lost_target_is_searched_for_rarely_in_a_static_scene_and_at_once_after_a_change():
    scenario = Scenario(box=LEFT)
    scenario.run_frames(30, ALONE)
    scenario.run_frames(200)
    with spy_on(Track, "locate_target") as locate:
        assert scenario.run_frames(60)[-1].state == "searching"
        assert 8 <= locate.call_count <= 12
        locate.reset_mock()
        results = scenario.run_frames(15, ALONE)
    assert locate.call_count >= 15
    assert is_tracking_at(results[-1], LEFT)


@pytest.mark.parametrize(
    ("levels", "expected"), [((0, 1, 30), True), ((0, 25, 55), False), ((0, 0, 3), False)]
)
def test_discontinuity_is_a_change_far_larger_than_the_previous_one(levels, expected):
    frames = [RegisteredFrame(np.full((90, 120, 3), level, np.uint8), 0.0) for level in levels]
    assert is_discontinuous(frames) == expected


def test_detection_truncated_by_the_region_starts_a_track_but_is_not_a_candidate():
    tracks = TrackSet(load_parameters())
    frame = RegisteredFrame(draw_frame(), 0.0)
    request = DetectionRequest(frame.image, Box(100, 50, 200, 250), 0.2)
    run = tracks.update_tracks(
        frame, request, [Detection("person", 0.8, Box(100, 90, 30, 100))], {}
    )
    assert [track.label for track in tracks.tracks] == ["person"]
    assert not run.assignments
