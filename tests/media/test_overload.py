"""A slow processor costs frames, and is not reported as a fault of a server, disk or process."""

import os
import queue
import time

import numpy as np
import pytest

from firmware_app.camera.packets import Packet
from firmware_app.camera.raw_image import RawImage
from firmware_app.media import output
from firmware_app.media.settings import OutputSettings
from firmware_app.media.worker import WorkerProcess
from firmware_app.service import visit_recorder
from firmware_app.settings import Settings
from firmware_app.storage.recordings import Recordings
from testing.daemon_harness import wait_until

IMAGE = np.zeros((48, 64, 3), np.uint8)
BUSY_CHILD = """
import time
from firmware_app.media.worker import ParentConnection
parent = ParentConnection()
parent.send_heartbeat(None)
end_s = time.monotonic() + 1.5
while time.monotonic() < end_s:
    pass
parent.send_replies("finished")
time.sleep(999)
"""
SLOW_ENCODER = """
import time
from firmware_app.media.h264 import VideoEncoder
encode = VideoEncoder.encode
VideoEncoder.encode = lambda *arguments: time.sleep(0.1) or encode(*arguments)
"""


@pytest.fixture
def add_child_module(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.path.dirname(output.__file__)}/../..")
    return lambda name, source: (tmp_path / f"{name}.py").write_text(source)


def test_a_child_times_out_when_it_is_blocked_and_not_when_it_is_busy(add_child_module, closing):
    add_child_module("busy_child", BUSY_CHILD)
    replies = []
    worker = closing(
        WorkerProcess("busy_child", lambda _: "config", replies.append, 1, "timed out")
    )
    worker.start()
    assert wait_until(lambda: worker.fault) == "timed out"
    assert replies[:1] == ["finished"]


def test_a_slow_encoder_drops_frames_and_reports_overload_until_the_load_ends(
    add_child_module, closing, monkeypatch
):
    add_child_module("sitecustomize", SLOW_ENCODER)
    monkeypatch.setattr(output, "_DROP_WINDOW_S", 2, raising=False)
    packets = []
    sink = closing(output.VideoOutput(OutputSettings(), 30, False, packets.append))
    sink.start()
    times_s = []

    def submit_frame():
        times_s.append(time.monotonic())
        image = RawImage((IMAGE,), time_s=times_s[-1])
        sink.submit_image(image, image.bounds, image.size_px, times_s[-1])
        return sink.faults["encoder"]

    assert "processor is overloaded" in wait_until(submit_frame)
    wait_until(lambda: not sink.faults["encoder"])
    assert 0 < len(packets) < len(times_s)
    assert all(np.abs(np.array(times_s) - each.time_s).min() < 1e-4 for each in packets)


def test_a_backlog_is_a_disk_fault_only_if_a_write_is_blocked(tmp_path, closing, monkeypatch):
    recordings = Recordings(tmp_path, 100)
    settings = Settings(state_dir=tmp_path, record={"video": "always"})
    writer = closing(visit_recorder.VisitRecorder(settings, recordings, None))

    def fill_queue():
        for _ in range(2100):
            writer.record_packet(Packet(b"", 0, "key"))
        return writer.fault

    assert "processor is overloaded" in fill_queue()  # its thread has not run
    write_results = queue.SimpleQueue()
    monkeypatch.setattr(
        "firmware_app.media.recorder.VideoRecorder.write_packet", lambda *_: write_results.get()
    )
    writer.start()
    wait_until(lambda: "disk is too slow" in fill_queue())
    for _ in range(2100):
        write_results.put(None)


def test_submitting_a_frame_does_not_wait_for_a_hung_encoder(add_child_module, closing):
    add_child_module("sitecustomize", "import time; time.sleep(999)")
    sink = closing(output.VideoOutput(OutputSettings(), 30, False, lambda _: None))
    sink.start()
    image = RawImage((np.zeros((720, 1280, 3), np.uint8),))
    for index in range(100):
        sink.submit_image(image, image.bounds, image.size_px, index / 30)
    assert "restarting" not in str(sink.faults)
