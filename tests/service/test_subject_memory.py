"""The remembered subject and target.identity: on a fake clock, and then in one real daemon."""

import json
import os
import signal
from pathlib import Path

import pytest
from playwright.sync_api import expect

from firmware_app.camera.files import Frame
from firmware_app.camera.raw_image import RawImage
from firmware_app.errors import FollowcamError
from firmware_app.framing.commands import QueuedCommand, parse_command
from firmware_app.geometry import Box
from firmware_app.images import to_jpeg
from firmware_app.pipeline import Inputs
from firmware_app.service.disk_writer import DiskWriter
from firmware_app.service.pipeline_builder import PipelineBuilder
from firmware_app.service.run_log import InheritedState, encode_frame, encode_header
from firmware_app.service.runtime_state import RuntimeState
from firmware_app.settings import Settings, load_settings
from firmware_app.storage.identity_file import load_identity
from firmware_app.storage.identity_store import SubjectFile
from firmware_app.web.state_hub import StateHub
from testing.daemon_harness import TOKEN
from testing.scenes import BLUE, create_small_spec, draw_frame, draw_sprite

SAMPLE = Path(__file__).parents[1] / "storage/samples/identity-1.json"
BOX = Box(60, 130, 40, 100)
FRAME = draw_frame((draw_sprite(BLUE), BOX))
EMPTY_FRAME = draw_frame()


class FakeDaemon:
    """The frame loop's use of `SubjectMemory`, with synchronous writes."""

    def __init__(self, **sections):
        self.runtime = RuntimeState(StateHub())
        self.memory = self.runtime.subject_memory
        self.file = SubjectFile(Settings().state_dir)
        self.time_s = 0.0
        self.write_times_s = []
        self.memory.connect_file(self.write_subject, self.file.read())
        self.load_settings(**sections)

    def write_subject(self, subject):
        self.write_times_s.append(self.time_s)
        self.file.write(subject)

    def load_settings(self, **sections):
        settings = Settings(**sections)
        builder = PipelineBuilder(settings, self.runtime, None, DiskWriter(settings, None))
        self.pipeline = builder.build_pipeline(RawImage((FRAME,)))
        return self

    def step(self, image=FRAME, step_s=0.1, identity=None, **fields):
        """Process one frame, with the command in `fields` if any, and return the state."""
        self.time_s += step_s
        commands = (QueuedCommand(parse_command(fields), identity=identity),) if fields else ()
        inputs = Inputs(Frame(image, self.time_s), self.time_s, commands=commands)
        decision = self.pipeline.step(inputs)
        self.pipeline.update_deferred(self.time_s)
        self.memory.observe_frame(self.pipeline.target_manager, commands, self.time_s)
        self.log_record = encode_frame(to_jpeg(image), None, inputs, decision)
        return decision.tracking.state


def test_selection_outlasts_a_new_camera_and_restarts_until_it_is_released():
    daemon = FakeDaemon()
    daemon.step(do="follow", box=BOX)
    daemon.load_settings(camera={"hfov_deg": 50})
    assert (daemon.step(EMPTY_FRAME), daemon.memory.awaited) == ("acquiring", "remembered")
    daemon = FakeDaemon()
    assert (daemon.step(EMPTY_FRAME), daemon.memory.awaited) == ("acquiring", "remembered")
    assert daemon.write_times_s == []
    daemon.step(EMPTY_FRAME, do="auto")
    assert (daemon.memory.awaited, daemon.file.read()) == (None, None)
    daemon.step(EMPTY_FRAME, do="undo")
    assert daemon.file.read().identity
    assert "tracking" in [daemon.step() for _ in range(40)]
    assert daemon.memory.awaited is None


def test_undo_and_new_target_settings_delete_the_subject():
    daemon = FakeDaemon()
    daemon.step(do="follow", box=BOX)
    daemon.step(do="undo")
    assert daemon.file.read() is None
    daemon.step(do="follow-identity", identity=load_identity(SAMPLE))
    assert daemon.file.read().identity.label == "person"
    daemon = FakeDaemon(target={"box": BOX})
    assert (daemon.step(), daemon.file.read()) == ("tracking", None)


def test_writes_back_off_to_one_in_ten_minutes():
    daemon = FakeDaemon()
    daemon.step(do="follow", box=BOX)
    for index in range(1, 3600):
        daemon.time_s = index
        daemon.memory.observe_frame(daemon.pipeline.target_manager, (), index)
    assert daemon.write_times_s == [0.1, 4, 13, 40, 121, 364, 964, 1564, 2164, 2764, 3364]


