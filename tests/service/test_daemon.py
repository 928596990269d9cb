"""Faults, on a real process with real sockets and pseudo-terminals."""

import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import firmware_app
from firmware_app.camera.files import VideoReader
from firmware_app.service.warm_up import warm_up
from firmware_app.simulation.mechanics import MotorSpec
from firmware_app.simulation.rig import RigSpec
from testing import trajectories
from testing.daemon_harness import create_video_harness, wait_until
from testing.people import create_person_world
from testing.scenes import create_small_spec

pytestmark = pytest.mark.xdist_group("real clock")
STOP = bytes.fromhex("FF 01 00 00 00 00 01")
TRACKER_METHOD = "firmware_app.tracking.track.Track.locate_target"
BLOCK_EVERY_THREAD = "import ctypes; ctypes.PyDLL(None).sleep(2)"


def build_fault_prelude(target, statement):
    """A prelude that runs `statement` before the method `target`, once the file `now` exists."""
    module, owner, method = target.rsplit(".", 2)
    return f"""
import os, time, {module} as module
real = module.{owner}.{method}
def faulty(*arguments, **options):
    if os.path.exists("now"):
        {statement}
    return real(*arguments, **options)
module.{owner}.{method} = faulty
"""


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def make_mode_setter(daemon, mode):
    return lambda: setattr(daemon.camera, "mode", mode)


def test_uncalibrated_daemon_tracks_a_random_walk(station, model):
    daemon = station(
        spec=RigSpec(),
        world=create_person_world(trajectories.create_random_walk(7), 20),
        target={"class": "person"},
        framing={},
    )
    daemon.start().wait_for_state("tracking")
    errors_deg = [time.sleep(0.05) or daemon.rig.error_deg for _ in range(240)]
    assert math.sqrt(np.mean(np.square(errors_deg))) < 5
    assert daemon.received[0][1].startswith(STOP)
    assert {"READY=1", "WATCHDOG=1", "STATUS=tracking person."} <= set(daemon.read_notifications())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_stops_the_gimbal(station, number):
    daemon = station().start().wait_until_panning()
    assert daemon.measure_stop_latency_s(lambda: daemon.process.send_signal(number)) < 0.5
    assert daemon.process.wait(10) == 0


def test_stop_command_works_after_sigkill_with_an_invalid_config(station):
    daemon = station().start().wait_until_panning()
    daemon.kill_processes()
    daemon.config.write_text(daemon.config.read_text().replace("framing", "farming"))
    assert daemon.is_moving
    assert daemon.run_cli("stop").returncode == 0
    assert not daemon.is_moving


def test_sigkill_of_the_daemon_stops_the_gimbal_and_ends_the_watchdog(station):
    daemon = station().start().wait_until_panning()
    watchdog, _ = daemon.processes
    assert daemon.measure_stop_latency_s(daemon.process.kill) < 0.5
    wait_until(lambda: has_ended(watchdog), 5)


def test_sigstop_stops_the_gimbal_and_sigcont_resumes_tracking(station):
    daemon = station().start(prelude="import os; os.setpgrp()").wait_until_panning()
    assert (
        daemon.measure_stop_latency_s(lambda: os.killpg(daemon.process.pid, signal.SIGSTOP)) < 0.5
    )
    time.sleep(2.5)  # longer than the camera's timeout
    daemon.process.send_signal(signal.SIGCONT)
    daemon.wait_until_panning()
    assert daemon.status["faults"] == {}
    assert "Check" not in daemon.log


def test_blocked_interpreter_stops_the_gimbal(station, tmp_path):
    prelude = build_fault_prelude(TRACKER_METHOD, BLOCK_EVERY_THREAD)
    daemon = station().start(prelude=prelude).wait_until_panning()
    assert daemon.measure_stop_latency_s((tmp_path / "now").touch) < 0.5


def test_killed_watchdog_process_is_restarted(station):
    daemon = station().start().wait_until_panning()
    daemon.processes[0].kill()
    assert "being restarted" in daemon.wait_for_fault("port")
    daemon.wait_until(lambda: not daemon.status["faults"])
    daemon.wait_until_panning()
    assert daemon.measure_stop_latency_s(daemon.process.kill) < 0.5


