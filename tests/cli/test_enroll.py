"""`enroll`, and `--identity` on `track` and `film`, with a colour-keyed detector."""

import csv

import cv2
import numpy as np
import pytest

from firmware_app.detection.decode import Detection
from firmware_app.geometry import Box
from firmware_app.service import detector_loading
from firmware_app.storage.identity_file import load_identity
from testing.scenes import BLUE, RED, draw_frame, draw_sprite

STRANGER = draw_sprite(BLUE, (200, 200, 200))


class ShirtDetector:
    labels = ("person",)
    embedder = None

    def process_request(self, request):
        masks = (cv2.inRange(request.image, colour, colour) for colour in (RED, BLUE))
        corners = [cv2.boundingRect(mask)[:2] for mask in masks if mask.any()]
        boxes = (Box(x - 2, y - 22, 40, 100) for x, y in corners)
        return [Detection("person", 0.9, b) for b in boxes if request.region.contains(b.centre)]


@pytest.fixture(autouse=True)
def _use_shirt_detector(monkeypatch):
    monkeypatch.setattr(detector_loading, "load_detector", lambda _: ShirtDetector())


def write_clip(directory, *segments):
    """Each segment is a sprite or None, its first x, and a frame count."""
    directory.mkdir()
    rows = [(sprite, x + 2 * i) for sprite, x, count in segments for i in range(count)]
    for index, (sprite, x) in enumerate(rows):
        figures = [] if sprite is None else [(sprite, Box(x, 130, 40, 100))]
        cv2.imwrite(str(directory / f"{index:03}.bmp"), draw_frame(*figures))
    return directory, "--fps", 10


def read_states(path):
    with path.open() as file:
        return [row["state"] for row in csv.DictReader(file)]


def test_subject_who_leaves_is_saved_and_is_the_only_one_followed(followcam, tmp_path):
    clip = write_clip(tmp_path / "a", (draw_sprite(), 60, 25), (STRANGER, 330, 45))
    output = followcam("enroll", *clip, "--out", "red.json").output
    identity = load_identity(tmp_path / "red.json")
    assert f"Samples: {len(identity.descriptors)} of colour, 0 for" in output
    assert "re-identification model is missing" in output
    red_count, blue_count = (np.all(identity.image == each, axis=2).sum() for each in (RED, BLUE))
    assert (identity.label, red_count > 100, blue_count) == ("person", True, 0)

    clip = write_clip(tmp_path / "b", (STRANGER, 330, 15), (draw_sprite(), 60, 25))
    followcam("track", *clip, "--identity", "red.json", "--out", "track.csv")
    (tmp_path / "film.yaml").write_text("target: {box: [330, 130, 40, 100]}")
    options = "-c", "film.yaml", "--size", "96x72", "--out", "a.mp4", "--csv", "film.csv"
    followcam("film", *clip, "--identity", "red.json", *options)
    for name in ("track.csv", "film.csv"):
        states = read_states(tmp_path / name)
        assert (set(states[:15]), states[-1]) == ({"acquiring"}, "tracking")

    for command, out in (("track", "c.csv"), ("film", "c.mp4")):
        result = followcam(command, *clip, "--identity=red.json", "--box=1,1,9,9", "--out", out)
        assert (result.exit_code, "Both box and identity" in result.output) == (1, True)


def test_enroll_fails_with_no_subject_and_overwrites_no_other_file(followcam, tmp_path):
    clip = write_clip(tmp_path / "a", (None, 0, 3))
    result = followcam("enroll", *clip, "--out", "a.json")
    assert (result.exit_code, "No person was tracked" in result.output) == (1, True)
    assert not (tmp_path / "a.json").exists()
    (tmp_path / "a.json").write_text("{}")
    assert "would be overwritten" in followcam("enroll", *clip, "--out", "a.json").output
