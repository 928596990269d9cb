import csv
import itertools
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from firmware_app.camera.files import VideoReader
from firmware_app.detection.detector import Detector
from firmware_app.evaluation.offline_cropper import OfflineCropper
from firmware_app.geometry import Box
from firmware_app.settings import Settings
from testing.scenes import draw_frame, draw_sprite, get_walking_box

BOX = "60,130,40,100"


@pytest.fixture
def clip():
    """Two seconds that begin at 5 s, with a flash and a beep one second in."""
    with av.open("clip.mkv", "w") as file:
        file.metadata["title"] = "cafe"  # patched to Latin-1 below, as old cameras write it
        video = file.add_stream("libx264", 25, width=480, height=360)
        audio = file.add_stream("pcm_s16le", 8000, layout="mono")
        for index in range(50):
            image = cv2.add(
                draw_frame((draw_sprite(), get_walking_box(index))), (40.0 * (index == 25),) * 3
            )
            frame = av.VideoFrame.from_ndarray(image, format="bgr24")
            frame.pts = 125 + index
            beep = 20000 * np.sin(np.arange(320)) * (index == 25)
            audio_frame = av.AudioFrame.from_ndarray(beep[None].astype(np.int16), layout="mono")
            audio_frame.rate = 8000
            audio_frame.pts = 320 * frame.pts
            audio_frame.time_base = Fraction(1, 8000)
            file.mux([*video.encode(frame), *audio.encode(audio_frame)])
        file.mux([*video.encode(None), *audio.encode(None)])
    Path("clip.mkv").write_bytes(Path("clip.mkv").read_bytes().replace(b"cafe", b"caf\xe9"))
    return "clip.mkv"


@pytest.mark.parametrize("size", [(320, 180), (180, 320)])
def test_output_has_the_requested_size_and_synchronized_audio(followcam, clip, size):
    args = "--box", BOX, "--shot", "full", "--size", "{}x{}".format(*size), "--csv", "a.csv"
    assert "50 of 50 frames" in followcam("film", clip, "--out", "a.mp4", *args).output
    frames = list(VideoReader(Path("a.mp4")))
    rows = list(csv.DictReader(Path("a.csv").read_text().splitlines()))
    assert (len(frames), len(rows), frames[0].image.shape[1::-1]) == (50, 50, size)
    assert list(rows[0].items())[-1] == ("trigger", "")
    for index, row in enumerate(rows):
        crop = Box(*(float(row[f"crop_{name}"]) for name in "xywh"))
        assert crop.compute_overlap(get_walking_box(index)) > 0.99
    with av.open("a.mp4") as file:
        assert file.streams.video[0].codec_context.name == "h264"
        beep_s = next(each.time for each in file.decode(audio=0) if each.to_ndarray().max() > 0.3)
    flash_s = max(frames, key=lambda frame: frame.image.mean()).time_s
    assert (flash_s, beep_s) == pytest.approx((1, 1), abs=0.04)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--size 720 --out a.mp4", "as in 1280x720"),
        ("--size 99999x720 --out a.mp4", "from 16 to 4096"),
        ("--out clip.mkv", "named twice"),
        ("--out a.gif --csv a.csv", "end the name with .mp4"),
    ],
)
def test_invalid_options_are_reported_and_nothing_is_written(followcam, clip, args, message):
    assert message in followcam("film", clip, "--box", BOX, *args.split()).output
    assert not list(Path().glob("a.*"))


def film_clip(path, **settings):
    """Return the cropper that has tracked the video at `path`, and its crops."""
    frames = list(VideoReader(path))
    cropper = OfflineCropper(Settings(**settings), frames[0].image.shape[1::-1], Detector())
    for frame in frames:
        cropper.process_frame(frame)
    return cropper, cropper.compute_crops()


def test_crop_cuts_to_the_person_of_each_scene(shared, model):
    cropper, crops = film_clip(
        shared / "data/reports/scene-cut.mp4",
        target={"class": "person"},
        output={"size": (180, 320)},
    )
    assert cropper.cut_indices == [60, 120]
    # A woman is at the left of the first and last scenes, and a juggler at the right of the second.
    for index, crop in enumerate(crops):
        assert crop.contains((520, 60) if 60 <= index < 120 else (150, 120)), index
    steps = np.abs(np.diff([crop.x for crop in crops]))
    assert np.flatnonzero(steps > 10).tolist() == [59, 119]


def test_portrait_crop_shows_one_of_two_speakers_and_never_the_gap(shared, model):
    _, crops = film_clip(
        shared / "data/clips/two-speakers.mp4", profile="presenter", output={"size": (360, 640)}
    )
    centres = np.array([crop.centre[0] for crop in crops])
    assert any(np.abs(centres - speaker_x).max() < 70 for speaker_x in (190, 560))


def test_crop_contains_the_head_of_each_speaker(shared, model):
    clip = VideoReader(shared / "data/clips/one-by-one-person-detection.mp4")
    cropper = OfflineCropper(Settings(profile="presenter"), (768, 432), Detector())
    for frame in itertools.islice(clip, 600):
        cropper.process_frame(frame)
    crops = cropper.compute_crops()
    for index in (110, 170, 270, 400, 560, 599):  # three people stand there in turn
        assert crops[index].contains((450, 12))
        assert crops[index].h < 330
