"""An accepted operator command is executed, and a pause is always accepted."""

import json
import signal
import threading
import time

import numpy as np
import pytest

from firmware_app.camera.live import Capture
from firmware_app.camera.raw_image import RawImage
from firmware_app.control.actuator import ActuatorStatus
from firmware_app.errors import FollowcamError
from firmware_app.framing.commands import CommandQueue, OperatorCommand, QueuedCommand
from firmware_app.framing.zone_map import PresetsAndZones
from firmware_app.pipeline_config import create_zone_map
from firmware_app.settings import Settings
from firmware_app.status import Status
from firmware_app.web.state_hub import StateHub, StatusUpdate
from tests.control.scenarios import (
    create_calibrated_simulation,
    get_pan_angles,
    interpolate_path,
    run_simulation,
    submit_command,
)

real_clock = pytest.mark.xdist_group("real clock")


def create_command(do, **fields):
    return QueuedCommand(OperatorCommand(do=do, **fields))


def test_pause_is_accepted_by_a_full_queue():
    queue = CommandQueue()
    with pytest.raises(FollowcamError, match="Too many"):
        [queue.add(create_command(do), 0.0) for do in ("resume", "nudge", "home", "calibrate") * 13]
    queue.add(create_command("pause"), 0.0)
    assert queue.paused_after
    assert queue.drain_commands(60.0) == ((create_command("pause"),), [])


def test_queued_commands_survive_a_gap_but_expired_ones_only_pause_or_resume():
    queue = CommandQueue()
    commands = (
        create_command("set-home"),
        create_command("follow", point=(1, 1)),
        create_command("home"),
    )
    for now_s, expected in (
        (1.5, commands),
        (9.0, (create_command("resume"), create_command("pause"))),
    ):
        for each in commands:
            queue.add(each, 0.0)
        assert queue.drain_commands(now_s)[0] == expected


@pytest.mark.parametrize(
    ("names", "idle_s"), [(("calibrate", "pause"), 5), (("pause", "calibrate"), 60)]
)
def test_pause_queued_with_a_calibration_is_retained(names, idle_s):
    """The subject moves after `idle_s`, when any calibration has ended."""
    simulation = create_calibrated_simulation(lambda t: (8 * max(t - idle_s, 0), 0))
    for name in names:
        submit_command(simulation, name)
    assert np.ptp(get_pan_angles(simulation.run(idle_s + 4))[-100:]) < 0.1
    assert simulation.motors.modes.is_paused
    assert bool(simulation.motors.calibrator) == (names[-1] == "calibrate")


def test_resume_with_the_subject_out_of_view_searches_and_returns_home():
    loss = {"hold_s": 1, "search_s": 4, "searches": 1}
    simulation = create_calibrated_simulation(
        lambda t: interpolate_path((0, 0), (2, 20))(t) if t < 4 else (0, 80), loss=loss
    )
    run_simulation(simulation, 3)
    submit_command(simulation, "pause")
    run_simulation(simulation, 30)
    submit_command(simulation, "resume")
    steps = [(simulation.motors.modes.mode.value, step) for step in simulation.run(12)]
    assert list(dict.fromkeys(activity for activity, _ in steps))[-2:] == ["search", "home"]
    assert abs(steps[-1][1].view_deg[0]) < 1


@pytest.mark.parametrize(
    ("status", "message"),
    [
        ({"is_connected": False}, "not connected"),
        ({"state": "calibrating"}, "being calibrated"),
        ({"actuator": ActuatorStatus(is_pose_confident=False)}, "not sure"),
    ],
)
def test_set_home_is_rejected_while_the_pose_is_unknown(status, message):
    hub = StateHub()
    valid = Status("tracking", is_connected=True, actuator=ActuatorStatus(is_pose_confident=True))
    hub.zone_map = create_zone_map(Settings(), PresetsAndZones())
    hub.publish_status(
        StatusUpdate(
            valid._replace(**status),
            Capture.from_raw_image(RawImage((np.zeros((8, 8, 3), np.uint8),)), 0),
        )
    )
    with pytest.raises(FollowcamError, match=message):
        hub.submit_command(create_command("set-home"))
    hub.publish_status(hub.latest._replace(status=valid))
    hub.submit_command(create_command("set-home"))
    assert hub.dequeue_commands(time.monotonic())[0] == (create_command("set-home"),)


def test_two_toggles_in_one_frame_restore_the_pause_state():
    hub = StateHub()
    hub.zone_map = create_zone_map(Settings(), PresetsAndZones())
    hub.publish_status(StatusUpdate(Status(is_paused=True)))
    assert [hub.submit_command(create_command("toggle")) and hub.pending_pause for _ in "12"] == [
        False,
        True,
    ]


@real_clock
def test_no_reload_or_frame_gap_loses_a_command(station, tmp_path):
    daemon = station().start().wait_until_panning()
    states = []
    done = threading.Event()

    def poll_status():
        while not done.wait(0.005):
            states.append(daemon.status["state"])

    (poller := threading.Thread(target=poll_status)).start()
    for count, delay_s in enumerate((0.05, 0.15, 0.25, 0.35), 1):
        daemon.send_command("resume")
        daemon.wait_until(lambda: not daemon.status["paused"])
        daemon.process.send_signal(signal.SIGHUP)
        time.sleep(delay_s)
        assert daemon.send_command("pause") == 200
        daemon.wait_until(lambda count=count: daemon.log.count("new settings") == count)
        frame = daemon.status["frame"]
        daemon.wait_until(lambda frame=frame: daemon.status["frame"] > frame + 3)
        assert daemon.status["paused"]
        daemon.wait_until(lambda: not daemon.is_moving)
    done.set()
    poller.join()
    assert "no answer" not in states

    daemon.send_command("nudge", up=1)
    daemon.wait_until(lambda: daemon.rig.mechanics.view_deg[1] > 4 and not daemon.is_moving)
    daemon.camera.mode = "stalled"
    time.sleep(0.5)
    assert daemon.send_command("home") == 200
    time.sleep(0.5)
    daemon.camera.mode = "live"
    daemon.wait_until(lambda: np.hypot(*daemon.rig.mechanics.view_deg) < 1)
    daemon.wait_until(lambda: json.loads((tmp_path / "state/operator.json").read_text())["paused"])


@real_clock
def test_digital_actuator_shows_the_same_preset_after_a_reload_and_a_restart(station):
    daemon = (
        station(lambda _: (0, 0), gimbal={"protocol": "digital"}).start().wait_for_state("tracking")
    )
    daemon.send_command(
        "set-preset", name="lectern", preset={"pan_deg": -8, "tilt_deg": 3, "zoom": 1.8}
    )
    daemon.wait_until(lambda: "lectern" in daemon.get("/api/room")["presets"])
    daemon.send_command("preset", name="lectern")
    daemon.wait_until(lambda: daemon.status["paused"])
    daemon.send_command(
        "settings", **{"framing.shot": "close"}
    )  # a reload, while the crop is moving
    daemon.wait_until(lambda: "new settings" in daemon.log and daemon.status["zoom"] == 1.8)
    expected_crop = daemon.status["crop"]
    daemon.process.terminate()
    daemon.process.wait()
    daemon.start().wait_until(lambda: daemon.status.get("crop"))
    assert daemon.status["crop"] == pytest.approx(expected_crop, abs=2)
