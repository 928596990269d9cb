"""Runs the installed unit under a real systemd, against a simulated camera and gimbal.

It needs root, and leaves a user, the unit and a model behind, so use a container or a spare board.
Run it with the Python of /opt/followcam.
"""

import contextlib
import math
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import yaml

from firmware_app.evaluation.report import format_table
from testing.daemon_harness import DaemonHarness, read_peak_rss_mb, wait_until

_UNIT = "followcam@trial"
_SETTINGS = Path("/etc/followcam/trial.yaml")


def run_systemctl(*args: str) -> str:
    return subprocess.check_output(["systemctl", *args, _UNIT], text=True).strip()


def get_unit_property(name: str) -> str:
    return run_systemctl("show", "--value", "-p", name)


def start_panning(harness: DaemonHarness) -> None:
    """After a restart the first frame's box is stale, so the subject is selected again."""
    rig = harness.rig
    wait_until(lambda: harness.status["frame"] > 10, 60)
    rig.scene.figures[0].path = lambda _: rig.mechanics.view_deg
    time.sleep(0.5)
    harness.send_command("follow", box=rig.scene.get_subject_box(rig.view, 0))
    pan_deg = rig.mechanics.view_deg[0]
    start_s = rig.to_scene_time_s(rig.mechanics.time_s)
    speed_deg_s = -10 if pan_deg > 0 else 10
    rig.scene.figures[0].path = lambda t: (pan_deg + speed_deg_s * max(t - start_s - 0.5, 0), 0)
    wait_until(lambda: abs(rig.mechanics.motors[0].commanded_deg_s) > 8)


def run_calibration(harness: DaemonHarness) -> None:
    """As root, as docs/setup.md says."""
    harness.rig.scene.figures[0].path = lambda _: (0, 0)
    command = [sys.executable, "-I", "-m", "firmware_app", "calibrate", "-c", _SETTINGS]
    subprocess.run(command, check=True)


def run_checks(harness: DaemonHarness):
    start_s = time.monotonic()
    run_systemctl("start")
    yield "first start", f"ready in {time.monotonic() - start_s:.1f} s"
    yield "its peak resident size", f"{read_peak_rss_mb(get_unit_property('MainPID')):.0f} MB"
    start_panning(harness)
    assert (harness.status["calibrated"], harness.status["faults"]) == (True, {})
    yield (
        "status line",
        wait_until(lambda: "tracking" in (line := get_unit_property("StatusText")) and line),
    )
    run_systemctl("reload")
    journal = ["journalctl", "-u", _UNIT]
    wait_until(lambda: b"new settings are in use" in subprocess.check_output(journal))
    yield "reload", "applied"
    for name, signal in (("killed", "SIGKILL"), ("aborted", "SIGABRT"), ("hung", "SIGSTOP")):
        start_panning(harness)
        pid = get_unit_property("MainPID")
        start_s = time.monotonic()
        run_systemctl("kill", "--kill-whom=main", f"--signal={signal}")
        wait_until(lambda: not harness.is_moving)
        stop_s = time.monotonic() - start_s
        wait_until(
            lambda pid=pid: (
                get_unit_property("MainPID") != pid and get_unit_property("ActiveState") == "active"
            )
        )
        wait_until(lambda: harness.status.get("sure"))
        error_deg = math.dist(harness.status["pose_deg"], harness.rig.mechanics.view_deg)
        yield (
            name,
            f"gimbal stopped in {stop_s:.2f} s, pose error {error_deg:.1f} deg after restart",
        )
    start_panning(harness)
    stop_s = harness.measure_stop_latency_s(lambda: run_systemctl("--no-block", "stop"))
    yield "stop", f"gimbal stopped in {stop_s:.2f} s"
    for offset_deg in ((30, 0), (-40, 8), (12, -10)):
        error_deg = measure_home_error_deg(harness, offset_deg)
        yield f"stopped, displaced by {offset_deg}", f"home error {error_deg:.2f} deg"


def measure_home_error_deg(harness: DaemonHarness, offset_deg: tuple[float, float]) -> float:
    """As after a reboot: nothing is left under /run."""
    run_systemctl("stop")
    assert not list(Path("/run").glob("followcam*"))
    mechanics = harness.rig.mechanics
    harness.rig.scene.figures[0].path = lambda _: (0, 80)
    for motor, deg in zip(mechanics.motors, offset_deg, strict=True):
        motor.displace_shaft(deg)
    run_systemctl("start")
    wait_until(lambda: harness.send_command("home") == 200)
    time.sleep(8)
    return math.hypot(*mechanics.view_deg)


@click.command(help=__doc__)
@click.option("--from", "darknet", required=True, help="The directory of Darknet files.")
def main(darknet: str) -> None:
    install = [sys.executable, "-I", "-m", "firmware_app", "service", "install", "--name", "trial"]
    for _ in range(2):
        subprocess.run([*install, "--from", darknet], check=True)
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.closing(DaemonHarness(Path(directory))) as harness,
    ):
        shutil.chown(harness.live.port, group="dialout")
        Path(harness.live.port).chmod(0o660)
        harness.settings["gimbal"]["port"] = harness.live.port
        harness.settings |= {"state_dir": "/var/lib/followcam/trial", "record": {"video": "always"}}
        _SETTINGS.write_text(yaml.safe_dump(harness.settings))
        try:
            run_calibration(harness)
            print(
                format_table(
                    ["Under systemd", "Result"], [list(row) for row in run_checks(harness)]
                )
            )
        finally:
            run_systemctl("disable", "--now")


if __name__ == "__main__":
    main()
