"""A file decodes the same way for the offline commands and as the camera."""

import contextlib
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from firmware_app.camera.files import VideoReader
from firmware_app.camera.live import create_source
from firmware_app.camera.packets import AudioSamples, Packet
from firmware_app.camera.raw_image import RawImage
from firmware_app.camera.settings import CameraSettings
from firmware_app.media.video_writer import open_video_writer


@pytest.fixture
def reports(shared):
    return shared / "data/reports"


def play_as_camera(path, frame_count):
    items = []
    with contextlib.closing(create_source(CameraSettings(source=str(path)), True)()) as source:
        for item in source:
            items.append(item)
            if sum(isinstance(each, RawImage) for each in items) == frame_count:
                break
    return items


def run_film(followcam, path):
    result = followcam("film", path, "--box", "8,8,40,40", "--size", "64x48", "--out", "out.mp4")
    assert result.exit_code == 0, result.output
    return Path("out.mp4")


def write_clip(name, frame_count=10, rotation_deg=0, options=None):
    """At 25 fps. The top left corner is white, and frame 5 has a flash and a tone."""
    with av.open(name, "w", options=options) as file:
        video = file.add_stream("libx264", 25, width=96, height=64)
        audio = file.add_stream("aac", 48000, layout="mono")
        if rotation_deg:
            video.set_display_rotation(rotation_deg)
        for index in range(frame_count):
            image = np.full((64, 96, 3), 150 if index == 5 else 30, np.uint8)
            image[:16, :16] = 255
            tone = np.sin(np.arange(1920, dtype=np.float32) / 8)[None] * 0.8 * (index == 5)
            samples = av.AudioFrame.from_ndarray(tone, format="fltp", layout="mono")
            samples.rate, samples.pts, samples.time_base = 48000, 1920 * index, Fraction(1, 48000)
            frame = av.VideoFrame.from_ndarray(image, format="bgr24")
            frame.pts = index
            file.mux([*video.encode(frame), *audio.encode(samples)])
        file.mux([*video.encode(None), *audio.encode(None)])
    return Path(name)


def find_onsets_s(times_s, levels):
    is_high = np.array(levels) > (min(levels) + max(levels)) / 2
    return np.array(times_s)[1:][is_high[1:] & ~is_high[:-1]].tolist()


def measure_flashes_and_tones_s(path):
    with av.open(path) as file:
        video = [(f.time, f.to_ndarray(format="gray").mean()) for f in file.decode(video=0)]
    with av.open(path) as file:
        levels = [np.abs(frame.to_ndarray()).max() for frame in file.decode(audio=0)]
    audio_times_s = np.arange(len(levels)) * 1024 / 48000  # as a player that ignores gaps would
    return find_onsets_s(*zip(*video, strict=True)), find_onsets_s(audio_times_s, levels)


def test_a_variable_frame_rate_keeps_every_frame_in_sync(reports, followcam):
    output = run_film(followcam, reports / "variable-frame-rate.mp4")
    times_s = np.array([frame.time_s for frame in VideoReader(output)])
    assert (len(times_s), sum(times_s < 3.999)) == (180, 120)
    flashes_s, tones_s = measure_flashes_and_tones_s(output)
    assert flashes_s[1] == pytest.approx(6, abs=0.001)
    assert tones_s == pytest.approx(flashes_s, abs=0.04)


def test_restarting_timestamps_are_joined_in_sync(followcam):
    Path("joined.ts").write_bytes(write_clip("part.ts").read_bytes() * 5)
    flashes_s, tones_s = measure_flashes_and_tones_s(run_film(followcam, "joined.ts"))
    assert flashes_s == pytest.approx(0.2 + 0.4 * np.arange(5), abs=0.2)
    assert tones_s == pytest.approx(flashes_s, abs=0.04)
    images = [each for each in play_as_camera("joined.ts", 15) if isinstance(each, RawImage)]
    assert np.diff([each.time_s for each in images]).min() > 0


def test_non_square_pixels_are_resampled(reports):
    path = reports / "non-square-pixels.mp4"
    assert next(iter(VideoReader(path))).image.shape == (480, 854, 3)
    items = play_as_camera(path, 3)
    assert items[-1].size_px == (854, 480)
    assert not any(isinstance(item, Packet) for item in items)


def test_every_audio_track_is_retained_and_the_camera_uses_the_default(reports, followcam):
    path = reports / "second-audio-track.mkv"
    with av.open(run_film(followcam, path)) as file:
        flag = av.stream.Disposition.default
        assert [bool(each.disposition & flag) for each in file.streams.audio] == [False, True]
        assert max(frame.to_ndarray().max() for frame in file.decode(audio=1)) > 0.05
    data = b"".join(
        each.data for each in play_as_camera(path, 10) if isinstance(each, AudioSamples)
    )
    assert np.frombuffer(data, np.int16).max() > 1000


def test_hdr_is_converted_to_sdr(reports):
    expected = next(iter(VideoReader(reports / "hdr-hlg-reference.mp4"))).image
    from_camera = play_as_camera(reports / "hdr-hlg.mov", 1)[-1].to_bgr()
    for image in (from_camera, next(iter(VideoReader(reports / "hdr-hlg.mov"))).image):
        assert np.percentile(image, 99) == pytest.approx(np.percentile(expected, 99), abs=4)
        assert np.abs(image.astype(int) - expected).mean() < 5


@pytest.mark.parametrize(
    ("rotation_deg", "corner"), [(90, (-1, 0)), (180, (-1, -1)), (-90, (0, -1))]
)
def test_rotated_files_are_upright(rotation_deg, corner):
    path = write_clip("clip.mp4", rotation_deg=rotation_deg)
    for image in (next(iter(VideoReader(path))).image, play_as_camera(path, 1)[-1].to_bgr()):
        assert image.shape[:2] == ((64, 96) if rotation_deg == 180 else (96, 64))
        assert image[corner].min() > 240


def test_an_edit_list_is_not_reported_as_damage(reports, followcam):
    result = followcam("track", reports / "edit-list.mp4", "--box", "8,8,40,40", "--out", "a.csv")
    assert "of 60 frames" in result.output
    assert "damaged" not in result.output


@pytest.mark.parametrize(
    ("name", "options"), [("clip.mkv", None), ("clip.mp4", {"movflags": "faststart"})]
)
def test_a_truncated_file_is_reported(followcam, name, options):
    path = write_clip(name, 100, options=options)
    arguments = "track", path, "--box", "8,8,40,40", "--out", "a.csv"
    assert "damaged" not in followcam(*arguments).output
    path.write_bytes(path.read_bytes()[:-1500])
    assert "cut short or damaged" in followcam(*arguments).output


@pytest.mark.parametrize("suffix", [".avi", ".mkv", ".mov", ".mp4"])
def test_written_videos_read_back_with_their_timestamps(suffix):
    expected_s = np.arange(30) / 25
    with open_video_writer(path := Path(f"a{suffix}"), 25, is_high_quality=True) as add_frame:
        for index, time_s in enumerate(expected_s):
            add_frame(np.full((48, 64, 3), 5 * index, np.uint8), 7 + time_s)
    video = VideoReader(path)
    assert [frame.time_s for frame in video] == pytest.approx(expected_s, abs=0.001)
    assert (video.fps, video.frame_count) == (25, 30)
