"""`state_dir`: its lock, its protection of unreadable files, and the estimator's state."""

import json
import math
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from firmware_app.camera.files import VideoReader
from firmware_app.control.settings import Preset
from firmware_app.errors import FollowcamError
from firmware_app.estimation.persistent_state import LastPose, PersistentState
from firmware_app.pipeline import Pipeline
from firmware_app.service.run_log import InheritedState, encode_header, read_run_log
from firmware_app.storage.estimator_store import EstimatorStore
from firmware_app.storage.state import OperatorState, StateDir
from tests.control.scenarios import create_calibrated_simulation, run_simulation

SAMPLES = Path(__file__).parents[1] / "storage/samples/0.3.0"
real_clock = pytest.mark.xdist_group("real clock")


@pytest.mark.parametrize("content", [b"", b'{"version": 1, "pau', b"\xff\xfe", b"[]"])
def test_damaged_file_is_renamed_and_not_overwritten(tmp_path, content):
    operator = StateDir(tmp_path).operator
    for count in (1, 2):
        operator.path.write_bytes(content)
        with pytest.raises(FollowcamError, match="damaged"):
            operator.read()
        operator.write(OperatorState(paused=True))
        assert operator.read().paused
        assert (tmp_path / f"operator.damaged-{count}").read_bytes() == content


def test_file_from_a_later_release_is_not_modified(tmp_path):
    operator = StateDir(tmp_path).operator
    operator.path.write_text(later_content := '{"version": 7, "paused": false, "presets": {}}')
    for operation in (operator.read, lambda: operator.write(OperatorState())):
        with pytest.raises(FollowcamError, match="later release"):
            operation()
    assert operator.path.read_text() == later_content


@pytest.fixture(scope="module")
def panned_simulation():
    simulation = create_calibrated_simulation(lambda t: (min(20 * t, 60), 0))
    run_simulation(simulation, 5)
    return simulation


def assert_states_equal(first: PersistentState, second: PersistentState):
    assert (first.last_pose, first.keyframe_map) == (second.last_pose, second.keyframe_map)
    assert np.array_equal(first.images, second.images)


def test_estimator_state_round_trips_through_the_store_and_a_run_log(panned_simulation, tmp_path):
    state = panned_simulation.motors.estimator.persistent_state
    assert len(state.images) > 2
    EstimatorStore(tmp_path).save(state)
    assert_states_equal(EstimatorStore(tmp_path).load(), state)
    config = panned_simulation.pipeline.config._replace(persistent_state=state)
    (tmp_path / "a.run").write_bytes(encode_header(config, InheritedState()))
    logged = read_run_log(tmp_path / "a.run")[0].config
    assert_states_equal(logged.persistent_state, state)
    assert len(Pipeline(logged).motors.estimator.orientation.keyframes.all) == len(state.images)


def test_readable_part_of_the_estimator_state_is_loaded(panned_simulation, tmp_path):
    state = panned_simulation.motors.estimator.persistent_state
    store = EstimatorStore(tmp_path)
    store.save(state)
    store.save_pose(LastPose(pose_deg=(1 / 3, -1 / 7), orientation_deg=(1 / 3, -1 / 7)))
    store.save_pose(LastPose(pose_deg=(5, 0)))
    (tmp_path / "head/view-1.png").write_bytes(b"")
    assert len(EstimatorStore(tmp_path).load().images) == len(state.images) - 1
    (tmp_path / "head/room.json").write_text("{")
    assert EstimatorStore(tmp_path).load() == PersistentState(LastPose(pose_deg=(5, 0)))


def test_version_1_run_log_with_feedback_and_a_pose_replays(followcam):
    (config, _), entries = read_run_log(SAMPLES / "reporting.run")
    assert Pipeline(config).motors.estimator.pose == (12, -3)
    assert (config.presets_and_zones.presets["home"], config.calibration.barrel) == (
        Preset.from_pose(5, 1),
        0,
    )
    assert any(entry.inputs.feedback for entry in entries)
    assert "Replayed 6 frames" in followcam("replay", SAMPLES / "reporting.run").output


@pytest.mark.parametrize(
    "tail", [bytes(5000) + b"\n", b'{"seen_s": 1}\n', b"x" * (2 << 20)], ids=len
)
def test_run_log_with_a_damaged_tail_replays_its_valid_frames(followcam, caplog, tail):
    Path("cut.run").write_bytes((SAMPLES / "short.run").read_bytes() + tail)
    assert "Replayed 3 frames" in followcam("replay", "cut.run").output
    assert "damaged after its first 3 frames" in caplog.text
    followcam("replay", SAMPLES / "short.run", "--video", "whole.mp4")
    assert len(list(VideoReader(Path("replay.mp4")))) == len(list(VideoReader(Path("whole.mp4"))))


@real_clock
def test_second_daemon_is_rejected_and_an_invalid_box_or_later_file_is_harmless(station, tmp_path):
    (tmp_path / "state").mkdir()
    (operator := tmp_path / "state/operator.json").write_text(later_content := '{"version": 3}')
    daemon = station().start().wait_for_state("tracking")
    for command in ("run", "calibrate"):
        assert "Another followcam is using" in daemon.run_cli(command).stderr
    assert "later release" in daemon.status["faults"]["operator"]
    assert daemon.status["paused"]
    daemon.send_command("resume")

    daemon.settings["target"] = {"box": [900, 0, 20, 20]}
    daemon.write_config()
    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_until(
        lambda: "The old settings are kept. The box 900,0,20,20 is outside" in daemon.log
    )
    daemon.settings["camera"]["fps"] = 20  # so the frame size is unknown at the reload
    daemon.write_config()
    daemon.process.send_signal(signal.SIGHUP)
    assert "outside" in daemon.wait_for_fault("target")
    assert operator.read_text() == later_content


@real_clock
def test_gimbal_moved_while_off_relocalizes_until_its_state_is_deleted(station, tmp_path):
    daemon = station().start()
    mechanics = daemon.rig.mechanics
    daemon.wait_until(lambda: mechanics.view_deg[0] > 20)
    daemon.process.terminate()
    daemon.process.wait()
    assert json.loads((tmp_path / "state/head/pose.json").read_text())["pose_deg"][0] > 19
    daemon.settings["target"] = {}
    daemon.write_config()
    mechanics.motors[0].displace_shaft(-45)
    mechanics.motors[1].displace_shaft(7)
    daemon.start().wait_for_state("waiting").send_command("home")
    daemon.wait_until(lambda: math.hypot(*mechanics.view_deg) < 1 and not daemon.is_moving, 20)
    assert daemon.status["sure"]

    daemon.process.terminate()
    daemon.process.wait()
    shutil.rmtree(tmp_path / "state/head")
    mechanics.motors[0].displace_shaft(15)
    assert daemon.start().wait_for_state("waiting").status["pose_deg"] == pytest.approx(
        [0, 0], abs=0.1
    )
