"""A real daemon publishes to a real MediaMTX, and a real client reads it."""

import contextlib
import ctypes.util
import signal
import time

import numpy as np
import psutil
import pytest

from testing.daemon_harness import find_free_port, wait_until
from testing.scenes import draw_frame
from testing.streaming import (
    NetworkCamera,
    SimulatedMicrophone,
    StreamCapture,
    capture_synchronized,
    capture_when_available,
    create_timestamped_source,
)

pytestmark = pytest.mark.xdist_group("real clock")
CAMERA_ONLY = {"gimbal": None, "target": None, "images": create_timestamped_source(draw_frame())}


def find_child(harness, name):
    found = (each for each in harness.processes if each.status() != psutil.STATUS_ZOMBIE)
    return next((each for each in found if f"firmware_app.media.{name}" in each.cmdline()), None)


def capture_until_live(address, seconds, audio_delay_s=None):
    """Return the first capture with low latency and audio in sync. System load can fail any one."""

    def capture_if_live():
        capture = capture_when_available(address, seconds)
        if not capture.latencies_s or np.percentile(capture.latencies_s, 25) >= 0.3:
            return None
        if audio_delay_s is None:
            return capture
        delays_s = capture.audio_offsets_s[-2:]
        return delays_s and abs(np.median(delays_s) - audio_delay_s) < 0.08 and capture

    return wait_until(capture_if_live, 120)


def test_every_protocol_publishes_video_with_synchronized_microphone(
    station, mediamtx, closing, tmp_path, lacking
):
    if not ctypes.util.find_library("srt-gnutls") and not ctypes.util.find_library("srt"):
        lacking("needs libsrt")
    schemes = "rtsp", "rtmp", "srt"
    output = {"publish": [mediamtx.build_url(scheme, scheme) for scheme in schemes], "audio": "mic"}
    harness = station(**CAMERA_ONLY, output=output, record={"video": "always"})
    harness.start(launcher=closing(SimulatedMicrophone(tmp_path)).environment)
    for scheme in schemes:
        capture = capture_until_live(mediamtx.build_url(scheme, "rtmp"), 3, audio_delay_s=0)
        assert sorted(capture.codecs) == ["aac", "h264"]
    harness.wait_until(lambda: not harness.status["faults"])
    harness.process.terminate()
    assert harness.process.wait(60) == 0
    video = max(tmp_path.glob("state/recordings/*.mp4"), key=lambda path: path.stat().st_size)
    assert abs(np.median(StreamCapture(video).audio_offsets_s[-4:])) < 0.08


@pytest.mark.parametrize(("size", "codec"), [(None, "aac"), ([160, 120], "opus")])
def test_camera_audio_is_used_and_h264_is_copied_unless_cropped(
    station, mediamtx, closing, size, codec
):
    closing(NetworkCamera(mediamtx.build_url("camera"), draw_frame()))
    output = {"publish": mediamtx.build_url("stage"), "size": size}
    output |= {"audio": "camera", "audio_codec": codec}
    station(**CAMERA_ONLY, camera={"source": mediamtx.build_url("camera")}, output=output).start()
    capture_when_available(mediamtx.build_url("stage"), 0.1)  # the first client can be out of sync
    capture = capture_until_live(mediamtx.build_url("stage"), 4, audio_delay_s=0)
    assert capture.profile == ("Constrained Baseline" if size else "High")
    assert (capture.size_px, capture.codecs[1]) == (tuple(size or (480, 360)), codec)


def test_audio_delay_reaches_an_rtsp_client(station, mediamtx, closing, tmp_path):
    output = {"publish": mediamtx.build_url("stage"), "audio": "mic", "audio_delay_s": 0.3}
    station(**CAMERA_ONLY, output=output).start(
        launcher=closing(SimulatedMicrophone(tmp_path)).environment
    )

    def is_delayed():
        delays_s = capture_synchronized(mediamtx.build_url("stage"), 4).audio_offsets_s[-2:]
        return delays_s and np.median(delays_s) == pytest.approx(0.3, abs=0.08)

    wait_until(is_delayed, 120)


