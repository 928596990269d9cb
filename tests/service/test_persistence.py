"""Persistence of state, recordings and run logs."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from firmware_app.camera.files import VideoReader
from firmware_app.control.settings import Preset
from firmware_app.errors import FollowcamError
from firmware_app.service.calibration_store import load_calibration
from firmware_app.service.disk_writer import DiskWriter
from firmware_app.service.faults import FaultRegistry
from firmware_app.service.run_log import read_run_log
from firmware_app.settings import Settings
from firmware_app.storage.recordings import Recordings
from firmware_app.storage.state import StateDir
from testing.daemon_harness import TOKEN

SAMPLES = Path(__file__).parents[1] / "storage/samples/0.3.0"


def test_version_1_files_open():
    calibration = load_calibration(SAMPLES / "calibration.json", {"gimbal.protocol": "pelco-d"})
    assert calibration.axes[0].model.codes[-1] == 63
    assert StateDir(SAMPLES).operator.read().places.presets == {"home": Preset.from_pose(10, -5)}
    (config, _), entries = read_run_log(SAMPLES / "short.run")
    assert config.settings.gimbal.protocol == "pelco-d"
    assert [entry.state for entry in entries] == ["tracking"] * 3


def test_damaged_state_fails_safe(tmp_path):
    for name in ("operator.json", "calibration.json"):
        (tmp_path / name).write_text('{"version": 1, "pau')
    assert DiskWriter(Settings(state_dir=tmp_path), Recordings(tmp_path, 1)).load_operator().paused
    with pytest.raises(FollowcamError, match="damaged"):
        load_calibration(tmp_path / "calibration.json", {})


def test_crash_during_a_save_keeps_the_previous_file(tmp_path):
    (tmp_path / "f.json").write_text("old")
    script = (
        "import os, pathlib, firmware_app.files as f; os.fsync = lambda _: "
        "os.kill(os.getpid(), 9); f.save_file(pathlib.Path('f.json'), b'new')"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert (tmp_path / "f.json").read_text() == "old"


def test_flapping_fault_is_rate_limited(caplog):
    faults = FaultRegistry()
    for tick in range(1200):
        faults.update({"camera": "It is gone." if tick % 2 else None}, tick / 10)
    assert caplog.text.count("It is gone.") == 2


@pytest.mark.xdist_group("real clock")
def test_after_sigkill_the_video_plays_and_the_log_replays_exactly(
    station, model, followcam, tmp_path
):
    daemon = (
        station(record={"video": "following", "run_log": True}).start().wait_for_state("tracking")
    )
    start_s = time.monotonic()
    frame_number = (
        daemon.wait_until(lambda: daemon.request("GET", "/api/snapshot.jpg")[2]["Followcam-Status"])
        .split('"frame": ')[1]
        .split(",")[0]
    )
    assert daemon.send_command("follow", frame=int(frame_number), box=daemon.status["box"]) == 200
    for name, fields in (("nudge", {"up": 0.3}), ("resume", {})):
        time.sleep(2)
        daemon.send_command(name, **fields)
    time.sleep(4)
    daemon.process.kill()
    duration_s = time.monotonic() - start_s
    (video,) = tmp_path.glob("state/recordings/*.mp4")
    (log,) = tmp_path.glob("state/recordings/*.run")
    assert list(VideoReader(video))[-1].time_s > duration_s - 2
    assert TOKEN.encode() not in log.read_bytes()

    log.write_bytes(log.read_bytes()[:-100])
    assert "Every state and command is the same" in followcam("replay", log).output
    assert len({entry.command for entry in read_run_log(log)[1]}) > 10
    assert Path("replay.png").exists()
    log.write_bytes(log.read_bytes().replace(b'"dead_zone":0.0', b'"dead_zone":0.2'))
    assert "decisions differ" in followcam("replay", log).output
    assert "not a run log" in followcam("replay", video).output


@pytest.mark.xdist_group("real clock")
def test_reload_with_a_run_log_keeps_the_subject_and_replays_exactly(station, followcam, tmp_path):
    daemon = station(record={"run_log": True}).start().wait_until_panning()
    daemon.settings["framing"] = {"x": 0.4}
    daemon.write_config()
    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_until(lambda: "new settings" in daemon.log)
    frame = daemon.status["frame"]
    daemon.wait_until(lambda: daemon.status["frame"] > frame + 20)
    assert daemon.status["state"] == "tracking"
    daemon.process.terminate()
    daemon.process.wait()
    (log,) = tmp_path.glob("state/recordings/*.run")
    assert "Every state and command is the same" in followcam("replay", log).output
