"""State, events and commands over MQTT, with Home Assistant discovery."""

import json
import math
import threading
import time
from importlib.util import find_spec
from typing import Any

from firmware_app.camera.settings import extract_host
from firmware_app.errors import FollowcamError
from firmware_app.framing.commands import QueuedCommand, parse_command
from firmware_app.images import to_jpeg
from firmware_app.web.settings import MqttSettings
from firmware_app.web.state_hub import StateHub, StatusUpdate, VisitEvent

_STATE_INTERVAL_S = 2.0
_RECONNECT_DELAY_S = 1.0
_MAX_COMMAND_BYTES = 4096
_MAX_QUEUED_MESSAGES = 100
_MAX_PACKET_BYTES = 1 << 16  # enforced by the broker, as paho would buffer any size


def build_discovery_configs(settings: MqttSettings) -> dict[str, dict[str, Any]]:
    """Return Home Assistant's discovery payload for each entity, by topic."""
    name = settings.name
    base = f"followcam/{name}"
    camera_subtopic = "snapshot" if settings.snapshot_every_s else "visit/picture"
    node = f"followcam_{name.replace('.', '_')}"
    state_fields = {"state_topic": f"{base}/state"}
    command_fields = {"command_topic": f"{base}/command"}
    switch_fields = {"payload_on": "resume", "payload_off": "pause"}
    entities: dict[tuple[str, str], dict[str, Any]] = {
        ("sensor", "state"): {**state_fields, "value_template": "{{ value_json.state }}"},
        ("binary_sensor", "problem"): {
            **state_fields,
            "device_class": "problem",
            "value_template": "{{ 'ON' if value_json.faults else 'OFF' }}",
        },
        ("binary_sensor", "occupancy"): {
            "state_topic": f"{base}/occupancy",
            "device_class": "occupancy",
        },
        ("switch", "following"): {
            **state_fields,
            **command_fields,
            **switch_fields,
            "value_template": "{{ 'pause' if value_json.paused else 'resume' }}",
        },
        ("button", "home"): {**command_fields, "payload_press": "home"},
        ("button", "auto"): {**command_fields, "payload_press": "auto"},
        ("event", "visit"): {"state_topic": f"{base}/visit", "event_types": ["start", "end"]},
        ("image", "visitor"): {"image_topic": f"{base}/visit/picture"},
        ("camera", "camera"): {"topic": f"{base}/{camera_subtopic}"},
    }
    common_fields = {
        "availability_topic": f"{base}/availability",
        "device": {"identifiers": [node], "name": f"followcam {name}"},
    }
    return {
        f"homeassistant/{kind}/{node}/{entity}/config": {
            "name": entity.title(),
            "unique_id": f"{node}_{entity}",
            **common_fields,
            **fields,
        }
        for (kind, entity), fields in entities.items()
    }


