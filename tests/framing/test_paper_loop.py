"""The preset `paper`: detect, track, and detect again on drift."""

import numpy as np
import pytest

from firmware_app.camera.files import Frame
from firmware_app.detection.decode import Detection
from firmware_app.evaluation.offline import OfflineFollower
from firmware_app.framing.paper_loop import PaperLoop
from firmware_app.geometry import Box, ImageTransform
from firmware_app.pipeline import Inputs, Pipeline
from firmware_app.pipeline_config import PipelineConfig
from firmware_app.settings import Settings
from testing.scenario import (
    DISTRACTOR,
    LEFT,
    RIGHT,
    SUBJECT,
    Scenario,
    is_tracking_at,
    repeat_figures,
)
from testing.scenes import draw_frame, get_walking_box

IMAGE_BOX = Box(0, 0, 480, 360)
ALONE = repeat_figures((SUBJECT, LEFT))
BOTH = repeat_figures((SUBJECT, LEFT), (DISTRACTOR, RIGHT))
BLACKOUT = repeat_figures((np.full((360, 480, 4), (0, 0, 0, 255), np.uint8), IMAGE_BOX))


def list_triggers(scenario):
    return [request.trigger for _, request in scenario.requests]


@pytest.mark.parametrize("preset", ["paper", "paper+fixed"])
def test_one_whole_frame_run_starts_tracking(preset):
    scenario = Scenario(preset=preset)
    results = scenario.run_frames(30, lambda index: [(SUBJECT, get_walking_box(index))])
    assert [result.state for result in results] == ["acquiring"] + ["tracking"] * 29
    assert is_tracking_at(results[-1], get_walking_box(29))
    assert [(each.trigger, each.region) for _, each in scenario.requests] == [
        ("acquire", IMAGE_BOX)
    ]


@pytest.mark.parametrize(("label", "score"), [("person", 0.85), ("dog", 0.99)])
def test_low_score_or_other_class_is_not_acquired(label, score):
    scenario = Scenario(preset="paper")
    scenario.run_frames(1, ALONE)
    scenario.override_detections(Detection(label, score, LEFT))
    assert scenario.run_frames(1, ALONE)[-1].state == "acquiring"


def test_late_detection_is_propagated_to_the_latest_frame():
    scenario = Scenario(latency_frames=15, preset="paper")
    results = scenario.run_frames(16, lambda index: [(SUBJECT, get_walking_box(index, 4))])
    assert is_tracking_at(results[-1], get_walking_box(15, 4))


def test_drift_returns_to_detection_which_takes_any_figure():
    scenario = Scenario(preset="paper")
    scenario.run_frames(5, ALONE)
    scenario.score = 0.5
    states = [result.state for result in scenario.run_frames(95, BLACKOUT)]
    assert (states[:3], states[-1]) == (["tracking", "tracking", "recovering"], "searching")
    assert scenario.run_frames(3, ALONE)[-1].state == "searching"  # only a detection restarts it
    scenario.score = 0.9
    assert is_tracking_at(scenario.run_frames(2, repeat_figures((DISTRACTOR, RIGHT)))[-1], RIGHT)
    assert set(list_triggers(scenario)[1:]) == {"apce"}
    assert scenario.manager.subject_id == 2


@pytest.mark.parametrize("labels", [(), ("person",)])
def test_box_with_no_class_reports_the_drift_test(labels):
    scenario = Scenario(labels=labels, preset="paper", box=LEFT)
    states = [scenario.run_frames(5, each)[-1].state for each in (ALONE, BLACKOUT)]
    assert states == ["tracking", "recovering"]
    box = scenario.run_frames(1, BLACKOUT)[-1].box
    assert scenario.run_frames(3, repeat_figures((SUBJECT, box)))[-1].state == "tracking"
    assert not scenario.requests


def test_zones_limit_acquisition():
    scenario = Scenario(preset="paper", **{"class": "person", "zone": [0.5, 0, 0.5, 1]})
    assert is_tracking_at(scenario.run_frames(2, BOTH)[-1], RIGHT)
    scenario = Scenario(preset="paper")
    scenario.manager.is_box_allowed = lambda box: box.x > 240
    assert is_tracking_at(scenario.run_frames(2, BOTH)[-1], RIGHT)


@pytest.mark.parametrize("selection", [RIGHT, RIGHT.centre])
@pytest.mark.parametrize("selection_count", [1, 2])
def test_selection_and_undo(selection, selection_count):
    scenario = Scenario(preset="paper")
    manager = scenario.manager
    assert is_tracking_at(scenario.run_frames(3, BOTH)[-1], LEFT)
    for _ in range(selection_count):
        manager.select_target(scenario.frames[-2:], selection)
        assert is_tracking_at(scenario.run_frames(3, BOTH)[-1], RIGHT)
    assert manager.is_chosen
    manager.undo_selection()
    assert is_tracking_at(scenario.run_frames(1, BOTH)[-1], LEFT)
    assert not manager.is_chosen
    assert not manager.can_undo


def test_result_that_was_pending_at_a_tap_is_discarded():
    scenario = Scenario(latency_frames=3, preset="paper")
    scenario.run_frames(1, BOTH)
    scenario.manager.select_target(scenario.frames[-1:], RIGHT.centre)
    assert is_tracking_at(scenario.run_frames(6, BOTH)[-1], RIGHT)
    assert list_triggers(scenario) == ["acquire", "tap"]


def test_auto_acquires_by_class():
    scenario = Scenario(preset="paper", **{"class": "person", "box": RIGHT})
    assert is_tracking_at(scenario.run_frames(2, BOTH)[-1], RIGHT)
    scenario.manager.select_target(scenario.frames[-1:], None)
    assert is_tracking_at(scenario.run_frames(2, BOTH)[-1], LEFT)


def test_preview_lists_detections_and_keeps_the_subject():
    manager = Scenario(preset="paper", **{"class": "person", "box": LEFT}).manager
    image = draw_frame(*BOTH(0))
    assert manager.process_frame(Frame(image, 0.0), is_previewing=True).request.trigger == "preview"
    manager.handle_detections([Detection("person", 0.9, box) for box in (RIGHT, LEFT)])
    assert is_tracking_at(manager.process_frame(Frame(image, 0.1), is_previewing=True), LEFT)
    assert [each.is_subject for each in manager.list_tracks()] == [True, False]


def test_camera_rotation_is_compensated():
    manager = Scenario(preset="paper", box=RIGHT).manager
    image = draw_frame((SUBJECT, RIGHT))
    manager.process_frame(Frame(image, 0.0))
    result = manager.process_frame(Frame(np.roll(image, -120, 1), 0.03), ImageTransform((-120, 0)))
    assert is_tracking_at(result, RIGHT.translate_by(-120, 0))


def test_pipeline_and_offline_follower_run_the_loop():
    settings = Settings(tracker={"preset": "paper"}, target={"box": LEFT})
    pipeline = Pipeline(PipelineConfig(settings, (480, 360)))
    frame = Frame(draw_frame((SUBJECT, LEFT)), 0.0)
    assert is_tracking_at(pipeline.step(Inputs(frame, 0.0)).tracking, LEFT)
    follower = OfflineFollower(None, "Paper+Fixed")
    follower.init(frame.image, LEFT)
    assert isinstance(pipeline.target_manager, PaperLoop)
    assert isinstance(follower.target_manager, PaperLoop)