def test_auto_returns_to_the_configured_identity_which_is_not_logged():
    daemon = FakeDaemon(target={"identity": SAMPLE})
    daemon.step(do="follow", box=BOX)
    daemon = FakeDaemon(target={"identity": SAMPLE})
    assert (daemon.step(EMPTY_FRAME), daemon.memory.awaited) == ("acquiring", "remembered")
    assert daemon.step(EMPTY_FRAME, do="auto") == "acquiring"
    assert (daemon.memory.awaited, daemon.file.read()) == ("configured", None)
    header = encode_header(daemon.pipeline.config, InheritedState())
    assert (b"identity" in header, len(header) < 2000) == (False, True)


@pytest.mark.parametrize("is_in_header", [False, True])
def test_replay_of_a_run_with_an_identity_says_that_it_is_not_exact(followcam, is_in_header):
    daemon = FakeDaemon()
    command = {} if is_in_header else {"do": "follow-identity", "identity": load_identity(SAMPLE)}
    daemon.step(**command)
    header = encode_header(daemon.pipeline.config, InheritedState(has_identity=is_in_header))
    Path("a.run").write_bytes(header + daemon.log_record)
    assert "replay is not exact" in followcam("replay", "a.run").output


def test_identity_setting_is_relative_to_the_file_and_its_errors_omit_the_path(tmp_path):
    (path := tmp_path / "etc/camera.yaml").parent.mkdir()
    path.write_text("target: {identity: anna.json}")
    identity_path = load_settings(path).target.identity
    assert identity_path == tmp_path / "etc/anna.json"
    with pytest.raises(FollowcamError, match=r"^Cannot read target\.identity: No such file"):
        FakeDaemon(target={"identity": identity_path})
    with pytest.raises(FollowcamError, match="`paper` cannot follow an identity"):
        FakeDaemon(target={"identity": SAMPLE}, tracker={"preset": "paper"})


def test_page_saves_and_follows_an_identity_whose_name_stays_private(
    station, broker, browser, followcam, tmp_path
):
    name = "<b>Zelda"
    mqtt = {"host": "127.0.0.1", "port": broker.start().port, "name": "a"}
    sections = {"gimbal": None, "mqtt": mqtt, "record": {"run_log": True}}
    daemon = station(lambda _: (0, 0), create_small_spec(fps=8.0), **sections)
    daemon.start().wait_for_state("tracking")
    page = browser.new_page(viewport={"width": 390, "height": 844})
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(f"http://127.0.0.1:{daemon.web_port}/?token={TOKEN}")
    page.get_by_role("tab", name="People").click()
    page.get_by_label("Name of the subject").fill(name)
    page.get_by_role("button", name="Save subject").click()
    expect(page.locator("#identity-list span")).to_have_text(name, timeout=60_000)
    assert followcam("ctl", "identities", "-c", daemon.config).output == f"{name}\n"
    assert daemon.send_command("save-identity", name="../operator") == 400

    daemon.rig.scene.figures[0].path = lambda _: (80, 0)
    daemon.wait_until(lambda: daemon.status["state"] != "tracking")
    page.get_by_role("button", name="Follow", exact=True).click()
    broker.wait_for_message("state", "follow-identity")
    broker.client.publish("followcam/a/command", f"follow-identity {name[3:]}")
    broker.wait_for_message("event", "only over HTTP")
    daemon.wait_until((subject_path := tmp_path / "state/subject.json").exists)
    daemon.settings["target"]["identity"] = f"{name}.json"
    daemon.settings["target"]["box"], box = None, daemon.settings["target"]["box"]
    daemon.write_config()
    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_until(lambda: "old settings are kept. Cannot read target.identity" in daemon.log)
    outputs = [daemon.request("GET", path)[1] for path in ("/metrics", "/api/status")]
    daemon.process.terminate()
    daemon.process.wait()

    daemon.settings |= {"target": {"box": box}, "record": {}}
    daemon.write_config()
    daemon.start().wait_for_state("acquiring")
    expect(page.locator("#state")).to_contain_text("the remembered subject", timeout=60_000)
    expect(page.locator("#notice-text")).to_contain_text("press Automatic", timeout=60_000)
    if directory := os.environ.get("FOLLOWCAM_SCREENSHOTS"):
        page.screenshot(path=f"{directory}/identities.png")
    picture = json.loads(subject_path.read_text())["image"][100:140]
    page.get_by_role("button", name="Automatic").click()
    page.get_by_role("button", name="Delete").click()
    daemon.wait_until(lambda: not (subject_path.exists() or any(tmp_path.glob("*/identities/*"))))

    (run_log,) = tmp_path.glob("state/recordings/*.run")
    outputs += [daemon.log.encode(), run_log.read_bytes(), *broker.get_payloads("")]
    # The test's own MQTT command is the only occurrence.
    leaks = [each for each in outputs if b"zelda" in each.lower() or picture.encode() in each]
    assert leaks == [b"follow-identity Zelda"]
