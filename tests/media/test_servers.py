"""The output publishes a camera's packets to a real MediaMTX, with no daemon."""

import ctypes.util
import itertools
import signal
import threading

import av
import numpy as np
import pytest

from firmware_app.media.h264 import SOFTWARE_ENCODER, RawFrame, VideoEncoder
from firmware_app.media.output import VideoOutput
from firmware_app.media.settings import OutputSettings
from testing.daemon_harness import wait_until
from testing.streaming import capture_when_available, iter_ticks

pytestmark = pytest.mark.xdist_group("real clock")


@pytest.fixture
def start_output(closing):
    """A still image: its bitrate is too low to fill a socket buffer."""
    finished = threading.Event()

    def send_packets(output, latency_s):
        encoder = VideoEncoder((SOFTWARE_ENCODER,), 30, None)
        image = np.full((72, 64), 128, np.uint8)
        for time_s in itertools.takewhile(lambda _: not finished.is_set(), iter_ticks(1 / 30)):
            output.handle_camera_media(
                *encoder.encode(RawFrame(image, "bt709", time_s - latency_s))
            )

    def start(publish, latency_s=0):
        output = closing(VideoOutput(OutputSettings(publish=publish), 30, True, None))
        output.start()
        threading.Thread(target=send_packets, args=(output, latency_s), daemon=True).start()
        return output

    yield start
    finished.set()


def test_packets_with_upstream_latency_are_published(mediamtx, start_output):
    start_output(mediamtx.build_url("stage"), latency_s=3)
    assert capture_when_available(mediamtx.build_url("stage"), 0).codecs == ["h264"]


def test_rtmp_has_a_silent_audio_track_by_default(mediamtx, start_output):
    start_output(address := mediamtx.build_url("stage", "rtmp"))
    assert sorted(capture_when_available(address, 0).codecs) == ["aac", "h264"]
    with av.open(address, options={"analyzeduration": "500000"}, timeout=30) as stream:
        frames = list(itertools.islice(stream.decode(audio=0), 40))
    assert np.diff([each.time for each in frames]) == pytest.approx(1024 / 48_000, abs=0.002)
    assert not any(each.to_ndarray().any() for each in frames)


def test_a_stopped_server_is_a_fault_until_it_continues(mediamtx, start_output, lacking):
    if not ctypes.util.find_library("srt-gnutls") and not ctypes.util.find_library("srt"):
        lacking("needs libsrt")
    schemes = "rtsp", "rtmp", "srt"
    output = start_output([mediamtx.build_url(scheme, scheme) for scheme in schemes])
    for scheme in schemes:
        capture_when_available(mediamtx.build_url(scheme, "rtmp"), 0)
    mediamtx.process.send_signal(signal.SIGSTOP)
    wait_until(
        lambda: all(f"{scheme}://" in (output.faults["publish"] or "") for scheme in schemes)
    )
    mediamtx.process.send_signal(signal.SIGCONT)
    wait_until(lambda: not output.faults["publish"], 60)
    assert capture_when_available(mediamtx.build_url("srt", "rtmp"), 0).codecs == ["h264"]
