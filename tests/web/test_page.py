"""The page in Chromium, at portrait phone, landscape phone and laptop sizes.

If $FOLLOWCAM_SCREENSHOTS names a directory, screenshots are saved there.
"""

import contextlib
import math
import os
import re
import socket

import pytest
from playwright.sync_api import expect

from firmware_app.simulation.drawing import create_demo_world
from firmware_app.simulation.mechanics import MotorSpec
from firmware_app.simulation.rig import RigSpec
from firmware_app.web.api import MAX_VIEWERS
from testing.daemon_harness import TOKEN, wait_until
from testing.scenes import create_small_spec

pytestmark = pytest.mark.xdist_group("page")
SIZES = {"phone": (390, 844), "landscape": (740, 340), "laptop": (1366, 650)}
BUTTON_POSITIONS_JS = (
    "[...document.querySelectorAll('button')].map(b => b.getBoundingClientRect().y + scrollY)"
)
expect.set_options(timeout=60_000)


class PageDriver:
    """One browser tab with the page open."""

    def __init__(self, browser, rig, size, token=TOKEN):
        width, height = SIZES[size]
        self.size = size
        self.errors = []
        self.page = browser.new_page(viewport={"width": width, "height": height}, has_touch=True)
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.goto(f"http://127.0.0.1:{rig.web_port}/?token={token}")

    def get_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def open_tab(self, tab):
        self.page.get_by_role("tab", name=tab).click()

    def expect_text(self, selector, text):
        expect(self.page.locator(selector)).to_contain_text(text)

    def expect_visible_text(self, selector, text):
        """Assert that the element contains `text` and is in the viewport without scrolling."""
        self.expect_text(selector, text)
        expect(self.page.locator(selector)).to_be_in_viewport(ratio=0.95)

    def to_screen_point(self, canvas, x_fraction, y_fraction):
        """Convert fractions of the canvas's content to viewport coordinates."""
        (element := self.page.locator(canvas)).scroll_into_view_if_needed()
        box = element.bounding_box()
        width, height = element.evaluate("c => [c.width, c.height]")
        scale = min(box["width"] / width, box["height"] / height)
        return (
            box["x"] + box["width"] / 2 + (x_fraction - 0.5) * width * scale,
            box["y"] + box["height"] / 2 + (y_fraction - 0.5) * height * scale,
        )

    def drag_touches(self, *strokes):
        """Drag one touch point along each (start, end) pair, simultaneously."""
        cdp_session = self.page.context.new_cdp_session(self.page)
        for step in range(7):
            points = [
                {"x": x0 + (x1 - x0) * step / 6, "y": y0 + (y1 - y0) * step / 6, "id": finger}
                for finger, ((x0, y0), (x1, y1)) in enumerate(strokes)
            ]
            kind = "touchMove" if step else "touchStart"
            cdp_session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        cdp_session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    def save_screenshot(self, name):
        if directory := os.environ.get("FOLLOWCAM_SCREENSHOTS"):
            self.page.screenshot(path=f"{directory}/{name}-{self.size}.png")

    def close(self):
        assert self.errors == []
        self.page.close()


@pytest.fixture
def users_at_each_size(browser):
    def iter_users(rig, **options):
        for size in SIZES:
            yield (user := PageDriver(browser, rig, size, **options))
            user.close()

    return iter_users


def wait_for_frames(rig, frame_count):
    last_frame = rig.status["frame"] + frame_count
    rig.wait_until(lambda: rig.status["frame"] >= last_frame)


def create_static_rig(station, protocol="visca", **sections):
    spec = create_small_spec(protocol=protocol, silent=False, fps=10)
    return station(lambda _: (0, 0), spec, **sections).start().wait_for_state("tracking")


