"""The shot planner and the digital actuator, with ground-truth boxes."""

import math

import numpy as np
import pytest

from firmware_app.camera.files import Frame
from firmware_app.framing.commands import QueuedCommand, parse_command
from firmware_app.framing.results import TrackedObjects, TrackingResult
from firmware_app.geometry import Box
from firmware_app.pipeline import Inputs, Pipeline
from firmware_app.pipeline_config import PipelineConfig
from firmware_app.settings import Settings
from testing.shots import is_well_framed
from testing.stub_followers import StubFollower

IMAGE_BOX = Box(0, 0, 1920, 1080)


def create_person(x, top=300, height=600, visible_fraction=1.0):
    """`visible_fraction` of the person's height is above the lectern."""
    return Box(x - 0.18 * height, top, 0.36 * height, visible_fraction * height)


class Scenario(StubFollower):
    """A pipeline with a digital head, and the stub follower that supplies its boxes."""

    def __init__(self, **sections):
        settings = {"gimbal": {"protocol": "digital"}, "output": {"size": (640, 360)}} | sections
        self.pipeline = Pipeline(PipelineConfig(Settings.model_validate(settings), (1920, 1080)))
        self.pipeline.target_manager = self
        self.time_s = 0.0
        self.commands = []
        self.others = ()

    def process_frame(self, *_):
        objects = self.box and TrackedObjects(self.box, self.box, self.label, 0, self.others)
        return TrackingResult("tracking" if objects else "searching", objects=objects)

    def submit_command(self, **fields):
        self.commands.append(QueuedCommand(parse_command(fields)))

    def run(self, duration_s, subject):
        """Returns the crops. `subject` is a box, or a function from elapsed time to a box."""
        crops = []
        for index in range(round(30 * duration_s)):
            self.box = subject(index / 30) if callable(subject) else subject
            self.time_s = self.time_s + 1 / 30
            commands = tuple(self.commands)
            self.commands = []
            inputs = Inputs(Frame(None, self.time_s), self.time_s, commands=commands)
            crops.append(self.pipeline.step(inputs).crop)
        return crops


def get_headroom(box, crop):
    return (box.y - crop.y) / crop.h


@pytest.mark.parametrize("shot", ["full", "waist"])
@pytest.mark.parametrize("height", [330, 500, 750])
def test_shot_is_independent_of_person_height(shot, height):
    box = create_person(900, 200, height)
    crop = Scenario(framing={"shot": shot}).run(2, box)[-1]
    assert is_well_framed(box, crop, shot)
    assert get_headroom(box, crop) == pytest.approx(0.12, abs=0.01)


def test_sway_and_gestures_do_not_move_the_crop():
    def get_box(time_s):
        box = create_person(900 + 25 * math.sin(1.7 * time_s), 300 + 8 * math.sin(3 * time_s))
        return box._replace(w=box.w + 70 * max(math.sin(2.3 * time_s), 0))

    assert len(set(Scenario(framing={"shot": "waist"}).run(60, get_box))) == 1


@pytest.mark.parametrize("was_fully_visible", [True, False])
def test_occlusion_by_lectern_does_not_change_the_shot(was_fully_visible):
    scenario = Scenario(framing={"shot": "waist"})
    reference = Scenario(framing={"shot": "waist"})
    scenario.run(3 * was_fully_visible, create_person(900))
    crop = scenario.run(6, create_person(900, visible_fraction=0.4))[-1]
    assert crop.iou(reference.run(1, create_person(900))[-1]) > 0.85


@pytest.mark.parametrize("shot", ["auto", "full", "waist", "close"])
def test_headroom_stays_positive_while_sitting_standing_and_approaching(shot):
    def get_box(time_s):
        top = float(np.interp(time_s, [2, 3, 6, 7, 9, 14], [300, 480, 480, 300, 300, 120]))
        height = float(np.interp(time_s, [9, 14], [600, 1700]))
        return create_person(900, top, height, 1 - max(top - 300, 0) / height).intersection(
            IMAGE_BOX
        )

    crops = Scenario(framing={"shot": shot}).run(17, get_box)
    assert min(get_headroom(get_box(index / 30), crop) for index, crop in enumerate(crops)) > 0


def test_walk_gives_smooth_monotonic_pan():
    def get_box(time_s):
        return create_person(float(np.interp(time_s, [1, 4], [600, 1300])))

    crops = Scenario(framing={"shot": "waist"}).run(9, get_box)
    speeds = np.diff([crop.x / crop.w for crop in crops]) * 30
    assert speeds.min() >= 0
    assert np.abs(np.diff(speeds)).max() * 30 < 4  # views a second squared
    assert speeds[-30:].max() < 1e-3
    assert all(is_well_framed(get_box(i / 30), crop, "waist") for i, crop in enumerate(crops))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("size", [(1280, 720), (720, 1280), (500, 500)])