class MqttBridge:
    """Publishes the hub's status and visits to a broker, and submits the commands it receives."""

    def __init__(self, settings: MqttSettings, hub: StateHub) -> None:
        if not find_spec("paho"):
            raise FollowcamError("MQTT needs followcam's `mqtt` extra. Install it.")
        self._settings = settings
        self._hub = hub
        self._base_topic = f"followcam/{settings.name}"
        self._client: Any = None
        self._is_version_5 = True
        self._is_negotiating_version = True
        self._closed = threading.Event()
        self._published_summary: dict[str, Any] = {}
        self._published_s = -math.inf
        self._published_zone_map: object = None
        self._published_occupancy: bool | None = None
        self._fault: str | None = None

    @property
    def faults(self) -> dict[str, str | None]:
        return {"MQTT link": self._fault}

    @property
    def _is_writable(self) -> bool:
        """False with a stalled broker, for which the outgoing queue would grow without bound."""
        return bool(self._client.is_connected() and not self._client.want_write())

    def _connect_client(self) -> None:
        """Connect. MQTT 5 is tried first: only it limits packet size and preserves `retain`."""
        from paho.mqtt import client, enums
        from paho.mqtt.packettypes import PacketTypes
        from paho.mqtt.properties import Properties

        settings = self._settings
        version = client.MQTTv5 if self._is_version_5 else client.MQTTv311
        mqtt_client = client.Client(enums.CallbackAPIVersion.VERSION2, protocol=version)
        self._client = mqtt_client
        mqtt_client.username_pw_set(settings.username, settings.password)
        if settings.tls:
            mqtt_client.tls_set()
        mqtt_client.will_set(f"{self._base_topic}/availability", "offline", retain=True)
        mqtt_client.max_queued_messages_set(_MAX_QUEUED_MESSAGES)
        mqtt_client.reconnect_delay_set(1, 15)
        mqtt_client.on_connect = self._on_connect
        mqtt_client.on_message = self._on_message
        mqtt_client.on_connect_fail = self._on_connect_fail
        mqtt_client.on_disconnect = self._on_disconnect
        limits = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        limits.MaximumPacketSize = _MAX_PACKET_BYTES
        properties = limits if self._is_version_5 else None
        mqtt_client.connect_async(settings.host, settings.port, keepalive=20, properties=properties)
        mqtt_client.loop_start()

    def _on_disconnect(self, client: Any, *_: Any) -> None:
        """Try the other protocol version until one is accepted: a broker may just disconnect."""
        self._on_connect_fail()
        if self._is_negotiating_version and client is self._client:
            client.loop_stop()
            time.sleep(_RECONNECT_DELAY_S)
            self._is_version_5 = not self._is_version_5
            if not self._closed.is_set():
                self._connect_client()

    def start(self) -> None:
        self._connect_client()
        self._hub.status_updates.add_listener(self._publish_status)
        self._hub.visit_events.add_listener(self._publish_visit)
        if self._settings.snapshot_every_s:
            threading.Thread(target=self._publish_snapshots, name="snapshot", daemon=True).start()

    def close(self) -> None:
        self._hub.status_updates.remove_listener(self._publish_status)
        self._hub.visit_events.remove_listener(self._publish_visit)
        self._closed.set()
        self._is_negotiating_version = False
        if self._client:
            self._publish_message("availability", "offline", retain=True)
            self._client.disconnect()

    def _on_connect(self, client: Any, _data: Any, _flags: Any, reason: Any, *_: Any) -> None:
        from paho.mqtt.subscribeoptions import SubscribeOptions

        self._is_negotiating_version = reason == "Unsupported protocol version"
        if self._is_negotiating_version:
            return
        if reason.is_failure:
            self._fault = (
                f"The MQTT broker refused the connection: {reason}. "
                "Check mqtt.username and mqtt.password."
            )
            return
        self._fault = None
        self._published_s = -math.inf
        self._published_zone_map = self._published_occupancy = None
        options = SubscribeOptions(retainAsPublished=True) if self._is_version_5 else None
        client.subscribe(f"{self._base_topic}/command", options=options)
        client.publish(f"{self._base_topic}/availability", "online", retain=True)
        if self._settings.home_assistant:
            for topic, entity in build_discovery_configs(self._settings).items():
                client.publish(topic, json.dumps(entity), retain=True)

    def _on_connect_fail(self, *_: Any) -> None:
        host = self._settings.host  # may be a URL that contains a password
        address = f"{extract_host(host) if '@' in host else host}:{self._settings.port}"
        self._fault = (
            self._fault
            or f"Cannot reach the MQTT broker at {address}. Check mqtt.host and mqtt.port."
        )

    def _on_message(self, _client: Any, _data: Any, message: Any) -> None:
        text = message.payload.decode(errors="replace").strip()
        try:
            if message.retain:
                raise FollowcamError(
                    "A retained command is never executed. Publish it without retain."
                )
            if len(message.payload) > _MAX_COMMAND_BYTES:
                raise FollowcamError(f"The command has {len(message.payload)} bytes (limit 4 kB).")
            if text:
                fields = dict(zip(("do", "name"), text.lower().split(maxsplit=1), strict=False))
                command = parse_command(json.loads(text) if text[0] == "{" else fields)
                self._hub.submit_command(QueuedCommand(command))
        except (ValueError, RecursionError) as error:
            self._publish_message("event", json.dumps({"refused": str(error)}))

    def _publish_message(self, subtopic: str, payload: str | bytes, **options: Any) -> None:
        self._client.publish(f"{self._base_topic}/{subtopic}", payload, **options)

    def _publish_visit(self, event: VisitEvent) -> None:
        """Publish the image first, for notifications. QoS 1 queues the event while offline."""
        self._publish_message("visit/picture", event.jpeg, retain=True)
        self._publish_message("visit", json.dumps(event.message), qos=1)

    def _publish_snapshots(self) -> None:
        """Encode in this thread, and not in the frame loop. The broker retains no live image."""
        while not self._closed.wait(self._settings.snapshot_every_s):
            status, capture = self._hub.latest
            if capture and status.state != "blind" and self._is_writable:
                self._publish_message("snapshot", to_jpeg(capture.frame.image))

    def _publish_status(self, update: StatusUpdate) -> None:
        status = update.status
        now_s = time.monotonic()
        summary = {
            "state": status.state,
            "class": status.label,
            "paused": status.is_paused,
            "faults": dict(status.faults),
        }
        if not self._is_writable:
            return
        if (is_occupied := self._hub.is_visit_open) != self._published_occupancy:
            self._publish_message("occupancy", "ON" if is_occupied else "OFF", retain=True)
            self._published_occupancy = is_occupied
        if (zone_map := self._hub.zone_map) and zone_map is not self._published_zone_map:
            self._publish_message("room", json.dumps(zone_map.json_fields), retain=True)
            self._published_zone_map = zone_map
        if summary != self._published_summary:
            self._publish_message("event", json.dumps(summary))
        if summary != self._published_summary or now_s - self._published_s > _STATE_INTERVAL_S:
            self._publish_message("state", json.dumps(status.to_json()), retain=True)
            self._published_summary = summary
            self._published_s = now_s
