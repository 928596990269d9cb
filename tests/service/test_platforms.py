"""The behaviour of a Pi, a Jetson, and their cameras and brokers, on mocks."""

import contextlib
import json
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import onnx
import pytest

from firmware_app.camera.settings import CameraSettings
from firmware_app.camera.subprocess_sources import build_jetson_pipeline
from firmware_app.detection import runtimes, store
from firmware_app.detection.detector import Detector
from firmware_app.simulation.rig import RigSpec
from firmware_app.web.mqtt import MqttBridge
from firmware_app.web.settings import MqttSettings
from firmware_app.web.state_hub import StateHub
from testing.daemon_harness import wait_until
from testing.people import create_person_world
from testing.scenes import draw_frame
from testing.streaming import NetworkCamera
from tests.camera.test_sources import RPICAM_LISTING, install_script, open_camera


def test_detector_uses_tflite_when_cores_are_offline_and_onnxruntime_aborts(
    station, model, tmp_path
):
    (tmp_path / "onnxruntime.py").write_text("import os; os.abort()")
    (tmp_path / "offline").write_text("8-11\n")
    prelude = "import firmware_app.detection.runtimes as r; r._OFFLINE_CORES = r.Path('offline')"
    world = create_person_world(lambda _: (0, 0), 20)
    daemon = station(spec=RigSpec(fps=10), world=world, target={"class": "person"})
    assert "on tflite" in daemon.start(prelude=prelude).wait_for_state("tracking").log


def test_model_casts_its_input_and_a_failing_gpu_falls_back_to_the_cpu(
    model, monkeypatch, tmp_path, caplog
):
    import onnxruntime

    assert onnx.load(model / "yolov4-tiny/float.onnx").graph.node[0].op_type == "Cast"
    create_session = onnxruntime.InferenceSession
    monkeypatch.setattr(runtimes, "list_gpu_providers", lambda: ["TensorrtExecutionProvider"])
    monkeypatch.setattr(
        onnxruntime,
        "InferenceSession",
        lambda *args: create_session(*args) if len(args[2]) == 1 else 1 / 0,
    )
    loaded = runtimes.load_onnx(model / "yolov4-tiny/float.onnx", 1, tmp_path / "a/b")
    assert (loaded.device, (tmp_path / "a/b").is_dir()) == ("CPUExecutionProvider", True)
    assert "The GPU cannot run" in caplog.text


def test_service_model_is_used_when_the_user_has_none(model, monkeypatch, tmp_path):
    monkeypatch.delenv("FOLLOWCAM_MODELS")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(store, "SERVICE_MODELS", model)
    assert "person" in Detector().labels


def test_jetson_imx219_uses_its_full_sensor_mode_at_a_supported_rate(tmp_path):
    (node := tmp_path / "class/video4linux/video0").mkdir(parents=True)
    (node / "name").write_text("vi-output, imx219 9-0010\n")
    pipeline = build_jetson_pipeline(CameraSettings(source="jetson", fps=60), tmp_path)
    assert "NVMM),width=1640,height=1232,framerate=30/1" in pipeline
    assert "width=640,height=480" in pipeline


def test_gstreamer_element_that_prints_does_not_corrupt_frames(program):
    program("gst-launch-1.0")
    with open_camera(
        source="videotestsrc ! video/x-raw,width=8,height=8 ! identity dump=true"
    ) as camera:
        assert camera.read_capture(30), camera.fault


def test_pi_camera_uses_its_full_sensor_mode_full_range_and_short_exposure(tmp_path, monkeypatch):
    script = (
        f"import json, sys\nif '--list-cameras' in sys.argv: sys.exit(print({RPICAM_LISTING!r}))\n"
        "json.dump(sys.argv, open('arguments', 'w'))\n"
        "while True: sys.stdout.buffer.write(bytes([5, 250]) * 153600 + bytes([128]) * 153600)"
    )
    install_script(tmp_path, monkeypatch, "rpicam-vid", script)
    with open_camera(source="rpicam", fps=50) as camera:
        assert camera.read_capture(30).frame.image[0, :2, 0] == pytest.approx([5, 250], abs=1)
    arguments = " ".join(json.loads(Path("arguments").read_text()))
    for expected in ("--framerate 41 ", "--exposure sport", "--autofocus-mode manual"):
        assert expected in arguments


def test_stream_with_rare_keyframes_opens_without_a_cable_fault(mediamtx, closing):
    closing(NetworkCamera(mediamtx.build_url("camera"), draw_frame(), keyframe_interval_s=5))
    time.sleep(1)
    with open_camera(source=mediamtx.build_url("camera")) as camera:
        faults = set()
        wait_until(lambda: faults.add(camera.fault) or camera.read_capture(0.1))
    assert "cable" not in str(faults)
    assert not camera.has_failed


def test_webcam_with_a_slow_first_frame_is_not_reopened(monkeypatch):
    frames = iter([None, None, *[np.zeros((8, 8, 3), np.uint8)] * 10**6])
    capture = SimpleNamespace(isOpened=lambda: True, release=list, set=max, get=float)
    capture.read = lambda: (True, next(frames))
    monkeypatch.setattr(cv2, "VideoCapture", lambda *_: capture)
    with open_camera(source="/dev/null") as camera:
        assert camera.read_capture(30)
        assert not camera.has_failed


@pytest.mark.parametrize("refusal", [b"\x20\x02\x00\x01", b""], ids=["connack", "disconnect"])
def test_mqtt_falls_back_to_version_3_1_1(closing, refusal):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        settings = MqttSettings(host="127.0.0.1", port=server.getsockname()[1])
        (bridge := closing(MqttBridge(settings, StateHub()))).start()
        for level, reply in ((5, refusal), (4, b"\x20\x02\x00\x00")):
            with contextlib.closing(server.accept()[0]) as peer:
                assert peer.recv(4096).partition(b"MQTT")[2][0] == level
                peer.sendall(reply)
                if level == 4:
                    wait_until(lambda: b"camera/command" in peer.recv(4096))
                    assert bridge.faults == {"MQTT link": None}
