"""`film`'s crop path, planned from synthetic tracking results."""

import math
from itertools import pairwise

import cv2
import highspy
import numpy as np
import pytest

from firmware_app.evaluation.offline_cropper import OfflineCropper
from firmware_app.framing.l1_path import KNOT_INTERVAL_S, Band, Smoothness, solve_path
from firmware_app.framing.offline_crop import FrameRecord, fill_gaps
from firmware_app.framing.results import TrackedObjects
from firmware_app.framing.scene_cuts import SceneCutDetector
from firmware_app.geometry import Box
from firmware_app.settings import Settings

FPS = 10
IMAGE = Box(0, 0, 1920, 1080)
PORTRAIT = {"size": (360, 640)}


def create_person(centre_x, height=400):
    return Box(centre_x - 0.19 * height, 300, 0.38 * height, height)


def plan_crops(get_box, duration_s, get_subject_id=lambda _: 1, others=(), **settings):
    """Return each frame's crop. `get_box` maps a time to the subject's box, or None."""
    defaults = {"target": {"class": "person"}, "output": {"size": (640, 360)}}
    cropper = OfflineCropper(Settings(**defaults | settings), (1920, 1080), None)
    for index in range(round(duration_s * FPS)):
        time_s = index / FPS
        box = get_box(time_s)
        objects = box and TrackedObjects(box, box, "person", others=others)
        state = "tracking" if box else "searching"
        cropper.records.append(FrameRecord(time_s, state, objects, get_subject_id(time_s)))
    crops = cropper.compute_crops()
    assert len(crops) == len(cropper.records)
    assert all(crop.intersection(IMAGE) == pytest.approx(crop) for crop in crops)
    return crops


def is_static(crops):
    return np.ptp(crops, axis=0).max() < 0.5


def test_fill_gaps_interpolates_only_a_short_loss_of_one_subject():
    def create_record(time_s, x=None, subject_id=1):
        objects = None if x is None else TrackedObjects(box := Box(x, 0, 10, 10), box)
        return FrameRecord(time_s, "tracking" if objects else "recovering", objects, subject_id)

    rows = (0, 0), (1,), (2, 20), (3,), (4, 90, 2), (6, None, 2), (9, 50, 2), (10, None, 2)
    filled = fill_gaps([create_record(*row) for row in rows])
    x_positions = [each.objects and each.objects.box.x for each in filled]
    assert x_positions == [0, 10, 20, None, 90, None, 50, None]


def test_swaying_subject_gives_a_static_centred_shot():
    crops = plan_crops(lambda t: create_person(900 + 120 * math.sin(t)), 19)
    assert is_static(crops)
    assert crops[0].centre[0] == pytest.approx(900, abs=50)


def test_uneven_walk_gives_one_even_pan_between_static_shots():
    def get_box(time_s):
        walk_s = min(max(time_s - 10, 0), 8)
        return create_person(400 + 140 * walk_s + 15 * math.sin(2 * math.pi * walk_s))

    crops = plan_crops(get_box, 28, framing={"shot": "waist"})
    speeds = np.diff([crop.x for crop in crops]) * FPS
    assert is_static(crops[:80])
    assert is_static(crops[200:])
    assert speeds.min() > -0.5
    assert speeds[125:155] == pytest.approx(140, rel=0.15)  # the subject's varies by 67%
    assert all(crop.contains((get_box(i / FPS).centre[0], 300)) for i, crop in enumerate(crops))


def test_whole_subject_stays_in_a_narrow_crop_during_a_run_and_a_jump():
    def get_box(time_s):
        jump_px = 90 * max(1 - ((time_s - 5) / 0.4) ** 2, 0)
        return create_person(900 + 300 * math.sin(time_s)).translate_by(0, -jump_px)

    crops = plan_crops(get_box, 12, framing={"shot": "full"}, output=PORTRAIT)
    assert min(crop.compute_overlap(get_box(i / FPS)) for i, crop in enumerate(crops)) > 0.99


@pytest.mark.parametrize(("outlier_s", "expected_static"), [(0.6, True), (2.0, False)])
def test_brief_outlier_box_does_not_move_the_crop(outlier_s, expected_static):
    def get_box(time_s):
        return Box(1500, 600, 300, 220) if 2 < time_s < 2 + outlier_s else create_person(800)

    assert is_static(plan_crops(get_box, 6, framing={"shot": "full"})) == expected_static


