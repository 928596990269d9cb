import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import cv2
import numpy as np
import pytest

from firmware_app import Follower
from firmware_app.estimation.lens import Lens
from firmware_app.geometry import Box
from firmware_app.simulation.rig import Rig
from firmware_app.simulation.world import Figure, World
from testing.scenes import (
    create_small_spec,
    draw_frame,
    draw_sprite,
    get_street_panorama,
    get_walking_box,
)


def test_documented_example_runs(shared, model):
    manual = (Path(__file__).parents[2] / "docs/library.md").read_text()
    example = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    clip = shared / "data/clips/one-by-one-person-detection.mp4"
    lines = subprocess.check_output([sys.executable, "-c", example, clip], text=True).splitlines()
    steering = [float(line.split()[1]) for line in lines]
    assert len(steering) > 100
    assert len(set(steering)) > 10
    assert max(map(abs, steering)) < 31 / 30  # half of the field of view


@pytest.mark.parametrize("scale", [1, 4])
def test_bearing_size_and_rates_are_accurate_with_a_reused_array_of_any_size(scale):
    lens = Lens.from_hfov(480, 360, 50)
    frame = np.zeros((360 * scale, 480 * scale, 3), np.uint8)
    with Follower(
        box=np.multiply(get_walking_box(0), scale), hfov_deg=50, detector=False
    ) as follower:
        for index in range(48):
            cv2.resize(
                draw_frame((draw_sprite(), get_walking_box(index))), frame.shape[1::-1], frame
            )
            result = follower.update(frame, index / 30)
    current, previous = (
        np.array(lens.to_angles(get_walking_box(index).centre)) for index in (47, 41)
    )
    assert result.box.iou(Box(*np.multiply(get_walking_box(47), scale))) > 0.8
    assert result.bearing_deg == pytest.approx(current, abs=0.3)
    assert result.size_deg == pytest.approx((4.3, 11), rel=0.1)
    assert result.bearing_rate_deg_s == pytest.approx((current - previous) * 5, abs=1.5)
    assert result.size_rate_deg_s == pytest.approx((0, 0), abs=1.5)


def test_callback_detector_never_blocks_update_and_its_errors_are_raised():
    release = threading.Event()
    detections = [[("post", 0.9, (300, 9, 50, 50)), ("doll", 0.9, get_walking_box(0))]]
    frame = draw_frame((draw_sprite(), get_walking_box(0)))

    def update_until(is_done):
        while not is_done(result := follower.update(frame)):
            time.sleep(0.005)
        return result

    with Follower("doll", detector=lambda _: release.wait() and detections[0]) as follower:
        assert {follower.update(frame).state for _ in range(5)} == {"acquiring"}
        release.set()
        result = update_until(lambda result: result.state == "tracking")
        assert (result.label, result.box.iou(get_walking_box(0)) > 0.8) == ("doll", True)
        detections.clear()
        frame = draw_frame()
        with pytest.raises(ValueError, match="IndexError"):
            update_until(lambda _: False)


@pytest.mark.parametrize("passes_rotation", [True, False])
def test_fast_rotation_is_tracked_only_with_turn_deg(passes_rotation):
    rig = Rig(
        create_small_spec(),
        World(get_street_panorama(), [Figure([draw_sprite()], 10, lambda _: (0, 0))]),
    )
    with Follower(box=rig.scene.get_subject_box(rig.view, 0), detector=False) as follower:
        for index, rotation_deg in enumerate([0] * 10 + [22]):
            rig.mechanics.set_orientation((rotation_deg, 0))
            frame = rig.scene.render(rig.view, 0)
            result = follower.update(
                frame, index / 30, (rotation_deg, 0) if passes_rotation else None
            )
    assert (result.state == "tracking" and abs(result.bearing_deg[0] + 22) < 1) == passes_rotation


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"time_s": 0.5}, "not before the previous 1.0"),
        ({"time_s": float("nan")}, "must be finite"),
        ({"frame": None}, "uint8"),
        ({"frame": np.zeros((99, 99), np.uint8)}, r"\(99, 99\) is not"),
        ({"turn_deg": (1, float("inf"))}, "two finite numbers"),
    ],
)
def test_invalid_update_is_rejected_and_the_subject_is_retained(arguments, message):
    frame = draw_frame((draw_sprite(), get_walking_box(0)))
    with Follower(box=get_walking_box(0)) as follower:
        follower.update(frame, 1)
        with pytest.raises(ValueError, match=message):
            follower.update(**{"frame": frame, "time_s": 1.1} | arguments)
        assert follower.update(frame, 1.1).state == "tracking"
