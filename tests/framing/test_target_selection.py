"""Which subject is selected as people leave and return, and after an undo."""

import pytest

from firmware_app.camera.files import Frame
from firmware_app.framing.motion import has_moved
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
from testing.scenes import draw_frame


def replace_subject_with_distractor(**target):
    scenario = Scenario(**target)
    scenario.run_frames(45, repeat_figures((SUBJECT, LEFT)))
    return scenario, scenario.run_frames(90, repeat_figures((DISTRACTOR, RIGHT)))[-1]


def test_distractor_is_selected_within_3_s_and_previous_target_on_return():
    scenario, result = replace_subject_with_distractor()
    assert is_tracking_at(result, RIGHT)
    scenario.run_frames(150, repeat_figures((DISTRACTOR, RIGHT)))
    assert is_tracking_at(
        scenario.run_frames(75, repeat_figures((DISTRACTOR, RIGHT), (SUBJECT, LEFT)))[-1], LEFT
    )
    assert scenario.manager.reason == "the earlier subject came back"


def test_return_after_timeout_does_not_replace_target():
    scenario, _ = replace_subject_with_distractor(**{"class": "person", "return_s": 4})
    scenario.run_frames(60, repeat_figures((DISTRACTOR, RIGHT)))
    assert is_tracking_at(
        scenario.run_frames(75, repeat_figures((DISTRACTOR, RIGHT), (SUBJECT, LEFT)))[-1], RIGHT
    )


def test_one_second_occlusion_keeps_target():
    scenario = Scenario()
    scenario.run_frames(45, repeat_figures((SUBJECT, LEFT)))
    scenario.run_frames(30, repeat_figures((DISTRACTOR, RIGHT)))
    assert is_tracking_at(
        scenario.run_frames(20, repeat_figures((DISTRACTOR, RIGHT), (SUBJECT, LEFT)))[-1], LEFT
    )
    assert scenario.manager.subject_id == 1


def test_manual_target_is_kept_until_auto_command():
    scenario, result = replace_subject_with_distractor(**{"class": "person", "box": LEFT})
    assert result.state != "tracking"
    scenario.manager.select_target(scenario.frames[-1:], None)
    assert is_tracking_at(scenario.run_frames(10, repeat_figures((DISTRACTOR, RIGHT)))[-1], RIGHT)


def test_robot_profile_never_replaces_target():
    target = Settings(profile="robot").target.model_dump(by_alias=True)
    assert replace_subject_with_distractor(**target)[1].state != "tracking"


@pytest.mark.parametrize("allowed_box", [LEFT, RIGHT])
def test_only_boxes_allowed_by_zones_are_selected(allowed_box):
    scenario = Scenario()
    scenario.manager.is_box_allowed = lambda box: box.iou(allowed_box) > 0.5
    assert is_tracking_at(
        scenario.run_frames(10, repeat_figures((SUBJECT, LEFT), (DISTRACTOR, RIGHT)))[-1],
        allowed_box,
    )


def is_left_half(box):
    return box.centre[0] < 240


def exclude_left_half(manager):
    manager.is_box_excluded = is_left_half
    manager.is_box_allowed = lambda box: not is_left_half(box)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_subject_is_not_tracked_inside_never_zone_and_is_after_leaving_it(preset):
    def get_box(index):
        return RIGHT._replace(x=180 + 4 * abs(index - 25))

    scenario = Scenario(preset=preset)
    exclude_left_half(scenario.manager)
    results = scenario.run_frames(55, lambda index: [(SUBJECT, get_box(index))])
    assert is_tracking_at(results[8], get_box(8))
    assert all(each.state != "tracking" for each in results[18:33])
    assert is_tracking_at(results[-1], get_box(54))


def test_operator_selected_subject_is_found_again_only_outside_never_zone():
    scenario = Scenario(**{"class": "person", "box": LEFT})
    scenario.run_frames(20, repeat_figures((SUBJECT, LEFT)))
    scenario.run_frames(15)
    exclude_left_half(scenario.manager)
    results = scenario.run_frames(30, repeat_figures((SUBJECT, LEFT)))
    assert all(each.state != "tracking" for each in results)
    results = scenario.run_frames(30, repeat_figures((SUBJECT, LEFT), (SUBJECT, RIGHT)))
    assert is_tracking_at(results[-1], RIGHT)


def test_previous_subject_inside_never_zone_does_not_replace_target():
    scenario, _ = replace_subject_with_distractor()
    exclude_left_half(scenario.manager)
    results = scenario.run_frames(75, repeat_figures((DISTRACTOR, RIGHT), (SUBJECT, LEFT)))
    assert all(is_tracking_at(each, RIGHT) for each in results)


@pytest.mark.parametrize(
    ("kind", "pan_deg", "expected"),
    [("never", (-90, 0), False), ("never", (0, 90), True), ("take", (0, 90), True)],
)
def test_only_never_zone_stops_tracking_in_the_pipeline(kind, pan_deg, expected):
    zones = {"zone": {"kind": kind, "pan_deg": pan_deg}}
    settings = Settings(gimbal={"protocol": "digital"}, target={"box": LEFT}, zones=zones)
    pipeline = Pipeline(PipelineConfig(settings, (480, 360)))
    result = pipeline.step(Inputs(Frame(draw_frame((SUBJECT, LEFT)), 0.0), 0.0)).tracking
    assert is_tracking_at(result, LEFT) == expected


def tap_and_undo(taps, frames_between):
    """Starts on the person at LEFT, and returns the result after the undo."""
    scenario = Scenario(latency_frames=3)
    scenario.run_frames(8, repeat_figures((SUBJECT, LEFT)))
    figures = repeat_figures((SUBJECT, LEFT), (DISTRACTOR, RIGHT))
    scenario.run_frames(2, figures)
    for box in taps:
        scenario.manager.select_target(scenario.frames[-1:], box.centre)
        scenario.run_frames(frames_between, figures)
    assert is_tracking_at(scenario.run_frames(8, figures)[-1], taps[-1])
    scenario.manager.undo_selection()
    assert not scenario.manager.can_undo
    return scenario.run_frames(2, figures)[-1]


@pytest.mark.parametrize(("tap_count", "frames_between"), [(2, 1), (2, 8), (3, 8)])
def test_undo_after_repeated_taps_restores_the_previous_subject(tap_count, frames_between):
    assert is_tracking_at(tap_and_undo([RIGHT] * tap_count, frames_between), LEFT)


def test_undo_after_taps_on_different_people_reverts_only_the_last():
    assert is_tracking_at(tap_and_undo([RIGHT, LEFT], 8), RIGHT)


@pytest.mark.parametrize(
    ("box", "expected"),
    [(LEFT.translate_by(30, 0), True), (LEFT.scale_by(2), True), (LEFT._replace(w=120), False)],
)
def test_translation_and_growth_are_motion_but_stretching_is_not(box, expected):
    assert has_moved(LEFT, box) == expected
