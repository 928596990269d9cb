"""Command validation in the StateHub, with no threads and no real clock."""

import asyncio
import contextlib
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from aiohttp.test_utils import TestClient, TestServer

from firmware_app.camera.live import Capture
from firmware_app.camera.raw_image import RawImage
from firmware_app.control.actuator import ActuatorStatus
from firmware_app.errors import FollowcamError
from firmware_app.framing.commands import QueuedCommand, parse_command
from firmware_app.framing.zone_map import PresetsAndZones
from firmware_app.pipeline_config import create_zone_map
from firmware_app.service.preferences import Preferences
from firmware_app.settings import Settings, load_settings
from firmware_app.status import Status
from firmware_app.web import jpeg_cache
from firmware_app.web.api import HttpApi
from firmware_app.web.connections import ConnectionLimiter
from firmware_app.web.state_hub import StateHub, StatusUpdate

IMAGE = np.zeros((48, 64, 3), np.uint8)
STATUS = Status("tracking", is_connected=True, actuator=ActuatorStatus(is_pose_confident=True))
ZONE = {"kind": "fixed", "preset": "gate"}


def publish_status(hub, time_s=0, **fields):
    hub.publish_status(
        StatusUpdate(STATUS._replace(**fields), Capture.from_raw_image(RawImage((IMAGE,)), time_s))
    )


def send_command(hub, do, **fields):
    return hub.submit_command(QueuedCommand(parse_command({"do": do, **fields})))


def dequeue_commands(hub):
    return [queued.command for queued in hub.dequeue_commands(0)[0]]


@pytest.fixture
def hub():
    hub = StateHub()
    hub.zone_map = create_zone_map(Settings(), PresetsAndZones())
    hub.has_motors = True
    hub.labels = ("person", "dog")
    publish_status(hub)
    return hub


@pytest.fixture(params=["queued", "dequeued"])
def send_unpublished(request, hub):
    """Sends a command that no status reflects yet."""

    def send_one(do, **fields):
        send_command(hub, do, **fields)
        if request.param == "dequeued":
            dequeue_commands(hub)

    return send_one


def test_toggle_resumes_after_unpublished_preset(hub, send_unpublished):
    send_unpublished("preset", name="wide")
    send_command(hub, "toggle")
    assert dequeue_commands(hub)[-1].do == "resume"


def test_published_status_supersedes_dequeued_commands(hub):
    send_command(hub, "pause")
    dequeue_commands(hub)
    publish_status(hub, is_paused=False)
    send_command(hub, "toggle")
    assert dequeue_commands(hub)[-1].do == "pause"


def test_unpublished_preset_can_be_used_until_it_is_deleted(hub, send_unpublished):
    send_unpublished("set-preset", name="gate")
    send_unpublished("preset", name="gate")
    send_unpublished("set-zone", name="porch", zone=ZONE)
    send_unpublished("delete-zone", name="porch")
    send_unpublished("delete-preset", name="gate")
    with pytest.raises(FollowcamError, match="no preset gate"):
        send_command(hub, "preset", name="gate")


def test_unpublished_choice_can_be_undone_once(hub, send_unpublished):
    send_unpublished("follow", point=(9, 9))
    send_unpublished("undo")
    with pytest.raises(FollowcamError, match="too late"):
        send_command(hub, "undo")


def test_unpublished_calibration_blocks_set_home_until_aborted(hub, send_unpublished):
    send_unpublished("calibrate")
    with pytest.raises(FollowcamError, match="calibrated"):
        send_command(hub, "set-home")
    send_unpublished("pause")
    send_command(hub, "set-home")
    assert dequeue_commands(hub)[-1].do == "set-home"


@pytest.mark.parametrize(
    ("first_user", "second_user"),
    [({"right": 1}, {"right": -1}), ({"right": 1, "client": "a"}, {"right": 1, "client": "b"})],
)
def test_newer_held_nudge_wins_and_first_user_is_refused(hub, first_user, second_user):
    number = send_command(hub, "nudge", **first_user)
    assert send_command(hub, "nudge", after=number, **first_user) == number
    newer_number = send_command(hub, "nudge", after=number, **second_user)
    for fields in (first_user, first_user | {"right": 0}):
        with pytest.raises(FollowcamError, match="Someone else"):
            send_command(hub, "nudge", after=number, **fields)
    assert send_command(hub, "nudge", after=newer_number, **second_user) == newer_number
    assert dequeue_commands(hub)[-1].right == second_user["right"]


