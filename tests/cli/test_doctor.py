"""`doctor` and `service install`."""

import contextlib
import os
import re
import subprocess
import sys
import termios

import cv2
import pytest

from firmware_app.camera.files import Frame
from firmware_app.diagnostics.checks import _check_groups, check_speed
from firmware_app.diagnostics.gimbal_checks import check_gimbal, check_usb_adapters
from firmware_app.gimbal.port import open_port, stop_gimbal
from firmware_app.service import install
from firmware_app.settings import Settings, load_settings
from testing.daemon_harness import wait_until
from testing.scenes import create_small_spec, draw_frame
from tests.gimbal.lockstep import wrap_harness_factory


@pytest.fixture
def station(station, monkeypatch):
    return wrap_harness_factory(monkeypatch, station)


@pytest.fixture(autouse=True)
def _short_reply_timeout(monkeypatch):
    monkeypatch.setattr("firmware_app.diagnostics.gimbal_checks._REPLY_TIMEOUT_S", 0.5)


def run_gimbal_checks(harness, **options):
    return " ".join(
        f"{level} {message}"
        for level, message in check_gimbal(load_settings(harness.config).gimbal, **options)
    )


def test_healthy_rig_passes_and_moves_only_with_the_move_flag(station, model, followcam):
    harness = station(lambda _: (0, 0), create_small_spec(protocol="visca", silent=False))
    result = followcam("doctor", "--config", harness.config)
    assert result.exit_code == 0, result.output
    assert "The head answers at 9600 baud" in result.output
    assert cv2.imread("doctor.jpg").shape == (240, 320, 3)
    assert os.stat("doctor.jpg").st_mode & 0o007 == 0
    assert harness.rig.mechanics.view_deg == (0, 0)
    assert (
        "The head rotated the camera by"
        in followcam("doctor", "--config", harness.config, "--move").output
    )


def test_missing_devices_and_model_are_reported_with_advice(followcam, tmp_path):
    (tmp_path / "c.yaml").write_text(
        "camera: {source: /dev/video99}\ngimbal: {protocol: visca, port: /dev/nothing}"
    )
    result = followcam("doctor", "-c", "c.yaml")
    assert result.exit_code == 1
    for expected in (
        "no camera at /dev/video99",
        "/dev/nothing. It does not exist",
        "followcam model build",
        "3 problems",
    ):
        assert expected in result.output


def test_wrong_baud_rate_is_detected(station):
    harness = station(spec=create_small_spec(protocol="visca", silent=False))
    handle_bytes = harness.rig.firmware.handle_bytes
    harness.rig.firmware.handle_bytes = lambda data: (
        handle_bytes(data)
        if termios.tcgetattr(harness.live.endpoint.host_end)[4] == termios.B2400
        else b""
    )
    assert "Set gimbal.baud to 2400" in run_gimbal_checks(harness)


def test_unresponsive_gimbal_and_busy_port_are_reported(station):
    harness = station(spec=create_small_spec(protocol="siyi"))
    assert "PROBLEM The head does not answer" in run_gimbal_checks(harness)
    with contextlib.closing(open_port(load_settings(harness.config).gimbal)):
        assert "Another program has it" in run_gimbal_checks(harness)


def test_login_console_is_reported(station, tmp_path):
    harness = station()
    (tmp_path / "cmdline").write_text(
        f"quiet console={harness.live.port.removeprefix('/dev/')},115200"
    )
    assert "raspi-config" in run_gimbal_checks(harness, proc=tmp_path)


def test_missing_groups_and_slow_cpu_are_reported(monkeypatch):
    for name, value in (("geteuid", 54321), ("getgid", 54321), ("getgroups", [])):
        monkeypatch.setattr(os, name, lambda value=value: value)
    assert "usermod -aG dialout" in next(_check_groups()).message
    assert (
        "Lower camera.fps" in check_speed(Settings(), [Frame(draw_frame(), 0)] * 3, fps=1e6).message
    )