def test_first_start_compiles_in_a_subprocess(tmp_path):
    """One module is uncached, in a copy of the package. test_doctor.py compiles all modules."""
    warm_up()
    ignore = shutil.ignore_patterns("shipped", "response.*.nb[ic]")
    shutil.copytree(Path(firmware_app.__file__).parent, tmp_path / "firmware_app", ignore=ignore)
    script = (
        "from firmware_app.service.warm_up import warm_up; warm_up()\n"
        "from firmware_app.tracking.response import compute_apce\n"
        "assert compute_apce.stats.cache_hits and not compute_apce.stats.cache_misses"
    )
    env = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env).returncode == 0
    assert list(tmp_path.glob("firmware_app/tracking/__pycache__/response.compute_apce*.nbi"))


def test_stop_command_imports_no_large_library(station):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "firmware_app",
        "stop",
        "-c",
        station().config,
    ]
    imported = {
        line.split()[-1]
        for line in subprocess.run(
            command, capture_output=True, text=True, check=True
        ).stderr.splitlines()
    }
    assert "serial" in imported
    assert not imported & {"numpy", "cv2", "numba", "onnxruntime", "aiohttp"}


def test_hung_tracker_stops_the_gimbal_and_watchdog_messages_but_sigterm_works(station, tmp_path):
    prelude = build_fault_prelude(TRACKER_METHOD, "while True: pass")
    daemon = station().start(prelude=prelude).wait_until_panning()
    assert daemon.measure_stop_latency_s((tmp_path / "now").touch) < 0.5
    daemon.wait_until(lambda: "STATUS=The loop is stuck." in daemon.read_notifications())
    time.sleep(0.8)
    assert "WATCHDOG=1" not in daemon.read_notifications()
    daemon.process.terminate()
    assert daemon.process.wait(10) == 0


@pytest.mark.parametrize(
    "target",
    [
        "tracking.track.Track.locate_target",
        "camera.live.LiveCamera._store_image",
        "gimbal.protocol_session.ProtocolSession.get_next_packet",
    ],
)
def test_exception_in_any_thread_stops_the_gimbal_and_the_daemon(station, tmp_path, target):
    prelude = build_fault_prelude(f"firmware_app.{target}", "1 / 0")
    daemon = station().start(prelude=prelude).wait_until_panning()
    assert daemon.measure_stop_latency_s((tmp_path / "now").touch) < 0.5
    assert daemon.process.wait(10) == 1
    assert "ZeroDivisionError" in daemon.log


@pytest.mark.parametrize("mode", ["stalled", "frozen", "down"])
def test_camera_fault_stops_the_gimbal_is_logged_once_and_clears(station, mode):
    daemon = station(lambda t: (min(12 * t, 45), 0)).start().wait_until_panning()
    assert daemon.measure_stop_latency_s(make_mode_setter(daemon, mode)) < 0.5
    daemon.wait_for_fault("camera")
    stop_index = len(daemon.received)
    time.sleep(1)
    later_bytes = b"".join(data for _, data in daemon.received[stop_index:])
    assert set(later_bytes[3::7]) <= {0x00, 0x51, 0x53}  # stops and queries only
    assert "WATCHDOG=1" in daemon.read_notifications()[-2:]
    daemon.rig.scene.figures[0].path = lambda _, view_deg=daemon.rig.mechanics.view_deg: (
        view_deg[0] + 5,
        0,
    )
    daemon.camera.mode = "live"
    daemon.wait_until(lambda: daemon.status["state"] == "tracking" and daemon.rig.error_deg < 2)
    assert daemon.log.count("Check") == 1