def test_camera_fault_is_visible_disables_controls_and_shifts_no_layout(
    station, users_at_each_size
):
    rig = create_static_rig(station)
    for user in users_at_each_size(rig):
        user.expect_text("#state", "Following")
        expect(user.get_button("wide")).to_be_enabled()
        positions = user.page.evaluate(BUTTON_POSITIONS_JS)
        rig.camera.mode = "down"
        user.expect_visible_text("#state", "No picture from the camera")
        user.expect_visible_text("#overlay", re.compile("Check (its cable|the address)"))
        expect(user.get_button("Home")).to_be_disabled()
        assert user.page.evaluate(BUTTON_POSITIONS_JS) == positions
        user.save_screenshot("unplugged")
        user.open_tab("Settings")
        expect(user.page.locator("output").first).to_have_text("")
        user.page.mouse.wheel(0, 2000)
        user.expect_visible_text("#pause", "Pause")
        rig.camera.mode = "live"


def test_scroll_pinch_and_right_click_select_nothing_and_selection_can_be_undone(
    station, users_at_each_size
):
    rig = create_static_rig(station)
    rig.send_command("pause")
    for user in users_at_each_size(rig):
        user.expect_visible_text("#state", "Paused")
        before = rig.status
        a, b, c, d = (
            user.to_screen_point("#live-image", fraction, fraction)
            for fraction in (0.1, 0.3, 0.6, 0.9)
        )
        user.page.mouse.click(*a, button="right")
        user.drag_touches((a, b), (d, c))
        user.drag_touches((d, (d[0], a[1])))
        wait_until(lambda: user.page.evaluate("pendingCommandCount") == 0)  # noqa: B023
        wait_for_frames(rig, 2)
        assert rig.status["order"] == before["order"]
        user.get_button("Draw a box").click()
        user.drag_touches(
            tuple(
                user.to_screen_point("#live-image", *fractions)
                for fractions in ((0.3, 0.3), (0.45, 0.5))
            )
        )
        rig.wait_until(lambda: rig.status["subject"] > before["subject"])  # noqa: B023
        user.expect_visible_text("#notice", "Following what is in your box")
        user.get_button("Undo").click()
        user.expect_text("#notice", "Back to how it was")
        rig.wait_until(lambda: "undid" in rig.status["reason"])
        status = rig.status
        assert (status["paused"], status["state"]) == (True, "tracking")
        assert status["box"][2:] == pytest.approx(before["box"][2:], rel=0.2)


def test_wrong_token_shows_login_form(station, users_at_each_size):
    rig = create_static_rig(station)
    assert f"page is at http://127.0.0.1:{rig.web_port}/" in rig.log
    for user in users_at_each_size(rig, token="old"):
        user.expect_visible_text("h1", "needs its token")
        user.expect_text("pre", "ctl url -c")
        user.save_screenshot("locked")
        user.page.get_by_label("Token").fill(TOKEN)
        user.get_button("Open").click()
        user.expect_text("#state", "Following")


def test_concurrent_operators_are_notified_and_latest_command_wins(
    station, browser, users_at_each_size
):
    rig = create_static_rig(station)
    other_user = PageDriver(browser, rig, "laptop")
    for user in users_at_each_size(rig):
        for each in (user, other_user):
            expect(each.get_button("Home")).to_be_enabled()
        user.get_button("Pause").dblclick()
        other_user.expect_text("#notice", "Someone else paused it")
        other_user.get_button("Pause").click()
        user.expect_text("#notice", "Someone else paused it")
        user.expect_visible_text("#state", "Paused")

        stalled = []
        user.page.route("**/resume", lambda route: stalled.append(route), times=1)  # noqa: B023
        user.get_button("Resume").click()
        with other_user.page.expect_response("**/pause"):
            other_user.get_button("Pause").click()
        stalled[0].continue_()
        user.expect_text("#notice", "Someone else has just sent `pause`")
        assert rig.status["paused"]

        user.get_button("Nudge right").hover()
        user.page.mouse.down()
        other_user.expect_text("#notice", "Someone else moved it")
        other_user.get_button("Home").click()
        user.expect_text("#notice", "home")
        user.page.mouse.up()
        rig.wait_until(lambda: rig.status["activity"] == "home" and not rig.is_moving)
        rig.wait_until(lambda: abs(rig.rig.mechanics.view_deg[0]) < 1.5 and not rig.is_moving)


