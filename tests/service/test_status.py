"""The keys of `/api/status`, which are public, and the daemon's rules for when they appear."""

import json

import numpy as np
import pytest

from firmware_app.camera.files import Frame
from firmware_app.framing.commands import OperatorCommand, QueuedCommand
from firmware_app.pipeline import Inputs, Pipeline
from firmware_app.pipeline_config import PipelineConfig
from firmware_app.settings import Settings
from firmware_app.status import Status, add_view_status, build_subject_status

# fmt: off
DAEMON_KEYS = {
    "state", "paused", "frame", "fps", "dropped", "detector_runs", "connected", "faults", "order",
    "clock_s",
}
BLIND_KEYS = DAEMON_KEYS | {
    "class", "box", "confidence", "bearing_deg", "size_deg", "bearing_rate_deg_s",
    "size_rate_deg_s", "everyone", "activity", "error_deg",
}
FRAME_KEYS = BLIND_KEYS | {
    "subject", "peak", "apce", "reason", "chosen", "can_undo", "head", "pose_deg", "zoom", "zooms",
    "sure", "limit", "calibrated", "calibration", "calibration_error", "size", "output_size",
    "crop", "awaited",
}
# fmt: on


def build_first_status(pipeline, commands=()):
    image = np.random.default_rng(0).integers(0, 255, (240, 320, 3), np.uint8)
    decision = pipeline.step(Inputs(Frame(image, 0.0), 0.0, commands=commands))
    return add_view_status(build_subject_status(pipeline, decision), pipeline, decision)


def get_keys(status):
    return set(json.loads(json.dumps(status.to_json())))


def test_keys_before_the_first_frame():
    assert get_keys(Status()) == DAEMON_KEYS
    assert set(Status().to_json()["order"]) == {"number", "do", "name"}


def test_keys_when_blind_before_the_first_frame():
    status = Status().mark_blind()
    assert get_keys(status) == BLIND_KEYS
    assert (status.to_json()["activity"], status.to_json()["confidence"]) == ("stopped", 0)


@pytest.mark.parametrize(
    "gimbal", [None, {"protocol": "digital"}, {"protocol": "pelco-d", "port": "simulated"}]
)
def test_keys_after_the_first_frame(gimbal):
    settings = Settings(gimbal=gimbal, target={"box": [100, 80, 40, 40]})
    status = build_first_status(Pipeline(PipelineConfig(settings, (320, 240))))
    assert get_keys(status) == get_keys(status.mark_blind()) == FRAME_KEYS


def test_progress_is_present_only_during_calibration():
    settings = Settings(gimbal={"protocol": "pelco-d", "port": "simulated"})
    command = QueuedCommand(OperatorCommand(do="calibrate"))
    status = build_first_status(Pipeline(PipelineConfig(settings, (320, 240))), (command,))
    assert get_keys(status) == FRAME_KEYS | {"progress"}
