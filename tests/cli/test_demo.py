import subprocess
import sys
from pathlib import Path

import pytest

from firmware_app.camera.files import VideoReader
from firmware_app.detection.detector import Detector
from firmware_app.simulation.drawing import create_demo_world, draw_street
from firmware_app.simulation.driver import SimulationDriver
from firmware_app.simulation.rig import Rig, RigSpec
from firmware_app.simulation.world import World
from testing.closed_loop import ClosedLoopSimulation
from testing.daemon_harness import find_free_port

real_clock = pytest.mark.xdist_group("real clock")


def invoke_demo(*args):
    command = [
        sys.executable,
        "-m",
        "firmware_app",
        "demo",
        "--port",
        str(find_free_port()),
        *map(str, args),
    ]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout + process.stderr


@real_clock
def test_demo_without_a_model_starts_from_a_box():
    output = invoke_demo("--seconds", 4)
    assert "starts from a box" in output
    assert "Tracking 100% of the time" in output
    assert list(VideoReader(Path("demo.mp4")))[-1].time_s == pytest.approx(4, abs=0.5)


def test_default_shot_is_waist(followcam, monkeypatch):
    calls = []
    monkeypatch.setattr("firmware_app.simulation.demo.run_demo", lambda *args: calls.append(args))
    assert followcam("demo").exit_code == 0
    assert calls[0][0].framing.shot == "waist"


@real_clock
def test_detector_detects_the_rendered_speaker(model):
    assert "tracking person: detected" in invoke_demo("--seconds", 3, "--protocol", "digital")


@pytest.mark.parametrize(
    "shot", ["waist", *(pytest.param(each, marks=pytest.mark.slow) for each in ("auto", "full"))]
)
def test_second_speaker_is_framed_after_the_first_is_occluded(model, shot):
    """The demo's scenario, on a simulated clock."""
    rig = Rig(spec := RigSpec("visca", silent=False), create_demo_world())
    calibration = SimulationDriver(Rig(spec, World(draw_street()))).calibrate()
    sections = {"target": {"class": "person"}, "framing": {"shot": shot}}
    simulation = ClosedLoopSimulation(SimulationDriver(rig), calibration, Detector(), **sections)
    list(simulation.run(4))
    assert shot != "waist" or rig.view.zoom > 1.1
    *_, last_step = simulation.run(15)
    second_box = rig.scene.figures[1].project_box(rig.view, last_step.time_s)
    assert last_step.decision.tracking.state == "tracking"
    assert abs(second_box.centre[0] - 320) < 160
    assert second_box.y > 0


@real_clock
def test_config_is_previewed_without_using_its_devices(tmp_path):
    settings = "camera: {source: /dev/none}\ngimbal: {protocol: digital}\nstate_dir: mine\n"
    Path("my.yaml").write_text(settings + "output: {size: 180x320}")
    assert "Calibrating" not in invoke_demo("--seconds", 1, "--config", "my.yaml")
    assert next(iter(VideoReader(Path("demo.mp4")))).image.shape == (320, 180, 3)
    assert not Path("mine").exists()


@real_clock
def test_demo_tracks_inside_a_video(shared, model):
    assert "tracking person" in invoke_demo(
        "--seconds", 3, "--video", shared / "data/otb/Woman/video.mp4", "--box", "212,120,21,95"
    )
