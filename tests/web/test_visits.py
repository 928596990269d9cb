"""Visits over HTTP, MQTT and the webhook, against a running daemon."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from firmware_app.images import from_jpeg
from testing.daemon_harness import wait_until
from testing.scenes import BLUE, draw_frame, draw_sprite, get_walking_box
from testing.streaming import iter_ticks

pytestmark = pytest.mark.xdist_group("real clock")


@pytest.fixture
def webhook():
    posted = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/", posted
        server.shutdown()


def test_two_subjects_8_s_apart_produce_two_visits_two_clips_and_four_events(
    station, broker, webhook
):
    visible_sprites = []
    rig = station(
        images=lambda: (draw_frame(*visible_sprites) for _ in iter_ticks(1 / 20)),
        gimbal=None,
        target=None,
        record={"video": "following"},
        mqtt={"host": "127.0.0.1", "port": broker.start().port},
        visits={"webhook": webhook[0]},
    )
    rig.start().wait_for_state("waiting")
    for sprite, wait_s in ((draw_sprite(), 8), (draw_sprite(BLUE), 0)):
        visible_sprites.append((sprite, get_walking_box(0)))
        time.sleep(0.3)
        rig.send_command("follow", box=get_walking_box(0))
        time.sleep(2)
        visible_sprites.clear()
        time.sleep(wait_s)
    second, first = rig.get("/api/visits")["visits"]
    assert (second["end"], first["seconds"]) == (None, pytest.approx(2, abs=0.7))
    assert rig.request("DELETE", f"/api/visits/{second['id']}")[0] == 409
    assert from_jpeg(rig.request("GET", first["picture"])[1]).size
    assert rig.request("GET", first["clip"], headers={})[0] == 401
    status, content, _ = rig.request(
        "GET", first["clip"], headers=rig.auth_headers | {"Range": "bytes=4-7"}
    )
    assert (status, content) == (206, b"ftyp")
    assert (
        "attachment" in rig.request("GET", f"{second['clip']}?download")[2]["Content-Disposition"]
    )

    page = rig.get("/api/visits?limit=1")
    assert rig.get(f"/api/visits?before={page['next']}") == {"visits": [first], "next": None}
    assert rig.request("GET", "/api/visits?limit=0")[0] == 400
    assert rig.request("DELETE", f"/api/visits/{first['id']}")[0] == 200
    assert rig.request("GET", first["clip"])[0] == 404

    rig.process.terminate()
    expected = [(visit["id"], event) for visit in (first, second) for event in ("start", "end")]
    wait_until(lambda: len(webhook[1]) == len(broker.get_payloads("camera/visit")) == 4)
    for messages in (webhook[1], map(json.loads, broker.get_payloads("camera/visit"))):
        assert [(each["id"], each["event_type"]) for each in messages] == expected
    assert from_jpeg(broker.get_payloads("visit/picture")[-1]).size
    assert broker.get_payloads("image/followcam_camera/visitor/config")