def test_random_boxes_keep_crop_within_image_and_max_enlargement(size, seed):
    rng = np.random.default_rng(seed)
    scenario = Scenario(framing={"shot": "close"}, output={"size": size})
    for _ in range(12):
        box = Box(*rng.uniform(-500, 2200, 2).tolist(), *np.exp(rng.uniform(0, 8, 2)).tolist())
        for crop in scenario.run(rng.uniform(0.1, 2), box if rng.random() < 0.8 else None):
            assert crop.intersection(IMAGE_BOX).area == pytest.approx(crop.area)
            assert crop.w / crop.h == pytest.approx(size[0] / size[1])
            assert crop.h > size[1] / 2 - 1e-6


def test_group_shot_includes_companion_only_after_join_time():
    scenario = Scenario(profile="presenter")
    speaker = create_person(700)
    guest = create_person(1250, 320)
    alone = scenario.run(3, speaker)[-1]
    scenario.others = (guest,)
    assert scenario.run(2, speaker)[-1] == alone
    both = scenario.run(7, speaker)[-1]
    assert all(both.x < each.x and each.x + each.w < both.x + both.w for each in (speaker, guest))
    assert get_headroom(speaker, both) < 0.25
    scenario.others = ()
    assert scenario.run(8, speaker)[-1].iou(alone) > 0.75
    assert scenario.run(9, None)[-1].iou(IMAGE_BOX) > 0.99


def test_group_shot_keeps_to_the_subject_if_both_do_not_fit():
    scenario = Scenario(profile="presenter", output={"size": (360, 640)})
    speaker = create_person(700)
    alone = scenario.run(1, speaker)[-1]
    scenario.others = (create_person(1250, 320),)
    assert set(scenario.run(8, speaker)) == {alone}


def test_short_excursions_do_not_pan_the_crop():
    def get_box(time_s):
        return create_person(900 + 110 * math.sin(time_s))

    crops = Scenario(profile="presenter").run(20, get_box)
    assert len(set(crops)) == 1
    assert all(is_well_framed(get_box(i / 30), crop, "waist") for i, crop in enumerate(crops))


def test_fixed_zone_activates_on_stop_and_not_on_transit():
    zones = {"Lectern": {"kind": "fixed", "pan_deg": (-3, 3), "preset": "lectern"}}
    scenario = Scenario(framing={"shot": "waist"}, presets={"lectern": {"zoom": 1.5}}, zones=zones)
    crops = scenario.run(3, lambda time_s: create_person(500 + 300 * time_s))
    assert len({crop.h for crop in crops}) == 1
    assert scenario.run(7, create_person(990))[-1].iou(IMAGE_BOX.scale_by(1 / 1.5)) > 0.98
    assert is_well_framed(create_person(1400), scenario.run(5, create_person(1400))[-1], "waist")


def test_saved_preset_and_home_reproduce_the_crop():
    scenario = Scenario(framing={"shot": "waist"})
    saved = scenario.run(2, create_person(500))[-1]
    scenario.submit_command(do="set-preset", name="Left Side")
    scenario.submit_command(do="set-home")
    scenario.run(5, create_person(1400))
    for command in ({"do": "preset", "name": "left-side"}, {"do": "home"}):
        scenario.submit_command(do="nudge", right=1, zoom=-1)
        assert scenario.run(2, create_person(1400))[-1].iou(saved) < 0.8
        scenario.submit_command(**command)
        assert scenario.run(7, create_person(1400))[-1].iou(saved) > 0.98


def test_reload_continues_from_current_crop():
    scenario = Scenario(framing={"shot": "full"})
    before = scenario.run(2, create_person(600))[-1]
    config = Scenario(framing={"shot": "waist"}).pipeline.config
    scenario.pipeline = Pipeline(config, scenario.pipeline)
    scenario.pipeline.target_manager = scenario
    first, *_, last = scenario.run(4, create_person(600))
    assert first.iou(before) > 0.97
    assert is_well_framed(create_person(600), last, "waist")


@pytest.mark.parametrize(("shot", "expected_limit"), [("close", "zoom"), ("full", None)])
def test_digital_head_reports_the_enlargement_limit(shot, expected_limit):
    scenario = Scenario(framing={"shot": shot}, output={"size": (1280, 720)})
    scenario.run(1, create_person(900))
    assert scenario.pipeline.actuator.get_status().limit == expected_limit


def test_paused_view_changes_once_per_move_and_restores_the_crop():
    scenario = Scenario()
    scenario.run(1, create_person(900))
    actuator = scenario.pipeline.actuator
    for command in (
        {"do": "aim", "preset": {"pan_deg": -12, "tilt_deg": 3, "zoom": 2.5}},
        {"do": "nudge", "right": 1},
    ):
        scenario.submit_command(**command)
        views = {
            (crops := scenario.run(1 / 30, create_person(900))) and actuator.paused_view
            for _ in range(300)
        }
        assert len(views) <= 2
        restarted = Scenario()
        restarted.submit_command(do="pause")
        restarted.pipeline.actuator.restore_view(actuator.paused_view)
        assert restarted.run(1, create_person(900))[-1] == pytest.approx(crops[-1], abs=1)
    scenario.submit_command(do="resume")
    scenario.run(0.1, create_person(900))
    assert actuator.paused_view is None
