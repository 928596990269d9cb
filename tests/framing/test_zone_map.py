"""Profiles, presets and zones: as settings, on a simulated gimbal, and through a real daemon."""

import json
import math

import cv2
import numpy as np
import pytest

from firmware_app.camera.files import VideoReader
from firmware_app.control.settings import Preset
from firmware_app.errors import FollowcamError
from firmware_app.framing.zone_map import PresetsAndZones
from firmware_app.geometry import Box
from firmware_app.pipeline_config import create_zone_map
from firmware_app.service.replay import Replay
from firmware_app.settings import Settings, load_settings
from testing import trajectories
from testing.scenes import create_small_spec
from tests.control.scenarios import (
    NO_DEAD_ZONE,
    create_calibrated_simulation,
    interpolate_path,
    run_simulation,
    submit_command,
)

OUT_OF_VIEW = 0, 80


def load_text(tmp_path, text):
    (tmp_path / "f.yaml").write_text(text)
    return load_settings(tmp_path / "f.yaml")


def test_settings_file_overrides_profile_defaults(tmp_path):
    settings = load_text(tmp_path, "Profile: Presenter\nframing: {shot: full}")
    framing = settings.framing
    assert (framing.shot, framing.group, settings.loss.searches) == ("full", True, 0)
    assert load_text(tmp_path, "profile: robot").gimbal is None
    assert load_text(
        tmp_path, "profile: robot\ngimbal: {protocol: visca, port: x}"
    ).gimbal.moving_base


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("profile: lecturer", "line 1: profile: 'lecturer' is invalid.*'presenter'"),
        ("zones:\n  a: {kind: fixed}", "line 2: zones.a: Give a `preset`"),
        ("zones:\n  a: {kind: take, pan_deg: [9, 1]}", "zones.a.pan_deg: .* Give the lower limit"),
        ("presets:\n  <b>: {zoom: 2}", "line 2: presets.* Use up to 40 letters"),
        ("output: {size: 641x480}", "output.size: .* even width"),
        ("target: {give_up_s: soon}", "target.give_up_s: 'soon' is invalid. Give seconds"),
    ],
)
def test_invalid_setting_is_named_in_the_error(tmp_path, text, expected_message):
    with pytest.raises(FollowcamError, match=expected_message):
        load_text(tmp_path, text)


def test_never_zone_overrides_take_zone_and_pan_wraps():
    stage = {"kind": "take", "pan_deg": (-40, 40)}
    screen = {"kind": "never", "pan_deg": (10, 20)}
    zone_map = create_zone_map(
        Settings(zones={"stage": stage, "screen": screen}), PresetsAndZones()
    )
    allowed = [zone_map.is_direction_allowed((pan, 0)) for pan in (0, 15, 50, 360, -345)]
    assert allowed == [1, 0, 0, 1, 0]


def test_missing_zone_preset_is_a_fault_and_used_preset_cannot_be_deleted():
    zone_map = create_zone_map(
        Settings(zones={"z": {"kind": "fixed", "preset": "desk"}}), PresetsAndZones()
    )
    assert "needs a preset called desk" in zone_map.fault
    zone_map = zone_map.replace_entry("presets", "desk", Preset())
    assert zone_map.fault is None
    with pytest.raises(FollowcamError, match="zone z needs"):
        zone_map.replace_entry("presets", "desk", None)


@pytest.mark.parametrize("protocol", ["pelco-d", "visca", "maestro"])
def test_gimbal_reaches_preset_pose_and_zoom_and_rests(protocol):
    spec = create_small_spec(protocol=protocol, silent=protocol == "pelco-d")
    presets = {"desk": {"pan_deg": 25, "tilt_deg": -6, "zoom": 2.5}, "home": {"zoom": 1}}
    simulation = create_calibrated_simulation(
        lambda _: OUT_OF_VIEW, spec, target={}, presets=presets
    )
    mechanics = simulation.driver.rig.mechanics
    gain = spec.motor_spec.servo_gain ** (protocol == "maestro")
    for name, (pan, tilt, zoom) in {"desk": (25, -6, 2.5), "home": (0, 0, 1)}.items():
        submit_command(simulation, "preset", name=name)
        run_simulation(simulation, 8)
        assert len({step.decision.actuation.command for step in simulation.run(3)}) == 1
        assert math.dist(mechanics.view_deg, (gain * pan, gain * tilt)) < 0.8
        assert mechanics.zoom == pytest.approx(1 if protocol == "maestro" else zoom, rel=0.1)


