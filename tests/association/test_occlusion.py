"""Occlusions and crossings."""

import cv2
import pytest

from firmware_app.geometry import Box
from testing.scenario import SUBJECT, Scenario, is_tracking_at, repeat_figures
from testing.scenes import BLUE, draw_sprite

TARGET_BOX = Box(220, 130, 40, 100)


def create_scenario(labels):
    scenario = Scenario(labels=labels, box=TARGET_BOX)
    scenario.run_frames(60, repeat_figures((SUBJECT, TARGET_BOX)))
    return scenario


def is_tracked_after_occlusion(labels, speed_px):
    frame_count = round(200 / abs(speed_px))
    occluder = draw_sprite((90, 70, 120))
    results = create_scenario(labels).run_frames(
        frame_count,
        lambda i: [
            (SUBJECT, TARGET_BOX),
            (occluder, TARGET_BOX.translate_by(speed_px * (i - 60 - frame_count / 2), 0)),
        ],
    )
    return is_tracking_at(results[-1], TARGET_BOX)


@pytest.mark.parametrize("speed_px", [0.6, -1.0])
def test_slow_occluder_does_not_capture_the_track(speed_px):
    assert is_tracked_after_occlusion(("person",), speed_px)


def test_slow_occluder_rarely_captures_the_track_without_detector():
    """The speeds that fail depend on the libraries' rounding."""
    speeds_px = [direction * tenths / 10 for direction in (-1, 1) for tenths in (6, 8, 10, 12)]
    assert sum(is_tracked_after_occlusion((), speed_px) for speed_px in speeds_px) >= 6


def test_colour_change_does_not_switch_to_adjacent_identical_distractor():
    scenario = Scenario(labels=(), box=TARGET_BOX)
    distractor = (SUBJECT, TARGET_BOX.translate_by(50, 0))

    def get_figures(index):
        fraction = min(max(index - 60, 0) / 45, 1)
        return [
            (cv2.addWeighted(SUBJECT, 1 - fraction, draw_sprite(BLUE), fraction, 0), TARGET_BOX),
            distractor,
        ]

    assert is_tracking_at(scenario.run_frames(200, get_figures)[-1], TARGET_BOX)


@pytest.mark.parametrize("latency_frames", [1, 5])
@pytest.mark.parametrize("is_target_in_front", [False, True])
@pytest.mark.parametrize("frame_count", [40, 120])
def test_identity_is_kept_when_two_figures_swap_positions(
    frame_count, is_target_in_front, latency_frames
):
    def get_figures(index):
        offset_px = 120 * min(max(index - 30, 0) / frame_count, 1)
        figures = [
            (draw_sprite(BLUE), TARGET_BOX.translate_by(120 - offset_px, 0)),
            (SUBJECT, TARGET_BOX.translate_by(offset_px, 0)),
        ]
        return figures if is_target_in_front else figures[::-1]

    results = Scenario(latency_frames, box=TARGET_BOX).run_frames(frame_count + 75, get_figures)
    assert is_tracking_at(results[-1], TARGET_BOX.translate_by(120, 0))


def test_gallery_is_not_updated_while_boxes_overlap():
    scenario = Scenario(box=TARGET_BOX)
    scenario.run_frames(
        60,
        lambda i: [
            (SUBJECT, TARGET_BOX),
            (draw_sprite(BLUE), TARGET_BOX.translate_by(max(100 - 2 * i, 20), 0)),
        ],
    )
    sampled_s = scenario.manager.target.model.gallery._sampled_s
    scenario.run_frames(
        90,
        repeat_figures((SUBJECT, TARGET_BOX), (draw_sprite(BLUE), TARGET_BOX.translate_by(20, 0))),
    )
    assert scenario.manager.target.model.gallery._sampled_s == sampled_s