def test_reinstall_preserves_the_config_and_systemd_accepts_the_unit(
    shared, followcam, program, tmp_path
):
    run_command = install._run_command

    def run_unless_compiling(*command, **options):
        if "firmware_app.service.warm_up" not in command:
            run_command(*command, **options)

    args = "service", "install", "--name", "porch", "--root", "root", "--from", shared / "models"
    umask = os.umask(0o077)
    try:
        # The second installation empties the cache and compiles the kernels, so this one need not.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(install, "_run_command", run_unless_compiling)
            assert followcam(*args).exit_code == 0
    finally:
        os.umask(umask)
    for path in (tmp_path / "root/usr").rglob("*"):
        assert path.stat().st_mode & 0o004, f"the service could not read {path}"
    assert (tmp_path / "root/var/lib/followcam").stat().st_mode & 0o777 == 0o755
    assert (tmp_path / "root/var/lib/followcam/porch").stat().st_mode & 0o777 == 0o750
    config = tmp_path / "root/etc/followcam/porch.yaml"
    unit = tmp_path / "root/etc/systemd/system/followcam@.service"
    assert str(load_settings(config).state_dir) == "/var/lib/followcam/porch"
    assert config.stat().st_mode & 0o007 == 0
    config.write_text("# mine")
    cache = (
        tmp_path / "root/var/cache" / re.search(r"NUMBA_CACHE_DIR=%C/(\S+)", unit.read_text())[1]
    )
    (cache / "from the last release").touch()
    embedder_path = tmp_path / "root/usr/local/share/followcam/models/osnet-x0.25/embedder.onnx"
    embedder_path.unlink()
    assert "Kept" in followcam(*args).output
    assert embedder_path.is_file()
    assert not (cache / "from the last release").exists()
    script = (
        "import subprocess, firmware_app.service.warm_up as w\n"
        "subprocess.run = None  # fails if anything needs compiling\n"
        "w.warm_up()"
    )
    env = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    assert subprocess.run([sys.executable, "-c", script], env=env).returncode == 0
    assert "RuntimeDirectory" not in unit.read_text()
    assert config.read_text() == "# mine"
    assert followcam("service", "install", "--name", "../x").exit_code == 2

    instance = unit.rename(unit.with_name("followcam@porch.service"))
    verified = subprocess.run(
        [program("systemd-analyze"), "verify", instance], capture_output=True, text=True
    )
    assert (verified.returncode, verified.stderr) == (0, "")
    subprocess.run(
        ["systemd-analyze", "security", "--offline=true", "--threshold=30", instance],
        check=True,
        capture_output=True,
    )


@pytest.mark.parametrize("name", ["firmata", "waveshare", "pca9685", "onvif"])
def test_gimbal_with_an_init_sequence_passes_without_powering_its_motors(
    station, monkeypatch, name
):
    harness = station(spec=create_small_spec(protocol=name, silent=False))
    timeout_s = 0.5 - load_settings(harness.config).gimbal.traits.boot_s
    monkeypatch.setattr("firmware_app.diagnostics.gimbal_checks._REPLY_TIMEOUT_S", timeout_s)
    assert run_gimbal_checks(harness).startswith("ok The head answers")
    assert [motor.goal_deg for motor in harness.rig.mechanics.motors] == [None, None]


def test_each_scanned_baud_rate_ends_with_a_stop(station):
    harness = station()
    last_data_by_baud = {}
    harness.rig.firmware.handle_bytes = lambda data: (
        last_data_by_baud.update({termios.tcgetattr(harness.live.endpoint.host_end)[4]: data})
        or b""
    )
    run_gimbal_checks(harness)
    assert termios.B2400 in last_data_by_baud
    assert {data[-7:].hex() for data in last_data_by_baud.values()} == {"ff010000000001"}


@pytest.mark.parametrize("board_version", [36, 10])
@pytest.mark.parametrize("command", [check_gimbal, stop_gimbal])
def test_simplebgc_is_released_to_rc_input(station, command, board_version):
    harness = station(spec=create_small_spec(protocol="simplebgc", silent=False))
    vars(harness.rig.firmware).update(accepts_rc_input=False, board_version=board_version)
    list(command(load_settings(harness.config).gimbal) or ())
    wait_until(lambda: harness.rig.firmware.accepts_rc_input)


def test_adapter_without_a_driver_is_reported(tmp_path):
    (tmp_path / "1-2/1-2:1.0").mkdir(parents=True)
    (tmp_path / "1-2/idVendor").write_text("1a86\n")
    assert "brltty" in next(check_usb_adapters(tmp_path)).message
    (tmp_path / "1-2/1-2:1.0/ttyUSB0").mkdir()
    assert not list(check_usb_adapters(tmp_path))
