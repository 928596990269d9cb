"""`followcam setup`, with prompts and with flags."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from firmware_app.cli.main import main
from firmware_app.diagnostics.devices import DeviceInfo, list_cameras
from firmware_app.settings import load_settings
from firmware_app.simulation.onvif import PASSWORD, USERNAME
from testing.scenes import create_small_spec
from tests.gimbal.lockstep import wrap_harness_factory

CONFIG_PATH = Path("followcam.yaml")


@pytest.fixture
def station(station, monkeypatch):
    return wrap_harness_factory(monkeypatch, station)


@pytest.fixture(autouse=True)
def _short_reply_timeout(monkeypatch):
    monkeypatch.setattr("firmware_app.diagnostics.gimbal_checks._REPLY_TIMEOUT_S", 0.5)


def invoke_setup(*inputs):
    return CliRunner().invoke(main, ["setup"], "\n".join(inputs) + "\n", catch_exceptions=False)


def test_listed_webcam_and_defaults_configure_a_digital_presenter(station, model, monkeypatch):
    cameras = [
        DeviceInfo("/dev/video98", "Not this one"),
        DeviceInfo(station().camera.url, "Webcam"),
    ]
    monkeypatch.setattr("firmware_app.diagnostics.devices.list_cameras", lambda: cameras)
    result = invoke_setup("2", "", "", "")
    assert result.exit_code == 0, result.output
    settings = load_settings(CONFIG_PATH)
    assert (settings.profile, settings.gimbal.protocol) == ("presenter", "digital")
    assert len(CONFIG_PATH.read_text().splitlines()) < 10
    assert "already exists" in invoke_setup("2").output


def test_onvif_login_configures_the_stream_and_the_gimbal(station, model):
    harness = station(spec=create_small_spec(protocol="onvif"))
    harness.live.endpoint.stream = harness.camera.url.replace("127.0.0.1", "camera.invalid")
    address = harness.live.port.removeprefix("http://")
    assert "refuses the user name or password" in invoke_setup(address, USERNAME, "wrong").output
    assert not CONFIG_PATH.exists()
    result = invoke_setup(address, USERNAME, PASSWORD, "62", "visitor", "no")
    assert result.exit_code == 0, result.output
    assert "gives 320x240" in result.output
    assert PASSWORD not in result.output
    assert load_settings(CONFIG_PATH).gimbal.options.password == PASSWORD
    assert CONFIG_PATH.stat().st_mode & 0o007 == 0


def test_flags_replace_prompts_and_an_address_without_a_scheme_gets_a_hint(
    station, model, followcam
):
    harness = station(spec=create_small_spec(protocol="visca", over="sony", silent=False))
    args = (
        "setup",
        "--yes",
        "--camera",
        harness.camera.url,
        "--protocol",
        "visca",
        "--sony",
        "--port",
    )
    assert "Put udp://" in followcam(*args, harness.live.port.removeprefix("udp://")).output
    assert "The head answers, from pan 0.0" in followcam(*args, harness.live.port).output
    assert harness.rig.mechanics.view_deg == (0, 0)


def test_internal_video_nodes_are_not_listed(tmp_path):
    nodes = [("vi-output, imx219 9-0010", 0), ("C920", 0), ("C920", 1), ("bcm2835-isp", 0)]
    for number, (name, index) in enumerate(nodes):
        (node := tmp_path / f"class/video4linux/video{number}").mkdir(parents=True)
        (node / "name").write_text(f"{name}\n")
        (node / "index").write_text(f"{index}\n")
    assert [each.name for each in list_cameras(tmp_path)] == ["vi-output, imx219 9-0010", "C920"]
    assert list_cameras(tmp_path)[0].address == "jetson:0"
