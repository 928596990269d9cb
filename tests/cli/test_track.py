import csv
import os
from pathlib import Path

import cv2
import numpy as np
import pytest

from firmware_app.camera.files import VideoReader
from firmware_app.evaluation.ground_truth import read_boxes
from firmware_app.evaluation.scores import compute_ious
from firmware_app.media.video_writer import open_video_writer
from testing.scenes import draw_frame, draw_sprite, get_walking_box


@pytest.fixture
def clip():
    with open_video_writer(Path("clip.mp4"), 25) as add_frame:
        for index in range(30):
            add_frame(draw_frame((draw_sprite(), get_walking_box(index))), index / 25)
    return "clip.mp4"


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def parse_boxes(rows):
    return np.array([[float(row[key] or "nan") for key in "xywh"] for row in rows])


def test_csv_has_a_row_per_frame_and_is_deterministic_without_a_model(clip, followcam):
    for out in ("a.csv", "b.csv"):
        assert (
            followcam(
                "track", clip, "--box", "(60, 130, 40, 100)", "--out", out, "--video", "v.mp4"
            ).exit_code
            == 0
        )
    rows = read_rows("a.csv")
    assert rows == read_rows("b.csv")
    assert list(rows[0])[:9] == ["frame", "time_s", "state", "x", "y", "w", "h", "peak", "apce"]
    assert list(rows[0])[9:] == ["confidence", "detector", "trigger"]
    assert {row["trigger"] for row in rows} == {""}
    assert [(row["frame"], float(row["time_s"])) for row in rows] == [
        (str(i), i / 25) for i in range(30)
    ]
    assert (
        compute_ious(parse_boxes(rows), np.array([get_walking_box(i) for i in range(30)])).min()
        > 0.7
    )
    assert len(list(VideoReader(Path("v.mp4")))) == 30


def test_directory_is_sorted_naturally_and_a_bad_image_preserves_the_old_csv(followcam, tmp_path):
    for index in range(12):
        cv2.imwrite(f"shot{index}.JPG", draw_frame((draw_sprite(), get_walking_box(index, 6))))
    (tmp_path / "._shot1.JPG").write_text("left by macOS")
    args = "track", tmp_path, "--box", "60,130,40,100", "--out", "a.csv"
    followcam(*args)
    assert (np.diff(parse_boxes(read_rows("a.csv"))[:, 0]) > 3).all()
    (tmp_path / "shot5.JPG").write_text("oops")
    assert "shot5.JPG is not an image" in followcam(*args).output
    assert len(read_rows("a.csv")) == 12


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--out a.csv", "Specify a target"),
        ("--box 1,2,3 --out a.csv", "four numbers"),
        ("--box 900,2,30,30 --out a.csv", "outside the 480x360 picture"),
        ("--class person --out a.csv", "Run `followcam model build`"),
        ("--class person --no-detector --out a.csv", "needs the detector"),
        ("--box 1,2,30,30 --out clip.mp4", "would be overwritten"),
        ("--box 1,2,30,30 --out a.csv --preset dst", "Did you mean dsst"),
        ("--box 1,2,30,30 --out a.csv --video v.txt", "end the name with .mp4"),
    ],
)
def test_invalid_options_are_reported_and_nothing_is_written(
    clip, followcam, tmp_path, args, message
):
    result = followcam("track", clip, *args.split())
    assert result.exit_code != 0
    assert message in result.output
    assert [path.name for path in tmp_path.iterdir()] == [clip]


def test_person_in_blurbody_is_acquired_by_class(shared, model, followcam):
    directory = shared / "data/otb/BlurBody"
    followcam("track", directory / "video.mp4", "--class", "person", "--out", "b.csv")
    rows = read_rows("b.csv")
    assert (rows[0]["x"], rows[0]["trigger"]) == ("", "acquire")
    assert all(bool(row["trigger"]) == (row["detector"] == "1") for row in rows)
    assert (
        compute_ious(parse_boxes(rows), read_boxes(directory / "groundtruth_rect.txt")) > 0.5
    ).mean() > 0.9
    assert sum(int(row["detector"]) for row in rows) < 0.05 * len(rows)


def test_pipe_or_symlink_is_written_through_and_not_replaced(clip, followcam, tmp_path):
    os.mkfifo("pipe")
    (tmp_path / "link.csv").symlink_to("real.csv")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    for out in ("pipe", "link.csv"):
        followcam("track", clip, "--box", "60,130,40,100", "--out", out)
    assert os.read(reader, 1 << 16) == (tmp_path / "real.csv").read_bytes()
    os.close(reader)


def test_track_does_not_drift_onto_the_background_where_people_exit(shared, model, followcam):
    clip = shared / "data/clips/one-by-one-person-detection.mp4"
    followcam("track", clip, "--class", "person", "--out", "b.csv")
    rows = read_rows("b.csv")
    # People stand left of x = 500, and only pass beyond it on their way out.
    exit_rows = [row for row in rows if row["state"] == "tracking" and float(row["x"]) > 500]
    assert len(exit_rows) < 80
    assert sum(row["state"] == "tracking" for row in rows) > 300


@pytest.mark.parametrize("command", ["track --out a.csv", "film --out a.mp4 --csv a.csv"])
def test_paper_preset_runs_the_papers_loop(clip, followcam, command):
    followcam(*command.split(), clip, "--box", "60,130,40,100", "--preset", "paper")
    rows = read_rows("a.csv")
    assert [row["state"] for row in rows] == ["tracking"] * 30
    for row in rows[1:]:
        expected = min(float(row["peak"]) / 0.6, 1)
        assert float(row["confidence"]) == pytest.approx(expected, abs=1e-3)
