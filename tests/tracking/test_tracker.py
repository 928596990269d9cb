"""`Tracker` and `Track` on synthetic sequences."""

import pickle

import cv2
import numpy as np
import pytest

from firmware_app import Tracker
from firmware_app.geometry import Box, ImageTransform
from firmware_app.simulation.drawing import draw_hedge
from firmware_app.tracking.presets import PRESETS, find_preset
from firmware_app.tracking.track import Track
from testing.scenes import draw_frame, draw_sprite, get_walking_box


def track_boxes(true_boxes, preset="default", convert=lambda frame: frame, occluders=()):
    tracker = Tracker(preset)
    frames = [convert(draw_frame((draw_sprite(), box), *occluders)) for box in true_boxes]
    tracker.init(frames[0], true_boxes[0])
    return [tracker.update(frame) for frame in frames[1:]]


@pytest.mark.parametrize("preset", [*PRESETS, "kcf+adaptive", "default+fixed"])
def test_every_preset_tracks_translating_target(preset):
    true_boxes = [get_walking_box(index) for index in range(40)]
    assert track_boxes(true_boxes, preset)[-1][1].iou(true_boxes[-1]) > 0.65


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("growth", [1.008, 0.993])
def test_box_follows_target_scale(preset, growth):
    true_boxes = [get_walking_box(index, 1).scale_by(growth**index) for index in range(70)]
    assert track_boxes(true_boxes, preset)[-1][1].side == pytest.approx(
        true_boxes[-1].side, rel=0.15
    )


def test_occlusion_fails_drift_test_and_target_is_redetected():
    true_boxes = [get_walking_box(index, 3) for index in range(100)]
    results = track_boxes(true_boxes, occluders=[(draw_hedge(), Box(150, 80, 130, 200))])
    assert all(ok for ok, _ in results[:15])
    assert not any(ok for ok, _ in results[45:55])
    assert results[-1][0]
    assert results[-1][1].iou(true_boxes[-1]) > 0.6


def test_paper_drift_test_fails_after_three_low_frames():
    tracker = Tracker(preset="paper")
    tracker.init(draw_frame((draw_sprite(), get_walking_box(0))), get_walking_box(0))
    noise = np.random.default_rng(0).integers(0, 255, (4, 360, 480, 3), np.uint8)
    assert [tracker.update(frame)[0] for frame in noise] == [True, True, False, False]


def test_camera_rotation_is_compensated():
    box = Box(40, 130, 40, 100)
    track = Track(PRESETS["default"], draw_frame((draw_sprite(), box)), box, 0.0)
    track.locate_target(
        np.roll(draw_frame((draw_sprite(), box)), 300, axis=1), 0.033, ImageTransform((300, 0))
    )
    assert track.box.iou(box.translate_by(300, 0)) > 0.9


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY),
        lambda frame: cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY)[:, :, None],
        lambda frame: cv2.cvtColor(frame, cv2.COLOR_BGR2BGRA),
        lambda frame: frame[:, :, ::-1],
        np.asfortranarray,
    ],
)
def test_grey_bgra_and_strided_frames_are_tracked(convert):
    true_boxes = [get_walking_box(index) for index in range(20)]
    assert track_boxes(true_boxes, convert=convert)[-1][1].iou(true_boxes[-1]) > 0.7


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    "box",
    [(0, 150, 500, 10), (100, 100, 1, 1), (-30, -10, 60, 60), (0, 0, 480, 360), (200, 0, 2, 360)],
)
def test_extreme_boxes_are_stable_on_static_image(box, preset):
    tracker = Tracker(preset)
    frame = draw_frame()
    tracker.init(frame, box)
    for _ in range(6):
        tracked_box = tracker.update(frame)[1]
    assert tracked_box == pytest.approx(box, abs=1 + 0.08 * max(box[2:]))


@pytest.mark.parametrize(
    ("box", "expected_message"),
    [
        ((10, 10, -5, 20), "at least 1 px"),
        ((10, 10, 0, 0), "at least 1 px"),
        ((float("nan"), 0, 9, 9), "cannot be tracked"),
        ((900, 10, 20, 20), "outside the 480x360 picture"),
        ((0, 0, 1e9, 1e9), "outside"),
        ((1, 2, 3), "four numbers"),
        (None, "four numbers"),
    ],
)
def test_invalid_box_raises_descriptive_error(box, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        Tracker().init(draw_frame(), box)


@pytest.mark.parametrize(
    "frame", [None, np.zeros((9, 9)), np.zeros((9, 9, 2), np.uint8), np.zeros((0, 0, 3), np.uint8)]
)
def test_invalid_frame_raises_descriptive_error(frame):
    with pytest.raises(ValueError, match="A frame must be"):
        Tracker().init(frame, (1, 1, 5, 5))


def test_update_before_init_and_unknown_preset_raise():
    with pytest.raises(ValueError, match="Call init"):
        Tracker().update(draw_frame())
    with pytest.raises(ValueError, match="Did you mean staple"):
        find_preset("stapel")


def test_long_blackout_preserves_box_model_and_memory_use():
    tracker = Tracker()
    frame = draw_frame((draw_sprite(), get_walking_box(0)))
    box = get_walking_box(0)
    tracker.init(frame, box)
    black = np.zeros_like(frame)
    sizes = []
    for index in range(1500):
        ok, tracked_box = tracker.update(frame if index < 5 else black)
        if index in (100, 1499):
            sizes.append(len(pickle.dumps(tracker)))
    assert not ok
    assert tracked_box.iou(box) > 0.8
    assert sizes[1] == pytest.approx(sizes[0], rel=0.01)
    assert [tracker.update(frame)[0] for _ in range(6)][-1]