@pytest.mark.parametrize("shot", ["auto", "waist"])
def test_zoom_is_constant_while_the_subject_is_truncated_by_the_side_of_the_image(shot):
    def get_box(time_s):
        if 8 < time_s < 18:  # leaning over a desk
            return Box(1640, 330, 280, 240)
        return create_person(1750)

    heights = [crop.h for crop in plan_crops(get_box, 26, framing={"shot": shot})]
    assert np.ptp(heights) < 0.5


def test_zoom_follows_a_broad_person_who_approaches_and_exits_at_the_bottom():
    def get_box(time_s):
        height = 330 * 1.19**time_s
        return Box(960 - 0.24 * height, 120, 0.48 * height, height).intersection(IMAGE)

    crops = plan_crops(get_box, 6.5, framing={"shot": "full"})
    assert min(get_box(i / FPS).h / crop.h for i, crop in enumerate(crops)) > 0.6


def test_crop_is_smaller_for_a_person_near_the_side_of_the_image():
    def plan_crop(centre_x):
        return plan_crops(lambda _: create_person(centre_x), 12, framing={"shot": "waist"})[-1]

    central, lateral = plan_crop(960), plan_crop(130)
    assert 1.1 < central.h / lateral.h < 1.2
    assert (300 - lateral.y) / lateral.h == pytest.approx(0.12, abs=0.01)


def test_wide_box_at_the_start_of_a_track_does_not_bias_the_shot_size():
    def plan_height(entry_width_px):
        def get_box(time_s):  # truncated by the bottom edge, so the width determines the size
            return Box.from_centre((900, 780), (entry_width_px if time_s < 1 else 280, 600))

        return plan_crops(get_box, 20, framing={"shot": "waist"})[40].h

    assert plan_height(420) == pytest.approx(plan_height(280), rel=0.1)


def test_zoom_follows_an_approach_but_not_an_occlusion():
    crops = plan_crops(lambda t: create_person(900, 250 + 20 * t), 20)
    fills = [(250 + 20 * index / FPS) / crop.h for index, crop in enumerate(crops)]
    assert 0.55 < min(fills) < max(fills) < 0.9
    crops = plan_crops(lambda t: create_person(900)._replace(h=240 if 8 < t < 18 else 400), 26)
    assert np.ptp([crop.h for crop in crops]) < 0.5


@pytest.mark.parametrize(
    ("absence_s", "loss", "expected_wide"),
    [(5, {}, False), (9, {}, True), (9, {"hold_s": 20}, False), (9, {"go_home": False}, False)],
)
def test_crop_goes_wide_only_in_a_long_absence(absence_s, loss, expected_wide):
    def get_box(time_s):
        return None if 5 < time_s < 5 + absence_s else create_person(600)

    crops = plan_crops(get_box, 50, profile="presenter", loss=loss)
    assert is_static(crops) != expected_wide
    assert (crops[100] == pytest.approx(IMAGE, abs=0.5)) == expected_wide
    assert is_static(crops[:65] + crops[150:])  # it holds first, and is back for the return
    assert max(abs(after.h - before.h) for before, after in pairwise(crops)) < 0.1 * IMAGE.h


@pytest.mark.parametrize("go_home", [True, False])
def test_crop_goes_wide_at_once_when_the_subject_is_not_found_again(go_home):
    def get_box(time_s):
        return create_person(600) if time_s < 5 else None

    crops = plan_crops(get_box, 8, profile="presenter", loss={"go_home": go_home})
    assert is_static(crops[:45])
    assert (crops[72] == pytest.approx(IMAGE, abs=0.5)) == go_home


@pytest.mark.parametrize("duration_s", [0.1, 0.2, 0.4, 0.6, 8])
def test_crop_is_the_full_image_with_no_subject(duration_s):
    assert np.allclose(plan_crops(lambda _: None, duration_s), IMAGE)


def test_video_opens_on_a_subject_who_is_acquired_early():
    crops = plan_crops(lambda t: create_person(600) if t > 1 else None, 5)
    assert is_static(crops)
    assert crops[0].centre == pytest.approx(create_person(600).centre)