def test_devices_absent_at_boot_reconnect_and_change_frame_size(station):
    daemon = station(lambda t: (8 * math.sin(t), 0))
    daemon.camera.mode = "down"
    daemon.unplug()
    daemon.start().wait_for_fault("camera")
    assert "does not exist" in daemon.wait_for_fault("port")
    daemon.camera.mode = "live"
    for _ in range(2):
        packet_count = len(daemon.received)
        daemon.plug_in()
        daemon.wait_until(lambda: daemon.is_moving and not daemon.status["faults"])
        assert daemon.received[packet_count][1].startswith(STOP)
        daemon.unplug()
        daemon.wait_for_fault("port")
    daemon.camera.mode = "down"
    daemon.wait_for_fault("camera")
    daemon.camera.mode = "small"
    daemon.wait_until(lambda: daemon.status["size"] == [160, 120])
    # target.box applies to the first frame only, so its subject must be recognized.
    assert daemon.status["reason"] != "the box was given"
    daemon.camera.mode = "down"
    daemon.wait_for_fault("camera")
    daemon.camera.mode = "live"
    daemon.wait_until(lambda: daemon.status["size"] == [320, 240])
    assert daemon.status["reason"] != "the box was given"


def test_jammed_gimbal_that_acknowledges_is_stopped(station):
    spec = create_small_spec(protocol="visca", silent=False)
    daemon = station(spec=spec).start().wait_until_panning()
    daemon.rig.scene.figures[0].path = lambda t, view_deg=daemon.rig.mechanics.view_deg: (
        view_deg[0] + 12 + math.sin(3 * t),
        0,
    )
    daemon.rig.mechanics.jammed = True
    assert "does not move the picture" in daemon.wait_for_fault("head")
    daemon.wait_until(lambda: not daemon.is_moving, 1)


@pytest.mark.parametrize("statement", ["1 / 0", "time.sleep(999)"])
def test_failed_or_hung_detector_does_not_stop_tracking(station, model, tmp_path, statement):
    (tmp_path / "now").touch()
    prelude = build_fault_prelude(
        "firmware_app.detection.detector.Detector.detect_region", statement
    )
    daemon = station().start(
        prelude=f"{prelude}\nimport firmware_app.detection.worker as w; w._RUN_TIMEOUT_S = 1"
    )
    assert "detector" in daemon.wait_for_fault("detector")
    daemon.wait_until_panning()


def start_on_tmpfs(daemon, program, options):
    """Start `daemon` with a private tmpfs as its state_dir, and return the path from outside."""
    state = daemon.directory / "state"
    state.mkdir()
    script = f'mount -t tmpfs -o {options} tmpfs "$0" && exec "$@"'
    daemon.start(
        launcher=[program("unshare"), "--map-root-user", "--mount", "sh", "-c", script, state]
    )
    return Path(f"/proc/{daemon.process.pid}/root{state}")


def test_full_disk_does_not_stop_tracking_and_recording_resumes(station, program):
    daemon = station(record={"video": "always"})
    state = start_on_tmpfs(daemon, program, "size=80m")
    daemon.wait_until_panning().wait_until(lambda: list(state.glob("recordings/*.mp4")))
    with pytest.raises(OSError, match="No space"):
        (state / "filler").write_bytes(bytes(90_000_000))
    assert "is full" in daemon.wait_for_fault("recording")
    daemon.wait_until_panning()
    (state / "filler").unlink()
    daemon.wait_until(lambda: not daemon.status["faults"])
    assert len(list(state.glob("recordings/*.mp4"))) == 2
    assert daemon.log.count("is full") == 1


def test_pause_on_a_read_only_disk_is_executed_and_saved_later(station, program):
    daemon = station(record={"video": "always", "run_log": True})
    state = start_on_tmpfs(daemon, program, "ro")
    assert "Read-only file system" in daemon.wait_until_panning().wait_for_fault("disk")
    assert daemon.measure_stop_latency_s(lambda: daemon.send_command("pause")) < 0.5
    assert "Cannot save the pause" in daemon.wait_for_fault("operator")
    nsenter = [
        "nsenter",
        f"--target={daemon.process.pid}",
        "--user",
        "--mount",
        "--preserve-credentials",
    ]
    subprocess.run([*nsenter, "mount", "-o", "remount,rw", daemon.directory / "state"], check=True)
    daemon.wait_until((state / "operator.json").exists)
    assert json.loads((state / "operator.json").read_text())["paused"]
    daemon.wait_until(lambda: "operator" not in daemon.status["faults"])
    assert daemon.log.count("Cannot save the pause") == 1
    assert len([line for line in daemon.log.splitlines() if "operator" not in line]) < 10


