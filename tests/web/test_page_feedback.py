"""What the page reports to its user. All tests share one daemon with a digital head."""

import contextlib
import re

import pytest
from playwright.sync_api import expect, sync_playwright

from firmware_app.simulation.drawing import create_demo_world
from firmware_app.simulation.rig import RigSpec
from testing.daemon_harness import DaemonHarness, wait_until
from tests.web.test_page import PageDriver

pytestmark = pytest.mark.xdist_group("page")
VISIT_NAMES = [f"{number:08d}-20270102T1015{number:02d}Z" for number in range(1, 21)]
LONG_FAULT = "The processor is overloaded, so that frames are late and the head moves slowly. " * 3


@pytest.fixture(scope="module")
def rig(_built, tmp_path_factory):
    world = create_demo_world()
    for figure, pan_deg in zip(world.figures, (6, 90, 120), strict=True):
        figure.path = lambda _, pan_deg=pan_deg: (pan_deg, -6)
    directory = tmp_path_factory.mktemp("page")
    (recordings := directory / "state/recordings").mkdir(parents=True)
    for name in VISIT_NAMES:
        record = '{"class": "cat", "start": "2027-01-02T10:15:00Z", "seconds": 3}'
        (recordings / f"followcam-{name}.json").write_text(record)
        (recordings / f"followcam-{name}.mp4").write_text(name)
    sections = {"gimbal": {"protocol": "digital"}, "framing": {}, "target": {"class": "person"}}
    spec = RigSpec(size_px=(960, 540), fps=10)
    station = DaemonHarness(directory, spec=spec, world=world, record={"segment_s": 2}, **sections)
    with contextlib.closing(station):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FOLLOWCAM_MODELS", str(_built))
            station.start()
        yield station


@pytest.fixture(scope="module")
def shared_browser(program):
    with sync_playwright() as playwright:
        arguments = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=program("chromium"), args=arguments)


@pytest.fixture
def open_page(rig, shared_browser):
    with contextlib.ExitStack() as stack:

        def open_page(size="phone"):
            user = PageDriver(shared_browser, rig, size)
            stack.callback(user.close)
            user.page.on("dialog", lambda dialog: dialog.accept())
            user.expect_text("#state", "Following")
            return user

        rig.camera.mode = "live"
        rig.wait_for_state("tracking").send_command("resume")
        yield open_page


def test_archive_list_tracks_the_daemon(rig, open_page):
    user = open_page()
    rows = user.page.locator("#visits li", has_text="cat")
    user.open_tab("Visits")
    expect(rows).to_have_count(11)  # and the current visit
    user.get_button("Earlier visits").evaluate("button => { button.click(); button.click(); }")
    expect(rows).to_have_count(len(VISIT_NAMES))
    rig.request("DELETE", f"/api/visits/{VISIT_NAMES[0]}")
    expect(rows).to_have_count(len(VISIT_NAMES) - 1)
    user.save_screenshot("visit-list")
    with user.page.expect_download() as download:
        rows.last.get_by_text("Save").click()
    assert download.value.path().read_text() == VISIT_NAMES[1]

    stale_button = rows.last.get_by_text("Save").element_handle()
    rig.request("DELETE", f"/api/visits/{VISIT_NAMES[1]}")
    stale_button.evaluate("button => button.click()")
    user.expect_text("#notice", "no such visit")
    rig.send_command("settings", **{"record.video": "following"})  # which starts a new visit
    user.expect_text("#visits", re.compile(r"person, here now.*person, \d+ s", re.DOTALL))


def test_shot_button_explains_why_the_shot_is_unchanged(rig, open_page):
    user = open_page()
    user.get_button("Close").first.click()
    user.expect_text("#steer", "enlargement limit")
    user.save_screenshot("enlargement")
    user.get_button("wide").click()
    user.expect_text("#state", "Paused")
    user.get_button("Any size").click()
    user.expect_text("#notice", "Saved. It is paused. The shot applies when you press Resume")


