"""Short scenarios, with a detector that returns ground truth."""

import itertools

import numpy as np
import pytest

from firmware_app.association.scheduler import CROP_BUDGET
from firmware_app.detection.decode import Detection
from firmware_app.framing.settings import TargetSettings
from firmware_app.framing.target_manager import TargetManager
from firmware_app.geometry import Box, get_image_bounds
from testing.scenario import (
    DISTRACTOR,
    LARGE,
    LEFT,
    RIGHT,
    SUBJECT,
    Scenario,
    is_tracking_at,
    repeat_figures,
)
from testing.scenes import BLUE, draw_frame, draw_sprite, get_walking_box


def test_detector_is_idle_while_confident_and_runs_on_drift():
    scenario = Scenario()
    results = scenario.run_frames(120, lambda index: [(SUBJECT, get_walking_box(index))])
    assert results[0].state == "acquiring"
    assert results[0].box is None
    assert {result.state for result in results[1:]} == {"tracking"}
    assert [index for index, _ in scenario.requests] == [0, 1]  # acquisition, then other objects

    results = scenario.run_frames(10)
    assert results[-1].state == "recovering"
    index, request = scenario.requests[2]
    assert index < 128
    assert request.compute_budget == pytest.approx(CROP_BUDGET)
    assert request.region.contains(get_walking_box(119).centre)


def test_late_detection_is_propagated_to_the_latest_frame():
    results = Scenario(latency_frames=15).run_frames(
        16, lambda index: [(SUBJECT, get_walking_box(index, 6))]
    )
    assert is_tracking_at(results[-1], get_walking_box(15, 6))


def test_distractor_is_rejected_and_target_is_reacquired():
    scenario = Scenario(**{"class": "person", "give_up_s": "never"})
    scenario.run_frames(30, repeat_figures((SUBJECT, LEFT)))
    scenario.run_frames(15)
    results = scenario.run_frames(120, repeat_figures((DISTRACTOR, LEFT)))
    assert "tracking" not in {result.state for result in results}
    assert results[-1].state == "searching"
    assert is_tracking_at(
        scenario.run_frames(30, repeat_figures((DISTRACTOR, LEFT), (SUBJECT, RIGHT)))[-1], RIGHT
    )


def test_similar_distractor_observed_beside_target_is_rejected():
    distractor = draw_sprite((45, 45, 185))
    scenario = Scenario(box=LEFT)
    scenario.run_frames(30, repeat_figures((SUBJECT, LEFT), (distractor, RIGHT)))
    results = scenario.run_frames(90, repeat_figures((distractor, RIGHT)))
    assert "tracking" not in {result.state for result in results[10:]}


@pytest.mark.parametrize(
    ("target", "is_replaced"),
    [({"class": "person", "give_up_s": 2}, True), ({"class": "person", "box": LEFT}, False)],
)
def test_only_an_automatically_selected_target_is_replaced_after_timeout(target, is_replaced):
    scenario = Scenario(**target)
    scenario.run_frames(20, repeat_figures((SUBJECT, LEFT)))
    assert (
        is_tracking_at(
            scenario.run_frames(100 if is_replaced else 700, repeat_figures((DISTRACTOR, RIGHT)))[
                -1
            ],
            RIGHT,
        )
        == is_replaced
    )


def test_target_is_reacquired_by_appearance_without_detector():
    scenario = Scenario(labels=(), box=LEFT)
    scenario.run_frames(20, repeat_figures((SUBJECT, LEFT)))
    scenario.run_frames(60)
    assert is_tracking_at(scenario.run_frames(20, repeat_figures((SUBJECT, RIGHT)))[-1], RIGHT)
    assert not scenario.requests


def test_upper_body_box_learns_its_class_and_keeps_its_framing():
    def get_upper_body(box):
        return Box(box.x, box.y, box.w, box.h * 0.4)

    scenario = Scenario(box=get_upper_body(LEFT))
    scenario.run_frames(20, repeat_figures((SUBJECT, LEFT)))
    assert scenario.manager.label == "person"
    scenario.run_frames(40)
    assert is_tracking_at(
        scenario.run_frames(30, repeat_figures((SUBJECT, RIGHT)))[-1], get_upper_body(RIGHT)
    )


def test_weak_detection_is_confirmed_only_over_several_runs():
    scenario = Scenario(score=0.45)
    assert (
        scenario.run_frames(60, lambda index: [(SUBJECT, LEFT)] * (index == 0))[-1].state
        == "acquiring"
    )
    assert is_tracking_at(scenario.run_frames(45, repeat_figures((SUBJECT, LEFT)))[-1], LEFT)


@pytest.mark.parametrize(
    ("rule", "expected_box"),
    [
        ({}, LARGE),
        ({"choose": "central"}, Box(220, 130, 40, 100)),
        ({"zone": [0, 0, 0.3, 1]}, LEFT),
    ],
)
def test_selection_by_rule(rule, expected_box):
    figures = [(SUBJECT, box) for box in (LEFT, Box(220, 130, 40, 100), LARGE)]
    assert is_tracking_at(
        Scenario(**{"class": "person"}, **rule).run_frames(3, repeat_figures(*figures))[-1],
        expected_box,
    )