def test_fixed_zone_is_anchored_to_pose_and_restores_zoom():
    zones = {"screen": {"kind": "fixed", "pan_deg": (26, 36), "preset": "screen"}}
    walk = interpolate_path((0, 0), (4, 30), (10, 30), (14, 0))
    simulation = create_calibrated_simulation(
        walk, presets={"screen": {"pan_deg": 35, "zoom": 1.6}}, zones=zones
    )
    mechanics = simulation.driver.rig.mechanics
    run_simulation(simulation, 9.5)
    assert mechanics.view_deg[0] == pytest.approx(35, abs=0.8)
    assert mechanics.zoom == pytest.approx(1.6, rel=0.1)
    *_, last = simulation.run(9)
    assert last.error_deg < 3
    assert mechanics.zoom == pytest.approx(1, abs=0.1)


def test_margin_crop_reduces_pointing_error():
    spec = create_small_spec(camera_delay_s=0.18)
    simulation = create_calibrated_simulation(
        trajectories.create_dashes(3), spec, framing=NO_DEAD_ZONE, output={"margin": 0.2}
    )
    steps = list(simulation.run(12))[40:]
    image_box = Box(0, 0, 320, 240)
    gimbal_error, crop_error = (
        np.mean([math.dist(step.subject.centre, centre(step)) for step in steps])
        for centre in (lambda _: image_box.centre, lambda step: step.decision.crop.centre)
    )
    assert crop_error < gimbal_error / 4


@pytest.mark.xdist_group("real clock")
def test_digital_daemon_streams_shot_and_persists_presets_and_zones(station):
    output = {"size": [160, 90]}
    record = {"video": "always", "run_log": True}
    daemon = station(lambda _: (5, 0), gimbal={"protocol": "digital"}, output=output, record=record)
    daemon.start().wait_for_state("tracking")
    for path, shape in (("shot", (90, 160)), ("snapshot", (240, 320))):
        jpeg = daemon.request("GET", f"/api/{path}.jpg")[1]
        assert cv2.imdecode(np.frombuffer(jpeg, np.uint8), 0).shape == shape
    assert "no preset dsk" in daemon.run_cli("ctl", "preset", "dsk").stderr
    assert "needs no calibration" in daemon.run_cli("ctl", "calibrate").stderr
    assert daemon.send_command("set-preset", name="Desk", preset={"pan_deg": -10, "zoom": 2}) == 200
    assert daemon.send_command("preset", name="desk") == 200
    assert not daemon.run_cli("ctl", "set-zone", "door", "never", "--pan", -30, -20).returncode
    daemon.wait_until(lambda: abs(daemon.status["pose_deg"][0] + 10) < 0.2)
    daemon.process.terminate()
    assert daemon.process.wait() == 0
    zone_map = json.loads(daemon.start().wait_for_state("tracking").run_cli("ctl", "room").stdout)
    assert (zone_map["presets"]["desk"]["zoom"], zone_map["zones"]["door"]["pan_deg"]) == (
        2,
        [-30, -20],
    )
    assert not daemon.run_cli("stop").returncode
    assert not daemon.received
    first = min(daemon.directory.glob("state/recordings/*.mp4"))
    assert next(iter(VideoReader(first))).image.shape == (90, 160, 3)
    replay = list(Replay(min(daemon.directory.glob("state/recordings/*.run"))))
    assert all(entry.state == decision.tracking.state for entry, decision, _ in replay)
    assert "door" in replay[-1][2].planner.zone_map.zones