def test_servo_gimbal_hides_zoom_nudges_by_fine_step_and_undoes_set_home(
    station, users_at_each_size
):
    rig = create_static_rig(station, "maestro")
    assert rig.send_command("nudge", zoom=1) == 400
    for user in users_at_each_size(rig):
        expect(user.get_button("Home")).to_be_enabled()
        expect(user.get_button("Zoom in")).to_have_count(0)
        before_deg = rig.rig.mechanics.view_deg[0]
        user.get_button("Nudge right").dispatch_event("click")
        rig.wait_until(lambda: rig.rig.mechanics.view_deg[0] - before_deg > 0.3)  # noqa: B023
        rig.wait_until(lambda: rig.status["activity"] != "nudge")
        wait_for_frames(rig, 3)
        assert 0.3 < rig.rig.mechanics.view_deg[0] - before_deg < 2
        user.open_tab("Room")
        user.get_button("Make this view home").click()
        user.expect_visible_text("#notice", "This view is now home")
        rig.wait_until(lambda: rig.get("/api/room")["presets"]["home"]["pan_deg"] > 0.2)
        user.get_button("Undo").click()
        rig.wait_until(lambda: rig.get("/api/room")["presets"]["home"]["pan_deg"] == 0)


def test_viewer_over_limit_sees_error_and_can_pause(station, users_at_each_size):
    rig = create_static_rig(station)
    with contextlib.ExitStack() as viewers:
        for _ in range(MAX_VIEWERS):
            viewer = viewers.enter_context(socket.create_connection(("127.0.0.1", rig.web_port)))
            viewer.sendall(
                f"GET /api/stream.mjpg?token={TOKEN} HTTP/1.1\r\nHost: x\r\n\r\n".encode()
            )
            viewer.recv(1)
        for user in users_at_each_size(rig):
            user.expect_visible_text("#overlay", "8 others are watching")
            user.page.touchscreen.tap(*user.to_screen_point("#live-image", 0.2, 0.2))
            user.get_button("Pause").click()
            user.expect_visible_text("#state", "Paused")
            assert rig.status["subject"] == 1
            rig.send_command("resume")


def test_calibration_shows_progress_and_result(station, browser, users_at_each_size):
    rig = station(lambda _: (0, 0), create_small_spec(protocol="maestro", silent=False))
    for user in users_at_each_size(rig.start().wait_for_state("tracking")):
        user.open_tab("Settings")
        user.get_button("Calibrate").click()
        user.expect_visible_text("#state", "Calibrating")
        expect(user.page.locator("#progress")).not_to_have_attribute("value", "0")
        user.save_screenshot("calibrating")
        user.get_button("Stop").click()
        user.expect_visible_text("#notice", "Calibration was stopped")
        assert rig.status["faults"] == {}
    user = PageDriver(browser, rig, "phone")
    user.open_tab("Settings")
    for is_jammed, expected_text in ((False, "done and saved"), (True, "Calibration failed.")):
        rig.rig.mechanics.jammed = is_jammed
        user.get_button("Calibrate").click()
        rig.wait_for_state("calibrating").wait_until(lambda: rig.status["state"] != "calibrating")
        user.expect_visible_text("#notice", expected_text)