def test_moving_only_ignores_static_figure_and_releases_parked_target():
    scenario = Scenario(**{"class": "person", "moving_only": True, "parked_s": 2})
    assert is_tracking_at(
        scenario.run_frames(60, lambda i: [(DISTRACTOR, LARGE), (SUBJECT, get_walking_box(i))])[-1],
        get_walking_box(59),
    )
    assert (
        scenario.run_frames(
            90, repeat_figures((DISTRACTOR, LARGE), (SUBJECT, get_walking_box(60)))
        )[-1].state
        == "acquiring"
    )


def test_empty_scene_is_swept_in_tiles_with_backoff_until_a_target_appears():
    scenario = Scenario()
    scenario.run_frames(750)
    gaps = [b - a for (a, _), (b, _) in itertools.pairwise(scenario.requests)]
    assert gaps == sorted(gaps)
    assert gaps[-1] >= 150
    assert (
        len({request.region for _, request in scenario.requests} - {get_image_bounds(draw_frame())})
        >= 3
    )
    assert is_tracking_at(scenario.run_frames(50, repeat_figures((SUBJECT, LEFT)))[-1], LEFT)


@pytest.mark.parametrize("selection", ["tap", "box"])
def test_selection_in_a_past_frame_is_propagated_to_the_latest_frame(selection):
    def get_figures(index):
        return [(DISTRACTOR, LARGE.translate_by(100, 0)), (SUBJECT, get_walking_box(index, 5))]

    scenario = Scenario(labels=("person",) * (selection == "tap"), choose="largest")
    assert scenario.run_frames(20, get_figures)[-1].state == "waiting"
    past_box = get_walking_box(8, 5)
    scenario.manager.select_target(
        scenario.frames[8::3], past_box if selection == "box" else past_box.centre
    )
    if selection == "tap":  # the result is for the past frame
        scenario.run_frames(1, get_figures)
        scenario.override_detections(Detection("person", 0.9, past_box))
    assert is_tracking_at(
        scenario.run_frames(3, get_figures)[-1], get_walking_box(scenario.frame_index - 1, 5)
    )


def test_detection_corrects_oversized_box():
    scenario = Scenario()
    scenario.run_frames(10, repeat_figures((SUBJECT, RIGHT)))
    tracker = scenario.manager.target.filter
    tracker.box = RIGHT.scale_by(1.3)
    tracker._scale_filter = None
    assert scenario.run_frames(6, repeat_figures((SUBJECT, RIGHT)))[-1].box.iou(RIGHT) > 0.75


def test_class_aliases_are_resolved_and_unknown_class_is_rejected():
    labels = ("motorbike", "tvmonitor", "pottedplant", "person")
    assert (
        TargetManager(TargetSettings(**{"class": "Motorcycle, TV, potted_plant"}), labels)._labels
        == labels[:3]
    )
    with pytest.raises(ValueError, match=r"no class 'persn'\. Did you mean person"):
        TargetManager(TargetSettings(**{"class": "persn"}), labels)


def test_box_of_target_acquired_at_image_edge_grows_to_full_size():
    def get_figures(index):
        return [(SUBJECT, Box(200, max(315 - 4 * index, 130), 40, 100))]

    assert (
        create_scenario_with_clipped_detections()
        .run_frames(120, get_figures)[-1]
        .box.iou(get_figures(120)[0][1])
        > 0.8
    )


def test_detection_truncated_by_a_tile_is_not_acquired():
    scenario = Scenario()
    while scenario.frame_index < 300 and not any(each.region.x for _, each in scenario.requests):
        scenario.run_frames(1)
    tile = scenario.requests[-1][1].region
    scenario.override_detections(Detection("person", 0.9, Box(tile.x, tile.y + 50, 40, 40)))
    assert tile.x > 0
    assert scenario.run_frames(2)[-1].state == "acquiring"


def test_background_at_exit_position_is_not_tracked():
    scenario = create_scenario_with_clipped_detections()
    scenario.run_frames(120, lambda index: [(SUBJECT, Box(380 + index, 130, 40, 100))])
    assert "tracking" not in {result.state for result in scenario.run_frames(300)}


def test_target_is_reacquired_after_a_jump_while_detector_hangs():
    scenario = Scenario(box=LEFT)
    scenario.run_frames(20, repeat_figures((SUBJECT, LEFT)))
    scenario.latency_frames = 10_000
    scenario.run_frames(10)
    assert is_tracking_at(scenario.run_frames(240, repeat_figures((SUBJECT, RIGHT)))[-1], RIGHT)


@pytest.mark.parametrize("preset", ["paper", "kcf"])
def test_detector_is_idle_with_a_preset_that_has_no_long_term_model(preset):
    scenario = Scenario()
    scenario.manager = TargetManager(TargetSettings(**{"class": "person"}), ("person",), preset)
    scenario.run_frames(90, repeat_figures((SUBJECT, LEFT)))
    assert len(scenario.requests) == 2


