"""A camera that repeats one frame is a fault, on a fake clock."""

from types import SimpleNamespace

import av
import numpy as np
import pytest

from firmware_app.camera import live
from firmware_app.camera.settings import CameraSettings
from testing.daemon_harness import wait_until

SCENE = np.random.default_rng(0).integers(20, 235, (48, 64, 3), np.uint8)


@pytest.fixture
def collect_faults(monkeypatch, closing):
    """Returns the camera's fault after each frame."""

    def run_camera(frames, source="/dev/video0", interval_s=0.1):
        faults = []

        def generate_frames():
            for frame in frames:
                yield frame
                faults.append(camera.fault)

        clock = SimpleNamespace(monotonic=lambda: 100 + len(faults) * interval_s)
        monkeypatch.setattr(live, "time", clock)
        camera = closing(live.LiveCamera(CameraSettings(source=source), generate_frames))
        camera.start()
        wait_until(lambda: camera.has_ended)
        return faults

    return run_camera


@pytest.mark.parametrize("source", ["/dev/video0", "rpicam", "v4l2src ! jpegdec"])
def test_a_repeated_frame_is_a_fault_until_the_image_changes(collect_faults, source):
    faults = collect_faults([SCENE] * 80 + [SCENE + 1], source)
    assert not any(faults[:45])
    assert all("same frame" in str(fault) for fault in faults[60:80])
    assert faults[80] is None


@pytest.mark.parametrize(
    ("image", "source"),
    [
        (SCENE, "clip.mp4"),
        (SCENE, "udpsrc ! decodebin"),
        (SCENE // 20, "/dev/video0"),
        (np.full_like(SCENE, (20, 60, 200)), "/dev/video0"),
    ],
    ids=["file", "pipeline with a decoder", "dark room", "covered lens"],
)
def test_normal_repeats_are_not_a_fault(collect_faults, image, source):
    assert not any(collect_faults([image] * 200, source))


def test_a_stall_between_two_identical_frames_is_not_a_fault(collect_faults):
    assert not any(collect_faults([SCENE] * 2, interval_s=30))


@pytest.mark.parametrize("noise_level", [0, 2])
def test_an_h264_camera_is_frozen_only_if_its_keyframes_repeat(
    collect_faults, monkeypatch, noise_level
):
    """The scene is still, and there is a keyframe every 8 s."""
    rng = np.random.default_rng(0)
    with av.open("still.h264", "w") as file:
        options = {"tune": "zerolatency", "g": "80", "qp": "30", "x264-params": "ipratio=1"}
        video = file.add_stream("libx264", 10, options, width=64, height=48)
        for _ in range(170):
            image = SCENE + rng.integers(0, noise_level + 1, SCENE.shape, np.uint8)
            file.mux(video.encode(av.VideoFrame.from_ndarray(image)))
    with monkeypatch.context() as patch:
        patch.setattr("time.sleep", lambda _: None)
        items = list(live.create_source(CameraSettings(source="still.h264"), False)())
    images = [item for item in items if isinstance(item, live.RawImage)]
    assert np.array_equal(images[15].planes[0], images[79].planes[0])
    assert any(collect_faults(images, "rtsp://camera")) == (noise_level == 0)