def test_stream_recovers_and_loop_continues_after_process_failures(station, mediamtx):
    address = mediamtx.build_url("stage")
    harness = station(**CAMERA_ONLY, output={"publish": address}).start()

    def wait_for_frames():
        """More than the queues hold, so a loop that waited for the output would block."""
        end_frame = harness.status["frame"] + 70
        harness.wait_until(lambda: harness.status["frame"] > end_frame)

    def kill_server():
        mediamtx.close()
        harness.wait_until(
            lambda: "Cannot publish to rtsp://127.0.0.1" in str(harness.status["faults"])
        )
        wait_for_frames()
        mediamtx.start()

    def freeze_encoder():
        find_child(harness, "encoder").send_signal(signal.SIGSTOP)
        harness.wait_until(lambda: "restarting" in harness.status["faults"].get("encoder", ""))

    faults = [
        lambda name=name: find_child(harness, name).kill() for name in ("encoder", "publisher")
    ]
    capture_when_available(address, 0.1)
    for inject_fault in (kill_server, freeze_encoder, *faults):
        inject_fault()
        time.sleep(0.3)
        wait_until(
            lambda: min(capture_when_available(address, 1).latencies_s, default=9) < 0.3, 120
        )
        harness.wait_until(lambda: not harness.status["faults"])
    children = harness.processes[:-1]
    harness.process.kill()

    def has_ended(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(has_ended, children)))


def test_reload_of_the_shot_does_not_interrupt_the_stream(station, mediamtx):
    harness = station(**CAMERA_ONLY, output={"publish": mediamtx.build_url("stage")}).start()
    capture_when_available(mediamtx.build_url("stage"), 0.1)
    before = harness.processes
    harness.settings["framing"] = {"shot": "waist"}
    harness.write_config()
    harness.process.send_signal(signal.SIGHUP)
    harness.wait_until(lambda: "new settings" in harness.log)
    assert harness.processes == before
    assert capture_until_live(mediamtx.build_url("stage"), 1).codecs == ["h264"]


def test_stream_key_is_absent_from_logs_status_and_command_lines(station, tmp_path):
    port = find_free_port()
    addresses = [
        f"rtmp://127.0.0.1:{port}/live/hunter2",
        f"rtsp://me:hunter2@127.0.0.1:{port}/stage",
        f"srt://127.0.0.1:{port}?streamid=hunter2&passphrase=hunter2",
    ]
    visit_settings = {"webhook": f"http://127.0.0.1:{port}/hunter2"}
    harness = station(
        output={"publish": addresses}, record={"run_log": True}, visits=visit_settings
    ).start()
    harness.wait_until(
        lambda: harness.status["faults"].get("publish", "").count("Cannot publish") == 3
    )
    assert "does not answer" in harness.wait_for_fault("webhook")
    (log,) = tmp_path.glob("state/recordings/*.run")
    exposed = [
        harness.log,
        harness.status,
        log.read_bytes(),
        [each.cmdline() for each in harness.processes],
    ]
    assert "hunter2" not in str(exposed)


def test_missing_microphone_publishes_silence(station, mediamtx):
    harness = station(
        **CAMERA_ONLY, output={"publish": mediamtx.build_url("stage"), "audio": "nothing"}
    ).start()
    harness.wait_until(
        lambda: "No audio from nothing" in harness.status["faults"].get("encoder", "")
    )
    capture = capture_until_live(mediamtx.build_url("stage"), 2)
    assert (capture.codecs, capture.audio_offsets_s) == (["h264", "aac"], [])


def test_no_encoder_starts_without_an_output(station):
    harness = station(**CAMERA_ONLY).start().wait_for_state("waiting")
    assert len(harness.processes) == 1