def create_scenario_with_clipped_detections():
    scenario = Scenario()
    scenario.to_detected_box = lambda box: box.intersection(Box(0, 0, 480, 360))
    return scenario


def test_known_identical_distractor_is_rejected_and_target_is_reacquired():
    adjacent_box = LEFT.translate_by(90, 0)
    scenario = Scenario(box=LEFT)
    scenario.run_frames(30, repeat_figures((SUBJECT, LEFT), (SUBJECT, adjacent_box)))
    results = scenario.run_frames(45, repeat_figures((SUBJECT, adjacent_box)))
    assert not any(is_tracking_at(result, adjacent_box) for result in results[10:])
    assert is_tracking_at(
        scenario.run_frames(20, repeat_figures((SUBJECT, LEFT), (SUBJECT, adjacent_box)))[-1], LEFT
    )


def test_detector_is_idle_during_blackout_and_runs_on_the_next_frame():
    scenario = Scenario(box=LEFT)
    scenario.run_frames(20, repeat_figures((SUBJECT, LEFT)))
    request_count = len(scenario.requests)
    blackout = np.full((360, 480, 4), (0, 0, 0, 255), np.uint8), Box(0, 0, 480, 360)
    scenario.run_frames(90, repeat_figures(blackout))
    assert len(scenario.requests) == request_count
    scenario.run_frames(1)
    assert len(scenario.requests) == request_count + 1


def test_persistent_low_score_detection_is_not_acquired():
    results = Scenario(score=0.34).run_frames(
        300, lambda index: [(SUBJECT, get_walking_box(index, 1))]
    )
    assert {result.state for result in results} == {"acquiring"}


def test_moving_target_replaces_static_target():
    scenario = Scenario()
    assert is_tracking_at(scenario.run_frames(30, repeat_figures((DISTRACTOR, LARGE)))[-1], LARGE)
    results = scenario.run_frames(
        150, lambda i: [(DISTRACTOR, LARGE), (SUBJECT, get_walking_box(i - 30, 1))]
    )
    assert is_tracking_at(results[-1], get_walking_box(149, 1))


def test_stationary_target_that_has_moved_is_not_replaced():
    scenario = Scenario()
    scenario.run_frames(30, lambda index: [(DISTRACTOR, LARGE.translate_by(90 - 3 * index, 0))])
    results = scenario.run_frames(
        150, lambda i: [(DISTRACTOR, LARGE), (SUBJECT, get_walking_box(i - 30, 1))]
    )
    assert is_tracking_at(results[-1], LARGE)


@pytest.mark.parametrize("speed_px", [3, 6, 12, -5])
def test_moving_only_ignores_parked_figure_while_another_passes(speed_px):
    parked_box = Box(220, 110, 50, 125)
    scenario = Scenario(**{"class": "person", "moving_only": True})

    def get_figures(index):
        return [
            (DISTRACTOR, parked_box),
            (SUBJECT, Box(220 + speed_px * (index - 50), 150, 40, 100)),
        ]

    assert not any(
        is_tracking_at(result, parked_box) for result in scenario.run_frames(90, get_figures)
    )


def test_undetected_target_has_no_label():
    scenario = Scenario(**{"class": "person", "box": LEFT})
    scenario.to_detected_box = lambda box: box.translate_by(1000, 0)
    assert is_tracking_at(scenario.run_frames(60, repeat_figures((SUBJECT, LEFT)))[-1], LEFT)
    assert scenario.manager.label is None


def test_reason_describes_the_current_state():
    scenario = Scenario()
    reasons = []
    for frame_count, figures in (
        (20, [(SUBJECT, LEFT)]),
        (30, []),
        (90, []),
        (40, [(SUBJECT, LEFT)]),
    ):
        reasons.append(
            (
                scenario.run_frames(frame_count, repeat_figures(*figures))[-1].state,
                scenario.manager.reason,
            )
        )
    assert reasons == [
        ("tracking", "detected with a score of 0.90"),
        ("recovering", "it is hidden, or has changed suddenly"),
        ("searching", "it has been out of sight for some seconds"),
        ("tracking", "it was found again"),
    ]


def test_new_target_is_acquired_long_after_timeout_in_a_changing_scene():
    scenario = Scenario(**{"class": "person", "give_up_s": 1})
    scenario.run_frames(20, repeat_figures((SUBJECT, LEFT)))
    scenario.to_detected_box = lambda box: box.translate_by(1000, 0)
    scenario.run_frames(
        600, lambda index: [(draw_sprite(BLUE, BLUE)[:20], Box(index % 400, 0, 60, 30))]
    )
    scenario.to_detected_box = lambda box: box
    assert is_tracking_at(scenario.run_frames(90, repeat_figures((DISTRACTOR, RIGHT)))[-1], RIGHT)