def test_profile_change_reports_resets_and_can_be_undone(rig, open_page):
    user = open_page()
    rig.send_command("settings", **{"framing.shot": "full", "framing.tightness": 0.2})
    previous = rig.get("/api/settings")["settings"]
    user.open_tab("Settings")
    user.page.get_by_label("Used for").select_option("visitor")
    user.expect_text(
        "#notice", re.compile("Follow to cat, dog, bird.*Shot to Any size.*tight to 70%")
    )
    user.expect_text("#settings", "For people too, add person")
    user.save_screenshot("profile")
    user.get_button("Undo").dispatch_event("click")
    rig.wait_until(lambda: rig.get("/api/settings")["settings"] == previous)


def test_overridden_built_in_presets_are_listed_and_can_be_reset(rig, open_page):
    user = open_page()
    default = rig.get("/api/room")["presets"]
    for name, message in (("Home", "now home"), ("wide", "now the wide preset")):
        user.page.get_by_label("Name of the preset").fill(name)
        user.get_button("Save preset").click()
        user.expect_text("#notice", message)
        expect(user.page.get_by_label("Name of the preset")).to_have_value("")
    user.open_tab("Room")
    user.expect_text("#zone-map-list", "wide")
    user.save_screenshot("built-in-preset")
    assert rig.get("/api/room")["presets"] != default
    for name in ("home", "wide"):
        user.get_button(f"Reset {name}").click()
    rig.wait_until(lambda: rig.get("/api/room")["presets"] == default)


def test_segments_can_be_listed_played_and_deleted(rig, open_page):
    user = open_page("laptop")
    rig.send_command("settings", **{"record.video": "always"})
    user.open_tab("Visits")
    user.get_button("All the time").click()
    rig.wait_until(lambda: len(rig.get("/api/recordings")["recordings"]) > 1)
    rig.send_command("settings", **{"record.video": "off"})
    oldest = rig.get("/api/recordings")["recordings"][-1]
    user.expect_text("#visits ul", "MB")
    user.save_screenshot("recordings")
    user.get_button("Play").last.click()
    wait_until(lambda: user.page.evaluate("document.querySelector('video').currentTime") > 0)
    user.page.keyboard.press("Escape")
    user.get_button("Delete").last.click()
    rig.wait_until(lambda: rig.request("GET", oldest["video"])[0] == 404)


def test_page_identifies_its_commands_and_retains_a_frozen_frame(rig, open_page):
    user = open_page()
    delayed = []
    user.page.route("**/api/{pause,resume}", lambda route: delayed.append(route))
    user.page.evaluate("sendCommand('pause'); sendCommand('resume'); 0")
    wait_until(lambda: user.page.evaluate("1") and len(delayed) == 2)
    for route in delayed:
        fields = route.request.post_data_json | {"clock_s": None}
        assert rig.send_command(route.request.url.rpartition("/")[2], **fields) == 200
        route.abort()
    user.page.mouse.move(*user.to_screen_point("#live-image", 0.2, 0.2))
    user.page.mouse.down()
    with user.page.expect_request("**/snapshot.jpg?*retain=*") as request:
        user.page.mouse.move(*user.to_screen_point("#live-image", 0.4, 0.6))
    assert request.value.url.endswith(f"retain={user.page.evaluate('displayedStatus.frame')}")


def test_long_fault_is_shown_whole_and_lost_camera_dims_the_inset(rig, open_page):
    user = open_page()
    metrics = user.page.evaluate(
        """(fault) => {
          displayedStatus = { ...displayedStatus, faults: { processor: fault } };
          showStatus();
          const element = getElement("notice-text");
          return [element.textContent, element.scrollHeight - element.clientHeight];
        }""",
        LONG_FAULT,
    )
    assert metrics == [LONG_FAULT, 0]
    rig.camera.mode = "down"
    user.expect_text("#state", "No picture")
    expect(user.page.locator("#shot-frame")).to_have_css("opacity", "0.25")
    user.page.evaluate("(fault) => notify(fault, { kind: 'error' })", LONG_FAULT)
    user.save_screenshot("long-fault")