def test_busy_web_port_does_not_stop_tracking(station):
    daemon = station()
    with socket.create_server(("127.0.0.1", daemon.web_port)):
        daemon.start().wait_until(lambda: "Cannot serve" in daemon.log)
        daemon.wait_until_panning()
    daemon.wait_for_state("tracking")


@pytest.mark.parametrize("jump_s", [-(10**8), 10**8])
def test_wall_clock_jump_has_no_effect(station, program, tmp_path, jump_s):
    library = tmp_path / "clock.so"
    source = Path(__file__).with_name("jumping_clock.c")
    subprocess.run(
        [program("cc"), "-shared", "-fPIC", f"-DJUMP_S={jump_s}", "-o", library, source], check=True
    )
    daemon = station(record={"video": "always", "segment_s": 1})
    daemon.start(launcher=["env", f"LD_PRELOAD={library}"]).wait_until_panning()
    daemon.wait_until(lambda: list(tmp_path.glob("state/recordings/*.mp4")))
    (tmp_path / "now").touch()
    daemon.wait_until(lambda: len(list(tmp_path.glob("state/recordings/*.mp4"))) > 3)
    first, *_, last = (path.name.split("-")[2] for path in sorted(tmp_path.glob("state/*/*.mp4")))
    assert last > first if jump_s > 0 else last < first
    assert (daemon.status["state"], daemon.status["faults"]) == ("tracking", {})
    daemon.unplug()  # timeouts and retries still work
    daemon.wait_for_fault("port")
    daemon.plug_in()
    daemon.wait_until(lambda: daemon.is_moving, 10)
    assert daemon.measure_stop_latency_s(make_mode_setter(daemon, "stalled")) < 0.5


def test_reload_rejects_invalid_settings_and_applies_valid_ones_with_the_subject_retained(station):
    daemon = station(lambda _: (0, 0)).start().wait_for_state("tracking")
    daemon.settings["framing"] = {"x": 7}
    daemon.write_config()
    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_until(lambda: "The old settings are kept" in daemon.log)
    daemon.settings["framing"] = {"x": 0.25}
    daemon.write_config()
    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_until(
        lambda: abs(daemon.rig.mechanics.view_deg[0] - 16.7) < 2 and not daemon.is_moving
    )
    assert daemon.status["state"] == "tracking"


def test_reload_logs_a_remaining_fault_again_and_the_camera_fault_is_listed_first(station):
    daemon = station()
    daemon.camera.mode = "down"
    daemon.unplug()
    daemon.start().wait_until(lambda: list(daemon.status["faults"]) == ["camera", "port"])
    message = daemon.status["faults"]["port"]
    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_until(lambda: daemon.log.count(message) == 2, 10)


def test_gimbal_without_feedback_keeps_its_zero_after_a_crash_or_an_aborted_calibration(station):
    def get_pose_error_deg():
        return abs(daemon.status["pose_deg"][0] - daemon.rig.mechanics.view_deg[0])

    daemon = station(lambda t: (min(5 * t, 15), 0)).start()
    daemon.wait_until(lambda: daemon.rig.mechanics.view_deg[0] > 13)
    daemon.send_command("pause")
    daemon.wait_until(
        lambda: not daemon.is_moving and abs(daemon.rig.mechanics.motors[0].speed_deg_s) < 0.1
    )
    daemon.process.kill()
    daemon.process.wait()
    daemon.start().wait_until(lambda: daemon.status.get("activity") == "hold")
    assert get_pose_error_deg() < 3

    start_deg = daemon.rig.mechanics.view_deg[0]
    daemon.send_command("calibrate")
    daemon.wait_until(lambda: abs(daemon.rig.mechanics.view_deg[0] - start_deg) > 9)
    daemon.send_command("pause")
    daemon.wait_until(lambda: daemon.status["calibration"] == "stopped")
    assert "calibration" not in daemon.status["faults"]
    daemon.wait_until(lambda: get_pose_error_deg() < 5, 3)


def test_reload_reuses_the_detector_and_never_reports_a_disconnected_gimbal(station, model):
    daemon = station().start().wait_until_panning()
    daemon.process.send_signal(signal.SIGHUP)
    statuses = []
    daemon.wait_until(lambda: statuses.append(daemon.status) or "new settings" in daemon.log)
    assert all(status["connected"] for status in statuses)
    assert daemon.log.count("Detector:") == 1


