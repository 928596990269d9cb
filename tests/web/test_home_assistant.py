"""The occupancy sensor and the camera, through a real broker."""

import json

import pytest

from firmware_app.camera.files import Frame
from firmware_app.camera.live import Capture
from firmware_app.images import from_jpeg
from firmware_app.status import Status
from firmware_app.web.mqtt import MqttBridge
from firmware_app.web.settings import MqttSettings
from firmware_app.web.state_hub import StateHub, StatusUpdate, VisitEvent
from testing.daemon_harness import wait_until
from testing.scenes import draw_frame

UPDATE = StatusUpdate(Status("acquiring"), Capture(None, Frame(draw_frame(), 0.0)))


@pytest.fixture
def start_bridge(broker, closing):
    def start(hub, **options):
        settings = MqttSettings(host="127.0.0.1", port=broker.start().port, **options)
        closing(MqttBridge(settings, hub)).start()

    return start


def read_config(broker, kind, entity):
    topic = f"homeassistant/{kind}/followcam_camera/{entity}/config"
    broker.wait_for_message(topic, "unique_id")
    return json.loads(broker.get_payloads(topic)[-1])


def test_occupancy_follows_visits_and_default_camera_shows_only_visits(broker, start_bridge):
    def wait_for_occupancy(expected):
        def has_arrived():
            hub.publish_status(UPDATE)
            return broker.get_payloads(sensor["state_topic"])[-1:] == [expected]

        wait_until(has_arrived)

    hub = StateHub()
    hub.publish_visit(VisitEvent("start", {}, b"first"))  # before the bridge, as in a reload
    start_bridge(hub)
    sensor = read_config(broker, "binary_sensor", "occupancy")
    assert sensor["device_class"] == "occupancy"
    wait_for_occupancy(b"ON")
    hub.publish_visit(VisitEvent("end", {}, b"best"))
    wait_for_occupancy(b"OFF")
    assert broker.get_payloads(read_config(broker, "camera", "camera")["topic"]) == [b"best"]
    assert not broker.get_payloads("snapshot")


def test_snapshot_interval_makes_the_camera_live(broker, start_bridge):
    hub = StateHub()
    hub.publish_status(UPDATE)
    start_bridge(hub, snapshot_every_s=0.5)
    topic = read_config(broker, "camera", "camera")["topic"]
    wait_until(lambda: broker.get_payloads(topic))
    assert from_jpeg(broker.get_payloads(topic)[0]).shape == draw_frame().shape