@pytest.mark.parametrize(
    "commands",
    [
        [{"do": "resume"}] * 2,
        [{"do": "nudge", "right": 0.1}] * 2,
        [{"do": do, "client": "a"} for do in ("pause", "nudge", "home", "resume")],
    ],
)
def test_one_user_need_not_wait_for_replies(hub, commands):
    number = send_command(hub, "pause")
    dequeue_commands(hub)
    for command in commands:
        send_command(hub, after=number, **command)
        assert [queued_command.do for queued_command in dequeue_commands(hub)] == [command["do"]]


def test_own_command_does_not_hide_another_users_pause(hub):
    number = send_command(hub, "pause", client="a")
    send_command(hub, "pause", client="b")
    send_command(hub, "home", client="a", after=number)
    with pytest.raises(FollowcamError, match="Someone else"):
        send_command(hub, "resume", client="a", after=number)


def test_delayed_command_is_refused_unless_it_is_a_pause(hub):
    publish_status(hub, clock_s=100)
    number = send_command(hub, "pause")
    for fields in ({"do": "resume", "after": number - 1}, {"do": "home", "clock_s": 75}):
        with pytest.raises(FollowcamError, match="not done"):
            send_command(hub, **fields)
    assert send_command(hub, "pause", after=number - 1, clock_s=75) == number + 1
    assert send_command(hub, "resume", after=number + 1, clock_s=99) == number + 2


def test_stalled_loop_does_not_make_a_command_stale(hub):
    publish_status(hub, clock_s=(clock_s := time.monotonic() - 10))
    send_command(hub, "home", clock_s=clock_s)
    assert hub.last_command.do == "home"


def test_auto_is_refused_until_there_is_a_class(hub):
    (path := Path("c.yaml")).write_text("framing: {}")
    hub.preferences = Preferences(partial(load_settings, path))
    hub.preferences.load_settings()
    with pytest.raises(FollowcamError, match="no class"):
        send_command(hub, "auto")
    publish_status(hub, label="dog")
    send_command(hub, "auto")
    publish_status(hub)
    hub.preferences.update_values({"target.class": "person"}, hub.labels)
    send_command(hub, "auto")


@contextlib.asynccontextmanager
async def serve_api(hub):
    with contextlib.closing(jpeg_cache.JpegCache(hub)) as cache:
        application = HttpApi(hub, cache, ConnectionLimiter(), "secret").build_application()
        async with TestClient(TestServer(application)) as client:
            yield client


def test_token_may_have_surrounding_spaces(hub):
    async def get_statuses():
        async with serve_api(hub) as client:
            tokens = "secret+", "+secret", "sec+ret", "+"
            return [(await client.get(f"/?token={token}")).status for token in tokens]

    assert asyncio.run(get_statuses()) == [200, 200, 401, 401]


@pytest.mark.parametrize(
    ("query", "duration_s", "expected_status"),
    [("&retain=1", 20, 200), ("", 4, 200), ("", 7, 400), ("&retain=1", 70, 400)],
)
def test_frame_stays_valid_while_a_box_is_drawn_on_it(
    hub, monkeypatch, query, duration_s, expected_status
):
    clock = SimpleNamespace(now_s=0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(jpeg_cache, "time", clock)

    async def draw_box():
        async with serve_api(hub) as client:
            for index in range(2 * duration_s + 1):
                clock.now_s = index / 2
                publish_status(hub, clock.now_s, frame_count=index + 1)
                await (await client.get(f"/api/snapshot.jpg?token=secret&reduced{query}")).read()
            body = {"box": [8, 8, 20, 20], "frame": 1}
            headers = {"Authorization": "Bearer secret"}
            return (await client.post("/api/follow", json=body, headers=headers)).status

    assert asyncio.run(draw_box()) == expected_status
    if expected_status == 200:
        times_s = [frame.time_s for frame in hub.dequeue_commands(0)[0][0].displayed_frames]
        assert (times_s[0], times_s[-1]) == (0, duration_s)
        assert max(np.diff(times_s)) <= duration_s / 2