def test_overload_is_reported_stops_the_gimbal_and_clears(station, tmp_path):
    prelude = build_fault_prelude(TRACKER_METHOD, "time.sleep(0.45)")
    daemon = station(lambda t: (12 * math.sin(t), 0)).start(prelude=prelude).wait_until_panning()
    assert daemon.measure_stop_latency_s((tmp_path / "now").touch) < 0.5
    assert "overloaded" in daemon.wait_for_fault("processor")
    frame = daemon.status["frame"]
    daemon.wait_until(lambda: daemon.status["frame"] > frame + 8)
    assert not daemon.is_moving
    assert (set(daemon.status["faults"]), daemon.status["connected"]) == ({"processor"}, True)
    daemon.send_command("calibrate")
    assert "overloaded" in daemon.wait_for_fault("calibration")
    (tmp_path / "now").unlink()
    daemon.wait_until(lambda: daemon.is_moving and "processor" not in daemon.status["faults"])


@pytest.mark.exclusive
def test_daemon_calibrates_tracks_and_records_at_pi_4_speed(closing, shared, model, tmp_path):
    video = shared / "data/clips/lecture.mp4"
    daemon = closing(create_video_harness(tmp_path, video, "pelco-d", board_speed=1))
    daemon.start().wait_for_state("tracking").wait_until(lambda: daemon.status["connected"])
    daemon.send_command("calibrate")
    daemon.wait_until(lambda: daemon.status["calibration"], 150)
    assert daemon.status["calibration"] == "done", daemon.log
    daemon.wait_until((tmp_path / "state/calibration.json").exists)
    frame = daemon.wait_for_state("tracking").status["frame"]
    daemon.wait_until(lambda: daemon.status["frame"] > frame + 60)
    daemon.wait_until(lambda: daemon.status["box"], 10)
    assert daemon.status["faults"] == {}
    assert "Check" not in daemon.log
    daemon.process.terminate()
    assert daemon.process.wait() == 0
    first_segment = min(tmp_path.glob("state/recordings/*.mp4"))
    assert sum(1 for _ in VideoReader(first_segment)) > 60


def test_gimbal_stops_while_a_reload_blocks_the_interpreter(station, tmp_path):
    prelude = build_fault_prelude("firmware_app.service.daemon.Daemon.__init__", BLOCK_EVERY_THREAD)
    daemon = station().start(prelude=prelude).wait_until_panning()
    (tmp_path / "now").touch()
    assert daemon.measure_stop_latency_s(lambda: daemon.process.send_signal(signal.SIGHUP)) < 0.5
    daemon.wait_until(lambda: "new settings" in daemon.log and daemon.is_moving)


def test_saved_calibration_is_used_survives_a_failure_and_is_checked_for_frame_size(
    station, tmp_path
):
    daemon = station(
        lambda _: (0, 0),
        create_small_spec(protocol="maestro", silent=False, motor_spec=MotorSpec(signs=(-1, 1))),
    )
    result = daemon.run_cli("calibrate")
    saved = tmp_path / "state/calibration.json"
    assert result.returncode == 0, result.stderr
    assert "pan: positive looks left" in result.stderr
    assert saved.with_suffix(".png").stat().st_size > 10_000
    content = saved.read_text()
    assert json.loads(content)["version"] == 2

    daemon.rig.mechanics.jammed = True
    assert "did not move" in daemon.run_cli("calibrate").stderr
    assert saved.read_text() == content
    daemon.rig.mechanics.jammed = False

    daemon.start().wait_for_state("tracking")
    daemon.rig.scene.figures[0].path = lambda _: (9, 0)
    daemon.wait_until(
        lambda: daemon.status["calibrated"] and abs(daemon.rig.mechanics.view_deg[0] - 9) < 1
    )
    daemon.camera.mode = "down"
    daemon.wait_for_fault("camera")
    daemon.camera.mode = "small"
    assert "picture size 320x240, not 160x120" in daemon.wait_for_fault("calibration")