def test_selection_presets_zones_settings_and_visits_end_to_end(
    station, model, users_at_each_size, browser
):
    world = create_demo_world()
    for figure, pan_deg in zip(world.figures, (6, -14, 90), strict=True):
        figure.path = lambda _, pan_deg=pan_deg: (pan_deg, -6)
    digital = {"gimbal": {"protocol": "digital"}, "framing": {}, "target": {"class": "person"}}
    rig = station(spec=RigSpec(size_px=(960, 540), fps=10), world=world, **digital)
    for user in users_at_each_size(rig.start().wait_for_state("tracking")):
        page = user.page
        user.expect_visible_text("#state-detail", "Chosen automatically")
        wait_until(lambda: len(page.evaluate("displayedStatus.everyone ?? []")) == 2)  # noqa: B023
        page.touchscreen.tap(*user.to_screen_point("#live-image", 0.95, 0.1))
        user.expect_text("#notice", "Nobody is there")
        page.touchscreen.tap(*user.to_screen_point("#live-image", 0.29, 0.65))
        user.expect_visible_text("#state-detail", "chosen by hand")
        assert rig.status["box"][0] < 320
        user.get_button("Close").first.click()
        rig.wait_until(lambda: rig.status["zoom"] > 1.5)
        page.get_by_label("Name of the preset").fill(f"Lectern {user.size}")
        user.get_button("Save preset").click()
        expect(user.get_button(f"lectern {user.size}")).to_be_visible()
        page.mouse.wheel(0, -2000)
        user.save_screenshot("steering")

        user.open_tab("Room")
        wait_until(lambda: page.evaluate("pixelToPose"))  # noqa: B023
        user.get_button("Draw zone").click()
        user.drag_touches(
            tuple(
                user.to_screen_point("#panorama", *fractions)
                for fractions in ((0.1, 0.3), (0.5, 0.9))
            )
        )
        user.expect_text("#zone-map-list", "stage: pick new subjects only here")
        assert rig.get("/api/room")["zones"]["stage"]["pan_deg"] == pytest.approx([-24.8, 0], abs=1)
        user.save_screenshot("room")
        user.get_button("Delete stage").click()
        user.open_tab("Steer")
        user.get_button("Any size").click()
        user.get_button("Automatic").click()

    user = PageDriver(browser, rig, "phone")
    user.open_tab("Settings")
    user.page.get_by_label("Follow").first.fill("persno")
    user.page.keyboard.press("Tab")
    user.expect_text("#notice", "Did you mean person")
    user.page.get_by_label("Record").select_option("Each visit")
    rig.wait_until(lambda: rig.get("/api/visits")["visits"][0]["clip"])
    wait_for_frames(rig, 20)
    rig.process.terminate()
    rig.process.wait()
    user.expect_visible_text("#state", "No connection")
    assert (
        rig.start().wait_for_state("tracking").get("/api/settings")["settings"]["record.video"]
        == "following"
    )
    user.open_tab("Visits")
    expect(user.get_button("Delete").first).to_be_visible()
    user.save_screenshot("visits")
    user.get_button("Play").last.click()
    wait_until(lambda: user.page.evaluate("document.querySelector('video').currentTime") > 0.3)
    user.save_screenshot("clip")


def test_panorama_tap_points_inverted_gimbal_and_limit_is_reported(station, browser):
    spec = create_small_spec(
        protocol="maestro", silent=False, motor_spec=MotorSpec(signs=(-1, 1), servo_gain=1)
    )
    rig = station(lambda t: (min(12 * t, 60), 0), spec)
    rig.settings["gimbal"]["invert_pan"] = True
    rig.write_config()
    user = PageDriver(browser, rig.start().wait_for_state("tracking"), "laptop")
    user.expect_visible_text("#state-detail", "It can pan no further")
    user.open_tab("Room")
    to_pose = wait_until(lambda: user.page.evaluate("pixelToPose"))
    width, height = user.page.evaluate("[panorama.width, panorama.height]")
    assert abs(to_pose[0][0]) * width > 130
    user.save_screenshot("panorama")
    x, y = user.page.evaluate("toPanoramaPoint(10, 5)")
    user.page.mouse.click(*user.to_screen_point("#panorama", x / width, y / height))
    rig.wait_until(lambda: math.dist(rig.rig.mechanics.view_deg, (-10, 5)) < 1.5)
    assert x / width < 0.4  # the target is to the left