def test_fixed_zone_gives_its_preset_until_the_subject_leaves():
    def get_box(time_s):
        return create_person(np.interp(time_s, (4, 7, 16, 19), (500, 1000, 1000, 500)))

    zones = {"desk": {"kind": "fixed", "pan_deg": (-4, 4), "preset": "desk"}}
    crops = plan_crops(get_box, 26, zones=zones, presets={"desk": {"zoom": 1.5}})
    assert np.allclose(crops[100:145], IMAGE.scale_by(1 / 1.5), atol=0.5)
    assert crops[-1].h == pytest.approx(400 / 0.7, rel=0.2)
    assert all(crop.compute_overlap(get_box(i / FPS)) > 0.99 for i, crop in enumerate(crops))


def test_position_size_and_headroom_settings_apply():
    framing = {"x": 0.3, "size": 0.5, "head_room": 0.35}
    crop = plan_crops(lambda _: create_person(900), 3, framing=framing)[0]
    relative = create_person(900).to_relative(crop)
    assert (relative.centre[0], relative.y, relative.h) == pytest.approx((0.3, 0.35, 0.5))


@pytest.mark.parametrize("dead_zone", [0, 0.05])
def test_configured_dead_zone_bounds_the_error(dead_zone):
    def get_box(time_s):
        return create_person(900 + 150 * math.sin(time_s / 2))

    crops = plan_crops(get_box, 19, framing={"dead_zone": dead_zone})
    errors = [get_box(i / FPS).to_relative(crop).centre[0] - 0.5 for i, crop in enumerate(crops)]
    assert max(map(abs, errors)) == pytest.approx(dead_zone, abs=0.01)


def test_higher_tightness_gives_a_smaller_error():
    def get_box(time_s):
        return create_person(1100 if 30 < time_s < 42 else 900)

    smooth, tight = (plan_crops(get_box, 70, framing={"tightness": t})[360] for t in (0, 1))
    assert smooth.centre[0] + 30 < tight.centre[0] < 1100


@pytest.mark.parametrize(("output", "expected_both"), [({}, True), (PORTRAIT, False)])
def test_group_shot_includes_the_companion_only_if_both_fit(output, expected_both):
    subject, companion = create_person(600, 700), create_person(1250, 700)
    crop = plan_crops(
        lambda _: subject, 12, others=(companion,), profile="presenter", output=output
    )[-1]
    for person, expected in ((subject, True), (companion, expected_both)):
        assert crop.contains((person.centre[0], person.y)) == expected


def test_change_to_a_distant_subject_is_a_cut():
    def get_box(time_s):
        return create_person(500 if time_s < 4.95 else 1400)

    crops = plan_crops(get_box, 10, lambda time_s: 1 + (time_s >= 5), output=PORTRAIT)
    assert [round(crop.centre[0]) for crop in crops] == [500] * 50 + [1400] * 50


def test_long_path_is_solved_in_bounded_windows_that_join_smoothly(monkeypatch):
    row_counts = []

    class RecordingSolver(highspy.Highs):
        def run(self):
            row_counts.append(self.getNumRow())
            return super().run()

    monkeypatch.setattr(highspy, "Highs", RecordingSolver)
    ramp = 10 * KNOT_INTERVAL_S * np.arange(1200)
    noisy = ramp + np.resize([3, -3], len(ramp))
    path = solve_path([Band(noisy - 5, noisy + 5, math.inf)], Smoothness(1, 0.1, 0.1), 1)
    assert np.diff(path)[20:-20] == pytest.approx(10 * KNOT_INTERVAL_S, abs=0.05)
    assert max(row_counts) <= 400
    assert sum(row_counts) < 4 * len(ramp)


def test_scene_cut_is_detected_but_not_a_flash_a_new_slide_a_blank_frame_or_a_fast_pan():
    generator = np.random.default_rng(0)
    first, second = (
        cv2.resize(generator.integers(40, 200, (18, 128, 3), np.uint8), (1280, 180))
        for _ in range(2)
    )
    view = first[:, :320]
    slide = view.copy()
    slide[:120, :160] = second[:120, :160]
    images = [view, view + 50, view, slide, view, view * 0, view]
    images += [first[:, x : x + 320].copy() for x in (2, 7, 15, 30, 60, 120, 200)]
    images += [images[-1]] * 10 + [second[:, :320]] * 2
    detector = SceneCutDetector()
    cut_indices = [index for index, image in enumerate(images) if detector.detect_cut(image)]
    assert cut_indices == [len(images) - 2]
