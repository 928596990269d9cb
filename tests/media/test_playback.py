"""Chromium plays every kind of video file that followcam writes, with correct colours."""

import contextlib

import av
import numpy as np
import pytest

from testing.daemon_harness import TOKEN
from testing.scenes import draw_frame, draw_sprite, get_walking_box
from testing.streaming import iter_ticks
from tests.cli.test_demo import invoke_demo

pytestmark = pytest.mark.xdist_group("real clock")
BARS = np.uint8([[(30, 30, 200), (40, 180, 40), (200, 60, 30), (6, 6, 6), (248, 248, 248)]])
# Chromium's own error is up to 9 levels in BT.709 blue. A wrong matrix or range gives 14 or more.
MAX_ERROR = 10
PLAYBACK_SCRIPT = """async () => {
  const video = document.querySelector("video");
  video.muted = true;
  await video.play();
  await new Promise(done => { video.onseeked = done; video.currentTime = 1e6; });
  const canvas = new OffscreenCanvas(50, 50).getContext("2d");
  canvas.drawImage(video, 0, 0, 50, 50);
  const bars = [5, 15, 25, 35, 45].map(x => [...canvas.getImageData(x, 47, 1, 1).data]);
  return [video.currentTime, bars.map(([red, green, blue]) => [blue, green, red])];
}"""


def play_to_end(browser, address):
    """Return the end time in seconds, and the colours of the bars in the last frame."""
    page = browser.new_page()
    page.goto(address)
    return page.evaluate(PLAYBACK_SCRIPT)


def draw_colour_bars(index, scale):
    image = draw_frame((draw_sprite(), get_walking_box(index))).repeat(scale, 0).repeat(scale, 1)
    image[-40 * scale :] = BARS.repeat(96 * scale, 1)
    return image


def write_camera_file(path, scale, pixel_format, matrix):
    with av.open(path, "w") as file:
        options = {"preset": "ultrafast", "colorspace": matrix}
        shape = {"width": 480 * scale, "height": 360 * scale, "pix_fmt": pixel_format}
        stream = file.add_stream("libx264", 20, options, **shape)
        converter = av.video.reformatter.VideoReformatter()
        conversion = {
            "dst_colorspace": "ITU709" if matrix == "bt709" else "ITU601",
            "format": pixel_format,
        }
        for index in range(30):
            frame = av.VideoFrame.from_ndarray(draw_colour_bars(index, scale), "bgr24")
            colour_range = "JPEG" if "j" in pixel_format else "MPEG"
            file.mux(
                stream.encode(converter.reformat(frame, dst_color_range=colour_range, **conversion))
            )
        file.mux(stream.encode(None))


@pytest.mark.parametrize(
    ("scale", "pixel_format", "matrix"), [(1, "yuvj420p", "smpte170m"), (4, "yuv420p", "bt709")]
)
def test_film_and_recording_preserve_colours_and_boxes_use_source_pixels(
    browser, followcam, station, tmp_path, scale, pixel_format, matrix
):
    write_camera_file(source := tmp_path / "camera.mp4", scale, pixel_format, matrix)
    box = [scale * each for each in get_walking_box(0)]
    size = [
        "--size",
        f"{480 * scale}x{360 * scale}",
        "--box",
        "0,0,{},{}".format(*[360 * scale] * 2),
    ]
    followcam("film", source, *size, "--out", "film.mp4")
    sections = {"gimbal": None, "output": {"size": [320, 240]}, "record": {"video": "always"}}
    harness = station(camera={"source": str(source)}, target={"box": box}, **sections).start()
    status = harness.wait_until(lambda: (now := harness.status)["frame"] > 5 and now)
    assert status["size"] == [480 * scale, 360 * scale]
    assert status["box"][1:] == pytest.approx(box[1:], rel=0.2)
    assert harness.process.wait(90) == 0
    for path in (tmp_path / "film.mp4", max(tmp_path.glob("state/recordings/*.mp4"))):
        assert (
            np.abs(play_to_end(browser, path.as_uri())[1] - BARS[0].astype(int)).max() <= MAX_ERROR
        )


def test_demo_video_plays(browser, tmp_path):
    invoke_demo("--seconds", 2)
    assert play_to_end(browser, (tmp_path / "demo.mp4").as_uri())[0] == pytest.approx(2, abs=0.6)


def test_clip_truncated_by_sigkill_plays(browser, station, tmp_path):
    def generate_images():
        return (draw_colour_bars(0, 1) for _ in iter_ticks(1 / 30))

    sections = {"gimbal": None, "target": None, "record": {"video": "following"}}
    harness = station(images=generate_images, **sections).start().wait_for_state("waiting")
    harness.send_command("follow", box=get_walking_box(0))

    def read_duration_s():
        for path in tmp_path.glob("state/recordings/*.mp4"):
            with contextlib.suppress(av.FFmpegError), av.open(path) as file:
                return (file.duration or 0) / av.time_base
        return 0

    harness.wait_until(lambda: read_duration_s() > 3)
    harness.kill_processes()
    harness.start().wait_until(lambda: harness.status["frame"])
    visit = harness.get("/api/visits")["visits"][-1]  # the remembered subject may begin another
    seconds, bars = play_to_end(
        browser, f"http://127.0.0.1:{harness.web_port}{visit['clip']}?token={TOKEN}"
    )
    assert seconds > 3
    assert np.abs(bars - BARS[0].astype(int)).max() <= MAX_ERROR
