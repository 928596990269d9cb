"""Builds the daemon's components from the settings, and starts and stops their threads."""

import contextlib
import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar

from firmware_app.camera.live import CameraSource, LiveCamera
from firmware_app.detection.labels import resolve_labels
from firmware_app.detection.worker import DetectorWorker
from firmware_app.gimbal.link import GimbalLink
from firmware_app.media.settings import CAMERA_AUDIO
from firmware_app.service.detector_loading import get_model_version, load_detector
from firmware_app.service.disk_writer import DiskWriter
from firmware_app.service.loop import FrameLoop
from firmware_app.service.output_manager import OutputManager
from firmware_app.service.runtime_state import RuntimeState
from firmware_app.settings import Settings
from firmware_app.storage.recordings import Recordings
from firmware_app.storage.state import StateDir
from firmware_app.web.state_hub import PreferenceStore, StateHub

log = logging.getLogger(__name__)


class Component(Protocol):
    """An object with threads or devices, whose lifetime the daemon manages."""

    def start(self) -> None: ...
    def close(self) -> None: ...


class FaultSource(Component, Protocol):
    """A server or an output. It reports failures as faults, which never stop tracking."""

    @property
    def faults(self) -> dict[str, str | None]: ...


ComponentT = TypeVar("ComponentT", bound=Component)


class Daemon:
    """The components for one version of the settings.

    The constructor validates the settings and opens no device, so a failed reload has no effect.
    """

    def __init__(
        self,
        settings: Settings,
        link: GimbalLink | None,
        source: CameraSource | None = None,
        previous: "Daemon | None" = None,
        preferences: PreferenceStore | None = None,
    ) -> None:
        self.settings = settings
        self.link = link
        self.runtime: RuntimeState = (
            previous.runtime if previous else RuntimeState(StateHub(preferences))
        )
        self.components: dict[str, tuple[object, Any]] = {}
        self._new_components: list[Component] = []
        self._worker = self._create_detector_worker(previous)
        hub = self.runtime.hub
        recordings = Recordings(StateDir(settings.state_dir).recordings, settings.record.quota_mb)
        if previous and previous.settings.state_dir == settings.state_dir:
            recordings = hub.recordings or recordings
        self._recordings = recordings
        self._fault_sources = self._create_servers(hub)
        disk = self._get_component(
            "disk", (recordings, settings.record.run_log), lambda: DiskWriter(settings, recordings)
        )
        needs_audio = settings.output.audio == CAMERA_AUDIO
        self.camera: LiveCamera = self._get_component(
            "camera",
            (settings.effective_camera, needs_audio),
            lambda: LiveCamera(settings.effective_camera, source, needs_audio),
        )
        inputs = self.camera, recordings, settings.output, settings.record, settings.is_cropping
        create_output = partial(OutputManager, settings, self.camera, recordings, hub)
        self._fault_sources.append(self._get_component("output", inputs, create_output))
        self.loop = FrameLoop(settings, self.runtime, self.camera, link, self._worker, disk)
        self._close_event = threading.Event()
        self._thread = threading.Thread(target=self._run, name="loop", daemon=True)

    def _get_component(
        self, name: str, inputs: object, create: Callable[[], ComponentT]
    ) -> ComponentT:
        """Reuse the running component `name` if its `inputs` are unchanged, or else create one."""
        running = self.runtime.components
        if name in running and running[name][0] == inputs:
            component: ComponentT = running[name][1]
        else:
            self._new_components.append(component := create())
        self.components[name] = inputs, component
        return component

    def _create_detector_worker(self, previous: "Daemon | None") -> DetectorWorker | None:
        """A reload keeps the detector unless its settings or its model have changed."""
        settings = self.settings
        version = get_model_version(settings)
        inputs = settings.detector, version
        running_inputs, worker = self.runtime.components.get("detector", (None, None))
        if isinstance(worker, DetectorWorker) and running_inputs == inputs:
            resolve_labels(settings.target.classes, worker.detector.labels)
            return self._get_component("detector", inputs, lambda: worker)
        # Loading a model blocks every other thread, the link's included.
        with previous.loop.hold_gimbal() if previous and version else contextlib.nullcontext():
            detector = load_detector(settings)
        if detector is None:
            return None
        log.info("Detector: %s.", detector.description)
        return self._get_component("detector", inputs, lambda: DetectorWorker(detector))

    def _create_servers(self, hub: StateHub) -> list[FaultSource]:
        settings = self.settings
        servers = list[FaultSource]()
        if settings.web.enabled:
            from firmware_app.web.server import WebServer

            inputs = settings.web, settings.state_dir
            servers.append(self._get_component("web", inputs, lambda: WebServer(*inputs, hub)))
        if mqtt := settings.mqtt:
            from firmware_app.web.mqtt import MqttBridge

            servers.append(self._get_component("mqtt", mqtt, lambda: MqttBridge(mqtt, hub)))
        if url := settings.visits.webhook:
            from firmware_app.web.webhook import Webhook

            servers.append(self._get_component("webhook", url, lambda: Webhook(url, hub)))
        return servers

    def start(self) -> None:
        self.runtime.components = self.components
        self._recordings.quota_mb = self.settings.record.quota_mb
        self.runtime.hub.recordings = self._recordings
        self.loop.open()
        # The camera is last, so that everything is ready for its first frame.
        components: list[Component | threading.Thread] = [*self._new_components, self._thread]
        for component in sorted(components, key=lambda component: component is self.camera):
            component.start()

    def close(self, successor: "Daemon | None" = None) -> None:
        """Close the components that `successor` does not reuse. The supervisor owns the link."""
        self._close_event.set()
        if self._thread.is_alive():
            self._thread.join(timeout=1)
        if not self._thread.is_alive():
            self.loop.close()
        reused = [component for _, component in successor.components.values()] if successor else []
        # In reverse order, so that a visit's end event still reaches the servers.
        for _, component in reversed(self.components.values()):
            if component not in reused:
                component.close()
        if self._worker and not successor:
            self._worker.join()

    def _run(self) -> None:
        while not self._close_event.is_set():
            faults = (item for source in self._fault_sources for item in source.faults.items())
            self.loop.run_iteration(dict(faults))
